"""Everything that a report shows, from one pass."""

from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import polars as pl

from mclog import __version__
from mclog.analyses.checking import check_collectors, check_needs, checking, findings
from mclog.analyses.comparison import comparison
from mclog.analyses.estimation import Wishes, estimation
from mclog.analyses.evaluation import Scored, Settings
from mclog.analyses.profile import Profile
from mclog.analyses.tables import nullable, without_intervals
from mclog.analyses.tally import Tally
from mclog.diagnostics.draws import SAMPLED_ROWS, Draws
from mclog.log.log import Log
from mclog.policies.choice import Choice
from mclog.results.check import Check
from mclog.results.comparison import Comparison
from mclog.results.estimate import Estimate
from mclog.results.report import Provenance, Report
from mclog.results.values import Note, TargetValue, Value
from mclog.stats.intervals import value_interval
from mclog.stats.moments import WeightedMoments, merge_cells, ordinary, weighted

T = TypeVar("T", bound=TargetValue)

MOST_RANGES = 40


def reporting(
    log: Log, choices: list[Choice], settings: Settings, tables: bool | None, command: str
) -> Report:
    collectors = check_collectors(log, len(choices), curves=True)
    wishes = Wishes(tables, needs=replace(check_needs(log), states=False), all_pairs=True)
    estimate, scored = estimation(log, choices, settings, wishes, collectors)
    compared = comparison(scored) if len(choices) > 1 else None
    settling, returns = _settling(scored), _returns(scored.tally["profile"])
    if tables is None and log.has_states and not scored.intake.layout.needs.states:
        _add_state_ranges(log, scored)
    names = [choice.name for choice in choices]
    check = findings(log, scored.intake, scored, names, (compared or estimate).notes, [])
    if scored.evaluation.splits:
        check = _of_whole_log(check, checking(log, lambda _: choices, settings))
    if not check.trusted and estimate.target:
        estimate, check = (
            _without_verdict(estimate, estimate.target),
            replace(check, notes=_still(check.notes)),
        )
        compared = compared and _without_winner(compared)
        known = pl.when(pl.col("target").is_null())
        settling = settling.with_columns(known.then(pl.col(end)).alias(end) for end in ("ci_low", "ci_high"))
    provenance = Provenance(command, __version__, list(scored.intake.layout.files))
    return Report(estimate, compared, check, provenance, None, settling, returns)


def _of_whole_log(held_out: Check, whole: Check) -> Check:
    """Only held-out episodes carry the answer, but any episode can show a fault or cover an action."""
    pairs = zip(held_out.targets, whole.targets or held_out.targets, strict=True)
    targets = [replace(target, coverage=everywhere.coverage) for target, everywhere in pairs]
    problems = whole.problems or held_out.problems
    return replace(whole, trusted=not problems, problems=problems, notes=held_out.notes, targets=targets)


def _add_state_ranges(log: Log, scored: Scored) -> None:
    """The pass skipped states that hardly repeat. The test of the probabilities needs only the first few."""
    if draws := scored.tally.collectors.get("draws"):
        view = log.view(check_needs(log))
        view.pieces = [piece for piece in view.pieces if piece.first_row < SAMPLED_ROWS]
        plan = replace(scored.evaluation.plan({"draws": partial(Draws, 0)}), targets=())
        draws.by_range = view.examine(partial(Tally, plan)).summary["draws"].by_range | draws.by_range


def _withheld(target: T) -> T:
    """Intervals and verdicts rest on the probabilities."""
    difference = Value(target.difference.value, None, None)
    return replace(target, ci_low=None, ci_high=None, verdict="inconclusive", difference=difference)


def _still(notes: list[Note]) -> list[Note]:
    """Those that hold whatever the probabilities. Advice on weights and intervals would mislead."""
    return [
        note
        for note in notes
        if note.code in ("held_out", "in_sample", "unfinished_episodes", "tables_skipped")
    ]


def _without_verdict(estimate: Estimate, target: TargetValue) -> Estimate:
    states, actions = (
        None if table is None else without_intervals(table) for table in (estimate.states, estimate.actions)
    )
    return replace(
        estimate, target=_withheld(target), states=states, actions=actions, notes=_still(estimate.notes)
    )


def _without_winner(compared: Comparison) -> Comparison:
    targets = [
        replace(_withheld(target), shortfall=target.shortfall and Value(target.shortfall.value, None, None))
        for target in compared.targets
    ]
    return replace(compared, targets=targets, winner=None, notes=_still(compared.notes))


def _cumulative(stretches: WeightedMoments) -> WeightedMoments:
    totals = stretches[stretches["visits"] > 0]
    for place in range(1, len(totals)):
        merge_cells(totals, np.array([place]), totals[place - 1 : place].copy())
    # The first few episodes show only noise.
    return totals[totals["visits"] >= totals["visits"][-1] ** 0.5 / 5]


def _settling(scored: Scored) -> pl.DataFrame:
    stretches, scores, frames = scored.tally["profile"].stretches, scored.scores, []
    for target, cells in zip([*range(len(stretches) - 1), None], map(_cumulative, stretches), strict=True):
        low, high = value_interval(cells, scores.limits, scores.level, off_policy=target is not None)
        columns = {"weighted": weighted(cells), "ordinary": ordinary(cells), "ci_low": low, "ci_high": high}
        frame = pl.DataFrame({"episodes": cells["visits"].astype(np.int64)})
        frame = frame.with_columns(nullable(name, values) for name, values in columns.items())
        frames.append(frame.select(pl.lit(target, pl.Int64).alias("target"), pl.all()))
    return pl.concat(frames)


def _returns(profile: Profile) -> pl.DataFrame:
    of_targets = [weights.returns.bins() for weights in profile.weights]
    bins = of_targets[0] if of_targets else profile.returns.bins()
    places, low, high = bins.ranges(MOST_RANGES)
    frames = []
    for target, mass in [(None, bins.size), *enumerate(b.mass for b in of_targets)]:
        shares = np.bincount(places, mass, len(low)) / (mass.sum() or np.nan)
        frame = pl.DataFrame({"low": low, "high": high}).with_columns(nullable("share", shares))
        frames.append(frame.select(pl.lit(target, pl.Int64).alias("target"), pl.all()))
    return pl.concat(frames)
