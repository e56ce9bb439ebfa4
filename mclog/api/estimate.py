"""`mclog.estimate`."""

import os
from typing import Unpack

from mclog.api.keywords import EstimateKeywords, Evaluating, Logs
from mclog.api.public import only, public
from mclog.errors import UsageError
from mclog.estimators.answers import estimate_result
from mclog.estimators.evaluate import evaluate
from mclog.estimators.influence import write_episodes
from mclog.estimators.pass_plan import Extras
from mclog.estimators.settings import Settings
from mclog.io.output import check_output, write_tables
from mclog.io.stream import table_stream
from mclog.log.log import open_log
from mclog.options import Reading
from mclog.policies.specs import choose_target, inputs
from mclog.results.estimate import Estimate


@public
def estimate(log: Logs, **options: Unpack[EstimateKeywords]) -> Estimate:
    """Estimate what the logging policy and a target are worth, with tables of v(s) and q(s, a).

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
    settings = Settings.checked(**only(options, Evaluating))
    asked = {"states": options["states_out"], "actions": options["actions_out"]}
    tables = {name: path for name, path in asked.items() if path is not None}
    if tables and options["tables"] is False:
        raise UsageError("--no-tables leaves no table to write.")
    episodes_out = options["episodes_out"]
    paths = [path for path in (*tables.values(), episodes_out) if path is not None]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise UsageError("two outputs name the same file. Give each its own.")
    extras = Extras(
        True if tables else options["tables"], every_visit=options["visit"] == "every", by=options["by"]
    )
    with open_log(log, only(options, Reading), options["scheduler"]) as opened:
        choices = choose_target(opened, options["target"])
        for path in paths:
            check_output(path, inputs(opened, choices))
        if "states" in tables and not opened.has_states:
            opened.roles.require("state")
        if "actions" in tables:
            opened.roles.require("action")
        evaluation = evaluate(opened, choices, settings, extras)
        result = estimate_result(evaluation, extras.tables)
        if episodes_out is not None:
            with table_stream(episodes_out) as append:
                write_episodes(evaluation.log, append)
    write_tables({path: getattr(result, name) for name, path in tables.items()})
    return result
