"""The two ends of a pass: tokens to vectors, and logits to tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels.triton.launch import launch, let_next_start, wait_for_inputs
from bitmtp.quant.packing import PackedMatrix, Weight

CHUNK = 4096


def embed(table: Weight, tokens: Tensor) -> Tensor:
    vocabulary, size = table.shape
    out = torch.empty(tokens.numel(), size, dtype=torch.float32, device=tokens.device)
    values, scales = (table.codes, table.scales) if isinstance(table, PackedMatrix) else (table, None)
    _embed_kernel[(len(out),)](
        values, scales, tokens, out, VOCABULARY=vocabulary, SIZE=size, BLOCK=triton.next_power_of_2(size),
        GROUP=table.group_size if isinstance(table, PackedMatrix) else None, num_warps=8,
    )  # fmt: skip
    return out


def top_token(logits: Tensor) -> tuple[Tensor, Tensor]:
    rows, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, CHUNK)
    partial = logits.new_empty(rows, chunks), logits.new_empty(rows, chunks)
    candidates = logits.new_empty(rows, chunks, dtype=torch.int32)
    tokens, confidence = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    launch(_top_of_chunk_kernel, (rows, chunks), logits, *partial, candidates, vocabulary, chunks, CHUNK)
    launch(
        _top_of_row_kernel, (rows,), *partial, candidates, tokens, confidence,
        CHUNKS=chunks, BLOCK=triton.next_power_of_2(chunks), num_warps=1,
    )  # fmt: skip
    return tokens, confidence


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
def _top_of_chunk_kernel(
    logits: tl.tensor, maxima: tl.tensor, masses: tl.tensor, candidates: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    row, chunk = tl.program_id(0), tl.program_id(1)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    wait_for_inputs(EARLY)
    values = tl.load(logits + row * VOCABULARY + token, mask=token < VOCABULARY, other=float("-inf"))
    best = tl.max(values)
    tl.store(maxima + row * CHUNKS + chunk, best)
    tl.store(masses + row * CHUNKS + chunk, tl.sum(tl.exp(values - best)))
    tl.store(candidates + row * CHUNKS + chunk, tl.min(tl.where(values == best, token, VOCABULARY - 1)))


@triton.jit
def _top_of_row_kernel(
    maxima: tl.tensor, masses: tl.tensor, candidates: tl.tensor, tokens: tl.tensor, confidence: tl.tensor,
    CHUNKS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(EARLY)
    row, chunk = tl.program_id(0), tl.arange(0, BLOCK)
    at, real = row * CHUNKS + chunk, chunk < CHUNKS
    wait_for_inputs(EARLY)
    values = tl.load(maxima + at, mask=real, other=float("-inf"))
    choices = tl.load(candidates + at, mask=real, other=0)
    best = tl.max(values)
    mass = tl.sum(tl.load(masses + at, mask=real, other=0.0) * tl.exp(values - best))
    tl.store(tokens + row, tl.min(tl.where(values == best, choices, tl.max(choices))))
    tl.store(confidence + row, 1 / mass)
