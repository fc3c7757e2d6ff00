"""A report on the training runs and evaluations under some folders, as sections that each format shows in order."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from bitmtp.errors import BitMTPError
from bitmtp.evaluation.results import CONDITIONS, RESULTS
from bitmtp.files import folders_with, job_order
from bitmtp.reporting import plots, tables, training
from bitmtp.reporting.comparison import Comparison, Line, compare
from bitmtp.reporting.formats import Table, to_csv, to_latex, to_markdown
from bitmtp.reporting.names import grouped, listed
from bitmtp.reporting.sweep import name_models, read_evaluation
from bitmtp.text import escape_markdown
from bitmtp.training.runs import is_finished

MANY_ROWS = 40  # of a table; more would bury the rest of the report


class Section(NamedTuple):
    """A table. The two main ones also have notes, plots, and a form for programs."""

    title: str
    table: Table
    notes: Sequence[str] = ()
    figures: dict[str, Figure] = {}  # noqa: RUF012  (never changed)
    numbers: Table | None = None
    file_stem: str = ""  # of its CSV and LaTeX files

    @property
    def is_long(self) -> bool:
        return len(self.table.rows) > MANY_ROWS

    def for_a_terminal(self) -> str:
        """A long main table is cut to its first rows, and any other is left to the files."""
        if not self.is_long:
            return self.markdown()
        rest = f"{self.title}: all {len(self.table.rows):,} rows are in table.md and report.html"
        first = self._replace(table=self.table._replace(rows=self.table.rows[: MANY_ROWS // 2]))
        return f"{first.markdown()}\n- {rest}" if self.numbers else rest

    def markdown(self) -> str:
        table, notes = self.table.joined(), "\n".join(f"- {escape_markdown(note)}" for note in self.notes)
        parts = table.folded(labels=2 if self.table.groups else 1) if self.numbers else [table]
        return "\n\n".join(filter(None, [*map(to_markdown, parts), notes]))

    def files(self) -> dict[str, str]:
        if not self.numbers:
            return {}
        latex = "".join(f"% {' '.join(note.split())}\n" for note in self.notes) + f"{to_latex(self.table.joined())}\n"
        return {f"{self.file_stem}.csv": to_csv(self.numbers), f"{self.file_stem}.tex": latex}


class Report(NamedTuple):
    title: str
    sections: list[Section]
    shown: list[Line]  # the rows whose samples the page shows

    @property
    def figures(self) -> dict[str, Figure]:
        return {title: figure for section in self.sections for title, figure in section.figures.items()}


def build_report(roots: list[Path]) -> Report:
    for root in roots:
        if not root.is_dir():
            raise BitMTPError(f"{root} is not a folder")
    runs, failed = training.find_runs(roots), _failed_jobs(roots)
    evaluations = [read_evaluation(folder) for folder in folders_with(roots, CONDITIONS, RESULTS)]
    failures = list(_failure_notes(failed, roots))
    if not (runs or evaluations):
        raise BitMTPError(" ".join([f"{listed(map(str, roots))} holds no evaluation or training run.", *failures[:1]]))
    run_names, model_names = name_models([run.trained for run in runs], evaluations)
    comparison, pools = compare(evaluations, model_names) if evaluations else None, training.pool_runs(runs, run_names)
    lines = comparison.lines if comparison else []
    colours = plots.colours_of([line.row.run for line in lines] + [pool.name for pool in pools])
    sections = [_results(comparison, colours)] if comparison else []
    sections += [_training(pools, colours, set(failed))] if pools else []
    sections[0] = sections[0]._replace(notes=[*sections[0].notes, *failures])
    if comparison:
        sections += [Section(title, table) for title, table in tables.further_tables(comparison).items()]
    title = ", ".join(root.resolve().name for root in roots)
    return Report(title, sections, [line for line in lines if line.row.run in colours])


def _results(comparison: Comparison, colours: plots.Colours) -> Section:
    table, notes = tables.main_table(comparison), list(tables.notes(comparison))
    figures = plots.evaluation_plots(comparison, colours)
    return Section("Results", table, notes, figures, tables.numbers_table(comparison), "table")


def _training(pools: list[training.Pool], colours: plots.Colours, failed: set[Path]) -> Section:
    table, notes = training.training_table(pools), list(training.training_notes(pools, failed))
    figures = plots.training_plots(pools, colours)
    return Section("Training", table, notes, figures, training.training_numbers(pools), "training")


def _failed_jobs(roots: list[Path]) -> dict[Path, str]:
    """The cause for each job of a sweep that failed and has not finished since."""
    notes = [note for root in roots for note in sorted(root.rglob("[0-9]*.failed"), key=job_order)]
    jobs = {note.with_suffix(""): note.read_text("utf-8").strip() for note in notes}
    return {job: cause for job, cause in jobs.items() if not ((job / RESULTS).exists() or is_finished(job))}


def _failure_notes(failed: dict[Path, str], roots: list[Path]) -> Iterator[str]:
    for cause, jobs in grouped(failed, failed.get).items():
        names = listed(str(job.relative_to(roots[0]) if len(roots) == 1 else job) for job in jobs)
        if len(jobs) == 1:
            yield f"Job {names} failed, so its results are missing: {cause}"
        else:
            yield f"Jobs {names} failed, so their results are missing: {cause}"
