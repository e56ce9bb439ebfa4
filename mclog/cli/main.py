"""The `mclog` command."""

import os
import sys
from contextlib import suppress

import click

from mclog import __version__
from mclog.cli.checking import check
from mclog.cli.converting import convert
from mclog.cli.evaluating import compare, estimate
from mclog.cli.improving import improve
from mclog.cli.process import prepare
from mclog.cli.reporting import report
from mclog.cli.simulators import simulate, solve


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="mclog")
def main() -> None:
    """Off-policy evaluation and Monte Carlo estimates from episode logs.

    \b
    Example:
      mclog simulate blackjack --episodes 100000 -o log.parquet
      mclog estimate log.parquet
    """


for command in (estimate, compare, improve, check, report, convert, simulate, solve):
    main.add_command(command)


def run() -> None:
    """`main` as a process of its own, which on a log of millions of rows is mostly starting and stopping."""
    prepare()
    try:
        main(prog_name="mclog")
    except SystemExit as stop:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(stop.code if isinstance(stop.code, int) else 1)
