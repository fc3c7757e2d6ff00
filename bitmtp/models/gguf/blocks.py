"""ggml's tensor types: the size of each, and the codes and scales in those that can hold ternary weights."""

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import gguf
import torch
from torch import Tensor

from bitmtp.quant.packing import PackedMatrix
from bitmtp.quant.ternary import Ternary

WrittenType = Literal["q4_0", "q2_0"]
TAIL_BYTES = 32  # after the blocks of a tensor that has one scale: that scale, then padding


class TensorType(NamedTuple):
    name: str
    id: int
    weights: int  # in a block
    size: int  # of a block, in bytes
    codes: Callable[[Tensor], Tensor] | None = None  # from a block's bytes, less its scale
    scale: Literal["first", "last", "tensor"] = "first"  # an fp16 in each block, or one fp32 after them all

    def bytes_of(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.weights * self.size + (TAIL_BYTES if self.scale == "tensor" else 0)

    def decode(self, rows: Tensor, tensor_scale: Tensor | None = None) -> Ternary:
        """From uint8 [rows, bytes], with a scale for each block. Some types also have codes beyond -1, 0 and 1."""
        assert self.codes
        blocks = rows.unflatten(1, (-1, self.size))
        if tensor_scale is not None:
            return Ternary(self.codes(blocks).flatten(1), tensor_scale.expand(blocks.shape[:2]))
        halves = blocks.view(torch.float16)
        body, scales = (
            (blocks[..., 2:], halves[..., 0]) if self.scale == "first" else (blocks[..., :-2], halves[..., -1])
        )
        return Ternary(self.codes(body).flatten(1), scales)


def _neighbours(*values: int) -> Callable[[Tensor], Tensor]:
    """Each byte holds consecutive weights, low bits first. One look-up gives all of them as one word."""
    bits = len(values).bit_length() - 1
    fields = torch.arange(256)[:, None] >> torch.arange(0, 8, bits) & len(values) - 1
    words = torch.tensor(values, dtype=torch.int8)[fields].view(torch.int64 if bits == 1 else torch.int32).flatten()
    return lambda body: words.to(body.device).index_select(0, body.int().flatten()).view(torch.int8).view(len(body), -1)


def _strided(run: int, shifts: Iterable[int], mask: int, zero: int) -> Callable[[Tensor], Tensor]:
    """In each `run` bytes, byte m holds weights m, m + run, and so on, at these shifts."""

    def codes(body: Tensor) -> Tensor:
        words = body.reshape(len(body), -1).clone().view(torch.int64).view(len(body), -1, run // 8)
        fields = torch.stack([words >> shift for shift in shifts], 2).view(torch.int8)
        return (fields & mask) - zero

    return codes


def _base_3(body: Tensor) -> Tensor:
    """A byte is a fraction whose digits in base 3 are five weights a run apart, or four in the last run."""
    fraction, digits = body.short(), []
    for _ in range(5):
        fraction = 3 * (fraction & 255)
        digits.append((fraction >> 8).to(torch.int8) - 1)
    runs = ((slice(0, 32), 5), (slice(32, 48), 5), (slice(48, 52), 4))
    return torch.cat([digit[..., run] for run, count in runs for digit in digits[:count]], -1)


Q1_0 = TensorType("Q1_0", 41, 128, 18, _neighbours(-1, 1))
Q2_0 = TensorType("Q2_0", 42, 64, 18, _neighbours(-1, 0, 1, 2))
PQ2_0 = TensorType("PQ2_0", 142, 128, 34, Q2_0.codes)
LEGACY_Q2_0 = PQ2_0._replace(name="Prism's Q2_0", id=Q2_0.id)
TQ1_0 = TensorType("TQ1_0", 34, 256, 54, _base_3, "last")
TQ2_0 = TensorType("TQ2_0", 35, 256, 66, _strided(32, (0, 2, 4, 6), 3, 1), "last")
I2_S = TensorType("I2_S", 36, 128, 32, _strided(32, (6, 4, 2, 0), 3, 1), "tensor")
Q4_0 = TensorType("Q4_0", 2, 32, 18, _strided(16, (0, 4), 15, 8))  # ternary only as we write it

TYPES = {kind.value: TensorType(kind.name, kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()} | {
    kind.id: kind for kind in (Q1_0, Q2_0, PQ2_0, TQ1_0, TQ2_0, I2_S, Q4_0)
}
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
WRITTEN: dict[WrittenType, TensorType] = {"q4_0": Q4_0, "q2_0": Q2_0}


def encode(matrix: PackedMatrix, kind: TensorType) -> Tensor:
    """int8 [out, blocks, 18]: an fp16 scale, then 16 bytes of offset codes."""
    codes, scales = matrix.unpack()
    if kind == Q2_0:  # 64 weights, four neighbours a byte
        a, b, c, d = (codes + 1).view(len(codes), -1, 16, 4).unbind(-1)
        body = a | b << 2 | c << 4 | d << 6
    else:  # 32 weights, the second half in the high nibbles
        low, high = (codes + 8).view(len(codes), -1, 2, 16).unbind(2)
        body = low | high << 4
    scales = scales.half().repeat_interleave(body.shape[1] // scales.shape[1], 1)
    return torch.cat([scales.contiguous().view(torch.int8).unflatten(1, (-1, 2)), body], -1)
