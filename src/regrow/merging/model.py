"""Merges the hidden units of a torch model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from regrow.errors import InputError
from regrow.merging.angles import Grouped
from regrow.merging.merger import Hidden, Merger, Plan
from regrow.merging.moments import Moments, Sample
from regrow.merging.validation import validated_plan
from regrow.models.averages import Average, averages_of
from regrow.models.coverage import Coverage
from regrow.models.layers import Selection, trained_by
from regrow.models.listening import Heard, hearing
from regrow.models.products import is_layer, wiring_of
from regrow.models.running import Forward, call_on_inputs, evaluating, on_device, swapped, unfused_attention
from regrow.models.surgery import keep_units
from regrow.models.units.checking import why_not_cut
from regrow.models.units.choosing import chosen_groups
from regrow.models.units.groups import Slice, UnitGroup, reader_bias
from regrow.models.units.survey import survey
from regrow.models.units.tracing import Trace

OnMerge = Callable[[str, tuple[int, ...]], None]
"""Hears a layer's name, and the indices of the units that it has lost."""
Statistics = Mapping[str, Sample]


class Merged(NamedTuple):
    """One layer's widths, and the change in the next layer's pre-activations. The errors are NaN if it had diverged.

    Args:
        layer: Its name in the model.
        before: Its width before the merge.
        after: Its width after it.
        mmse: The mean squared change in the next layer's pre-activation vector, over `before` (Brantley 2016).
        relative_error: That mean squared change as a share of the pre-activations' variance.

    Example:
        >>> [merged] = merge_units(model, loader, LeastSquares(budget=0.05))
        >>> merged.layer, merged.after < merged.before, merged.relative_error <= 0.05
        ('0', True, True)
    """

    layer: str
    before: int
    after: int
    mmse: float
    relative_error: float


def merge_units(
    model: nn.Module,
    batches: Iterable[Any],
    merger: Merger | None = None,
    layers: Selection = None,
    optimizers: Sequence[Optimizer] = (),
    forward: Forward = call_on_inputs,
    averages: nn.Module | Sequence[nn.Module] = (),
    exclude: Selection = None,
) -> list[Merged]:
    """Shrinks the model's fully connected hidden layers in place, after one pass over `batches`.

    Args:
        model: Any torch model.
        batches: Each is the inputs, or a sequence that starts with them.
        merger: By default `Grouped()`, BCAP's search (Brantley 2016).
        layers: Names, patterns or types. By default all hidden Linear layers, but for those that no given optimizer
            trains.
        optimizers: They keep the state of the units that stay.
        forward: `forward(model, batch)` runs a batch of any other form. In a dict, the positions at which
            "attention_mask" is 0 count for nothing.
        averages: Running averages of the model, such as an EMA, which shrink alike. Each takes one more pass.
        exclude: Names, patterns or types of layers whose units stay.

    Example:
        >>> [(merged.layer, merged.before, merged.after) for merged in merge_units(model, loader, Pairwise(widths=[9]))]
        [('0', 16, 9)]
    """
    merger, followers = merger or Grouped(), averages_of(model, averages)
    batches = list(batches) if followers and isinstance(batches, Iterator) else batches
    with evaluating(model):  # A loader draws its order from torch's random state.
        first = list(islice(batches, 1))
    if not first:
        raise InputError("There are no batches. Pass some that reach the layers.")
    batches, run = chain(first, batches) if isinstance(batches, Iterator) else batches, runner(model, first[0], forward)
    groups, coverage = mergeable(Trace(model).run(run), run, (layers, exclude), merger, optimizers)
    coverage.announce("merge_units")
    return shrink(
        groups,
        lambda: measure(model, groups, batches, forward, hold_out=merger.budgeted),
        merger,
        optimizers,
        followers,
    )


def shrink(
    groups: Sequence[UnitGroup],
    measured: Callable[[], Statistics],
    merger: Merger,
    optimizers: Sequence[Optimizer],
    averages: Sequence[Average],
    first_widths: Mapping[str, int] | None = None,
    on_merge: OnMerge | None = None,
) -> list[Merged]:
    """`measured` passes the data through the model: as it is, and then with each average's weights."""
    statistics, followers = measured(), []
    for average in averages:
        with swapped(average.pairs()):
            followers.append((average, measured()))
    return merge(groups, statistics, merger, optimizers, first_widths, followers, on_merge)


def runner(model: nn.Module, batch: Any, forward: Forward = call_on_inputs) -> Callable[[], object]:
    return partial(forward, model, on_device(batch, next(model.parameters()).device))


def mergeable(
    trace: Trace,
    run: Callable[[], object],
    choice: tuple[Selection, Selection],
    merger: Merger,
    optimizers: Sequence[Optimizer] = (),
) -> tuple[list[UnitGroup], Coverage]:
    """`run` calls the model on one batch, to check each group. `choice` is `layers` and `exclude`."""

    @cache
    def objection(group: UnitGroup) -> str | None:
        if len(group.main_readers) < len(group.readers):
            return "the next layers read them after different activations"
        if any(not reader.wiring or reader.wiring.kernel or reader.positions.shape[1] > 1 for reader in group.readers):
            return "a layer reads each of them in several places"
        return why_not_cut(trace.model, run, group)

    def is_dense(module: nn.Module) -> bool:
        return is_layer(module) and not wiring_of(module).kernel

    trained = trained_by(trace.model, optimizers) if optimizers else lambda _: True
    groups, coverage = chosen_groups(trace.model, survey(trace), choice, trained, "merged", is_dense, objection)
    merger.check([group.name for group in groups])
    return groups, coverage


