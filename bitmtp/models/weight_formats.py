"""The formats in which files hold a ternary matrix, and how each becomes a `PackedMatrix`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from bitmtp.errors import BitMTPError
from bitmtp.models.architecture import Architecture
from bitmtp.models.model import pack_matrix
from bitmtp.models.shards import Tensors
from bitmtp.quant.packing import PackedMatrix
from bitmtp.quant.scheme import EMBEDDING, HEAD, Quantization
from bitmtp.quant.ternary import Ternary, read_grid

Parts = dict[str, list[tuple[int, ...]]]


@dataclass(frozen=True)
class WeightFormat(ABC):
    scheme: Quantization

    def parts(self, name: str, shape: tuple[int, ...]) -> Parts:
        """The tensors that hold a matrix, each with the shapes that it may have."""
        return {name: [shape]}

    @abstractmethod
    def read(self, shards: Tensors, name: str, device: torch.device) -> PackedMatrix: ...


class Latent(WeightFormat):
    """Training weights, still to be quantised: the BitMTP authors' checkpoints, BitNet's bf16 masters."""

    def read(self, shards: Tensors, name: str, device: torch.device) -> PackedMatrix:
        return pack_matrix(shards.read(name), self.scheme, device)


@dataclass(frozen=True)
class Grid(WeightFormat):
    """Floats that are each code x scale: exactly in our training runs, and to within `noise` in Bonsai's releases."""

    noise: float = 0.0

    def read(self, shards: Tensors, name: str, device: torch.device) -> PackedMatrix:
        def as_stored(weights: Tensor, scheme: Quantization) -> Ternary:
            if (ternary := read_grid(weights, scheme, self.noise)) is None:
                raise BitMTPError(
                    f"tensor {name} in {shards.entries[name].file} is off the ternary grid. If the file is not "
                    "damaged, pass model.weights=latent to quantise it or model.weights=float for a float model"
                )
            return ternary

        return pack_matrix(shards.read(name), self.scheme, device, as_stored)


class Packed(WeightFormat):
    """Our own packed folders: the two tensors of a `PackedMatrix`."""

    STEM: ClassVar = "packed"  # under the usual name, Transformers would quietly run random weights

    def parts(self, name: str, shape: tuple[int, ...]) -> Parts:
        outputs, group = shape[0], self.scheme.group_size
        groups = shape[1] // group
        return {
            f"{name}.codes": [(groups, outputs, group // 4)],
            f"{name}.scales": [(1 if self.scheme.per_tensor else groups, outputs)],
        }

    def read(self, shards: Tensors, name: str, device: torch.device) -> PackedMatrix:
        codes, scales = (shards.read(f"{name}.{part}").to(device, copy=True) for part in ("codes", "scales"))
        if codes.dtype != torch.int8 or (codes & ~(codes << 1) & ~0b01010101).any():  # a field of 0b10
            raise _not_ternary(shards, f"{name}.codes")
        return PackedMatrix(codes, scales)


@dataclass(frozen=True)
class BitNetPacked(WeightFormat):
    """Transformers' packing: field i of byte [r, c] holds code [r + i x out / 4, c] plus one."""

    scale_divides: bool

    def parts(self, name: str, shape: tuple[int, ...]) -> Parts:
        return {name: [(shape[0] // 4, shape[1])], f"{name}_scale": [(1,), ()]}

    def read(self, shards: Tensors, name: str, device: torch.device) -> PackedMatrix:
        packed, scale = shards.read(name).to(device), shards.read(f"{name}_scale").to(device).view(1, 1)
        if packed.dtype != torch.uint8 or (packed & packed >> 1 & 0b01010101).any():  # a field of 0b11
            raise _not_ternary(shards, name)
        if scale.item() <= 0:
            raise BitMTPError(f"tensor {name}_scale in {shards.path} is not positive")
        codes = torch.cat([packed >> shift & 3 for shift in (0, 2, 4, 6)]).to(torch.int8) - 1
        scale = 1 / scale.float() if self.scale_divides else scale
        return PackedMatrix.pack(Ternary(codes, scale), self.scheme.group_size)


def require_model(shards: Tensors, weight_format: WeightFormat | None, architecture: Architecture) -> None:
    """Check that the files hold the architecture's tensors and no others. A tied head may be stored again."""
    shapes = architecture.shapes()
    if HEAD in shards.entries:
        shapes.setdefault(HEAD, shapes[EMBEDDING])
    unused = {name for name in shards.entries if not name.endswith("rotary_emb.inv_freq")}
    for name, shape in shapes.items():
        unused -= require_tensor(shards, weight_format, name, shape)
    if unused:
        raise BitMTPError(f"tensor {min(unused)} in {shards.path} has no place in its architecture")


def require_tensor(shards: Tensors, weight_format: WeightFormat | None, name: str, shape: tuple[int, ...]) -> set[str]:
    """Returns the names of its parts in the files."""
    parts = weight_format.parts(name, shape) if weight_format and weight_format.scheme.covers(name) else {name: [shape]}
    for part, shapes in parts.items():
        shards.require(part, *shapes)
    return set(parts)


def _not_ternary(shards: Tensors, name: str) -> BitMTPError:
    return BitMTPError(f"tensor {name} in {shards.entries[name].file} does not hold packed ternary codes")
