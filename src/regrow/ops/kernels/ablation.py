"""Kernels that evaluate a frozen network with some weights dropped. A drop is a sparse correction."""

import numpy as np

from regrow.ops.kernels import tiles
from regrow.ops.kernels.blocks import SPAN, span_weights
from regrow.ops.kernels.compiler import Array, helper, inlined, kernel, prange
from regrow.ops.kernels.simd import LANES, at_least, fma, load, magnitude, splat, store, total, zeros
from regrow.ops.kernels.tiles import SIZE, UNITS_AT, WEIGHTS_AT, WIDTH, Network

_LAYER, _TARGET, _SOURCE = range(3)


@helper
def _wiring(plan: Array, count: int) -> Array:
    """For each weight: its layer, and the tile offsets of the units that it feeds and reads."""
    wiring = np.empty((count, 3), np.uint32)
    w = 0
    for layer in range(len(plan) - 2):
        for i in range(plan[layer + 1, SIZE]):
            for j in range(plan[layer, SIZE]):
                wiring[w, _LAYER] = layer
                wiring[w, _TARGET] = plan[layer + 1, UNITS_AT] + i * LANES
                wiring[w, _SOURCE] = plan[layer, UNITS_AT] + j * LANES
                w += 1
    return wiring


@inlined
def _copy_level(out: Array, source: Array, net: Network, level: int) -> None:
    at = net.plan[level, UNITS_AT]
    for unit in range(at, at + net.plan[level, SIZE] * LANES, LANES):
        store(out, unit, load(source, unit))


@helper
def _output_change(out: Array, plan: Array, weights: Array, data: Array, picks: Array, dropped: Array) -> None:
    net, wiring = tiles.network(plan, weights), _wiring(plan, len(weights))
    sums, units, first_sums, change = net.sums, net.units, zeros(len(net.sums)), zeros(LANES)
    _, passes, size = dropped.shape
    capacity = LANES * size
    queue, ends = np.empty(tiles.depth(net) * capacity, np.uint32), np.empty(tiles.depth(net), np.uint64)
    for first in range(0, len(picks), LANES):
        tiles.forward(net, data, picks, first)
        intact, lanes = tiles.output(net), min(LANES, len(picks) - first)
        _copy_level(first_sums, sums, net, 1)
        for attempt in range(passes):
            # Corrections must be made layer by layer, so queue them by layer.
            for layer in range(len(ends)):
                ends[layer] = layer * capacity
            for lane in range(lanes):
                for j in range(size):
                    w = np.uint32(dropped[first + lane, attempt, j])
                    end = ends[wiring[w, _LAYER]]
                    queue[end] = w * LANES + lane
                    ends[wiring[w, _LAYER]] = end + np.uint64(1)
            _copy_level(sums, first_sums, net, 1)
            for layer in range(len(ends)):
                if layer > 0:
                    tiles.linear(net, layer)
                for entry in range(np.uint64(layer * capacity), ends[layer]):
                    w, at = queue[entry] // np.uint32(LANES), queue[entry] % np.uint32(LANES)
                    sums[wiring[w, _TARGET] + at] -= weights[w] * units[wiring[w, _SOURCE] + at]
                tiles.activate(net, layer + 1)
            store(change, 0, magnitude(intact - tiles.output(net)))
            for lane in range(lanes):
                out[first + lane, attempt] = change[lane]


@kernel
def output_change(out: Array, plan: Array, weights: Array, data: Array, picks: Array, dropped: Array) -> None:
    for seed in prange(len(weights)):
        _output_change(out[seed], plan, weights[seed], data, picks[seed], dropped[seed])


@helper
def _drop_one(trial: Network, net: Network, wiring: Array, weight: float) -> bool:
    """Evaluates `trial` as `net` less one weight. False if the drop changes nothing in this tile."""
    level, target, plan = np.int64(wiring[_LAYER]) + 1, np.int64(wiring[_TARGET]), net.plan
    reduced = load(net.sums, target) - splat(weight) * load(net.units, wiring[_SOURCE])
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
def _ablation_sum(out: Array, plan: Array, weights: Array, data: Array, picks: Array, decay: float) -> None:
    net, trial = tiles.network(plan, weights), tiles.network(plan, weights)
    wiring, example_weights = _wiring(plan, len(weights)), span_weights(decay)
    out[:] = 0.0
    for first in range(0, len(picks), LANES):
        tiles.forward(net, data, picks, first)
        steps = min(LANES, len(picks) - first)
        weight, retained = load(example_weights, SPAN - steps), decay**steps
        for w in range(len(weights)):
            out[w] *= retained
            if weights[w] != 0 and _drop_one(trial, net, wiring[w], weights[w]):
                out[w] += total(weight * magnitude(tiles.output(net) - tiles.output(trial)))


@kernel
def ablation_sum(out: Array, plan: Array, weights: Array, data: Array, picks: Array, decay: float) -> None:
    for seed in prange(len(weights)):
        _ablation_sum(out[seed], plan, weights[seed], data, picks[seed], decay)
