"""Evaluating every model of a training sweep, and what the results record of its training."""

import shutil
from pathlib import Path

import pytest

from bitmtp.evaluation.results import VERSION_3_LACKS
from bitmtp.files import read_json, write_json
from tests.helpers import edit_json, files_under

SMALL = ["limit=2", "max_new_tokens=2", "logger=csv"]


def evaluated(folder):
    records = [read_json(path) for path in sorted(Path(folder).glob("*/results.json"))]
    return [(record["model"], record["decode"]) for record in records]


def copy_run(run, folder, **changes):
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("resume.ckpt"))
    edit_json(Path(folder, "run.json"), **changes)


def test_a_folder_of_runs_is_swept_and_a_repeat_adds_those_that_have_finished_since(command, run):
    for job in (2, 3, 10):
        copy_run(run, f"é (a)/{job}", finished=job != 3)
    Path("é (a)/1.failed").write_text("no data\n")
    sweep = ["decode=ar,spec", "model.path=é (a)", *SMALL, "out=e"]  # no -m
    assert "has not finished: é (a)/1, é (a)/3\n" in command("evaluate", *sweep)
    first, before = [(f"é (a)/{job}", decode) for job in (2, 10) for decode in ("ar", "spec")], files_under("e/3")
    assert evaluated("e") == first

    edit_json(Path("é (a)/3/run.json"), finished=True)
    assert command("evaluate", *sweep).count("had already finished") == 4
    assert evaluated("e") == [*first, ("é (a)/3", "ar"), ("é (a)/3", "spec")] and files_under("e/3") == before


def test_a_folder_without_a_finished_run_is_refused(command, run):
    copy_run(run, "train/0", finished=False)
    with pytest.raises(SystemExit, match="train holds no finished training run"):
        command("evaluate", "model.path=train", "out=e")
    assert not Path("e").exists()


def test_results_name_the_training_and_its_starting_model_but_no_text_for_a_users_class(command, run, drafter_run):
    settings = read_json(drafter_run / "run.json")["settings"] | {"callbacks": {"chat": {"key": "hush", "every": 5}}}
    copy_run(drafter_run, "train/0", settings=settings)
    command("evaluate", "-m", f"model.path={run},train", "decode=auto", *SMALL, "out=e")
    start, tuned = (read_json(Path(f"e/{job}/results.json")) for job in (0, 1))
    assert tuned["training"]["start_hash"] == start["model_hash"] != tuned["model_hash"]
    assert [(one["has_drafter"], one["decode"]) for one in (start, tuned)] == [(False, "fused"), (True, "tree")]
    recorded = tuned["training"]["settings"]
    assert (recorded["objective.drafter.layers"], recorded["callbacks.chat.every"]) == (2, 5)
    assert "hush" not in Path("e/1/results.json").read_text()


def test_a_sweep_of_format_1_with_an_evaluation_of_format_3_resumes(command, run):
    sweep = ["-m", f"model.path={run}", "decode=ar,spec", *SMALL]
    command("evaluate", *sweep, "out=e")
    Path("e/1/results.json").unlink()
    write_json(Path("e/sweep.json"), {"format_version": 1, "command": ["eval", *sweep[1:]], "newest_model": None})
    for path in map(Path, ("e/0/results.json", "e/1/evaluation.json")):
        older = {key: value for key, value in read_json(path).items() if key not in VERSION_3_LACKS}
        write_json(path, older | {"format_version": 3})
    samples = Path("e/1/samples.jsonl").read_text()
    assert "Job 0 had already finished" in command("evaluate", *sweep, "out=e")
    assert len(evaluated("e")) == 2 and Path("e/1/samples.jsonl").read_text() == samples
