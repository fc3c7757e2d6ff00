"""Tables as Markdown, LaTeX and CSV. Whatever a cell holds stays text."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from tabulate import tabulate

from bitmtp.text import escape_markdown

SCREEN_WIDTH = 160  # characters of a terminal that fills a laptop's screen


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]
    groups: Sequence[tuple[str, int]] = ()  # a header above that one: titles, and how many columns each spans

    @staticmethod
    def of(rows: list[dict[str, Any]]) -> "Table":
        return Table(list(rows[0]), [list(row.values()) for row in rows])

    def without_empty_columns(self) -> "Table":
        return self._only([at for at in range(len(self.header)) if any(row[at] != "-" for row in self.rows)])

    def joined(self) -> "Table":
        """With one column for each group, for formats that have a single header."""
        if not self.groups:
            return self

        def join(row: list[str]) -> list[str]:
            cells = iter(row)
            parts = [list(islice(cells, span)) for _, span in self.groups]
            return ["-" if set(part) == {"-"} else " / ".join(part) for part in parts]

        header = [title or own for (title, _), own in zip(self.groups, join(self.header), strict=True)]
        return Table(header, list(map(join, self.rows)))

    def folded(self, labels: int) -> list["Table"]:
        """Cut into tables that fit a screen. Each repeats the first `labels` columns."""
        widths = [
            max(len(title) + 2, *map(len, cells)) + 3 for title, *cells in zip(self.header, *self.rows, strict=True)
        ]
        parts = [list(range(labels))]
        for column in range(labels, len(widths)):
            if len(parts[-1]) > labels and sum(widths[at] for at in (*parts[-1], column)) >= SCREEN_WIDTH:
                parts.append(list(range(labels)))
            parts[-1].append(column)
        return list(map(self._only, parts))

    def _only(self, columns: list[int]) -> "Table":
        return Table([self.header[at] for at in columns], [[row[at] for at in columns] for row in self.rows])


def file_name(title: str) -> str:
    return re.sub("[ -]", "_", title.lower())


def to_markdown(table: Table) -> str:
    header, *rows = [[escape_markdown(cell) for cell in row] for row in (table.header, *table.rows)]
    return tabulate(rows, header, "github", disable_numparse=True)


def to_latex(table: Table) -> str:
    """Needs the booktabs package."""
    text = tabulate(table.rows, table.header, "latex_booktabs", disable_numparse=True)
    # After the \\ that ends a row, LaTeX would read [ or * as its argument.
    return re.sub(r"(?m)^ (?=[\[*])", " {}", text).replace("†", r"\dag{}").replace("±", r"$\pm$")


def to_csv(table: Table) -> str:
    def inert(cell: Any) -> Any:
        """A spreadsheet would run these as formulas."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([map(inert, row) for row in (table.header, *table.rows)])
    return text.getvalue()
