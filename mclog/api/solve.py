"""`mclog.solve`: exact values, by dynamic programming."""

import math
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from mclog.errors import MclogError, UsageError
from mclog.io.output import check_output, write_tables
from mclog.mdp.planning import ExactValues, best_soft_policy, exact_values
from mclog.results.solution import Solution
from mclog.simulators.acting import Policy
from mclog.simulators.catalogue import Gym, check_options, open_environment, started
from mclog.simulators.gym import tabulated
from mclog.simulators.problem import Problem, flat


def solve(
    env: object,
    *,
    policy: object = None,
    gamma: float = 1.0,
    epsilon: float = 0.0,
    start: object = None,
    max_steps: int | None = None,
    missing_states: str = "error",
    states_out: str | PathLike[str] | None = None,
    actions_out: str | PathLike[str] | None = None,
    policy_out: str | PathLike[str] | None = None,
) -> Solution:
    """The expected return of the episodes that `simulate` plays with the same options, with v(s) and q(s, a).

    With no `policy` it finds the optimal one, or with `epsilon` the best ε-soft one. Under a time limit the
    tables hold values with all of its steps ahead.
    """
    check_options(missing_states, {"--epsilon": epsilon, "--gamma": gamma}, {"--max-steps": max_steps})
    max_steps = max_steps and int(max_steps)
    with open_environment(env, max_steps) as (found, inputs):
        problem = tabulated(found.name, found.env, max_steps) if isinstance(found, Gym) else found
    given = None if policy is None else Policy(policy, missing_states)
    paths = [path for path in (states_out, actions_out, policy_out) if path is not None]
    for path in paths:
        check_output(path, inputs + (given.paths if given else []))
    if len({Path(path).resolve() for path in paths}) < len(paths):
        raise UsageError("two outputs name the same file. Give each its own.")

    choices = problem.choices
    model = started(problem, start).mdp(gamma)
    with np.errstate(all="ignore"):
        if given is None:
            values, preferred, bound = best_soft_policy(model, epsilon)
        else:
            values = exact_values(model, choices.softened(given.over(choices)[0], epsilon))
            preferred, bound = model.greedy(values.q), None
    if not math.isfinite(values.value):
        raise _no_value(problem, values, given)

    pairs = choices.pairs()
    states = flat(choices.states).with_columns(
        value=pl.Series(values.v, nan_to_null=True),
        greedy_action=pairs["action"].extend_constant(None, 1).gather(preferred),
    )
    actions = pairs.with_columns(value=pl.Series(values.q, nan_to_null=True))
    table = choices.policy_table(values.policy)
    outputs = ((states_out, states), (actions_out, actions), (policy_out, table))
    write_tables({path: frame for path, frame in outputs if path is not None})
    starts = np.flatnonzero(model.start)
    return Solution(
        env=problem.name,
        value=values.value,
        gamma=float(gamma),
        epsilon=float(epsilon),
        max_steps=problem.time_limit,
        policy_name=given.name if given else None,
        upper_bound=bound,
        start=choices.describe(starts[0]) if len(starts) == 1 else None,
        states=states,
        actions=actions,
        policy=table,
    )


def _no_value(problem: Problem, values: ExactValues, given: Policy | None) -> MclogError:
    choices, name = problem.choices, problem.name
    if (state := values.obstacle) is None:
        return MclogError(
            f"{name}: rewards are too large, or episodes too long, for a float to hold the value. "
            "Scale the rewards down, or give a --gamma below 1."
        )
    if given is not None and np.isnan(values.policy[choices.first_pair[state]]):
        return given.lacks(choices.states, state)
    return MclogError(
        f"{name}: the {'policy' if given else 'best policy'} can reach state {choices.describe(state)}, from "
        "where episodes never end and rewards go on, so its value at γ = 1 does not exist. "
        "Give a --gamma below 1, or --max-steps."
    )
