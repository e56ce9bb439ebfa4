"""The `convert` command."""

from typing import Any

import click

from mclog.cli.mirror import json_option, mirror
from mclog.cli.options import LogCommand


@click.command(cls=LogCommand)
@click.option(
    "-o",
    "--output",
    type=click.Path(),
    metavar="FILE",
    required=True,
    help="Write the log to this .parquet file.",
)
@json_option
def convert(log: tuple[str, ...], **options: Any) -> None:
    """Write any log, or another tool's, as a canonical, ordered Parquet log.

    \b
    Example:
      mclog convert batches.json --format rllib -o log.parquet
    """
    mirror(list(log), **options)
