"""Every published form of checkpoint, against Transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from bitmtp import Engine
from bitmtp.models.checkpoint import Checkpoint, save_model
from bitmtp.models.source import locate
from tests.checkpoints import QWEN3, TERNARY_FORMS, VOCABULARY, network, save, with_int8_inputs
from tests.helpers import DEVICES, relative_error, train, write_records

IDS = torch.randint(VOCABULARY, (1, 300), generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")


@pytest.fixture(params=TERNARY_FORMS)
def built(request, tmp_path):
    folder = tmp_path / request.param
    return folder, TERNARY_FORMS[request.param](folder)


def load_in_float32(folder):
    """With Transformers' own BitNet layers, which it leaves in the file's type and will not cast."""
    return torch.nn.Module.float(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


def dense_weights(folder):
    weights = Checkpoint(locate(folder)).model.weights(CPU)
    return {name: w.float() if torch.is_tensor(w) else w.unpack().dense() for name, w in weights}


def assert_same_weights(folder, oracle):
    expected, actual = dict(oracle.named_parameters()), dense_weights(folder)
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_logits_are_those_of_transformers(built, device):
    folder, oracle = built
    smooth = oracle(IDS).logits[0]
    engine = Engine.from_pretrained(folder, device, dtype="float32", int8_activations=False)
    assert relative_error(engine.logits(IDS[0].tolist()), smooth) < 1e-4

    # Rounding to int8 amplifies float noise, so the bound is what the oracle does to itself in bfloat16.
    stated = "quantization_config" in (folder / "config.json").read_text()
    oracle = load_in_float32(folder) if stated else with_int8_inputs(oracle)
    rounded = oracle(IDS).logits[0]
    with torch.autocast("cpu", torch.bfloat16):
        noise = relative_error(oracle(IDS).logits[0], rounded)
    logits = Engine.from_pretrained(folder, device).logits(IDS[0].tolist())
    assert relative_error(logits, rounded) < 1.2 * noise
    assert relative_error(logits, smooth) > 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", QWEN3),
        ("llama", {"intermediate_size": 200, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("bitnet", {"tie_word_embeddings": False}),
    ],
)
def test_float_models_run_as_they_are(tmp_path, family, changes, device):
    oracle = network(family, **changes)
    engine = Engine.from_pretrained(save(oracle, tmp_path), device, dtype="float32")
    assert engine.model.quantization is None
    assert relative_error(engine.logits(IDS[0].tolist()), oracle(IDS).logits[0]) < 1e-4
    expected = oracle.generate(IDS[:, :270], max_new_tokens=12, do_sample=False)[0, 270:]
    assert engine.generate(IDS[0, :270].tolist(), max_new_tokens=12).token_ids == expected.tolist()


@pytest.mark.parametrize("storage", ["packed", "grid"])
def test_loading_then_saving_keeps_every_code_and_scale(built, storage, tmp_path):
    folder, oracle = built
    checkpoint = Checkpoint(locate(folder))
    save_model(checkpoint.model, checkpoint.chat(), tmp_path / "saved", storage, checkpoint.files, CPU)
    assert_same_weights(tmp_path / "saved", oracle)
    saved = Checkpoint(locate(tmp_path / "saved")).model
    assert (saved.quantization, saved.drafting) == (checkpoint.model.quantization, checkpoint.model.drafting)


def test_fine_tuning_starts_at_the_release_and_moves_codes(built):
    folder, oracle = built
    common = f"model.path={folder}", f"data.path={write_records()}", "trainer.batch_size=4"
    assert_same_weights(train(*common, "trainer.max_steps=0", "out=start"), oracle)

    trained = train(*common, "trainer.max_steps=10", "out=tuned")
    before, after = dense_weights(folder), dense_weights(trained)
    assert sum((before[name].sign() != after[name].sign()).sum() for name in before if "_proj" in name) > 10
    assert_same_weights(trained, AutoModelForCausalLM.from_pretrained(trained / "model"))
    assert Engine.from_pretrained(trained).generate([5, 6], "spec", 4).decoded >= 1
