"""The forward pass of the Llama, Qwen3 and BitNet families, over any set of kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitmtp.engine.modes import MAX_ROWS
from bitmtp.kernels.operands import PAGE, Activations, Cache, NormQuant, Rows
from bitmtp.models.architecture import FINAL_NORM, layer_tensor
from bitmtp.models.drafter import tapped_layers
from bitmtp.models.model import Model
from bitmtp.quant.packing import PackedMatrix, Weight
from bitmtp.quant.scheme import EMBEDDING, HEAD
from bitmtp.quant.shortlist import Shortlist

SHORTLIST_FROM = 1 << 27  # weights in a dense head: a smaller one costs less than the shortlist's extra kernels
HEAD_ROWS = 512  # of a prompt at a time: logits are the largest activations
Matrix = Any  # a `Weight`, as the kernels prepare it


class ResidualStream(NamedTuple):
    """The residual stream between layers."""

    hidden: Tensor
    update: Tensor | None  # the last layer's output, still to be added
    taps: Sequence[Tensor] = ()  # the normed inputs of the layers that a drafter reads


@dataclass(frozen=True)
class Layer:
    """Each matrix, after the `NormQuant` that prepares its input."""

    before_qkv: NormQuant
    qkv: Matrix
    qk_gains: Tensor | None
    before_output: NormQuant
    output: Matrix
    before_gate_up: NormQuant
    gate_up: Matrix
    before_down: NormQuant
    down: Matrix


class Transformer:
    def __init__(self, model: Model, kernels: ModuleType, device: torch.device, dtype: torch.dtype) -> None:
        self.architecture, self.kernels, self.device, self.dtype = model.architecture, kernels, device, dtype
        self.config = config = model.architecture.config
        int8 = model.quantization is not None and model.quantization.int8_activations
        self.ternary = int8  # whether its matmuls are int8 by ternary
        weights: dict[str, Any] = {name: self._cast(weight) for name, weight in model.checked_weights(device)}
        self.embedding: Weight = weights[EMBEDDING]
        self.layers = self.load_layers(weights, config.num_hidden_layers, int8)
        self.before_head, self.head = self.prepare_linear(weights[FINAL_NORM], weights.pop(HEAD, self.embedding), int8)
        large = isinstance(self.head, Tensor) and self.head.numel() >= SHORTLIST_FROM
        self.shortlist = Shortlist.of(self.head) if large else None
        self.tapped = tapped_layers(model.architecture) if model.drafter else []
        self.cached_layers = len(self.layers) + (model.drafter.config.layers if model.drafter else 0)

    def prepare_linear(self, gain: Tensor | None, matrix: Weight, int8: bool) -> tuple[NormQuant, Matrix]:
        quantised = int8 and isinstance(matrix, PackedMatrix)
        norm_quant = NormQuant(gain, self.config.rms_norm_eps, torch.int8 if quantised else self.dtype)
        return norm_quant, self.kernels.prepare(matrix, norm_quant)

    def load_layers(self, weights: dict[str, Any], count: int, int8: bool) -> list[Layer]:
        """Takes their matrices out of `weights`."""

        def load_layer(index: int) -> Layer:
            def linear(norm: str, *modules: str) -> tuple[NormQuant, Matrix]:
                parts = [weights.pop(layer_tensor(index, module)) for module in modules]
                matrix = PackedMatrix.stack(parts) if isinstance(parts[0], PackedMatrix) else torch.cat(parts)
                return self.prepare_linear(weights.get(layer_tensor(index, norm)), matrix, int8)

            qk_norms = [layer_tensor(index, f"self_attn.{norm}") for norm in ("q_norm", "k_norm")]
            return Layer(
                *linear("input_layernorm", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                torch.stack([weights[name] for name in qk_norms]) if qk_norms[0] in weights else None,
                *linear("self_attn.attn_sub_norm", "self_attn.o_proj"),
                *linear("post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj"),
                *linear("mlp.ffn_sub_norm", "mlp.down_proj"),
            )

        return [load_layer(index) for index in range(count)]

    @torch.inference_mode(False)
    def new_cache(self, pages: int) -> Cache:
        """Attention reads no slot that has not been written, so the keys and values start as they are."""
        shape = (self.cached_layers, pages, 2 * self.config.num_key_value_heads, PAGE, self.architecture.head_size)
        layers = torch.empty(shape, dtype=self.dtype, device=self.device)
        angles = self.architecture.rotary_table(min(pages * PAGE, self.architecture.context) + MAX_ROWS)
        return Cache(layers, angles.to(self.device), layers.new_zeros(pages, PAGE, dtype=torch.int32))

    def forward(self, rows: Rows, cache: Cache, prefill: bool = False) -> ResidualStream:
        """Writes the rows' keys and values."""
        start = ResidualStream(self.kernels.embed(self.embedding, rows.tokens), None)
        return self.run_layers(self.layers, self.config.hidden_act, start, rows, cache, prefill, self.tapped)

    def run_layers(
        self,
        layers: list[Layer],
        activation: str,
        stream: ResidualStream,
        rows: Rows,
        cache: Cache,
        prefill: bool,
        tapped: Sequence[int] = (),
    ) -> ResidualStream:
        """Runs `layers` on the first layers of the KV cache, and keeps the normed inputs of those in `tapped`."""
        ops, hidden, update, taps = self.kernels, stream.hidden, stream.update, []
        for index, (layer, stored) in enumerate(zip(layers, cache.layers, strict=False)):
            x = ops.add_residual(hidden, update, layer.before_qkv)
            taps += [x.values] * tapped.count(index)
            qkv = ops.linear(x, layer.qkv, prefill)
            queries = ops.rotate(qkv, layer.qk_gains, self.config.rms_norm_eps, cache.angles, rows, stored)
            x = ops.attend(queries, rows, stored, layer.before_output, prefill)
            x = ops.add_residual(hidden, ops.linear(x, layer.output, prefill), layer.before_gate_up)
            x = ops.gate(x, layer.gate_up, activation, layer.before_down, prefill)
            update = ops.linear(x, layer.down, prefill)
        return ResidualStream(hidden, update, taps)

    def head_input(self, stream: ResidualStream) -> Activations:
        """The final norm. It adds the last update to the stream in place, so call it once a pass."""
        return self.kernels.add_residual(stream.hidden, stream.update, self.before_head)

    def logits(self, x: Activations, prefill: bool = False, only_top: bool = False) -> Tensor:
        """fp32 [rows, vocabulary]. With `only_top`, those that cannot be a row's largest may be rough."""
        ops, shortlist = self.kernels, self.shortlist if only_top else None
        logits = self.project(x, shortlist or self.head, prefill)
        if shortlist:
            ops.refine(logits, ops.top_tokens(logits, 1)[0][0], x, self.head, shortlist.errors)
        return logits

    def logits_in_blocks(self, x: Activations) -> Iterator[Tensor]:
        """Of prefilled rows, HEAD_ROWS at a time."""
        for start in range(0, len(x.values), HEAD_ROWS):
            yield self.logits(x.select(slice(start, start + HEAD_ROWS)), prefill=True)

    def project(self, x: Activations, head: Matrix, prefill: bool = False) -> Tensor:
        first, *others = self.kernels.linear(x, head, prefill)  # only a small vocabulary is split along K
        return sum(others, first)

    def _cast(self, weight: Weight) -> Weight:
        if isinstance(weight, PackedMatrix):
            return weight
        return weight.float() if weight.dim() == 1 else weight.to(self.dtype)
