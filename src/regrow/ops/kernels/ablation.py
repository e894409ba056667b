"""Kernels that evaluate a frozen network with some weights dropped. A drop is a sparse correction."""

import numpy as np

from regrow.ops.kernels import tiles
from regrow.ops.kernels.blocks import SPAN, flip, span_weights
from regrow.ops.kernels.compiler import Array, helper, inlined, inner, kernel, prange
from regrow.ops.kernels.layout import (
    LAYER,
    PLAIN,
    SIZE,
    SOURCE,
    STRIP,
    TARGET,
    UNITS_AT,
    WEIGHTS_AT,
    WIDTH,
    Images,
    Layout,
)
from regrow.ops.kernels.simd import LANES, at_least, fma, load, magnitude, splat, store, total, zeros
from regrow.ops.kernels.tiles import Network

_LANES = np.uint32(LANES)


@inlined
def _copy_level(out: Array, source: Array, net: Network, level: int) -> None:
    at = net.plan[level, UNITS_AT]
    for unit in range(at, at + net.plan[level, SIZE] * LANES, LANES):
        store(out, unit, load(source, unit))


@inner
def _enqueue(queue: Array, ends: Array, net: Network, wiring: Array, dropped: Array, attempt: int) -> None:
    """Corrections must be made layer by layer. Most are in layer 0, whose count stays in a register."""
    ends[:], later, firsts, others = 0, queue[-1], np.uint64(0), np.uint64(0)
    boundary = np.uint32(net.plan[0, SIZE] * net.plan[1, SIZE])
    for j in range(dropped.shape[2]):  # Neighbours in the queue then change different sums.
        for lane in range(len(dropped)):
            w = np.uint32(dropped[lane, attempt, j])
            queue[0, firsts] = later[others] = w * _LANES + np.uint32(lane)
            firsts += np.uint64(w < boundary)
            others += np.uint64(w >= boundary)
    ends[0] = firsts
    for entry in later[:others]:
        layer = wiring[entry // _LANES, LAYER]
        queue[layer, ends[layer]] = entry
        ends[layer] += np.uint64(1)


@inner
def _correct(net: Network, wiring: Array, weights: Array, queue: Array, ends: Array) -> None:
    inputs, width, sums = np.uint64(net.plan[0, SIZE]), np.uint64(net.plan[0, WIDTH]), net.sums[net.plan[1, UNITS_AT] :]
    reciprocal = np.uint64(2**32) // inputs + np.uint64(1)  # Quicker than a division, or the wiring.
    for entry in queue[0, : ends[0]]:
        w, lane = entry // _LANES, entry % _LANES
        unit = (w * reciprocal) >> np.uint64(32)
        x = np.float32(net.pixels[lane * width + w - unit * inputs]) * net.scale + net.background
        sums[unit * _LANES + lane] -= weights[w] * x
    tiles.activate(net, 1)
    for layer in range(1, len(ends)):
        tiles.linear(net, layer)
        for entry in queue[layer, : ends[layer]]:
            w, lane = entry // _LANES, entry % _LANES
            net.sums[wiring[w, TARGET] + lane] -= weights[w] * net.units[wiring[w, SOURCE] + lane]
        tiles.activate(net, layer + 1)


@helper
def _output_change(out: Array, layout: Layout, weights: Array, data: Images, picks: Array, dropped: Array) -> None:
    wiring, net, (_, passes, size) = layout[1], tiles.network(layout, weights, data), dropped.shape
    first_sums, change = zeros(len(net.sums)), zeros(LANES)
    queue, ends = np.empty((tiles.depth(net) + 1, LANES * size), np.uint32), np.empty(tiles.depth(net), np.uint64)
    for first in range(0, len(picks), LANES):
        lanes, own = min(LANES, len(picks) - first), dropped[first : first + LANES]
        tiles.forward(net, picks, first)
        intact = tiles.output(net)
        _copy_level(first_sums, net.sums, net, 1)
        for attempt in range(passes):
            _enqueue(queue, ends, net, wiring, own, attempt)
            if attempt:
                _copy_level(net.sums, first_sums, net, 1)
            _correct(net, wiring, weights, queue, ends)
            store(change, 0, magnitude(intact - tiles.output(net)))
            for lane in range(lanes):
                out[first + lane, attempt] = change[lane]


@kernel
def output_change(out: Array, layout: Layout, weights: Array, data: Images, picks: Array, dropped: Array) -> None:
    for seed in prange(len(weights)):
        _output_change(out[seed], layout, weights[seed], data, picks[seed], dropped[seed])


@inner
def _drop_one(trial: Network, net: Network, wiring: Array, weight: float) -> bool:
    """Evaluates `trial` as `net` less one weight. False if the drop changes nothing in this tile."""
    level, target, plan = np.int64(wiring[LAYER]) + 1, np.int64(wiring[TARGET]), net.plan
    reduced = load(net.sums, target) - splat(weight) * load(net.units, wiring[SOURCE])
    if level == tiles.depth(net):
        store(trial.sums, target, reduced)
        tiles.activate(trial, level)
        return True
    change = at_least(reduced, splat(0.0)) - load(net.units, target)
    if total(magnitude(change)) == 0:
        return False
    column = plan[level, WEIGHTS_AT] + (target - plan[level, UNITS_AT]) // LANES
    for i in range(plan[level + 1, SIZE]):
        at, onward = plan[level + 1, UNITS_AT] + i * LANES, net.weights[column + i * plan[level, WIDTH]]
        store(trial.sums, at, fma(splat(onward), change, load(net.sums, at)))
    tiles.activate(trial, level + 1)
    for layer in range(level + 1, tiles.depth(net)):
        tiles.linear(trial, layer)
        tiles.activate(trial, layer + 1)
    return True


@helper
def _ablation_sum(out: Array, layout: Layout, weights: Array, data: Images, picks: Array, decay: float) -> None:
    net, trial = tiles.network(layout, weights, data), tiles.network(layout, weights, data)
    (plan, wiring), example_weights = layout, span_weights(decay)
    out[:] = 0.0
    for first in range(0, len(picks), LANES):
        tiles.forward(net, picks, first)
        steps = min(LANES, len(picks) - first)
        for j in range(0, plan[0, SIZE], LANES):
            if j % STRIP == 0:
                tiles.inputs_as_rows(net, j, PLAIN)
            flip(net.units, j * LANES, net.scratch, j % STRIP, STRIP)
        weight, retained = load(example_weights, SPAN - steps), decay**steps
        for w in range(len(weights)):
            out[w] *= retained
            if weights[w] != 0 and _drop_one(trial, net, wiring[w], weights[w]):
                out[w] += total(weight * magnitude(tiles.output(net) - tiles.output(trial)))


@kernel
def ablation_sum(out: Array, layout: Layout, weights: Array, data: Images, picks: Array, decay: float) -> None:
    for seed in prange(len(weights)):
        _ablation_sum(out[seed], layout, weights[seed], data, picks[seed], decay)
