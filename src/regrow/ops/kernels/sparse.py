"""The kernels of `ops.sparse`.

The first layer takes eight steps at once. Its sums under the weights before them are corrected for the updates
between: step s adds -lr * slope[s] * (the sum of x[s] * x[t] over the unit's inputs) to the sum at a later step t.
"""

import math

import numpy as np

from regrow.ops.kernels import octets
from regrow.ops.kernels.compiler import Array, helper, inlined, inner, kernel, prange
from regrow.ops.kernels.octets import PAIR_PLACES, STEPS, SUMS
from regrow.ops.kernels.online import RELU, SIGMOID, TANH, output_slopes
from regrow.ops.kernels.simd import zeros

LEAKY_RELU, LEAK = 3, 0.01
PLAIN, ABS, SQUARE = range(3)
SLOTS_AT, UNITS_AT = range(2)
"""The rows of a plan. Each has an entry for every layer, and one for the end."""
_STEP_BITS = STEPS.bit_length() - 1


@inlined
def _activate(value: np.float32, activation: int) -> np.float32:
    if activation == TANH:
        return np.float32(math.tanh(value))
    if activation == SIGMOID:
        return np.float32(1 / (1 + math.exp(-value)))
    return value * np.float32(0 if activation == RELU else LEAK) if value < 0 else value


@inlined
def _derivative(value: np.float32, activation: int) -> np.float32:
    if activation == TANH:
        return np.float32(1) - value * value
    if activation == SIGMOID:
        return value * (np.float32(1) - value)
    return np.float32(1 if value > 0 else 0 if activation == RELU else LEAK)


@helper
def _by_unit(
    weights: Array, rows: Array, columns: Array, mask: Array, plan: Array, inputs: int
) -> tuple[Array, Array, Array, Array]:
    """Each unit's range of weights, their values, where they read, and each slot's place among them.

    In the first layer a range is padded with weights that read a further input, which is 0.
    """
    starts = np.zeros(plan[UNITS_AT, -1] + 1, np.int64)
    for layer in range(plan.shape[1] - 1):
        for slot in range(plan[SLOTS_AT, layer], plan[SLOTS_AT, layer + 1]):
            starts[plan[UNITS_AT, layer] + rows[slot] + 1] += mask[slot]
    for unit in range(1, len(starts)):
        starts[unit] += starts[unit - 1] + (-starts[unit] % STEPS if unit <= plan[UNITS_AT, 1] else 0)
    w, at = zeros(starts[-1]), np.full(starts[-1], inputs * STEPS, np.uint32)
    places, ends = np.zeros(len(mask), np.uint32), starts.copy()
    for layer in range(plan.shape[1] - 1):
        for slot in range(plan[SLOTS_AT, layer], plan[SLOTS_AT, layer + 1]):
            if mask[slot]:
                unit = plan[UNITS_AT, layer] + rows[slot]
                place = places[slot] = ends[unit]
                w[place], ends[unit] = weights[slot], place + 1
                at[place] = plan[UNITS_AT, layer - 1] + columns[slot] if layer else columns[slot] * STEPS
    return starts, w, at, places


@inner
def _later_layers(
    sums: Array, values: Array, starts: Array, w: Array, at: Array, biases: Array, plan: Array, activation: int
) -> None:
    for unit in range(len(sums)):
        if unit >= plan[UNITS_AT, 1]:
            total = biases[unit]
            for k in range(np.uint64(starts[unit]), np.uint64(starts[unit + 1])):
                total += w[k] * values[at[k]]
            sums[unit] = total
        values[unit] = _activate(sums[unit], activation) if unit < plan[UNITS_AT, -2] else sums[unit]


@inner
def _backward(
    slopes: Array, values: Array, starts: Array, w: Array, at: Array, plan: Array, activation: int, rates: Array
) -> None:
    """Also updates the later layers. `rates` are the step size and what decay keeps."""
    for unit in range(len(slopes) - 1, -1, -1):
        if unit < plan[UNITS_AT, -2]:
            slopes[unit] *= _derivative(values[unit], activation)
        if unit >= plan[UNITS_AT, 1]:
            slope, step, keep = slopes[unit], rates[0] * slopes[unit], rates[1]
            for k in range(np.uint64(starts[unit]), np.uint64(starts[unit + 1])):
                slopes[at[k]] += w[k] * slope
                w[k] = keep * w[k] - step * values[at[k]]


