"""Finding a sequence's slots in the paged KV cache."""

import triton
import triton.language as tl

from bitmtp.kernels import operands

PAGE = tl.constexpr(operands.PAGE)


@triton.jit
def locate(table: tl.tensor, slots: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Where the first head has these slots, in a layer of [pages, HEADS, PAGE] vectors. Slots are never negative."""
    slots = tl.cast(slots, tl.uint32)
    return tl.load(table + slots // PAGE).to(tl.int64) * (HEADS * PAGE) + slots % PAGE
