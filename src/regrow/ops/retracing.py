"""A perceptron's weights at each step of a window, worked out afterwards from the updates if anyone asks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from regrow.ops import kernels, traces
from regrow.ops.backend import at_once, has_kernel
from regrow.ops.kernels.padding import padded
from regrow.ops.perceptron import Perceptron
from regrow.ops.updates import Factored, Preconditioner


class Retracer:
    """From the parameters before the window. Give it each layer's `inputs` and `slopes` once the window has run."""

    inputs: Sequence[Tensor]
    slopes: Sequence[Tensor]
    preconditioners: Sequence[Preconditioner]

    def __init__(self, network: Perceptron, initial: Tensor, lr: float, l2: float, form: Factored | None) -> None:
        self._network, self._initial, self._lr = network, initial, lr
        self.preconditioners, decays = form or ((), [0.0] * len(network.plan))
        self.keeps = [1 - lr * (l2 + decay) for decay in decays]
        self._sizes: dict[int, tuple[Tensor, Tensor]] = {}

    def path(self, layer: int) -> Tensor:
        return weight_path(*self._steps(layer))[:, :-1]

    def incoming(self, layer: int) -> Tensor:
        return self._sizes_of(layer)[0]

    def outgoing(self, layer: int) -> Tensor:
        return self._sizes_of(layer + 1)[1]

    def _sizes_of(self, layer: int) -> tuple[Tensor, Tensor]:
        if layer not in self._sizes:
            self._sizes[layer] = _sizes(*self._steps(layer))
        return self._sizes[layer]

    def _steps(self, layer: int) -> tuple[Tensor, Tensor, Tensor, float]:
        inputs = self.inputs[layer]
        if self.preconditioners:
            inputs = self.preconditioners[layer].apply_(functional.pad(inputs, (0, 1), value=1))[..., :-1]
        return self._network.layers(self._initial)[layer][0], inputs, -self._lr * self.slopes[layer], self.keeps[layer]


def weight_path(initial: Tensor, inputs: Tensor, updates: Tensor, keep: float) -> Tensor:
    """[S, N + 1, outputs, inputs]: the weights before each step `w <- keep * w + updates' inputs`, and after all."""
    changes = updates[..., None] * inputs[:, :, None]
    after = traces.scan(initial.flatten(1), changes.flatten(2), keep).view_as(changes)
    return torch.cat([initial[:, None], after], dim=1)


def _sizes(weights: Tensor, inputs: Tensor, updates: Tensor, keep: float) -> tuple[Tensor, Tensor]:
    """The total size of each row [S, N, outputs], and of each column [S, N, inputs], before each step."""
    if has_kernel(weights):
        outputs = weights.shape[1]
        rows, updates = (functional.pad(own, (0, padded(outputs) - outputs)) for own in (weights.mT, updates))
        incoming, outgoing = torch.zeros_like(updates), inputs.new_empty(inputs.shape)
        kernels.online.retrace_sizes(incoming, outgoing, rows.contiguous(), inputs.contiguous(), updates, keep)
        return incoming[..., :outputs], outgoing
    steps, by_row, by_column = at_once(weights.numel(), weights.device), [], []
    for own_inputs, own_updates in zip(inputs.split(steps, 1), updates.split(steps, 1), strict=True):
        path = weight_path(weights, own_inputs, own_updates, keep)
        weights, sizes = path[:, -1], path[:, :-1].abs()
        by_row.append(sizes.sum(3))
        by_column.append(sizes.sum(2))
    return torch.cat(by_row, dim=1), torch.cat(by_column, dim=1)
