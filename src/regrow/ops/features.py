"""A layer of sigmoid features and its linear readout, over a window of N steps, for S seeds.

The learner's tensors are padded to `padded_width`. Padding has no incoming weights and a mean of 0.5,
so it normalises to 0 and never learns. The torch definitions solve the recurrences block by block.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from regrow.ops.backend import has_kernel, trace_dtype
from regrow.ops.kernels import features
from regrow.ops.kernels.simd import padded as padded_width
from regrow.ops.traces import BLOCK, carry, powers, scan, step_weights

__all__ = ["Descent", "learn", "normalise", "pad", "padded_width", "respond", "teach"]


def pad(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, padded_width(values.shape[-1]) - values.shape[-1])).contiguous()


def respond(x: Tensor, incoming: Tensor) -> Tensor:
    """[S, N, d] values of sigmoid(x @ `incoming` [S, inputs, d]) - 0.5."""
    if not has_kernel(x):
        return (x @ incoming).sigmoid() - 0.5
    padded = pad(incoming)
    h, ones = x.new_empty((*x.shape[:2], padded.shape[2])), torch.ones_like(padded[:, 0])
    features.normalise(h, x, padded, 0.5 * ones, ones, 1.0, 0.0)  # With decay 1 the statistics stay as they are.
    return h[..., : incoming.shape[2]]


def teach(x: Tensor, incoming: Tensor, outgoing: Tensor) -> Tensor:
    """[S, N] sums of `outgoing` [S, d] * (sigmoid(`incoming` [S, d, inputs] . x) - 0.5)."""
    if has_kernel(x):
        out = x.new_empty(x.shape[:2])
        features.teach(out, x, incoming, outgoing)
        return out
    parts = x.split(8 * BLOCK, dim=1)
    return torch.cat([((part @ incoming.mT).sigmoid() - 0.5) @ outgoing[..., None] for part in parts], dim=1)[..., 0]


def normalise(
    z: Tensor, x: Tensor, incoming: Tensor, mean: Tensor, variance: Tensor, decay: float, floor: float
) -> None:
    """Fills `z` [S, N, width] with normalised features, and moves `mean` and `variance` on (Shah 2023, Alg. 4).

    `x` is [S, N, inputs] and `incoming` [S, inputs, width].
    """
    if has_kernel(x):
        features.normalise(z, x, incoming, mean, variance, decay, floor)
        return
    block = max(1, min(BLOCK, int(4 / -math.log(decay))))  # Keeps decay^-t small.
    decays = powers(decay, block + 1, x)[1:, None]
    for out, inputs in zip(z.split(block, dim=1), x.split(block, dim=1), strict=True):
        h, kept = (inputs @ incoming).sigmoid() - 0.5, decays[: inputs.shape[1]]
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
        after = scan(self.initial, self.lr * self.errors[..., None] * self.z, 1 - self.shrink)
        return torch.cat([self.initial[:, None], after[:, :-1]], dim=1)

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
    kept, carried = carry(1 - descent.shrink, z)
    for errors, block, targets in zip(*(part.split(BLOCK, dim=1) for part in (descent.errors, z, y)), strict=True):
        count = block.shape[1]
        coupling = lr * carried[:count, :count] * (block @ block.mT)
        residual = targets[..., None] - kept[:count, None] * (block @ weights[..., None])
        errors.copy_(torch.linalg.solve_triangular(coupling, residual, upper=False, unitriangular=True)[..., 0])
        weights.copy_(kept[count] * weights + lr * ((carried[count, :count] * errors)[:, None] @ block)[:, 0])
    return descent
