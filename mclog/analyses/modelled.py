"""The targets' values in the counted model, their intervals, and the reasons not to believe them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from mclog.analyses.decisions import FittedControls
from mclog.analyses.experience import Atlas
from mclog.analyses.scores import Ends, Scores
from mclog.analyses.tally import Collector, Sweep, Tally
from mclog.analyses.values import BEHAVIOR
from mclog.compiled import Floats, Ints
from mclog.estimators.doubt import Doubt, Sensitivity
from mclog.estimators.residuals import SIGNS, Residuals, Terms
from mclog.log.batch import Batch
from mclog.log.codes import Recoding
from mclog.mdp.tabular import Solved, TabularMDP, TabularPolicy
from mclog.policies.targets import ColumnTarget, Target
from mclog.results.page import figure, span
from mclog.results.values import Note
from mclog.stats.intervals import Interval, student_quantile
from mclog.stats.return_bounds import ReturnBounds
from mclog.wording import shown

# Of a Markov statistic. With seven of them, a Markov log fails about once in 2,500.
MARKOV_LIMIT = 4.0
# The most numbers in a table of q by step.
_CONTROL_CELLS = 2_000_000


class Unfit(Exception):
    """The log cannot give a model. The argument says why."""


class Errors:
    """The second pass: residuals, and the covariance of the policies' values, the logging policy's last."""

    def __init__(self, atlas: Atlas, terms: Sequence[Terms], mean_return: float, episodes: int) -> None:
        self.atlas, self.terms, self.mean_return, self.episodes = atlas, terms, mean_return, episodes
        self.residuals = [Residuals(each) for each in terms]
        self.covariance = np.zeros((len(terms) + 1, len(terms) + 1))

    @cached_property
    def _read_pairs(self) -> Callable[[Batch], Ints]:
        return self.atlas.reader()

    def add(self, sweep: Sweep) -> None:
        batch, pairs = sweep.batch, self._read_pairs(sweep.batch)
        parts = [
            residuals.add(terms, pairs, batch.reward, sweep.of(target).ratios.floats(), batch.offsets)
            for target, (residuals, terms) in enumerate(zip(self.residuals, self.terms, strict=True))
        ]
        errors = np.array([*parts, (sweep.episode_returns - self.mean_return) / self.episodes])
        self.covariance += np.einsum("ie,je->ij", errors, errors)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.covariance += other.covariance
        for mine, theirs in zip(self.residuals, other.residuals, strict=True):
            mine.merge(theirs)

    def __getstate__(self) -> dict[str, Any]:
        return {"residuals": self.residuals, "covariance": self.covariance}


class Counted:
    """The model of a pass that had `experience` and `chances` among its collectors."""

    def __init__(self, tally: Tally, targets: Sequence[Target], scores: Scores) -> None:
        self.tally, self.scores, self.atlas = tally, scores, Atlas.of(tally.codes)
        self.policies = [self._policy(*numbered) for numbered in enumerate(targets)]
        self.model: TabularMDP = tally["experience"].model(self.atlas, tally.plan.gamma)

    def _policy(self, number: int, target: Target) -> TabularPolicy:
        codes, order, state = self.tally.codes, self.atlas.order, self.atlas.state
        chances, varies, kept = (array[order] for array in self.tally["chances"].of(number, codes))
        if varies.any():
            pair = shown(codes.pair_labels(order[varies][:1]).row(0, named=True))
            raise Unfit(f"{target.name} depends on more than the state (first: {pair})")
        if isinstance(target, ColumnTarget):
            # Where every action was logged, what a column's probabilities lack of 1 is rounding.
            actions, totals = np.bincount(state)[state], np.bincount(state, chances)[state]
            chances /= np.where((actions == max(actions.max(), 2)) & (totals > 0.995), totals, 1)
        return TabularPolicy(chances, kept)

    @cached_property
    def sensitivities(self) -> list[Sensitivity]:
        return [Sensitivity(Solved(self.model, p), self.scores.values.reach.episodes) for p in self.policies]

    def errors(self) -> Callable[[], Collector]:
        terms, mean = [each.terms for each in self.sensitivities], self.scores.point(BEHAVIOR)
        return partial(Errors, self.atlas, terms, mean, self.scores.values.reach.episodes)

    def controls(self, seed: int) -> FittedControls:
        """For each fold, q and v from the model of the other."""
        limit, pairs, reach = self.model.limit, len(self.model.state), self.scores.values.reach
        stages = min(limit or 1, max(8, _CONTROL_CELLS // pairs))
        q = np.zeros((len(self.policies), 2, stages, pairs))
        v = np.zeros((len(self.policies), 2, stages, self.model.size))
        for fold in range(2):
            other = self.tally[f"fold {1 - fold}"]
            model = other.model(self.atlas, self.model.gamma, self.model)
            for target, policy in enumerate(self.policies if other.reach.episodes else ()):
                solved = Solved(model, policy)
                if not Sensitivity(solved, other.reach.episodes).endless(reach.longest):
                    q[target, fold], v[target, fold] = solved.controls(stages)
        return FittedControls(self.atlas, seed, limit, q, v)


@dataclass(frozen=True)
class Modelled:
    counted: Counted
    errors: Errors

    @cached_property
    def doubts(self) -> list[Doubt]:
        scores = self.counted.scores
        cell, limits = scores.values.overall[BEHAVIOR][0], scores.limits
        if 2.0 ** (1 - limits.episodes) > 1 - scores.level:  # so few episodes bound nothing
            limits = ReturnBounds(-np.inf, np.inf)
        return [
            Doubt(sensitivity, residuals, (cell["low"], cell["high"]), limits, scores.values.reach.longest)
            for sensitivity, residuals in zip(self.counted.sensitivities, self.errors.residuals, strict=True)
        ]

    def point(self, policy: int) -> float:
        """NaN where it would be the sum around a loop, or nothing but a guess."""
        scores = self.counted.scores
        if policy == BEHAVIOR:
            return scores.point(policy)
        sensitivity = self.counted.sensitivities[policy]
        void = sensitivity.solved.baseless or sensitivity.endless(scores.values.reach.longest)
        return np.nan if void else sensitivity.solved.value

    def ends(self, policy: int, level: float) -> Ends:
        """A value outside the interval that assumes nothing is suspect, so then both intervals count."""
        (low, high), (least, most) = self._own_ends(policy, level), self.counted.scores.ends(policy, level)
        return (min(low, least), max(high, most)) if self._disputed(policy) else (low, high)

    def _disputed(self, policy: int) -> bool:
        scores, value = self.counted.scores, self.point(policy)
        least, most = scores.ends(policy, scores.level)
        rounding = 1e-10 * abs(value)
        return value < least - rounding or value > most + rounding

    def _own_ends(self, policy: int, level: float) -> Ends:
        scores = self.counted.scores
        if policy == BEHAVIOR or np.isnan(scores.ends(BEHAVIOR, level)[0]):
            return scores.ends(BEHAVIOR, level)
        return self.doubts[policy].interval(self.errors.covariance[policy, policy], level)

    def paired_ends(self, first: int, second: int, level: float) -> Ends:
        """Sampling errors are paired. What else widens either policy's interval adds in full."""
        covariance, pair = self.errors.covariance, [first, second]
        errors = float(student_quantile(level, np.array(self.errors.episodes - 1.0)))
        own = errors * np.sqrt(covariance[pair, pair])
        points, (lows, highs) = (
            np.array([self.point(p) for p in pair]),
            np.transpose([self.ends(p, level) for p in pair]),
        )
        below, above = np.maximum(points - lows - own, 0), np.maximum(highs - points - own, 0)
        margin = errors * np.sqrt(max(covariance[pair, pair].sum() - 2 * covariance[first, second], 0))
        gap = points[0] - points[1]
        return gap - margin - below[0] - above[1], gap + margin + above[0] + below[1]

    def failure(self, target: int, name: str) -> Note | None:
        """Why the model's value of this target cannot be the answer."""
        scores, markov = self.counted.scores, self.doubts[target].markov
        if self.doubts[target].solved.baseless:
            return Note(
                "no_model",
                f"No first action of {name} was ever logged in its state, so the model gives no value.",
            )
        if np.isnan(value := self.point(target)):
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
        (low, high), (least, most) = self._own_ends(target, scores.level), scores.ends(target, scores.level)
        if low > most or high < least:
            return Note(
                "not_markov",
                f"The model contradicts the interval that assumes nothing, {span(least, most)}. The state is "
                f"probably not Markov, {remedy}",
            )
        return None

    def notes(self, target: int, name: str) -> Iterator[Note]:
        if self._disputed(target):
            yield Note(
                "model_disputed",
                f"The model's value of {name} lies outside the interval that assumes nothing, so its own "
                "interval is widened to cover that one. The state may not be Markov.",
            )
        reach, beyond = self.counted.scores.values.reach, self.doubts[target].beyond.sum()
        # Even the logging policy outlasts the longest of n episodes about once in n.
        if beyond >= max(0.01, 5 / reach.episodes):
            yield Note(
                "model_outlasts",
                f"{100 * beyond:.3g}% of the episodes of {name} would outlast the log's longest, of "
                f"{reach.longest:,} steps. The model's value assumes no time limit, and its interval "
                "allows for one.",
            )
        if (unknown := self.doubts[target].unknown) >= 0.005:
            yield Note(
                "model_gaps",
                f"{100 * unknown:.3g}% of the episodes of {name} would leave what the log has shown. "
                "The model guesses what follows, and its interval allows for the worst and the best.",
            )

    def tables(self) -> list[tuple[Floats, Interval]]:
        """The first target's v and q, by the codes of the first pass. A v that is all guess is NaN."""
        atlas, doubt, scores = self.counted.atlas, self.doubts[0], self.counted.scores
        unknown = np.nan if np.isnan(scores.ends(BEHAVIOR, scores.level)[0]) else 0.0
        v, q = doubt.solved.tables
        return [
            (values[rows], Interval(low[rows] + unknown, high[rows] + unknown))
            for values, (low, high), rows in zip(
                (np.where(doubt.solved.unknown == 1, np.nan, v), q),
                doubt.table_intervals(scores.level),
                (atlas.ranks, atlas.places),
                strict=True,
            )
        ]
