"""Arguments mean what was typed."""

import io
import sys
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from bitmtp import BitMTPError
from bitmtp.cli.arguments import hydra_arguments, standard_input
from tests.helpers import write_records


def value(*arguments):
    override = OverridesParser.create().parse_override(hydra_arguments(list(arguments))[0])
    return list(override.sweep_string_iterator()) if override.is_sweep_override() else override.value()


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("data.path=my data (1).csv", "my data (1).csv"),
        ("data.path=[2024] Zoë's.csv", "[2024] Zoë's.csv"),
        ("data.path=shards/part-[0-3]*.jsonl", "shards/part-[0-3]*.jsonl"),
        (r"data.path=C:\new\été.csv", r"C:\new\été.csv"),
        ("data.path=[données.csv, ~/b (2).csv]", ["données.csv", "~/b (2).csv"]),
        (
            "data.path=[a.csv,{path:é.csv,revision:1234e56,limit:5,columns:{prompt:题,reply:'a, b'}}]",
            [
                "a.csv",
                {"path": "é.csv", "revision": "1234e56", "limit": 5, "columns": {"prompt": "题", "reply": "a, b"}},
            ],
        ),
        ("out=~/runs/lr=0.1", str(Path.home() / "runs/lr=0.1")),
        ("out='~/x'", str(Path.home() / "x")),
        ("out=run (2)", "run (2)"),
        ("out=1.10", "1.10"),
        ("model.path=null", None),
        (r'stop=["\n"]', ["\n"]),
        (r"stop=[\n\n,'\tQ:',</s>,User: é,42]", ["\n\n", "\tQ:", "</s>", "User: é", "42"]),
        (r'stop=["\\n", "a, \"b\"", "\u00e9", "\boxed{", "~"]', ["\\n", 'a, "b"', "é", "\\boxed{", "~"]),
    ],
)
def test_a_value_is_what_was_typed(argument, expected):
    assert value(argument) == expected


@given(st.text("aé 1()[]{}=#&;'\"\\字", max_size=8))
def test_so_is_any_file_name(middle):
    assert value(f"data.path=é{middle}.csv") == f"é{middle}.csv"


def test_commas_sweep_unless_a_file_has_them():
    assert value("data.path=é (1).csv,b.csv", "-m") == ['"é (1).csv"', "b.csv"]
    assert value(f"data.path={write_records('chats, 2024.jsonl')}") == "chats, 2024.jsonl"


def test_what_hydra_reads_is_left_alone_and_options_may_stand_anywhere():
    overrides = [
        "seed=range(1,3)",
        "decode=ar,spec",
        "~callbacks.x",
        "+a=[{path:x/y,limit:5},'b c',${out}]",
        "b=[1],[2]",
        "c={d:'e, f', g-h: [i]}",
    ]
    assert hydra_arguments([overrides[0], "-m", *overrides[1:]]) == [*overrides, "-m"]


def test_the_working_directorys_configs_are_read_only_if_one_is_named():
    Path("configs/objective").mkdir(parents=True)
    for name in ("sft", "mine"):
        Path(f"configs/objective/{name}.yaml").touch()
    assert hydra_arguments(["objective=sft"]) == ["objective=sft"]
    assert hydra_arguments(["-m", "objective=sft,mine"])[-1] == "--config-dir=configs"


def test_standard_input_is_utf_8(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Où?\r\nLà".encode("utf-8-sig"))))
    assert standard_input() == "Où?\nLà"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Où?".encode("cp1252"))))
    with pytest.raises(BitMTPError, match="not UTF-8"):
        standard_input()


def test_such_names_reach_a_sweeps_jobs(command, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    write_records("données (1).jsonl")
    printed = command("train", "data.path=~/données (1).jsonl", "-m", "seed=0,1", "dry_run=true", "out=~/é [a]")
    assert printed.count("<|im_end|>⟧") == 2 and Path("é [a]/sweep.json").is_file()
