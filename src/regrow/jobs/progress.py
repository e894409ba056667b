"""A progress bar in stream steps."""

import sys
from typing import Any

from lightning import Callback, Trainer
from tqdm import tqdm


class Progress(Callback):
    """Shows each seed's steps, their rate, the time left, and the latest error as a mean over the seeds."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._bar: tqdm | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar = tqdm(
            desc=self.label,
            total=pl_module.steps,
            initial=pl_module.position,
            unit=" steps",
            unit_scale=True,
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file keeps every refresh.
        )
        self._rows = 0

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
