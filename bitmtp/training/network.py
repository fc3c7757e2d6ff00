"""Transformers' model, run on packed examples with the same attention pattern as in the engine."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental import _config as shapes
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AttentionInterface, AutoModelForCausalLM

from bitmtp.data.packing import TILE, Sequences
from bitmtp.kernels.reference import visible
from bitmtp.models.architecture import Architecture
from bitmtp.models.model import Weights
from bitmtp.quant.activations import round_to_int8
from bitmtp.quant.packing import dense
from bitmtp.quant.scheme import HEAD, Quantization
from bitmtp.training.distributed import placed_like
from bitmtp.training.plan import ExecutionPlan, any_rows

HEAD_MULTIPLE = 128  # the LM head is padded to this: fast matmuls need aligned sizes, and Bonsai's vocabulary is odd
ATTENTION = "bitmtp"
# Lengths are dynamic, so tell FlexAttention that they are multiples of its block size, and never short.
KERNEL_OPTIONS: Any = {"IS_DIVISIBLE": True, "FORCE_USE_FLEX_ATTENTION": True}
# For a head size of 128 on Hopper. Many blocks are partly masked, which favours smaller tiles than PyTorch's.
HOPPER_OPTIONS = KERNEL_OPTIONS | {
    "fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_stages": 3, "fwd_num_warps": 4,
    "bwd_BLOCK_M1": 32, "bwd_BLOCK_N1": 64, "bwd_BLOCK_M2": 64, "bwd_BLOCK_N2": 32, "bwd_num_stages": 3,
    "bwd_num_warps": 4,
}  # fmt: skip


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
    """Quantises to int8 in the forward pass, with a straight-through gradient."""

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
    """The weights are already quantised: `TernaryModule` does that once per step.

    Parameters keep Transformers' names. A tied LM head has no parameter of its own, so nothing can untie it.
    """

    def __init__(self, architecture: Architecture, scheme: Quantization | None, plan: ExecutionPlan) -> None:
        super().__init__()
        config = architecture.family_config()
        config.pad_token_id = None  # padding gets no gradient, but that token may also be the mask or EOS
        with plan.device:
            built = AutoModelForCausalLM.from_config(config, dtype=plan.dtype, attn_implementation=ATTENTION)
        if plan.gradient_checkpointing:
            built.gradient_checkpointing_enable({"use_reentrant": False})
        self.model, self.lm_head = built.model, None if config.tie_word_embeddings else built.lm_head
        self.head_rows = padded_vocabulary(architecture)
        self.mask = block_mask if plan.sparse else dense_mask
        self.rounds_head_input = bool(scheme and scheme.int8_activations and scheme.covers(HEAD))
        for layer in self.model.layers:
            for name, module in list(layer.named_modules()):
                if scheme and scheme.int8_activations and scheme.covers(f"{name}.weight"):
                    layer.set_submodule(name, Int8Linear(module.weight))
            if plan.compile:
                layer.forward = _for_any_length(layer.forward)

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        for name, weight in weights:
            target = self.get_parameter(name)
            target.copy_(placed_like(target, dense(weight)))

    def forward(self, rows: Sequences) -> Outputs:
        hidden = self.model(
            input_ids=rows.tokens, position_ids=rows.positions, attention_mask=self.mask(rows), use_cache=False
        ).last_hidden_state.flatten(0, 1)
        head = (self.lm_head or self.model.embed_tokens).weight
        return Outputs(
            RoundToInt8.apply(hidden) if self.rounds_head_input else hidden.clone(),  # FSDP warns about views
            F.pad(head, (0, 0, 0, self.head_rows - len(head))),
            len(head),
        )


def padded_vocabulary(architecture: Architecture) -> int:
    return -(-architecture.config.vocab_size // HEAD_MULTIPLE) * HEAD_MULTIPLE


def _for_any_length(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiles one graph for all layers and lengths: floats are constants, and equal sizes are not assumed tied."""
    compiled = torch.compile(forward, dynamic=True, fullgraph=True)
    untied = shapes.patch(use_duck_shape=False)(compiled)  # type: ignore[attr-defined]
    return torch._dynamo.config.patch(specialize_float=True)(untied)


def dense_mask(rows: Sequences) -> Tensor:
    """The attention mask, as [sequences, 1, rows, rows]."""
    index = torch.arange(rows.tokens.shape[1], device=rows.tokens.device)
    fields = (field[..., None] for field in (rows.starts, rows.positions, rows.parents))
    return _sees(index[:, None], index, *fields)[:, None]


def block_mask(rows: Sequences) -> BlockMask:
    """The same mask for FlexAttention, on one sequence: for each query block, the partly and fully visible keys."""
    starts, positions, parents = (field[0].clone() for field in (rows.starts, rows.positions, rows.parents))
    index = torch.arange(len(starts), dtype=torch.int32, device=starts.device)
    first_keys, last_keys = index[::TILE], index[TILE - 1 :: TILE]

    def touches(first: Tensor, last: Tensor) -> Tensor:
        return ((first[:, None] <= last_keys) & (last[:, None] >= first_keys)).unflatten(0, (-1, TILE)).any(1)

    prefix_ends, block_starts = starts + parents, index - (positions - parents - 1).clamp(min=0)
    latest_start, earliest_end = starts.view(-1, TILE).amax(1), prefix_ends.view(-1, TILE).amin(1)
    full = (latest_start[:, None] <= first_keys) & (earliest_end[:, None] >= last_keys)
    in_part = (touches(starts, prefix_ends) | touches(block_starts, index)) & ~full

    def sees(sequence: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return _sees(row, key, starts[row], positions[row], parents[row])

    return BlockMask.from_kv_blocks(*_listed(in_part), *_listed(full), BLOCK_SIZE=TILE, mask_mod=sees)


def _sees(row: Tensor, key: Tensor, start: Tensor, position: Tensor, parent: Tensor) -> Tensor:
    return (key >= start) & visible(key - start, row - start, position, parent)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    tiles = tiles[None, None].int()
    return tiles.sum(-1, dtype=torch.int32), tiles.argsort(dim=-1, descending=True, stable=True).int()


@torch.compiler.assume_constant_result
def _on_hopper() -> bool:
    return torch.cuda.get_device_capability()[0] == 9


def _attend(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | BlockMask, **_: Any
) -> tuple[Tensor, None]:
    mixed: Any
    if isinstance(mask, BlockMask):
        options = HOPPER_OPTIONS if queries.shape[-1] == 128 and _on_hopper() else KERNEL_OPTIONS
        mixed = flex_attention(queries, keys, values, block_mask=mask, enable_gqa=True, kernel_options=options)
    else:  # the fused kernels take a mask or grouped heads, not both
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask)
    return mixed.transpose(1, 2), None


AttentionInterface.register(ATTENTION, _attend)
