"""Each task's prompts and marks. Those that take `data_dir` run on the published files."""

import gzip
from pathlib import Path

import pytest

from bitmtp import BitMTPError
from bitmtp.evaluation.code import CodeTask
from bitmtp.evaluation.published import SIZES, altered_files
from bitmtp.evaluation.task import hash_items
from bitmtp.files import read_jsonl
from tests.evaluation.stand_ins import write_jsonl, write_tasks
from tests.helpers import task

FIVE = ["gsm8k", "math500", "ifeval", "humaneval_plus", "mbpp_plus"]
SUM = {"question": "How many?", "answer": "3 and 4\n#### 1,250"}


def marks(name, folder, reply):
    chosen = task(name)
    items = chosen.items(None, folder)
    return chosen.score(items, [{"text": reply(item)} for item in items])


def test_the_embedded_task_scores_the_last_number():
    replies = [lambda item: item.reference, lambda item: item.reference + " Or 99.", lambda item: ""]
    assert [marks("embedded", None, reply).score for reply in replies] == [100, 0, 0]


@pytest.mark.parametrize(
    ("reply", "paper", "lenient"),
    [
        ("So 1,250.", 100, 100),
        (r"So $\boxed{1250}$.", 0, 100),
        ("So she earns $1,250.00.", 0, 100),
        (r"\[ \boxed{\text{\$1{,}250}} \] in 3 days", 0, 100),
        ("#### 1250\nThat took 3 steps.", 0, 100),
        ("The answer is **$1250** for 3 days.", 0, 100),
        ("#### 1. Add\nThe answer is 1000 + 250 = 1250.0", 0, 100),
        ("That is 1251-1 = 1250...", 0, 100),
        (r"1250 is too many, so $\boxed{125}$.", 0, 0),
        ("So -1250.", 0, 0),
        ("So 1250.5.", 0, 0),
        ("So 1,2500.", 0, 0),
        ("No idea.", 0, 0),
    ],
)
def test_gsm8k_has_the_papers_score_and_a_lenient_one(reply, paper, lenient):
    write_jsonl(write_tasks() / "gsm8k_test.jsonl", [SUM])
    scores = marks("gsm8k", Path("data"), lambda item: reply)
    assert (scores.score, scores.lenient_score) == (paper, lenient)
    assert scores.metrics["gsm8k"]["exact_match,lenient"] == lenient / 100


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("embedded", "{}", "No idea."),
        ("gsm8k", "It is 1,250.", "It is 7."),
        ("math500", "{}", r"$\boxed{{7}}$"),
        ("ifeval", "An owl", "Well, a wren"),
        ("mbpp_plus", "```\nadd = lambda a, b: a + b\n```", "```\ndef add(a, b):\n    return 0\n```"),
    ],
)
def test_reasoning_is_not_the_answer(sandbox, name, right, wrong):
    chosen = task(name)
    write_jsonl(write_tasks() / "gsm8k_test.jsonl", [SUM])
    [item] = chosen.items(1, Path("data"))
    right, wrong = right.format(item.reference), wrong.format()

    def score(text, **sample):
        return chosen.score([item], [{"text": text, **sample}]).score

    assert score(f"<think>\n{wrong}\n</think>\n\n{right}") == 100
    assert score(f"{wrong}\n</think>\n\n{right}") == 100
    assert score(f"<think>\n{right}\n</think>\n\n{wrong}") == 0
    assert score(f"<think>\n{right}") == score(right, starts_in_reasoning=True) == 0  # cut before any answer


def test_math500_marks_by_value():
    scores = marks("math500", write_tasks(), lambda item: r"Problem: easy. So $\boxed{0.5}$")
    assert (scores.score, scores.of_items) == (50, [{"score": 1}, {"score": 0}])


def test_ifeval_weighs_instructions_alike():
    scores = marks("ifeval", write_tasks(), lambda item: "A wren")
    assert scores.score == pytest.approx(200 / 3)
    assert scores.of_items == [{"score": 0.5, "weight": 2}, {"score": 1, "weight": 1}]
    assert scores.metrics["ifeval"]["prompt_level_strict_acc,none"] == 0.5


