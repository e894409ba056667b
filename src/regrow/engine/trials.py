"""Combines what a step's several batches, and DDP's ranks, make of a method's state."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from regrow.engine.method import Method

_OVER_BATCHES: dict[str, Any] = {"mean": torch.add, "sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_OVER_RANKS = {"mean": ReduceOp.SUM, "sum": ReduceOp.SUM, "max": ReduceOp.MAX, "min": ReduceOp.MIN}


class Trials:
    """Each batch moves its own copy of the state, which stays as it is until `commit`."""

    def __init__(self, method: Method) -> None:
        self.method, self._count = method, 0
        self._totals: dict[tuple[str, str], Tensor] = {}

    def add(self, observe: bool = True) -> None:
        """Takes in the latest view. Without `observe`, a batch that changes nothing."""
        method = self.method
        method.prepare()
        copied = [key for key, reduction in method.reductions.items() if reduction != "none"]
        trial = {group: dict(state) for group, state in method.state.items()}
        for group, name in copied:
            trial[group][name] = trial[group][name].clone()
        if observe:
            method.observe(trial, method.part.view)
        for key in copied:
            (group, name), reduction = key, method.reductions[key]
            value = trial[group].pop(name)
            value = value - method.state[group][name] if reduction == "sum" else value
            self._totals[key] = _OVER_BATCHES[reduction](value, self._totals[key], out=value) if self._count else value
        for group, state in trial.items():
            method.state[group].update(state)
        self._count += 1

    def commit(self, ranks: ProcessGroup | None) -> None:
        if not self._count:  # The other ranks wait for this one's values.
            self.add(observe=False)
        for (group, name), total in self._totals.items():
            state, reduction = self.method.state[group], self.method.reductions[group, name]
            if reduction == "mean":
                total = total / (self._count * (ranks.size() if ranks else 1))
            if ranks:
                torch.distributed.all_reduce(total, _OVER_RANKS[reduction], ranks)
            state[name] = (state[name] + total if reduction == "sum" else total).to(state[name].dtype)
