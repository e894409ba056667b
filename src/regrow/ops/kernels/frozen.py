"""Kernels that trace a frozen network over a window: `ops.frozen` says what each one sums."""

import numpy as np

from regrow.ops.kernels import tiles
from regrow.ops.kernels.blocks import SPAN, fold, span_weights
from regrow.ops.kernels.compiler import Array, helper, inner, kernel, prange
from regrow.ops.kernels.layout import (
    ABSOLUTE,
    PLAIN,
    SIZE,
    SLOT,
    SOURCE,
    SQUARED,
    TARGET,
    UNITS_AT,
    WEIGHTS_AT,
    WIDTH,
    Images,
    Layout,
)
from regrow.ops.kernels.simd import LANES, element, fma, load, magnitude, splat, store, total, zeros
from regrow.ops.kernels.tiles import Network

_BRIGHTEST = 2**16 - 1
_ROUNDING = 2.0**-24


@inner
def _predict(out: Array, net: Network, picks: Array) -> None:
    at = net.plan[tiles.depth(net), UNITS_AT]
    for first in range(0, len(picks), LANES):
        tiles.forward(net, picks, first)
        for lane in range(min(LANES, len(picks) - first)):
            out[first + lane] = net.units[at + lane]


@kernel
def predict(out: Array, layout: Layout, weights: Array, data: Images, picks: Array) -> None:
    for seed in prange(len(weights)):
        _predict(out[seed], tiles.network(layout, weights[seed], data), picks[seed])


@inner
def _add_sizes(input_sums: Array, lane_sums: Array, net: Network, example_weights: Array) -> None:
    plan, weight = net.plan, load(example_weights, 0)
    for j in range(0, plan[0, SIZE], LANES):
        even, odd = load(input_sums, j), splat(0.0)
        for lane in range(LANES):
            even, odd = odd, fma(splat(element(example_weights, lane)), magnitude(tiles.inputs(net, lane, j)), even)
        store(input_sums, j, even + odd)
    for level in range(1, tiles.depth(net)):
        for at in range(plan[level, UNITS_AT], plan[level, UNITS_AT] + plan[level, SIZE] * LANES, LANES):
            store(lane_sums, at, fma(weight, load(net.units, at), load(lane_sums, at)))


