"""Raw memory and C functions for compiled code. Addresses are plain int64 values, so kernels stay cacheable."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastload.jit import intrinsic

_BYTE, _WORD = ir.IntType(8), ir.IntType(64)


def typed(signature: Any, emit: Callable[..., Any]) -> Any:
    """What an intrinsic returns, for `emit(builder, *values)`."""
    return signature, lambda context, builder, _, values: emit(builder, *values)


def at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """`pointer(address, np.int32)[i]` reads or writes an element."""
    result = types.CPointer(element.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, element), generate


@intrinsic
def record(_: Any, address: Any, index: Any, dtype: Any) -> Any:
    """Element `index` of the array of records at `address`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.add(values[0], builder.mul(values[1], _WORD(dtype.dtype.size)))
        return builder.inttoptr(start, context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, types.int64, dtype), generate


@intrinsic
def to_int(_: Any, number: Any) -> Any:
    """Any number as an int64, rounded towards zero. It compiles faster than `int`, which also keeps narrow types."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.cast(builder, values[0], number, types.int64)

    return types.int64(number), generate


@intrinsic
def byte_at(_: Any, address: Any) -> Any:
    """It is widened to an int64, since numba's arithmetic on mixed signs goes through floats."""
    return typed(types.int64(types.int64), lambda b, address: b.zext(b.load(at(b, address, _BYTE)), _WORD))


@intrinsic
def load_big_endian(_: Any, address: Any) -> Any:
    """The eight bytes at `address` as an int64, with the first byte at the top."""
    return typed(types.int64(types.int64), lambda b, address: b.bswap(b.load(at(b, address, _WORD), align=1)))


@intrinsic
def shift_down(_: Any, bits: Any, count: Any) -> Any:
    """Like `bits >> count`, but zeros come in at the top. `count` must be below 64."""
    return typed(types.int64(types.int64, types.int64), ir.IRBuilder.lshr)


@intrinsic
def trailing_zeros(_: Any, bits: Any) -> Any:
    return typed(types.int64(types.int64), lambda builder, bits: builder.cttz(bits, ir.IntType(1)(0)))


@intrinsic
def count_ones(_: Any, bits: Any) -> Any:
    return typed(types.int64(types.int64), ir.IRBuilder.ctpop)


@intrinsic
def atomic_add(_: Any, address: Any, amount: Any) -> Any:
    """Returns the earlier value. It is also a full memory barrier."""
    signature = types.int64(types.int64, types.int64)
    return typed(signature, lambda b, address, amount: b.atomic_rmw("add", at(b, address, _WORD), amount, "seq_cst"))


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Calls a C function with a tuple of integers and addresses.

    x86-64 and Arm pass each in one 64-bit register. Cast the result to int32 where the function returns an int.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = [
            context.cast(builder, builder.extract_value(values[1], place), kind, types.int64)
            for place, kind in enumerate(arguments)
        ]
        prototype = ir.FunctionType(_WORD, [_WORD] * len(words))
        return builder.call(at(builder, values[0], prototype), words)

    return types.int64(types.int64, arguments), generate


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, count: Any) -> None:
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_BYTE.as_pointer(), _BYTE.as_pointer(), _WORD])
        builder.call(memcpy, [at(builder, target, _BYTE), at(builder, source, _BYTE), count, ir.IntType(1)(0)])

    return typed(types.void(types.int64, types.int64, types.int64), emit)


@intrinsic
def clear_bytes(_: Any, target: Any, count: Any) -> Any:
    def emit(builder: Any, target: Any, count: Any) -> None:
        cgutils.memset(builder, at(builder, target, _BYTE), count, 0)

    return typed(types.void(types.int64, types.int64), emit)
