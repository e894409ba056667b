"""Weight criteria for the thesis's open problems (Shah 2023, chapter 7)."""

import torch
from torch import Tensor

from regrow.criteria.base import Criterion, Traced
from regrow.criteria.baselines import Gradient
from regrow.criteria.dropout import Dropout
from regrow.errors import flag, fraction, positive
from regrow.views import View


class Signed(Traced):
    """A trace of 2 * (f - y) * s + curvature * s^2, where s = -w * df/dw is the output's change without w.

    At curvature 1 that is the change in squared error. Unlike Optimal Brain Damage (LeCun, Denker and Solla, 1989)
    it keeps the signed first term, and so sees when a removal would undo the damage of earlier ones.
    Without `labels`, y is the unpruned network's output.
    """

    def __init__(self, decay: float = 0.999, curvature: float = 3.0, labels: bool = True) -> None:
        super().__init__(decay)
        self.curvature, self.labels = positive("curvature", curvature), flag("labels", labels)

    def window_sum(self, view: View) -> Tensor:
        return view.second_order_sum(self.decay, self.curvature, self.labels)


class Mixed(Criterion):
    """The thesis's own suggestion: the gradient criterion up to the sparsity `switch`, then the dropout pruner."""

    def __init__(
        self, switch: float = 0.5, gradient_decay: float = 0.999, decay: float = 0.999, p: float = 0.01, k: int = 1
    ) -> None:
        self.switch = fraction("switch", switch)
        self.criteria = Gradient(fraction("gradient_decay", gradient_decay)), Dropout(p, decay, k)

    def initial(self, view: View) -> Tensor:
        return torch.stack([criterion.initial(view) for criterion in self.criteria])

    def observe(self, trace: Tensor, view: View) -> None:
        for phase in range(self._phase(view), 2):
            self.criteria[phase].observe(trace[phase], view)

    def utility(self, trace: Tensor, view: View) -> Tensor:
        return trace[self._phase(view)]

    def mass(self, ages: Tensor, view: View) -> Tensor:
        return self.criteria[self._phase(view)].mass(ages, view)

    def _phase(self, view: View) -> int:
        return int(1 - view.remaining.shape[1] / view.mask.shape[1] >= self.switch)
