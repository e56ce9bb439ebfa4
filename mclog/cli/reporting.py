"""The `report` command."""

from typing import Any

import click

from mclog.cli.mirror import json_option, mirror
from mclog.cli.options import (
    LogCommand,
    by_option,
    estimator_option,
    gate_options,
    in_sample_option,
    interval_option,
    scheduler_option,
    scoring_options,
    seed_option,
    target_option,
)


@click.command(cls=LogCommand)
@target_option("A policy to evaluate, once for each", multiple=True)
@click.option(
    "-o",
    "--output",
    type=click.Path(),
    metavar="FILE",
    required=True,
    help="Write the page to this .html file.",
)
@estimator_option
@interval_option
@seed_option
@scoring_options
@in_sample_option
@by_option
@gate_options
@click.option(
    "--tables/--no-tables", default=None, help="Chart the states even if they hardly repeat, or never."
)
@scheduler_option
@json_option
def report(log: tuple[str, ...], **options: Any) -> None:
    """Write one page, with charts, to decide from.

    \b
    Example:
      mclog report data/blackjack.parquet --target data/stick_at_20.csv -o report.html
    """
    mirror(list(log), **options)
