"""Removal with a least-squares refit, and the baseline without one."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from regrow.errors import InputError
from regrow.merging.merger import Hidden, Limit, Merger, Plan
from regrow.ops import regression


class LeastSquares(Merger):
    """Removes the unit that the others and a constant can best replace, and hands its weights over to them.

    With the activations' covariance C, removing unit i with outgoing weights w_i costs |w_i|^2 / inv(C)_ii: the step
    of Optimal Brain Surgeon (Hassibi and Stork, 1993), for whole units. BCAP's merge (Brantley 2016) is the special
    case in which one unit alone stands in.

    Args:
        budget: As for `Merger`. It spends all of its budget, so the default is a tenth of BCAP's.
        **limits: `epsilon`, `widths` and `keep`, as for `Merger`.

    Example:
        >>> linear = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2))  # Its 16 units span 8 dimensions.
        >>> merge_units(linear, loader, LeastSquares())[0].after
        8
    """

    def __init__(self, budget: float = 1e-4, **limits: Any) -> None:
        super().__init__(budget, **limits)

    def plan(self, layer: Hidden, limit: Limit) -> Plan:
        moments, order, spent = layer.moments(centred=True), [], 0.0
        cheapest = regression.eliminations(regression.inverse(moments), layer.products)
        for unit, cost in itertools.islice(cheapest, len(layer) - limit.fewest):
            if (spent := spent + cost) > limit.error:
                break
            order.append(unit)
        removed = np.array(order, dtype=np.intp)
        kept = np.setdiff1d(np.arange(len(layer)), removed)
        return Plan(kept, removed, regression.regress(moments, kept, removed), centred=True)

    def follow(self, plan: Plan, layer: Hidden) -> Plan:
        return plan._replace(coefficients=regression.regress(layer.moments(centred=True), plan.kept, plan.removed))


class WeightNorm(Merger):
    """The baseline: deletes the units of smallest outgoing norm |w_i|, down to `widths`, and mends nothing.

    Args:
        widths: One width for each merged layer.

    Example:
        >>> model[2].weight.data[:, :4] = 0
        >>> merge_units(model, loader, WeightNorm(widths=[12]))
        [Merged(layer='0', before=16, after=12, mmse=0.0, relative_error=0.0)]
    """

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__(widths=widths)
        if not widths:
            raise InputError("WeightNorm has no budget. Give it widths.")

    def plan(self, layer: Hidden, limit: Limit) -> Plan:
        removed, kept = np.split(layer.products.diagonal().argsort(kind="stable"), [len(layer) - limit.fewest])
        return Plan(np.sort(kept), removed, np.zeros((len(removed), len(kept))), centred=False)
