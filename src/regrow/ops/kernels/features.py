"""Kernels of `ops.features`."""

import numpy as np

from regrow.ops.kernels.blocks import ROWS, SPAN, fold, product, span_weights
from regrow.ops.kernels.compiler import Array, helper, inner, kernel, prange
from regrow.ops.kernels.simd import (
    LANES,
    at_least,
    element,
    fma,
    load,
    magnitude,
    sigmoid,
    splat,
    sqrt,
    store,
    total,
    zeros,
)

_TILE = 8 * ROWS


@inner
def _copy(out: Array, source: Array) -> None:
    """Slice assignment takes seconds to compile."""
    for i in range(len(source)):
        out[i] = source[i]


@helper
def _teach(out: Array, x: Array, incoming: Array, outgoing: Array) -> None:
    (count, inputs), units = x.shape, len(outgoing)
    columns, rows = zeros(inputs * LANES), np.arange(0, inputs * LANES, LANES)
    weights, sums, result = zeros((units + ROWS) * inputs), zeros((units + ROWS) * LANES), zeros(LANES)
    _copy(weights, incoming.reshape(-1))
    for first in range(0, count, LANES):
        lanes = min(LANES, count - first)
        for lane in range(lanes):
            for k in range(inputs):
                columns[k * LANES + lane] = x[first + lane, k]
        product(sums, (0, LANES), weights, (0, inputs, 1), columns, 0, rows, units, False)
        y = splat(0.0)
        for unit in range(units):
            y = fma(splat(element(outgoing, unit)), sigmoid(load(sums, unit * LANES)) - splat(0.5), y)
        store(result, 0, y)
        for lane in range(lanes):
            out[first + lane] = result[lane]


@kernel
def teach(out: Array, x: Array, incoming: Array, outgoing: Array) -> None:
    for seed in prange(len(x)):
        _teach(out[seed], x[seed], incoming[seed], outgoing[seed])


@helper
def _normalise(z: Array, x: Array, incoming: Array, mean: Array, variance: Array, decay: float, floor: float) -> None:
    (count, inputs), width = x.shape, len(mean)
    flat_z, flat_x, flat_incoming = z.reshape(-1), x.reshape(-1), incoming.reshape(-1)
    rate, h, tile = splat(1 - decay), zeros(_TILE * LANES), zeros(_TILE * inputs)
    rows = np.arange(0, inputs * width, width)
    for first in range(0, count, _TILE):
        steps = min(_TILE, count - first)
        _copy(tile, flat_x[first * inputs : (first + steps) * inputs])
        for column in range(0, width, LANES):
            # Three short loops overlap their steps better than one long one.
            product(h, (0, LANES), tile, (0, inputs, 1), flat_incoming, column, rows, steps, False)
            for t in range(steps):
                store(h, t * LANES, sigmoid(load(h, t * LANES)))
            mu, var = load(mean, column), load(variance, column)
            for t in range(steps):
                mu = fma(rate, load(h, t * LANES) - mu, mu)
                deviation = load(h, t * LANES) - mu
                var = at_least(fma(rate, deviation * deviation - var, var), splat(floor))
                store(flat_z, (first + t) * width + column, deviation / sqrt(var))
            store(mean, column, mu)
            store(variance, column, var)


@kernel
def normalise(z: Array, x: Array, incoming: Array, mean: Array, variance: Array, decay: float, floor: float) -> None:
    for seed in prange(len(x)):
        _normalise(z[seed], x[seed], incoming[seed], mean[seed], variance[seed], decay, floor)


@helper
def _learn(errors: Array, z: Array, y: Array, weights: Array, lr: float, shrink: float) -> None:
    """Takes two steps at a time, since the sum across lanes is slow and the second need not wait for it."""
    (count, width), flat = z.shape, z.reshape(-1)
    w, rate, loss = zeros(width), np.float32(lr), np.float32(shrink)
    _copy(w, weights)
    for t in range(0, count, 2):
        now, following = t * width, min(t + 1, count - 1) * width
        first = second = overlap = splat(0.0)
        for column in range(0, width, LANES):
            a, b, v = load(flat, now + column), load(flat, following + column), load(w, column)
            first, second, overlap = fma(a, v, first), fma(b, v, second), fma(a, b, overlap)
        error = errors[t] = y[t] - total(first)
        ahead, next_error, next_loss = total(second), np.float32(0), np.float32(0)
        if t + 1 < count:
            next_error = errors[t + 1] = y[t + 1] - (ahead - loss * ahead) - rate * total(overlap) * error
            next_loss = loss
        for column in range(0, width, LANES):
            v = load(w, column)
            v = fma(splat(rate * error), load(flat, now + column), fma(splat(-loss), v, v))
            store(
                w, column, fma(splat(rate * next_error), load(flat, following + column), fma(splat(-next_loss), v, v))
            )
    _copy(weights, w)


@kernel
def learn(errors: Array, z: Array, y: Array, weights: Array, lr: float, shrink: float) -> None:
    for seed in prange(len(z)):
        _learn(errors[seed], z[seed], y[seed], weights[seed], lr, shrink)


@helper
def _replay(
    out: Array, path: Array, z: Array, errors: Array, initial: Array, scales: Array, rates: tuple[float, float, float]
) -> None:
    (count, width), flat, (lr, shrink, decay) = z.shape, z.reshape(-1), rates
    example_weights, span_sum, w = span_weights(decay), zeros(width), initial.copy()
    out[:] = 0.0
    for start in range(0, count, SPAN):
        steps = min(SPAN, count - start)
        for first in range(start, start + steps, _TILE):
            for column in range(0, width, LANES):
                v, partial = load(w, column), load(span_sum, column)
                for t in range(first, min(first + _TILE, start + steps)):
                    if len(path):
                        store(path, t * width + column, v)
                    value = load(flat, t * width + column)
                    weight = element(example_weights, SPAN - steps + t - start) * element(scales, t)
                    partial = fma(splat(weight), magnitude(v * value), partial)
                    v = fma(splat(np.float32(lr) * element(errors, t)), value, fma(splat(-shrink), v, v))
                store(w, column, v)
                store(span_sum, column, partial)
        fold(out, span_sum, decay**steps)


@kernel
def replay(
    out: Array,
    path: Array,
    z: Array,
    errors: Array,
    initial: Array,
    scales: Array,
    lr: float,
    shrink: float,
    decay: float,
) -> None:
    """Retraces the weights from the errors. Sums scale * |w * z|, and keeps the weights if `path` has room."""
    for seed in prange(len(z)):
        _replay(out[seed], path[seed], z[seed], errors[seed], initial[seed], scales[seed], (lr, shrink, decay))