@inner
def _side_by_side(block: Array, x: Array) -> None:
    """Steps past the end repeat the last, and count for nothing."""
    last = len(x) - 1
    a, b, c, d = x[0], x[min(1, last)], x[min(2, last)], x[min(3, last)]
    e, f, g, h = x[min(4, last)], x[min(5, last)], x[min(6, last)], x[min(7, last)]
    for i in range(np.uint64(x.shape[1])):
        at = np.uint64(STEPS) * i
        for step, value in enumerate((a[i], b[i], c[i], d[i], e[i], f[i], g[i], h[i])):
            block[at + np.uint64(step)] = value


@helper
def _descend(
    record: Array, weights: Array, biases: Array, wiring: tuple[Array, ...], x: Array, y: Array, settings: tuple
) -> None:
    (rows, columns, mask, plan), (activation, lr, keep, biased) = wiring, settings
    starts, w, at, places = _by_unit(weights, rows, columns, mask, plan, x.shape[1])
    first_units, outputs_at, rates = plan[UNITS_AT, 1], plan[UNITS_AT, -2], np.array([lr, keep], np.float32)
    classes, kept = (len(biases) - outputs_at) // y.shape[1], (keep ** np.arange(STEPS + 1.0)).astype(np.float32)
    block, one, found = zeros((x.shape[1] + 1) * STEPS), zeros(SUMS), np.empty((SUMS, first_units), np.float32)
    for first in range(0, len(x), STEPS):
        count = min(STEPS, len(x) - first)
        _side_by_side(block, x[first : first + count])
        for unit in range(first_units):
            octets.forward(one, block, at, w, starts[unit], starts[unit + 1])
            for place in range(SUMS):
                found[place, unit] = one[place]
        for step in range(count):
            sums, values, slopes = record[0, first + step], record[1, first + step], record[2, first + step]
            for unit in range(first_units):
                sums[unit] = kept[step] * found[step, unit] + biases[unit]
            for earlier in range(step):
                rate, pairs = rates[0] * kept[step - 1 - earlier], found[PAIR_PLACES[earlier, step]]
                earlier_slopes = record[2, first + earlier]
                for unit in range(first_units):
                    sums[unit] -= rate * earlier_slopes[unit] * pairs[unit]
            _later_layers(sums, values, starts, w, at, biases, plan, activation)
            slopes[:] = 0
            for task in range(y.shape[1]):
                output_slopes(slopes, sums, outputs_at + task * classes, classes, y[first + step, task])
            _backward(slopes, values, starts, w, at, plan, activation, rates)
            for unit in range(len(biases) if biased else 0):
                biases[unit] = rates[1] * biases[unit] - rates[0] * slopes[unit]
        for unit in range(first_units):
            for step in range(STEPS):
                one[step] = -rates[0] * kept[count - 1 - step] * record[2, first + step, unit] if step < count else 0
            octets.update(w, block, at, one, kept[count], starts[unit], starts[unit + 1])
    for slot in range(len(mask)):
        weights[slot] = w[places[slot]] if mask[slot] else 0


@kernel
def descend(
    record: Array,
    weights: Array,
    biases: Array,
    rows: Array,
    columns: Array,
    mask: Array,
    plan: Array,
    x: Array,
    y: Array,
    activation: int,
    lr: float,
    keep: float,
    biased: bool,
) -> None:
    """`record` is [S, 3, N, units]: the sums, values and slopes of all layers' units."""
    for seed in prange(len(x)):
        wiring = rows[seed], columns[seed], mask[seed], plan
        _descend(record[seed], weights[seed], biases[seed], wiring, x[seed], y[seed], (activation, lr, keep, biased))


@inlined
def _form(value: np.float32, form: int) -> np.float32:
    return value if form == PLAIN else abs(value) if form == ABS else value * value


