"""`mclog.estimate`."""

from collections.abc import Sequence
from typing import Literal, Unpack

from mclog.analyses.estimation import Wishes, estimation
from mclog.analyses.evaluation import Settings
from mclog.analyses.request import Request
from mclog.errors import UsageError
from mclog.io.output import StrPath, check_output, write_tables
from mclog.log.log import open_log
from mclog.options import Reading, check_choice
from mclog.policies.choice import choose_target
from mclog.results.estimate import Estimate


def estimate(
    log: object,
    *,
    target: object = None,
    estimator: str | Sequence[str] | None = None,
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
    by: str | None = None,
    tables: bool | None = None,
    states_out: StrPath | None = None,
    actions_out: StrPath | None = None,
    scheduler: object = None,
    **reading: Unpack[Reading],
) -> Estimate:
    """The logging policy's value, a target's value, and tables of v(s) and q(s, a).

    `log` is a path, a list of paths, or a polars, pandas or Arrow table. `target` is a policy table (a path,
    a frame or a dict), `"uniform"`, the name of a column of probabilities, or a function of a frame of
    states. Without it the target is the `target_prob` column, if there is one. `estimator` is a name or a
    list, whose first is the headline: by default `weighted`, or with `q_column` `doubly_robust`. Raises
    MclogError if the input cannot give a right answer.
    """
    request = Request.checked(estimator, interval, quantiles, cvar, seed, q_column, v_column)
    settings = Settings(gamma, level, return_range, missing_states, in_sample, request)
    check_choice("visit", visit, ("first", "every"))
    outputs = {
        name: path for name, path in (("states", states_out), ("actions", actions_out)) if path is not None
    }
    if outputs and tables is False:
        raise UsageError("--no-tables leaves no table to write.")
    if len(outputs) == 2 and states_out == actions_out:
        raise UsageError("two outputs name the same file. Give each its own.")
    with open_log(log, reading, scheduler) as opened:
        choices = [choice] if (choice := choose_target(opened, target)) else []
        for path in outputs.values():
            check_output(path, [*opened.paths, *(choice.paths if choice else ())])
        if "states" in outputs and not opened.has_states:
            opened.roles.require("state")
        if "actions" in outputs:
            opened.roles.require("action")
        wishes = Wishes(True if outputs else tables, visit == "every", by)
        result, _ = estimation(opened, choices, settings, wishes, {})
    write_tables({path: getattr(result, name) for name, path in outputs.items()})
    return result
