"""The Lightning module that trains and validates a ternary drafter for a frozen model."""

import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bitmtp.data.blocks import Blocks
from bitmtp.data.steps import StepData
from bitmtp.engine.costs import CostModel
from bitmtp.files import read_json, staged, write_json
from bitmtp.kernels.reference import pair_chances, pair_scores, side_by_side
from bitmtp.models.architecture import FINAL_NORM
from bitmtp.models.checkpoint import save_drafter, save_model
from bitmtp.models.drafter import CANDIDATES, DRAFTER_FILE, Drafter, ModelHash, new_drafter_config, tapped_layers
from bitmtp.models.model import Model, rounded_weights
from bitmtp.models.shards import Shards
from bitmtp.models.source import LICENCE_FILES
from bitmtp.quant.packing import dense
from bitmtp.training.drafter_network import DrafterNetwork, Drafts
from bitmtp.training.module import TernaryModule
from bitmtp.training.network import HEAD_MULTIPLE, Network, Outputs
from bitmtp.training.objective import loss_metrics, reach
from bitmtp.training.plan import ExecutionPlan, any_rows
from bitmtp.training.resources import CHUNK_LOGITS
from bitmtp.training.settings import Schedule, TrainSettings
from bitmtp.training.start import Start

TAUGHT_TOKENS, SHARPNESS = 4, 4.0  # the target is the model's top tokens, with probabilities to this power
LEAST_REACH = 0.5  # the least factor from one draft position's loss weight to the next
FIRST_GAIN = 0.3  # scales the initial final norm, so that a new drafter starts out unconfident
# The only files copied beside a float model's weights: its folder may hold anything, and ours may be published.
MODEL_FILES = (
    "config.json", "generation_config.json", "model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "chat_template.jinja", "chat_template.json",
    *LICENCE_FILES,
)  # fmt: skip
LOCAL_PATH_KEY = re.compile("_?name_or_path|.*_file")  # config keys in which Transformers stores local paths


class Candidates(NamedTuple):
    """The top tokens of each draft position."""

    log_total: Tensor  # the log-sum-exp of the logits; gradients flow through this field only
    tokens: Tensor  # [rows, CANDIDATES]
    logits: Tensor


class BlockLosses(NamedTuple):
    losses: Tensor  # [examples, blocks, drafts]
    weights: Tensor  # the same shape: the chance that verification reaches each draft; 0 for padding
    statistics: Tensor
    drafts: Drafts
    candidates: Candidates
    truth: Tensor  # the frozen model's top token at each draft position


