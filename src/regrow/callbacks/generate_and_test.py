"""Replacement of hidden units."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from regrow.callbacks import dormancy
from regrow.callbacks.decorrelator import Decorrelator
from regrow.callbacks.trainer import MethodCallback
from regrow.criteria import Criterion, Refit, UnitCriterion
from regrow.criteria.units import OutgoingSum
from regrow.engine import Method
from regrow.engine.schedules import Periodic, Rate, too_late
from regrow.errors import InputError, SettingWarning, checked, fraction, one_of, whole
from regrow.generators import Generator
from regrow.models.layers import Selection
from regrow.ops import random, regression, selection
from regrow.views import Field, Needs, Network, Part, Units, View
from regrow.views.network import Saved
from regrow.views.state import Fields, States

_EVERY, _SHARE = 20_000, 0.2


class _Renewal(NamedTuple):
    units: Units
    chosen: Tensor
    incoming: Tensor
    utility: Tensor


class GenerateAndTest(MethodCallback[Part]):
    """At each event, replaces the floor(share * d) least useful of each layer's d units (Shah 2023, ch. 5).

    A new unit has fresh incoming weights and no outgoing ones. With `rate`, this is continual backprop
    (Dohare et al., 2024), and with `threshold` it is ReDo (Sokar et al., 2023).

    Args:
        criterion: A `UnitCriterion`, or a weight criterion, which is summed over each unit's outgoing weights.
        generator: Makes the new units. By default they are drawn as the layer's first ones were.
        every: Steps between events.
        share: Of each layer's units, replaced at each event.
        start: The step of the first event; by default, `every`. With `rate`, the step after which units earn.
        rate: In place of `every` and `share`: each mature unit earns this much of a replacement at every step.
        maturity: Only units older than this many steps can go.
        newborn: A weight criterion's trace for a new unit is "corrected" for its age, or starts at the layer's
            "median" utility, as in the thesis's experiments. Unit criteria always correct for age.
        layers: Names, patterns, types or a declared `Group`. By default, all hidden layers that an optimizer trains,
            but for residual paths.
        seed: Of its random draws. By default, torch's initial seed.
        exclude: Names, patterns or types of layers whose units stay.
        threshold: In place of `share`: all units go whose utility is at most this share of their layer's mean.

    Example:
        >>> replacer = GenerateAndTest(Activation(decay=0.9), every=10, share=0.25)
        >>> train(model, replacer)["regrow/replaced"]
        8
        >>> replacer.history[["step", "layer", "removed"]].values.tolist()
        [[10, '0', 4], [20, '0', 4]]
    """

    replaces = True

    def __init__(
        self,
        criterion: Criterion | UnitCriterion,
        generator: Generator | None = None,
        every: int = _EVERY,
        share: float = _SHARE,
        start: int | None = None,
        rate: float | None = None,
        maturity: int = 0,
        newborn: str = "corrected",
        layers: Selection = None,
        seed: int | None = None,
        exclude: Selection = None,
        threshold: float | None = None,
    ) -> None:
        super().__init__(layers, seed, exclude)
        median, self._switch = one_of("newborn", newborn, ("corrected", "median")) == "median", 0.0
        if not isinstance(criterion, UnitCriterion):
            self._switch = checked("unit criterion", criterion, Criterion, "activation, magnitude or refit").switch
            criterion = OutgoingSum(criterion, median)
        self.criterion = criterion
        self.generator = checked("generator", generator or Generator(), Generator, "random or screened")
        self.schedule, self.share = Periodic(every, start), fraction("share", share, one=True)
        self.rate = None if rate is None else Rate(rate)
        if self.rate and (every, share) != (_EVERY, _SHARE):
            raise InputError("A `rate` decides when units are replaced, and how many. Give it no `every` or `share`.")
        self.threshold = None if threshold is None else fraction("threshold", threshold, zero=True)
        if threshold is not None and (self.rate or share != _SHARE):
            raise InputError("A `threshold` decides how many units are replaced. Give it no `rate` or `share`.")
        if threshold is not None and isinstance(criterion, Refit):
            raise InputError("Refit only puts units in order, so a `threshold` means nothing. Give a `share` instead.")
        self.maturity, self._earns_from = whole("maturity", maturity, least=0), int(start or 0)
        self._decorrelator: Decorrelator | None = None

    def meet(self, methods: Sequence[Method]) -> None:
        decorrelators = [method for method in methods if isinstance(method, Decorrelator)]
        if len(decorrelators) > 1 or (decorrelators and sum(isinstance(m, GenerateAndTest) for m in methods) > 1):
            raise InputError("A Decorrelator needs one GenerateAndTest to itself. Use one of each.")
        self._decorrelator = next(iter(decorrelators), None)
        if self._decorrelator:
            self._decorrelator.serve(self, self._earns_from if self.rate else self.schedule.first)

    def choose(self, network: Network, saved: Saved) -> Part:
        return network.units(self.choice, saved)

    def check(self, network: Network, methods: Sequence[Method]) -> None:
        if self._switch and not any(method.prunes for method in methods):
            raise InputError(
                "Mixed switches at a sparsity, and replacing units prunes no weights. Use gradient or dropout instead."
            )
        if self._decorrelator and isinstance(self.criterion, Refit):
            raise InputError(
                "Refit already removes redundant units, and takes no Decorrelator. Leave it out: estimator=none."
            )
        if self._decorrelator and self.threshold is not None:
            raise InputError("A Decorrelator takes part of a `share`, and a `threshold` has none. Use one of them.")
        uneven = self.generator.looks_back or (self._decorrelator and self._decorrelator.extra)
        if self.rate and uneven and len(self.part.units[0].seeds) > 1:
            raise InputError(
                "With a rate, seeds that run together must replace alike, which a screened generator or a "
                "decorrelator's extra share would break. Use runs=1 and sweep over seed, or use schedule=rounds."
            )
        rivals = [method for method in methods if isinstance(method, GenerateAndTest) and method is not self]
        small: list[Units] = []
        for units in self.part.units:
            if any(units.name == other.name for rival in rivals for other in rival.part.units):
                raise InputError(f"Two Callbacks would replace the units of {units.name}. Give each its own `layers`.")
            if count := 1 if self.rate else self._most(units):
                self.generator.prepare(units, count)
            else:
                small.append(units)
        if small:
            listed = ", ".join(f"the {units.count} features of {units.name}" for units in small)
            message = f"A share of {self.share} of {listed} rounds to none. Raise the share"
            if network.steps or self.choice.layers is not None or len(small) == len(self.part.units):
                raise InputError(f"{message}, or use more features.")
            warnings.warn(f"{message}, or put them in `exclude`.", SettingWarning, stacklevel=1)

    def needs(self, step: int) -> Needs:
        examples = Needs.INPUTS | Needs.GRADIENTS if self.generator.looks_back else Needs.NOTHING
        return self.criterion.needs | examples | (Needs.INPUTS if self.monitored else Needs.NOTHING)

    def next_event(self, step: int) -> int:
        if not self.rate:
            return self.schedule.next_event(step)
        if not self.state:
            return 1  # Nothing is known before the first window.
        return min(
            self.rate.next_event(self._matures(units), int(self.state["credit"][units.name]), step)
            for units in self.part.units
        )

    def initial(self, view: View) -> Mapping[str, Fields]:
        layers, zero = self.part.units, torch.tensor(0, device=view.device)
        return {
            "born": {u.name: Field(zero.new_full((len(u.seeds), u.count), view.start), "none") for u in layers},
            "credit": {units.name: Field(zero.clone(), "none") for units in layers},
            **{f"generator of {units.name}": {} for units in layers},
            **{f"activity of {units.name}": dormancy.initial(units) for units in layers if self.monitored},
            **self.criterion.initial_states(layers, view),
        }

    def observe(self, state: States, view: View) -> None:
        self.criterion.observe_layers(state, self.part.units)
        for units in self.part.units:
            self.generator.observe(state[f"generator of {units.name}"], units)
            if self.monitored:
                dormancy.observe(state[f"activity of {units.name}"], units)

    def act(self, view: View) -> None:
        due = [(units, count) for units in self.part.units if units.changeable and (count := self._count(units, view))]
        if not due:
            return
        self.part.require_observed()
        with regression.blas_threads(1):
            renewals = [self._plan(units, count, view) for units, count in due]  # All are judged before any changes.
            for units, chosen, *_ in renewals:
                state = self.criterion.state_of(self.state, units)
                for average in units.averages():
                    self.criterion.hand_over({name: field.clone() for name, field in state.items()}, average, chosen)
                self.criterion.hand_over(state, units, chosen)
            for renewal in reversed(renewals):  # Or a later layer's new weights would read an earlier one's new units.
                self._replace(*renewal, view.stop)
        for units, chosen, *_ in renewals:
            indices = chosen.cpu().numpy()[0].nonzero()[0].tolist()
            self.counts["replaced"] = self.counts.get("replaced", 0) + len(indices)
            self.events.add_units(view.stop, units.name, indices, replaced=True)

    def shortfall(self, steps: int) -> str | None:
        if not any(units.changeable for units in self.part.units):
            return "replaced nothing, since none of its layers is trained."
        if self.rate:
            widest = max(units.count for units in self.part.units)
            first = self.rate.next_event(np.full(widest, max(self.maturity, self._earns_from)), 0, 0)
        else:
            first = self.schedule.next_event(self.maturity)
        advice = "Raise `rate`, or lower" if self.rate else "Lower `every`,"
        return too_late(first, steps, f"{advice} `start` or `maturity`")

    def tallies(self) -> dict[str, float]:
        tracked = [self.state[key] for units in self.part.units if (key := f"activity of {units.name}") in self.state]
        return {"replaced": self.counts.get("replaced", 0), **dormancy.tallies(tracked)}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_decorrelator": None}

    def _matures(self, units: Units) -> npt.NDArray[np.int64]:
        """The first seed stands for all: each replaces as many mature units at the same steps."""
        return np.maximum(self.state["born"][units.name].cpu().numpy()[0] + self.maturity, self._earns_from)

    def _most(self, units: Units) -> int:
        return selection.share_of(self.share, units.count) if self.threshold is None else units.count

    def _count(self, units: Units, view: View) -> int:
        """The most that go now."""
        if not self.rate:
            return self._most(units) if self.schedule.due(view.stop) else 0
        credit = self.state["credit"][units.name]
        before, earned = int(credit), self.rate.earned(self._matures(units), view.start, view.stop)
        credit.fill_(before + earned)
        return self.rate.owed(before + earned) - self.rate.owed(before)

    def _plan(self, units: Units, count: int, view: View) -> _Renewal:
        mature = self.state["born"][units.name] < view.stop - self.maturity
        utility = self.criterion.utility(self.criterion.state_of(self.state, units), units, mature, count)
        scores = selection.among(utility, mature)
        if self._decorrelator and self._decorrelator.active(view.stop):
            credit = self.state["credit"][units.name]
            event = self.rate.owed(int(credit)) if self.rate else self.schedule.count(view.stop)
            offered, most = self._decorrelator.offer(units, scores, mature, count, view.stop, event)
        elif self.threshold is not None:
            mean = utility.nan_to_num().mean(dim=1, keepdim=True)
            offered = mature & (utility <= self.threshold * mean)
            most = max(1, int(offered.sum(dim=1).max()))
        else:
            offered, most = selection.lowest_mask(scores, count) & mature, count
        keys = random.keys(units.seeds, f"new units of {units.draw_name} at {view.stop}", view.device)
        generated = self.generator.generate(self.state[f"generator of {units.name}"], units, offered, most, keys)
        return _Renewal(units, *units.agree(*generated), utility)

    def _replace(self, units: Units, chosen: Tensor, incoming: Tensor, utility: Tensor, step: int) -> None:
        self.criterion.renew(self.criterion.state_of(self.state, units), units, chosen, utility)
        for copy in *units.averages(), units:
            copy.replace(chosen, incoming)
        self.state["born"][units.name].masked_fill_(chosen, step)
        for trace in self.state.get(f"activity of {units.name}", {}).values():
            trace.masked_fill_(chosen, 0)
        if self._decorrelator:
            self._decorrelator.forget(units, chosen)
