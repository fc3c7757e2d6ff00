"""Tasks whose prompts, answer extraction and metrics are lm-eval's."""

import io
import json
import random
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import Any

import lm_eval.tasks
import numpy as np
from datasets import Dataset, DatasetDict
from lm_eval.api.instance import Instance
from lm_eval.api.metrics import mean
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from pydantic import NonNegativeInt

from bitmtp.errors import BitMTPError, briefly
from bitmtp.evaluation.adapter import read_generation_settings
from bitmtp.evaluation.replay import ItemOrigin, MainMetric, replay
from bitmtp.evaluation.task import Item, Sample, Scores, Task, local_file, one_or_all, read_records

BUILT_IN = Path(lm_eval.tasks.__file__).parent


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
        """The entries that a subclass overrides in the task's YAML."""
        return {}

    def items(self, limit: int | None, data_dir: Path | None) -> list[Item]:
        _seed_as_lm_eval_does()
        try:
            with redirect_stdout(io.StringIO()):  # IFEval prints "Downloaded" even when its download fails
                loaded = self._load(data_dir)
            items = [item for task in loaded["tasks"].values() for item in self._items_of(task, loaded, limit)]
        except BitMTPError:
            raise
        except (ImportError, AssertionError) as error:  # how tasks report a missing package
            raise BitMTPError(f"cannot load {self.name}: {briefly(error)}") from error
        except Exception as error:  # readers, downloaders and tasks share no exception class
            place = data_dir if data_dir and self.files else "the Hub"
            hint = "; for local files, pass data_dir=FOLDER" if self.files and not data_dir else ""
            cause = briefly(error.__cause__ or error)
            raise BitMTPError(f"cannot read {self.name} from {place}{hint} ({cause})") from error
        self._main_metric(loaded)  # a wrong metric should fail now
        return items

    @property
    def file_names(self) -> list[str]:
        return list(self.files.values())

    def resolved(self, items: list[Item]) -> dict[str, Any]:
        loaded = items[0].source.loaded
        main_metric = self._main_metric(loaded)
        shots = [task.config.num_fewshot or 0 for task in loaded["tasks"].values()]
        chosen = {"shots": one_or_all(shots), "metric": main_metric.metric, "filter": main_metric.filter}
        return super().resolved(items) | chosen

    def score(self, items: list[Item], samples: list[Sample]) -> Scores:
        _seed_as_lm_eval_does()
        return replay(items, samples, self._main_metric(items[0].source.loaded))

    def is_mean(self, aggregation: object) -> bool:
        return aggregation is mean

    def _load(self, data_dir: Path | None) -> dict[str, Any]:
        # Indexing all built-in tasks takes seconds, so skip it when the YAML file is known.
        manager = TaskManager(include_path=self.include_path, include_defaults=self.yaml is None)
        if self.yaml is None and self.name not in manager.task_index:
            raise BitMTPError(f"lm-eval has no task named {self.name!r}")
        if self.yaml is None and (stated := manager.task_index[self.name].cfg):
            _refuse_unconfined(self.name, stated.get("unsafe_code"))  # even loading such a task can run Hub code
        overrides = self.overrides(data_dir)
        if data_dir is not None and self.files:
            paths = {split: local_file(data_dir, name) for split, name in self.files.items()}
            splits = {split: Dataset.from_list(read_records(path)) for split, path in paths.items()}
            overrides["custom_dataset"] = lambda **_: DatasetDict(splits)
        if self.yaml is None and not overrides:
            return manager.load(self.name)
        path = BUILT_IN / self.yaml if self.yaml else manager.task_index[self.name].yaml_path
        return manager.load(load_yaml(path, resolve_func=True) | overrides | {"task": self.name})

    def _items_of(self, task: Any, loaded: dict[str, Any], limit: int | None) -> Iterator[Item]:
        _refuse_unconfined(task.task_name, getattr(task, "UNSAFE_CODE", False))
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
        for _, of_document in groupby(task.instances, lambda instance: instance.doc_id):
            asked = self._requests_of(task, of_document, loaded, limit)
            yield from (item._replace(repeat=repeat) for repeat, item in enumerate(asked))

    def _requests_of(
        self, task: Any, of_document: Iterator[Instance], loaded: dict[str, Any], limit: int | None
    ) -> Iterator[Item]:
        for _, group in groupby(of_document, lambda instance: instance.request_type):
            first, *_ = instances = list(group)
            item = Item(first.args[0], str(task.doc_to_target(first.doc)), [], document=first.doc)
            if first.request_type != "generate_until":
                yield item._replace(
                    source=ItemOrigin(loaded, limit, instances), likelihoods=[i.args for i in instances]
                )
                continue
            for instance in instances:
                stop, cap, sampling = read_generation_settings(instance.args[1])
                prompt = json.loads(instance.args[0]) if self.chat else instance.args[0]
                item = item._replace(prompt=prompt, stop=stop, max_new_tokens=cap, sampling=sampling)
                yield from [item._replace(source=ItemOrigin(loaded, limit, [instance]))] * instance.repeats

    def _main_metric(self, loaded: dict[str, Any]) -> MainMetric:
        task = next(iter(loaded["tasks"].values()))
        metrics, filters = task.aggregation(), [f.name for f in getattr(task, "_filters", [])] or ["none"]
        metric, filter_name = self.metric or next(iter(metrics)), self.filter or filters[0]
        if metric not in metrics or filter_name not in filters:
            raise BitMTPError(f"{self.name} has the metrics {', '.join(metrics)} and the filters {', '.join(filters)}")
        return MainMetric(self.name, metric, filter_name, self.is_mean(metrics[metric]))


def _refuse_unconfined(name: str, flagged: bool | None) -> None:
    if flagged or "robustness_math" in name:  # these pass replies to SymPy's `eval`, but are not flagged
        raise BitMTPError(f"{name} would run generated code unconfined; use task=humaneval_plus or mbpp_plus")


def _seed_as_lm_eval_does() -> None:
    random.seed(0)
    np.random.seed(1234)
