"""Where pruned weights grow back, at constant sparsity."""

from abc import ABC, abstractmethod

from torch import Tensor

from regrow.errors import fraction
from regrow.ops import random
from regrow.views import View


class Growth(ABC):
    """At each event, `share` of the remaining weights go as well, and as many that were pruned earlier return at 0.

    Write `scores`, the growth score, and set `needs_gradient` if it reads the gradient.

    Args:
        share: Of the remaining weights, swapped at each event, but never more than were pruned before it.

    Example:
        >>> class InOrder(Growth):
        ...     def scores(self, view, gradient):
        ...         return -torch.ones_like(view.weights).cumsum(dim=1)
        >>> pruner = WeightPruner(Magnitude(), every=10, amount=80, sparsity=0.5, growth=InOrder(share=0.25))
        >>> train(model, pruner)["regrow/sparsity"], int(pruner.history["added"].sum())
        (0.5, 20)
    """

    version = 1
    needs_gradient = False

    def __init__(self, share: float = 0.1) -> None:
        self.share = fraction("share", share)

    @abstractmethod
    def scores(self, view: View, gradient: Tensor | None) -> Tensor:
        """[S, W] scores; the highest return. `gradient` is the step's, pruned weights included."""


class RandomGrowth(Growth):
    """The growth score is a fresh uniform draw at each event, as in SET (Mocanu et al., 2018).

    A weight returns at 0.

    Args:
        share: Of the remaining weights, swapped at each event.

    Example:
        >>> pruner = WeightPruner(Magnitude(), every=10, amount=80, sparsity=0.5, growth=RandomGrowth(share=0.25))
        >>> train(model, pruner)["regrow/sparsity"], int(pruner.history["added"].sum())
        (0.5, 20)
    """

    def scores(self, view: View, gradient: Tensor | None) -> Tensor:
        return random.uniform(random.keys(view.seeds, f"growth at {view.stop}", view.device), 0, view.mask.shape[1])


class GradientGrowth(Growth):
    """The growth score is |dL/dw| for the batch at the event, as in RigL (Evci et al., 2020).

    Args:
        share: Of the remaining weights, swapped at each event. It is the same at every event.

    Example:
        >>> pruner = WeightPruner(Magnitude(), every=10, amount=80, sparsity=0.5, growth=GradientGrowth(share=0.25))
        >>> train(model, pruner)["regrow/sparsity"], int(pruner.history["added"].sum())
        (0.5, 20)
    """

    needs_gradient = True

    def scores(self, view: View, gradient: Tensor | None) -> Tensor:
        assert gradient is not None
        return gradient.abs().float()
