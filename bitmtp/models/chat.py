"""Text and conversations to token ids, in the same way for training, evaluation and generation."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from bitmtp.errors import BitMTPError, one_line

Message = dict[str, Any]

TURN_END, MASK = "<|im_end|>", "<|mask|>"
SPECIAL = (TURN_END, "<|im_start|>", MASK)
# Preferred as the mask: ours, then the BitMTP authors' choice for Bonsai, then free ones of BitNet and SmolLM2.
KNOWN_SPARES = (MASK, "<|vision_pad|>", "<|reserved_special_token_0|>", "<empty_output>")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STAND_IN = {"role": "assistant", "content": "\U0010fffd"}  # a private-use character, in no real reply


class Chat:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, eos_ids: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos_ids = tuple(id_ for id_ in dict.fromkeys([*eos_ids, tokenizer.eos_token_id]) if id_ is not None)
        self._end_of_turn = "|".join(
            rf"\s*{re.escape(eos)}" for eos in map(self.backend.id_to_token, self.eos_ids) if eos
        )
        # What the tokenizer puts before any text: BOS, or nothing.
        self.opening = [id_ for id_ in self.backend.encode("").ids[:1] if id_ == tokenizer.bos_token_id]

    @classmethod
    def load(cls, folder: Path, eos_ids: Sequence[int]) -> "Chat":
        if not (folder / "tokenizer.json").is_file():
            raise BitMTPError(f"{folder} has no tokenizer.json")
        try:
            return cls(PreTrainedTokenizerFast.from_pretrained(folder), eos_ids)
        except Exception as error:  # the Rust library raises plain Exception
            raise BitMTPError(f"cannot read the tokenizer in {folder}: {one_line(error)}") from error

    @classmethod
    def learn(cls, texts: Iterable[str], vocabulary: int) -> "Chat":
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
        return cls(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=TURN_END, chat_template=CHATML))

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self.backend.get_vocab()))

    def fingerprint(self) -> list[object]:
        """All that decides a conversation's ids."""
        return [self.backend.to_str(), self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self.eos_ids]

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
        return self.spare_token()

    def encode(self, text: str) -> list[int]:
        return self._opened(self._ids(text))

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids)

    def encode_prompt(self, messages: Sequence[Message]) -> list[int]:
        """A conversation, ready for the assistant's next reply."""
        return self.encode_conversation(messages, await_reply=True)[0]

    def encode_conversation(
        self, messages: Sequence[Message], await_reply: bool = False, tools: list[dict[str, Any]] | None = None
    ) -> tuple[list[int], list[bool]]:
        """Token ids, and which of them are a reply or its end-of-turn token.

        Replies are tokenised apart from their headers, as they are when the model generates them.
        A message with `weight` 0 is not counted as a reply.
        """
        text = self._render(messages, await_reply, tools)
        ids: list[int] = []
        in_reply: list[bool] = []
        done = 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                other = self._render([*messages[:index], STAND_IN, *messages[index + 1 :]], await_reply, tools)
                start, end = self._reply_span(text, other)
                header, reply = self._ids(text[done:start]), self._ids(text[start:end])
                ids += header + reply
                in_reply += [False] * len(header) + [message.get("weight") != 0] * len(reply)
                done = end
        rest = self._ids(text[done:])
        opened = self._opened(ids + rest)
        return opened, [False] * (len(opened) - len(ids) - len(rest)) + in_reply + [False] * len(rest)

    def _reply_span(self, text: str, text_with_stand_in: str) -> tuple[int, int]:
        """Where a reply and its end-of-turn lie. Comparing renderings works for any template."""
        start = len(commonprefix([text, text_with_stand_in]))
        after = commonprefix([text[start:][::-1], text_with_stand_in[start:][::-1]])[::-1]
        end_of_turn = re.match(self._end_of_turn, after)
        return start, len(text) - len(after) + (end_of_turn.end() if end_of_turn else 0)

    def _render(self, messages: Sequence[Message], await_reply: bool, tools: list[dict[str, Any]] | None) -> str:
        if not self.tokenizer.chat_template:
            raise BitMTPError("this model's tokenizer has no chat template")
        if not all(isinstance(message, dict) and "role" in message for message in messages):
            raise BitMTPError("a chat message is a mapping with a role and content")
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), tools, tokenize=False, add_generation_prompt=await_reply
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BitMTPError(f"the chat template refuses these messages: {one_line(error)}") from error

    def _ids(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids
