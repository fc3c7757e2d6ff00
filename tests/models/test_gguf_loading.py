"""Opening GGUF files: llama-quantize's, those built from descriptions, damaged ones, and the Hub's."""

import json
import random
import re
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

from bitmtp import BitMTPError, Engine
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.gguf import tensors as gguf_tensors
from bitmtp.models.source import locate
from bitmtp.quant.packing import PackedMatrix, dense
from tests.gguf_files import (
    encoded,
    llama_cpp,
    llama_cpp_ids,
    llama_cpp_logits,
    metadata_of,
    needs_llama_cpp,
    save_as_gguf,
    stored_name,
    tensors_of,
    ternary_network,
    vocabulary_of,
    write_gguf,
)
from tests.helpers import DEVICE, DRAFTER, questions, quick, relative_error, small_chat
from tests.training.hooks import Signal, adding

CPU = torch.device("cpu")
UP = "blk.0.ffn_up.weight"
PROMPT = questions(1)[0][0]["content"]
PIECES = [*"aZ9 \n\t.'é猫🙂", "  ", "\r\n", "1234", "'LL", " the", " together", "<|im_end|>", "<think>", "[PAD332]"]


def opened(path, **options):
    return Checkpoint(locate(path), **options)


def weights_of(path, **options):
    return dict(opened(path, **options).model.weights(CPU))


def refused(path, message, **options):
    with pytest.raises(BitMTPError, match=re.escape(message)) as error:
        checkpoint = opened(path, **options)
        checkpoint.chat(), list(checkpoint.model.weights(CPU))
    assert str(error.value).isprintable() and len(str(error.value)) < 400


def assert_holds(path, oracle, **options):
    weights = weights_of(path, **options)
    assert weights.keys() == dict(oracle.named_parameters()).keys()
    for name, parameter in oracle.named_parameters():
        assert torch.equal(dense(weights[name]).float(), parameter), name


def random_text(pieces=PIECES):
    return "".join(random.Random(0).choices(pieces, k=3000))


@pytest.fixture(autouse=True)
def several_slabs(monkeypatch):
    monkeypatch.setattr(gguf_tensors, "SLAB_WEIGHTS", 50_000)


@pytest.fixture(scope="module")
def bonsai():
    """The metadata and tensors of a file like Ternary Bonsai's."""
    torch.manual_seed(0)
    model = ternary_network("qwen3", 128)
    return metadata_of(model), tensors_of(model, "PQ2_0")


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


def qwen_tokenizer():
    learned = json.loads(small_chat().backend.to_str())["model"]
    tokenizer = Qwen2Tokenizer(vocab=learned["vocab"], merges=list(map(tuple, learned["merges"])))
    tokenizer.add_tokens([AddedToken("<|im_end|>", special=True), AddedToken("<think>", normalized=False)])
    return tokenizer


