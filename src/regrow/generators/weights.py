"""Where pruned weights grow back, at constant sparsity."""

from abc import ABC, abstractmethod

from torch import Tensor

from regrow.errors import fraction
from regrow.ops import random
from regrow.views import View


class Growth(ABC):
    """At each event, `share` of the remaining weights go as well, and as many that were pruned earlier return at 0."""

    version = 1
    needs_gradient = False

    def __init__(self, share: float = 0.1) -> None:
        self.share = fraction("share", share)

    @abstractmethod
    def scores(self, view: View, gradient: Tensor | None) -> Tensor:
        """[S, W] scores; the highest return. `gradient` is the step's, pruned weights included."""


class RandomGrowth(Growth):
    """As in SET (Mocanu et al., 2018)."""

    def scores(self, view: View, gradient: Tensor | None) -> Tensor:
        return random.uniform(random.keys(view.seeds, f"growth at {view.stop}", view.device), 0, view.mask.shape[1])


class GradientGrowth(Growth):
    """As in RigL (Evci et al., 2020): where the batch's gradient is largest."""

    needs_gradient = True

    def scores(self, view: View, gradient: Tensor | None) -> Tensor:
        assert gradient is not None
        return gradient.abs().float()
