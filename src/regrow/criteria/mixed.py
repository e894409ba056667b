"""One criterion early, and another late."""

import torch
from torch import Tensor

from regrow.criteria.base import Criterion
from regrow.criteria.baselines import Gradient
from regrow.criteria.dropout import Dropout
from regrow.errors import fraction
from regrow.views import Needs, View


class Mixed(Criterion):
    """`Gradient` up to a sparsity, and `Dropout` from there on, as Shah 2023 suggests in chapter 7.

    The dropout pruner's trace runs from the start. Something must prune weights, or the switch never comes.

    Args:
        switch: The sparsity at which the dropout pruner takes over.
        gradient_decay: Of the gradient criterion's trace.
        decay: Of the dropout pruner's trace.
        p: The share of the remaining weights that it drops.
        k: Its passes a step.

    Example:
        >>> train(model, WeightPruner(Mixed(switch=0.3), every=5, sparsity=0.5, end=20))["regrow/sparsity"]
        0.5
    """

    needs = Needs.INPUTS | Needs.GRADIENTS | Needs.REPLAY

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
