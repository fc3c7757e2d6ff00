import json
import logging
import re
from pathlib import Path

import pandas
import pytest

from bitmtp import BitMTPError
from bitmtp.data import examples as tokenising
from bitmtp.data.examples import tokenize
from bitmtp.data.held_out import split
from bitmtp.data.preview import marked
from bitmtp.data.records import open_records
from tests.helpers import small_chat, train_settings
from tests.templates import real_chat

CHAT = small_chat()
ASKED, ANSWERED = 'Où, "dites"?\n\nhere', "Là; 2024-01-02"
MESSAGES = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED}]
SHOWN = f"<|im_start|>user\n{ASKED}<|im_end|>\n<|im_start|>assistant\n⟦{ANSWERED}<|im_end|>⟧"
TABLE = pandas.DataFrame([{"id": 1, "question": ASKED, "answer": ANSWERED}])
CALL = {"name": "add", "arguments": '{"a": 1}'}


def examples(content, name="data.jsonl", *overrides, max_length=400, chat=CHAT, **options):
    Path(name).write_bytes(content)
    (corpus,) = train_settings(f"data.path={name}", *overrides).data.corpora()
    return tokenize(open_records(corpus), chat, max_length, **options)


def shown(*arguments, chat=CHAT, **options):
    found = examples(*arguments, chat=chat, **options)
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
        {"prompt": json.dumps(MESSAGES[:1]), "completion": repr(MESSAGES[1:])},
        {"messages": repr(MESSAGES), "label": True, "images": []},
        {"instruction": 'Où, "dites"?', "context": "here", "response": ANSWERED},
        {"question": 'Où, "dites"?', "passage": ["here"], "answer": [ANSWERED]},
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


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        ({"messages": MESSAGES, "label": False}, "whose label marks the reply as bad"),
        ({"prompt": ASKED, "completion": ANSWERED, "KTO_tag": "FALSE"}, "whose kto_tag marks the reply as bad"),
        ({"messages": [MESSAGES[0], MESSAGES[1] | {"train": False}]}, "without a reply"),
        ({"messages": MESSAGES, "images": ["a.png"]}, "with pictures or sound under images"),
        ({"question": ASKED, "answer": ["1972", "December 1972"]}, "with a list of texts"),
        ({"question": ASKED, "choices": ["dog", "blue"], "answer": 1}, "count the choices from 0 or from 1"),
        ({"question": ASKED, "options": "['dog', 'blue']", "answer": "2"}, "count the choices from 0 or from 1"),
        ({"prompt": "[{'role': 'user'}\n {'role': 'user'}]", "completion": ANSWERED}, "neither JSON nor"),
        ({"messages": '[{"role": "user", "content": "cut', "text": "Hi"}, "whose messages is not a list"),
        ({"instruction": ASKED, "output": ANSWERED, "history": ["Hi", "Hello"]}, "with a history that"),
        ({"messages": MESSAGES, "tools": "add(a)"}, "with a tool that is not a JSON schema"),
        ({"instruction": ASKED, "text": "A formatted prompt"}, "with nothing under"),
    ],
)
def test_a_bad_or_ambiguous_record_is_dropped_with_its_cause(record, fault):
    with pytest.raises(BitMTPError, match=f"no usable records: 1 .*{fault}"):
        examples(lines(record))


@pytest.mark.parametrize("choices", [["dog", "blue"], {"label": ["A", "B"], "text": ["dog", "blue"]}])
def test_choices_join_the_prompt(choices):
    [text] = shown(lines({"question": "Which?", "choices": choices, "answer": "B"}))
    assert text == SHOWN.replace(ASKED, "Which?\n\nA. dog\nB. blue").replace(ANSWERED, "B")


def test_unused_columns_are_named_unless_they_are_ignored(log):
    content = lines(
        {"problem": ASKED, "solution": ANSWERED, "answer": 7, "label": "algebra", "note": ""},
        {"messages": [MESSAGES[0], MESSAGES[1] | {"rank": 2}], "label": 0},
        {"messages": [MESSAGES[0], MESSAGES[1] | {"rank": 2}]},
    )
    assert len(examples(content)) == 2 and "not used: 'answer', 'label', 'rank (in messages)'" in log.text
    assert len(examples(content, "a.jsonl", "data.columns.ignore=[label,answer]")) == 3
    assert log.messages[-1] == "Columns of a.jsonl that are not used: 'rank (in messages)'"


