"""An evaluation's life: interrupted, resumed, scored apart, swept."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bitmtp import Engine
from bitmtp.evaluation.results import read_samples
from bitmtp.files import locked
from tests.checkpoints import bonsai
from tests.evaluation.stand_ins import write_tasks
from tests.helpers import ROOT, files_under, task, train


@pytest.fixture
def evaluate(command, run):
    return lambda *arguments: command("evaluate", *arguments, f"model.path={run}", "logger=csv")


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def outputs(folder):
    return [(sample["index"], sample["token_ids"], sample.get("score")) for sample in read_samples(Path(folder))]


def wandb_runs(folder):
    return sorted(str(path.parents[2]) for path in Path(folder).rglob("offline-run-*/run-*.wandb"))


def test_a_killed_run_resumes_without_redoing_or_repeating_any_item(command, evaluate, run):
    options = ["decode=ar", "temperature=0.8", "limit=40"]
    path = Path("e/samples.jsonl")
    with subprocess.Popen(
        [sys.executable, ROOT / "eval.py", f"model.path={run}", "logger=csv", *options, "out=e"]
    ) as job:
        while job.poll() is None and not (path.exists() and path.read_text().count("\n") >= 3):
            time.sleep(0.01)
        job.kill()
    early = read_samples(Path("e"))
    assert 3 <= len(early) < 40
    with path.open("a") as file:
        file.write('{"index": 39, "tex')

    before = files_under("e")
    with pytest.raises(SystemExit, match="another sampling"):
        evaluate(*options, "seed=1", "out=e")
    with pytest.raises(SystemExit, match="repeat its command"):
        command("score", "e")
    with locked(Path("e")), pytest.raises(SystemExit, match="another process"):
        evaluate(*options, "out=e")
    assert files_under("e").get(path) == before[path]

    evaluate(*options, "out=e")
    evaluate(*options, "batch_size=7", "out=whole")
    assert outputs("e") == outputs("whole") and len(path.read_text().splitlines()) == 40
    assert [sample["decode_seconds"] for sample in read_samples(Path("e"))[: len(early)]] == [
        s["decode_seconds"] for s in early
    ]
    assert results("e")["tokens"] == results("whole")["tokens"]
    with pytest.raises(SystemExit, match="finished evaluation"):
        evaluate(*options, "out=e")


def test_a_run_does_not_resume_on_other_weights(command):
    for steps in (1, 2):
        shutil.copytree(train(f"trainer.max_steps={steps}", f"out=run{steps}") / "model", f"model{steps}")
    options = ["model.path=model1", "limit=1", "max_new_tokens=2", "score=false", "logger=csv", "out=e"]
    command("evaluate", *options)
    shutil.copytree("model2", "model1", dirs_exist_ok=True)
    with pytest.raises(SystemExit, match="another weights_hash"):
        command("evaluate", *options)


def test_results_count_what_was_emitted(evaluate):
    evaluate("decode=hybrid", "decode.threshold=0.6", "limit=10", "out=e")
    found, samples = results("e"), read_samples(Path("e"))
    histogram = found["acceptance"]["histogram"]
    assert sum(histogram) == sum(sample["passes"] for sample in samples)
    drafts = sum(count * passes for count, passes in enumerate(histogram))
    assert 0 <= drafts + sum(histogram) - found["tokens"] <= 10  # a last pass may end before its own token
    assert 0 < found["end_to_end_tokens_per_second"] < found["tokens_per_second"]
    assert all("".join(sample["pieces"]) == sample["text"] for sample in samples)
    assert all(sample["first_token_seconds"] > sample["prefill_seconds"] for sample in samples)


def test_without_a_sandbox_generations_are_kept_and_scored_elsewhere(evaluate, command, sandbox, monkeypatch):
    options = ["task=humaneval_plus", f"data_dir={write_tasks()}", "max_new_tokens=4", "out=e"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"kept in e, .* run bitmtp-score"):
        patch.setattr(shutil, "which", lambda name: None)
        evaluate(*options)
    assert len(outputs("e")) == 2 and not Path("e/results.json").exists()
    assert "not scored yet" in command("report", "e", "--no-wandb")

    shutil.move("e", "moved")
    other = write_tasks("other") / "HumanEvalPlus-v0.1.10.jsonl"
    other.write_text(other.read_text().replace("-5", "-6"))
    with pytest.raises(SystemExit, match="other humaneval_plus data"):
        command("score", "moved", "--data-dir", "other")
    assert "score 0.0 on 2 items" in command("score", "moved", "--data-dir", "data")
    assert results("moved")["tokens"] == 8


def test_what_would_stop_a_run_stops_it_before_it_starts(command, evaluate, monkeypatch, tmp_path):
    folder = write_tasks()
    bonsai(tmp_path / "short")
    with pytest.raises(SystemExit, match=r"item 0 of gsm8k: the prompt has .* context of 512"):
        command("evaluate", "model.path=short", "task=gsm8k", "task.shots=6", "data_dir=data", "out=e")
    task("ifeval").items(None, folder)
    monkeypatch.setattr("nltk.sent_tokenize", lambda text: {}[text])  # a KeyError is NLTK's kind of LookupError
    with pytest.raises(SystemExit, match="punkt_tab"):
        evaluate("task=ifeval", "data_dir=data", "out=e")
    assert not Path("e").exists()


def test_the_authors_quirks_cut_prompts_and_stop_late(evaluate, run):
    options = [
        "task=humaneval_plus",
        f"data_dir={write_tasks()}",
        "score=false",
        "limit=1",
        "max_new_tokens=12",
        "task.stop=[' ']",
    ]
    printed = evaluate(*options, "experiment=authors_quirks", "task.cut_prompts_to=9", "out=e")
    [sample], engine = read_samples(Path("e")), Engine.from_pretrained(run)
    ids = engine.encode(sample["prompt"])
    whole = engine.generate(ids[:1] + ids[-8:], max_new_tokens=12)
    assert "1 of 1 prompts are cut" in printed and " " in whole.text
    assert (sample["token_ids"], sample["text"]) == (whole.token_ids, whole.text.partition(" ")[0])


def test_a_sweep_of_the_five_tasks_ends_in_a_report(evaluate, command, sandbox):
    tasks = "task=gsm8k,math500,ifeval,humaneval_plus,mbpp_plus"
    evaluate("-m", "decode=ar,fused", tasks, f"data_dir={write_tasks()}", "limit=2", "max_new_tokens=6", "out=sweep")
    printed = command("report", "sweep", "--no-wandb")
    [mean] = [line for line in printed.splitlines() if line.startswith("| mean") and "fused" in line]
    assert "10/10" in mean and "x (" in mean


def test_each_job_has_its_own_offline_run_with_its_true_status(command, run, monkeypatch, capsys):
    from wandb.sdk.wandb_run import Run

    statuses, finish = [], Run._finish
    monkeypatch.setattr(
        Run, "_finish", lambda self, exit_code=None, **k: statuses.append(exit_code) or finish(self, exit_code, **k)
    )
    monkeypatch.setattr(shutil, "which", lambda name: None)  # so that the second job fails
    with pytest.raises(SystemExit, match="job 1: the generations are kept"):
        command(
            "evaluate",
            "-m",
            f"model.path={run}",
            "task=embedded,mbpp_plus",
            f"data_dir={write_tasks()}",
            "limit=1",
            "out=sweep",
        )
    assert wandb_runs("sweep") == ["sweep/0", "sweep/1"] and statuses == [0, 1]
    assert "Traceback" not in capsys.readouterr().err


def test_a_sweep_run_again_keeps_its_model_and_does_only_what_is_left(command):
    command("train", "-m", "objective=sft,mtp", "trainer.max_steps=1", "out=training")
    assert wandb_runs("training") == ["training/0", "training/1"]
    sweep = ["-m", "decode=ar,spec", "limit=1", "max_new_tokens=2", "logger=csv", "out=sweep"]
    command("evaluate", *sweep)
    first = files_under("sweep/0")
    shutil.rmtree("sweep/1")
    train("trainer.max_steps=1", "out=newer")
    assert "Job 0 had already finished" in command("evaluate", *sweep)
    assert files_under("sweep/0") == first and results("sweep/1")["model"].endswith("training/1/model")
    with pytest.raises(SystemExit, match="another sweep"):
        command("evaluate", *sweep, "seed=3")


def test_a_sweep_that_failed_can_be_mended(evaluate):
    def sweep(*options):
        return evaluate("-m", "limit=1", "max_new_tokens=2", "out=sweep", *options)

    with pytest.raises(SystemExit, match="job 0, 1: decode=conf is greedy only"):
        sweep("decode=conf", "temperature=1,2")
    sweep("task=embedded")
    assert results("sweep/0")["n"] == 1 and not list(Path("sweep").glob("*.failed"))
    assert "already finished" in sweep("task=embedded", "data_dir=here")
    with pytest.raises(SystemExit, match="another sweep"):
        sweep("task=embedded", "data_dir=there")


def test_submitit_runs_a_sweep_and_reports_its_failures(evaluate):
    with pytest.raises(SystemExit, match="job 1: decode=hybrid is greedy only"):
        evaluate("-m", "hydra/launcher=submitit_local", "decode=spec,hybrid", "temperature=1", "limit=1", "out=sweep")
    assert results("sweep/0")["n"] == 1
