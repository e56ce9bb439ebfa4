"""Scoring policies on a log: one pass, a fit for each estimator, a headline, and the notes.

`estimate`, `compare`, `improve`, `check` and `report` all come through `evaluate`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mclog.diagnostics.overlap import TargetProbs
from mclog.diagnostics.propensity import PropensitySums, PropensityTest, test_propensities
from mclog.errors import MclogError, UsageError
from mclog.estimators.base import BEHAVIOR, Ends, Fit, NoModel, ScoredLog
from mclog.estimators.importance_sampling import ReturnSums, WeightedFit, WeightedIS, default_interval
from mclog.estimators.other_intervals import BettingBound, bootstrap_interval
from mclog.estimators.risk import ReturnDistributions
from mclog.estimators.segments import Segments, segment_column
from mclog.estimators.settings import Settings
from mclog.estimators.value_tables import Visits
from mclog.log.episodes import Blank
from mclog.log.intake import Intake
from mclog.log.layout import Needs
from mclog.log.log import Log
from mclog.log.sample import Accumulators, Sample, hardly_repeat
from mclog.policies.binding import Fingerprinting, bound, first_pass, held_out, learned_here, view_for
from mclog.policies.specs import TargetSpec
from mclog.results.check import Finding
from mclog.results.page import figure
from mclog.results.values import Note, PolicyValue, Risk, Value, finite
from mclog.stats.moments import weighted
from mclog.wording import counted, listed

_UNTABULAR = {
    "states": "the states hardly repeat (group them with --bins, or give --q-column and --v-column)",
    "actions": "the log has no discrete actions",
}


@dataclass(frozen=True)
class Extras:
    """What is wanted of the pass beside the policies' values."""

    tables: bool | None = False  # None: unless states or actions hardly repeat
    every_visit: bool = False
    by: str | None = None
    blanks: Mapping[str, Blank] = field(default_factory=dict)
    needs: Needs = Needs()  # noqa: RUF009
    # Go on past faulty rows, and score the sound episodes.
    faults_allowed: bool = False
    # The sums of `whole_log_blanks`, if an earlier pass has filled them.
    whole_log: Accumulators | None = None


@dataclass(frozen=True)
class Evaluation:
    """`fits` are by the estimator's name, and are None where no model could be counted."""

    log: ScoredLog
    settings: Settings
    choices: Sequence[TargetSpec]
    intake: Intake[Accumulators]
    tests: Sequence[PropensityTest]
    learned_here: Sequence[int]  # the targets that were learned from this log
    counts_model: bool  # whether an estimator was asked for that counts one
    rare: str | None  # `states` or `actions`, if they hardly repeat
    fits: Mapping[str, Fit | None]
    estimator: str  # the headline's name
    headline: Fit
    fit_notes: Sequence[Note]
    # The kind of interval that was asked for, or the headline's own.
    own_interval: Callable[[int, float, int | None], Ends | None]

    @property
    def sums(self) -> Accumulators:
        return self.intake.summary

    @property
    def problems(self) -> list[Finding]:
        """What shows that the probabilities cannot be true."""
        return next((test.problems for test in self.tests if test.problems), [])

    def point(self, policy: int) -> float:
        return (WeightedFit(self.log) if policy == BEHAVIOR else self.headline).value(policy)

    def estimate(self, policy: int, level: float, minus: int | None = None) -> Value:
        """A policy's value, or that less the value of `minus`, with its interval."""
        if minus is not None and policy < minus:
            return -self.estimate(minus, level, policy)
        point = self.point(policy) - (0 if minus is None else self.point(minus))
        if self.log.refuted & {policy, minus}:
            return Value(finite(point), None, None)
        own = policy != BEHAVIOR or self.settings.interval != "default"
        ends = self.own_interval(policy, level, minus) if own else None
        low, high = ends or default_interval(self.log, policy, level, minus)
        if not np.isnan(point):
            low, high = np.minimum(low, point), np.maximum(high, point)
        return Value.of(point, low, high)

    def value(self, policy: int) -> PolicyValue:
        risk = self.sums["risk"].risk(policy) if "risk" in self.sums else Risk()
        return PolicyValue(**vars(self.estimate(policy, self.log.level)), **vars(risk))


