"""The joint next-token and mask-block loss. Without blocks it is plain supervised fine-tuning."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from bitmtp.data.rows import IGNORED, TrainingRows
from bitmtp.kernels.reference import visible


class Loss(NamedTuple):
    total: Tensor  # summed, not averaged: only the whole step knows what to divide by
    tally: Tensor  # [3, block_size]: for each depth, its targets, their summed loss, and how many were hit


def attention_mask(rows: TrainingRows) -> Tensor:
    """[sequences, 1, rows, rows]: within each example, what the engine's rows see."""
    index = torch.arange(rows.tokens.shape[1], device=rows.tokens.device)
    starts, positions, parents = (field[..., None] for field in (rows.starts, rows.positions, rows.parents))
    key_slots = index - starts
    return ((key_slots >= 0) & visible(key_slots, index[:, None] - starts, positions, parents))[:, None]


def supervised_logits(network: PreTrainedModel, rows: TrainingRows) -> Tensor:
    """Logits of the rows that have a target; the others never reach the head."""
    hidden = network.model(
        input_ids=rows.tokens, position_ids=rows.positions, attention_mask=attention_mask(rows), use_cache=False
    ).last_hidden_state
    return network.lm_head(hidden[rows.targets != IGNORED])


def joint_loss(network: PreTrainedModel, rows: TrainingRows, block_size: int) -> Loss:
    supervised = rows.targets != IGNORED
    logits, targets = supervised_logits(network, rows), rows.targets[supervised]
    losses = F.cross_entropy(logits, targets, reduction="none").float()
    per_row = torch.stack([torch.ones_like(losses), losses.detach(), (logits.argmax(-1) == targets).float()])
    tally = losses.new_zeros(3, block_size).index_add_(1, rows.depths[supervised], per_row)
    return Loss((losses * rows.weights[supervised]).sum(), tally)
