"""Opening, checking and writing model folders, and opening GGUF files."""

import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from bitmtp.errors import BitMTPError, one_line
from bitmtp.files import check_version, durable, hash_files, read_json, staged, write_json
from bitmtp.models.architecture import FAMILIES, Architecture
from bitmtp.models.chat import Chat
from bitmtp.models.detection import AUTHORS_KEYS, authors_drafting
from bitmtp.models.drafter import DRAFTER_FILE, DRAFTER_VERSION, Drafter, DrafterConfig
from bitmtp.models.folder import GENERATION_FILE, ModelFolder
from bitmtp.models.gguf.reader import GgufFile
from bitmtp.models.model import FORMAT_VERSION, MARKER_KEY, Marker, Model, Origin, Storage, Weights
from bitmtp.models.settings import WeightsKind
from bitmtp.models.shards import Shards, Tensors, write_shards
from bitmtp.models.source import Source
from bitmtp.models.weight_formats import Packed, WeightFormat, require_tensor
from bitmtp.quant.packing import PackedMatrix, Weight
from bitmtp.quant.scheme import EMBEDDING, HEAD
from bitmtp.schema import require_choice

log = logging.getLogger(__name__)
CHECKSUMS_FILE = "checksums.json"
ModelFiles = ModelFolder | GgufFile


def model_files(path: Path) -> ModelFiles:
    return GgufFile(path) if path.is_file() else ModelFolder(path)


class Checkpoint:
    """A model folder or GGUF file whose config and tensor shapes have been checked. Weights are read on demand."""

    def __init__(
        self,
        source: Source,
        weights: WeightsKind = "auto",
        int8_activations: bool | None = None,
        thinking: bool | None = None,
    ) -> None:
        require_choice("weights", weights, WeightsKind)
        self.source, self._thinking, self.files = source, thinking, model_files(source.path)
        config = dict(self.files.config)
        try:
            self.marker = marker = _read_marker(config.pop(MARKER_KEY), source.path) if MARKER_KEY in config else None
            drafting = marker.drafting if marker else authors_drafting(source, config)
            values = {key: value for key, value in config.items() if key not in AUTHORS_KEYS}
            architecture = Architecture.from_dict(values, ours=self.files.config_is_ours)
            self.shards, self.weight_format = self.files.tensors(
                source, architecture, marker, weights, drafting is not None
            )
        except ValidationError as error:
            raise BitMTPError(f"cannot use {source.name}: {one_line(error)}") from error

        scheme = self.weight_format.scheme if self.weight_format else None
        if marker and marker.quantization and int8_activations is None:
            int8_activations = marker.quantization.int8_activations
        if scheme and int8_activations is not None:
            scheme = scheme.model_copy(update={"int8_activations": int8_activations})
        origin = marker.origin if marker else Origin(name=source.public_name, revision=source.revision)
        eos_ids, drafter = _eos_ids(self.files.generation, config), _read_drafter(source.path, architecture)
        self.model = Model(architecture, scheme, drafting, eos_ids, origin, self._weights, drafter)

    def chat(self) -> Chat:
        return self.files.chat(self.model.eos_ids, self._thinking)

    def _weights(self, device: torch.device) -> Weights:
        names = self.model.architecture.shapes()
        repeats_head = HEAD in self.shards.entries and HEAD not in names
        if repeats_head and not torch.equal(self.shards.read(HEAD), self.shards.read(EMBEDDING)):
            raise BitMTPError(f"config.json ties the head, but {HEAD} differs from {EMBEDDING}")
        for name in names:
            yield name, _read_tensor(self.shards, self.weight_format, name, device)


def _read_tensor(shards: Tensors, weight_format: WeightFormat | None, name: str, device: torch.device) -> Weight:
    if weight_format and weight_format.scheme.covers(name):
        return weight_format.read(shards, name, device)
    tensor = shards.read(name)
    if not tensor.is_floating_point():
        raise BitMTPError(f"tensor {name} in {shards.path} is {tensor.dtype}, not floating point")
    return tensor.to(device, copy=True)  # not a view of a file that may be replaced


def _read_marker(stated: dict[str, Any], path: Path) -> Marker:
    check_version(stated, FORMAT_VERSION, path)
    return Marker.model_validate(stated)


