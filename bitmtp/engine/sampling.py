"""How the next token is chosen."""

from typing import NamedTuple

from pydantic import Field, PositiveInt

from bitmtp.schema import Schema


class Stages(NamedTuple):
    """What a pass does to its logits. Only this, and not the settings' values, shapes a graph."""

    noise: bool = False
    top_k: bool = False
    top_p: bool = False
    logprobs: bool = False


class Sampling(Schema):
    """Greedy at temperature 0. Otherwise top-k cuts first, and top-p divides the mass that is left."""

    temperature: float = Field(default=0.0, ge=0, le=100)
    top_k: PositiveInt | None = None
    top_p: float = Field(default=1.0, gt=0, le=1)

    @property
    def stages(self) -> Stages:
        noisy = self.temperature > 0
        return Stages(noisy, noisy and self.top_k is not None, noisy and self.top_p < 1)


GREEDY = Sampling()


def item_seed(seed: int, index: int) -> int:
    """Each item of an evaluation has a seed of its own, whatever else is asked."""
    return seed * 2**32 + index
