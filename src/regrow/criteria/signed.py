"""A criterion that sees when one removal undoes the damage of others, an open problem of Shah 2023, chapter 7."""

import torch
from torch import Tensor

from regrow.criteria.anchored import Anchored
from regrow.criteria.base import Criterion, Formula
from regrow.errors import flag, positive
from regrow.views import Needs, Term, View

_SHARE_TO_HALF_WEIGHT, _COUNT_TO_HALF_WEIGHT = 0.1, 10_000


class Signed(Formula):
    """A trace of z = g + curvature * s^2, a second-order estimate of what an example's loss L gains without w.

    g = -w * dL/dw is the first-order change in the loss, and s = g / |dL/df| the change in the network's outputs f
    that causes it. For the squared error that is 2 * (f - y) * s + curvature * s^2, which at curvature 1 is the change
    in the error. Unlike Optimal Brain Damage (LeCun, Denker and Solla, 1989) it keeps the signed first term.
    That sum suits the streaming tasks at one prune an event. Elsewhere `WeightPruner` anchors the terms to |w|.

    Args:
        decay: Of the trace `u <- decay * u + (1 - decay) * z`. Keep it slow, or noise decides.
        curvature: The larger it is, the less the first term counts.
        labels: If false, L is the squared distance from the unpruned network's outputs. A network that learns is
            its own unpruned one, so g is 0, and s is taken along a random direction by one more pass.

    Example:
        >>> train(model, WeightPruner(Signed(decay=0.9), every=1, amount=4))["regrow/sparsity"]
        0.5
    """

    published_amount = 1

    def __init__(self, decay: float = 0.999, curvature: float = 3.0, labels: bool = True) -> None:
        super().__init__(decay)
        self.curvature, self.labels = positive("curvature", curvature), flag("labels", labels)
        self.terms = Term("loss_change"), Term("output_change", "square", self.curvature)

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        return super().needs if self.labels else Needs.REPLAY

    def seen(self, view: View) -> View:
        return view if self.labels else view.against_unpruned()

    def anchored(self) -> Criterion:
        return _AnchoredSigned(self)


class _AnchoredSigned(Anchored):
    """Its trace [2, S, W] keeps the terms apart: G of g since the last event, which made the older g stale; Q of s^2.

    sqrt(Q) is the size to anchor. The score is then multiplied by exp(a * tanh(t)), where t is G / sqrt(Q) over its
    root mean square, and so free of the loss's scale. Weights that go together all correct the same error, and
    overshoot. So a is 1 / (1 + curvature) for one weight, and falls with the share and the number of those that go.
    """

    criterion: Signed

    def initial(self, view: View) -> Tensor:
        return torch.stack([self.criterion.initial(view)] * 2)

    def observe(self, trace: Tensor, view: View) -> None:
        seen = self.criterion.seen(view)
        for part, term in zip(trace, self.criterion.terms, strict=True):
            seen.advance(part, self.criterion.decay, term)

    def sizes(self, trace: Tensor, view: View) -> Tensor:
        return trace[1].sqrt()

    def at_event(self, trace: Tensor, view: View, count: int) -> Tensor:
        remaining = max(1, view.remaining.shape[1])
        slopes = (trace[0] / self.sizes(trace, view)).nan_to_num_(0, 0, 0).mul_(view.mask)
        slopes.mul_(remaining**0.5 / slopes.norm(dim=1, keepdim=True)).nan_to_num_(0)
        crowding = count / remaining / _SHARE_TO_HALF_WEIGHT + count / _COUNT_TO_HALF_WEIGHT
        weight = 1 / (1 + self.criterion.curvature) / (1 + crowding)
        trace[0].zero_()
        return self.utility(trace, view).mul_(slopes.tanh_().mul_(weight).exp_())

    def mass(self, ages: Tensor, view: View) -> Tensor:
        return super().mass(ages, view).sqrt()
