"""Kernels of `ops.random`."""

import numpy as np

from regrow.ops.kernels import splitmix
from regrow.ops.kernels.compiler import Array, helper, inlined, inner, kernel, prange

bits, below, centred = inlined(splitmix.bits), inlined(splitmix.below), inlined(splitmix.centred)
_ROWS_AT_ONCE = 32  # Rows are drawn side by side, so that short ones fill vectors too.
_MARKS = 7 * _ROWS_AT_ONCE  # Rows that a byte tells apart.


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
    (rows, size), near = out.shape, members.astype(np.int32)  # It and the marks then fit the first cache.
    spare, taken_in = len(members) - size, np.zeros(len(members), np.uint8)
    row_keys, ranks = np.empty(_ROWS_AT_ONCE, np.int64), np.empty((size, _ROWS_AT_ONCE), np.uint32)
    for first in range(0, rows, _ROWS_AT_ONCE):
        for row in range(_ROWS_AT_ONCE):
            row_keys[row] = bits(key, start + first + row)
        for j in range(size):
            bound = (spare + j + 1) & 0x7FFFFFFF  # The compiler then multiplies 32 bits, not 64.
            for row in range(_ROWS_AT_ONCE):
                ranks[j, row] = below(bits(row_keys[row], j), bound)
        if first % _MARKS == 0:
            taken_in[:] = 0
        for row in range(min(_ROWS_AT_ONCE, rows - first)):
            own, mark = out[first + row], np.uint8(1 + (first + row) % _MARKS)
            for j in range(size):
                rank = ranks[j, row]
                clashes, taken_in[rank], own[j] = taken_in[rank] == mark, mark, near[rank]
                if clashes:
                    taken_in[np.uint32(spare + j)], own[j] = mark, near[np.uint32(spare + j)]


@kernel
def subsets(out: Array, keys: Array, start: int, members: Array) -> None:
    for seed in prange(len(keys)):
        _floyd(out[seed], keys[seed], start, members[seed])
