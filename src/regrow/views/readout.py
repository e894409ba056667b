"""The view of a linear readout that learns from normalised features."""

from functools import cached_property

import torch
from torch import Tensor

from regrow.ops import traces
from regrow.ops.features import Descent
from regrow.views.base import View
from regrow.views.units import Signals


class ReadoutView(View):
    """One layer with one output, whose weights change at every step. The loss is the squared error."""

    def __init__(self, seeds: tuple[int, ...], start: int, descent: Descent, weights: Tensor) -> None:
        self.seeds, self.start, self.stop = seeds, start, start + descent.errors.shape[1]
        self.descent, self._weights, self._size = descent, weights, weights.shape[1]
        self.shapes = [(1, self._size)]
        self.signals = Signals(descent.z[:, :, None, : self._size], descent.z)

    @property
    def weights(self) -> Tensor:
        return self._weights

    @property
    def mask(self) -> Tensor:
        return torch.ones_like(self._weights, dtype=torch.bool)

    def inputs(self, layer: int) -> Tensor:
        return self.descent.z[..., : self._size]

    def output_gradients(self, layer: int) -> Tensor:
        return -2 * self.descent.errors[..., None]

    def layer_weights(self, layer: int) -> Tensor:
        return self._path[:, :, None]

    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        steps = slice(first, first + dropped.shape[1])
        weights, inputs = (part[:, steps].gather(2, dropped.flatten(2).long()) for part in (self._path, self.inputs(0)))
        return (weights * inputs).view(dropped.shape).sum(dim=3).abs()

    def activation_sum(self, decay: float) -> Tensor:
        return self.descent.contribution_sum(torch.ones_like(self.descent.errors), decay)[:, : self._size]

    def gradient_sum(self, decay: float) -> Tensor:
        return self.descent.contribution_sum(2 * self.descent.errors.abs(), decay)[:, : self._size]

    def second_order_sum(self, decay: float, curvature: float, labels: bool) -> Tensor:
        """A readout that learns is its own unpruned network."""
        s = -self._path * self.inputs(0)
        z = curvature * s.square() - (2 * self.descent.errors[..., None] * s if labels else 0)
        traces.running(total := traces.zeros(*self.mask.shape, device=self.device), z, decay)
        return total

    def ablation_sum(self, decay: float) -> Tensor:
        return self.activation_sum(decay)  # The readout is linear.

    @cached_property
    def _path(self) -> Tensor:
        return self.descent.weights()[..., : self._size]
