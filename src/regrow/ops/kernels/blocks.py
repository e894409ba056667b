"""The matrix product, transposition and decayed sum that the other kernels are built from."""

import numpy as np

from regrow.ops.kernels.compiler import Array, helper, inlined, inner
from regrow.ops.kernels.simd import (
    LANES,
    REGISTER,
    Vector,
    element,
    first_registers,
    fma,
    load,
    splat,
    store,
    store_first_register,
    swap_registers,
    transpose,
    zeros,
)

ROWS = 5
"""Rows of a product that stay in registers. Matrices are padded to a multiple of it."""

SPAN = 512
"""Steps that are summed in float32 before the sum joins a float64 trace."""


@inner
def product(
    out: Array,
    out_layout: tuple[int, int],
    a: Array,
    a_layout: tuple[int, int, int],
    b: Array,
    b_at: int,
    b_rows: Array,
    rows: int,
    add: bool,
) -> None:
    """out[i] (+)= sum over k of a[i, k] * b[k], where out[i] and b[k] are Vectors.

    A layout is an offset followed by strides. b[k] starts at `b_at + b_rows[k]`.
    """
    out_at, out_step = out_layout
    a_at, a_step, k_step = a_layout
    for i in range(0, rows, ROWS):
        o, at = out_at + i * out_step, a_at + i * a_step
        s0 = s1 = s2 = s3 = s4 = splat(0.0)
        for k in range(len(b_rows)):
            v = load(b, b_at + b_rows[k])
            s0 = fma(splat(element(a, at)), v, s0)
            s1 = fma(splat(element(a, at + a_step)), v, s1)
            s2 = fma(splat(element(a, at + 2 * a_step)), v, s2)
            s3 = fma(splat(element(a, at + 3 * a_step)), v, s3)
            s4 = fma(splat(element(a, at + 4 * a_step)), v, s4)
            at += k_step
        _put(out, o, s0, add)
        _put(out, o + out_step, s1, add)
        _put(out, o + 2 * out_step, s2, add)
        _put(out, o + 3 * out_step, s3, add)
        _put(out, o + 4 * out_step, s4, add)


@inner
def add_half_product(
    out: Array, out_layout: tuple[int, int], a: Array, a_at: int, b: Array, count: int, rows: int
) -> None:
    """`product` for the first register of each Vector alone, where the rows of `a` and `b` are Vectors.

    It adds to an even number of blocks of ROWS rows.
    """
    out_at, out_step = out_layout
    for i in range(0, rows, 2 * ROWS):
        o, at = out_at + i * out_step, a_at + i * LANES
        s0 = s1 = s2 = s3 = s4 = splat(0.0)
        for k in range(count):
            v = first_registers(load(b, k * LANES), load(b, k * LANES))
            s0 = fma(_two_rows(a, at + k), v, s0)
            s1 = fma(_two_rows(a, at + k + 2 * LANES), v, s1)
            s2 = fma(_two_rows(a, at + k + 4 * LANES), v, s2)
            s3 = fma(_two_rows(a, at + k + 6 * LANES), v, s3)
            s4 = fma(_two_rows(a, at + k + 8 * LANES), v, s4)
        for pair, summed in enumerate((s0, s1, s2, s3, s4)):
            _add_first_register(out, o + 2 * pair * out_step, summed)
            _add_first_register(out, o + (2 * pair + 1) * out_step, swap_registers(summed))


@inlined
def _two_rows(a: Array, at: int) -> Vector:
    return first_registers(splat(element(a, at)), splat(element(a, at + LANES)))


@inlined
def _add_first_register(out: Array, at: int, value: Vector) -> None:
    store_first_register(out, at, load(out, at) + value)


@inlined
def _put(out: Array, at: int, value: Vector, add: bool) -> None:
    store(out, at, load(out, at) + value if add else value)


@inner
def flip(out: Array, out_at: int, source: Array, at: int, stride: int, rows: int = LANES, columns: int = LANES) -> None:
    """Transposes a square of side LANES, or at least its first `rows` and `columns`."""
    for row in range(0, min(rows, LANES), REGISTER):
        for column in range(0, min(columns, LANES), REGISTER):
            transpose(out, out_at + column * LANES + row, source, at + row * stride + column, stride)


@helper
def span_weights(decay: float) -> Array:
    """Trace weights of a full span, then zeros. A span of n steps starts at `SPAN - n`."""
    weights = zeros(2 * SPAN)
    weight = 1 - decay
    for step in range(SPAN - 1, -1, -1):
        weights[step] = weight if weight > 1e-30 else 0.0  # Subnormal numbers are slow.
        weight *= decay
    return weights


@inner
def fold(trace: Array, span_sum: Array, retained: float) -> None:
    """Moves a span's float32 sum into the float64 trace."""
    for i in range(len(trace)):
        trace[i] = trace[i] * retained + np.float64(span_sum[i])
        span_sum[i] = 0.0
