"""The report as one HTML page, which loads nothing else."""

import re
from base64 import b64encode
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from bitmtp.evaluation.task import Sample
from bitmtp.reporting.comparison import Line
from bitmtp.reporting.names import grouped
from bitmtp.reporting.report import Report
from bitmtp.reporting.tables import PAPER

# A number, and the spread, interval or count that the page sets under it to save width.
FIGURE = re.compile(
    r"(?P<value>-|-?[\d.,]+(?:e[+-]\d+)?[x%]?|\d+/\d+)(?P<spread> ± \S+)?(?P<mark> †)?(?P<more> \([^()]*\))?"
)


def render(report: Report, plots: dict[str, str]) -> str:
    """`plots` are SVG, by title."""
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    columns = dict.fromkeys(column for line in report.shown for column in line.cells)
    return environment.get_template("page.html").render(
        report=report,
        paper=PAPER,
        figure_in=FIGURE.fullmatch,
        plots={title: _data_url(svg) for title, svg in plots.items()},
        examples={column: found for column in columns if (found := list(_examples(report.shown, column)))},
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


def _examples(lines: list[Line], column: str) -> Iterator[dict[str, Any]]:
    """A row shows the replies of one of its seeds."""
    several, replies = len({line.row.model for line in lines}) > 1, []
    for line in lines:
        samples = next((row.evaluations[column].shown for row in line.rows if column in row.evaluations), [])
        replies += [(line.row.name if several else line.row.mode, sample, spans(sample)) for sample in samples]
    for _, found in sorted(grouped(replies, lambda reply: reply[1]["index"]).items()):
        first = found[0][1]
        prompt = first["prompt"] if isinstance(first["prompt"], str) else first["prompt"][-1]["content"]
        yield {"prompt": prompt, "reference": first.get("reference"), "replies": found}


def _data_url(svg: str) -> str:
    return f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