class DrafterModule(TernaryModule):
    def __init__(self, settings: TrainSettings, start: Start, schedule: Schedule, plan: ExecutionPlan) -> None:
        super().__init__(settings, start.scheme, schedule, plan)
        assert start.original and start.files and settings.objective.drafter
        self.original, self.source, self.chat = start.original, start.files, start.chat
        self.options = settings.objective.drafter

    def setup(self, stage: str) -> None:
        model, device, model_hash = self.original, self.plan.device, ModelHash()
        self.frozen = Network(model.architecture, model.quantization, self.plan).eval().requires_grad_(False)
        self.frozen.load(model_hash.passing(model.weights(device)))
        self.taps: dict[nn.Module, Tensor] = {}
        self.tapped = [self.frozen.model.layers[index] for index in tapped_layers(model.architecture)]
        for layer in set(self.tapped):
            layer.register_forward_pre_hook(self._tap)
        self.embedding = self.frozen.model.embed_tokens.weight
        self.centre = self.embedding.mean(0, dtype=torch.float32)

        self.config = new_drafter_config(model.architecture, self.options.layers, self.options.drafts, str(model_hash))
        torch.manual_seed(self.settings.seed)  # every rank starts from the same weights
        self.network = DrafterNetwork(self.config, model.architecture, self.plan)
        self.make_latents(self.network)
        if model.drafter:  # continue an existing drafter; its ternary weights quantise to themselves
            self.load_latents((name, dense(weight)) for name, weight in model.drafter.weights(device))
        else:
            self.load_latents([(FINAL_NORM, FIRST_GAIN * self.frozen.model.norm.weight)])

    def backward_micro_batch(self, batch: Blocks, scale: float) -> Tensor:
        losses, weights, statistics, *_ = self._losses(batch)
        losses.backward(scale * weights)
        return statistics

    def metrics_of(self, statistics: Tensor) -> dict[str, float]:
        return loss_metrics(F.pad(statistics, (1, 0)))  # add an empty next-token column

    def on_validation_epoch_start(self) -> None:
        self.statistics = torch.zeros(3, self.config.drafts, device=self.plan.device)
        self.tokens_and_passes = self.statistics.new_zeros(2)

    def validation_step(self, batch: StepData) -> None:
        rows = CostModel(True, self.original.architecture.parameters).default_rows(1, "drafter")
        for part in batch.micro_batches:
            _, _, statistics, drafts, found, truth = self._losses(part)
            shape = part.counted.shape
            tokens, gates = found.tokens.unflatten(0, shape), drafts.gates.unflatten(0, shape)
            newest = part.text.tokens.flatten()[part.rows.gather(1, part.anchors)].long()
            previous = torch.cat([newest[..., None, None].expand_as(tokens[:, :, :1]), tokens[:, :, :-1]], 2)
            confidence = (found.logits - found.log_total[:, None]).exp().unflatten(0, shape)
            chances = pair_chances(confidence, self._pair_scores(gates, previous, tokens))
            accepted = (_in_tree(chances, tokens == truth.view(*shape, 1), rows - 1) & part.counted).cumprod(2).sum(2)
            self.statistics += statistics
            self.tokens_and_passes += _walk(accepted, part.counted[..., 0])

    def on_validation_epoch_end(self) -> None:
        statistics, (tokens, passes) = (
            self.trainer.strategy.reduce(x, reduce_op="sum") for x in (self.statistics, self.tokens_and_passes)
        )
        metrics = self.metrics_of(statistics) | {"tokens_per_pass": float(tokens / passes)}
        self.log_validation(metrics)

    def current_model(self) -> Model:
        return replace(self.original, drafter=Drafter(self.config, partial(rounded_weights, self.latents, self.scheme)))

    def save_model(self, folder: Path) -> None:
        """Writes the frozen model on the first call, packed or as its own files, and the drafter on every call."""
        model, device = self.current_model(), self.plan.device
        if not (self.trainer.is_global_zero and (drafter := model.drafter)):
            return
        if (folder / DRAFTER_FILE).exists():
            return save_drafter(drafter, folder, device)
        if model.quantization or self.source.path.is_file():
            return save_model(model, self.chat, folder, "packed", self.source, device)
        with staged(folder) as draft:
            draft.mkdir()
            _copy_model(self.source.path, draft)
            save_drafter(drafter, draft, device)

    def _tap(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.taps[layer] = layer.input_layernorm(inputs[0]).flatten(0, 1)  # type: ignore[operator]

    def _embed(self, tokens: Tensor) -> Tensor:
        return (self.embedding[tokens] - self.centre).to(self.plan.dtype)

    def _pair_scores(self, gates: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        weight = self.network.get_parameter
        pairs = (previous, weight("previous.weight")), (candidates, weight("candidate.weight"))
        vectors = (self._token_vectors(tokens.flatten(), matrix).unflatten(0, tokens.shape) for tokens, matrix in pairs)
        return pair_scores(gates, *vectors).float()

    def _token_vectors(self, tokens: Tensor, matrix: Tensor) -> Tensor:
        return self.plan.compiled(_project)(any_rows(tokens.clone()), self.embedding, self.centre, matrix)

    def _losses(self, batch: Blocks) -> BlockLosses:
        with torch.no_grad():
            text = self.frozen(batch.text)
            taught = self._candidates(text.of(batch.replies), None, TAUGHT_TOKENS)
            twins = batch.twins.flatten()
            wanted, shares = taught.tokens[twins], (SHARPNESS * taught.logits[twins]).softmax(1)
        drafts = self.network(batch, [*(self.taps[layer] for layer in self.tapped), text.hidden], self._embed)
        found = self._candidates(text._replace(hidden=drafts.hidden), drafts, CANDIDATES)
        # First loss: cross-entropy over the vocabulary. The targets' mean logit needs only their mean LM-head row.
        wanted_row = F.embedding_bag(wanted, text.head, mode="sum", per_sample_weights=shares.to(text.head.dtype))
        hinted = (shares * (wanted == drafts.hints[:, None])).sum(1)
        base = found.log_total - (drafts.hidden.float() * wanted_row).sum(1) - hinted * drafts.raises
        # Second loss: cross-entropy over the candidates, with the selector given the true previous token.
        previous = batch.text.tokens.flatten()[batch.replies[twins], None].long()
        selected = found.logits + self._pair_scores(drafts.gates, previous, found.tokens)[:, 0]
        goal = ((found.tokens[..., None] == wanted[:, None]) * shares[:, None]).sum(2)
        losses = base - (goal * selected.log_softmax(1)).sum(1)
        with torch.no_grad():
            counted, is_true = batch.counted, found.tokens == wanted[:, :1]
            hits = is_true.gather(1, selected.argmax(1, keepdim=True))[:, 0]
            statistics = torch.stack([torch.ones_like(base), base, hits]).unflatten(1, counted.shape) * counted
            chance = (selected.softmax(1) * is_true).sum(1) * (found.logits - found.log_total[:, None]).exp().sum(1)
            weights = reach((LEAST_REACH + (1 - LEAST_REACH) * chance).view(-1, self.config.drafts)).view_as(counted)
            statistics = statistics.sum((1, 2))
        return BlockLosses(losses.view_as(counted), weights * counted, statistics, drafts, found, wanted[:, 0])

    def _candidates(self, outputs: Outputs, drafts: Drafts | None, count: int) -> Candidates:
        """Computes logits a chunk at a time, and keeps none for the backward pass. The LM head is frozen, so the
        gradient of the log-sum-exp is the softmax-weighted mean of the head's rows, which is computed here."""
        parts, everything = [], torch.arange(len(outputs.hidden), device=outputs.head.device)
        with torch.no_grad():
            for rows in everything.tensor_split(-(-len(everything) * len(outputs.head) // CHUNK_LOGITS)):
                raised = (any_rows(drafts.hints[rows]), any_rows(drafts.raises[rows])) if drafts else None
                parts.append(self.plan.compiled(_summarise)(outputs.detach().of(rows), raised, count))
        log_total, tokens, logits, *gradients = map(torch.cat, zip(*parts, strict=True))
        if drafts:
            slope = (drafts.hidden.float() * gradients[0]).sum(1) + drafts.raises * gradients[1]
            log_total = log_total + slope - slope.detach()
        return Candidates(log_total, tokens, logits)


def _project(tokens: Tensor, embedding: Tensor, centre: Tensor, matrix: Tensor) -> Tensor:
    return F.linear(side_by_side([embedding[tokens]], centre).to(matrix.dtype), matrix)


def _summarise(outputs: Outputs, raised: tuple[Tensor, Tensor] | None, count: int) -> tuple[Tensor, ...]:
    """The log-sum-exp, top tokens and top logits. With copy hints, also the gradients by hidden state and boost."""
    logits = outputs.logits()
    if raised:
        is_hint = torch.arange(logits.shape[1], device=logits.device) == raised[0][:, None]
        logits = logits + is_hint * raised[1][:, None]
    # Top-k in two rounds is much faster than in one: the k best tokens lie within the k best slices.
    slices = logits.unflatten(1, (-1, HEAD_MULTIPLE // 2))
    best = slices.amax(2).topk(min(count, slices.shape[1])).indices
    values, index = slices.gather(1, best[..., None].expand(-1, -1, slices.shape[2])).flatten(1).topk(count)
    tokens = best.gather(1, index // slices.shape[2]) * slices.shape[2] + index % slices.shape[2]
    log_total = logits.logsumexp(1)
    if not raised:
        return log_total, tokens, values
    shares = (logits - log_total[:, None]).exp().to(outputs.head.dtype)
    return log_total, tokens, values, shares @ outputs.head, shares.gather(1, raised[0][:, None])[:, 0]


def _in_tree(chances: Tensor, is_true: Tensor, nodes: int) -> Tensor:
    """[..., drafts]: whether each correct draft is among the `nodes` likeliest, which `plan_tree` would pick.

    `chances` is [..., drafts, previous, candidates], and `is_true` [..., drafts, candidates].
    """
    beam, ends = torch.ones_like(chances[..., 0, 0, :1]), torch.zeros_like(is_true[..., 0, :1], dtype=torch.int64)
    true_chance, true_end, beams, true_chances = beam, ends, [], []
    for step, truth in zip(chances.unbind(-3), is_true.unbind(-2), strict=True):
        grown = (beam[..., None] * step.take_along_dim(ends[..., None], -2)).flatten(-2)
        beam, ends = grown.topk(min(nodes, grown.shape[-1]))
        after_truth = step.take_along_dim(true_end[..., None], -2)[..., 0, :]
        true_chance = true_chance * (after_truth * truth).sum(-1, keepdim=True)
        ends, true_end = ends % step.shape[-1], truth.int().argmax(-1, keepdim=True)
        beams.append(beam)
        true_chances.append(true_chance)
    everything = torch.cat(beams, -1)
    return torch.cat(true_chances, -1) >= everything.topk(min(nodes, everything.shape[-1])).values[..., -1:]


def _walk(accepted: Tensor, is_real: Tensor) -> Tensor:
    """Simulates decoding from each example's first anchor to its last, and counts the tokens and passes."""
    at, totals = torch.zeros_like(accepted[:, :1]), torch.zeros(2, device=accepted.device)
    for _ in range(accepted.shape[1]):
        inside = at.clamp(max=accepted.shape[1] - 1)
        goes_on = (at == inside) & is_real.gather(1, inside)
        gained = (accepted.gather(1, inside) + 1) * goes_on
        at, totals = at + gained, totals + torch.stack([gained.sum(), goes_on.sum()])
    return totals


def _copy_model(source: Path, target: Path) -> None:
    weights = {entry.file for entry in Shards(source, "model").entries.values()}
    for file in weights | {file for pattern in MODEL_FILES for file in source.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, target / file.name)
    for path in target.glob("*config.json"):
        config = read_json(path)
        if local := {key for key, value in config.items() if value and LOCAL_PATH_KEY.fullmatch(key)}:
            write_json(path, {key: value for key, value in config.items() if key not in local})
