"""Keeps a merger within its budget on records that it has not fitted."""

import math
import warnings

import numpy as np

from regrow.errors import SettingWarning
from regrow.merging.merger import Hidden, Limit, Merger, Plan
from regrow.merging.moments import Sample

_FEWEST_RECORDS, _RECORDS_TO_HALF_TRUST = 7, 100


def validated_plan(merger: Merger, layer: Hidden, sample: Sample, limit: Limit) -> Plan:
    """The plan from all records, with no more removals than pass a trial.

    In a trial the merger removes that many units knowing only the records that are not held out, and its error on
    the others must be within the limit, by a margin that grows as they get fewer.
    """
    plan, part = merger.plan(layer, limit), sample.held_out
    if part is None or not len(plan.removed):
        return plan
    nothing = Plan(np.arange(len(layer)), np.arange(0), np.zeros((0, len(layer))), centred=False)
    if part.records < _FEWEST_RECORDS:
        message = f"No units are merged: {sample.records} records are too few to check a budget. Pass more examples."
        warnings.warn(message, SettingWarning, stacklevel=1)
        return nothing
    fitted, held_out = (layer.on(own.mean, own.covariance) for own in (sample.without(part), part))
    count, allowed = len(plan.removed), limit.error * part.records / (part.records + _RECORDS_TO_HALF_TRUST)
    while count:
        trial = merger.plan(fitted, Limit(math.inf, len(layer) - count, False))
        if (error := held_out.error(*trial.difference(fitted))) <= allowed:
            break
        count = _fewer(count, allowed / error)
    if count == len(plan.removed):
        return plan
    return merger.plan(layer, limit._replace(fewest=len(layer) - count)) if count else nothing


def _fewer(count: int, ratio: float) -> int:
    """The error grows faster than the count, typically as its cube."""
    return int(count * min(0.97, max(0.5, ratio ** (1 / 3))))