@pytest.mark.parametrize(
    ("name", "reply", "score"),
    [
        ("humaneval_plus", "    return b + a\n", 100),
        ("humaneval_plus", "    return b + a\n\nassert add(1, 1) == 3\n```\nThat's all.", 100),
        ("humaneval_plus", "    return 3\n", 0),  # passes only the base tests
        ("mbpp_plus", "Sure:\n```python\ndef add(a, b):\n    return b + a\nassert add(1, 1) == 3\n```\nDone.", 100),
        ("mbpp_plus", "I cannot.", 0),
    ],
)
def test_code_must_pass_the_base_and_the_plus_tests(sandbox, name, reply, score):
    assert marks(name, write_tasks(), lambda item: reply).score == score


def test_a_program_is_checked_once_under_the_same_limits(sandbox, monkeypatch):
    folder, calls, check = write_tasks(), [], CodeTask._check
    monkeypatch.setattr(CodeTask, "_check", lambda *arguments: calls.append(1) or check(*arguments))
    for limit, so_far in ((4, 1), (4, 1), (5, 2)):
        chosen = task("humaneval_plus", f"task.min_time_limit={limit}")
        assert chosen.score(chosen.items(1, folder), [{"text": "    return 0 + a + b\n"}]).score == 100
        assert len(calls) == so_far


@pytest.mark.parametrize("name", FIVE)
def test_files_as_people_save_them_give_the_same_items(name):
    clean, saved = write_tasks("clean"), write_tasks("saved")
    for path in list(saved.glob("*.jsonl")):
        Path(f"{path}.gz").write_bytes(gzip.compress(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n")))
        path.unlink()
    assert hash_items(task(name).items(None, saved)) == hash_items(task(name).items(None, clean))


@pytest.mark.parametrize("name", FIVE)
def test_missing_and_damaged_files_are_named(name, tmp_path):
    with pytest.raises(BitMTPError, match=r"has neither \S+\.jsonl\.gz"):
        task(name).items(None, tmp_path)
    for tail, complaint in (('{"other": 1}\n', "record .* lacks"), ('{"cut": ', r"\.jsonl: line \d+ is not JSON")):
        folder = write_tasks(f"data{len(tail)}")
        for path in folder.glob("*.jsonl"):
            path.write_text(path.read_text() + tail)
        with pytest.raises(BitMTPError, match=complaint):
            task(name).items(None, folder)


@pytest.mark.parametrize(("name", "count"), [("gsm8k", 1319), ("math500", 500)])
def test_published_solutions_score_full_marks(data_dir, name, count):
    right = marks(name, data_dir, lambda item: item.reference)
    assert (right.score, len(right.of_items)) == (100, count)
    assert marks(name, data_dir, lambda item: r"It is $\boxed{123456789}$.").score == 0


@pytest.mark.parametrize("name", FIVE)
def test_the_published_files_are_known(data_dir, name):
    assert (len(task(name).items(None, data_dir)), altered_files(task(name), data_dir)) == (SIZES[name], [])


def test_gpt4s_published_ifeval_replies_score_as_in_lm_eval(data_dir, monkeypatch):
    import nltk
    from lm_eval.tasks.ifeval import instructions_util

    # Earlier tests leave their stand-in for NLTK's sentence splitter on its path and in these caches.
    monkeypatch.setattr(nltk.data, "path", [path for path in nltk.data.path if "pytest" not in str(path)])
    instructions_util._get_sentence_tokenizer.cache_clear()
    nltk.tokenize._get_punkt_tokenizer.cache_clear()
    nltk.data.clear_cache()
    replies = {row["prompt"]: row["response"] for row in read_jsonl(data_dir / "ifeval_gpt4_responses.jsonl.gz")}
    metrics = marks("ifeval", data_dir, lambda item: replies.get(item.document["prompt"], "")).metrics["ifeval"]
    names = ("prompt_level_strict", "prompt_level_loose", "inst_level_strict", "inst_level_loose")
    assert [round(metrics[f"{name}_acc,none"], 3) for name in names] == [0.771, 0.795, 0.836, 0.854]
    assert marks("ifeval", data_dir, lambda item: "").score == 0


@pytest.mark.parametrize(
    ("name", "form", "count"), [("humaneval_plus", "{}", 164), ("mbpp_plus", "Here:\n```python\n{}\n```", 378)]
)
def test_published_programs_pass(data_dir, sandbox, name, form, count):
    right = marks(name, data_dir, lambda item: form.format(item.reference)).of_items
    assert (len(right), [one["task_id"] for one in right if not one["score"]]) == (count, [])
    wrong = "\n\ndef {0}(*_):\n    raise ValueError"
    assert marks(name, data_dir, lambda item: form.format(wrong.format(item.document["entry_point"]))).score == 0
