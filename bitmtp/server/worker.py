"""The loop that runs the engine's passes, and the hand-over of their text to the event loop."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from bitmtp.engine.request import Decoding, RequestState
from bitmtp.engine.scheduler import Scheduler

COALESCE_SECONDS = 0.05  # between a stream's events: a GPU would idle if each of its passes cost one
PROBE_SECONDS = 2.0  # between trials of an idle engine that has failed
log = logging.getLogger(__name__)

OnFinish = Callable[[str | None], None]  # takes the error, if there was one


class Worker:
    def __init__(self, scheduler: Scheduler, probe: Callable[[], object]) -> None:
        """`probe` generates a token, to show that the engine works again."""
        self.scheduler, self._probe = scheduler, probe
        self.healthy, self._stopping = True, False
        self._unfinished: dict[RequestState, OnFinish] = {}
        self._arrival = threading.Event()

    def submit(self, request: Decoding, on_finish: OnFinish) -> None:
        if request.finished:
            on_finish(None)
        else:
            self._unfinished[request], request.on_finish = on_finish, self._finish
            self.scheduler.add(request)
            self._arrival.set()

    def stop(self) -> None:
        self._stopping = True
        self._arrival.set()

    def run(self) -> None:
        while not self._stopping:
            if self._unfinished:
                self._attempt(self.scheduler.step)
            elif self._arrival.wait(None if self.healthy else PROBE_SECONDS):
                self._arrival.clear()
            else:
                self._attempt(self._probe)

    def _attempt(self, work: Callable[[], object]) -> None:
        """The scheduler fails the requests of a failed pass. After two in a row, those that wait fail too."""
        try:
            work()
            self.healthy = True
        except Exception as error:
            failed_before, self.healthy = not self.healthy, False
            if failed_before:
                for request in list(self._unfinished):
                    self.scheduler.abort(request)
                    self._finish(request, f"its passes keep raising {type(error).__name__}")
            else:
                log.exception("A pass failed, and with it the requests that were running")

    def _finish(self, request: RequestState, error: str | None = None) -> None:
        if on_finish := self._unfinished.pop(request, None):
            on_finish(error or request.error)


class Update(NamedTuple):
    sequence: int
    text: str  # all of it so far
    is_last: bool


class Job:
    """The sequences of one HTTP request. Its `_on_` methods run on the engine's thread, and the rest on the loop."""

    def __init__(self, worker: Worker, requests: Sequence[Decoding], stream: bool) -> None:
        self._scheduler, self._requests, self._loop = worker.scheduler, requests, asyncio.get_running_loop()
        self.done, self._woken = self._loop.create_future(), asyncio.Event()
        self.error: str | None = None
        self._pieces: list[deque[str]] = [deque() for _ in requests]
        self._unfinished = set(range(len(requests)))
        self._has_news = self._awaits_news = False
        for index, request in enumerate(requests):
            request.on_text = partial(self._on_text, index) if stream else None
            worker.submit(request, partial(self._on_finish, index))

    async def updates(self) -> AsyncIterator[list[Update]]:
        """The first text at once, and then what has gathered. So a slow reader gets fewer and longer updates."""
        texts = dict.fromkeys(range(len(self._requests)), "")
        while texts:
            self._woken.clear()
            self._awaits_news = True
            if not self._has_news and not self.done.done():
                await self._woken.wait()
            self._has_news = self._awaits_news = False
            unfinished, updates = self._unfinished.copy(), []
            if self.error:
                return
            for index in list(texts):
                pieces, is_last = self._pieces[index], index not in unfinished
                if pieces or is_last:
                    texts[index] += "".join([pieces.popleft() for _ in range(len(pieces))])
                    updates.append(Update(index, texts.pop(index) if is_last else texts[index], is_last))
            yield updates
            if not self.done.done():
                await asyncio.wait([self.done], timeout=COALESCE_SECONDS)

    def close(self) -> None:
        """Frees the batch slots and pages of those that are unfinished."""
        if self._unfinished:
            self.error = self.error or "it was aborted"
            for request in self._requests:
                self._scheduler.abort(request)
        if not self.done.done():
            self.done.set_result(None)
            self._woken.set()

    def _on_text(self, index: int, text: str) -> None:
        self._pieces[index].append(text)
        self._on_news()

    def _on_finish(self, index: int, error: str | None) -> None:
        self.error = self.error or error
        self._unfinished.discard(index)
        if error or not self._unfinished:
            self._on_the_loop(self.close)
        else:
            self._on_news()

    def _on_news(self) -> None:
        self._has_news = True
        if self._awaits_news:
            self._awaits_news = False
            self._on_the_loop(self._woken.set)

    def _on_the_loop(self, call: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # a second Ctrl-C has closed the loop
            self._loop.call_soon_threadsafe(call)
