"""Scoring policies on a log: one pass, a fit for each estimator, a headline, and the notes.

`estimate`, `compare`, `improve`, `check` and `report` all come through `evaluate`.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mclog.diagnostics.propensity import PropensityTest, test_propensities
from mclog.diagnostics.propensity_sums import PropensitySums
from mclog.errors import MclogError, UsageError
from mclog.estimators.base import BEHAVIOR, Ends, Fit, NoModel, ScoredLog
from mclog.estimators.importance_sampling import ReturnSums, default_fit
from mclog.estimators.pass_plan import Extras, PassPlan, plan_pass
from mclog.estimators.settings import Settings
from mclog.log.episodes import Blank
from mclog.log.intake import Intake
from mclog.log.log import Log
from mclog.log.sample import Accumulators, OfReward, Sample
from mclog.policies.behavior import fitted_rows
from mclog.policies.binding import bound, first_pass, held_out, learned_here
from mclog.policies.holdout import Fingerprint
from mclog.policies.specs import TargetSpec
from mclog.results.check import Finding
from mclog.results.page import figure
from mclog.results.values import Note, PolicyValue, Risk, Value, finite
from mclog.stats.bootstrap import percentiles
from mclog.stats.paired import Support
from mclog.wording import counted, listed


@dataclass
class Evaluation:
    """Each estimator's fit to one reward, and the values and intervals of the one that is the headline."""

    log: ScoredLog
    reward: str
    settings: Settings
    choices: Sequence[TargetSpec]
    plan: PassPlan
    intake: Intake[Accumulators]
    tests: Sequence[PropensityTest]
    learned_here: Sequence[int]  # the targets that were learned from this log
    others: Sequence["Evaluation"] = ()  # of the further rewards

    def __post_init__(self) -> None:
        default = default_fit(self.returns, self.log)
        self.default = str(default.chosen)
        self.fits, self.fit_notes = self._fits()
        self.estimator, first = next(iter(self.fits.items()))
        if first is None or first.objections:
            self.estimator, first = self.default, default
        self.headline: Fit = first
        self.resampled = None
        if self.settings.interval == "bootstrap":
            self.resampled, name = first.resampled(), self.estimator
            if self.resampled is None:
                message = f"--interval bootstrap does not refit {name}. Leave it out: {name} has its own."
                raise UsageError(message)

    def _fits(self) -> tuple[dict[str, Fit | None], list[Note]]:
        """Each estimator's fit, or None where it has no model, and their notes, each once.

        The notes that unseat the first estimator say so.
        """
        fits: dict[str, Fit | None] = {}
        obstacles: dict[str, list[str]] = {}
        for each in self.plan.estimators:
            try:
                if each.name not in self.plan.owners:
                    raise NoModel(self.plan.untabular)
                fit = each.fit(self.sums[OfReward(self.reward, self.plan.owners[each.name])], self.log)
                fits[fit.chosen or each.name] = fit
            except NoModel as obstacle:
                fits[each.name] = None
                obstacles.setdefault(str(obstacle), []).append(each.name)
        notes = [
            Note("no_model", f"There is no model for {listed(n)}: {why}.") for why, n in obstacles.items()
        ]
        unseating = first.objections if (first := next(iter(fits.values()))) else notes[:1]
        notes += [note for fit in fits.values() if fit for note in (*fit.objections, *fit.notes)]
        instead = f" The headline is {self.default} instead."
        return fits, [Note(n.code, n.message + instead * (n in unseating)) for n in dict.fromkeys(notes)]

    @property
    def sums(self) -> Accumulators:
        return self.intake.summary

    @property
    def returns(self) -> ReturnSums:
        return self.sums[OfReward(self.reward, "weighted")]

    @property
    def problems(self) -> list[Finding]:
        """What shows that the probabilities cannot be true."""
        return next((test.problems for test in self.tests if test.problems), [])

    def point(self, policy: int) -> float:
        """The headline value, or NaN where it would rest on nothing."""
        if policy == BEHAVIOR:
            return self.log.behavior_value
        return np.nan if self.groundless(policy) else self.headline.value(policy)

    def support(self, target: int) -> Support:
        return self.headline.support(target) or self.log.paired.support(target)

    def groundless(self, target: int) -> bool:
        return self.headline.uses_weights and bool(self.support(target).groundless()[0])

    def estimate(self, policy: int, level: float, minus: int | None = None) -> Value:
        """A policy's value, or that less the value of `minus`, with its interval."""
        if minus is not None and policy < minus:
            return -self.estimate(minus, level, policy)
        point = self.point(policy) - (0 if minus is None else self.point(minus))
        if self.log.refuted & {policy, minus}:
            return Value(finite(point), None, None)
        low, high = self._interval(policy, self.log.single_look(level), minus)
        if not np.isnan(point):
            low, high = np.minimum(low, point), np.maximum(high, point)
        return Value.of(point, low, high)

    @np.errstate(invalid="ignore")
    def _interval(self, policy: int, level: float, minus: int | None) -> Ends:
        """The kind that was asked for, or else the headline's own, or else the default."""
        if self.settings.interval == "bound":
            return self.sums["bound"].interval(policy, level, minus)
        if values := self.resampled:
            return percentiles(values[policy] - (0 if minus is None else values[minus]), level)
        own = None if policy == BEHAVIOR else self.headline.interval(policy, level, minus)
        return own or self.log.default_interval(policy, level, minus)

    def value(self, policy: int) -> PolicyValue:
        has_risk = "risk" in self.sums and not self.log.sample.reward
        risk = self.sums["risk"].risk(policy) if has_risk else Risk()
        return PolicyValue(**vars(self.estimate(policy, self.log.level)), **vars(risk))


