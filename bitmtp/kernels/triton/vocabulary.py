"""The two ends of a pass: tokens to vectors, and logits to tokens."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels.operands import Activations
from bitmtp.kernels.triton.launch import NO_SCORE, launch, let_next_start, wait_for_inputs
from bitmtp.quant.packing import PackedMatrix, Weight

CHUNK = 4096
REFINED_CHUNK = 2048
MAX_BINS = 512  # of a row, so that one warp can rank their winners


def embed(table: Weight, tokens: Tensor) -> Tensor:
    size = table.shape[1]
    out = torch.empty(tokens.numel(), size, dtype=torch.float32, device=tokens.device)
    launch(
        _embed_kernel, (len(out),), table_arguments(table), tokens, out, size, triton.next_power_of_2(size),
        pdl=False, num_warps=8,
    )  # fmt: skip
    return out


def table_arguments(table: Weight) -> tuple[Any, ...]:
    """The table as `table_row` takes it: (values,), or (codes, scales, rows, group size)."""
    if isinstance(table, PackedMatrix):
        return table.codes, table.scales, tl.constexpr(table.shape[0]), tl.constexpr(table.group_size)
    return (table,)


def top_tokens(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Tokens are dealt into a few hundred bins, whose winners are ranked. A runner-up that shares its bin with a better
    token is missed. The top token is exact, and only drafts use the others."""
    rows, vocabulary = scores.shape
    chunks = triton.cdiv(vocabulary, CHUNK)
    bins = 1 if count == 1 else max(MAX_BINS // triton.next_power_of_2(chunks), 1)  # of a chunk
    maxima, masses = scores.new_empty(rows, chunks * bins), scores.new_empty(rows, chunks * bins)
    winners = torch.empty_like(maxima, dtype=torch.int32)
    tokens, confidence = scores.new_empty(count, rows, dtype=torch.int64), scores.new_empty(count, rows)
    launch(_top_of_bins_kernel, (rows, chunks), scores, maxima, masses, winners, vocabulary, bins, CHUNK)
    launch(
        _top_of_row_kernel, (rows,), maxima, masses, winners, tokens, confidence, vocabulary,
        CANDIDATES=chunks * bins, COUNT=count, BLOCK=triton.next_power_of_2(chunks * bins), num_warps=1,
    )  # fmt: skip
    return tokens, confidence


def refine(rough: Tensor, leaders: Tensor, x: Activations, head: Tensor, errors: Tensor) -> None:
    vocabulary, size = head.shape
    launch(
        _refine_kernel, (len(rough), triton.cdiv(vocabulary, REFINED_CHUNK)), rough, leaders, x.values, head, errors,
        VOCABULARY=vocabulary, SIZE=size, BLOCK=triton.next_power_of_2(size), CHUNK=REFINED_CHUNK,
    )  # fmt: skip


@triton.jit
def table_row(table: tl.tuple, index: tl.tensor, k: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The features `k` of one row of a dense or packed table, and zero from SIZE on."""
    if len(table) == 1:
        values = tl.load(table[0] + index * SIZE + k, mask=k < SIZE, other=0).to(tl.float32)
    else:
        GROUP: tl.constexpr = table[3]
        BYTES: tl.constexpr = GROUP // 4
        group = k // GROUP * table[2] + index
        packed = tl.load(table[0] + group * BYTES + k % BYTES, mask=k < SIZE, other=0).to(tl.int32)
        field = (packed >> (k % GROUP // BYTES * 2)) & 3
        values = ((field ^ 2) - 2) * tl.load(table[1] + group, mask=k < SIZE, other=0.0).to(tl.float32)
    return values


@triton.jit
def _embed_kernel(
    table: tl.tuple, tokens: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    row, k = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out + row * SIZE + k, table_row(table, tl.load(tokens + row), k, SIZE), mask=k < SIZE)


@triton.jit
def _top_of_bins_kernel(
    scores: tl.tensor, maxima: tl.tensor, masses: tl.tensor, winners: tl.tensor,
    VOCABULARY: tl.constexpr, BINS: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """For each bin: its best score, that token, and its softmax mass relative to that."""
    let_next_start(PDL)
    row, chunk, chunks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    line, own = tl.arange(0, CHUNK // BINS)[:, None], tl.arange(0, BINS)[None, :]
    # Likely tokens have nearby ids, so neighbours go to different bins.
    token = chunk * CHUNK + line if BINS == 1 else (line * chunks + chunk) * BINS + own
    at = (row * chunks + chunk) * BINS + own
    wait_for_inputs(PDL)
    values = tl.load(scores + row * VOCABULARY + token, mask=token < VOCABULARY, other=float("-inf"))
    best = tl.maximum(tl.max(values, 0, keep_dims=True), NO_SCORE)
    tl.store(maxima + at, best)
    tl.store(winners + at, tl.min(tl.where(values == best, token, VOCABULARY - 1), 0, keep_dims=True))
    tl.store(masses + at, tl.sum(tl.exp(values - best), 0, keep_dims=True))


@triton.jit
def _top_of_row_kernel(
    maxima: tl.tensor, masses: tl.tensor, candidates: tl.tensor, tokens: tl.tensor, confidence: tl.tensor,
    VOCABULARY: tl.constexpr, CANDIDATES: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row, k = tl.program_id(0), tl.arange(0, BLOCK)
    at, real = row * CANDIDATES + k, k < CANDIDATES
    wait_for_inputs(PDL)
    values = tl.load(maxima + at, mask=real, other=float("-inf"))
    choices = tl.load(candidates + at, mask=real, other=0)
    highest = tl.max(values)
    mass = tl.sum(tl.load(masses + at, mask=real, other=0.0) * tl.exp(values - highest))
    for rank in range(COUNT):
        best = tl.max(values)
        token = tl.min(tl.where(values == best, choices, VOCABULARY - 1))
        values = tl.where(choices == token, float("-inf"), values)
        tl.store(tokens + rank * tl.num_programs(0) + row, token)
        tl.store(confidence + rank * tl.num_programs(0) + row, tl.exp(best - highest) / mass)


@triton.jit
def _exact_logit(head: tl.tensor, token: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    k = tl.arange(0, values.shape[0])
    return tl.sum(tl.load(head + token.to(tl.int64) * SIZE + k, mask=k < SIZE, other=0.0) * values)


@triton.jit
def _refine_kernel(
    rough: tl.tensor, leaders: tl.tensor, x: tl.tensor, head: tl.tensor, errors: tl.tensor,
    VOCABULARY: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row, k, lane = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, CHUNK)
    # Likely tokens have nearby ids, so they are dealt out eight at a time.
    tokens = (lane // 8 * tl.num_programs(1) + tl.program_id(1)) * 8 + lane % 8
    error = tl.load(errors + tokens, mask=tokens < VOCABULARY, other=0.0)
    rough += row * VOCABULARY
    wait_for_inputs(PDL)
    leader = tl.load(leaders + row)
    logits = tl.load(rough + tokens, mask=tokens < VOCABULARY, other=float("-inf"))
    values = tl.load(x + row * SIZE + k, mask=k < SIZE, other=0.0).to(tl.float32)
    floor = _exact_logit(head, leader, values, SIZE)
    might_win = (logits + tl.sqrt(tl.sum(values * values)) * error > floor) | (tokens == leader)
    rivals = tl.where(might_win, tokens, VOCABULARY)
    token = tl.min(rivals)
    while token < VOCABULARY:
        tl.store(rough + token, _exact_logit(head, token, values, SIZE))
        token = tl.min(tl.where(rivals > token, rivals, VOCABULARY))
