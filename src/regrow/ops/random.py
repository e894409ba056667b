"""Random draws as pure functions of a seed, a purpose and a position.

There is no generator state, so a draw cannot depend on other seeds, windows, threads or devices,
and a checkpoint needs only the position. S is the number of seeds.
"""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from regrow.ops import kernels
from regrow.ops.backend import has_kernel
from regrow.ops.kernels.splitmix import below, bits, centred

LARGEST_BOUND = 2**31 - 1
_Integers = TypeVar("_Integers", Tensor, npt.NDArray[np.int64])


def keys(seeds: Sequence[int], purpose: str, device: torch.device | str = "cpu") -> Tensor:
    """[S] keys of independent streams."""
    digests = (hashlib.blake2b(f"{purpose}:{seed}".encode(), digest_size=8).digest() for seed in seeds)
    return torch.from_numpy(np.frombuffer(b"".join(digests), "<i8").astype(np.int64)).to(device)


def uniform(keys: Tensor, start: int, count: int, limit: float = 1.0) -> Tensor:
    """[S, count] float32 from U(-limit, limit), for the positions from `start` on. Never exactly 0."""
    scale = limit * 2.0**-24
    if has_kernel(keys):
        kernels.draws.uniform(out := np.empty((*keys.shape, count), np.float32), keys, start, scale)
        return torch.from_numpy(out)
    return centred(_bits(keys, start, count)).float() * scale


def integers(keys: Tensor, start: int | Tensor, count: int, bound: int) -> Tensor:
    """[S, count] integers from 0 to bound-1, drawn with replacement."""
    if has_kernel(keys):
        kernels.draws.integers(out := np.empty((*keys.shape, count), np.int64), keys, start, bound)
        return torch.from_numpy(out)
    return below(_bits(keys, start, count), bound)


def permutation(keys: Tensor, count: int) -> Tensor:
    """[S, count] orderings of 0 .. count-1."""
    return _bits(keys, 0, count).argsort(dim=1)


def distinct(keys: Tensor, start: int, rows: int, size: int, bound: int) -> Tensor:
    """[S, rows, size] integers below `bound`. Each row is a uniform subset, by Floyd's algorithm.

    Draw j is uniform on 0 .. spare+j, and becomes spare+j if the row holds it already.
    """
    spare, j = bound - size, torch.arange(size, device=keys.device)
    drawn = below(bits(_bits(keys, start, rows)[..., None], j), spare + j + 1)
    ordered, order = drawn.int().sort(dim=-1, stable=True)
    repeats = torch.nn.functional.pad(ordered.diff(dim=-1) == 0, (1, 0))
    taken = torch.zeros_like(repeats).scatter_(-1, order, repeats)
    # A draw also clashes with the substitute of an earlier one that clashed. Such chains are short.
    earlier, is_substitute = (drawn - spare).clamp(min=0), (drawn >= spare) & (drawn < spare + j)
    while not torch.equal(taken, grown := taken | (is_substitute & taken.gather(-1, earlier))):
        taken = grown
    return torch.where(taken, spare + j, drawn)


def subsets(keys: Tensor, start: int, rows: int, size: int, members: Tensor) -> Tensor:
    """[S, rows, size] int32 entries of `members` [S, M], without replacement within a row."""
    if has_kernel(keys):
        out = keys.new_empty((len(keys), rows, size), dtype=torch.int32)
        kernels.draws.subsets(out, keys, start, members)
        return out
    ranks = distinct(keys, start, rows, size, members.shape[1])
    return members.gather(1, ranks.flatten(1)).view_as(ranks).int()


def look_up(table: Tensor, codes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[S, N, M] values in `table` [256] of the bytes `codes`, at the drawn `rows` [S, N] and `columns` [S, M]."""
    if has_kernel(table):
        out = table.new_empty((*rows.shape, columns.shape[1]))
        kernels.draws.look_up(out, table, codes, rows.contiguous(), columns)
        return out
    return table[codes[rows].take_along_dim(columns[:, None], dim=2).int()]


def dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    """Dropout, seeded by torch. On a CPU torch's own draws would take a quarter of a training step."""
    if not (training and rate and has_kernel(values)):
        return torch.nn.functional.dropout(values, rate, training)
    kept = uniform(torch.randint(2**62, (1,)), 0, values.numel()).gt_(2 * rate - 1)
    return values * kept.div_(1 - rate).view(values.shape).to(values.dtype)


def at(keys: _Integers, positions: _Integers) -> _Integers:
    """Random int64 values, one for each key and position."""
    return bits(keys, positions)


def _bits(keys: Tensor, start: int | Tensor, count: int) -> Tensor:
    return at(keys[:, None], torch.arange(count, device=keys.device) + start)
