"""Fits a pruning schedule to the length of a run, which only the Trainer knows."""

import math
from collections.abc import Sequence
from typing import Any

from lightning import Callback, LightningModule

from regrow.callbacks import WeightPruner
from regrow.engine.schedules import Sparsity
from regrow.errors import InputError
from regrow.jobs.config import Config


def pacing(config: Config, callbacks: Sequence[Callback]) -> list[Callback]:
    """What must come before the job's `callbacks`, if its schedule has a sparsity and neither an end nor an amount."""
    pruner = dict(zip(config["callbacks"], callbacks, strict=True)).get("pruner")
    if not isinstance(pruner, WeightPruner) or "amount" in config["schedule"]:
        return []
    schedule = pruner.schedule
    return [_Pacing(pruner)] if schedule.target and schedule.end is None and schedule.amount == 1 else []


class _Pacing(Callback):
    """Ends the cubic three quarters of the way through, which leaves the last quarter to recover in."""

    def __init__(self, pruner: WeightPruner) -> None:
        self.pruner = pruner

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        schedule, steps, trainer.length_was_read = self.pruner.schedule, trainer.estimated_stepping_batches, True
        if not 0 < steps < math.inf:
            raise InputError("The length of this run is not known. Set schedule.end or trainer.max_steps.")
        if trainer.max_steps > 0 and not pl_module.automatic_optimization:  # Lightning counts each optimizer's.
            steps = min(steps, trainer.max_steps // max(1, len(trainer.optimizers)))
        if schedule.first <= steps:  # Or else the pruner warns that `every` is too long.
            end = max(schedule.first, 3 * int(steps) // 4)
            self.pruner.schedule = Sparsity(schedule.every, schedule.first, 1, schedule.target, end)
