"""The report as one HTML page, which loads nothing else."""

from base64 import b64encode
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from bitmtp.evaluation.task import Sample
from bitmtp.reporting.comparison import Comparison
from bitmtp.reporting.tables import PAPER, main_table, notes, shown_tables

SHOWN_ITEMS = 2  # of each task


def render(comparison: Comparison, plots: dict[str, str]) -> str:
    """`plots` are SVG, by title."""
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("page.html").render(
        title=comparison.title,
        main=main_table(comparison),
        tables=shown_tables(comparison),
        notes=notes(comparison),
        paper=PAPER,
        plots={title: _data_url(svg) for title, svg in plots.items()},
        examples={column: found for column in comparison.columns if (found := list(_examples(comparison, column)))},
    )


def spans(sample: Sample) -> list[tuple[str, str]]:
    """The text in runs, each with how it was committed."""
    if "commits" not in sample:  # format 1
        return [("own", sample["text"])]
    kinds = [
        k
        for _, accepted, trusted in sample["commits"]
        for k in ["accepted"] * accepted + ["own"] + ["trusted"] * trusted
    ]
    runs = groupby(zip(kinds, sample["pieces"], strict=False), itemgetter(0))  # EOS has no piece
    return [(kind, "".join(piece for _, piece in run)) for kind, run in runs]


def _examples(comparison: Comparison, column: str) -> Iterator[dict[str, Any]]:
    rows = [line.row for line in comparison.lines if column in line.row.evaluations]
    several = len({row.model for row in rows}) > 1
    for index in range(SHOWN_ITEMS):
        replies = [
            (row.name if several else row.mode, sample)
            for row in rows
            for sample in row.evaluations[column].samples[:SHOWN_ITEMS]
            if sample["index"] == index and "text" in sample
        ]
        if replies:
            prompt = replies[0][1]["prompt"]
            yield {
                "prompt": prompt if isinstance(prompt, str) else prompt[-1]["content"],
                "replies": [(name, sample, spans(sample)) for name, sample in replies],
            }


def _data_url(svg: str) -> str:
    return f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
