"""Putting a task's items to the engine."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from bitmtp.engine.engine import Engine, Request
from bitmtp.engine.modes import Mode
from bitmtp.engine.output import cut_at_stop
from bitmtp.engine.sampling import GREEDY, Sampling
from bitmtp.errors import BitMTPError
from bitmtp.evaluation.batches import generate_all
from bitmtp.evaluation.task import Item, Sample, Task

WARM_UP_TOKENS = 4


class Answerer:
    """Making one checks every prompt, so that a task that cannot finish does not start."""

    def __init__(
        self,
        engine: Engine,
        mode: Mode,
        task: Task,
        items: list[Item],
        batch_size: int,
        sampling: Sampling = GREEDY,
        seed: int = 0,
    ) -> None:
        self.engine, self.mode, self.task, self.items = engine, mode, task, items
        self.batch_size, self.sampling, self.seed = batch_size, sampling, seed
        self.cut_prompts = 0
        self._asked: dict[int, tuple[Request, Sampling]] = {}
        for index, item in enumerate(items):
            try:
                if item.likelihoods:
                    self._check_lengths(item)
                else:
                    self._asked[index] = self._request(item)
            except BitMTPError as error:
                raise BitMTPError(f"item {index} of {task.name}: {error}") from error
        # A short untimed request of each kind compiles what the timings should leave out.
        for kind, request in {kind: request for request, kind in self._asked.values()}.items():
            list(engine.as_completed([request._replace(max_new_tokens=WARM_UP_TOKENS)], mode, kind))

    def answer(self, indices: list[int]) -> Iterator[Sample]:
        """Unscored samples, as they finish."""
        asked = {index: self._asked[index] for index in indices if index in self._asked}
        for index, out in generate_all(self.engine, asked, self.mode, self.batch_size, self.seed):
            yield self._sample(index, **vars(out) | {"text": cut_at_stop(out.text, self.items[index].stop)})
        if others := [index for index in indices if index not in asked]:
            from bitmtp.evaluation.adapter import BitMTPLM  # lm-eval takes seconds to import

            model = BitMTPLM(self.engine)
            for index in others:
                requests = [SimpleNamespace(args=texts) for texts in self.items[index].likelihoods]
                ask = model.loglikelihood if len(requests[0].args) == 2 else model.loglikelihood_rolling
                yield self._sample(index, likelihoods=ask(requests, disable_tqdm=True))

    def _sample(self, index: int, **answer: Any) -> Sample:
        return {"index": index, "prompt": self.items[index].prompt, "reference": self.items[index].reference, **answer}

    def _request(self, item: Item) -> tuple[Request, Sampling]:
        task, chat, prompt = self.task, self.engine.chat, item.prompt
        ids = chat.encode(prompt) if isinstance(prompt, str) else chat.encode_prompt(prompt)
        if task.cut_prompts_to and len(ids) > task.cut_prompts_to:
            ids = ids[:1] + ids[1 - task.cut_prompts_to :]
            self.cut_prompts += 1
        cap, stop = task.max_new_tokens or item.max_new_tokens, None if task.late_stop else item.stop
        sampling = self.sampling if self.sampling.temperature else item.sampling
        return Request(self.engine.encode(ids), cap, stop), sampling

    def _check_lengths(self, item: Item) -> None:
        """Whole texts are read in windows. No token is shorter than a byte, which spares tokenising most pairs."""
        for texts in item.likelihoods:
            if len(texts) == 2 and len("".join(texts).encode()) >= self.engine.model.architecture.context:
                self.engine.encode("".join(texts))
