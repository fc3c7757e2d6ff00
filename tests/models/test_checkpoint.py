"""Damaged, unsupported and ambiguous checkpoints, and the Hub."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from bitmtp import BitMTPError, Engine
from bitmtp.models import shards
from bitmtp.models.architecture import Architecture
from bitmtp.models.checkpoint import Checkpoint, save_model
from bitmtp.models.source import locate
from tests.checkpoints import QWEN3, authors, bitnet, bonsai, edit_tensors, network, save
from tests.helpers import edit_json, train_settings

UP = "model.layers.1.mlp.up_proj.weight"
CPU = torch.device("cpu")


def refused(folder, message, **options):
    with pytest.raises(BitMTPError, match=re.escape(message)) as error:
        Engine.from_pretrained(folder, "cpu", **options)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(UP), f"tensor {UP} is missing"),
        (lambda t: t.update({UP: t[UP][:-1]}), "has shape [383, 128], not [384, 128]"),
        (lambda t: t[UP][-1].fill_(torch.nan), "not finite"),
        (lambda t: t["model.norm.weight"][3].fill_(torch.inf), "tensor model.norm.weight"),
        (lambda t: t[UP][-1].uniform_(), "off the ternary grid"),
        (lambda t: t[UP][-1, t[UP][-1].argmax()].mul_(1.03), "off the ternary grid"),
        (lambda t: t.update({"model.layers.0.mlp.up_proj.bias": torch.ones(384)}), "up_proj.bias"),
        (lambda t: t.update({"lm_head.weight": -t["model.embed_tokens.weight"]}), "ties the head"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, damage, message):
    bonsai(tmp_path)
    edit_tensors(tmp_path, damage)
    refused(tmp_path, message)


def test_a_truncated_or_missing_shard_is_named(tmp_path):
    bonsai(tmp_path, tie_word_embeddings=False)
    shard = max(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    refused(tmp_path, shard.name)
    shard.unlink()
    refused(tmp_path, shard.name)


def test_pickles_are_not_loaded(tmp_path):
    torch.save(bonsai(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    refused(tmp_path, "pickles are never loaded")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral"}, "model_type 'mixtral'"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type=dynamic"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method=gptq"),
        ({"quantization_config": {"quant_method": "bitnet", "use_rms_norm": True}}, "use_rms_norm=True"),
        ({"text_mask_token_id": 2, "block_size": 4, "causal_attn": False}, "causal_attn=false"),
        ({"text_mask_token_id": 999, "block_size": 4}, "mask token 999"),
        ({"bitmtp": {"format_version": 2}}, "format version 2"),
    ],
)
def test_what_we_do_not_implement_is_named(tmp_path, changes, message):
    bonsai(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    refused(tmp_path, message)


def test_packed_bytes_that_are_not_ternary_are_refused(tmp_path):
    bitnet(tmp_path / "bitnet", "autobitlinear")
    checkpoint = Checkpoint(locate(tmp_path / "bitnet"))
    save_model(checkpoint.model, checkpoint.chat(), tmp_path / "ours", "packed", None, CPU)
    edit_tensors(tmp_path / "ours", lambda t: t[f"{UP}.codes"][0, 0].fill_(0b100000), "packed.safetensors")
    edit_tensors(tmp_path / "bitnet", lambda t: t[UP][0].fill_(0b1100))
    for folder in ("ours", "bitnet"):
        refused(tmp_path / folder, "does not hold packed ternary codes")


def test_the_authors_drafting_comes_from_either_file(tmp_path):
    authors(tmp_path)
    edit_json(tmp_path / "sdlm_config.json", block_size=8)
    refused(tmp_path, "disagree on block_size")
    network("qwen3", **QWEN3).config.save_pretrained(tmp_path)
    assert Engine.from_pretrained(tmp_path, "cpu").model.drafting.model_dump() == {"block_size": 8, "mask_token_id": 2}


@pytest.mark.parametrize("clue", ["near the grid", "vocabulary"])
def test_unmarked_latents_never_run_silently_as_floats(tmp_path, clue):
    if clue == "vocabulary":
        save(network("qwen3", vocab_size=151_669).bfloat16(), tmp_path)
    else:
        bonsai(tmp_path)
        edit_tensors(tmp_path, lambda t: [matrix.add_(0.01 * torch.randn_like(matrix)) for matrix in t.values()])
    refused(tmp_path, "model.weights=latent")
    assert Engine.from_pretrained(tmp_path, "cpu", weights="latent").model.quantization.rule == "absmax"
    assert Engine.from_pretrained(tmp_path, "cpu", weights="float").model.quantization is None


def test_groups_of_64_with_nearly_equal_scales_keep_them(tmp_path):
    def nearly_equal(tensors):
        for groups in (tensor.view(-1, 64) for tensor in tensors.values() if tensor.dim() == 2):
            groups[::2] *= 1.01

    bonsai(tmp_path)
    edit_tensors(tmp_path, nearly_equal)
    assert Checkpoint(locate(tmp_path)).model.quantization.group_size == 64


def test_our_shards_open_in_transformers_and_our_packed_folders_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    oracle = bonsai(tmp_path / "source")
    checkpoint = Checkpoint(locate(tmp_path / "source"))
    for storage in ("grid", "packed"):
        save_model(checkpoint.model, checkpoint.chat(), tmp_path / storage, storage, None, CPU)
        assert len(list((tmp_path / storage).glob("*.safetensors"))) > 1
    assert UP + ".codes" in {name for file in (tmp_path / "packed").glob("*.safetensors") for name in load_file(file)}
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "grid")
    assert all(map(torch.equal, reloaded.parameters(), oracle.parameters()))
    with pytest.raises(OSError):
        AutoModelForCausalLM.from_pretrained(tmp_path / "packed")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("bonsai-1.7b", 1_720_028_160),
        ("bitmtp-1.7b-sft", 1_720_028_160),
        ("bitmtp-1.7b-d4", 1_720_028_160),
        ("bitmtp-1.7b-d8", 1_720_028_160),
        ("bonsai-4b", 4_021_784_576),
        ("bitmtp-4b-sft", 4_021_784_576),
        ("bitmtp-4b-d8", 4_021_784_576),
        ("bonsai-8b", 8_188_548_096),
        ("bitnet-2b", 2_412_820_480),
        ("smollm2-135m", 134_515_008),
    ],
)
def test_named_shapes_have_the_published_parameter_counts(name, parameters):
    assert Architecture.from_dict(train_settings(f"model={name}").model.shape).parameters == parameters


def test_the_hub_revision_is_recorded(smollm2):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    origin = Checkpoint(locate(name, revision=smollm2.name)).model.origin
    assert origin.name == name
    assert re.fullmatch("[0-9a-f]{40}", origin.revision)


def test_a_hub_that_answers_in_five_seconds_is_waited_for(hub):
    bonsai(Path("release"))
    commit, hub.first_delay = hub.push("some/model", *Path("release").iterdir()), 4.5
    assert locate("some/model").revision == commit


def test_a_silent_hub_is_one_line_with_the_way_forward_unless_the_model_is_cached(hub, command, monkeypatch):
    bonsai(Path("release"))
    hub.push("some/model", *Path("release").iterdir())
    hub.push("some/other", "release/config.json")
    fetched = locate("some/model")
    monkeypatch.setattr("bitmtp.models.source.HUB_TIMEOUT_SECONDS", 0.1)
    hub.first_delay = 1
    assert locate("some/model") == fetched
    hub.first_delay = 1
    with pytest.raises(SystemExit, match=r"^error: could not fetch some/other .*timed out.* model\.path=FOLDER$"):
        command("train", "model.path=some/other")
    assert not Path("runs").exists()
