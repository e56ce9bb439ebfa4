"""The `improve` command."""

from typing import Any

import click

from mclog.cli.mirror import json_option, mirror
from mclog.cli.options import (
    LogCommand,
    estimator_option,
    gate_options,
    scheduler_option,
    scoring_options,
    target_option,
)


@click.command(cls=LogCommand)
@click.option(
    "-o", "--output", type=click.Path(), metavar="FILE", help="Write the policy table to this file."
)
@click.option(
    "--method",
    type=click.Choice(
        ["auto", "cautious", "gradual", "rules", "greedy", "iterate", "control", "model", "safe"]
    ),
    help="How to learn. auto changes an action only as far as the evidence supports.  [default: auto]",
)
@target_option("The policy whose q greedy uses, and at which iterate starts, if not the logging policy")
@click.option(
    "--epsilon", type=float, metavar="E", help="Write the form that acts at random with this probability."
)
@click.option(
    "--min-visits",
    type=int,
    metavar="N",
    help="The evidence that an action needs to be chosen.  [default: 1, or for safe 20]",
)
@click.option(
    "--holdout", type=float, metavar="P", help="The share of episodes kept for scoring.  [default: 0.3]"
)
@click.option("--seed", type=int, metavar="S", help="Of the split.  [default: 0]")
@estimator_option
@gate_options
@scoring_options
@scheduler_option
@json_option
def improve(log: tuple[str, ...], **options: Any) -> None:
    """Learn a better policy from some episodes, and score it on the rest.

    \b
    Example:
      mclog improve data/blackjack.parquet -o policy.csv
    """
    mirror(list(log), **options)
