"""Deals a step's passes into batches, each with at most one pass for each weight."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from regrow.driver.passes import Pass
from regrow.driver.probe import Probe

Round = Mapping[int, Pass]
"""By the parameter's id."""


@dataclass
class Taken:
    """The passes behind one update. It took `count` of them, and `factor` makes each one's loss a batch's mean."""

    passes: Mapping[int, Sequence[Pass]]
    count: int
    factor: float
    mended: bool = True
    """Whether the update could be finite although a pass was not. If not, there is no need to look."""


def take(probes: Sequence[Probe], optimizer: Optimizer, loss_scale: float) -> Taken:
    """The update's loss is taken to be the mean over its passes, so each of those had a share of 1 / count."""
    passes, count = {id(probe.weight.parameter): probe.passes for probe in probes}, max_count(probes)
    plain = type(optimizer).__module__.startswith("torch.optim.") and not any(probe.edited for probe in probes)
    for probe in probes:
        probe.clear()
    return Taken(passes, count, max(1, count) / loss_scale, mended=not plain)


def max_count(probes: Iterable[Probe]) -> int:
    return max((probe.count for probe in probes), default=0)


def rounds(updates: Sequence[Taken]) -> list[Round]:
    """An update with fewer passes than another repeats them. A weight that some of its passes missed has gaps."""
    passes: dict[int, list[Pass]] = {}
    cycles: dict[int, int] = {}
    for update in updates:
        longest = max(map(len, update.passes.values()), default=0)
        for key, own in update.passes.items():
            if own:
                passes.setdefault(key, []).extend(own)
                for each in own:
                    each.scale = update.factor
                cycles[key] = max(cycles.get(key, 0), longest if own[0].differentiated else 1, len(passes[key]))
    return [
        {key: own[place % cycles[key]] for key, own in passes.items() if place % cycles[key] < len(own)}
        for place in range(max(cycles.values(), default=0))
    ]


def is_finite(batch: Round) -> bool:
    """A batch that is not would spoil a trace for good, even if the loop skips its update."""
    tensors = []
    for own in batch.values():
        tensors += [call.gradient if call.gradient.numel() else call.inputs for call in own.calls]
        tensors += [] if own.calls or own.weight_gradient is None else [own.weight_gradient]
    arrivals = {id(own.arrivals): own.arrivals for own in batch.values()}
    tensors += [squares for each in arrivals.values() for own in each.values() for squares in own]
    sums = [tensor.sum(dtype=torch.float32) for tensor in tensors if tensor.numel()]
    return not sums or bool(torch.stack(sums).sum().isfinite())
