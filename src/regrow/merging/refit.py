"""Removal with a least-squares refit, and the baseline without one."""

import itertools
from typing import Any

import numpy as np

from regrow.errors import InputError
from regrow.merging.merger import Hidden, Limit, Merger, Plan
from regrow.ops import regression


class LeastSquares(Merger):
    """Removes the unit that the others and a constant can best replace, and hands its weights over to them.

    With the activations' covariance C, removing unit i costs |w_i|^2 / inv(C)_ii. BCAP's merge is the special
    case in which one unit alone stands in. It spends all of its budget, so the default is a tenth of BCAP's.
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
    """The baseline: deletes the units with the smallest outgoing weights, down to `widths`, and mends nothing."""

    def plan(self, layer: Hidden, limit: Limit) -> Plan:
        if not limit.forced:
            raise InputError("WeightNorm has no budget. Give it widths.")
        removed, kept = np.split(layer.products.diagonal().argsort(kind="stable"), [len(layer) - limit.fewest])
        return Plan(np.sort(kept), removed, np.zeros((len(removed), len(kept))), centred=False)
