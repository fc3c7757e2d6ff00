"""Top-k and top-p cuts, and Gumbel noise.

A cut is found without sorting, four bits at a time, on integers
that order as the logits do: one kernel weighs what lies above each of 16 candidates, and the next picks one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels import noise, operands
from bitmtp.kernels.operands import Sampler
from bitmtp.kernels.triton.launch import NO_SCORE, launch, let_next_start, wait_for_inputs
from bitmtp.kernels.triton.portable import for_triton

CHUNK = 1024
LOWEST_KEY = tl.constexpr(-(2**31))
TINY = tl.constexpr(operands.TINY)
random_bits = for_triton(noise.random_bits)


def perturb(logits: Tensor, positions: Tensor, sampler: Sampler) -> Tensor:
    (rows, vocabulary), width = logits.shape, positions.shape[1]
    floors: tuple[Tensor, ...] = ()  # the lowest key that each cut keeps
    if sampler.top_k is not None:
        floors += (_find_cut(logits, width, floors, sampler.top_k, None),)
    if sampler.top_p is not None:
        floors += (_find_cut(logits, width, floors, sampler.top_p, sampler.temperature),)
    scores = torch.empty_like(logits)
    launch(
        _perturb_kernel, (rows, triton.cdiv(vocabulary, CHUNK)), logits, floors, positions, sampler.seed,
        sampler.temperature, scores, width, vocabulary, CHUNK,
    )  # fmt: skip
    return scores


def _find_cut(
    logits: Tensor, width: int, floors: tuple[Tensor, ...], wanted: Tensor, temperature: Tensor | None
) -> Tensor:
    """Each row's highest key at or above which lie `wanted` tokens or, with a temperature, that share of the mass."""
    rows, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, CHUNK)
    weights, maxima = logits.new_empty(rows, chunks, 16), logits.new_empty(rows, chunks)
    cut, target = logits.new_empty(rows, dtype=torch.int32), logits.new_empty(rows)
    for shift in range(28, -1, -4):
        launch(_weigh_kernel, (rows, chunks), logits, floors, temperature, cut, weights, maxima, width, shift,
               vocabulary, CHUNK, num_warps=1)  # fmt: skip
        launch(_pick_kernel, (rows,), weights, maxima, wanted, temperature, cut, target, width, shift,
               CHUNKS=chunks, BLOCK=triton.next_power_of_2(chunks))  # fmt: skip
    return cut


@triton.jit
def _load_kept(logits: tl.tensor, floors: tl.tuple, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """This program's tokens, their logits and keys, and which of them no earlier cut has excluded."""
    row, token = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    kept = token < VOCABULARY
    values = tl.load(logits + row * VOCABULARY + token, mask=kept, other=NO_SCORE)
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    for cut in tl.static_range(len(floors)):
        kept &= keys >= tl.load(floors[cut] + row)
    return token, values, keys, kept


@triton.jit
def _so_far(cut: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The digits of the row's cut above this one."""
    return tl.load(cut + tl.program_id(0), mask=shift < 28, other=LOWEST_KEY)


@triton.jit(do_not_specialize=["width", "shift"])
def _weigh_kernel(
    logits: tl.tensor, floors: tl.tuple, temperature: tl.tensor, cut: tl.tensor, weights: tl.tensor,
    maxima: tl.tensor, width: tl.tensor, shift: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row = tl.program_id(0)
    at = row * tl.num_programs(1) + tl.program_id(1)
    wait_for_inputs(PDL)
    _, values, keys, kept = _load_kept(logits, floors, VOCABULARY, CHUNK)
    weight = tl.where(kept, 1.0, 0.0)
    if temperature is not None:
        best = tl.max(values)
        tl.store(maxima + at, best)
        weight *= tl.exp((values - best) / tl.maximum(tl.load(temperature + row // width), TINY))
    so_far = _so_far(cut, shift)
    for digit in tl.static_range(16):
        tl.store(weights + at * 16 + digit, tl.sum(tl.where(keys >= so_far ^ (digit << shift), weight, 0.0)))


@triton.jit(do_not_specialize=["width", "shift"])
def _pick_kernel(
    weights: tl.tensor, maxima: tl.tensor, wanted: tl.tensor, temperature: tl.tensor, cut: tl.tensor,
    target: tl.tensor, width: tl.tensor, shift: tl.tensor,
    CHUNKS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row, digit, chunk = tl.program_id(0), tl.arange(0, 16), tl.arange(0, BLOCK)[:, None]
    at = row * CHUNKS + chunk
    wait_for_inputs(PDL)
    parts = tl.load(weights + at * 16 + digit[None, :], mask=chunk < CHUNKS, other=0.0)
    enough = tl.load(wanted + row // width)
    if temperature is not None:
        best = tl.load(maxima + at, mask=chunk < CHUNKS, other=NO_SCORE)
        parts *= tl.exp((best - tl.max(best)) / tl.maximum(tl.load(temperature + row // width), TINY))
    above = tl.sum(parts, 0)
    if temperature is not None:  # only the first round sees the whole mass
        enough = tl.load(target + row, mask=shift < 28, other=enough * tl.max(above))
    found = _so_far(cut, shift) ^ (tl.max(tl.where(above >= enough, digit, 0)) << shift)
    tl.debug_barrier()
    tl.store(target + row, enough)
    tl.store(cut + row, found)


@triton.jit(do_not_specialize=["width"])
def _perturb_kernel(
    logits: tl.tensor, floors: tl.tuple, positions: tl.tensor, seed: tl.tensor, temperature: tl.tensor,
    scores: tl.tensor, width: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row = tl.program_id(0)
    wait_for_inputs(PDL)
    token, values, _, kept = _load_kept(logits, floors, VOCABULARY, CHUNK)
    bits = random_bits(tl.load(seed + row // width), tl.load(positions + row), token.to(tl.int64))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners have the smallest draws, for which 1 - uniform would lose the digits.
    exponential = tl.where(uniform < 2.0**-8, uniform * (1 + uniform / 2), -tl.log(1 - uniform))
    values -= tl.load(temperature + row // width) * tl.log(exponential)
    tl.store(scores + row * VOCABULARY + token, tl.where(kept, values, NO_SCORE), mask=token < VOCABULARY)
