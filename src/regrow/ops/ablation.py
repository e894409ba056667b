"""Evaluates a chain of dense layers with some weights dropped, in torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor


class Stage(NamedTuple):
    """A layer of the intact network, over N steps."""

    weights: Tensor
    """[S, N or 1, outputs, inputs]."""
    inputs: Tensor
    sums: Tensor
    activate: Callable[[Tensor], Tensor]


def output_change(stages: Sequence[Stage], dropped: Tensor, first: int) -> Tensor:
    """[S, steps, passes] summed |f - f'|, for the flat positions `dropped` [S, steps, passes, m] from step `first` on.

    Only differences from the intact network are carried forward, so a drop without effect gives exactly 0.
    """
    steps, local, lead = slice(first, first + dropped.shape[1]), dropped.long(), dropped.shape[:3]
    change = stages[0].inputs.new_zeros((*lead, 1))
    for stage in stages:
        weights = stage.weights if stage.weights.shape[1] == 1 else stage.weights[:, steps]
        outputs, inputs = weights.shape[2:]
        here, own = (local >= 0) & (local < outputs * inputs), local.clamp(0, outputs * inputs - 1)
        units = stage.inputs[:, steps, None]
        units = units.expand(*lead, -1) if stage is stages[0] else units + change
        values = weights.flatten(2).expand(*lead[:2], -1).gather(2, own.flatten(2)).view_as(own)
        shift = units.new_zeros((*lead, outputs)) if stage is stages[0] else _apply(weights, change)
        shift.scatter_add_(3, own // inputs, -values * units.gather(3, own % inputs) * here)
        sums = stage.sums[:, steps, None]
        change, local = stage.activate(sums + shift) - stage.activate(sums), local - outputs * inputs
    return change.abs().sum(dim=3)


def _apply(weights: Tensor, change: Tensor) -> Tensor:
    """Broadcasting would copy weights that do not change once for every step."""
    if weights.shape[1] == 1:
        return (change.flatten(1, 2) @ weights[:, 0].mT).unflatten(1, change.shape[1:3])
    return change @ weights.mT
