"""Means over a batch's examples, for each weight of one layer."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from regrow.driver.passes import Call
from regrow.models.weights import Weight
from regrow.ops.batch import FORMS, Form, Update, column_means, examples_at_once

Multipliers = Callable[[int], Tensor | float]
"""For a count of examples: one number, or one for each."""


def by_span(calls: Sequence[Call]) -> dict[tuple[int, int] | None, list[Call]]:
    spans: dict[tuple[int, int] | None, list[Call]] = {}
    for call in calls:
        spans.setdefault(call.rows, []).append(call)
    return spans


def by_rows(update: Update, weight: Weight, calls: Sequence[Call]) -> Iterator[tuple[Update, list[Call]]]:
    """The update for each span of outputs that calls compute. A computed weight takes the place of the parameter."""
    if calls[-1].applied is not None:
        update = update._replace(weights=weight.matrix(calls[-1].applied).float())
    spans = by_span(calls)
    if None not in spans or len(spans) > 1:
        update = update._replace(trace=update.trace.mul_(update.kept), kept=1.0)
    for span, own in spans.items():
        rows = slice(*span) if span else None
        yield update._replace(trace=update.trace[rows], weights=update.weights[rows]) if rows else update, own


def add_mean_input(update: Update, weight: Weight, calls: Sequence[Call]) -> None:
    """Of form(x), over the examples, positions and calls."""
    total = reduce(torch.add, [_mean_input(call, update.form, weight) for call in calls])
    wide = total if total.shape[1] > 1 or weight.shape[1] == 1 else total.expand(weight.shape)
    update._replace(scale=update.scale / len(calls)).by(wide)


def _mean_input(call: Call, form: Form, weight: Weight) -> Tensor:
    """[groups, fan-in]. For an embedding that is tied to a Linear layer, [outputs, 1]."""
    if call.wiring.embedding:
        shares = call.inputs.flatten().bincount(minlength=len(weight.parameter)).float() / call.inputs.numel()
        return shares[None] if weight.wiring.transposed else shares[:, None]
    if not call.wiring.kernel:
        return column_means(call.inputs.flatten(0, -2), form)
    mean = column_means(call.inputs.flatten(1), form).view(1, *call.inputs.shape[1:])
    return call.input_patches(mean)[0].mean(dim=1)


def add_mean_gradient(update: Update, weight: Weight, calls: Sequence[Call], multipliers: Multipliers) -> None:
    """Of form(multiplier * an example's part of the gradient).

    Uses of a shared weight on equally many examples are taken to be of the same ones, as further positions.
    """
    by_size: dict[int, list[Call]] = {}
    for call in calls:
        by_size.setdefault(call.examples, []).append(call)
    update = update._replace(scale=update.scale / max(by_size))
    for examples, same in by_size.items():
        multiplier = multipliers(examples)
        multiplier = multiplier.view(-1, 1, 1, 1) if isinstance(multiplier, Tensor) else multiplier
        dense, lookups = ([call for call in same if call.wiring.embedding is kind] for kind in (False, True))
        slopes = _joined([call.output_patches() for call in dense]) * multiplier if dense else None
        if slopes is not None:
            count = examples_at_once(update.weights, *slopes.shape[1:3])
            for first in range(0, examples, count):
                inputs = _joined([call.input_patches(call.inputs[first : first + count]) for call in dense])
                update.by_gradients(slopes[first : first + count], inputs)
                update = update._replace(kept=1.0)
        if lookups:
            pulls = _joined([call.output_patches() for call in lookups]) * multiplier
            tied = None if slopes is None else (slopes, _joined([call.input_patches() for call in dense]))
            tokens = torch.cat([call.inputs.reshape(examples, -1) for call in lookups], dim=1)
            update.by(weight.matrix(_lookup_total(weight.parameter, update.form, tokens, pulls[:, 0], tied)))
            update = update._replace(kept=1.0)


def _lookup_total(
    table: Tensor, form: Form, tokens: Tensor, pulls: Tensor, tied: tuple[Tensor, Tensor] | None
) -> Tensor:
    """What an embedding's lookups add to the sum of form(each example's gradient), beyond a `tied` layer's patches."""
    total = torch.zeros(table.shape, device=table.device)
    for example, (own, gradients) in enumerate(zip(tokens, pulls, strict=True)):
        rows, places = own.unique(return_inverse=True)
        sums = gradients.new_zeros(len(rows), table.shape[1]).index_add_(0, places, gradients)
        dense = torch.zeros_like(sums) if tied is None else tied[0][example, 0][:, rows].T @ tied[1][example, 0]
        total[rows] += FORMS[form](dense + sums) - FORMS[form](dense)
    return total


def _joined(patches: Sequence[Tensor]) -> Tensor:
    return (patches[0] if len(patches) == 1 else torch.cat(list(patches), dim=2)).float()
