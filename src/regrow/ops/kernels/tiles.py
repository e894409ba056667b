"""A bias-free ReLU network with one sigmoid output, evaluated on a tile of LANES examples. See `layout`."""

from typing import NamedTuple

import numpy as np

from regrow.ops.kernels.blocks import add_half_product, flip, product
from regrow.ops.kernels.compiler import Array, helper, inlined, inner
from regrow.ops.kernels.layout import (
    GROUP,
    PLAIN,
    SIZE,
    SLOT,
    SQUARED,
    STRIP,
    UNITS_AT,
    WEIGHTS_AT,
    WIDTH,
    Images,
    Layout,
)
from regrow.ops.kernels.simd import (
    LANES,
    REGISTER,
    Vector,
    at_least,
    element,
    first_registers,
    fma,
    half,
    load,
    load_high_halves,
    load_shorts,
    lowest_bit,
    magnitude,
    nonzero_lanes,
    prefetch_words,
    sigmoid,
    splat,
    store,
    store_first_register,
    swap_registers,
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
    examples: Array  # Level 1's pre-activations, example by example.
    brightness: Array  # One image's pixels that are not background.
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
    tiles = zeros(tile), zeros(tile), zeros(tile), zeros(LANES * STRIP)
    rows = zeros(LANES * plan[1, WIDTH]), zeros(plan[0, WIDTH] + LANES), np.arange(0, tile, LANES)
    memory = zeros(LANES * plan[0, WIDTH] // 2)
    net = Network(
        plan, weights, *first, *tiles, *rows, memory.view(np.uint16), memory, starts, entries, scale, background
    )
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
def _term(net: Network, at: tuple[int, int], row: int, entry: int, k: int) -> tuple[Vector, Vector, Vector]:
    """An image's k-th pixel, which it notes in `pixels`, and its weights into the two blocks of units `at`."""
    j = half(net.entries, entry + k, 0)
    net.pixels[np.uint64(row + j)] = half(net.entries, entry + k, 1)
    return splat(element(net.brightness, k)), load(net.columns, at[0] + j * LANES), load(net.columns, at[1] + j * LANES)


@inlined
def _sum_pixels(net: Network, unit: int, lane: int, entry: int, count: int, longer: bool) -> None:
    """One example's sums for LANES units, and if `longer`, for half as many again."""
    width = net.plan[0, WIDTH]
    at, row, out = (unit * width, (unit + LANES * longer) * width), lane * width, lane * net.plan[1, WIDTH] + unit
    a = b = c = d = ab = cd = splat(0.0)
    k = 0
    while k < count:
        (p, near_p, far_p), (q, near_q, far_q) = _term(net, at, row, entry, k), _term(net, at, row, entry, k + 1)
        a, b = fma(p, near_p, a), fma(q, near_q, b)
        if longer:
            ab = fma(first_registers(p, q), first_registers(far_p, far_q), ab)
        (p, near_p, far_p), (q, near_q, far_q) = _term(net, at, row, entry, k + 2), _term(net, at, row, entry, k + 3)
        c, d = fma(p, near_p, c), fma(q, near_q, d)
        if longer:
            cd = fma(first_registers(p, q), first_registers(far_p, far_q), cd)
        k += GROUP
    store(net.examples, out, fma(splat(net.scale), (a + b) + (c + d), load(net.blank, unit)))
    if longer:
        rest = (ab + swap_registers(ab)) + (cd + swap_registers(cd))
        store_first_register(net.examples, out + LANES, fma(splat(net.scale), rest, load(net.blank, unit + LANES)))


@inner
def _first_layer(net: Network, picks: Array, first: int) -> None:
    """Three pixels in four are background, so it starts from a blank image and adds the others."""
    size, last = net.plan[1, SIZE], len(picks) - 1
    for at in range(0, len(net.pixel_memory), LANES):
        store(net.pixel_memory, at, splat(0.0))
    for step in range(first, min(first + LANES, len(picks))):
        image, later = np.uint32(picks[step]), np.int64(net.starts[np.uint32(picks[min(step + 8, last)])])
        prefetch_words(net.starts, picks[np.uint64(min(step + 16, last))])
        for line in range(5):
            prefetch_words(net.entries, later + 16 * line)
        entry = np.int64(net.starts[image])
        count = np.int64(net.starts[image + np.uint32(1)]) - entry
        for k in range(0, count, LANES):
            store(net.brightness, k, load_high_halves(net.entries, entry + k))
        for unit in range(0, size, LANES):
            if LANES < size - unit <= LANES + REGISTER:
                _sum_pixels(net, unit, step - first, entry, count, True)
                break
            _sum_pixels(net, unit, step - first, entry, count, False)
    for unit in range(0, size, LANES):
        flip(net.sums, net.plan[1, UNITS_AT] + unit * LANES, net.examples, unit, net.plan[1, WIDTH], LANES, size - unit)


@inlined
def inputs(net: Network, lane: int, first: int) -> Vector:
    """Of one example of the tile, from input `first` on. Past the last input they are background."""
    return fma(load_shorts(net.pixels, lane * net.plan[0, WIDTH] + first), splat(net.scale), splat(net.background))


@inner
def inputs_as_rows(net: Network, first: int, form: int) -> None:
    """Fills `scratch` with a STRIP of each example's inputs."""
    for lane in range(LANES):
        for j in range(0, STRIP, LANES):
            x = inputs(net, lane, first + j)
            store(net.scratch, lane * STRIP + j, x if form == PLAIN else x * x if form == SQUARED else magnitude(x))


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
    """Fills `slopes`, given the derivative with respect to the output. Overwrites `sums`."""
    plan, f = net.plan, output(net)
    store(net.slopes, plan[depth(net), UNITS_AT], output_slope * f * (splat(1.0) - f))
    for level in range(depth(net) - 1, 0, -1):
        at, size, above = plan[level, UNITS_AT], plan[level, SIZE], net.strides[: plan[level + 1, SIZE]]
        a = (plan[level, WEIGHTS_AT], 1, plan[level, WIDTH])
        # Gating in place would compile to masked stores, which are slow.
        product(net.sums, (at, LANES), net.weights, a, net.slopes, plan[level + 1, UNITS_AT], above, size, False)
        for unit in range(at, at + size * LANES, LANES):
            store(net.slopes, unit, where_positive(load(net.units, unit), load(net.sums, unit)))


@inlined
def _add_strip(out: Array, at: int, strips: Array, left: Array, unit_at: int, count: int) -> None:
    """Only over the examples where the unit is on, which are a third of them in a trained network."""
    lanes = nonzero_lanes(load(left, unit_at)) & ((1 << count) - 1)
    if not lanes:
        return
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = splat(0.0)
    while lanes:
        lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
        factor, row = splat(element(left, unit_at + lane)), lane * STRIP
        s0 = fma(factor, load(strips, row), s0)
        s1 = fma(factor, load(strips, row + LANES), s1)
        s2 = fma(factor, load(strips, row + 2 * LANES), s2)
        s3 = fma(factor, load(strips, row + 3 * LANES), s3)
        s4 = fma(factor, load(strips, row + 4 * LANES), s4)
        s5 = fma(factor, load(strips, row + 5 * LANES), s5)
        s6 = fma(factor, load(strips, row + 6 * LANES), s6)
    for k, summed in enumerate((s0, s1, s2, s3, s4, s5, s6)):
        store(out, at + k * LANES, load(out, at + k * LANES) + summed)


@inner
def add_outer_products(out: Array, net: Network, left: Array, count: int, form: int) -> None:
    """out[i, j] += sum over the tile's first `count` examples of left[i] * form(input j), in every layer."""
    plan, lanes = net.plan, net.strides[:count]
    for column in range(0, plan[0, SIZE], STRIP):
        inputs_as_rows(net, column, form)
        for unit in range(plan[1, SIZE]):
            _add_strip(out, unit * plan[0, WIDTH] + column, net.scratch, left, plan[1, UNITS_AT] + unit * LANES, count)
    for layer in range(1, depth(net)):
        a, rows = (plan[layer + 1, UNITS_AT], LANES, 1), plan[layer + 1, SIZE]
        for column in range(0, plan[layer, SIZE], LANES):
            columns = plan[layer, SIZE] - column
            flip(net.scratch, 0, net.units, plan[layer, UNITS_AT] + column * LANES, LANES, columns, LANES)
            for at in range(0, LANES * LANES * (form == SQUARED), LANES):  # A ReLU is its own absolute value.
                store(net.scratch, at, load(net.scratch, at) * load(net.scratch, at))
            place = (plan[layer, WEIGHTS_AT] + column, plan[layer, WIDTH])
            if columns <= REGISTER:
                add_half_product(out, place, left, a[0], net.scratch, count, rows)
            else:
                product(out, place, left, a, net.scratch, 0, lanes, rows, True)


@inner
def targets(net: Network, labels: Array, picks: Array) -> Vector:
    for lane in range(len(picks)):
        net.scratch[lane] = labels[picks[lane]]
    return load(net.scratch, 0)
