"""The `mclog` command."""

import click

from mclog import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="mclog")
def main() -> None:
    """Off-policy evaluation and Monte Carlo estimates from episode logs.

    \b
    Example:
      mclog simulate blackjack --episodes 100000 -o log.parquet
      mclog estimate log.parquet
    """


def run() -> None:
    main(prog_name="mclog")
