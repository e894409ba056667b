"""A progress bar in steps."""

import math
import sys
from typing import Any

from lightning import Callback, Trainer
from tqdm import tqdm


class Progress(Callback):
    """Shows each seed's steps, their rate, the time left, and the latest error as a mean over the seeds."""

    def __init__(self, label: str) -> None:
        self.label = label if len(label) <= 48 else f"...{label[-45:]}"
        self._bar: tqdm | None = None
        self._rows = 0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._open(pl_module.position, pl_module.steps)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        assert self._bar is not None
        if (rows := len(history := pl_module.history)) > self._rows:
            self._bar.set_postfix_str(
                f"{history.metrics[0]}={history.values(rows - 1)[0, 0].mean():.4g}", refresh=False
            )
            self._rows = rows
        self._bar.update(pl_module.position - self._bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.on_train_batch_end(trainer, pl_module)
        self.on_exception(trainer, pl_module, None)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException | None) -> None:
        if self._bar is not None:
            self._bar.close()

    def _open(self, position: int, steps: float) -> None:
        self._bar = tqdm(
            desc=self.label,
            total=steps if 0 < steps < math.inf else None,
            initial=position,
            unit=" steps",
            unit_scale=True,
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file keeps every refresh.
        )


class ModuleProgress(Progress):
    """For any LightningModule: its optimizer's steps, and what it has logged with `prog_bar=True`."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._open(trainer.global_step, trainer.estimated_stepping_batches)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        assert self._bar is not None
        if self._bar.update(trainer.global_step - self._bar.n):
            self._bar.set_postfix(trainer.progress_bar_metrics, refresh=False)