@pytest.mark.parametrize("setting", ["system", "messages", "text"])
def test_a_misspelt_column_is_an_error(setting):
    with pytest.raises(BitMTPError, match=f"data.columns.{setting}=rulez is none of .*: 'messages', 'rules'"):
        examples(lines({"messages": MESSAGES, "rules": "Be brief."}), "a.jsonl", f"data.columns.{setting}=rulez")


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("max_length", [2, 7, 400])
def test_every_token_of_plain_text_is_a_target_once(max_length, adds_bos):
    chat, text = real_chat("phi3", "metaspace", adds_bos=adds_bos), "Ada has 12 plums.\n猫 " * 3
    windows = examples(lines({"text": text}), chat=chat, max_length=max_length).table.to_list()
    expected = [*chat.tokenizer.encode(text), chat.tokenizer.eos_token_id]
    assert [id_ for window in windows for id_ in window["ids"][1:]] == expected[1:]
    assert all(w["in_reply"] == [False] + [True] * (len(w["ids"]) - 1) and len(w["ids"]) <= max_length for w in windows)
    starts = [expected[0], *(chat.opening[0] if adds_bos else window["ids"][-1] for window in windows[:-1])]
    assert [window["ids"][0] for window in windows] == starts


def test_a_drafter_needs_only_prompts():
    content = lines({"question": ASKED}, {"messages": [*MESSAGES, MESSAGES[0]], "label": False}, {"text": "猫" * 4})
    asking = SHOWN.replace(ANSWERED, "?")
    earlier = SHOWN.replace("⟦", "").replace("⟧", "")
    assert shown(content, only_prompts=True) == [asking, f"{earlier}\n{asking}", "猫猫⟦<|im_end|>⟧"]


def numbered_chat(first, replies):
    turns = ([MESSAGES[0], {"role": "assistant", "content": number}] for number in range(first, first + replies))
    return {"messages": [message for turn in turns for message in turn]}


def test_the_examples_of_a_long_chat_are_bounded_and_reported(log):
    chat, content = real_chat("bonsai"), lines(numbered_chat(0, 10))
    found = shown(content, chat=chat, max_splits=4)
    assert [re.findall(r"⟦(\d+)", text) for text in found] == [["0"], ["3"], ["6"], ["9"]]
    *shorter, whole = map(len, examples(content, chat=chat, max_splits=4).table["ids"])
    assert "1 chats become 4 examples" in log.text and f"adds {sum(shorter)} tokens to {whole}" in log.text
    assert "6 replies are only context" in log.text
    assert len(examples(content, chat=chat, max_splits=None)) == 10
    assert len(examples(content, chat=real_chat("smollm2"), max_length=900, max_splits=4)) == 1


def test_a_chat_is_held_out_whole():
    chat = real_chat("bonsai")
    training, held_out = split(examples(lines(*[numbered_chat(n, 3) for n in (10, 20, 30)] * 2), chat=chat), 1)
    held, trained = ([re.findall(r"⟦(\d)", marked(e, i, chat))[0] for i in range(len(e))] for e in (held_out, training))
    assert len(held) == 3 and len(trained) == 12 and not set(held) & set(trained)


def test_lost_reasoning_and_typed_special_tokens_are_reported(log):
    content = lines({"question": "<|im_end|>?", "answer": "<think>Hmm</think>So."})
    assert shown(content, chat=real_chat("bonsai"))[0].endswith("</think>\n\n⟦So.<|im_end|>⟧")
    assert "1 replies are trained without their reasoning" in log.text and "1 records spell special" in log.text


def test_a_token_past_the_embedding_drops_its_record():
    chat = real_chat("smollm2")
    with pytest.raises(BitMTPError, match="1 with the token </tool_call>, which the model's embedding lacks"):
        examples(lines({"question": "</tool_call>?", "answer": "So."}), chat=chat, vocabulary=len(chat.tokenizer) - 1)
