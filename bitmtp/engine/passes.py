"""One decoding pass over a batch: plan the rows, predict, accept."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitmtp.engine import step
from bitmtp.engine.graph import Graph
from bitmtp.engine.modes import Mode
from bitmtp.engine.runtime import Runtime
from bitmtp.engine.sampling import Stages
from bitmtp.engine.state import Choices, Outcome, Plan, State
from bitmtp.engine.transformer import Cache, Transformer
from bitmtp.kernels import reference
from bitmtp.kernels.operands import Rows, Sampler, lanes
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
    seed, temperature, top_k, top_p = batch.sampler
    sampler = Sampler(seed, temperature, top_k if stages.top_k else None, top_p if stages.top_p else None)
    zeros = batch.state.length.new_zeros  # where the step runs
    planned = zeros(len(Plan._fields) - 1, size, rules.width)
    on_device = planned.to(transformer.device)  # a copy only if the step runs on the host
    plan = Plan._make([*planned, zeros(size)])
    tokens, slots, positions, parents, _ = on_device
    rows = Rows(tokens, slots, positions, parents, batch.sequences)
    report = zeros(size * (COUNTS + 2 * rules.chain_lanes))  # in one piece, to reach the host in one copy
    outcome = Outcome._make([*report[: size * COUNTS].view(COUNTS, size), report[size * COUNTS :].view(size, -1)])

    def predict() -> Choices:
        generic = not runtime.width_kernels
        stream = transformer.forward(rows, cache, prefill=generic)
        scores = transformer.logits(*stream, prefill=generic, only_top=not stages.noise)
        if stages.noise:
            scores = kernels.perturb(scores, rows.positions, sampler)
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


def read_outcomes(report: Tensor, size: int) -> Iterator[Outcome]:
    """One for each sequence, in Python numbers."""
    values = report.tolist()
    room = len(values) // size - COUNTS
    for index in range(size):
        start, counts = size * COUNTS + index * room, values[index : size * COUNTS : size]
        yield Outcome._make([*counts, values[start : start + counts[0]]])
