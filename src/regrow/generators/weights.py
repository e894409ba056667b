"""Where pruned weights grow back, at constant sparsity."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from regrow.errors import fraction, one_of, whole
from regrow.ops import mlp, random
from regrow.views import Field, Needs, View
from regrow.views.state import Fields, State


class Growth(ABC):
    """At each event, `share` of the remaining weights go as well, and as many that were pruned earlier return.

    Write `scores`, the growth score, and set `needs_gradient` if it reads the gradient.

    Args:
        share: Of the remaining weights, swapped at each event, but never more than were pruned before it.
        newborn: Where a new weight's trace starts: at "zero", and it is then corrected for its age, or at the "median"
            of its layer, which gives it time to learn.
        values: A new weight's: "zero", or "lecun" for a uniform draw whose variance is 1 / its layer's mean fan-in.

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
    steps = 1
    """How many steps before an event its gradient is summed over."""
    needs = Needs.WEIGHT_GRADIENTS
    """Of those steps, if it `needs_gradient`."""
    newborn = values = "zero"

    def __init__(self, share: float = 0.1, newborn: str = "zero", values: str = "zero") -> None:
        self.share = fraction("share", share)
        self.newborn, self.values = (
            one_of("newborn", newborn, ("zero", "median")),
            one_of("values", values, ("zero", "lecun")),
        )

    @abstractmethod
    def scores(self, view: View, gradient: Tensor | None) -> Tensor:
        """[S, D], for all entries of `view.matrix_shapes`; the highest return. `gradient` may be overwritten."""

    def initial(self, view: View) -> Fields:
        """What it keeps from one event to the next."""
        return {}

    def sums(self, view: View) -> State:
        """Zeros, to which `observe` adds the steps before an event."""
        return {"gradient": _entries(view)}

    def observe(self, state: State, view: View, first: int) -> None:
        view.add_gradient(state["gradient"], first)

    def at_event(self, state: State, view: View) -> Tensor:
        return self.scores(view, state.get("gradient"))

    def draw(self, view: View, layers: Tensor) -> Tensor:
        """[S, count] values for new weights in these `layers`."""
        if self.values == "zero":
            return torch.zeros(layers.shape, device=view.device)
        counts = torch.stack([mask.flatten(1).sum(dim=1) for mask in view.split(view.mask)], dim=1)
        outputs = counts.new_tensor([outputs for outputs, _ in view.matrix_shapes])
        limits = (3 / (counts / outputs).clamp(min=1)).sqrt().gather(1, layers)
        return limits * random.uniform(
            random.keys(view.seeds, f"values at {view.stop}", view.device), 0, limits.shape[1]
        )


class RandomGrowth(Growth):
    """The growth score is a fresh uniform draw at each event, as in SET (Mocanu et al., 2018).

    Args:
        share: Of the remaining weights, swapped at each event.
        newborn: As for `Growth`.
        values: As for `Growth`.

    Example:
        >>> pruner = WeightPruner(Magnitude(), every=10, amount=80, sparsity=0.5, growth=RandomGrowth(share=0.25))
        >>> train(model, pruner)["regrow/sparsity"], int(pruner.history["added"].sum())
        (0.5, 20)
    """

    def scores(self, view: View, gradient: Tensor | None) -> Tensor:
        entries = sum(map(math.prod, view.matrix_shapes))
        return random.uniform(random.keys(view.seeds, f"growth at {view.stop}", view.device), 0, entries)


class GradientGrowth(Growth):
    """The growth score is |dL/dw| for the batch at the event, as in RigL (Evci et al., 2020).

    Args:
        share: Of the remaining weights, swapped at each event. It is the same at every event.
        steps: How many steps before an event the gradient is summed over.
        **new_weights: `newborn` and `values`, as for `Growth`.

    Example:
        >>> pruner = WeightPruner(Magnitude(), every=10, amount=80, sparsity=0.5, growth=GradientGrowth(share=0.25))
        >>> train(model, pruner)["regrow/sparsity"], int(pruner.history["added"].sum())
        (0.5, 20)
    """

    needs_gradient = True

    def __init__(self, share: float = 0.1, steps: int = 1, **new_weights: str) -> None:
        super().__init__(share, **new_weights)
        self.steps = whole("steps", steps)

    def scores(self, view: View, gradient: Tensor | None) -> Tensor:
        assert gradient is not None
        return gradient.abs_()


class CorrelationGrowth(GradientGrowth):
    """The growth score is a trace, over the events, of sum(d * x)^2 / (sum(d^2) * sum(x^2)).

    x is the weight's input and d the gradient at its output. The square keeps what a sign that changes with the task
    would cancel, and the sums below keep rare, large inputs from deciding.

    Args:
        share: Of the remaining weights, swapped at each event.
        steps: How many steps before an event are summed.
        decay: Of the trace, for each event.
        newborn: As for `Growth`.
        values: As for `Growth`.

    Example:
        >>> growth = CorrelationGrowth(share=0.25, steps=5)
        >>> pruner = WeightPruner(Magnitude(), every=10, amount=80, sparsity=0.5, growth=growth)
        >>> train(model, pruner)["regrow/sparsity"], int(pruner.history["added"].sum())
        (0.5, 20)
    """

    needs = Needs.WEIGHT_GRADIENTS | Needs.INPUTS | Needs.GRADIENTS

    def __init__(
        self, share: float = 0.02, steps: int = 1, decay: float = 0.95, newborn: str = "median", values: str = "zero"
    ) -> None:
        super().__init__(share, steps, newborn=newborn, values=values)
        self.decay = fraction("decay", decay, zero=True)

    def initial(self, view: View) -> Fields:
        return {"trace": Field(_entries(view), "none")}

    def sums(self, view: View) -> State:
        widths = (sum(side) for side in zip(*view.matrix_shapes, strict=True))
        slopes, inputs = (torch.zeros((len(view.seeds), width), device=view.device) for width in widths)
        return super().sums(view) | {"slopes": slopes, "inputs": inputs}

    def observe(self, state: State, view: View, first: int) -> None:
        super().observe(state, view, first)
        for layer, totals in enumerate(self._by_layer(state, view)):
            for total, squares in zip(totals, view.squares(layer, first), strict=True):
                total += squares

    def at_event(self, state: State, view: View) -> Tensor:
        matrices = mlp.matrices(state["gradient"], view.matrix_shapes)
        for matrix, squares in zip(matrices, self._by_layer(state, view), strict=True):
            by_output, by_input = (each.rsqrt().nan_to_num_(0, 0) for each in squares)
            matrix.mul_(by_output[:, :, None]).mul_(by_input[:, None])
        return state["trace"].mul_(self.decay).addcmul_(state["gradient"], state["gradient"], value=1 - self.decay)

    @staticmethod
    def _by_layer(state: State, view: View) -> Iterator[tuple[Tensor, Tensor]]:
        outputs, inputs = map(list, zip(*view.matrix_shapes, strict=True))
        return zip(state["slopes"].split(outputs, dim=1), state["inputs"].split(inputs, dim=1), strict=True)


def _entries(view: View) -> Tensor:
    """[S, D] zeros."""
    return torch.zeros((len(view.seeds), sum(map(math.prod, view.matrix_shapes))), device=view.device)
