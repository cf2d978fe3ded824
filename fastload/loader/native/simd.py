"""Explicit vectors for numba kernels, as portable LLVM vector types.

    Ints    8 × int32; also the container of 32 bytes
    Floats  8 × float32
    Sums    32 × int32, one per byte of an Ints, in an order that only `weighted_pair` and `narrow` know

Operators work element by element, and a scalar operand stands for all elements. Three functions name AVX2 instructions,
because LLVM does not find them by itself; their portable forms give the same bits.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from fastload.jit import intrinsic

_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_BYTES, _SHORTS = ir.VectorType(_I8, 32), ir.VectorType(_I16, 16)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, scalar: Any, element: Any, elements: int) -> None:
        self.scalar, self.llvm = scalar, ir.VectorType(element, elements)
        super().__init__(name)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


INTS = Vector("Ints", types.int32, _I32, 8)
FLOATS = Vector("Floats", types.float32, ir.FloatType(), 8)
SUMS = Vector("Sums", types.int32, _I32, 32)
_FLAGS = Vector("Flags", types.boolean, ir.IntType(1), 8)


def _shuffle(builder: Any, first: Any, second: Any, elements: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(elements)), list(elements)))


def _splat(builder: Any, scalar: Any, elements: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _I32(0))
    return _shuffle(builder, single, single, [0] * elements)


def _operands(context: Any, builder: Any, vector: Vector, kinds: Any, values: Any) -> list[Any]:
    return [
        value
        if isinstance(kind, Vector)
        else _splat(builder, context.cast(builder, value, kind, vector.scalar), vector.llvm.count)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define(function: Any, on_ints: Any, on_floats: Any, result: Vector | None = None) -> None:
    """Teaches numba a binary function of vectors. `on_ints` and `on_floats` take a builder and two values."""

    def vector_of(left: Any, right: Any) -> Any:
        return next((kind for kind in (left, right) if isinstance(kind, Vector)), None)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = vector_of(*signature.args)
        emit = on_floats if vector == FLOATS else on_ints
        return emit(builder, *_operands(context, builder, vector, signature.args, values))

    type_callable(function)(lambda _: lambda left, right: vector_of(left, right) and (result or vector_of(left, right)))
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operands)(generate)


def _comparison(symbol: str) -> tuple[Any, Any]:
    return lambda b, x, y: b.icmp_signed(symbol, x, y), lambda b, x, y: b.fcmp_ordered(symbol, x, y)


def _choice(symbol: str) -> list[Any]:
    return [lambda b, x, y, compare=compare: b.select(compare(b, x, y), x, y) for compare in _comparison(symbol)]


def minimum(left: Any, right: Any) -> Any:
    """Element by element. Compiled code only."""


def maximum(left: Any, right: Any) -> Any:
    """Element by element. Compiled code only."""


_define(operator.add, ir.IRBuilder.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.mul, ir.IRBuilder.fmul)
_define(operator.truediv, None, ir.IRBuilder.fdiv)
_define(operator.and_, ir.IRBuilder.and_, None)
_define(operator.or_, ir.IRBuilder.or_, None)
_define(operator.lshift, ir.IRBuilder.shl, None)
_define(operator.rshift, ir.IRBuilder.ashr, None)
_define(operator.lt, *_comparison("<"), _FLAGS)
_define(operator.eq, *_comparison("=="), _FLAGS)
_define(minimum, *_choice("<"))
_define(maximum, *_choice(">"))


def _typed(signature: Any, emit: Callable[..., Any]) -> Any:
    """What an intrinsic returns, for `emit(builder, *values)`."""
    return signature, lambda context, builder, _, values: emit(builder, *values)


def _at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _has_avx2(context: Any) -> bool:
    return "+avx2" in context.codegen().magic_tuple()[2]


def _avx2(builder: Any, name: str, result: Any, *values: Any) -> Any:
    prototype = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, f"llvm.x86.avx2.{name}"), values)


def _interleave(builder: Any, first: Any, second: Any, unit_bytes: int) -> list[Any]:
    """Units of the two in turn, within each 16-byte half: from the halves' low parts, then from their high parts."""
    count = 32 // unit_bytes
    first, second = (builder.bitcast(v, ir.VectorType(ir.IntType(8 * unit_bytes), count)) for v in (first, second))
    low = [half + unit + side for half in (0, count // 2) for unit in range(count // 4) for side in (0, count)]
    return [_shuffle(builder, first, second, [element + part for element in low]) for part in (0, count // 4)]


@intrinsic
def load(_: Any, address: Any) -> Any:
    return _typed(INTS(types.int64), lambda b, address: b.load(_at(b, address, INTS.llvm), align=1))


@intrinsic
def load_widened(_: Any, address: Any) -> Any:
    """Eight bytes, one to an element."""
    eight = ir.VectorType(_I8, 8)
    return _typed(INTS(types.int64), lambda b, address: b.zext(b.load(_at(b, address, eight), align=1), INTS.llvm))


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        builder.store(value, _at(builder, address, value.type), align=1)

    return _typed(types.void(types.int64, vector), emit)


@intrinsic
def stream(_: Any, address: Any, vector: Any) -> Any:
    """A store that bypasses the caches. The address must be a multiple of 32."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        instruction = builder.store(value, _at(builder, address, value.type), align=32)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return _typed(types.void(types.int64, vector), emit)


@intrinsic
def element_numbers(_: Any) -> Any:
    return _typed(INTS(), lambda _: ir.Constant(INTS.llvm, list(range(8))))


@intrinsic
def filled_sums(_: Any, value: Any) -> Any:
    return _typed(SUMS(types.int32), lambda builder, value: _splat(builder, value, 32))


@intrinsic
def to_floats(_: Any, ints: Any) -> Any:
    return _typed(FLOATS(INTS), lambda builder, value: builder.sitofp(value, FLOATS.llvm))


@intrinsic
def to_ints(_: Any, floats: Any) -> Any:
    """Rounds towards zero."""
    return _typed(INTS(FLOATS), lambda builder, value: builder.fptosi(value, INTS.llvm))


@intrinsic
def magnitude(_: Any, floats: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        bits = builder.and_(builder.bitcast(value, INTS.llvm), ir.Constant(INTS.llvm, [0x7FFFFFFF] * 8))
        return builder.bitcast(bits, FLOATS.llvm)

    return _typed(FLOATS(FLOATS), emit)


@intrinsic
def where(_: Any, flags: Any, chosen: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], *_operands(context, builder, chosen, signature.args[1:], values[1:]))

    return chosen(_FLAGS, chosen, otherwise), generate


@intrinsic
def weighted_pair(_: Any, first: Any, second: Any, weights: Any) -> Any:
    """first × low + second × high for each of 32 bytes. `weights` holds low and high as two int16 in one int32."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, second, weights = values
        if not _has_avx2(context):
            products = []
            for pixels, weight in ((first, weights), (second, builder.ashr(weights, _I32(16)))):
                factors = builder.sext(_splat(builder, builder.trunc(weight, _I16), 32), SUMS.llvm)
                products.append(builder.mul(builder.zext(builder.bitcast(pixels, _BYTES), SUMS.llvm), factors))
            return builder.add(*products)
        factors = builder.bitcast(_splat(builder, weights, 8), _SHORTS)
        quarters = [
            _avx2(builder, "pmadd.wd", INTS.llvm, builder.bitcast(shorts, _SHORTS), factors)
            for pairs in _interleave(builder, first, second, 1)
            for shorts in _interleave(builder, pairs, ir.Constant(_BYTES, None), 1)
        ]
        halves = [_shuffle(builder, quarters[first], quarters[first + 1], range(16)) for first in (0, 2)]
        return _shuffle(builder, halves[0], halves[1], range(32))

    return SUMS(INTS, INTS, types.int32), generate


@intrinsic
def narrow(_: Any, sums: Any) -> Any:
    """32 bytes, each clamped to 0–255."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        [sums] = values
        if not _has_avx2(context):
            for symbol, bound in ((">", 0), ("<", 255)):
                sums = _choice(symbol)[0](builder, sums, ir.Constant(SUMS.llvm, [bound] * 32))
            return builder.bitcast(builder.trunc(sums, _BYTES), INTS.llvm)
        quarters = [_shuffle(builder, sums, sums, range(start, start + 8)) for start in range(0, 32, 8)]
        halves = [_avx2(builder, "packssdw", _SHORTS, *quarters[start : start + 2]) for start in (0, 2)]
        return builder.bitcast(_avx2(builder, "packuswb", _BYTES, *halves), INTS.llvm)

    return INTS(SUMS), generate


@intrinsic
def multiply_shorts(_: Any, first: Any, second: Any) -> Any:
    """Each holds 16 × int16. Products wrap around."""

    def emit(builder: Any, *values: Any) -> Any:
        return builder.bitcast(builder.mul(*(builder.bitcast(value, _SHORTS) for value in values)), INTS.llvm)

    return _typed(INTS(INTS, INTS), emit)


@intrinsic
def weighted_shorts(_: Any, pairs: Any, weights: Any) -> Any:
    """Each element of `pairs` holds two int16, and so does `weights`. The result is the sum of their two products."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shorts = [builder.bitcast(vector, _SHORTS) for vector in (values[0], _splat(builder, values[1], 8))]
        if _has_avx2(context):
            return _avx2(builder, "pmadd.wd", INTS.llvm, *shorts)
        products = builder.mul(*(builder.sext(vector, ir.VectorType(_I32, 16)) for vector in shorts))
        return builder.add(*(_shuffle(builder, products, products, range(first, 16, 2)) for first in (0, 1)))

    return INTS(INTS, types.int32), generate


def _narrowing_store(element: Any, lowest: int, highest: int) -> Any:
    def emit(builder: Any, address: Any, ints: Any) -> None:
        for symbol, bound in ((">", lowest), ("<", highest)):
            ints = _choice(symbol)[0](builder, ints, ir.Constant(INTS.llvm, [bound] * 8))
        narrowed = builder.trunc(ints, ir.VectorType(element, 8))
        builder.store(narrowed, _at(builder, address, narrowed.type), align=1)

    return _typed(types.void(types.int64, INTS), emit)


@intrinsic
def store_as_shorts(_: Any, address: Any, ints: Any) -> Any:
    """Eight int16, each clamped."""
    return _narrowing_store(_I16, -(2**15), 2**15 - 1)


@intrinsic
def store_as_bytes(_: Any, address: Any, ints: Any) -> Any:
    """Eight bytes, each clamped to 0–255."""
    return _narrowing_store(_I8, 0, 255)


@intrinsic
def store_interleaved(_: Any, address: Any, vectors: Any) -> Any:
    """The bytes of a tuple of two or three vectors in turn: the first byte of each, then the second, and so on."""

    def emit(builder: Any, address: Any, values: Any) -> None:
        count = len(vectors)
        parts = [builder.bitcast(builder.extract_value(values, part % count), _BYTES) for part in range(4)]
        halves = [_shuffle(builder, parts[first], parts[first + 1], range(64)) for first in (0, 2)]
        mixed = _shuffle(
            builder, halves[0], halves[1], [32 * part + byte for byte in range(32) for part in range(count)]
        )
        builder.store(mixed, _at(builder, address, mixed.type), align=1)

    return _typed(types.void(types.int64, vectors), emit)


@intrinsic
def bytes_before_255(_: Any, ints: Any) -> Any:
    """The place of the first of the 32 bytes that is 255, or 32 if none is."""

    def emit(builder: Any, value: Any) -> Any:
        flags = builder.icmp_unsigned("==", builder.bitcast(value, _BYTES), ir.Constant(_BYTES, [255] * 32))
        return builder.zext(builder.cttz(builder.bitcast(flags, _I32), ir.IntType(1)(0)), ir.IntType(64))

    return _typed(types.int64(INTS), emit)


@intrinsic
def gather(_: Any, address: Any, offsets: Any) -> Any:
    """For each element, the four bytes at `address` + its offset."""

    def emit(builder: Any, address: Any, offsets: Any) -> Any:
        result = ir.Constant(INTS.llvm, None)
        for element in map(_I32, range(8)):
            offset = builder.sext(builder.extract_element(offsets, element), address.type)
            value = builder.load(_at(builder, builder.add(address, offset), _I32), align=1)
            result = builder.insert_element(result, value, element)
        return result

    return _typed(INTS(types.int64, INTS), emit)


@intrinsic
def as_floats(_: Any, ints: Any) -> Any:
    """The same bits, read as floats."""
    return _typed(FLOATS(INTS), lambda builder, value: builder.bitcast(value, FLOATS.llvm))


@intrinsic
def transpose_tile(_: Any, target: Any, target_pitch: Any, source: Any, source_pitch: Any) -> Any:
    """32 rows of 16 bytes become 16 rows of 32 bytes, stored from the first row to the last."""

    def emit(builder: Any, target: Any, target_pitch: Any, source: Any, source_pitch: Any) -> None:
        def row_at(start: Any, pitch: Any, row: int, kind: Any) -> Any:
            return _at(builder, builder.add(start, builder.mul(pitch, pitch.type(row))), kind)

        def half(row: int) -> Any:
            return builder.load(row_at(source, source_pitch, row, ir.VectorType(_I8, 16)), align=1)

        # Interleaving neighbours four times, in ever larger units, transposes rows whose numbers are bit-reversed.
        rows = [_shuffle(builder, half(row), half(row + 16), range(32)) for row in range(16)]
        for unit_bytes in (1, 2, 4, 8):
            pairs = [_interleave(builder, rows[row], rows[row + 1], unit_bytes) for row in range(0, 16, 2)]
            rows = [low for low, _ in pairs] + [high for _, high in pairs]
        for row in range(16):
            value = rows[int(f"{row:04b}"[::-1], 2)]
            builder.store(value, row_at(target, target_pitch, row, value.type), align=1)

    return _typed(types.void(*[types.int64] * 4), emit)
