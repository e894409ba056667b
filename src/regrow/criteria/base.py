"""The interface of a criterion."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from regrow.errors import InputError, fraction
from regrow.ops import traces
from regrow.views import Field, Needs, Term, View

_READERS = {"observe", "window_sum", "score"}
_DEFINERS = {"initial", "observe", "window_sum", "terms", "seen", "utility", "at_event"}


class Observer:
    """Says in `needs` what must be recorded for it. A subclass that reads the window in its own way gets everything."""

    def __init_subclass__(cls) -> None:
        if _READERS & vars(cls).keys() and "needs" not in vars(cls):
            cls.needs = Needs.EVERYTHING

    needs = Needs.NOTHING


class Criterion(Observer, ABC):
    """Scores every weight; the lowest go first. It holds settings only: the Callback owns the trace.

    Write `utility`, and also `initial` and `observe` if the score has a history. Shapes: S seeds, W weights.

    Example:
        >>> class Largest(Criterion):
        ...     def utility(self, trace, view):
        ...         return -view.weights.abs()
        >>> train(model, WeightPruner(Largest(), every=1, amount=5))["regrow/sparsity"] > 0
        True
    """

    def __init_subclass__(cls) -> None:
        """A subclass with a formula of its own is ranked by that, and not by its parent's anchored form."""
        super().__init_subclass__()
        if _DEFINERS & vars(cls).keys() and "anchored" not in vars(cls):
            cls.anchored = Criterion.anchored  # type: ignore[method-assign]

    version = 1
    """Raised when results change, so that stored ones are not taken for the new method's."""

    needs = Needs.NOTHING
    switch = 0.0
    """The sparsity under which a part of it is never used."""
    published_amount = 100
    """The most weights an event for which the streaming tasks, which repeat published runs, do not anchor it."""

    def initial(self, view: View) -> Tensor | Field | None:
        """The trace [..., S, W] before the first step. None if the criterion needs no history."""
        return None

    def observe(self, trace: Tensor, view: View) -> None:
        """Moves the trace over the window, in place."""
        raise NotImplementedError

    @abstractmethod
    def utility(self, trace: Tensor, view: View) -> Tensor:
        """[S, W] scores."""

    def at_event(self, trace: Tensor, view: View, count: int) -> Tensor:
        """The scores by which about `count` weights are about to go. A `WeightPruner` calls it once at each event."""
        return self.utility(trace, view)

    def require_plain_utility(self, user: str, advice: str) -> None:
        """Refuses a `user` that reads only `utility`, if the scores need `at_event`."""
        if type(self).at_event is not Criterion.at_event:
            name = type(self).__name__
            raise InputError(f"{name} scores single weights in `at_event`, which {user} never calls. {advice}")

    def upkeep(self, trace: Tensor, view: View) -> Tensor | None:
        """[S, W]: what it costs to keep each weight, in the units of `utility`. An adaptive scope subtracts it."""
        return None

    def anchored(self) -> "Criterion":
        """The form of it that is safe for any amount of pruning. It must have the same `needs`."""
        return self

    @classmethod
    def anchored_on_streams(cls, amount: int, end: int | None) -> bool:
        """Whether a streaming task ranks by another form than the published one, under a pruner's schedule."""
        return cls.anchored is not Criterion.anchored and (end is not None or amount > cls.published_amount)

    def mass(self, ages: Tensor, view: View) -> Tensor:
        """The share of its full size that a trace has reached, `ages` steps after it began at 0."""
        return torch.ones_like(ages)


class Traced(Criterion):
    """A criterion whose utility is a trace, `u <- decay * u + (1 - decay) * z` at each step (Shah 2023, ch. 3).

    Write `window_sum`.

    Args:
        decay: Between 0 and 1. The trace remembers about 1 / (1 - decay) steps.

    Example:
        >>> class Size(Traced):
        ...     def window_sum(self, view):
        ...         return (1 - self.decay**view.steps) * view.weights.abs()
        >>> train(model, WeightPruner(Size(0.9), every=5, sparsity=0.5, end=20))["regrow/sparsity"]
        0.5
    """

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


class Formula(Traced):
    """A `Traced` criterion whose z is the total of its `terms`, which every view sums in its fastest way.

    Args:
        decay: Of the trace.

    Example:
        >>> class Energy(Formula):
        ...     terms = (Term("contribution", "square"),)
        >>> train(model, WeightPruner(Energy(0.9), every=5, sparsity=0.5, end=20))["regrow/sparsity"]
        0.5
    """

    terms: Sequence[Term]

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        needs = Needs.NOTHING
        for term in self.terms:
            if (term.quantity, term.form) == ("loss_change", "plain"):
                needs |= Needs.WEIGHT_GRADIENTS
            else:
                needs |= _NEEDS[term.quantity]
        return needs

    def seen(self, view: View) -> View:
        """The view of which the terms speak."""
        return view

    def window_sum(self, view: View) -> Tensor:
        return self.seen(view).trace_sum(self.decay, *self.terms)

    def observe(self, trace: Tensor, view: View) -> None:
        if type(self).window_sum is Formula.window_sum:
            self.seen(view).advance(trace, self.decay, *self.terms)  # The same, without an array for the sum.
        else:
            super().observe(trace, view)


_NEEDS = {
    "contribution": Needs.INPUTS,
    "loss_change": Needs.INPUTS | Needs.GRADIENTS,
    "output_change": Needs.INPUTS | Needs.GRADIENTS | Needs.OUTPUTS,
}