def evaluate(log: Log, choices: Sequence[TargetSpec], settings: Settings, extras: Extras) -> Evaluation:
    """Score the targets that `choices` describe, and the logging policy."""
    count, estimators = len(choices), (settings.estimators if choices else ()) or [WeightedIS()]
    if settings.q_columns not in (0, count):
        raise UsageError(f"give --q-column and --v-column once for each target: {count} here.")

    # Decide what to read, and what to sum.
    columns = {each.name: set(getattr(each.accumulator(count), "columns", ())) for each in estimators}
    needs, blanks = _needs(log, columns, extras), dict(extras.blanks)
    if extras.by is not None:
        column, segmenting = segment_column(log, extras.by)
        needs, blanks["segments"] = needs | segmenting, partial(Segments, column, count)
    weighed = bool(choices) or needs.behavior
    if weighed:
        blanks["propensity"] = partial(PropensitySums, count)
    counting = [name for name, wanted in columns.items() if "pair" in wanted]
    tabular = extras.tables is not False or bool(counting)
    labels = Needs(states=tabular and log.has_states, actions=tabular and "action" in log.roles)
    view = view_for(log, choices, needs | labels)
    rare = hardly_repeat(view) if tabular else None
    if rare == "states" and not extras.tables:  # they then need not be sound
        view = view_for(log, choices, needs)
    untabular = _UNTABULAR.get("actions" if log.reading.get("density") or not labels.actions else rare or "")
    blanks |= _table_blanks(log, extras, rare, off_policy=bool(choices))
    if choices and (not untabular or ("visits" in blanks and blanks["visits"]().pairs)):
        blanks["target_probs"] = partial(TargetProbs, count)
    if settings.interval == "bound" and settings.return_range:
        blanks["bound"] = partial(BettingBound, count, *settings.return_range)
    if settings.quantiles or settings.cvar:
        blanks["risk"] = partial(ReturnDistributions, count, settings.quantiles, settings.cvar)
    kinds = [
        ReturnSums,
        *(each.accumulator for each in estimators if not (untabular and each.name in counting)),
    ]
    sums_of: dict[Any, int] = {kind: place for place, kind in enumerate(dict.fromkeys(kinds))}

    # Read the log.
    sample, tests, learned = _scored_episodes(
        bound(view, choices, settings.gamma, settings.seed, weighed=weighed), choices, settings, extras
    )
    sample, intake = first_pass(
        sample,
        {place: partial(kind, count) for kind, place in sums_of.items()} | blanks,
        settings.missing_states,
        faults_allowed=extras.faults_allowed,
    )
    sums, names = intake.summary, [choice.name for choice in choices]
    _refuse_nothing_to_score(sample, intake)
    if weighed:
        skip = learned if extras.faults_allowed else ()
        tests.append(test_propensities(sums["propensity"], behavior_column(log), sample.targets, skip=skip))
    scored = ScoredLog(
        sample=sample.finished(),
        names=["the target"] if count == 1 else names,
        level=settings.level,
        moments=sums[0].moments.cells,
        extremes=sums[0].extremes,
        bounds=sums[0].extremes.bounds(settings.gamma, settings.return_range),
        refuted=frozenset(
            range(count) if any(t.problems for t in tests[:-1]) else tests[-1].refuted if tests else ()
        ),
        target_probs=sums.get("target_probs"),
        held_out=bool(sample.filters),
    )
    _refuse_returns_out_of_range(scored)

    # Fit each estimator. Weighted importance sampling stands in for a headline that fails.
    fits: dict[str, Fit | None] = {}
    obstacles: dict[str, list[str]] = {}
    for each in estimators:
        try:
            if untabular and each.name in counting:
                raise NoModel(untabular)
            fits[each.name] = each.fit(sums[sums_of[each.accumulator]], scored)
        except NoModel as obstacle:
            fits[each.name] = None
            obstacles.setdefault(str(obstacle), []).append(each.name)
    name, headline = next(iter(fits.items()))
    if headline is None or headline.objections:
        name, headline = "weighted", WeightedFit(scored)
    own_interval = _kind_of_interval(settings, sums, name, headline)
    notes = list(_fit_notes(fits, obstacles))
    evaluation = Evaluation(
        scored,
        settings,
        choices,
        intake,
        tests,
        learned,
        bool(counting),
        rare,
        fits,
        name,
        headline,
        notes,
        own_interval,
    )
    _refuse_weighty_unfinished(evaluation)
    return evaluation


def _needs(log: Log, columns: Mapping[str, set[str]], extras: Extras) -> Needs:
    """Of the estimators, given the `columns` of each. The headline's come first."""
    if "pair" in next(iter(columns.values())):
        log.roles.require("action")
    wanted = sorted(set().union(*columns.values()))
    numbers = [
        log.roles.named(name, "the estimator") for name in wanted if name not in ("state", "action", "pair")
    ]
    return extras.needs | Needs(states="state" in wanted, actions="action" in wanted, numbers=tuple(numbers))


def _table_blanks(log: Log, extras: Extras, rare: str | None, *, off_policy: bool) -> dict[str, Blank]:
    skipped = None if extras.tables else rare
    pairs = "action" in log.roles and not skipped
    if extras.tables is False or skipped == "states" or not (pairs or log.has_states):
        return {}
    return {"visits": partial(Visits, off_policy, extras.every_visit, pairs=pairs)}


def whole_log_blanks(keyed_by: frozenset[str], *, weighed: bool) -> dict[str, Blank]:
    """What must be known of every episode, though a learned policy is scored on only some."""
    blanks: dict[str, Blank] = {"fingerprint": partial(Fingerprinting, keyed_by)}
    return blanks | ({"propensity": partial(PropensitySums, 0)} if weighed else {})


