"""`bitmtp-generate prompts=IN out=OUT`, against the library's replies."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitmtp import Engine
from bitmtp.cli import generate, prompt_file
from bitmtp.data.prompts import PromptFile
from bitmtp.engine.batch import RunningBatch
from bitmtp.files import locked, read_jsonl
from bitmtp.models.messages import Conversation
from tests.checkpoints import edit_tensors
from tests.evaluation.stand_ins import write_jsonl
from tests.helpers import config, files_under, questions

IN, OUT = Path("in.jsonl"), Path("out.jsonl")
CHATS = questions(12)
RECORDS = [{"id": index, "prompt": asked[0]["content"]} for index, asked in enumerate(CHATS)]
USER, SYSTEM = {"role": "user", "content": "Why?"}, {"role": "system", "content": "Be brief."}
REPLY = {"role": "assistant", "content": "So."}


@pytest.fixture(scope="module")
def engine(run):
    return Engine.from_pretrained(run)


@pytest.fixture
def answer(run):
    """Runs the job without Hydra, which takes longer than it."""
    write_jsonl(IN, RECORDS)
    defaults = config("generate", f"model.path={run}", f"prompts={IN}", f"out={OUT}", "max_new_tokens=8")

    def run_job(system=None, path=run, **changes):
        changes["model"] = defaults["model"] | {"path": str(path)}
        generate.run(generate.GenerateSettings(**defaults | changes), None, system)
        return OUT.read_bytes()

    return run_job


def test_each_prompt_gets_the_librarys_reply_in_order(command, run, engine):
    write_jsonl(IN, RECORDS)
    command("generate", f"model.path={run}", f"prompts={IN}", f"out={OUT}", "max_new_tokens=60", "batch_size=3")
    replies = engine.generate_many(CHATS, max_new_tokens=60)
    assert any(first.passes > second.passes + 1 for first, second in pairwise(replies))  # so they finish out of order
    assert read_jsonl(OUT) == [
        record | {"text": out.text, "finish_reason": out.finish_reason, "completion_tokens": len(out.token_ids)}
        for record, out in zip(RECORDS, replies, strict=True)
    ]


def test_the_batch_stays_as_full_as_the_librarys(answer, engine, monkeypatch):
    launch, passes = RunningBatch.launch, []
    monkeypatch.setattr(RunningBatch, "launch", lambda batch: passes.append(1) or launch(batch))
    engine.generate_many(CHATS, "ar", 60, batch_size=3)
    expected = len(passes)
    answer(decode={"name": "ar", "drafts": False}, max_new_tokens=60, batch_size=3)
    assert len(passes) == 2 * expected


def test_a_lines_seed_gives_its_reply_alone(answer, engine):
    write_jsonl(IN, ["Ada has"] * 3)
    answer(temperature=2, chat=False)
    lines = read_jsonl(OUT)
    assert len({line["text"] for line in lines}) == 3
    for line in lines:
        assert line["text"] == engine.generate("Ada has", None, 8, temperature=2, seed=line["seed"]).text


def test_logprobs_are_the_librarys(answer, engine):
    answer(logprobs=2)
    for line, reply in zip(read_jsonl(OUT), engine.generate_many(CHATS, None, 8, logprobs=2), strict=True):
        found = [
            (entry["token_id"], entry["logprob"], [(top["token_id"], top["logprob"]) for top in entry["top_logprobs"]])
            for entry in line["logprobs"]
        ]
        assert found == reply.logprobs and "".join(entry["token"] for entry in line["logprobs"]) == line["text"]


def test_logprobs_give_the_bytes_of_a_token_that_is_part_of_a_character(answer):
    write_jsonl(IN, RECORDS[:1])
    answer(logprobs=0, temperature=100, seed=0, max_new_tokens=40)
    spelt = {entry["token"] for entry in read_jsonl(OUT)[0]["logprobs"]}
    assert any(token.startswith("bytes:\\x") for token in spelt) and "\N{REPLACEMENT CHARACTER}" not in "".join(spelt)


def test_a_sweep_writes_a_file_for_each_job(command, run):
    write_jsonl(IN, RECORDS[:2])
    command("generate", "-m", f"model.path={run}", f"prompts={IN}", "out=sweep", "max_new_tokens=1,2")
    assert [read_jsonl(Path(f"sweep/{job}/replies.jsonl"))[1]["completion_tokens"] for job in (0, 1)] == [1, 2]
    assert command("generate", "-m", f"model.path={run}", "prompt=Why?", "max_new_tokens=1,2").count("\n") == 2


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.jsonl", '"Why?"', None, [USER]),
        ("a.json", '["Why?"]', None, [USER]),
        ("a.txt", "\ufeff\r\nWhy?\r\n", None, [USER]),
        ("a.csv", "id;Prompt\n1;Why?", None, [USER]),
        ("a.csv", "Export\ntitle,prompt\nWhy?,Other", "title", [USER]),
        ("a.jsonl", {"text": "Why?", "label": 0, "answer": "So."}, None, [USER]),
        ("a.jsonl", {"prompt": "Why?", "question": "Raw", "answer": "A", "choices": ["B"]}, None, [USER]),
        ("a.jsonl", {"question": "Why?", "answer": {"aliases": ["So."]}, "system": "Be brief."}, None, [SYSTEM, USER]),
        ("a.jsonl", {"instruction": "A", "input": "B", "output": "C"}, None, [USER | {"content": "A\n\nB"}]),
        ("a.jsonl", {"prompt": "First", "messages": [USER, REPLY, USER]}, None, [USER, REPLY, USER]),
        ("a.jsonl", {"conversations": [{"from": "human", "value": "Why?"}, REPLY]}, None, [USER | {"from": "human"}]),
    ],
)
def test_the_usual_layouts(name, content, column, expected):
    Path(name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    (found,) = PromptFile(Path(name), column, True, Conversation([], None)).prompts
    assert found.prompt == expected


def test_a_records_own_system_prompt_and_tools_win():
    other, ours, theirs = SYSTEM | {"content": "Other"}, [{"name": "f"}], {"name": "g"}
    write_jsonl(IN, ["Why?", {"messages": [SYSTEM, USER], "tools": [theirs]}])
    found = PromptFile(IN, None, True, Conversation([other], ours)).prompts
    assert [prompt[2:] for prompt in found] == [
        ([other, USER], ours),
        ([SYSTEM, USER], [{"type": "function", "function": theirs}]),
    ]


@given(
    st.dictionaries(
        st.sampled_from(["id", "text", "input_text", "input_input_text", "seed"]),
        st.text(st.sampled_from('a"\\é\n\x1b\x85\x9b\u2028\ud800')),
        min_size=1,
    )
)
def test_a_line_keeps_every_field_of_its_record(record):
    (line,) = (prompt_file._head(record, ["text"]) + b'"text": null}').decode().splitlines()
    found = json.loads(line)
    assert line.isprintable() and list(found.values()) == [*record.values(), None]
    assert all(found[name] == value for name, value in record.items() if name != "text")


def test_a_run_cut_anywhere_resumes_to_the_same_file(answer):
    whole = answer(temperature=2)  # with a drawn seed
    third = len(b"".join(whole.splitlines(keepends=True)[:3]))
    for cut in (0, 1, third - 5, third - 1, third, third + 20, len(whole)):
        OUT.write_bytes(whole[:cut])
        assert answer(temperature=2, batch_size=1 + cut % 5) == whole
    OUT.unlink()
    assert answer(temperature=2) != whole


def test_another_jobs_replies_are_not_continued(answer, run):
    OUT.write_bytes(begun := answer(temperature=1, seed=1)[:-40])
    edit_tensors(shutil.copytree(run / "model", Path("other")), lambda tensors: tensors["model.norm.weight"].mul_(2))
    write_jsonl("changed.jsonl", [*RECORDS[:-1], RECORDS[-1] | {"id": "new"}])
    changes = {"seed": 2, "temperature": 0.5, "top_k": 3, "max_new_tokens": 9, "stop": ["x"], "logprobs": 0}
    cases = [(key, {key: value}) for key, value in changes.items()] + [("model", {"path": "other"})]
    cases += [("prompts", change) for change in ({"system": "Hi"}, {"chat": False}, {"prompts": "changed.jsonl"})]
    for cause, change in cases:
        with pytest.raises(ValueError, match=f"differ in {cause};"):
            answer(**{"temperature": 1, "seed": 1} | change)
    with locked(Path(".out.jsonl.job")), pytest.raises(ValueError, match=r"another process is working in out\.jsonl"):
        answer(temperature=1, seed=1)
    assert OUT.read_bytes() == begun


def test_a_file_that_took_the_place_of_ours_is_kept(answer):
    first, second, *rest = answer().splitlines(keepends=True)
    for theirs in (
        b"mine",
        IN.read_bytes(),
        second + first,
        first[:-9] + second,
        b"".join([first, second, *rest, b"x"]),
    ):
        OUT.write_bytes(theirs)
        with pytest.raises(ValueError, match="not as this job wrote it"):
            answer()
        assert OUT.read_bytes() == theirs


@pytest.mark.parametrize(
    ("last_line", "changes", "cause"),
    [
        ('{"prompt": "Why?}', {}, "line 13 is not JSON"),
        ("7", {}, "line 13 is not a JSON object"),
        ('{"title": "Why?"}', {}, "line 13 of in.jsonl: .*column= names another field"),
        ('" "', {}, "line 13 of in.jsonl: .*empty prompt"),
        ('{"prompt": "Why?", "image": "a.png"}', {}, "line 13 of in.jsonl: .*pictures"),
        (json.dumps({"messages": [SYSTEM]}), {}, "line 13 of in.jsonl: .*without a user's message"),
        (json.dumps({"messages": [SYSTEM, USER]}), {"chat": False}, "line 13 of in.jsonl: .*chat=false"),
        (json.dumps("§" * 5000), {}, "line 13 of in.jsonl: .*too many"),
        ("", {"stop": [""]}, "^each stop string"),
        ("", {"out": "link.jsonl"}, "is the file of prompts"),
        ("", {"out": "mine.jsonl"}, "already holds something else"),
        ("", {"out": "."}, "is not a file"),
        ("", {"out": "out.csv"}, "JSON Lines"),
        ("", {"out": "-"}, "not to standard output"),
        ("", {"tools": "in.jsonl"}, "^in.jsonl: .*a tool that is not a JSON schema"),
        ("", {"out": None}, "needs out="),
        ("", {"prompts": None}, "out= applies only to a file of prompts"),
        ("", {"prompts": "none.jsonl"}, "none.jsonl is not a file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named_before_anything_is_written(answer, last_line, changes, cause):
    IN.write_text(IN.read_text() + last_line)
    Path("link.jsonl").symlink_to(IN)
    Path("mine.jsonl").write_text("mine")
    before = files_under(".")
    with pytest.raises(ValueError, match=cause):
        answer(**changes)
    assert files_under(".") == before
