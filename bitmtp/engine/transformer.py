"""The forward pass of the Llama, Qwen3 and BitNet families, over any set of kernels."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitmtp.errors import BitMTPError, briefly
from bitmtp.kernels.operands import Finish, Rows
from bitmtp.models.architecture import FINAL_NORM, layer_tensor
from bitmtp.models.model import Model
from bitmtp.quant.packing import PackedMatrix, Weight
from bitmtp.quant.scheme import EMBEDDING, HEAD
from bitmtp.quant.screen import Screen

SCREEN_FROM = 1 << 27  # weights in a dense head: a smaller one costs less than the screen's extra kernels
Matrix = Any  # a `Weight`, as the kernels prepare it


class Cache(NamedTuple):
    layers: Tensor  # [layers, sequences, 2 * kv_heads, slots, head_size]
    angles: Tensor  # the rotary table for as many positions


@dataclass(frozen=True)
class Layer:
    """Each matrix, after the `Finish` that prepares its input."""

    before_qkv: Finish
    qkv: Matrix
    qk_gains: Tensor | None
    before_output: Finish
    output: Matrix
    before_gate_up: Finish
    gate_up: Matrix
    before_down: Finish
    down: Matrix


class Transformer:
    def __init__(self, model: Model, kernels: ModuleType, device: torch.device, dtype: torch.dtype) -> None:
        self.architecture, self.kernels, self.device, self.dtype = model.architecture, kernels, device, dtype
        self.config = config = model.architecture.config
        int8 = model.quantization is not None and model.quantization.int8_activations
        weights: dict[str, Any] = {name: self._cast(weight) for name, weight in model.weights(device)}

        def with_finish(norm: str, matrix: Weight) -> tuple[Finish, Matrix]:
            quantised = int8 and isinstance(matrix, PackedMatrix)
            finish = Finish(weights.get(norm), config.rms_norm_eps, torch.int8 if quantised else dtype)
            return finish, kernels.prepare(matrix, finish)

        def load_layer(index: int) -> Layer:
            def linear(norm: str, *modules: str) -> tuple[Finish, Matrix]:
                parts = [weights.pop(layer_tensor(index, module)) for module in modules]
                matrix = PackedMatrix.stack(parts) if isinstance(parts[0], PackedMatrix) else torch.cat(parts)
                return with_finish(layer_tensor(index, norm), matrix)

            qk_norms = [layer_tensor(index, f"self_attn.{norm}") for norm in ("q_norm", "k_norm")]
            return Layer(
                *linear("input_layernorm", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                torch.stack([weights[name] for name in qk_norms]) if qk_norms[0] in weights else None,
                *linear("self_attn.attn_sub_norm", "self_attn.o_proj"),
                *linear("post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj"),
                *linear("mlp.ffn_sub_norm", "mlp.down_proj"),
            )

        self.embedding: Weight = weights[EMBEDDING]
        self.layers = [load_layer(index) for index in range(config.num_hidden_layers)]
        self.before_head, self.head = with_finish(FINAL_NORM, weights.pop(HEAD, self.embedding))
        large = isinstance(self.head, Tensor) and self.head.numel() >= SCREEN_FROM
        self.screen = Screen.of(self.head) if large else None

    def new_cache(self, sequences: int, slots: int) -> Cache:
        shape = (len(self.layers), sequences, 2 * self.config.num_key_value_heads, slots, self.architecture.head_size)
        try:
            layers = torch.zeros(shape, dtype=self.dtype, device=self.device)
        except RuntimeError as error:
            raise BitMTPError(
                f"no room for a cache of {sequences} x {slots} tokens ({briefly(error)}): "
                "lower batch_size or max_new_tokens"
            ) from error
        return Cache(layers, self.architecture.rotary_table(slots).to(self.device))

    def forward(self, rows: Rows, cache: Cache, prefill: bool = False) -> tuple[Tensor, Tensor | None]:
        """Write the rows' keys and values. Returns the residual stream and its last update, for `logits`."""
        ops, eps, activation = self.kernels, self.config.rms_norm_eps, self.config.hidden_act
        hidden, update = ops.embed(self.embedding, rows.tokens), None
        for layer, stored in zip(self.layers, cache.layers, strict=True):
            x = ops.add_residual(hidden, update, layer.before_qkv)
            queries = ops.rotate(ops.linear(x, layer.qkv, prefill), layer.qk_gains, eps, cache.angles, rows, stored)
            x = ops.attend(queries, rows, stored, layer.before_output, prefill)
            x = ops.add_residual(hidden, ops.linear(x, layer.output, prefill), layer.before_gate_up)
            x = ops.gate(x, layer.gate_up, activation, layer.before_down, prefill)
            update = ops.linear(x, layer.down, prefill)
        return hidden, update

    def logits(self, hidden: Tensor, update: Tensor | None, prefill: bool = False, only_top: bool = False) -> Tensor:
        """fp32 [rows, vocabulary]. With `only_top`, those that cannot be a row's largest may be rough."""
        ops, screen = self.kernels, self.screen if only_top else None
        x = ops.add_residual(hidden, update, self.before_head)
        first, *others = ops.linear(x, screen or self.head, prefill)  # only a small vocabulary has others
        logits = sum(others, first)
        if screen:
            ops.refine(logits, ops.top_tokens(logits, 1)[0][0], x, self.head, screen.errors)
        return logits

    def _cast(self, weight: Weight) -> Weight:
        if isinstance(weight, PackedMatrix):
            return weight
        return weight.float() if weight.dim() == 1 else weight.to(self.dtype)
