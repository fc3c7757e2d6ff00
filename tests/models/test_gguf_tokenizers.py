"""The tokenizer, template and stop tokens that a GGUF file gives."""

import json
import random
import shutil

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

from bitmtp import BitMTPError
from tests.gguf_files import (
    encoded,
    llama_cpp_ids,
    metadata_of,
    opened,
    tensors_of,
    ternary_network,
    vocabulary_of,
    write_gguf,
)
from tests.helpers import questions, small_chat

PIECES = [*"aZ9 \n\t.'é猫🙂", "  ", "\r\n", "1234", "'LL", " the", " together", "<|im_end|>", "<think>", "[PAD332]"]


def random_text(pieces=PIECES):
    return "".join(random.Random(0).choices(pieces, k=3000))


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


def with_tokenizer(bonsai_gguf, tokenizer, pre):
    metadata, tensors = bonsai_gguf
    size = max(333, len(tokenizer))
    embedding = {"token_embd.weight": encoded(np.ones((size, 256), np.float32), "PQ2_0")}
    keys = vocabulary_of(tokenizer, pre, size) | {"tokenizer.ggml.bos_token_id": tokenizer.bos_token_id}
    write_gguf("vocabulary.gguf", metadata | keys, {})  # llama.cpp does not know PQ2_0
    return opened(write_gguf("model.gguf", metadata | keys, tensors | embedding)).chat()


@pytest.mark.parametrize("pre", ["gpt-2", "qwen2", "llama-bpe", "smollm"])
def test_tokens_are_the_original_tokenizers_and_llama_cpps(bonsai_gguf, pre, request):
    original = {
        "gpt-2": lambda: small_chat().tokenizer,
        "qwen2": qwen_tokenizer,
        "llama-bpe": llama_3_tokenizer,
        "smollm": lambda: PreTrainedTokenizerFast.from_pretrained(request.getfixturevalue("smollm2")),
    }[pre]()
    chat, text = with_tokenizer(bonsai_gguf, original, pre), random_text()
    assert chat.backend.get_vocab() == original.backend_tokenizer.get_vocab()
    decomposed = random_text(
        [*PIECES, "e\N{COMBINING ACUTE ACCENT}"]
    )  # Qwen's tokenizer joins these; llama.cpp does not
    assert chat.encode(decomposed) == original.backend_tokenizer.encode(decomposed).ids
    assert chat.decode(chat.encode(text)[len(chat.opening) :], special=True) == text
    if shutil.which("llama-tokenize"):
        assert chat.encode(text) == llama_cpp_ids("vocabulary.gguf", text)


def test_bonsais_file_stops_at_both_ends_and_keeps_think_tags_as_text(bonsai_gguf):
    original = qwen_tokenizer()
    original.eos_token = "<|im_end|>"
    chat = with_tokenizer(bonsai_gguf, original, "qwen2")
    assert list(chat.eos_ids) == original.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    assert chat.decode(chat.encode("<think>a<|im_end|>")) == "<think>a"


def test_a_role_does_not_make_an_ordinary_token_special(bonsai_gguf):
    stop = small_chat().backend.token_to_id(".")
    roles = {f"tokenizer.ggml.{role}_token_id": stop for role in ("bos", "padding", "unknown")}
    chat = opened(write_gguf("model.gguf", bonsai_gguf[0] | roles, bonsai_gguf[1])).chat()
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


def test_a_files_template_runs_in_the_sandbox(bonsai_gguf):
    template = {"tokenizer.chat_template": "{{ messages.__class__.__mro__[1].__subclasses__() }}"}
    with pytest.raises(BitMTPError, match="unsafe"):
        opened(write_gguf("model.gguf", bonsai_gguf[0] | template, bonsai_gguf[1])).chat().render(questions(1)[0])
