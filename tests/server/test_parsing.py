import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bitmtp.engine.output import TokenLogprobs
from bitmtp.models.messages import read_conversation
from bitmtp.server.parsing import Call, Parts, parse_beginning, parse_reply
from bitmtp.server.tokens import Vocabulary
from tests.templates import LAYOUTS, real_chat

ADD = '{"name": "add", "arguments": {"a": 1}}'
CALL = Call("add", '{"a": 1}')
FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", ADD, "\n", " ", "<", "<t", "word", "{", "[", "]"]


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


@pytest.mark.parametrize(
    "text, expected",
    [
        (f"<think>\nHm.\n</think>\n\nLet me see.\n{tagged(ADD)}\n{tagged(ADD)}", ("Hm.", "Let me see.", [CALL] * 2)),
        (f"<think>{tagged(ADD)}</think>No.", (tagged(ADD), "No.", [])),
        (f"Before {tagged(ADD)} after", ("", "Before after", [CALL])),
        (f"{tagged('{oops')}\n{tagged(ADD)}", ("", tagged("{oops"), [CALL])),
        (f"<tool_call>[{ADD}, {ADD}]", ("", "", [CALL] * 2)),
        (tagged('{"name": "add"}'), ("", "", [Call("add", "{}")])),
        (tagged(json.dumps({"name": "add", "arguments": '{"a": 1}'})), ("", "", [CALL])),
        (tagged(ADD.replace("1", '"</tool_call>é"')), ("", "", [Call("add", '{"a": "</tool_call>é"}')])),
    ],
)
def test_parts(text, expected):
    assert parse_reply(text, False, ["add"]) == expected


@pytest.mark.parametrize(
    "text",
    [
        *(tagged(ADD.replace("1", value)) for value in ("NaN", "1e999", '"\\ud800"', "[" * 5000, "1,")),
        tagged(ADD.replace("add", "other")),
        tagged(ADD + " and more"),
        tagged('{"name": ["add"]}'),
        tagged('{"name": "add", "arguments": [1]}'),
        tagged("[]"),
        f"<tool_call>{ADD[:-1]}",
        '{"name": "add"}',
    ],
    ids=lambda text: text[:60],
)
def test_a_malformed_call_stays_text(text):
    assert parse_reply(text, False, ["add"]) == ("", text, [])


def test_without_tools_nothing_is_a_call():
    assert parse_reply(tagged(ADD), False, []) == ("", tagged(ADD), [])


@pytest.mark.parametrize("family", ["qwen3", "bonsai", "bitnet", "qwen2_5", "smollm2", "llama3_2", "mistral_7b_v0_3"])
def test_a_call_is_read_as_each_template_writes_it(family):
    chat, call = real_chat(family), {"id": "abcdefghi", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = [{"role": "user", "content": "Add."}, {"role": "assistant", "tool_calls": [call]}]
    tool = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
    reply = next(chat.encode_replies(read_conversation(turns, [tool])))
    assert parse_reply(chat.decode(reply.ids), False, ["add"]) == ("", "", [CALL])


@settings(max_examples=400)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=9).map("".join), st.booleans(), st.sampled_from([[], ["add"]]))
def test_a_stream_takes_nothing_back(text, opened, tools):
    stages = [parse_beginning(text[:end], opened, tools) for end in range(len(text) + 1)]
    for earlier, later in zip(stages, [*stages[1:], parse_reply(text, opened, tools)], strict=True):
        assert later.reasoning.startswith(earlier.reasoning) and later.content.startswith(earlier.content)


def test_a_stream_holds_back_only_what_is_in_doubt():
    assert parse_beginning("<think>a < b</thi", False, ["add"]) == Parts("a < b", "", [])
    assert parse_beginning("Hm</think>One <b> two\n<tool", True, ["add"]) == Parts("Hm", "One <b> two", [])
    assert parse_beginning('{"a": <tool_call> ', False, []) == Parts("", '{"a": <tool_call> ', [])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_spell_their_bytes(layout):
    chat, text = real_chat("qwen3", layout), " déjà 日本 🙂\n\N{REPLACEMENT CHARACTER}<|im_end|>"
    vocabulary, ids = Vocabulary(chat), chat.encode("a" + text)
    spelt = [vocabulary.chat_entry(TokenLogprobs(id_, 0.0, [])) for id_ in ids]
    assert b"".join(bytes(entry["bytes"]) for entry in spelt).endswith(text.encode())
    assert "bytes:\\xf0" in [entry["token"] for entry in spelt]
    assert "".join(vocabulary.pieces(ids)) == "a" + text
