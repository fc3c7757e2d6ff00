"""Turning committed tokens into text, and ending at exactly the right token."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from bitmtp.engine.state import Outcome
from bitmtp.models.messages import END_THINK, THINK, opens_reasoning, split_reasoning

if TYPE_CHECKING:  # reports read commits, and need not wait for Transformers
    from bitmtp.models.chat import Chat


LOOP_RUN = 8  # tokens
PROMPT_END = 8  # tokens: enough to spell a think tag and a line end
FIRST_SURROGATE = 0xD800  # decoded text holds none, so they can stand for special tokens in it
GAP = "\udfff"  # the last surrogate stands for text that is left out, so that no stop string matches across it


class Commit(NamedTuple):
    """What a pass added: `accepted` of the `offered` drafts, then one token of its own, then `trusted` drafts.

    What lay past the end of the generation is not counted.
    """

    offered: int
    accepted: int
    trusted: int


class TokenLogprobs(NamedTuple):
    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place and their log-probabilities, best first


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
    starts_in_reasoning: bool = False  # the prompt opened a think block
    logprobs: list[TokenLogprobs] | None = None  # if asked for: one for each of `token_ids`
    eos_logprobs: TokenLogprobs | None = None  # with those, for the EOS that ended it
    prompt_logprobs: list[TokenLogprobs] | None = None  # if asked for: one for each prompt token but the first

    @property
    def reasoning(self) -> str:
        return split_reasoning(self.text, self.starts_in_reasoning)[0]

    @property
    def answer(self) -> str:
        """The text after its think block, if it has one."""
        return split_reasoning(self.text, self.starts_in_reasoning)[1]


def loops(token_ids: list[int]) -> bool:
    """Whether most of its runs of tokens repeat an earlier one."""
    runs = list(zip(*(token_ids[start:] for start in range(LOOP_RUN)), strict=False))
    return 2 * len(set(runs)) < len(runs)


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


class ByteRun:
    """Consecutive tokens of byte fallback. They decode as a whole: one bad byte turns every one of them into U+FFFD."""

    def __init__(self) -> None:
        self._count, self._undecoded = 0, b""
        self._characters: list[str] = []

    def add(self, byte: bytes) -> None:
        self._count += 1
        self._undecoded += byte
        try:
            self._characters.append(self._undecoded.decode())
            self._undecoded = b""
        except UnicodeDecodeError:
            self._undecoded = self._undecoded[:4]  # what is no character by then never will be

    def text(self, limit: int | None = None) -> str:
        """If the run ended here: all of it, or its last `limit` characters."""
        limit = limit or self._count
        if self._undecoded:
            return "\N{REPLACEMENT CHARACTER}" * min(self._count, limit)
        return GAP * (len(self._characters) > limit) + "".join(self._characters[-limit:])


class Detokenizer:
    """Pieces of text that join up to the decoding of all the tokens, whatever bytes those hold."""

    def __init__(self, chat: "Chat", continuing: bool) -> None:
        self._chat, self._continuing = chat, continuing
        self._partial = b""  # the start of a character, in byte-level BPE
        self._run: ByteRun | None = None
        self._alone = continuing  # the next token's text owes nothing to those before it

    def step(self, token: int) -> str:
        if self._alone and (piece := self._chat.whole_pieces.get(token)) is not None:
            return piece
        was_alone, piece = self._alone, self._decode(token)
        self._alone = self._continuing and not (self._partial or self._run)
        if was_alone and self._alone:
            self._chat.whole_pieces[token] = piece
        return piece

    def uncertain(self, limit: int | None = None) -> str:
        """The text that later bytes may change. With `limit`, only the end of a long run of them."""
        if self._run:
            return self._run.text(limit)
        return self._partial.decode(errors="replace") if self._partial else ""

    def flush(self) -> str:
        piece, self._partial, self._run = self.uncertain(), b"", None
        return piece

    def _decode(self, token: int) -> str:
        chat = self._chat
        if token in chat.special_tokens or chat.backend.id_to_token(token) is None:
            return ""
        bytes_, self._continuing = self._partial + chat.token_bytes(token, self._continuing), True
        if token in chat.fallback_ids:
            self._run = self._run or ByteRun()
            self._run.add(bytes_)
            return ""
        run = self.flush() if self._run else ""
        text, used = codecs.utf_8_decode(bytes_, "replace", False)
        self._partial = bytes_[used:]
        return run + text


class StopStrings:
    """Holds back text that may yet turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], special_tokens: dict[int, str], next_tag: str | None) -> None:
        """With `next_tag`, the think tag that would come next, stop strings do not count inside a think block."""
        named = [id_ for id_, token in special_tokens.items() if any(token in stop for stop in stops)]
        self.marks = {id_: chr(FIRST_SURROGATE + index) for index, id_ in enumerate(named)}
        self._unmark = dict.fromkeys(map(ord, self.marks.values()))
        marked = list(stops)
        for id_, mark in self.marks.items():
            marked = [stop.replace(special_tokens[id_], mark) for stop in marked]
        self._stops = list({*stops, *marked})
        self.longest = max(map(len, [*stops, END_THINK]))  # of all that it watches for
        self._certain = self._held = ""
        self._await(next_tag)

    def add(self, piece: str, uncertain: str) -> bool:
        """Whether the text would hold a stop string if it ended here."""
        self._held += piece
        while self._next_tag and self._next_tag in self._held:
            before, tag, self._held = self._held.partition(self._next_tag)
            self._certain += before + tag
            self._await(END_THINK if tag == THINK else None)
        return any(map((self._held + uncertain).__contains__, self._active))

    def release(self) -> str:
        held, start = self._held, len(self._held)
        if not self._first_letters.isdisjoint(held):
            starts = range(max(start - self.longest, 0), start)
            start = next((i for i in starts if any(s.startswith(held[i:]) for s in self._watched)), start)
        text, self._certain, self._held = self._certain + held[:start], "", held[start:]
        return text.translate(self._unmark) if self.marks else text

    def rest(self, uncertain: str) -> str:
        return (self._certain + cut_at_stop(self._held + uncertain, self._active)).translate(self._unmark)

    def _await(self, tag: str | None) -> None:
        self._next_tag, self._active = tag, [] if tag == END_THINK else self._stops
        self._watched = [*self._active, *filter(None, [tag])]
        self._first_letters = {text[0] for text in self._watched}


