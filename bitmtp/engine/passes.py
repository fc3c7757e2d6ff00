"""One decoding pass over a batch: plan the rows, predict, accept."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bitmtp.engine import step, tree
from bitmtp.engine.drafter import DraftModel
from bitmtp.engine.graph import Capture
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
) -> Callable[[], Tensor]:  # fmt: skip
    """A function that advances the batch, and returns a tensor for `read_outcomes`."""
    kernels, size = transformer.kernels, len(batch.pages)
    for_each_sequence = (kernels if runtime.device_step else reference).for_each_sequence
    zeros = batch.state.length.new_zeros  # where the step runs
    plan = Plan._make([*(zeros(size, rules.width) for _ in Plan._fields[:-1]), zeros(size)])
    on_device = [field.to(transformer.device) for field in plan[:4]]  # copies only if the step runs on the host
    tokens, slots, positions, parents = on_device
    rows = Rows(tokens, slots, positions, parents, batch.pages)
    report, outcome = _new_report(batch, 2 * rules.chain_lanes)

    def predict() -> Choices:
        generic = not runtime.width_kernels
        head_input = transformer.head_input(transformer.forward(rows, cache, prefill=generic))
        scores = _scores(transformer, head_input, rows, batch.sampler, stages, generic)
        tokens, confidence = (
            x.view(-1, size, rules.width) for x in kernels.top_tokens(scores, 1 + rules.second_choices)
        )
        return Choices(tokens[0], confidence[0], tokens[-1], confidence[-1])

    def run(predict: Callable[[], Choices]) -> Tensor:
        for_each_sequence(step.plan, rules, (batch.state, batch.chain), (plan,))
        for copy, field in zip(on_device, plan, strict=False):
            if copy is not field:
                copy.copy_(field)
        for_each_sequence(step.accept, rules, (batch.state, plan, predict()), (batch.state, batch.chain, outcome))
        return report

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
) -> Callable[[], Tensor]:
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
    report, outcome = _new_report(batch, rules.path_lanes)
    for_each = partial(ops.for_each_sequence, warps=1)  # its many small reductions then need no shared memory
    noise = batch.sampler._replace(top_k=None, top_p=None) if stages.noise else None

    def propose() -> Proposal:
        hints, matched = ops.find_copies(cache.tokens, batch.pages, state.cached, rules.drafts)
        if not drafter:
            return certain._replace(tokens=hints)
        for_each(tree.plan_block, rules, (state, pending, BlockInputs(matched, batch_slots)), (block,))
        return drafter.propose(block, hints, matched, batch.contexts, block_rows, cache, noise)

    def run() -> Tensor:
        for_each(tree.plan_tree, rules, (state, pending, propose() if width > 1 else certain), (plan,))
        stream = transformer.forward(rows, cache)
        head_input = transformer.head_input(stream)
        tokens, _ = ops.top_tokens(_scores(transformer, head_input, rows, batch.sampler, stages, False), 1)
        contexts = drafter.read(stream.taps, head_input, rows, cache, prefill=False) if drafter else None
        given = state, pending, plan, Tokens(tokens.view(size, width))
        for_each(tree.accept_path, rules, given, (state, pending, accepted, outcome))
        ops.commit(
            cache, rows, accepted, outcome.tokens, None if contexts is None else Contexts(contexts, batch.contexts)
        )
        return report

    return run


def _scores(
    transformer: Transformer, x: Activations, rows: Rows, sampler: Sampler, stages: Stages, generic: bool
) -> Tensor:
    """Each row's top score is the token that it gives."""
    logits = transformer.logits(x, prefill=generic, only_top=not stages.noise)
    top_k, top_p = sampler.top_k if stages.top_k else None, sampler.top_p if stages.top_p else None
    sampler = sampler._replace(top_k=top_k, top_p=top_p)
    return transformer.kernels.perturb(logits, rows.positions, sampler) if stages.noise else logits


def _new_report(batch: Batch, tokens: int) -> tuple[Tensor, Outcome]:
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
