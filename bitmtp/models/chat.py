"""Text and conversations to token ids, in the same way for training, evaluation and generation."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from bitmtp.errors import BitMTPError, one_line
from bitmtp.models.messages import (
    END_THINK,
    THINK,
    Conversation,
    Message,
    Tool,
    Unusable,
    read_conversation,
)
from bitmtp.models.template import ChatTemplate

THINKING_KEY = "bitmtp_thinking"  # in tokenizer_config.json
TURN_END, MASK = "<|im_end|>", "<|mask|>"
SPECIAL = (TURN_END, "<|im_start|>", MASK)
# Preferred as the mask: ours, then the BitMTP authors' choice for Bonsai, then free ones of BitNet and SmolLM2.
KNOWN_SPARES = (MASK, "<|vision_pad|>", "<|reserved_special_token_0|>", "<empty_output>")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Put inside a special token that a user typed, so that the tokenizer misses it; its normaliser then takes it out again.
# Plain letters pass unchanged through a template's filters.
ESCAPE = "qzxjescapedvkqz"
CACHED_TURNS = 1024
BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # byte-level BPE's alphabet


class Reply(NamedTuple):
    prompt_ids: list[int]  # what generation would give the model
    ids: list[int]  # through the end-of-turn token
    lost_reasoning: bool  # the prompt or the template leaves no room for it


class Chat:
    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, eos_ids: Sequence[int] = (), thinking: bool | None = None
    ) -> None:
        """Without `thinking`, the model thinks as it was trained to, or else as its template has it."""
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer)
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos_ids = tuple(id_ for id_ in dict.fromkeys([*eos_ids, tokenizer.eos_token_id]) if id_ is not None)
        if thinking is not None:
            tokenizer.init_kwargs[THINKING_KEY] = thinking  # so that it is saved with the tokenizer
        self.thinking: bool | None = tokenizer.init_kwargs.get(THINKING_KEY)
        # What the tokenizer puts before any text: BOS, or nothing.
        self.opening = [id_ for id_ in self.backend.encode("").ids[:1] if id_ == tokenizer.bos_token_id]
        self.whole_pieces: dict[int, str] = {}  # the text of tokens seen so far that need no neighbour's bytes
        self._index_special_tokens()

    @classmethod
    def load(cls, folder: Path, eos_ids: Sequence[int], thinking: bool | None = None) -> "Chat":
        if not (folder / "tokenizer.json").is_file():
            raise BitMTPError(f"{folder} has no tokenizer.json")
        try:
            return cls(PreTrainedTokenizerFast.from_pretrained(folder), eos_ids, thinking)
        except Exception as error:  # the Rust library raises plain Exception
            raise BitMTPError(f"cannot read the tokenizer in {folder}: {one_line(error)}") from error

    @classmethod
    def learn(cls, texts: Iterable[str], vocabulary: int, thinking: bool | None = None) -> "Chat":
        """A byte-level BPE tokenizer, which takes any text, for a model that starts from nothing."""
        if vocabulary < 256 + len(SPECIAL):
            raise BitMTPError(f"vocab_size {vocabulary} has no room for every byte and {len(SPECIAL)} special tokens")
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocabulary,
            special_tokens=list(SPECIAL),
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=TURN_END, chat_template=CHATML)
        return cls(tokenizer, thinking=thinking)

    def conditions(self) -> dict[str, Any]:
        """What decides a prompt's text, besides its messages."""
        return {
            "chat_template_hash": hashlib.sha256(str(self.tokenizer.chat_template).encode()).hexdigest(),
            "thinking": self.thinking,
            "date": self.template.date and self.template.date.isoformat(),
        }

    def fingerprint(self) -> list[object]:
        """All that decides a conversation's ids."""
        return [self.backend.to_str(), self.conditions(), self.tokenizer.special_tokens_map, self.eos_ids]

    def spare_token(self) -> int:
        """The id of a special token that conversations do not use. If there is none, the vocabulary gains one."""
        in_use = [*self.eos_ids, self.tokenizer.bos_token_id]
        unused = [
            token.content
            for id_, token in sorted(self.backend.get_added_tokens_decoder().items(), reverse=True)
            if token.special and id_ not in in_use and token.content not in str(self.tokenizer.chat_template)
        ]
        for token in (*KNOWN_SPARES, *unused):
            if (id_ := self.backend.token_to_id(token)) is not None:
                return id_
        self.tokenizer.add_tokens([MASK], special_tokens=True)
        self._index_special_tokens()
        return self.spare_token()

    def encode(self, text: str) -> list[int]:
        """A raw prompt, in which special tokens count as such."""
        return self._opened(self._ids(text))

    def encode_prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, thinking: bool | None = None
    ) -> list[int]:
        """A conversation, ready for the assistant's next reply."""
        return self.encode(self.render(messages, tools, thinking))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        thinking: bool | None = None,
        continue_last: bool = False,
    ) -> str:
        """The prompt as text for `encode`."""
        conversation = self.template.adapted(self.escaped(read_conversation(messages, tools)))
        thinking = self.thinking if thinking is None else thinking
        if continue_last:
            return self.template.render(conversation, thinking, continue_final_message=True)
        return self.template.prompt(conversation, thinking)

    def encode_replies(self, conversation: Conversation) -> Iterator[Reply]:
        """Each reply that has weight, from the last to the first."""
        messages, tools = self.template.adapted(self.escaped(conversation))
        for index, message in reversed(list(enumerate(messages))):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            history = Conversation(messages[:index], tools)
            prompt = self.template.prompt(history, self.thinking)
            text, lost_reasoning = self.template.reply(history, prompt, message, self.thinking)
            text = "".join(self._turn_ends.split(text, maxsplit=1)[:2])
            before, both = self._ids_by_turn(prompt), self._ids_by_turn(prompt + text)
            # A token may span the boundary, as with BitNet's "Assistant: ". The model cannot take back its prompt.
            ids = both[len(before) :] if both[: len(before)] == before else self._continuing_ids(text)
            ends = [ids.index(id_) for id_ in self.eos_ids if id_ in ids]
            if not ends:
                raise Unusable("where the chat template does not end the reply with an EOS token")
            yield Reply(self._opened(before), ids[: min(ends) + 1], lost_reasoning)

    def escaped(self, value: Any) -> Any:
        """With every special token in its strings marked as text for `encode`."""
        if isinstance(value, str):
            return self._escape_points.sub(lambda first: first[0] + ESCAPE, value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, Conversation):  # a role is ours, and may itself be a special token
            messages = [self.escaped(message) | {"role": message["role"]} for message in value.messages]
            return Conversation(messages, self.escaped(value.tools))
        return list(map(self.escaped, value)) if isinstance(value, list | tuple) else value

    def decode(self, ids: Sequence[int], continuing: bool = False, special: bool = False) -> str:
        """`special` keeps special tokens. SentencePiece drops a first space, unless the text is `continuing`."""
        before, its_text = self._letter if continuing else ([], "")
        shown = [id_ for id_ in ids if special or id_ not in self.special_tokens]
        return self.backend.decode(before + shown, skip_special_tokens=False)[len(its_text) :]

    def spell(self, id_: int) -> str:
        """A token as log-probabilities name it. Part of a character is written as OpenAI does: `bytes:\\xe2\\x80`."""
        bytes_ = self.token_bytes(id_)
        try:
            return bytes_.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in bytes_)

    @cached_property
    def fallback_ids(self) -> frozenset[int]:
        """SentencePiece's tokens for single bytes."""
        ids = (self.backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        return frozenset(id_ for id_ in ids if id_ is not None)

    def _token_bytes(self, id_: int, continuing: bool = True) -> bytes:
        """A token's text as UTF-8. It may begin or end inside a character."""
        text = self.decode([id_], continuing, special=True)
        token = self.backend.id_to_token(id_) or ""  # an embedding may have rows beyond the tokenizer's
        if "\N{REPLACEMENT CHARACTER}" not in text or "\N{REPLACEMENT CHARACTER}" in token:
            return text.encode()
        if id_ in self.fallback_ids:
            return bytes.fromhex(token[3:5])
        return bytes(BYTE_OF_LETTER[letter] for letter in token)

    def _index_special_tokens(self) -> None:
        added = self.backend.get_added_tokens_decoder()
        # Think tags count as text, so that reasoning can be told from the answer.
        self.special_tokens = {
            id_: token.content
            for id_, token in added.items()
            if (token.special or id_ in self.eos_ids) and token.content not in (THINK, END_THINK)
        }
        firsts = (f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in self.special_tokens.values())
        self._escape_points = re.compile(_any_of(firsts))
        ends = [added[id_] for id_ in self.eos_ids if id_ in added]
        always_matched = (re.escape(end.content) for end in ends if not end.normalized and not end.single_word)
        self._turn_ends = re.compile(f"({_any_of(always_matched)})")
        self._turn_ids = lru_cache(CACHED_TURNS)(self._ids)
        self.token_bytes = cache(self._token_bytes)
        vars(self).pop("_unescaping", None)

    @cached_property
    def _unescaping(self) -> Tokenizer:
        """A copy, since `backend` is saved with models."""
        described = json.loads(self.backend.to_str())
        for token in described["added_tokens"]:
            token["normalized"] &= token["id"] not in self.special_tokens
        copy = Tokenizer.from_str(json.dumps(described))
        copy.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE, ""), *filter(None, [copy.normalizer])])
        return copy

    @cached_property
    def _letter(self) -> tuple[list[int], str]:
        ids = self._ids("a")
        return ids, self.backend.decode(ids)

    def _ids(self, text: str) -> list[int]:
        try:
            return (self._unescaping if ESCAPE in text else self.backend).encode(text, add_special_tokens=False).ids
        except TypeError:  # how the tokenizer refuses half of a surrogate pair
            raise Unusable("with broken Unicode") from None

    def _ids_by_turn(self, text: str) -> list[int]:
        """Equal to `_ids`, since no token spans an end of turn. A chat's prompts share most of their turns."""
        parts = self._turn_ends.split(text)
        ids = list(self._turn_ids("".join(parts[:2])))
        for index in range(1, len(parts), 2):
            if turn := "".join(parts[index + 1 : index + 3]):
                ids += self._turn_ids(parts[index] + turn)[1:]
        return ids

    def _continuing_ids(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text. A NUL, which merges with nothing, takes that space."""
        nul = self._ids("\0")
        return self._ids("\0" + text)[len(nul) :] if len(nul) > 1 else self._ids(text)

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(patterns) or "(?!)"
