"""What a caller asks for, and how far the scheduler has got with it."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

from torch import Tensor

from bitmtp.engine.logprobs import read_logprobs
from bitmtp.engine.modes import Mode
from bitmtp.engine.output import Generation, Transcript
from bitmtp.engine.prompts import Prompt
from bitmtp.engine.sampling import GREEDY, Sampling, Stages
from bitmtp.engine.state import Outcome
from bitmtp.kernels.operands import PAGE, Activations
from bitmtp.models.messages import Tool


class Request(NamedTuple):
    prompt: Prompt
    max_new_tokens: int = 256
    stop: str | Sequence[str] | None = None
    seed: int | None = None  # None draws one, if it samples
    sampling: Sampling = GREEDY
    tools: Sequence[Tool] | None = None
    thinking: bool | None = None  # None is the model's own setting
    stop_in_reasoning: bool = True  # whether a stop string also counts inside a think block
    logprobs: int | None = None  # asks for each new token's log-probability, and for this many alternatives
    prompt_logprobs: int | None = None  # the same for the prompt's tokens


def context_row(prompt: Sequence[int]) -> int:
    """The row of prefill that gives a drafter its first context."""
    return max(len(prompt) - 2, 0)


class BatchKey(NamedTuple):
    """Requests that agree on these decode together."""

    mode: Mode
    size: int  # the most that share a pass
    shortlisted: bool  # whether it reads the head through its int8 shortlist, which rounds otherwise


@dataclass(eq=False, kw_only=True)
class RequestState:
    """A checked request. It waits, is prefilled and then, if it wants new tokens, decodes in a batch slot."""

    prompt: list[int]
    first_output: int  # prefill must compute the rows from here on, even if the prefix cache has them
    slots: int  # of the KV cache, reserved from its start so that it is never preempted
    with_drafter: bool = False  # whether its pages hold the drafter's keys and values too
    on_finish: Callable[["RequestState"], None] | None = None
    finished: bool = False  # also once it is aborted or has failed
    error: str | None = None
    pages: list[int] = field(default_factory=list)
    prefilled: int = 0  # tokens, those from the prefix cache included
    started: float = 0.0

    @property
    def decodes(self) -> bool:
        """Whether it goes on after prefill."""
        return False

    @property
    def pages_needed(self) -> int:
        return -(-self.slots // PAGE)

    @cached_property
    def page_hashes(self) -> list[bytes]:
        """A hash of all that decides each page, for those that end before the last token: decoding rewrites that."""
        hashed, hashes = sha256(bytes([self.with_drafter])), []
        for start in range(0, len(self.prompt) - PAGE, PAGE):
            hashed.update(array("i", self.prompt[start : start + PAGE]))
            hashes.append(hashed.digest())
        return hashes

    @property
    def reusable_hashes(self) -> list[bytes]:
        return self.page_hashes[: self.first_output // PAGE]


@dataclass(eq=False, kw_only=True)
class Scoring(RequestState):
    """Only prefilled, for the head's inputs from `first_output` on."""

    continuations: dict[int, list[int]] = field(default_factory=dict)  # that those rows score, under the caller's keys
    outputs: list[Activations] = field(default_factory=list)

    @property
    def output_rows(self) -> int:
        return len(self.prompt) - self.first_output


@dataclass(eq=False, kw_only=True)
class Decoding(RequestState):
    """Decoding starts from its prompt's last token, so that every new token comes from a decoding pass."""

    batch_key: BatchKey
    limit: int  # on its length, prompt included
    sampling: Sampling
    transcript: Transcript
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    ranked_prompt: list[Tensor] = field(default_factory=list)  # what `rank_tokens` gave, on its way to the host
    on_text: Callable[[str], None] | None = None  # for a stream: takes text as it becomes certain
    context: Tensor | None = None  # the drafter's view of the token before the prompt's last

    @property
    def decodes(self) -> bool:
        return self.limit > len(self.prompt)

    @cached_property
    def stages(self) -> Stages:
        return self.sampling.stages._replace(logprobs=self.logprobs is not None)

    @property
    def generation(self) -> Generation:
        return self.transcript.generation

    def read_prompt_logprobs(self) -> None:
        """Once its last chunk has been prefilled."""
        if (count := self.prompt_logprobs) is not None:
            self.generation.prompt_logprobs = [x for block in self.ranked_prompt for x in read_logprobs(block, count)]
            self.ranked_prompt.clear()

    def extend(self, outcome: Outcome, ranked: Tensor | None) -> None:
        """Record a decoding pass."""
        text, generation = self.transcript.extend(outcome), self.transcript.generation
        if ranked is not None and generation.logprobs is not None:
            found = read_logprobs(ranked[: generation.decoded - len(generation.logprobs)], self.logprobs or 0)
            if generation.decoded > len(generation.token_ids):
                generation.eos_logprobs = found.pop()
            generation.logprobs += found
        if text and self.on_text:
            self.on_text(text)
