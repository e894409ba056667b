"""Sends a job's curves to wandb."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, Trainer

from regrow.errors import InputError, flag
from regrow.results.statistics import estimate
from regrow.tasks.history import History

_MOST_POINTS = 500
_PRIVATE = {
    "host": "",
    "username": "",
    "program": "regrow",
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class Wandb:
    """One run a job. Unless `online`, nothing leaves the machine."""

    def __init__(
        self, online: bool = False, project: str = "regrow", entity: str | None = None, group: str | None = None
    ) -> None:
        self.online, self.project, self.entity, self.group = flag("online", online), str(project), entity, group

    @contextmanager
    def run(self, folder: Path, identifier: str, name: str, config: dict[str, Any]) -> Iterator[Any]:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # An offline run cannot be continued. The new one has the same id, and is given the history again.
        for earlier in folder.glob(f"wandb/offline-run-*-{identifier}"):
            shutil.rmtree(earlier)
        try:
            run = wandb.init(
                dir=folder,
                id=identifier,
                name=name,
                config=config,
                project=self.project,
                entity=self.entity,
                group=self.group and str(self.group),
                mode="online" if self.online else "offline",
                resume="allow" if self.online else None,
                reinit="create_new",
                settings=wandb.Settings(silent=not self.online, **_PRIVATE),  # type: ignore[arg-type]
            )
        except wandb.Error as error:
            raise InputError(f"wandb: {error} Run `wandb login`, or use logger.online=false.") from error
        run.define_metric("*", step_metric="step")
        status = 1
        try:
            yield run
            status = 0
        finally:
            run.finish(exit_code=status)


class Tracker(Callback):
    """Logs each metric's mean and 95% interval over the seeds against `step`, thinned to about 500 points."""

    def __init__(self, run: Any, prefix: str = "") -> None:
        self.run, self.prefix = run, prefix
        self._row, self._due = 0, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._row = len(pl_module.history) if self.run.resumed else 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        history: History = pl_module.history
        if self._row < len(history):
            self.send(history.metrics, history.steps[self._row :], history.values(self._row), pl_module.steps)
            self._row = len(history)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.on_train_batch_end(trainer, pl_module)

    def send(self, metrics: Sequence[str], steps: Sequence[int], values: Any, end: int) -> None:
        for step, row in zip(steps, values, strict=True):
            if step < min(self._due, end):
                continue
            self._due = step + end / _MOST_POINTS
            band, entry = estimate(row), {"diverged_seeds": int(np.isinf(row[0]).sum())}
            for suffix, numbers in ("", band.mean), ("_low", band.low), ("_high", band.high):
                entry |= {
                    name + suffix: n for name, n in zip(metrics, numbers.tolist(), strict=True) if not np.isnan(n)
                }
            self.run.log({"step": step} | {self.prefix + key: value for key, value in entry.items()})
