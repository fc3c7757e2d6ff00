"""Tokens and their log-probabilities, as each of OpenAI's endpoints writes them."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from bitmtp.engine.output import Detokenizer, TokenLogprobs
from bitmtp.models.chat import Chat


class Vocabulary:
    def __init__(self, chat: Chat) -> None:
        self.chat, self.spell = chat, cache(chat.spell)

    def chat_entry(self, token: TokenLogprobs) -> dict[str, Any]:
        def described(id_: int, logprob: float) -> dict[str, Any]:
            return {"token": self.spell(id_), "logprob": logprob, "bytes": tuple(self.chat.token_bytes(id_))}

        return described(token.token_id, token.logprob) | {"top_logprobs": [described(*top) for top in token.top]}

    def text_entries(self, tokens: Sequence[TokenLogprobs]) -> dict[str, list[Any]]:
        """As at OpenAI, the top tokens include the chosen one. Of two that are spelt alike, the better counts."""
        tops: list[dict[str, float]] = [{} for _ in tokens]
        for top, token in zip(tops, tokens, strict=True):
            for id_, logprob in [*token.top, (token.token_id, token.logprob)]:
                top.setdefault(self.spell(id_), logprob)
        return {
            "tokens": [self.spell(token.token_id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": tops,
        }

    def pieces(self, ids: Sequence[int]) -> Iterator[str]:
        """The text that each token of a prompt completes, with special tokens spelt out."""
        detokenizer = Detokenizer(self.chat, continuing=False)
        for count, id_ in enumerate(ids, 1):
            special = self.chat.special_tokens.get(id_, "")
            yield detokenizer.step(id_) + (detokenizer.flush() if special or count == len(ids) else "") + special
