"""Removal with a least-squares refit, and the baseline without one."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from regrow.errors import InputError, flag
from regrow.merging.merger import Hidden, Limit, Merger, Plan
from regrow.ops import regression
from regrow.ops.regression import Indices


class LeastSquares(Merger):
    """Removes the unit that the others and a constant can best replace, and hands its weights over to them.

    With the activations' covariance C, removing unit i with outgoing weights w_i costs |w_i|^2 / inv(C)_ii: the step
    of Optimal Brain Surgeon (Hassibi and Stork, 1993), for whole units. BCAP's merge (Brantley 2016) is the special
    case in which one unit alone stands in.

    Asked for a size, it measures that cost in the model's output, through the gradients on some of the batches.

    Args:
        budget: As for `Merger`. It spends all of its budget, so the default is a tenth of BCAP's.
        sequential: For a size, whether each next layer is then refitted in turn: from its inputs in the shrunk model,
            to its outputs in the original. That makes up for earlier merges, and takes twice as long.
        **limits: `share`, `of`, `widths`, `epsilon` and `keep`, as for `Merger`.

    Example:
        >>> linear = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2))  # Its 16 units span 8 dimensions.
        >>> merge_units(linear, loader, LeastSquares())[0].after
        8
    """

    def __init__(self, budget: float = 1e-4, sequential: bool = True, **limits: Any) -> None:
        super().__init__(budget, **limits)
        self.sequential = flag("sequential", sequential)

    @property
    def weighs(self) -> bool:
        return self.sized

    @property
    def corrects(self) -> bool:
        return self.sized and self.sequential

    def plan(self, layer: Hidden, limit: Limit) -> Plan:
        order, spent = [], 0.0
        for unit, cost in itertools.islice(cheapest_units(layer, self.sized), len(layer) - limit.fewest):
            if (spent := spent + cost) > limit.error:
                break
            order.append(unit)
        removed = np.array(order, dtype=np.intp)
        return self._fitted(layer, np.setdiff1d(np.arange(len(layer)), removed), removed)

    def follow(self, plan: Plan, layer: Hidden) -> Plan:
        return self._fitted(layer, plan.kept, plan.removed)

    def _fitted(self, layer: Hidden, kept: Indices, removed: Indices) -> Plan:
        moments, ridge = layer.moments(centred=True), _ridge(layer, self.sized)
        coefficients = regression.regress(moments, layer.columns(kept), layer.columns(removed), ridge)
        return Plan(kept, removed, coefficients, centred=True)


def cheapest_units(layer: Hidden, sized: bool) -> Iterator[tuple[int, float]]:
    """In the order in which they go, each with its cost: in the model's output, if the layer knows that."""
    products = layer.products if layer.felt is None else layer.felt.T @ layer.felt
    precision = regression.inverse(layer.moments(centred=True), _ridge(layer, sized))
    yield from regression.eliminations(precision, products, block=layer.block)


def _ridge(layer: Hidden, sized: bool) -> float:
    """On few records any unit seems to be a mix of the others. A budget has held-out records against that."""
    return 1e-7 + sized * min(0.9, 0.3 * max(0.0, len(layer.mean) / layer.records - 0.15))


class WeightNorm(Merger):
    """The baseline: deletes the units of smallest outgoing norm |w_i|, down to a size, and mends nothing.

    Args:
        widths: One width for each merged layer.
        share: The share that is removed, in place of `widths`.
        of: What `share` is of, as for `Merger`.

    Example:
        >>> model[2].weight.data[:, :4] = 0
        >>> merge_units(model, loader, WeightNorm(widths=[12]))
        [Merged(layer='0', before=16, after=12, mmse=0.0, relative_error=0.0)]
    """

    def __init__(self, widths: Sequence[int] | None = None, share: float | None = None, of: str = "units") -> None:
        super().__init__(widths=widths, share=share, of=of)
        if not self.sized:
            raise InputError("WeightNorm has no budget. Give it widths, or a share.")

    def plan(self, layer: Hidden, limit: Limit) -> Plan:
        squares = layer.products.diagonal().reshape(len(layer), -1).sum(axis=1)
        removed, kept = np.split(squares.argsort(kind="stable"), [len(layer) - limit.fewest])
        return Plan(np.sort(kept), removed, np.zeros((len(removed), len(kept))), centred=False)
