"""The innermost loops, as SIMD instructions. LLVM does not find them from a plain loop.

Each keeps a tile of sums in registers. A sum takes the same instructions in any tile, so its bits do not depend on how
many rows a pass has.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512bw" in FEATURES else 8  # 32-bit values in a vector register
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
SHORTS, BYTES = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(ir.IntType(8), 4 * LANES)
STRIP = 2 * LANES  # outputs of a ternary tile
DENSE_STRIP = LANES // 4  # outputs of a dense tile: with four rows, their sums take half of the vector registers
PREFETCH_BYTES = 2048  # how far ahead of a ternary tile its weights are fetched

Index: TypeAlias = int | ir.Value


class Array:
    """An array argument of a loop. Its last axis must be contiguous."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: types.Array, value: ir.Value) -> None:
        self._builder, self._array = builder, context.make_array(kind)(context, builder, value)
        self._item_pointer = lambda indices: cgutils.get_item_pointer(context, builder, kind, self._array, indices)
        self.shape = cgutils.unpack_tuple(builder, self._array.shape)

    def pointer(self, *indices: Index) -> ir.Value:
        *outer, last = (cgutils.intp_t(index) if isinstance(index, int) else index for index in indices)
        return self._builder.gep(self._item_pointer([*outer, cgutils.intp_t(0)]), [last])

    def load(self, kind: ir.Type, *indices: Index) -> ir.Value:
        return self._builder.load(self._builder.bitcast(self.pointer(*indices), kind.as_pointer()), align=4)

    def broadcast(self, kind: ir.VectorType, *indices: Index) -> ir.Value:
        first = self._builder.insert_element(kind(0), self.load(kind.element, *indices), cgutils.int32_t(0))
        return self._builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, kind.count)(0))

    def store(self, value: ir.Value, *indices: Index) -> None:
        self._builder.store(value, self._builder.bitcast(self.pointer(*indices), value.type.as_pointer()), align=4)

    def prefetch(self, bytes_ahead: Index, *indices: Index) -> None:
        """A hint to read into the processor's cache. It may point past the end of the array."""
        builder, kind = self._builder, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        address = cgutils.pointer_add(builder, self.pointer(*indices), bytes_ahead, cgutils.voidptr_t)
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [address, *map(cgutils.int32_t, (0, 3, 1))])  # to read, into every level, as data


