"""Turning committed tokens into text, and ending at exactly the right token."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from tokenizers.decoders import DecodeStream

from bitmtp.engine.state import Outcome

if TYPE_CHECKING:  # reports read commits, and need not wait for Transformers
    from bitmtp.models.chat import Chat


LOOP_RUN = 8  # tokens


class Commit(NamedTuple):
    """What a pass added: `accepted` of the `offered` drafts, then one token of its own, then `trusted` drafts.

    What lay past the end of the generation is not counted.
    """

    offered: int
    accepted: int
    trusted: int


@dataclass
class Generation:
    text: str = ""  # up to the stop string, if one came
    token_ids: list[int] = field(default_factory=list)  # through the token that completed it; never EOS
    finish_reason: Literal["stop", "length"] | None = None  # None while it streams
    passes: int = 0
    decoded: int = 0  # `token_ids` and the EOS that ended them: what rates count
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0  # in a batch, its share of each pass
    first_token_seconds: float = 0.0
    seed: int | None = None  # None if greedy
    pieces: list[str] = field(default_factory=list)  # the text that each token completed
    commits: list[Commit] = field(default_factory=list)  # one for each pass


def loops(token_ids: list[int]) -> bool:
    """Whether most of its runs of tokens repeat an earlier one."""
    runs = list(zip(*(token_ids[start:] for start in range(LOOP_RUN)), strict=False))
    return 2 * len(set(runs)) < len(runs)


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


class Transcript:
    """Takes tokens one at a time, so that the result cannot depend on how passes grouped them."""

    def __init__(self, chat: "Chat | None", stop: Sequence[str], max_new_tokens: int, seed: int | None = None) -> None:
        self.generation = Generation(seed=seed)
        self._chat, self._stop, self._max_new_tokens = chat, stop, max_new_tokens
        self._eos_ids = chat.eos_ids if chat else ()
        self._characters = DecodeStream(skip_special_tokens=True)
        self._held = ""  # text that may yet turn out to begin a stop string
        self._released = 0

    def extend(self, outcome: Outcome) -> str:
        """Record one pass, and return the text that is now certain."""
        generation, before = self.generation, self.generation.decoded
        text = self._add(outcome.tokens)
        added, offered = generation.decoded - before, outcome.offered
        accepted = min(outcome.accepted, added)
        generation.passes += 1
        generation.commits.append(
            Commit(min(offered, added) if generation.finish_reason else offered, accepted, max(added - accepted - 1, 0))
        )
        return text

    def _add(self, tokens: Sequence[int]) -> str:
        generation = self.generation
        for token in tokens:
            generation.decoded += 1
            if token in self._eos_ids:
                return self.finish("stop")
            generation.token_ids.append(token)
            if self._chat:
                generation.pieces.append(self._characters.step(self._chat.backend, token) or "")
                self._held += generation.pieces[-1]
            if any(stop in self._held for stop in self._stop):
                return self.finish("stop")
            if len(generation.token_ids) == self._max_new_tokens:
                return self.finish("length")
        held = self._held
        certain = next((i for i in range(len(held)) if any(s.startswith(held[i:]) for s in self._stop)), len(held))
        self._held, self._released = held[certain:], self._released + certain
        return held[:certain]

    def finish(self, reason: Literal["stop", "length"]) -> str:
        """Close the generation, and return the rest of its text."""
        text = self._chat.decode(self.generation.token_ids) if self._chat else ""
        self.generation.text = cut_at_stop(text, self._stop)
        self.generation.finish_reason = reason if self.generation.text == text else "stop"
        return self.generation.text[self._released :]
