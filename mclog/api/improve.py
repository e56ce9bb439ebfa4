"""`mclog.improve`."""

import os
from typing import Literal, Unpack

from mclog.control.improvement import METHODS, improvement
from mclog.control.training_set import ImproveOptions
from mclog.errors import UsageError
from mclog.estimators.settings import Settings
from mclog.io.output import StrPath, check_output
from mclog.log.log import open_log
from mclog.options import Reading, check_choice, check_number
from mclog.policies.holdout import Holdout
from mclog.policies.specs import choose_target
from mclog.policies.table import write_policy
from mclog.results.improvement import Improvement


def improve(
    log: object,
    *,
    output: StrPath | None = None,
    method: str = "auto",
    target: object = None,
    epsilon: float = 0.0,
    min_visits: int | None = None,
    holdout: float = 0.3,
    seed: int = 0,
    estimator: object = None,
    require_above: object = None,
    require_below: object = None,
    detect: float | str | None = None,
    gamma: float = 1.0,
    level: float = 0.95,
    return_range: tuple[float, float] | None = None,
    missing_states: Literal["error", "behavior"] = "error",
    scheduler: object = None,
    **reading: Unpack[Reading],
) -> Improvement:
    """Learn a better policy from some of a log's episodes, and score it on the others.

    Parameters
    ----------
    log : path, list of paths, or frame
        Files, folders or globs, or a polars, pandas or Arrow table, with a row for each decision.
    output : path, optional
        Write the policy table here.
    method : {"auto", "cautious", "gradual", "rules", "greedy", "iterate", "control", "model", "safe"}
        "auto" changes an action only as far as the evidence supports: by "cautious", which plans in the
        counted model, by "gradual" where the state is not Markov, or by a tree of "rules" on the features
        where states hardly repeat. "greedy", "iterate" and "control" are the textbook's Monte Carlo methods.
        "model" is the counted model's best policy, and so is "safe", but there an action with too few visits
        keeps its logged probability.
    target : policy, optional
        The policy whose q "greedy" uses, and at which "iterate" starts, if not the logging policy.
        With one, "auto" means "greedy".
    epsilon : float
        Act at random with this probability, so that the policy is fit to log the next round with.
    min_visits : int, optional
        The visits that an action needs to be chosen. A state with no such action keeps the logging policy.
    holdout : float
        The share of episodes that is kept for scoring.
    seed : int
        Of that split, and of any fitted model.
    estimator : str, Estimator or list, optional
        What scores the policy, as in `estimate`. By default importance sampling does, or where that says too
        little, the counted model if it passes its tests.
    require_above, require_below, detect : optional
        As in `estimate`, of the held-out score.
    gamma : float
        The discount.
    level : float
        The confidence level of the intervals.
    return_range : (float, float), optional
        Bounds on any episode's return, which close an open interval.
    missing_states : {"error", "behavior"}
        Refuse a logged state that a table lacks, or keep the logging policy there.
    scheduler : str or dask.distributed.Client, optional
        Run on this Dask cluster.
    **reading
        Which column has which role, as in `reward="click"`, and what an episode is, as in `bandit=True`.

    Returns
    -------
    Improvement
        `policy` is the table, `holdout` its score as `estimate` gives it, and `changes` where it gains most.

    Examples
    --------
    >>> mclog.improve("data/blackjack.parquet").holdout.target.verdict
    'better'
    """
    settings = Settings.checked(
        estimator=estimator,
        seed=seed,
        require_above=require_above,
        require_below=require_below,
        detect=detect,
        gamma=gamma,
        level=level,
        return_range=return_range,
        missing_states=missing_states,
    )
    check_choice("method", method, METHODS)
    has_start = target is not None or bool(reading.get("target_prob") or reading.get("target_logp"))
    method = "greedy" if has_start and method == "auto" else method
    check_number("epsilon", epsilon, 0, 1)
    check_number("holdout", holdout, 0, 1)
    if holdout == 1:
        raise UsageError("--holdout 1 leaves no episode to learn from.")
    if not holdout and (settings.requirements or settings.detect or settings.estimators):
        raise UsageError("--holdout 0 leaves no score to estimate or to require anything of.")
    min_visits = METHODS[method].min_visits if min_visits is None else min_visits
    check_number("min_visits", min_visits, 0, float("inf"))
    if has_start and not METHODS[method].takes_target:
        raise UsageError(f"--method {method} leaves no use for a target.")
    options = ImproveOptions(method, Holdout.checked(holdout, seed), float(epsilon), min_visits)
    with open_log(log, reading, scheduler) as opened:
        start = [choice] if has_start and (choice := choose_target(opened, target)) else []
        if output is not None:
            check_output(output, [*opened.paths, *(path for choice in start for path in choice.paths)])
        result = improvement(opened, start, settings, options, None if output is None else os.fspath(output))
    if output is not None:
        write_policy(result.policy, output)
    return result
