"""`mclog.check`."""

from typing import Literal, Unpack

from mclog.analyses.checking import checking
from mclog.analyses.evaluation import Settings
from mclog.log.log import Log, open_log
from mclog.options import Reading
from mclog.policies.choice import Choice, choose_target
from mclog.results.check import Check


def check(
    log: object,
    *,
    target: object = None,
    missing_states: Literal["error", "behavior"] = "error",
    scheduler: object = None,
    **reading: Unpack[Reading],
) -> Check:
    """Every problem of a log, its episodes' lengths and endings, and how well it covers a target.

    Faults in the rows are listed in the result, whose `trusted` is then False. MclogError is raised only if
    the log or the target cannot be opened.
    """
    settings = Settings(missing_states=missing_states)

    def choose(opened: Log) -> list[Choice]:
        return [choice] if (choice := choose_target(opened, target)) else []

    with open_log(log, reading, scheduler) as opened:
        return checking(opened, choose, settings)
