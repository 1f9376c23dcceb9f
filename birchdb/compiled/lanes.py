"""Pointers and short vectors for kernels.

numba vectorises a loop only behind checks that cost more than a short row's arithmetic, and a sum
only if it may reorder it. These vectors spell the order out, and LLVM maps them to whatever
registers the machine has. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

DOUBLES = 8
SINGLES = 32
_CACHE_LINE = 64

Pointer = Any
Vector = Any

intrinsic: Any = extending.intrinsic  # Its stubs count the typing context as an argument.

_INT = ir.IntType(32)


class _Lanes(types.Type):
    def __init__(self, scalar: Any, count: int) -> None:
        super().__init__(f"{count}x{scalar}")
        self.scalar, self.count = scalar, count


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        element = manager.lookup(lanes.scalar).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


_doubles = _Lanes(types.float64, DOUBLES)
_singles = _Lanes(types.float32, SINGLES)


def aligned_singles(count: int) -> NDArray[np.float32]:
    """Zeros that start a cache line, so that no vector of them lies across two."""
    memory = np.zeros(count + _CACHE_LINE, np.float32)
    return memory[-memory.ctypes.data % _CACHE_LINE // memory.itemsize :][:count]


def _numbers(values: Any, element: Any = _INT) -> Any:
    return ir.Constant(ir.VectorType(element, len(values)), list(values))


def _broadcast(builder: Any, scalar: Any, count: int) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    first = builder.insert_element(blank, scalar, _INT(0))
    return builder.shuffle_vector(first, blank, _numbers([0] * count))


def _call(builder: Any, name: str, vector: Any, returns: Any, arguments: list[Any]) -> Any:
    bits = 64 if vector.element == ir.DoubleType() else 32
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    name = name.format(f"v{vector.count}f{bits}")
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _keep_loops_as_written(builder: Any) -> None:
    """LLVM's unrolling would slow the short loops, and take longer to compile."""
    builder.function.attributes.add("optsize")


def _mask(builder: Any, start: Any, stop: Any) -> Any:
    remaining = _broadcast(builder, builder.trunc(builder.sub(stop, start), _INT), DOUBLES)
    return builder.icmp_signed("<", _numbers(range(DOUBLES)), remaining)


def _place(context: Any, builder: Any, pointer_type: Any, args: Any, count: int) -> tuple[Any, Any]:
    _keep_loops_as_written(builder)
    vector = ir.VectorType(context.get_value_type(pointer_type.dtype), count)
    return vector, builder.bitcast(builder.gep(args[0], [args[1]]), vector.as_pointer())


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        low = builder.shuffle_vector(vector, vector, _numbers(range(half)))
        high = builder.shuffle_vector(vector, vector, _numbers(range(half, 2 * half)))
        vector = combine(low, high)
    return builder.extract_element(vector, _INT(0))


