"""Means over a batch's examples, for each weight of one layer."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regrow.driver.patches import input_patches, output_patches
from regrow.driver.recorder import Call
from regrow.ops.backend import at_once
from regrow.ops.traces import FORMS, Form

_IN_PLACE: dict[Form, Callable[[Tensor], Tensor]] = {
    "plain": torch.positive,
    "abs": Tensor.abs_,
    "square": Tensor.square_,
}


class Factors(NamedTuple):
    """`scale * matrix`. The matrix is [outputs, fan-in], or has one row for each group of outputs."""

    matrix: Tensor
    scale: float


def mean_input(calls: Sequence[Call], form: Form) -> Factors | None:
    """Of form(x), over the examples, positions and calls."""
    means = [
        input_patches(call.layer, FORMS[form](call.inputs).mean(dim=0, keepdim=True, dtype=torch.float32))[0].mean(
            dim=1
        )
        for call in calls
    ]
    return Factors(reduce(torch.add, means), 1 / len(means)) if means else None


def mean_gradient(calls: Sequence[Call], form: Form, multipliers: Callable[[int], Tensor | float]) -> Factors | None:
    """Of form(multiplier * an example's part of the gradient). `multipliers(examples)` gives one, or one for each.

    Uses of a shared weight on equally many examples are taken to be of the same ones, and add up first.
    """
    by_size: dict[int, list[Call]] = {}
    for call in calls:
        by_size.setdefault(call.examples, []).append(call)
    totals = [_gradient_total(same, form, multipliers(examples)) for examples, same in by_size.items()]
    return Factors(reduce(torch.add, totals), 1 / max(by_size)) if totals else None


def _gradient_total(calls: Sequence[Call], form: Form, multipliers: Tensor | float) -> Tensor:
    first, weight = calls[0], calls[0].layer.weight
    if isinstance(multipliers, Tensor):
        multipliers = multipliers[:, None, None, None]
    slopes = [output_patches(call.layer, call.gradient).float() * multipliers for call in calls]
    if len(calls) == 1 and slopes[0].shape[1:3] == (1, 1):  # One outer product an example, so the form factorises.
        inputs = first.inputs if isinstance(first.layer, nn.Linear) else input_patches(first.layer, first.inputs)
        return _IN_PLACE[form](slopes[0][:, 0, 0]).T @ FORMS[form](inputs.reshape(first.examples, -1).float())
    total = torch.zeros(len(weight), weight[0].numel(), device=weight.device)
    size = total.numel() + total.shape[1] * slopes[0].shape[1] * slopes[0].shape[2]
    for start in range(0, first.examples, count := at_once(size, total.device)):
        some = slice(start, start + count)
        products = (
            slope[some].mT @ input_patches(call.layer, call.inputs[some].float())
            for slope, call in zip(slopes, calls, strict=True)
        )
        total += _IN_PLACE[form](reduce(Tensor.add_, products)).sum(dim=0).view_as(total)
    return total
