"""The utilities of continual backprop."""

import torch
from torch import Tensor

from regrow.criteria.units import UnitCriterion
from regrow.ops import traces
from regrow.views import Needs
from regrow.views.state import State
from regrow.views.units import Units, step_means


class Contribution(UnitCriterion):
    """Continual backprop's utility (Dohare et al., 2024): a trace of |h| times the size of the outgoing weights.

    A removed unit's mean moves into the next bias. The authors' code means to do that, but clears the mean first.

    Args:
        decay: Of the trace, which is corrected for the unit's age.

    Example:
        >>> train(model, GenerateAndTest(Contribution(), rate=0.01, maturity=5))["regrow/replaced"]
        2
    """

    needs = Needs.INPUTS | Needs.OUTGOING_SIZES

    def __init__(self, decay: float = 0.99) -> None:
        super().__init__(decay)

    def initial(self, units: Units, device: torch.device) -> State:
        return units.zeros(device, "trace", "mean", "mass")

    def observe(self, state: State, units: Units) -> None:
        if type(self).score is Contribution.score:  # It reads no mean, so none is kept for each step.
            mean = state["mean"]
            traces.advance_mass(state["mass"], self.decay, units.activations().values.shape[1])
            traces.follow(mean, units.activations().means, self.decay)
        else:
            mean = units.running_mean(state, self.decay)[1]
        traces.follow(state["trace"], self.score(units, mean), self.decay)

    def score(self, units: Units, mean: Tensor) -> Tensor:
        """[S, steps, d], given the corrected mean of each unit at each step."""
        return units.activations().sizes * units.outgoing_sizes()

    def utility(self, state: State, units: Units, eligible: Tensor, count: int) -> Tensor:
        return state["trace"] / state["mass"]

    def hand_over(self, state: State, units: Units, chosen: Tensor) -> None:
        units.add_to_biases((state["mean"] / state["mass"]).where(chosen, 0))


class Adaptable(Contribution):
    """A trace of |h - mean h| times the size of the outgoing weights, over that of the incoming ones.

    This is the adaptable variant of continual backprop's utility (Dohare et al., 2024).

    Args:
        decay: Of the traces, which are corrected for the unit's age.

    Example:
        >>> train(model, GenerateAndTest(Adaptable(), rate=0.01, maturity=5))["regrow/replaced"]
        2
    """

    needs = Contribution.needs | Needs.INCOMING_SIZES

    def score(self, units: Units, mean: Tensor) -> Tensor:
        incoming, outgoing = units.weight_sizes()
        deviations = step_means((units.activations().values - mean[:, :, None]).abs_())
        return deviations * outgoing / incoming.clamp(min=1e-30)
