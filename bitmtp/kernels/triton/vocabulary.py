"""The two ends of a pass: tokens to vectors, and logits to tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels.operands import Activations
from bitmtp.kernels.triton.launch import launch, let_next_start, wait_for_inputs
from bitmtp.quant.packing import PackedMatrix, Weight

CHUNK = 4096
REFINED_CHUNK = 2048


def embed(table: Weight, tokens: Tensor) -> Tensor:
    vocabulary, size = table.shape
    out = torch.empty(tokens.numel(), size, dtype=torch.float32, device=tokens.device)
    values, scales = (table.codes, table.scales) if isinstance(table, PackedMatrix) else (table, None)
    _embed_kernel[(len(out),)](
        values, scales, tokens, out, VOCABULARY=vocabulary, SIZE=size, BLOCK=triton.next_power_of_2(size),
        GROUP=table.group_size if isinstance(table, PackedMatrix) else None, num_warps=8,
    )  # fmt: skip
    return out


def top_tokens(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, vocabulary = scores.shape
    chunks = triton.cdiv(vocabulary, CHUNK)
    partial = scores.new_empty(rows, chunks, count), scores.new_empty(rows, chunks, count)
    candidates = scores.new_empty(rows, chunks, count, dtype=torch.int32)
    tokens, confidence = scores.new_empty(count, rows, dtype=torch.int64), scores.new_empty(count, rows)
    launch(_top_of_chunk_kernel, (rows, chunks), scores, *partial, candidates, vocabulary, count, CHUNK)
    launch(
        _top_of_row_kernel, (rows,), *partial, candidates, tokens, confidence, vocabulary,
        CANDIDATES=chunks * count, COUNT=count, BLOCK=triton.next_power_of_2(chunks * count), num_warps=1,
    )  # fmt: skip
    return tokens, confidence


def refine(rough: Tensor, leaders: Tensor, x: Activations, head: Tensor, errors: Tensor) -> None:
    vocabulary, size = head.shape
    launch(
        _refine_kernel, (len(rough), triton.cdiv(vocabulary, REFINED_CHUNK)), rough, leaders, x.values, head, errors,
        VOCABULARY=vocabulary, SIZE=size, BLOCK=triton.next_power_of_2(size), CHUNK=REFINED_CHUNK,
    )  # fmt: skip


@triton.jit
def _embed_kernel(
    table: tl.tensor, scales: tl.tensor, tokens: tl.tensor, out: tl.tensor,
    VOCABULARY: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    row, k = tl.program_id(0), tl.arange(0, BLOCK)
    token = tl.load(tokens + row)
    if scales is None:
        values = tl.load(table + token * SIZE + k, mask=k < SIZE).to(tl.float32)
    else:
        BYTES: tl.constexpr = GROUP // 4
        group = k // GROUP * VOCABULARY + token
        packed = tl.load(table + group * BYTES + k % BYTES, mask=k < SIZE).to(tl.int32)
        field = (packed >> (k % GROUP // BYTES * 2)) & 3
        values = ((field ^ 2) - 2) * tl.load(scales + group, mask=k < SIZE).to(tl.float32)
    tl.store(out + row * SIZE + k, values, mask=k < SIZE)


@triton.jit
def _pop_best(values: tl.tensor, tokens: tl.tensor, NO_TOKEN: tl.constexpr) -> tl.tuple:
    """The best value, its token, and the values without it."""
    best = tl.max(values)
    token = tl.min(tl.where(values == best, tokens, NO_TOKEN))
    return best, token, tl.where(tokens == token, float("-inf"), values)


@triton.jit
def _top_of_chunk_kernel(
    scores: tl.tensor, maxima: tl.tensor, masses: tl.tensor, candidates: tl.tensor,
    VOCABULARY: tl.constexpr, COUNT: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    row, chunk = tl.program_id(0), tl.program_id(1)
    token, at = chunk * CHUNK + tl.arange(0, CHUNK), (row * tl.num_programs(1) + chunk) * COUNT
    wait_for_inputs(EARLY)
    values = tl.load(scores + row * VOCABULARY + token, mask=token < VOCABULARY, other=float("-inf"))
    for rank in tl.static_range(COUNT):
        best, choice, others = _pop_best(values, token, VOCABULARY - 1)
        tl.store(maxima + at + rank, best)
        tl.store(candidates + at + rank, choice)
        tl.store(masses + at + rank, 0.0 if rank else tl.sum(tl.exp(values - best)))  # the best stands for its chunk
        values = others


@triton.jit
def _top_of_row_kernel(
    maxima: tl.tensor, masses: tl.tensor, candidates: tl.tensor, tokens: tl.tensor, confidence: tl.tensor,
    VOCABULARY: tl.constexpr, CANDIDATES: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    row, k = tl.program_id(0), tl.arange(0, BLOCK)
    at, real = row * CANDIDATES + k, k < CANDIDATES
    wait_for_inputs(EARLY)
    values = tl.load(maxima + at, mask=real, other=float("-inf"))
    choices = tl.load(candidates + at, mask=real, other=0)
    highest = tl.max(values)
    mass = tl.sum(tl.load(masses + at, mask=real, other=0.0) * tl.exp(values - highest))
    for rank in tl.static_range(COUNT):
        best, token, values = _pop_best(values, choices, VOCABULARY - 1)
        tl.store(tokens + rank * tl.num_programs(0) + row, token)
        tl.store(confidence + rank * tl.num_programs(0) + row, tl.exp(best - highest) / mass)


@triton.jit
def _exact_logit(head: tl.tensor, token: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    k = tl.arange(0, values.shape[0])
    return tl.sum(tl.load(head + token.to(tl.int64) * SIZE + k, mask=k < SIZE, other=0.0) * values)


@triton.jit
def _refine_kernel(
    rough: tl.tensor, leaders: tl.tensor, x: tl.tensor, head: tl.tensor, errors: tl.tensor,
    VOCABULARY: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    row, k, lane = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, CHUNK)
    # Likely tokens have nearby ids, so they are dealt out eight at a time.
    tokens = (lane // 8 * tl.num_programs(1) + tl.program_id(1)) * 8 + lane % 8
    error = tl.load(errors + tokens, mask=tokens < VOCABULARY, other=0.0)
    rough += row * VOCABULARY
    wait_for_inputs(EARLY)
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
