"""GGUF files, read back by the `gguf` package and, where it is installed, run by llama.cpp."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

from bitmtp import BitMTPError, Engine
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.gguf.blocks import Q2_0, encode
from bitmtp.models.gguf.writer import save_gguf
from bitmtp.models.source import locate
from bitmtp.quant.packing import PackedMatrix
from bitmtp.quant.ternary import Ternary
from tests.checkpoints import TERNARY_FORMS
from tests.helpers import edit_json, files_under, questions, relative_error


def export(folder, path, block_type):
    checkpoint = Checkpoint(locate(folder))
    assert save_gguf(checkpoint.model, checkpoint.chat(), path, block_type, "", {}) == 0
    return path


@pytest.mark.parametrize("form", ["bonsai-fp16-with-noise", "bonsai-bf16-untied-sharded"])
def test_q4_0_holds_every_weight_exactly(tmp_path, form):
    oracle = TERNARY_FORMS[form](tmp_path / "source")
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


@pytest.mark.parametrize("block_type", ["q2_0", "q4_0"])
@pytest.mark.parametrize("form", ["bonsai-fp16-with-noise", "bonsai-bf16-untied-sharded", "llama-groups-of-64"])
def test_llama_cpp_computes_the_engines_logits(tmp_path, form, block_type):
    llama_cpp = pytest.importorskip("llama_cpp", reason="pip install llama-cpp-python")
    TERNARY_FORMS[form](tmp_path / "source")
    path = export(tmp_path / "source", tmp_path / "model.gguf", block_type)
    theirs, ours = (
        llama_cpp.Llama(str(path), logits_all=True, verbose=False),
        Engine.from_pretrained(tmp_path / "source"),
    )
    text = " ".join(question[0]["content"] for question in questions(4)) + "<|im_end|> naïve 猫\n\n"
    ids = ours.encode(text)
    assert theirs.tokenize(text.encode(), special=True) == ids
    theirs.eval(ids)
    assert relative_error(torch.tensor(theirs.scores[: len(ids)]), ours.logits(ids)) < 0.1


@pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp's programs on PATH")
def test_llama_cpp_continues_a_trained_model_as_the_engine_does(run, tmp_path):
    engine, path = Engine.from_pretrained(run), export(run, tmp_path / "model.gguf", "q4_0")
    prompt = engine.chat.tokenizer.apply_chat_template(questions(1)[0], tokenize=False, add_generation_prompt=True)
    done = subprocess.run(["llama-simple", "-m", path, "-n", "5", prompt], capture_output=True, check=True, text=True)
    assert done.stdout == prompt + engine.generate(prompt, max_new_tokens=5).text + "\n"
