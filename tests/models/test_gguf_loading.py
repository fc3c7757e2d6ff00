"""Opening GGUF files: llama-quantize's, those built from descriptions, and the Hub's."""

import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from bitmtp import BitMTPError, Engine
from bitmtp.models.checkpoint import save_model
from bitmtp.models.gguf import tensors as gguf_tensors
from bitmtp.models.source import locate
from bitmtp.quant.packing import PackedMatrix, dense
from tests.gguf_files import (
    UP,
    llama_cpp,
    llama_cpp_logits,
    needs_llama_cpp,
    opened,
    refused,
    save_as_gguf,
    stored_name,
    ternary_network,
    weights_of,
    with_bytes,
    write_gguf,
)
from tests.helpers import DEVICE, DRAFTER, questions, quick, relative_error
from tests.training.hooks import Signal, adding

pytestmark = pytest.mark.usefixtures("several_slabs")
PROMPT = questions(1)[0][0]["content"]


def assert_holds(path, oracle, **options):
    weights = weights_of(path, **options)
    assert weights.keys() == dict(oracle.named_parameters()).keys()
    for name, parameter in oracle.named_parameters():
        assert torch.equal(dense(weights[name]).float(), parameter), name


@pytest.mark.parametrize(
    ("family", "type_name", "group", "packed_group", "changes"),
    [
        ("qwen3", "Q1_0", 128, 128, {"binary": True, "tie_word_embeddings": False}),
        ("qwen3", "Q2_0", 64, 64, {}),
        ("qwen3", "legacy Q2_0", 128, 128, {}),
        ("llama", "PQ2_0", 128, 128, {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
        ("llama", "TQ1_0", 256, 128, {}),
        ("bitnet", "I2_S", None, 128, {}),
        ("llama", "F16", 64, 64, {}),
    ],
)
def test_each_type_gives_every_weight_and_transformers_logits(family, type_name, group, packed_group, changes):
    oracle = ternary_network(family, group, **changes)
    path = save_as_gguf(oracle, "model.gguf", type_name, {"general.alignment": 64})
    assert_holds(path, oracle)
    engine = Engine.from_pretrained(path, DEVICE, int8_activations=False, dtype="float32", kernels="reference")
    scheme, ids = engine.model.quantization, engine.encode(PROMPT)
    assert (scheme.group_size, scheme.embedding, scheme.per_tensor) == (packed_group, bool(group), not group)
    assert relative_error(engine.logits(ids), oracle(torch.tensor([ids])).logits[0]) < 1e-5


@needs_llama_cpp
@pytest.mark.parametrize(("family", "type_name"), [("qwen3", "TQ1_0"), ("llama", "TQ2_0"), ("qwen3", "Q1_0")])
def test_llama_quantizes_files_keep_every_code_and_scale(family, type_name):
    binary = type_name == "Q1_0"
    oracle = ternary_network(family, 128 if binary else 256, binary, tie_word_embeddings=False)
    llama_cpp("quantize", save_as_gguf(oracle, "f16.gguf", "F16"), "model.gguf", type_name, 1)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader("model.gguf").tensors}
    for name, parameter in oracle.named_parameters():
        if (tensor := stored[stored_name(name)]).tensor_type.name.endswith("_K"):
            parameter.copy_(torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)))
    assert (stored[UP].tensor_type.name, stored["output.weight"].tensor_type.name) == (type_name, "Q6_K")
    assert_holds("model.gguf", oracle)
    assert all(
        isinstance(weight, PackedMatrix) == ("_proj" in name) for name, weight in weights_of("model.gguf").items()
    )
    engine = Engine.from_pretrained("model.gguf", "cpu", kernels="reference")
    assert relative_error(engine.logits(engine.encode(PROMPT))[-1], llama_cpp_logits("model.gguf", PROMPT)) < 0.1


@needs_llama_cpp
def test_rows_that_llama_quantize_could_not_make_ternary_give_a_float_model_that_takes_a_drafter(caplog, monkeypatch):
    monkeypatch.setattr(gguf_tensors.log, "handlers", [caplog.handler])
    oracle = ternary_network("qwen3", 128, hidden_size=128)
    llama_cpp("quantize", save_as_gguf(oracle, "f16.gguf", "F16"), "model.gguf", "TQ2_0", 1)
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader("model.gguf").tensors}
    run = quick("model.path=model.gguf", *DRAFTER, "objective.regenerate=0", "trainer.max_steps=1")
    assert "as Q4_0, which is not ternary" in caplog.text
    for path in ("model.gguf", run):
        assert opened(path).model.quantization is None
        assert all(
            np.array_equal(weight.float(), stored[stored_name(name)]) for name, weight in weights_of(path).items()
        )
    assert Engine.from_pretrained(run, "cpu", kernels="reference").drafter


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0"])
def test_other_quantisations_are_expanded_only_on_request(type_name):
    oracle = ternary_network("qwen3", 128)
    save_as_gguf(oracle, "model.gguf", type_name)
    refused("model.gguf", f"as {type_name}, which is not ternary. Pass model.weights=float")
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader("model.gguf").tensors}
    weights = weights_of("model.gguf", weights="float")
    assert all(np.array_equal(weight, stored[stored_name(name)]) for name, weight in weights.items())


