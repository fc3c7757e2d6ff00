"""Working out how someone else's checkpoint is quantised, and how it drafts."""

import re
from itertools import product
from typing import Any

import torch
from torch import Tensor

from bitmtp.errors import BitMTPError
from bitmtp.files import read_json
from bitmtp.models.architecture import Architecture, layer_tensor
from bitmtp.models.model import Drafting
from bitmtp.models.settings import WeightsKind
from bitmtp.models.shards import Tensors
from bitmtp.models.source import Source
from bitmtp.models.weight_formats import BitNetPacked, Grid, Latent, WeightFormat
from bitmtp.quant.scheme import EMBEDDING, Quantization
from bitmtp.quant.ternary import RELEASE_NOISE, read_grid, ternarize

PROBE, PROBE_ROWS = layer_tensor(0, "mlp.down_proj"), 256
AUTHORS_KEYS = ("block_size", "text_mask_token_id", "causal_attn")
AUTHORS_NAMES = re.compile(r"BitMTP-Bonsai-[\d.]+B-(SFT|D\d+)(/snapshots/\w+)?$", re.IGNORECASE)
BONSAI_VOCABULARY = 151_669  # Qwen3's own models have 151,936 rows
NEAR_GRID_ERROR = 0.4  # absmax leaves a relative error of 0.5 on uniform weights and 0.8 on bell-shaped ones


def authors_drafting(source: Source, config: dict[str, Any]) -> Drafting | None:
    """The BitMTP authors state block size and mask token in config.json, sdlm_config.json or both."""
    extra = source.path / "sdlm_config.json"
    stated = read_json(extra) if extra.exists() else {}
    for key in AUTHORS_KEYS:
        if key in config and stated.setdefault(key, config[key]) != config[key]:
            raise BitMTPError(f"config.json and {extra} disagree on {key}")
    if "text_mask_token_id" not in stated:
        return None
    if not stated.get("causal_attn", True):
        raise BitMTPError("causal_attn=false (blocks that attend both ways) is not implemented")
    return Drafting.model_validate(
        {"block_size": stated.get("block_size"), "mask_token_id": stated["text_mask_token_id"]}
    )


def detect_weight_format(
    source: Source, config: dict[str, Any], architecture: Architecture, shards: Tensors, kind: WeightsKind, drafts: bool
) -> WeightFormat | None:
    """None for a float model."""
    if "quantization_config" in config:
        return _bitnet_format(config["quantization_config"], architecture, shards, kind)
    if kind == "float":
        return None
    for name in (PROBE, EMBEDDING):
        shards.require(name, architecture.shapes()[name])
    sample = shards.read(PROBE, PROBE_ROWS)

    def bonsai(group_size: int, embedding: bool = True) -> Quantization:
        return _scheme("absmax", group_size, sample.dtype, embedding)

    named = AUTHORS_NAMES.search(source.path.resolve().as_posix())
    if kind == "latent" or named or drafts:
        return Latent(bonsai(architecture.largest_group_size()))
    # An exact fit comes first: two groups of 64 with nearly equal scales are not a noisy group of 128.
    for noise, group_size in product((0.0, RELEASE_NOISE), architecture.group_sizes()):
        if read_grid(sample, bonsai(group_size), noise):
            embedding = read_grid(shards.read(EMBEDDING, PROBE_ROWS), bonsai(group_size), RELEASE_NOISE)
            return Grid(bonsai(group_size, embedding is not None), RELEASE_NOISE)
    if architecture.config.vocab_size == BONSAI_VOCABULARY or any(
        _near_grid(sample, bonsai(group_size)) for group_size in architecture.group_sizes()
    ):
        raise BitMTPError(
            f"{source.name} seems to stem from a ternary model, but its weights are off the grid. Pass "
            "model.weights=latent for training weights (the BitMTP authors' SFT checkpoints), or "
            "model.weights=float for a float model"
        )
    return None


def _bitnet_format(
    stated: dict[str, Any], architecture: Architecture, shards: Tensors, kind: WeightsKind
) -> WeightFormat | None:
    layer, mode = stated.get("linear_class", "bitlinear"), stated.get("quantization_mode", "offline")
    unsupported = {
        "quant_method": stated.get("quant_method") != "bitnet",
        "linear_class": layer not in ("bitlinear", "autobitlinear"),
        "quantization_mode": mode != "offline" and (layer, mode) != ("autobitlinear", "online"),
        "use_rms_norm": stated.get("use_rms_norm"),
        "modules_to_not_convert": stated.get("modules_to_not_convert") not in (None, ["lm_head"]),
        # This early spelling does not say whether scales multiply or divide.
        "offline_quantization": "offline_quantization" in stated and "linear_class" not in stated,
    }
    for key, found in unsupported.items():
        if found:
            raise BitMTPError(f"quantization_config with {key}={stated.get(key)} is not implemented")

    def bitnet(dtype: torch.dtype) -> Quantization:
        return _scheme("absmean", architecture.largest_group_size(), dtype, embedding=False)

    if mode == "online":
        shards.require(PROBE, architecture.shapes()[PROBE])
        return None if kind == "float" else Latent(bitnet(shards.read(PROBE, 1).dtype))
    if kind != "auto":
        raise BitMTPError(f"model.weights={kind} does not apply to a packed checkpoint")
    if layer == "bitlinear":
        return BitNetPacked(bitnet(torch.float32), scale_divides=True)
    shards.require(f"{PROBE}_scale", (1,), ())
    return BitNetPacked(bitnet(shards.read(f"{PROBE}_scale").dtype), scale_divides=False)


def _scheme(rule: str, group_size: int, dtype: torch.dtype, embedding: bool) -> Quantization:
    """Scales keep the file's own type, so they are never rounded."""
    scale_dtype = str(dtype).removeprefix("torch.")
    return Quantization.model_validate(
        {"rule": rule, "group_size": group_size, "scale_dtype": scale_dtype, "embedding": embedding}
    )


def _near_grid(weights: Tensor, scheme: Quantization) -> bool:
    error = ternarize(weights, scheme).dense() - weights
    return bool(error.norm() < NEAR_GRID_ERROR * weights.float().norm())
