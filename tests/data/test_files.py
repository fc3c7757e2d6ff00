"""From bytes on disk to records."""

import bz2
import csv
import gzip
import json
import logging
import re
import zipfile
from pathlib import Path

import datasets
import pandas
import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bitmtp import BitMTPError, files
from bitmtp.data import formats
from bitmtp.data.records import open_records
from bitmtp.data.settings import Columns, Corpus

RECORD = {"question": 'Où, "dites"?\n\nhere', "answer": "Là; 2024-01-02"}
TABLE, LINE = pandas.DataFrame([RECORD]), json.dumps(RECORD) + "\n"
CSV = TABLE.to_csv(index=False)
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def opened(path, split="train", limit=None, **columns):
    return open_records(Corpus(path=path, name=None, split=split, columns=Columns(**columns), limit=limit))


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(name, content, **columns):
    return [record for _, record in opened(write(name, content), **columns)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINE),
        ("a.jsonl", json.dumps(RECORD, indent=2)),
        ("a.json", json.dumps([RECORD], indent=2)),
        ("a.json", f"[{LINE},]"),
        ("a.txt", LINE),
        ("a", LINE),
        ("a.csv", CSV),
        ("a.txt", TABLE.to_csv(sep="\t", index=False)),
        ("a.tsv", TABLE.to_csv(sep="\t", index=False, quoting=csv.QUOTE_ALL)),
        ("a.csv", TABLE.to_csv(sep="|", index=False)),
        ("a.CSV", "sep=;\n" + TABLE.to_csv(sep=";", index=False) + ";;\n"),
        ("a.csv", 'My "FAQ; in; full,\nQuestion,by Ann\nExported,2024\n,\n' + CSV),
        ("a.csv", CSV + "question,answer\n"),
        ("a.csv", CSV.removesuffix("\n") + ",\n"),
        ("a.csv", 'question, answer\n"Où, ""dites""?\n\nhere", Là; 2024-01-02'),
    ],
)
def test_each_way_of_saving_a_record(name, text):
    from_windows = f"\ufeff\n{text}\n\n".replace("\n", "\r\n")
    assert read(name, text) == read(name, from_windows) == [RECORD]
    for ending, compress in (("gz", gzip.compress), ("BZ2", bz2.compress), ("zst", pyarrow.Codec("zstd").compress)):
        assert read(f"{name}.{ending}", compress(text.encode())) == [RECORD]


def test_a_header_is_found_by_the_users_names_and_lines_count_from_the_top():
    write("a.csv", "Report;2024\n\n;Titre;Corps\n0;a,b,c,d;e\n")
    assert list(opened("a.csv", prompt="titre", reply="Corps")) == [
        (4, {"column 1": "0", "Titre": "a,b,c,d", "Corps": "e"})
    ]


def test_names_within_a_cell_are_no_header():
    texts = ["Columns:\ninput,output,query\n", '["a", "input", "output", "b"]']
    assert read("a.csv", pandas.DataFrame({"text": texts}).to_csv(index=False)) == [{"text": text} for text in texts]


@pytest.mark.parametrize(
    "answers", [['"To be or not', "Blue.", 'About 12"'], ['"Hi," she said'], ['"Hello."'], ['"a, b"', 'say "b"']]
)
def test_a_tsv_file_that_never_quotes_keeps_its_quotes(answers):
    text = "question\tanswer\n" + "".join(f"Why?\t{answer}\n" for answer in answers)
    assert [record["answer"] for record in read("a.tsv", text)] == answers


CELLS = st.text('ab ,;"\n', min_size=1, max_size=6).filter(str.strip) | st.just("if a:\n\tb")


@with_fixtures
@given(
    st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=3), st.sampled_from(",;\t"), st.booleans()
)
def test_a_table_is_read_as_pandas_wrote_it(rows, separator, one_column):
    table = pandas.DataFrame(rows, columns=["text", "answer"]).iloc[:, : 2 - one_column]
    name = "a.tsv" if separator == "\t" else "a.csv"
    assert read(name, table.to_csv(sep=separator, index=False)) == table.to_dict("records")


@with_fixtures
@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text() | st.integers() | st.just("\ud83d"), max_size=3)),
    st.none() | st.just(1),
)
def test_json_is_read_in_pieces_as_it_is_whole(monkeypatch, records, indent):
    monkeypatch.setattr(files, "BLOCK", 5)
    text = json.dumps(records, indent=indent)
    opening = [number for number, line in enumerate(text.split("\n"), 1) if line.startswith(" {")]
    assert list(formats.read_file(Path(write("a.json", text)))) == list(
        zip(opening if indent else [1] * len(records), records, strict=True)
    )
    write("a.jsonl", "\n".join(map(json.dumps, records)))
    assert list(formats.read_file(Path("a.jsonl"))) == list(enumerate(records, 1))


