"""A window of SGD steps at batch size 1 on a multilayer perceptron with biases, for S seeds.

One output means squared error; several mean softmax cross-entropy.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regrow.ops import relaxation, traces
from regrow.ops.backend import at_once, has_kernel
from regrow.ops.kernels import online
from regrow.ops.kernels.padding import padded
from regrow.ops.kernels.simd import LANES
from regrow.ops.relaxation import Activation

ACTIVATIONS = {
    "relu": Activation(online.RELU, torch.relu, lambda h: (h > 0).to(h.dtype)),
    "tanh": Activation(online.TANH, torch.tanh, lambda h: 1 - h * h),
    "sigmoid": Activation(online.SIGMOID, torch.sigmoid, lambda h: h * (1 - h)),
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
        parts = zip(parameters.split(self._areas, dim=1), pairwise(self.sizes), strict=True)
        blocks = [part.unflatten(1, (inputs + 1, -1))[..., :outputs] for part, (inputs, outputs) in parts]
        return [(block[:, :-1].mT, block[:, -1]) for block in blocks]

    def descend(self, parameters: Tensor, x: Tensor, y: Tensor, lr: float, l2: float) -> Record:
        """Steps `p <- p - lr * (gradient + l2 * p)` in place, over `x` [S, N, inputs] and `y` [S, N]."""
        if not has_kernel(parameters):
            return self._relax(self.layers(parameters), x, y, lr, l2)
        rooms = [x.shape[1] * count + LANES for count in self.sizes[1:]]
        flat = x.new_empty((len(x), len(Record._fields), sum(rooms)))
        online.descend(flat, parameters, self._plan, x, y, self.activation.code, lr, 1 - lr * l2)
        parts = [part[..., :-LANES].unflatten(2, (x.shape[1], -1)).unbind(1) for part in flat.split(rooms, dim=2)]
        sums, values, slopes, incoming, outgoing = zip(*parts, strict=True)
        return Record(sums, values, slopes, incoming.__getitem__, outgoing.__getitem__)

    def _relax(self, layers: relaxation.Layers, x: Tensor, y: Tensor, lr: float, l2: float) -> Record:
        initial = [weights.clone() for weights, _ in layers]
        examples = zip(x.split(traces.BLOCK, dim=1), y.split(traces.BLOCK, dim=1), strict=True)
        blocks = [relaxation.descend(layers, self.activation, *own, lr, 1 - lr * l2) for own in examples]
        sums, values, slopes = (
            tuple(torch.cat(layer, dim=1) for layer in zip(*field, strict=True)) for field in zip(*blocks, strict=True)
        )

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


def weight_path(initial: Tensor, inputs: Tensor, slopes: Tensor, lr: float, l2: float) -> Tensor:
    """[S, N + 1, outputs, inputs]: a layer's weights before each step and after the last, retraced from the updates."""
    updates = -lr * slopes[..., None] * inputs[:, :, None]
    after = traces.scan(initial.flatten(1), updates.flatten(2), 1 - lr * l2).view_as(updates)
    return torch.cat([initial[:, None], after], dim=1)
