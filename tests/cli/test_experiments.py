"""The sweeps under experiments/, at small sizes. Their commands are collected from the scripts, and run here."""

import csv
import os
import subprocess
from pathlib import Path

import pytest

from tests.checkpoints import bonsai
from tests.evaluation.stand_ins import write_tasks
from tests.helpers import ROOT

SMALL = ["limit=1", "max_new_tokens=3", "logger=csv"]
MODULES = {"bitmtp-train": "train", "bitmtp-eval": "evaluate", "bitmtp-report": "report"}


def commands_of(script, *arguments, **variables):
    """Spares starting Python for each."""
    Path("bin").mkdir(exist_ok=True)
    for program, module in MODULES.items():
        Path("bin", program).write_text(f'#!/bin/sh\necho {module} "$@"\n')
        Path("bin", program).chmod(0o755)
    environment = os.environ | variables | {"PATH": f"bin:{os.environ['PATH']}"}
    printed = subprocess.check_output(
        [ROOT / f"experiments/{script}.sh", "out", *arguments], env=environment, text=True
    )
    return [line.split() for line in printed.splitlines()]


def reported_rows(command, commands):
    for words in commands:
        command(*words, *["--no-wandb"] * (words[0] == "report"))
    with next(Path("out").rglob("table.csv")).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("script", "extra", "count"),
    [
        ("threshold", [], 14),
        ("runtime_ablation", [], 15),
        ("row_budget", [], 12),
        ("agreement", [], 6),
        ("capability_table", ["model=base", "task=embedded"], 1),  # its own tasks come from the Hub
    ],
)
def test_a_sweep_has_a_row_for_each_setting(command, run, script, extra, count):
    rows = reported_rows(command, commands_of(script, f"model.path={run}", *SMALL, *extra))
    assert len({row["decode"] for row in rows}) == count
    assert all(row["speed-ups divide by"] for row in rows)


def test_the_main_table(command, run, sandbox, tmp_path):
    bonsai(tmp_path / "release")
    options = [*SMALL, f"data_dir={write_tasks()}", "task=math500,mbpp_plus"]
    rows = reported_rows(command, commands_of("main_table", *options, PLAIN="release", DRAFTING=str(run)))
    assert [row["model"].rpartition(" ")[2] for row in rows] == ["(original)"] + ["(D8)"] * 5
    assert all(row["mean speed-up"] for row in rows)


def test_the_block_sizes(command):
    options = {"TRAIN": "trainer.max_steps=1 logger=csv"}
    command(*commands_of("block_size", *SMALL, **options)[0])
    rows = reported_rows(command, commands_of("block_size", *SMALL, **options)[1:])
    assert [row["model"].rpartition(" ")[2] for row in rows[::4]] == ["(D2)", "(D4)", "(D8)", "(D16)"]