def llama_3_tokenizer():
    """With a word that no merges lead to, and numbers of up to three digits."""
    learned = json.loads(small_chat().backend.to_str())["model"]
    vocabulary = {token.replace("<|im_end|>", "<unused>"): id_ for token, id_ in learned["vocab"].items()} | {
        "123": 320
    }
    backend = Tokenizer(models.BPE(vocabulary, list(map(tuple, learned["merges"])), ignore_merges=True))
    qwens = json.loads(qwen_tokenizer().backend_tokenizer.to_str())["pre_tokenizer"]["pretokenizers"][0]
    words = pre_tokenizers.Split(Regex(qwens["pattern"]["Regex"].replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"])
    backend.post_processor = processors.TemplateProcessing("<|begin_of_text|> $A", None, [("<|begin_of_text|>", 321)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|begin_of_text|>", eos_token="<|end_of_text|>")


def with_tokenizer(bonsai, tokenizer, pre):
    metadata, tensors = bonsai
    size = max(333, len(tokenizer))
    embedding = {"token_embd.weight": encoded(np.ones((size, 256), np.float32), "PQ2_0")}
    keys = vocabulary_of(tokenizer, pre, size) | {"tokenizer.ggml.bos_token_id": tokenizer.bos_token_id}
    write_gguf("vocabulary.gguf", metadata | keys, {})  # llama.cpp does not know PQ2_0
    return opened(write_gguf("model.gguf", metadata | keys, tensors | embedding)).chat()


@pytest.mark.parametrize("pre", ["gpt-2", "qwen2", "llama-bpe", "smollm"])
def test_tokens_are_the_original_tokenizers_and_llama_cpps(bonsai, pre, request):
    original = {
        "gpt-2": lambda: small_chat().tokenizer,
        "qwen2": qwen_tokenizer,
        "llama-bpe": llama_3_tokenizer,
        "smollm": lambda: PreTrainedTokenizerFast.from_pretrained(request.getfixturevalue("smollm2")),
    }[pre]()
    chat, text = with_tokenizer(bonsai, original, pre), random_text()
    assert chat.backend.get_vocab() == original.backend_tokenizer.get_vocab()
    decomposed = random_text(
        [*PIECES, "e\N{COMBINING ACUTE ACCENT}"]
    )  # Qwen's tokenizer joins these; llama.cpp does not
    assert chat.encode(decomposed) == original.backend_tokenizer.encode(decomposed).ids
    assert chat.decode(chat.encode(text)[len(chat.opening) :], special=True) == text
    if shutil.which("llama-tokenize"):
        assert chat.encode(text) == llama_cpp_ids("vocabulary.gguf", text)


def test_bonsais_file_stops_at_both_ends_and_keeps_think_tags_as_text(bonsai):
    original = qwen_tokenizer()
    original.eos_token = "<|im_end|>"
    chat = with_tokenizer(bonsai, original, "qwen2")
    assert list(chat.eos_ids) == original.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    assert chat.decode(chat.encode("<think>a<|im_end|>")) == "<think>a"


def test_a_role_does_not_make_an_ordinary_token_special(bonsai):
    stop = small_chat().backend.token_to_id(".")
    roles = {f"tokenizer.ggml.{role}_token_id": stop for role in ("bos", "padding", "unknown")}
    chat = opened(write_gguf("model.gguf", bonsai[0] | roles, bonsai[1])).chat()
    assert chat.decode(chat.encode("a . b")) == "a . b"


@pytest.mark.parametrize("name", ["bitnet-b1.58", "bitnet-25"])
def test_microsofts_file_gets_the_template_pre_tokenizer_and_stop_that_it_lacks(name):
    model, original = ternary_network("bitnet", None), llama_3_tokenizer()
    original.chat_template = "{{ 'Human: ' + messages[0]['content'] + '\\n\\nBITNETAssistant: ' + eos_token }}"
    metadata = metadata_of(model) | vocabulary_of(original, None, 333) | {"tokenizer.ggml.bos_token_id": 321}
    renamed = {key.replace("bitnet-b1.58", name): value for key, value in metadata.items()}
    chat = opened(write_gguf("model.gguf", renamed | {"general.architecture": name}, tensors_of(model, "I2_S"))).chat()
    messages = [{"role": "system", "content": "Be brief. "}, {"role": "user", "content": "1234"}]
    assert chat.encode_prompt(messages) == original.encode("System: Be brief.<|eot_id|>User: 1234<|eot_id|>Assistant: ")
    assert chat.eos_ids == (322, 323)


def test_a_files_template_runs_in_the_sandbox(bonsai):
    template = {"tokenizer.chat_template": "{{ messages.__class__.__mro__[1].__subclasses__() }}"}
    with pytest.raises(BitMTPError, match="unsafe"):
        opened(write_gguf("model.gguf", bonsai[0] | template, bonsai[1])).chat().render(questions(1)[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "qwen35"}, "general.architecture='qwen35'"),
        ({"general.architecture": "bitnet"}, "general.architecture='bitnet'"),
        ({"general.architecture": "qwen35", "prism.hadamard.version": 1}, "Bonsai 2"),
        ({"prism.hadamard.block_size": 1024}, "prism.hadamard.block_size"),
        ({"general.type": "adapter"}, "general.type='adapter'"),
        ({"split.count": 2}, "llama-gguf-split --merge"),
        ({"qwen3.expert_count": 8}, "qwen3.expert_count=8"),
        ({"qwen3.attention.sliding_window": 64}, "qwen3.attention.sliding_window=64"),
        ({"qwen3.final_logit_softcapping": 30.0}, "qwen3.final_logit_softcapping=30.0"),
        ({"qwen3.rope.scaling.attn_factor": 1.5}, "qwen3.rope.scaling.attn_factor=1.5"),
        ({"qwen3.rope.scaling.type": "longrope"}, "rope.scaling.type"),
        ({"qwen3.rope.dimension_count": 32}, "rope.dimension_count"),
        ({"qwen3.attention.head_count": [4] * 500}, "attention.head_count"),
        ({"qwen3.attention.head_count": 0}, "attention.head_count"),
        ({"qwen3.attention.layer_norm_rms_epsilon": None}, "layer_norm_rms_epsilon"),
        ({"qwen3.block_count": 2**32 - 1}, "qwen3.block_count"),
        ({"qwen3.block_count": 2}, "model.layers.1.input_layernorm.weight is missing"),
        ({"qwen3.feed_forward_length": 256}, "has shape [512, 256], not [256, 256]"),
        ({"qwen3.vocab_size": 334}, "but it has 333 tokens"),
        ({"tokenizer.ggml.model": "llama"}, "tokenizer.ggml.model='llama'"),
        ({"tokenizer.ggml.pre": "tekken"}, "tokenizer.ggml.pre='tekken'"),
        ({"tokenizer.ggml.pre": None}, "tokenizer.ggml.pre=None"),
        ({"tokenizer.ggml.eos_token_id": 333}, "special ids"),
        ({"tokenizer.ggml.tokens": ["a"] * 333}, "holds a token twice"),
        ({"tokenizer.ggml.merges": ["Ġth e?"]}, "cannot read the tokenizer"),
        ({"tokenizer.ggml.merges": ["<|im_start|> <|im_start|>"]}, "gives no token"),
        ({"tokenizer.chat_template.../../x": "text"}, "templates"),
        ({"qwen3.\x1b[2J": 1}, "is not a name"),
        ({"bitmtp": '{"format_version": 2}'}, "format version 2"),
        ({"bitmtp": "[" * 100_000}, "bitmtp key"),
    ],
)
def test_settings_that_we_do_not_implement_are_named(bonsai, changes, message):
    refused(write_gguf("model.gguf", bonsai[0] | changes, bonsai[1]), message)


def with_bytes(tensor, start, *values):
    shape, type_id, data = tensor
    data = data.copy()
    data[-1, start : start + len(values)] = values
    return shape, type_id, data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {UP: None}, "mlp.up_proj.weight is missing"),
        (lambda t: {"blk.0.ffn_up.scale": encoded(np.ones(1, np.float32), "F32")}, "blk.0.ffn_up.scale"),
        (lambda t: {"rope_freqs.weight": encoded(np.ones(32, np.float32), "F32")}, "rope_freqs.weight"),
        (lambda t: {"lm_head.weight": t["token_embd.weight"]}, "'lm_head.weight'"),
        (lambda t: {UP: (t[UP][0], 143, t[UP][2])}, "has type 143"),
        (lambda t: {UP: (t[UP][0], 41, t[UP][2])}, f"{UP} does not fit"),
        (lambda t: {UP: ((2**40, 2**40), *t[UP][1:])}, f"{UP} does not fit"),
        (lambda t: {UP: with_bytes(t[UP], 33, 0b11000000)}, "a code other than -1, 0 and 1"),
        (lambda t: {UP: with_bytes(t[UP], 0, 0x00, 0x7C)}, "not finite"),
        (lambda t: {"token_embd.weight": ((333, 256), 24, np.zeros(333 * 256, np.uint8))}, "has type I8"),
        (lambda t: {"output_norm.weight": encoded(np.full(256, np.nan, np.float32), "F32")}, "not finite"),
    ],
)
@pytest.mark.parametrize("weights", ["auto", "float"])
def test_a_bad_tensor_is_named(bonsai, change, message, weights):
    refused(write_gguf("model.gguf", bonsai[0], bonsai[1] | change(bonsai[1])), message, weights=weights)