def test_evaluation_and_training_resume_on_a_file_unless_it_has_changed(command, bonsai_gguf):
    def change(value):
        write_gguf("model.gguf", bonsai_gguf[0], bonsai_gguf[1] | {UP: with_bytes(bonsai_gguf[1][UP], 5, value)})

    change(0)
    evaluation = (
        "evaluate",
        "model.path=model.gguf",
        "limit=1",
        "max_new_tokens=2",
        "score=false",
        "logger=csv",
        "out=e",
    )
    training = "model.path=model.gguf", *DRAFTER, "objective.regenerate=0", "trainer.max_steps=2", "out=run"
    command(*evaluation)
    with pytest.raises(KeyboardInterrupt):
        quick(*training, adding(Signal, name="SIGINT", step=1))
    change(1)
    with pytest.raises(SystemExit, match="another weights_hash"):
        command(*evaluation)
    with pytest.raises(BitMTPError, match=r"model\.gguf, has changed"):
        quick(*training)
    change(0)
    command(*evaluation)
    plain, drafted = Engine.from_pretrained("model.gguf"), Engine.from_pretrained(quick(*training))
    assert drafted.generate(PROMPT, "tree", 8).token_ids == plain.generate(PROMPT, "ar", 8).token_ids


def test_saving_does_not_read_the_source_again(bonsai_gguf):
    stated = {"general.license.text": "Be kind.", "general.sampling.top_k": 20}
    checkpoint = opened(path := write_gguf("model.gguf", bonsai_gguf[0] | stated, bonsai_gguf[1]))
    weights = weights_of(path)
    path.unlink()
    model = replace(checkpoint.model, weights=lambda _: iter(weights.items()))
    save_model(model, checkpoint.chat(), Path("saved"), "grid", checkpoint.files, torch.device("cpu"))
    assert Path("saved/LICENSE").read_text() == "Be kind." and opened("saved").files.generation["top_k"] == 20


def test_a_folder_opens_its_only_file_or_names_the_choices(bonsai_gguf):
    Path("downloads").mkdir()
    Path("downloads/LICENSE").write_text("Another model's.")
    Path("downloads/._a.gguf").write_text("What macOS leaves on a USB stick.")
    first = write_gguf("downloads/a.gguf", *bonsai_gguf)
    assert locate("downloads").path == first
    assert (opened(first).files.licences(), opened(first).model.origin.name) == ({}, "a.gguf")
    shutil.copy(first, "downloads/b.gguf")
    refused("downloads", "model.path=downloads/FILE with one of 'a.gguf', 'b.gguf'")
    refused("downloads/c/d.gguf", "is not a folder or a GGUF file")


def test_only_the_chosen_file_of_a_repository_is_fetched_and_then_serves_offline(bonsai_gguf, hub, monkeypatch):
    Path("config.json").write_text("{}")
    files = [write_gguf(name, *bonsai_gguf) for name in ("a[1].gguf", "b.gguf")]
    commit = hub.push("some/several", "config.json", *files)
    Path("model.safetensors").write_text("Never read.")
    hub.push("some/both", "config.json", "model.safetensors", files[1])
    hub.push("some/one", "config.json", files[1])
    refused("some/several", "one of 'a[1].gguf', 'b.gguf'")
    refused("some/several/c.gguf", "has no file c.gguf. Its GGUF files: 'a[1].gguf', 'b.gguf'")
    assert hub.fetched == []
    names = "some/several/a[1].gguf", "some/one"
    assert opened(names[0]).model.origin.model_dump() == {"name": names[0], "revision": commit}
    sources = list(map(locate, names))
    assert hub.fetched == [source.path.name for source in sources] == ["a[1].gguf", "b.gguf"]
    locate("some/both/b.gguf")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert list(map(locate, names)) == sources
    refused("some/several/b.gguf", "could not fetch some/several")
    refused("some/both", "could not fetch some/both")
