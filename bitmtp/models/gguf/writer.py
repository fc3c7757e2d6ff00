"""Writing GGUF files for llama.cpp."""

from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch

from bitmtp.errors import BitMTPError
from bitmtp.files import staged
from bitmtp.models.architecture import Architecture
from bitmtp.models.chat import Chat
from bitmtp.models.gguf.blocks import WRITTEN, TensorType, WrittenType, encode
from bitmtp.models.gguf.reader import LICENCE_KEY, SAMPLING_KEYS, Record
from bitmtp.models.gguf.tensors import stored_names, stored_order
from bitmtp.models.gguf.tokenizer import write_tokenizer
from bitmtp.models.model import MARKER_KEY, Model
from bitmtp.quant.packing import PackedMatrix, slabs

FILE_TYPES: dict[WrittenType, int] = {"q2_0": 41, "q4_0": 2}  # llama.cpp's; the `gguf` package has no Q2_0 yet


def save_gguf(
    model: Model, chat: Chat, path: Path, block_type: WrittenType, licence: str, generation: dict[str, Any]
) -> float:
    """Write the file, and return the largest error of a weight as a share of its matrix's largest.

    That is zero unless a scale does not fit the fp16 in which both block types store it.
    """
    model.require_ternary()
    config = model.architecture.config
    if config.model_type == "bitnet" or config.hidden_act != "silu":
        raise BitMTPError(
            "GGUF export covers Llama and Qwen3 with SiLU, since llama.cpp runs no model of ours with squared ReLU; "
            f"use format=packed for {config.model_type} with {config.hidden_act}"
        )
    with staged(path) as draft, closing(gguf.GGUFWriter(draft, config.model_type)) as writer:
        writer.add_file_type(FILE_TYPES[block_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        if licence:
            writer.add_string(LICENCE_KEY, licence)
        _describe_architecture(writer, model.architecture)
        tokenizer = write_tokenizer(writer, chat, config.vocab_size, generation)
        for name, key in SAMPLING_KEYS.items():
            if generation.get(name) is not None:
                getattr(writer, f"add_sampling_{key}")(generation[name])
        generation = generation | {"eos_token_id": chat.eos_ids}
        record = Record(marker=model.marker("packed"), generation=generation, tokenizer=tokenizer)
        writer.add_string(MARKER_KEY, record.model_dump_json())
        error = _add_tensors(writer, model, WRITTEN[block_type])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return error


def _add_tensors(writer: gguf.GGUFWriter, model: Model, kind: TensorType) -> float:
    """Returns the largest error, as `save_gguf` does."""
    names, worst = stored_names(model.architecture), 0.0
    for name, weight in model.weights(torch.device("cpu")):
        if (order := stored_order(model.architecture, name, weight.shape[0])) is not None:
            weight = weight[order]
        if not isinstance(weight, PackedMatrix):
            writer.add_tensor(names[name], weight.float().numpy())
            continue
        scales = weight.scales.float().abs()
        if not scales.half().isfinite().all():
            raise BitMTPError(f"tensor {name} has a scale beyond the fp16 in which GGUF stores it; use format=packed")
        if error := (scales.half() - scales).abs().max():
            worst = max(worst, float(error / scales.max()))
        # As int8, since the `gguf` package would look up the size of a uint8 array's type, and does not know Q2_0.
        blocks = torch.cat([encode(weight[rows], kind) for rows in slabs(weight.shape)])
        writer.add_tensor(names[name], blocks.numpy(), raw_shape=weight.shape, raw_dtype=kind.id)
    return worst


def _describe_architecture(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    config, rope = architecture.config, architecture.config.rope_parameters
    writer.add_context_length(architecture.context)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(architecture.head_size)
    writer.add_value_length(architecture.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(architecture.head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "default":
        return
    plain = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
    usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}
    if unusual := sorted(key for key in rope.keys() - plain if rope[key] not in (None, usual.get(key))):
        raise BitMTPError(f"GGUF export does not implement {rope['rope_type']} RoPE with {', '.join(unusual)}")
    writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
    # Without a factor, Transformers' YaRN stretches the original context to the present one.
    writer.add_rope_scaling_factor(rope["factor"] or architecture.context / rope["original_max_position_embeddings"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