def groups_of(model: nn.Module, batch: Any, merger: Merger, layers: Selection = None) -> list[UnitGroup]:
    run = runner(model, batch)
    return mergeable(Trace(model).run(run), run, (layers, None), merger)[0]


def measure(
    model: nn.Module,
    groups: Sequence[UnitGroup],
    batches: Iterable[Any],
    forward: Forward = call_on_inputs,
    distributed: bool = False,
    hold_out: bool = True,
) -> Statistics:
    """In evaluation mode. `hold_out` is for a merger with a budget."""
    moments = {group.name: Moments(hold_out) for group in groups}

    def hear(reader: Slice, own: Moments, heard: Heard) -> None:
        if heard.product.weight.shape == reader.tensor.shape and (inputs := heard.product.inputs).numel():
            rows = reader.read(inputs)[..., 0].unflatten(0, (len(inputs) if inputs.dim() > 1 else 1, -1))
            own.add(rows, tokens.bool() if tokens is not None and tokens.shape == inputs.shape[:-1] else None)

    with ExitStack() as hooks, evaluating(model), unfused_attention(), torch.compiler.set_stance("force_eager"):
        for group, own in zip(groups, moments.values(), strict=True):
            hooks.enter_context(hearing(model, [group.readers[0].module], partial(hear, group.readers[0], own)))
        for batch in batches:
            batch = on_device(batch, groups[0].readers[0].tensor.device)
            tokens = _attention_mask(batch)
            forward(model, batch)
    if unseen := [name for name, own in moments.items() if not own.records]:
        raise InputError(f"No data reached {unseen[0]}. Pass batches and a `forward` that do, or `exclude` it.")
    return {name: own.statistics(distributed) for name, own in moments.items()}


def _attention_mask(batch: Any) -> torch.Tensor | None:
    """Beside a decoder's tokens, it would be of the wrong ones."""
    if not isinstance(batch, Mapping) or any(str(key).startswith("decoder_") for key in batch):
        return None
    return batch.get("attention_mask")


@torch.no_grad()
def merge(
    groups: Sequence[UnitGroup],
    statistics: Statistics,
    merger: Merger,
    optimizers: Sequence[Optimizer] = (),
    first_widths: Mapping[str, int] | None = None,
    averages: Sequence[tuple[Average, Statistics]] = (),
    on_merge: OnMerge | None = None,
) -> list[Merged]:
    """Works from the last layer to the first, so that no merge outdates the statistics of one still to come."""
    reports = []
    for place, group in reversed(list(enumerate(groups))):
        layer = _hidden(group, statistics)
        if not np.isfinite(layer.scale):  # A diverged network has nothing to merge, and its run reports that.
            reports.append(Merged(group.name, len(layer), len(layer), np.nan, np.nan))
            continue
        limit = merger.limit(layer, place, (first_widths or {}).get(group.name, len(layer)))
        plan = (
            validated_plan(merger, layer, statistics[group.name], limit)
            if merger.budgeted
            else merger.plan(layer, limit)
        )
        for average, own_statistics in averages:
            own = _hidden(twin := average.group(group), own_statistics)
            _carry_out(merger.follow(plan, own), twin, own, (), optimizers)
        error, removed = _carry_out(plan, group, layer, groups, optimizers), tuple(sorted(plan.removed.tolist()))
        errors = error / len(layer), error and (error / layer.scale if layer.scale else np.inf)
        reports.append(Merged(group.name, len(layer), len(plan.kept), *errors))
        if on_merge:
            on_merge(group.name, removed)
    return reports[::-1]


def _hidden(group: UnitGroup, statistics: Statistics) -> Hidden:
    outgoing = torch.cat([reader.by_output()[..., 0] for reader in group.readers]).cpu().double().numpy()
    has_bias = all(reader_bias(reader) is not None for reader in group.readers)
    return Hidden(*statistics[group.name][:2], outgoing, has_bias)


def _carry_out(
    plan: Plan, group: UnitGroup, layer: Hidden, others: Sequence[UnitGroup], optimizers: Sequence[Optimizer]
) -> float:
    """Returns the mean squared change in the next layer's pre-activations."""
    gain, shift, error = plan.changes(layer)
    if len(plan.removed):
        keep_units(group, plan.kept, others, optimizers)
        weights = [reader.by_output()[..., 0] for reader in group.readers]
        gains, shifts = (torch.from_numpy(change).split(list(map(len, weights))) for change in (gain, shift))
        for reader, own, own_gain, own_shift in zip(group.readers, weights, gains, shifts, strict=True):
            own += own_gain.to(own)
            if (bias := reader_bias(reader)) is not None:
                bias += own_shift.to(bias)
    return error
