"""Means over a batch's examples, for each weight of one layer."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from regrow.driver.patches import input_patches, output_patches
from regrow.driver.recorder import Call
from regrow.ops.batch import Form, Update, column_means, examples_at_once


def add_mean_input(update: Update, calls: Sequence[Call]) -> None:
    """Of form(x), over the examples, positions and calls."""
    total = reduce(torch.add, [_mean_input(call, update.form) for call in calls])
    update._replace(scale=update.scale / len(calls)).by(total)


def _mean_input(call: Call, form: Form) -> Tensor:
    """[groups, fan-in]."""
    if isinstance(call.layer, nn.Linear):
        return column_means(call.inputs.flatten(0, -2), form)
    mean = column_means(call.inputs.flatten(1), form).view(1, *call.inputs.shape[1:])
    return input_patches(call.layer, mean)[0].mean(dim=1)


def add_mean_gradient(update: Update, calls: Sequence[Call], multipliers: Callable[[int], Tensor | float]) -> None:
    """Of form(multiplier * an example's part of the gradient). `multipliers(examples)` gives one, or one for each.

    Uses of a shared weight on equally many examples are taken to be of the same ones, as further positions.
    """
    by_size: dict[int, list[Call]] = {}
    for call in calls:
        by_size.setdefault(call.examples, []).append(call)
    update = update._replace(scale=update.scale / max(by_size))
    for examples, same in by_size.items():
        multiplier = multipliers(examples)
        slopes = _joined([output_patches(call.layer, call.gradient) for call in same])
        slopes = slopes * (multiplier.view(-1, 1, 1, 1) if isinstance(multiplier, Tensor) else multiplier)
        count = examples_at_once(update.weights, *slopes.shape[1:3])
        for first in range(0, examples, count):
            inputs = _joined([input_patches(call.layer, call.inputs[first : first + count]) for call in same])
            update.by_gradients(slopes[first : first + count], inputs)
            update = update._replace(kept=1.0)


def _joined(patches: Sequence[Tensor]) -> Tensor:
    return (patches[0] if len(patches) == 1 else torch.cat(list(patches), dim=2)).float()
