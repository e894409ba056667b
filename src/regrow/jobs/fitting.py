"""Runs a task to its end, through any number of interruptions."""

import logging
import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from regrow.errors import InputError
from regrow.jobs import archives
from regrow.jobs.building import build
from regrow.jobs.config import Config
from regrow.jobs.devices import placed
from regrow.jobs.progress import Progress
from regrow.jobs.signals import Signals
from regrow.tasks.base import StreamTask, Task
from regrow.tasks.memory import IN_PARTS

Kind = TypeVar("Kind", bound="JobTrainer")

_GRACE_SECONDS = 10
"""How long a signal waits for a point at which the job can be saved."""

_OUT_OF_MEMORY = ("MPS backend out of memory", "Invalid buffer size", "can't allocate memory")
"""Only CUDA has an exception of its own for it."""

_EXPECTED_WARNINGS = (
    "`LightningModule.configure_optimizers` returned `None`",
    "You're resuming from a checkpoint that ended before the epoch ended",
    ".* does not have many workers",
    "GPU available but not used",
    ".*LeafSpec.* is deprecated",
    "The number of training batches",
    "Experiment logs directory .* exists and is not empty",
)


class JobTrainer(Trainer):
    @property
    def received_sigterm(self) -> bool:
        """The `Checkpointer` decides when to stop. Lightning would at once, and exit with the status of success."""
        return False


class Checkpointer(Checkpoint):
    """Saves every `seconds`, on a signal and at the end, at points from which a resumed run is exact."""

    def __init__(self, path: Path, seconds: float) -> None:
        self.path, self.seconds = path, seconds
        self.signals, self._deadline = Signals(), math.inf
        self._earlier, self._began, self._saved = torch.zeros(2, dtype=torch.float64), _clocks(), time.monotonic()

    @property
    def elapsed(self) -> torch.Tensor:
        """Seconds on the clock and on the processors, over all attempts."""
        return self._earlier + _clocks() - self._began

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began, self._saved = _clocks(), time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if isinstance(pl_module, StreamTask):
            self._save_if_due(trainer)
        self.act_if_overdue()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due(trainer, pl_module.position == pl_module.steps)

    def state_dict(self) -> dict[str, Any]:
        return {"elapsed": self.elapsed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._earlier = state_dict["elapsed"]

    def act_if_overdue(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS) if self.signals.heard else math.inf
        if time.monotonic() >= self._deadline:
            self.signals.act()

    def _save_if_due(self, trainer: Trainer, ended: bool = False) -> None:
        if ended or self.signals.heard or time.monotonic() - self._saved >= self.seconds:
            save_checkpoint(trainer, self.path)
            self._saved = time.monotonic()
            self.signals.act()


def save_checkpoint(trainer: Trainer, path: Path) -> None:
    """The Trainer's own method goes through the system's temporary folder, which on a cluster can be tiny."""
    archives.save(path, trainer._checkpoint_connector.dump_checkpoint(weights_only=False))


def _clocks() -> torch.Tensor:
    return torch.tensor([time.monotonic(), time.process_time()], dtype=torch.float64)


def make_trainer(
    callbacks: Sequence[Callback], progress: Progress, kind: type[Kind], logger: Any = False, **settings: Any
) -> Kind:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    shown = [progress] if settings.pop("enable_progress_bar", True) else []
    # Under SLURM, Lightning would take over the signals, and read the cluster's tasks as its own ranks.
    ours: dict[str, Any] = {
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "plugins": [LightningEnvironment()],
    }
    try:
        with _quiet():
            return kind(callbacks=[*callbacks, *shown], logger=logger, **ours | placed(settings))
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"trainer: {error}") from error


def trainer_arguments(config: Config) -> dict[str, Any]:
    """The `trainer` group, in which null stands for Lightning's default."""
    if reserved := {"callbacks", "logger"} & config["trainer"].keys():
        raise InputError(f"Unknown key trainer.{min(reserved)}. Use the top-level key {min(reserved)}.")
    given = {key: value for key, value in config["trainer"].items() if value is not None and key != "_name_"}
    return build("trainer", {"_target_": "builtins.dict"} | given)


def fit(trainer: Trainer, task: Task, checkpointer: Checkpointer) -> None:
    """Resumes from the checkpoint, if there is one. Returns only if the task has reached its end."""
    resume = archives.usable(checkpointer.path)
    with guarded(checkpointer):
        trainer.fit(task, ckpt_path=checkpointer.path if resume else None, weights_only=True)
    if task.position < task.steps:
        raise InputError(
            f"The Trainer stopped at step {task.position:,} of {task.steps:,}, so the job is not finished. "
            "Remove the limit from the trainer settings, and set steps instead."
        )


@contextmanager
def guarded(checkpointer: Checkpointer) -> Iterator[None]:
    """Whatever cuts a Trainer short in here raises, and never passes for success."""
    try:
        with _quiet(), checkpointer.signals.deferred():
            yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)):
            raise
        raise InputError(
            f"The device's memory is too small for this job. Lower runs or the batch size, or narrow it. {IN_PARTS}"
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        for message in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield
