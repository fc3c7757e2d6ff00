"""The one decoding step: which rows a pass holds, and what their predictions commit.

A pass holds a chain (pending tokens, then drafts) and after it mask blocks, each hung on a chain row.
Everything here is a tensor operation without a host read, so it is captured with the forward pass.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bitmtp.engine.modes import Mode
from bitmtp.engine.state import State
from bitmtp.kernels.operands import Rows
from bitmtp.models.model import Drafting


class Plan(NamedTuple):
    rows: Rows
    chain_end: Tensor  # [batch, 1]: the slot after the chain
    hooks: Tensor  # [batch, blocks]: the slots on which the blocks hang


def causal_rows(state: State, offsets: Tensor) -> Rows:
    """The tokens after the cached ones, each seeing all before it."""
    slots = state.cached + offsets
    return Rows(state.tokens.gather(1, slots), slots, slots, slots)


def pass_width(mode: Mode, block_size: int) -> int:
    if not mode.drafts:
        return 1
    most_pending = 1 if mode.lossless else block_size
    return max(most_pending + block_size - 1, block_size + min(mode.lookahead, block_size) * (block_size - 1))


class Step:
    def __init__(self, mode: Mode, drafting: Drafting | None, device: torch.device) -> None:
        self.mode = mode
        block_size = drafting.block_size if drafting and mode.drafts else 1
        self.mask_token_id = drafting.mask_token_id if drafting else 0
        self.masks = block_size - 1  # rows in a block: its parent row already predicts the next token
        self.blocks = min(max(mode.lookahead, 1), block_size)
        self.shortest_run = mode.shortest_trusted_run(block_size)
        self.offsets = torch.arange(pass_width(mode, block_size), device=device)
        self.commit_offsets = torch.arange(2 * block_size - 1, device=device)  # a verified block and a trusted one

    def plan(self, state: State) -> Plan:
        rows = causal_rows(state, self.offsets)
        if not self.masks:
            return Plan(rows, state.length, state.cached)
        chain_end = state.length + state.drafts
        tokens = rows.tokens.masked_fill_(rows.slots >= chain_end, self.mask_token_id)
        if not self.mode.lookahead:  # a block follows the last pending token directly, so the pass is causal
            return Plan(rows, chain_end, state.length - 1)

        hooks = state.length - 1 + self._likeliest_stops(state.draft_confidence)
        beyond = rows.slots - chain_end
        block = (beyond // self.masks).clamp_(0, self.blocks - 1)
        parents = torch.where(beyond < 0, rows.slots, hooks.gather(1, block))
        depth = (beyond - block * self.masks + 1).clamp_(min=0)
        return Plan(Rows(tokens, rows.slots, parents + depth, parents), chain_end, hooks)

    def accept(self, state: State, plan: Plan, predicted: Tensor, confidence: Tensor) -> None:
        """Advance the state, given each row's top token and its probability."""
        if self.masks:
            self._accept_chain(state, plan, predicted, confidence)
        else:
            state.tokens.scatter_(1, state.length, predicted)
            state.length += 1
        torch.minimum(state.length, state.limit, out=state.length)
        # The newest token always stays pending: the next pass predicts from its row.
        if self.mode.lossless:
            torch.sub(state.length, 1, out=state.cached)
        else:
            torch.minimum(state.cached, state.length - 1, out=state.cached)

    def _accept_chain(self, state: State, plan: Plan, predicted: Tensor, confidence: Tensor) -> None:
        slots, inputs = plan.rows.slots[:, 1:], plan.rows.tokens[:, 1:]
        right = (slots < state.length) | ((slots < plan.chain_end) & (inputs == predicted[:, :-1]))
        last_row = _leading(right)  # the last row whose inputs were all right
        last_slot = state.cached + last_row

        first_mask_row = plan.chain_end - state.cached
        if self.mode.lookahead:
            drafted, block = (plan.hooks == last_slot).max(1, keepdim=True)
            first_mask_row = first_mask_row + block * self.masks
        else:
            drafted = state.drafts == 0
        mask_rows = (first_mask_row + self.offsets[: self.masks]).clamp_(max=len(self.offsets) - 1)

        # The next token goes after the accepted chain, and the block's drafts after that.
        torch.add(last_slot, 1, out=state.cached)
        new_tokens = predicted.gather(1, torch.cat([last_row, mask_rows], 1))
        state.tokens.scatter_(1, state.cached + self.offsets[: self.masks + 1], new_tokens)
        torch.add(state.cached, 1, out=state.length)
        if self.mode.threshold is not None:
            run = _leading(confidence.gather(1, mask_rows) > self.mode.threshold)
            trusted = drafted & (run >= self.shortest_run - 1)
            state.length += run * trusted
            drafted = drafted ^ trusted
        torch.mul(drafted, self.masks, out=state.drafts)
        if self.mode.lookahead:
            torch.mul(confidence.gather(1, mask_rows), drafted, out=state.draft_confidence)

    def _likeliest_stops(self, draft_confidence: Tensor) -> Tensor:
        """The most probable counts of accepted drafts, taking confidences for probabilities."""
        reached = F.pad(draft_confidence.cumprod(1), (1, 0), value=1.0)
        return (reached - F.pad(reached[:, 1:], (0, 1))).topk(self.blocks).indices


def _leading(flags: Tensor) -> Tensor:
    """How many of each row's flags are set before the first that is not."""
    return flags.cumprod(1).sum(1, keepdim=True)
