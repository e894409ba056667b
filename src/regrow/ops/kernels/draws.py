"""Kernels of `ops.random`."""

import numpy as np

from regrow.ops.kernels import splitmix
from regrow.ops.kernels.compiler import Array, helper, inlined, inner, kernel, prange

bits, below, centred = inlined(splitmix.bits), inlined(splitmix.below), inlined(splitmix.centred)
_ROWS_AT_ONCE = 32  # Rows are drawn side by side, so that short ones fill vectors too.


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


@inner
def _look_up(out: Array, table: Array, codes: Array, rows: Array, columns: Array) -> None:
    for t in range(len(rows)):
        own, row = out[t], codes[rows[t]]
        for j in range(len(columns)):
            own[j] = table[row[np.uint64(columns[j])]]


@kernel
def look_up(out: Array, table: Array, codes: Array, rows: Array, columns: Array) -> None:
    for seed in prange(len(rows)):
        _look_up(out[seed], table, codes, rows[seed], columns[seed])


@helper
def _floyd(out: Array, key: int, start: int, members: Array) -> None:
    rows, size = out.shape
    spare = len(members) - size
    taken_in = np.full(len(members), -1, np.int32)
    row_keys, ranks = np.empty(_ROWS_AT_ONCE, np.int64), np.empty((size, _ROWS_AT_ONCE), np.uint32)
    for first in range(0, rows, _ROWS_AT_ONCE):
        for row in range(_ROWS_AT_ONCE):
            row_keys[row] = bits(key, start + first + row)
        for j in range(size):
            for row in range(_ROWS_AT_ONCE):
                ranks[j, row] = below(bits(row_keys[row], j), spare + j + 1)
        for row in range(min(_ROWS_AT_ONCE, rows - first)):
            own, mark = out[first + row], np.int32(first + row)
            for j in range(size):
                rank = ranks[j, row]
                if taken_in[rank] == mark:
                    rank = np.uint32(spare + j)
                taken_in[rank] = mark
                own[j] = members[rank]


@kernel
def subsets(out: Array, keys: Array, start: int, members: Array) -> None:
    for seed in prange(len(keys)):
        _floyd(out[seed], keys[seed], start, members[seed])
