"""Tables as Markdown, LaTeX and CSV. Whatever a cell holds stays text."""

import csv
import io
import re
from typing import Any, NamedTuple

from tabulate import tabulate

from bitmtp.text import escape_markdown


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]


def file_name(title: str) -> str:
    return title.lower().replace(" ", "_")


def to_markdown(table: Table) -> str:
    header, *rows = [[escape_markdown(cell) for cell in row] for row in (table.header, *table.rows)]
    return tabulate(rows, header, "github", disable_numparse=True)


def to_latex(table: Table) -> str:
    """Needs the booktabs package."""
    text = tabulate(table.rows, table.header, "latex_booktabs", disable_numparse=True)
    # After the \\ that ends a row, LaTeX would read [ or * as its argument.
    return re.sub(r"(?m)^ (?=[\[*])", " {}", text).replace("†", r"\dag{}")


def to_csv(table: Table) -> str:
    def inert(cell: Any) -> Any:
        """A spreadsheet would run these as formulas."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([map(inert, row) for row in (table.header, *table.rows)])
    return text.getvalue()
