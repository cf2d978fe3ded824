"""Functions of the vectors in `vectors.py`, for compiled code.

A vector has LANES lanes, which hold BYTES bytes, unless it comes from a function with "eight" in its name. Three
functions name x86 instructions, because LLVM does not find them by itself; their portable forms give the same bits.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastload.jit import intrinsic
from fastload.loader.native import vectors
from fastload.loader.native.memory import at, typed
from fastload.loader.native.vectors import FLOATS, I8, I16, I32, I64, INTS, SUMS, choice, operands, shuffle, splat

LANES, BYTES = vectors.LANES, 4 * vectors.LANES
minimum, maximum = vectors.minimum, vectors.maximum
_IS_X86 = "+avx2" in vectors.CPU_FEATURES
_X86_NAMES = {
    ("multiply_add", 8): "avx2.pmadd.wd",
    ("multiply_add", 16): "avx512.pmaddw.d.512",
    ("pack_ints", 8): "avx2.packssdw",
    ("pack_ints", 16): "avx512.packssdw.512",
    ("pack_shorts", 8): "avx2.packuswb",
    ("pack_shorts", 16): "avx512.packuswb.512",
}


def _row_at(builder: Any, start: Any, pitch: Any, row: int, kind: Any) -> Any:
    return at(builder, builder.add(start, builder.mul(pitch, pitch.type(row))), kind)


def _size(value: Any) -> int:
    """Gives the size of a vector of integers, in bytes."""
    return value.type.count * value.type.element.width // 8


def _viewed(builder: Any, value: Any, element: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(element, 8 * _size(value) // element.width))


def _filled(kind: Any, number: int) -> Any:
    return ir.Constant(kind, [number] * kind.count)


def _x86(builder: Any, name: str, element: Any, *values: Any) -> Any:
    """The result is as long as each operand, and has that element."""
    size = _size(values[0])
    prototype = ir.FunctionType(ir.VectorType(element, 8 * size // element.width), [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, prototype, f"llvm.x86.{_X86_NAMES[name, size // 4]}")
    return builder.call(function, values)


def _clamped(builder: Any, ints: Any, lowest: int, highest: int) -> Any:
    for symbol, bound in ((">", lowest), ("<", highest)):
        ints = choice(symbol)[0](builder, ints, _filled(ints.type, bound))
    return ints


def _interleave(builder: Any, first: Any, second: Any, unit_bytes: int) -> list[Any]:
    """Units of the two in turn, within each part of 16 bytes: from the parts' low halves, then from their high ones."""
    first, second = (_viewed(builder, value, ir.IntType(8 * unit_bytes)) for value in (first, second))
    count, per_part = first.type.count, 16 // unit_bytes
    low = [
        part + unit + side for part in range(0, count, per_part) for unit in range(per_part // 2) for side in (0, count)
    ]
    return [shuffle(builder, first, second, [element + half for element in low]) for half in (0, per_part // 2)]


def _loading(vector: Any) -> Any:
    return typed(vector(types.int64), lambda b, address: b.load(at(b, address, vector.llvm), align=1))


@intrinsic
def load(_: Any, address: Any) -> Any:
    return _loading(INTS[LANES])


@intrinsic
def load_eight(_: Any, address: Any) -> Any:
    return _loading(INTS[8])


@intrinsic
def load_floats(_: Any, address: Any) -> Any:
    return _loading(FLOATS[LANES])


@intrinsic
def load_widened(_: Any, address: Any) -> Any:
    """One byte to each element."""
    few, ints = ir.VectorType(I8, LANES), INTS[LANES]
    return typed(ints(types.int64), lambda b, address: b.zext(b.load(at(b, address, few), align=1), ints.llvm))


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        builder.store(value, at(builder, address, value.type), align=1)

    return typed(types.void(types.int64, vector), emit)


@intrinsic
def stream(_: Any, address: Any, vector: Any) -> Any:
    """A store that bypasses the caches. The address must be a multiple of BYTES."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        instruction = builder.store(value, at(builder, address, value.type), align=BYTES)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return typed(types.void(types.int64, vector), emit)


@intrinsic
def element_numbers(_: Any) -> Any:
    return typed(INTS[LANES](), lambda _: ir.Constant(INTS[LANES].llvm, list(range(LANES))))


@intrinsic
def eight_numbers(_: Any) -> Any:
    return typed(INTS[8](), lambda _: ir.Constant(INTS[8].llvm, list(range(8))))


@intrinsic
def filled_sums(_: Any, like: Any, value: Any) -> Any:
    """Makes Sums of one value, with as many lanes as the vector `like`."""
    return typed(SUMS[like.lanes](like, types.int32), lambda builder, _, value: splat(builder, value, 4 * like.lanes))


@intrinsic
def to_floats(_: Any, ints: Any) -> Any:
    return typed(FLOATS[ints.lanes](ints), lambda builder, value: builder.sitofp(value, FLOATS[ints.lanes].llvm))


@intrinsic
def to_ints(_: Any, floats: Any) -> Any:
    """Rounds towards zero."""
    return typed(INTS[floats.lanes](floats), lambda builder, value: builder.fptosi(value, INTS[floats.lanes].llvm))


@intrinsic
def as_floats(_: Any, ints: Any) -> Any:
    """The same bits, read as floats."""
    return typed(FLOATS[ints.lanes](ints), lambda builder, value: builder.bitcast(value, FLOATS[ints.lanes].llvm))


@intrinsic
def magnitude(_: Any, floats: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        ints = INTS[floats.lanes].llvm
        return builder.bitcast(builder.and_(builder.bitcast(value, ints), _filled(ints, 0x7FFFFFFF)), floats.llvm)

    return typed(floats(floats), emit)


@intrinsic
def where(_: Any, flags: Any, chosen: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], *operands(context, builder, chosen, signature.args[1:], values[1:]))

    return chosen(flags, chosen, otherwise), generate


@intrinsic
def weighted_pair(_: Any, first: Any, second: Any, weights: Any) -> Any:
    """first × low + second × high for each byte. `weights` holds low and high as two int16 in one int32."""
    lanes, sums = first.lanes, SUMS[first.lanes]

    def emit(builder: Any, first: Any, second: Any, weights: Any) -> Any:
        if not _IS_X86:
            products = []
            for pixels, weight in ((first, weights), (second, builder.ashr(weights, I32(16)))):
                factors = builder.sext(splat(builder, builder.trunc(weight, I16), 4 * lanes), sums.llvm)
                products.append(builder.mul(builder.zext(_viewed(builder, pixels, I8), sums.llvm), factors))
            return builder.add(*products)
        factors = _viewed(builder, splat(builder, weights, lanes), I16)
        quarters = [
            _x86(builder, "multiply_add", I32, _viewed(builder, shorts, I16), factors)
            for pairs in _interleave(builder, first, second, 1)
            for shorts in _interleave(builder, pairs, ir.Constant(pairs.type, None), 1)
        ]
        halves = [shuffle(builder, quarters[start], quarters[start + 1], range(2 * lanes)) for start in (0, 2)]
        return shuffle(builder, halves[0], halves[1], range(4 * lanes))

    return typed(sums(first, first, types.int32), emit)


@intrinsic
def narrow(_: Any, sums: Any) -> Any:
    """Bytes, each clamped to 0–255."""
    lanes = sums.lanes

    def emit(builder: Any, value: Any) -> Any:
        if not _IS_X86:
            return _viewed(builder, builder.trunc(_clamped(builder, value, 0, 255), ir.VectorType(I8, 4 * lanes)), I32)
        quarters = [shuffle(builder, value, value, range(lanes * part, lanes * (part + 1))) for part in range(4)]
        halves = [_x86(builder, "pack_ints", I16, *quarters[start : start + 2]) for start in (0, 2)]
        return _viewed(builder, _x86(builder, "pack_shorts", I8, *halves), I32)

    return typed(INTS[lanes](sums), emit)


@intrinsic
def multiply_shorts(_: Any, first: Any, second: Any) -> Any:
    """Each element holds two int16. Products wrap around."""

    def emit(builder: Any, *values: Any) -> Any:
        return _viewed(builder, builder.mul(*(_viewed(builder, value, I16) for value in values)), I32)

    return typed(first(first, first), emit)


@intrinsic
def weighted_shorts(_: Any, pairs: Any, weights: Any) -> Any:
    """Each element of `pairs` holds two int16, and so does `weights`. The result is the sum of their two products."""
    count = 2 * pairs.lanes

    def emit(builder: Any, value: Any, weights: Any) -> Any:
        shorts = [_viewed(builder, vector, I16) for vector in (value, splat(builder, weights, pairs.lanes))]
        if _IS_X86:
            return _x86(builder, "multiply_add", I32, *shorts)
        products = builder.mul(*(builder.sext(vector, ir.VectorType(I32, count)) for vector in shorts))
        return builder.add(*(shuffle(builder, products, products, range(first, count, 2)) for first in (0, 1)))

    return typed(pairs(pairs, types.int32), emit)


def _narrowing_store(ints: Any, element: Any, lowest: int, highest: int) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        narrowed = builder.trunc(_clamped(builder, value, lowest, highest), ir.VectorType(element, ints.lanes))
        builder.store(narrowed, at(builder, address, narrowed.type), align=1)

    return typed(types.void(types.int64, ints), emit)


@intrinsic
def store_as_shorts(_: Any, address: Any, ints: Any) -> Any:
    """Each element is clamped to an int16."""
    return _narrowing_store(ints, I16, -(2**15), 2**15 - 1)


@intrinsic
def store_as_bytes(_: Any, address: Any, ints: Any) -> Any:
    """Each element is clamped to 0–255."""
    return _narrowing_store(ints, I8, 0, 255)


@intrinsic
def store_interleaved(_: Any, address: Any, parts: Any) -> Any:
    """The bytes of a tuple of two or three vectors in turn: the first byte of each, then the second, and so on."""
    count = len(parts)

    def emit(builder: Any, address: Any, values: Any) -> None:
        four = [_viewed(builder, builder.extract_value(values, part % count), I8) for part in range(4)]
        front, back = (shuffle(builder, four[first], four[first + 1], range(2 * BYTES)) for first in (0, 2))
        mixed = shuffle(builder, front, back, [BYTES * part + byte for byte in range(BYTES) for part in range(count)])
        builder.store(mixed, at(builder, address, mixed.type), align=1)

    return typed(types.void(types.int64, parts), emit)


@intrinsic
def bytes_before_255(_: Any, ints: Any) -> Any:
    """The place of the first byte that is 255, or the number of bytes if none is."""

    def emit(builder: Any, value: Any) -> Any:
        value = _viewed(builder, value, I8)
        flags = builder.bitcast(builder.icmp_unsigned("==", value, _filled(value.type, 255)), ir.IntType(_size(value)))
        return builder.zext(builder.cttz(flags, ir.IntType(1)(0)), I64)

    return typed(types.int64(ints), emit)


@intrinsic
def gather(_: Any, address: Any, offsets: Any) -> Any:
    """For each element, the four bytes at `address` + its offset."""

    def emit(builder: Any, address: Any, value: Any) -> Any:
        result = ir.Constant(offsets.llvm, None)
        for element in map(I32, range(offsets.lanes)):
            place = builder.add(address, builder.sext(builder.extract_element(value, element), I64))
            result = builder.insert_element(result, builder.load(at(builder, place, I32), align=1), element)
        return result

    return typed(offsets(types.int64, offsets), emit)


@intrinsic
def transpose_tile(_: Any, target: Any, target_pitch: Any, source: Any, source_pitch: Any) -> Any:
    """32 rows of 16 bytes become 16 rows of 32 bytes, stored from the first row to the last."""

    def emit(builder: Any, target: Any, target_pitch: Any, source: Any, source_pitch: Any) -> None:
        def half(row: int) -> Any:
            return builder.load(_row_at(builder, source, source_pitch, row, ir.VectorType(I8, 16)), align=1)

        # Interleaving neighbours four times, in ever larger units, transposes rows whose numbers are bit-reversed.
        rows = [shuffle(builder, half(row), half(row + 16), range(32)) for row in range(16)]
        for unit_bytes in (1, 2, 4, 8):
            pairs = [_interleave(builder, rows[row], rows[row + 1], unit_bytes) for row in range(0, 16, 2)]
            rows = [low for low, _ in pairs] + [high for _, high in pairs]
        for row in range(16):
            value = rows[int(f"{row:04b}"[::-1], 2)]
            builder.store(value, _row_at(builder, target, target_pitch, row, value.type), align=1)

    return typed(types.void(*[types.int64] * 4), emit)


@intrinsic
def transpose_floats(_: Any, target: Any, target_pitch: Any, source: Any, source_pitch: Any) -> Any:
    """LANES rows of LANES floats, stored from the first row to the last."""

    def emit(builder: Any, target: Any, target_pitch: Any, source: Any, source_pitch: Any) -> None:
        floats, half = FLOATS[LANES].llvm, LANES // 2
        rows = [builder.load(_row_at(builder, source, source_pitch, row, floats), align=1) for row in range(LANES)]
        # Each round riffles the upper half of the rows into the lower. log2(LANES) of them transpose.
        riffle = [lane + side for lane in range(LANES) for side in (0, LANES)]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [shuffle(builder, *pair, part) for pair in pairs for part in (riffle[:LANES], riffle[LANES:])]
        for row, value in enumerate(rows):
            builder.store(value, _row_at(builder, target, target_pitch, row, floats), align=1)

    return typed(types.void(*[types.int64] * 4), emit)
