"""What a criterion may know about a window of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from regrow.errors import InputError
from regrow.ops import mlp, selection, traces
from regrow.ops.backend import at_once, trace_dtype
from regrow.ops.batch import FORMS, Form
from regrow.views.terms import Term


class Block(NamedTuple):
    """What G of a layer's row `groups` met: `outputs` [S, G, N, rows of a group] and `inputs` [S, G, N, inputs]."""

    groups: slice
    outputs: Tensor
    inputs: Tensor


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
    def matrix_shapes(self) -> list[tuple[int, int]]:
        """As `shapes`, unless the network stores only the weights that it has. D counts all their entries."""
        return self.shapes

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

    def sums(self, layer: int) -> Tensor:
        """[S, N, outputs]: the layer's pre-activations, up to its bias."""
        weights = self.split(self.weights)[layer]
        return self.inputs(layer).to(weights.dtype) @ weights.mT

    def row_groups(self, layer: int) -> int:
        """Into how many equal groups the layer's rows fall that may read different inputs, as in a convolution's."""
        return 1

    def input_groups(self, layer: int, most: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Row groups, and their inputs [S, G, N, inputs]. A step with more than `most` rows may show only some."""
        yield slice(None), self.inputs(layer)[:, None]

    def blocks(self, layer: int, gradients: bool) -> Iterator[Block]:
        """The layer's inputs, with the `gradients` at its outputs or else their sums."""
        outputs = self.output_gradients(layer) if gradients else self.sums(layer)
        yield Block(slice(None), outputs[:, None], self.inputs(layer)[:, None])

    def outer(self, layer: int, by_output: Tensor, by_input: Tensor) -> Tensor:
        """For each of a block's weights, its entry of `by_output` [S, G, rows] times that of `by_input`."""
        return by_output[..., None] * by_input[:, :, None]

    def among_absent(self, scores: Tensor) -> Tensor:
        """`scores` [S, D], which may be overwritten, made infinite where there is a weight and finite elsewhere."""
        return selection.among(scores, ~self.mask)

    def disconnected(self) -> Tensor | None:
        """[S, W]: remaining weights on no path from input to output, where the wiring is known."""
        return None

    def gradient_squares(self, layer: int) -> Tensor:
        """[S]: the squared length of `output_gradients`, summed over the steps and averaged over a step's examples."""
        return traces.sum_of_rows(self.output_gradients(layer), squared=True).sum(dim=1)

    def gradient(self) -> Tensor:
        """[S, W]: the gradient of the batch's loss, at pruned weights too. Only a torch model's view has it."""
        raise NotImplementedError

    def add_gradient(self, total: Tensor, first: int) -> None:
        """Adds to `total` [S, D] the gradients of the window's steps from `first` on, at absent weights too."""
        steps = slice(max(0, first - self.start), None)
        for layer, own in enumerate(mlp.matrices(total, self.matrix_shapes)):
            [block] = self.blocks(layer, gradients=True)
            traces.add_products(own[:, None], block.outputs[:, :, steps], block.inputs[:, :, steps])

    def against_unpruned(self) -> "View":
        """The same window, with the squared distance from the unpruned network's outputs as its loss."""
        raise InputError("This task has no unpruned network to compare with. Use pruner.labels=true.")

    def trace_sum(self, decay: float, *terms: Term) -> Tensor:
        """[S, W]: the window's part of a trace of the terms' total."""
        return self.join(lambda layer: reduce(torch.add, (self._term_sum(layer, decay, term) for term in terms)))

    def advance(self, trace: Tensor, decay: float, *terms: Term) -> None:
        """Moves `trace` [S, W], a trace of the terms' total, over the window."""
        traces.advance(trace, self.trace_sum(decay, *terms), decay, self.steps)

    def ablation_sum(self, decay: float) -> Tensor:
        """[S, W]: the window's part of a trace of the output's change when one weight alone is dropped."""
        weights, sums = traces.step_weights(decay, self.steps, self.device), []
        widest = max(outputs for outputs, _ in self.shapes)
        for part in self.remaining.split(at_once(len(self.seeds) * self.steps * widest, self.device), dim=1):
            sums.append(weights @ self.output_change(part[:, None, :, None].expand(-1, self.steps, -1, 1)))
        return torch.zeros_like(self.mask, dtype=weights.dtype).scatter_(1, self.remaining, torch.cat(sums, dim=1))

    def _output_slopes(self, layer: int) -> Tensor:
        """[S, N, outputs]: as `output_gradients`, but of the network's outputs along the direction of dL/df.

        The layers are taken to be a chain, whose last one gives the outputs.
        """
        lengths = self.output_gradients(len(self.shapes) - 1).norm(dim=2, keepdim=True)
        return (self.output_gradients(layer) / lengths).where(lengths > 0, 0)

    def _term_sum(self, layer: int, decay: float, term: Term) -> Tensor:
        """Every quantity is a product w[i, j] * slope[i] * x[j], and every form can be taken factor by factor."""
        form, factors = FORMS[term.form], term.coefficient * self.example_weights(decay)[None, :, None]
        if term.quantity != "contribution":
            slopes = self.output_gradients if term.quantity == "loss_change" else self._output_slopes
            factors = factors * form(-slopes(layer))
        return self._weighted_sum(layer, factors, term.form)

    def _weighted_sum(self, layer: int, factors: Tensor, form: Form) -> Tensor:
        """The sum over the examples of form(w * x), times `factors` [S or 1, N, outputs or 1]."""
        inputs, weights = FORMS[form](self.inputs(layer)), FORMS[form](self.layer_weights(layer))
        if weights.shape[1] == 1:
            return weights[:, 0] * traces.outer_sum(factors, inputs)
        return (factors[..., None] * weights * inputs[:, :, None]).sum(dim=1)