def evaluate(
    log: Log,
    choices: Sequence[TargetSpec],
    settings: Settings,
    extras: Extras,
    earlier: Evaluation | None = None,
) -> Evaluation:
    """Score the targets that `choices` describe, and the logging policy.

    An `earlier` evaluation of the same targets and episodes spares the first pass, if it has all the sums.
    """
    plan = plan_pass(log, choices, settings, extras)
    sample = bound(plan.view, choices, settings.gamma, settings.seed, weighed="propensity" in plan.blanks)
    sample, tests, learned = _scored_episodes(sample, choices, settings, extras)
    is_held_out, sample = bool(sample.filters), sample.where(extras.keep) if extras.keep else sample
    if earlier and all(key in earlier.sums for key in plan.blanks):
        sample, intake = earlier.log.sample, earlier.intake
    else:
        sample, intake = first_pass(
            sample, plan.blanks, settings.missing_states, faults_allowed=extras.faults_allowed
        )
    sums = intake.summary
    _refuse_nothing_to_score(sample, intake)

    refuted = set(range(len(choices)) if tests and tests[0].problems else ())
    if "propensity" in sums:
        skip: Container[int] = learned if extras.faults_allowed else ()
        if fitted_rows(sample):  # the errors of a fitted b raise the mean weight a little
            skip = range(len(choices))
        tests.append(test_propensities(sums["propensity"], behavior_column(log), sample.targets, skip=skip))
        refuted |= tests[-1].refuted

    probs = sums.get("target_probs")
    unlogged = [probs.hazard(target, sample.codes) if probs else 0.0 for target in range(len(choices))]

    def of_reward(reward: str) -> Evaluation:
        returns, is_first = sums[OfReward(reward, "weighted")], reward == log.reward_names[0]
        paired, units = returns.fit(settings.gamma, settings.return_range if is_first else None, unlogged)
        if units and settings.interval == "bound":
            raise UsageError(
                f"--interval bound needs independent episodes, and some share a {log.roles['unit']}. "
                "Use the default interval, or if they are independent, --unit none."
            )
        scored = ScoredLog(
            sample=replace(sample.finished(), reward=None if is_first else reward),
            names=["the target"] if len(choices) == 1 else [choice.name for choice in choices],
            level=settings.level,
            sequential=settings.interval == "sequential",
            paired=paired,
            units=units,
            extremes=returns.extremes,
            refuted=frozenset(refuted),
            target_probs=probs,
            held_out=is_held_out,
        )
        _refuse_returns_out_of_range(scored)
        evaluation = Evaluation(scored, reward, settings, choices, plan, intake, tests, learned)
        _refuse_weighty_unfinished(evaluation)
        return evaluation

    first, *others = map(of_reward, log.reward_names)
    first.others = others
    return first


def whole_log_blanks(keyed_by: frozenset[str], *, weighed: bool) -> dict[str, Blank]:
    """What must be known of every episode, though a learned policy is scored on only some."""
    blanks: dict[str, Blank] = {"fingerprint": partial(Fingerprint, keyed_by)}
    return blanks | ({"propensity": partial(PropensitySums, 0)} if weighed else {})


def _scored_episodes(
    sample: Sample, choices: Sequence[TargetSpec], settings: Settings, extras: Extras
) -> tuple[Sample, list[PropensityTest], list[int]]:
    """The episodes that no target was learned from.

    With them come the test of all the episodes, if some are left out, and the targets that were learned here.
    """
    if not (keyed_by := frozenset(choice.learned_from.keyed_by for choice in choices if choice.learned_from)):
        return sample, [], []
    if (whole := extras.whole_log) is None:
        blanks, untargeted = whole_log_blanks(keyed_by, weighed=True), replace(sample, targets=())
        whole = first_pass(untargeted, blanks, "error", faults_allowed=extras.faults_allowed)[1].summary
    fingerprint = whole["fingerprint"]
    if not settings.in_sample:
        sample = held_out(sample, choices, fingerprint)
    column = behavior_column(sample.view.log)
    tests = [test_propensities(whole["propensity"], column, [])] if sample.filters else []
    return sample, tests, learned_here(choices, fingerprint)


def behavior_column(log: Log) -> str:
    return next((log.roles[role] for role in ("behavior_prob", "behavior_logp") if role in log.roles), "")


def _refuse_nothing_to_score(sample: Sample, intake: Intake[Accumulators]) -> None:
    if intake.summary[OfReward(sample.view.log.reward_names[0], "weighted")].extremes.episodes:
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
    (low, high, given, *_), cell = log.bounds, log.moments[BEHAVIOR][0]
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
        everything.merge(sums[OfReward(evaluation.reward, "weighted")])
    widths = {p: Value.of(0, *log.default_interval(p, log.level)).width for p in (BEHAVIOR, *log.targets)}
    both = log.paired, log.paired.like(everything.paired)
    for policy, width in widths.items():
        without, within = (finite(paired.value(policy)[0]) for paired in both)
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
