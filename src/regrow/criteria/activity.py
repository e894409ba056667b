"""Scores a unit by how loud it is."""

import torch
from torch import Tensor

from regrow.criteria.units import UnitCriterion
from regrow.ops import traces
from regrow.views import Needs, Units
from regrow.views.state import State


class Activity(UnitCriterion):
    """A trace of |h|, the unit's activation. With a `threshold`, `GenerateAndTest` is then ReDo (Sokar et al., 2023).

    ReDo takes the mean over one batch. A trace serves at batch size 1 too.

    Args:
        decay: Of the trace, which is corrected for the unit's age.

    Example:
        >>> model[0].bias.data[:3] = -100  # Three dead units.
        >>> train(model, GenerateAndTest(Activity(), every=20, threshold=0.01))["regrow/replaced"]
        3
    """

    needs = Needs.INPUTS

    def __init__(self, decay: float = 0.99) -> None:
        super().__init__(decay)

    def initial(self, units: Units, device: torch.device) -> State:
        return units.zeros(device, "trace", "mass")

    def observe(self, state: State, units: Units) -> None:
        sizes = units.activations().sizes
        traces.follow(state["trace"], sizes, self.decay)
        traces.advance_mass(state["mass"], self.decay, sizes.shape[1])

    def utility(self, state: State, units: Units, eligible: Tensor, count: int) -> Tensor:
        return state["trace"] / state["mass"]

    def hand_over(self, state: State, units: Units, chosen: Tensor) -> None:
        """A dormant unit has nothing to pass on."""
