"""The Lightning module for quantisation-aware training (QAT) of a whole model, and its validation."""

import gc
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from bitmtp.data.packing import MicroBatch, Targets
from bitmtp.data.steps import StepData
from bitmtp.models.architecture import Architecture
from bitmtp.models.checkpoint import save_model
from bitmtp.models.model import Model
from bitmtp.quant.scheme import Quantization
from bitmtp.training.distributed import shard
from bitmtp.training.module import TernaryModule
from bitmtp.training.network import Network, Outputs, padded_vocabulary
from bitmtp.training.objective import chunks, loss_metrics, objective_class, reach
from bitmtp.training.plan import ExecutionPlan, any_rows
from bitmtp.training.settings import Schedule, TrainSettings
from bitmtp.training.start import Start


class QATModule(TernaryModule):
    def __init__(self, settings: TrainSettings, start: Start, schedule: Schedule, plan: ExecutionPlan) -> None:
        super().__init__(settings, start.scheme, schedule, plan)
        self.start, self.chat = start, start.chat
        self.original_tops: list[list[Tensor]] = []  # the starting model's top tokens, by batch and micro-batch
        self.original_metrics: dict[str, float] = {}

    def setup(self, stage: str) -> None:
        """Validates the starting model first, so that it is not in GPU memory together with the optimiser's state."""
        start, options = self.start, self.settings.objective
        held_out = self.trainer.datamodule.val_dataloader()  # type: ignore[attr-defined]
        frozen = self._load_original(start.original) if start.original and (held_out or options.hold) else None
        if frozen and held_out:
            self._measure_original(frozen, held_out)
        frozen = frozen if options.hold else None
        if self.plan.compile:
            gc.collect()  # compiled layers are kept alive by reference cycles
        torch.manual_seed(self.settings.seed)  # every rank starts from the same weights
        self.network = self._network(start.architecture, start.scheme).train()
        self.make_latents(self.network)
        self.objective = objective_class(options)(options, self.network, frozen, self.plan)
        if not self.trainer.ckpt_path:
            self.load_latents(start.latents(self.settings.trainer.latent_spread, self.plan.device))

    def backward_micro_batch(self, batch: MicroBatch, scale: float) -> Tensor:
        return self.objective.backward(batch, scale)

    def on_validation_epoch_start(self) -> None:
        # For each draft depth: the three loss statistics, the number of drafts verified, and the number accepted.
        self.totals = torch.zeros(5, self.start.block_size, dtype=torch.float64, device=self.plan.device)
        self.agreeing = self.totals.new_zeros(())

    def validation_step(self, batch: StepData, batch_idx: int) -> None:
        """Losses are cross-entropy on the text whatever the objective, so that all runs are comparable."""
        for index, part in enumerate(batch.micro_batches):
            outputs, text, drafts = self.network(part.sequences), part.next_tokens, part.drafts
            text_statistics, text_tops = self._score(outputs, text)
            draft_statistics, draft_tops = self._score(outputs, drafts)
            self.totals[:3] += torch.cat([text_statistics, draft_statistics], 1)
            self.totals[3:, 1:] += _verify(text, text_tops, drafts, draft_tops, len(outputs.hidden))
            if self.original_tops:
                self.agreeing += ((text_tops == self.original_tops[batch_idx][index]) & (text.weights > 0)).sum()

    def on_validation_epoch_end(self) -> None:
        totals, agreeing = (self.trainer.strategy.reduce(x, reduce_op="sum") for x in (self.totals, self.agreeing))
        metrics = loss_metrics(totals[:3]) | self.original_metrics
        if self.start.drafting:
            verified, accepted = totals[3:, 1:]
            metrics["tokens_per_pass"] = 1 + float((accepted / verified.clamp(min=1)).cumprod(0).sum())
        if self.original_tops:
            metrics["start_agreement"] = float(agreeing / totals[0, 0])
        self.log_validation(metrics)

    def current_model(self) -> Model:
        return self.start.with_latents(self.gathered_latents())

    def save_model(self, folder: Path) -> None:
        model = self.current_model()
        if self.trainer.is_global_zero:
            save_model(model, self.chat, folder, "grid", self.start.files, self.plan.device)

    def _network(self, architecture: Architecture, scheme: Quantization | None) -> Network:
        network = Network(architecture, scheme, self.plan)
        if self.settings.trainer.strategy == "fsdp":
            shard(network, network.model.layers, self.plan.device)
        return network

    def _load_original(self, model: Model) -> Network:
        """The starting model. Its weights keep `requires_grad`, so that it shares compiled graphs with validation."""
        original = self._network(model.architecture, model.quantization).eval()
        original.head_rows = padded_vocabulary(self.start.architecture)
        original.load(model.weights(self.plan.device))
        return original

    @torch.no_grad()
    def _measure_original(self, original: Network, held_out: Iterable[StepData]) -> None:
        """Uses the same packed batches as validation, so that an unchanged model agrees with the original exactly."""
        last_token, total = original.model.config.vocab_size - 1, torch.zeros(3, 1, device=self.plan.device)
        for batch in held_out:
            self.original_tops.append([])
            for part in self.trainer.strategy.batch_to_device(batch).micro_batches:
                rows = part.sequences._replace(tokens=part.sequences.tokens.clamp(max=last_token))  # a new mask id
                statistics, tops = self._score(original(rows), part.next_tokens)
                self.original_tops[-1].append(tops)
                total += statistics
        metrics = loss_metrics(self.trainer.strategy.reduce(total, reduce_op="sum"))
        self.original_metrics = {f"original_{name}": metrics[f"next_token_{name}"] for name in ("loss", "accuracy")}

    def _score(self, outputs: Outputs, targets: Targets) -> tuple[Tensor, Tensor]:
        """The loss statistics, and each row's top token."""
        losses, tops = torch.zeros_like(targets.tokens, dtype=torch.float32), torch.zeros_like(targets.tokens)
        done, score = 0, self.plan.compiled(_losses_and_tops)
        for chunk in chunks(targets, len(outputs.head)):
            found = score(outputs.of(chunk.rows), any_rows(chunk.tokens.flatten().clone()))
            rows = slice(done, done := done + len(chunk.rows))
            losses[rows], tops[rows] = (field.view(chunk.rows.shape) for field in found)
        statistics = torch.stack([torch.ones_like(losses), losses, tops == targets.tokens])
        return (statistics * (targets.weights > 0)).sum(1), tops


def _losses_and_tops(outputs: Outputs, tokens: Tensor) -> tuple[Tensor, Tensor]:
    logits = outputs.logits()
    return F.cross_entropy(logits, tokens, reduction="none"), logits.argmax(-1)


def _verify(text: Targets, text_tops: Tensor, drafts: Targets, draft_tops: Tensor, rows: int) -> Tensor:
    """[2, drafts in a block]: at each depth, how many drafts greedy verification reaches, and how many it accepts.

    The predictions on the text can stand in for verification only while the text matches the model's greedy choice.
    So a block is counted only up to the first mismatch.
    """
    own_choice, is_followed = text_tops.new_zeros(rows), torch.zeros(rows, dtype=torch.bool, device=text_tops.device)
    own_choice[text.rows], is_followed[text.rows] = text_tops, text_tops == text.tokens
    accepted = draft_tops == own_choice[drafts.twins]
    verified = (is_followed[drafts.twins - 1] & (drafts.weights > 0)).cumprod(1) * reach(accepted)
    return torch.stack([verified, verified * accepted]).sum(1)
