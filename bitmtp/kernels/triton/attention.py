"""Attention over the paged KV cache, by flash-decoding.

Keys are cut into chunks at fixed slots and dealt in turn to a fixed number of splits, whose results are then merged.
So the cost follows the context in use, though a CUDA Graph fixes the grid. A split has the same bits in both schedules:

- A few sequences are bound by latency. Each split has a program, which loads its first chunk before its queries exist.
- A large batch is bound by memory. Each of a few workers streams several splits. So does prefill, with a single split.

A tree's rows lie in other slots than plain decoding would give them, and sums depend on a key's place in its chunk. So
the one or two splits that hold this pass's slots are left to a program for each leaf of the tree. It gathers the keys
of the leaf's path by position, and serves the rows on that path.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels.operands import Activations, NormQuant, Rows
from bitmtp.kernels.triton.launch import INTERPRETED, NO_SCORE, card, launch, let_next_start, prefetch, wait_for_inputs
from bitmtp.kernels.triton.paging import PAGE, locate
from bitmtp.kernels.triton.rowwise import empty_activations, finish_row, row_options

SPLITS = 16
SEGMENT = 32  # rows of a prompt: with two heads to a KV head, they fill a tile of queries
MAX_CHUNK_BYTES = 16384  # of keys, and of queries too
STREAM_FROM, STREAMED_QUERIES = 96, 16  # the fewest KV heads over a batch, and the most queries for each
WORKERS, TREE_WORKERS = 15, 2  # for each multiprocessor, to even out lengths; a tree's leaves add programs of their own
PREFETCH = tl.constexpr(64)  # values in a cache line
ONE_AS_BITS = tl.constexpr(0x3F800000)


class Schedule(NamedTuple):
    streams: bool
    tile: int  # queries in a program
    key_axis: int  # of the scores. At 0, keys are the left operand, which suits a few queries
    workers: int  # programs for each tile, but for a tree's leaves
    stages: int
    registers: int | None = None


def attend(queries: Tensor, rows: Rows, cache: Tensor, norm_quant: NormQuant, prefill: bool) -> Activations:
    count, heads, size = queries.shape
    (batch, width), kv_heads = rows.slots.shape, cache.shape[1] // 2
    splits, chunk = 1 if prefill else SPLITS, min(PAGE.value, MAX_CHUNK_BYTES // (size * cache.itemsize))
    means = queries.new_empty(count, splits, heads, size)
    log_weights = queries.new_empty(count, splits, heads, dtype=torch.float32)
    sharing, tree_rows = width * heads // kv_heads, 0 if rows.ancestors is None else width
    plan = _schedule(batch, kv_heads, sharing, chunk, size, prefill, tree=bool(tree_rows))
    leaf_programs = tree_rows if plan.streams else 2 * tree_rows
    launch(
        _attend_kernel, (batch * kv_heads, triton.cdiv(sharing, plan.tile), plan.workers + leaf_programs), queries,
        cache, rows.slots, rows.positions, rows.parents, rows.pages, rows.ancestors, rows.starts, means, log_weights,
        width, rows.pages.shape[1], plan.workers, TREE_ROWS=triton.next_power_of_2(tree_rows),
        SCALE=math.log2(math.e) / math.sqrt(size), HEADS=heads, KV_HEADS=kv_heads, SIZE=size, QUERIES=plan.tile,
        CHUNK=chunk, SPLITS=splits, STREAMS=plan.streams, KEY_AXIS=plan.key_axis, num_stages=plan.stages,
        maxnreg=plan.registers,
    )  # fmt: skip
    out = empty_activations(count, heads * size, norm_quant, queries.device)
    launch(
        _merge_kernel, (count,), means, log_weights, rows.positions if tree_rows else rows.slots, rows.starts,
        norm_quant.gain, *out, norm_quant.eps, HEADS=heads, HEAD_BLOCK=triton.next_power_of_2(heads), SIZE=size,
        CHUNK=chunk, SPLITS=splits, **row_options(heads * size),
    )  # fmt: skip
    return out


def _schedule(batch: int, kv_heads: int, sharing: int, chunk: int, size: int, prefill: bool, tree: bool) -> Schedule:
    """`sharing` counts the queries of one sequence that read one KV head."""
    if prefill:
        return Schedule(streams=True, tile=chunk, key_axis=1, workers=1, stages=3)
    if batch * kv_heads >= STREAM_FROM and sharing <= STREAMED_QUERIES:
        wanted = math.ceil((TREE_WORKERS if tree else WORKERS) * card().multiprocessors / (batch * kv_heads))
        workers = min(triton.next_power_of_2(wanted), SPLITS)
        # With a single stage, the assembler that Triton 3.6 ships gives this loop a wrong descriptor.
        return Schedule(streams=True, tile=STREAMED_QUERIES, key_axis=0, workers=workers, stages=3)
    # Buffers would crowd out early kernels. In a batch, fewer registers let programs hide each other's loads.
    registers = None if batch <= 2 else 128 if size <= 64 else 168
    return Schedule(streams=False, tile=chunk, key_axis=1, workers=SPLITS, stages=1, registers=registers)


@triton.jit(do_not_specialize=["width", "table_width", "workers"])
def _attend_kernel(
    queries: tl.tensor, cache: tl.tensor, slots: tl.tensor, positions: tl.tensor, parents: tl.tensor,
    tables: tl.tensor, ancestors: tl.tensor, starts: tl.tensor, means: tl.tensor, log_weights: tl.tensor,
    width: tl.tensor, table_width: tl.tensor, workers: tl.tensor,
    TREE_ROWS: tl.constexpr, SCALE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    QUERIES: tl.constexpr, CHUNK: tl.constexpr, SPLITS: tl.constexpr, STREAMS: tl.constexpr, KEY_AXIS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Finds this program's queries, keys and splits, and runs one of the two schedules on them."""
    SHARING: tl.constexpr = HEADS // KV_HEADS
    sequence, kv_head, split = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS, tl.program_id(2)
    query = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    first_row, served, path = sequence * width, query < width * SHARING, None
    row, head = first_row + tl.minimum(query // SHARING, width - 1), kv_head * SHARING + query % SHARING
    skipped = 0 if starts is None else tl.load(starts + first_row).to(tl.int32)  # slots count from the window's start
    own = tl.expand_dims(row, KEY_AXIS)
    slot, parent = tl.load(slots + own).to(tl.int32) - skipped, tl.load(parents + own).to(tl.int32) - skipped
    sight = slot, slot - (tl.load(positions + own).to(tl.int32) - skipped - parent), parent
    cached = tl.load(slots + first_row).to(tl.int32) - skipped
    end = cached + tl.minimum(tl.cdiv((tl.program_id(1) + 1) * QUERIES, SHARING), width)
    chunks = tl.cdiv(tl.cdiv(end if ancestors is None else cached, CHUNK) - split, workers)
    stride, left_to_leaves = workers, None
    if ancestors is not None:
        # After the workers come programs for each row. Only those of leaves run. Unless they stream, a second set of
        # them takes the chunk after the root's: a tree has no more rows than a chunk.
        node, gathers, leaf = tl.arange(0, TREE_ROWS), split >= workers, tl.maximum(split - workers, 0) % width
        places = tl.load(positions + first_row + node, mask=node < width, other=0).to(tl.int32)
        paths = tl.load(ancestors + first_row + node, mask=node < width, other=0)
        leaf_path = tl.load(ancestors + first_row + leaf)
        leaf_end = tl.load(positions + first_row + leaf).to(tl.int32) + 1
        served &= (tl.load(ancestors + row) & tl.where(gathers, ~leaf_path, 0)) == 0
        path = (tl.where((leaf_path << 1 >> node & 1) != 0, places, -1), cached + node)
        descendants = tl.sum((((paths & leaf_path) == leaf_path) & (paths != leaf_path)).to(tl.int32))
        chunk, last_chunk = cached // CHUNK + (split >= workers + width).to(tl.int32), (cached + width - 1) // CHUNK
        is_needed = (descendants == 0) & (chunk <= last_chunk) & (tl.program_id(1) * QUERIES < (leaf + 1) * SHARING)
        left_to_leaves = tl.where(gathers, 0, 1 << cached // CHUNK % SPLITS | 1 << last_chunk % SPLITS)  # a bit a split
        if gathers & ~is_needed:
            return
        of_next = tl.where(chunk < last_chunk, tl.cdiv(tl.cdiv(leaf_end, CHUNK) - last_chunk % SPLITS, SPLITS), 0)
        end, chunks = tl.where(gathers, leaf_end, cached), tl.where(gathers, chunk // SPLITS + 1 + of_next, chunks)
        split, stride = tl.where(gathers, chunk % SPLITS, split), tl.where(gathers, 1, workers)
        if not STREAMS:
            end = tl.where(left_to_leaves >> split & 1 != 0, 0, end)
    if split * CHUNK >= end:
        return

    queries += (row * HEADS + head)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    keys = cache + kv_head * PAGE * SIZE, tables + sequence * table_width + skipped // PAGE, end
    outputs = means, log_weights, row * SPLITS * HEADS + head
    if STREAMS:
        _stream_splits(
            queries, served, sight, keys, path, outputs, cached, split, stride, chunks, left_to_leaves,
            SCALE, HEADS, KV_HEADS, CHUNK, SPLITS, KEY_AXIS, PDL,
        )  # fmt: skip
    else:
        _preload_split(queries, served, sight, keys, path, outputs, cached, split, SCALE, HEADS, KV_HEADS, SPLITS, PDL)


@triton.jit
def _preload_split(
    queries: tl.tensor, served: tl.tensor, sight: tl.tuple, keys: tl.tuple, path: tl.tuple, outputs: tl.tuple,
    cached: tl.tensor, split: tl.tensor,
    SCALE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    CHUNK: tl.constexpr = queries.shape[0]
    SIZE: tl.constexpr = queries.shape[1]
    start, end, bias = split * CHUNK, keys[2], _bias(sight, split * CHUNK, CHUNK, 1)
    t = start + tl.arange(0, CHUNK)[:, None]
    # The first chunk's keys from earlier passes arrive during the wait.
    k, v = _load_pair(_locate_chunk(keys, start, None, KV_HEADS, CHUNK, SIZE), t < cached, 0.0, 0.0, KV_HEADS)
    at = _locate_chunk(keys, start, path, KV_HEADS, CHUNK, SIZE)
    _prefetch_chunk(keys, start + SPLITS * CHUNK, KV_HEADS, CHUNK, SIZE)
    wait_for_inputs(PDL)
    let_next_start(PDL)  # only now, or the next matmuls would pile up beside these large programs

    q = tl.load(queries, mask=served[:, None], other=0.0)
    k, v = _load_pair(at, (t >= cached) & (t < end), k, v, KV_HEADS)
    best, weight = tl.full((CHUNK, 1), NO_SCORE, tl.float32), tl.zeros((CHUNK, 1), tl.float32)
    best, weight, total = _add_chunk(q, k, v, bias, best, weight, None, SCALE, 1)
    for later in range(start + SPLITS * CHUNK, end, SPLITS * CHUNK):
        k, v = _load_chunk(keys, later, path, KV_HEADS, CHUNK, SIZE)
        _prefetch_chunk(keys, later + SPLITS * CHUNK, KV_HEADS, CHUNK, SIZE)
        best, weight, total = _add_chunk(q, k, v, _bias(sight, later, CHUNK, 1), best, weight, total, SCALE, 1)
    _store_split(outputs, split * HEADS, served, best, weight, total, 1)


@triton.jit
def _stream_splits(
    queries: tl.tensor, served: tl.tensor, sight: tl.tuple, keys: tl.tuple, path: tl.tuple, outputs: tl.tuple,
    cached: tl.tensor, split: tl.tensor, stride: tl.tensor, chunks: tl.tensor, left_to_leaves: tl.tensor,
    SCALE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, CHUNK: tl.constexpr, SPLITS: tl.constexpr,
    KEY_AXIS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Every `stride`-th split from `split` on, in one loop over their `chunks`, which Triton can then pipeline."""
    SIZE: tl.constexpr = queries.shape[1]
    start, end = split * CHUNK, keys[2]
    _prefetch_chunk((keys[0], keys[1], tl.minimum(cached, end)), start, KV_HEADS, CHUNK, SIZE)
    wait_for_inputs(PDL)
    let_next_start(PDL)

    q = tl.load(queries, mask=served[:, None], other=0.0)
    best, weight = tl.full(sight[0].shape, NO_SCORE, tl.float32), tl.zeros(sight[0].shape, tl.float32)
    total = tl.zeros(q.shape if KEY_AXIS else q.T.shape, tl.float32)
    for _ in range(chunks):
        k, v = _load_chunk(keys, start, path, KV_HEADS, CHUNK, SIZE)
        bias = _bias(sight, start, CHUNK, KEY_AXIS)
        best, weight, total = _add_chunk(q, k, v, bias, best, weight, total, SCALE, KEY_AXIS)
        start += SPLITS * CHUNK
        if SPLITS > 1:
            if start >= end:
                stored = served if path is None else tl.where(left_to_leaves >> split & 1 == 0, served, False)
                _store_split(outputs, split * HEADS, stored, best, weight, total, KEY_AXIS)
                best, weight, total = tl.zeros_like(best) + NO_SCORE, tl.zeros_like(weight), tl.zeros_like(total)
            split = tl.where(start >= end, (split + stride) % SPLITS, split)
            start = tl.where(start >= end, split * CHUNK, start)
    if SPLITS == 1:
        _store_split(outputs, 0, served, best, weight, total, KEY_AXIS)


@triton.jit
def _bias(sight: tl.tuple, start: tl.tensor, CHUNK: tl.constexpr, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """0 where a row sees a slot of the chunk, as `Rows` describes."""
    slot, before_block, parent = sight[0] - start, sight[1] - start, sight[2] - start
    t = tl.expand_dims(tl.arange(0, CHUNK), 1 - KEY_AXIS)
    return tl.where((t <= parent) | ((t <= slot) & (t > before_block)), 0.0, float("-inf"))


@triton.jit
def _locate_chunk(
    keys: tl.tuple, start: tl.tensor, path: tl.tuple, KV_HEADS: tl.constexpr, CHUNK: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """The addresses of the keys at the positions from `start`.

    `keys` holds a head's address, the page table and their end. `path` holds the positions and slots of a leaf's path.
    """
    lane = tl.arange(0, CHUNK)[:, None]
    if path is None:
        found = locate(keys[1], start, 2 * KV_HEADS) + lane
    else:
        moved = tl.max(tl.where(start + lane == path[0][None, :], path[1][None, :], 0), 1, keep_dims=True)
        found = locate(keys[1], tl.maximum(start + lane, moved), 2 * KV_HEADS)
    return keys[0] + found * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _load_pair(at: tl.tensor, mask: tl.tensor, k: tl.tensor, v: tl.tensor, KV_HEADS: tl.constexpr) -> tl.tuple:
    """The keys at these addresses and their values, or else `k` and `v`."""
    return tl.load(at, mask=mask, other=k), tl.load(at + KV_HEADS * PAGE * at.shape[1], mask=mask, other=v)


@triton.jit
def _load_chunk(
    keys: tl.tuple, start: tl.tensor, path: tl.tuple, KV_HEADS: tl.constexpr, CHUNK: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    at = _locate_chunk(keys, start, path, KV_HEADS, CHUNK, SIZE)
    return _load_pair(at, start + tl.arange(0, CHUNK)[:, None] < keys[2], 0.0, 0.0, KV_HEADS)


@triton.jit
def _prefetch_chunk(
    keys: tl.tuple, start: tl.tensor, KV_HEADS: tl.constexpr, CHUNK: tl.constexpr, SIZE: tl.constexpr
) -> None:
    head, table, end = keys
    if start < end:
        lines = head + locate(table, start, 2 * KV_HEADS) * SIZE
        lines += tl.minimum(tl.arange(0, CHUNK * SIZE // PREFETCH) * PREFETCH, (end - start) * SIZE - 1)
        prefetch(lines)
        prefetch(lines + KV_HEADS * PAGE * SIZE)


@triton.jit
def _add_chunk(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, bias: tl.tensor, best: tl.tensor, weight: tl.tensor, total: tl.tensor,
    SCALE: tl.constexpr, KEY_AXIS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """One step of a running softmax. The first may have no `total`."""
    scores = tl.dot(q if KEY_AXIS else k, (k if KEY_AXIS else q).T, bias, input_precision="ieee")
    new_best = tl.maximum(best, tl.max(scores, KEY_AXIS, keep_dims=True) * SCALE)
    shares, decay = tl.exp2(scores * SCALE - new_best), tl.exp2(best - new_best)
    left, right = (shares.to(v.dtype), v) if KEY_AXIS else (v.T, shares.to(v.dtype))
    total = tl.dot(left, right, None if total is None else total * decay, input_precision="ieee")
    # The order of a reduction follows the tile's shape, so the shares are summed exactly, in units of 2^-23.
    units = tl.sum((shares + 1.0).to(tl.int32, bitcast=True) - ONE_AS_BITS, KEY_AXIS, keep_dims=True)
    return new_best, tl.fma(weight, decay, units.to(tl.float32) * 2.0**-23), total


@triton.jit
def _store_split(
    outputs: tl.tuple, offset: tl.tensor, served: tl.tensor, best: tl.tensor, weight: tl.tensor, total: tl.tensor,
    KEY_AXIS: tl.constexpr,
) -> None:  # fmt: skip
    """Each query's mean value and log weight."""
    means, log_weights, at = outputs
    weight = tl.maximum(weight, 0.5)  # changes only a query that saw no key
    mean, log_weight = (total * (1 / weight)).to(means.dtype.element_ty), best + _log2(weight)
    SIZE: tl.constexpr = mean.shape[KEY_AXIS]
    at, served = tl.expand_dims(at + offset, KEY_AXIS), tl.expand_dims(served, KEY_AXIS)
    tl.store(means + at * SIZE + tl.expand_dims(tl.arange(0, SIZE), 1 - KEY_AXIS), mean, mask=served)
    tl.store(log_weights + at, log_weight, mask=served)


@triton.jit
def _log2(x: tl.tensor) -> tl.tensor:
    """In one instruction, where `tl.log2` takes 25."""
    if INTERPRETED:
        result = tl.log2(x)
    else:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def _merge_kernel(
    means: tl.tensor, log_weights: tl.tensor, slots: tl.tensor, starts: tl.tensor, gain: tl.tensor, out: tl.tensor,
    out_scales: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
    SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row, head = tl.program_id(0), tl.arange(0, HEAD_BLOCK)[:, None]
    k = head * SIZE + tl.arange(0, SIZE)[None, :]
    gains = None if gain is None else tl.load(gain + k, mask=head < HEADS, other=0.0)
    slot = tl.load(slots + row).to(tl.int32)
    if starts is not None:
        slot -= tl.load(starts + row).to(tl.int32)
    log_weights += row * SPLITS * HEADS + head
    means += row * SPLITS * HEADS * SIZE + k
    wait_for_inputs(PDL)

    parts: tl.tuple = ()
    best = tl.full((HEAD_BLOCK, 1), NO_SCORE, tl.float32)
    for split in tl.static_range(SPLITS):
        written = head < tl.where(split * CHUNK <= slot, HEADS, 0)
        log_weight = tl.load(log_weights + split * HEADS, mask=written, other=NO_SCORE)
        parts += ((log_weight, tl.load(means + split * HEADS * SIZE, mask=written, other=0.0)),)
    for split in tl.static_range(SPLITS):
        best = tl.maximum(best, parts[split][0])
    weight = tl.zeros((HEAD_BLOCK, 1), tl.float32)
    total = tl.zeros((HEAD_BLOCK, SIZE), tl.float32)
    for pair in tl.static_range(0, SPLITS, 2):
        if pair * CHUNK <= slot:
            for i in tl.static_range(pair, min(pair + 2, SPLITS)):
                share = tl.exp2(parts[i][0] - best)
                weight += share
                total += share * parts[i][1].to(tl.float32)
    finish_row(total * (1 / weight), gains, eps, out, out_scales, k, HEADS * SIZE)