def test_a_third_meaning_of_id_42_is_not_misread():
    refused(save_as_gguf(ternary_network("qwen3", 128), "model.gguf", "scale last"), "a code other than -1, 0 and 1")


@pytest.mark.parametrize(
    ("start", "data", "message"),
    [
        (0, b"version https://git-lfs", "nor a GGUF file"),
        (4, struct.pack(">I", 3), "little-endian"),
        (8, struct.pack("<Q", 2**60), "tensors, and the limit"),
        (16, struct.pack("<Q", 2**60), "keys, and the limit"),
        (24, struct.pack("<Q", 2**64 - 1), "runs past the end"),
        (52, struct.pack("<IIQ", 9, 8, 2**40), "items in an array"),
        (52, struct.pack("<I", 77), "unknown type 77"),
    ],
)
def test_an_absurd_header_is_refused(bonsai, start, data, message):
    with (path := write_gguf("model.gguf", *bonsai)).open("r+b") as file:
        file.seek(start)
        file.write(data)
    refused(path, message)


def test_a_file_that_is_cut_anywhere_is_refused_on_opening():
    whole = save_as_gguf(ternary_network("qwen3", 64, tie_word_embeddings=False), "model.gguf", "Q2_0").read_bytes()
    for length in [*range(4, 8000, 199), *range(len(whole) - 32, 0, -4001)]:
        Path("cut.gguf").write_bytes(whole[:length])
        with pytest.raises(BitMTPError, match="truncated or damaged"):
            opened("cut.gguf")


