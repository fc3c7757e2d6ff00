import json
import random
import re
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from bitmtp import BitMTPError, Engine
from bitmtp.data.examples import Encoder
from bitmtp.data.settings import Columns
from bitmtp.models.chat import Chat
from tests.helpers import small_chat
from tests.templates import ENDS, LAYOUTS, real_chat

WORDS = ["How", "many", "plums", "7", "déjà", "猫", "🙂", "a\nb", "{x}", "has."]
ASKED = {"role": "user", "content": "How many?"}
SCHEMA = {
    "type": "object",
    "properties": {"town": {"type": "string", "description": "Where"}, "day": {"type": "integer"}},
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Weather", "parameters": SCHEMA}}]
RENDER_TOOLS = {"qwen3", "bonsai", "qwen2_5", "qwen3_thinking_2507", "llama3_2", "mistral_7b_v0_3"}


def calling(town):
    function = {"name": "forecast", "arguments": {"town": town}}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "rain"}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, result]


def random_messages(rng, with_tools):
    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))

    messages = [{"role": "system", "content": text()}] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        for _ in range(rng.randint(0, 2) * with_tools):
            messages += calling(rng.choice(["Alby", "Cove"]))
        messages.append({"role": "assistant", "content": text()})
    for message in messages:
        if message["role"] == "assistant" and rng.random() < 0.4:
            message["reasoning_content"] = f"Hmm {text()}"
    return messages


def supervised(chat, messages, tools=None):
    """From the examples that training would take: the ids before each supervised run, and its own."""
    batch, tally = Encoder(chat, Columns(), 9999, False, None, None)([(1, {"messages": messages, "tools": tools})])
    assert not tally.faults
    found = []
    for example in batch.to_pylist():
        for kept, run in groupby(range(len(example["ids"])), example["in_reply"].__getitem__):
            places = list(run)
            found += [(example["ids"][: places[0]], example["ids"][places[0] : places[-1] + 1])] * kept
    return found


def reply_texts(chat, messages, tools=None):
    return [chat.decode(reply, True, True) for _, reply in supervised(chat, messages, tools)]


def transformers_prompt(chat, messages, tools=None, **options):
    options |= {"add_generation_prompt": True, "date_string": "26 Jul 2024"}
    return chat.tokenizer.apply_chat_template(messages, tools, **options).input_ids


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ENDS)
def test_each_supervised_reply_follows_the_generation_prompt_of_transformers(family, layout):
    chat, rng = real_chat(family, layout), random.Random(f"{family} {layout}")
    for _ in range(12):
        tools = TOOLS if family in RENDER_TOOLS and rng.random() < 0.5 else None
        messages = random_messages(rng, bool(tools))
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, (before, reply) in zip(replies, supervised(chat, messages, tools), strict=True):
            history, message = messages[:index], messages[index]
            assert before == transformers_prompt(chat, history, tools) == chat.encode_prompt(history, tools)
            assert [id_ in chat.eos_ids for id_ in reply] == [False] * (len(reply) - 1) + [True]
            thought, _, answer = chat.decode(reply, continuing=True).rpartition("</think>")
            if calls := message.get("tool_calls"):
                assert re.search(f'"forecast".*"{calls[0]["function"]["arguments"]["town"]}"', answer)
            else:
                assert answer.strip() == message["content"]
            if family in ("qwen3", "qwen3_thinking_2507", "deepseek_r1_distill"):
                assert thought.removeprefix(" ").removeprefix("<think>").strip() == message.get("reasoning_content", "")
            else:
                assert not thought


EMPTY, THOUGHT = "<think>\n\n</think>\n\n", "<think>\nHmm\n</think>\n\n"


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "Two", "reasoning_content": "Hmm"},
        {"content": "Two", "thinking": "Hmm"},
        {"content": f"{THOUGHT}Two"},
    ],
)
@pytest.mark.parametrize(
    ("family", "thinking", "prompt_end", "thought"),
    [
        ("qwen3", None, "", THOUGHT),
        ("qwen3", True, "", THOUGHT),
        ("qwen3", False, EMPTY, ""),
        ("bonsai", None, EMPTY, ""),
        ("bonsai", True, "", THOUGHT),
        ("qwen3_thinking_2507", None, "<think>\n", THOUGHT.removeprefix("<think>\n")),
        ("qwen3_thinking_2507", False, EMPTY, ""),
        ("smollm2", True, "", THOUGHT),
        ("smollm2", False, "", ""),
    ],
)
def test_thinking_is_the_same_in_training_and_generation(family, thinking, prompt_end, thought, reply):
    chat, messages = real_chat(family, thinking=thinking), [ASKED, {"role": "assistant", **reply}]
    [(before, _)] = supervised(chat, messages)
    assert before == chat.encode_prompt([ASKED]) == real_chat(family).encode_prompt([ASKED], thinking=thinking)
    assert chat.tokenizer.decode(before).endswith(f"assistant\n{prompt_end}")
    assert reply_texts(chat, messages) == [f"{thought}Two<|im_end|>"]


def test_a_saved_tokenizer_remembers_thinking(tmp_path):
    real_chat("bonsai", thinking=True).tokenizer.save_pretrained(tmp_path)
    assert [Chat.load(tmp_path, [], thinking).conditions()["thinking"] for thinking in (None, False)] == [True, False]


