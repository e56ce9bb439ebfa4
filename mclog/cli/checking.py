"""The `check` command."""

from typing import Any

import click

from mclog.cli.mirror import json_option, mirror
from mclog.cli.options import LogCommand, missing_states_option, scheduler_option, target_option


@click.command(cls=LogCommand)
@target_option("A policy whose coverage to check")
@missing_states_option
@scheduler_option
@json_option
def check(log: tuple[str, ...], **options: Any) -> None:
    """List every problem of a log. Exits 1 if it cannot be trusted.

    \b
    Example:
      mclog check data/blackjack.parquet --target data/stick_at_20.csv
    """
    if not mirror(list(log), **options).to_dict()["trusted"]:
        click.get_current_context().exit(1)
