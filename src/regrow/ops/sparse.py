"""SGD at batch size 1 on a perceptron that stores only the weights which it has, for S seeds.

A weight sits in a slot, with its row and column. Each layer has a fixed range of the W slots, of which any may be free.
The outputs fall into one group for each target: one output means squared error, and several softmax cross-entropy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regrow.ops import perceptron
from regrow.ops.backend import has_kernel
from regrow.ops.batch import FORMS, Form
from regrow.ops.graphs import BLOCK, in_blocks
from regrow.ops.kernels import sparse as kernels

ACTIVATIONS = perceptron.ACTIVATIONS | {
    "leaky_relu": perceptron.Activation(
        kernels.LEAKY_RELU,
        partial(functional.leaky_relu, negative_slope=kernels.LEAK),
        lambda slopes, values: slopes.where(values > 0, kernels.LEAK * slopes),
    )
}
_FORM_CODES = {"plain": kernels.PLAIN, "abs": kernels.ABS, "square": kernels.SQUARE}


class Wiring(NamedTuple):
    """Each is [S, slots]. `mask` is set where a slot holds a weight."""

    rows: Tensor
    columns: Tensor
    mask: Tensor


@dataclass(frozen=True)
class SparsePerceptron:
    """`sizes` runs from the inputs to the outputs, and `slots` has each layer's number. Steps are as in `online`."""

    sizes: tuple[int, ...]
    slots: tuple[int, ...]
    activation: str
    biased: bool
    lr: float
    l2: float

    @property
    def keep(self) -> float:
        return 1 - self.lr * self.l2

    @cached_property
    def plan(self) -> np.ndarray:
        return np.array([[0, *accumulate(counts)] for counts in (self.slots, self.sizes[1:])])

    def layers(self, wiring: Wiring) -> list[Wiring]:
        return [Wiring(*parts) for parts in zip(*(each.split(list(self.slots), 1) for each in wiring), strict=True)]

    def descend(self, weights: Tensor, biases: Tensor, wiring: Wiring, x: Tensor, y: Tensor) -> "Window":
        """Steps `weights` [S, W] and `biases` [S, units] in place, over `x` [S, N, inputs] and `y` [S, N, targets]."""
        initial = weights.clone()
        if has_kernel(weights):
            record = x.new_empty((len(x), 3, x.shape[1], biases.shape[1]))
            settings = ACTIVATIONS[self.activation].code, self.lr, self.keep, self.biased
            kernels.descend(record, weights, biases, *wiring, self.plan, x, y, *settings)
        else:
            record = in_blocks(self._steps, [weights, biases, *wiring], (x, y), BLOCK)[0].transpose(1, 2)
        return Window(self, wiring, initial, x, record)

    def _steps(self, state: Sequence[Tensor], x: Tensor, y: Tensor) -> list[Tensor]:
        weights, biases, *wiring = state
        record = x.new_empty((len(x), x.shape[1], 3, biases.shape[1]))
        layers = list(zip(weights.split(list(self.slots), 1), self.layers(Wiring(*wiring)), strict=True))
        for t in range(x.shape[1]):
            self._step(layers, biases, x[:, t], y[:, t], record[:, t])
        return [record]

    def _step(self, layers: Sequence[tuple[Tensor, Wiring]], biases: Tensor, x: Tensor, y: Tensor, row: Tensor) -> None:
        activation, widths = ACTIVATIONS[self.activation], list(self.sizes[1:])
        sums, values, slopes = (field.split(widths, 1) for field in row.unbind(1))
        read = []
        for layer, ((weights, wiring), bias) in enumerate(zip(layers, biases.split(widths, 1), strict=True)):
            read.append((values[layer - 1] if layer else x).gather(1, wiring.columns))
            sums[layer].copy_(bias.scatter_add(1, wiring.rows, weights * read[-1]))
            values[layer].copy_(activation.function(sums[layer]) if layer < len(layers) - 1 else sums[layer])
        outputs = sums[-1].unflatten(1, (y.shape[1], -1))
        if (classes := outputs.shape[2]) == 1:
            slopes[-1].copy_(2 * (sums[-1] - y))
        else:
            right = torch.arange(classes, device=y.device) == y[..., None]
            slopes[-1].copy_((outputs.softmax(dim=2) - right.to(outputs.dtype)).flatten(1))
        for layer, (weights, wiring) in reversed(list(enumerate(layers))):
            own = slopes[layer].gather(1, wiring.rows) * wiring.mask
            if layer:
                back = torch.zeros_like(values[layer - 1]).scatter_add_(1, wiring.columns, weights * own)
                slopes[layer - 1].copy_(activation.backward(back, values[layer - 1]))
            weights.mul_(self.keep).addcmul_(own, read[layer], value=-self.lr)
        if self.biased:
            biases.mul_(self.keep).sub_(row[:, 2], alpha=self.lr)