def _scored_episodes(
    sample: Sample, choices: Sequence[TargetSpec], settings: Settings, extras: Extras
) -> tuple[Sample, list[PropensityTest], list[int]]:
    """Those that no target was learned from; the test of the whole log, if that leaves some out; and the
    targets that were learned here."""
    if not (keyed_by := frozenset(choice.learned_from.keyed_by for choice in choices if choice.learned_from)):
        return sample, [], []
    if (whole := extras.whole_log) is None:
        blanks, untargeted = whole_log_blanks(keyed_by, weighed=True), replace(sample, targets=())
        whole = first_pass(untargeted, blanks, "error", faults_allowed=extras.faults_allowed)[1].summary
    fingerprint = whole["fingerprint"].fingerprint
    if not settings.in_sample:
        sample = held_out(sample, choices, fingerprint)
    column = behavior_column(sample.view.log)
    tests = [test_propensities(whole["propensity"], column, [])] if sample.filters else []
    return sample, tests, learned_here(choices, fingerprint)


def behavior_column(log: Log) -> str:
    return next((log.roles[role] for role in ("behavior_prob", "behavior_logp") if role in log.roles), "")


def _kind_of_interval(
    settings: Settings, sums: Accumulators, name: str, headline: Fit
) -> Callable[[int, float, int | None], Ends | None]:
    if settings.interval == "bound":
        return sums["bound"].interval
    if settings.interval == "default":
        return headline.interval
    if (values := headline.resampled()) is None:
        raise UsageError(f"--interval bootstrap does not refit {name}. Leave it out: {name} has its own.")
    return partial(bootstrap_interval, values)


def _fit_notes(fits: Mapping[str, Fit | None], obstacles: Mapping[str, list[str]]) -> Iterator[Note]:
    """Each once. Those that unseat the first estimator say so."""
    notes = [
        Note("no_model", f"No model can be counted for {listed(n)}: {why}.") for why, n in obstacles.items()
    ]
    first = next(iter(fits.values()))
    unseating = first.objections if first else notes[:1]
    notes += [note for fit in fits.values() if fit for note in (*fit.objections, *fit.notes)]
    for note in dict.fromkeys(notes):
        instead = " The headline is weighted instead." if note in unseating else ""
        yield Note(note.code, note.message + instead)


def _refuse_nothing_to_score(sample: Sample, intake: Intake[Accumulators]) -> None:
    if intake.summary[0].extremes.episodes:
        return
    name, census = sample.view.log.name, intake.census
    sample.view.log.admit(intake)
    if sample.filters and census.unfinished < census.episodes:
        raise MclogError(
            f"{name}: none of its {counted(census.episodes, 'episode')} is held out from learning. Hold out "
            "more with `mclog improve --holdout`, or score the policy on another log."
        )
    raise MclogError(f"{name}: no episode is finished. To count them, use --unfinished keep.")


def _refuse_returns_out_of_range(log: ScoredLog) -> None:
    (low, high, given, _), cell = log.bounds, log.moments[BEHAVIOR][0]
    slack = 1e-6 * max(abs(cell["low"]), abs(cell["high"]))  # float32 rewards do not add up exactly
    if given and (cell["low"] < low - slack or cell["high"] > high + slack):
        raise MclogError(
            f"{log.sample.view.log.name}: returns run from {cell['low']:g} to {cell['high']:g}, beyond "
            f"--return-range {low:g} {high:g}. Give a range that holds every return."
        )


def _refuse_weighty_unfinished(evaluation: Evaluation) -> None:
    """Leaving them out is harmless only if no value moves by a tenth of its interval's width."""
    log, intake, census = evaluation.log, evaluation.intake, evaluation.intake.census
    if intake.undecided is None:
        return
    everything = ReturnSums(len(log.targets))
    for sums in (intake.summary, intake.undecided):
        everything.merge(sums[0])
    widths = {p: Value.of(0, *default_interval(log, p, log.level)).width for p in (BEHAVIOR, *log.targets)}
    for policy, width in widths.items():
        without, within = (finite(weighted(m[policy])[0]) for m in (log.moments, everything.moments.cells))
        # An open interval is no licence: the logging policy's width stands in for it.
        width = width or widths[BEHAVIOR] or 0.0
        if evaluation.settings.interval == "default":
            width = min(width, evaluation.value(policy).width or width)
        if without != within and (without is None or within is None or abs(within - without) >= width / 10):
            name = "the logging policy" if policy == BEHAVIOR else evaluation.choices[policy].name
            raise MclogError(
                f"{log.sample.view.log.name}: {census.unfinished:,} of {counted(census.episodes, 'episode')} "
                f"{'is' if census.unfinished == 1 else 'are'} unfinished: {census.endless:,} with no "
                f"end flag, {census.unfinished - census.endless:,} more with no first step. The value of "
                f"{name} is {figure(without)} without them and {figure(within)} with them, and "
                "either is biased. Choose with --unfinished drop or --unfinished keep."
            )
