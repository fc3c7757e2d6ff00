import json
import logging
import re
from pathlib import Path

import pandas
import pytest

from bitmtp import BitMTPError
from bitmtp.data import examples as tokenising
from bitmtp.data.examples import tokenize
from bitmtp.data.preview import marked
from bitmtp.data.records import open_records
from tests.helpers import small_chat, train_settings

CHAT = small_chat()
ASKED, ANSWERED = 'Où, "dites"?\n\nhere', "Là; 2024-01-02"
MESSAGES = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED}]
SHOWN = f"<|im_start|>user\n{ASKED}<|im_end|>\n<|im_start|>assistant\n⟦{ANSWERED}<|im_end|>⟧"
TABLE = pandas.DataFrame([{"id": 1, "question": ASKED, "answer": ANSWERED}])
CALL = {"name": "add", "arguments": '{"a": 1}'}


def examples(content, name="data.jsonl", *overrides, max_length=400, chat=CHAT):
    Path(name).write_bytes(content)
    (corpus,) = train_settings(f"data.path={name}", *overrides).data.corpora()
    return tokenize(open_records(corpus), chat, max_length)


def shown(*arguments, chat=CHAT):
    found = examples(*arguments, chat=chat)
    return [marked(found, index, chat) for index in range(len(found.table))]


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def parts(text):
    return [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}]


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bitmtp"), "propagate", True)
    return caplog


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES, "source": 3, "question": "An extra", "answer": "column"},
        {"messages": [m | {"role": m["role"].title() + " ", "tool_calls": None} for m in MESSAGES]},
        {"messages": [m | {"content": parts(m["content"])} for m in MESSAGES]},
        {"messages": [{"role": "system", "content": None}, *MESSAGES, {"role": "user", "content": "Thanks"}]},
        {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWERED}], "system": ""},
        {"instruction": 'Où, "dites"?', "input": "here", "output": ANSWERED},
        {"instruction": ASKED, "input": None, "response": ANSWERED},
        {"instruction": ASKED, "input": float("nan"), "output": ANSWERED},
        {"input": ASKED, "output": ANSWERED},
        {"prompt": ASKED, "completion": ANSWERED, "messages": None},
        {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
        {" Query": ASKED, "RESPONSE": ANSWERED},
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_each_layout_gives_the_same_labels(record, name):
    saved = {"a.jsonl": lines, "a.json": lambda r: json.dumps([r], indent=2).encode()}
    assert shown(saved.get(name, lambda r: pandas.DataFrame([r]).to_parquet())(record), name) == [SHOWN]


def test_the_prompt_is_the_one_that_generation_sees():
    (example,) = examples(lines({"messages": MESSAGES})).table
    assert example["ids"][~example["in_reply"]].tolist() == CHAT.encode_prompt(MESSAGES[:1])


def test_a_mapping_names_other_columns():
    record = {"q": ASKED, "a": ANSWERED, "rules": "Be brief.", "messages": MESSAGES[::-1], "chat": MESSAGES}
    pair = "data.columns.prompt=q", "data.columns.reply=a", "data.columns.system=rules"
    assert shown(lines(record), "a.jsonl", *pair) == [f"<|im_start|>system\nBe brief.<|im_end|>\n{SHOWN}"]
    assert shown(lines(record), "a.jsonl", "data.columns.messages=chat") == [SHOWN]


def test_every_reply_is_supervised_but_those_that_are_context():
    user, reply = MESSAGES
    silent, unweighted = reply | {"content": None}, reply | {"weight": 0}
    found = shown(
        lines(
            {"messages": MESSAGES * 2},
            {"instruction": ASKED, "output": ANSWERED, "history": [[ASKED, ANSWERED]]},
            {"messages": [user, unweighted, *MESSAGES]},
            {"prompt": [*MESSAGES, user], "completion": [reply]},
            {"messages": [user, silent, *MESSAGES]},
        )
    )
    context = SHOWN.replace("⟦", "").replace("⟧", "")
    assert found == [f"{first}\n{SHOWN}" for first in (SHOWN, SHOWN, context, context, context.replace(ANSWERED, ""))]


@pytest.mark.parametrize(
    ("turn", "tools"),
    [
        ({"role": "assistant", "function_call": CALL}, {"functions": [{"name": "add"}]}),
        (
            {"role": "assistant", "content": None, "tool_calls": [{"id": "7", "type": "function", "function": CALL}]},
            {"tools": [{"function": {"name": "add"}, "type": "function"}]},
        ),
        ({"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'}, {"tools": '[{"name": "add"}]'}),
    ],
)
def test_tool_calls_are_supervised_and_their_results_are_not(turn, tools):
    content = lines({"messages": [MESSAGES[0], turn, {"role": "function", "content": "1"}, MESSAGES[1]], **tools})
    (plain,) = shown(content)
    assert plain.startswith('<|im_start|>system\n<tools>\n{"type": "function", "function": {"name": "add"}}\n</tools>')
    assert '⟦<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>⟧\n<|im_start|>tool\n1' in plain
    chat = small_chat()
    chat.tokenizer.chat_template = (
        "{{ tools[0].function.name }}{% for m in messages %} {{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.a }}!{% endfor %}<|im_end|>{% endfor %}"
        "{{ ' assistant:' if add_generation_prompt }}"
    )
    assert re.findall("^add|⟦.*?⟧", shown(content, chat=chat)[0]) == [
        "add",
        "⟦1!<|im_end|>⟧",
        f"⟦{ANSWERED}<|im_end|>⟧",
    ]


def test_unusable_records_are_counted_and_placed_even_from_the_cache(log, monkeypatch):
    user, reply = MESSAGES
    long, picture = [user, reply | {"content": "x" * 500}], [user | {"content": [{"type": "image"}]}, reply]
    chats = MESSAGES, long, [user], MESSAGES * 3000, picture, [{"role": "narrator"}], [user | {"content": None}, reply]
    content = b"\n" + lines(*({"messages": chat} for chat in chats)) + rb'{"question": "\ud83d", "answer": "?"}'
    assert len(examples(content).table) == 1
    monkeypatch.setattr(tokenising.Encoder, "__call__", None)
    assert len(examples(content).table) == 1
    assert log.messages[0] == log.messages[-1] == (
        "Dropped 7 of 8 records of data.jsonl: 2 longer than 400 tokens (first: line 3); 1 without a reply (first: "
        "line 4); 1 with content that is not text (first: line 6); 1 with a message that has no known role (first: "
        "line 7); 1 with a message that has no content (first: line 8); 1 with broken Unicode (first: line 9)"
    )  # fmt: skip


def test_the_cache_follows_the_content_the_settings_and_the_tokenizer():
    content = lines({"messages": MESSAGES}, {"messages": MESSAGES * 2})
    assert len(examples(content).table) == 2 and len(examples(content * 2).table) == 4
    assert len(examples(content, max_length=70).table) == len(examples(content, "a.jsonl", "data.limit=1").table) == 1
    assert shown(content, chat=small_chat(400))[0] == SHOWN


def test_workers_keep_the_order_and_pass_on_a_late_error(monkeypatch):
    monkeypatch.setattr(tokenising, "BATCH", 3)
    content = lines(*({"question": "Which?", "answer": number} for number in range(40)))
    assert [re.findall(r"⟦(\d+)", text) for text in shown(content)] == [[str(number)] for number in range(40)]
    with pytest.raises(BitMTPError, match="line 41 is not JSON"):
        examples(content + b"{")


def test_a_hub_id_is_read_through_datasets_at_its_revision(hub):
    Path("test.jsonl").write_bytes(lines({"messages": [m | {"name": None} for m in MESSAGES]}))
    commit = hub.push("some/chats", "test.jsonl")
    Path("test.jsonl").write_bytes(lines({"question": "Newer?", "answer": "Yes."}))
    hub.push("some/chats", "test.jsonl")
    entry = f"data.path=[{{path:some/chats,name:default,revision:'{commit}'}}]"
    (corpus,) = train_settings(entry, "data.split=test").data.corpora()
    assert marked(tokenize(open_records(corpus), CHAT, 400), 0, CHAT) == SHOWN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines({"messages": MESSAGES[:1]}), "no usable records: 1 without a reply"),
        (lines({"title": "a"}), "has the columns 'title'"),
        (b"", "no usable records"),
    ],
)
def test_useless_files_are_refused(content, message):
    with pytest.raises(BitMTPError, match=re.escape(message)):
        examples(content)


def test_a_template_that_never_ends_a_turn_is_refused(monkeypatch):
    monkeypatch.setattr(CHAT.tokenizer, "chat_template", "{% for m in messages %}{{ m.content }} {% endfor %}")
    with pytest.raises(BitMTPError, match="does not end the reply with an EOS"):
        examples(lines({"messages": MESSAGES}))
