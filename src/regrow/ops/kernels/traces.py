"""Kernels of `ops.traces`."""

import numpy as np

from regrow.ops.kernels.blocks import ROWS, SPAN, flip, fold, product, span_weights
from regrow.ops.kernels.compiler import Array, helper, inner, kernel, prange
from regrow.ops.kernels.simd import LANES, load, splat, store, total, zeros

_TILE = 32


@kernel
def update_chosen(trace: Array, chosen: Array, values: Array, decay: float) -> None:
    for seed in prange(len(trace)):
        own, rows = trace[seed], chosen[seed]
        for row in range(len(rows)):
            increment = (1 - decay) * values[seed, row]
            for j in range(rows.shape[1]):
                w = np.uint32(rows[row, j])
                own[w] = decay * own[w] + increment


@inner
def _run(path: Array, trace: Array, values: Array, decay: float) -> None:
    for t in range(len(values)):
        row = values[t]
        for i in range(len(trace)):
            trace[i] = decay * trace[i] + (1 - decay) * row[i]
        for i in range(len(trace) if len(path) else 0):
            path[t, i] = trace[i]


@kernel
def running(path: Array, trace: Array, values: Array, decay: float) -> None:
    """`path` [S, N or 0, d] takes the trace after each step."""
    for seed in prange(len(trace)):
        _run(path[seed], trace[seed], values[seed], decay)


@helper
def _gram_sum(out: Array, z: Array, decay: float) -> None:
    """Sums the upper triangle in blocks of LANES columns. Counting them from the right leaves the least waste."""
    (count, width), size, flat = z.shape, len(out), z.reshape(-1)
    example_weights, scaled = span_weights(decay), zeros(_TILE * width + ROWS)
    ends, rows = np.arange(size, 0, -LANES), np.arange(0, _TILE * width, width)
    places = np.cumsum((ends + ROWS) * LANES) - (ends + ROWS) * LANES
    span_sum = zeros((ends + ROWS).sum() * LANES)
    trace = np.zeros(len(span_sum))
    for start in range(0, count, SPAN):
        steps = min(SPAN, count - start)
        for first in range(0, steps, _TILE):
            tile, at = rows[: min(_TILE, steps - first)], (start + first) * width
            for t in range(len(tile)):
                weight = splat(example_weights[SPAN - steps + first + t])
                for column in range(t * width, (t + 1) * width, LANES):
                    store(scaled, column, weight * load(flat, at + column))
            for block, end in enumerate(ends):
                left = at + max(0, end - LANES)
                product(span_sum, (places[block], LANES), scaled, (0, 1, width), flat, left, tile, end, True)
        fold(trace, span_sum, decay**steps)
    for block, end in enumerate(ends):
        left = max(0, int(end) - LANES)
        for i in range(end):
            for j in range(max(i, left), end):
                out[i, j] = out[j, i] = trace[places[block] + i * LANES + j - left]


@kernel
def gram_sum(out: Array, z: Array, decay: float) -> None:
    for seed in prange(len(z)):
        _gram_sum(out[seed], z[seed], decay)


@helper
def _pair_sum(out: Array, z: Array, pairs: Array, decay: float) -> None:
    """Turns each tile of steps onto the lanes, so that a pair takes one product of Vectors."""
    (count, width), flat, example_weights = z.shape, z.reshape(-1), span_weights(decay)
    square, columns, span_sum = zeros(LANES * LANES), zeros(width * LANES), zeros(len(out))
    out[:] = 0.0
    for start in range(0, count, SPAN):
        steps = min(SPAN, count - start)
        for first in range(0, steps, LANES):
            for column in range(0, width, LANES):
                for t in range(LANES):  # Steps past the end weigh 0.
                    store(square, t * LANES, load(flat, min(start + first + t, count - 1) * width + column))
                flip(columns, column * LANES, square, 0, LANES)
            weights = load(example_weights, SPAN - steps + first)
            for pair in range(len(out)):
                one, other = load(columns, pairs[pair, 0] * LANES), load(columns, pairs[pair, 1] * LANES)
                span_sum[pair] += total(weights * one * other)
        fold(out, span_sum, decay**steps)


@kernel
def pair_sum(out: Array, z: Array, pairs: Array, decay: float) -> None:
    for seed in prange(len(z)):
        _pair_sum(out[seed], z[seed], pairs[seed], decay)