@dataclass
class Window:
    """Some steps, from the weights `initial`. `record` [S, 3, N, units] has all units' sums, values and slopes.

    What depends on the weights that each step met replays the updates, so the wiring must not have changed.
    """

    network: SparsePerceptron
    wiring: Wiring
    initial: Tensor
    x: Tensor
    record: Tensor

    def sums(self, layer: int) -> Tensor:
        return self._field(0, layer)

    def inputs(self, layer: int) -> Tensor:
        return self._field(1, layer - 1) if layer else self.x

    def slopes(self, layer: int) -> Tensor:
        return self._field(2, layer)

    def path_sums(self, layer: int, factors: Tensor, form: Form) -> Tensor:
        """[S, slots]: the sum over the steps of form(w * x), times `factors` [S, N, outputs] at the weight's row."""
        network, wiring = self.network, self.network.layers(self.wiring)[layer]
        initial, out = self._initial(layer).contiguous(), self.x.new_zeros(wiring.mask.shape)
        if has_kernel(out):
            steps, ends = -network.lr * self.slopes(layer), (each.contiguous() for each in wiring)
            by_unit = (each.mT.contiguous() for each in (self.inputs(layer), steps, factors))
            kernels.path_sums(out, initial, *ends, *by_unit, network.keep, _FORM_CODES[form])
        else:
            for t, (weights, read) in enumerate(self._path(layer)):
                out.addcmul_(factors[:, t].gather(1, wiring.rows), FORMS[form](weights * read))
        return out

    def output_change(self, dropped: Tensor, first: int) -> Tensor:
        """As `View.output_change`, for the slots `dropped`."""
        network, out = self.network, self.x.new_empty(dropped.shape[:3])
        activation = ACTIVATIONS[network.activation]
        if has_kernel(out):
            given = dropped.int().contiguous(), self.initial, *self.wiring, network.plan, self.x, self.record
            kernels.output_changes(out, *given, activation.code, network.lr, network.keep, first)
            return out
        paths = zip(*map(self._path, range(len(network.slots))), strict=True)
        for t, path in islice(enumerate(paths), first, first + dropped.shape[1]):
            gone = self.wiring.mask.new_zeros((*out[:, 0].shape, sum(network.slots)))
            gone, change = gone.scatter_(2, dropped[:, t - first].long(), True).split(list(network.slots), 2), None
            for layer, ((weights, read), wiring) in enumerate(zip(path, network.layers(self.wiring), strict=True)):
                rows, columns = (each[:, None].expand_as(gone[layer]) for each in wiring[:2])
                moved = (-read[:, None]).where(gone[layer], 0 if change is None else change.gather(2, columns))
                sums = self.sums(layer)[:, t, None]
                shift = sums.new_zeros((*rows.shape[:2], sums.shape[2])).scatter_add_(2, rows, weights[:, None] * moved)
                change = activation.function(sums + shift) - activation.function(sums)
            out[:, t - first] = shift.abs().sum(dim=2)
        return out

    def _field(self, field: int, layer: int) -> Tensor:
        return self.record[:, field].split(list(self.network.sizes[1:]), dim=2)[layer]

    def _initial(self, layer: int) -> Tensor:
        return self.initial.split(list(self.network.slots), dim=1)[layer]

    def _path(self, layer: int) -> Iterator[tuple[Tensor, Tensor]]:
        """For each step, the weights that it met and what they read."""
        network, wiring, weights = self.network, self.network.layers(self.wiring)[layer], self._initial(layer)
        for inputs, slopes in zip(self.inputs(layer).unbind(1), self.slopes(layer).unbind(1), strict=True):
            yield weights, (read := inputs.gather(1, wiring.columns))
            weights = network.keep * weights - network.lr * slopes.gather(1, wiring.rows) * read * wiring.mask
