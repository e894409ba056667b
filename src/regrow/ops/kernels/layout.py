"""Where the kernels keep a bias-free network, and the sparse form in which they read its data.

A tile holds one Vector for each unit, with LANES examples on the lanes. Level 0 is the input, and layer l maps
level l to level l+1.
"""

import functools
from itertools import pairwise

import numpy as np

from regrow.ops.kernels.blocks import ROWS
from regrow.ops.kernels.compiler import Array
from regrow.ops.kernels.padding import padded
from regrow.ops.kernels.simd import LANES

SIZE, WIDTH, UNITS_AT, WEIGHTS_AT = range(4)
LAYER, TARGET, SOURCE, SLOT = range(4)
PLAIN, ABSOLUTE, SQUARED = range(3)

GROUP = 4
"""An image's entries are padded to a multiple of this, with those of one made-up input."""

STRIP = 7 * LANES
"""As much of a row of the first layer as stays in registers. The rows are padded to a multiple of it."""

Layout = tuple[Array, Array]
Images = tuple[Array, Array, Array]


@functools.cache
def layout(sizes: tuple[int, ...]) -> Layout:
    """The plan and the wiring.

    The plan has a row for each level: its size, padded width, offset in a tile, and its layer's offset in the
    padded weights. One more row holds the totals. The wiring has a row for each weight: its layer, the tile
    offsets of the units that it feeds and reads, and its place among the padded weights.
    """
    widths = [padded(padded(size, 2 * ROWS)) for size in sizes]
    widths[0] = padded(sizes[0] + 1, STRIP)
    areas = [padded(rows, 2 * ROWS) * width for rows, width in zip([*sizes[1:], 0], widths, strict=True)]
    areas[0] = widths[0] * widths[1]
    units_at, weights_at = np.cumsum([0, *widths]) * LANES, np.cumsum([0, *areas])
    wiring = []
    for layer, (inputs, outputs) in enumerate(pairwise(sizes)):
        i, j = np.divmod(np.arange(outputs * inputs), inputs)
        ends = units_at[layer + 1] + i * LANES, units_at[layer] + j * LANES
        wiring.append(np.stack([np.full_like(i, layer), *ends, weights_at[layer] + i * widths[layer] + j], axis=1))
    plan = np.stack([[*sizes, 0], [*widths, 0], units_at, weights_at], axis=1)
    return plan.astype(np.int64), np.concatenate(wiring).astype(np.uint32)


def pack(pixels: Array, scale: float, background: float) -> Images:
    """Where each image's entries start, the entries, and the two constants.

    An entry is a pixel other than 0 in its high half, and the input's number in its low one.
    """
    count, inputs = pixels.shape
    filled = np.zeros((count, inputs + GROUP - 1), np.uint16)
    filled[:, :inputs] = pixels
    present = filled != 0
    present[:, inputs:] = np.arange(GROUP - 1) < -present.sum(axis=1, keepdims=True) % GROUP
    numbers = np.broadcast_to(np.arange(filled.shape[1], dtype=np.uint32).clip(max=inputs), filled.shape)
    starts = np.append(0, present.sum(axis=1).cumsum()).astype(np.uint32)
    entries = filled[present].astype(np.uint32) << 16 | numbers[present]
    return starts, np.pad(entries, (0, LANES)), np.array([scale, background], np.float32)
