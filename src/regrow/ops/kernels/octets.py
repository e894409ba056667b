"""Two loops over one unit's sparse weights, each for eight steps at once.

The inputs are stored with their eight steps side by side, so a weight costs one load for all of them. `at[k]` is where
weight k's input begins. A range of weights is a multiple of eight long.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from regrow.ops.kernels.simd import call, instruction, pointer, shuffle

STEPS = 8
_SAME, _SWAPPED = list(range(STEPS)), [step ^ 4 for step in range(STEPS)]
_NEXT, _SECOND = ([step & 4 | (step + turn) & 3 for step in range(STEPS)] for turn in (1, 2))
_PAIRS = (_SAME, _NEXT), (_SAME, _SECOND), (_SAME, _SWAPPED), (_NEXT, _SWAPPED), (_SECOND, _SWAPPED)
"""Products of three cheap shuffles, in whose lanes every two steps meet."""
SUMS = STEPS * (1 + len(_PAIRS))
"""`forward` writes the unit's eight sums, and then the lanes of those products."""

_OCTET = ir.VectorType(ir.FloatType(), STEPS)
_floats, _words, _index = types.float32[::1], types.uint32[::1], types.int64


def _pair_places() -> Any:
    places = np.zeros((STEPS, STEPS), np.int64)
    for product, (left, right) in enumerate(_PAIRS, 1):
        places[left, right] = places[right, left] = product * STEPS + np.arange(STEPS)
    return places


PAIR_PLACES = _pair_places()
"""[s, t]: where `forward` writes the sum of x[s] * x[t] over the unit's inputs."""


def _load(builder: Any, data: Any, offset: Any) -> Any:
    return builder.load(pointer(builder, data, offset, _OCTET), align=4)


def _inputs(builder: Any, x: Any, at: Any, weight: Any) -> Any:
    return _load(builder, x, builder.zext(builder.load(builder.gep(at, [weight])), weight.type))


def _splat(builder: Any, value: Any) -> Any:
    single = builder.insert_element(_OCTET(ir.Undefined), value, ir.IntType(32)(0))
    return shuffle(builder, single, single, [0] * STEPS)


def _fma(builder: Any, *values: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{STEPS}f32", _OCTET, *values)


@instruction(types.void, _floats, _floats, _words, _floats, _index, _index)
def forward(builder: Any, out: Any, x: Any, at: Any, w: Any, start: Any, stop: Any) -> None:
    # Odd and even weights have their own totals, which hides the latency of a multiply-add.
    totals = [[cgutils.alloca_once(builder, _OCTET) for _ in range(1 + len(_PAIRS))] for _ in range(2)]
    for total in *totals[0], *totals[1]:
        builder.store(_OCTET(None), total)
    with cgutils.for_range_slice(builder, start, stop, start.type(2)) as (first, _):
        for parity, own in enumerate(totals):
            steps = _inputs(builder, x, at, weight := builder.add(first, first.type(parity)))
            factors = [(_splat(builder, builder.load(builder.gep(w, [weight]))), steps)]
            factors += [tuple(shuffle(builder, steps, steps, lanes) for lanes in pair) for pair in _PAIRS]
            for total, pair in zip(own, factors, strict=True):
                builder.store(_fma(builder, *pair, builder.load(total)), total)
    for place, halves in enumerate(zip(*totals, strict=True)):
        summed = builder.fadd(*map(builder.load, halves))
        builder.store(summed, pointer(builder, out, start.type(place * STEPS), _OCTET), align=4)


@instruction(types.void, _floats, _floats, _words, _floats, types.float32, _index, _index)
def update(builder: Any, w: Any, x: Any, at: Any, rates: Any, keep: Any, start: Any, stop: Any) -> None:
    """w[k] <- keep * w[k] + the sum over the steps of rates * x."""
    neighbours = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
    halves = [0, 1, 2, 3, 12, 13, 14, 15], [4, 5, 6, 7, 8, 9, 10, 11]
    by_step, kept = _load(builder, rates, start.type(0)), _splat(builder, keep)
    with cgutils.for_range_slice(builder, start, stop, start.type(STEPS)) as (first, _):
        weights = (builder.add(first, first.type(place)) for place in range(STEPS))
        rows = [builder.fmul(_inputs(builder, x, at, weight), by_step) for weight in weights]
        for fold in neighbours, neighbours, halves:  # Eight rows become the one row of their totals.
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [builder.fadd(*(shuffle(builder, *pair, lanes) for lanes in fold)) for pair in pairs]
        new = _fma(builder, _load(builder, w, first), kept, rows[0])
        builder.store(new, pointer(builder, w, first, _OCTET), align=4)
