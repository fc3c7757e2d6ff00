"""Running a task's items through the engine."""

from collections.abc import Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

from bitmtp.engine.engine import Engine
from bitmtp.engine.modes import Mode
from bitmtp.engine.output import cut_at_stop
from bitmtp.engine.request import Request
from bitmtp.engine.sampling import GREEDY, Sampling, item_seed
from bitmtp.errors import BitMTPError
from bitmtp.evaluation.task import Item, Sample, Task

# These default to batch 1, at which the paper reports speed. Other tasks are only scored, so they use large batches.
TIMED_TASKS = ("embedded", "gsm8k", "math500", "humaneval_plus", "mbpp_plus", "ifeval")
LIKELIHOOD_BATCH = {"cuda": 512, "cpu": 16}  # enough items to fill the engine's passes, but few enough to save often


class Answerer:
    """The constructor checks every prompt, so that a task that cannot finish does not start."""

    def __init__(
        self,
        engine: Engine,
        decode: str | Mode | None,
        task: Task,
        items: list[Item],
        batch_size: int | None,
        sampling: Sampling = GREEDY,
        seed: int = 0,
    ) -> None:
        self.engine, self.task, self.items, self.sampling, self.seed = engine, task, items, sampling, seed
        self.batch_size = batch_size or (1 if task.name in TIMED_TASKS else engine.batch_size(decode))
        self.mode = engine.mode(decode, self.batch_size)
        self.cut_prompts = 0
        self._asked: dict[int, Request] = {}
        for index, item in enumerate(items):
            try:
                if item.likelihoods:
                    self._check_lengths(item)
                else:
                    self._asked[index] = self._request(index, item)
            except BitMTPError as error:
                raise BitMTPError(f"item {index} of {task.name}: {error}") from error
        engine.as_completed(list(self._asked.values()), self.mode, self.batch_size)  # only validates, unless read

    def answer(self, indices: list[int]) -> Iterator[Sample]:
        """Yields unscored samples as they finish."""
        asked = [index for index in indices if index in self._asked]
        for at, out in self.engine.as_completed([self._asked[index] for index in asked], self.mode, self.batch_size):
            text = out.text.removesuffix(out.answer) + cut_at_stop(out.answer, self.items[asked[at]].stop)
            stored = {name: value for name, value in vars(out).items() if not name.endswith("logprobs")}
            yield self._sample(asked[at], **stored | {"text": text})
        others = (index for index in indices if index not in self._asked)
        while some := list(islice(others, LIKELIHOOD_BATCH[self.engine.device.type])):
            yield from self._likelihoods(some)

    def _likelihoods(self, indices: list[int]) -> Iterator[Sample]:
        from bitmtp.evaluation.adapter import BitMTPLM  # lm-eval takes seconds to import

        model = BitMTPLM(self.engine)
        requests = [SimpleNamespace(args=texts) for index in indices for texts in self.items[index].likelihoods]
        pairs = iter(model.loglikelihood([r for r in requests if len(r.args) == 2], disable_tqdm=True))
        whole_texts = iter(model.loglikelihood_rolling([r for r in requests if len(r.args) == 1], disable_tqdm=True))
        for index in indices:
            found = [next(pairs if len(texts) == 2 else whole_texts) for texts in self.items[index].likelihoods]
            yield self._sample(index, likelihoods=found)

    def _sample(self, index: int, **answer: Any) -> Sample:
        return {"index": index, "prompt": self.items[index].prompt, "reference": self.items[index].reference, **answer}

    def _request(self, index: int, item: Item) -> Request:
        task, chat, prompt = self.task, self.engine.chat, item.prompt
        ids = chat.encode(prompt) if isinstance(prompt, str) else chat.encode_prompt(prompt)
        if task.cut_prompts_to and len(ids) > task.cut_prompts_to:
            ids = ids[:1] + ids[1 - task.cut_prompts_to :]
            self.cut_prompts += 1
        cap, stop = task.max_new_tokens or item.max_new_tokens, None if task.late_stop else item.stop
        sampling = self.sampling if self.sampling.temperature else item.sampling
        return Request(
            self.engine.encode(ids), cap, stop, item_seed(self.seed, index), sampling, stop_in_reasoning=False
        )

    def _check_lengths(self, item: Item) -> None:
        """Checks that each pair fits the context. A token is at least one byte, so short pairs need no tokenising."""
        for texts in item.likelihoods:
            if len(texts) == 2 and len("".join(texts).encode()) >= self.engine.model.architecture.context:
                self.engine.encode("".join(texts))
