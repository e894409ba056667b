"""A layer of sigmoid features and its linear readout, over a window of N steps, for S seeds.

The learner's tensors are padded to `padded_width`. Padding has no incoming weights and a mean of 0.5,
so it normalises to 0 and never learns. The torch definitions solve the recurrences block by block.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from regrow.ops import kernels
from regrow.ops.backend import at_once, has_kernel, trace_dtype
from regrow.ops.kernels.padding import padded as padded_width
from regrow.ops.traces import BLOCK, carry, fading_peak, outer_sum, scan, step_weights

__all__ = ["Descent", "learn", "normalise", "pad", "padded_width", "respond", "teach"]


def pad(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, padded_width(values.shape[-1]) - values.shape[-1])).contiguous()


def _centred(sums: Tensor) -> Tensor:
    return sums.sigmoid_().sub_(0.5)


def respond(x: Tensor, incoming: Tensor) -> Tensor:
    """[S, N, d] values of sigmoid(x @ `incoming` [S, inputs, d]) - 0.5."""
    if not has_kernel(x):
        return _centred(x @ incoming)
    padded = pad(incoming)
    h, ones = x.new_empty((*x.shape[:2], padded.shape[2])), torch.ones_like(padded[:, 0])
    kernels.features.normalise(
        h, x, padded, 0.5 * ones, ones, 1.0, 0.0
    )  # With decay 1 the statistics stay as they are.
    return h[..., : incoming.shape[2]]


def teach(x: Tensor, incoming: Tensor, outgoing: Tensor) -> Tensor:
    """[S, N] sums of `outgoing` [S, d] * (sigmoid(`incoming` [S, d, inputs] . x) - 0.5)."""
    if has_kernel(x):
        out = x.new_empty(x.shape[:2])
        kernels.features.teach(out, x, incoming, outgoing)
        return out
    parts = x.split(at_once(outgoing.numel(), x.device), dim=1)
    return torch.cat([outgoing[:, None] @ _centred(incoming @ part.mT) for part in parts], dim=2)[:, 0]


def normalise(
    z: Tensor, x: Tensor, incoming: Tensor, mean: Tensor, variance: Tensor, decay: float, floor: float
) -> None:
    """Fills `z` [S, N, width] with normalised features, and moves `mean` and `variance` on (Shah 2023, Alg. 4).

    `x` is [S, N, inputs] and `incoming` [S, inputs, width].
    """
    if has_kernel(x):
        kernels.features.normalise(z, x, incoming, mean, variance, decay, floor)
        return
    steps = at_once(mean.numel(), x.device)
    for out, inputs in zip(z.split(steps, dim=1), x.split(steps, dim=1), strict=True):
        h = _centred(inputs @ incoming)
        mu = scan(mean - 0.5, (1 - decay) * h, decay)
        var = scan(variance, h.sub_(mu).square().mul_(1 - decay), decay)
        var += fading_peak((floor - var).relu_(), decay)  # What the floor has added decays like the rest.
        torch.div(h, var.sqrt(), out=out)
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
        total = outer_sum(example_weights[..., None], self.weights().mul_(self.z).abs_())
        return total[:, 0].to(trace_dtype(self.z.device))

    def _replay(self, path: Tensor, scales: Tensor, decay: float) -> Tensor:
        out = torch.empty_like(self.initial, dtype=torch.float64)
        kernels.features.replay(out, path, self.z, self.errors, self.initial, scales, self.lr, self.shrink, decay)
        return out


def learn(weights: Tensor, z: Tensor, y: Tensor, lr: float, l2: float) -> Descent:
    """Steps `w <- w + lr * (error * z - l2 * w)` in place, where `error = y - w . z`."""
    descent = Descent(z, torch.empty_like(y), weights.clone(), lr, lr * l2)
    if has_kernel(z):
        kernels.features.learn(descent.errors, z, y, weights, lr, descent.shrink)
        return descent
    steps, whole = BLOCK * at_once(len(z) * BLOCK * max(BLOCK, z.shape[2]), z.device), z.shape[1] // BLOCK * BLOCK
    for start, stop in pairwise(sorted({*range(0, whole, steps), whole, z.shape[1]})):
        blocks = (part[:, start:stop].unflatten(1, (-1, min(BLOCK, stop - start))) for part in (z, y))
        descent.errors[:, start:stop] = _learn_blocks(weights[..., None], *blocks, lr=lr, shrink=descent.shrink)
    return descent


def _learn_blocks(weights: Tensor, z: Tensor, y: Tensor, *, lr: float, shrink: float) -> Tensor:
    """The errors for `z` [S, blocks, length, width]. They are linear in the weights at their block's start.

    So all blocks are solved at once for that map, and only applying it takes them in turn.
    """
    (kept, carried), length = carry(1 - shrink, z), z.shape[2]
    coupling = (z @ z.mT).mul_(lr * carried[:length, :length])
    sides = torch.cat([y[..., None], kept[:length, None] * z], dim=3)
    solved = torch.linalg.solve_triangular(coupling, sides, upper=False, unitriangular=True).transpose(0, 1)
    errors, pulls = solved[..., :1].contiguous(), (lr * carried[length, :length, None] * z).transpose(0, 1).mT
    for own, slopes, pull in zip(errors, solved[..., 1:], pulls, strict=True):
        weights.baddbmm_(pull, own.baddbmm_(slopes, weights, alpha=-1), beta=(1 - shrink) ** length)
    return errors.transpose(0, 1).flatten(1)
