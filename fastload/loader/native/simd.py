"""Functions of the vectors in `vectors.py`, for compiled code.

A register has LANES lanes, which hold BYTES bytes, unless it comes from a function with "eight" in its name.
"""

from typing import Any

from llvmlite import ir
from numba import types

from fastload.jit import intrinsic
from fastload.loader.native import instructions, vectors
from fastload.loader.native.instructions import clamped_to, filled, interleave, joined, size_of, viewed
from fastload.loader.native.memory import at, typed
from fastload.loader.native.vectors import FLOATS, I8, I32, I64, INTS, SHORTS, Vector, operands, shuffle, splat

LANES, BYTES = vectors.LANES, 4 * vectors.LANES
minimum, maximum = vectors.minimum, vectors.maximum


def _row_at(builder: Any, start: Any, pitch: Any, row: int, kind: Any) -> Any:
    return at(builder, builder.add(start, builder.mul(pitch, pitch.type(row))), kind)


def _riffled(builder: Any, rows: list[Any]) -> list[Any]:
    """The first element of each row, then the second of each, and so on, in as many vectors as there were rows."""
    count, half = rows[0].type.count, len(rows) // 2
    riffle = [element + side for element in range(count) for side in (0, count)]
    for _ in range(half.bit_length()):  # Each round riffles the upper half of the rows into the lower.
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [shuffle(builder, *pair, part) for pair in pairs for part in (riffle[:count], riffle[count:])]
    return rows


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
    return _loading(FLOATS)


@intrinsic
def load_shorts(_: Any, address: Any) -> Any:
    return _loading(SHORTS)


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
    """Makes an int32 of that value for each byte of the vector `like`."""
    sums = Vector(types.int32, like.lanes, 4)
    return typed(sums(like, types.int32), lambda builder, _, value: splat(builder, value, sums.llvm.count))


@intrinsic
def to_floats(_: Any, ints: Any) -> Any:
    floats = ints.of(types.float32)
    return typed(floats(ints), lambda builder, value: builder.sitofp(value, floats.llvm))


@intrinsic
def to_ints(_: Any, floats: Any) -> Any:
    """Rounds towards zero."""
    ints = floats.of(types.int32)
    return typed(ints(floats), lambda builder, value: builder.fptosi(value, ints.llvm))


@intrinsic
def to_shorts(_: Any, ints: Any) -> Any:
    """Takes Ints that came from widening, and clamps each element."""
    return typed(ints.of(types.int16)(ints), lambda builder, value: instructions.narrowed(builder, value, ints.lanes))


@intrinsic
def as_floats(_: Any, ints: Any) -> Any:
    """The same bits, read as floats."""
    floats = ints.of(types.float32)
    return typed(floats(ints), lambda builder, value: builder.bitcast(value, floats.llvm))


@intrinsic
def magnitude(_: Any, floats: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        ints = floats.of(types.int32).llvm
        return builder.bitcast(builder.and_(builder.bitcast(value, ints), filled(ints, 0x7FFFFFFF)), floats.llvm)

    return typed(floats(floats), emit)


@intrinsic
def where(_: Any, flags: Any, chosen: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], *operands(context, builder, chosen, signature.args[1:], values[1:]))

    return chosen(flags, chosen, otherwise), generate


@intrinsic
def widen(_: Any, vector: Any) -> Any:
    """The bytes of Ints become Shorts, and Shorts become Ints. Both are taken as unsigned."""
    is_shorts = vector.scalar == types.int16
    result = vector.of(types.int32) if is_shorts else Vector(types.int16, vector.lanes, 4)
    return typed(
        result(vector), lambda b, x: instructions.widened(b, x if is_shorts else viewed(b, x, I8), vector.lanes)
    )


@intrinsic
def narrow(_: Any, vector: Any) -> Any:
    """Takes Shorts or Ints that came from bytes, and gives bytes again, each clamped to 0–255."""

    def emit(builder: Any, value: Any) -> Any:
        while value.type.element != I8:
            value = instructions.narrowed(builder, value, vector.lanes)
        return viewed(builder, value, I32)

    return typed(INTS[vector.lanes](vector), emit)


@intrinsic
def weighted_pair(_: Any, first: Any, second: Any, weights: Any) -> Any:
    """first × low + second × high as Ints, for each byte or short. `weights` holds low and high as two int16."""

    def emit(builder: Any, *values: Any) -> Any:
        if first.scalar == types.int16:
            return instructions.weighted_sum(builder, values[0], values[1], values[2], first.lanes)
        pair = viewed(builder, values[0], I8), viewed(builder, values[1], I8)
        return instructions.weighted_sum_of_bytes(builder, *pair, values[2], first.lanes)

    sums = first.of(types.int32) if first.scalar == types.int16 else Vector(types.int32, first.lanes, 4)
    return typed(sums(first, first, types.int32), emit)


