"""A block of SGD steps at batch size 1, solved for all its steps at once, so that an accelerator gets few launches.

With k = 1 - lr * l2, a layer's weights at step t are k^t * W - lr * sum_{s<t} k^(t-1-s) * slope_s * input_s'. Given
every step's slopes, the whole block is therefore a few matrix products, which give new slopes. A sweep repeats that.
Step t depends only on earlier ones, so each sweep settles at least one more. Far fewer are needed, because a sweep
also solves the linearised effect of each step's error on the later errors, which is a triangular system.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from regrow.ops import traces

Layers = Sequence[tuple[Tensor, Tensor]]
"""Weights [S, outputs, inputs] and bias [S, outputs]."""

_SETTLED = 1e-5
"""The change in a sweep, as a share of the largest slope up to that step, below which only rounding is left."""


class Activation(NamedTuple):
    code: int
    function: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor], Tensor]
    """In terms of the function's value."""


class Block(NamedTuple):
    """Each field has [S, steps, outputs] for every layer."""

    sums: list[Tensor]
    values: list[Tensor]
    slopes: list[Tensor]


def descend(layers: Layers, activation: Activation, x: Tensor, y: Tensor, lr: float, keep: float) -> Block:
    """Takes at most `traces.BLOCK` steps, in place."""
    steps, (kept, carried) = x.shape[1], traces.carry(keep, x)
    sweep = _Sweep(layers, activation, x, y, kept[:steps, None], -lr * carried[:steps, :steps])
    slopes = [x.new_zeros((*x.shape[:2], bias.shape[1])) for _, bias in layers]
    for _ in range(steps if lr else 1):
        previous, block = torch.cat(slopes, dim=2), sweep(slopes)
        slopes, latest = block.slopes, torch.cat(block.slopes, dim=2)
        scales = latest.abs().amax(dim=2).cummax(dim=1).values
        if not ((latest - previous).abs_().amax(dim=2) > _SETTLED * scales).any():
            break
    shares = -lr * carried[steps, :steps, None]
    for (weights, bias), inputs, own in zip(layers, [x, *block.values], slopes, strict=False):
        weights.mul_(kept[steps]).add_((shares * own).mT @ inputs)
        bias.mul_(kept[steps]).add_((shares * own).sum(dim=1))
    return block


class _Sweep:
    """`decay` [steps, 1] is k^t. `influence` [steps, steps] is -lr * k^(t-1-s) for s < t, and else 0."""

    def __init__(
        self, layers: Layers, activation: Activation, x: Tensor, y: Tensor, decay: Tensor, influence: Tensor
    ) -> None:
        self.layers, self.activation, self.decay, self.influence = layers, activation, decay, influence
        self.first, classes = self._reading(0, x), torch.arange(layers[-1][1].shape[1], device=x.device)
        self.targets = y[..., None] if len(classes) == 1 else (classes == y[..., None]).to(x.dtype)

    def __call__(self, slopes: list[Tensor]) -> Block:
        sums, values, couplings, drifts = [], list[Tensor](), [], []
        for layer, own in enumerate(slopes):
            start, coupling = self._reading(layer, values[-1]) if layer else self.first
            couplings.append(coupling)
            drifts.append(coupling @ own)
            sums.append(start + drifts[-1])
            values.append(_finite(self.activation.function(sums[-1])) if layer < len(slopes) - 1 else sums[-1])
        direction, size, curvature = self._error(sums[-1])
        directions = self._backward(direction, slopes, values)
        # How the error of step s moves the output of step t, and how far the last sweep's errors have moved it.
        effects = reduce(torch.add, map(torch.mul, couplings, (own @ own.mT for own in directions)))
        moved = (torch.cat(directions, dim=2) * torch.cat(drifts, dim=2)).sum(dim=2, keepdim=True)
        system, known = _finite(-curvature * effects), _finite(size - curvature * moved)
        sizes = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
        return Block(sums, values, [_finite(sizes * own) for own in directions])

    def _reading(self, layer: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The sums under the first weights, and the matrix that turns earlier slopes into what they have gained."""
        weights, bias = self.layers[layer]
        start = torch.baddbmm(bias[:, None], inputs, weights.mT).mul_(self.decay)
        return start, torch.addcmul(self.influence, self.influence, inputs @ inputs.mT).tril_(-1)

    def _error(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        """The loss's slope as a unit direction and a size, and its curvature in that direction."""
        if outputs.shape[2] == 1:
            return torch.ones_like(outputs), 2 * (outputs - self.targets), 2.0
        probabilities = outputs.softmax(dim=2)
        size = torch.linalg.vector_norm(slope := probabilities - self.targets, dim=2, keepdim=True)
        direction = slope / size.clamp(min=1e-15)
        mean = (weighted := probabilities * direction).sum(dim=2, keepdim=True)
        return direction, size, (weighted * direction).sum(dim=2, keepdim=True) - mean * mean

    def _backward(self, direction: Tensor, slopes: list[Tensor], values: list[Tensor]) -> list[Tensor]:
        directions = [direction]
        for (weights, _), own, inputs in zip(self.layers[:0:-1], slopes[:0:-1], values[-2::-1], strict=True):
            gained = (directions[0] @ own.mT).mul_(self.influence).tril_(-1)
            back = (directions[0] @ weights).mul_(self.decay).baddbmm_(gained, inputs)
            directions.insert(0, back.mul_(self.activation.derivative(inputs)))
        return directions


def _finite(values: Tensor) -> Tensor:
    """A wild guess at a late step would otherwise reach earlier ones, as 0 * inf."""
    return values.nan_to_num_(torch.finfo(values.dtype).max)
