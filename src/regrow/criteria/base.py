"""The interface of a criterion."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from regrow.errors import fraction
from regrow.ops import traces
from regrow.views import View


class Criterion(ABC):
    """Scores every weight; the lowest go first. It holds settings only: the Callback owns the trace.

    Shapes: S seeds, W weights.
    """

    version = 1
    """Raised when results change, so that stored ones are not taken for the new method's."""

    def initial(self, view: View) -> Tensor | None:
        """The trace [..., S, W] before the first step. None if the criterion needs no history."""
        return None

    def observe(self, trace: Tensor, view: View) -> None:
        """Moves the trace over the window, in place."""
        raise NotImplementedError

    @abstractmethod
    def utility(self, trace: Tensor, view: View) -> Tensor:
        """[S, W] scores."""

    def mass(self, ages: Tensor, view: View) -> Tensor:
        """The share of its full size that a trace has reached, `ages` steps after it began at 0."""
        return torch.ones_like(ages)


class Traced(Criterion):
    """A criterion whose utility is `u <- decay * u + (1 - decay) * z` for some z at each step."""

    def __init__(self, decay: float = 0.999) -> None:
        self.decay = fraction("decay", decay)

    @abstractmethod
    def window_sum(self, view: View) -> Tensor:
        """[S, W]: the sum of z over the window, weighted by `view.example_weights(self.decay)`."""

    def initial(self, view: View) -> Tensor:
        return torch.zeros_like(view.mask, dtype=view.trace_dtype(self.decay))

    def observe(self, trace: Tensor, view: View) -> None:
        traces.advance(trace, self.window_sum(view), self.decay, view.steps)

    def utility(self, trace: Tensor, view: View) -> Tensor:
        return trace

    def mass(self, ages: Tensor, view: View) -> Tensor:
        return 1 - self.decay**ages
