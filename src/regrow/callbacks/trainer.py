"""Starts the engine from a Trainer. Lightning's hooks only begin and end the run, and log."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from regrow.callbacks import lightning
from regrow.driver import Driver
from regrow.engine import Engine, Method
from regrow.engine.engine import state_keys
from regrow.engine.method import Own
from regrow.errors import SettingWarning
from regrow.streams.network import Stream, StreamNetwork


class _Fit:
    """One `trainer.fit`. A streaming task calls the engine itself, and any other module gets a `Driver`."""

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any] | None, finished: bool = False) -> None:
        self._finished = self._forecast = finished
        self.trainer, model, monitored = trainer, trainer.lightning_module, bool(trainer.loggers)
        methods, self.driver = lightning.callbacks(trainer, MethodCallback), None
        if isinstance(model, Stream):
            self.engine = model.engine = Engine(StreamNetwork(model), methods, saved, monitored)
        else:
            ranks = torch.distributed.group.WORLD if trainer.world_size > 1 else None
            optimizers, averages = list(trainer.optimizers), lightning.averages(trainer)
            self.driver = Driver(model, optimizers, methods, saved, averages, ranks, monitored)
            self.engine = self.driver.engine
        self._logged_at = -1

    def forecast(self) -> None:
        """Warns now, and not after the last step, if the run's length is known and is too short."""
        trainer, network = self.trainer, self.engine.network
        if self._forecast or not self.engine.ready:
            return
        self._forecast = True
        if network.steps:
            self.engine.warn_of_shortfalls(network.steps - self.engine.methods[0].part.position)
        elif trainer.lightning_module.automatic_optimization and 0 < trainer.estimated_stepping_batches < torch.inf:
            self.engine.warn_of_shortfalls(int(trainer.estimated_stepping_batches) - trainer.global_step)

    def begin_batch(self) -> None:
        if self.driver:
            self.driver.follow(self.trainer.optimizers)
            self.driver.begin()
            runs, model = self.driver.network.recorder.runs, self.trainer.lightning_module
            if runs and self.trainer.strategy.model is not model:  # Under DDP, that call is the training step.
                runs.skip_next_call(model)

    def end_batch(self) -> None:
        if self.driver:
            self.driver.network.masks.apply_where_changed()
        self.forecast()
        if self.trainer.loggers and self.trainer._logger_connector.should_update_logs:
            self.log()

    def log(self) -> None:
        if (position := self.engine.methods[0].part.position) != self._logged_at:
            lightning.log(self.trainer, self.engine.metrics())
            self._logged_at = position

    def finish(self) -> None:
        self.log()
        if self.driver and not self._finished:
            self.driver.finish()

    def detach(self) -> None:
        if self.driver:
            self.driver.detach()
        else:
            self.engine.disconnect()
            self.trainer.lightning_module.engine = None  # type: ignore[assignment]


class MethodCallback(Method[Own], Callback):
    """A method as a Callback. The first in a Trainer runs the one engine for all of them."""

    _fit: _Fit | None = None
    _key: str | None = None
    _checkpoint: Mapping[str, Any] | None = None

    @property
    def state_key(self) -> str:
        """Lightning asks for unique keys before `setup` can number the Callbacks."""
        return self._key or f"{type(self).__name__} at {id(self)}"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        methods = lightning.callbacks(trainer, MethodCallback) or [self]
        self._key, self._checkpoint = state_keys(methods)[methods.index(self)], None
        if stage == "fit":
            lightning.require_whole_model(trainer, type(self).__name__)
            if isinstance(pl_module, Stream) and self is methods[0]:  # Refuse before the task prepares anything.
                Engine(StreamNetwork(pl_module), methods, None, monitored=False).disconnect()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._leads(trainer):
            self._checkpoint = checkpoint["callbacks"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._leads(trainer):
            self._fit, self._checkpoint = _Fit(trainer, self._checkpoint), None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.forecast()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._fit:
            self._fit.begin_batch()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._fit:
            self._fit.end_batch()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.log()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.finish()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.detach()
            self._fit = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)

    def __getstate__(self) -> dict[str, Any]:
        return lightning.without_loggers(super().__getstate__()) | {"_fit": None, "_key": None}

    def _leads(self, trainer: Trainer) -> bool:
        return self is lightning.callbacks(trainer, MethodCallback)[0]


@contextmanager
def while_layers_shrink(trainer: Trainer) -> Iterator[None]:
    """The methods let go of the model, and then take it up as it has become. Its zeros give the new masks."""
    leader = next(iter(lightning.callbacks(trainer, MethodCallback)), None)
    if not (leader and leader._fit):
        yield
        return
    before = leader._fit.engine.metrics().get("regrow/sparsity", 0)
    leader._fit.finish()
    leader.on_fit_end(trainer, trainer.lightning_module)
    yield
    for method in lightning.callbacks(trainer, MethodCallback):
        method.forget_layers()
    leader._fit = _Fit(trainer, None, finished=True)
    if (after := leader._fit.engine.metrics().get("regrow/sparsity", 0)) < before:
        warnings.warn(
            f"Merging took the sparsity from {before:.1%} to {after:.1%}, since the units that stay take over weights. "
            "For a model that is both narrow and sparse, merge first and prune afterwards.",
            SettingWarning,
            stacklevel=1,
        )
