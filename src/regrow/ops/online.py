"""A window of SGD steps at batch size 1 on a multilayer perceptron with biases, for S seeds.

One output means squared error; several mean softmax cross-entropy.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regrow.ops.backend import has_kernel
from regrow.ops.kernels import online
from regrow.ops.kernels.padding import padded
from regrow.ops.kernels.simd import LANES


class Activation(NamedTuple):
    code: int
    function: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor], Tensor]
    """In terms of the function's value."""


ACTIVATIONS = {
    "relu": Activation(online.RELU, torch.relu, lambda h: (h > 0).to(h.dtype)),
    "tanh": Activation(online.TANH, torch.tanh, lambda h: 1 - h * h),
    "sigmoid": Activation(online.SIGMOID, torch.sigmoid, lambda h: h * (1 - h)),
}


class Record(NamedTuple):
    """Each field has [S, N, outputs] for every layer, as each example found it before the update."""

    sums: tuple[Tensor, ...]
    values: tuple[Tensor, ...]
    slopes: tuple[Tensor, ...]
    """Of the loss, with respect to the sums."""
    incoming: tuple[Tensor, ...]
    """The total size of the weights into each unit."""
    outgoing: tuple[Tensor, ...]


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
        lead, steps, outputs = (len(x), len(Record._fields)), x.shape[1], self.sizes[1:]
        if has_kernel(parameters):
            rooms = [steps * count + LANES for count in outputs]
            flat = x.new_empty((*lead, sum(rooms)))
            online.descend(flat, parameters, self._plan, x, y, self.activation.code, lr, 1 - lr * l2)
            parts = [part[..., :-LANES].unflatten(2, (steps, -1)) for part in flat.split(rooms, dim=2)]
            return _record(parts)
        whole, layers = x.new_empty((*lead, steps, sum(outputs))), self.layers(parameters)
        for t in range(steps):  # Every step depends on the last through the nonlinearity: there is no block form.
            whole[:, :, t] = self._step(layers, x[:, t], y[:, t, None], lr, l2).view(*lead, -1)
        return _record(whole.split(outputs, dim=3))

    def _step(self, layers: list[tuple[Tensor, Tensor]], x: Tensor, y: Tensor, lr: float, l2: float) -> Tensor:
        """Returns the fields of one example's Record, joined."""
        sums, levels, sizes = [], [x], [weights.abs() for weights, _ in layers]
        for weights, bias in layers:
            sums.append((weights @ levels[-1][..., None])[..., 0] + bias)
            levels.append(sums[-1] if len(sums) == len(layers) else self.activation.function(sums[-1]))
        slopes = [_output_slope(levels[-1], y)]
        for (weights, _), level in zip(layers[:0:-1], levels[-2:0:-1], strict=True):
            slopes.insert(0, (slopes[0][:, None] @ weights)[:, 0] * self.activation.derivative(level))
        for (weights, bias), slope, level in zip(layers, slopes, levels[:-1], strict=True):
            weights.mul_(1 - lr * l2).addcmul_(slope[..., None], level[:, None], value=-lr)
            bias.mul_(1 - lr * l2).sub_(slope, alpha=lr)
        incoming, outgoing = [size.sum(dim=2) for size in sizes], [size.sum(dim=1) for size in sizes[1:]]
        return torch.cat([*sums, *levels[1:], *slopes, *incoming, *outgoing, torch.zeros_like(levels[-1])], dim=1)


def _record(layers: Sequence[Tensor]) -> Record:
    """From a tensor [S, fields, N, outputs] for each layer."""
    return Record(*zip(*(layer.unbind(1) for layer in layers), strict=True))


def _output_slope(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.shape[1] == 1:
        return 2 * (outputs - targets)
    return outputs.softmax(dim=1) - (torch.arange(outputs.shape[1], device=outputs.device) == targets).float()
