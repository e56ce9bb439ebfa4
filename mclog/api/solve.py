"""`mclog.solve`: exact values, by dynamic programming."""

import math
from typing import Unpack

import numpy as np
import polars as pl

from mclog.api.keywords import Problem, SolveKeywords
from mclog.api.public import public
from mclog.errors import MclogError
from mclog.io.output import check_output, write_tables
from mclog.mdp.planning import ExactValues, best_soft_policy, exact_values
from mclog.pool import refuse_fork
from mclog.results.solution import Solution
from mclog.simulators.acting import ActingPolicy
from mclog.simulators.environments import check_options, open_environment, started
from mclog.simulators.gym import GymEnvironment, hold_to_its_table, tabulated
from mclog.simulators.problem import FiniteProblem


@public
def solve(env: Problem, **options: Unpack[SolveKeywords]) -> Solution:
    """The expected return of the episodes that `simulate` plays with the same options, with v(s) and q(s, a).

    An environment must list its transitions. Under a time limit, the tables hold values with all of it ahead.

    Returns
    -------
    Solution
        The `value` of an episode, v(s) in `states`, q(s, a) in `actions`, and the `policy`.

    Examples
    --------
    >>> import mclog
    >>> round(mclog.solve("blackjack").value, 4)
    -0.0466
    """
    refuse_fork()
    policy, epsilon, gamma = options["policy"], options["epsilon"], options["gamma"]
    max_steps, missing_states = options["max_steps"], options["missing_states"]
    check_options(missing_states, {"--epsilon": epsilon, "--gamma": gamma}, {"--max-steps": max_steps})
    with open_environment(env, max_steps and int(max_steps)) as (found, inputs):
        problem = tabulated(found) if isinstance(found, GymEnvironment) else found
    given = None if policy is None else ActingPolicy(policy, missing_states)
    paths = options["states_out"], options["actions_out"], options["policy_out"]
    for path in paths:
        if path is not None:
            check_output(path, inputs + (given.paths if given else []))

    choices = problem.choices
    model = started(problem, options["start"]).mdp(gamma)
    with np.errstate(all="ignore"):
        if given is None:
            values, preferred, bound = best_soft_policy(model, epsilon)
        else:
            values = exact_values(model, choices.softened(given.over(choices)[0], epsilon))
            preferred, bound = model.greedy(values.q), None
    if isinstance(found, GymEnvironment):
        hold_to_its_table(found, choices, values.policy)
    if not math.isfinite(values.value):
        raise _no_value(problem, values, given)

    states = choices.states_table(values.v, values.q, preferred)
    actions = choices.pairs().with_columns(value=pl.Series(values.q, nan_to_null=True))
    table = choices.policy_table(values.policy)
    outputs = zip(paths, (states, actions, table), strict=True)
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


def _no_value(problem: FiniteProblem, values: ExactValues, given: ActingPolicy | None) -> MclogError:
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
