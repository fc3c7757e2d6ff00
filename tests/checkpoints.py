"""Small checkpoints in each published form, built with Transformers' classes, and what they should compute."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.bitnet import ActQuant, pack_weights

from tests.helpers import edit_json, small_chat

VOCABULARY = 333
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "initializer_range": 0.06,
    "bos_token_id": None,
    "eos_token_id": 0,
}
QWEN3 = {"head_dim": 64, "rope_parameters": YARN | {"rope_theta": 1e6}}


def network(family, **changes):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **json.loads(json.dumps(SHAPE | changes))))
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.uniform_(0.5, 1.5)
    return model.eval().requires_grad_(False)


@torch.no_grad()
def snap(model, dtype, group=128, binary=False):
    """Bonsai's quantiser, as its authors describe it."""
    for matrix in (p for p in model.to(dtype).parameters() if p.dim() == 2):
        groups = matrix.float().view(-1, group)
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-8)
        codes = torch.where(groups < 0, -1, 1) if binary else (groups / scales).round()
        matrix.copy_((codes * scales).view_as(matrix))
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    small_chat().tokenizer.save_pretrained(folder)
    return folder


def edit_tensors(folder, edit, file="model.safetensors"):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    edit(tensors)
    save_file(tensors, folder / file, metadata={"format": "pt"})


def with_int8_inputs(model):
    for name, module in model.named_modules():
        if name.endswith("_proj") or (name == "lm_head" and model.config.model_type != "bitnet"):
            module.register_forward_pre_hook(lambda _, inputs: (ActQuant.apply(inputs[0]),))
    return model


# Each builder writes a folder, and returns the fp32 model that it stands for, without int8 activations.


def bonsai(folder, dtype=torch.float16, binary=False, **changes):
    model = snap(network("qwen3", **QWEN3, **changes), dtype, binary=binary)
    save(model, folder, max_shard_size="300KB" if changes else "1GB")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def bonsai_with_noise(folder):
    """As reported of the real files, if more often: in some groups, a magnitude is off by a step of bfloat16."""

    def add_noise(tensors):
        for groups in (tensor.view(-1, 128)[::50] for tensor in tensors.values() if tensor.dim() == 2):
            factors = 1 + 0.0073 * torch.randn(len(groups)).sign()
            groups[torch.arange(len(groups)), groups.abs().argmax(1)] *= factors.half()

    model = bonsai(folder, tie_word_embeddings=True)
    for shard in folder.glob("*.safetensors"):
        edit_tensors(folder, add_noise, shard.name)
    return model


def bonsai_with_old_config(folder):
    model = bonsai(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 1e6, "rope_scaling": YARN}))
    return model


def authors(folder, drafts=True):
    save(network("qwen3", **QWEN3).bfloat16(), folder)
    model = snap(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), torch.float32)
    if drafts:
        stated = {"block_size": 4, "causal_attn": True, "text_mask_token_id": 2}
        edit_json(folder / "config.json", **stated, auto_map={"AutoModelForCausalLM": "remote.Model"})
        (folder / "sdlm_config.json").write_text(json.dumps(stated))
    else:
        edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    return model


def llama_in_groups_of_64(folder):
    shape = {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 320}
    save(snap(network("llama", **shape), torch.float16, group=64), folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def bitnet(folder, linear_class, mode="offline", family="bitnet"):
    save(network(family).bfloat16(), folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            scale = tensors[name].float().abs().mean()
            codes = (tensors[name].float() / scale).round().clamp(-1, 1)
            stored = (1 / scale if linear_class == "bitlinear" else scale).bfloat16().view(1)
            model.get_parameter(name).copy_(codes * (1 / stored.float() if linear_class == "bitlinear" else stored))
            if mode == "offline":
                tensors[name], tensors[f"{name}_scale"] = pack_weights(codes.to(torch.int8)), stored

    edit_tensors(folder, quantise)
    stated = {"quant_method": "bitnet", "linear_class": linear_class, "quantization_mode": mode}
    edit_json(folder / "config.json", quantization_config=stated)
    return model


TERNARY_FORMS = {
    "bonsai-fp16-with-noise": bonsai_with_noise,
    "bonsai-bf16-untied-sharded": lambda folder: bonsai(folder, torch.bfloat16, tie_word_embeddings=False),
    "bonsai-old-config": bonsai_with_old_config,
    "bonsai-1-bit": lambda folder: bonsai(folder, binary=True),
    "authors-d4": authors,
    "BitMTP-Bonsai-1.7B-SFT": lambda folder: authors(folder, drafts=False),
    "llama-groups-of-64": llama_in_groups_of_64,
    "bitnet-multiplies": lambda folder: bitnet(folder, "autobitlinear"),
    "bitnet-divides": lambda folder: bitnet(folder, "bitlinear"),
    "bitnet-masters": lambda folder: bitnet(folder, "autobitlinear", "online"),
}
