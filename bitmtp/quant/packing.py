"""Four ternary codes a byte, in the order that the GPU kernel reads them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitmtp.quant.scheme import Quantization
from bitmtp.quant.ternary import Ternary

SLAB_WEIGHTS = 1 << 22  # larger matrices are converted in slabs of rows, to bound temporary memory


@dataclass(frozen=True)
class PackedMatrix:
    """Byte b of a group of G weights holds weights b, b + G/4, b + G/2 and b + 3G/4, low bits first.

    A code is two's complement, so shifting it to the top of its byte gives the int8 value 64 x code.
    """

    codes: Tensor  # int8 [groups, out, group_size / 4]
    scales: Tensor  # [groups, out], or [1, out] where a row's groups share one scale

    @classmethod
    def pack(cls, ternary: Ternary, group_size: int) -> "PackedMatrix":
        out = len(ternary.codes)
        words = (ternary.codes.contiguous() & 3).view(torch.int64)  # eight codes at a time: none leaves its byte
        a, b, c, d = words.view(out, -1, 4, group_size // 32).unbind(2)
        codes = (a | b << 2 | c << 4 | d << 6).transpose(0, 1).contiguous().view(torch.int8)
        return cls(codes, ternary.scales.expand(out, -1).T.contiguous())

    @classmethod
    def stack(cls, matrices: Sequence["PackedMatrix"]) -> "PackedMatrix":
        """One matrix with the output rows of all of these."""
        return cls(torch.cat([m.codes for m in matrices], 1), torch.cat([m.scales for m in matrices], 1))

    def unpack(self) -> Ternary:
        packed = self.codes.transpose(0, 1)
        return Ternary(torch.cat([packed << shift >> 6 for shift in (6, 4, 2, 0)], -1).flatten(1), self.scales.T)

    def __getitem__(self, rows: slice | Tensor) -> "PackedMatrix":
        return PackedMatrix(self.codes[:, rows], self.scales[:, rows])

    @property
    def group_size(self) -> int:
        return self.codes.shape[2] * 4

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[1], len(self.codes) * self.group_size


Weight = PackedMatrix | Tensor


def dense(weight: Weight) -> Tensor:
    return weight.unpack().dense() if isinstance(weight, PackedMatrix) else weight


def slabs(shape: Sequence[int], weights: int = SLAB_WEIGHTS) -> Iterator[slice]:
    """Ranges of rows that cover a matrix of this shape."""
    step = max(1, weights // shape[1])
    return (slice(start, start + step) for start in range(0, shape[0], step))


def separable_rows(shape: Sequence[int], scheme: Quantization) -> Iterable[slice]:
    """Slabs that can be quantised apart. One scale a tensor depends on all of its rows."""
    return [slice(None)] if scheme.per_tensor else slabs(shape)
