"""Generating for requests that may each have their own sampling."""

from collections.abc import Iterator
from itertools import chain

from bitmtp.engine.engine import Engine, Request
from bitmtp.engine.modes import Mode
from bitmtp.engine.output import Generation
from bitmtp.engine.sampling import Sampling


def generate_all(
    engine: Engine, asked: dict[int, tuple[Request, Sampling]], decode: str | Mode | None, batch_size: int, seed: int
) -> Iterator[tuple[int, Generation]]:
    """Each index with its generation, as it finishes. Every index has a seed of its own, whatever else is asked."""

    def those_with(sampling: Sampling) -> Iterator[tuple[int, Generation]]:
        indices = [index for index, (_, its) in asked.items() if its == sampling]
        requests = [asked[index][0]._replace(seed=seed * 2**32 + index) for index in indices]
        return ((indices[at], out) for at, out in engine.as_completed(requests, decode, sampling, batch_size))

    return chain(*map(those_with, dict.fromkeys(sampling for _, sampling in asked.values())))
