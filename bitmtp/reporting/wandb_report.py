"""The report for Weights & Biases: a run that holds its tables, plots and page, and a report that shows them."""

import os
from pathlib import Path

from bitmtp.errors import BitMTPError, one_line
from bitmtp.reporting.formats import file_name
from bitmtp.reporting.report import Report
from bitmtp.tracking import LoggerSettings, wandb_run

SPEC = "wandb_report.json"
NUMBERS = {"Results": "numbers", "Training": "training_numbers"}


def publish(report: Report, page: str, settings: LoggerSettings, out: Path) -> str:
    """Offline, the report is validated and written beside the run. Returns where it went."""
    os.environ["WANDB_DATA_DIR"] = str(out.resolve() / "wandb")  # or copies of the tables pile up in the home folder
    with wandb_run(settings, out, "report", {"sweep": report.title}) as run:
        import matplotlib.pyplot  # noqa: F401  (wandb.Image assumes it)
        import wandb
        import wandb_workspaces.reports.v2 as wr

        tables = {file_name(section.title): section.table.joined() for section in report.sections}
        tables |= {NUMBERS[section.title]: section.numbers for section in report.sections if section.numbers}
        run.log(
            {name: wandb.Table([*table.header], table.rows) for name, table in tables.items()}
            | {title: wandb.Image(figure) for title, figure in report.figures.items()}
            | {"page": wandb.Html(page, inject=False, data_is_not_path=True)}
        )

    def whole_width(kind: type, **options: object) -> object:
        # The run set names no project: that would be looked up online.
        runs = wr.Runset(name="This report's run", filters=f"ID == {run.id!r}")
        return wr.PanelGrid([runs], hide_run_sets=True, panels=[kind(layout=wr.Layout(w=24, h=12), **options)])

    blocks = []
    for section in report.sections:
        table = whole_width(wr.WeavePanelSummaryTable, table_name=file_name(section.title))
        blocks += [wr.H1(section.title), table, *map(wr.P, section.notes)]
        for title in section.figures:
            blocks += [wr.H2(title), whole_width(wr.MediaBrowser, media_keys=[title])]
    if report.shown:
        blocks += [wr.H1("Samples"), whole_width(wr.MediaBrowser, media_keys=["page"])]
    spec = wr.Report(run.project, run.entity or "offline", f"BitMTP: {report.title}", blocks=blocks, width="fluid")
    (out / SPEC).write_text(spec._to_model().model_dump_json(by_alias=True, exclude_none=True), "utf-8")
    if settings.offline:
        return f"{out}, offline"
    try:
        return spec.save().url
    except Exception as error:  # its client's errors share no base class
        raise BitMTPError(f"W&B did not take the report: {one_line(error)}") from error
