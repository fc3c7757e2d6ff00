"""Continuous batching: requests join and leave a batch's slots between passes."""

import random
from collections import deque
from functools import cache, partial
from typing import NamedTuple

from bitmtp.engine.backoff import Backoff
from bitmtp.engine.passes import Report
from bitmtp.engine.request import BatchKey, Decoding
from bitmtp.engine.runner import Runner
from bitmtp.engine.sampling import Stages
from bitmtp.engine.state import Outcome
from bitmtp.kernels.operands import TINY
from bitmtp.models.model import block_size_of

NO_TOP_P = 2.0  # at 1, rounding could still cut the last tokens


class DecodePass(NamedTuple):
    """One that has been launched."""

    batch: "RunningBatch"
    requests: dict[int, Decoding]  # by batch slot
    rows: int  # of each
    report: Report


class RunningBatch:
    def __init__(self, runner: Runner, key: BatchKey) -> None:
        self.runner, self.key, self.mode, self.size = runner, key, key.mode, key.size
        self.slots = runner.new_slots(key.size)
        self.admitted = 0  # requests that hold pages: being prefilled, ready or running
        self.ready: deque[Decoding] = deque()  # prefilled, and waiting for a batch slot
        self.running: dict[int, Decoding] = {}
        self._vacated: list[int] = []  # batch slots that still point to a finished request's pages
        self._stages, self._backoff = Stages(), self._new_backoff()
        self._plain, self._wide = key.mode.without_drafts(), cache(partial(runner.mode_at, key.mode))
        self._compiled: set[Stages] = set()

    def compile(self, stages: Stages) -> None:
        """For every size at once, so that no later number of requests has to wait for the compiler."""
        if stages not in self._compiled:
            sizes = self.runner.pass_sizes(self.size)
            passes = [(self._wide(size), size, stages) for size in sizes]
            passes += [(self._plain, size, stages) for size in sizes if self._backs_off]
            self.runner.compile(passes, with_drafter=self.mode.source == "drafter")
            self._compiled.add(stages)

    def remove(self, request: Decoding) -> None:
        self.admitted -= 1
        if (slot := next((slot for slot, its in self.running.items() if its is request), None)) is not None:
            del self.running[slot]
            self._vacated.append(slot)
        elif request in self.ready:
            self.ready.remove(request)

    def needs_a_pass(self, in_flight: int) -> bool:
        """Not if the passes in flight are sure to finish all requests."""
        if self.ready and len(self.running) < self.size:
            return True
        return any(len(r.prompt) + r.generation.decoded + in_flight < r.limit for r in self.running.values())

    def launch(self) -> DecodePass:
        if self._vacated or (self.ready and len(self.running) < self.size):
            self._refill()
        size = self.runner.pass_size(len(self.running), self.size)
        mode = self._plain if self._backs_off and self._backoff.cooling_down else self._wide(size)
        report = self.runner.decode(self.slots, size, mode, self._stages)
        return DecodePass(self, self.running.copy(), mode.width(block_size_of(self.runner.drafting)), report)

    def record(self, rows: int, outcomes: list[Outcome]) -> None:
        if self._backs_off and outcomes:
            offered, accepted = sum(out.offered for out in outcomes), sum(out.accepted for out in outcomes)
            self._backoff.record(len(outcomes), rows, offered, accepted)

    @property
    def _backs_off(self) -> bool:
        return self.mode.looks_ahead and self.mode.backoff and self.mode.lossless

    def _new_backoff(self) -> Backoff:
        return Backoff(self.mode.source, self.runner.costs)

    def _refill(self) -> None:
        """Give ready requests the free slots, and move any that a smaller pass would leave out."""
        joining = [self.ready.popleft() for _ in range(min(len(self.ready), self.size - len(self.running)))]
        if len(joining) == 1 and not self.running:
            self._backoff = self._new_backoff()
        size = self.runner.pass_size(len(self.running) + len(joining), self.size)
        free = (slot for slot in range(size) if slot not in self.running)
        if outside := [slot for slot in self.running if slot >= size]:
            inside = [next(free) for _ in outside]
            self.slots.move(outside, inside)
            self.running |= {new: self.running.pop(old) for old, new in zip(outside, inside, strict=True)}
        taken = [next(free) for _ in joining]
        self.running |= zip(taken, joining, strict=True)
        self._write(taken, joining, idle=[slot for slot in {*self._vacated, *outside} if slot not in self.running])
        self._vacated.clear()
        self._stages = Stages(*map(any, zip(*{request.stages for request in self.running.values()}, strict=True)))
        self.compile(self._stages)

    def _write(self, taken: list[int], joining: list[Decoding], idle: list[int]) -> None:
        """Start these requests in those batch slots, and make the `idle` ones let go of their pages."""
        records, vocabulary = self.slots.idle(len(taken) + len(idle)), self.runner.transformer.config.vocab_size
        for request, of_step, of_model in zip(joining, *records, strict=False):
            prompt, sampling, stages = request.prompt, request.sampling, request.stages
            of_step["cached"], of_step["length"], of_step["limit"] = len(prompt) - 1, len(prompt), request.limit
            of_step["token"][0], of_model["pages"][: len(request.pages)] = prompt[-1], request.pages
            # A request that does not sample or cut gets values with which its neighbours' stages change nothing.
            of_model["top_k"] = min(sampling.top_k or vocabulary, vocabulary)
            of_model["top_p"] = max(sampling.top_p, TINY) if stages.top_p else NO_TOP_P
            if stages.noise:
                of_model["temperature"] = max(sampling.temperature, TINY)
                of_model["seed"] = random.Random(request.generation.seed).getrandbits(63)  # near seeds lie far apart
        self.slots.write(taken + idle, records)
        if joining and self.mode.source == "drafter":
            self.slots.write_contexts(taken, [request.context for request in joining if request.context is not None])
