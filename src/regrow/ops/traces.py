"""Traces `u <- decay * u + (1 - decay) * value` over a window of N steps, for S seeds.

After the window, `u = decay^N * u + sum_t weight_t * value_t`. The functions named `*_sum` give the last term.
"""

import torch
from torch import Tensor

from regrow.ops.backend import has_kernel, trace_dtype
from regrow.ops.kernels import traces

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
    kept, carried = carry(factor, increments)
    blocks = [initial[:, None]]
    for block in increments.split(BLOCK, dim=1):
        after = slice(1, block.shape[1] + 1)
        blocks.append(kept[after, None] * blocks[-1][:, -1:] + carried[after, : block.shape[1]] @ block)
    return torch.cat(blocks[1:], dim=1)


def running(trace: Tensor, values: Tensor, decay: float) -> Tensor:
    """Moves `trace` [S, d] over `values` [S, N, d] in place, and returns its float32 value after each step."""
    if values.shape[1] == 1:
        return trace.mul_(decay).add_((1 - decay) * values[:, 0])[:, None].to(torch.float32, copy=True)
    if has_kernel(trace):
        path = torch.empty(values.shape, dtype=torch.float32, device=values.device)
        traces.running(path, trace, values.contiguous(), decay)
        return path
    path = scan(trace, (1 - decay) * values.to(trace.dtype), decay)
    trace.copy_(path[:, -1])
    return path.float()


def advance(trace: Tensor, window_sum: Tensor, decay: float, steps: int) -> None:
    # Two operations, because a fused one rounds differently in its vector body and its scalar tail.
    trace.mul_(decay**steps).add_(window_sum)


def update_chosen(trace: Tensor, chosen: Tensor, values: Tensor, decay: float) -> None:
    """For each row r in turn, updates only the entries `chosen[:, r]` of `trace` with `values[:, r]`.

    `trace` is [S, W], `chosen` [S, R, m] with distinct entries in a row, and `values` [S, R].
    """
    if has_kernel(trace):
        traces.update_chosen(trace, chosen, values.contiguous(), decay)
        return
    entries, order = chosen.flatten(1).long().sort(dim=1, stable=True)
    updates = torch.zeros_like(trace, dtype=torch.long).scatter_add_(1, entries, torch.ones_like(entries))
    later_updates = updates.cumsum(1).gather(1, entries) - 1 - torch.arange(order.shape[1], device=order.device)
    increments = (1 - decay) * values.gather(1, order // chosen.shape[2]).to(trace.dtype)
    trace.mul_(decay ** updates.to(trace.dtype))
    trace.scatter_add_(1, entries, increments * decay ** later_updates.to(trace.dtype))


def gram_sum(z: Tensor, size: int, decay: float) -> Tensor:
    """[S, size, size] sums of z_i * z_j. `z` is [S, N, width], padded by `features.padded_width`."""
    if has_kernel(z):
        out = z.new_empty((len(z), size, size), dtype=torch.float64)
        traces.gram_sum(out, z, decay)
        return out
    live = z[..., :size]
    return (live.mT @ (live * step_weights(decay, z.shape[1], z.device)[:, None])).to(trace_dtype(z.device))


def pair_sum(z: Tensor, pairs: Tensor, decay: float) -> Tensor:
    """[S, P] sums of z_i * z_j for the `pairs` [S, P, 2]."""
    if has_kernel(z):
        out = z.new_empty(pairs.shape[:2], dtype=torch.float64)
        traces.pair_sum(out, z, pairs, decay)
        return out
    first, second = (z.take_along_dim(side[:, None], dim=2) for side in pairs.unbind(2))
    return (step_weights(decay, z.shape[1], z.device) @ (first * second)).to(trace_dtype(z.device))
