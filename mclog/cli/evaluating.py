"""The commands that score policies."""

from typing import Any

import click

from mclog.cli.mirror import json_option, mirror
from mclog.cli.options import (
    LogCommand,
    by_option,
    estimator_options,
    gate_options,
    in_sample_option,
    scheduler_option,
    scoring_options,
    target_option,
)


@click.command(cls=LogCommand)
@target_option("The policy to evaluate, if not the target_prob column")
@estimator_options()
@scoring_options
@in_sample_option
@by_option
@gate_options
@click.option(
    "--visit", type=click.Choice(["first", "every"]), help="Which visits the tables count.  [default: first]"
)
@click.option(
    "--tables/--no-tables", default=None, help="Make the tables even if states hardly repeat, or never."
)
@click.option("--states-out", type=click.Path(), metavar="FILE", help="Write the table of v(s).")
@click.option("--actions-out", type=click.Path(), metavar="FILE", help="Write the table of q(s, a).")
@click.option(
    "--episodes-out", type=click.Path(), metavar="FILE", help="Write how far each episode moves the value."
)
@scheduler_option
@json_option
def estimate(log: tuple[str, ...], **options: Any) -> None:
    """The value of the logging policy and of a target, with tables by state.

    \b
    Example:
      mclog estimate data/blackjack.parquet --target data/stick_at_20.csv --states-out states.csv
    """
    mirror(list(log), **options)


@click.command(cls=LogCommand)
@target_option("A policy to rank, once for each", multiple=True)
@estimator_options(several_targets=True)
@scoring_options
@in_sample_option
@by_option
@gate_options
@scheduler_option
@json_option
def compare(log: tuple[str, ...], **options: Any) -> None:
    """Rank several policies beside the logging policy, in one pass.

    \b
    Example:
      mclog compare data/blackjack.parquet --target data/stick_at_20.csv --target uniform
    """
    mirror(list(log), **options)
