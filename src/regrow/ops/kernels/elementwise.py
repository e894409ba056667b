"""The kernel of `ops.online` for rules that move every weight at every step. `regrow.optimizers` states them."""

import numpy as np

from regrow.ops.kernels.compiler import Array, helper, inlined, kernel, prange
from regrow.ops.kernels.draws import below, bits
from regrow.ops.kernels.online import (
    INCOMING,
    INPUTS,
    OUTGOING,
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
    measure,
    note,
    output_slopes,
    weighted_rows,
)
from regrow.ops.kernels.simd import (
    LANES,
    Vector,
    all_below,
    at_least,
    at_most,
    element,
    fma,
    load,
    magnitude,
    prefetch,
    sigmoid,
    splat,
    sqrt,
    store,
    total,
    where_positive,
    zeros,
)
from regrow.ops.updates import ADAM, CLIP, GATE, PERTURB, PULL

_TINY = 1e-30
_ROWS = 8
"""Are moved together, so that a column's slopes and sums stay in registers."""


@inlined
def _traced(memory: Array, at: int, decay: np.float32, increment: Vector) -> Vector:
    """A trace that nothing feeds would fade into denormal numbers, which are slow."""
    trace = fma(splat(decay), load(memory, at), increment)
    trace = where_positive(magnitude(trace) - splat(_TINY), trace)
    store(memory, at, trace)
    return trace


@helper
def _trace_utilities(u: Array, w: Array, plan: Array, levels: Array, slopes: Array, decay: float) -> float:
    """Moves the trace of -w * g on, and returns its largest value."""
    largest, lanes, kept = splat(_TINY), np.empty(LANES, np.float32), np.float32(decay)
    for layer in range(len(plan)):
        inputs, outputs, width, weights_at, units_at, _, rows_at = plan[layer]
        for j in range(inputs + 1):
            factor = splat((decay - 1) * element(levels, rows_at + j))
            for column in range(0, outputs, LANES):
                at = weights_at + j * width + column
                increment = factor * load(slopes, units_at + column) * load(w, at)
                largest = at_least(largest, _traced(u, at, kept, increment))
    store(lanes, 0, largest)
    return lanes.max()


@inlined
def _gate(x: Vector) -> Vector:
    """The sigmoid. Few utilities come near the largest, and for the rest its series is as exact and much faster."""
    square = x * x
    if not all_below(square, splat(1 / 16)):
        return sigmoid(x)
    return fma(x, fma(square, fma(square, splat(1 / 480), splat(-1 / 48)), splat(1 / 4)), splat(1 / 2))


