import csv
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from bitmtp import BitMTPError, Engine
from bitmtp.data.rows import TrainingRows, example_rows, pack
from bitmtp.data.stories import stories
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.source import locate
from bitmtp.training.loss import joint_loss, supervised_logits
from bitmtp.training.module import TernaryModule
from bitmtp.training.runs import newest_finished_model
from bitmtp.training.trainee import from_checkpoint
from tests.checkpoints import bonsai, network, save
from tests.helpers import DEVICE, DEVICES, relative_error, train, train_settings, write_records

ANCHORS = np.array([0, 5, 9])  # counted from the row that predicts the reply's first token


def load_trainee(run, int8_activations=None):
    """On the device that trained it: another may round a scale the other way."""
    settings, checkpoint = train_settings(), Checkpoint(locate(run), int8_activations=int8_activations)
    return from_checkpoint(checkpoint, settings.model, settings.objective, 1.0, torch.device(DEVICE))


def one_example(trainee):
    story = stories("test")[0]
    messages = [{"role": "user", "content": story.question}, {"role": "assistant", "content": story.solution}]
    ids, in_reply = map(np.array, trainee.chat.encode_conversation(messages))
    first = in_reply.argmax() - 1
    (rows,) = pack([example_rows(ids[:-1], in_reply[:-1], trainee.drafting, first + ANCHORS)], 4096)
    return ids[:-1].tolist(), first, TrainingRows(*(field.to(DEVICE) for field in rows))


def quick(*overrides):
    return train(f"data.path={write_records()}", "trainer.batch_size=8", "device=cpu", *overrides)


def latents(run):
    return torch.load(run / "resume.ckpt", weights_only=True)["state_dict"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_the_engine_gives_the_training_logits_of_clean_and_mask_rows(run, int8, device):
    trainee = load_trainee(run, int8)
    ids, first, rows = one_example(trainee)
    engine = Engine.from_pretrained(run, device, int8_activations=int8, dtype=None if int8 else "float32")
    masks = [trainee.drafting.mask_token_id] * 7
    clean = engine.logits(ids[:-1])[first:]
    blocks = torch.cat([engine.logits(ids[: anchor + 1] + masks)[-7:] for anchor in first + ANCHORS])
    expected = supervised_logits(trainee.network, rows)
    with torch.autocast(DEVICE, torch.bfloat16):  # with int8 rounding, the bound is the oracle's own noise
        tolerance = relative_error(supervised_logits(trainee.network, rows), expected) * 1.2 if int8 else 1e-4
    assert relative_error(clean, expected[: len(clean)]) < tolerance
    assert relative_error(blocks, expected[len(clean) :]) < tolerance


@torch.no_grad()
def test_the_loss_is_the_papers_with_each_block_run_alone(run):
    trainee, oracle = load_trainee(run, False), AutoModelForCausalLM.from_pretrained(run / "model")
    ids, first, rows = one_example(trainee)
    logits, targets = [oracle(torch.tensor([ids])).logits[0, first:-1]], ids[first + 1 :]
    for anchor in first + ANCHORS:
        logits.append(oracle(torch.tensor([ids[: anchor + 1] + [trainee.drafting.mask_token_id] * 7])).logits[0, -8:])
        targets += ids[anchor + 1 : anchor + 9]
    expected = F.cross_entropy(torch.cat(logits), torch.tensor(targets))
    assert relative_error(joint_loss(trainee.network, rows, 8).total / rows.weights.sum(), expected) < 1e-4


def test_gradients_do_not_depend_on_accumulation_or_recomputation():
    def first_moments(*overrides):
        run = quick("trainer.max_steps=1", "model.int8_activations=false", *overrides)
        state = torch.load(run / "resume.ckpt", weights_only=True)["optimizer_states"][0]["state"]
        return torch.cat([entry["exp_avg"].flatten() for entry in state.values()])

    whole = first_moments("out=whole")
    assert relative_error(first_moments("trainer.micro_batch_rows=1", "out=single"), whole) < 1e-5
    assert relative_error(first_moments("trainer.gradient_checkpointing=true", "out=again"), whole) < 1e-5


def test_a_run_logs_losses_accuracy_flips_and_throughput(run):
    with (run / "logs/version_0/metrics.csv").open() as file:
        first, *_, last = [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]
    assert last["next_token_loss"] < first["next_token_loss"] / 4 and last["draft_loss"] < first["draft_loss"] / 4
    assert all(first[f"draft_accuracy_{depth}"] < last[f"draft_accuracy_{depth}"] <= 1 for depth in range(1, 8))
    assert 0 < last["flip_rate"] < first["flip_rate"] < 1 < last["rows_per_second"]


def test_an_interrupted_run_can_be_evaluated_and_resumes_to_the_same_weights(monkeypatch):
    options = "trainer.max_steps=6", "trainer.checkpoint_every=2"
    unbroken, step = quick(*options, "out=unbroken"), TernaryModule.training_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TernaryModule, "training_step", lambda s, batch: 1 / 0 if s.global_step == 5 else step(s, batch))
        quick(*options, "out=broken")
    assert Engine.from_pretrained("broken").generate("Ada", max_new_tokens=1).decoded == 1
    assert newest_finished_model() == unbroken / "model"
    with pytest.raises(BitMTPError, match="other settings"):
        quick(*options, "seed=1", "out=broken")
    resumed = quick(*options, "out=broken")
    assert all(map(torch.equal, latents(resumed).values(), latents(unbroken).values()))
    assert newest_finished_model() == resumed / "model"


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


def test_a_diverging_run_stops_and_is_not_finished(tmp_path):
    with pytest.raises(BitMTPError, match="not finite"):
        quick("trainer.max_steps=9", "trainer.learning_rate=1e30", "out=run")
    assert not json.loads((tmp_path / "run/run.json").read_text())["finished"]


def test_each_run_logs_to_its_own_offline_wandb_run():
    pytest.importorskip("wandb")
    for out in ("one", "two"):
        assert len(list(quick("logger=wandb", "trainer.max_steps=1", f"out={out}").rglob("run-*.wandb"))) == 1
