"""Shares out one budget of parameters or multiply-adds between a model's layers."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from regrow.errors import InputError
from regrow.merging.merger import Hidden, Merger
from regrow.merging.refit import cheapest_units
from regrow.models.listening import Heard, hearing
from regrow.models.products import is_layer
from regrow.models.units.groups import UnitGroup
from regrow.ops.regression import Floats

_ALIGNED, _ALIGNED_FROM = 8, 128
"""Kernels are fastest on multiples of 8, so a wide layer loses that many at a time."""


def multiply_adds(model: nn.Module, run: Callable[[], object]) -> Counter[Tensor]:
    """Of each weight of a Linear layer, a convolution or attention's projections, in one call of `run`."""
    counts = Counter[Tensor]()

    def hear(layer: Any, heard: Heard) -> None:
        (wiring, inputs, weight, _), output, _ = heard
        weight = layer.weight if layer.weight.shape == weight.shape else weight  # It may have been masked, or cast.
        counted = inputs if wiring.transposed else output
        counts[weight] += weight.numel() * counted.numel() // counted.shape[wiring.unit_axis]

    with ExitStack() as hooks:
        for layer in filter(is_layer, model.modules()):
            hooks.enter_context(hearing(model, [layer], partial(hear, layer)))
        run()
    return counts


class Budget:
    """The size of a model as its groups lose units, and the most that `merger` allows. Make it before any merge."""

    def __init__(
        self, sizes: Mapping[Tensor, int], groups: Sequence[UnitGroup], merger: Merger, first_widths: Sequence[int]
    ) -> None:
        self._groups, self._widths = groups, np.array([group.count for group in groups])
        self._most = np.maximum(0, self._widths - [merger.fewest(first) for first in first_widths])
        # A tensor's size is a product over its axes, each of which loses a share for each unit that a group loses.
        shares: dict[Tensor, Floats] = defaultdict(lambda: np.zeros((2, len(groups))))
        for place, group in enumerate(groups):
            for part in (part for part in group if part.tensor in sizes):
                shares[part.tensor][int(part.axis > 0), place] += part.positions.shape[1] / part.tensor.shape[part.axis]
        self._shares = np.array(list(shares.values()))
        self._sizes = np.array([sizes[tensor] for tensor in shares], dtype=float)
        self._fixed = sum(sizes.values()) - self._sizes.sum()
        first = self._size(self._widths - first_widths)
        self._allowed = (1 - (merger.share or 0)) * first + 1e-6
        if self._size(self._most) > self._allowed:
            possible = math.floor(1000 * (1 - self._size(self._most) / first)) / 1000
            raise InputError(
                f"The chosen layers can give up a share of {possible} of the model's {merger.of}, and not "
                f"{merger.share}. Lower share or keep, or choose more `layers`."
            )

    def errors(self, group: UnitGroup, layer: Hidden) -> Floats:
        """What it costs to lose 0, 1, 2... units: in the model's output, or else as a share of the next layer's."""
        most = self._most[self._groups.index(group)]
        if not np.isfinite(layer.scale):
            raise InputError(f"The units of {group.name} are not finite, so no budget can be shared out.")
        costs = [cost for _, cost in itertools.islice(cheapest_units(layer, sized=True), most)]
        return np.cumsum([0.0, *costs]) / ((layer.scale or 1) if layer.felt is None else 1)

    def widths(self, errors: Mapping[UnitGroup, Floats]) -> list[int]:
        """Each step takes the units whose error is least for what they save."""
        removed = np.zeros_like(self._widths)
        while self._size(removed) > self._allowed:
            rest = 1 - self._shares @ removed
            savings = np.einsum("t,ta,tag->g", self._sizes, rest[:, ::-1], self._shares)
            steps = [self._step(place, count) for place, count in enumerate(removed)]
            prices = [
                (errors[group][count + step] - errors[group][count]) / (step * saving) if step and saving else math.inf
                for group, count, step, saving in zip(self._groups, removed, steps, savings, strict=True)
            ]
            best = int(np.argmin(prices))
            removed[best] += steps[best]
        return (self._widths - removed).tolist()

    def _step(self, place: int, removed: int) -> int:
        aligned = self._widths[place] >= _ALIGNED_FROM
        step = ((self._widths[place] - removed) % _ALIGNED or _ALIGNED) if aligned else 1
        return min(step, self._most[place] - removed)

    def _size(self, removed: np.ndarray) -> float:
        return self._fixed + self._sizes @ (1 - self._shares @ removed).prod(axis=1)
