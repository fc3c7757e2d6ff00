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
from tests.evaluation.stand_ins import write_jsonl, write_tasks
from tests.helpers import ROOT, edit_json, files_under, task, train

NO_SANDBOX = "bitmtp.evaluation.sandbox.CONFINING_PACKAGES", ["absent"]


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
        run = train(f"trainer.max_steps={steps}", "data.limit=40", f"out=run{steps}")
        shutil.copytree(run / "model", f"model{steps}")
    options = ["model.path=model1", "limit=1", "max_new_tokens=2", "score=false", "logger=csv", "out=e"]
    command("evaluate", *options)
    shutil.copytree("model2", "model1", dirs_exist_ok=True)
    with pytest.raises(SystemExit, match="another weights_hash"):
        command("evaluate", *options)


def test_a_repeated_sweep_does_not_pass_over_stale_results(command, run):
    shutil.copytree(run / "model", "m")
    sweep = ["-m", "model.path=m", "decode=ar", "limit=1", "max_new_tokens=2", "logger=csv", "out=sweep"]
    command("evaluate", *sweep)
    before, weights = files_under("sweep/0"), Path("m/model.safetensors")
    changes = {
        "config_hash": lambda: edit_json(Path("m/config.json"), rms_norm_eps=0.1),
        "weights_hash": lambda: weights.write_bytes(weights.read_bytes()[:-4] + bytes(4)),
    }
    for key, change in changes.items():
        change()
        with pytest.raises(SystemExit, match=f"job 0: .* another {key}"):
            command("evaluate", *sweep)
    assert files_under("sweep/0") == before


def test_an_evaluation_begun_in_format_2_is_scored_but_not_resumed(evaluate, command):
    shutil.copytree(ROOT / "tests/reporting/format_2", "e", ignore=shutil.ignore_patterns("results.json"))
    before = files_under("e")
    with pytest.raises(SystemExit, match="another version of BitMTP, whose prompts or scoring differ"):
        evaluate("decode=ar", "limit=2", "max_new_tokens=4", "out=e")
    assert before.items() <= files_under("e").items()
    assert "an earlier version's prompts" in command("score", "e")
    assert (results("e")["prompt_version"], results("e")["scoring_version"]) == (1, 2)


def test_results_say_what_ran(evaluate, command):
    printed = evaluate("task=math500", f"data_dir={write_tasks()}", "max_new_tokens=2", "device=cpu", "out=e")
    assert "(partial: 2 items where the task has 500)" in printed and "2 of the replies cut by the cap" in printed
    found = results("e")
    assert (found["altered_files"], found["capped"], found["sampling"]) == (["math500.jsonl"], 2, None)
    assert found["resolved"] == {"max_new_tokens": 2, "shots": 0, "metric": "exact_match", "filter": "none"}
    assert found["requested"]["runtime"]["graphs"] and not found["runtime"]["graphs"]


def test_a_task_that_samples_records_its_own_settings_and_its_repeats(evaluate, command):
    write_jsonl(data := Path("data.jsonl").resolve(), [{"q": "One"}, {"q": "Two"}])
    config = {
        "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test",
        "doc_to_text": "q", "doc_to_target": "q", "repeats": 3,
        "generation_kwargs": {"do_sample": True, "temperature": 0.7, "top_k": 5, "max_gen_toks": 2},
    }  # fmt: skip
    (file := Path("own.yaml").resolve()).write_text(json.dumps(config))
    assert "on 2 items" in evaluate("task=lm_eval", "task.name=own", f"task.yaml={file}", "seed=4", "out=e")
    assert results("e")["sampling"] == {"temperature": 0.7, "top_k": 5, "top_p": 1, "seed": 4}
    assert results("e")["samples"] == len(outputs("e")) == 6
    assert "†" not in command("report", "e", "--no-wandb")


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
        patch.setattr(*NO_SANDBOX)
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
    monkeypatch.setattr(*NO_SANDBOX)  # so that the second job fails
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
    command("train", "-m", "objective=sft,mtp", "trainer.max_steps=1", "data.limit=40", "out=training")
    assert wandb_runs("training") == ["training/0", "training/1"]
    sweep = ["-m", "decode=ar,spec", "limit=1", "max_new_tokens=2", "logger=csv", "out=sweep"]
    command("evaluate", *sweep)
    first = files_under("sweep/0")
    shutil.rmtree("sweep/1")
    train("trainer.max_steps=1", "data.limit=40", "out=newer")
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
