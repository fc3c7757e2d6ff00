import gzip
import json
import logging
import re
from pathlib import Path

import pandas
import pytest

from bitmtp import BitMTPError
from bitmtp.data.examples import tokenize
from bitmtp.data.records import load_records
from bitmtp.data.stories import stories
from tests.helpers import small_chat, train_settings

CHAT = small_chat()
MESSAGES = [{"role": "user", "content": "Où?\n\nhere"}, {"role": "assistant", "content": "Là."}]


def examples(content, name="data.jsonl", max_length=100):
    Path(name).write_bytes(content)
    return tokenize(load_records(train_settings(f"data.path={name}").data), CHAT, max_length)


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines({"messages": MESSAGES, "source": 3})),
        ("a.jsonl", lines({"note": 1}, {"messages": [m | {"role": m["role"].title() + " "} for m in MESSAGES]})),
        ("a.parquet", pandas.DataFrame([{"messages": MESSAGES}]).to_parquet()),
        ("a.json", json.dumps([{"messages": MESSAGES}], indent=2).encode()),
        ("a.jsonl.gz", gzip.compress(lines({"question": "Où?\n\nhere", "answer": "Là."}))),
        ("a.jsonl", lines({"instruction": "Où?", "input": "here", "output": "Là."})),
        ("a.jsonl", b"\xef\xbb\xbf" + lines({"messages": MESSAGES}).replace(b"\n", b"\r\n\r\n")),
    ],
)
def test_each_form_gives_the_same_example(name, content):
    (example,) = examples(content, name)
    assert CHAT.tokenizer.decode(example["ids"][example["in_reply"]]) == "Là.<|im_end|>"
    assert example["ids"][~example["in_reply"]].tolist() == CHAT.encode_prompt(MESSAGES[:1])


def test_text_that_looks_like_a_date_stays_text():
    (example,) = examples(lines({"question": "When?", "answer": "2024-01-02"}))
    assert CHAT.decode(example["ids"][example["in_reply"]].tolist()) == "2024-01-02"


def test_unusable_records_are_counted(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bitmtp"), "propagate", True)
    long, silent = [MESSAGES[0], {"role": "assistant", "content": "x" * 200}], [{"role": "assistant", "content": None}]
    assert len(examples(lines(*({"messages": m} for m in (MESSAGES, long, MESSAGES[:1], long, silent))))) == 1
    assert "Dropped 4 of 5 records: 2 longer than 100 tokens (first: record 2); 1 without a reply" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines({"messages": MESSAGES[:1]}), "no usable record: 1 without a reply"),
        (lines({"text": "a"}), "has the columns ['text']"),
        (lines({"messages": MESSAGES}) + b'\n{"messages": [', "cannot read data.jsonl: line 3 is not JSON"),
        (b"", "no records"),
    ],
)
def test_useless_files_are_refused(content, message):
    with pytest.raises(BitMTPError, match=re.escape(message)):
        examples(content)


def test_a_template_that_never_ends_a_turn_is_refused(monkeypatch):
    monkeypatch.setattr(CHAT.tokenizer, "chat_template", "{% for m in messages %}{{ m.content }} {% endfor %}")
    with pytest.raises(BitMTPError, match="does not end the reply with an EOS"):
        examples(lines({"messages": MESSAGES}))


def test_embedded_test_prompts_never_occur_in_training():
    assert not {story.question for story in stories("train")} & {story.question for story in stories("test")}


def test_embedded_solutions_are_right():
    for story in stories("test"):
        for a, sign, b, result in re.findall(r"(\d+) ([-+x]) (\d+) = (\d+)", story.solution):
            assert {"+": int(a) + int(b), "-": int(a) - int(b), "x": int(a) * int(b)}[sign] == int(result)
        assert story.answer == int(result)
