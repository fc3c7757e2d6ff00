"""The two halves of an evaluation, which may run on different machines."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from bitmtp.errors import BitMTPError
from bitmtp.evaluation.results import (
    CONDITIONS,
    RESULTS,
    SCORING_VERSION,
    append_samples,
    installed_versions,
    is_lossy,
    is_outdated,
    metric_name,
    read_record,
    read_samples,
    why_partial,
    write_samples,
)
from bitmtp.evaluation.speed import count_capped, measure_speed
from bitmtp.evaluation.task import Item, Task, hash_items
from bitmtp.files import write_json

if TYPE_CHECKING:
    from bitmtp.evaluation.answers import Answerer


def generate(answerer: "Answerer", folder: Path) -> None:
    """Answer the items that the folder has no sample for."""
    done, count = read_samples(folder), len(answerer.items)
    write_samples(folder, done)  # without any unfinished line
    missing = sorted(set(range(count)) - {sample["index"] for sample in done})
    label = f"{answerer.task.name}, {answerer.mode.name}"
    samples = tqdm(answerer.answer(missing), label, count, leave=False, initial=len(done), mininterval=1)
    # A collection that walked every loaded library would stall some sample's timing for a quarter of a second.
    gc.collect()
    gc.freeze()
    try:
        append_samples(folder, samples)
    finally:
        gc.unfreeze()


def score(task: Task, items: list[Item], folder: Path) -> dict[str, Any]:
    conditions, samples = read_record(folder / CONDITIONS), read_samples(folder)
    if hash_items(items) != conditions["data_hash"]:
        raise BitMTPError(f"{folder} was generated from other {task.name} data than is given here")
    if len(samples) != len(items):
        raise BitMTPError(f"{folder} has {len(samples)} of {len(items)} samples; repeat its command to finish it")
    scores = task.score(items, samples)
    write_samples(folder, [sample | added for sample, added in zip(samples, scores.of_items, strict=True)])
    figures = {
        "score": scores.score,
        "percent": scores.percent,
        "lenient_score": scores.lenient_score,
        "partial": why_partial(conditions) or None,
        "capped": count_capped(samples),
        **measure_speed(samples),
        "metrics": scores.metrics,
        "scoring_version": SCORING_VERSION,
        "scored_with": installed_versions(),
    }
    write_json(folder / RESULTS, conditions | figures)
    return conditions | figures


def summary(results: dict[str, Any], folder: Path) -> str:
    lossy = " (lossy)" if is_lossy(results) else ""
    metric, value = metric_name(results), results["score"]
    scored = f"{metric} {value:.4f}" if metric else f"score {value:.1f}"
    line = f"{results['task']}, {results['decode']}{lossy}: {scored} on {results['n']} items"
    if partial := why_partial(results):
        line += f" (partial: {partial})"
    if results.get("lenient_score") is not None:
        line += f", {results['lenient_score']:.1f} marked leniently"
    if results["tokens"]:
        batch = f" at batch {results['batch_size']}" if results["batch_size"] > 1 else ""
        line += f", {results['tokens_per_second']:,.0f} tok/s{batch}, {results['tokens_per_pass']:.2f} tokens a pass"
    if results.get("looping"):
        line += f", {results['looping']} of the replies looping"
    if results.get("capped"):
        line += f", {results['capped']} of the replies cut by the cap"
    if is_outdated(results):
        line += ", with an earlier version's prompts or scoring"
    return f"{line}. Results are in {folder}"
