"""GGUF files that are damaged, or that ask for what we do not implement."""

import random
import struct
from pathlib import Path

import numpy as np
import pytest

from bitmtp import BitMTPError
from tests.gguf_files import (
    UP,
    encoded,
    opened,
    refused,
    save_as_gguf,
    ternary_network,
    weights_of,
    with_bytes,
    write_gguf,
)

pytestmark = pytest.mark.usefixtures("several_slabs")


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
def test_settings_that_we_do_not_implement_are_named(bonsai_gguf, changes, message):
    refused(write_gguf("model.gguf", bonsai_gguf[0] | changes, bonsai_gguf[1]), message)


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
def test_a_bad_tensor_is_named(bonsai_gguf, change, message, weights):
    refused(write_gguf("model.gguf", bonsai_gguf[0], bonsai_gguf[1] | change(bonsai_gguf[1])), message, weights=weights)


def test_a_file_that_goes_after_it_was_opened_is_named(bonsai_gguf):
    checkpoint = opened(path := write_gguf("model.gguf", *bonsai_gguf))
    path.unlink()
    with pytest.raises(BitMTPError, match=r"in model\.gguf cannot be read"):
        checkpoint.shards.read("model.norm.weight")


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
def test_an_absurd_header_is_refused(bonsai_gguf, start, data, message):
    with (path := write_gguf("model.gguf", *bonsai_gguf)).open("r+b") as file:
        file.seek(start)
        file.write(data)
    refused(path, message)


def test_a_file_that_is_cut_anywhere_is_refused_on_opening():
    whole = save_as_gguf(ternary_network("qwen3", 64, tie_word_embeddings=False), "model.gguf", "Q2_0").read_bytes()
    for length in [*range(4, 8000, 199), *range(len(whole) - 32, 0, -4001)]:
        Path("cut.gguf").write_bytes(whole[:length])
        with pytest.raises(BitMTPError, match="truncated or damaged"):
            opened("cut.gguf")


def test_a_changed_byte_of_the_header_never_gives_a_traceback(bonsai_gguf):
    whole, rng, errors = write_gguf("model.gguf", *bonsai_gguf).read_bytes(), random.Random(0), 0
    places = [*range(800), *range(whole.index(b"tokenizer.ggml.eos"), whole.index(b"output_norm.weight") + 50)]
    for place in rng.sample(places, 150):
        Path("changed.gguf").write_bytes(whole[:place] + rng.randbytes(1) + whole[place + 1 :])
        try:
            weights_of("changed.gguf")
        except BitMTPError:
            errors += 1
    assert errors > 100
