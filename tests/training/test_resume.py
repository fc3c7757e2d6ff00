"""Runs that are killed, are signalled, diverge or come from an earlier version."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from bitmtp import BitMTPError, Engine
from bitmtp.files import locked, read_json
from bitmtp.training.checkpoints import read_progress
from bitmtp.training.launch import outlive_signals
from bitmtp.training.module import TernaryModule
from bitmtp.training.runs import newest_finished_model
from tests.helpers import files_under, logged, quick, train, write_records
from tests.training.hooks import Signal, adding
from tests.training.processes import SIX_STEPS, interrupted, kill_at_a_checkpoint, same_weights, start, was_resumed

RUN = Path("run")


@pytest.fixture(autouse=True)
def records(seeded_and_elsewhere):
    write_records()


def unbroken(*overrides):
    return train(*SIX_STEPS, *overrides, "out=unbroken")


def test_a_killed_command_resumes_when_it_is_repeated():
    options = *SIX_STEPS, "trainer.max_steps=24", "data.validation=0.2", "trainer.validate_every=2"
    kill_at_a_checkpoint([start(*options)], "runs/train/*")
    (killed,) = Path("runs/train").iterdir()
    assert Engine.from_pretrained(killed).generate("Ada", max_new_tokens=1).decoded == 1
    (killed / ".resume.ckpt.left").mkdir()
    whole = unbroken(*options)
    assert newest_finished_model() == whole / "model"
    train(*options)
    assert newest_finished_model() == killed / "model" and same_weights(killed, whole)
    assert was_resumed(killed) and not list(killed.glob(".resume*"))
    for figures in ("start_metrics", "metrics"):
        ours, theirs = (read_json(run / "run.json")[figures] for run in (killed, whole))
        assert all(ours[name] == theirs[name] for name in theirs if "second" not in name)


def test_the_warm_up_of_a_compiled_run_leaves_no_trace(monkeypatch):
    whole = unbroken()
    interrupted("out=run")  # the suite turns the compiler itself off
    trial, steps = TernaryModule.trial_step, []
    monkeypatch.setattr(
        TernaryModule, "trial_step", lambda self, batch: steps.append(trial(self, batch) or self.global_step)
    )
    assert same_weights(train(*SIX_STEPS, "trainer.compile=true", "out=run"), whole) and steps == [4, 6]


@pytest.mark.parametrize(("name", "keep_latents"), [("SIGTERM", True), ("SIGUSR1", True), ("SIGINT", False)])
def test_a_signal_saves_a_checkpoint_from_which_the_run_goes_on(name, keep_latents):
    options = *SIX_STEPS, "trainer.checkpoint_every=100", f"trainer.keep_latents={keep_latents}", "out=run"
    handler = signal.getsignal(signal.Signals[name])
    with pytest.raises(KeyboardInterrupt if name == "SIGINT" else SystemExit) as stop:
        train(*options, adding(Signal, name=name, step=3))
    assert read_progress(RUN).step == 3 and signal.getsignal(signal.Signals[name]) is handler
    assert name == "SIGINT" or stop.value.code == 128 + signal.Signals[name]
    weights = [(run / "model/model.safetensors").read_bytes() for run in (train(*options), unbroken())]
    assert weights[0] == weights[1] and was_resumed(RUN) and (RUN / "resume.ckpt").exists() == keep_latents


def test_under_submitit_a_job_goes_on_after_slurms_warning_and_after_sigterm():
    signals = (
        adding(Signal, name="SIGUSR2", step=2),
        adding(Signal, name="SIGTERM", step=4).replace("Signal=", "Other="),
    )
    options = *SIX_STEPS, "trainer.checkpoint_every=100", *signals
    assert (
        start(
            "-m", "hydra/launcher=submitit_local", *options, "out=sweep", OMP_NUM_THREADS=torch.get_num_threads()
        ).wait()
        == 0
    )
    job = Path("sweep/0")
    assert same_weights(job, unbroken()) and len(list(job.glob("logs/*"))) == 3
    assert [entry["step"] for entry in logged(job, "loss")] == [1, 2, 3, 4, 5, 6]


def test_a_data_worker_outlives_a_signal_to_the_whole_job_but_not_its_parents():
    batches = iter(
        DataLoader(range(9), None, num_workers=1, worker_init_fn=outlive_signals, multiprocessing_context="fork")
    )
    (worker,), _ = batches._workers, next(batches)
    assert os.system(f"kill -TERM {worker.pid}") == 0
    assert [next(batches) for _ in range(5)] == [1, 2, 3, 4, 5]
    worker.terminate()
    worker.join(10)
    assert worker.exitcode == 0


def test_checkpoints_go_by_time_too():
    interrupted("trainer.checkpoint_every=100", "trainer.checkpoint_minutes=1e-9", "out=run")
    assert read_progress(RUN).step == 4


def test_a_kill_during_the_first_record_leaves_the_folder_usable():
    (RUN / ".run.json.k1ll3d").mkdir(parents=True)
    (RUN / ".run.json.k1ll3d/new").write_text('{"format_ver')
    assert read_json(quick("trainer.max_steps=1", "out=run") / "run.json")["finished"]
    assert not list(RUN.glob(".run*"))


def test_a_run_resumes_only_with_its_settings_and_data_and_in_one_process():
    interrupted("out=run")
    before = files_under("run")
    with pytest.raises(BitMTPError, match=r"other settings \(seed, data.validation, trainer.clip\)"):
        train(*SIX_STEPS, "seed=1", "trainer.clip=2", "data.validation=0.5", "out=run")
    with pytest.raises(BitMTPError, match="the data has changed"):
        train(*SIX_STEPS, f"data.path={write_records(count=25)}", "out=run")
    with locked(RUN), pytest.raises(BitMTPError, match="another process"):
        train(*SIX_STEPS, "out=run")
    assert files_under("run") == before
    assert (
        read_progress(train(*SIX_STEPS, f"data.path={write_records()}", "trainer.micro_batch_rows=100", "out=run")).step
        == 6
    )


def test_without_out_a_run_that_differs_or_is_under_way_is_left_alone(log):
    interrupted()
    (first,) = Path("runs/train").iterdir()
    train(*SIX_STEPS, "seed=1")
    with locked(first):
        train(*SIX_STEPS)
    train(*SIX_STEPS, f"data.path={write_records(count=25)}")
    assert read_progress(first).step == 4 and len(list(first.parent.iterdir())) == 4
    assert f"Not resuming {first}, which has these settings: the data has changed" in log()


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_an_earlier_format_resumes_on_the_data_that_it_began_with(version):
    """Its record is a real one. Weights are not kept here, so the checkpoint is ours, in that format's layout.

    Format 2's run took the first 80 of 100 records, and held none out.
    """
    count, limit = {1: (24, []), 2: (80, ["data.limit=80"])}[version]
    as_it_was = "trainer.batch_size=8", "data.validation=null", f"data.path={write_records(count=count)}"
    whole = unbroken(*as_it_was)
    interrupted(*as_it_was, "out=run")
    shutil.copy(Path(__file__).parent / f"format_{version}/run.json", RUN)
    step, latents, moments, _ = read_progress(RUN)
    named = {f"network.{name}": latent for name, latent in latents.items()}
    named["network.lm_head.weight"] = named["network.model.embed_tokens.weight"]
    layouts = {
        1: {"global_step": step, "state_dict": named, "optimizer_states": [{"state": moments}]},
        2: {"step": step, "latents": latents, "moments": moments},
    }
    torch.save({"format_version": version} | layouts[version], "old.ckpt")
    Path("old.ckpt").replace(RUN / "resume.ckpt")
    options = (
        *SIX_STEPS,
        "trainer.batch_size=8",
        f"data.path={write_records(count=100 if limit else count)}",
        *limit,
        "out=run",
    )
    with pytest.raises(SystemExit):  # it is now in today's format, and still on that data
        train(*options, adding(Signal, name="SIGTERM", step=5))
    assert same_weights(train(*options), whole) and was_resumed(RUN)


@pytest.mark.parametrize("steps", [4, 9])
def test_a_run_that_diverges_stops_with_its_last_good_checkpoint(steps, monkeypatch):
    """The fourth update has a finite gradient, ruins the weights, and is due to be saved."""
    monkeypatch.setattr("bitmtp.training.settings.Schedule.learning_rate", lambda _, step: 1e30 if step == 3 else 1e-3)
    with pytest.raises(BitMTPError, match=r"not finite after step 4\. run holds the weights after step 3"):
        quick(f"trainer.max_steps={steps}", "trainer.checkpoint_every=1", "data.validation=0.1", "out=run")
    assert not json.loads(Path("run/run.json").read_text())["finished"]
    assert same_weights(RUN, quick("trainer.max_steps=3", "data.validation=0.1", "out=good"), same_card=False)
