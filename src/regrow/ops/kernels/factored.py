"""The kernel of `ops.online` for updates that are sparse but for a few directions.

Within a window a layer's weights are `scale * (w + basis @ factors)`. The factors act as the weights of a few more
inputs, so a step touches only them and the rows of the inputs that differ from the background.
"""

import numpy as np

from regrow.ops.kernels.compiler import Array, helper, inlined, kernel, prange
from regrow.ops.kernels.online import (
    INPUTS,
    OUTPUTS,
    RELU,
    SLOPES,
    SUMS,
    UNITS_AT,
    VALUES,
    WIDTH,
    activate,
    derivative,
    list_active,
    note,
    output_slopes,
    step_first_row,
    weighted_rows,
)
from regrow.ops.kernels.simd import LANES, element, fma, load, splat, store, total, zeros

_TOTALS, _OFFSETS, _DIRECTIONS = range(3)
"""The rows of the factors: the sum of w's rows, what is added to each of them, and then one for each direction."""


@helper
def _fold(w: Array, factors: Array, basis: Array, layer: Array, rank: int, span: int, scale: float) -> None:
    """Makes `w` the true weights, and starts the factors anew."""
    inputs, outputs, width, weights_at, _, _, rows_at = layer
    for column in range(0, outputs, LANES):
        store(factors, _TOTALS * width + column, splat(0.0))
    for j in range(inputs + 1):
        is_input = splat(np.float32(j < inputs))
        for column in range(0, outputs, LANES):
            at = weights_at + j * width + column
            even, odd = load(w, at), is_input * load(factors, _OFFSETS * width + column)
            for k in range(rank):
                share = splat(element(basis, (rows_at + j) * span + k))
                even, odd = odd, fma(share, load(factors, (_DIRECTIONS + k) * width + column), even)
            folded = (even + odd) * splat(scale)
            store(w, at, folded)
            store(factors, _TOTALS * width + column, fma(is_input, folded, load(factors, _TOTALS * width + column)))
    factors[_OFFSETS * width :] = 0


@inlined
def _add_rows(
    sums: Array, units_at: int, outputs: int, w: Array, at: int, width: int, rows: Array, factors: Array, count: int
) -> None:
    """Four rows at a time, each read from start to end, which a layer that outgrows the cache needs."""
    for k in range(0, count - 3, 4):
        a, b, c, d = at + rows[k] * width, at + rows[k + 1] * width, at + rows[k + 2] * width, at + rows[k + 3] * width
        p, q, r, s = splat(factors[k]), splat(factors[k + 1]), splat(factors[k + 2]), splat(factors[k + 3])
        for column in range(0, outputs, LANES):
            summed = fma(q, load(w, b + column), fma(p, load(w, a + column), load(sums, units_at + column)))
            store(sums, units_at + column, fma(s, load(w, d + column), fma(r, load(w, c + column), summed)))
    for k in range(count - count % 4, count):
        for column in range(0, outputs, LANES):
            row = load(w, at + rows[k] * width + column)
            store(sums, units_at + column, fma(splat(factors[k]), row, load(sums, units_at + column)))


@inlined
def _step_row(w: Array, at: int, slopes: Array, units_at: int, outputs: int, step: float) -> np.float32:
    """Moves a row along the slopes, and returns its product with them from before."""
    back = splat(0.0)
    for column in range(0, outputs, LANES):
        old, slope = load(w, at + column), load(slopes, units_at + column)
        store(w, at + column, fma(splat(step), slope, old))
        back = fma(old, slope, back)
    return total(back)


