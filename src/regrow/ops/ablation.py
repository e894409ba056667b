"""Evaluates a chain of dense layers with some weights dropped, in torch."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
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
    steps, positions, lead = slice(first, first + dropped.shape[1]), dropped.long(), dropped.shape[:3]
    matrices = [stage.weights if stage.weights.shape[1] == 1 else stage.weights[:, steps] for stage in stages]
    flat = torch.cat([weights.flatten(2) for weights in matrices], dim=2).neg_().expand(*lead[:2], -1)
    values = flat.gather(2, positions.flatten(2)).view_as(positions)
    layers, *ends = (table[positions] for table in _wiring(tuple(w.shape[2:] for w in matrices), dropped.device))
    within = cache(lambda end, size: ends[end].clamp(max=size - 1))  # Other layers' weights count as 0, anywhere.
    change = stages[0].inputs.new_zeros((*lead, 1))
    for layer, (stage, weights) in enumerate(zip(stages, matrices, strict=True)):
        (outputs, inputs), units, sums = weights.shape[2:], stage.inputs[:, steps, None], stage.sums[:, steps, None]
        units = units + change if layer else units.expand(*lead, -1)
        shift = _apply(weights, change) if layer else units.new_zeros((*lead, outputs))
        shift.scatter_add_(3, within(0, outputs), units.gather(3, within(1, inputs)).mul_(values).mul_(layers == layer))
        change = stage.activate(shift.add_(sums)) - stage.activate(sums)
    return change.abs().sum(dim=3)


@lru_cache(maxsize=4)
def _wiring(shapes: tuple[torch.Size, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each weight's layer, row and column."""
    parts = [torch.cartesian_prod(torch.tensor([n]), *map(torch.arange, shape)) for n, shape in enumerate(shapes)]
    layers, rows, columns = torch.cat(parts).T.contiguous().to(device)
    return layers.short(), rows, columns


def _apply(weights: Tensor, change: Tensor) -> Tensor:
    """Broadcasting would copy weights that do not change once for every step."""
    if weights.shape[1] == 1:
        return (change.flatten(1, 2) @ weights[:, 0].mT).unflatten(1, change.shape[1:3])
    return change @ weights.mT
