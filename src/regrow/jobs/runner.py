"""What a job needs of the code that fits its task."""

import gc
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from lightning import Callback, LightningModule, Trainer

from regrow.errors import checked
from regrow.jobs.building import build
from regrow.jobs.config import Config
from regrow.jobs.loggers import Run
from regrow.jobs.parts import Part
from regrow.results.store import Result

_COLLECT_SECONDS = 2
"""A collection takes about 40 ms, which would slow a sweep of tiny jobs. In this time they fill little host memory."""


class Rows(NamedTuple):
    metrics: pd.DataFrame
    tables: dict[str, pd.DataFrame]
    seconds: torch.Tensor
    """On the clock and on the processors."""


class Runner(ABC):
    together = False
    """Whether one fit takes several seeds."""

    fingerprint: str
    """Names the data."""

    length_keys: Sequence[str]
    """The settings that only say when the run ends."""

    _collected = time.monotonic()

    def __init__(self, config: Config, label: str) -> None:
        self.config, self.label = config, label
        self.seeds = range(config["seed"], config["seed"] + config["runs"])

    @abstractmethod
    def check(self, run: Run) -> torch.device:
        """Lets the task, the Callbacks, the Trainer and the loggers refuse, before the job leaves anything behind."""

    @abstractmethod
    def inheritance(self, other: Result, theirs: Part, ours: Part) -> dict[Path, Path]:
        """The files of a relative's part, each with its place here, if going on from them equals a fresh run."""

    @abstractmethod
    def run(self, parts: Sequence[Part], run: Run, store: Callable[[Rows], None]) -> None:
        """What is computed is stored before the loggers are closed, which can fail or wait for a server."""

    def callbacks(self) -> list[Callback]:
        nodes = self.config["callbacks"].items()
        return [checked(f"Callback {key}", build(key, node), Callback, "EarlyStopping") for key, node in nodes]

    @staticmethod
    def free_earlier_fits() -> None:
        """A module and its Trainer refer to each other, so their tensors stay until Python collects garbage."""
        if torch.cuda.is_initialized() or time.monotonic() - Runner._collected >= _COLLECT_SECONDS:
            gc.collect()
            Runner._collected = time.monotonic()

    @staticmethod
    def set_up(callbacks: Sequence[Callback], trainer: Trainer, module: LightningModule) -> None:
        """Ours can be set up twice, and refuse there what they cannot do."""
        for callback in callbacks:
            if type(callback).__module__.startswith("regrow."):
                callback.setup(trainer, module, "fit")

    @staticmethod
    def has_our_threads(other: Result) -> bool:
        """The bits of torch's own matrix products can depend on them."""
        return other.provenance["hardware"]["threads"] == torch.get_num_threads()
