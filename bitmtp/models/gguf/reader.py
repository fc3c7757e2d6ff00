"""A GGUF file's metadata, in the terms of a model folder. Whatever we would not compute as it says is refused."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from bitmtp.errors import BitMTPError, briefly
from bitmtp.files import check_version
from bitmtp.models.architecture import Architecture
from bitmtp.models.chat import Chat
from bitmtp.models.detection import detect_weight_format
from bitmtp.models.gguf.header import read_header
from bitmtp.models.gguf.tensors import OUTPUT, Blocks, GgufTensors
from bitmtp.models.gguf.tokenizer import TokenizerRecord, Vocabulary, under
from bitmtp.models.model import MARKER_KEY, Marker
from bitmtp.models.settings import WeightsKind
from bitmtp.models.shards import Tensors
from bitmtp.models.source import Source
from bitmtp.models.weight_formats import WeightFormat, require_model
from bitmtp.schema import Schema

RECORD_VERSION = 1
LICENCE_KEY = "general.license.text"
# llama.cpp's plain `bitnet` is left out: it runs with SiLU, and a file does not say if its model wants squared ReLU.
FAMILY_OF = {"llama": "llama", "qwen3": "qwen3", "bitnet-b1.58": "bitnet", "bitnet-25": "bitnet"}
# From generation_config.json's names to those under `general.sampling`.
SAMPLING_KEYS = {
    "temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat",
}  # fmt: skip
# Keys of an architecture that change nothing at these values.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.finetuned": (False, True),
}


class Record(Schema):
    """What our exports add, as JSON under one key."""

    format_version: int = RECORD_VERSION
    marker: Marker
    generation: dict[str, Any]
    tokenizer: TokenizerRecord


class Hyperparameters(Schema):
    """The keys under the architecture's name, with llama.cpp's defaults."""

    vocab_size: PositiveInt
    context_length: PositiveInt
    block_count: PositiveInt
    embedding_length: PositiveInt
    feed_forward_length: PositiveInt
    heads: PositiveInt = Field(alias="attention.head_count")
    kv_heads: PositiveInt | None = Field(None, alias="attention.head_count_kv")
    key_length: PositiveInt | None = Field(None, alias="attention.key_length")
    value_length: PositiveInt | None = Field(None, alias="attention.value_length")
    eps: PositiveFloat = Field(alias="attention.layer_norm_rms_epsilon")
    rotated: PositiveInt | None = Field(None, alias="rope.dimension_count")
    theta: PositiveFloat = Field(10_000.0, alias="rope.freq_base")
    scaling: Literal["none", "linear", "yarn"] = Field("linear", alias="rope.scaling.type")
    factor: NonNegativeFloat = Field(0.0, alias="rope.scaling.factor")
    original_length: PositiveInt | None = Field(None, alias="rope.scaling.original_context_length")
    beta_fast: PositiveFloat | None = Field(None, alias="rope.scaling.yarn_beta_fast")
    beta_slow: PositiveFloat | None = Field(None, alias="rope.scaling.yarn_beta_slow")

    def config(self, family: str) -> dict[str, Any]:
        usual = self.embedding_length // self.heads
        head_size = self.key_length or usual
        if (self.value_length or usual, self.rotated or head_size) != (head_size, head_size):
            raise ValueError("attention.value_length and rope.dimension_count must equal attention.key_length")
        return {
            "model_type": family,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.context_length,
            "num_hidden_layers": self.block_count,
            "hidden_size": self.embedding_length,
            "intermediate_size": self.feed_forward_length,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads or self.heads,
            "head_dim": head_size,
            "rms_norm_eps": self.eps,
            "hidden_act": "relu2" if family == "bitnet" else "silu",
            "rope_parameters": {"rope_theta": self.theta} | self._scaling(),
        }

    def _scaling(self) -> dict[str, Any]:
        if self.scaling == "none" or self.factor in (0, 1):
            return {"rope_type": "default"}
        scaling = {"rope_type": self.scaling, "factor": self.factor}
        if self.scaling == "yarn":
            scaling["original_max_position_embeddings"] = self.original_length or self.context_length
            scaling |= self.model_dump(include={"beta_fast", "beta_slow"}, exclude_none=True)
        return scaling


class GgufFile:
    """It answers as a `ModelFolder` does."""

    config_is_ours = True  # `Hyperparameters` writes it

    def __init__(self, path: Path) -> None:
        self.path, self._header = path, read_header(path)
        metadata = self._header.metadata
        try:
            name = _architecture_name(metadata)
            self._record = _read_record(metadata[MARKER_KEY], path) if MARKER_KEY in metadata else None
            self._vocabulary = Vocabulary.read(metadata, FAMILY_OF[name])
            self.generation = self._read_generation()
            self.config = self._read_config(name)
        except BitMTPError:
            raise
        except ValueError as error:
            raise BitMTPError(f"cannot use {path}: {briefly(error)}") from error

    def licences(self) -> dict[str, bytes]:
        text = self._header.metadata.get(LICENCE_KEY)
        return {"LICENSE": str(text).encode()} if text else {}

    def chat(self, eos_ids: tuple[int, ...], thinking: bool | None) -> Chat:
        record = self._record.tokenizer if self._record else None
        try:
            return Chat(self._vocabulary.tokenizer(record), eos_ids, thinking)
        except Exception as error:  # the Rust library raises plain Exception
            raise BitMTPError(f"cannot read the tokenizer in {self.path}: {briefly(error)}") from error

    def tensors(
        self, source: Source, architecture: Architecture, marker: Marker | None, weights: WeightsKind, drafts: bool
    ) -> tuple[Tensors, WeightFormat | None]:
        tensors = GgufTensors(self.path, self._header, architecture)
        require_model(tensors, None, architecture)  # a tensor has one shape, whatever its type
        if tensors.holds_floats:  # if the model drafts, they are an export that was expanded, and no latents
            return tensors, detect_weight_format(source, self.config, architecture, tensors, weights, drafts=False)
        if weights == "latent":
            raise BitMTPError("model.weights=latent does not apply to a quantised GGUF")
        scheme = None if weights == "float" else tensors.scheme(marker.quantization if marker else None)
        return tensors, Blocks(scheme) if scheme else None

    def _read_generation(self) -> dict[str, Any]:
        if self._record:
            return self._record.generation
        stated, vocabulary = under("general.sampling", self._header.metadata), self._vocabulary
        sampling = {name: stated[key] for name, key in SAMPLING_KEYS.items() if key in stated}
        ids = {"bos_token_id": vocabulary.bos, "eos_token_id": vocabulary.ends(), "pad_token_id": vocabulary.pad}
        return ids | ({"do_sample": True} | sampling if sampling else {})

    def _read_config(self, name: str) -> dict[str, Any]:
        known = {field.alias or key for key, field in Hyperparameters.model_fields.items()}
        stated = under(name, self._header.metadata)
        for key in stated.keys() - known:
            if (value := stated.pop(key)) not in NEUTRAL.get(key, ()):
                raise ValueError(f"{name}.{key}={value!r} is not implemented")
        tokens = len(self._vocabulary.tokens)
        config = Hyperparameters.model_validate({"vocab_size": tokens} | stated).config(FAMILY_OF[name])
        if config["vocab_size"] != tokens:
            raise ValueError(f"{name}.vocab_size is {config['vocab_size']:,}, but it has {tokens:,} tokens")
        if config["num_hidden_layers"] > len(self._header.tensors):
            raise ValueError(f"{name}.block_count is more than its {len(self._header.tensors)} tensors")
        return config | {
            "tie_word_embeddings": OUTPUT not in self._header.tensors,
            "bos_token_id": self._vocabulary.bos,
            "eos_token_id": self._vocabulary.stated_ends() or None,
            **({MARKER_KEY: self._record.marker.model_dump()} if self._record else {}),
        }


def _architecture_name(metadata: dict[str, Any]) -> str:
    """Of a whole model that we implement."""
    if prism := under("prism", metadata):
        raise ValueError(f"prism.{min(prism)} is not implemented: Bonsai 2 rotates its layers' inputs, and we do not")
    if metadata.get("split.count", 1) not in (0, 1):
        raise ValueError("it is one part of a split model. Join the parts with llama-gguf-split --merge")
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ValueError(f"general.type={kind!r} is not a model")
    if (name := str(metadata.get("general.architecture"))) not in FAMILY_OF:
        raise ValueError(f"general.architecture={name!r} is not implemented (supported: {', '.join(FAMILY_OF)})")
    return name


def _read_record(text: Any, path: Path) -> Record:
    try:
        stated = TypeAdapter(dict[str, Any]).validate_json(str(text))
    except ValidationError:
        raise ValueError(f"its {MARKER_KEY} key does not hold a JSON object") from None
    check_version(stated, RECORD_VERSION, path)
    return Record.model_validate(stated)
