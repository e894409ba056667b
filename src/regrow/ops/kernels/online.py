"""The kernel of `ops.online`. A layer is stored input by input, so that inputs of 0 cost nothing."""

import math

import numpy as np

from regrow.ops.kernels.compiler import Array, helper, inlined, kernel, prange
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

RELU, TANH, SIGMOID = range(3)
INPUTS, OUTPUTS, WIDTH, WEIGHTS_AT, UNITS_AT, RECORD_AT, ROWS_AT = range(7)
SUMS, VALUES, SLOPES, INCOMING, OUTGOING = range(5)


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


@helper
def measure(w: Array, plan: Array, incoming: Array, outgoing: Array, factor: float) -> None:
    """Multiplies the weights by `factor`, and sums their sizes into and out of each unit."""
    for layer in range(len(plan)):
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
def note(record: Array, field: int, units: Array, scale: float, plan: Array, layer: int, t: int, steps: int) -> None:
    """Writes whole Vectors. The next step's row overwrites their padding."""
    row = steps * plan[layer, RECORD_AT] + layer * LANES + t * plan[layer, OUTPUTS]
    for column in range(0, plan[layer, OUTPUTS], LANES):
        store(record[field], row + column, load(units, plan[layer, UNITS_AT] + column) * splat(scale))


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


@helper
def _descend(record: Array, w: Array, plan: Array, x: Array, y: Array, activation: int, lr: float, keep: float) -> None:
    last, room = len(plan) - 1, plan[-1, UNITS_AT] + plan[-1, WIDTH]
    sums, values, slopes, incoming, outgoing = zeros(room), zeros(room), zeros(room), zeros(room), zeros(room)
    active, counts = np.empty((len(plan), plan[:, INPUTS].max() + 1), np.uint32), np.empty(len(plan), np.int64)
    sources, flat_x = np.empty(active.shape, np.float32), x.reshape(-1)
    scale = 1.0  # The true weights are `scale * w`, so that weight decay touches no memory.
    measure(w, plan, incoming, outgoing, 1.0)
    for t in range(len(x)):
        for layer in range(len(plan)):
            inputs, width, weights_at = plan[layer, INPUTS], plan[layer, WIDTH], plan[layer, WEIGHTS_AT]
            units_at, below = plan[layer, UNITS_AT], plan[max(0, layer - 1), UNITS_AT]
            own, given = active[layer], sources[layer]
            if layer == 0:
                counts[layer] = list_active(own, given, flat_x, t * inputs, inputs, np.float32(0), False)
            else:
                counts[layer] = list_active(own, given, values, below, inputs, np.float32(0), activation != RELU)
            for column in range(0, width, LANES):
                bias = load(w, weights_at + inputs * width + column)
                summed = weighted_rows(bias, w, weights_at + column, width, own, given, counts[layer]) * splat(scale)
                store(sums, units_at + column, summed)
                store(values, units_at + column, summed if layer == last else activate(summed, activation))
            note(record, SUMS, sums, 1.0, plan, layer, t, len(x))
            note(record, VALUES, values, 1.0, plan, layer, t, len(x))
            note(record, INCOMING, incoming, scale, plan, layer, t, len(x))
            note(record, OUTGOING, outgoing, scale, plan, layer, t, len(x))
        output_slopes(slopes, sums, plan[last, UNITS_AT], plan[last, OUTPUTS], y[t])
        step = np.float32(-lr / (scale * keep))
        for layer in range(last, -1, -1):
            inputs, width, weights_at = plan[layer, INPUTS], plan[layer, WIDTH], plan[layer, WEIGHTS_AT]
            units_at, below = plan[layer, UNITS_AT], plan[max(0, layer - 1), UNITS_AT]
            note(record, SLOPES, slopes, 1.0, plan, layer, t, len(x))
            for column in range(0, plan[layer - 1, WIDTH] if layer else 0, LANES):
                store(slopes, below + column, splat(0.0))
            for k in range(counts[layer]):
                j, back, size = active[layer, k], splat(0.0), splat(0.0)
                for column in range(0, width, LANES):
                    at, unit = weights_at + j * width + column, units_at + column
                    old = load(w, at)
                    new = fma(splat(step * sources[layer, k]), load(slopes, unit), old)
                    store(w, at, new)
                    store(incoming, unit, load(incoming, unit) + (magnitude(new) - magnitude(old)))
                    back, size = fma(old, load(slopes, unit), back), size + magnitude(new)
                if layer > 0:
                    slopes[below + j] = total(back) * np.float32(scale) * derivative(sources[layer, k], activation)
                    outgoing[below + j] = total(size)
            for column in range(0, width, LANES):
                at = weights_at + inputs * width + column
                store(w, at, fma(splat(step), load(slopes, units_at + column), load(w, at)))
        scale *= keep
        if scale < 0.5 or (scale != 1 and t == len(x) - 1):
            measure(w, plan, incoming, outgoing, scale)
            scale = 1.0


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
