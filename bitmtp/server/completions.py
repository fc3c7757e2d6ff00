"""From a request's body to the engine's requests, and from their text to OpenAI's JSON."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

from pydantic_core import to_json

from bitmtp.engine.engine import Engine
from bitmtp.engine.output import TokenLogprobs
from bitmtp.engine.request import Decoding, Request
from bitmtp.engine.sampling import item_seed
from bitmtp.errors import BitMTPError
from bitmtp.models.messages import read_conversation
from bitmtp.server.parsing import Parts, parse_beginning, parse_reply
from bitmtp.server.protocol import Body, ChatBody, TextBody
from bitmtp.server.settings import ServeSettings
from bitmtp.server.tokens import Vocabulary
from bitmtp.server.worker import Update

MAX_LOGPROBS_IN_A_REPLY = 2**21  # each takes a few hundred bytes until the reply is sent
Json = dict[str, Any]


class Served(NamedTuple):
    name: str
    engine: Engine
    settings: ServeSettings
    vocabulary: Vocabulary

    def prepare(self, request: Request) -> Decoding:
        return self.engine.prepare(request, self.settings.decode, self.settings.batch_size)


def event(data: Json) -> bytes:
    return b"data: " + to_json(data, inf_nan_mode="null") + b"\n\n"


class Completion(ABC):
    """A reply with `n` choices for each prompt. A choice that is not streamed is the sum of its deltas."""

    BODY: ClassVar[type[Body]]
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    NO_DELTA: ClassVar[Json]

    def __init__(self, served: Served, body: Body, prompts: list[list[int]], **options: Any) -> None:
        """`options` are more fields of each `Request`."""
        self.body, self._vocabulary, settings = body, served.vocabulary, served.settings
        most = body.max_new_tokens(settings.max_new_tokens)
        request = Request([], most, body.stop, sampling=body.sampling(settings.sampling), **options)
        if request.logprobs is not None:
            context, echoes = served.engine.model.architecture.context, request.prompt_logprobs is not None
            count = sum(min(most, context) + echoes * len(ids) for ids in prompts) * body.n * (request.logprobs + 1)
            if count > MAX_LOGPROBS_IN_A_REPLY:
                raise BitMTPError(
                    f"the reply could hold {count:,} logprobs, and the limit is {MAX_LOGPROBS_IN_A_REPLY:,}"
                )
        seeds = [None if body.seed is None else item_seed(choice, body.seed % 2**64) for choice in range(body.n)]
        self.requests = [served.prepare(request._replace(prompt=ids, seed=seed)) for ids in prompts for seed in seeds]
        self._prompt_tokens, self._logprobs_sent = sum(map(len, prompts)), [0] * len(self.requests)
        self._head = {"id": self.ID_PREFIX + secrets.token_hex(12), "created": int(time.time()), "model": served.name}
        self._has_logprobs = self.is_slow_to_write = request.logprobs is not None

    def whole(self) -> bytes:
        choices = [
            self._as_whole(self._delta(Update(index, request.generation.text, True))) | self._ending(index)
            for index, request in enumerate(self.requests)
        ]
        reply = self._head | {"object": self.OBJECT, "choices": choices, "usage": self._usage()}
        return to_json(reply, inf_nan_mode="null")

    def first_events(self) -> bytes:
        return b""

    def events(self, updates: Sequence[Update]) -> bytes:
        return b"".join(self._chunk(choice) for update in updates for choice in self._choices(update))

    def last_events(self) -> bytes:
        usage = self._chunk(usage=self._usage()) if self.body.stream_options.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    @abstractmethod
    def _delta(self, update: Update) -> Json:
        """What a choice has gained since the last call: its text, in this endpoint's form, and its `logprobs`."""

    def _as_whole(self, delta: Json) -> Json:
        return delta

    def _ending(self, index: int) -> Json:
        return {"index": index, "finish_reason": self.requests[index].generation.finish_reason}

    def _choices(self, update: Update) -> Iterator[Json]:
        nothing = self.NO_DELTA | {"logprobs": None}
        if (delta := self._delta(update)) != nothing:
            yield delta | {"index": update.sequence, "finish_reason": None}
        if update.is_last:
            yield nothing | self._ending(update.sequence)

    def _chunk(self, *choices: Json, usage: Json | None = None) -> bytes:
        return event(self._head | {"object": self.CHUNK_OBJECT, "choices": choices, "usage": usage})

    def _new_logprobs(self, index: int) -> list[TokenLogprobs]:
        new = (self.requests[index].generation.logprobs or [])[self._logprobs_sent[index] :]
        self._logprobs_sent[index] += len(new)
        return new

    def _usage(self) -> Json:
        prompt, completion = self._prompt_tokens, sum(request.generation.decoded for request in self.requests)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class ChatCompletion(Completion):
    BODY, ID_PREFIX, OBJECT, CHUNK_OBJECT = ChatBody, "chatcmpl-", "chat.completion", "chat.completion.chunk"
    NO_DELTA: ClassVar[Json] = {"delta": {}}

    def __init__(self, served: Served, body: ChatBody) -> None:
        prompt = served.engine.encode(body.messages, body.offered_tools, body.thinking)
        logprobs = body.top_logprobs if body.logprobs else None
        super().__init__(served, body, [prompt], stop_in_reasoning=False, logprobs=logprobs)
        self._tools = [tool["function"]["name"] for tool in read_conversation([], body.offered_tools).tools or ()]
        self._sent = [Parts("", "", [])] * body.n

    def first_events(self) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk(opening | {"index": index}) for index in range(self.body.n))

    def _delta(self, update: Update) -> Json:
        index, parse = update.sequence, parse_reply if update.is_last else parse_beginning
        parts = parse(update.text, self.requests[index].generation.starts_in_reasoning, self._tools)
        sent, self._sent[index] = self._sent[index], parts
        delta = {
            "reasoning_content": parts.reasoning[len(sent.reasoning) :],
            "content": parts.content[len(sent.content) :],
            "tool_calls": [  # Mistral's templates take back only ids of nine characters
                {"id": secrets.token_hex(5)[:9], "type": "function", "function": call._asdict()}
                | ({"index": number} if self.body.stream else {})
                for number, call in enumerate(parts.calls)
            ],
        }
        entries = list(map(self._vocabulary.chat_entry, self._new_logprobs(index)))
        return {
            "delta": {key: value for key, value in delta.items() if value},
            "logprobs": {"content": entries} if self._has_logprobs else None,
        }

    def _as_whole(self, delta: Json) -> Json:
        empty = {"role": "assistant", "content": None if "tool_calls" in delta["delta"] else ""}
        return {"message": empty | delta["delta"], "logprobs": delta["logprobs"]}

    def _ending(self, index: int) -> Json:
        ending = super()._ending(index)
        called = self._sent[index].calls and ending["finish_reason"] == "stop"
        return ending | {"finish_reason": "tool_calls"} if called else ending