@intrinsic
def lightly_weighted_pair(_: Any, first: Any, second: Any, weights: Any) -> Any:
    """first × low + second × high for each byte, which must fit Shorts. `weights` holds low and high as two int8."""

    def emit(builder: Any, *values: Any) -> Any:
        pair = viewed(builder, values[0], I8), viewed(builder, values[1], I8)
        return instructions.weighted_sum(builder, *pair, values[2], first.lanes)

    return typed(Vector(types.int16, first.lanes, 4)(first, first, types.int16), emit)


def _high_product(shorts: Any, factor: Any, is_signed: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, second = operands(context, builder, shorts, signature.args, values)
        return instructions.high_product(builder, first, second, shorts.lanes, is_signed)

    return shorts(shorts, factor), generate


@intrinsic
def high_product(_: Any, shorts: Any, factor: Any) -> Any:
    """shorts × factor >> 16."""
    return _high_product(shorts, factor, is_signed=True)


@intrinsic
def unsigned_high_product(_: Any, shorts: Any, factor: Any) -> Any:
    """shorts × factor >> 16, where both run from 0 to 65535."""
    return _high_product(shorts, factor, is_signed=False)


@intrinsic
def store_as_bytes(_: Any, address: Any, vector: Any) -> Any:
    """Each element is clamped to 0–255."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        value = clamped_to(builder, value, 8)
        builder.store(value, at(builder, address, value.type), align=1)

    return typed(types.void(types.int64, vector), emit)


@intrinsic
def store_columns(_: Any, address: Any, source: Any, count: Any) -> Any:
    """Of `count` Shorts at `source`, stores the first element of each as a clamped byte, then the second, and so on.

    `count` is the literal 2, 4 or 8.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(builder: Any, address: Any, source: Any, _: Any) -> None:
        places = (_row_at(builder, source, I64(BYTES), row, SHORTS.llvm) for row in range(count.literal_value))
        rows = [builder.load(place, align=1) for place in places]
        pairs = [instructions.byte_pairs(builder, rows[row], rows[row + 1], LANES) for row in range(0, len(rows), 2)]
        for row, value in enumerate(_riffled(builder, pairs)):
            builder.store(value, _row_at(builder, address, I64(BYTES), row, value.type), align=1)

    return typed(types.void(types.int64, types.int64, count), emit)


@intrinsic
def store_interleaved(_: Any, address: Any, parts: Any) -> Any:
    """The bytes of a tuple of two or three vectors in turn: the first byte of each, then the second, and so on."""
    count = len(parts)

    def emit(builder: Any, address: Any, values: Any) -> None:
        four = joined(builder, [viewed(builder, builder.extract_value(values, part % count), I8) for part in range(4)])
        mixed = shuffle(builder, four, four, [BYTES * part + byte for byte in range(BYTES) for part in range(count)])
        builder.store(mixed, at(builder, address, mixed.type), align=1)

    return typed(types.void(types.int64, parts), emit)


@intrinsic
def bytes_before_255(_: Any, ints: Any) -> Any:
    """The place of the first byte that is 255, or the number of bytes if none is."""

    def emit(builder: Any, value: Any) -> Any:
        value = viewed(builder, value, I8)
        flags = builder.bitcast(builder.icmp_unsigned("==", value, filled(value.type, 255)), ir.IntType(size_of(value)))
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
            pairs = [interleave(builder, rows[row], rows[row + 1], unit_bytes) for row in range(0, 16, 2)]
            rows = [low for low, _ in pairs] + [high for _, high in pairs]
        for row in range(16):
            value = rows[int(f"{row:04b}"[::-1], 2)]
            builder.store(value, _row_at(builder, target, target_pitch, row, value.type), align=1)

    return typed(types.void(*[types.int64] * 4), emit)


@intrinsic
def transpose_floats(_: Any, target: Any, target_pitch: Any, source: Any, source_pitch: Any) -> Any:
    """LANES rows of LANES floats, stored from the first row to the last."""

    def emit(builder: Any, target: Any, target_pitch: Any, source: Any, source_pitch: Any) -> None:
        floats = FLOATS.llvm
        rows = [builder.load(_row_at(builder, source, source_pitch, row, floats), align=1) for row in range(LANES)]
        for row, value in enumerate(_riffled(builder, rows)):
            builder.store(value, _row_at(builder, target, target_pitch, row, floats), align=1)

    return typed(types.void(*[types.int64] * 4), emit)
