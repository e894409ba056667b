"""The interface of a criterion for whole units, and the adapter that makes one of a weight criterion."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from regrow.criteria.base import Criterion, Observer
from regrow.errors import fraction
from regrow.views import Needs, Units, View
from regrow.views.state import Fields, State, States


class UnitCriterion(Observer, ABC):
    """Scores the hidden units of a layer for `GenerateAndTest`; the lowest go first (Shah 2023, ch. 5).

    It holds settings only: the Callback keeps a `state` for each layer, with any names. Write `initial`, `observe`,
    `utility` and `hand_over`. Shapes: S seeds, d units.

    Args:
        decay: For its traces.

    Example:
        >>> class Loudness(UnitCriterion):
        ...     def initial(self, units, device):
        ...         return units.zeros(device, "loudness")
        ...     def observe(self, state, units):
        ...         state["loudness"].lerp_(units.activations().sizes.mean(dim=1).double(), 1 - self.decay)
        ...     def utility(self, state, units, eligible, count):
        ...         return state["loudness"]
        ...     def hand_over(self, state, units, chosen):
        ...         pass
        >>> train(model, GenerateAndTest(Loudness(0.9), every=10, share=0.25))["regrow/replaced"]
        8
    """

    version = 1
    needs = Needs.NOTHING

    def __init__(self, decay: float) -> None:
        self.decay = fraction("decay", decay)

    @abstractmethod
    def initial(self, units: Units, device: torch.device) -> Fields:
        """Each is a tensor, or a `Field` that says how batches and ranks combine it."""

    @abstractmethod
    def observe(self, state: State, units: Units) -> None:
        """Moves the state over the latest window."""

    @abstractmethod
    def utility(self, state: State, units: Units, eligible: Tensor, count: int) -> Tensor:
        """[S, d] scores, already corrected for age. Up to `count` of the `eligible` units are about to go."""

    @abstractmethod
    def hand_over(self, state: State, units: Units, chosen: Tensor) -> None:
        """Passes on what the chosen units did, before they are replaced."""

    def forget(self, state: State, chosen: Tensor) -> None:
        """Clears the chosen units' entries, in each field whose first axes are [S, d]."""
        for trace in state.values():
            if trace.shape[:2] == chosen.shape:
                trace[chosen] = 0

    def renew(self, state: State, units: Units, chosen: Tensor, utility: Tensor) -> None:
        """Starts the state of new units. `utility` is the layer's before the event."""
        self.forget(state, chosen)

    def initial_states(self, layers: Sequence[Units], view: View) -> Mapping[str, Fields]:
        return {f"criterion of {units.name}": self.initial(units, view.device) for units in layers}

    def state_of(self, states: States, units: Units) -> State:
        return states[f"criterion of {units.name}"]

    def observe_layers(self, states: States, layers: Sequence[Units]) -> None:
        for units in layers:
            self.observe(self.state_of(states, units), units)


class OutgoingSum(UnitCriterion):
    """A weight criterion, summed over each unit's outgoing weights. All layers share its one trace.

    A new unit's trace starts at 0 and is corrected for its age, or with `median` starts at the layer's median utility.
    """

    def __init__(self, criterion: Criterion, median: bool) -> None:
        criterion.require_plain_utility("GenerateAndTest", "Use gradient, activation or a UnitCriterion instead.")
        self.criterion, self.median = criterion, median

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        return self.criterion.needs

    def initial(self, units: Units, device: torch.device) -> Fields:
        trace = self.criterion.initial(units.view)
        return {} if trace is None else {"trace": trace}

    def initial_states(self, layers: Sequence[Units], view: View) -> Mapping[str, Fields]:
        return {"criterion": self.initial(layers[0], view.device)}

    def state_of(self, states: States, units: Units) -> State:
        return states["criterion"] | {"born": states["born"][units.name]}

    def observe(self, state: State, units: Units) -> None:
        if "trace" in state:
            self.criterion.observe(state["trace"], units.view)

    def observe_layers(self, states: States, layers: Sequence[Units]) -> None:
        self.observe(states["criterion"], layers[0])

    def utility(self, state: State, units: Units, eligible: Tensor, count: int) -> Tensor:
        view = units.view
        utility = units.total(self.criterion.utility(state.get("trace"), view))  # type: ignore[arg-type]
        return utility if self.median else utility / self.criterion.mass((view.stop - state["born"]).to(utility), view)

    def hand_over(self, state: State, units: Units, chosen: Tensor) -> None:
        """A removed unit's work is simply lost."""

    def renew(self, state: State, units: Units, chosen: Tensor, utility: Tensor) -> None:
        if "trace" in state:
            first = _median(utility) if self.median else torch.zeros_like(utility[:, 0])
            for part in state["trace"].view(-1, *state["trace"].shape[-2:]):
                units.fill(part, chosen, first)


def _median(values: Tensor) -> Tensor:
    """[S], as `quantile` gives it at several times the cost."""
    ordered, count = values.sort().values, values.shape[1]
    return ordered[:, (count - 1) // 2].lerp(ordered[:, count // 2], 0.5)
