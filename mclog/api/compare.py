"""`mclog.compare`."""

from collections.abc import Sequence
from typing import Literal, Unpack

from mclog.analyses.comparison import comparison
from mclog.analyses.evaluation import Evaluation, Settings
from mclog.analyses.request import Request
from mclog.errors import UsageError
from mclog.log.layout import Needs
from mclog.log.log import open_log
from mclog.options import Reading
from mclog.policies.choice import choose_targets, named_columns
from mclog.results.comparison import Comparison


def compare(
    log: object,
    *,
    target: object = None,
    estimator: str | Sequence[str] | None = None,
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
    scheduler: object = None,
    **reading: Unpack[Reading],
) -> Comparison:
    """Rank a list of targets beside the logging policy, and name a winner if the log shows one.

    Each target is anything that `estimate` takes. `target_prob` and `target_logp` take lists of columns here.
    So do `q_column` and `v_column`, in the order of the targets.
    """
    request = Request.checked(estimator, interval, quantiles, cvar, seed, q_column, v_column)
    settings = Settings(gamma, level, return_range, missing_states, in_sample, request)
    columns = named_columns(reading)
    with open_log(log, reading, scheduler) as opened:
        if not (choices := choose_targets(opened, target, columns)):
            raise UsageError("there is nothing to compare. Give each policy with --target.")
        return comparison(Evaluation(opened, choices, settings, Needs()).run({}, all_pairs=True))
