"""The model-based estimator: a target's value in the model that is counted from the log."""

from collections.abc import Iterator

import numpy as np

from mclog.compiled import Floats
from mclog.diagnostics.markov import MarkovTest, residual_terms
from mclog.estimators.base import BEHAVIOR, BuiltIn, Ends, Fit, ScoredLog
from mclog.estimators.counted_model import SortedIndex, TransitionCounts, tabular_policies
from mclog.estimators.model_interval import ModelErrors, ModelInterval
from mclog.estimators.value_tables import ValueTables
from mclog.log.sample import Sample
from mclog.mdp.tabular import PolicyInModel, TabularMDP, TabularPolicy
from mclog.results.frames import nullable
from mclog.results.page import figure, span
from mclog.results.values import Note
from mclog.stats.intervals import student_quantile
from mclog.stats.moments import effective_size

# The model fails if its value lies outside the default interval at this level.
CONTRADICTION_LEVEL = 0.999


def contradiction(log: ScoredLog, target: int, value: float, slack: float) -> str | None:
    """The default interval in words, if a model's value lies more than `slack` outside it."""
    least, most = log.default_interval(target, CONTRADICTION_LEVEL)
    return span(least, most) if max(least - value, value - most) > slack else None


def time_limit_notes(log: ScoredLog, limit: int | None) -> Iterator[Note]:
    """Where a model has a limit that the log does not flag."""
    if limit and not log.extremes.time_limit:
        yield Note(
            "time_limit", f"Episodes pile up at {limit:,} steps, which the model takes for a time limit."
        )


def markov_test(
    sample: Sample, index: SortedIndex, model: TabularMDP, policy: Floats | None = None
) -> MarkovTest:
    """Test the state on the episodes that `model` was counted from, in one pass and with no target.

    The test looks hardest where `policy` goes, which by default is the logging policy as counted.
    """
    probs = model.frequencies if policy is None else policy
    in_model = PolicyInModel(model, TabularPolicy(probs, np.zeros(len(probs), bool)))
    terms = residual_terms(in_model)
    if policy is None:  # all its ratios are 1, so earlier actions are told apart by whether they were greedy
        terms = terms._replace(policy=model.preferring(model.greedy(in_model.tables[1]), probs / 2))
    errors = ModelErrors.of(sample, index, [terms], 0.0, by_unit="unit" in sample.view.log.roles)
    return errors.residuals[0].markov_test(terms, model.visits)


class ModelBased(Fit):
    """V = Σ v(S₀) / n, where v solves the Bellman equation in the counted model.

    A second pass gives each step's residual, for the interval and for the test of the Markov property.
    `covariance` and `freedom` are of the values: each target's, and then the logging policy's.
    """

    uses_weights = False

    def __init__(self, counts: TransitionCounts, log: ScoredLog) -> None:
        self.log, self.index = log, SortedIndex.of(log.sample.codes)
        tabular, model = tabular_policies(log, self.index), counts.mdp(self.index, log.sample.gamma)
        policies = [PolicyInModel(model, policy) for policy in tabular]
        terms = [residual_terms(policy) for policy in policies]
        errors = ModelErrors.of(log.sample, self.index, terms, log.behavior_value, by_unit=bool(log.units))
        episodes = effective_size(log.moments[BEHAVIOR])[0]
        self.covariance, self.freedom, available = errors.spread(model, episodes)
        self.intervals: list[ModelInterval] = []
        for target, residuals in enumerate(errors.residuals):
            markov, freedom = residuals.markov_test(terms[target], model.visits), self.freedom[target]
            self.intervals.append(ModelInterval(policies[target], residuals, markov, available, freedom, log))

        self.objections = [note for named in enumerate(log.names) if (note := self._failure(*named))]
        self.notes = list(time_limit_notes(log, model.limit))
        if not self.objections:
            self.notes += [note for named in enumerate(log.names) for note in self._cautions(*named)]
            if log.refuted:
                message = "The model rests on the target's probabilities, which may be the wrong ones."
                self.objections = [Note("model_untrusted", message)]

    def value(self, target: int) -> float:
        """NaN where it would be a guess from the first step, or where most episodes would never end."""
        if target == BEHAVIOR:
            return self.log.behavior_value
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
        least, most = self.log.default_interval(target, level, minus)
        return np.minimum(low, least), np.maximum(high, most)

    def _own_interval(self, policy: int, level: float) -> Ends:
        logged = self.log.default_interval(BEHAVIOR, level)
        if policy == BEHAVIOR or np.isnan(logged[0]):
            return logged
        return self.intervals[policy].interval(self.covariance[policy, policy], level)

    def _difference_interval(self, first: int, second: int, level: float) -> Ends:
        """Sampling errors are paired. What else widens either policy's interval adds in full."""
        covariance, pair = self.covariance, [first, second]
        own = student_quantile(level, self.freedom[pair]) * np.sqrt(covariance[pair, pair])
        points = np.array([self.value(policy) for policy in pair])
        lows, highs = np.transpose([self._own_interval(policy, level) for policy in pair])
        below, above = np.maximum(points - lows - own, 0), np.maximum(highs - points - own, 0)
        freedom = self.freedom[pair].min()
        if self.log.units:  # a heavy unit moves both values, and so matters less to their difference
            freedom = np.sqrt(max(freedom, 1) * (self.log.units - 1))
        errors = float(student_quantile(level, freedom))
        margin = errors * np.sqrt(max(covariance[pair, pair].sum() - 2 * covariance[first, second], 0))
        gap = points[0] - points[1]
        return gap - margin - below[0] - above[1], gap + margin + above[0] + below[1]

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
        if interval := contradiction(self.log, target, value, 1e-10 * abs(value)):
            return Note(
                "not_markov",
                f"Importance sampling contradicts the model: its 99.9% interval is {interval}. The "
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
                f"{100 * unknown:.3g}% of the episodes of {name} would at some step leave what the log has "
                "shown, by an action that was never logged or not on offer, or into a loop with no logged "
                "exit. The model guesses what follows, and its interval allows for the worst and the best.",
            )

    def tables(self, weighted: ValueTables) -> ValueTables:
        """A v that is all guess is null."""
        index, interval, level = self.index, self.intervals[0], self.log.level
        (v, q), (of_v, of_q) = interval.policy.tables, interval.table_intervals(self.log.single_look(level))
        v, names = np.where(interval.policy.unknown == 1, np.nan, v), ("value", "ci_low", "ci_high")
        tables = weighted.with_columns(
            [
                nullable(name, values[index.ranks[weighted.state_codes]])
                for name, values in zip(names, (v, *of_v), strict=True)
            ],
            [
                nullable(name, values[index.places[weighted.pair_codes]])
                for name, values in zip(names, (q, *of_q), strict=True)
            ],
        )
        unknown = np.isnan(self.log.default_interval(BEHAVIOR, level)[0])
        return tables.without_intervals() if unknown else tables


MODEL = BuiltIn("model", TransitionCounts, ModelBased)
