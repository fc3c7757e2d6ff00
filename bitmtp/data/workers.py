"""Worker processes that never leave their parent waiting, and never outlive it."""

import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context, parent_process
from threading import Thread
from typing import Any, TypeVar

from bitmtp.errors import BitMTPError

Item = TypeVar("Item")
Result = TypeVar("Result")
_function: Callable[[Any], Any]  # in a worker, which inherits it


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, work: str
) -> Iterator[Result]:
    """Results in order, with few items in memory at once. `work` names the job in an error."""
    pending: deque[Future[Result]] = deque()
    try:
        with ProcessPoolExecutor(workers, get_context("fork"), _start_worker, (function,)) as pool:
            for item in items:
                pending.append(pool.submit(_call, item))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise BitMTPError(f"a worker process died while {work}: it was killed, or memory ran out") from None


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the pool ends workers with it, and submitit's handler ignores it
    for number in (signal.SIGINT, signal.SIGUSR2):  # the parent answers Ctrl-C and Slurm's warning
        signal.signal(number, signal.SIG_IGN)
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
