"""A model folder as Transformers writes it. A `GgufFile` answers the same questions."""

from functools import cached_property
from pathlib import Path
from typing import Any

from bitmtp.files import read_json
from bitmtp.models.architecture import Architecture
from bitmtp.models.chat import Chat
from bitmtp.models.detection import detect_weight_format
from bitmtp.models.model import MARKER_KEY, Marker
from bitmtp.models.settings import WeightsKind
from bitmtp.models.shards import Shards, Tensors
from bitmtp.models.source import LICENCE_FILES, Source
from bitmtp.models.weight_formats import Grid, Packed, WeightFormat, require_model

GENERATION_FILE = "generation_config.json"


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.config = path, read_json(path / "config.json")
        self.config_is_ours = MARKER_KEY in self.config

    @cached_property
    def generation(self) -> dict[str, Any]:
        """How Transformers and vLLM sample from the model. Without the file, they take token ids from config.json."""
        if (self.path / GENERATION_FILE).exists():
            return read_json(self.path / GENERATION_FILE)
        return {key: self.config[key] for key in ("bos_token_id", "pad_token_id") if self.config.get(key) is not None}

    def licences(self) -> dict[str, bytes]:
        found = {file for pattern in LICENCE_FILES for file in self.path.glob(pattern)}
        return {file.name: file.read_bytes() for file in sorted(found) if file.is_file()}

    def chat(self, eos_ids: tuple[int, ...], thinking: bool | None) -> Chat:
        return Chat.load(self.path, eos_ids, thinking)

    def tensors(
        self, source: Source, architecture: Architecture, marker: Marker | None, weights: WeightsKind, drafts: bool
    ) -> tuple[Tensors, WeightFormat | None]:
        """With their shapes checked, and the format of the ternary ones: None for a float model."""
        packed = marker is not None and marker.storage == "packed"
        shards = Shards(self.path, Packed.STEM if packed else "model")
        weight_format: WeightFormat | None
        if marker and (packed or weights == "auto"):
            weight_format = (Packed if packed else Grid)(marker.quantization) if marker.quantization else None
        else:
            weight_format = detect_weight_format(source, self.config, architecture, shards, weights, drafts)
        require_model(shards, weight_format, architecture)
        return shards, weight_format
