"""Saves the fit of anyone's module between two epochs, from where it goes on exactly as if it had not stopped."""

import sys
import warnings
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.loops import _FitLoop

from regrow.errors import SettingWarning
from regrow.files import back_up
from regrow.jobs import archives
from regrow.jobs.fitting import Checkpointer, JobTrainer, save_checkpoint
from regrow.jobs.loose import LooseState
from regrow.jobs.recording import Recorder, replay

_ONLY_COUNTING = ("lightning.pytorch.trainer", "lightning.pytorch.loops", "regrow.callbacks.trainer", "regrow.jobs")


def _watched(name: str) -> property:
    def read(trainer: "EpochTrainer") -> Any:
        trainer.length_was_read |= not sys._getframe(1).f_globals.get("__name__", "").startswith(_ONLY_COUNTING)
        return getattr(Trainer, name).fget(trainer)

    return property(read)


class EpochTrainer(JobTrainer):
    """Notes whether anything has asked how long the run is, as a cosine schedule does. A longer run then differs."""

    length_was_read = False
    max_epochs = _watched("max_epochs")
    max_steps = _watched("max_steps")
    estimated_stepping_batches = _watched("estimated_stepping_batches")


class EpochCheckpointer(Checkpointer):
    """The state after the last epoch waits in `pending` until the seed's results are stored.

    So a run never resumes with no epoch left, for which Lightning would skip the hooks that end training.
    """

    def __init__(self, path: Path, seconds: float, recorder: Recorder) -> None:
        super().__init__(path, seconds)
        self.recorder, self.pending = recorder, path.with_name(f".{path.name}.pending")
        self.can_go_on = False
        """Whether a longer fresh run would pass through the state in `pending`."""
        self._resumed: dict[str, Any] | None = None
        self._saving = self._last = False

    def install(self, trainer: EpochTrainer) -> None:
        self.trainer, trainer.fit_loop = trainer, _Epochs(trainer.fit_loop, self)

    def resumable(self) -> bool:
        """This run's final checkpoint is not, and is met only if the seed's network has been lost since."""
        if not archives.usable(self.path):
            return False
        if final := archives.read_verified(self.path, weights_only=False)["regrow"]["final_under"] == self._limits():
            print(f"{self.path} has no epoch left to go on with, so its seed starts again.", file=sys.stderr)
            back_up(self.path)
        return not final

    def _limits(self) -> list[int | None]:
        return [self.trainer.max_epochs, self.trainer.max_steps]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.act_if_overdue()

    on_validation_batch_end = on_test_batch_end = on_train_batch_end  # type: ignore[assignment]

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Too early: the epoch's metrics are not logged yet, nor has a scheduler that watches them stepped."""

    def before_training(self) -> None:
        self._loose = LooseState(self.trainer)

    def restore(self) -> None:
        """Undoes what the hooks that start training have done again, since an unbroken run has them only once."""
        checkpoint, self._resumed = self._resumed, None
        if checkpoint:
            self.trainer.strategy.load_model_state_dict(checkpoint, self.trainer.lightning_module.strict_loading)
            self._loose.loads(checkpoint["regrow"]["loose"])
            self.recorder.logged = checkpoint["regrow"]["logged"]
            self.trainer.length_was_read |= checkpoint["regrow"]["length_was_read"]
            if not self._loose.is_complete():
                message = "This fit may hold state that no checkpoint has, so resuming it may change its rows."
                warnings.warn(f"{message} Delete {self.path} to start it again.", SettingWarning, stacklevel=1)

    def after_epoch(self, last: bool, whole: bool) -> None:
        self._saving, self._last = True, last  # A user's ModelCheckpoint needs none of our additions.
        if last:
            save_checkpoint(self.trainer, self.pending)
            keeps_best = len(self.trainer.checkpoint_callbacks) > 1  # Its files would stay with the shorter run.
            foreseen = whole and not (self.trainer.should_stop or self.trainer.length_was_read or keeps_best)
            self.can_go_on = foreseen and self._loose.is_complete()
        else:
            self._save_if_due(self.trainer)
        self._saving = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._saving:
            read = self.trainer.length_was_read
            checkpoint["regrow"] = {
                "logged": self.recorder.logged,
                "loose": self._loose.dumps(),
                "length_was_read": read,
                "final_under": self._limits() if self._last else None,
            }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._resumed = checkpoint
        replay(checkpoint["regrow"]["logged"], trainer.loggers)


class _Epochs(_FitLoop):
    """Lightning has no hook between two epochs."""

    def __init__(self, loop: _FitLoop, checkpointer: EpochCheckpointer) -> None:
        super().__init__(loop.trainer, loop.min_epochs, loop.max_epochs)
        self.epoch_loop, self._checkpointer = loop.epoch_loop, checkpointer

    def on_run_start(self) -> None:
        self._checkpointer.before_training()
        super().on_run_start()
        self._checkpointer.restore()
        # Nothing is left to restart, and the next epoch draws its order now that the generators are back.
        for loop in self, self.epoch_loop, self.epoch_loop.val_loop:
            loop.on_iteration_done()

    def on_advance_end(self) -> None:
        super().on_advance_end()
        self._checkpointer.after_epoch(last=self.done, whole=self.epoch_loop._num_ready_batches_reached())
