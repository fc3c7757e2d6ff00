"""From the bytes of a `PackedMatrix` to a tensor core's operand, without leaving the registers."""

import triton
import triton.language as tl

from bitmtp.kernels.triton.launch import INTERPRETED


@triton.jit
def unpack(packed: tl.tensor) -> tl.tensor:
    """[outputs, bytes of a group] to int8 [outputs, group], which hold 64 x each code."""
    fields = _stack(_field(packed, 0), _field(packed, 1), _field(packed, 2), _field(packed, 3))
    return fields.permute(0, 2, 1).reshape(packed.shape[0], 4 * packed.shape[1])


@triton.jit
def load_in_place(addresses: tl.tensor) -> tl.tensor:
    """Four bytes from each, straight to the thread that multiplies them.

    `tl.load` would go by shared memory, and so wait for one group before it asks for the next.
    """
    words = addresses.to(tl.pointer_type(tl.int32))
    if INTERPRETED:
        word = tl.load(words)
    else:
        word = tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [words], tl.int32, is_pure=True, pack=1)
    octets = _stack(word.to(tl.int8), (word >> 8).to(tl.int8), (word >> 16).to(tl.int8), (word >> 24).to(tl.int8))
    return octets.reshape(word.shape[0], 4 * word.shape[1])


@triton.jit
def _stack(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """On a new last axis. It only renames registers."""
    return tl.join(tl.join(a, c), tl.join(b, d)).reshape(a.shape[0], a.shape[1], 4)


@triton.jit
def _field(packed: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """64 x the code in each byte's field INDEX."""
    if INTERPRETED:
        field = ((packed.to(tl.int32) << (6 - 2 * INDEX)) & 0xC0).to(tl.int8)
    else:  # four bytes an instruction
        shift = tl.full(packed.shape, 6 - 2 * INDEX, tl.int32)
        field = tl.inline_asm_elementwise(
            "{ .reg .b32 t; shl.b32 t, $1, $2; and.b32 $0, t, 0xC0C0C0C0; }",
            "=r,r,r,r,r,r", [packed, shift], tl.int8, is_pure=True, pack=4,
        )  # fmt: skip
    return field
