"""The kernel of `ops.online`. A layer is stored input by input, so that inputs of 0 cost nothing."""

import math

import numpy as np

from regrow.ops.kernels.compiler import Array, helper, inlined, inner, kernel, prange
from regrow.ops.kernels.simd import (
    LANES,
    Vector,
    at_least,
    element,
    fma,
    load,
    magnitude,
    sigmoid,
    splat,
    store,
    total,
    zeros,
)

Arrays = tuple[Array, ...]

RELU, TANH, SIGMOID = range(3)
INPUTS, OUTPUTS, WIDTH, WEIGHTS_AT, UNITS_AT, RECORD_AT, ROWS_AT = range(7)
SUMS, VALUES, SLOPES, OUTGOING, INCOMING = range(5)


@inlined
def activate(sums: Vector, activation: int) -> Vector:
    if activation == RELU:
        return at_least(sums, splat(0.0))
    return sigmoid(sums) if activation == SIGMOID else fma(splat(2.0), sigmoid(sums + sums), splat(-1.0))


@inlined
def derivative(value: np.float32, activation: int) -> np.float32:
    if activation == RELU:
        return np.float32(value > 0)
    return value * (np.float32(1) - value) if activation == SIGMOID else np.float32(1) - value * value


@inner
def measure(w: Array, plan: Array, incoming: Array, outgoing: Array, factor: float, first: int) -> None:
    """Multiplies the weights by `factor`, and sums their sizes into and out of each unit, from layer `first` on."""
    for layer in range(first, len(plan)):
        inputs, _, width, weights_at, units_at, _, _ = plan[layer]
        for column in range(0, width, LANES):
            store(incoming, units_at + column, splat(0.0))
        for j in range(inputs + 1):
            row = splat(0.0)
            for column in range(0, width, LANES):
                at = weights_at + j * width + column
                store(w, at, load(w, at) * splat(factor))
                if j < inputs:
                    row = row + magnitude(load(w, at))
                    store(incoming, units_at + column, load(incoming, units_at + column) + magnitude(load(w, at)))
            if layer > 0 and j < inputs:
                outgoing[plan[layer - 1, UNITS_AT] + j] = total(row)


@inlined
def output_slopes(slopes: Array, sums: Array, first: int, count: int, target: float) -> None:
    if count == 1:
        slopes[first] = 2 * (sums[first] - target)
        return
    largest, normaliser = sums[first], np.float32(0)
    for i in range(first, first + count):
        largest = max(largest, sums[i])
    for i in range(first, first + count):
        slopes[i] = math.exp(sums[i] - largest)
        normaliser += slopes[i]
    for i in range(first, first + count):
        slopes[i] = slopes[i] / normaliser - (i - first == target)


@inlined
def record_row(plan: Array, layer: int, t: int, steps: int) -> int:
    """A row is written as whole Vectors. The next step's overwrites their padding."""
    return steps * plan[layer, RECORD_AT] + layer * LANES + t * plan[layer, OUTPUTS]


@inlined
def note(record: Array, field: int, units: Array, plan: Array, layer: int, t: int, steps: int) -> None:
    row = record_row(plan, layer, t, steps)
    for column in range(0, plan[layer, OUTPUTS], LANES):
        store(record[field], row + column, load(units, plan[layer, UNITS_AT] + column))


@inlined
def list_active(active: Array, sources: Array, values: Array, at: int, size: int, level: float, every: bool) -> int:
    """Lists the inputs that differ from `level`, or `every` one, and by how much. Returns their count."""
    count = 0
    for j in range(size):
        value = element(values, at + j) - level
        active[np.uint64(count)], sources[np.uint64(count)] = j, value
        count += (value != 0) | every
    return count


@inlined
def weighted_rows(first: Vector, w: Array, at: int, width: int, rows: Array, factors: Array, count: int) -> Vector:
    """`first` plus a Vector of each of `count` rows, times its factor."""
    even, odd = first, splat(0.0)
    for k in range(count):
        even, odd = odd, fma(splat(element(factors, k)), load(w, at + rows[np.uint64(k)] * width), even)
    return even + odd


