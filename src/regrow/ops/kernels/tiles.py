"""A bias-free ReLU network with one sigmoid output, evaluated on a tile of LANES examples.

A tile holds one Vector for each unit, with the examples on the lanes. Level 0 is the input,
and layer l maps level l to level l+1.
"""

import functools
from typing import NamedTuple

import numpy as np

from regrow.ops.kernels.blocks import ROWS, product, product_of_absolute, product_of_squared
from regrow.ops.kernels.compiler import Array, helper, inlined
from regrow.ops.kernels.simd import (
    LANES,
    REGISTER,
    Vector,
    at_least,
    load,
    padded,
    prefetch,
    sigmoid,
    splat,
    store,
    transpose,
    where_positive,
    zeros,
)

SIZE, WIDTH, UNITS_AT, WEIGHTS_AT = range(4)
PLAIN, ABSOLUTE, SQUARED = range(3)


@functools.cache
def plan(sizes: tuple[int, ...]) -> Array:
    """A row for each level: its size, padded width, offset in a tile, and its layer's offset in the weights.

    One more row holds the totals.
    """
    widths = [padded(padded(size, ROWS)) for size in sizes]
    areas = [padded(rows, ROWS) * width for rows, width in zip([*sizes[1:], 0], widths, strict=True)]
    columns = [*sizes, 0], [*widths, 0], np.cumsum([0, *widths]) * LANES, np.cumsum([0, *areas])
    return np.stack(columns, axis=1).astype(np.int64)


class Network(NamedTuple):
    plan: Array
    weights: Array  # Padded with zeros, as the plan says.
    sums: Array  # A tile of pre-activations.
    units: Array  # A tile of activations.
    slopes: Array  # A tile of derivatives with respect to the pre-activations.
    scratch: Array
    strides: Array  # k * LANES: the rows of a tile.
    images: Array  # Where each example of the tile starts in the data.


@helper
def network(plan: Array, flat: Array) -> Network:
    weights, tile = zeros(plan[-1, WEIGHTS_AT]), plan[-1, UNITS_AT]
    slots = weight_slots(plan)
    for w in range(len(flat)):
        weights[slots[w]] = flat[w]
    strides = np.arange(0, tile, LANES)
    images = np.zeros(LANES, np.int64)
    return Network(plan, weights, zeros(tile), zeros(tile), zeros(tile), zeros(tile), strides, images)


@helper
def weight_slots(plan: Array) -> Array:
    """Where each weight of the flat vector lies among the padded ones."""
    slots = np.empty(plan[-1, WEIGHTS_AT], np.uint32)
    count = 0
    for layer in range(len(plan) - 2):
        for i in range(plan[layer + 1, SIZE]):
            at, row = plan[layer, WEIGHTS_AT] + i * plan[layer, WIDTH], slots[count:]
            for j in range(plan[layer, SIZE]):
                row[j] = at + j
            count += plan[layer, SIZE]
    return slots[:count]


@inlined
def depth(net: Network) -> int:
    return len(net.plan) - 2


@helper
def linear(net: Network, layer: int) -> None:
    """The pre-activations of level `layer + 1`."""
    plan = net.plan
    out, a = (plan[layer + 1, UNITS_AT], LANES), (plan[layer, WEIGHTS_AT], plan[layer, WIDTH], 1)
    inputs = net.strides[: plan[layer, SIZE]]
    product(net.sums, out, net.weights, a, net.units, plan[layer, UNITS_AT], inputs, plan[layer + 1, SIZE], False)


@helper
def activate(net: Network, level: int) -> None:
    at = net.plan[level, UNITS_AT]
    if level == depth(net):
        store(net.units, at, sigmoid(load(net.sums, at)))
    else:
        for unit in range(at, at + net.plan[level, SIZE] * LANES, LANES):
            store(net.units, unit, at_least(load(net.sums, unit), splat(0.0)))


@inlined
def output(net: Network) -> Vector:
    return load(net.units, net.plan[depth(net), UNITS_AT])


@helper
def forward(net: Network, data: Array, picks: Array, first: int) -> None:
    """Evaluates the examples `picks[first:]`. Lanes past the end repeat the last one."""
    width, inputs, last = net.plan[0, WIDTH], net.plan[0, SIZE], len(picks) - 1
    for lane in range(LANES):
        net.images[lane] = picks[min(first + lane, last)] * width
    for lane in range(0, LANES, REGISTER):
        for column in range(0, inputs, REGISTER):
            transpose(net.units, column * LANES + lane, data, column, net.images, lane)
    # The next tile's images arrive from memory in instalments, while the first layer is computed.
    units, out_at, lane = net.plan[1, SIZE], net.plan[1, UNITS_AT], 0
    for i in range(0, units, ROWS):
        while lane * units < LANES * min(i + ROWS, units):
            image = picks[min(first + LANES + lane, last)] * width
            for column in range(0, inputs, 16):
                prefetch(data, image + column)
            lane += 1
        out, a = (out_at + i * LANES, LANES), (i * width, width, 1)
        product(net.sums, out, net.weights, a, net.units, 0, net.strides[:inputs], ROWS, False)
    activate(net, 1)
    for layer in range(1, depth(net)):
        linear(net, layer)
        activate(net, layer + 1)


@helper
def backward(net: Network, output_slope: Vector) -> None:
    """Fills `slopes`, given the derivative with respect to the output."""
    plan, f = net.plan, output(net)
    store(net.slopes, plan[depth(net), UNITS_AT], output_slope * f * (splat(1.0) - f))
    for level in range(depth(net) - 1, 0, -1):
        at, size, above = plan[level, UNITS_AT], plan[level, SIZE], net.strides[: plan[level + 1, SIZE]]
        a = (plan[level, WEIGHTS_AT], 1, plan[level, WIDTH])
        product(net.slopes, (at, LANES), net.weights, a, net.slopes, plan[level + 1, UNITS_AT], above, size, False)
        for unit in range(at, at + size * LANES, LANES):
            store(net.slopes, unit, where_positive(load(net.units, unit), load(net.slopes, unit)))


@helper
def add_outer_products(out: Array, net: Network, left: Array, data: Array, lanes: int, form: int) -> None:
    """out[i, j] += sum over the first `lanes` examples of left[i] * form(input j), in every layer."""
    plan = net.plan
    for layer in range(depth(net)):
        a, rows = (plan[layer + 1, UNITS_AT], LANES, 1), plan[layer + 1, SIZE]
        for column in range(0, plan[layer, SIZE], LANES):
            b, b_at, b_rows = data, column, net.images[:lanes]
            if layer > 0:
                _examples_as_rows(net, plan[layer, UNITS_AT] + column * LANES)
                b, b_at, b_rows = net.scratch, 0, net.strides[:lanes]
            at = (plan[layer, WEIGHTS_AT] + column, plan[layer, WIDTH])
            if form == ABSOLUTE:
                product_of_absolute(out, at, left, a, b, b_at, b_rows, rows, True)
            elif form == SQUARED:
                product_of_squared(out, at, left, a, b, b_at, b_rows, rows, True)
            else:
                product(out, at, left, a, b, b_at, b_rows, rows, True)


@helper
def _examples_as_rows(net: Network, at: int) -> None:
    for unit in range(0, LANES, REGISTER):
        for lane in range(0, LANES, REGISTER):
            transpose(net.scratch, lane * LANES + unit, net.units, at + lane, net.strides, unit)


@helper
def targets(net: Network, labels: Array, picks: Array, first: int) -> Vector:
    for lane in range(LANES):
        net.scratch[lane] = labels[picks[min(first + lane, len(picks) - 1)]]
    return load(net.scratch, 0)
