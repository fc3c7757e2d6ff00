"""Runs that are killed, diverge or come from an earlier version."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from bitmtp import BitMTPError, Engine
from bitmtp.files import locked
from bitmtp.training.learner import Learner
from bitmtp.training.resume import read_progress
from bitmtp.training.runs import newest_finished_model
from tests.helpers import files_under, quick, train, write_records
from tests.training.processes import kill_at_a_checkpoint, same_weights, start, was_resumed

OPTIONS = "trainer.max_steps=6", "trainer.checkpoint_every=2", "trainer.log_every=1"


@pytest.fixture
def interrupted(monkeypatch):
    """A run that stops in its sixth step."""

    def run(*overrides):
        update, calls = Learner.update, iter(range(5))
        with monkeypatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(Learner, "update", lambda *arguments: (next(calls), update(*arguments)))
            quick(*OPTIONS, *overrides)

    return run


def test_a_killed_command_resumes_when_it_is_repeated():
    options = (
        f"data.path={write_records()}",
        "device=cpu",
        "trainer.max_steps=30",
        "trainer.checkpoint_every=2",
        "trainer.log_every=1",
    )
    kill_at_a_checkpoint([start(*options)], "runs/train/*")
    (killed,) = Path("runs/train").iterdir()
    assert Engine.from_pretrained(killed).generate("Ada", max_new_tokens=1).decoded == 1
    (killed / ".resume.ckpt.left").mkdir()
    unbroken = train(*options, "out=unbroken")
    assert newest_finished_model() == unbroken / "model"
    train(*options)
    assert newest_finished_model() == killed / "model" and same_weights(killed, unbroken)
    assert was_resumed(killed) and not list(killed.glob(".resume*"))


def test_the_rehearsal_of_a_compiled_run_leaves_no_trace(interrupted, monkeypatch):
    unbroken = quick(*OPTIONS, "out=unbroken")
    interrupted("out=run")  # the suite turns the compiler itself off
    rehearse, calls = Learner.rehearse, []
    monkeypatch.setattr(Learner, "rehearse", lambda *arguments: calls.append(rehearse(*arguments)))
    assert same_weights(quick(*OPTIONS, "trainer.compile=true", "out=run"), unbroken) and calls


def test_a_run_resumes_only_with_its_settings_and_data_and_in_one_process(interrupted):
    interrupted("out=run")
    before = files_under("run")
    with pytest.raises(BitMTPError, match=r"other settings \(seed, trainer.clip\)"):
        quick(*OPTIONS, "seed=1", "trainer.clip=2", "out=run")
    with pytest.raises(BitMTPError, match="the data has changed"):
        train(*OPTIONS, f"data.path={write_records(count=25)}", "trainer.batch_size=8", "out=run")
    with locked(Path("run")), pytest.raises(BitMTPError, match="another process"):
        quick(*OPTIONS, "out=run")
    assert files_under("run") == before
    assert read_progress(quick(*OPTIONS, "trainer.micro_batch_rows=100", "out=run")).step == 6


def test_without_out_a_run_that_differs_or_is_under_way_is_left_alone(interrupted):
    interrupted()
    (first,) = Path("runs/train").iterdir()
    quick(*OPTIONS, "seed=1")
    with locked(first):
        quick(*OPTIONS)
    assert read_progress(first).step == 4 and len(list(first.parent.iterdir())) == 3


def test_a_run_in_format_1_resumes(interrupted):
    """Its record is a real one. Weights are not kept here, so the checkpoint is ours, in that format's layout."""
    interrupted("out=old")
    shutil.copy(Path(__file__).parent / "format_1/run.json", "old")
    step, latents, moments = read_progress(Path("old"))
    named = {f"network.{name}": latent for name, latent in latents.items()}
    named["network.lm_head.weight"] = named["network.model.embed_tokens.weight"]
    saved = {"format_version": 1, "global_step": step, "state_dict": named, "optimizer_states": [{"state": moments}]}
    torch.save(saved, "old.ckpt")
    Path("old.ckpt").replace("old/resume.ckpt")
    assert same_weights(quick(*OPTIONS, "out=old"), quick(*OPTIONS, "out=unbroken"))
    assert was_resumed(Path("old"))


@pytest.mark.parametrize("steps", [4, 9])
def test_a_run_that_diverges_stops_with_its_last_good_checkpoint(steps, monkeypatch):
    """The fourth update has a finite gradient, ruins the weights, and is due to be saved."""
    monkeypatch.setattr("bitmtp.training.schedule.Schedule.learning_rate", lambda _, step: 1e30 if step == 3 else 1e-3)
    with pytest.raises(BitMTPError, match=r"not finite after step 4\. run holds the weights after step 3"):
        quick(f"trainer.max_steps={steps}", "trainer.checkpoint_every=1", "out=run")
    assert not json.loads(Path("run/run.json").read_text())["finished"]
    assert same_weights(Path("run"), quick("trainer.max_steps=3", "out=good"))
