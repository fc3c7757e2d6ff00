"""A GGUF's tensors, under Transformers' names and in its order of rows, read a slab at a time."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from bitmtp.errors import BitMTPError, one_line
from bitmtp.models.architecture import FINAL_NORM, Architecture, layer_tensor
from bitmtp.models.gguf.blocks import FLOATS, I2_S, LEGACY_Q2_0, Q4_0, TAIL_BYTES, TYPES, WRITTEN, TensorType
from bitmtp.models.gguf.header import Header
from bitmtp.models.shards import Entry, Tensors
from bitmtp.models.weight_formats import WeightFormat
from bitmtp.quant.packing import PackedMatrix, slabs
from bitmtp.quant.scheme import EMBEDDING, HEAD, Quantization
from bitmtp.quant.ternary import Ternary

log = logging.getLogger(__name__)
OUTPUT = "output.weight"
LAYER_NAMES = {
    "input_layernorm": "attn_norm", "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v", "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm", "self_attn.attn_sub_norm": "attn_sub_norm",
    "post_attention_layernorm": "ffn_norm", "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down", "mlp.ffn_sub_norm": "ffn_sub_norm",
}  # fmt: skip
TERNARY_FILE_TYPES = (gguf.LlamaFileType.MOSTLY_TQ1_0, gguf.LlamaFileType.MOSTLY_TQ2_0)
PROBE_ROWS = 16
SLAB_WEIGHTS = 1 << 20  # few enough that each step of decoding finds them in the processor's cache


def stored_names(architecture: Architecture) -> dict[str, str]:
    """GGUF's name for each of Transformers' that a model of this depth may have."""
    return {EMBEDDING: "token_embd.weight", FINAL_NORM: "output_norm.weight", HEAD: OUTPUT} | {
        layer_tensor(layer, module): f"blk.{layer}.{name}.weight"
        for layer in range(architecture.config.num_hidden_layers)
        for module, name in LAYER_NAMES.items()
    }


def stored_order(architecture: Architecture, name: str, rows: int) -> Tensor | None:
    """llama.cpp's Llama rotates neighbouring features, where Transformers pairs a head's two halves."""
    if architecture.config.model_type != "llama" or not name.endswith(("q_proj.weight", "k_proj.weight")):
        return None
    return torch.arange(rows).view(-1, 2, architecture.head_size // 2).transpose(1, 2).flatten()


class GgufTensors(Tensors):
    def __init__(self, path: Path, header: Header, architecture: Architecture) -> None:
        self.path, self._architecture = path, architecture
        self._file_type = header.metadata.get("general.file_type")
        known = {stored: name for name, stored in stored_names(architecture).items()}
        # Quotes keep an unknown tensor from passing as the one that Transformers calls so.
        names = {stored: known.get(stored, repr(stored)) for stored in header.tensors}
        self._types = {names[stored]: kind for stored, kind in _tensor_types(path, header).items()}
        self._offsets = {names[stored]: tensor.offset for stored, tensor in header.tensors.items()}
        self.entries = {names[stored]: Entry(path, tensor.shape) for stored, tensor in header.tensors.items()}

    @property
    def holds_floats(self) -> bool:
        return all(self._types[name].name in FLOATS for name in self._projections())

    def scheme(self, stated: Quantization | None) -> Quantization | None:
        """One that holds the file's values exactly, or None if only floats do. `stated` is an export's own."""
        projections = self._projections()
        if others := [name for name in projections if not self._is_ternary(name)]:
            found = f"{self.path} holds {others[0]} as {self._types[others[0]].name}, which is not ternary"
            # llama-quantize falls back on another type where 256 does not divide a row, even in every matrix.
            if others == projections and self._file_type not in TERNARY_FILE_TYPES:
                raise BitMTPError(f"{found}. Pass model.weights=float to expand it and run it as a float model")
            log.warning(f"{found}, so it is expanded and runs as a float model")
            return None
        per_tensor = all(self._types[name] == I2_S for name in projections)
        tables = [name for name in (EMBEDDING, HEAD) if name in self._types]
        embedding = not per_tensor and all(map(self._is_ternary, tables))
        kinds = {self._types[name] for name in (projections + tables if embedding else projections)}
        # llama-quantize keeps our metadata when it changes the types, and with them the scales.
        if stated and kinds <= set(WRITTEN.values()):
            return stated.model_copy(update={"embedding": stated.embedding and embedding})
        return Quantization(
            rule="absmean" if per_tensor else "absmax",
            group_size=64 if any(kind.weights < 128 for kind in kinds) else 128,
            scale_dtype="float32" if I2_S in kinds else "float16",
            embedding=embedding,
        )

    def read_packed(self, name: str, scheme: Quantization, device: torch.device) -> PackedMatrix:
        shape, parts = self.entries[name].shape, []
        groups = 1 if scheme.per_tensor else shape[1] // scheme.group_size
        for rows in _slabs(shape):
            codes, scales = self._decode(name, rows, device)
            self._require_ternary(name, codes)
            if not scales.isfinite().all():
                raise self._refusal(name, "has scales that are not finite")
            # A block may span several groups, or a group several blocks.
            scales = scales.repeat_interleave(max(1, groups // scales.shape[1]), 1).unflatten(1, (groups, -1))
            shared = scales[..., 0].to(getattr(torch, scheme.scale_dtype))
            if (scales != shared[..., None]).any():
                raise self._refusal(name, "has several scales in a group: pass model.weights=float")
            parts.append(PackedMatrix.pack(Ternary(codes, shared), scheme.group_size))
        matrix, order = PackedMatrix.stack(parts), self._restoring_order(name)
        return matrix if order is None else matrix[order.to(device)]

    def _read(self, name: str, rows: int | None) -> Tensor:
        shape, order = self.entries[name].shape, self._restoring_order(name)
        count = shape[0] if rows is None or order is not None else min(rows, shape[0])
        tensor = torch.empty(count, *shape[1:], dtype=FLOATS.get(self._types[name].name, torch.float32))
        matrix = torch.atleast_2d(tensor)  # a norm is one row
        for slab in _slabs(matrix.shape):
            matrix[slab.start : slab.stop] = self._floats(name, slab)
        return tensor if order is None else tensor[order[:rows]]

    def _restoring_order(self, name: str) -> Tensor | None:
        order = stored_order(self._architecture, name, self.entries[name].shape[0])
        return None if order is None else order.argsort()

    def _floats(self, name: str, rows: range) -> Tensor:
        kind = self._types[name]
        if kind.name in FLOATS:
            return self._rows(name, rows).view(FLOATS[kind.name])
        if kind.codes:
            ternary = self._decode(name, rows)
            if kind != Q4_0:  # whose other codes are an ordinary quantisation's, and no damage
                self._require_ternary(name, ternary.codes)
            return ternary.dense()
        blocks = self._rows(name, rows).numpy()
        try:
            with np.errstate(all="ignore"):  # `read` refuses values that are not finite
                return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.id)))
        except NotImplementedError:
            raise self._refusal(name, f"has type {kind.name}, which is not implemented") from None

    def _projections(self) -> list[str]:
        return [name for name in self._types if name.endswith("_proj.weight")]

    def _is_ternary(self, name: str) -> bool:
        """llama.cpp's own Q4_0 gives each block's largest weight the code -8, so a few rows tell it from ours."""
        if self._types[name] != Q4_0:
            return self._types[name].codes is not None
        return _all_ternary(self._decode(name, range(self.entries[name].shape[0])[:PROBE_ROWS]).codes)

    def _require_ternary(self, name: str, codes: Tensor) -> None:
        if not _all_ternary(codes):
            raise self._refusal(name, f"has a code other than -1, 0 and 1 in its {self._types[name].name} blocks")

    def _decode(self, name: str, rows: range, device: torch.device | None = None) -> Ternary:
        kind, scale = self._types[name], None
        if kind.scale == "tensor":
            tail = kind.bytes_of(self.entries[name].shape) - TAIL_BYTES
            scale = self._bytes(name, tail, 4).view(torch.float32).to(device)
        return kind.decode(self._rows(name, rows).to(device), scale)

    def _rows(self, name: str, rows: range) -> Tensor:
        kind = self._types[name]
        size = self.entries[name].shape[-1] // kind.weights * kind.size
        return self._bytes(name, rows.start * size, len(rows) * size).view(-1, size)

    def _bytes(self, name: str, start: int, count: int) -> Tensor:
        """Read and not mapped, so that the file's pages never count as our memory."""
        try:
            data = np.fromfile(self.path, np.uint8, count, offset=self._offsets[name] + start)
        except OSError as error:
            raise self._refusal(name, f"cannot be read: {one_line(error)}") from error
        if len(data) < count:
            raise self._refusal(name, "is cut short")
        return torch.from_numpy(data)

    def _refusal(self, name: str, fault: str) -> BitMTPError:
        return BitMTPError(f"tensor {name} in {self.path} {fault}")