def _inlined(emit: Callable[..., None], *kinds: types.Type) -> tuple[Any, Callable[..., None]]:
    """What Numba wants of an intrinsic. `emit` gets the builder, each array, and each constant as a number."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        arguments = (
            Array(context, builder, kind, value) if isinstance(kind, types.Array) else kind.literal_value
            for kind, value in zip(signature.args, values, strict=True)
        )
        emit(builder, *arguments)

    return types.void(*kinds), generate


@intrinsic(prefer_literal=True)
def ternary_tile(_: Any, out: Any, x: Any, x_sums: Any, digits: Any, scales: Any, ROWS: Any) -> Any:
    """Write the products of the first ROWS rows of `x` and one strip of weights.

    x: int32 [rows, groups, words, 4], each with four int8 inputs. x_sums: int32 [rows, groups].
    digits: int32 [groups, words, STRIP]; bits 2f and 2f + 1 of each byte belong to x[..., f].
    scales: fp32 [groups or 1, STRIP].
    """

    def emit(
        builder: ir.IRBuilder, out: Array, x: Array, x_sums: Array, digits: Array, scales: Array, rows: int
    ) -> None:
        columns = range(0, STRIP, LANES)
        totals = {place: cgutils.alloca_once_value(builder, FLOATS(0)) for place in product(range(rows), columns)}
        with cgutils.for_range(builder, digits.shape[0]) as group:
            sums = {place: cgutils.alloca_once_value(builder, SHORTS(0)) for place in totals}
            with cgutils.for_range(builder, digits.shape[1]) as word:
                at = group.index, word.index
                for column in range(0, STRIP, 16):  # each cache line
                    digits.prefetch(PREFETCH_BYTES, *at, column)
                packed = {column: digits.load(SHORTS, *at, column) for column in columns}
                for field, (row, column) in product(range(4), sums):
                    unpacked = builder.and_(builder.lshr(packed[column], SHORTS(2 * field)), SHORTS(0x0303))
                    products = _multiply_pairs(builder, unpacked, x.broadcast(INTS, row, *at, field))
                    builder.store(builder.add(builder.load(sums[row, column]), products), sums[row, column])
            scale_group = builder.urem(group.index, scales.shape[0])
            for (row, column), total in totals.items():
                of_digits = _add_halves(builder, builder.load(sums[row, column]))
                of_codes = builder.sub(of_digits, x_sums.broadcast(INTS, row, group.index))  # a digit is its code + 1
                scaled = builder.fmul(builder.sitofp(of_codes, FLOATS), scales.load(FLOATS, scale_group, column))
                builder.store(builder.fadd(builder.load(total), scaled), total)
        for place, total in totals.items():
            out.store(builder.load(total), *place)

    return _inlined(emit, out, x, x_sums, digits, scales, ROWS)


@intrinsic(prefer_literal=True)
def dense_tile(_: Any, out: Any, x: Any, weight: Any, ROWS: Any) -> Any:
    """Write the fp32 products of the first ROWS rows of `x` and DENSE_STRIP of `weight`, over whole vectors only."""

    def emit(builder: ir.IRBuilder, out: Array, x: Array, weight: Array, rows: int) -> None:
        places = product(range(rows), range(DENSE_STRIP))
        sums = {place: cgutils.alloca_once_value(builder, FLOATS(0)) for place in places}
        with cgutils.for_range(builder, builder.udiv(x.shape[1], cgutils.intp_t(LANES))) as step:
            k = builder.mul(step.index, cgutils.intp_t(LANES))
            upcoming = builder.mul(k, cgutils.intp_t(DENSE_STRIP))
            for line in range(0, 4 * LANES * DENSE_STRIP, 64):  # the processor alone fetches short rows too late
                weight.prefetch(line, DENSE_STRIP, upcoming)
            for (row, output), total in sums.items():
                _multiply_add(builder, total, x.load(FLOATS, row, k), weight.load(FLOATS, output, k))
        for place, total in sums.items():
            out.store(_sum_lanes(builder, builder.load(total)), *place)

    return _inlined(emit, out, x, weight, ROWS)


@intrinsic(prefer_literal=True)
def weighted_sum(_: Any, out: Any, weights: Any, values: Any, rows: Any, COLUMNS: Any) -> Any:
    """Write the first COLUMNS of `weights @ values[rows]`, in fp32, adding the rows in their order."""

    def emit(builder: ir.IRBuilder, out: Array, weights: Array, values: Array, rows: Array, columns: int) -> None:
        floats = ir.VectorType(ir.FloatType(), columns)
        total = cgutils.alloca_once_value(builder, floats(0))
        with cgutils.for_range(builder, rows.shape[0]) as step:
            row = rows.load(cgutils.intp_t, step.index)
            _multiply_add(builder, total, weights.broadcast(floats, step.index), values.load(floats, row, 0))
        out.store(builder.load(total), 0)

    return _inlined(emit, out, weights, values, rows, COLUMNS)


def _multiply_add(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> None:
    kind, name = ir.FunctionType(a.type, [a.type] * 3), f"llvm.fmuladd.v{a.type.count}f32"
    instruction = cgutils.get_or_insert_function(builder.module, kind, name)
    builder.store(builder.call(instruction, [a, b, builder.load(total)]), total)


def _sum_lanes(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """By halves."""
    while half := vector.type.count // 2:
        halves = (ir.VectorType(cgutils.int32_t, half)(list(range(first, first + half))) for first in (0, half))
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, lanes) for lanes in halves))
    return builder.extract_element(vector, cgutils.int32_t(0))


def _add_halves(builder: ir.IRBuilder, shorts: ir.Value) -> ir.Value:
    """In each 32-bit lane: the sum of its two 16-bit values, which must fit in 16 bits."""
    ints = builder.bitcast(shorts, INTS)
    return builder.ashr(builder.add(ints, builder.shl(ints, INTS(16))), INTS(16))


def _multiply_pairs(builder: ir.IRBuilder, digits: ir.Value, inputs: ir.Value) -> ir.Value:
    """In each 16-bit lane: two unsigned bytes times two signed ones, summed. x86 has an instruction for it."""
    if "+avx2" in FEATURES:
        name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        instruction = cgutils.get_or_insert_function(builder.module, ir.FunctionType(SHORTS, [BYTES, BYTES]), name)
        return builder.call(instruction, [builder.bitcast(digits, BYTES), builder.bitcast(inputs, BYTES)])
    inputs, byte = builder.bitcast(inputs, SHORTS), SHORTS(8)
    low = builder.mul(builder.and_(digits, SHORTS(0xFF)), builder.ashr(builder.shl(inputs, byte), byte))
    return builder.add(low, builder.mul(builder.lshr(digits, byte), builder.ashr(inputs, byte)))
