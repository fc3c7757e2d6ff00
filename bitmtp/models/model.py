"""A model as the engine and the exporters take it, wherever its weights come from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import NonNegativeInt

from bitmtp.errors import BitMTPError
from bitmtp.models.architecture import Architecture
from bitmtp.models.drafter import Drafter, ModelHash
from bitmtp.models.settings import ModelSettings
from bitmtp.quant.packing import PackedMatrix, Weight, separable_rows
from bitmtp.quant.scheme import Quantization
from bitmtp.quant.ternary import Ternary, ternarize
from bitmtp.schema import BlockSize, Schema

FORMAT_VERSION = 1
MARKER_KEY = "bitmtp"
Storage = Literal["grid", "packed"]
Weights = Iterator[tuple[str, Weight]]


class Drafting(Schema):
    """How a model was trained to draft."""

    block_size: BlockSize
    mask_token_id: NonNegativeInt


def block_size_of(drafting: Drafting | None) -> int:
    return drafting.block_size if drafting else 1


class Origin(Schema):
    """The model that this one was read or trained from."""

    name: str
    revision: str | None = None


class Marker(Schema):
    """What we add to config.json."""

    format_version: int = FORMAT_VERSION
    storage: Storage
    quantization: Quantization | None  # None for a float model
    drafting: Drafting | None
    origin: Origin | None


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    quantization: Quantization | None  # None for a float model
    drafting: Drafting | None
    eos_ids: tuple[int, ...]
    origin: Origin | None
    # One at a time on the given device, under Transformers' names, with ternary matrices packed.
    weights: Callable[[torch.device], Weights]
    drafter: Drafter | None = None

    def __post_init__(self) -> None:
        if self.quantization and self.quantization.group_size not in self.architecture.group_sizes():
            raise BitMTPError(f"groups of {self.quantization.group_size} do not divide this model's widths")
        if self.drafting and self.drafting.mask_token_id >= self.architecture.config.vocab_size:
            raise BitMTPError(f"mask token {self.drafting.mask_token_id} is outside the model's vocabulary")

    @property
    def block_size(self) -> int:
        return block_size_of(self.drafting)

    def marker(self, storage: Storage) -> Marker:
        return Marker(storage=storage, quantization=self.quantization, drafting=self.drafting, origin=self.origin)

    def checked_weights(self, device: torch.device) -> Weights:
        """The weights, which end in an error if they are not those that the drafter was trained on."""
        model_hash = ModelHash()
        yield from model_hash.passing(self.weights(device)) if self.drafter else self.weights(device)
        if self.drafter and str(model_hash) != self.drafter.config.model_hash:
            raise BitMTPError(
                "this model's drafter was trained on other weights: remove drafter.safetensors from its folder, and "
                "train another with objective=drafter"
            )

    def require_ternary(self) -> Quantization:
        if self.quantization is None:
            raise BitMTPError("this is a float model, and rounding would destroy it: only ternary models are exported")
        return self.quantization


def new_quantization(architecture: Architecture, settings: ModelSettings) -> Quantization:
    """The quantiser for weights that have none yet, float or random, where the settings leave it open."""
    choices = settings.quantization | {"int8_activations": settings.int8_activations}
    given = {key: value for key, value in choices.items() if value is not None}
    bitnet = given.get("rule") == "absmean"
    defaults = {
        "rule": "fitted",
        "group_size": architecture.largest_group_size(),
        "scale_dtype": "bfloat16" if bitnet else "float16",
        "embedding": not bitnet,
    }
    return Quantization.model_validate(defaults | given)


def rounded_weights(latents: dict[str, torch.Tensor], scheme: Quantization, device: torch.device) -> Weights:
    for name, latent in latents.items():
        yield name, pack_matrix(latent, scheme, device) if scheme.covers(name) else latent.to(device)


def pack_matrix(
    matrix: torch.Tensor,
    scheme: Quantization,
    device: torch.device,
    convert: Callable[[torch.Tensor, Quantization], Ternary] = ternarize,
) -> PackedMatrix:
    """Quantise and pack on `device`, with little temporary memory."""
    parts = separable_rows(matrix.shape, scheme)
    return PackedMatrix.stack(
        [PackedMatrix.pack(convert(matrix[rows].to(device), scheme), scheme.group_size) for rows in parts]
    )
