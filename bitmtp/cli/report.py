"""`bitmtp-report`: tables and plots of training runs and evaluations, as text, files, a page and a W&B report."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from bitmtp.cli.errors import plain_errors
from bitmtp.errors import BitMTPError
from bitmtp.files import read_json, require_unused, staged, user_path, write_json
from bitmtp.text import escape_terminal
from bitmtp.tracking import LoggerSettings

MARKER = "report.json"


def run(arguments: Namespace) -> None:
    from bitmtp.reporting.formats import file_name
    from bitmtp.reporting.page import render
    from bitmtp.reporting.plots import to_svg
    from bitmtp.reporting.report import build_report
    from bitmtp.reporting.wandb_report import publish

    first = arguments.folders[0]
    out, report = arguments.out or first / "report", build_report(arguments.folders)
    if not _holds_a_report(out):
        require_unused(out)
    plots = {title: to_svg(figure) for title, figure in report.figures.items()}
    page, markdown = render(report, plots), "\n\n".join(section.markdown() for section in report.sections)
    files = {"report.html": page, "table.md": markdown + "\n"}
    for section in report.sections:
        files |= section.files()
    files |= {f"{file_name(title)}.svg": svg for title, svg in plots.items()}
    write_json(out / MARKER, {"format_version": 1, "sweep": str(first)})
    for name, text in files.items():
        with staged(out / name) as draft:
            draft.write_text(text, "utf-8")
    for section in report.sections:
        print(escape_terminal(section.for_a_terminal()), end="\n\n")
    print(f"Wrote {', '.join(files)} in {out}", flush=True)
    if not arguments.no_wandb:
        settings = LoggerSettings(
            name="wandb", project=arguments.project, entity=arguments.entity, offline=not arguments.upload
        )
        print(f"W&B report: {publish(report, page, settings, out)}")


def _holds_a_report(folder: Path) -> bool:
    """Whether it holds a BitMTP report, which the next may replace. Other tools write a report.json too."""
    try:
        return read_json(folder / MARKER).keys() == {"format_version", "sweep"}
    except BitMTPError:
        return False


def main() -> None:
    parser = ArgumentParser(description="Compare the training runs and evaluations under some folders.")
    parser.add_argument("folders", nargs="+", type=user_path, metavar="FOLDER", help="a run, an evaluation or a sweep")
    parser.add_argument("--out", type=user_path, help="where to write; the default is the first FOLDER/report")
    wandb = parser.add_mutually_exclusive_group()
    wandb.add_argument("--upload", action="store_true", help="publish to W&B, sample generations included")
    wandb.add_argument("--no-wandb", action="store_true", help="leave out the offline W&B run and report")
    parser.add_argument("--project", default="bitmtp", help="in W&B")
    parser.add_argument("--entity", help="in W&B; the default is your own")
    with plain_errors():
        run(parser.parse_args())
