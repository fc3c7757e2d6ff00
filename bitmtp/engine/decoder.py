"""One cache with a place for each sequence of a batch, and the passes over it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitmtp.engine.drafter import DraftModel
from bitmtp.engine.graph import Graph
from bitmtp.engine.modes import DraftSource, Mode
from bitmtp.engine.passes import STANDING_STILL, Batch, make_pass, make_rules, make_tree_pass, read_outcomes
from bitmtp.engine.runtime import Runtime
from bitmtp.engine.sampling import Sampling
from bitmtp.engine.state import Outcome
from bitmtp.engine.transformer import ResidualStream, Transformer
from bitmtp.kernels.operands import Cache, Rows
from bitmtp.models.model import Drafting

PREFILL_ROWS = (128, 256, 512)  # a graph for each: a replay with rows to spare is quicker than launching fewer
SPARE_SLOTS = 256  # for those rows, or for the widest pass
MOST_GRAPHS = 16  # each keeps its own activations
TINY = 1e-6  # a temperature or top-p that float32 does not take for zero
MakePass = Callable[[Batch], Callable[[], Tensor]]
Wait = Callable[[], dict[int, Outcome]]  # for a pass to end; gives each place's outcome
Launch = Callable[[list[int]], Wait]  # starts a pass over the busy places


def prefill_chunk(
    transformer: Transformer, cache: Cache, prompt: Tensor, slots: Tensor, place: Tensor, count: int
) -> tuple[Rows, ResidualStream]:
    slots = slots[:, :count]
    rows = Rows(prompt[slots], slots, slots, slots, place)
    return rows, transformer.forward(rows, cache, prefill=True)


class Decoder:
    def __init__(
        self,
        transformer: Transformer,
        drafting: Drafting | None,
        places: int,
        capacity: int,
        runtime: Runtime,
        drafter: DraftModel | None = None,
    ) -> None:
        """`capacity` counts slots: a sequence's tokens, and SPARE_SLOTS after them."""
        self.transformer, self.drafting, self.drafter, self.runtime = transformer, drafting, drafter, runtime
        self.places, self.capacity, self.device = places, capacity, transformer.device
        self.batch = Batch.idle(
            places, drafting, self.device, self.device if runtime.device_step else torch.device("cpu")
        )
        self.cache = transformer.new_cache(places, capacity)
        self._launches: dict[object, Launch] = {}
        self._prompt, self._place = self.batch.sequences.new_zeros(capacity), self.batch.sequences.new_zeros(1)
        self._slots = torch.arange(PREFILL_ROWS[-1], device=self.device)[None]
        self._prefill_chunk = partial(prefill_chunk, transformer, self.cache, self._prompt, self._slots, self._place)
        self._prefill_graphs = {n: Graph(partial(self._prefill_chunk, n)) for n in PREFILL_ROWS if runtime.graphs}

    def prepare(self, mode: Mode, sampling: Sampling, size: int) -> Launch:
        """Passes over the first `size` places. Making them clobbers those, so this comes before `prefill`."""
        key = (mode, sampling.stages, size)
        if key not in self._launches:
            for place in range(size):
                self.release(place)
            if mode.source == "masks":
                make = partial(make_pass, self.transformer, self.cache, rules=make_rules(mode, self.drafting))
            else:
                drafter = self.drafter if mode.source == "drafter" else None
                make = partial(make_tree_pass, self.transformer, drafter, self.cache, width=mode.width(1))
            make = partial(make, stages=sampling.stages, runtime=self.runtime)
            on_device = _on_gpu if self.device.type == "cuda" else _on_cpu
            self._launches[key] = on_device(make, self.batch.select(slice(size)))
            if len(self._launches) > MOST_GRAPHS:
                del self._launches[next(iter(self._launches))]
        return self._launches[key]

    def prefill(
        self,
        place: int,
        prompt: Sequence[int],
        limit: int,
        sampling: Sampling,
        seed: int,
        source: DraftSource = "masks",
    ) -> None:
        """Start a sequence. Its last token stays pending, so that every new token comes from a decoding pass."""
        drafter = self.drafter if source == "drafter" else None
        if drafter:
            self.cache.contexts[place] = 0  # a prompt of one token has none
        for first, (rows, stream) in self._forward(place, prompt, len(prompt) - 1):
            if drafter:
                contexts = drafter.read(stream.taps, self.transformer.head_input(stream), rows, self.cache, True)
                self.cache.contexts[place] = contexts[: len(prompt) - 1 - first][-1]
        if source != "masks":
            self.cache.tokens[place, : len(prompt)] = self._prompt[: len(prompt)]
        _fill(self.batch.state, place, cached=len(prompt) - 1, length=len(prompt), drafts=0, limit=limit)
        self.batch.chain.token[place, 0].fill_(prompt[-1])
        if sampling.temperature:
            top_k = min(sampling.top_k or 1, self.transformer.config.vocab_size)
            temperature, top_p = max(sampling.temperature, TINY), max(sampling.top_p, TINY)
            _fill(self.batch.sampler, place, seed=seed, temperature=temperature, top_k=top_k, top_p=top_p)

    def release(self, place: int) -> None:
        """Make a place stand still, and cost attention nothing."""
        _fill(self.batch.state, place, **STANDING_STILL._asdict())

    def logits(self, token_ids: Sequence[int], start: int = 0) -> Iterator[Tensor]:
        """Causal logits from position `start` on, a chunk at a time."""
        for first, (_, (hidden, update, _)) in self._forward(0, token_ids, len(token_ids)):
            wanted = slice(max(start - first, 0), len(token_ids) - first)
            if len(hidden[wanted]):
                part = ResidualStream(hidden[wanted], update[:, wanted].contiguous(), [])
                yield self.transformer.logits(self.transformer.head_input(part), prefill=True)

    def _forward(self, place: int, token_ids: Sequence[int], length: int) -> Iterator[tuple[int, Any]]:
        """Cache the first `length` tokens, yielding each chunk's first position and output."""
        self._prompt[: len(token_ids)] = torch.tensor(token_ids, dtype=torch.int64)
        self._place.fill_(place)
        for first in range(0, length, PREFILL_ROWS[-1]):
            torch.arange(first, first + PREFILL_ROWS[-1], out=self._slots[0])
            count = min(length - first, PREFILL_ROWS[-1])
            graph = next((graph for rows, graph in self._prefill_graphs.items() if rows >= count), None)
            yield first, graph() if graph else self._prefill_chunk(count)


def _fill(record: Any, place: int, **values: float) -> None:
    for field, value in values.items():
        getattr(record, field)[place].fill_(value)


def _on_gpu(make: MakePass, batch: Batch) -> Launch:
    """Idle places ride along, so that one graph serves."""
    run = make(batch)

    def launch(busy: list[int]) -> Wait:
        report, arrived = run().to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

        def wait() -> dict[int, Outcome]:
            arrived.synchronize()
            return dict(enumerate(read_outcomes(report, len(batch.sequences))))

        return wait

    return launch


def _on_cpu(make: MakePass, batch: Batch) -> Launch:
    """Every row costs, so only busy places take part."""
    run_all = make(batch)
    run_all()  # compiles now, and not while a request is timed

    def run_some(busy: list[int]) -> Tensor:
        part = batch.select(busy)
        report = make(part)()
        for whole, advanced in zip((*batch.state, *batch.chain), (*part.state, *part.chain), strict=True):
            whole[busy] = advanced
        return report

    def launch(busy: list[int]) -> Wait:
        report = run_all() if len(busy) == len(batch.sequences) else run_some(busy)
        return lambda: dict(zip(busy, read_outcomes(report, len(busy)), strict=True))

    return launch
