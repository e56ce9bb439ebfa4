"""`mclog.report`: everything that the page shows, from one pass."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np
import polars as pl

from mclog import __version__
from mclog.api.check import check_needs, checked, findings
from mclog.api.keywords import Logs, Reporting, ReportKeywords
from mclog.api.public import only, public
from mclog.diagnostics.profile import Lengths, Profile
from mclog.estimators.answers import comparison_result, estimate_result
from mclog.estimators.evaluate import Evaluation, evaluate
from mclog.estimators.influence import Influential
from mclog.estimators.pass_plan import Extras
from mclog.estimators.settings import Settings
from mclog.io.files import without_query
from mclog.io.output import check_output, whole_file
from mclog.log.episodes import Blank
from mclog.log.log import Log, open_log
from mclog.options import Reading, declared, option
from mclog.policies.specs import TargetSpec, choose_targets, inputs, named_columns, with_short_names
from mclog.results.frames import nullable
from mclog.results.page import charts_module
from mclog.results.report import Provenance, Report
from mclog.stats.intervals import cell_interval
from mclog.stats.moments import WeightedMoments, merge_cells, ordinary, per_episode, weighted

# A shell's pattern may stand for thousands of files.
_MOST_LOGS = 20
MOST_RANGES = 40


@public
def report(log: Logs, **options: Unpack[ReportKeywords]) -> Report:
    """Estimate, compare and check in one pass, and write it all as one self-contained page.

    Returns
    -------
    Report
        It holds the `estimate`, the `comparison` if there are several targets, the `check` and the `verdict`.

    Examples
    --------
    >>> mclog.report("data/blackjack.parquet").check.trusted
    True
    """
    settings, reading = Settings.checked(**only(options, Reporting)), only(options, Reading)
    document = None if (output := options["output"]) is None else charts_module("document")
    command = _command(log, {**options, "return_range": settings.return_range, "scheduler": None})
    columns = named_columns(reading)
    with open_log(log, reading, options["scheduler"]) as opened:
        choices = with_short_names(choose_targets(opened, options["target"], columns))
        if output is not None:
            check_output(output, inputs(opened, choices), (".html", ".htm"))
        result = _report(opened, choices, settings, Extras(options["tables"], by=options["by"]), command)
    if document is not None and output is not None:
        result = replace(result, output=os.fspath(output))
        page = document.page(result)
        with whole_file(output) as draft:
            draft.write_text(page, "utf-8", "backslashreplace")
    return result


def _report(log: Log, choices: list[TargetSpec], settings: Settings, extras: Extras, command: str) -> Report:
    blanks: dict[str, Blank] = {"lengths": Lengths, "profile": partial(Profile, len(choices), True)}
    blanks["influential"] = partial(Influential, len(choices))
    evaluation = evaluate(log, choices, settings, replace(extras, blanks=blanks, needs=check_needs(log)))
    estimate = estimate_result(evaluation, extras.tables)
    compared = comparison_result(evaluation) if len(choices) > 1 else None
    settling, returns = _settling(evaluation), _returns(evaluation.sums["profile"])
    influential = [evaluation.sums["influential"].most(evaluation.log, n) for n in evaluation.log.targets]
    check = findings(evaluation, (compared or estimate).notes)
    if evaluation.log.held_out:
        # Only held-out episodes carry the answer, but any episode can cover an action.
        # As plain targets they need no pass to find those again.
        plain = [replace(choice, learned_from=None) for choice in choices]
        whole = checked(log, plain, Settings(missing_states=settings.missing_states))
        pairs = zip(check.targets, whole.targets or check.targets, strict=True)
        targets = [replace(target, coverage=everywhere.coverage) for target, everywhere in pairs]
        check = replace(check, lengths=whole.lengths, endings=whole.endings, targets=targets)
    provenance = Provenance(command, __version__, list(evaluation.intake.layout.files))
    return Report(estimate, compared, check, provenance, None, settling, returns, influential)


def _cumulative(stretches: WeightedMoments) -> WeightedMoments:
    totals = stretches[stretches["visits"] > 0]
    for place in range(1, len(totals)):
        merge_cells(totals, np.array([place]), totals[place - 1 : place].copy())
    # The first few episodes show only noise.
    return totals[totals["visits"] >= totals["visits"][-1] ** 0.5 / 5]


def _settling(evaluation: Evaluation) -> pl.DataFrame:
    totals, log, frames = list(map(_cumulative, evaluation.sums["profile"].stretches)), evaluation.log, []
    for target, cells in zip([*log.targets, None], totals, strict=True):
        cells = per_episode(cells, totals[-1])
        low, high = cell_interval(cells, log.bounds, log.level, off_policy=target is not None)
        if target in log.refuted or log.units:  # the cells take episodes to be independent
            low = high = np.full(len(cells), np.nan)
        columns = {"weighted": weighted(cells), "ordinary": ordinary(cells), "ci_low": low, "ci_high": high}
        frame = pl.DataFrame({"episodes": cells["visits"].astype(np.int64)})
        frame = frame.with_columns(nullable(name, values) for name, values in columns.items())
        frames.append(frame.select(pl.lit(target, pl.Int64).alias("target"), pl.all()))
    return pl.concat(frames)


def _returns(profile: Profile) -> pl.DataFrame:
    bins, of_targets = profile.returns.bins(), [weights.returns.bins() for weights in profile.weights]
    places, low, high = bins.ranges(MOST_RANGES)
    frames = []
    for target, mass in [(None, bins.mass), *enumerate(b.mass for b in of_targets)]:
        shares = np.bincount(places, mass, len(low)) / (mass.sum() or np.nan)
        frame = pl.DataFrame({"low": low, "high": high}).with_columns(nullable("share", shares))
        frames.append(frame.select(pl.lit(target, pl.Int64).alias("target"), pl.all()))
    return pl.concat(frames)


def _command(log: object, options: Mapping[str, object]) -> str:
    """The command that makes the same page. What no command line can give is named by its type."""
    logs = list(log) if isinstance(log, list | tuple) else [log]
    words = ["mclog report", *map(_word, logs[:_MOST_LOGS]), *(["…"] if len(logs) > _MOST_LOGS else [])]
    for name, _, about in declared(ReportKeywords).values():
        if (value := options.get(name)) is not None and (about.default is None or value != about.default):
            words += _option(name, value)
    return " ".join(words)


def _option(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [option(name)] if value else ["--no-tables"] if name == "tables" else []
    if name == "return_range" and isinstance(value, tuple):
        return [option(name), *map(str, value)]
    if name in ("bins", "require_above", "require_below") and isinstance(value, Mapping):
        value = [f"{key}={_joined(item)}" for key, item in value.items()]
    return [f"{option(name)} {_word(v)}" for v in (value if isinstance(value, list | tuple) else [value])]


def _joined(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _word(value: object) -> str:
    if isinstance(value, str | os.PathLike | int | float):
        return shlex.quote(without_query(os.fspath(value) if isinstance(value, os.PathLike) else str(value)))
    return f"<{type(value).__name__}>"