@intrinsic
def row_at(_: Any, matrix: Any, row: Any) -> Any:
    """A pointer to `matrix[row]`, of a C-contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _keep_loops_as_written(builder)
        array = context.make_array(matrix)(context, builder, args[0])
        offset = args[1]
        for length in cgutils.unpack_tuple(builder, array.shape)[1:]:
            offset = builder.mul(offset, length)
        return builder.gep(array.data, [offset])

    return types.CPointer(matrix.dtype)(matrix, types.intp), generate


@intrinsic
def past(_: Any, pointer: Any, count: Any) -> Any:
    """The pointer, moved on by `count` values."""
    return pointer(pointer, types.intp), lambda _, builder, __, args: builder.gep(args[0], args[1:])


def _prefetch(builder: Any, place: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(place, cgutils.voidptr_t), _INT(0), _INT(3), _INT(1)])


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Start to bring `pointer[index]` into the processor's cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _prefetch(builder, builder.gep(args[0], args[1:]))

    return types.none(pointer, types.intp), generate


@intrinsic
def prefetch_row(_: Any, pointer: Any, count: Any) -> Any:
    """Likewise for `pointer[:count]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        size = args[1].type
        last, line = builder.sub(args[1], size(1)), size(8 * _CACHE_LINE // pointer.dtype.bitwidth)
        with cgutils.for_range_slice(builder, size(0), last, line) as (index, _):
            _prefetch(builder, builder.gep(args[0], [index]))
        _prefetch(builder, builder.gep(args[0], [last]))

    return types.none(pointer, types.intp), generate


@intrinsic
def load(_: Any, pointer: Any, start: Any, stop: Any) -> Any:
    """DOUBLES values from `start` on, as float64, with zeros from `stop` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, place = _place(context, builder, pointer, args, DOUBLES)
        arguments = [place, _INT(1), _mask(builder, *args[1:]), ir.Constant(vector, None)]
        values = _call(builder, "llvm.masked.load.{}.p0", vector, vector, arguments)
        return builder.fpext(values, context.get_value_type(_doubles))

    return _doubles(pointer, types.intp, types.intp), generate


@intrinsic
def store(_: Any, pointer: Any, start: Any, stop: Any, values: Any) -> Any:
    """Write the values from `start` on, but none from `stop` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector, place = _place(context, builder, pointer, args, DOUBLES)
        arguments = [args[3], place, _INT(1), _mask(builder, *args[1:3])]
        _call(builder, "llvm.masked.store.{}.p0", vector, ir.VoidType(), arguments)

    return types.none(pointer, types.intp, types.intp, _doubles), generate


@intrinsic
def store_rounded(_: Any, pointer: Any, start: Any, values: Any) -> Any:
    """Write all DOUBLES values as float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector, place = _place(context, builder, pointer, args, DOUBLES)
        builder.store(builder.fptrunc(args[2], vector), place, align=1)

    return types.none(pointer, types.intp, _doubles), generate


@intrinsic
def load_singles(_: Any, pointer: Any, start: Any) -> Any:
    """SINGLES float32 values from `start` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, place = _place(context, builder, pointer, args, SINGLES)
        return builder.load(place, align=1, typ=vector)

    return _singles(pointer, types.intp), generate


@intrinsic
def store_singles(_: Any, pointer: Any, start: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _place(context, builder, pointer, args, SINGLES)[1], align=1)

    return types.none(pointer, types.intp, _singles), generate


@intrinsic
def doubles_of(_: Any, value: Any) -> Any:
    """DOUBLES copies of a number."""
    return _doubles(types.float64), lambda _, builder, __, args: _broadcast(
        builder, args[0], DOUBLES
    )


@intrinsic
def singles_of(_: Any, value: Any) -> Any:
    """SINGLES copies of a number."""
    return _singles(types.float32), lambda _, builder, __, args: _broadcast(
        builder, args[0], SINGLES
    )


@intrinsic
def magnitude(_: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.fabs.{}", args[0].type, args[0].type, list(args))

    return values(values), generate


@intrinsic
def add_product(_: Any, sums: Any, left: Any, right: Any) -> Any:
    """`sums + left * right`, in one step on machines that have it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.fmuladd.{}", args[0].type, args[0].type, args[::-1])

    return sums(sums, sums, sums), generate


@intrinsic
def total(_: Any, values: Any) -> Any:
    """The sum of the lanes, always in the same order."""
    return values.scalar(values), lambda _, builder, __, args: _fold(builder, args[0], builder.fadd)


@intrinsic
def least_lane(_: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fold(
            builder, args[0], lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
        )

    return values.scalar(values), generate


@intrinsic
def if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, `then if left < right else otherwise`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args[:2]), *args[2:])

    return then(left, right, then, otherwise), generate


@intrinsic
def transpose(_: Any, pointer: Any) -> Any:
    """Turn SINGLES rows of DOUBLES float32 values into DOUBLES rows of SINGLES, in place."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), SINGLES // 2)
        start = builder.bitcast(args[0], vector.as_pointer())
        places = [builder.gep(start, [_INT(i)], source_etype=vector) for i in range(2 * DOUBLES)]
        parts = [builder.load(place, align=1, typ=vector) for place in places]
        for _ in range(DOUBLES.bit_length() - 1):  # Each round puts the even places first.
            parts = [
                builder.shuffle_vector(low, high, _numbers(range(odd, SINGLES, 2)))
                for odd in (0, 1)
                for low, high in zip(parts[::2], parts[1::2], strict=True)
            ]
        for values, place in zip(parts, places, strict=True):
            builder.store(values, place, align=1)

    return types.none(pointer), generate


def _define_operator(function: Any, instruction: str) -> None:
    """Lane by lane, with a vector or a number on the right."""

    @type_callable(function)
    def typing(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, _Lanes) else None

    @lower_builtin(function, _Lanes, _Lanes)
    @lower_builtin(function, _Lanes, types.Float)
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (lanes, right_type), (left, right) = signature.args, args
        if right_type != lanes:
            scalar = context.cast(builder, right, right_type, lanes.scalar)
            right = _broadcast(builder, scalar, lanes.count)
        return getattr(builder, instruction)(left, right)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
