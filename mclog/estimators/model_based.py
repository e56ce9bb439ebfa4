"""The model-based estimator: a target's value in the model that is counted from the log."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from mclog.compiled import Floats, Ints
from mclog.diagnostics.markov import MARKOV_LIMIT, SIGNS, Residuals, ResidualTerms
from mclog.estimators.base import BEHAVIOR, Ends, Fit, ScoredLog
from mclog.estimators.counted_model import CountedModel, SortedIndex, TransitionCounts
from mclog.estimators.importance_sampling import default_interval
from mclog.estimators.model_interval import ModelInterval, Sensitivity
from mclog.estimators.value_tables import ValueTables
from mclog.log.batch import Batch
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.mdp.tabular import Solved
from mclog.results.frames import nullable
from mclog.results.page import figure, span
from mclog.results.values import Note
from mclog.stats.intervals import student_quantile
from mclog.stats.moments import weighted
from mclog.stats.return_bounds import UNBOUNDED


class ModelBased:
    """V = Σ v(S₀) / n, where v solves the Bellman equation in the counted model.

    A second pass gives each step's residual, for the interval and for the test of the Markov property.
    """

    name, accumulator = "model", TransitionCounts

    def fit(self, sums: TransitionCounts, log: ScoredLog) -> Fit:
        counted, episodes, logged = CountedModel.of(sums, log), log.extremes.episodes, log.moments[BEHAVIOR]
        sensitivities = [Sensitivity(Solved(counted.mdp, policy), episodes) for policy in counted.policies]
        terms = [each.terms for each in sensitivities]
        (errors,) = log.sample.reduce(
            partial(ModelErrors, counted.index, terms, weighted(logged)[0], episodes)
        )
        # A handful of episodes bound nothing.
        bounds = UNBOUNDED if 2.0 ** (1 - log.bounds.episodes) > 1 - log.level else log.bounds
        observed = logged["low"][0], logged["high"][0]
        intervals = [
            ModelInterval(sensitivity, residuals, observed, bounds, log.extremes.longest)
            for sensitivity, residuals in zip(sensitivities, errors.residuals, strict=True)
        ]
        fit = ModelFit(log, counted, intervals, errors.covariance)
        fit.objections, fit.notes = fit.diagnose()
        return fit


class ModelErrors:
    """The second pass: residuals, and the covariance of the policies' values, the logging policy's last."""

    def __init__(
        self, index: SortedIndex, terms: Sequence[ResidualTerms], mean_return: float, count: int
    ) -> None:
        self.index, self.terms, self.mean_return, self.count = index, terms, mean_return, count
        self.residuals = [Residuals(each) for each in terms]
        self.covariance = np.zeros((len(terms) + 1, len(terms) + 1))

    @cached_property
    def _read_pairs(self) -> Callable[[Batch], Ints]:
        return self.index.reader()

    def update(self, episodes: Episodes) -> None:
        batch, pairs = episodes.batch, self._read_pairs(episodes.batch)
        parts = [
            residuals.add(terms, pairs, batch.reward, episodes.weights(target).ratios.floats(), batch.offsets)
            for target, (residuals, terms) in enumerate(zip(self.residuals, self.terms, strict=True))
        ]
        errors = np.array([*parts, (episodes.episode_returns - self.mean_return) / self.count])
        self.covariance += np.einsum("ie,je->ij", errors, errors)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.covariance += other.covariance
        for mine, theirs in zip(self.residuals, other.residuals, strict=True):
            mine.merge(theirs)

    def __getstate__(self) -> dict[str, Any]:
        return {"residuals": self.residuals, "covariance": self.covariance}


@dataclass
class ModelFit(Fit):
    """`covariance` is that of the policies' values: each target's, and then the logging policy's."""

    log: ScoredLog
    counted: CountedModel
    intervals: Sequence[ModelInterval]
    covariance: Floats
    uses_weights = False

    def value(self, target: int) -> float:
        """NaN where it would be the sum around a loop, or nothing but a guess."""
        if target == BEHAVIOR:
            return float(weighted(self.log.moments[BEHAVIOR])[0])
        sensitivity = self.intervals[target].sensitivity
        void = sensitivity.solved.baseless or sensitivity.endless(self.log.extremes.longest)
        return np.nan if void else sensitivity.solved.value

    def interval(self, target: int, level: float, minus: int | None = None) -> Ends:
        """A value outside the interval that assumes nothing is suspect, so then both intervals count."""
        if minus is not None:
            return self._difference_interval(target, minus, level)
        (low, high), (least, most) = (
            self._own_interval(target, level),
            default_interval(self.log, target, level),
        )
        return (min(low, least), max(high, most)) if self._disputed(target) else (low, high)

    def _disputed(self, policy: int) -> bool:
        value, (least, most) = self.value(policy), default_interval(self.log, policy, self.log.level)
        rounding = 1e-10 * abs(value)
        return value < least - rounding or value > most + rounding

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
        lows, highs = np.transpose([self.interval(policy, level) for policy in pair])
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
        level, markov = self.log.level, self.intervals[target].markov
        if self.intervals[target].solved.baseless:
            return Note(
                "no_model",
                f"No first action of {name} was ever logged in its state, so the model gives no value.",
            )
        if np.isnan(value := self.value(target)):
            return Note(
                "model_endless",
                f"In the counted model {name} is caught in a loop whose exits the log has not shown, so the "
                "model gives no value. Log more, or discount with --gamma.",
            )
        remedy = (
            f"so the model's value of {name}, {figure(value)}, is biased. Put what is missing in --state."
        )
        if markov.max() > MARKOV_LIMIT:
            return Note(
                "not_markov",
                f"The state is not Markov: what follows a state and action depends on "
                f"{SIGNS[markov.argmax()]} ({markov.max():.1f} standard errors), {remedy}",
            )
        (low, high), (least, most) = (
            self._own_interval(target, level),
            default_interval(self.log, target, level),
        )
        if low > most or high < least:
            return Note(
                "not_markov",
                f"The model contradicts the interval that assumes nothing, {span(least, most)}. The state is "
                f"probably not Markov, {remedy}",
            )
        return None

    def _cautions(self, target: int, name: str) -> Iterator[Note]:
        if self._disputed(target):
            yield Note(
                "model_disputed",
                f"The model's value of {name} lies outside the interval that assumes nothing, so its own "
                "interval is widened to cover that one. The state may not be Markov.",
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
                f"{100 * unknown:.3g}% of the episodes of {name} would leave what the log has shown. "
                "The model guesses what follows, and its interval allows for the worst and the best.",
            )

    def tables(self, weighted: ValueTables) -> ValueTables:
        """A v that is all guess is null."""
        index, interval, level = self.counted.index, self.intervals[0], self.log.level
        (v, q), (of_v, of_q) = interval.solved.tables, interval.table_intervals(level)
        v, names = np.where(interval.solved.unknown == 1, np.nan, v), ("value", "ci_low", "ci_high")
        tables = weighted.with_columns(
            [nullable(name, values[index.ranks]) for name, values in zip(names, (v, *of_v), strict=True)],
            [nullable(name, values[index.places]) for name, values in zip(names, (q, *of_q), strict=True)],
        )
        return (
            tables.without_intervals() if np.isnan(default_interval(self.log, BEHAVIOR, level)[0]) else tables
        )