@helper
def _ceilings(net: Network, wiring: Array, weights: Array) -> Array:
    """For each unit that a weight still reads, a size that it cannot exceed on any image. For the others, 0."""
    ceilings, read = np.zeros(len(net.strides)), np.zeros(len(net.strides))
    ceilings[: net.plan[0, SIZE]] = abs(net.background) + _BRIGHTEST * abs(net.scale)
    for w in range(len(weights)):
        if weights[w] != 0:
            source = wiring[w, SOURCE] // np.uint32(LANES)
            ceilings[wiring[w, TARGET] // np.uint32(LANES)] += abs(weights[w]) * ceilings[source]
            read[source] = ceilings[source]
    return read


@inner
def _is_lost_in_rounding(trace: Array, ceilings: Array, mass: float) -> bool:
    lost = True
    for unit in range(len(trace)):
        lost &= mass * ceilings[unit] <= _ROUNDING * trace[unit]
    return lost


@helper
def _activation_sum(out: Array, layout: Layout, weights: Array, data: Images, picks: Array, decay: float) -> None:
    """Goes from the latest step back, and stops where all earlier ones could change no sum by a float32 rounding."""
    (plan, wiring), net, example_weights = layout, tiles.network(layout, weights, data), span_weights(decay)
    count, may_stop = len(net.strides), decay ** len(picks) < _ROUNDING
    lane_sums, span_sum, trace = zeros(len(net.units)), zeros(count), np.zeros(count)
    ceilings = _ceilings(net, wiring, weights) if may_stop else trace
    for stop in range(len(picks), 0, -SPAN):
        mass = decay ** (len(picks) - stop)
        if may_stop and _is_lost_in_rounding(trace, ceilings, mass):
            break
        for first in range(max(0, stop - SPAN), stop, LANES):
            tiles.forward(net, picks, first)
            _add_sizes(span_sum, lane_sums, net, example_weights[SPAN - stop + first :])
        for unit in range(plan[0, WIDTH], count):
            span_sum[unit] = total(load(lane_sums, unit * LANES))
            store(lane_sums, unit * LANES, splat(0.0))
        for unit in range(count):
            trace[unit], span_sum[unit] = trace[unit] + mass * span_sum[unit], 0.0
    for w in range(len(out)):
        out[w] = abs(weights[w]) * trace[wiring[w, SOURCE] // np.uint32(LANES)]


@kernel
def activation_sum(out: Array, layout: Layout, weights: Array, data: Images, picks: Array, decay: float) -> None:
    for seed in prange(len(weights)):
        _activation_sum(out[seed], layout, weights[seed], data, picks[seed], decay)


@helper
def _gradient_sum(
    out: Array, layout: Layout, weights: Array, data: Images, picks: Array, labels: Array, decay: float
) -> None:
    (plan, wiring), net, example_weights = layout, tiles.network(layout, weights, data), span_weights(decay)
    span_sum, trace = zeros(plan[-1, WEIGHTS_AT]), np.zeros(plan[-1, WEIGHTS_AT])
    for start in range(0, len(picks), SPAN):
        steps = min(SPAN, len(picks) - start)
        for first in range(start, start + steps, LANES):
            tile = picks[first : first + LANES]
            tiles.forward(net, picks, first)
            errors = tiles.output(net) - tiles.targets(net, labels, tile)
            tiles.backward(net, splat(2.0) * load(example_weights, SPAN - steps + first - start) * errors)
            for level in range(1, tiles.depth(net) + 1):
                for at in range(plan[level, UNITS_AT], plan[level, UNITS_AT] + plan[level, SIZE] * LANES, LANES):
                    store(net.slopes, at, magnitude(load(net.slopes, at)))
            tiles.add_outer_products(span_sum, net, net.slopes, len(tile), ABSOLUTE)
        fold(trace, span_sum, decay**steps)
    for w in range(len(out)):
        out[w] = abs(weights[w]) * trace[wiring[w, SLOT]]


@kernel
def gradient_sum(
    out: Array, layout: Layout, weights: Array, data: Images, picks: Array, labels: Array, decay: float
) -> None:
    for seed in prange(len(weights)):
        _gradient_sum(out[seed], layout, weights[seed], data, picks[seed], labels, decay)


@helper
def _slope_sums(
    out: Array, layout: Layout, weights: Array, data: Images, picks: Array, targets: Array, decay: float
) -> None:
    (plan, wiring), net, example_weights = layout, tiles.network(layout, weights, data), span_weights(decay)
    area, squares = plan[-1, WEIGHTS_AT], zeros(len(net.slopes))
    first_span, first_trace, second_span, second_trace = zeros(area), np.zeros(area), zeros(area), np.zeros(area)
    for start in range(0, len(picks), SPAN):
        steps = min(SPAN, len(picks) - start)
        for first in range(start, start + steps, LANES):
            tile, weight = picks[first : first + LANES], load(example_weights, SPAN - steps + first - start)
            tiles.forward(net, picks, first)
            tiles.backward(net, splat(1.0))
            pull = splat(2.0) * weight * (tiles.output(net) - tiles.targets(net, targets, tile))
            for level in range(1, tiles.depth(net) + 1):
                for at in range(plan[level, UNITS_AT], plan[level, UNITS_AT] + plan[level, SIZE] * LANES, LANES):
                    slope = load(net.slopes, at)
                    store(squares, at, weight * slope * slope)
                    store(net.slopes, at, pull * slope)
            tiles.add_outer_products(first_span, net, net.slopes, len(tile), PLAIN)
            tiles.add_outer_products(second_span, net, squares, len(tile), SQUARED)
        fold(first_trace, first_span, decay**steps)
        fold(second_trace, second_span, decay**steps)
    for w in range(len(weights)):
        out[0, w], out[1, w] = first_trace[wiring[w, SLOT]], second_trace[wiring[w, SLOT]]


@kernel
def slope_sums(
    out: Array, layout: Layout, weights: Array, data: Images, picks: Array, targets: Array, decay: float
) -> None:
    """`targets` has a row for each seed, or one for all."""
    for seed in prange(len(weights)):
        own = targets[np.int64(seed) % len(targets)]
        _slope_sums(out[seed], layout, weights[seed], data, picks[seed], own, decay)
