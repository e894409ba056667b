"""A vector of float32 for numba, which cannot keep a block of sums in registers by itself.

A `Vector` is two of the processor's registers wide, so five of them fill both multiply-add units.
Instructions take offsets into flat arrays and check no bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

from regrow.ops.kernels.compiler import Array, helper, inlined

REGISTER = 16 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 8
LANES = 2 * REGISTER
Vector = Any

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable from kernels. An array arrives as a pointer to its data."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            unpacked = [
                context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            emitted = emit(builder, *unpacked)
            return context.get_dummy_value() if result is types.void else emitted

        typed = result(*parameters), generate
        # Numba reads the number of arguments from the typing function's own signature.
        by_count = {
            1: lambda _, a: typed,
            2: lambda _, a, b: typed,
            3: lambda _, a, b, c: typed,
            5: lambda _, a, b, c, d, e: typed,
            6: lambda _, a, b, c, d, e, f: typed,
            7: lambda _, a, b, c, d, e, f, g: typed,
        }
        by_count[len(parameters)].__name__ = emit.__name__
        return intrinsic(by_count[len(parameters)])

    return define


_array = types.float32[::1]
_shorts = types.uint16[::1]
_words = types.uint32[::1]
_index = types.int64


def pointer(builder: Any, data: Any, offset: Any, kind: Any = _FLOATS) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), kind.as_pointer())


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes)))


@instruction(_vector, _array, _index)
def load(builder: Any, data: Any, offset: Any) -> Any:
    return builder.load(pointer(builder, data, offset), align=4)


@instruction(types.void, _array, _index, _vector)
def store(builder: Any, data: Any, offset: Any, value: Any) -> None:
    builder.store(value, pointer(builder, data, offset), align=4)


@instruction(types.void, _array, _index, _vector)
def store_first_register(builder: Any, data: Any, offset: Any, value: Any) -> None:
    first = shuffle(builder, value, value, range(REGISTER))
    builder.store(first, pointer(builder, data, offset, first.type), align=4)


def _prefetch(builder: Any, data: Any, offset: Any) -> None:
    address = pointer(builder, data, offset, ir.IntType(8))
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(3), _INT(1))


prefetch, prefetch_words = (instruction(types.void, kind, _index)(_prefetch) for kind in (_array, _words))


@instruction(_vector, types.float32)
def splat(builder: Any, value: Any) -> Any:
    single = builder.insert_element(_FLOATS(ir.Undefined), value, _INT(0))
    return shuffle(builder, single, single, [0] * LANES)


@instruction(types.float32, _array, _index)
def element(builder: Any, data: Any, offset: Any) -> Any:
    """`data[offset]` without the test for a negative index."""
    return builder.load(builder.gep(data, [offset]))


@instruction(_vector, _shorts, _index)
def load_shorts(builder: Any, data: Any, offset: Any) -> Any:
    shorts = builder.load(pointer(builder, data, offset, ir.VectorType(ir.IntType(16), LANES)), align=2)
    return builder.uitofp(shorts, _FLOATS)


@instruction(_vector, _words, _index)
def load_high_halves(builder: Any, data: Any, offset: Any) -> Any:
    words = builder.load(pointer(builder, data, offset, _INTS), align=4)
    return builder.sitofp(builder.lshr(words, _INTS([16] * LANES)), _FLOATS)


@instruction(_index, _words, _index, _index)
def half(builder: Any, data: Any, offset: Any, which: Any) -> Any:
    halves = pointer(builder, data, offset, ir.IntType(16))
    return builder.zext(builder.load(builder.gep(halves, [which])), offset.type)


@instruction(_vector, _vector, _vector, _vector)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


@instruction(_vector, _vector, _vector)
def first_registers(builder: Any, a: Any, b: Any) -> Any:
    """The first register of each. It costs nothing, so two sums of half a Vector can share one."""
    return shuffle(builder, a, b, [*range(REGISTER), *range(LANES, LANES + REGISTER)])


@instruction(_vector, _vector)
def swap_registers(builder: Any, value: Any) -> Any:
    return shuffle(builder, value, value, [*range(REGISTER, LANES), *range(REGISTER)])


@instruction(_index, _vector)
def nonzero_lanes(builder: Any, value: Any) -> Any:
    """A bit for each lane that is not 0."""
    lanes = builder.bitcast(builder.fcmp_unordered("!=", value, _FLOATS(None)), ir.IntType(LANES))
    return builder.zext(lanes, ir.IntType(64))


@instruction(_index, _index)
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, ir.IntType(1)(1))


@instruction(_vector, _vector)
def magnitude(builder: Any, value: Any) -> Any:
    return call(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, value)


@instruction(_vector, _vector)
def sqrt(builder: Any, value: Any) -> Any:
    return call(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, value)


@instruction(_vector, _vector, _vector)
def at_least(builder: Any, value: Any, floor: Any) -> Any:
    """Keeps a NaN in `value`, so that divergence stays visible."""
    return builder.select(builder.fcmp_ordered("<", value, floor), floor, value)


@instruction(_vector, _vector, _vector)
def at_most(builder: Any, value: Any, ceiling: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", value, ceiling), ceiling, value)


@instruction(_vector, _vector, _vector)
def where_positive(builder: Any, gate: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", gate, _FLOATS(None)), value, _FLOATS(None))


@instruction(types.boolean, _vector, _vector)
def all_below(builder: Any, value: Any, ceiling: Any) -> Any:
    lanes = builder.bitcast(builder.fcmp_ordered("<", value, ceiling), ir.IntType(LANES))
    return builder.icmp_signed("==", lanes, lanes.type(-1))


@instruction(types.float32, _vector)
def total(builder: Any, value: Any) -> Any:
    while (half := value.type.count // 2) > 0:
        low, high = (shuffle(builder, value, value, range(at, at + half)) for at in (0, half))
        value = builder.fadd(low, high)
    return builder.extract_element(value, _INT(0))


@instruction(_vector, _vector)
def _low_bits_as_exponent(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(value, _INTS), _INTS([23] * LANES)), _FLOATS)


@instruction(types.void, _array, _index, _array, _index, _index)
def transpose(builder: Any, out: Any, out_at: Any, source: Any, source_at: Any, stride: Any) -> None:
    """Moves a square of side REGISTER: `out[out_at + j * LANES + i] = source[source_at + i * stride + j]`."""
    quad, kind = ir.VectorType(ir.FloatType(), 4), ir.VectorType(ir.FloatType(), REGISTER)

    def gather(row: int, column: int) -> Any:
        """Four columns of every fourth row. Loads do the moves between quads, which are slow as shuffles."""
        starts = [builder.add(source_at, builder.mul(stride, stride.type(i))) for i in range(row, REGISTER, 4)]
        parts = [
            builder.load(pointer(builder, source, builder.add(at, at.type(column)), quad), align=4) for at in starts
        ]
        while len(parts) > 1:
            parts = [
                shuffle(builder, a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        return parts[0]

    zips = [[i - i % 4 + at + i % 4 // 2 + i % 2 * REGISTER for i in range(REGISTER)] for at in (0, 2)]
    for column in range(0, REGISTER, 4):
        four = [gather(row, column) for row in range(4)]
        for _ in range(2):
            four = [shuffle(builder, four[i], four[i + 2], lanes) for i in range(2) for lanes in zips]
        for j, value in enumerate(four, column):
            builder.store(value, pointer(builder, out, builder.add(out_at, out_at.type(j * LANES)), kind), align=4)


def _binary(python: Any, name: str) -> None:
    emit = instruction(_vector, _vector, _vector)(lambda builder, a, b: getattr(builder, name)(a, b))
    overload(python, jit_options={"forceinline": True})(
        lambda a, b: (lambda a, b: emit(a, b)) if a == b == _vector else None
    )


_binary(operator.add, "fadd")
_binary(operator.sub, "fsub")
_binary(operator.mul, "fmul")
_binary(operator.truediv, "fdiv")


@inlined
def sigmoid(x: Vector) -> Vector:
    """1 / (1 + 2^t) to float32 accuracy: 2^round(t) from the exponent bits, the rest by its series."""
    t = at_most(at_least(x * splat(-1.4426950408889634), splat(-120.0)), splat(120.0))
    shift = splat(1.5 * 2.0**23 + 127)  # Adding it leaves round(t) + 127 in the low bits.
    rounded = t + shift
    r = t - (rounded - shift)
    series = fma(r, splat(1.5403530393381608e-4), splat(1.3333558146428443e-3))  # ln(2)^n / n!
    series = fma(r, series, splat(9.618129107628477e-3))
    series = fma(r, series, splat(5.550410866482158e-2))
    series = fma(r, series, splat(0.2402265069591007))
    series = fma(r, series, splat(0.6931471805599453))
    series = fma(r, series, splat(1.0))
    return splat(1.0) / fma(series, _low_bits_as_exponent(rounded), splat(1.0))


@helper
def zeros(count: int) -> Array:
    """Float32 zeros that start on a cache line."""
    memory = np.zeros(count + 16, np.float32)
    skip = (16 - (np.int64(memory.ctypes.data) // 4) % 16) % 16
    return memory[skip : skip + count]
