"""The engine as an lm-eval model."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, Self

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from pydantic import NonNegativeInt
from tqdm import tqdm

from bitmtp.engine.engine import Engine
from bitmtp.engine.modes import Mode
from bitmtp.engine.request import Request
from bitmtp.engine.sampling import GREEDY, Sampling, item_seed
from bitmtp.engine.settings import DType
from bitmtp.models.settings import WeightsKind
from bitmtp.schema import Schema, checked


def read_generation_settings(settings: dict[str, Any]) -> tuple[list[str], int, Sampling]:
    """The stop strings, token limit and sampling settings in a task's `generation_kwargs`."""
    given = normalize_gen_kwargs(settings)
    chosen = {key: given[key] for key in Sampling.model_fields if (given.get(key) or 0) > 0}
    sampling = checked(Sampling, **{"temperature": 1.0} | chosen) if given["do_sample"] else GREEDY
    return [stop for stop in given["until"] if stop], given["max_gen_toks"], sampling


class ModelArguments(Schema):
    """The arguments accepted in lm-eval's `--model_args`. Most go to `Engine.from_pretrained`."""

    pretrained: str
    decode: str | None = None
    seed: NonNegativeInt = 0
    revision: str | None = None
    weights: WeightsKind = "auto"
    int8_activations: bool | None = None
    thinking: bool | None = None
    dtype: DType | None = None
    cache_gb: float | None = None
    trust_remote_code: bool = False  # ignored: lm-eval adds it for data sets, and we never run a model's code


class BitMTPLM(TemplateLM):
    """A model for `lm_eval.simple_evaluate`. Unlike `HFLM`, it refuses an overlong prompt instead of truncating it."""

    def __init__(
        self, engine: Engine, decode: str | Mode | None = None, batch_size: int | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        self.engine, self.decode, self.batch_size, self.seed = engine, decode, batch_size, seed
        self.tokenizer = engine.chat.tokenizer

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> Self:
        """Called by lm-eval's CLI. At its defaults (cuda:0, batch size 1), the engine chooses those itself."""
        given, flags = checked(ModelArguments, **arg_dict), additional_config or {}
        device, size = flags.get("device"), str(flags.get("batch_size"))
        options = given.model_dump(exclude={"pretrained", "decode", "seed", "trust_remote_code"})
        engine = Engine.from_pretrained(given.pretrained, None if device == "cuda:0" else device, **options)
        return cls(engine, given.decode, int(size) if size.isdigit() and size != "1" else None, given.seed)

    @property
    def eot_token_id(self) -> int:
        return self.engine.chat.eos_ids[0]

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        """lm-eval caches rendered prompts under this name, and a path does not identify a template."""
        return "{chat_template_hash:.16}-{thinking}".format(**self.engine.chat.conditions())

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        ids = self.engine.chat.encode(string)
        return ids[len(self.engine.chat.opening) :] if add_special_tokens is False else ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.engine.chat.render(chat_history, continue_last=not add_generation_prompt)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        asked = []
        for index, (prompt, settings) in enumerate(request.args for request in requests):
            stop, cap, sampling = read_generation_settings(settings)
            asked.append(Request(prompt, cap, stop, item_seed(self.seed, index), sampling))
        finishing = self.engine.as_completed(asked, self.decode, self.batch_size)
        replies = dict(iter(tqdm(finishing, "Generating", len(asked), leave=False, disable=disable_tqdm)))
        return [replies[index].text for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[tuple[list[int], list[int]]]:
            ids, context = self.tok_encode(text), self.engine.model.architecture.context
            return list(map(make_disjoint_window, get_rolling_token_windows(ids, self.prefix_token_id, context, 1)))

        texts = [windows(*request.args) for request in requests]
        found = iter(self.engine.likelihoods(list(chain(*texts)), progress=not disable_tqdm))
        return [sum(value for value, _ in islice(found, len(text))) for text in texts]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **kwargs: Any
    ) -> list[tuple[float, bool]]:
        return self.engine.likelihoods([request[1:] for request in requests], progress=not disable_tqdm)
