"""Bias-free ReLU networks with one sigmoid output, one for each of S seeds.

`weights` is [S, W]: every layer's [outputs, inputs] matrix, flattened and joined.
`picks` is [S, N]: the rows of the data that each seed sees.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from regrow.ops import kernels
from regrow.ops.backend import at_once, has_kernel
from regrow.ops.graphs import BLOCK, in_blocks

Sizes = tuple[int, ...]

MOST_WEIGHTS = 2**24
"""The kernels address weights in 32 bits."""


@dataclass(frozen=True, eq=False)  # A CUDA graph is cached for these very tensors.
class Examples:
    """Images whose inputs are `pixels * scale + background`, for whole `pixels` from 0 to 65,535."""

    pixels: Tensor
    labels: Tensor
    scale: float
    background: float

    @property
    def inputs(self) -> int:
        return self.pixels.shape[1]

    @cached_property
    def packed(self) -> "kernels.layout.Images":
        return kernels.layout.pack(self.pixels.numpy(), self.scale, self.background)

    @cached_property
    def _rows(self) -> Tensor:
        return self.pixels.float() * self.scale + self.background

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, picks: Tensor) -> Tensor:
        return self._rows.index_select(0, picks.flatten()).view(*picks.shape, self.inputs)

    def to(self, device: torch.device) -> "Examples":
        if device == self.pixels.device:
            return self
        return replace(self, pixels=self.pixels.to(device), labels=self.labels.to(device))


def shapes(sizes: Sizes) -> list[tuple[int, int]]:
    return [(outputs, inputs) for inputs, outputs in pairwise(sizes)]


def matrices(flat: Tensor, layer_shapes: list[tuple[int, int]]) -> list[Tensor]:
    """Views of `flat` [..., W] as one [..., outputs, inputs] matrix a layer."""
    parts = flat.split([outputs * inputs for outputs, inputs in layer_shapes], dim=-1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, layer_shapes, strict=True)]


def activate(sums: Tensor, is_output: bool) -> Tensor:
    return sums.sigmoid() if is_output else sums.relu()


def forward(layers: list[Tensor], inputs: Tensor) -> list[Tensor]:
    """Every level's activations [S, N, units], from the inputs to the output."""
    levels = [inputs]
    for layer in layers:
        levels.append(activate(levels[-1] @ layer.mT, layer is layers[-1]))
    return levels


def backward(layers: list[Tensor], levels: list[Tensor], output_slope: Tensor) -> list[Tensor]:
    """Derivatives with respect to each layer's pre-activations, given that with respect to the output."""
    slopes = [output_slope * levels[-1] * (1 - levels[-1])]
    for layer, level in zip(layers[:0:-1], levels[-2:0:-1], strict=True):
        slopes.insert(0, (slopes[0] @ layer) * (level > 0))
    return slopes


def predict(weights: Tensor, sizes: Sizes, data: Examples, picks: Tensor) -> Tensor:
    """[S, N] outputs."""
    if has_kernel(weights):
        out = weights.new_empty(picks.shape)
        kernels.frozen.predict(out, kernels.layout.layout(sizes), weights, data.packed, picks.contiguous())
        return out
    layers = matrices(weights, shapes(sizes))
    parts = picks.split(at_once(len(weights) * max(sizes), weights.device), dim=1)
    return torch.cat([forward(layers, data[part])[-1][..., 0] for part in parts], dim=1)


def predict_all(weights: Tensor, sizes: Sizes, data: Examples) -> Tensor:
    return predict(weights, sizes, data, torch.arange(len(data), device=weights.device).expand(len(weights), -1))


def train(weights: Tensor, sizes: Sizes, data: Examples, picks: Tensor, batch: int, lr: float) -> None:
    """Plain SGD on the mean squared error of consecutive batches, in place."""
    if has_kernel(weights):
        kernels.training.train(
            kernels.layout.layout(sizes), weights, data.packed, picks.contiguous(), data.labels, batch, lr
        )
    else:
        in_blocks(_train, [weights], [picks], BLOCK * batch, sizes, data, batch, lr)


def _train(state: Sequence[Tensor], picks: Tensor, sizes: Sizes, data: Examples, batch: int, lr: float) -> tuple[()]:
    layers = matrices(state[0], shapes(sizes))
    for part in picks.split(batch, dim=1):
        levels = forward(layers, data[part])
        slopes = backward(layers, levels, 2 * (levels[-1] - data.labels[part, None]) / part.shape[1])
        for layer, slope, inputs in zip(layers, slopes, levels[:-1], strict=True):
            layer.baddbmm_(slope.mT, inputs, alpha=-lr)
    return ()


def disconnected(mask: Tensor, sizes: Sizes) -> Tensor:
    """[S, W]: the weights in `mask` that lie on no path from an input to an output."""
    if has_kernel(mask):
        out = torch.empty_like(mask)
        kernels.masks.disconnected(out.view(torch.uint8), mask.view(torch.uint8), np.array(sizes))
        return out
    layers = matrices(mask.clone(), shapes(sizes))
    for below, above in pairwise(layers):
        above &= below.any(dim=2)[:, None, :]
    for above, below in pairwise(reversed(layers)):
        below &= above.any(dim=1)[:, :, None]
    return mask & ~torch.cat([layer.flatten(1) for layer in layers], dim=1)
