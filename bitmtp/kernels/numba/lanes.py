"""The innermost loops of the matmuls, as vector instructions. LLVM does not find them from a plain loop."""

from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 32 if "+avx512bw" in FEATURES else 16  # outputs side by side, in a 16-bit word each
WORDS, BYTES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(8), 2 * LANES)
FLOAT_LANES = LANES // 2
FLOATS = ir.VectorType(ir.FloatType(), FLOAT_LANES)
OUTPUTS_AT_ONCE = LANES // 8  # of a dense matmul: with four rows, their sums take half of the vector registers


@intrinsic(prefer_literal=True)
def multiply_group(_: Any, sums: Any, packed: Any, inputs: Any, ROWS: Any) -> Any:
    """For each of the first ROWS rows, write one group's digits times the row's inputs to its sums.

    All are contiguous int16. sums: [rows, LANES]. packed: [words, LANES], each word with two bytes of four digits.
    inputs: [rows, 4 * words], each word with two int8 values.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        sums, packed, inputs = (context.make_array(signature.args[i])(context, builder, values[i]) for i in range(3))
        words, index = builder.extract_value(packed.shape, 0), cgutils.intp_t

        def vector_at(array: Any, place: ir.Value) -> ir.Value:
            return builder.gep(builder.bitcast(array.data, WORDS.as_pointer()), [place])

        def in_every_lane(place: ir.Value) -> ir.Value:
            first = builder.insert_element(WORDS(0), builder.load(builder.gep(inputs.data, [place])), index(0))
            return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(0))

        running = [cgutils.alloca_once_value(builder, WORDS(0)) for _ in range(ROWS.literal_value)]  # in registers
        with cgutils.for_range(builder, words) as word:
            both_bytes = builder.load(vector_at(packed, word.index), align=1)
            for field in range(4):
                digits = builder.and_(builder.lshr(both_bytes, WORDS(2 * field)), WORDS(0x0303))
                for row, total in enumerate(running):
                    pair = in_every_lane(builder.add(builder.mul(index(4 * row + field), words), word.index))
                    builder.store(builder.add(builder.load(total), _multiply_pairs(builder, digits, pair)), total)
        for row, total in enumerate(running):
            builder.store(builder.load(total), vector_at(sums, index(row)), align=1)

    return types.void(sums, packed, inputs, ROWS), emit


@intrinsic(prefer_literal=True)
def multiply_floats(_: Any, out: Any, x: Any, weight: Any, row: Any, output: Any, ROWS: Any) -> Any:
    """Write the products of ROWS rows of `x` and OUTPUTS_AT_ONCE of `weight`, from those given, over whole vectors.

    All are contiguous float32. Each product has its own vector of sums, so its bits do not depend on ROWS.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        out, x, weight = (context.make_array(signature.args[i])(context, builder, values[i]) for i in range(3))
        index, name = cgutils.intp_t, f"llvm.fmuladd.v{FLOAT_LANES}f32"
        multiply_add = cgutils.get_or_insert_function(builder.module, ir.FunctionType(FLOATS, [FLOATS] * 3), name)

        def rows_of(array: Any, first: ir.Value, count: int) -> list[ir.Value]:
            length = builder.extract_value(array.shape, 1)
            return [builder.gep(array.data, [builder.mul(builder.add(first, index(i)), length)]) for i in range(count)]

        def vectors_at(rows: list[ir.Value], place: ir.Value) -> list[ir.Value]:
            return [builder.load(builder.gep(builder.bitcast(r, FLOATS.as_pointer()), [place]), align=4) for r in rows]

        first_row, first_output = (context.cast(builder, values[i], signature.args[i], types.intp) for i in (3, 4))
        inputs, weights = (
            rows_of(x, first_row, ROWS.literal_value),
            rows_of(weight, first_output, OUTPUTS_AT_ONCE),
        )
        (upcoming,) = rows_of(weight, builder.add(first_output, index(OUTPUTS_AT_ONCE)), 1)
        running = [cgutils.alloca_once_value(builder, FLOATS(0)) for _ in product(inputs, weights)]  # in registers
        with cgutils.for_range(builder, builder.udiv(builder.extract_value(x.shape, 1), index(FLOAT_LANES))) as step:
            for ahead in range(OUTPUTS_AT_ONCE):  # the processor alone would not fetch so many short rows in time
                _prefetch(builder, upcoming, builder.add(builder.mul(step.index, index(OUTPUTS_AT_ONCE)), index(ahead)))
            pairs = product(vectors_at(inputs, step.index), vectors_at(weights, step.index))
            for pair, total in zip(pairs, running, strict=True):
                builder.store(builder.call(multiply_add, [*pair, builder.load(total)]), total)
        places = product(rows_of(out, first_row, ROWS.literal_value), range(OUTPUTS_AT_ONCE))
        for (results, offset), total in zip(places, running, strict=True):
            at = builder.gep(results, [builder.add(first_output, index(offset))])
            builder.store(_sum_lanes(builder, builder.load(total)), at)

    return types.void(out, x, weight, row, output, ROWS), emit


def _prefetch(builder: ir.IRBuilder, floats: ir.Value, vector: ir.Value) -> None:
    """A hint to read that vector into the cache. It may lie past the end of its array."""
    at = builder.bitcast(builder.gep(builder.bitcast(floats, FLOATS.as_pointer()), [vector]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(hint, [at, *map(cgutils.int32_t, (0, 3, 1))])  # to read, into every level, as data


def _sum_lanes(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """By halves."""
    while half := vector.type.count // 2:
        halves = (ir.VectorType(cgutils.int32_t, half)(list(range(first, first + half))) for first in (0, half))
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, lanes) for lanes in halves))
    return builder.extract_element(vector, cgutils.int32_t(0))


def _multiply_pairs(builder: ir.IRBuilder, digits: ir.Value, inputs: ir.Value) -> ir.Value:
    """In each lane: two unsigned bytes times two signed ones, summed. x86 has an instruction for it."""
    if "+avx2" in FEATURES:
        name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 32 else "llvm.x86.avx2.pmadd.ub.sw"
        instruction = cgutils.get_or_insert_function(builder.module, ir.FunctionType(WORDS, [BYTES, BYTES]), name)
        return builder.call(instruction, [builder.bitcast(digits, BYTES), builder.bitcast(inputs, BYTES)])
    low = builder.mul(builder.and_(digits, WORDS(0xFF)), builder.ashr(builder.shl(inputs, WORDS(8)), WORDS(8)))
    return builder.add(low, builder.mul(builder.lshr(digits, WORDS(8)), builder.ashr(inputs, WORDS(8))))
