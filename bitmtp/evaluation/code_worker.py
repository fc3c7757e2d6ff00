"""Runs inside the sandbox: EvalPlus's check of one solution.

It reports on standard error. Its lines hold a token that the solution is not given, so that printing or exiting cannot
pass for a verdict.
"""

import faulthandler
import os
import pickle
import tempfile
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

MAX_SECONDS = 60  # EvalPlus's limit for one set of tests


def check(token: str, dataset: str, problem: dict[str, Any], solution: str, min_seconds: float) -> None:
    import evalplus.eval as harness
    from evalplus.gen.util import trusted_exec

    # Disable EvalPlus's temporary folder and memory limit: the sandbox provides both, and forbids those calls.
    harness.create_tempdir, harness.query_maximum_memory_bytes = nullcontext, lambda: None
    tempfile.tempdir = str(Path.cwd())
    harness.reliability_guard = cache(harness.reliability_guard)  # run it once: it deletes functions it needs
    reference, name = problem["prompt"] + problem["canonical_solution"], problem["entry_point"]
    only_not_none = dataset == "mbpp" and name in harness.MBPP_OUTPUT_NOT_NONE_TASKS
    # Compute expected outputs on demand: storing them takes a gigabyte, and most wrong solutions fail the base tests.
    for inputs in (problem["base_input"], problem["plus_input"]):
        with harness.swallow_io():
            expected, times = trusted_exec(reference, inputs, name, record_time=True, output_not_none=only_not_none)
        limits = [max(min_seconds, harness.DEFAULT_GT_TIME_LIMIT_FACTOR * seconds) for seconds in times]
        status, passed, progress = SimpleNamespace(), [False] * len(inputs), SimpleNamespace(value=0)

        _report(token, "started")
        faulthandler.dump_traceback_later(min(MAX_SECONDS, sum(limits)) + 2, exit=True)  # works even if the GIL is held
        # `untrusted_check` would call this in a second process, and then fail every solution of HumanEval/32, whose
        # special check does not count its passes.
        harness.unsafe_execute(
            dataset, name, solution, inputs, expected, limits, problem["atol"], True, status, passed, progress
        )
        faulthandler.cancel_dump_traceback_later()
        if status.value != harness._SUCCESS:
            return _report(token, "fail")
    _report(token, "pass")


def _report(token: str, event: str) -> None:
    os.write(2, f"{token} {event}\n".encode())


def read_verdict(errors: str, token: str) -> str | None:
    """The verdict in the worker's standard error, or None if the solution never started."""
    signs = {f"{token} pass": "pass", f"{token} fail": "fail", "Timeout (": "timeout", f"{token} started": "fail"}
    return next((verdict for sign, verdict in signs.items() if sign in errors), None)


if __name__ == "__main__":
    with open(0, "rb") as stdin:
        job = pickle.load(stdin)
    check(*job)
    os._exit(0)  # without waiting for the solution's threads, or freeing gigabytes of outputs
