"""The engine as an lm-eval model."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from bitmtp.engine.engine import Engine, Request
from bitmtp.engine.modes import Mode
from bitmtp.engine.sampling import GREEDY, Sampling
from bitmtp.evaluation.batches import generate_all
from bitmtp.schema import checked


def read_generation_settings(settings: dict[str, Any]) -> tuple[list[str], int, Sampling]:
    """The stop strings, the cap and the sampling that a task's `generation_kwargs` ask for."""
    given = normalize_gen_kwargs(settings)
    chosen = {key: given[key] for key in Sampling.model_fields if (given.get(key) or 0) > 0}
    sampling = checked(Sampling, **{"temperature": 1.0} | chosen) if given["do_sample"] else GREEDY
    return [stop for stop in given["until"] if stop], given["max_gen_toks"], sampling


class BitMTPLM(TemplateLM):
    """For `lm_eval.simple_evaluate`. Unlike `HFLM`, it refuses a prompt that is too long, and never cuts one."""

    def __init__(self, engine: Engine, decode: str | Mode | None = None, batch_size: int = 1, seed: int = 0) -> None:
        super().__init__()
        self.engine, self.decode, self.batch_size, self.seed = engine, decode, batch_size, seed
        self.tokenizer = engine.chat.tokenizer

    @property
    def eot_token_id(self) -> int:
        return self.engine.chat.eos_ids[0]

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        ids = self.engine.chat.encode(string)
        return ids[len(self.engine.chat.opening) :] if add_special_tokens is False else ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        asked = {}
        for index, (prompt, settings) in enumerate(request.args for request in requests):
            stop, cap, sampling = read_generation_settings(settings)
            asked[index] = Request(prompt, cap, stop), sampling
        replies = dict(generate_all(self.engine, asked, self.decode, self.batch_size, self.seed))
        return [replies[index].text for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def whole(text: str) -> float:
            windows = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.engine.model.architecture.context, context_len=1
            )
            pairs = [(None, context, continuation) for context, continuation in map(make_disjoint_window, windows)]
            return sum(value for value, _ in self._loglikelihood_tokens(pairs))

        return [whole(*request.args) for request in requests]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        # Continuations that differ only in their last token, as one-letter answers do, share a forward pass.
        sharing: dict[tuple[tuple[int, ...], int], list[int]] = {}
        for index, (_, context, continuation) in enumerate(requests):
            sharing.setdefault((tuple(context + continuation)[:-1], len(continuation)), []).append(index)
        results: dict[int, tuple[float, bool]] = {}
        for (inputs, count), indices in sharing.items():
            targets = [requests[index][2] for index in indices]
            found = self.engine.likelihoods(inputs, targets) if count else [(0.0, True)] * len(indices)
            results.update(zip(indices, found, strict=True))
        return [results[index] for index in range(len(requests))]
