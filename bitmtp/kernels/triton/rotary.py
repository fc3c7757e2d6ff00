"""From a layer's queries, keys and values to rotated queries and the cache."""

import triton
import triton.language as tl
from torch import Tensor

from bitmtp.kernels.operands import Rows
from bitmtp.kernels.triton.launch import launch, let_next_start, wait_for_inputs
from bitmtp.kernels.triton.paging import PAGE, locate
from bitmtp.kernels.triton.rowwise import AMPLE_REGISTERS, sum_parts

HEADS_A_PROGRAM = 8


def rotate(qkv: Tensor, gains: Tensor | None, eps: float, angles: Tensor, rows: Rows, cache: Tensor) -> Tensor:
    return _rotate(qkv, gains, eps, angles, rows, cache[None])


def store_kv(kv: Tensor, gains: Tensor, eps: float, angles: Tensor, rows: Rows, layers: Tensor) -> None:
    _rotate(kv, gains, eps, angles, rows, layers)


def _rotate(qkv: Tensor, gains: Tensor | None, eps: float, angles: Tensor, rows: Rows, cache: Tensor) -> Tensor:
    (parts, count, features), (layers, page_count, stored_heads, _, size) = qkv.shape, cache.shape
    heads = features // layers // size - stored_heads
    queries = cache.new_empty(count, heads, size)
    launch(
        _rotate_kernel, (count, triton.cdiv(heads + stored_heads, HEADS_A_PROGRAM), layers), qkv, gains, angles,
        rows.slots, rows.positions, rows.pages, queries, cache, count, rows.slots.shape[1], rows.pages.shape[1],
        page_count, eps, SPLIT_K=parts, LAYERS=layers, HEADS=heads, KV_HEADS=stored_heads // 2, SIZE=size,
        BLOCK=HEADS_A_PROGRAM, maxnreg=AMPLE_REGISTERS,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["rows", "width", "table_width", "page_count"])
def _rotate_kernel(
    qkv: tl.tensor, gains: tl.tensor, angles: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    tables: tl.tensor, queries: tl.tensor, cache: tl.tensor, rows: tl.tensor, width: tl.tensor,
    table_width: tl.tensor, page_count: tl.tensor, eps: tl.tensor,
    SPLIT_K: tl.constexpr, LAYERS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    HALF: tl.constexpr = SIZE // 2
    FEATURES: tl.constexpr = LAYERS * (HEADS + 2 * KV_HEADS) * SIZE
    layer = tl.program_id(2) if LAYERS > 1 else 0
    row, head, d = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, HALF)
    real, turns = head < HEADS + 2 * KV_HEADS, head < HEADS + KV_HEADS  # values are stored as they are
    angles += tl.load(positions + row) * SIZE + d + 0 * head
    cos, sin = tl.load(angles, mask=turns, other=1.0), tl.load(angles + HALF, mask=turns, other=0.0)
    if gains is not None:
        gains += layer * 2 * SIZE + tl.where(head < HEADS, 0, SIZE) + d
        low_gain, high_gain = tl.load(gains, mask=turns, other=1.0), tl.load(gains + HALF, mask=turns, other=1.0)
    queries += (row * HEADS + head) * SIZE + d
    cache += (layer * page_count.to(tl.int64) * 2 * KV_HEADS + head - HEADS) * PAGE * SIZE + d
    cache += locate(tables + row // width * table_width, tl.load(slots + row), 2 * KV_HEADS) * SIZE
    qkv += row * FEATURES + layer * (FEATURES // LAYERS) + head * SIZE + d
    wait_for_inputs(PDL)

    low, high = sum_parts(qkv, real, rows * FEATURES, SPLIT_K), sum_parts(qkv + HALF, real, rows * FEATURES, SPLIT_K)
    if gains is not None:
        norm = tl.where(turns, tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) * (1 / SIZE) + eps), 1.0)
        low, high = low * norm * low_gain, high * norm * high_gain
    out = tl.where(head < HEADS, queries, cache)
    tl.store(out, (low * cos - high * sin).to(out.dtype.element_ty), mask=real)
    tl.store(out + HALF, (high * cos + low * sin).to(out.dtype.element_ty), mask=real)
