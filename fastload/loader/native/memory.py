"""Raw memory and C functions for compiled code. Addresses are plain int64 values, so kernels stay cacheable."""

from typing import Any

from llvmlite import ir
from numba import types

from fastload.jit import intrinsic

_WORD = ir.IntType(64)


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

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.load(builder.inttoptr(values[0], ir.IntType(8).as_pointer())), _WORD)

    return types.int64(types.int64), generate


@intrinsic
def load_big_endian(_: Any, address: Any) -> Any:
    """The eight bytes at `address` as an int64, with the first byte at the top."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bswap(builder.load(builder.inttoptr(values[0], _WORD.as_pointer()), align=1))

    return types.int64(types.int64), generate


@intrinsic
def shift_down(_: Any, bits: Any, count: Any) -> Any:
    """Like `bits >> count`, but zeros come in at the top. `count` must be below 64."""
    return types.int64(types.int64, types.int64), lambda _, builder, __, values: builder.lshr(*values)


@intrinsic
def atomic_add(_: Any, address: Any, amount: Any) -> Any:
    """Returns the earlier value. It is also a full memory barrier."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], _WORD.as_pointer()), values[1], "seq_cst")

    return types.int64(types.int64, types.int64), generate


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
        return builder.call(builder.inttoptr(values[0], prototype.as_pointer()), words)

    return types.int64(types.int64, arguments), generate


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        byte_pointer = ir.IntType(8).as_pointer()
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [byte_pointer, byte_pointer, _WORD])
        target, source = (builder.inttoptr(value, byte_pointer) for value in values[:2])
        builder.call(memcpy, [target, source, values[2], ir.IntType(1)(0)])

    return types.void(types.int64, types.int64, types.int64), generate
