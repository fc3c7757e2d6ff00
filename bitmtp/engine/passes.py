"""One decoding pass over a batch: plan the rows, predict, accept."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bitmtp.engine import step, tree
from bitmtp.engine.drafter import DraftModel
from bitmtp.engine.graph import Capture
from bitmtp.engine.logprobs import MAX_LOGPROBS, rank_tokens
from bitmtp.engine.modes import Mode
from bitmtp.engine.runtime import Runtime
from bitmtp.engine.sampling import Stages
from bitmtp.engine.slots import Batch
from bitmtp.engine.state import Block, BlockInputs, Choices, Outcome, Plan, Proposal, Tokens, Tree
from bitmtp.engine.transformer import Transformer
from bitmtp.kernels import reference
from bitmtp.kernels.operands import Accepted, Activations, Cache, Contexts, Rows, Sampler, lanes
from bitmtp.models.drafter import CANDIDATES
from bitmtp.models.model import Drafting, block_size_of

COUNTS = len(Outcome._fields) - 1  # the fields before its tokens


class Report(NamedTuple):
    """What a pass tells the host."""

    outcomes: Tensor  # for `read_outcomes`
    logprobs: Tensor | None  # by batch slot and then by committed token, what `rank_tokens` gives

    def to_host(self) -> "Report":
        copy = partial(Tensor.to, device="cpu", non_blocking=True)
        return Report(copy(self.outcomes), None if self.logprobs is None else copy(self.logprobs))


class Predictions(NamedTuple):
    tokens: Tensor  # [choices, batch slots, rows], best first
    confidence: Tensor
    logprobs: Tensor | None  # by batch slot and row


def make_rules(mode: Mode, drafting: Drafting | None) -> step.Rules:
    block_size = block_size_of(drafting)
    return step.Rules(
        width=mode.width(block_size),
        masks=block_size - 1 if mode.drafts else 0,
        mask_token=drafting.mask_token_id if drafting else 0,
        lookahead=block_size if mode.lookahead is None else mode.lookahead,
        second_choices=mode.looks_ahead and mode.second_choices,
        lossy=not mode.lossless,
        threshold=mode.threshold or 0.0,
        shortest_run=mode.shortest_trusted_run(block_size),
        row_lanes=lanes(mode.width(block_size)),
        chain_lanes=lanes(block_size),
    )


def make_pass(
    transformer: Transformer, cache: Cache, batch: Batch, rules: step.Rules, stages: Stages, runtime: Runtime,
    capture: Capture,
) -> Callable[[], Report]:  # fmt: skip
    """A function that advances the batch."""
    kernels, size = transformer.kernels, len(batch.pages)
    for_each_sequence = (kernels if runtime.device_step else reference).for_each_sequence
    zeros = batch.state.length.new_zeros  # where the step runs
    # One tensor, so that a plan from the host takes one copy. The gap keeps each field aligned for Triton.
    planned = zeros(len(Plan._fields) - 1, size + size % 2, rules.width)
    plan, on_device = Plan._make([*planned[:, :size], zeros(size)]), planned.to(transformer.device)
    tokens, slots, positions, parents, _ = on_device[:, :size]
    rows = Rows(tokens, slots, positions, parents, batch.pages)
    outcomes, outcome = _new_outcomes(batch, 2 * rules.chain_lanes)

    def predict() -> Predictions:
        generic = not runtime.width_kernels
        head_input = transformer.head_input(transformer.forward(rows, cache, prefill=generic))
        return _predict(transformer, head_input, rows, batch.sampler, stages, 1 + rules.second_choices, generic)

    def run(predict: Callable[[], Predictions]) -> Report:
        for_each_sequence(step.plan, rules, (batch.state, batch.chain), (plan,))
        if on_device is not planned:
            on_device.copy_(planned)
        tokens, confidence, logprobs = predict()
        predicted = Choices(tokens[0], confidence[0], tokens[-1], confidence[-1])
        for_each_sequence(step.accept, rules, (batch.state, plan, predicted), (batch.state, batch.chain, outcome))
        return Report(outcomes, logprobs)  # in a lossless mode, the first rows give the committed tokens

    return capture(partial(run, predict)) if runtime.device_step else partial(run, capture(predict))


def make_tree_rules(width: int, drafter: DraftModel | None) -> tree.TreeRules:
    """Without a drafter, or with one row, the tree is a chain of copies."""
    if drafter and width > 1:
        drafts, candidates, window = min(drafter.config.drafts, width - 1), CANDIDATES, drafter.config.window
    else:
        drafts, candidates, window = max(width - 1, 1), 1, 0
    return tree.TreeRules(width, drafts, candidates, window, lanes(width), lanes(drafts), lanes(drafts + 1))


def make_tree_pass(
    transformer: Transformer, drafter: DraftModel | None, cache: Cache, batch: Batch, width: int, stages: Stages
) -> Callable[[], Report]:
    """As `make_pass`, for drafts from a drafter or else from copies. One row wide, it only keeps both up to date."""
    ops, rules, size = transformer.kernels, make_tree_rules(width, drafter), len(batch.pages)
    state, pending, zeros = batch.state, Tokens(batch.chain.token), batch.state.length.new_zeros
    block = Block(*(zeros(size, rules.drafts) for _ in Block._fields))
    plan, batch_slots = Tree(*(zeros(size, width) for _ in Tree._fields)), torch.arange(size, device=transformer.device)
    block_rows = Rows(block.newest, block.slots, block.slots, block.slots, batch.pages, starts=block.starts)
    branches = plan.ancestors if rules.candidates > 1 else None  # a chain's rows lie in their final slots
    rows = Rows(plan.tokens, plan.slots, plan.positions, plan.positions, batch.pages, branches)
    certain = Proposal(zeros(size, rules.drafts), zeros(size, rules.drafts).add(1.0))
    accepted = Accepted(zeros(size, rules.path_lanes), zeros(size))
    outcomes, outcome = _new_outcomes(batch, rules.path_lanes)
    for_each = partial(ops.for_each_sequence, warps=1)  # its many small reductions then need no shared memory
    noise = batch.sampler._replace(top_k=None, top_p=None) if stages.noise else None

    def propose() -> Proposal:
        hints, matched = ops.find_copies(cache.tokens, batch.pages, state.cached, rules.drafts)
        if not drafter:
            return certain._replace(tokens=hints)
        for_each(tree.plan_block, rules, (state, pending, BlockInputs(matched, batch_slots)), (block,))
        return drafter.propose(block, hints, matched, batch.contexts, block_rows, cache, noise)

    def run() -> Report:
        for_each(tree.plan_tree, rules, (state, pending, propose() if width > 1 else certain), (plan,))
        stream = transformer.forward(rows, cache)
        head_input = transformer.head_input(stream)
        tokens, _, logprobs = _predict(transformer, head_input, rows, batch.sampler, stages)
        contexts = drafter.read(stream.taps, head_input, rows, cache, prefill=False) if drafter else None
        given = state, pending, plan, Tokens(tokens[0])
        for_each(tree.accept_path, rules, given, (state, pending, accepted, outcome))
        ops.commit(
            cache, rows, accepted, outcome.tokens, None if contexts is None else Contexts(contexts, batch.contexts)
        )
        return Report(outcomes, None if logprobs is None else logprobs[batch_slots[:, None], accepted.rows])

    return run


def _predict(
    transformer: Transformer, x: Activations, rows: Rows, sampler: Sampler, stages: Stages, choices: int = 1,
    generic: bool = False,
) -> Predictions:  # fmt: skip
    """Each row's first choice is the token that it gives, greedy or sampled."""
    ops, logprobs = transformer.kernels, None
    logits = transformer.logits(x, prefill=generic, only_top=not stages.noise)
    top_k, top_p = sampler.top_k if stages.top_k else None, sampler.top_p if stages.top_p else None
    sampler = sampler._replace(top_k=top_k, top_p=top_p)
    scores = ops.perturb(logits, rows.positions, sampler) if stages.noise else logits
    tokens, confidence = ops.top_tokens(scores, choices)
    if stages.logprobs:
        if transformer.shortlist and not stages.noise:  # the shortlist still picks the token, so asking changes none
            logits = transformer.logits(x, prefill=generic)
        logprobs = rank_tokens(ops, logits, tokens[0], MAX_LOGPROBS).unflatten(0, rows.tokens.shape)
    return Predictions(tokens.unflatten(1, rows.tokens.shape), confidence.unflatten(1, rows.tokens.shape), logprobs)


def _new_outcomes(batch: Batch, tokens: int) -> tuple[Tensor, Outcome]:
    """The outcomes are views of one tensor, to reach the host in one copy."""
    size = len(batch.pages)
    report = batch.state.length.new_zeros(COUNTS + tokens, size + size % 2)  # Triton compiles anew for a stray address
    return report, Outcome._make([*report[:COUNTS, :size], report[COUNTS:].view(-1, tokens)[:size]])


def read_outcomes(report: Tensor) -> list[Outcome]:
    """One for each batch slot, in Python numbers."""
    counts, tokens = report[:COUNTS].tolist(), report[COUNTS:].view(report.shape[1], -1).tolist()
    return [
        Outcome(committed, offered, accepted, own[:committed])
        for committed, offered, accepted, own in zip(*counts, tokens, strict=True)
    ]
