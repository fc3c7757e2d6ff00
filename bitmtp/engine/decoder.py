"""Runs passes over one state and one cache: in CUDA Graphs on a GPU, directly on a CPU."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from bitmtp.engine.modes import Mode
from bitmtp.engine.state import State
from bitmtp.engine.step import Step, causal_rows
from bitmtp.engine.transformer import Cache, Transformer
from bitmtp.models.model import Drafting

PREFILL_ROWS = 256
PASSES_IN_FLIGHT = 2  # one runs while the host reads the other
T = TypeVar("T")


def prefill_chunk(transformer: Transformer, state: State, cache: Cache, offsets: Tensor) -> None:
    transformer.forward(causal_rows(state, offsets), cache, prefill=True)
    torch.minimum(state.cached + len(offsets), state.length - 1, out=state.cached)


def decoding_pass(transformer: Transformer, state: State, cache: Cache, step: Step) -> Tensor:
    """Returns, for each sequence, how many tokens were committed, then those tokens and some scratch."""
    plan, fresh = step.plan(state), state.length + step.commit_offsets
    predicted, confidence = transformer.kernels.top_token(transformer.logits(plan.rows, cache))
    step.accept(state, plan, predicted.view_as(plan.rows.slots), confidence.view_as(plan.rows.slots))
    return torch.cat([state.length - fresh[:, :1], state.tokens.gather(1, fresh)], 1)


class Graph(Generic[T]):
    """A function of tensors that stay in place, recorded once and then replayed."""

    def __init__(self, run: Callable[[], T]) -> None:
        self._run = run  # keeps those tensors alive
        run()  # kernels cannot be compiled during a capture
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            self._result = run()

    def __call__(self) -> T:
        self._graph.replay()
        return self._result


class Decoder:
    def __init__(
        self, transformer: Transformer, drafting: Drafting | None, batch: int, capacity: int, graphs: bool
    ) -> None:
        """`capacity` counts slots: a sequence's tokens, and the widest pass after them."""
        self.transformer, self.drafting, self.capacity, self.graphs = transformer, drafting, capacity, graphs
        self.device = transformer.device
        self.state = State(batch, capacity, drafting.block_size - 1 if drafting else 0, self.device)
        self.cache = transformer.new_cache(batch, capacity)
        self._offsets = torch.arange(PREFILL_ROWS, device=self.device)
        self._passes: dict[Mode, Callable[[], Tensor]] = {}
        self._prefill_whole_chunk = self._bound(prefill_chunk, self._offsets)

    def prepare(self, mode: Mode) -> Callable[[], Tensor]:
        """A function that runs one pass. Making it clobbers the state, so this comes before `prefill`."""
        if mode not in self._passes:
            self._passes[mode] = self._bound(decoding_pass, Step(mode, self.drafting, self.device))
        return self._passes[mode]

    def prefill(self, prompts: Sequence[Sequence[int]], limits: Sequence[int]) -> None:
        """Cache all of each prompt but its last token, from which the first pass predicts."""
        self.state.load(prompts, limits)
        for remaining in range(max(map(len, prompts)) - 1, 0, -PREFILL_ROWS):
            if self.graphs:  # a replay with rows to spare is quicker than launching fewer
                self._prefill_whole_chunk()
            else:
                prefill_chunk(self.transformer, self.state, self.cache, self._offsets[:remaining])

    def decode(self, mode: Mode) -> Iterator[list[list[int]]]:
        """For each pass, without end, the tokens that it commits to each sequence."""
        run = self._passes[mode]
        for report in self._read_ahead(run) if self.graphs else iter(run, None):
            yield [tokens[:count] for count, *tokens in report.tolist()]

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        self.state.load([token_ids], [len(token_ids)])
        chunks = []
        for remaining in range(len(token_ids), 0, -PREFILL_ROWS):
            rows = causal_rows(self.state, self._offsets[:remaining])
            chunks.append(self.transformer.logits(rows, self.cache, prefill=True))
            self.state.cached += PREFILL_ROWS
        return torch.cat(chunks)

    def _bound(self, function: Callable[..., T], argument: object) -> Callable[[], T]:
        run = partial(function, self.transformer, self.state, self.cache, argument)
        if not self.graphs:
            return run
        batch = len(self.state.tokens)
        self.state.load([[0]] * batch, [1] * batch)
        return Graph(run)

    def _read_ahead(self, run: Callable[[], Tensor]) -> Iterator[Tensor]:
        """Reports on the host. The next pass is queued before each is read, so the GPU never waits."""
        stream = torch.cuda.current_stream(self.device)
        queued: deque[tuple[Tensor, torch.cuda.Event]] = deque()
        while True:
            while len(queued) < PASSES_IN_FLIGHT:
                queued.append((run().to("cpu", non_blocking=True), stream.record_event()))
            report, arrived = queued.popleft()
            arrived.synchronize()
            yield report