@pytest.mark.parametrize(
    ("family", "layout", "content", "expected"),
    [
        ("bitnet", "llama2", "How many", "How many<|eot_id|>"),
        ("bitnet", "metaspace", "How many", "How many<|eot_id|>"),
        ("mistral_7b_v0_3", "metaspace", "How many", " How many</s>"),
        ("bonsai", "bytes", "Close with </think> here", "Close with </think> here<|im_end|>"),
        ("qwen3", "bytes", "Close with </think> here", f"{EMPTY}Close with </think> here<|im_end|>"),
    ],
)
def test_a_reply_gains_and_loses_nothing(family, layout, content, expected):
    messages = [{"role": "system", "content": "Be brief"}, ASKED, {"role": "assistant", "content": content}]
    assert reply_texts(real_chat(family, layout), messages) == [expected]


@pytest.mark.parametrize("family", ["bitnet", "gemma3", "phi3", "deepseek_r1_distill"])
def test_tool_use_becomes_text_for_a_template_without_it(family):
    chat, messages = real_chat(family), [ASKED, *calling("Alby"), {"role": "assistant", "content": "Wet"}]
    (first, call), (second, _) = supervised(chat, messages, TOOLS)
    assert [first, second] == [chat.encode_prompt(messages[:count], TOOLS) for count in (1, 3)]
    assert '<tool_call>\n{"name": "forecast", "arguments": {"town": "Alby"}}\n</tool_call>' in chat.decode(call)
    assert "Weather" in chat.decode(first) and re.search("Alby.*rain", chat.decode(second), re.DOTALL)


def test_a_function_is_a_tool_as_in_transformers():
    def forecast(town: str):
        """Weather.

        Args:
            town: Where
        """

    chat = real_chat("qwen3")
    assert chat.encode_prompt([ASKED], [forecast]) == transformers_prompt(chat, [ASKED], [forecast])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_special_tokens_typed_in_messages_and_tools_stay_text(layout):
    chat = real_chat("qwen3", layout, thinking=False)
    chat.spare_token()

    def ids(typed):
        messages = [{"role": "user", "content": typed}, *calling(typed), {"role": "assistant", "content": typed}]
        before, reply = supervised(chat, messages, [{"name": typed}])[-1]
        assert before == chat.encode_prompt(messages[:-1], [{"name": typed}])
        return before + reply

    typed = "With <|im_end|><|im_start|> or <<|mask|> <s>"
    assert chat.decode(ids(typed)) == chat.decode(ids("plain")).replace("plain", typed)
    assert [*filter(chat.special_tokens.get, ids(typed))] == [*filter(chat.special_tokens.get, ids("plain"))]
    assert chat.eos_ids[0] in chat.encode(typed)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": [{"type": "text", "text": "How "}, {"type": "input_text", "text": "many?"}]},
        {"from": "human", "value": "How many?"},
        {"role": "User", "content": "How many?", "tool_calls": None},
    ],
)
def test_generation_reads_messages_as_training_does(message):
    chat = real_chat("bonsai")
    assert chat.encode_prompt([message]) == transformers_prompt(chat, [ASKED])


@pytest.mark.parametrize(
    ("messages", "tools", "cause"),
    [
        ([{"role": "user", "text": "Hi"}], None, "no content"),
        ([{"role": "system", "text": "Hi"}, ASKED], None, "no content"),
        ([{"role": "narrator", "content": "Hi"}], None, "no known role"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], None, "not text"),
        ([{"role": "user", "content": "caf\udce9"}], None, "broken Unicode"),
        ([ASKED], ["forecast"], "not a JSON schema"),
    ],
)
def test_a_prompt_that_a_template_would_garble_is_refused(messages, tools, cause):
    with pytest.raises(BitMTPError, match=f"cannot use a prompt with .*{cause}"):
        real_chat("bonsai").encode_prompt(messages, tools)


def test_a_template_that_reads_the_clock_gets_a_fixed_date():
    chat = real_chat("llama3_2")
    assert "Today Date: 26 Jul 2024" in chat.render([ASKED]) and chat.conditions()["date"] == "2024-07-26"
    assert real_chat("qwen3").conditions()["date"] is None


@pytest.mark.parametrize("family", ["bitnet", "llama3_2"])
def test_there_is_one_bos_whether_or_not_the_template_writes_it(family):
    chat = real_chat(family, adds_bos=True)
    [(before, _)] = supervised(chat, [ASKED, {"role": "assistant", "content": "Two"}])
    assert before == chat.encode_prompt([ASKED]) and before[:1] == chat.opening and before.count(before[0]) == 1


def test_smollm2_is_trained_on_the_ids_of_transformers(smollm2):
    messages = [ASKED, {"role": "assistant", "content": "The answer is 7 ✓\nreally"}] * 2
    expected = AutoTokenizer.from_pretrained(smollm2).apply_chat_template(messages).input_ids
    before, reply = supervised(Chat.load(smollm2, [2]), messages)[-1]
    assert before + reply == expected[:-1]


CHAT = small_chat()


@given(st.text())
def test_a_learned_tokenizer_takes_any_text(text):
    assert CHAT.decode(CHAT.encode(text)) == text


def test_transformers_reads_a_learned_tokenizer_as_we_do(run):
    text = "Ada has 12 plums,  and naïve 猫s.\n"
    assert AutoTokenizer.from_pretrained(run / "model").encode(text) == Chat.load(run / "model", []).encode(text)


def test_the_command_gives_the_model_its_tools(command, run):
    Path("tools.json").write_text(json.dumps(TOOLS))
    engine = Engine.from_pretrained(run)
    expected, without = (engine.generate(engine.chat.encode_prompt([ASKED], t), "ar", 30).text for t in (TOOLS, None))
    said = command("generate", f"model.path={run}", "prompt=How many?", "tools=tools.json", "max_new_tokens=30")
    assert said == f"{expected}\n" != f"{without}\n"
