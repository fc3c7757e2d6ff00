"""The architectures that the engine implements, read from a Transformers config."""

import math
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor
from transformers import AutoConfig, PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bitmtp.errors import BitMTPError, one_line
from bitmtp.quant.scheme import EMBEDDING, HEAD, GroupSize

FAMILIES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM", "bitnet": "BitNetForCausalLM"}
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "relu2"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "rope_type": ("default", "linear", "yarn", "llama3"),  # the others change with the sequence's length
    "partial_rotary_factor": (1,),
    "head_dim": (16, 32, 64, 128, 256),
}
# What the engine reads from a config, and would otherwise take from the defaults of its family's class.
STATED = {
    "vocab_size": int, "hidden_size": int, "intermediate_size": int, "num_hidden_layers": int,
    "num_attention_heads": int, "num_key_value_heads": int, "max_position_embeddings": int, "rms_norm_eps": float,
    "hidden_act": str, "tie_word_embeddings": bool, "rope_parameters": dict,
}  # fmt: skip
FINAL_NORM = "model.norm.weight"


def layer_tensor(layer: int, module: str) -> str:
    return f"model.layers.{layer}.{module}.weight"


@dataclass(frozen=True)
class Architecture:
    config: PretrainedConfig

    @classmethod
    def from_dict(cls, values: dict[str, Any], ours: bool = False) -> "Architecture":
        """Read the contents of a config.json, refusing whatever we would not compute as Transformers does."""
        if values.get("model_type") not in FAMILIES:
            raise BitMTPError(f"model_type {values.get('model_type')!r} is not one of {', '.join(FAMILIES)}")
        ignored = ("auto_map", "architectures", "quantization_config")
        # Our own folders state it all, and importing that class takes seconds in some versions of Transformers.
        whole = ours and all(isinstance(values.get(key), kind) for key, kind in STATED.items())
        try:
            config = (PretrainedConfig if whole else AutoConfig.for_model)(
                **{key: value for key, value in values.items() if key not in ignored}
            )
        except Exception as error:  # Transformers' validators raise many kinds
            raise BitMTPError(f"the model's config is invalid: {one_line(error)}") from error
        architecture = cls(config)
        features = config.to_dict() | config.rope_parameters | {"head_dim": architecture.head_size}
        for key, allowed in SUPPORTED.items():
            if features.get(key) is not None and features[key] not in allowed:
                choices = ", ".join(map(str, allowed))
                raise BitMTPError(f"{key}={features[key]} is not implemented (supported: {choices})")
        if config.num_attention_heads % config.num_key_value_heads:
            raise BitMTPError("num_attention_heads is not a multiple of num_key_value_heads")
        return architecture

    def family_config(self) -> PretrainedConfig:
        """A copy in the class that Transformers' models take."""
        return AutoConfig.for_model(**self.config.to_dict() | {"model_type": self.config.model_type})

    @property
    def head_size(self) -> int:
        config = self.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @property
    def context(self) -> int:
        return self.config.max_position_embeddings

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the model. A tied head is not one."""
        config, layer = self.config, self.layer_shapes(self.config.model_type)
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (config.vocab_size, config.hidden_size)}
        for index in range(config.num_hidden_layers):
            shapes |= {layer_tensor(index, module): shape for module, shape in layer.items()}
        shapes[FINAL_NORM] = (config.hidden_size,)
        return shapes if config.tie_word_embeddings else shapes | {HEAD: shapes[EMBEDDING]}

    def layer_shapes(self, family: str) -> dict[str, tuple[int, ...]]:
        config = self.config
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = (config.num_attention_heads * self.head_size, config.num_key_value_heads * self.head_size)
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        if family == "qwen3":
            layer |= {"self_attn.q_norm": (self.head_size,), "self_attn.k_norm": (self.head_size,)}
        if family == "bitnet":
            layer |= {"self_attn.attn_sub_norm": (queries,), "mlp.ffn_sub_norm": (inner,)}
        return layer

    def group_sizes(self) -> list[GroupSize]:
        """The group sizes that divide the inputs of every matrix, largest first."""
        inputs = {shape[1] for shape in self.shapes().values() if len(shape) == 2}
        return [group for group in get_args(GroupSize)[::-1] if all(size % group == 0 for size in inputs)]

    def largest_group_size(self) -> GroupSize:
        if not (sizes := self.group_sizes()):
            raise BitMTPError("ternary weights need hidden, attention and MLP widths that are multiples of 64")
        return sizes[0]

    def rotary_table(self, positions: int) -> Tensor:
        """[positions, 2, head_size / 2]: cosines, then sines."""
        rope = self.config.rope_parameters
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, self.head_size, 2) / self.head_size
            frequencies, amplitude = 1 / rope["rope_theta"] ** exponents, 1.0
        else:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config)
        angles = torch.arange(positions)[:, None] * frequencies
        return torch.stack([angles.cos(), angles.sin()], 1) * amplitude
