"""`bitmtp-score`: score saved generations. It needs no model and no GPU."""

from argparse import ArgumentParser
from pathlib import Path

from bitmtp.cli.command import quieten_libraries
from bitmtp.cli.errors import plain_errors
from bitmtp.errors import BitMTPError
from bitmtp.evaluation.results import CONDITIONS, RESULTS, find_evaluations, read_record
from bitmtp.evaluation.task import build_task
from bitmtp.files import locked


def score_folder(folder: Path, data_dir: Path | None) -> str:
    from bitmtp.evaluation.evaluate import score, summary

    if (folder / RESULTS).is_file():
        return summary(read_record(folder / RESULTS), folder)
    conditions = read_record(folder / CONDITIONS)
    task = build_task(conditions["protocol"] | {"kind": conditions["task_kind"]})
    items = task.items(conditions["limit"], data_dir)
    task.check_scorer()
    with locked(folder):
        return summary(score(task, items, folder), folder)


def main() -> None:
    parser = ArgumentParser(description="Score every evaluation under a folder that has no results yet.")
    parser.add_argument("folder", type=Path, help="an evaluation or a sweep")
    parser.add_argument("--data-dir", type=Path, help="local copies of the tasks' files")
    arguments = parser.parse_args()
    quieten_libraries()
    with plain_errors():
        failures = []
        for folder in find_evaluations(arguments.folder):
            try:
                print(score_folder(folder, arguments.data_dir), flush=True)
            except BitMTPError as error:
                failures.append(str(error))
        if failures:
            raise BitMTPError("; ".join(dict.fromkeys(failures)))
