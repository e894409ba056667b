"""Where pruned weights grow back, at constant sparsity."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from regrow.errors import InputError, fraction, one_of, whole
from regrow.ops import mlp, random, traces
from regrow.views import Field, Needs, View
from regrow.views.state import Fields, State

_FLOOR = 1e-3
_FEWEST = 3
"""Any two examples are perfectly correlated."""


class Growth:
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
    """How many steps before an event it observes, if it `needs` anything of them."""
    newborn = values = "zero"

    def __init__(self, share: float = 0.1, newborn: str = "zero", values: str = "zero") -> None:
        self.share = fraction("share", share)
        self.newborn, self.values = (
            one_of("newborn", newborn, ("zero", "median")),
            one_of("values", values, ("zero", "lecun")),
        )

    @property
    def needs(self) -> Needs:
        return Needs.WEIGHT_GRADIENTS if self.needs_gradient else Needs.NOTHING

    def scores(self, view: View, gradient: Tensor | None) -> Tensor:
        """[S, D], for all entries of `view.matrix_shapes`; the highest return. `gradient` may be overwritten."""
        raise NotImplementedError(f"{type(self).__name__} must define `scores`.")

    def initial(self, view: View) -> Fields:
        """What it keeps from one event to the next."""
        return {}

    def sums(self, view: View) -> State:
        """Zeros, to which `observe` adds the steps before an event."""
        return {"products": _entries(view)}

    def observe(self, state: State, view: View, first: int) -> None:
        view.add_gradient(state["products"], first)

    def at_event(self, state: State, view: View) -> Tensor:
        return self.scores(view, state.get("products"))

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


class CorrelationGrowth(Growth):
    """The growth score is a trace, over the events, of the squared correlation of a weight's input with its unit's sum.

    A unit thus gains inputs from the source that it already follows most, as in Hebb's rule, and comes to serve one
    task. It needs no gradient, and a change of the labels does not disturb it.

    Args:
        share: Of the remaining weights, swapped at each event.
        steps: How many steps before an event the correlation is taken over. They must hold several examples.
        decay: Of the trace, for each event.
        newborn: As for `Growth`.
        values: As for `Growth`.

    Example:
        >>> growth = CorrelationGrowth(share=0.25, steps=5)
        >>> pruner = WeightPruner(Magnitude(), every=10, amount=80, sparsity=0.5, growth=growth)
        >>> train(model, pruner)["regrow/sparsity"], int(pruner.history["added"].sum())
        (0.5, 20)
    """

    def __init__(
        self, share: float = 0.04, steps: int = 1, decay: float = 0.95, newborn: str = "median", values: str = "zero"
    ) -> None:
        super().__init__(share, newborn, values)
        self.steps, self.decay = whole("steps", steps), fraction("decay", decay, zero=True)

    @property
    def needs(self) -> Needs:
        return Needs.INPUTS

    def initial(self, view: View) -> Fields:
        self._widths(view)  # A layer that has none is refused now, and not when the first event is near.
        return {"trace": Field(_entries(view), "none")}

    def sums(self, view: View) -> State:
        """The outputs and the inputs have [3, S, units]: their sums to the powers 0, 1 and 2."""
        outputs, inputs = (
            torch.zeros((3, len(view.seeds), sum(own)), device=view.device) for own in self._widths(view)
        )
        return super().sums(view) | {"outputs": outputs, "inputs": inputs}

    def observe(self, state: State, view: View, first: int) -> None:
        for layer, (products, *totals) in enumerate(self._by_layer(state, view)):
            for groups, *sides in view.blocks(layer, gradients=False):
                sides = [rows[:, :, max(0, first - view.start) :].float() for rows in sides]
                traces.add_products(products[:, groups], *sides)
                for total, rows in zip(totals, sides, strict=True):
                    total[0, :, groups] += rows.shape[2]
                    total[1, :, groups] += traces.sum_of_rows(rows)
                    total[2, :, groups] += traces.sum_of_rows(rows, squared=True)

    def at_event(self, state: State, view: View) -> Tensor:
        counts = state["outputs"][0]  # Checked at the first event alone: a rare path must not stop a run far in.
        if ((counts > 0) & (counts < _FEWEST)).any() and not state["trace"].any():
            raise InputError(
                f"CorrelationGrowth needs at least {_FEWEST} examples before an event, and a layer met fewer in its "
                f"steps={self.steps}. Raise those `steps`."
            )
        for products, outputs, inputs in self._by_layer(state, view):
            products.addcmul_(outputs[1][..., None], (inputs[1] / inputs[0].clamp(min=1))[:, :, None], value=-1)
            products.mul_(_inverse_spread(outputs)[..., None]).mul_(_inverse_spread(inputs)[:, :, None])
        return state["trace"].lerp_(state["products"].square_(), 1 - self.decay)

    @staticmethod
    def _widths(view: View) -> tuple[list[int], list[int]]:
        """Each layer's outputs, and the inputs of all its row groups."""
        shapes = view.matrix_shapes
        return [rows for rows, _ in shapes], [view.row_groups(layer) * own for layer, (_, own) in enumerate(shapes)]

    def _by_layer(self, state: State, view: View) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """With an axis for the row groups, after that of the seeds."""
        rows, columns = self._widths(view)
        matrices = mlp.matrices(state["products"], view.matrix_shapes)
        layers = zip(matrices, state["outputs"].split(rows, dim=2), state["inputs"].split(columns, dim=2), strict=True)
        for layer, (products, outputs, inputs) in enumerate(layers):
            groups = view.row_groups(layer), -1
            yield products.unflatten(1, groups), outputs.unflatten(2, groups), inputs.unflatten(2, groups)


def _inverse_spread(sums: Tensor) -> Tensor:
    """With a floor, under which a constant's rounding errors would pass for a signal."""
    count, total, squares = sums
    return ((1 + _FLOOR) * squares - total.square() / count).rsqrt_().nan_to_num_(0, 0)


def _entries(view: View) -> Tensor:
    """[S, D] zeros."""
    return torch.zeros((len(view.seeds), sum(map(math.prod, view.matrix_shapes))), device=view.device)
