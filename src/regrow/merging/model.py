"""Merges the hidden units of a torch model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn
from torch.optim import Optimizer

from regrow.errors import InputError
from regrow.merging.angles import Grouped
from regrow.merging.merger import Hidden, Merger, Plan
from regrow.merging.moments import Moments
from regrow.models.averages import Average, averages_of
from regrow.models.coupling import Coupling, couplings
from regrow.models.layers import Selection, trained_by
from regrow.models.running import evaluating, swapped, unfused_attention
from regrow.models.surgery import keep_units
from regrow.ops.regression import Floats

Forward = Callable[[Any, Any], object]
OnMerge = Callable[[str, tuple[int, ...]], None]
"""Hears a layer's name, and the indices of the units that it has lost."""
Statistics = Mapping[str, tuple[Floats, Floats]]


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


def call_on_inputs(model: nn.Module, batch: Any) -> object:
    """A batch is the inputs, or a sequence that starts with them."""
    if isinstance(batch, Mapping):
        raise InputError("A batch is a dict. Say how to run it: forward=lambda model, batch: model(batch['x']).")
    return model(batch[0] if isinstance(batch, Sequence) else batch)


def merge_units(
    model: nn.Module,
    batches: Iterable[Any],
    merger: Merger | None = None,
    layers: Selection = None,
    optimizers: Sequence[Optimizer] = (),
    forward: Forward = call_on_inputs,
    averages: nn.Module | Sequence[nn.Module] = (),
) -> list[Merged]:
    """Shrinks the model's fully connected hidden layers in place, after one pass over `batches`.

    Args:
        model: Any torch model.
        batches: Each is the inputs, or a sequence that starts with them.
        merger: By default `Grouped()`, BCAP's search (Brantley 2016).
        layers: Names, patterns or types. By default all hidden Linear layers, but for those that no given optimizer
            trains.
        optimizers: They keep the state of the units that stay.
        forward: `forward(model, batch)` runs a batch of any other form.
        averages: Running averages of the model, such as an EMA, which shrink alike. Each takes one more pass.

    Example:
        >>> [(merged.layer, merged.before, merged.after) for merged in merge_units(model, loader, Pairwise(widths=[9]))]
        [('0', 16, 9)]
    """
    merger, followers = merger or Grouped(), averages_of(model, averages)
    coupled = mergeable(model, layers, merger, optimizers)
    batches = list(batches) if followers and isinstance(batches, Iterator) else batches
    return shrink(coupled, lambda: measure(model, coupled, batches, forward), merger, optimizers, followers)


def shrink(
    coupled: Sequence[Coupling],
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
    return merge(coupled, statistics, merger, optimizers, first_widths, followers, on_merge)


def mergeable(
    model: nn.Module, layers: Selection, merger: Merger, optimizers: Sequence[Optimizer] = ()
) -> list[Coupling]:
    trained = trained_by(model, optimizers) if optimizers else lambda _: True
    coupled = couplings(model, layers, nn.Linear, "merged", trained)
    for coupling in coupled:
        if not coupling.one_signal:
            raise InputError(
                f"The units of {coupling.name} cannot be merged: the next layers read them after different "
                "activations. Leave it out of `layers`."
            )
    merger.check([coupling.name for coupling in coupled])
    return coupled


def measure(
    model: nn.Module,
    coupled: Sequence[Coupling],
    batches: Iterable[Any],
    forward: Forward = call_on_inputs,
    distributed: bool = False,
) -> Statistics:
    """Each layer's mean and covariance, in evaluation mode."""
    moments = {coupling.name: Moments() for coupling in coupled}
    handles = [
        coupling.consumers[0].register_forward_pre_hook(lambda _, inputs, own=own: own.add(inputs[0]))
        for coupling, own in zip(coupled, moments.values(), strict=True)
    ]
    try:
        with evaluating(model), unfused_attention(), torch.compiler.set_stance("force_eager"):
            for batch in batches:
                forward(model, move_data_to_device(batch, coupled[0].producer.weight.device))
    finally:
        for handle in handles:
            handle.remove()
    if unseen := [name for name, own in moments.items() if not own.records]:
        raise InputError(f"No data reached {unseen[0]}. Pass batches that do, or leave it out of `layers`.")
    return {name: own.statistics(distributed) for name, own in moments.items()}


@torch.no_grad()
def merge(
    coupled: Sequence[Coupling],
    statistics: Statistics,
    merger: Merger,
    optimizers: Sequence[Optimizer] = (),
    first_widths: Mapping[str, int] | None = None,
    averages: Sequence[tuple[Average, Statistics]] = (),
    on_merge: OnMerge | None = None,
) -> list[Merged]:
    """Works from the last layer to the first, so that no merge outdates the statistics of one still to come."""
    reports = []
    for place, coupling in reversed(list(enumerate(coupled))):
        layer = _hidden(coupling, statistics)
        if not np.isfinite(layer.scale):  # A diverged network has nothing to merge, and its run reports that.
            reports.append(Merged(coupling.name, len(layer), len(layer), np.nan, np.nan))
            continue
        plan = merger.plan(layer, merger.limit(layer, place, (first_widths or {}).get(coupling.name, len(layer))))
        for average, own_statistics in averages:
            own = _hidden(twin := average.coupling(coupling), own_statistics)
            _carry_out(merger.follow(plan, own), twin, own, optimizers)
        error, removed = _carry_out(plan, coupling, layer, optimizers), tuple(sorted(plan.removed.tolist()))
        errors = error / len(layer), error and error / layer.scale
        reports.append(Merged(coupling.name, len(layer), len(plan.kept), *errors))
        if on_merge:
            on_merge(coupling.name, removed)
    return reports[::-1]


def _hidden(coupling: Coupling, statistics: Statistics) -> Hidden:
    outgoing = torch.cat([consumer.weight for consumer in coupling.consumers]).cpu().double().numpy()
    has_bias = all(consumer.bias is not None for consumer in coupling.consumers)
    return Hidden(*statistics[coupling.name], outgoing, has_bias)


def _carry_out(plan: Plan, coupling: Coupling, layer: Hidden, optimizers: Sequence[Optimizer]) -> float:
    """Returns the mean squared change in the next layer's pre-activations."""
    gain, shift, error = plan.changes(layer)
    if len(plan.removed):
        keep_units(coupling, torch.from_numpy(plan.kept), optimizers)
        rows = [len(consumer.weight) for consumer in coupling.consumers]
        gains, shifts = (torch.from_numpy(change).split(rows) for change in (gain, shift))
        for consumer, own_gain, own_shift in zip(coupling.consumers, gains, shifts, strict=True):
            consumer.weight += own_gain.to(consumer.weight)
            if consumer.bias is not None:
                consumer.bias += own_shift.to(consumer.bias)
    return error
