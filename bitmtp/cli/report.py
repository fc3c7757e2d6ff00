"""`bitmtp-report`: a table of a sweep's evaluations."""

from argparse import ArgumentParser
from pathlib import Path

from bitmtp.cli.command import plain_errors
from bitmtp.evaluation.results import comparison_table, read_evaluations


def main() -> None:
    parser = ArgumentParser(description="Print every evaluation under a folder beside plain decoding.")
    parser.add_argument("sweep", type=Path)
    with plain_errors():
        print(comparison_table(read_evaluations(parser.parse_args().sweep)))
