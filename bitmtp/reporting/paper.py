"""Figures published by Zhang et al. (arXiv 2610.28500), on an H20 at batch 1. Those that we lack are None."""

from pathlib import PurePath
from typing import Any

from bitmtp.reporting.comparison import MEAN

Figures = dict[str, tuple[float | None, int | None]]  # for each task, its score and tok/s
TASKS = ("gsm8k", "math500", "ifeval", "humaneval_plus", "mbpp_plus", MEAN)
CAPABILITY_TASKS = (
    "mmlu", "winogrande", "hellaswag", "arc_challenge", "arc_easy", "boolq", "openbookqa", "piqa", "triviaqa",
    "commonsense_qa", "truthfulqa_mc2",
)  # fmt: skip
ORIGINAL, SFT = "Ternary-Bonsai-1.7B-unpacked", "BitMTP-Bonsai-1.7B-SFT"
D4, D8 = "BitMTP-Bonsai-1.7B-D4", "BitMTP-Bonsai-1.7B-D8"
NONE = (None, None)
MAIN_TABLE: dict[tuple[str, str], list[tuple[float | None, int | None]]] = {
    (ORIGINAL, "ar"): [(64.14, 469), (46.20, 450), (78.78, 466), (41.46, None), NONE, NONE],
    (SFT, "ar"): [(59.67, 473), (41.20, 447), (68.59, None), NONE, NONE, (47.36, 469)],
    (D4, "conf"): [(54.89, 701), (41.80, 837), (64.75, 649), (32.93, 944), (36.51, 847), (46.17, 796)],
    (D4, "spec"): [(57.85, 796), (44.20, 853), (66.43, 715), (32.93, 889), (38.89, 868), (48.06, 824)],
    (D4, "hybrid"): [(57.47, 901), (42.20, 980), (65.35, 791), (32.32, 1078), (38.89, 1010), (47.24, 952)],
    (D8, "conf"): [(54.21, 662), (39.60, 837), (66.19, 593), (34.15, 1011), (35.71, 1041), (45.97, 829)],
    (D8, "spec"): [(57.70, 907), (41.60, 1051), (68.11, 760), (34.76, 1185), (37.30, 1237), (47.89, 1028)],
    (D8, "hybrid"): [(57.47, 920), (43.20, 1113), (68.59, 801), (33.54, 1288), (36.77, 1431), (47.91, 1111)],
    ("BitMTP-Bonsai-4B-SFT", "ar"): [*[NONE] * 5, (63.55, None)],
    ("BitMTP-Bonsai-4B-D8", "hybrid"): [*[NONE] * 5, (63.43, None)],
}
CAPABILITY_MEANS = {ORIGINAL: 51.9, SFT: 50.7, D4: 49.2, D8: 50.0, "bitnet-b1.58-2B-4T": 60.2}


def published(record: dict[str, Any], tasks: set[str]) -> Figures:
    """For one of the paper's checkpoints in one of its modes. A mean is given only over the same tasks."""
    name, mode = PurePath(record["model"]).name, record["mode"]
    if tasks == set(CAPABILITY_TASKS):
        return {MEAN: (CAPABILITY_MEANS[name], None)} if name in CAPABILITY_MEANS else {}
    block_size = record["drafting"]["block_size"] if record["drafting"] else 0
    their_runs = (1,) if record["decode"] == "conf" else (None, block_size * 3 // 4)
    if mode["threshold"] not in (None, 0.9) or mode["min_run"] not in their_runs:
        return {}
    figures = dict(zip(TASKS, MAIN_TABLE.get((name, record["decode"]), []), strict=False))
    wanted = tasks | {MEAN} if tasks == set(TASKS[:-1]) else tasks
    return {task: pair for task, pair in figures.items() if task in wanted and pair != NONE}
