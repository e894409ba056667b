"""The criterion of selective weight reinitialisation."""

import torch
from torch import Tensor

from regrow.criteria.base import Criterion
from regrow.errors import InputError
from regrow.views import Needs, View


class Saliency(Criterion):
    """u = |w * g|, with w as it is at the event, and g summed over the steps that were observed since the last.

    It is the `Reinitializer`'s. Unlike in `Gradient`, the examples' gradients can cancel.

    Example:
        >>> train(model, WeightPruner(Saliency(), every=5, sparsity=0.5, end=20))["regrow/sparsity"]
        0.5
    """

    needs = Needs.WEIGHT_GRADIENTS

    def initial(self, view: View) -> Tensor:
        if view.shapes != view.matrix_shapes:
            raise InputError("Saliency does not serve the sparse tasks. Use Gradient or NetWorth.")
        return torch.zeros_like(view.mask, dtype=torch.float32)

    def observe(self, trace: Tensor, view: View) -> None:
        view.add_gradient(trace, view.start)

    def utility(self, trace: Tensor, view: View) -> Tensor:
        return (trace * view.weights).abs_()

    def at_event(self, trace: Tensor, view: View, count: int) -> Tensor:
        utility = self.utility(trace, view)
        trace.zero_()
        return utility
