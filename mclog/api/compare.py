"""`mclog.compare`."""

from typing import Unpack

from mclog.api.keywords import CompareKeywords, Evaluating, Logs
from mclog.api.public import only, public
from mclog.errors import UsageError
from mclog.estimators.answers import comparison_result
from mclog.estimators.evaluate import evaluate
from mclog.estimators.pass_plan import Extras
from mclog.estimators.settings import Settings
from mclog.log.log import open_log
from mclog.options import Reading
from mclog.policies.specs import choose_targets, named_columns
from mclog.results.comparison import Comparison


@public
def compare(log: Logs, **options: Unpack[CompareKeywords]) -> Comparison:
    """Rank several targets beside the logging policy, and name a winner if the log shows one.

    `target_prob`, `target_logp` and `target_action` take lists of columns here.

    Returns
    -------
    Comparison
        `ranking` is a frame of all the policies, best first. `winner` is a name, or None. The intervals of
        the differences hold together at `level`. `passed` is True if some target meets every requirement.

    Examples
    --------
    >>> result = mclog.compare("data/blackjack.parquet", target=["data/stick_at_20.csv", "uniform"])
    >>> result.ranking.height
    3
    """
    settings, reading = Settings.checked(**only(options, Evaluating)), only(options, Reading)
    columns = named_columns(reading)
    with open_log(log, reading, options["scheduler"]) as opened:
        if not (choices := choose_targets(opened, options["target"], columns)):
            raise UsageError("there is nothing to compare. Give each policy with --target.")
        return comparison_result(evaluate(opened, choices, settings, Extras(by=options["by"])))
