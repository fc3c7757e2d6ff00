"""The sweeps under experiments/, at small sizes. Their commands are collected from the scripts, and run here."""

import csv
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from bitmtp import Engine
from bitmtp.files import read_jsonl
from tests.checkpoints import bonsai
from tests.evaluation.stand_ins import write_jsonl, write_tasks
from tests.helpers import ROOT, questions, quick, write_records

SMALL = ["limit=1", "max_new_tokens=3", "logger=csv"]
MODULES = {"bitmtp-train": "train", "bitmtp-eval": "evaluate", "bitmtp-export": "export", "bitmtp-report": "report"}


def commands_of(script, *arguments, before=(), **variables):
    """Spares starting Python for each."""
    Path("bin").mkdir(exist_ok=True)
    for program, module in MODULES.items():
        Path("bin", program).write_text(f'#!/bin/sh\necho {module} "$@"\n')
        Path("bin", program).chmod(0o755)
    environment = os.environ | variables | {"PATH": f"bin:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(
        [ROOT / f"experiments/{script}.sh", *before, "out", *arguments], env=environment, text=True
    )
    return [line.split() for line in printed.splitlines() if line.split()[0] in MODULES.values()]


def reported_rows(command, commands):
    for words in commands:
        command(*words, *["--no-wandb"] * (words[0] == "report"))
    with next(Path("out").rglob("table.csv")).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("script", "extra", "count"),
    [
        ("threshold", [], 15),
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


def test_the_true_size(command):
    train, export, sweep, report = commands_of("true_size", "model=tiny", "trainer.max_steps=1", "data.limit=40")
    rows = reported_rows(command, [train, export, sweep + SMALL, report])
    assert [row["model"] for row in rows] == ["out/packed (D8)"] * 5


def test_real_text_trains_on_nothing_like_a_test_item_and_runs_the_five_tasks(command):
    data = write_tasks()
    tested = read_jsonl(data / "math500.jsonl")[0]["problem"]
    write_records(data / "gsm8k_test.jsonl", 2)
    problems = [tested.upper(), *(f"What is {n} squared?" for n in range(9))]
    write_jsonl(data / "math_train.jsonl", [{"problem": text, "solution": "Easy."} for text in problems])
    write_jsonl(data / "gpteacher_codegen.json", [{"instruction": "Greet.", "input": "", "response": "Hello."}])
    programs = [{"text": "Do it.", "code": f"def {name}(): ...", "test_list": ["assert 1"]} for name in ("add", "own")]
    write_jsonl(data / "mbpp_train_no_plus.jsonl", programs)

    small = "model=tiny", "trainer.max_steps=1", "trainer.batch_size=2", "logger=csv"
    for words in commands_of("real_text", *small, before=[data]):
        command(*(word.replace("regenerate=512", "regenerate=2") for word in words))
    kept = "".join(path.read_text() for path in Path("out/data").iterdir())
    assert "def own" in kept and "8 squared" in kept and "Question: " in kept
    assert not any(text in kept for text in ("def add", tested.upper(), questions(1)[0][0]["content"]))

    options = "objective.regenerate=2", *small[1:], "data.limit=4"
    train, sweep, report = commands_of("drafter", *options, before=[data], MODEL="out/packed", SAMPLED="3")
    prompts = Path("out/prompts.jsonl").read_text()
    assert "8 squared" in prompts and "Write a function to" in prompts and tested.upper() not in prompts
    command(*train)
    command(*sweep, *SMALL, "task=math500", "out=drafted")
    table = command(report[0], "drafted", "--no-wandb")
    assert "lookup" in table and "tree" in table

    sweeps = commands_of("five_tasks", "model.path=out/packed", *SMALL, "task=math500", f"data_dir={data}")
    assert len(reported_rows(command, sweeps)) == 5 and len(list(Path("out").rglob("table.csv"))) == 2


def test_the_block_sizes(command):
    options = {"TRAIN": "trainer.max_steps=1 data.limit=40 logger=csv"}
    command(*commands_of("block_size", *SMALL, **options)[0])
    rows = reported_rows(command, commands_of("block_size", *SMALL, **options)[1:])
    assert [row["model"].rpartition(" ")[2] for row in rows[::4]] == ["(D2)", "(D4)", "(D8)", "(D16)"]


def test_the_two_stages(command):
    for words in commands_of("two_stages", "model=tiny", "trainer.max_steps=1", "data.limit=40", "logger=csv"):
        command(*words)
    assert [Engine.from_pretrained(f"out/{stage}").model.block_size for stage in ("sft", "mtp")] == [1, 8]
    assert len(commands_of("two_stages")) == 1  # repeated, it passes over the first


def test_the_curves_of_a_run_are_plotted(run, monkeypatch, capsys):
    tuned = quick(f"model.path={run}", "trainer.max_steps=1", "data.validation=0.1", "out=run")
    printed_by(monkeypatch, capsys, "plot_validation", tuned, "out")
    with Path("out/validation.csv").open() as file:
        first, last = csv.DictReader(file)
    assert (first["start_agreement"], last["step"]) == ("1", "1") and "original" in Path(
        "out/validation.svg"
    ).read_text()


def test_the_training_benchmark(monkeypatch, capsys):
    lines = printed_by(monkeypatch, capsys, "training_speed", "model=tiny", "data.max_length=64")
    assert [line.split(": ")[1].split(",")[0] for line in lines[1::2]] == ["plain QAT", "mtp", "sft", "distill"]


def test_a_model_is_as_close_to_itself_as_can_be(run, monkeypatch, capsys):
    lines = printed_by(monkeypatch, capsys, "compare_drafters", run, run, "--data", write_records(count=3))
    _, spec, fused, _, ended, divergence, agreement, _ = lines[-1].replace("|", " ").split()
    assert 1 < float(spec) < float(fused) and (ended, divergence, agreement) == ("3/3", "0.000", "100.0%")


def printed_by(monkeypatch, capsys, script, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_path(str(ROOT / f"experiments/{script}.py"), run_name="__main__")
    return capsys.readouterr().out.splitlines()
