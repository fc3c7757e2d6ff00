"""A parallel map built on PyTorch's DataLoader, whose workers never outlive their parent or leave it hanging."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, TypeVar

import joblib
import torch
from torch.utils.data import DataLoader, Dataset

from bitmtp.errors import BitMTPError

Item = TypeVar("Item")
Result = TypeVar("Result")
MAX_WORKERS = 32  # a single process reads the input for all workers


class Items(Dataset):
    """An identity data set: the sampler yields the items themselves instead of indices."""

    def __getitem__(self, item: Any) -> Any:
        return item


def parallel_map(function: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
    """Yields results in order, with few items in memory at once."""
    first = list(islice(items, min(joblib.cpu_count(), MAX_WORKERS)))
    if len(first) < 2 or sys.platform != "linux":  # elsewhere a worker cannot be forked safely
        yield from map(function, chain(first, items))
        return
    loader: DataLoader[Any] = DataLoader(
        Items(),
        batch_size=None,
        sampler=chain(first, items),
        collate_fn=function,  # type: ignore[arg-type]
        num_workers=len(first),
        worker_init_fn=_leave_signals_to_the_parent,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # otherwise the loader would consume the run's global random state
    )
    yield from loader


@contextmanager
def reporting_dead_workers(work: str) -> Iterator[None]:
    """Turns a worker's death into a clear error. PyTorch raises it from a signal handler, so wrap the whole loop."""
    try:
        yield
    except Exception as error:
        if "DataLoader worker (pid" not in str(error):
            raise
        raise BitMTPError(f"a worker process died while {work}: it was killed, or memory ran out") from None


def _leave_signals_to_the_parent(worker: int) -> None:
    for number in (signal.SIGINT, signal.SIGUSR2):  # Ctrl-C, and Slurm's warning
        signal.signal(number, signal.SIG_IGN)
