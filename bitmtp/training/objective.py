"""What each supervised row learns, and its gradient. `sft`, `mtp` and `distill` differ only in their settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bitmtp.data.packing import MicroBatch, Targets
from bitmtp.schema import named_class
from bitmtp.training.losses import RowLosses, cross_entropy, divergence
from bitmtp.training.network import Network, Outputs
from bitmtp.training.plan import CHUNK_LOGITS, Plan, any_rows
from bitmtp.training.settings import ObjectiveSettings


class Teacher(NamedTuple):
    outputs: Outputs
    sharpness: float


@dataclass(frozen=True)
class Objective:
    settings: ObjectiveSettings
    network: Network
    frozen: Network | None  # the starting model, to which next-token rows are held
    plan: Plan

    def backward(self, batch: MicroBatch, scale: float) -> Tensor:
        """Add the gradient of `scale` times the summed loss.

        Returns [3, block size]: for each depth, its targets, their summed loss, and how many were hit.
        """
        with torch.no_grad():
            start = Teacher(self.frozen(batch.text), 1.0) if self.frozen else None
        outputs = self.network(batch.sequences)
        itself = Teacher(outputs.detach(), self.settings.sharpness) if self.settings.sharpness else None
        # The graph is cut here, so that each chunk's logits can go as soon as they have given their gradient.
        cut = outputs.detach()
        leaves = cut.hidden.requires_grad_(), cut.head.requires_grad_()
        tallies = [
            self._learn(cut, batch.next_tokens, start, scale * (self.settings.hold or 1)),
            self._learn(cut, batch.drafts, itself, scale),
        ]
        torch.autograd.backward((outputs.hidden, outputs.head), [leaf.grad for leaf in leaves])  # type: ignore[misc]
        return torch.cat(tallies, 1)

    def row_losses(self, outputs: Outputs, targets: Targets, teacher: Teacher | None) -> RowLosses:
        """Rows learn what the teacher predicts at their twins, or without one their tokens. Override it for others."""
        if teacher:
            return self.plan.compiled(divergence)(outputs, teacher.outputs.of(targets.twins), teacher.sharpness)
        return self.plan.compiled(cross_entropy)(outputs, any_rows(targets.tokens.flatten().clone()))

    def _learn(self, outputs: Outputs, targets: Targets, teacher: Teacher | None, scale: float) -> Tensor:
        tally = torch.zeros(3, targets.rows.shape[1], device=targets.rows.device)
        for chunk in _chunks(targets, len(outputs.head)):
            found = self.row_losses(outputs.of(chunk.rows), chunk, teacher)
            losses, hits, overlap = RowLosses(*(field.view(chunk.rows.shape) for field in found))
            losses.backward(scale * chunk.weights * (_reach(overlap) if self.settings.reach else 1))
            tally += (torch.stack([torch.ones_like(losses), losses.detach(), hits]) * (chunk.weights > 0)).sum(1)
        return tally


def objective_class(settings: ObjectiveSettings) -> type[Objective]:
    return named_class("objective.kind", settings.kind, Objective) if settings.kind else Objective


def _reach(accepted: Tensor) -> Tensor:
    """How likely verification is to get as far as each row of a block."""
    return F.pad(accepted[:, :-1], (1, 0), value=1).cumprod(1)


def _chunks(targets: Targets, vocabulary: int) -> Iterator[Targets]:
    """Equal parts that keep blocks whole."""
    if count := min(-(-targets.rows.numel() * vocabulary // CHUNK_LOGITS), len(targets.rows)):
        yield from map(Targets._make, zip(*(field.tensor_split(count) for field in targets), strict=True))
