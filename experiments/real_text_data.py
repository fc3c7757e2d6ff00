"""Four training sets as conversations that are framed as the tasks frame theirs, with 2% held out.

Usage: real_text_data.py DATA_DIR OUT. Whatever resembles a test item is dropped.
"""

import json
import random
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from omegaconf import OmegaConf

from bitmtp.data.formats import read_file
from bitmtp.evaluation.task import local_file, read_records

Turn = tuple[str, str]
TESTS = {
    "gsm8k_test.jsonl": "question",
    "math500.jsonl": "problem",
    "ifeval.jsonl": "prompt",
    "HumanEvalPlus-v0.1.10.jsonl": "prompt",
    "MbppPlus-v0.2.0.jsonl": "prompt",
}
ROLES = ("user", "assistant")
SHARED_WORDS = 13
GSM8K_TURNS = 5  # its test questions follow four worked examples


def runs_of_words(text: str) -> set[tuple[str, ...]]:
    """A shorter text is one run."""
    words = re.findall(r"\w+", text.lower())
    return {tuple(words[start : start + SHARED_WORDS]) for start in range(max(len(words) - SHARED_WORDS, 0) + 1)}


@cache
def instruction(task: str) -> str:
    return OmegaConf.load(Path(__file__).parents[1] / f"configs/task/{task}.yaml").instruction


def as_mbpp_prompt(problem: str) -> str:
    return f'{instruction("mbpp_plus")}\n\n```python\n"""\n{problem}\n"""\n```'


def training_sets(data: Path) -> Iterator[tuple[str, int, list[Turn]]]:
    """Each one's name, the turns in its conversations, and its turns."""
    gsm8k, math, mbpp = (
        read_records(local_file(data, f"{name}.jsonl")) for name in ("gsm8k_train", "math_train", "mbpp_train_no_plus")
    )
    boxed = instruction("math500")
    yield "GSM8K", GSM8K_TURNS, [(f"Question: {r['question']}\nAnswer:", r["answer"]) for r in gsm8k]
    yield "MATH", 1, [(f"{r['problem']}\n\n{boxed}", r["solution"]) for r in math]
    teacher = [record for _, record in read_file(local_file(data, "gpteacher_codegen.json"))]
    yield "GPTeacher", 1, [(f"{r['instruction']}\n\n{r['input'] or ''}".strip(), r["response"]) for r in teacher]
    problems = [as_mbpp_prompt(r["text"] + "\n" + r["test_list"][0]) for r in mbpp]
    programs = [f"```python\n{r['code']}\n```".replace("\r", "") for r in mbpp]
    yield "MBPP", 1, list(zip(problems, programs, strict=True))


def likeness_to_tests(data: Path) -> Callable[[Turn], bool]:
    tests = [(record, key) for name, key in TESTS.items() for record in read_records(local_file(data, name))]
    texts = [text for record, key in tests for text in (record[key], record[key].partition("\nassert")[0])]
    tested_runs = set().union(*map(runs_of_words, texts))  # MBPP's requests count without their tests too
    tested_functions = {record.get("entry_point") for record, _ in tests}

    def resembles_a_test(turn: Turn) -> bool:
        functions, unframed = set(re.findall(r"def (\w+)", turn[1])), turn[0].partition("\n\n")[0]
        return bool(functions & tested_functions) or any(
            runs_of_words(text) & tested_runs for text in (*turn, unframed)
        )

    return resembles_a_test


def main(data: Path, out: Path) -> None:
    conversations, resembles_a_test = [], likeness_to_tests(data)
    for name, length, turns in training_sets(data):
        kept = [turn for turn in turns if not resembles_a_test(turn)]
        print(f"{name}: {len(kept):,} of {len(turns):,} are kept")
        messages = [{"role": role, "content": text} for turn in kept for role, text in zip(ROLES, turn, strict=True)]
        conversations += [messages[start : start + 2 * length] for start in range(0, len(messages), 2 * length)]
    random.Random(0).shuffle(conversations)
    held_out = -(-len(conversations) // 50)
    out.mkdir(parents=True, exist_ok=True)
    for name, part in (("held_out", conversations[:held_out]), ("train", conversations[held_out:])):
        (out / f"{name}.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in part))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
