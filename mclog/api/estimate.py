"""`mclog.estimate`."""

import os
from collections.abc import Sequence
from typing import Literal, Unpack

from mclog.errors import UsageError
from mclog.estimators.answers import estimate_result
from mclog.estimators.base import Estimator
from mclog.estimators.evaluate import evaluate
from mclog.estimators.influence import write_episodes
from mclog.estimators.pass_plan import Extras
from mclog.estimators.settings import Settings
from mclog.io.output import StrPath, check_output, write_tables
from mclog.io.stream import table_stream
from mclog.log.log import open_log
from mclog.options import Reading, check_choice
from mclog.policies.specs import choose_target
from mclog.results.estimate import Estimate


def estimate(
    log: object,
    *,
    target: object = None,
    estimator: str | Estimator | Sequence[str | Estimator] | None = None,
    interval: Literal["default", "bound", "bootstrap"] = "default",
    quantiles: float | str | Sequence[float] | None = None,
    cvar: float | str | Sequence[float] | None = None,
    seed: int = 0,
    q_column: str | None = None,
    v_column: str | None = None,
    gamma: float = 1.0,
    visit: Literal["first", "every"] = "first",
    level: float = 0.95,
    return_range: tuple[float, float] | None = None,
    missing_states: Literal["error", "behavior"] = "error",
    in_sample: bool = False,
    by: str | Sequence[str] | None = None,
    require_above: object = None,
    require_below: object = None,
    detect: float | str | None = None,
    tables: bool | None = None,
    states_out: StrPath | None = None,
    actions_out: StrPath | None = None,
    episodes_out: StrPath | None = None,
    scheduler: object = None,
    **reading: Unpack[Reading],
) -> Estimate:
    """Estimate what the logging policy and a target are worth, with tables of v(s) and q(s, a).

    Parameters
    ----------
    log : path, list of paths, or frame
        Files, folders or globs, or a polars, pandas or Arrow table, with a row for each decision.
    target : policy, optional
        A table (a path, a frame or a dict), "uniform", "always:ACTION", the name of a column of
        probabilities, a fitted classifier, or a function of a frame of states. By default the column
        `target_prob`, if the log has one.
    estimator : str, mclog.Estimator, or a list of them, optional
        "weighted", "ordinary", "per_decision", "weighted_per_decision", "model", "doubly_robust",
        "weighted_doubly_robust", "all", or your own. The first is the headline, which gets the verdict.
    interval : {"default", "bound", "bootstrap"}
        "bound" holds at any sample size, and needs `return_range`. "bootstrap" is often too narrow.
    quantiles, cvar : float or list of float, optional
        Also give these quantiles of the return, or the mean of these lowest shares of returns.
    seed : int
        Of cross-fitting and of the bootstrap.
    q_column, v_column : str, optional
        Your own q(s, a) and the target's mean of it, for the doubly robust estimators.
    gamma : float
        The discount.
    level : float
        The confidence level of the intervals.
    return_range : (float, float), optional
        Bounds on any episode's return, which close an open interval.
    missing_states : {"error", "behavior"}
        Refuse a logged state that a table lacks, or keep the logging policy there.
    visit : {"first", "every"}
        Which visits the tables count.
    in_sample : bool
        Score a learned policy on the episodes that it was learned from, too.
    by : str or list of str, optional
        Also give the values within each segment of episodes.
    require_above, require_below : number, str, list or dict, optional
        The interval of the difference must lie wholly on that side of a number, or of a percentage of the
        logging policy's value, as in `0`, `"revenue=-1%"` or `{"clicks": 0}`. Otherwise `passed` is False.
    detect : number or str, optional
        Give `target.episodes_needed`, the size of log that would show a true difference of this size.
    tables : bool, optional
        Make the tables even where states hardly repeat, or never.
    states_out, actions_out : path, optional
        Write the table of v(s), or of q(s, a).
    episodes_out : path, optional
        Write each episode's id, return and weight, and the change in the weighted value without it.
    scheduler : str or dask.distributed.Client, optional
        Run on this Dask cluster.
    **reading
        Which column has which role, as in `reward="click"`, and what an episode is, as in `bandit=True`.

    Returns
    -------
    Estimate
        `behavior` and `target` each have a `value`, `ci_low` and `ci_high`. `target` also has the
        `difference` and the `verdict`. `states`, `actions` and `segments` are polars frames.

    Raises
    ------
    MclogError
        If the input cannot give a right answer.

    Examples
    --------
    >>> result = mclog.estimate("data/blackjack.parquet", target="data/stick_at_20.csv")
    >>> result.target.verdict
    'inconclusive'
    """
    settings = Settings.checked(
        estimator=estimator,
        q_column=q_column,
        v_column=v_column,
        gamma=gamma,
        level=level,
        return_range=return_range,
        missing_states=missing_states,
        in_sample=in_sample,
        require_above=require_above,
        require_below=require_below,
        detect=detect,
        interval=interval,
        seed=seed,
        quantiles=quantiles,
        cvar=cvar,
    )
    check_choice("visit", visit, ("first", "every"))
    outputs = {
        name: path for name, path in (("states", states_out), ("actions", actions_out)) if path is not None
    }
    if outputs and tables is False:
        raise UsageError("--no-tables leaves no table to write.")
    paths = [*outputs.values(), *([] if episodes_out is None else [episodes_out])]
    if len(set(map(os.path.abspath, paths))) < len(paths):
        raise UsageError("two outputs name the same file. Give each its own.")
    with open_log(log, reading, scheduler) as opened:
        choices = [choice] if (choice := choose_target(opened, target)) else []
        for path in paths:
            check_output(path, [*opened.paths, *(choice.paths if choice else ())])
        if "states" in outputs and not opened.has_states:
            opened.roles.require("state")
        if "actions" in outputs:
            opened.roles.require("action")
        extras = Extras(tables=True if outputs else tables, every_visit=visit == "every", by=by)
        evaluation = evaluate(opened, choices, settings, extras)
        result = estimate_result(evaluation, extras.tables)
        if episodes_out is not None:
            with table_stream(episodes_out) as append:
                write_episodes(evaluation.log, append)
    write_tables({path: getattr(result, name) for name, path in outputs.items()})
    return result