def test_a_changed_byte_of_the_header_never_gives_a_traceback(bonsai):
    whole, rng, errors = write_gguf("model.gguf", *bonsai).read_bytes(), random.Random(0), 0
    places = [*range(800), *range(whole.index(b"tokenizer.ggml.eos"), whole.index(b"output_norm.weight") + 50)]
    for place in rng.sample(places, 150):
        Path("changed.gguf").write_bytes(whole[:place] + rng.randbytes(1) + whole[place + 1 :])
        try:
            weights_of("changed.gguf")
        except BitMTPError:
            errors += 1
    assert errors > 100


def test_evaluation_and_training_resume_on_a_file_unless_it_has_changed(command, bonsai):
    def change(value):
        write_gguf("model.gguf", bonsai[0], bonsai[1] | {UP: with_bytes(bonsai[1][UP], 5, value)})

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


def test_a_folder_opens_its_only_file_or_names_the_choices(bonsai):
    Path("downloads").mkdir()
    Path("downloads/LICENSE").write_text("Another model's.")
    Path("downloads/._a.gguf").write_text("What macOS leaves on a USB stick.")
    first = write_gguf("downloads/a.gguf", *bonsai)
    assert locate("downloads").path == first
    assert (opened(first).files.licences(), opened(first).model.origin.name) == ({}, "a.gguf")
    shutil.copy(first, "downloads/b.gguf")
    refused("downloads", "model.path=downloads/FILE with one of 'a.gguf', 'b.gguf'")
    refused("downloads/c/d.gguf", "is not a folder or a GGUF file")


def test_only_the_chosen_file_of_a_repository_is_fetched_and_then_serves_offline(bonsai, hub, monkeypatch):
    Path("config.json").write_text("{}")
    files = [write_gguf(name, *bonsai) for name in ("a[1].gguf", "b.gguf")]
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
