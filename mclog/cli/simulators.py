"""The `simulate` and `solve` commands."""

from typing import Any

import click

from mclog.cli.mirror import json_option, mirror
from mclog.cli.options import gamma_option

policy_help = "A table of the state's columns, action and prob, or 'uniform'."
start_option = click.option(
    "--start", metavar="STATE", help="The first state, such as player_sum=13,dealer_card=2,usable_ace=true."
)
max_steps_option = click.option(
    "--max-steps", type=int, metavar="N", help="Truncate episodes at N steps, in place of any limit of ENV's."
)
missing_states_option = click.option(
    "--missing-states",
    type=click.Choice(["error", "uniform"]),
    help="What to do on reaching a state that a policy table lacks.  [default: error]",
)


@click.command()
@click.argument("env")
@click.option("-n", "--episodes", type=int, metavar="N", help="How many episodes to play.  [default: 1000]")
@click.option("-o", "--output", metavar="FILE", help="Write the log to this .parquet file.")
@click.option("--policy", metavar="FILE", help=f"{policy_help}  [default: uniform]")
@click.option("--target", metavar="FILE", help="Also log this policy's probabilities, as target_prob.")
@click.option(
    "--epsilon",
    type=float,
    metavar="E",
    help="Act at random with this probability.  [default: 0, or 0.1 if --learn explores this way]",
)
@click.option("--seed", type=int, metavar="S", help="The same seed gives the same log.  [default: a new one]")
@start_option
@click.option("--exploring-starts", is_flag=True, help="Draw the first state and action uniformly.")
@max_steps_option
@missing_states_option
@click.option(
    "--learn",
    type=click.Choice(["exploring-starts", "epsilon-greedy", "off-policy"]),
    help="Improve the policy after each episode, by Monte Carlo control.",
)
@click.option("--policy-out", metavar="FILE", help="Write the learned policy.")
@gamma_option
@json_option
def simulate(env: str, **options: Any) -> None:
    """Play episodes of a problem and write their log.

    ENV is blackjack, loop, sailboat, gym:ID for a Gymnasium environment, or a file of transitions with the
    columns state, action, next_state, prob, reward, terminated and start_prob.

    \b
    Example:
      mclog simulate blackjack --episodes 100000 --seed 1 -o log.parquet
      mclog simulate sailboat --episodes 1000000 --learn epsilon-greedy --policy-out helm.csv
    """
    mirror(env, keep_log=False, **options)


@click.command()
@click.argument("env")
@click.option("--policy", metavar="FILE", help=f"{policy_help}  [default: find the best]")
@gamma_option
@click.option(
    "--epsilon",
    type=float,
    metavar="E",
    help="Act at random with this probability; with no --policy, find the best such policy.  [default: 0]",
)
@start_option
@max_steps_option
@missing_states_option
@click.option("--states-out", metavar="FILE", help="Write v(s) and each state's greedy action.")
@click.option("--actions-out", metavar="FILE", help="Write q(s, a).")
@click.option("--policy-out", metavar="FILE", help="Write the policy.")
@json_option
def solve(env: str, **options: Any) -> None:
    """Find a policy's exact values, or the optimal policy.

    ENV is blackjack, loop, sailboat, a file of transitions as for simulate, or gym:ID for a Gymnasium
    environment that lists its transitions.

    \b
    Example:
      mclog solve blackjack --policy data/stick_at_20.csv --states-out exact.csv
      mclog solve sailboat --epsilon 0.1 --policy-out helm.csv
    """
    mirror(env, **options)
