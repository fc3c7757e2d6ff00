"""Real chat templates, from those that TRL ships, on small tokenizers of each real layout."""

import json
import re
from functools import cache
from importlib.metadata import distribution

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from bitmtp.data.stories import stories
from bitmtp.models.chat import Chat

LAYOUTS = ("bytes", "llama2", "metaspace")  # the last two are SentencePiece's, before and after Transformers 4.35
# The tokens that end a turn. The first is the tokenizer's EOS.
ENDS = {
    "qwen3": ["<|im_end|>"],
    "bonsai": ["<|im_end|>"],
    "bitnet": ["<|eot_id|>"],
    "qwen2_5": ["<|im_end|>"],
    "qwen3_thinking_2507": ["<|im_end|>"],
    "smollm2": ["<|im_end|>"],
    "llama3_2": ["<|eot_id|>"],
    "mistral_7b_v0_3": ["</s>"],
    "gemma3": ["<eos>", "<end_of_turn>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "deepseek_r1_distill": ["<\uff5cend▁of▁sentence\uff5c>"],
}
CONTROL = re.compile(r"<[|\uff5c][\w▁]+[|\uff5c]>|\[/?[A-Z_]{4,}\]|<start_of_turn>")


def template(family):
    if family == "bonsai":  # it is Qwen3's, with thinking always off
        return template("qwen3").replace("enable_thinking is defined and enable_thinking is false", "true")
    if family == "bitnet":  # as in BitNet's, the header ends in a space that merges into a reply's first word
        turns = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}<|eot_id|>{% endfor %}"
        return turns + "{{ 'Assistant: ' if add_generation_prompt }}"
    return distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text()


@cache
def _vocabulary(layout):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False) if layout == "bytes" else pre_tokenizers.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if layout == "bytes" else list(map(chr, range(33, 127)))
    texts = (f"{story.question} {story.solution} déjà" for story in stories("test")[:50])
    backend.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    if layout == "bytes":
        backend.decoder = decoders.ByteLevel()
        return backend.to_str()
    learned = json.loads(backend.to_str())["model"]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    merges = list(map(tuple, learned["merges"]))
    backend = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges, byte_fallback=True))
    if layout == "llama2":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend.to_str()


def real_chat(family, layout="bytes", thinking=None, adds_bos=False):
    source, backend = template(family), Tokenizer.from_str(_vocabulary(layout))
    backend.add_special_tokens(["<s>", *ENDS[family], *CONTROL.findall(source)])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", backend.token_to_id("<s>"))])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=ENDS[family][0], chat_template=source
    )
    return Chat(tokenizer, list(map(backend.token_to_id, ENDS[family])), thinking)