@inlined
def _add_rows(even: Array, odd: Array, w: Array, layer: Array, rows: Array, factors: Array, count: int) -> None:
    """As `weighted_rows`, but each row is read from start to end, which a layer that outgrows the cache needs."""
    _, outputs, width, at, unit, _, _ = layer
    for k in range(0, count - 3, 4):
        a, b, c, d = at + rows[k] * width, at + rows[k + 1] * width, at + rows[k + 2] * width, at + rows[k + 3] * width
        p, q, r, s = splat(factors[k]), splat(factors[k + 1]), splat(factors[k + 2]), splat(factors[k + 3])
        for i in range(0, outputs, LANES):
            store(even, unit + i, fma(r, load(w, c + i), fma(p, load(w, a + i), load(even, unit + i))))
            store(odd, unit + i, fma(s, load(w, d + i), fma(q, load(w, b + i), load(odd, unit + i))))
    for k in range(count - count % 4, count):
        sums = odd if k % 2 else even
        for i in range(0, outputs, LANES):
            store(sums, unit + i, fma(splat(factors[k]), load(w, at + rows[k] * width + i), load(sums, unit + i)))


@inlined
def _sum_layer(sums: Array, spare: Array, w: Array, layer: Array, rows: Array, factors: Array, count: int) -> None:
    inputs, outputs, width, weights_at, units_at = (
        layer[INPUTS],
        layer[OUTPUTS],
        layer[WIDTH],
        layer[WEIGHTS_AT],
        layer[UNITS_AT],
    )
    bias = weights_at + inputs * width
    if outputs <= LANES:
        store(sums, units_at, weighted_rows(load(w, bias), w, weights_at, width, rows, factors, count))
        return
    for column in range(0, outputs, LANES):
        store(sums, units_at + column, load(w, bias + column))
        store(spare, units_at + column, splat(0.0))
    _add_rows(sums, spare, w, layer, rows, factors, count)
    for unit in range(units_at, units_at + outputs, LANES):
        store(sums, unit, load(sums, unit) + load(spare, unit))


@inlined
def step_first_row(w: Array, at: int, slopes: Array, outputs: int, step: float) -> None:
    """Moves a row of the first layer along the slopes."""
    store(w, at, fma(splat(step), load(slopes, 0), load(w, at)))
    for column in range(LANES, outputs, LANES):
        store(w, at + column, fma(splat(step), load(slopes, column), load(w, at + column)))


@inlined
def _step_sized_row(
    w: Array, at: int, slopes: Array, incoming: Array, first: int, outputs: int, step: float, sized_in: bool
) -> tuple[Vector, Vector]:
    """Returns the row's products with the slopes from before the step, and its sizes after."""
    back, size, column = splat(0.0), splat(0.0), 0
    while True:
        old, slope = load(w, at + column), load(slopes, first + column)
        new = fma(splat(step), slope, old)
        store(w, at + column, new)
        if sized_in:
            store(incoming, first + column, load(incoming, first + column) + (magnitude(new) - magnitude(old)))
        back, size, column = fma(old, slope, back), size + magnitude(new), column + LANES
        if column >= outputs:
            return back, size