def test_a_text_file_is_one_record_or_pieces_that_end_with_lines(monkeypatch):
    text = "[1] Input, at last.\n\n  Où?\nHere."
    assert read("a.txt", text) == read("a.MD", text.replace("\n", "\r\n") + "\r\n \r\n") == [{"text": text}]
    monkeypatch.setattr(formats, "TEXT_PIECE", 12)
    assert list(opened("a.txt")) == [(1, {"text": "[1] Input, at last."}), (2, {"text": "  Où?\nHere."})]


def test_folders_and_patterns_give_their_shards_in_order(monkeypatch):
    monkeypatch.setattr(logging.getLogger("bitmtp.data.records"), "warning", (warnings := []).append)
    folder = "set [1]"
    for name in ("data/train-1.jsonl", "data/train-0.jsonl", "data/test-0.jsonl", ".cache/old.jsonl", "state.json"):
        write(f"{folder}/{name}", "\n" + json.dumps({"text": Path(name).stem}))
    for name in ("README.md", "notes.txt"):
        write(f"{folder}/{name}", "About")
    expected = [(f"2 of train-{shard}.jsonl", {"text": f"train-{shard}"}) for shard in (0, 1)]
    assert list(opened(folder)) == list(opened(f"{folder}/data/train-*")) == expected
    assert warnings == [
        f"Left out 2 files of another kind or split in {folder}: {folder}/data/test-0.jsonl, {folder}/notes.txt"
    ]
    assert list(opened(folder, split="test")) == list(opened("*/**/test-[0-9].jsonl")) == [(2, {"text": "test-0"})]
    assert len(list(opened(folder, limit=1))) == 1
    with pytest.raises(BitMTPError, match="named for the split 'dev'"):
        opened(folder, split="dev")
    with pytest.raises(BitMTPError, match="holds or matches none"):
        opened(f"{folder}/*.csv")
    version = opened(folder).version
    write(f"{folder}/data/train-2.jsonl", "{")
    assert opened(folder).version != version
    with pytest.raises(BitMTPError, match=r"train-2\.jsonl: line 1 is not JSON"):
        list(opened(folder))


def test_a_documents_title_names_no_split():
    for title in ("a test of wills", "winter"):
        write(f"books/{title}.txt", title)
    assert [record["text"] for _, record in opened("books")] == ["a test of wills", "winter"]


def test_what_datasets_saves_is_read():
    train, test = (datasets.Dataset.from_list(rows) for rows in ([RECORD] * 2, [{"question": "?", "answer": "!"}]))
    datasets.DatasetDict(train=train, test=test).save_to_disk("saved", num_shards={"train": 2})
    train.to_parquet("a.parquet")
    assert [record for _, record in opened("saved")] == [record for _, record in opened("a.parquet")] == [RECORD] * 2


def test_a_files_version_is_the_one_that_released_runs_recorded():
    assert opened(write("a.csv", CSV)).version == files.hash_files([Path("a.csv")])
    assert opened(write("a.txt", CSV)).version != opened("a.csv").version


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv"])
def test_a_workbook_is_named_as_one(name):
    with zipfile.ZipFile(name, "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(BitMTPError, match=r"it is an Excel workbook.*save a sheet as CSV"):
        list(opened(name))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINE + '\n{"messages": [', "line 3 is not JSON"),
        ("a.jsonl", '{"a": [\n' + LINE * 3, "line 1 is not JSON"),
        ("a.jsonl", "{}\n3", "line 2 is not a JSON object"),
        ("a.jsonl", "[{}]\n[{}]", "text follows the array that ends on line 1"),
        ("a.json", '[\n{"a": 1},\n{"a":\n}]', "line 3 is not JSON (Expecting value, on line 4: '}]')"),
        ("a.json", '[\n{"a": 1},\n', "line 3 is not JSON"),
        ("a.csv", 'question,answer\n"a\nb",c\nd,e, and f\n', "line 4 is not CSV (it has 3 cells"),
        ("a.csv", 'question,answer\na,"b\nc,d\n', "line 2 is not CSV"),
        ("a.csv", "question,answer,answer\na,b,c\n", "line 1 is not CSV (it names the column 'answer' twice"),
        ("a.csv", "```csv\ntext\nHi\n```", "it is wrapped in a Markdown code fence"),
        ("a.csv", CSV.encode("cp1252"), "it is not UTF-8"),
        ("a.txt", CSV.encode("utf-16"), "it is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINE.encode(), mtime=0)[:-9], "Truncated"),
        ("a.parquet", "PAR1", "Parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "it is a Git LFS pointer"),
        ("a.yaml", "- question: Why?\n", "its name ends in none of .jsonl"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(name, content, message):
    with pytest.raises(BitMTPError, match=re.escape(f"cannot read {name}: {message}")):
        read(name, content)
