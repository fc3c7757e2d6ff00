"""The drafter in PyTorch, for training. `engine/drafter.py` is the same network on packed weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bitmtp.data.blocks import Blocks
from bitmtp.kernels.operands import WINDOW_STEP
from bitmtp.kernels.reference import copies_in, copy_amounts, side_by_side
from bitmtp.models.architecture import FINAL_NORM, Architecture
from bitmtp.models.drafter import DrafterConfig
from bitmtp.training.network import RoundToInt8
from bitmtp.training.plan import ExecutionPlan, any_rows

# cuDNN's attention would compile anew for every length.
BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
VECTOR_SPREAD = 0.3  # initial standard deviation of the position and match-length embeddings; other inputs have 1


class Drafts(NamedTuple):
    """Each field is [block rows, ...]."""

    hidden: Tensor  # the input of the model's LM head
    gates: Tensor  # the selector's input
    hints: Tensor  # the token that prompt lookup would draft
    raises: Tensor  # the boost added to the hint's logit


class DrafterNetwork(nn.Module):
    """Parameter names match `drafter.safetensors`. Per-token functions are compiled, and attention is dense."""

    def __init__(self, config: DrafterConfig, model: Architecture, plan: ExecutionPlan) -> None:
        super().__init__()
        self.config, self.plan = config, plan
        self.size, self.eps = model.head_size, model.config.rms_norm_eps
        self.angles = model.rotary_table(model.context + config.drafts).to(plan.device)
        for name, shape in config.shapes(model).items():
            spread = VECTOR_SPREAD if name in ("places.weight", "matches.weight") else shape[-1] ** -0.5
            weight = torch.ones(shape) if len(shape) == 1 else torch.randn(shape) * spread
            weight *= name not in ("candidate.weight", "copy.weight")  # the selector starts by changing nothing
            module: nn.Module = self
            for part in name.split(".")[:-1]:
                if not hasattr(module, part):
                    module.add_module(part, nn.Module())
                module = module.get_submodule(part)
            module.weight = nn.Parameter(weight.to(plan.device, plan.dtype))

    def forward(self, batch: Blocks, taps: list[Tensor], embed: Callable[[Tensor], Tensor]) -> Drafts:
        """`taps` are the frozen model's hidden states for the text, and `embed` gives mean-centred embeddings."""
        weight, drafts, (examples, blocks) = self.get_parameter, self.config.drafts, batch.anchors.shape
        place, anchors = torch.arange(drafts, device=self.plan.device), batch.anchors.flatten()
        example = torch.arange(examples, device=self.plan.device).repeat_interleave(blocks)
        texts = batch.text.tokens.flatten()[batch.rows].long()
        hints, matched = copies_in(texts[example], anchors, drafts)

        context = self._step(
            _context, torch.stack(taps, 1), weight("context_proj.weight"), weight("context_norm.weight"), self.eps
        )
        last_context = context[batch.rows[example, (anchors - 1).clamp(min=0)]] * (anchors > 0)[:, None]
        newest, last_context = (x.repeat_interleave(drafts, 0) for x in (embed(texts[example, anchors]), last_context))
        starts = F.one_hot(matched, len(weight("matches.weight"))).to(self.plan.dtype) @ weight("matches.weight")
        starts = (starts[:, None] + weight("places.weight")).flatten(0, 1)
        hidden = self._step(_input, starts, newest, embed(hints.flatten()), last_context, weight("input_proj.weight"))

        text_angles = self.angles[batch.text.positions.flatten()]
        block_angles, mask = self.angles[(anchors[:, None] + place).flatten()], self._mask(batch)
        for index in range(self.config.layers):
            w = {
                name.split(".")[-2]: value
                for name, value in self.get_submodule(f"model.layers.{index}").named_parameters()
            }
            of_keys = w["k_proj"], w["v_proj"], w["k_norm"], self.size, self.eps
            queries, *own = self._step(
                _block_heads, hidden, block_angles, w["input_layernorm"], w["q_proj"], w["q_norm"], *of_keys
            )
            cached = (heads[batch.rows] for heads in self._step(_keys_and_values, context, text_angles, *of_keys))
            keys, values = (
                torch.cat([old, new.unflatten(0, (examples, -1))], 1) for old, new in zip(cached, own, strict=True)
            )
            mixed = _attend(queries.unflatten(0, (examples, -1)), keys, values, mask)
            mlp = w["post_attention_layernorm"], w["gate_proj"], w["up_proj"], w["down_proj"]
            hidden = self._step(_after_attention, hidden, mixed, w["o_proj"], *mlp, self.eps)

        hidden = RoundToInt8.apply(_norm(hidden, weight(FINAL_NORM), self.eps))
        gates = F.linear(hidden, weight("selector_proj.weight"))
        raises = copy_amounts(gates.float(), weight("copy.weight")) * (matched > 0).repeat_interleave(drafts)
        return Drafts(hidden, gates, hints.flatten(), raises)

    def _step(self, function: Callable, *arguments: object) -> Tensor:
        """Calls a compiled function, marking the token dimension of every non-weight tensor as dynamic."""
        rows = (any_rows(x) if isinstance(x, Tensor) and not isinstance(x, nn.Parameter) else x for x in arguments)
        return self.plan.compiled(function)(*rows)

    def _mask(self, batch: Blocks) -> Tensor:
        """[examples, 1, block rows, text and block rows]: a sliding window over the text, and causal in each block."""
        drafts, device = self.config.drafts, self.plan.device
        anchors = batch.anchors.repeat_interleave(drafts, 1)[..., None]
        start = (anchors - self.config.window).clamp(min=0) // WINDOW_STEP * WINDOW_STEP
        key, row = torch.arange(batch.rows.shape[1], device=device), torch.arange(anchors.shape[1], device=device)
        own = (row[:, None] // drafts == row // drafts) & (row[:, None] >= row)
        seen = torch.cat([(key >= start) & (key < anchors), own.expand(len(anchors), -1, -1)], 2)
        return torch.where(seen, 0.0, -torch.inf).to(self.plan.dtype)[:, None]


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(RoundToInt8.apply(x).to(weight.dtype), weight)


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return (F.rms_norm(x.float(), x.shape[-1:], eps=eps) * gain).to(gain.dtype)


def _turned(heads: Tensor, angles: Tensor) -> Tensor:
    (low, high), (cos, sin) = heads.chunk(2, -1), angles[:, :, None].unbind(1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(heads.dtype)


def _context(taps: Tensor, weight: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _norm(_linear(side_by_side(taps.unbind(1), None), weight), gain, eps)


def _input(starts: Tensor, newest: Tensor, hints: Tensor, context: Tensor, weight: Tensor) -> Tensor:
    return starts.float() + _linear(side_by_side([newest, hints, context], None), weight)


def _keys_and_values(
    x: Tensor, angles: Tensor, key: Tensor, value: Tensor, gain: Tensor, size: int, eps: float
) -> tuple[Tensor, Tensor]:
    keys, values = (_linear(x, weight).unflatten(1, (-1, size)) for weight in (key, value))
    return _turned(_norm(keys, gain, eps), angles), values


def _block_heads(
    hidden: Tensor, angles: Tensor, gain: Tensor, query: Tensor, query_gain: Tensor, key: Tensor, value: Tensor,
    key_gain: Tensor, size: int, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    x = _norm(hidden, gain, eps)
    queries = _turned(_norm(_linear(x, query).unflatten(1, (-1, size)), query_gain, eps), angles)
    return queries, *_keys_and_values(x, angles, key, value, key_gain, size, eps)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attention, from [examples, rows, heads, size] to [all rows, heads x size]."""
    keys, values = (x.repeat_interleave(queries.shape[2] // x.shape[2], 2) for x in (keys, values))
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
    with sdpa_kernel(BACKENDS):
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask)
    return mixed.transpose(1, 2).flatten(2).flatten(0, 1)


def _after_attention(
    hidden: Tensor, mixed: Tensor, output: Tensor, gain: Tensor, gate: Tensor, up: Tensor, down: Tensor, eps: float
) -> Tensor:
    hidden = hidden + _linear(mixed, output)
    x = _norm(hidden, gain, eps)
    return hidden + _linear(F.silu(_linear(x, gate)) * _linear(x, up), down)
