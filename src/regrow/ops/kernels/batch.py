"""Kernels of `ops.batch`. A form is 0 for plain, 1 for abs and 2 for square. Threads share out the weights."""

import numpy as np

from regrow.ops.kernels.blocks import ROWS
from regrow.ops.kernels.compiler import Array, inlined, inner, kernel, prange
from regrow.ops.kernels.simd import LANES, Vector, element, fma, load, magnitude, splat, store, zeros

_COLUMNS = 1024
_PANEL_FLOATS = 2**15
"""Of the inputs, packed for one thread to use with all the outputs. They should stay in its cache."""


@inlined
def _formed(value: float, form: int) -> float:
    return value if form == 0 else abs(value) if form == 1 else value * value


@inlined
def _plus_formed(total: Vector, value: Vector, form: int) -> Vector:
    return total + (value if form == 0 else magnitude(value) if form == 1 else value * value)


@inlined
def _update(trace: Array, kept: float, form: int, weights: Array, scale: float, factors: Array) -> None:
    old, new = trace.dtype.type(kept), trace.dtype.type(scale)
    for j in range(len(trace)):
        trace[j] = old * trace[j] + new * _formed(weights[j], form) * factors[j]


@kernel
def update(trace: Array, kept: float, form: int, weights: Array, scale: float, factors: Array) -> None:
    group = len(trace) // len(factors)
    for row in prange(len(trace)):
        _update(trace[row], kept, form, weights[row], scale, factors[np.int64(row) // group])


@kernel
def column_means(out: Array, rows: Array, form: int) -> None:
    for block in prange(-(-rows.shape[1] // _COLUMNS)):
        first = block * _COLUMNS
        total = out[0, first : first + _COLUMNS]
        total[:] = 0
        for row in range(len(rows)):
            values = rows[row, first:]
            for j in range(len(total)):
                total[j] += _formed(values[j], form)
        for j in range(len(total)):
            total[j] /= len(rows)


@inner
def _tile(
    out: Array, at: int, slopes: Array, panels: Array, panel_at: int, examples: int, rows: int, form: int
) -> None:
    """ROWS by LANES factors. An example's gradient lives only in registers."""
    t0 = t1 = t2 = t3 = t4 = splat(0.0)
    k = 0
    for _ in range(examples):
        s0 = s1 = s2 = s3 = s4 = splat(0.0)
        for _ in range(rows):
            v = load(panels, panel_at + k * LANES)
            s0 = fma(splat(element(slopes, k * ROWS)), v, s0)
            s1 = fma(splat(element(slopes, k * ROWS + 1)), v, s1)
            s2 = fma(splat(element(slopes, k * ROWS + 2)), v, s2)
            s3 = fma(splat(element(slopes, k * ROWS + 3)), v, s3)
            s4 = fma(splat(element(slopes, k * ROWS + 4)), v, s4)
            k += 1
        t0, t1, t2 = _plus_formed(t0, s0, form), _plus_formed(t1, s1, form), _plus_formed(t2, s2, form)
        t3, t4 = _plus_formed(t3, s3, form), _plus_formed(t4, s4, form)
    step = len(out) // ROWS
    store(out, at, t0)
    store(out, at + step, t1)
    store(out, at + 2 * step, t2)
    store(out, at + 3 * step, t3)
    store(out, at + 4 * step, t4)


@inlined
def _pack(out: Array, source: Array, first: int, width: int, form: int) -> None:
    """Copies `width` columns of every row, with zeros past the last column."""
    present = min(width, source.shape[1] - first)
    for k in range(len(source)):
        row, packed = source[k, first:], out[k * width :]
        if present == width:  # A fixed count, which the compiler unrolls.
            for j in range(width):
                packed[j] = _formed(row[j], form)
        else:
            for j in range(width):
                packed[j] = _formed(row[j], form) if j < present else 0


@kernel
def update_by_gradients(
    trace: Array, kept: float, form: int, weights: Array, scale: float, slopes: Array, inputs: Array
) -> None:
    (outputs, fan_in), positions = trace.shape, slopes.shape[2]
    count = len(slopes) * positions
    # With one position an example, the form is taken of the factors, and all rows then add up as one example's do.
    early, late, examples = (form, 0, 1) if positions == 1 else (0, form, len(slopes))
    slope_rows, input_rows = slopes.reshape(count, outputs), inputs.reshape(count, fan_in)
    strips = np.empty((-(-outputs // ROWS), count * ROWS), np.float32)
    for strip in prange(len(strips)):
        _pack(strips[strip], slope_rows, np.int64(strip) * ROWS, ROWS, early)
    width = LANES * max(1, _PANEL_FLOATS // (count * LANES))
    for block in prange(-(-fan_in // width)):
        first = np.int64(block) * width
        last = min(first + width, fan_in)
        panels, factors = zeros(count * width), zeros(ROWS * width)
        for at in range(0, last - first, LANES):
            _pack(panels[at * count :], input_rows, first + at, LANES, early)
        for strip in range(len(strips)):
            for at in range(0, last - first, LANES):
                _tile(factors, at, strips[strip], panels, at * count, examples, count // examples, late)
            for row in range(strip * ROWS, min(outputs, (strip + 1) * ROWS)):
                _update(trace[row, first:last], kept, form, weights[row, first:], scale, factors[row % ROWS * width :])
