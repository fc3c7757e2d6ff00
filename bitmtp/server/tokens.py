"""Tokens and their log-probabilities, as each of OpenAI's endpoints writes them."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from bitmtp.engine.output import Detokenizer, TokenLogprobs
from bitmtp.models.chat import BYTE_TOKEN, Chat

BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # byte-level BPE's alphabet


class Vocabulary:
    def __init__(self, chat: Chat) -> None:
        self.chat, self.spell = chat, cache(self._spell)

    def chat_entry(self, token: TokenLogprobs) -> dict[str, Any]:
        def described(id_: int, logprob: float) -> dict[str, Any]:
            text, bytes_ = self.spell(id_)
            return {"token": text, "logprob": logprob, "bytes": bytes_}

        return described(token.token_id, token.logprob) | {"top_logprobs": [described(*top) for top in token.top]}

    def text_entries(self, tokens: Sequence[TokenLogprobs]) -> dict[str, list[Any]]:
        """As at OpenAI, the top tokens include the chosen one. Of two that are spelt alike, the better counts."""
        tops: list[dict[str, float]] = [{} for _ in tokens]
        for top, token in zip(tops, tokens, strict=True):
            for id_, logprob in [*token.top, (token.token_id, token.logprob)]:
                top.setdefault(self.spell(id_)[0], logprob)
        return {
            "tokens": [self.spell(token.token_id)[0] for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": tops,
        }

    def pieces(self, ids: Sequence[int]) -> Iterator[str]:
        """The text that each token of a prompt completes, with special tokens spelt out."""
        detokenizer = Detokenizer(self.chat, continuing=False)
        for count, id_ in enumerate(ids, 1):
            special = self.chat.special_tokens.get(id_, "")
            yield detokenizer.step(id_) + (detokenizer.flush() if special or count == len(ids) else "") + special

    def _spell(self, id_: int) -> tuple[str, tuple[int, ...]]:
        """A token's text and bytes. Part of a character is written as OpenAI does, as in `bytes:\\xe2\\x80`."""
        text = self.chat.decode([id_], continuing=True, special=True)
        token = self.chat.backend.id_to_token(id_) or ""  # an embedding may have rows beyond the tokenizer's
        if "\N{REPLACEMENT CHARACTER}" not in text or "\N{REPLACEMENT CHARACTER}" in token:
            return text, tuple(text.encode())
        bytes_ = [int(token[1:-1], 16)] if BYTE_TOKEN.fullmatch(token) else [BYTE_OF_LETTER[letter] for letter in token]
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in bytes_), tuple(bytes_)
