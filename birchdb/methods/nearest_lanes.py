"""The two vector loops of the nearest-prototype search.

They are spelled out for LLVM because numba's vectoriser keeps no block of sums in registers.
Neither checks its arguments, which must be contiguous float32 arrays.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic

# Typed loosely, since callers do not pass the first argument.
instructions: Any = intrinsic

_CPU_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
if _CPU_FEATURES is None:
    _CPU_FEATURES = codegen.get_host_cpu_features()

LANES = 16 if "+avx512f" in _CPU_FEATURES else 8
BLOCK_ROWS = 8

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)


def _at(builder: Any, array: Any, offset: Any) -> Any:
    return builder.gep(array.data, [offset])


def _vector_at(builder: Any, array: Any, offset: Any) -> Any:
    return builder.bitcast(_at(builder, array, offset), _FLOATS.as_pointer())


def _spread(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, _INT(0)), empty, _INTS(None))


def _lesser(builder: Any, a: Any, b: Any) -> Any:
    compare = builder.fcmp_ordered if a.type == _FLOATS else builder.icmp_signed
    return builder.select(compare("<", a, b), a, b)


def _least_in_every_lane(builder: Any, vector: Any) -> Any:
    for bit in range(LANES.bit_length() - 1):
        partners = _INTS([lane ^ (1 << bit) for lane in range(LANES)])
        vector = _lesser(builder, vector, builder.shuffle_vector(vector, vector, partners))
    return vector


@instructions
def score_block(typing_context: Any, block: Any, panels: Any, scores: Any) -> Any:
    """For BLOCK_ROWS rows: scores[r, p * LANES:][:LANES] = [*block[r], 1] @ panels[p]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        block, panels, scores = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        width = builder.extract_value(block.shape, 1)
        count, depth, _ = cgutils.unpack_tuple(builder, panels.shape)
        stride = builder.extract_value(scores.shape, 1)
        size = width.type
        sums = [cgutils.alloca_once(builder, _FLOATS) for _ in range(BLOCK_ROWS)]

        def panel_row(panel: Any, row: Any) -> Any:
            offset = builder.mul(builder.add(builder.mul(panel, depth), row), size(LANES))
            return builder.load(_vector_at(builder, panels, offset), align=4)

        with cgutils.for_range(builder, count) as panel:
            constants = panel_row(panel.index, width)
            for total in sums:
                builder.store(constants, total)
            with cgutils.for_range(builder, width) as column:
                values = panel_row(panel.index, column.index)
                for row, total in enumerate(sums):
                    offset = builder.add(builder.mul(width, size(row)), column.index)
                    factor = _spread(builder, builder.load(_at(builder, block, offset)))
                    product = builder.fmul(factor, values, flags=["contract"])
                    added = builder.fadd(builder.load(total), product, flags=["contract"])
                    builder.store(added, total)
            first = builder.mul(panel.index, size(LANES))
            for row, total in enumerate(sums):
                offset = builder.add(builder.mul(stride, size(row)), first)
                builder.store(builder.load(total), _vector_at(builder, scores, offset), align=4)

    return types.none(block, panels, scores), generate


@instructions
def two_least(typing_context: Any, scores: Any, row: Any) -> Any:
    """The place of the least of scores[row], and the next least value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scores = context.make_array(signature.args[0])(context, builder, arguments[0])
        stride = builder.extract_value(scores.shape, 1)
        size = stride.type
        first = builder.mul(stride, arguments[1])
        infinity = _FLOATS([float("inf")] * LANES)
        lanes = _INTS(list(range(LANES)))
        slots = [cgutils.alloca_once_value(builder, value) for value in (infinity, infinity, lanes)]
        with cgutils.for_range_slice(builder, size(0), stride, size(LANES)) as (start, _):
            least, second, places = (builder.load(slot) for slot in slots)
            values = builder.load(_vector_at(builder, scores, builder.add(first, start)), align=4)
            wins = builder.fcmp_ordered("<", values, least)
            here = builder.add(lanes, _spread(builder, builder.trunc(start, _INT)))
            builder.store(builder.select(wins, values, least), slots[0])
            builder.store(_lesser(builder, builder.select(wins, least, values), second), slots[1])
            builder.store(builder.select(wins, here, places), slots[2])
        least, second, places = (builder.load(slot) for slot in slots)
        ties = builder.fcmp_ordered("==", least, _least_in_every_lane(builder, least))
        place = _least_in_every_lane(
            builder, builder.select(ties, places, _INTS([2**31 - 1] * LANES))
        )
        others = builder.select(builder.icmp_signed("==", places, place), second, least)
        answer = (
            builder.sext(builder.extract_element(place, _INT(0)), size),
            builder.extract_element(_least_in_every_lane(builder, others), _INT(0)),
        )
        return context.make_tuple(builder, signature.return_type, answer)

    return types.Tuple((types.intp, types.float32))(scores, types.intp), generate
