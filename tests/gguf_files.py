"""Other people's GGUF files. The encoders follow each type's public description, and share no code with BitMTP's."""

import json
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from bitmtp import BitMTPError
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.source import locate
from tests.checkpoints import QWEN3, VOCABULARY, network
from tests.helpers import small_chat

UP = "blk.0.ffn_up.weight"
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's programs on PATH")
ARCHITECTURES = {"llama": "llama", "qwen3": "qwen3", "bitnet": "bitnet-b1.58"}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}  # rows that TQ2_0's blocks divide


def llama_cpp(program, *arguments):
    return subprocess.run([f"llama-{program}", *map(str, arguments)], capture_output=True, check=True).stdout.decode()


def llama_cpp_logits(path, prompt):
    """Of the token after the prompt."""
    llama_cpp(
        "debug", "-m", path, "-p", prompt, "-t", 1, "--no-warmup", "--save-logits", "--logits-output-dir", "saved"
    )
    return torch.from_numpy(np.fromfile(f"saved/llamacpp-{Path(path).stem}.bin", np.float32))


def llama_cpp_ids(path, text):
    Path("prompt.txt").write_bytes(text.encode())
    return json.loads(llama_cpp("tokenize", "-m", path, "-f", "prompt.txt", "--ids", "--no-escape", "--log-disable"))


def ternary_network(family, group, binary=False, **changes):
    """Random codes, with an fp16 scale for each group. Without a group, each projection has one fp32 scale."""
    model = network(family, **WIDE | (QWEN3 if family == "qwen3" else {}) | changes)
    for name, matrix in model.named_parameters():
        if matrix.dim() == 2 and (group or "_proj" in name):
            codes = torch.randint(2, matrix.shape) * 2 - 1 if binary else torch.randint(-1, 2, matrix.shape)
            scales = torch.empty(matrix.numel() // group if group else 1, 1).uniform_(0.03, 0.09)
            matrix.copy_((codes.view(len(scales), -1) * (scales.half() if group else scales)).view_as(matrix))
        elif matrix.dim() == 2:
            matrix.copy_(matrix.half())
    return model


def _scaled_blocks(matrix, size, bits, scale_first=True):
    blocks = matrix.reshape(-1, size)
    digits = (blocks > 0) if bits == 1 else np.sign(blocks) + 1
    body = np.zeros((len(blocks), size * bits // 8), np.uint8)
    for j in range(size):
        body[:, j * bits // 8] |= digits[:, j].astype(np.uint8) << j * bits % 8
    scales = np.abs(blocks).max(1, keepdims=True).astype("<f2").view(np.uint8)
    return np.hstack([scales, body] if scale_first else [body, scales])


def _i2_s(matrix):
    digits = (np.sign(matrix.reshape(-1, 128)) + 1).astype(np.uint8)
    body = np.zeros((len(digits), 32), np.uint8)
    for j in range(128):
        body[:, j % 32] |= digits[:, j] << 6 - 2 * (j // 32)
    return np.frombuffer(body.tobytes() + np.abs(matrix).max().astype("<f4").tobytes() + b"\xff" * 28, np.uint8)


ENCODERS = {
    "Q1_0": (41, lambda matrix: _scaled_blocks(matrix, 128, 1)),
    "Q2_0": (42, lambda matrix: _scaled_blocks(matrix, 64, 2)),
    "legacy Q2_0": (42, lambda matrix: _scaled_blocks(matrix, 128, 2)),
    "scale last": (42, lambda matrix: _scaled_blocks(matrix, 128, 2, scale_first=False)),  # oxibonsai's use of that id
    "PQ2_0": (142, lambda matrix: _scaled_blocks(matrix, 128, 2)),
    "I2_S": (36, _i2_s),
}


def encoded(values, type_name):
    """A tensor as `write_gguf` takes it: its shape, its type's id and its bytes."""
    if type_name in ENCODERS:
        type_id, encode = ENCODERS[type_name]
        return values.shape, type_id, encode(values)
    kind = gguf.GGMLQuantizationType[type_name]
    return values.shape, kind, gguf.quantize(values, kind).view(np.uint8)


@cache
def stored_name(name):
    known = (gguf.get_tensor_name_map(family, 3) for family in (gguf.MODEL_ARCH.QWEN3, gguf.MODEL_ARCH.BITNET))
    older = name.replace("attn_sub_norm", "inner_attn_ln").replace("ffn_sub_norm", "ffn_layernorm")
    return next(filter(None, (names.get_name(older, (".weight",)) for names in known)))


def tensors_of(model, type_name):
    config, tensors = model.config, {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            heads = values.reshape(-1, config.head_dim, values.shape[1])
            pairs = np.empty_like(heads)
            pairs[:, 0::2], pairs[:, 1::2] = np.split(heads, 2, axis=1)
            values = pairs.reshape(values.shape)
        dense = type_name == "I2_S" and "_proj" not in name
        tensors[stored_name(name)] = encoded(values, "F32" if values.ndim == 1 else "F16" if dense else type_name)
    return tensors


def vocabulary_of(tokenizer, pre, size):
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = [tokenizer.backend_tokenizer.id_to_token(id_) for id_ in range(size)]
    added = {token["content"]: 3 if token["special"] else 4 for token in described["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [token or f"[PAD{id_}]" for id_, token in enumerate(tokens)],
        "tokenizer.ggml.token_type": [added.get(token, 1) if token else 5 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in described["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def metadata_of(model):
    config, rope, name = model.config, model.config.rope_parameters, ARCHITECTURES[model.config.model_type]
    shape = {
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.value_length": getattr(config, "head_dim", None),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.scaling.type": rope["rope_type"] if "factor" in rope else None,
        "rope.scaling.factor": rope.get("factor"),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }
    vocabulary = vocabulary_of(small_chat().tokenizer, "gpt-2", VOCABULARY)
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in shape.items()} | vocabulary


def write_gguf(path, metadata, tensors):
    """Keys and tensors that are None are left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    writer.data_alignment = metadata.get("general.alignment", 32)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        if tensor:
            shape, type_id, data = tensor
            writer.add_tensor(name, data.view(np.int8), raw_shape=shape, raw_dtype=type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def save_as_gguf(model, path, type_name, changes=()):
    return write_gguf(path, metadata_of(model) | dict(changes), tensors_of(model, type_name))


def opened(path, **options):
    return Checkpoint(locate(path), **options)


def weights_of(path, **options):
    return dict(opened(path, **options).model.weights(torch.device("cpu")))


def refused(path, message, **options):
    with pytest.raises(BitMTPError, match=re.escape(message)) as error:
        checkpoint = opened(path, **options)
        checkpoint.chat(), list(checkpoint.model.weights(torch.device("cpu")))
    assert str(error.value).isprintable() and len(str(error.value)) < 400


def with_bytes(tensor, start, *values):
    shape, type_id, data = tensor
    data = data.copy()
    data[-1, start : start + len(values)] = values
    return shape, type_id, data
