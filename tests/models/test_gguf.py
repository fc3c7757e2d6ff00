"""Our GGUF exports, read back by us and by the `gguf` package and, where it is installed, run by llama.cpp."""

import json
import os
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from tokenizers import AddedToken, normalizers
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

from bitmtp import BitMTPError, Engine
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.gguf.blocks import Q2_0, encode
from bitmtp.models.gguf.writer import save_gguf
from bitmtp.models.source import locate
from bitmtp.quant.packing import PackedMatrix, dense
from bitmtp.quant.ternary import Ternary
from tests.checkpoints import TERNARY_FORMS, bitnet
from tests.gguf_files import llama_cpp, llama_cpp_ids, llama_cpp_logits, needs_llama_cpp, stored_name
from tests.helpers import edit_json, files_under, questions, relative_error, small_chat

CPU = torch.device("cpu")
FORMS = {
    name: TERNARY_FORMS[name] for name in ("bonsai-fp16-with-noise", "bonsai-bf16-untied-sharded", "llama-groups-of-64")
}
FORMS["llama-by-bitnets-rule"] = lambda folder: bitnet(folder, "autobitlinear", family="llama")
TEXT = " ".join(question[0]["content"] for question in questions(4)) + "<|im_end|> naïve 猫\n\nA"


def export(folder, path, block_type):
    checkpoint = Checkpoint(locate(folder))
    assert save_gguf(checkpoint.model, checkpoint.chat(), path, block_type, "", {}) == 0
    return path


@pytest.mark.parametrize("form", ["bonsai-fp16-with-noise", "bonsai-bf16-untied-sharded"])
def test_q4_0_holds_every_weight_exactly(tmp_path, form):
    oracle = FORMS[form](tmp_path / "source")
    reader = gguf.GGUFReader(export(tmp_path / "source", tmp_path / "model.gguf", "q4_0"))
    stored = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    for name, parameter in oracle.named_parameters():
        assert np.array_equal(stored.pop(names.get_name(name, (".weight",))), parameter.detach())
    assert not stored


def test_q2_0_blocks_have_the_documented_bytes():
    codes = torch.tensor([[-1, 0, 1, 1] + [0] * 123 + [-1]], dtype=torch.int8)
    blocks = encode(PackedMatrix.pack(Ternary(codes, torch.tensor([[1.5]])), 128), Q2_0).numpy().tobytes()
    assert blocks == b"\x00\x3e" + bytes([0b10100100] + [0x55] * 15) + b"\x00\x3e" + bytes([0x55] * 15 + [0b00010101])


def test_qwens_tokenizer_is_recognised(tmp_path):
    TERNARY_FORMS["bonsai-fp16-with-noise"](tmp_path / "source")
    learned = json.loads((tmp_path / "source/tokenizer.json").read_text())["model"]
    Qwen2Tokenizer(vocab=learned["vocab"], merges=list(map(tuple, learned["merges"]))).save_pretrained(
        tmp_path / "source"
    )
    reader = gguf.GGUFReader(export(tmp_path / "source", tmp_path / "model.gguf", "q4_0"))
    assert reader.fields["tokenizer.ggml.pre"].contents() == "qwen2"


