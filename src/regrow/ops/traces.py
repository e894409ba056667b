"""Traces `u <- decay * u + (1 - decay) * value` over a window of N steps, for S seeds.

After the window, `u = decay^N * u + sum_t weight_t * value_t`. The functions named `*_sum` give the last term.
"""

import math

import numpy as np
import torch
from torch import Tensor

from regrow.ops import kernels
from regrow.ops.backend import has_kernel, trace_dtype

BLOCK = 128


def step_weights(decay: float, steps: int, device: torch.device) -> Tensor:
    """[N] float32: (1 - decay) * decay^(N-1-t)."""
    ages = torch.arange(steps - 1, -1, -1, dtype=trace_dtype(device), device=device)
    return ((1 - decay) * decay**ages).float()


def zeros(*shape: int, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=trace_dtype(device), device=device)


def powers(base: float, count: int, like: Tensor) -> Tensor:
    return (base ** torch.arange(count, dtype=trace_dtype(like.device), device=like.device)).to(like.dtype)


def carry(factor: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """For a block of steps: factor^i, and the matrix factor^(i-j-1) for j < i, which carries step j to step i."""
    kept, steps = powers(factor, BLOCK + 1, like), torch.arange(BLOCK + 1, device=like.device)
    return kept, kept[(steps[:, None] - steps - 1).clamp(min=0)].tril(-1)


def scan(initial: Tensor, increments: Tensor, factor: float) -> Tensor:
    """[S, N, d]: u after each step of `u <- factor * u + increment`, from `initial` [S, d]."""
    (kept, carried), steps = carry(factor, increments), increments.shape[1]
    length, starts = min(steps, BLOCK), initial[:, None]
    blocks = torch.nn.functional.pad(increments, (0, 0, 0, -steps % length)).unflatten(1, (-1, length))
    from_zero = carried[1 : length + 1, :length] @ blocks
    if steps > length:  # The ends of the blocks follow the same recurrence.
        starts = torch.cat([starts, scan(initial, from_zero[:, :-1, -1], factor**length)], dim=1)
    return from_zero.addcmul_(kept[1 : length + 1, None], starts[:, :, None]).flatten(1, 2)[:, :steps]


def fading_peak(values: Tensor, factor: float) -> Tensor:
    """[S, N, d]: u after each step of `u <- max(factor * u, value)`, for `values` of at least 0."""
    rows, steps = values.mT.contiguous(), torch.arange(values.shape[1], device=values.device)
    peaks = rows.log().sub_(steps * math.log(factor)).cummax(dim=2).indices
    return rows.gather(2, peaks).mul_(powers(factor, len(steps), values)[steps - peaks]).mT


def running(trace: Tensor, values: Tensor, decay: float) -> Tensor:
    """Moves `trace` [S, d] over `values` [S, N, d] in place, and returns its float32 value after each step."""
    if values.shape[1] == 1 and has_kernel(trace):  # For so little work, NumPy is quicker to call.
        own = trace.numpy()
        own *= decay
        own += (1 - decay) * values.detach().numpy()[:, 0]
        return torch.from_numpy(own[:, None].astype("float32"))
    if values.shape[1] == 1:
        return trace.mul_(decay).add_((1 - decay) * values[:, 0])[:, None].to(torch.float32, copy=True)
    if has_kernel(trace):
        path = torch.empty(values.shape, dtype=torch.float32, device=values.device)
        kernels.traces.running(path, trace, values.contiguous(), decay)
        return path
    path = scan(trace, (1 - decay) * values.to(trace.dtype), decay)
    trace.copy_(path[:, -1])
    return path.float()


def follow(trace: Tensor, values: Tensor, decay: float) -> None:
    """As `running`, for when only the last value matters."""
    if values.shape[1] > 1 and has_kernel(trace):
        kernels.traces.running(np.empty((len(trace), 0, 0), np.float32), trace, values.contiguous(), decay)
    else:
        running(trace, values, decay)


def advance(trace: Tensor, window_sum: Tensor | float, decay: float, steps: int) -> None:
    # Two operations, because a fused one rounds differently in its vector body and its scalar tail.
    trace.mul_(decay**steps).add_(window_sum)


def advance_mass(mass: Tensor, decay: float, steps: int) -> None:
    """Moves on a trace of 1s, by which another is corrected for its age."""
    advance(mass, 1 - decay**steps, decay, steps)


def update_chosen(trace: Tensor, chosen: Tensor, values: Tensor, decay: float) -> None:
    """For each row r in turn, updates only the entries `chosen[:, r]` of `trace` with `values[:, r]`.

    `trace` is [S, W], `chosen` [S, R, m] with distinct entries in a row, and `values` [S, R].
    """
    if has_kernel(trace):
        kernels.traces.update_chosen(trace, chosen, values.contiguous(), decay)
        return
    ordered, order = chosen.flatten(1).sort(dim=1, stable=True)
    entries, numbers = ordered.long(), torch.arange(trace.shape[1] + 1, dtype=ordered.dtype, device=trace.device)
    bounds = torch.searchsorted(ordered, numbers.repeat(len(trace), 1))
    later_updates = bounds[:, 1:].gather(1, entries) - torch.arange(1, order.shape[1] + 1, device=trace.device)
    increments = ((1 - decay) * values.to(trace.dtype)).gather(1, order // chosen.shape[2])
    kept = powers(decay, chosen.shape[1] + 1, trace)
    trace.mul_(kept[bounds.diff(dim=1)])
    trace.scatter_add_(1, entries, increments.mul_(kept[later_updates]))


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """[S, i, j] sums over the steps of `left` [S or 1, N, i] times `right` [S, N, j].

    A long window is summed in parts, since one narrow product for each seed would leave a GPU idle.
    """
    parts = math.gcd(right.shape[1], 40) if right.shape[1] >= 16 * BLOCK else 1
    return (left.unflatten(1, (parts, -1)).mT @ right.unflatten(1, (parts, -1))).sum(dim=1)


def gram_sum(z: Tensor, size: int, decay: float) -> Tensor:
    """[S, size, size] sums of z_i * z_j. `z` is [S, N, width], padded by `features.padded_width`."""
    if has_kernel(z):
        out = z.new_empty((len(z), size, size), dtype=torch.float64)
        kernels.traces.gram_sum(out, z, decay)
        return out
    live = z[..., :size]
    return outer_sum(live, live * step_weights(decay, z.shape[1], z.device)[:, None]).to(trace_dtype(z.device))


def pair_sum(z: Tensor, pairs: Tensor, decay: float) -> Tensor:
    """[S, P] sums of z_i * z_j for the `pairs` [S, P, 2]."""
    if has_kernel(z):
        out = z.new_empty(pairs.shape[:2], dtype=torch.float64)
        kernels.traces.pair_sum(out, z, pairs, decay)
        return out
    first, second = (z.take_along_dim(side[:, None], dim=2) for side in pairs.unbind(2))
    return (step_weights(decay, z.shape[1], z.device) @ (first * second)).to(trace_dtype(z.device))


def sum_of_rows(rows: Tensor, squared: bool = False) -> Tensor:
    """[S, ..., d] float32, from [S, ..., N, d]. A seed's bits do not depend on the others."""
    rows = rows.detach().float()
    if has_kernel(rows):  # NumPy's makes one pass, and no array of the squares.
        sums = (np.einsum("...nd,...nd->...d", own, own) if squared else own.sum(axis=-2) for own in rows.numpy())
        return torch.from_numpy(np.stack(list(sums)))
    return (rows.square() if squared else rows).sum(dim=-2)


def add_products(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds left' right to `total` [S, G, a, b], for [S, G, N, a or b]. A seed's bits do not depend on the others."""
    for own, own_left, own_right in zip(total, left.detach(), right.detach(), strict=True):
        own.baddbmm_(own_left.mT, own_right)
