"""Kernels that trace a frozen network over a window: see `views.frozen` for their definitions."""

import numpy as np

from regrow.ops.kernels import tiles
from regrow.ops.kernels.blocks import SPAN, fold, span_weights
from regrow.ops.kernels.compiler import Array, helper, kernel, prange
from regrow.ops.kernels.simd import LANES, fma, load, magnitude, splat, store, total, zeros
from regrow.ops.kernels.tiles import SIZE, UNITS_AT, WEIGHTS_AT, Network


@helper
def _predict(out: Array, net: Network, data: Array, picks: Array) -> None:
    at = net.plan[tiles.depth(net), UNITS_AT]
    for first in range(0, len(picks), LANES):
        tiles.forward(net, data, picks, first)
        for lane in range(min(LANES, len(picks) - first)):
            out[first + lane] = net.units[at + lane]


@kernel
def predict(out: Array, plan: Array, weights: Array, data: Array, picks: Array) -> None:
    for seed in prange(len(weights)):
        _predict(out[seed], tiles.network(plan, weights[seed]), data, picks[seed])


@helper
def _activation_sum(out: Array, plan: Array, weights: Array, data: Array, picks: Array, decay: float) -> None:
    net, example_weights = tiles.network(plan, weights), span_weights(decay)
    lane_sums, trace = zeros(len(net.units)), np.zeros(len(net.units) // LANES)
    for start in range(0, len(picks), SPAN):
        steps = min(SPAN, len(picks) - start)
        for step in range(0, steps, LANES):
            tiles.forward(net, data, picks, start + step)
            weight = load(example_weights, SPAN - steps + step)
            for level in range(tiles.depth(net)):
                for at in range(plan[level, UNITS_AT], plan[level, UNITS_AT] + plan[level, SIZE] * LANES, LANES):
                    store(lane_sums, at, fma(weight, magnitude(load(net.units, at)), load(lane_sums, at)))
        retained = decay**steps
        for unit in range(len(trace)):
            trace[unit] = trace[unit] * retained + total(load(lane_sums, unit * LANES))
            store(lane_sums, unit * LANES, splat(0.0))
    w = 0
    for layer in range(tiles.depth(net)):
        inputs = trace[plan[layer, UNITS_AT] // LANES :]
        for _ in range(plan[layer + 1, SIZE]):
            row, row_weights = out[w:], weights[w:]
            for j in range(plan[layer, SIZE]):
                row[j] = abs(row_weights[j]) * inputs[j]
            w += plan[layer, SIZE]


@kernel
def activation_sum(out: Array, plan: Array, weights: Array, data: Array, picks: Array, decay: float) -> None:
    for seed in prange(len(weights)):
        _activation_sum(out[seed], plan, weights[seed], data, picks[seed], decay)


@helper
def _gradient_sum(
    out: Array, plan: Array, weights: Array, data: Array, picks: Array, labels: Array, decay: float
) -> None:
    net, example_weights = tiles.network(plan, weights), span_weights(decay)
    span_sum, trace = zeros(plan[-1, WEIGHTS_AT]), np.zeros(plan[-1, WEIGHTS_AT])
    for start in range(0, len(picks), SPAN):
        steps = min(SPAN, len(picks) - start)
        for step in range(0, steps, LANES):
            tiles.forward(net, data, picks, start + step)
            tiles.backward(net, splat(2.0) * (tiles.output(net) - tiles.targets(net, labels, picks, start + step)))
            weight = load(example_weights, SPAN - steps + step)
            for at in range(plan[1, UNITS_AT], len(net.slopes), LANES):
                store(net.slopes, at, weight * magnitude(load(net.slopes, at)))
            tiles.add_outer_products(span_sum, net, net.slopes, data, min(LANES, steps - step), tiles.ABSOLUTE)
        fold(trace, span_sum, decay**steps)
    slots = tiles.weight_slots(plan)
    for w in range(len(out)):
        out[w] = abs(weights[w]) * trace[slots[w]]


@kernel
def gradient_sum(
    out: Array, plan: Array, weights: Array, data: Array, picks: Array, labels: Array, decay: float
) -> None:
    for seed in prange(len(weights)):
        _gradient_sum(out[seed], plan, weights[seed], data, picks[seed], labels, decay)


@helper
def _second_order_sum(
    out: Array,
    plan: Array,
    weights: Array,
    data: Array,
    picks: Array,
    targets: Array,
    decay: float,
    curvature: float,
) -> None:
    net, example_weights, area = tiles.network(plan, weights), span_weights(decay), plan[-1, WEIGHTS_AT]
    first_span, first_trace, second_span, second_trace = (
        zeros(area),
        np.zeros(area),
        zeros(area),
        np.zeros(area),
    )
    squares = zeros(len(net.slopes))
    for start in range(0, len(picks), SPAN):
        steps = min(SPAN, len(picks) - start)
        for step in range(0, steps, LANES):
            tiles.forward(net, data, picks, start + step)
            tiles.backward(net, splat(1.0))
            weight, lanes = load(example_weights, SPAN - steps + step), min(LANES, steps - step)
            pull = splat(2.0) * weight * (tiles.output(net) - tiles.targets(net, targets, picks, start + step))
            for at in range(plan[1, UNITS_AT], len(net.slopes), LANES):
                slope = load(net.slopes, at)
                store(squares, at, weight * slope * slope)
                store(net.slopes, at, pull * slope)
            tiles.add_outer_products(first_span, net, net.slopes, data, lanes, tiles.PLAIN)
            tiles.add_outer_products(second_span, net, squares, data, lanes, tiles.SQUARED)
        fold(first_trace, first_span, decay**steps)
        fold(second_trace, second_span, decay**steps)
    slots = tiles.weight_slots(plan)
    for w in range(len(out)):
        out[w] = weights[w] * (curvature * weights[w] * second_trace[slots[w]] - first_trace[slots[w]])


@kernel
def second_order_sum(
    out: Array,
    plan: Array,
    weights: Array,
    data: Array,
    picks: Array,
    targets: Array,
    decay: float,
    curvature: float,
) -> None:
    """`targets` has a row for each seed, or one for all."""
    for seed in prange(len(weights)):
        own = targets[np.int64(seed) % len(targets)]
        _second_order_sum(out[seed], plan, weights[seed], data, picks[seed], own, decay, curvature)
