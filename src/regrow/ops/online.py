"""A window of SGD steps at batch size 1 on a multilayer perceptron with biases, for S seeds.

One output means squared error; several mean softmax cross-entropy.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regrow.ops import traces
from regrow.ops.backend import at_once, has_kernel
from regrow.ops.graphs import in_blocks
from regrow.ops.kernels import online
from regrow.ops.kernels.padding import padded
from regrow.ops.kernels.simd import LANES

_GRAPH_STEPS = 25


class Activation(NamedTuple):
    code: int
    function: Callable[..., Tensor]
    """Takes `out`."""
    backward: Callable[[Tensor, Tensor], Tensor]
    """From the loss's slope at the function's value, and that value."""


ACTIVATIONS = {
    "relu": Activation(
        online.RELU, partial(torch.clamp, min=0), partial(torch.ops.aten.threshold_backward, threshold=0)
    ),
    "tanh": Activation(online.TANH, torch.tanh, torch.ops.aten.tanh_backward),
    "sigmoid": Activation(online.SIGMOID, torch.sigmoid, torch.ops.aten.sigmoid_backward),
}


class Record(NamedTuple):
    """Each field has or gives [S, N, outputs] for every layer, as each example found it before the update."""

    sums: tuple[Tensor, ...]
    values: tuple[Tensor, ...]
    slopes: tuple[Tensor, ...]
    """Of the loss, with respect to the sums."""
    incoming: Callable[[int], Tensor]
    """The total size of the weights into each unit."""
    outgoing: Callable[[int], Tensor]


class Perceptron:
    """The layout of the parameters [S, size]. Layer by layer: a padded row for each input, then one for the bias."""

    def __init__(self, sizes: tuple[int, ...], activation: str) -> None:
        self.sizes, self.activation = sizes, ACTIVATIONS[activation]
        widths = [padded(outputs) for outputs in sizes[1:]]
        self._areas = [(inputs + 1) * width for inputs, width in zip(sizes, widths, strict=False)]
        starts = [[0, *accumulate(counts)][:-1] for counts in (self._areas, widths, sizes[1:])]
        self._plan, self.size = np.array([sizes[:-1], sizes[1:], widths, *starts]).T.copy(), sum(self._areas)

    def layers(self, parameters: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of each layer's weights [S, outputs, inputs] and bias [S, outputs]."""
        return [(block[:, :-1].mT, block[:, -1]) for block in self._blocks(parameters)]

    def _blocks(self, parameters: Tensor) -> list[Tensor]:
        parts = zip(parameters.split(self._areas, dim=1), pairwise(self.sizes), strict=True)
        return [part.unflatten(1, (inputs + 1, -1))[..., :outputs] for part, (inputs, outputs) in parts]

    def descend(self, parameters: Tensor, x: Tensor, y: Tensor, lr: float, l2: float) -> Record:
        """Steps `p <- p - lr * (gradient + l2 * p)` in place, over `x` [S, N, inputs] and `y` [S, N]."""
        if not has_kernel(parameters):
            return self._descend_in_torch(parameters, x, y, lr, l2)
        rooms = [x.shape[1] * count + LANES for count in self.sizes[1:]]
        flat = x.new_empty((len(x), len(Record._fields), sum(rooms)))
        online.descend(flat, parameters, self._plan, x, y, self.activation.code, lr, 1 - lr * l2)
        parts = [part[..., :-LANES].unflatten(2, (x.shape[1], -1)).unbind(1) for part in flat.split(rooms, dim=2)]
        sums, values, slopes, incoming, outgoing = zip(*parts, strict=True)
        return Record(sums, values, slopes, incoming.__getitem__, outgoing.__getitem__)

    def _descend_in_torch(self, parameters: Tensor, x: Tensor, y: Tensor, lr: float, l2: float) -> Record:
        initial = [weights.clone() for weights, _ in self.layers(parameters)]
        if lr:
            found = in_blocks(self._steps, parameters, (x, y), _GRAPH_STEPS, lr, l2)
        else:  # All steps at once.
            found = self._steps(parameters, x, y, lr, l2)
        sums, values, slopes = (tuple(found[field::3]) for field in range(3))

        def sizes(layer: int, dim: int) -> Tensor:
            """Only when asked for, since they take a pass over the weights for every step."""
            weights, parts = initial[layer], []
            steps = at_once(weights.numel(), x.device)
            for inputs, own in zip((x, *values)[layer].split(steps, 1), slopes[layer].split(steps, 1), strict=True):
                path = weight_path(weights, inputs, own, lr, l2)
                weights = path[:, -1]
                parts.append(path[:, :-1].abs().sum(dim))
            return torch.cat(parts, dim=1)

        return Record(sums, values, slopes, lambda layer: sizes(layer, 3), lambda layer: sizes(layer + 1, 2))

    def _steps(self, parameters: Tensor, x: Tensor, y: Tensor, lr: float, l2: float) -> list[Tensor]:
        """Each layer's sums, values and slopes, in five kernels a layer for each step."""
        blocks = self._blocks(parameters)
        if is_regression := self.sizes[-1] == 1:
            offsets = -2 * y[..., None]
        else:
            offsets = -(torch.arange(self.sizes[-1], device=x.device) == y[..., None]).to(x.dtype)
        # What each layer reads ends in a 1, so that one product takes in the bias too.
        levels = [functional.pad(x, (0, 1), value=1), *(x.new_ones(*y.shape, size + 1) for size in self.sizes[1:-1])]
        hidden, backwards = [level[..., :-1] for level in levels[1:]], [block[:, :-1].mT for block in blocks[1:]]
        all_sums, all_slopes = [], []
        steps = 1 if lr else x.shape[1]
        for offset, *rows in zip(*(part.split(steps, dim=1) for part in (offsets, *levels, *hidden)), strict=True):
            inputs, values = rows[: len(levels)], rows[len(levels) :]
            sums = [torch.bmm(inputs[0], blocks[0])]
            for value, row, block in zip(values, inputs[1:], blocks[1:], strict=True):
                self.activation.function(sums[-1], out=value)
                sums.append(torch.bmm(row, block))
            slopes = [offset.add(sums[-1], alpha=2) if is_regression else offset + sums[-1].softmax(dim=2)]
            for value, weights in zip(values[::-1], backwards[::-1], strict=True):
                slopes.insert(0, self.activation.backward(torch.bmm(slopes[0], weights), value))
            for block, row, slope in zip(blocks, inputs, slopes, strict=True):
                if lr:
                    block.baddbmm_(row.mT, slope, beta=1 - lr * l2, alpha=-lr)
            all_sums.append(sums)
            all_slopes.append(slopes)
        fields = (joined := _joined(all_sums)), (*hidden, joined[-1]), _joined(all_slopes)
        return [part for layer in zip(*fields, strict=True) for part in layer]


def _joined(rows: list[list[Tensor]]) -> tuple[Tensor, ...]:
    return tuple(torch.cat(layer, dim=1) for layer in zip(*rows, strict=True))


def weight_path(initial: Tensor, inputs: Tensor, slopes: Tensor, lr: float, l2: float) -> Tensor:
    """[S, N + 1, outputs, inputs]: a layer's weights before each step and after the last, retraced from the updates."""
    updates = -lr * slopes[..., None] * inputs[:, :, None]
    after = traces.scan(initial.flatten(1), updates.flatten(2), 1 - lr * l2).view_as(updates)
    return torch.cat([initial[:, None], after], dim=1)