class Transcript:
    """Takes tokens one at a time, so that the result cannot depend on how passes grouped them."""

    def __init__(
        self,
        chat: "Chat | None",
        stop: Sequence[str],
        max_new_tokens: int,
        seed: int | None = None,
        prompt_ids: Sequence[int] = (),
        stop_in_reasoning: bool = True,
    ) -> None:
        self.generation, self._max_new_tokens = Generation(seed=seed), max_new_tokens
        self._eos_ids = chat.eos_ids if chat else ()
        self._detokenizer: Detokenizer | None = None
        self._stops: StopStrings | None = None
        self._released: list[str] = []
        if chat:
            opened = self.generation.starts_in_reasoning = opens_reasoning(chat.decode(prompt_ids[-PROMPT_END:]))
            self._detokenizer = Detokenizer(chat, any(id_ not in chat.special_tokens for id_ in prompt_ids))
            next_tag = None if stop_in_reasoning else END_THINK if opened else THINK
            self._stops = StopStrings(stop, chat.special_tokens, next_tag) if stop else None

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
        generation, detokenizer, stops, text = self.generation, self._detokenizer, self._stops, ""
        for token in tokens:
            generation.decoded += 1
            if token in self._eos_ids:
                return self._close("stop", text)
            generation.token_ids.append(token)
            if detokenizer:
                mark = stops.marks.get(token, "") if stops else ""
                generation.pieces.append(piece := detokenizer.flush() if mark else detokenizer.step(token))
                if stops is None:
                    text += piece
                elif stops.add(piece + mark, detokenizer.uncertain(stops.longest)):
                    return self._close("stop", text)
            if len(generation.token_ids) == self._max_new_tokens:
                return self._close("length", text)
        self._released.append(text := stops.release() if stops else text)
        return text

    def finish(self, reason: Literal["stop", "length"]) -> str:
        """Close the generation, and return the rest of its text."""
        return self._close(reason, "")

    def _close(self, reason: Literal["stop", "length"], unreleased: str) -> str:
        uncertain = self._detokenizer.flush() if self._detokenizer else ""
        if uncertain:
            self.generation.pieces[-1] += uncertain
        rest = self._stops.rest(uncertain) if self._stops else unreleased + uncertain
        self.generation.text, self.generation.finish_reason = "".join(self._released) + rest, reason
        return rest