@inner
def _path_sums(
    out: Array, initial: Array, ends: tuple[Array, ...], x: Array, steps: Array, factors: Array, keep: float, form: int
) -> None:
    """Four weights at a time, since each step of one must wait for its last."""
    (slots, rows, columns), decay, zero = ends, np.float32(keep), np.float32(0)
    for first in range(0, len(slots), 4):
        last = len(slots) - 1
        a, b, c, d = slots[first], slots[min(first + 1, last)], slots[min(first + 2, last)], slots[min(first + 3, last)]
        xa, xb, xc, xd = x[columns[a]], x[columns[b]], x[columns[c]], x[columns[d]]
        ra, rb, rc, rd = np.uint64(rows[a]), np.uint64(rows[b]), np.uint64(rows[c]), np.uint64(rows[d])
        wa, wb, wc, wd, sa, sb, sc, sd = initial[a], initial[b], initial[c], initial[d], zero, zero, zero, zero
        for t in range(np.uint64(x.shape[1])):
            sa, wa = sa + factors[ra, t] * _form(wa * xa[t], form), decay * wa + steps[ra, t] * xa[t]
            sb, wb = sb + factors[rb, t] * _form(wb * xb[t], form), decay * wb + steps[rb, t] * xb[t]
            sc, wc = sc + factors[rc, t] * _form(wc * xc[t], form), decay * wc + steps[rc, t] * xc[t]
            sd, wd = sd + factors[rd, t] * _form(wd * xd[t], form), decay * wd + steps[rd, t] * xd[t]
        out[a], out[b], out[c], out[d] = sa, sb, sc, sd


@kernel
def path_sums(
    out: Array,
    initial: Array,
    rows: Array,
    columns: Array,
    mask: Array,
    x: Array,
    steps: Array,
    factors: Array,
    keep: float,
    form: int,
) -> None:
    """Of one layer. `x`, `steps` (-lr * slopes) and `factors` are [S, units, N]."""
    for seed in prange(len(x)):
        ends = np.flatnonzero(mask[seed]), rows[seed], columns[seed]
        _path_sums(out[seed], initial[seed], ends, x[seed], steps[seed], factors[seed], keep, form)


@helper
def _output_changes(
    out: Array, dropped: Array, initial: Array, wiring: tuple[Array, ...], x: Array, record: Array, settings: tuple
) -> None:
    (rows, columns, mask, plan), (activation, lr, keep, first) = wiring, settings
    starts, w, at, places = _by_unit(initial, rows, columns, mask, plan, x.shape[1])
    rates, units, first_units = np.array([lr, keep], np.float32), record.shape[2], plan[UNITS_AT, 1]
    shifts, changes, inputs = zeros(units), zeros(units), zeros(x.shape[1] + 1)
    gone = np.zeros(len(w), np.bool_)
    for t in range(first + len(out)):
        sums, values, slopes = record[0, t], record[1, t], record[2, t]
        inputs[:-1] = x[t]
        for attempt in range(dropped.shape[1] if t >= first else 0):
            shifts[:] = 0
            for slot in dropped[t - first, attempt]:
                gone[places[slot]] = slot >= plan[SLOTS_AT, 1]
                if slot < plan[SLOTS_AT, 1]:
                    shifts[rows[slot]] -= w[places[slot]] * inputs[columns[slot]]
            for unit in range(units):  # Only differences are carried on, so a drop without effect gives exactly 0.
                for k in range(starts[unit], starts[unit + 1] if unit >= first_units else 0):
                    shifts[unit] += w[k] * (-values[at[k]] if gone[k] else changes[at[k]])
                    gone[k] = False
                hidden = unit < plan[UNITS_AT, -2]
                changes[unit] = _activate(sums[unit] + shifts[unit], activation) - values[unit] if hidden else 0
            out[t - first, attempt] = np.abs(shifts[plan[UNITS_AT, -2] :]).sum()
        for unit in range(units):
            source, spacing = (inputs, np.uint32(_STEP_BITS)) if unit < first_units else (values, np.uint32(0))
            step, decay = rates[0] * slopes[unit], rates[1]
            for k in range(np.uint64(starts[unit]), np.uint64(starts[unit + 1])):
                w[k] = decay * w[k] - step * source[at[k] >> spacing]


@kernel
def output_changes(
    out: Array,
    dropped: Array,
    initial: Array,
    rows: Array,
    columns: Array,
    mask: Array,
    plan: Array,
    x: Array,
    record: Array,
    activation: int,
    lr: float,
    keep: float,
    first: int,
) -> None:
    """Replays the window's updates, since each pass meets the weights of its own step."""
    for seed in prange(len(x)):
        wiring, settings = (rows[seed], columns[seed], mask[seed], plan), (activation, lr, keep, first)
        _output_changes(out[seed], dropped[seed], initial[seed], wiring, x[seed], record[seed], settings)
