"""Runs inside the sandbox: EvalPlus's check of one solution. Its verdict is its exit status, which the solution,
in a child process, cannot print or set."""

import pickle
import sys
from typing import Any

VERDICTS = {40: "pass", 41: "fail", 42: "timeout"}


def check(dataset: str, problem: dict[str, Any], solution: str, min_time_limit: float) -> str:
    from evalplus.eval import MBPP_OUTPUT_NOT_NONE_TASKS, PASS, untrusted_check
    from evalplus.gen.util import trusted_exec

    canonical, name = problem["prompt"] + problem["canonical_solution"], problem["entry_point"]
    only_not_none = dataset == "mbpp" and name in MBPP_OUTPUT_NOT_NONE_TASKS
    # Expected outputs are made as needed: stored, they take a gigabyte, and most wrong solutions need few.
    for inputs in (problem["base_input"], problem["plus_input"]):
        expected, seconds = trusted_exec(canonical, inputs, name, record_time=True, output_not_none=only_not_none)
        verdict, _ = untrusted_check(
            dataset, solution, inputs, name, expected, problem["atol"], seconds, True, min_time_limit
        )
        if verdict != PASS:
            break
    return verdict


if __name__ == "__main__":
    found = check(*pickle.load(sys.stdin.buffer))
    sys.exit(next(status for status, verdict in VERDICTS.items() if verdict == found))
