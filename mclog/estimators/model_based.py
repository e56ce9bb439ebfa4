"""The model-based estimator: a target's value in the model that is counted from the log."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from mclog.compiled import Floats, Ints, read_only
from mclog.diagnostics.markov import MarkovTest, Residuals, ResidualTerms, residual_terms
from mclog.estimators.base import BEHAVIOR, Ends, Fit, ScoredLog
from mclog.estimators.counted_model import CountedModel, SortedIndex, TransitionCounts
from mclog.estimators.importance_sampling import default_interval
from mclog.estimators.model_interval import Availability, ModelInterval
from mclog.estimators.value_tables import ValueTables
from mclog.log.batch import Batch
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.log.sample import Sample
from mclog.mdp.tabular import PolicyInModel, TabularMDP, TabularPolicy
from mclog.results.frames import nullable
from mclog.results.page import figure, span
from mclog.results.values import Note
from mclog.stats.intervals import student_quantile
from mclog.stats.moments import weighted

# The model fails if its value lies outside the default interval at this level.
CONTRADICTION_LEVEL = 0.999


class ModelBased:
    """V = Σ v(S₀) / n, where v solves the Bellman equation in the counted model.

    A second pass gives each step's residual, for the interval and for the test of the Markov property.
    """

    name, accumulator = "model", TransitionCounts

    def fit(self, sums: TransitionCounts, log: ScoredLog) -> Fit:
        counted, episodes = CountedModel.of(sums, log), log.extremes.episodes
        policies = [PolicyInModel(counted.mdp, policy) for policy in counted.policies]
        terms = [residual_terms(policy, episodes) for policy in policies]
        mean_return = weighted(log.moments[BEHAVIOR])[0]
        (errors,) = log.sample.reduce(partial(ModelErrors, counted.index, terms, mean_return, episodes))
        available = errors.availability.shares(counted.mdp)
        intervals = [
            ModelInterval(policy, residuals, residuals.markov_test(own, counted.mdp.visits), available, log)
            for policy, own, residuals in zip(policies, terms, errors.residuals, strict=True)
        ]
        fit = ModelFit(log, counted, intervals, errors.covariance)
        fit.objections, fit.notes = fit.diagnose()
        return fit


def markov_test(
    sample: Sample, index: SortedIndex, model: TabularMDP, policy: Floats | None = None
) -> MarkovTest:
    """Test the state on the episodes that `model` was counted from, in one pass and with no target.

    The test looks hardest where `policy` goes, which by default is the logging policy as counted.
    """
    probs = model.frequencies if policy is None else policy
    in_model = PolicyInModel(model, TabularPolicy(probs, np.zeros(len(probs), bool)))
    episodes = model.ends.sum() + (model.visits - model.followed).sum()  # ended, or cut at the time limit
    terms = residual_terms(in_model, episodes)
    if policy is None:  # all its ratios are 1, so earlier actions are told apart by whether they were greedy
        terms = terms._replace(policy=model.preferring(model.greedy(in_model.tables[1]), probs / 2))
    blank = partial(ModelErrors, index, [terms], 0.0, episodes, has_probabilities=sample.behavior is not None)
    (errors,) = sample.reduce(blank)
    test: MarkovTest = errors.residuals[0].markov_test(terms, model.visits)
    return test


class ModelErrors:
    """The second pass: residuals, and the covariance of the policies' values, the logging policy's last."""

    def __init__(
        self,
        index: SortedIndex,
        terms: Sequence[ResidualTerms],
        mean_return: float,
        count: float,
        *,
        has_probabilities: bool = True,
    ) -> None:
        self.index, self.terms, self.mean_return, self.count = index, terms, mean_return, count
        self.has_probabilities = has_probabilities
        self.residuals, self.availability = (
            [Residuals(each) for each in terms],
            Availability(len(index.state)),
        )
        self.covariance = np.zeros((len(terms) + 1, len(terms) + 1))

    @cached_property
    def _read_pairs(self) -> Callable[[Batch], Ints]:
        return self.index.reader()

    def update(self, episodes: Episodes) -> None:
        pairs, frequency = self._read_pairs(episodes.batch), self.terms[0].frequency
        logged = read_only(
            episodes.behavior_probs.probabilities() if self.has_probabilities else frequency[pairs]
        )
        self.availability.add(pairs, logged)
        parts = [
            residuals.add(terms, pairs, episodes.reward, logged, episodes.offsets)
            for residuals, terms in zip(self.residuals, self.terms, strict=True)
        ]
        errors = np.array([*parts, (episodes.episode_returns - self.mean_return) / self.count])
        self.covariance += np.einsum("ie,je->ij", errors, errors)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.covariance += other.covariance
        self.availability.merge(other.availability)
        for mine, theirs in zip(self.residuals, other.residuals, strict=True):
            mine.merge(theirs)

    def __getstate__(self) -> dict[str, Any]:
        return {"residuals": self.residuals, "availability": self.availability, "covariance": self.covariance}


@dataclass
class ModelFit(Fit):
    """`covariance` is that of the policies' values: each target's, and then the logging policy's."""

    log: ScoredLog
    counted: CountedModel
    intervals: Sequence[ModelInterval]
    covariance: Floats
    uses_weights = False

    def value(self, target: int) -> float:
        """NaN where it would be a guess from the first step, or where most episodes would never end."""
        if target == BEHAVIOR:
            return float(weighted(self.log.moments[BEHAVIOR])[0])
        policy = self.intervals[target].policy
        return np.nan if policy.baseless or policy.caught > 0.5 else policy.value

    def interval(self, target: int, level: float, minus: int | None = None) -> Ends:
        """An untested model rules out nothing that the default interval allows."""
        low, high = (
            self._own_interval(target, level)
            if minus is None
            else self._difference_interval(target, minus, level)
        )
        if all(self.intervals[p].markov.testable for p in (target, minus) if p not in (None, BEHAVIOR)):
            return low, high
        least, most = default_interval(self.log, target, level, minus)
        return np.minimum(low, least), np.maximum(high, most)

    def _own_interval(self, policy: int, level: float) -> Ends:
        logged = default_interval(self.log, BEHAVIOR, level)
        if policy == BEHAVIOR or np.isnan(logged[0]):
            return logged
        return self.intervals[policy].interval(self.covariance[policy, policy], level)

    def _difference_interval(self, first: int, second: int, level: float) -> Ends:
        """Sampling errors are paired. What else widens either policy's interval adds in full."""
        covariance, pair = self.covariance, [first, second]
        errors = float(student_quantile(level, np.array(self.log.extremes.episodes - 1.0)))
        own = errors * np.sqrt(covariance[pair, pair])
        points = np.array([self.value(policy) for policy in pair])
        lows, highs = np.transpose([self._own_interval(policy, level) for policy in pair])
        below, above = np.maximum(points - lows - own, 0), np.maximum(highs - points - own, 0)
        margin = errors * np.sqrt(max(covariance[pair, pair].sum() - 2 * covariance[first, second], 0))
        gap = points[0] - points[1]
        return gap - margin - below[0] - above[1], gap + margin + above[0] + below[1]

    def diagnose(self) -> tuple[list[Note], list[Note]]:
        """The objections to the model, and the notes on it."""
        log, notes = self.log, []
        objections = [note for named in enumerate(log.names) if (note := self._failure(*named))]
        if (limit := self.counted.mdp.limit) and not log.extremes.time_limit:
            message = f"Episodes pile up at {limit:,} steps, which the model takes for a time limit."
            notes.append(Note("time_limit", message))
        if not objections:
            notes += [note for named in enumerate(log.names) for note in self._cautions(*named)]
            if log.refuted:
                message = "The model rests on the target's probabilities, which may be the wrong ones."
                objections.append(Note("model_untrusted", message))
        return objections, notes

    def _failure(self, target: int, name: str) -> Note | None:
        """Why the model's value of this target cannot be the answer."""
        if self.intervals[target].policy.baseless:
            return Note(
                "no_model",
                f"No first action of {name} was ever logged in its state, so the model gives no value.",
            )
        if np.isnan(value := self.value(target)):
            return Note(
                "model_endless",
                f"In the counted model most episodes of {name} are caught in a loop whose exits the log has "
                "not shown, so the model gives no value. Log more, or discount with --gamma.",
            )
        remedy = (
            f"so the model's value of {name}, {figure(value)}, is biased. Put what is missing in --state."
        )
        if (markov := self.intervals[target].markov).failed:
            return Note("not_markov", f"The state is not Markov: {markov.reason}, {remedy}")
        least, most = default_interval(self.log, target, CONTRADICTION_LEVEL)
        if max(least - value, value - most) > 1e-10 * abs(value):
            return Note(
                "not_markov",
                f"Importance sampling contradicts the model: its 99.9% interval is {span(least, most)}. The "
                f"state is probably not Markov, {remedy}",
            )
        return None

    def _cautions(self, target: int, name: str) -> Iterator[Note]:
        if not self.intervals[target].markov.testable:
            yield Note(
                "model_untested",
                f"The log has too few steps like those of {name} to test whether the state is Markov. So the "
                "model gives no verdict of its own, and its interval covers that of importance sampling.",
            )
        extremes, beyond = self.log.extremes, self.intervals[target].beyond.sum()
        # Even the logging policy outlasts the longest of n episodes about once in n.
        if beyond >= max(0.01, 5 / extremes.episodes):
            yield Note(
                "model_outlasts",
                f"{100 * beyond:.3g}% of the episodes of {name} would outlast the log's longest, of "
                f"{extremes.longest:,} steps. The model's value assumes no time limit, and its interval "
                "allows for one.",
            )
        if (unknown := self.intervals[target].unknown) >= 0.005:
            yield Note(
                "model_gaps",
                f"{100 * unknown:.3g}% of the episodes of {name} would leave what the log has shown, by an "
                "action that was never logged or not on offer, or into a loop with no logged exit. The model "
                "guesses what follows, and its interval allows for the worst and the best.",
            )

    def tables(self, weighted: ValueTables) -> ValueTables:
        """A v that is all guess is null."""
        index, interval, level = self.counted.index, self.intervals[0], self.log.level
        (v, q), (of_v, of_q) = interval.policy.tables, interval.table_intervals(level)
        v, names = np.where(interval.policy.unknown == 1, np.nan, v), ("value", "ci_low", "ci_high")
        tables = weighted.with_columns(
            [nullable(name, values[index.ranks]) for name, values in zip(names, (v, *of_v), strict=True)],
            [nullable(name, values[index.places]) for name, values in zip(names, (q, *of_q), strict=True)],
        )
        return (
            tables.without_intervals() if np.isnan(default_interval(self.log, BEHAVIOR, level)[0]) else tables
        )
