"""`bitmtp-score`: score saved generations. It needs no model and no GPU."""

import shlex
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from bitmtp.cli.command import quieten_libraries
from bitmtp.cli.errors import plain_errors
from bitmtp.errors import BitMTPError
from bitmtp.evaluation.results import CONDITIONS, RESULTS, find_evaluations, read_record
from bitmtp.evaluation.task import build_task
from bitmtp.files import locked, user_path


def outside_code(conditions: dict[str, Any]) -> Iterator[str]:
    """What building this task would run, beyond BitMTP's and lm-eval's own code. lm-eval's task files can import."""
    configs = [yaml.safe_load(file.read_text("utf-8")) for file in (files("bitmtp.configs") / "task").iterdir()]
    if conditions["task_kind"] not in [config["kind"] for config in configs if "kind" in config]:
        yield conditions["task_kind"]
    if folder := conditions["protocol"].get("include_path"):
        yield folder
    if (file := conditions["protocol"].get("yaml")) and file not in [config.get("yaml") for config in configs]:
        yield file


def score_folder(folder: Path, data_dir: Path | None, trusted: Sequence[str]) -> str:
    from bitmtp.evaluation.evaluate import score, summary

    if (folder / RESULTS).is_file():
        return summary(read_record(folder / RESULTS), folder)
    conditions = read_record(folder / CONDITIONS)
    if untrusted := [name for name in outside_code(conditions) if name not in trusted]:
        options = shlex.join(f"--trust={name}" for name in untrusted)
        raise BitMTPError(f"scoring {folder} would run code that is not built in; if it is yours, pass {options}")
    task = build_task(conditions["protocol"] | {"kind": conditions["task_kind"]})
    items = task.items(conditions["limit"], data_dir)
    task.check_scorer()
    with locked(folder):
        return summary(score(task, items, folder), folder)


def main() -> None:
    parser = ArgumentParser(description="Score every evaluation under a folder that has no results yet.")
    parser.add_argument("folder", type=user_path, help="an evaluation or a sweep")
    parser.add_argument("--data-dir", type=user_path, help="local copies of the tasks' files")
    parser.add_argument(
        "--trust", action="append", default=[], metavar="NAME", help="a task class, folder or file of your own"
    )
    arguments = parser.parse_args()
    quieten_libraries()
    with plain_errors():
        failures = []
        for folder in find_evaluations(arguments.folder):
            try:
                print(score_folder(folder, arguments.data_dir, arguments.trust), flush=True)
            except BitMTPError as error:
                failures.append(str(error))
        if failures:
            raise BitMTPError("; ".join(dict.fromkeys(failures)))
