"""`mclog.improve`."""

import os
from typing import Literal, Unpack

from mclog.analyses.evaluation import Settings
from mclog.control.improvement import Course, improvement
from mclog.control.methods import METHODS
from mclog.errors import UsageError
from mclog.io.output import StrPath, check_output
from mclog.log.log import open_log
from mclog.options import Reading, check_choice, check_number
from mclog.policies.choice import choose_target
from mclog.policies.provenance import Split
from mclog.policies.table import write_policy
from mclog.results.improvement import Improvement


def improve(
    log: object,
    *,
    output: StrPath | None = None,
    method: str = "greedy",
    target: object = None,
    epsilon: float = 0.0,
    min_visits: int | None = None,
    holdout: float = 0.3,
    seed: int = 0,
    gamma: float = 1.0,
    level: float = 0.95,
    return_range: tuple[float, float] | None = None,
    missing_states: Literal["error", "behavior"] = "error",
    scheduler: object = None,
    **reading: Unpack[Reading],
) -> Improvement:
    """Learn a policy table from a share 1 − `holdout` of the episodes, and score it on the others.

    `greedy` takes the best action by the q of the logging policy, or of `target`, and `iterate` starts there.
    An action needs `min_visits` to be chosen. A state with no such action keeps the logging policy.
    `model` plans in the counted model. So does `safe`, where an action with fewer visits keeps its logged
    probability.
    """
    settings = Settings(gamma, level, return_range, missing_states)
    check_choice("method", method, METHODS)
    check_number("epsilon", epsilon, 0, 1)
    check_number("holdout", holdout, 0, 1)
    if holdout == 1:
        raise UsageError("--holdout 1 leaves no episode to learn from.")
    min_visits = METHODS[method].min_visits if min_visits is None else min_visits
    check_number("min_visits", min_visits, 0, float("inf"))
    has_start = target is not None or bool(reading.get("target_prob") or reading.get("target_logp"))
    if has_start and not METHODS[method].takes_target:
        raise UsageError(f"--method {method} leaves no use for a target.")
    course = Course(method, Split.checked(holdout, seed), float(epsilon), min_visits)
    with open_log(log, reading, scheduler) as opened:
        start = [choice] if has_start and (choice := choose_target(opened, target)) else []
        if output is not None:
            check_output(output, [*opened.paths, *(path for choice in start for path in choice.paths)])
        result = improvement(opened, start, settings, course, None if output is None else os.fspath(output))
    if output is not None:
        write_policy(result.policy, output)
    return result