@helper
def _descend(
    record: Array,
    w: Array,
    plan: Array,
    x: Array,
    y: Array,
    activation: int,
    background: float,
    bases: Array,
    cuts: Array,
    lrs: Array,
    keeps: Array,
) -> None:
    (layers, rank), span, room = cuts.shape, bases.shape[1], plan[-1, UNITS_AT] + plan[-1, WIDTH]
    sums, values, slopes, basis, flat_x = zeros(room), zeros(room), zeros(room), bases.reshape(-1), x.reshape(-1)
    active, counts = np.empty((layers, plan[:, INPUTS].max() + 1), np.uint32), np.empty(layers, np.int64)
    sources, all_factors = np.empty(active.shape, np.float32), zeros((_DIRECTIONS + rank) * room)
    reads, backs = np.zeros((layers, _DIRECTIONS + span), np.float32), zeros(span)
    on_background, scales, level = zeros(span), np.ones(layers), np.float32(background)
    for j in range(plan[0, INPUTS]):
        for k in range(rank):
            on_background[k] += level * bases[j, k]
    factors_at, factor_rows = plan[:, UNITS_AT] * (_DIRECTIONS + rank), np.arange(_DIRECTIONS + rank).astype(np.uint32)
    for j in range(plan[0, INPUTS] if background else 0):
        step_first_row(all_factors, _TOTALS, w[j * plan[0, WIDTH] :], plan[0, OUTPUTS], 1.0)
    for t in range(len(x)):
        for layer in range(layers):
            inputs, outputs, width, weights_at, units_at, _, rows_at = plan[layer]
            own, given, read = active[layer], sources[layer], reads[layer]
            if layer == 0:
                count = list_active(own, given, flat_x, t * inputs, inputs, level, False)
                read[_TOTALS], read[_OFFSETS] = level, given[:count].sum() + level * inputs if background else 0
            else:
                below = plan[layer - 1, UNITS_AT]
                count = list_active(own, given, values, below, inputs, np.float32(0), activation != RELU)
            counts[layer] = count
            for k in range(0, rank, LANES):
                first = load(basis, (rows_at + inputs) * span + k) + splat(layer == 0) * load(on_background, k)
                store(read, _DIRECTIONS + k, weighted_rows(first, basis, rows_at * span + k, span, own, given, count))
            for column in range(0, outputs, LANES):
                store(sums, units_at + column, load(w, weights_at + inputs * width + column))
            _add_rows(sums, units_at, outputs, w, weights_at, width, own, given, count)
            _add_rows(
                sums, units_at, outputs, all_factors, factors_at[layer], width, factor_rows, read, len(factor_rows)
            )
            for column in range(0, outputs, LANES):
                summed = load(sums, units_at + column) * splat(scales[layer])
                store(sums, units_at + column, summed)
                store(values, units_at + column, summed if layer == layers - 1 else activate(summed, activation))
            note(record, SUMS, sums, plan, layer, t, len(x))
            note(record, VALUES, values, plan, layer, t, len(x))
        output_slopes(slopes, sums, plan[-1, UNITS_AT], plan[-1, OUTPUTS], y[t])
        for layer in range(layers - 1, -1, -1):
            inputs, outputs, width, weights_at, units_at, _, rows_at = plan[layer]
            note(record, SLOPES, slopes, plan, layer, t, len(x))
            step, at = np.float32(-lrs[layer] / (scales[layer] * keeps[layer])), factors_at[layer]
            for k in range(rank):
                cut = -step * cuts[layer, k] * reads[layer, _DIRECTIONS + k]
                backs[k] = _step_row(all_factors, at + (_DIRECTIONS + k) * width, slopes, units_at, outputs, cut)
            _step_row(w, weights_at + inputs * width, slopes, units_at, outputs, step)
            if layer == 0:
                for k in range(counts[0]):
                    step_first_row(w, active[0, k] * width, slopes, outputs, step * sources[0, k])
                above = reads[0, _OFFSETS] - level * inputs
                step_first_row(all_factors, _TOTALS * width, slopes, outputs, step * above)
                step_first_row(all_factors, _OFFSETS * width, slopes, outputs, step * level)
                continue
            below = plan[layer - 1, UNITS_AT]
            slopes[below:units_at] = 0
            for k in range(counts[layer]):
                j, source, through = active[layer, k], sources[layer, k], splat(0.0)
                for r in range(0, rank, LANES):
                    through = fma(load(basis, (rows_at + j) * span + r), load(backs, r), through)
                back = _step_row(w, weights_at + j * width, slopes, units_at, outputs, step * source) + total(through)
                slopes[below + j] = back * np.float32(scales[layer]) * derivative(source, activation)
        for layer in range(layers):
            scales[layer] *= keeps[layer]
            if scales[layer] < 0.5 or t == len(x) - 1:
                factors = all_factors[factors_at[layer] :][: len(factor_rows) * plan[layer, WIDTH]]
                _fold(w, factors, basis, plan[layer], rank, span, scales[layer])
                scales[layer] = 1.0


@kernel
def descend(
    record: Array,
    weights: Array,
    plan: Array,
    x: Array,
    y: Array,
    activation: int,
    background: float,
    bases: Array,
    cuts: Array,
    lrs: Array,
    keeps: Array,
) -> None:
    """`bases` [S, rows of all layers, whole Vectors] has the directions, and `cuts` [S, layers, rank] their losses."""
    for s in prange(len(x)):
        _descend(record[s], weights[s], plan, x[s], y[s], activation, background, bases[s], cuts[s], lrs[s], keeps)


@kernel
def moments(products: Array, squares: Array, rows: Array, bases: Array) -> None:
    """That of `ops.directions`, for `rows` [count, N, width] and `bases` [count, width or one more, whole Vectors]."""
    for own in prange(len(rows)):
        (steps, width), span = rows.shape[1:], bases.shape[2]
        x, basis, sums = rows[own].reshape(-1), bases[own].reshape(-1), products[own].reshape(-1)
        active, sources, square = np.empty(width + 1, np.uint32), np.empty(width + 1, np.float32), 0.0
        for t in range(steps):
            count = list_active(active, sources, x, t * width, width, np.float32(0), False)
            active[count], sources[count] = width, 1
            count += bases.shape[1] - width
            for column in range(0, span, LANES):
                along, sizes = weighted_rows(splat(0.0), basis, column, span, active, sources, count), splat(0.0)
                for k in range(count):
                    at, source = active[np.uint64(k)] * span + column, splat(element(sources, k))
                    store(sums, at, fma(source, along, load(sums, at)))
                    sizes = fma(source, source, sizes)
                square += total(sizes) / span
        squares[own] = square
