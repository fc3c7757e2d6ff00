"""How the next token is chosen."""

from pydantic import Field, PositiveInt

from bitmtp.schema import Schema


class Sampling(Schema):
    """Greedy at temperature 0. Otherwise top-k cuts first, and top-p divides the mass that is left."""

    temperature: float = Field(default=0.0, ge=0, le=100)
    top_k: PositiveInt | None = None
    top_p: float = Field(default=1.0, gt=0, le=1)

    @property
    def steps(self) -> tuple[bool, bool, bool]:
        """Whether a pass adds noise, cuts by count and cuts by mass. Only this, not the values, shapes a graph."""
        noisy = self.temperature > 0
        return noisy, noisy and self.top_k is not None, noisy and self.top_p < 1


GREEDY = Sampling()
