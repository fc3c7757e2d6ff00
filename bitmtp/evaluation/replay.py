"""Scoring saved samples with lm-eval, by playing them back to it as if they came from a model."""

import io
from contextlib import redirect_stderr
from statistics import fmean
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate

from bitmtp.evaluation.task import Item, Sample, Scores, answer_of


class ItemOrigin(NamedTuple):
    """The lm-eval objects that an item came from."""

    loaded: dict[str, Any]  # the tasks and groups that lm-eval loaded
    limit: int | None
    instances: list[Instance]  # the requests that the item answers


class MainMetric(NamedTuple):
    """The lm-eval metric that is reported as the task's score."""

    task: str
    metric: str
    filter: str
    is_mean: bool


def replay(items: list[Item], samples: list[Sample], main_metric: MainMetric) -> Scores:
    loaded, limit, _ = items[0].source
    for task in loaded["tasks"].values():
        task.set_config("num_fewshot", 0)  # lm-eval builds the prompts again, and nothing reads them
    with redirect_stderr(io.StringIO()):  # hides lm-eval's progress bars
        output = evaluate(_ReplayLM(items, samples), loaded, limit=limit, bootstrap_iters=0)
    metrics = {
        name: {key: float(value) for key, value in row.items() if "," in key and value != "N/A"}
        for name, row in output["results"].items()
    }
    key = f"{main_metric.metric},{main_metric.filter}"
    # A tag, or a group without a rule for this metric, takes the mean of its tasks.
    parts = [main_metric.task] if key in metrics.get(main_metric.task, {}) else loaded["tasks"]
    score = fmean(metrics[name][key] for name in parts if key in metrics[name])
    if not (main_metric.is_mean and 0 <= score <= 1):
        return Scores(score, [{"score": None} for _ in items], metrics, percent=False)

    marks = {
        (name, row["doc_id"]): row.get(main_metric.metric)
        for name, rows in output["samples"].items()
        for row in rows
        if row["filter"] == main_metric.filter
    }
    firsts = (item.source.instances[0] for item in items)
    return Scores(100 * score, [_item_score(marks.get((one.task_name, one.doc_id))) for one in firsts], metrics)


class _ReplayLM(LM):
    def __init__(self, items: list[Item], samples: list[Sample]) -> None:
        super().__init__()
        self._answers: dict[tuple[Any, ...], list[Any]] = {}
        for item, sample in zip(items, samples, strict=True):
            answers = sample["likelihoods"] if item.likelihoods else [answer_of(sample)]
            self._answers.setdefault(_key(item.source.instances[0]), []).extend(answers)

    def _play(self, requests: list[Instance]) -> list[Any]:
        return [self._answers[_key(request)].pop(0) for request in requests]

    generate_until = loglikelihood = loglikelihood_rolling = _play


def _key(instance: Instance) -> tuple[Any, ...]:
    return instance.task_name, instance.doc_id, instance.request_type


def _item_score(mark: Any) -> dict[str, Any]:
    """An item's score. IFEval scores each instruction, so there an item is weighted by its number of instructions."""
    if isinstance(mark, list):
        return {"score": fmean(mark), "weight": len(mark)}
    return {"score": None if mark is None else float(mark)}