def _read_drafter(folder: Path, model: Architecture) -> Drafter | None:
    if not (path := folder / DRAFTER_FILE).exists():
        return None
    shards = Shards(folder, path.stem)
    try:
        stated = json.loads(shards.metadata.get(MARKER_KEY, "{}"))
        check_version(stated, DRAFTER_VERSION, path)
        config = DrafterConfig.model_validate(stated)
    except (json.JSONDecodeError, ValidationError) as error:
        raise BitMTPError(f"cannot use {path}: {one_line(error)}") from error
    weight_format, shapes = Packed(config.quantization), config.shapes(model)
    for name, shape in shapes.items():
        require_tensor(shards, weight_format, name, shape)

    def weights(device: torch.device) -> Weights:
        for name in shapes:
            yield name, _read_tensor(shards, weight_format, name, device)

    return Drafter(config, weights)


def save_drafter(drafter: Drafter, folder: Path, device: torch.device) -> None:
    """Into its model's folder. It replaces an earlier one only once it is whole."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in _tensors(drafter.weights(device), "packed")}
    with durable(folder / DRAFTER_FILE) as file:
        file.write(safetensors.torch.save(tensors, {MARKER_KEY: drafter.config.model_dump_json()}))


def _eos_ids(generation: dict[str, Any], config: dict[str, Any]) -> tuple[int, ...]:
    """BitNet's config.json omits the id that ends a turn, so both files count."""
    stated = [file.get("eos_token_id") for file in (generation, config)]
    ids = [id_ for entry in stated if entry is not None for id_ in (entry if isinstance(entry, list) else [entry])]
    return tuple(dict.fromkeys(ids))


def save_model(
    model: Model, chat: Chat, folder: Path, storage: Storage, source: ModelFiles | None, device: torch.device
) -> None:
    """Write a model's folder, replacing `folder` only once the new one is whole.

    It inherits the licences and generation defaults of `source`.
    """
    marker = model.marker(storage)
    config = model.architecture.family_config()
    # Only float32 holds both the norms and the scales without rounding either.
    extra = {"architectures": [FAMILIES[config.model_type]], "dtype": "float32", MARKER_KEY: marker.model_dump()}
    with staged(folder) as draft:
        draft.mkdir()
        stem = Packed.STEM if storage == "packed" else "model"
        write_shards(_tensors(model.checked_weights(device), storage), draft, stem)
        if model.drafter:
            save_drafter(model.drafter, draft, device)
        write_json(draft / "config.json", config.to_dict() | extra | {"_name_or_path": ""})  # its author's local path
        generation = source.generation if source else {}
        write_json(draft / GENERATION_FILE, generation | {"eos_token_id": list(chat.eos_ids)})
        chat.tokenizer.save_pretrained(draft)
        if source:
            copy_licences(source, draft)
        _back_up_edits(folder, draft)
        if storage == "grid":  # a run refreshes this folder, and must tell its own weights from a user's
            hashes = {file.name: hash_files([file]) for file in sorted(draft.glob("*.safetensors"))}
            write_json(draft / CHECKSUMS_FILE, {"format_version": 1, "xxh3_128": hashes})


def _back_up_edits(folder: Path, draft: Path) -> None:
    """A run changes nothing in its model's folder but the weights, so any other file that differs is the user's."""
    for ours in list(draft.rglob("*")):
        theirs = folder / ours.relative_to(draft)
        if theirs.is_file() and _is_edited(theirs, ours):
            backups = (f"saved-{number}-{ours.name}.bak" for number in count(1))
            backup = next(name for name in backups if not (folder / name).exists())
            shutil.copyfile(theirs, draft / backup)
            log.warning(f"{theirs} is not as this run writes it, and is kept as {backup}")


def _is_edited(theirs: Path, ours: Path) -> bool:
    if ours.suffix != ".safetensors":
        return _substance(theirs) != _substance(ours)
    if not (checksums := theirs.with_name(CHECKSUMS_FILE)).exists():  # before 0.8, or before the first checkpoint
        return not theirs.with_name("config.json").exists()
    return hash_files([theirs]) != read_json(checksums).get("xxh3_128", {}).get(theirs.name)


def _substance(file: Path) -> bytes:
    """Without Transformers' notes on how it was loaded, which differ after a resumption or an upgrade."""
    return re.sub(
        rb',?\s*"(transformers_version|is_local|local_files_only|_name_or_path)": [^,\n]*', b"", file.read_bytes()
    )


def copy_licences(source: ModelFiles, target: Path) -> None:
    for name, text in source.licences().items():
        (target / name).write_bytes(text)


def _tensors(weights: Iterable[tuple[str, Weight]], storage: Storage) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        if not isinstance(weight, PackedMatrix):
            narrow = weight.bfloat16()
            yield name, narrow if torch.equal(narrow.to(weight.dtype), weight) else weight
        elif storage == "grid":
            yield name, weight.unpack().dense(weight.scales.dtype)
        else:
            yield f"{name}.codes", weight.codes
            yield f"{name}.scales", weight.scales