def test_exports_keep_the_sources_tokens_and_sampling_and_follow_the_umask(command, tmp_path):
    TERNARY_FORMS["bonsai-fp16-with-noise"](source := tmp_path / "source")
    edit_json(source / "tokenizer_config.json", bos_token="<|im_start|>", pad_token="<|mask|>")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    # As in Llama 3, the token that ends a turn is the last of three.
    defaults = {"eos_token_id": [40, 41, tokenizer.eos_token_id], "do_sample": True, "temperature": 0.5, "top_k": 20}
    (source / "generation_config.json").write_text(json.dumps(defaults))
    umask = os.umask(0o002)
    try:
        command("export", "model.path=source", "out=out/packed")
        command("export", "model.path=out/packed", "out=out/model.gguf", "gguf_type=q4_0")
    finally:
        os.umask(umask)
    assert json.loads(Path("out/packed/generation_config.json").read_text()) == defaults
    assert {path.stat().st_mode & 0o777 for path in files_under("out")} == {0o664}
    fields = {name: field.contents() for name, field in gguf.GGUFReader("out/model.gguf").fields.items()}
    assert (fields["general.sampling.temp"], fields["general.sampling.top_k"]) == (0.5, 20)
    ids = [fields[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eos", "padding", "eot", "eom")]
    assert ids == [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, 40, 41]


def test_bitnet_is_refused_and_leaves_no_file(tmp_path):
    TERNARY_FORMS["bitnet-multiplies"](tmp_path / "source")
    with pytest.raises(BitMTPError, match="use format=packed"):
        export(tmp_path / "source", tmp_path / "model.gguf", "q2_0")
    assert list(tmp_path.iterdir()) == [tmp_path / "source"]


def test_a_scale_beyond_fp16_is_refused(tmp_path):
    FORMS["bonsai-bf16-untied-sharded"](tmp_path / "source")
    checkpoint = Checkpoint(locate(tmp_path / "source"))
    weights = dict(checkpoint.model.weights(CPU))
    weights["lm_head.weight"].scales[0, 0] = 1e5
    model = replace(checkpoint.model, weights=lambda _: iter(weights.items()))
    with pytest.raises(BitMTPError, match=r"lm_head\.weight has a scale beyond"):
        save_gguf(model, checkpoint.chat(), tmp_path / "model.gguf", "q4_0", "", {})
    assert list(tmp_path.iterdir()) == [tmp_path / "source"]


@pytest.mark.parametrize("stated", [{"factor": None}, {"factor": 4.0, "partial_rotary_factor": 1.0}])
def test_yarn_is_exported_however_a_config_states_it(tmp_path, stated):
    FORMS["llama-groups-of-64"](source := tmp_path / "source")
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 128} | stated
    edit_json(source / "config.json", rope_parameters=rope, max_position_embeddings=512)
    paths = source, export(source, tmp_path / "model.gguf", "q4_0")
    assert torch.equal(*(Checkpoint(locate(path)).model.architecture.rotary_table(500) for path in paths))


@pytest.mark.parametrize("form", FORMS)
def test_a_newer_llama_cpp_computes_the_engines_logits_from_q2_0(tmp_path, form):
    bindings = pytest.importorskip("llama_cpp", reason="pip install llama-cpp-python")
    FORMS[form](tmp_path / "source")
    path = export(tmp_path / "source", tmp_path / "model.gguf", "q2_0")
    theirs, ours = (
        bindings.Llama(str(path), logits_all=True, verbose=False),
        Engine.from_pretrained(tmp_path / "source"),
    )
    ids = ours.encode(TEXT)
    assert theirs.tokenize(TEXT.encode(), special=True) == ids
    theirs.eval(ids)
    assert relative_error(torch.tensor(theirs.scores[: len(ids)]), ours.logits(ids)) < 0.1


@needs_llama_cpp
@pytest.mark.parametrize("form", FORMS)
def test_llama_cpp_computes_the_engines_logits_from_a_default_export(command, form):
    FORMS[form](Path("source"))
    command("export", "model.path=source", "out=model.gguf")
    engine, prompt = Engine.from_pretrained("source", "cpu", kernels="reference"), TEXT.partition("<")[0]
    assert llama_cpp_ids("model.gguf", TEXT) == engine.encode(TEXT)
    assert relative_error(llama_cpp_logits("model.gguf", prompt), engine.logits(engine.encode(prompt))[-1]) < 0.1


@needs_llama_cpp
def test_the_readmes_export_runs_in_llama_cpp_and_here_as_its_source_does(command, run):
    Path("runs").mkdir()
    Path("runs/finished.txt").write_text(f"{run}\n")
    command("export", "out=model.gguf")
    engine, reopened = Engine.from_pretrained(run), Engine.from_pretrained("model.gguf")
    prompt = engine.chat.render(question := questions(1)[0])
    expected = engine.generate(prompt, max_new_tokens=5).text
    assert llama_cpp("simple", "-m", "model.gguf", "-n", 5, prompt) == prompt + expected + "\n"
    ours, again = (model.generate(question, "fused") for model in (engine, reopened))
    assert (again.token_ids, again.passes) == (ours.token_ids, ours.passes)


def assert_same_model(*paths):
    first, second = (Checkpoint(locate(path)) for path in paths)
    for field in ("quantization", "drafting", "origin"):
        assert getattr(first.model, field) == getattr(second.model, field)
    assert torch.equal(*(each.model.architecture.rotary_table(500) for each in (first, second)))
    assert first.model.architecture.config.rms_norm_eps == second.model.architecture.config.rms_norm_eps
    for (name, ours), (other, theirs) in zip(first.model.weights(CPU), second.model.weights(CPU), strict=True):
        assert name == other and type(ours) is type(theirs)
        if isinstance(ours, PackedMatrix):
            assert torch.equal(ours.codes, theirs.codes) and ours.scales.dtype == theirs.scales.dtype
        assert torch.equal(dense(ours).float(), dense(theirs).float())
    described = [each.chat().fingerprint() for each in (first, second)]
    assert json.loads(described[0][0]) == json.loads(described[1][0]) and described[0][1:] == described[1][1:]


@pytest.mark.parametrize(
    ("form", "block_type"),
    [("bonsai-bf16-untied-sharded", "q2_0"), ("llama-groups-of-64", "q4_0"), ("llama-by-bitnets-rule", "q4_0")],
)
def test_an_export_opens_as_its_source_and_goes_back_into_a_folder(command, form, block_type):
    FORMS[form](source := Path("source"))
    tokenizer = small_chat().tokenizer  # with what GGUF's own keys cannot say
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.backend_tokenizer.add_tokens([AddedToken("<|mask|>", lstrip=True, special=True)])
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(source)
    (source / "LICENSE").write_text("Be kind.")
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [40, 41, 42, 0], "top_k": 20}))
    command("export", "model.path=source", "out=packed", "model.int8_activations=false", "model.thinking=true")
    command("export", "model.path=packed", "out=model.gguf", f"gguf_type={block_type}")
    command("export", "model.path=model.gguf", "out=again")
    assert_same_model("packed", "model.gguf")
    assert_same_model("packed", "again")
    for name in ("LICENSE", "generation_config.json"):
        assert Path("again", name).read_text() == Path("packed", name).read_text()


@needs_llama_cpp
def test_an_export_that_was_requantised_is_read_as_it_now_is(run):
    export(run, Path("ours.gguf"), "q4_0")
    llama_cpp("quantize", "--allow-requantize", "ours.gguf", "model.gguf", "TQ2_0", 1)
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader("model.gguf").tensors}
    model = Checkpoint(locate("model.gguf")).model
    assert model.drafting == Checkpoint(locate(run)).model.drafting and not model.quantization.embedding
    assert all(np.array_equal(dense(weight), stored[stored_name(name)]) for name, weight in model.weights(CPU))


def test_an_export_says_that_it_leaves_a_drafter_out(command, drafter_run):
    assert "The drafter is left out" in command("export", f"model.path={drafter_run}", "out=model.gguf")
    assert Checkpoint(locate("model.gguf")).model.drafter is None
