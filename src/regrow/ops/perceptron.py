"""A multilayer perceptron with biases, for S seeds: the layout of its parameters, and what a window records."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regrow.ops.kernels import online
from regrow.ops.kernels.padding import padded

OfLayer = Callable[[int], Tensor]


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


class Perceptron:
    """The layout of the parameters [S, size]. Layer by layer: a padded row for each input, then one for the bias.

    `background` is the value that most inputs have. It changes the speed and the rounding only.
    """

    def __init__(self, sizes: tuple[int, ...], activation: str, background: float = 0.0) -> None:
        self.sizes, self.activation, self.background = sizes, ACTIVATIONS[activation], background
        widths, rows = [padded(outputs) for outputs in sizes[1:]], [inputs + 1 for inputs in sizes[:-1]]
        self._areas = [count * width for count, width in zip(rows, widths, strict=True)]
        starts = [[0, *accumulate(counts)][:-1] for counts in (self._areas, widths, sizes[1:], rows)]
        self.plan, self.size = np.array([sizes[:-1], sizes[1:], widths, *starts]).T.copy(), sum(self._areas)

    def layers(self, parameters: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of each layer's weights [S, outputs, inputs] and bias [S, outputs]."""
        return [(block[..., :-1, :].mT, block[..., -1, :]) for block in self.blocks(parameters)]

    def blocks(self, parameters: Tensor) -> list[Tensor]:
        """Views [..., inputs + 1, outputs] of `parameters` [..., size]."""
        parts = zip(parameters.split(self._areas, dim=-1), pairwise(self.sizes), strict=True)
        return [part.unflatten(-1, (inputs + 1, -1))[..., :outputs] for part, (inputs, outputs) in parts]


class Record(NamedTuple):
    """Each field has or gives [S, N, outputs] for every layer, as each example found it before the update."""

    sums: tuple[Tensor, ...]
    values: tuple[Tensor, ...]
    slopes: tuple[Tensor, ...]
    """Of the loss, with respect to the sums."""
    incoming: OfLayer
    """The total size of the weights into each unit."""
    outgoing: OfLayer
    path: OfLayer | None
    """[S, N, outputs, inputs]: the layer's weights. None where the updates are not outer products."""
