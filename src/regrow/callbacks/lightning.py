"""What the Callbacks ask of a Trainer."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch import nn
from torch.optim.swa_utils import AveragedModel

from regrow.errors import InputError

Kind = TypeVar("Kind")


def callbacks(trainer: Trainer, kind: type[Kind]) -> list[Kind]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def averages(trainer: Trainer) -> list[nn.Module]:
    """The copies of the model that Lightning's EMA and SWA hold."""
    holders: list[Any] = [*callbacks(trainer, WeightAveraging), *callbacks(trainer, StochasticWeightAveraging)]
    copies = [holder._average_model for holder in holders if holder._average_model is not None]
    return [copy.module if isinstance(copy, AveragedModel) else copy for copy in copies]


def log(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """To every logger, at the step that `self.log` would use, and to `callback_metrics`. It works in any hook."""
    trainer._logger_connector._callback_metrics.update({name: torch.tensor(float(v)) for name, v in metrics.items()})
    trainer._logger_connector.log_metrics(dict(metrics))  # type: ignore[arg-type]


def require_whole_model(trainer: Trainer, name: str) -> None:
    strategy = type(trainer.strategy)
    if not issubclass(strategy, SingleDeviceStrategy | DDPStrategy) or issubclass(strategy, DeepSpeedStrategy):
        raise InputError(f"{name} needs whole weights, which {strategy.__name__} shards. Use strategy='ddp'.")


def without_loggers(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """For a copy of a Callback. Lightning lends each the model's `log`, through which the model would be copied."""
    return {key: value for key, value in attributes.items() if key not in ("log", "log_dict")}
