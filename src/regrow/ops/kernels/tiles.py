"""A bias-free ReLU network with one sigmoid output, evaluated on a tile of LANES examples. See `layout`."""

from typing import NamedTuple

import numpy as np

from regrow.ops.kernels.blocks import flip, product
from regrow.ops.kernels.compiler import Array, helper, inlined, inner
from regrow.ops.kernels.layout import GROUP, PLAIN, SIZE, SLOT, SQUARED, UNITS_AT, WEIGHTS_AT, WIDTH, Images, Layout
from regrow.ops.kernels.simd import (
    LANES,
    Vector,
    at_least,
    fma,
    half,
    load,
    load_shorts,
    magnitude,
    prefetch_words,
    sigmoid,
    splat,
    splat_high_half,
    store,
    where_positive,
    zeros,
)


class Network(NamedTuple):
    plan: Array
    weights: Array  # Padded with zeros, as the plan says.
    columns: Array  # Layer 0 again, input by input, for LANES units at a time.
    blank: Array  # Level 1's pre-activations for an image that is all background.
    sums: Array  # A tile of pre-activations.
    units: Array  # A tile of activations, but for the inputs.
    slopes: Array  # A tile of derivatives with respect to the pre-activations.
    scratch: Array
    strides: Array  # k * LANES: the rows of a tile.
    pixels: Array  # Of the tile, example by example.
    pixel_memory: Array  # The same as float32, to clear by the Vector.
    starts: Array
    entries: Array
    scale: float
    background: float


@helper
def network(layout: Layout, flat: Array, data: Images) -> Network:
    (plan, wiring), (starts, entries, (scale, background)) = layout, data
    weights, tile = zeros(plan[-1, WEIGHTS_AT]), plan[-1, UNITS_AT]
    for w in range(len(flat)):
        weights[wiring[w, SLOT]] = flat[w]
    first = zeros(plan[1, WEIGHTS_AT]), zeros(plan[1, WIDTH])
    tiles = zeros(tile), zeros(tile), zeros(tile), zeros(LANES * LANES), np.arange(0, tile, LANES)
    memory = zeros(LANES * plan[0, WIDTH] // 2)
    net = Network(plan, weights, *first, *tiles, memory.view(np.uint16), memory, starts, entries, scale, background)
    arrange_first_layer(net)
    return net


@inlined
def depth(net: Network) -> int:
    return len(net.plan) - 2


@inner
def arrange_first_layer(net: Network) -> None:
    """Must follow any change to its weights."""
    inputs, width = net.plan[0, SIZE], net.plan[0, WIDTH]
    for unit in range(0, net.plan[1, SIZE], LANES):
        summed = splat(0.0)
        for j in range(0, inputs, LANES):
            flip(net.columns, unit * width + j * LANES, net.weights, unit * width + j, width)
        for j in range(inputs):
            summed = summed + load(net.columns, unit * width + j * LANES)
        store(net.blank, unit, splat(net.background) * summed)


@inlined
def _term(net: Network, block: int, row: int, entry: int, summed: Vector) -> Vector:
    j = half(net.entries, entry, 0)
    net.pixels[np.uint64(row + j)] = half(net.entries, entry, 1)
    return fma(splat_high_half(net.entries, entry), load(net.columns, block + j * LANES), summed)


@inner
def _first_layer(net: Network, picks: Array, first: int) -> None:
    """Three pixels in four are background, so it starts from a blank image and adds the others."""
    width, last = net.plan[0, WIDTH], len(picks) - 1
    for at in range(0, len(net.pixel_memory), LANES):
        store(net.pixel_memory, at, splat(0.0))
    for unit in range(0, net.plan[1, SIZE], LANES):
        for step in range(first, min(first + LANES, len(picks))):
            image, later = np.uint32(picks[step]), np.int64(net.starts[np.uint32(picks[min(step + 8, last)])])
            for line in range(5):
                prefetch_words(net.entries, later + 16 * line)
            block, row = unit * width, (step - first) * width
            a = b = c = d = splat(0.0)
            entry, stop = np.int64(net.starts[image]), np.int64(net.starts[image + np.uint32(1)])
            while entry < stop:
                a, b = _term(net, block, row, entry, a), _term(net, block, row, entry + 1, b)
                c, d = _term(net, block, row, entry + 2, c), _term(net, block, row, entry + 3, d)
                entry += GROUP
            store(net.scratch, (step - first) * LANES, fma(splat(net.scale), (a + b) + (c + d), load(net.blank, unit)))
        flip(net.sums, net.plan[1, UNITS_AT] + unit * LANES, net.scratch, 0, LANES)


@inlined
def inputs(net: Network, lane: int, first: int) -> Vector:
    """Of one example of the tile, from input `first` on. Past the last input they are background."""
    return fma(load_shorts(net.pixels, lane * net.plan[0, WIDTH] + first), splat(net.scale), splat(net.background))


@inner
def inputs_as_rows(net: Network, first: int, form: int) -> None:
    for lane in range(LANES):
        x = inputs(net, lane, first)
        store(net.scratch, lane * LANES, x if form == PLAIN else x * x if form == SQUARED else magnitude(x))


@inner
def linear(net: Network, layer: int) -> None:
    """The pre-activations of level `layer + 1`, for any layer but the first."""
    plan = net.plan
    out, a = (plan[layer + 1, UNITS_AT], LANES), (plan[layer, WEIGHTS_AT], plan[layer, WIDTH], 1)
    below = net.strides[: plan[layer, SIZE]]
    product(net.sums, out, net.weights, a, net.units, plan[layer, UNITS_AT], below, plan[layer + 1, SIZE], False)


@inlined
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


@inner
def forward(net: Network, picks: Array, first: int) -> None:
    """Evaluates `picks[first:]`. Lanes past the end hold leftovers."""
    _first_layer(net, picks, first)
    activate(net, 1)
    for layer in range(1, depth(net)):
        linear(net, layer)
        activate(net, layer + 1)


@inner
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


@inner
def add_outer_products(out: Array, net: Network, left: Array, count: int, form: int) -> None:
    """out[i, j] += sum over the tile's first `count` examples of left[i] * form(input j), in every layer."""
    plan, lanes = net.plan, net.strides[:count]
    for layer in range(depth(net)):
        a, rows = (plan[layer + 1, UNITS_AT], LANES, 1), plan[layer + 1, SIZE]
        for column in range(0, plan[layer, SIZE], LANES):
            if layer == 0:
                inputs_as_rows(net, column, form)
            else:
                flip(net.scratch, 0, net.units, plan[layer, UNITS_AT] + column * LANES, LANES)
                for at in range(0, LANES * LANES * (form == SQUARED), LANES):  # A ReLU is its own absolute value.
                    store(net.scratch, at, load(net.scratch, at) * load(net.scratch, at))
            place = (plan[layer, WEIGHTS_AT] + column, plan[layer, WIDTH])
            product(out, place, left, a, net.scratch, 0, lanes, rows, True)


@inner
def targets(net: Network, labels: Array, picks: Array) -> Vector:
    for lane in range(len(picks)):
        net.scratch[lane] = labels[picks[lane]]
    return load(net.scratch, 0)
