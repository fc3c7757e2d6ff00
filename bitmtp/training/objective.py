"""Training losses and their gradients. `sft`, `mtp` and `distill` are one objective with different settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bitmtp.data.packing import MicroBatch, Targets
from bitmtp.schema import named_class
from bitmtp.training.network import Network, Outputs
from bitmtp.training.plan import ExecutionPlan, any_rows
from bitmtp.training.resources import CHUNK_LOGITS
from bitmtp.training.settings import ObjectiveSettings


class Teacher(NamedTuple):
    outputs: Outputs
    sharpness: float


class RowLosses(NamedTuple):
    losses: Tensor
    hits: Tensor  # whether the top token is the target's
    overlap: Tensor  # the probability mass shared with the target, which is a sampled draft's chance of acceptance


@dataclass(frozen=True)
class Objective:
    settings: ObjectiveSettings
    network: Network
    frozen: Network | None  # the starting model, as the teacher of next-token rows
    plan: ExecutionPlan

    def backward(self, batch: MicroBatch, scale: float) -> Tensor:
        """Adds the gradient of `scale` times the summed loss.

        Returns the loss statistics, [3, block size]: each depth's number of targets, summed loss and top-1 hits.
        """
        with torch.no_grad():
            start = Teacher(self.frozen(batch.text), 1.0) if self.frozen else None
        outputs = self.network(batch.sequences)
        itself = Teacher(outputs.detach(), self.settings.sharpness) if self.settings.sharpness else None
        # Detach here, so that each chunk's logits can be freed as soon as their gradient is computed.
        cut = outputs.detach()
        leaves = cut.hidden.requires_grad_(), cut.head.requires_grad_()
        statistics = [
            self._chunked_backward(cut, batch.next_tokens, start, scale * (self.settings.hold or 1)),
            self._chunked_backward(cut, batch.drafts, itself, scale),
        ]
        torch.autograd.backward((outputs.hidden, outputs.head), [leaf.grad for leaf in leaves])
        return torch.cat(statistics, 1)

    def row_losses(self, outputs: Outputs, targets: Targets, teacher: Teacher | None) -> RowLosses:
        """Each row's KL from the teacher, or its cross-entropy if there is none. Override this for a custom loss."""
        if teacher:
            return self.plan.compiled(divergence)(outputs, teacher.outputs.of(targets.twins), teacher.sharpness)
        return self.plan.compiled(cross_entropy)(outputs, any_rows(targets.tokens.flatten().clone()))

    def _chunked_backward(self, outputs: Outputs, targets: Targets, teacher: Teacher | None, scale: float) -> Tensor:
        statistics = torch.zeros(3, targets.rows.shape[1], device=targets.rows.device)
        for chunk in chunks(targets, len(outputs.head)):
            found = self.row_losses(outputs.of(chunk.rows), chunk, teacher)
            losses, hits, overlap = RowLosses(*(field.view(chunk.rows.shape) for field in found))
            losses.backward(scale * chunk.weights * (reach(overlap) if self.settings.reach else 1))
            statistics += (torch.stack([torch.ones_like(losses), losses.detach(), hits]) * (chunk.weights > 0)).sum(1)
        return statistics


def objective_class(settings: ObjectiveSettings) -> type[Objective]:
    return named_class("objective.kind", settings.kind, Objective) if settings.kind else Objective


def cross_entropy(outputs: Outputs, tokens: Tensor) -> RowLosses:
    """Under torch.compile, this and `divergence` are each fused into a few passes over the logits."""
    logits = outputs.logits()
    losses = F.cross_entropy(logits, tokens, reduction="none")
    return RowLosses(losses, logits.argmax(-1) == tokens, (-losses.detach()).exp())


def divergence(outputs: Outputs, target: Outputs, sharpness: float) -> RowLosses:
    """KL from the target's distribution, raised to the power `sharpness`."""
    logits, target_logits = outputs.logits(), target.logits()
    ours, theirs = logits.log_softmax(-1), (target_logits * sharpness).log_softmax(-1)
    overlap = torch.minimum(ours.detach(), theirs).exp().sum(-1)
    return RowLosses((theirs.exp() * (theirs - ours)).sum(-1), logits.argmax(-1) == target_logits.argmax(-1), overlap)


def reach(accepted: Tensor) -> Tensor:
    """The chance that verification reaches each row of a block: the product of the earlier rows' acceptances."""
    return F.pad(accepted[:, :-1], (1, 0), value=1).cumprod(1)


def chunks(targets: Targets, vocabulary: int) -> Iterator[Targets]:
    """Splits the targets into equal chunks whose logits fit in memory, keeping blocks whole."""
    if count := min(-(-targets.rows.numel() * vocabulary // CHUNK_LOGITS), len(targets.rows)):
        yield from map(Targets._make, zip(*(field.tensor_split(count) for field in targets), strict=True))


def loss_metrics(statistics: Tensor) -> dict[str, float]:
    """Turns summed loss statistics into mean losses and accuracies."""
    targets, losses, hits = statistics.cpu()
    metrics = {"loss": losses.sum() / targets.sum()}
    if targets[0]:
        metrics |= {"next_token_loss": losses[0] / targets[0], "next_token_accuracy": hits[0] / targets[0]}
    if targets[1:].any():
        metrics["draft_loss"] = losses[1:].sum() / targets[1:].sum()
        metrics |= {f"draft_accuracy_{d}": hits[d] / targets[d] for d in range(1, len(targets)) if targets[d]}
    return {name: float(value) for name, value in metrics.items()}
