"""The `mclog` command."""

import click

from mclog import __version__
from mclog.cli.checking import check
from mclog.cli.converting import convert
from mclog.cli.evaluating import compare, estimate
from mclog.cli.improving import improve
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
    main(prog_name="mclog")
