"""Throughput and acceptance, from samples."""

from collections import Counter
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from bitmtp.engine.output import Commit, loops
from bitmtp.evaluation.task import Sample


def measure_speed(samples: list[Sample]) -> dict[str, Any]:
    """Speed over all replies, and again without those that loop, since loops are easy to draft."""
    generated = [sample for sample in samples if "decoded" in sample]
    others = [sample for sample in generated if not loops(sample["token_ids"])]
    return _figures(generated) | {"looping": len(generated) - len(others), "without_loops": _figures(others)}


def count_capped(samples: list[Sample]) -> int:
    """The number of replies that `max_new_tokens` or the model's context cut short."""
    return sum(sample.get("finish_reason") == "length" for sample in samples)


def _figures(generated: list[Sample]) -> dict[str, Any]:
    if not generated:
        return {"tokens": 0, "tokens_per_second": None, "tokens_per_pass": None}
    tokens, passes, decoding, prefilling = (
        sum(sample[key] for sample in generated) for key in ("decoded", "passes", "decode_seconds", "prefill_seconds")
    )
    return {
        "tokens": tokens,
        "tokens_per_second": tokens / decoding,
        "tokens_per_pass": tokens / passes,
        "end_to_end_tokens_per_second": tokens / (prefilling + decoding),
        "seconds_to_first_token": median(sample["first_token_seconds"] for sample in generated),
        "acceptance": _acceptance([[Commit(*commit) for commit in sample["commits"]] for sample in generated]),
    }


def _acceptance(generations: list[list[Commit]]) -> dict[str, Any]:
    commits = [commit for generation in generations for commit in generation]
    histogram = Counter(commit.accepted + commit.trusted for commit in commits)
    verified = Counter(commit.accepted for commit in commits if commit.offered)
    positions = range(1, max(commit.offered for commit in commits) + 1)
    first_drafts: dict[bool, list[bool]] = {False: [], True: []}
    for generation in generations:
        for before, commit in pairwise(generation):
            if commit.offered:
                first_drafts[before.accepted < before.offered].append(commit.accepted > 0)
    fresh, after_rejection = (fmean(hits) if hits else None for hits in first_drafts.values())
    return {
        "histogram": [histogram[drafts] for drafts in range(max(histogram) + 1)],
        "by_position": [
            sum(n for accepted, n in verified.items() if accepted >= at) / verified.total() for at in positions
        ],
        "fresh": fresh,
        "after_rejection": after_rejection,
    }
