"""`mclog.improve`."""

import os
from typing import Unpack

from mclog.api.keywords import ImproveKeywords, Logs, Scoring
from mclog.api.public import only, public
from mclog.control.improvement import METHODS, improvement
from mclog.control.training_set import ImproveOptions
from mclog.errors import UsageError
from mclog.estimators.settings import Settings
from mclog.io.output import check_output
from mclog.log.log import open_log
from mclog.options import Reading, check_number
from mclog.policies.holdout import Holdout
from mclog.policies.specs import choose_target, inputs
from mclog.policies.table import write_policy
from mclog.results.improvement import Improvement


@public
def improve(log: Logs, **options: Unpack[ImproveKeywords]) -> Improvement:
    """Learn a better policy from some of a log's episodes, and score it on the others.

    The method "auto" learns by "cautious", which plans in the counted model, by "gradual" where the state is
    not Markov, or by a tree of "rules" on the features where states hardly repeat. With a `target` it means
    "greedy". That, "iterate" and "control" are the textbook's Monte Carlo methods. "model" is the counted
    model's best policy, and so is "safe", but there an action with too few visits keeps its logged
    probability. A state where no action has `min_visits` keeps the logging policy.

    With no `estimator`, importance sampling scores the policy, or where that says too little, the counted
    model if it passes its tests.

    Returns
    -------
    Improvement
        `policy` is the table, `holdout` its score as `estimate` gives it, and `changes` where it gains most.

    Examples
    --------
    >>> mclog.improve("data/blackjack.parquet").holdout.target.verdict
    'better'
    """
    settings, reading = Settings.checked(**only(options, Scoring)), only(options, Reading)
    target, output, holdout = options["target"], options["output"], options["holdout"]
    has_start = target is not None or bool(reading.get("target_prob") or reading.get("target_logp"))
    method = "greedy" if has_start and options["method"] == "auto" else options["method"]
    check_number("epsilon", options["epsilon"], 0, 1)
    check_number("holdout", holdout, 0, 1)
    if holdout == 1:
        raise UsageError("--holdout 1 leaves no episode to learn from.")
    if not holdout and (settings.requirements or settings.detect or settings.estimators):
        raise UsageError("--holdout 0 leaves no score to estimate or to require anything of.")
    min_visits = METHODS[method].min_visits if options["min_visits"] is None else options["min_visits"]
    check_number("min_visits", min_visits, 0, float("inf"))
    if has_start and not METHODS[method].takes_target:
        raise UsageError(f"--method {method} leaves no use for a target.")
    learning = ImproveOptions(
        method, Holdout(float(holdout), settings.seed), float(options["epsilon"]), min_visits
    )
    with open_log(log, reading, options["scheduler"]) as opened:
        start = choose_target(opened, target) if has_start else []
        if output is not None:
            check_output(output, inputs(opened, start))
        result = improvement(opened, start, settings, learning, None if output is None else os.fspath(output))
    if output is not None:
        write_policy(result.policy, output)
    return result
