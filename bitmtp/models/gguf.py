"""Writing GGUF files for llama.cpp."""

import json
from pathlib import Path
from typing import Any, Literal

import gguf
import torch
from torch import Tensor

from bitmtp.errors import BitMTPError
from bitmtp.files import staged
from bitmtp.models.architecture import Architecture
from bitmtp.models.chat import Chat
from bitmtp.models.model import Model
from bitmtp.quant.packing import PackedMatrix, Weight, slabs

BlockType = Literal["q2_0", "q4_0"]
# The `gguf` package has no name for Q2_0 yet, so these are ggml's and llama.cpp's own numbers.
TENSOR_TYPES: dict[BlockType, int] = {"q2_0": 42, "q4_0": 2}
FILE_TYPES: dict[BlockType, int] = {"q2_0": 41, "q4_0": 2}
ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3}

# llama.cpp implements pre-tokenisers by name; tokenizer.json describes them by their steps.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % r"\p{N}", "ByteLevel"): "qwen2",
    (_WORDS % r"\p{N}{1,3}", "ByteLevel"): "llama-bpe",
}


def save_gguf(
    model: Model, chat: Chat, path: Path, block_type: BlockType, licence: str, generation: dict[str, Any]
) -> float:
    """Write the file, and return the largest error of a weight as a share of its matrix's largest.

    That is zero unless a scale does not fit the fp16 in which both block types store it.
    """
    config = model.architecture.config
    model.require_ternary()
    if config.model_type not in ARCHITECTURES or config.hidden_act != "silu":
        raise BitMTPError(f"GGUF export covers Llama and Qwen3 with SiLU; use format=packed for {config.model_type}")
    family = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(family, config.num_hidden_layers)
    worst = 0.0
    with staged(path) as draft:
        writer = gguf.GGUFWriter(draft, gguf.MODEL_ARCH_NAMES[family])
        writer.add_file_type(FILE_TYPES[block_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        if licence:
            writer.add_string("general.license.text", licence)
        _describe_architecture(writer, model.architecture)
        _describe_tokenizer(writer, chat, config.vocab_size)
        _describe_special_tokens(writer, chat, generation)
        _describe_sampling(writer, generation)
        for name, weight in model.weights(torch.device("cpu")):
            if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = _interleave_halves(weight, model.architecture.head_size)
            target = names.get_name(name, try_suffixes=(".weight",))
            if not isinstance(weight, PackedMatrix):
                writer.add_tensor(target, weight.float().numpy())
                continue
            scales = weight.scales.float()
            worst = max(worst, float(((scales.half() - scales).abs().max() / scales.max()).nan_to_num(0)))
            blocks = torch.cat([_blocks(weight[rows], block_type) for rows in slabs(weight.shape)])
            writer.add_tensor(target, blocks.numpy(), raw_shape=weight.shape, raw_dtype=TENSOR_TYPES[block_type])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return worst


def _blocks(matrix: PackedMatrix, block_type: BlockType) -> Tensor:
    """int8 [out, blocks, 18]: an fp16 scale, then 16 bytes of offset codes."""
    codes, scales = matrix.unpack()
    if block_type == "q2_0":  # 64 weights, four neighbours a byte
        a, b, c, d = (codes + 1).view(len(codes), -1, 16, 4).unbind(-1)
        body = a | b << 2 | c << 4 | d << 6
    else:  # 32 weights, the second half in the high nibbles
        low, high = (codes + 8).view(len(codes), -1, 2, 16).unbind(2)
        body = low | high << 4
    scales = scales.half().repeat_interleave(body.shape[1] // scales.shape[1], 1)
    return torch.cat([scales.contiguous().view(torch.int8).unflatten(1, (-1, 2)), body], -1)


def _interleave_halves(weight: Weight, head_size: int) -> Weight:
    """llama.cpp's Llama rotates neighbouring features, where Transformers pairs a head's two halves."""
    return weight[torch.arange(weight.shape[0]).view(-1, 2, head_size // 2).transpose(1, 2).flatten()]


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
    usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
    if unusual := sorted(key for key in rope.keys() - plain if rope[key] not in (None, usual.get(key))):
        raise BitMTPError(f"GGUF export does not implement {rope['rope_type']} RoPE with {', '.join(unusual)}")
    writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
    writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _describe_tokenizer(writer: gguf.GGUFWriter, chat: Chat, vocabulary: int) -> None:
    described = json.loads(chat.backend.to_str())
    splitting = described["pre_tokenizer"] or {"type": None}
    steps = tuple(s.get("pattern", {}).get("Regex", s["type"]) for s in splitting.get("pretokenizers", [splitting]))
    if described["model"]["type"] != "BPE" or steps not in PRE_TOKENIZERS:
        raise BitMTPError("GGUF export knows the GPT-2, SmolLM, Qwen and Llama 3 tokenizers, and this is none of them")
    tokens = [chat.backend.id_to_token(id_) for id_ in range(vocabulary)]
    kinds = [gguf.TokenType.UNUSED if token is None else gguf.TokenType.NORMAL for token in tokens]
    for added in described["added_tokens"]:
        if added["id"] < vocabulary:
            kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[steps])
    writer.add_token_list([f"[PAD{id_}]" if token is None else token for id_, token in enumerate(tokens)])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    if isinstance(templates := chat.tokenizer.chat_template, dict):
        templates = [{"name": name, "template": template} for name, template in templates.items()]
    if templates:
        writer.add_chat_template(templates)


def _describe_special_tokens(writer: gguf.GGUFWriter, chat: Chat, generation: dict[str, Any]) -> None:
    """A template's `bos_token` and `eos_token` are the tokenizer's, so its ids come before those of the configs."""
    ids = {}
    for role in ("bos", "eos", "pad", "unk", "sep", "mask"):
        stated = getattr(chat.tokenizer, f"{role}_token_id"), generation.get(f"{role}_token_id")
        ids[role] = next((id_ for id_ in stated if isinstance(id_, int) and id_ >= 0), None)
    # llama.cpp stops at three ids. Left out, BOS would default to GPT-2's, whatever token that is here.
    ends = [id_ for id_ in dict.fromkeys([ids["eos"], *chat.eos_ids]) if id_ is not None]
    ids |= zip(("eos", "eot", "eom"), ends, strict=False)
    if ids["bos"] is None:
        ids["bos"] = ids["eos"]
    for role, id_ in ids.items():
        if id_ is not None:
            getattr(writer, f"add_{role}_token_id")(id_)
    writer.add_add_bos_token(bool(chat.opening))


def _describe_sampling(writer: gguf.GGUFWriter, generation: dict[str, Any]) -> None:
    for name, add in {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }.items():
        if generation.get(name) is not None:
            add(generation[name])
