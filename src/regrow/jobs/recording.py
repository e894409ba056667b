"""The way of metrics between tasks and loggers: ours are sent to them, and those of anyone's module taken from one."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger

from regrow.jobs.loggers import starting_afresh
from regrow.results.arm import INDEX
from regrow.results.score import is_bookkeeping, words
from regrow.results.statistics import estimate
from regrow.tasks.history import History

Logged = list[tuple[int, dict[str, float]]]
"""Each call of `log_metrics`: its step and its values."""

_MOST_POINTS = 500


class Tracker(Callback):
    """Logs each metric's mean and 95% interval over the seeds against the step, thinned to about 500 points."""

    def __init__(self, loggers: Sequence[Logger], prefix: str = "") -> None:
        self.loggers, self.prefix = loggers, prefix
        self._row: int | None = None
        self._due = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.catch_up(pl_module.history, pl_module.steps)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self.catch_up(pl_module.history, pl_module.steps)

    def catch_up(self, history: History, end: int) -> None:
        """The rows that are there at the first call come from a checkpoint."""
        first, loggers = (0, starting_afresh(self.loggers)) if self._row is None else (self._row, self.loggers)
        if loggers and first < len(history):
            self.send(loggers, history.metrics, history.steps[first:], history.values(first), end)
        self._row = len(history)

    def send(self, loggers: Sequence[Logger], metrics: Sequence[str], steps: Any, values: Any, end: int) -> None:
        for step, row in zip(steps, values, strict=True):
            if step < min(self._due, end):
                continue
            self._due = step + end / _MOST_POINTS
            band, entry = estimate(row), {"diverged_seeds": int(np.isinf(row[0]).sum())}
            for suffix, numbers in ("", band.mean), ("_low", band.low), ("_high", band.high):
                entry |= {
                    name + suffix: n for name, n in zip(metrics, numbers.tolist(), strict=True) if not np.isnan(n)
                }
            for logger in loggers:
                logger.log_metrics({self.prefix + key: value for key, value in entry.items()}, step)
                logger.save()


class Recorder(DummyLogger):
    """Keeps the numbers that a Trainer logs. Anything else that a module asks of its logger does nothing."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.logged: Logged = []
        self._of_the_fit: set[str] = set()

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    @property
    def has_own_metrics(self) -> bool:
        return any(not is_bookkeeping(name) for _, metrics in self.logged for name in metrics)

    def begin_test(self) -> None:
        """From here on, a name that the fit has used gains `test/`. The test's value would pass for the fit's last."""
        self._of_the_fit = {name for _, metrics in self.logged for name in metrics if not is_bookkeeping(name)}

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        numbers = {
            f"test/{name}" if name in self._of_the_fit else name: float(value)
            for name, value in metrics.items()
            if isinstance(value, Real)
        }
        self.logged.append((step or 0, numbers))

    def save(self) -> None:
        return


def replay(logged: Logged, loggers: Sequence[Logger]) -> None:
    for logger in starting_afresh(loggers):
        for step, metrics in logged:
            logger.log_metrics(metrics, step)
        logger.save()


def frame_of(seed: int, logged: Logged) -> pd.DataFrame:
    """A row for each step. NaN there stands for not measured, so a logged value that is not finite becomes infinite.

    The seed has diverged from the row on after which some loss is never finite again.
    """
    rows: dict[int, dict[str, float]] = {}
    for step, metrics in logged:
        for name, value in metrics.items():
            column = f"logged/{name}" if name in INDEX else name
            rows.setdefault(step, {"seed": seed, "step": step})[column] = value if math.isfinite(value) else math.inf
    frame = pd.DataFrame([rows[step] for step in sorted(rows)])
    losses = frame[[name for name in frame if "loss" in words(name)]]
    recovers = np.isfinite(losses)[::-1].cummax()[::-1]
    return frame.assign(diverged=(np.isinf(losses) & ~recovers).any(axis=1).cummax())
