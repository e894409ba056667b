"""Carries out a merger's plans on a torch model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from regrow.errors import SettingWarning
from regrow.merging import readings
from regrow.merging.calibration import Statistics
from regrow.merging.merger import Hidden, Merger, Plan
from regrow.merging.sensitivity import felt
from regrow.merging.validation import validated_plan
from regrow.models.averages import Average
from regrow.models.surgery import keep_units
from regrow.models.units.groups import Slice, UnitGroup
from regrow.ops.regression import Indices

OnMerge = Callable[[str, tuple[int, ...]], None]
"""Hears a layer's name, and the indices of the units that it has lost."""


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


@dataclass
class Merging:
    """`first_widths` are those before any earlier merge, by the groups' names."""

    groups: Sequence[UnitGroup]
    merger: Merger
    optimizers: Sequence[Optimizer] = ()
    first_widths: Mapping[str, int] = field(default_factory=dict)
    on_merge: OnMerge | None = None
    sensitivities: dict[Slice, Tensor] = field(default_factory=dict)
    outputs_left: dict[nn.Module, Tensor] = field(default_factory=dict)
    """For each layer that has lost outputs, the places that the others had."""

    def first_width(self, group: UnitGroup) -> int:
        return self.first_widths.get(group.name, group.count)

    def warn_of_idle_sizes(self) -> None:
        merger = self.merger
        for place, group in enumerate(self.groups if merger.sized and merger.of == "units" else ()):
            first = self.first_width(group)
            if (width := merger.width(place, first)) > first or (merger.share and width == first):
                asked = f"a share of {merger.share}" if merger.share else f"a width of {width}"
                message = f"{group.name} has {first} units, so {asked} removes none."
                warnings.warn(message, SettingWarning, stacklevel=1)

    def hidden(self, group: UnitGroup, statistics: Statistics) -> Hidden:
        def through(reader: Slice, weights: Tensor) -> Tensor:
            sums = self.sensitivities[reader]
            if (left := self.outputs_left.get(reader.module)) is not None:
                sums = sums[left] if sums.dim() == 1 else sums[left][:, left]
            return felt(sums, weights)

        layer = readings.hidden(group, statistics[group.name])
        layer.felt = readings.outgoing(group, through) if self.sensitivities else None
        return layer

    @torch.no_grad()
    def merge(self, statistics: Statistics, averages: Sequence[tuple[Average, Statistics]] = ()) -> list[Merged]:
        """The groups that were measured, from the last to the first, so that no merge outdates another's statistics."""
        measured = [group for group in self.groups if group.name in statistics]
        return [self._merge(group, statistics, averages) for group in measured[::-1]][::-1]

    def _merge(
        self, group: UnitGroup, statistics: Statistics, averages: Sequence[tuple[Average, Statistics]]
    ) -> Merged:
        merger, sample = self.merger, statistics[group.name]
        layer = self.hidden(group, statistics)
        if not np.isfinite(layer.scale):  # A diverged network has nothing to merge, and its run reports that.
            return Merged(group.name, len(layer), len(layer), np.nan, np.nan)
        if merger.weighs and sample.records < len(layer.mean):
            message = "A layer has more inputs than the batches have records, so its merge will fit little else."
            warnings.warn(f"{message} Pass more batches.", SettingWarning, stacklevel=1)
        limit = merger.limit(layer, self.groups.index(group), self.first_width(group))
        plan = validated_plan(merger, layer, sample, limit) if merger.budgeted else merger.plan(layer, limit)
        for average, own_statistics in averages:
            own = readings.hidden(twin := average.group(group), own_statistics[group.name])
            self._carry_out(merger.follow(plan, own), twin, own, ())
        self._note_outputs(group, plan.removed)
        error = self._carry_out(plan, group, layer, self.groups)
        if self.on_merge:
            self.on_merge(group.name, tuple(sorted(plan.removed.tolist())))
        relative = error and (error / layer.scale if layer.scale else np.inf)
        return Merged(group.name, len(layer), len(plan.kept), error / len(layer), relative)

    def _note_outputs(self, group: UnitGroup, removed: Indices) -> None:
        for layer, part in {part.module: part for part in group.producers}.items():
            gone = np.concatenate([own.positions[removed].ravel() for own in group.producers if own.module is layer])
            left = self.outputs_left.get(layer, torch.arange(part.tensor.shape[part.axis]))
            self.outputs_left[layer] = torch.from_numpy(np.delete(left.numpy(), gone))

    def _carry_out(self, plan: Plan, group: UnitGroup, layer: Hidden, others: Sequence[UnitGroup]) -> float:
        """Returns the mean squared change in the next layer's pre-activations."""
        if not len(plan.removed):
            return 0.0
        gain, shift, error = plan.changes(layer)
        keep_units(group, plan.kept, others, self.optimizers)
        readings.add_to_readers(group, gain, shift)
        return error
