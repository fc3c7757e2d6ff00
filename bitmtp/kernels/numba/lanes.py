"""The innermost loop of a ternary matmul, as vector instructions. LLVM does not find them from a plain loop."""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 32 if "+avx512bw" in FEATURES else 16  # outputs side by side, in a 16-bit word each
WORDS, BYTES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(8), 2 * LANES)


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


def _multiply_pairs(builder: ir.IRBuilder, digits: ir.Value, inputs: ir.Value) -> ir.Value:
    """In each lane: two unsigned bytes times two signed ones, summed. x86 has an instruction for it."""
    if "+avx2" in FEATURES:
        name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 32 else "llvm.x86.avx2.pmadd.ub.sw"
        instruction = cgutils.get_or_insert_function(builder.module, ir.FunctionType(WORDS, [BYTES, BYTES]), name)
        return builder.call(instruction, [builder.bitcast(digits, BYTES), builder.bitcast(inputs, BYTES)])
    low = builder.mul(builder.and_(digits, WORDS(0xFF)), builder.ashr(builder.shl(inputs, WORDS(8)), WORDS(8)))
    return builder.add(low, builder.mul(builder.lshr(digits, WORDS(8)), builder.ashr(inputs, WORDS(8))))
