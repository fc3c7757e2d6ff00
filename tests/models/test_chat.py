from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from bitmtp.models.chat import CHATML, Chat
from tests.helpers import small_chat

CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "How many plums?"},
    {"role": "assistant", "content": "How many plums?"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "The answer is 7 ✓\nreally"},
]
TEMPLATES = {
    "chatml": CHATML,
    # As in Bonsai's, only the latest reply opens with an empty think block.
    "thinking": "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think>\n\n</think>\n\n' if loop.last and m.role == 'assistant' }}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n<think>\n\n</think>\n\n' if add_generation_prompt }}",
    # As in BitNet's, the header ends in a space that would merge into the reply's first word.
    "spaced": "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}<|im_end|>{% endfor %}"
    "{{ 'Assistant: ' if add_generation_prompt }}",
}


def chat_with(template, bos):
    tokenizer = small_chat(420).tokenizer
    tokenizer.chat_template = TEMPLATES[template]
    if bos:
        tokenizer.bos_token = "<|im_start|>"
        opening = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
        tokenizer.backend_tokenizer.post_processor = opening
    return Chat(tokenizer)


def check_replies(chat):
    ids, in_reply = chat.encode_conversation(CONVERSATION)
    runs = [[id_ for id_, _ in run] for kept, run in groupby(zip(ids, in_reply, strict=True), lambda p: p[1]) if kept]
    assert [chat.tokenizer.decode(run) for run in runs] == [m["content"] + "<|im_end|>" for m in CONVERSATION[2::2]]
    prompt = chat.encode_prompt(CONVERSATION[:-1])
    assert ids[: len(prompt) + len(runs[-1])] == prompt + runs[-1]
    return prompt


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("template", TEMPLATES)
def test_exactly_the_replies_are_supervised_after_the_ids_that_generation_sees(template, bos):
    prompt = check_replies(chat_with(template, bos))
    assert prompt[:2].count(1) == (bos or template != "spaced")  # one BOS, never two


def test_smollm2_prompts_are_those_of_transformers(smollm2):
    expected = AutoTokenizer.from_pretrained(smollm2).apply_chat_template(CONVERSATION[:-1], add_generation_prompt=True)
    assert check_replies(Chat.load(smollm2, [2])) == expected.input_ids


CHAT = small_chat()


@given(st.text())
def test_a_learned_tokenizer_takes_any_text(text):
    assert CHAT.decode(CHAT.encode(text)) == text


def test_transformers_reads_a_learned_tokenizer_as_we_do(run):
    text = "Ada has 12 plums,  and naïve 猫s.\n"
    assert AutoTokenizer.from_pretrained(run / "model").encode(text) == Chat.load(run / "model", []).encode(text)
