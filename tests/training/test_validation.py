"""Held-out figures, against Transformers and the engine, and the callbacks that use them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks as lightning
from transformers import AutoModelForCausalLM

from bitmtp import BitMTPError, Engine
from bitmtp.data import steps
from bitmtp.data.stories import stories
from bitmtp.files import read_json
from bitmtp.training.checkpoints import read_progress
from tests.checkpoints import network, save
from tests.helpers import labelled, logged, questions, quick, train_settings, write_records
from tests.training.hooks import OddState, Signal, adding
from tests.training.processes import same_weights


def metrics(run):
    return read_json(run / "run.json")["metrics"]


def test_a_run_validates_at_step_0_periodically_and_at_its_end(run):
    first, _, last = entries = logged(run, "val/loss")
    record = read_json(run / "run.json")
    assert [entry["step"] for entry in entries] == [0, 150, 200] and (record["held_out"], record["examples"]) == (
        240,
        11760,
    )
    assert first["val/tokens_per_pass"] < 1.1 and 4 < last["val/tokens_per_pass"] < 8
    assert all(
        first[f"val/draft_accuracy_{depth}"] < 0.1 < last[f"val/draft_accuracy_{depth}"] for depth in range(1, 8)
    )
    assert record["start_metrics"].items() <= first.items() and last.keys() - {"step"} < record["metrics"].keys()


def test_validating_does_not_change_what_is_learned():
    options = "trainer.max_steps=3", "trainer.validate_every=1"
    scoring = "callbacks=task", "callbacks.task.limit=1", "task.max_new_tokens=2"
    checked = quick(*options, *scoring, f"data.validation={write_records('other.jsonl', 30)}", "out=checked")
    assert same_weights(checked, quick(*options, "data.validation=null", "out=plain"), same_card=False)


@torch.no_grad()
def reply_logits(folder, count):
    model, chat = AutoModelForCausalLM.from_pretrained(folder), Engine.from_pretrained(folder).chat
    for asked, story in zip(questions(count), stories("test"), strict=False):
        ids, in_reply = map(torch.tensor, labelled(chat, [*asked, {"role": "assistant", "content": story.solution}]))
        yield model(ids[None, :-1]).logits[0, in_reply[1:]], ids[in_reply]


@pytest.mark.parametrize("objective", ["sft", "distill"])
def test_losses_and_agreement_are_those_of_transformers(objective, monkeypatch):
    monkeypatch.setattr("bitmtp.training.data.VALIDATION_BATCH", 3)
    monkeypatch.setattr("bitmtp.training.objective.CHUNK_LOGITS", 384 * 20)
    save(network("llama"), Path("float"))
    options = "model.path=float", "model.int8_activations=false", f"objective={objective}", "++objective.regenerate=0"
    run = quick(
        *options,
        "trainer.max_steps=2",
        "trainer.micro_batch_rows=200",
        f"data.validation={write_records('v.jsonl', 7)}",
        "out=run",
    )
    (original, tokens), (trained, _) = (
        map(torch.cat, zip(*reply_logits(f, 7), strict=True)) for f in ("float", run / "model")
    )
    expected = {
        "val/original_loss": F.cross_entropy(original, tokens),
        "val/next_token_loss": F.cross_entropy(trained, tokens),
        "val/next_token_accuracy": (trained.argmax(1) == tokens).float().mean(),
        "val/start_agreement": (trained.argmax(1) == original.argmax(1)).float().mean(),
    }
    assert {name: metrics(run)[name] for name in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-4
    )
    assert 0 < expected["val/start_agreement"] < 1 and ("val/draft_loss" in metrics(run)) == (objective != "sft")


def test_on_the_models_own_text_the_expected_tokens_are_those_that_the_engine_accepts(run, monkeypatch):
    engine, accepted, records = Engine.from_pretrained(run, "cpu", int8_activations=False), [], []
    masks = [engine.model.drafting.mask_token_id] * 7
    for asked in questions(12):
        prompt, reply = engine.encode(asked), engine.generate(asked, "ar", 60)
        if reply.finish_reason == "stop" and engine.chat.encode(reply.text) == reply.token_ids:
            records.append({"messages": [*asked, {"role": "assistant", "content": reply.text}]})
            for done in range(0, 12, 3):
                drafts = engine.logits(prompt + reply.token_ids[:done] + masks)[-7:].argmax(1)
                accepted.append((drafts == torch.tensor(reply.token_ids[done + 1 : done + 8])).cumprod(0).sum().item())
    Path("own.jsonl").write_text("\n".join(map(json.dumps, records)))
    monkeypatch.setattr(steps, "draw_anchors", lambda in_reply, *_: np.flatnonzero(in_reply[1:])[:12:3])
    found = metrics(
        quick(
            f"model.path={run}",
            "model.int8_activations=false",
            "data.validation=own.jsonl",
            "trainer.max_steps=0",
            "out=run",
        )
    )
    assert len(set(accepted)) > 2 and found["val/tokens_per_pass"] == pytest.approx(1 + np.mean(accepted))
    assert found["val/start_agreement"] == found["val/next_token_accuracy"] == 1
    assert found["val/original_loss"] == pytest.approx(found["val/next_token_loss"])


def test_default_validation_costs_little_of_a_long_run():
    for batch_size, held_out in ((1, 256), (32, 256), (256, 256), (32, 50_000)):
        schedule = train_settings(f"trainer.batch_size={batch_size}").schedule("ternary", 1, 10**7, held_out)
        assert held_out / (schedule.validate_every * batch_size) <= 0.04


def test_early_stopping_and_the_best_model_survive_a_resume(run, log):
    """The learning rate is far too high, so step 0 stays the best."""
    options = (
        f"model.path={run}", "data.validation=0.2", "trainer.validate_every=2", "trainer.max_steps=50",
        "trainer.learning_rate=0.02", "trainer.warmup=0", "callbacks=[early_stopping,best_model]",
        "callbacks.early_stopping.patience=2", "+callbacks.early_stopping.min_delta=100", adding(OddState), "out=run",
    )  # fmt: skip
    with pytest.raises(SystemExit):
        quick(*options, adding(Signal, name="SIGTERM", step=5))
    stopped = quick(*options)
    assert [entry["step"] for entry in logged(stopped, "val/loss")] == [0, 2, 4, 6]
    assert read_progress(stopped).step == read_json(stopped / "run.json")["steps"] == 6
    assert torch.equal(*(Engine.from_pretrained(folder).logits([5, 6]) for folder in (stopped / "best", run)))
    said = log()
    assert all(text in said for text in ("OddState is not saved", "best holds step 0", "after step 6 of 50"))

    (stopped / "run.json").write_text(
        (stopped / "run.json").read_text().replace('"finished": true', '"finished": false')
    )
    assert read_progress(quick(*options)).step == 6  # as if it had been killed just before the end


def test_a_callback_scores_a_task_through_the_engine(command, run):
    options = "callbacks=task", "callbacks.task.limit=6", "callbacks.task.decode=spec", "data.validation=0.1"
    found = metrics(quick(f"model.path={run}", *options, "trainer.max_steps=0", "out=run"))
    command("evaluate", "model.path=run", "device=cpu", "limit=6", "decode=spec", "logger=csv", "out=eval")
    results = read_json(Path("eval/results.json"))
    assert all(found[f"val/embedded/{name}"] == pytest.approx(results[name]) for name in ("score", "tokens_per_pass"))


def test_lightnings_own_callbacks_and_profilers_work(command):
    added = [
        adding(lightning.ModelCheckpoint, monitor="val/loss", every_n_train_steps=2),
        *map(adding, (lightning.TQDMProgressBar, lightning.ModelSummary, lightning.DeviceStatsMonitor)),
        "+callbacks.rate._target_=lightning.pytorch.callbacks.LearningRateMonitor",
    ]
    options = "trainer.max_steps=4", "trainer.validate_every=1", "trainer.log_every=1", "data.validation=0.1"
    run = quick(*options, *added, "callbacks=profiler", "out=run")
    (saved,) = (torch.load(path) for path in run.glob("logs/*/checkpoints/*.ckpt"))
    assert saved["state_dict"].keys() == read_progress(run).latents.keys() and saved["global_step"] in (2, 4)
    rates = [[entry[name] for entry in logged(run, name)[-4:]] for name in ("learning_rate", "lr-AdamW/pg1")]
    assert rates[0] == pytest.approx(rates[1]) and "training_step" in next(run.rglob("fit-profile.txt")).read_text()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("callbacks=early_stopping", "EarlyStopping monitors val/loss, but nothing is held out"),
        ("callbacks=task", "nothing is held out"),
        ("callbacks=best_model callbacks.best_model.monitor=val/los data.validation=0.2", "gives val/loss"),
    ],
)
def test_a_metric_that_will_not_come_is_refused_before_the_first_step(overrides, cause):
    with pytest.raises(BitMTPError, match=cause):
        quick(*overrides.split(), "out=run")
    assert not logged(Path("run"), "loss")
