"""What a criterion may know about a window of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from regrow.errors import InputError
from regrow.ops import mlp, selection, traces
from regrow.ops.backend import at_once, trace_dtype


class View(ABC):
    """The steps `start` to `stop` of S networks, between which their structure is fixed.

    W counts the weights of all layers, flattened and joined; N the examples of the window.
    Everything is computed on demand, and is valid until the next window begins.
    """

    seeds: tuple[int, ...]
    start: int
    stop: int
    shapes: list[tuple[int, int]]
    """Each layer's outputs, and inputs per output."""

    @property
    @abstractmethod
    def weights(self) -> Tensor:
        """[S, W] at the end of the window. Pruned weights are 0."""

    @property
    @abstractmethod
    def mask(self) -> Tensor:
        """[S, W], set where a weight remains."""

    @abstractmethod
    def inputs(self, layer: int) -> Tensor:
        """[S, N, inputs]."""

    @abstractmethod
    def output_gradients(self, layer: int) -> Tensor:
        """[S, N, outputs]: the derivative of each example's own loss with respect to the layer's outputs."""

    @abstractmethod
    def output_change(self, dropped: Tensor, first: int = 0) -> Tensor:
        """[S, steps, passes]: |f - f'| summed over the outputs, where f' lacks some weights.

        `dropped` [S, steps, passes, m] holds their positions, for the steps from `start + first` on.
        """

    @property
    def steps(self) -> int:
        return self.stop - self.start

    @property
    def device(self) -> torch.device:
        return self.mask.device

    @cached_property
    def remaining(self) -> Tensor:
        """[S, M] positions of the weights that remain."""
        return selection.positions(self.mask)

    def trace_dtype(self, decay: float) -> torch.dtype:
        return trace_dtype(self.device)

    def example_weights(self, decay: float, layer: int = 0) -> Tensor:
        """[N]: the weight in a trace of each row of the layer's inputs."""
        return traces.step_weights(decay, self.steps, self.device)

    def layer_weights(self, layer: int) -> Tensor:
        """[S, N or 1, outputs, inputs]: the weights that each example met."""
        return self.split(self.weights)[layer][:, None]

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of `flat` [S, W] as one [S, outputs, inputs] matrix a layer."""
        return mlp.matrices(flat, self.shapes)

    def join(self, per_layer: Callable[[int], Tensor]) -> Tensor:
        """[S, W] from a function that gives each layer's [S, outputs, inputs]."""
        return torch.cat([per_layer(layer).flatten(1) for layer in range(len(self.shapes))], dim=1)

    def disconnected(self) -> Tensor | None:
        """[S, W]: remaining weights on no path from input to output, where the wiring is known."""
        return None

    def activation_sum(self, decay: float) -> Tensor:
        """[S, W]: the window's part of a trace of |w * x|."""
        weights = self.example_weights(decay)[None, :, None]
        return self.join(lambda layer: self._weighted(layer, weights, torch.abs))

    def gradient_sum(self, decay: float) -> Tensor:
        """[S, W]: the window's part of a trace of |w * dL/dw|, example by example."""
        weights = self.example_weights(decay)[:, None]
        return self.join(lambda layer: self._weighted(layer, weights * self.output_gradients(layer).abs(), torch.abs))

    def second_order_sum(self, decay: float, curvature: float, labels: bool) -> Tensor:
        """[S, W]: the window's part of a trace of 2 * (f - y) * s + curvature * s^2, where s = -w * df/dw.

        Without `labels`, y is the unpruned network's output. For any loss L, this default takes
        g = -w * dL/dw and sums g + curvature * g^2 / 2, so that the squared gradient stands in for the curvature.
        """
        if not labels:
            raise InputError("This task has no unpruned network to compare with. Use pruner.labels=true.")
        weights = self.example_weights(decay)[:, None]
        return self._second_order(weights, 0.5 * curvature * weights, self.output_gradients)

    def ablation_sum(self, decay: float) -> Tensor:
        """[S, W]: the window's part of a trace of the output's change when one weight alone is dropped."""
        weights, sums = traces.step_weights(decay, self.steps, self.device), []
        widest = max(outputs for outputs, _ in self.shapes)
        for part in self.remaining.split(at_once(len(self.seeds) * self.steps * widest, self.device), dim=1):
            sums.append(weights @ self.output_change(part[:, None, :, None].expand(-1, self.steps, -1, 1)))
        return torch.zeros_like(self.mask, dtype=weights.dtype).scatter_(1, self.remaining, torch.cat(sums, dim=1))

    def _second_order(self, linear: Tensor, square: Tensor, slopes: Callable[[int], Tensor]) -> Tensor:
        """Sum over the examples of linear * s + square * s^2, where s = -w[i, j] * slopes[i] * x[j]."""
        return self.join(
            lambda layer: (
                self._weighted(layer, -linear * slopes(layer), torch.positive)
                + self._weighted(layer, square * slopes(layer).square(), torch.square)
            )
        )

    def _weighted(self, layer: int, factors: Tensor, form: Callable[[Tensor], Tensor]) -> Tensor:
        """Sum over the examples of factors[i] * form(w[i, j]) * form(x[j])."""
        inputs, weights = form(self.inputs(layer)), form(self.layer_weights(layer))
        if weights.shape[1] == 1:
            return weights[:, 0] * traces.outer_sum(factors, inputs)
        return (factors[..., None] * weights * inputs[:, :, None]).sum(dim=1)
