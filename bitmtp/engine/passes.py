"""One decoding pass over a batch: plan the rows, predict, accept."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitmtp.engine import step, tree
from bitmtp.engine.drafter import DraftModel
from bitmtp.engine.graph import Graph
from bitmtp.engine.modes import Mode
from bitmtp.engine.runtime import Runtime
from bitmtp.engine.sampling import Stages
from bitmtp.engine.state import Block, BlockInputs, Choices, Outcome, Plan, Proposal, State, Tokens, Tree
from bitmtp.engine.transformer import Transformer
from bitmtp.kernels import reference
from bitmtp.kernels.operands import Accepted, Activations, Cache, Rows, Sampler, lanes
from bitmtp.models.drafter import CANDIDATES
from bitmtp.models.model import Drafting, block_size_of

COUNTS = len(Outcome._fields) - 1  # the fields before its tokens
STANDING_STILL = State(cached=0, length=1, drafts=0, limit=1)


class Batch(NamedTuple):
    """All that a pass knows about the sequences being decoded, but for their keys and values."""

    state: State
    chain: Choices  # the pending tokens, then the drafts
    sampler: Sampler
    sequences: Tensor

    @classmethod
    def idle(cls, size: int, drafting: Drafting | None, device: torch.device, step_device: torch.device) -> "Batch":
        counters = torch.tensor(STANDING_STILL, device=step_device)[:, None].repeat(1, size)
        chances = torch.zeros(2, size, lanes(block_size_of(drafting)), device=step_device)
        tokens, sequences = chances.long(), torch.arange(size, device=device)
        sampler = Sampler(sequences.clone(), *torch.ones(3, size, device=device))
        return cls(State(*counters), Choices(tokens[0], chances[0], tokens[1], chances[1]), sampler, sequences)

    def select(self, index: Any) -> "Batch":
        """Views for a slice, and copies for a list."""
        records: Any = self[:-1]
        return Batch._make(
            [*(record._make(field[index] for field in record) for record in records), self.sequences[index]]
        )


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
    transformer: Transformer, cache: Cache, batch: Batch, rules: step.Rules, stages: Stages, runtime: Runtime
) -> Callable[[], Tensor]:
    """A function that advances the batch, and returns a tensor for `read_outcomes`."""
    kernels, size = transformer.kernels, len(batch.sequences)
    for_each_sequence = (kernels if runtime.device_step else reference).for_each_sequence
    zeros = batch.state.length.new_zeros  # where the step runs
    planned = zeros(len(Plan._fields) - 1, size, rules.width)
    on_device = planned.to(transformer.device)  # a copy only if the step runs on the host
    plan = Plan._make([*planned, zeros(size)])
    tokens, slots, positions, parents, _ = on_device
    rows = Rows(tokens, slots, positions, parents, batch.sequences)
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
        if on_device is not planned:
            on_device.copy_(planned)
        for_each_sequence(step.accept, rules, (batch.state, plan, predict()), (batch.state, batch.chain, outcome))
        return report

    if runtime.graphs and runtime.device_step:
        return Graph(partial(run, predict))
    if batch.sequences.is_cuda:
        run(predict)  # compiles now, and not while a request is timed
    return partial(run, Graph(predict) if runtime.graphs else predict)


def make_tree_rules(width: int, drafter: DraftModel | None) -> tree.TreeRules:
    """Without a drafter, or with one row, the tree is a chain of copies."""
    if drafter and width > 1:
        drafts, candidates, window = min(drafter.config.drafts, width - 1), CANDIDATES, drafter.config.window
    else:
        drafts, candidates, window = max(width - 1, 1), 1, 0
    return tree.TreeRules(width, drafts, candidates, window, lanes(width), lanes(drafts), lanes(drafts + 1))


def make_tree_pass(
    transformer: Transformer,
    drafter: DraftModel | None,
    cache: Cache,
    batch: Batch,
    width: int,
    stages: Stages,
    runtime: Runtime,
) -> Callable[[], Tensor]:
    """As `make_pass`, for drafts from a drafter or else from copies. One row wide, it only keeps both up to date."""
    ops, rules, size = transformer.kernels, make_tree_rules(width, drafter), len(batch.sequences)
    state, pending, zeros = batch.state, Tokens(batch.chain.token), batch.sequences.new_zeros
    block, plan = Block(*zeros(len(Block._fields), size, rules.drafts)), Tree(*zeros(len(Tree._fields), size, width))
    block_rows = Rows(block.newest, block.slots, block.slots, block.slots, batch.sequences, starts=block.starts)
    branches = plan.ancestors if rules.candidates > 1 else None  # a chain's rows lie in their final slots
    rows = Rows(plan.tokens, plan.slots, plan.positions, plan.positions, batch.sequences, branches)
    certain = Proposal(zeros(size, rules.drafts), zeros(size, rules.drafts).add(1.0))
    accepted = Accepted(zeros(size, rules.path_lanes), zeros(size))
    report, outcome = _new_report(batch, rules.path_lanes)
    for_each = partial(ops.for_each_sequence, warps=1)  # its many small reductions then need no shared memory
    noise = batch.sampler._replace(top_k=None, top_p=None) if stages.noise else None

    def propose() -> Proposal:
        hints, matched = ops.find_copies(cache.tokens, batch.sequences, state.cached, rules.drafts)
        if not drafter:
            return certain._replace(tokens=hints)
        for_each(tree.plan_block, rules, (state, pending, BlockInputs(matched, batch.sequences)), (block,))
        return drafter.propose(block, hints, matched, block_rows, cache, noise)

    def run() -> Tensor:
        for_each(tree.plan_tree, rules, (state, pending, propose() if width > 1 else certain), (plan,))
        stream = transformer.forward(rows, cache)
        head_input = transformer.head_input(stream)
        tokens, _ = ops.top_tokens(_scores(transformer, head_input, rows, batch.sampler, stages, False), 1)
        contexts = drafter.read(stream.taps, head_input, rows, cache, prefill=False) if drafter else None
        given = state, pending, plan, Tokens(tokens.view(size, width))
        for_each(tree.accept_path, rules, given, (state, pending, accepted, outcome))
        ops.commit(cache, rows, accepted, outcome.tokens, contexts)
        return report

    if batch.sequences.is_cuda and not runtime.graphs:
        run()  # compiles now, and not while a request is timed
    return Graph(run) if runtime.graphs else run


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
    size = len(batch.sequences)
    report = batch.state.length.new_zeros(size * (COUNTS + tokens))
    return report, Outcome._make([*report[: size * COUNTS].view(COUNTS, size), report[size * COUNTS :].view(size, -1)])


def read_outcomes(report: Tensor, size: int) -> Iterator[Outcome]:
    """One for each sequence, in Python numbers."""
    values = report.tolist()
    room = len(values) // size - COUNTS
    for index in range(size):
        start, counts = size * COUNTS + index * room, values[index : size * COUNTS : size]
        yield Outcome._make([*counts, values[start : start + counts[0]]])
