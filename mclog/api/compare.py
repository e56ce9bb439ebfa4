"""`mclog.compare`."""

from collections.abc import Sequence
from typing import Literal, Unpack

from mclog.errors import UsageError
from mclog.estimators.answers import comparison_result
from mclog.estimators.base import Estimator
from mclog.estimators.evaluate import evaluate
from mclog.estimators.pass_plan import Extras
from mclog.estimators.settings import Settings
from mclog.log.log import open_log
from mclog.options import Reading
from mclog.policies.specs import choose_targets, named_columns
from mclog.results.comparison import Comparison


def compare(
    log: object,
    *,
    target: object = None,
    estimator: str | Estimator | Sequence[str | Estimator] | None = None,
    interval: Literal["default", "bound", "bootstrap"] = "default",
    quantiles: float | str | Sequence[float] | None = None,
    cvar: float | str | Sequence[float] | None = None,
    seed: int = 0,
    q_column: str | Sequence[str] | None = None,
    v_column: str | Sequence[str] | None = None,
    gamma: float = 1.0,
    level: float = 0.95,
    return_range: tuple[float, float] | None = None,
    missing_states: Literal["error", "behavior"] = "error",
    in_sample: bool = False,
    by: str | Sequence[str] | None = None,
    require_above: object = None,
    require_below: object = None,
    detect: float | str | None = None,
    scheduler: object = None,
    **reading: Unpack[Reading],
) -> Comparison:
    """Rank several targets beside the logging policy, and name a winner if the log shows one.

    Parameters
    ----------
    log : path, list of paths, or frame
        Files, folders or globs, or a polars, pandas or Arrow table, with a row for each decision.
    target : list of policies, or dict of them by name
        Each is anything that `estimate` takes. `target_prob` and `target_logp` take lists of columns here.
    q_column, v_column : list of str, optional
        As in `estimate`, with one for each target.
    estimator, interval, quantiles, cvar, seed, gamma, level, return_range, missing_states, in_sample
        As in `estimate`.
    by, require_above, require_below, detect
        As in `estimate`. `passed` is True if some target meets every requirement.
    scheduler : str or dask.distributed.Client, optional
        Run on this Dask cluster.
    **reading
        Which column has which role, as in `reward="click"`, and what an episode is, as in `bandit=True`.

    Returns
    -------
    Comparison
        `ranking` is a frame of all the policies, best first. `winner` is a name, or None. The intervals of
        the differences hold together at `level`.

    Examples
    --------
    >>> result = mclog.compare("data/blackjack.parquet", target=["data/stick_at_20.csv", "uniform"])
    >>> result.ranking.height
    3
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
    columns = named_columns(reading)
    with open_log(log, reading, scheduler) as opened:
        if not (choices := choose_targets(opened, target, columns)):
            raise UsageError("there is nothing to compare. Give each policy with --target.")
        return comparison_result(evaluate(opened, choices, settings, Extras(by=by)))
