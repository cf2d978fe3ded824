"""Explicit vectors for numba kernels, as portable LLVM vector types, and their operators. `simd.py` has the functions.

    Ints    int32 elements; also the container of four times as many bytes
    Floats  float32 elements
    Shorts  int16 elements, whose arithmetic wraps around

A register has 8 lanes of 32 bits, or 16 where the CPU has AVX-512. Widening keeps the number of elements, so its result
fills several registers, in an order that only narrowing undoes. Operators work element by element, and a scalar operand
stands for all elements.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

_CHOSEN_FEATURES = numba.config.CPU_FEATURES
CPU_FEATURES = binding.get_host_cpu_features().flatten() if _CHOSEN_FEATURES is None else _CHOSEN_FEATURES
LANES = 16 if "+avx512bw" in CPU_FEATURES else 8
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
_ELEMENTS = {types.boolean: ir.IntType(1), types.int16: I16, types.int32: I32, types.float32: ir.FloatType()}


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, scalar: Any, lanes: int, per_lane: int = 1) -> None:
        self.scalar, self.lanes, self.per_lane = scalar, lanes, per_lane
        self.llvm = ir.VectorType(_ELEMENTS[scalar], lanes * per_lane)
        super().__init__(f"{scalar}x{lanes}x{per_lane}")

    def of(self, scalar: Any) -> "Vector":
        """Gives the type with as many elements of another kind."""
        return Vector(scalar, self.lanes, self.per_lane)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


INTS = {lanes: Vector(types.int32, lanes) for lanes in (8, 16)}
FLOATS, SHORTS = Vector(types.float32, LANES), Vector(types.int16, LANES, 2)


def shuffle(builder: Any, first: Any, second: Any, elements: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(elements)), list(elements)))


def splat(builder: Any, scalar: Any, elements: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
    return shuffle(builder, single, single, [0] * elements)


def operands(context: Any, builder: Any, vector: Vector, kinds: Any, values: Any) -> list[Any]:
    return [
        value
        if isinstance(kind, Vector)
        else splat(builder, context.cast(builder, value, kind, vector.scalar), vector.llvm.count)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define(function: Any, on_ints: Any, on_floats: Any, gives_flags: bool = False) -> None:
    """Teaches numba a binary function of vectors. `on_ints` and `on_floats` take a builder and two values."""

    def vector_of(left: Any, right: Any) -> Any:
        return next((kind for kind in (left, right) if isinstance(kind, Vector)), None)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = vector_of(*signature.args)
        emit = on_floats if vector.scalar == types.float32 else on_ints
        return emit(builder, *operands(context, builder, vector, signature.args, values))

    def result_of(left: Any, right: Any) -> Any:
        vector = vector_of(left, right)
        return vector.of(types.boolean) if vector and gives_flags else vector

    type_callable(function)(lambda _: result_of)
    for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *kinds)(generate)


def _comparison(symbol: str) -> tuple[Any, Any]:
    return lambda b, x, y: b.icmp_signed(symbol, x, y), lambda b, x, y: b.fcmp_ordered(symbol, x, y)


def choice(symbol: str) -> list[Any]:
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
_define(operator.lt, *_comparison("<"), gives_flags=True)
_define(operator.eq, *_comparison("=="), gives_flags=True)
_define(minimum, *choice("<"))
_define(maximum, *choice(">"))
