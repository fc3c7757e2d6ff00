"""`bitmtp-report`: the paper's table for a sweep, as text, files, a page and a W&B report."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from bitmtp.cli.errors import plain_errors
from bitmtp.errors import BitMTPError
from bitmtp.files import read_json, require_unused, staged, user_path, write_json
from bitmtp.text import escape_markdown
from bitmtp.tracking import LoggerSettings

MARKER = "report.json"


def run(arguments: Namespace) -> None:
    from bitmtp.reporting.comparison import compare
    from bitmtp.reporting.formats import file_name, to_csv, to_latex, to_markdown
    from bitmtp.reporting.page import render
    from bitmtp.reporting.plots import draw, to_svg
    from bitmtp.reporting.tables import main_table, notes, numbers_table, shown_tables
    from bitmtp.reporting.wandb_report import publish

    out, comparison = arguments.out or arguments.sweep / "report", compare(arguments.sweep)
    if not _holds_a_report(out):
        require_unused(out)
    main = main_table(comparison)
    listed = "\n".join(f"- {escape_markdown(note)}" for note in notes(comparison))
    markdown = "\n\n".join([to_markdown(main), listed, *map(to_markdown, shown_tables(comparison).values())]) + "\n"
    figures = draw(comparison)
    plots = {title: to_svg(figure) for title, figure in figures.items()}
    page = render(comparison, plots)
    latex = "".join(f"% {' '.join(note.split())}\n" for note in notes(comparison)) + f"{to_latex(main)}\n"
    files = {
        "table.md": markdown,
        "table.csv": to_csv(numbers_table(comparison)),
        "table.tex": latex,
        "report.html": page,
    } | {f"{file_name(title)}.svg": svg for title, svg in plots.items()}
    write_json(out / MARKER, {"format_version": 1, "sweep": str(arguments.sweep)})
    for name, text in files.items():
        with staged(out / name) as draft:
            draft.write_text(text, "utf-8")
    print(f"{markdown}\nWrote {', '.join(files)} in {out}", flush=True)
    if not arguments.no_wandb:
        settings = LoggerSettings(
            name="wandb", project=arguments.project, entity=arguments.entity, offline=not arguments.upload
        )
        print(f"W&B report: {publish(comparison, figures, page, settings, out)}")


def _holds_a_report(folder: Path) -> bool:
    """Whether it holds a BitMTP report, which the next may replace. Other tools write a report.json too."""
    try:
        return read_json(folder / MARKER).keys() == {"format_version", "sweep"}
    except BitMTPError:
        return False


def main() -> None:
    parser = ArgumentParser(description="Report every evaluation under a folder beside plain decoding.")
    parser.add_argument("sweep", type=user_path)
    parser.add_argument("--out", type=user_path, help="where to write; the default is SWEEP/report")
    wandb = parser.add_mutually_exclusive_group()
    wandb.add_argument("--upload", action="store_true", help="publish to W&B, sample generations included")
    wandb.add_argument("--no-wandb", action="store_true", help="leave out the offline W&B run and report")
    parser.add_argument("--project", default="bitmtp", help="in W&B")
    parser.add_argument("--entity", help="in W&B; the default is your own")
    with plain_errors():
        run(parser.parse_args())
