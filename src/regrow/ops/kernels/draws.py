"""Kernels of `ops.random`."""

import numpy as np

from regrow.ops.kernels import splitmix
from regrow.ops.kernels.compiler import Array, helper, inlined, kernel, prange

bits, below, centred = inlined(splitmix.bits), inlined(splitmix.below), inlined(splitmix.centred)


@kernel
def uniform(out: Array, keys: Array, start: int, scale: float) -> None:
    for seed in prange(len(keys)):
        key, row = keys[seed], out[seed]
        for i in range(len(row)):
            row[i] = np.float32(centred(bits(key, start + i))) * np.float32(scale)


@kernel
def integers(out: Array, keys: Array, start: int, bound: int) -> None:
    for seed in prange(len(keys)):
        key, row = keys[seed], out[seed]
        for i in range(len(row)):
            row[i] = below(bits(key, start + i), bound)


@helper
def _floyd(out: Array, key: int, start: int, members: Array) -> None:
    rows, size = out.shape
    spare = len(members) - size
    taken_in = np.full(len(members), -1, np.int32)
    rounded_up = (size + 7) // 8 * 8  # Whole vectors of draws leave no scalar tail.
    ranks = np.empty(rounded_up, np.uint32)
    for row in range(rows):
        row_key = bits(key, start + row)
        for j in range(rounded_up):
            ranks[j] = below(bits(row_key, j), spare + j + 1)
        for j in range(size):
            rank = ranks[j]
            if taken_in[rank] == row:
                rank = np.uint32(spare + j)
            taken_in[rank] = row
            out[row, j] = members[rank]


@kernel
def subsets(out: Array, keys: Array, start: int, members: Array) -> None:
    for seed in prange(len(keys)):
        _floyd(out[seed], keys[seed], start, members[seed])
