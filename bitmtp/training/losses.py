"""Losses of single rows, from their hidden states. Compiled, each is fused into a few passes over its logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bitmtp.training.network import Outputs


class RowLosses(NamedTuple):
    losses: Tensor
    hits: Tensor  # whether the top token is the target's
    overlap: Tensor  # the probability that the row shares with its target: how often a sampled draft can be accepted


def cross_entropy(outputs: Outputs, tokens: Tensor) -> RowLosses:
    logits = outputs.logits()
    losses = F.cross_entropy(logits, tokens, reduction="none")
    return RowLosses(losses, logits.argmax(-1) == tokens, (-losses.detach()).exp())


def divergence(outputs: Outputs, target: Outputs, sharpness: float) -> RowLosses:
    """KL from the target's distribution, raised to the power `sharpness`."""
    logits, target_logits = outputs.logits(), target.logits()
    ours, theirs = logits.log_softmax(-1), (target_logits * sharpness).log_softmax(-1)
    overlap = torch.minimum(ours.detach(), theirs).exp().sum(-1)
    return RowLosses((theirs.exp() * (theirs - ours)).sum(-1), logits.argmax(-1) == target_logits.argmax(-1), overlap)
