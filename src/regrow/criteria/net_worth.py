"""A criterion for rewiring, which charges each weight for the noise that SGD adds through it."""

import torch
from torch import Tensor

from regrow.criteria.base import Criterion
from regrow.errors import InputError, fraction, positive
from regrow.ops import traces
from regrow.views import Needs, View

_SLOPES, _INPUTS, _UTILITY, _CURVATURE = range(4)


class NetWorth(Criterion):
    """u is a trace, over the events, of w^2 * c. The curvature c = sum(d^2) * sum(x^2) is of the steps since the last.

    x is the weight's input and d the gradient at its output. That is the saliency of Optimal Brain Damage (LeCun,
    Denker and Solla, 1989), with a factored curvature. A weight that SGD keeps moving also raises the loss by about
    `step_size` * c. Under `scope="adaptive"` the balance, a trace of (w^2 - margin * step_size) * c, decides how many
    weights each layer loses.

    Args:
        decay: Of the traces, for each event.
        step_size: Of plain SGD at batch size 1.
        margin: How many times its noise a weight must be worth. One that only drifts is worth about once that.

    Example:
        >>> growth = CorrelationGrowth(0.1, steps=5)
        >>> criterion = NetWorth(step_size=0.001)
        >>> pruner = WeightPruner(criterion, 5, amount=80, sparsity=0.5, scope="adaptive", growth=growth)
        >>> train(model, pruner)["regrow/sparsity"]
        0.5
    """

    needs = Needs.INPUTS | Needs.GRADIENTS

    def __init__(self, decay: float = 0.9, step_size: float = 0.0, margin: float = 4.0) -> None:
        self.decay = fraction("decay", decay, zero=True)
        self.step_size, self.margin = positive("step_size", step_size, zero=True), positive("margin", margin)

    def initial(self, view: View) -> Tensor:
        return torch.zeros((4, *view.mask.shape), device=view.device)

    def observe(self, trace: Tensor, view: View) -> None:
        for layer, matrices in enumerate(zip(*map(view.split, trace[:_UTILITY]), strict=True)):
            slopes, inputs = (matrix.unflatten(1, (view.row_groups(layer), -1)) for matrix in matrices)
            for groups, *sides in view.blocks(layer, gradients=True):
                by_output, by_input = (
                    traces.sum_of_rows(rows, squared=True) * (view.steps / max(1, rows.shape[2])) for rows in sides
                )
                slopes[:, groups].add_(view.outer(layer, by_output, torch.ones_like(by_input)))
                inputs[:, groups].add_(view.outer(layer, torch.ones_like(by_output), by_input))

    def at_event(self, trace: Tensor, view: View, count: int) -> Tensor:
        curvature = trace[_SLOPES] * trace[_INPUTS]
        trace[_CURVATURE].lerp_(curvature, 1 - self.decay)
        trace[_UTILITY].lerp_(curvature.mul_(view.weights.square()), 1 - self.decay)
        trace[:_UTILITY] = 0
        return self.utility(trace, view)

    def utility(self, trace: Tensor, view: View) -> Tensor:
        return trace[_UTILITY]

    def upkeep(self, trace: Tensor, view: View) -> Tensor:
        if not self.step_size:
            raise InputError("Under an adaptive scope, NetWorth needs the step_size of SGD. Set it.")
        return self.margin * self.step_size * trace[_CURVATURE]