class Blocks(WeightFormat):
    """GGUF's low-bit types."""

    def read(self, shards: Tensors, name: str, device: torch.device) -> PackedMatrix:
        assert isinstance(shards, GgufTensors)
        return shards.read_packed(name, self.scheme, device)


def _slabs(shape: Sequence[int]) -> Iterator[range]:
    return (range(shape[0])[rows] for rows in slabs(shape, SLAB_WEIGHTS))


def _all_ternary(codes: Tensor) -> bool:
    low, high = codes.aminmax()
    return bool(low >= -1 and high <= 1)


def _tensor_types(path: Path, header: Header) -> dict[str, TensorType]:
    """Id 42 has two meanings. Under the right one, each tensor ends where the next begins."""
    for name, tensor in header.tensors.items():
        if tensor.type_id not in TYPES:
            raise BitMTPError(f"tensor {name} in {path} has type {tensor.type_id}, which is not implemented")
    in_order = sorted(header.tensors.items(), key=lambda item: item[1].offset)
    ends = [tensor.offset for _, tensor in in_order[1:]] + [header.file_size]
    misfits = []
    for types in (TYPES, TYPES | {LEGACY_Q2_0.id: LEGACY_Q2_0}):
        for (name, (shape, type_id, offset)), end in zip(in_order, ends, strict=True):
            kind = types[type_id]
            if not shape or shape[-1] % kind.weights or not 0 <= end - offset - kind.bytes_of(shape) < header.alignment:
                misfits.append((offset, name))
                break
        else:
            return {name: types[tensor.type_id] for name, tensor in header.tensors.items()}
    # The meaning that fitted for longer is the file's own, so its misfit is the fault.
    raise BitMTPError(f"{path} is truncated or damaged: tensor {max(misfits)[1]} does not fit its place")
