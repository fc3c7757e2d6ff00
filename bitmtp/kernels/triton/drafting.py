"""The small operations around a drafter and its tree."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels import operands
from bitmtp.kernels.operands import Accepted, Activations, Cache, Contexts, Lookup, NormQuant, Rows, Selector
from bitmtp.kernels.triton.launch import launch, let_next_start, wait_for_inputs
from bitmtp.kernels.triton.paging import PAGE, locate
from bitmtp.kernels.triton.rowwise import empty_activations, row_options, store_int8, sum_and_max, sum_parts
from bitmtp.kernels.triton.vocabulary import table_arguments, table_row

SEARCHED_AT_ONCE = 1024  # tokens
LONGEST_MATCH = tl.constexpr(operands.LONGEST_MATCH)
CONCAT_EPS, MIN_CHANCE = tl.constexpr(operands.CONCAT_EPS), tl.constexpr(operands.MIN_CHANCE)
COPY_BIAS = tl.constexpr(operands.COPY_BIAS)


def commit(cache: Cache, rows: Rows, accepted: Accepted, tokens: Tensor, contexts: Contexts | None) -> None:
    layers, page_count, heads, _, size = cache.layers.shape
    moves, features = rows.ancestors is not None, contexts.rows.shape[1] if contexts else 1
    launch(
        _commit_kernel, (len(tokens), 1 + moves * layers * heads), cache.layers if moves else None, cache.tokens,
        rows.slots, rows.pages, *accepted, tokens, *(contexts or (None, None)), rows.slots.shape[1],
        rows.pages.shape[1], page_count, HEADS=heads, SIZE=size, DEPTHS=tokens.shape[1], FEATURES=features,
        BLOCK=triton.next_power_of_2(features),
    )  # fmt: skip


def find_copies(texts: Tensor, pages: Tensor, newest: Tensor, count: int) -> tuple[Tensor, Tensor]:
    copies, matched = newest.new_empty(len(newest), count), torch.empty_like(newest)
    launch(
        _find_copies_kernel, (len(newest),), texts, pages, newest, copies, matched, pages.shape[1],
        COUNT=count, LANES=triton.next_power_of_2(count), BLOCK=SEARCHED_AT_ONCE, num_warps=8,
    )  # fmt: skip
    return copies, matched


def norm_concat(parts: Sequence[Tensor | Lookup], centres: Tensor | None) -> Activations:
    if isinstance(first := parts[0], Lookup):
        rows, size, device = first.indices.numel(), first.table.shape[1], first.indices.device
    else:
        (rows, size), device = first.shape, first.device
    out = empty_activations(rows, len(parts) * size, NormQuant(None, 0.0, torch.int8), device)
    sources = tuple(
        (table_arguments(part.table), part.indices) if isinstance(part, Lookup) else (table_arguments(part),)
        for part in parts
    )
    launch(
        _norm_concat_kernel, (rows,), sources, centres, *out, size, triton.next_power_of_2(size), **row_options(size)
    )
    return out


def raise_hints(logits: Tensor, gates: Tensor, selector: Selector, hints: Tensor, matched: Tensor) -> None:
    launch(
        _raise_hints_kernel, (len(logits),), logits, gates, selector.copy, hints, matched, VOCABULARY=logits.shape[1],
        SPLIT_K=len(gates), RANK=gates.shape[2], DRAFTS=hints.shape[1], num_warps=1,
    )  # fmt: skip


def rescore_candidates(
    tokens: Tensor, confidence: Tensor, gates: Tensor, selector: Selector, newest: Tensor
) -> tuple[Tensor, Tensor]:
    (count, rows), (batch, drafts) = tokens.shape, newest.shape
    candidates, chances = tokens.new_empty(batch, drafts * count), confidence.new_empty(batch, drafts * count * count)
    launch(
        _rescore_kernel, (rows,), tokens, confidence, gates, selector.previous, selector.candidate, newest, candidates,
        chances, SPLIT_K=len(gates), RANK=gates.shape[2], DRAFTS=drafts, COUNT=count,
    )  # fmt: skip
    return candidates, chances


@triton.jit(do_not_specialize=["width", "table_width", "page_count"])
def _commit_kernel(
    layers: tl.tensor, texts: tl.tensor, slots: tl.tensor, tables: tl.tensor, path: tl.tensor, last: tl.tensor,
    tokens: tl.tensor, contexts: tl.tensor, newest_contexts: tl.tensor, width: tl.tensor, table_width: tl.tensor,
    page_count: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, DEPTHS: tl.constexpr, FEATURES: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A sequence's first program notes its tokens and context, and each other moves one head of one layer."""
    let_next_start(PDL)
    sequence, part, depth = tl.program_id(0), tl.program_id(1) - 1, tl.arange(0, DEPTHS)
    table, cached = tables + sequence * table_width, tl.load(slots + sequence * width)
    in_text, in_layer = locate(table, cached + 1 + depth, 1), locate(table, cached + depth[:, None], HEADS)
    wait_for_inputs(PDL)
    if part < 0:
        tl.store(texts + in_text, tl.load(tokens + sequence * DEPTHS + depth))
        if contexts is not None:
            k = tl.arange(0, BLOCK)
            row = sequence * width + tl.load(last + sequence)
            context = tl.load(contexts + row * FEATURES + k, mask=k < FEATURES)
            tl.store(newest_contexts + sequence * FEATURES + k, context, mask=k < FEATURES)
    elif layers is not None:
        head = part // HEADS * page_count.to(tl.int64) * HEADS + part % HEADS
        at = layers + head * PAGE * SIZE + tl.arange(0, SIZE)[None, :]
        rows = tl.load(path + sequence * DEPTHS + depth)[:, None]
        moved = tl.load(at + locate(table, cached + rows, HEADS) * SIZE, mask=rows > depth[:, None])
        tl.debug_barrier()  # one row's new slot may be another's old one
        tl.store(at + in_layer * SIZE, moved, mask=rows > depth[:, None])


