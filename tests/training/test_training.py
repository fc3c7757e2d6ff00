from pathlib import Path

import pytest
import torch

from bitmtp import BitMTPError, Engine
from bitmtp.data.stories import stories
from bitmtp.training import data
from bitmtp.training.checkpoints import read_progress
from tests.checkpoints import bonsai, network, save
from tests.helpers import files_under, logged, questions, quick, relative_error, train_settings, write_records


def latents(run):
    return read_progress(run).latents


def test_a_run_logs_losses_accuracy_flips_and_throughput(run):
    first, *_, last = entries = logged(run, "next_token_loss")
    assert [entry["step"] for entry in entries] == list(range(20, 201, 20))
    assert last["next_token_loss"] < first["next_token_loss"] / 4 and last["draft_loss"] < first["draft_loss"] / 4
    assert all(first[f"draft_accuracy_{depth}"] < last[f"draft_accuracy_{depth}"] <= 1 for depth in range(1, 8))
    assert 0 < last["flip_rate"] < first["flip_rate"] < 1 < last["rows_per_second"]


@pytest.mark.parametrize("folder", ["", "model"])
def test_a_second_stage_starts_from_the_first_stages_latents(folder):
    first = quick("objective=sft", "trainer.max_steps=3", "out=first")
    assert Engine.from_pretrained(first).model.drafting is None
    options = "objective.block_size=5", "trainer.max_steps=1", "trainer.learning_rate=1e-9"
    second = quick(f"model.path={first / folder}", *options, "out=second")
    assert all(
        relative_error(a, b) < 1e-6 for a, b in zip(latents(second).values(), latents(first).values(), strict=True)
    )
    assert Engine.from_pretrained(second).model.drafting.block_size == 5


@pytest.mark.parametrize(("instead", "mask_id"), [("<|unused|>", 2), ("assistant", 320)])
def test_a_float_start_becomes_ternary_and_finds_or_gains_a_mask_token(tmp_path, instead, mask_id):
    folder = save(network("llama", vocab_size=320, tie_word_embeddings=False), tmp_path / "float")
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("<|mask|>", instead))
    engine = Engine.from_pretrained(quick(f"model.path={folder}", "trainer.max_steps=2", "out=run"))
    assert (engine.model.quantization.rule, engine.model.drafting.mask_token_id) == ("fitted", mask_id)
    assert engine.logits([mask_id]).shape == (1, max(320, mask_id + 1))


def test_a_ternary_model_keeps_its_own_quantiser(tmp_path):
    bonsai(tmp_path / "release")
    with pytest.raises(BitMTPError, match="group_size=64 cannot apply"):
        quick("model.path=release", "model.quantization.group_size=64", "out=run")


def test_each_run_logs_to_its_own_offline_wandb_run():
    pytest.importorskip("wandb")
    for out in ("one", "two"):
        assert len(list(quick("logger=wandb", "trainer.max_steps=1", f"out={out}").rglob("run-*.wandb"))) == 1


def test_a_published_model_follows_the_paper_unless_the_data_is_the_users():
    def recipe(*overrides):
        settings = train_settings("model=bonsai-1.7b", *overrides).with_recipe()
        return len(settings.data.corpora()), settings.trainer.batch_size, settings.trainer.clip

    assert recipe() == recipe("trainer=fsdp") == recipe("data=paper", "trainer=paper") == (9, 256, 1000)
    assert recipe("experiment=short") == (3, 32, 1)
    assert recipe("data.path=mine.csv") == recipe("model.path=null") == (1, 32, 1)
    assert recipe("trainer.batch_size=8", "trainer.clip=2") == (9, 8, 2)


def test_the_users_settings_outrank_a_models_defaults():
    settings = train_settings("model=smollm2-135m", "data.name=other", "+model.default_trainer.epochs=4").with_recipe()
    assert (str(settings.data.corpora()[0]), settings.trainer.epochs) == ("HuggingFaceTB/smoltalk (other)", 4)


def test_a_neighbour_with_unknown_settings_stops_no_new_run():
    record = quick("trainer.max_steps=1") / "run.json"
    record.write_text(record.read_text().replace('"seed"', '"from_a_branch"'))
    assert quick("trainer.max_steps=1") != record.parent


def test_a_mask_token_that_also_pads_is_learned(tmp_path):
    folder = save(network("llama", pad_token_id=2, tie_word_embeddings=False), tmp_path / "float")
    run = quick(f"model.path={folder}", "trainer.max_steps=1", "out=run")
    assert Engine.from_pretrained(run).model.drafting.mask_token_id == 2
    assert read_progress(run).moments[0]["exp_avg"][2].any()


def test_a_dry_run_marks_the_replies_of_each_corpus_and_writes_nothing(command, run):
    Path("more.csv").write_text("q,a\nWhy?,Because \x1b[2J.\n")
    mixture = f"data.path=[{write_records()},{{path:more.csv,columns:{{prompt:q,reply:a}}}}]"
    before = files_under(".")
    printed = command("train", f"model.path={run}", mixture, "dry_run=true")
    assert "out of 25 from 2 corpora" in printed and f"assistant\n⟦{stories('test')[0].solution}<|im_end|>⟧" in printed
    assert "Why?<|im_end|>\n<|im_start|>assistant\n⟦Because \\x1b[2J.<|im_end|>⟧" in printed
    assert files_under(".") == before


def test_distill_trains_on_the_engines_replies_and_keeps_those_it_cannot_finish(run, monkeypatch):
    seen = []
    monkeypatch.setattr(data, "PART", 10)
    monkeypatch.setattr(data.ChatDataModule, "teardown", lambda self, stage: seen.append(self.steps.examples[:]))
    options = f"model.path={run}", "objective=distill", "objective.regenerate=27", "trainer.max_steps=0"
    quick(*options, "out=first")
    engine, finished = Engine.from_pretrained(run, "cpu"), []
    for index, (ids, in_reply) in enumerate(zip(seen[0]["ids"], seen[0]["in_reply"], strict=True)):
        reply = engine.generate(questions(24)[index], "ar", 27)
        finished.append(reply.finish_reason == "stop")
        expected = reply.token_ids if finished[-1] else engine.chat.encode(stories("test")[index].solution)
        assert ids[in_reply].tolist() == [*expected, 0]
        assert ids[~in_reply].tolist() == engine.encode(questions(24)[index])
    assert len(finished) == 24 and any(finished) and not all(finished)

    monkeypatch.setattr(data, "Engine", None)  # a second run finds them made
    quick(*options, "out=second")
    assert all(map(torch.equal, *(map(torch.tensor, found["ids"]) for found in seen)))


@pytest.mark.parametrize("start", ["release", "float"])
def test_next_token_rows_start_at_the_frozen_model_if_it_is_ternary(tmp_path, start):
    bonsai(tmp_path / "release")
    folder = save(network("llama", vocab_size=320), tmp_path / "float")  # its vocabulary gains the mask token
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("<|mask|>", "assistant"))
    options = "objective=distill", "objective.regenerate=0", "trainer.max_steps=1", "model.int8_activations=false"
    divergence = logged(quick(f"model.path={start}", *options, "out=run"), "next_token_loss")[0]["next_token_loss"]
    assert divergence < 1e-5 if start == "release" else 0.01 < divergence < 1
