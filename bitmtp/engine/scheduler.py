"""The engine's core: requests arrive at any time, and each step runs one pass of prefill or of decoding."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import torch

from bitmtp.engine.batch import DecodePass, RunningBatch
from bitmtp.engine.kv_cache import CacheManager, no_room
from bitmtp.engine.passes import read_outcomes
from bitmtp.engine.prefill import Chunk
from bitmtp.engine.request import BatchKey, Decoding, RequestState
from bitmtp.engine.runner import Runner
from bitmtp.errors import BitMTPError

MAX_PREFILLS_IN_A_ROW = 4  # so that long prompts do not stall the running requests
PREFILL_AHEAD = 0.25  # of a batch's size: requests prefilled before a slot is free, so that they share a pass
MAX_IDLE_BATCHES = 8  # each keeps its graphs


class InFlight(NamedTuple):
    work: list[Chunk] | DecodePass
    wait: Callable[[], None]


class Scheduler:
    """First come, first served. Any thread may call `add`, `abort` and `step`."""

    def __init__(self, runner: Runner, cache_bytes: float | None = None) -> None:
        self.runner, self.cache = runner, CacheManager(runner, cache_bytes)
        # With two passes queued, the GPU runs one while the host reads the other.
        self._depth = 2 if runner.runtime.graphs and runner.runtime.device_step else 1
        self._arrived: deque[RequestState] = deque()
        self._aborted: deque[RequestState] = deque()
        self._turn, self._stepping = threading.Condition(), False
        self.waiting: OrderedDict[RequestState, None] = OrderedDict()  # a queue that an aborted one can leave
        self.admitted: dict[RequestState, None] = {}  # those that hold pages
        self._clear()

    def check(self, request: RequestState) -> None:
        """Refuse a request that would not fit the KV cache even alone."""
        if request.pages_needed >= self.cache.max_size:
            raise BitMTPError(no_room(request, self.cache.max_size))

    def add(self, request: RequestState) -> None:
        self.check(request)
        self._arrived.append(request)

    def abort(self, request: RequestState) -> None:
        """It ends, and frees its pages and its batch slot, at the start of the next step."""
        if not request.finished:
            self._aborted.append(request)

    def step(self) -> None:
        """Complete one pass, if there is work. If another thread is already doing so, wait for that one instead."""
        with self._turn:
            if self._stepping:
                self._turn.wait()
                return
            self._stepping = True
        try:
            # State made in one caller's inference mode could not be updated for the next caller.
            with torch.inference_mode(False), torch.no_grad(), self.runner.on_device():
                self._step()
        except BaseException as error:  # such as Ctrl-C, at any point: no state can be trusted, but the engine lives on
            for request in list(self.admitted):
                self._close(request, f"its pass was interrupted by {type(error).__name__}")
            self._clear()
            raise
        finally:
            with self._turn:
                self._stepping = False
                self._turn.notify_all()

    def _clear(self) -> None:
        self.admitted.clear()
        self.cache.clear()
        self.runner.forget_passes()
        self.batches: dict[BatchKey, RunningBatch] = {}  # in the order of their last pass
        self._in_flight: deque[InFlight] = deque()
        self._prefilling: RequestState | None = None  # one whose prompt has chunks left
        self._out_of_pages, self._prefills_in_a_row, self._charged_until = False, 0, 0.0

    def _step(self) -> None:
        while self._arrived:
            if not (request := self._arrived.popleft()).finished:
                self.waiting[request] = None
        while self._aborted:
            self._finish(self._aborted.popleft())
        while self._in_flight and not self.admitted:  # passes that outlived their requests
            self._in_flight.popleft().wait()
        if not self._in_flight:
            self._charged_until = self.runner.now()
        while len(self._in_flight) < self._depth and (work := self._launch()):
            self._in_flight.append(InFlight(work, self.runner.record_event()))
        if self._in_flight:
            work, wait = self._in_flight.popleft()
            wait()
            if isinstance(work, DecodePass):
                self._decoded(work)
            else:
                self._prefilled(work)

    def _launch(self) -> list[Chunk] | DecodePass | None:
        batch = next((batch for batch in self.batches.values() if self._needs_a_pass(batch)), None)
        may_prefill = not batch or self._prefills_in_a_row < MAX_PREFILLS_IN_A_ROW
        if may_prefill and (chunks := self._launch_prefill()):
            self._prefills_in_a_row += 1
            return chunks
        if not batch:
            return None
        self._prefills_in_a_row = 0
        self.batches[batch.key] = self.batches.pop(batch.key)  # batches take turns
        return batch.launch()

    def _needs_a_pass(self, batch: RunningBatch) -> bool:
        passes = (work for work, _ in self._in_flight if isinstance(work, DecodePass))
        return batch.needs_a_pass(in_flight=sum(work.batch is batch for work in passes))

    def _launch_prefill(self) -> list[Chunk]:
        """One pass for as many prompts as fit its rows. The last may be cut, and goes on in the next."""
        chunks: list[Chunk] = []
        rows, most, segment = 0, self.runner.max_prefill_rows, self.runner.segment
        while rows < most and (request := self._prefilling or self._admit(ahead=bool(chunks))):
            start, end = request.prefilled, min(len(request.prompt), request.prefilled + most - rows)
            chunks.append(Chunk(request, start, end, rows))
            rows += -(-(end - start) // segment) * segment
            # Later prompts of this very pass may share these pages: each layer writes all keys before it reads any.
            self.cache.publish(request, start, end)
            request.prefilled, self._prefilling = end, request if end < len(request.prompt) else None
            if isinstance(request, Decoding) and request.decodes and not self._prefilling:
                self.batches[request.batch_key].ready.append(request)
        if chunks:
            self.runner.prefill(chunks, rows)
        return chunks

    def _admit(self, ahead: bool) -> RequestState | None:
        """The next request, with its pages, if there is room. To fill a pass, it may come `ahead` of a free slot."""
        if not self.waiting or self._out_of_pages:
            return None
        request = next(iter(self.waiting))
        if isinstance(request, Decoding):
            batch = self._batch_for(request)
            free_slots = batch.size - batch.admitted
            if free_slots + ahead * int(PREFILL_AHEAD * batch.size) <= 0:
                return None
        else:
            self.runner.compile([], with_drafter=False)
            batch, free_slots = None, 1 + (self._depth + 1) * self.runner.max_prefill_rows // request.slots
        if not self._allocate(request, free_slots):
            return None
        self.admitted[request] = self.waiting.pop(request)
        request.started = self.runner.now()
        if batch:
            batch.admitted += 1
        return request

    def _allocate(self, request: RequestState, free_slots: int) -> bool:
        """If the KV cache must grow, it does so for all that could start now; best while it has nothing to copy."""
        if self.admitted and self.cache.allocate(request):
            return True
        if free_slots <= 0:
            return False
        self.cache.make_room(list(islice(self.waiting, free_slots)))
        if self.cache.allocate(request):
            return True
        if self.admitted:
            self._out_of_pages = True  # until a request finishes
        else:  # something else has taken the device's memory
            self._close(request, no_room(request, self.cache.pool.size))
        return False

    def _batch_for(self, request: Decoding) -> RunningBatch:
        if request.batch_key not in self.batches:
            for idle in [batch for batch in self.batches.values() if not batch.admitted][:-MAX_IDLE_BATCHES]:
                del self.batches[idle.key]
            self.batches[request.batch_key] = RunningBatch(self.runner, request.batch_key)
        self.batches[request.batch_key].compile(request.stages)
        return self.batches[request.batch_key]

    def _prefilled(self, chunks: list[Chunk]) -> None:
        seconds = self._charge() / sum(end - start for _, start, end, _ in chunks)
        for request, start, end, _ in chunks:
            if isinstance(request, Decoding):
                request.generation.prefill_seconds += seconds * (end - start)
                if end == len(request.prompt):
                    request.read_prompt_logprobs()
            if end == len(request.prompt) and not request.decodes:
                self._finish(request)

    def _decoded(self, work: DecodePass) -> None:
        outcomes, logprobs = read_outcomes(work.report.outcomes), work.report.logprobs
        advanced = {slot: request for slot, request in work.requests.items() if not request.finished}
        for slot, request in advanced.items():
            request.extend(outcomes[slot], None if logprobs is None else logprobs[slot])
        work.batch.record(work.rows, [outcomes[slot] for slot in advanced])
        seconds = self._charge() / max(len(advanced), 1)
        for request in advanced.values():
            generation = request.transcript.generation
            generation.decode_seconds += seconds
            generation.first_token_seconds = generation.first_token_seconds or self._charged_until - request.started
            if generation.finish_reason:
                self._finish(request)

    def _charge(self) -> float:
        """The seconds since the last pass ended."""
        before, self._charged_until = self._charged_until, self.runner.now()
        return self._charged_until - before

    def _finish(self, request: RequestState) -> None:
        if request in self.admitted:
            self.cache.pool.release(request.pages)
            self._prefilling = None if self._prefilling is request else self._prefilling
            if isinstance(request, Decoding):
                self.batches[request.batch_key].remove(request)
        self._out_of_pages = False
        self._close(request)

    def _close(self, request: RequestState, error: str | None = None) -> None:
        if not request.finished:
            request.pages, request.error = [], error
            if request.on_finish:
                request.on_finish(request)
            request.finished = True
        self.waiting.pop(request, None)
        self.admitted.pop(request, None)