@triton.jit
def _token_at(texts: tl.tensor, table: tl.tensor, positions: tl.tensor, newest: tl.tensor) -> tl.tensor:
    """-1 before the text's start."""
    return tl.load(texts + locate(table, tl.maximum(tl.minimum(positions, newest), 0), 1), positions >= 0, other=-1)


@triton.jit(do_not_specialize=["table_width"])
def _find_copies_kernel(
    texts: tl.tensor, tables: tl.tensor, newests: tl.tensor, copies: tl.tensor, matched: tl.tensor,
    table_width: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    wait_for_inputs(PDL)
    sequence, capacity = tl.program_id(0), table_width * PAGE
    table, newest = tables + sequence * table_width, tl.load(newests + sequence).to(tl.int32)
    bests = tl.zeros((BLOCK,), tl.int32)  # ordered by the match's length, then by its end
    for first in range(0, newest, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        matching, lengths = ends < newest, tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(LONGEST_MATCH):
            matching &= _token_at(texts, table, ends - back, newest) == _token_at(texts, table, newest - back, newest)
            lengths += matching.to(tl.int32)
        bests = tl.maximum(bests, tl.where(ends < newest, lengths * capacity + ends, 0))
    best, lane = tl.max(bests), tl.arange(0, LANES)
    end = tl.where(newest > 0, best % capacity, -1)
    copied = _token_at(texts, table, end + 1 + lane % (newest - end), newest)
    tl.store(copies + sequence * COUNT + lane, copied, mask=lane < COUNT)
    tl.store(matched + sequence, best // capacity)


@triton.jit
def _norm_concat_kernel(
    parts: tl.tuple, centres: tl.tensor, out: tl.tensor, out_scales: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A part is a table and, if it is a `Lookup`, its indices."""
    let_next_start(PDL)
    row, k = tl.program_id(0), tl.max_contiguous(tl.arange(0, BLOCK), 4)
    wait_for_inputs(PDL)
    loaded: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        values = table_row(parts[i][0], row if len(parts[i]) == 1 else tl.load(parts[i][1] + row), k, SIZE)
        loaded += (values if centres is None else values - tl.load(centres + i * SIZE + k, mask=k < SIZE, other=0.0),)
    norms: tl.tuple = ()
    largest = 0.0
    for i in tl.static_range(len(parts)):
        squares, own_largest = sum_and_max(loaded[i] * loaded[i], tl.abs(loaded[i]))
        norms += (tl.rsqrt(squares * (1 / SIZE) + CONCAT_EPS),)
        largest = tl.maximum(largest, own_largest * norms[i])
    for i in tl.static_range(len(parts)):
        store_int8(out + (row * len(parts) + i) * SIZE + k, out_scales + row, loaded[i], norms[i], largest, k < SIZE)


@triton.jit
def _gate(gates: tl.tensor, SPLIT_K: tl.constexpr, RANK: tl.constexpr) -> tl.tensor:
    k = tl.arange(0, RANK)
    return sum_parts(gates + tl.program_id(0) * RANK + k, k < RANK, tl.num_programs(0) * RANK, SPLIT_K)


@triton.jit
def _raise_hints_kernel(
    logits: tl.tensor, gates: tl.tensor, copy: tl.tensor, hints: tl.tensor, matched: tl.tensor,
    VOCABULARY: tl.constexpr, SPLIT_K: tl.constexpr, RANK: tl.constexpr, DRAFTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row, weights = tl.program_id(0), tl.load(copy + tl.arange(0, RANK))
    at, is_match = logits + row * VOCABULARY + tl.load(hints + row), tl.load(matched + row // DRAFTS) > 0
    wait_for_inputs(PDL)
    x = tl.sum(_gate(gates, SPLIT_K, RANK) * weights) + COPY_BIAS
    tl.store(at, tl.load(at) + tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x))), mask=is_match)


@triton.jit
def _rescore_kernel(
    tokens: tl.tensor, confidence: tl.tensor, gates: tl.tensor, as_previous: tl.tensor, as_candidate: tl.tensor,
    newest: tl.tensor, candidates: tl.tensor, chances: tl.tensor,
    SPLIT_K: tl.constexpr, RANK: tl.constexpr, DRAFTS: tl.constexpr, COUNT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row, rank, k = tl.program_id(0), tl.arange(0, COUNT), tl.arange(0, RANK)[None, :]
    at, before = rank * tl.num_programs(0) + row, tl.load(newest + row)
    wait_for_inputs(PDL)
    own, shares = tl.load(tokens + at), tl.load(confidence + at)
    previous = tl.where(row % DRAFTS > 0, tl.load(tokens + tl.maximum(at - 1, 0)), before)
    gated = tl.load(as_previous + previous[:, None] * RANK + k).to(tl.float32) + _gate(gates, SPLIT_K, RANK)[None, :]
    vectors = tl.load(as_candidate + own[:, None] * RANK + k).to(tl.float32)
    scores = tl.dot(gated * tl.sigmoid(gated), vectors.T)
    scores += tl.log(tl.maximum(shares, MIN_CHANCE))[None, :]
    odds = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    tl.store(candidates + row * COUNT + rank, own)
    pair = (row * COUNT + rank[:, None]) * COUNT + rank[None, :]
    tl.store(chances + pair, odds * (tl.sum(shares) / tl.sum(odds, 1, keep_dims=True)))
