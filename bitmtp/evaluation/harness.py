"""Tasks whose prompts, answer extraction and metrics are lm-eval's."""

import io
import json
import random
from collections.abc import Iterator
from contextlib import redirect_stderr
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import lm_eval.tasks
import numpy as np
from datasets import Dataset, DatasetDict
from lm_eval.api.instance import Instance
from lm_eval.api.metrics import mean
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from pydantic import NonNegativeInt

from bitmtp.errors import BitMTPError, one_line
from bitmtp.evaluation.adapter import read_generation_settings
from bitmtp.evaluation.task import Item, Sample, Scores, Task, local_file, read_records

BUILT_IN = Path(lm_eval.tasks.__file__).parent


class Source(NamedTuple):
    loaded: dict[str, Any]  # lm-eval's tasks and groups
    limit: int | None
    instances: list[Instance]  # the requests that this item answers


class HarnessTask(Task):
    """See configs/task/lm_eval.yaml for the fields."""

    yaml: str | None
    include_path: str | None = None
    files: dict[str, str]
    chat: bool = True
    shots: NonNegativeInt | None
    fewshot_seed: int
    filter: str | None
    metric: str | None

    def overrides(self, data_dir: Path | None) -> dict[str, Any]:
        """What a subclass changes in the task's YAML."""
        return {}

    def items(self, limit: int | None, data_dir: Path | None) -> list[Item]:
        _seed_as_lm_eval_does()
        try:
            loaded = self._load(data_dir)
            items = [item for task in loaded["tasks"].values() for item in self._items_of(task, loaded, limit)]
        except BitMTPError:
            raise
        except Exception as error:  # each format, transport and task has its own
            place = data_dir if data_dir and self.files else "the Hub"
            hint = "; for local files, pass data_dir=FOLDER" if self.files and not data_dir else ""
            cause = one_line(error.__cause__ or error)[:200]
            raise BitMTPError(f"cannot read {self.name} from {place}{hint} ({cause})") from error
        self._headline(loaded)
        return items

    def score(self, items: list[Item], samples: list[Sample]) -> Scores:
        _seed_as_lm_eval_does()
        loaded, limit, _ = items[0].source
        for task in loaded["tasks"].values():
            task.set_config("num_fewshot", 0)  # lm-eval builds the prompts again, and nothing reads them
        with redirect_stderr(io.StringIO()):  # its progress bars
            output = evaluate(_Replay(items, samples), loaded, limit=limit, bootstrap_iters=0)
        metric, filter_name, percent = self._headline(loaded)
        key, results = f"{metric},{filter_name}", output["results"]
        whole = results.get(self.name, {}).get(key)
        if whole is None:  # a set of tasks with no rule of its own
            whole = fmean(results[name][key] for name in loaded["tasks"] if key in results[name])
        values = {
            (name, row["doc_id"]): row.get(metric)
            for name, rows in output["samples"].items()
            for row in rows
            if row["filter"] == filter_name
        }
        firsts = (item.source.instances[0] for item in items)
        of_items = [
            _item_score(values.get((first.task_name, first.doc_id))) if percent else {"score": None} for first in firsts
        ]
        metrics = {
            name: {k: float(v) for k, v in row.items() if "," in k and v != "N/A"} for name, row in results.items()
        }
        return Scores(float(whole) * (100 if percent else 1), of_items, metrics, percent)

    def is_mean(self, aggregation: object) -> bool:
        return aggregation is mean

    def _load(self, data_dir: Path | None) -> dict[str, Any]:
        # Indexing every built-in task takes seconds, which naming the YAML file spares.
        manager = TaskManager(include_path=self.include_path, include_defaults=self.yaml is None)
        if self.yaml is None and self.name not in manager.task_index:
            raise BitMTPError(f"lm-eval has no task named {self.name!r}")
        overrides = self.overrides(data_dir)
        if data_dir is not None and self.files:
            splits = {
                split: Dataset.from_list(read_records(local_file(data_dir, name))) for split, name in self.files.items()
            }
            overrides["custom_dataset"] = lambda **_: DatasetDict(splits)
        if self.yaml is None and not overrides:
            return manager.load(self.name)
        path = BUILT_IN / self.yaml if self.yaml else manager.task_index[self.name].yaml_path
        return manager.load(load_yaml(path, resolve_func=True) | overrides | {"task": self.name})

    def _items_of(self, task: Any, loaded: dict[str, Any], limit: int | None) -> Iterator[Item]:
        if getattr(task, "UNSAFE_CODE", False):
            raise BitMTPError(
                f"{task.task_name} would run generated code unconfined; use task=humaneval_plus or mbpp_plus"
            )
        if getattr(task, "MULTIMODAL", False):
            raise BitMTPError(f"{task.task_name} needs more than text")
        if self.chat and (task.OUTPUT_TYPE != "generate_until" or task.config.gen_prefix):
            raise BitMTPError(f"task.chat is for tasks that ask for a whole reply, which {task.task_name} does not")
        if self.shots is not None:
            task.set_config("num_fewshot", self.shots)
        task.set_fewshot_seed(self.fewshot_seed)
        with redirect_stderr(io.StringIO()):
            # Our own renderer applies the chat template, so that evaluation sees the ids that training saw.
            task.build_all_requests(
                limit=limit,
                apply_chat_template=self.chat,
                fewshot_as_multiturn=self.chat,
                chat_template=(lambda messages, **_: json.dumps(messages)) if self.chat else None,
            )
        for _, group in groupby(task.instances, lambda instance: (instance.doc_id, instance.request_type)):
            first, *_ = instances = list(group)
            item = Item(first.args[0], str(task.doc_to_target(first.doc)), [], document=first.doc)
            if first.request_type != "generate_until":
                yield item._replace(source=Source(loaded, limit, instances), likelihoods=[i.args for i in instances])
                continue
            for instance in instances:
                stop, cap, sampling = read_generation_settings(instance.args[1])
                prompt, source = (
                    json.loads(instance.args[0]) if self.chat else instance.args[0],
                    Source(loaded, limit, [instance]),
                )
                yield from [
                    item._replace(prompt=prompt, stop=stop, source=source, max_new_tokens=cap, sampling=sampling)
                ] * instance.repeats

    def _headline(self, loaded: dict[str, Any]) -> tuple[str, str, bool]:
        """The metric and filter that make the score, and whether it is a share."""
        task = next(iter(loaded["tasks"].values()))
        metrics, filters = task.aggregation(), [f.name for f in getattr(task, "_filters", [])] or ["none"]
        metric, filter_name = self.metric or next(iter(metrics)), self.filter or filters[0]
        if metric not in metrics or filter_name not in filters:
            raise BitMTPError(f"{self.name} has the metrics {', '.join(metrics)} and the filters {', '.join(filters)}")
        return metric, filter_name, self.is_mean(metrics[metric])


class _Replay(LM):
    """Answers lm-eval's requests from saved samples, so that scoring needs no model."""

    def __init__(self, items: list[Item], samples: list[Sample]) -> None:
        super().__init__()
        self._answers: dict[tuple[Any, ...], list[Any]] = {}
        for item, sample in zip(items, samples, strict=True):
            answers = sample["likelihoods"] if item.likelihoods else [sample["text"]]
            for instance, answer in zip(item.source.instances, answers, strict=True):
                self._answers.setdefault(self._key(instance), []).append(answer)

    @staticmethod
    def _key(instance: Instance) -> tuple[Any, ...]:
        return instance.task_name, instance.doc_id, instance.request_type

    def _replay(self, requests: list[Instance]) -> list[Any]:
        return [self._answers[self._key(request)].pop(0) for request in requests]

    generate_until = loglikelihood = loglikelihood_rolling = _replay


def _item_score(value: Any) -> dict[str, Any]:
    """IFEval marks each instruction of an item, and weighs instructions alike."""
    if isinstance(value, list):
        return {"score": fmean(value), "weight": len(value)}
    return {"score": None if value is None else float(value)}


def _seed_as_lm_eval_does() -> None:
    random.seed(0)
    np.random.seed(1234)
