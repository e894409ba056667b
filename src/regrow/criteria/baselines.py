"""The criteria that the thesis compares with (Shah 2023, section 2.4), and its ideal one."""

from torch import Tensor

from regrow.criteria.base import Criterion, Traced
from regrow.ops import random
from regrow.views import View


class Random(Criterion):
    """A fresh uniform score for every weight at every event."""

    def utility(self, trace: Tensor, view: View) -> Tensor:
        keys = random.keys(view.seeds, f"random utility at {view.stop}", view.device)
        return random.uniform(keys, 0, view.mask.shape[1])


class Magnitude(Criterion):
    """|w|."""

    def utility(self, trace: Tensor, view: View) -> Tensor:
        return view.weights.abs()


class Activation(Traced):
    """A trace of |w * x|, where x is the weight's input."""

    def window_sum(self, view: View) -> Tensor:
        return view.activation_sum(self.decay)


class Gradient(Traced):
    """A trace of |w * dL/dw|, for each example's own loss and not the batch's."""

    def window_sum(self, view: View) -> Tensor:
        return view.gradient_sum(self.decay)


class Ideal(Traced):
    """A trace of |f - f with only w dropped|, for every weight at every step (Shah 2023, Alg. 1)."""

    def window_sum(self, view: View) -> Tensor:
        return view.ablation_sum(self.decay)