class TextCompletion(Completion):
    BODY, ID_PREFIX, OBJECT, CHUNK_OBJECT = TextBody, "cmpl-", "text_completion", "text_completion"
    NO_DELTA: ClassVar[Json] = {"text": ""}
    body: TextBody

    def __init__(self, served: Served, body: TextBody) -> None:
        prompts = list(map(served.engine.encode, body.prompt))
        of_prompt = body.logprobs if body.echo else None
        super().__init__(served, body, prompts, logprobs=body.logprobs, prompt_logprobs=of_prompt)
        self.is_slow_to_write |= body.echo
        self._sent: dict[int, int] = {}  # characters after the prompt, for each choice that has begun
        self._offsets = [0] * len(self.requests)  # of the next token in the choice's text

    def _delta(self, update: Update) -> Json:
        index, generation = update.sequence, self.requests[update.sequence].generation
        echoes = self.body.echo and index not in self._sent
        echo, offsets = self._echo(index) if echoes else ("", [])
        text, self._sent[index] = echo + update.text[self._sent.get(index, 0) :], len(update.text)
        if not self._has_logprobs:
            return {"text": text, "logprobs": None}
        first, tokens = self._logprobs_sent[index], self._new_logprobs(index)
        lengths = map(len, generation.pieces[first : first + len(tokens)])
        offsets += accumulate(lengths, initial=self._offsets[index] + len(echo))
        self._offsets[index] = offsets[-1]
        if self.body.echo and update.is_last and generation.eos_logprobs:  # lm-eval drops the last entry unread
            tokens.append(generation.eos_logprobs)
        entries = self._vocabulary.text_entries([*(generation.prompt_logprobs or [] if echoes else []), *tokens])
        if echoes:  # nothing predicts the first token
            opening = self._vocabulary.spell(self.requests[index].prompt[0]), None, None
            entries = {key: [value, *rest] for value, (key, rest) in zip(opening, entries.items(), strict=True)}
        return {"text": text, "logprobs": entries | {"text_offset": offsets[: len(entries["tokens"])]}}

    def _echo(self, index: int) -> tuple[str, list[int]]:
        """A choice's prompt as text, and where each of its tokens starts."""
        given, ids = self.body.prompt[index // self.body.n], self.requests[index].prompt
        pieces = list(self._vocabulary.pieces(ids))
        if isinstance(given, str) and ids[:1] == self._vocabulary.chat.opening and not given.startswith(pieces[0]):
            pieces[0] = ""  # the tokenizer added this BOS
        return given if isinstance(given, str) else "".join(pieces), list(accumulate(map(len, pieces[:-1]), initial=0))
