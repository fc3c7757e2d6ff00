"""The report for Weights & Biases: a run that holds its tables, plots and page, and a report that shows them."""

import os
from pathlib import Path

from matplotlib.figure import Figure

from bitmtp.errors import BitMTPError, one_line
from bitmtp.reporting.comparison import Comparison
from bitmtp.reporting.formats import file_name
from bitmtp.reporting.tables import main_table, notes, numbers_table, shown_tables
from bitmtp.tracking import LoggerSettings, wandb_run

SPEC = "wandb_report.json"


def publish(comparison: Comparison, figures: dict[str, Figure], page: str, settings: LoggerSettings, out: Path) -> str:
    """Offline, the report is validated and written beside the run. Returns where it went."""
    os.environ["WANDB_DATA_DIR"] = str(out.resolve() / "wandb")  # or copies of the tables pile up in the home folder
    with wandb_run(settings, out, "report", {"sweep": comparison.title}) as run:
        import matplotlib.pyplot  # noqa: F401  (wandb.Image assumes it)
        import wandb
        import wandb_workspaces.reports.v2 as wr

        shown = shown_tables(comparison)
        tables = {"results": main_table(comparison), "numbers": numbers_table(comparison)}
        tables |= {file_name(title): table for title, table in shown.items()}
        run.log(
            {name: wandb.Table([*table.header], table.rows) for name, table in tables.items()}
            | {title: wandb.Image(figure) for title, figure in figures.items()}
            | {"page": wandb.Html(page, inject=False, data_is_not_path=True)}
        )

    def whole_width(kind: type, **options: object) -> object:
        # The run set names no project: that would be looked up online.
        runs = wr.Runset(name="This report's run", filters=f"ID == {run.id!r}")
        return wr.PanelGrid([runs], hide_run_sets=True, panels=[kind(layout=wr.Layout(w=24, h=12), **options)])

    blocks = [whole_width(wr.WeavePanelSummaryTable, table_name="results"), *map(wr.P, notes(comparison))]
    for title in figures:
        blocks += [wr.H2(title), whole_width(wr.MediaBrowser, media_keys=[title])]
    for title in shown:
        blocks += [wr.H2(title), whole_width(wr.WeavePanelSummaryTable, table_name=file_name(title))]
    blocks += [wr.H2("Samples"), whole_width(wr.MediaBrowser, media_keys=["page"])]
    report = wr.Report(
        run.project, run.entity or "offline", f"BitMTP: {comparison.title}", blocks=blocks, width="fluid"
    )
    (out / SPEC).write_text(report._to_model().model_dump_json(by_alias=True, exclude_none=True), "utf-8")
    if settings.offline:
        return f"{out}, offline"
    try:
        return report.save().url
    except Exception as error:  # its client's errors share no base class
        raise BitMTPError(f"W&B did not take the report: {one_line(error)}") from error