@inlined
def _moved(code: int, c: tuple[np.float32, ...], w: Vector, g: Vector, noise: Vector, memory: Array, at: int) -> Vector:
    """`c` has the share of w that stays, minus the step size, and then the rule's own constants."""
    if code == PULL:
        g = fma(splat(c[2]), w - load(memory, at), g)
    elif code == PERTURB:
        g = fma(splat(c[2]), noise, g)
    elif code == GATE:
        g = fma(splat(c[2]), noise, g) * _gate(splat(c[3]) * load(memory, at))
    elif code == ADAM:
        mean = _traced(memory, at, c[2], splat(c[3]) * g)
        square = _traced(memory, len(memory) // 2 + at, c[4], splat(c[5]) * g * g)
        g = mean / (sqrt(square) + splat(c[6]))
    w = fma(splat(c[1]), g, splat(c[0]) * w)
    return at_most(at_least(w, splat(-c[2])), splat(c[2])) if code == CLIP else w


@inlined
def _sweep(
    code: int,
    constants: Array,
    w: Array,
    memory: Array,
    layer: Array,
    levels: Array,
    slopes: Array,
    table: Array,
    runs: Array,
    live: Array,
    following: Array,
    sums: Array,
) -> None:
    """Moves a layer's weights, and makes its `sums` for the `following` inputs. Only the first layer's are of use."""
    inputs, outputs, width, weights_at, units_at, _, rows_at = layer
    c = constants[0], constants[1], constants[2], constants[3], constants[4], constants[5], constants[6]
    for first in range(0, inputs + 1, _ROWS):
        for column in range(0, outputs, LANES):
            unit = units_at + column
            slope, summed, alive = load(slopes, unit), load(sums, unit), load(live, unit)
            for j in range(first, min(first + _ROWS, inputs + 1)):
                at, g = weights_at + j * width + column, splat(element(levels, rows_at + j)) * slope
                new = _moved(code, c, load(w, at), g, load(table, runs[np.uint64(j)] + column) * alive, memory, at)
                store(w, at, new)
                prefetch(w, at + _ROWS * width)  # The processor does not foresee a walk down the columns.
                for slot in range(2 if code == ADAM else 1 if code == PULL else 0):
                    prefetch(memory, slot * len(w) + at + _ROWS * width)
                summed = fma(splat(element(following, j)), new, summed)
            store(sums, unit, summed)


@helper
def _constants(c: Array, code: int, settings: Array, lr: float, l2: float, step: int, fan_in: int, top: float) -> None:
    c[0], c[1], c[2] = 1 - lr * l2, -lr, settings[0]
    if code == CLIP:
        c[2] = settings[0] / np.sqrt(fan_in)
    elif code == ADAM:
        correction = np.sqrt(1 - settings[1] ** step)
        c[1], c[6] = -lr * correction / (1 - settings[0] ** step), settings[2] * correction
        c[3], c[4], c[5] = 1 - settings[0], settings[1], 1 - settings[1]
    elif code != PULL:
        c[0] *= 1 - lr * settings[1]
        c[3] = -1 / ((1 - settings[2] ** step) * top) if code == GATE else 0


@helper
def _descend(
    record: Array,
    w: Array,
    plan: Array,
    x: Array,
    y: Array,
    activation: int,
    lr: float,
    l2: float,
    start: int,
    code: int,
    settings: Array,
    memory: Array,
    table: Array,
    keys: Array,
) -> None:
    layers, room = len(plan), plan[-1, UNITS_AT] + plan[-1, WIDTH]
    sums, values, slopes, incoming, outgoing = zeros(room), zeros(room), zeros(room), zeros(room), zeros(room)
    levels, live, constants = np.ones(plan[:, INPUTS].sum() + layers, np.float32), zeros(room), zeros(7)
    active, sources = np.empty(len(levels), np.uint32), np.empty(len(levels), np.float32)
    for layer in range(layers):
        live[plan[layer, UNITS_AT] :][: plan[layer, OUTPUTS]] = 1
    following, runs = np.ones(len(levels), np.float32), np.zeros(len(levels), np.int64)
    measured = len(record) > INCOMING
    for t in range(len(x)):
        if measured:
            measure(w, plan, incoming, outgoing, 1.0, 0)
        for layer in range(layers):
            inputs, outputs, width, weights_at, units_at, _, rows_at = plan[layer]
            given = x[t] if layer == 0 else values[plan[layer - 1, UNITS_AT] :]
            for j in range(inputs):
                levels[np.uint64(rows_at + j)] = element(given, j)
            if layer or t == 0:
                count = list_active(active, sources, levels, rows_at, inputs + 1, np.float32(0), False)
                for column in range(0, outputs, LANES):
                    summed = weighted_rows(splat(0.0), w, weights_at + column, width, active, sources, count)
                    store(sums, units_at + column, summed)
            for at in range(units_at, units_at + outputs, LANES):
                store(values, at, load(sums, at) if layer == layers - 1 else activate(load(sums, at), activation))
            note(record, SUMS, sums, plan, layer, t, len(x))
            note(record, VALUES, values, plan, layer, t, len(x))
            if measured:
                note(record, INCOMING, incoming, plan, layer, t, len(x))
                note(record, OUTGOING, outgoing, plan, layer, t, len(x))
        output_slopes(slopes, sums, plan[-1, UNITS_AT], plan[-1, OUTPUTS], y[t])
        for layer in range(layers - 1, -1, -1):
            inputs, outputs, width, weights_at, units_at, _, rows_at = plan[layer]
            note(record, SLOPES, slopes, plan, layer, t, len(x))
            for j in range(inputs if layer else 0):
                back, level = splat(0.0), levels[rows_at + j]
                for column in range(0, outputs if level != 0 or activation != RELU else 0, LANES):
                    back = fma(load(w, weights_at + j * width + column), load(slopes, units_at + column), back)
                slopes[plan[layer - 1, UNITS_AT] + j] = total(back) * derivative(level, activation)
        step = start + t + 1
        top = _trace_utilities(memory, w, plan, levels, slopes, settings[2]) if code == GATE else 0.0
        sums[:], following[: x.shape[1]] = 0, x[min(t + 1, len(x) - 1)]
        for layer in range(layers):
            _constants(constants, code, settings, lr, l2, step, plan[layer, INPUTS], top)
            own, rows = plan[layer], plan[layer, INPUTS] + 1
            for j in range(rows if code in (PERTURB, GATE) else 0):
                runs[j] = below(bits(keys[layer], step * rows + j), len(table) // 2)
            if code == PULL:  # With a constant for the code, each call compiles to a loop of its own.
                _sweep(PULL, constants, w, memory, own, levels, slopes, table, runs, live, following, sums)
            elif code == PERTURB:
                _sweep(PERTURB, constants, w, memory, own, levels, slopes, table, runs, live, following, sums)
            elif code == CLIP:
                _sweep(CLIP, constants, w, memory, own, levels, slopes, table, runs, live, following, sums)
            elif code == GATE:
                _sweep(GATE, constants, w, memory, own, levels, slopes, table, runs, live, following, sums)
            else:
                _sweep(ADAM, constants, w, memory, own, levels, slopes, table, runs, live, following, sums)


@kernel
def descend(
    record: Array,
    w: Array,
    plan: Array,
    x: Array,
    y: Array,
    activation: int,
    lr: float,
    l2: float,
    start: int,
    code: int,
    settings: Array,
    memory: Array,
    table: Array,
    keys: Array,
) -> None:
    """`memory` is [S, slots * parameters]. `table` and `keys` [S, layers] are those of `ops.noise`."""
    for s in prange(len(x)):
        _descend(
            record[s], w[s], plan, x[s], y[s], activation, lr, l2, start, code, settings, memory[s], table[s], keys[s]
        )
