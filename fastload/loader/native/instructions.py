"""The steps of `simd.py` for which x86 instructions are named, because LLVM does not find them by itself.

Each takes an LLVM builder and vectors, and has a portable form that gives the same bits. Where x86 widens elements,
it takes the low half of every 16 bytes first, and narrowing undoes that. The portable forms keep the natural order.
`lanes` is the number of int32 that a register holds.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fastload.loader.native.vectors import CPU_FEATURES, I16, I32, choice, shuffle, splat

_IS_X86 = "+avx2" in CPU_FEATURES
# The names for AVX-512 follow from those for AVX2, but for these.
_RENAMED = {"pmadd.wd": "pmaddw.d", "pmadd.ub.sw": "pmaddubs.w"}


def size_of(value: Any) -> int:
    """Gives the size of a vector of integers, in bytes."""
    return value.type.count * value.type.element.width // 8


def viewed(builder: Any, value: Any, element: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(element, 8 * size_of(value) // element.width))


def filled(kind: Any, number: int) -> Any:
    return ir.Constant(kind, [number] * kind.count)


def joined(builder: Any, parts: list[Any]) -> Any:
    """Puts vectors end to end. Their number is a power of two."""
    while len(parts) > 1:
        elements = range(2 * parts[0].type.count)
        parts = [shuffle(builder, *pair, elements) for pair in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def interleave(builder: Any, first: Any, second: Any, unit_bytes: int) -> list[Any]:
    """Units of the two in turn, within each part of 16 bytes: from the parts' low halves, then from their high ones."""
    first, second = (viewed(builder, value, ir.IntType(8 * unit_bytes)) for value in (first, second))
    count, per_part = first.type.count, 16 // unit_bytes
    low = [
        part + unit + side for part in range(0, count, per_part) for unit in range(per_part // 2) for side in (0, count)
    ]
    return [shuffle(builder, first, second, [element + half for element in low]) for half in (0, per_part // 2)]


def clamped_to(builder: Any, value: Any, bits: int) -> Any:
    """Each element becomes a byte from 0 to 255 or an int16, in the natural order."""
    for symbol, bound in zip("><", (0, 255) if bits == 8 else (-(2**15), 2**15 - 1), strict=True):
        value = choice(symbol)[0](builder, value, filled(value.type, bound))
    return builder.trunc(value, ir.VectorType(ir.IntType(bits), value.type.count))


def widened(builder: Any, value: Any, lanes: int) -> Any:
    """Each element, taken as unsigned, gets twice its bits."""
    if not _IS_X86:
        return builder.zext(value, _doubled(value))
    pairs = _paired(builder, value, filled(value.type, 0), lanes)
    return builder.bitcast(joined(builder, pairs), _doubled(value))


def narrowed(builder: Any, value: Any, lanes: int) -> Any:
    """Each int32 is clamped to an int16, or each int16 to a byte."""
    bits = value.type.element.width // 2
    if not _IS_X86:
        return clamped_to(builder, value, bits)
    name, registers = "packuswb" if bits == 8 else "packssdw", _registers(builder, value, lanes)
    pairs = zip(registers[::2], registers[1::2], strict=True)
    return joined(builder, [_x86(builder, name, ir.IntType(bits), *pair) for pair in pairs])


def byte_pairs(builder: Any, first: Any, second: Any, lanes: int) -> Any:
    """Each int16 of the result has those of `first` and `second`, clamped to bytes, as its low and its high byte."""
    both, count = narrowed(builder, joined(builder, [first, second]), lanes), first.type.count
    run = 8 if _IS_X86 else count  # So many bytes of `first` are followed by as many of `second`.
    order = [element // run * run + element + side for element in range(count) for side in (0, run)]
    return viewed(builder, shuffle(builder, both, both, order), I16)


def weighted_sum(builder: Any, first: Any, second: Any, weights: Any, lanes: int) -> Any:
    """first × low + second × high, widened. The scalar `weights` holds low and high, signed and as wide as an element.

    Bytes are unsigned, and their result must fit an int16. Elements of 16 bits are signed.
    """
    element, wide = first.type.element, _doubled(first)
    if not _IS_X86:
        extend = builder.zext if element.width == 8 else builder.sext
        products = []
        for value, weight in ((first, weights), (second, builder.ashr(weights, weights.type(element.width)))):
            factors = builder.sext(splat(builder, builder.trunc(weight, element), wide.count), wide)
            products.append(builder.mul(extend(value, wide), factors))
        return builder.add(*products)
    name = "pmadd.ub.sw" if element.width == 8 else "pmadd.wd"
    factors = viewed(builder, splat(builder, weights, 32 * lanes // wide.element.width), element)
    pairs = _paired(builder, first, second, lanes)
    return joined(builder, [_x86(builder, name, wide.element, pair, factors) for pair in pairs])


def weighted_sum_of_bytes(builder: Any, first: Any, second: Any, weights: Any, lanes: int) -> Any:
    """Like `weighted_sum` of both vectors widened. On x86 it saves two shuffles to pair the bytes first."""
    if not _IS_X86:
        return weighted_sum(builder, widened(builder, first, lanes), widened(builder, second, lanes), weights, lanes)
    pairs = widened(builder, joined(builder, _paired(builder, first, second, lanes)), lanes)
    factors = viewed(builder, splat(builder, weights, lanes), I16)
    return joined(
        builder, [_x86(builder, "pmadd.wd", I32, part, factors) for part in _registers(builder, pairs, lanes)]
    )


def high_product(builder: Any, first: Any, second: Any, lanes: int, is_signed: bool) -> Any:
    """Gives the upper 16 bits of each product of two 16-bit elements."""
    if not _IS_X86:
        extend, wide = builder.sext if is_signed else builder.zext, _doubled(first)
        products = builder.mul(extend(first, wide), extend(second, wide))
        return builder.trunc(builder.lshr(products, filled(wide, 16)), first.type)
    pairs = zip(_registers(builder, first, lanes), _registers(builder, second, lanes), strict=True)
    return joined(builder, [_x86(builder, "pmulh.w" if is_signed else "pmulhu.w", I16, *pair) for pair in pairs])


def _doubled(value: Any) -> Any:
    return ir.VectorType(ir.IntType(2 * value.type.element.width), value.type.count)


def _registers(builder: Any, value: Any, lanes: int) -> list[Any]:
    count = 32 * lanes // value.type.element.width
    if count == value.type.count:
        return [value]
    return [shuffle(builder, value, value, range(start, start + count)) for start in range(0, value.type.count, count)]


def _paired(builder: Any, first: Any, second: Any, lanes: int) -> list[Any]:
    """Gives registers in which each element of `first` is followed by its like in `second`."""
    pairs = zip(_registers(builder, first, lanes), _registers(builder, second, lanes), strict=True)
    return [half for pair in pairs for half in interleave(builder, *pair, first.type.element.width // 8)]


def _x86(builder: Any, name: str, element: Any, *values: Any) -> Any:
    """The result is as long as each operand, and has that element."""
    size = size_of(values[0])
    name = f"llvm.x86.avx2.{name}" if size == 32 else f"llvm.x86.avx512.{_RENAMED.get(name, name)}.512"
    prototype = ir.FunctionType(ir.VectorType(element, 8 * size // element.width), [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), values)
