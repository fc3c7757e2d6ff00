"""The commands as users type them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bitmtp import Engine
from bitmtp.engine.modes import MODES, Mode
from tests.checkpoints import bonsai
from tests.helpers import ROOT, config, files_under, questions, task, train_settings, write_records


def test_the_quick_start_learns_the_task_and_drafts_it(command):
    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout

    trained = python(ROOT / "train.py", "trainer.epochs=1.3")  # under half of the default, to spare CI
    assert "0.5M parameters" in trained and "Expected time" in trained
    evaluated = python(ROOT / "eval.py", "-m", "decode=ar,conf,spec,hybrid,fused", "out=sweep")
    assert "newest finished training run" in evaluated.splitlines()[0]
    ar, _, spec, _, _ = (json.loads(Path(f"sweep/{job}/results.json").read_text()) for job in range(5))
    assert (ar["task"], ar["decode"], ar["n"], ar["tokens_per_pass"]) == ("embedded", "ar", 100, 1)
    assert spec["score"] == ar["score"] >= 80 and spec["tokens_per_pass"] >= 2
    (row,) = [
        line for line in command("report", "sweep").splitlines() if " spec " in line and line.startswith("| embedded")
    ]
    assert "100/100" in row and f"{spec['tokens_per_second'] / ar['tokens_per_second']:.2f}x" in row


def test_eval_writes_a_sample_for_each_item(command, run):
    for split in ("train", "test"):
        write_records(f"gsm8k_{split}.jsonl")
    command("evaluate", f"model.path={run}", "task=gsm8k", "limit=3", "max_new_tokens=5", "data_dir=.", "out=e")
    samples = [json.loads(line) for line in Path("e/samples.jsonl").read_text().splitlines()]
    results = json.loads(Path("e/results.json").read_text())
    assert [len(sample["prompt"]) for sample in samples] == [9] * results["n"]
    assert results["tokens"] == sum(sample["decoded"] for sample in samples) <= 15
    assert (results["decode"], results["quantization"]["int8_activations"]) == ("fused", True)


def test_a_sweep_finishes_its_good_jobs_and_names_the_bad(command, run):
    with pytest.raises(SystemExit, match="error: job 0, 1: model path /no/where is not a folder"):
        command("evaluate", "-m", f"model.path=/no/where,{run}", "decode=ar,spec", "limit=1", "out=sweep")
    assert sorted(path.parent.name for path in Path("sweep").rglob("results.json")) == ["2", "3"]


def test_generate_takes_any_text_as_the_prompt(command, run):
    text = questions(1)[0][0]["content"] + " 'a', ${b} = [c]"
    expected = Engine.from_pretrained(run).generate([{"role": "user", "content": text}], max_new_tokens=30).text
    assert command("generate", f"model.path={run}", f"prompt={text}", "max_new_tokens=30") == expected + "\n"


def test_generate_samples_by_its_seed(command, run):
    settings = {"max_new_tokens": 20, "temperature": 3, "top_k": 30, "top_p": 0.95, "seed": 7}
    expected = Engine.from_pretrained(run).generate("Once", "ar", **settings).text
    options = [f"{key}={value}" for key, value in settings.items()]
    assert command("generate", f"model.path={run}", "prompt=Once", "chat=false", *options) == expected + "\n"


def test_export_keeps_logits_and_licences(command, run):
    command("export", f"model.path={run}", "out=packed")
    Path("packed/LICENSE").write_text("Be kind.")
    command("export", "model.path=packed", "out=again")
    command("export", "model.path=packed", "out=model.gguf")
    command("export", "model.path=packed", "format=gguf", "out=folder")
    assert files_under("folder") == {
        Path("folder/LICENSE"): b"Be kind.",
        Path("folder/model.gguf"): Path("model.gguf").read_bytes(),
    }
    assert Path("again/LICENSE").read_text() == "Be kind." and b"Be kind." in Path("model.gguf").read_bytes()
    ids = list(range(40))
    assert torch.equal(Engine.from_pretrained("again").logits(ids), Engine.from_pretrained(run).logits(ids))
    assert sorted(path.name for path in Path().iterdir()) == ["again", "folder", "model.gguf", "packed"]


def test_bench_times_every_mode_a_new_process_and_transformers(command):
    printed = command("bench", "model=tiny", "context=8", "new_tokens=3", "repeats=1")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.splitlines() if "|" in line]
    steps, runtimes = ([row for row in rows if len(row) == columns][2:] for columns in (5, 3))
    assert printed.startswith("Random weights")
    assert {row[0] for row in steps} == {
        *MODES,
        *(f"{name}, no backoff" for name in ("fused", "tree", "lookup")),
    } and "16" in [row[1] for row in steps]
    assert [row[0].split(",")[0] for row in runtimes] == ["BitMTP", "Transformers"]
    assert all(text in printed for text in ("Memory floor", "packed folder to its first token", "cache of 4,096"))


def test_bench_times_many_requests(command, monkeypatch):
    from bitmtp.benchmark import workloads

    small = {name: workload._replace(requests=2) for name, workload in workloads.WORKLOADS.items()}
    monkeypatch.setattr(workloads, "WORKLOADS", small)
    monkeypatch.setattr(workloads, "FIRST_CALLS", (1, 3))
    printed = command("bench", "model=tiny", "workloads=[first_calls,shared_prefix,likelihoods]")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.splitlines() if "|" in line][2:]
    assert [row[1] for row in rows] == ["fused", "fused", "ar", "fused", ""] and rows[-1][0] == "Likelihoods"
    with pytest.raises(SystemExit, match="workloads must be among"):
        command("bench", "model=tiny", "workloads=[mixed]")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train model.path=/no/where", "/no/where is not a folder"),
        ("train model.path=taken", "no config.json"),
        ("train data.path=data/none.jsonl", "data/none.jsonl is not a file"),
        ("train objective.block_size=1", "objective.block_size"),
        ("train trainer.max_steps=many", "trainer.max_steps"),
        ("train trainer.maxsteps=3", "trainer.maxsteps"),
        ("train model=bonsai-2b", "bonsai-1.7b"),
        ("train model.quantization.rule=best trainer.max_steps=1", "rule"),
        ("train objective=distill", "learns from a starting model"),
        ("train data.columns.prompt=q", "both prompt and reply"),
        ("train data.path=[{{name:all}}]", "path"),
        ("train trainer.devices=2", "need trainer=ddp"),
        ("train data.validation=1.5", "a share between 0 and 1"),
        ("train data.validation=200", "a share between 0 and 1"),
        ("train data.validation=none.jsonl", "none.jsonl is not a file"),
        ("train +callbacks.mine._target_=no.Such", "cannot make callbacks.mine"),
        ("train +callbacks.mine._target_=pathlib.Path", "must name a callback or a profiler"),
        ("train callbacks=best_model callbacks.best_model.mode=best", "mode must be min or max"),
        ("train callbacks=task task=gsm8k callbacks.task.data_dir=taken", "gsm8k_train"),
        ("train device=tpu", "device must be"),
        ("train out=taken", "taken already holds"),
        ("train out={run}", "already holds a finished run"),
        ("train data.path=", "data.path= is empty"),
        ("train data.path=~none.xlsx", "~none.xlsx is not a file"),
        ("train chats.jsonl", "write key=value"),
        ("train -m seed=range(0,0)", "the sweep has no jobs"),
        ("evaluate -m task=glob(none*)", "task=glob(none*) gives no values"),
        ("evaluate model.path=plain decode=hybrid", "decode=hybrid needs drafts"),
        ("evaluate model.path={run} decode=conf decode.threshold=2", "decode.threshold"),
        ("evaluate model.path={run} limit=0", "limit"),
        ("evaluate model.path={run} task=gsm8k data_dir=taken", "gsm8k_train"),
        ("evaluate model.path={run} out=taken", "taken already holds"),
        ("evaluate -m model.path={run} decode=ar,spec out=taken", "taken already holds"),
        ("evaluate model.path={run} model.quantization.group_size=64", "cannot apply"),
        ("train +objective.kind=pathlib.Path", "subclass of Objective"),
        ("evaluate model=tiny", "has no weights"),
        ("generate model.path=plain prompt=" + "x" * 600, "context of 512"),
        ("export model.path={run}", "out"),
        ("export model.path={run} out=taken/multirun.yaml format=gguf", "already holds"),
        ("report taken", "holds no evaluation"),
        ("score taken", "holds no evaluation"),
        ("evaluate model.path={run} decode=hybrid temperature=1", "greedy only"),
        ("evaluate model.path={run} batch_size=0", "batch_size"),
        ("evaluate model.path={run} task=mbpp_plus data_dir=taken", "MbppPlus-v0.2.0.jsonl"),
        ("evaluate model.path={run} task=lm_eval", "task.name"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(command, run, tmp_path, arguments, cause):
    bonsai(tmp_path / "plain")
    Path("taken").mkdir()
    Path("taken/multirun.yaml").write_text("mine")
    before = files_under(tmp_path), files_under(run)
    with pytest.raises(SystemExit) as error:
        command(*arguments.format(run=run).split())
    assert cause in error.value.code and "\n" not in error.value.code
    assert (files_under(tmp_path), files_under(run)) == before


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("train", "callbacks data experiment logger model objective trainer"),
        ("evaluate", "decode experiment logger model runtime task"),
        ("generate", "decode model runtime"),
        ("bench", "model runtime"),
        ("export", "model"),
    ],
)
def test_help_lists_the_commands_own_choices_without_importing_pytorch(name, groups):
    code = f"import sys; sys.modules['torch'] = None; from bitmtp.cli.{name} import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", code, "--help"], text=True)
    choices = dict(line.strip().split(": ") for line in printed.split("\n\n")[1].splitlines()[1:])
    assert list(choices) == groups.split() and "bonsai-1.7b" in choices["model"]
    assert choices.get("experiment") == {"train": "short", "evaluate": "authors_quirks"}.get(name)
    assert "revision: null  # a Hub branch" in printed


def test_every_config_is_valid():
    for group in ("model", "data", "objective", "trainer", "logger", "callbacks"):
        for file in (ROOT / "configs" / group).glob("*.yaml"):
            assert train_settings(f"{group}={file.stem}").seed == 0
    for file in (ROOT / "configs/task").glob("*.yaml"):
        assert task(file.stem, "experiment=authors_quirks", "task.name=any").late_stop
    assert {name: Mode(**config("eval", f"decode={name}")["decode"]) for name in MODES} == MODES