@inner
def _steps(
    record: Array,
    w: Array,
    plan: Array,
    x: Array,
    y: Array,
    units: Arrays,
    lists: Arrays,
    rule: tuple[int, float, float],
) -> None:
    (sums, values, slopes, outgoing, incoming), (active, sources, counts), (activation, lr, keep) = units, lists, rule
    last, steps, sized_out, sized_in = len(plan) - 1, len(y), len(record) > OUTGOING, len(record) > INCOMING
    scale = 1.0  # The true weights are `scale * w`, so that weight decay touches no memory.
    for t in range(steps):
        for layer in range(len(plan)):
            inputs, units_at, own, given = plan[layer, INPUTS], plan[layer, UNITS_AT], active[layer], sources[layer]
            if layer == 0:
                count = list_active(own, given, x, t * inputs, inputs, np.float32(0), False)
            else:
                below = plan[layer - 1, UNITS_AT]
                count = list_active(own, given, values, below, inputs, np.float32(0), activation != RELU)
            counts[layer] = count
            _sum_layer(sums, values, w, plan[layer], own, given, count)
            row = record_row(plan, layer, t, steps) - units_at
            for unit in range(units_at, units_at + plan[layer, OUTPUTS], LANES):
                summed = load(sums, unit) * splat(scale)
                value = summed if layer == last else activate(summed, activation)
                store(sums, unit, summed)
                store(values, unit, value)
                store(record[SUMS], row + unit, summed)
                store(record[VALUES], row + unit, value)
                if sized_out:
                    store(record[OUTGOING], row + unit, load(outgoing, unit) * splat(scale))
                if sized_in:
                    store(record[INCOMING], row + unit, load(incoming, unit) * splat(scale))
        output_slopes(slopes, sums, plan[last, UNITS_AT], plan[last, OUTPUTS], y[t])
        step = np.float32(-lr / (scale * keep))
        for layer in range(last, -1, -1):
            inputs, outputs, width = plan[layer, INPUTS], plan[layer, OUTPUTS], plan[layer, WIDTH]
            weights_at, units_at, below = (
                plan[layer, WEIGHTS_AT],
                plan[layer, UNITS_AT],
                plan[max(0, layer - 1), UNITS_AT],
            )
            own, given, row = active[layer], sources[layer], record_row(plan, layer, t, steps)
            for column in range(0, outputs, LANES):
                at, slope = weights_at + inputs * width + column, load(slopes, units_at + column)
                store(w, at, fma(splat(step), slope, load(w, at)))
                store(record[SLOPES], row + column, slope)
            if layer == 0 and not sized_in:
                for k in range(counts[0]):
                    step_first_row(w, own[np.uint64(k)] * width, slopes, outputs, step * element(given, k))
                break
            for column in range(0, inputs if layer else 0, LANES):
                store(slopes, below + column, splat(0.0))
            for k in range(counts[layer]):
                j, source = own[np.uint64(k)], element(given, k)
                at, feeder = weights_at + j * width, np.uint64(below + j)
                back, size = _step_sized_row(w, at, slopes, incoming, units_at, outputs, step * source, sized_in)
                if layer:
                    slopes[feeder] = total(back) * np.float32(scale) * derivative(source, activation)
                if layer and sized_out:
                    outgoing[feeder] = total(size)
        scale *= keep
        if scale < 0.5 or (scale != 1 and t == steps - 1):
            measure(w, plan, incoming, outgoing, scale, 0)
            scale = 1.0


@helper
def _descend(record: Array, w: Array, plan: Array, x: Array, y: Array, activation: int, lr: float, keep: float) -> None:
    room, shape = plan[-1, UNITS_AT] + plan[-1, WIDTH], (len(plan), plan[:, INPUTS].max() + 1)
    units = zeros(room), zeros(room), zeros(room), zeros(room), zeros(room)
    lists = np.empty(shape, np.uint32), np.empty(shape, np.float32), np.empty(len(plan), np.int64)
    if len(record) > OUTGOING:
        measure(w, plan, units[INCOMING], units[OUTGOING], 1.0, 0 if len(record) > INCOMING else 1)
    _steps(record, w, plan, x.reshape(-1), y, units, lists, (activation, lr, keep))


@kernel
def descend(
    record: Array, weights: Array, plan: Array, x: Array, y: Array, activation: int, lr: float, keep: float
) -> None:
    """`record` is [S, fields, room]. A field holds each layer's rows, step by step, and then LANES spare values."""
    for seed in prange(len(x)):
        _descend(record[seed], weights[seed], plan, x[seed], y[seed], activation, lr, keep)


@kernel
def retrace_sizes(incoming: Array, outgoing: Array, w: Array, inputs: Array, updates: Array, keep: float) -> None:
    """The sizes before each step `w <- keep * w + inputs' updates`. `w` is [S, inputs, whole Vectors]."""
    for seed in prange(len(w)):
        own, into, steps = w[seed].reshape(-1), incoming[seed].reshape(-1), updates[seed].reshape(-1)
        rows, width = w.shape[1:]
        for t in range(inputs.shape[1]):
            for j in range(rows):
                level, size = splat(inputs[seed, t, j]), splat(0.0)
                for column in range(0, width, LANES):
                    old, unit = load(own, j * width + column), t * width + column
                    store(own, j * width + column, fma(level, load(steps, unit), splat(keep) * old))
                    store(into, unit, load(into, unit) + magnitude(old))
                    size = size + magnitude(old)
                outgoing[seed, t, j] = total(size)
