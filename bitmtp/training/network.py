"""Transformers' own model, run on packed rows. Its weights are already on the grid: see `Latents`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental import _config as shapes
from transformers import AutoModelForCausalLM

from bitmtp.data.packing import Sequences
from bitmtp.models.architecture import Architecture
from bitmtp.quant.activations import round_to_int8
from bitmtp.quant.scheme import HEAD, Quantization
from bitmtp.training.attention import ATTENTION, block_mask, dense_mask
from bitmtp.training.plan import Plan, any_rows

HEAD_MULTIPLE = 128  # the fast matmul kernels need aligned rows, and Bonsai's vocabulary is odd


class Outputs(NamedTuple):
    """Logits are `hidden @ head.T`. They are too large to hold for all rows at once."""

    hidden: Tensor  # [rows, hidden size]
    head: Tensor  # [vocabulary and padding, hidden size]
    vocabulary: int

    def of(self, rows: Tensor) -> "Outputs":
        return self._replace(hidden=any_rows(self.hidden.index_select(0, rows.flatten())))

    def logits(self) -> Tensor:
        real = torch.arange(len(self.head), device=self.head.device) < self.vocabulary
        return torch.where(real, F.linear(self.hidden, self.head).float(), -1e30)  # finite, as 0 x inf is NaN

    def detach(self) -> "Outputs":
        return self._replace(hidden=self.hidden.detach(), head=self.head.detach())


class RoundToInt8(torch.autograd.Function):
    """Rounds on the way forward, and lets the gradient back unchanged."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return round_to_int8(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class Int8Linear(nn.Module):
    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(RoundToInt8.apply(x), self.weight)


class Network(nn.Module):
    """Parameters keep Transformers' names. A tied head has none of its own, so nothing can untie it."""

    def __init__(self, architecture: Architecture, scheme: Quantization | None, plan: Plan) -> None:
        super().__init__()
        config = architecture.family_config()
        config.pad_token_id = None  # its embedding would not learn, and it may be the mask token or end a turn
        with plan.device:
            built = AutoModelForCausalLM.from_config(config, dtype=plan.dtype, attn_implementation=ATTENTION)
        if plan.recompute:
            built.gradient_checkpointing_enable({"use_reentrant": False})
        self.model, self.lm_head = built.model, None if config.tie_word_embeddings else built.lm_head
        self.head_rows = -(-config.vocab_size // HEAD_MULTIPLE) * HEAD_MULTIPLE
        self.mask = block_mask if plan.sparse else dense_mask
        self.rounds_head_input = bool(scheme and scheme.int8_activations and scheme.covers(HEAD))
        for layer in self.model.layers:
            for name, module in list(layer.named_modules()):
                if scheme and scheme.int8_activations and scheme.covers(f"{name}.weight"):
                    layer.set_submodule(name, Int8Linear(module.weight))
            if plan.compile:
                layer.forward = _for_any_length(layer.forward)

    def forward(self, rows: Sequences) -> Outputs:
        hidden = self.model(
            input_ids=rows.tokens, position_ids=rows.positions, attention_mask=self.mask(rows), use_cache=False
        ).last_hidden_state.flatten(0, 1)
        head = (self.lm_head or self.model.embed_tokens).weight
        return Outputs(
            RoundToInt8.apply(hidden) if self.rounds_head_input else hidden.clone(),  # FSDP warns of views
            F.pad(head, (0, 0, 0, self.head_rows - len(head))),
            len(head),
        )


def _for_any_length(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """One graph for all layers and lengths: floats are constants, and sizes equal by chance are not tied."""
    compiled = torch.compile(forward, dynamic=True, fullgraph=True)
    untied = shapes.patch(use_duck_shape=False)(compiled)  # type: ignore[attr-defined]
    return torch._dynamo.config.patch(specialize_float=True)(untied)
