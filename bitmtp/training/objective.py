"""What each supervised row learns, and its gradient. `sft`, `mtp` and `distill` differ only in their settings."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bitmtp.data.packing import MicroBatch, Targets
from bitmtp.training.losses import RowLosses, cross_entropy, divergence
from bitmtp.training.network import Network, Outputs
from bitmtp.training.plan import CHUNK_LOGITS, Plan, any_rows
from bitmtp.training.settings import ObjectiveSettings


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
            held_to = self.frozen(batch.text) if self.frozen else None
        outputs = self.network(batch.sequences)
        # The graph is cut here, so that each chunk's logits can go as soon as they have given their gradient.
        cut = outputs.detach()
        leaves = cut.hidden.requires_grad_(), cut.head.requires_grad_()
        own = cut.detach() if self.settings.own_drafts else None
        tallies = [
            self._learn(cut, batch.next_tokens, held_to, scale * (self.settings.hold or 1), 1.0),
            self._learn(cut, batch.drafts, own, scale, self.settings.sharpness),
        ]
        torch.autograd.backward((outputs.hidden, outputs.head), [leaf.grad for leaf in leaves])  # type: ignore[misc]
        return torch.cat(tallies, 1)

    def _learn(
        self, outputs: Outputs, targets: Targets, mentor: Outputs | None, scale: float, sharpness: float
    ) -> Tensor:
        """Rows learn their twins' distributions under the mentor, or without one their tokens."""
        tally = torch.zeros(3, targets.rows.shape[1], device=targets.rows.device)
        for chunk in _chunks(targets, len(outputs.head)):
            ours = outputs.of(chunk.rows)
            if mentor:
                found = self.plan.compiled(divergence)(ours, mentor.of(chunk.twins), sharpness)
            else:
                found = self.plan.compiled(cross_entropy)(ours, any_rows(chunk.tokens.flatten().clone()))
            losses, hits, overlap = RowLosses(*(field.view(chunk.rows.shape) for field in found))
            weights = chunk.weights * scale
            if self.settings.reach:
                weights = weights * _reach(overlap if self.settings.reach == "overlap" else hits.float())
            losses.backward(weights)
            tally += (torch.stack([torch.ones_like(losses), losses.detach(), hits]) * (chunk.weights > 0)).sum(1)
        return tally


def _reach(accepted: Tensor) -> Tensor:
    """How likely verification is to get as far as each row of a block."""
    return F.pad(accepted[:, :-1], (1, 0), value=1).cumprod(1)


def _chunks(targets: Targets, vocabulary: int) -> Iterator[Targets]:
    """Equal parts that keep blocks whole."""
    if count := min(-(-targets.rows.numel() * vocabulary // CHUNK_LOGITS), len(targets.rows)):
        yield from map(Targets._make, zip(*(field.tensor_split(count) for field in targets), strict=True))
