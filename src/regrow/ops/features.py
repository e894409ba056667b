"""A layer of sigmoid features and its linear readout, over a window of N steps, for S seeds.

The learner's tensors are padded to `padded_width`. Padding has no incoming weights and a mean of 0.5,
so it normalises to 0 and never learns. The torch definitions solve the recurrences block by block.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from regrow.ops.backend import trace_dtype, has_kernel
from regrow.ops.kernels import features
from regrow.ops.kernels.simd import padded as padded_width
from regrow.ops.traces import step_weights

__all__ = ["Descent", "learn", "normalise", "padded_width", "teach"]

_BLOCK = 128


def teach(x: Tensor, incoming: Tensor, outgoing: Tensor) -> Tensor:
    """[S, N] sums of `outgoing` [S, d] * (sigmoid(`incoming` [S, d, inputs] . x) - 0.5)."""
    if has_kernel(x):
        out = x.new_empty(x.shape[:2])
        features.teach(out, x, incoming, outgoing)
        return out
    parts = x.split(8 * _BLOCK, dim=1)
    return torch.cat([((part @ incoming.mT).sigmoid() - 0.5) @ outgoing[..., None] for part in parts], dim=1)[..., 0]


def normalise(z: Tensor, x: Tensor, incoming: Tensor, mean: Tensor, variance: Tensor, decay: float, floor: float) -> None:
    """Fills `z` [S, N, width] with normalised features, and moves `mean` and `variance` on (Shah 2023, Alg. 4).

    `x` is [S, N, inputs] and `incoming` [S, inputs, width].
    """
    if has_kernel(x):
        features.normalise(z, x, incoming, mean, variance, decay, floor)
        return
    block = max(1, min(_BLOCK, int(4 / -math.log(decay))))  # Keeps decay^-t small.
    powers = _powers(decay, block + 1, x)[1:, None]
    for out, inputs in zip(z.split(block, dim=1), x.split(block, dim=1), strict=True):
        h, kept = (inputs @ incoming).sigmoid() - 0.5, powers[: inputs.shape[1]]
        mu = kept * (mean[:, None] - 0.5 + ((1 - decay) * h / kept).cumsum(1))
        unfloored = ((1 - decay) * (h - mu).square() / kept).cumsum(1)
        var = kept * (unfloored + torch.maximum(variance[:, None], (floor / kept - unfloored).cummax(1).values))
        out.copy_((h - mu) / var.sqrt())
        mean.copy_(mu[:, -1] + 0.5)
        variance.copy_(var[:, -1])


@dataclass(frozen=True)
class Descent:
    """A window of SGD steps `w <- (1 - shrink) * w + lr * error * z`, from which the weights can be retraced."""

    z: Tensor
    errors: Tensor
    initial: Tensor
    lr: float
    shrink: float

    def weights(self) -> Tensor:
        """[S, N, width]: the weights that made each prediction."""
        if has_kernel(self.z):
            path = torch.empty_like(self.z)
            self._replay(path.flatten(1), self.errors, 0.5)
            return path
        powers, carry = _carry(1 - self.shrink, self.z)
        w, blocks = self.initial[:, None], []
        for update in (self.lr * self.errors[..., None] * self.z).split(_BLOCK, dim=1):
            count = update.shape[1]
            path = powers[: count + 1, None] * w + carry[: count + 1, :count] @ update
            w = path[:, -1:]
            blocks.append(path[:, :-1])
        return torch.cat(blocks, dim=1)

    def contribution_sum(self, scales: Tensor, decay: float) -> Tensor:
        """[S, width] trace sums of `scales` [S, N] * |w * z|."""
        if has_kernel(self.z):
            return self._replay(self.z.new_empty((len(self.z), 0)), scales, decay)
        example_weights = scales * step_weights(decay, self.z.shape[1], self.z.device)
        return (example_weights[:, None] @ (self.weights() * self.z).abs())[:, 0].to(trace_dtype(self.z.device))

    def _replay(self, path: Tensor, scales: Tensor, decay: float) -> Tensor:
        out = torch.empty_like(self.initial, dtype=torch.float64)
        features.replay(out, path, self.z, self.errors, self.initial, scales, self.lr, self.shrink, decay)
        return out


def learn(weights: Tensor, z: Tensor, y: Tensor, lr: float, l2: float) -> Descent:
    """Steps `w <- w + lr * (error * z - l2 * w)` in place, where `error = y - w . z`."""
    descent = Descent(z, torch.empty_like(y), weights.clone(), lr, lr * l2)
    if has_kernel(z):
        features.learn(descent.errors, z, y, weights, lr, descent.shrink)
        return descent
    powers, carry = _carry(1 - descent.shrink, z)
    for errors, block, targets in zip(*(part.split(_BLOCK, dim=1) for part in (descent.errors, z, y)), strict=True):
        count = block.shape[1]
        coupling = lr * carry[:count, :count] * (block @ block.mT)
        residual = targets[..., None] - powers[:count, None] * (block @ weights[..., None])
        errors.copy_(torch.linalg.solve_triangular(coupling, residual, upper=False, unitriangular=True)[..., 0])
        weights.copy_(powers[count] * weights + lr * ((carry[count, :count] * errors)[:, None] @ block)[:, 0])
    return descent


def _powers(base: float, count: int, like: Tensor) -> Tensor:
    return (base ** torch.arange(count, dtype=trace_dtype(like.device), device=like.device)).to(like.dtype)


def _carry(factor: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """factor^i, and the matrix factor^(i-j-1) for j < i, which carries update j to step i."""
    powers, steps = _powers(factor, _BLOCK + 1, like), torch.arange(_BLOCK + 1, device=like.device)
    return powers, powers[(steps[:, None] - steps - 1).clamp(min=0)].tril(-1)
