"""`mclog.solve`: exact values, by dynamic programming."""

import math
from os import PathLike

import numpy as np
import polars as pl

from mclog.errors import MclogError
from mclog.io.output import check_output, write_tables
from mclog.mdp.planning import ExactValues, best_soft_policy, exact_values
from mclog.pool import refuse_fork
from mclog.results.solution import Solution
from mclog.simulators.acting import ActingPolicy
from mclog.simulators.environments import check_options, open_environment, started
from mclog.simulators.gym import GymEnvironment, hold_to_its_table, tabulated
from mclog.simulators.problem import FiniteProblem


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

    Parameters
    ----------
    env : str, path, frame or Gymnasium environment
        `blackjack`, `loop`, `sailboat`, a table of transitions, or an environment that lists its transitions,
        as an object or as `gym:ID`.
    policy : path, frame, dict, function or "uniform", optional
        The policy to value. Without one, the optimal policy is found.
    gamma : float
        The discount, in [0, 1].
    epsilon : float
        The probability of acting at random instead. With no `policy`, the best ε-soft one is found.
    start : optional
        The first state: a value, or a dict or tuple of its fields.
    max_steps : int, optional
        The time limit, in place of the problem's own. The tables hold values with all of it ahead.
    missing_states : {"error", "uniform"}
        What to do on reaching a state that a policy table lacks.
    states_out, actions_out, policy_out : path, optional
        Files for the result's `states`, `actions` and `policy`.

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
    check_options(missing_states, {"--epsilon": epsilon, "--gamma": gamma}, {"--max-steps": max_steps})
    with open_environment(env, max_steps and int(max_steps)) as (found, inputs):
        problem = tabulated(found) if isinstance(found, GymEnvironment) else found
    given = None if policy is None else ActingPolicy(policy, missing_states)
    paths = [path for path in (states_out, actions_out, policy_out) if path is not None]
    for path in paths:
        check_output(path, inputs + (given.paths if given else []))

    choices = problem.choices
    model = started(problem, start).mdp(gamma)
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
