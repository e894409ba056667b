"""One criterion early, and another late."""

import torch
from torch import Tensor

from regrow.criteria.anchored import Anchored
from regrow.criteria.base import Criterion
from regrow.criteria.baselines import Gradient
from regrow.criteria.dropout import AnchoredDropout, Dropout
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
        for phase in range(self.phase(view), 2):
            self.criteria[phase].observe(trace[phase], view)

    def utility(self, trace: Tensor, view: View) -> Tensor:
        return trace[self.phase(view)]

    def mass(self, ages: Tensor, view: View) -> Tensor:
        return self.criteria[self.phase(view)].mass(ages, view)

    def anchored(self) -> Criterion:
        return _AnchoredMixed(self)

    def phase(self, view: View) -> int:
        """0 before the switch, and 1 from then on."""
        return int(1 - view.remaining.shape[1] / view.mask.shape[1] >= self.switch)


class _AnchoredMixed(Criterion):
    """Its trace [3, S, W] is the gradient criterion's, and then the two of the dropout pruner."""

    def __init__(self, mixed: Mixed) -> None:
        self.mixed, self.early, self.late = mixed, Anchored(mixed.criteria[0]), AnchoredDropout(mixed.criteria[1])
        self.needs = mixed.needs

    def initial(self, view: View) -> Tensor:
        return torch.cat([self.mixed.criteria[0].initial(view)[None], self.late.initial(view)])

    def observe(self, trace: Tensor, view: View) -> None:
        if not self.mixed.phase(view):
            self.early.observe(trace[0], view)
        self.late.observe(trace[1:], view)

    def utility(self, trace: Tensor, view: View) -> Tensor:
        return self.late.utility(trace[1:], view) if self.mixed.phase(view) else self.early.utility(trace[0], view)

    def mass(self, ages: Tensor, view: View) -> Tensor:
        return (self.late if self.mixed.phase(view) else self.early).mass(ages, view)
