"""How far the truth may lie from a policy's value in the counted model.

Four things add up: the sampling error of what was seen, outcomes that rarely seen pairs have not yet shown,
whatever may follow an action where the log could not show it, and a time limit that no episode reached.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from mclog.compiled import Floats, Ints, kernel, read_only
from mclog.diagnostics.markov import MarkovTest, Residuals, ResidualTerms
from mclog.estimators.base import BEHAVIOR, ScoredLog, sample_weights
from mclog.estimators.counted_model import SortedIndex
from mclog.log.batch import Batch
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.log.sample import Sample
from mclog.mdp.chains import DENSE_STATES
from mclog.mdp.tabular import NEGLIGIBLE, PolicyInModel, TabularMDP
from mclog.stats.intervals import UNSEEN_LIMIT, Interval, student_quantile
from mclog.stats.return_bounds import UNBOUNDED
from mclog.stats.units import UnitSums, jackknife, unit_freedom


@kernel
def _add_chances(sums: Floats, pairs: Ints, logged: Floats, offsets: Ints, weights: Floats) -> None:
    """For each pair: its rows where b is 1, Σ 1/b, and Σ 1/b²."""
    for episode, w in enumerate(weights):
        for t in range(offsets[episode], offsets[episode + 1]):
            inverse = w / max(logged[t], 1e-100)
            sums[pairs[t], 0] += w * (logged[t] > 1 - NEGLIGIBLE)
            sums[pairs[t], 1] += inverse
            sums[pairs[t], 2] += inverse * inverse


def _availability(chances: Floats, model: TabularMDP, together: float) -> Floats:
    """In what share of its state's rows each action could have been taken, from the sums of `_add_chances`.

    The state may hide that some rows had no choice, or fewer. What the action would have earned there is as
    unknown as if it had never been logged. A row where b is 1 allowed no other action, and Σ 1/b estimates
    the rows that allowed this one. So many episodes may have been given an action `together`, as one unit's.
    """
    (forced, total, squares), rows = chances.T, model.by_state(model.visits * model.worth)[model.state]
    # Poisson's upper bound, at four standard errors.
    at_most = total + 4 * np.sqrt(together * squares) + 16 * together * squares / total
    return np.minimum(1 - (model.by_state(forced)[model.state] - forced) / rows, at_most / rows)


@dataclass
class ModelErrors:
    """The second pass: residuals, and the covariance of the policies' values, the logging policy's last."""

    index: SortedIndex
    terms: Sequence[ResidualTerms]  # of each target
    mean_return: float
    has_probabilities: bool
    by_unit: bool
    grouped: bool  # see `Residuals`

    def __post_init__(self) -> None:
        policies = len(self.terms) + 1
        self.residuals = [Residuals(each, grouped=self.grouped) for each in self.terms]
        self.chances, self.covariance = np.zeros((len(self.index.state), 3)), np.zeros((policies, policies))
        # For each policy, a group's part of the error, and then its part in the value.
        self.units = UnitSums(2 * policies) if self.by_unit else None

    @classmethod
    def of(
        cls, sample: Sample, index: SortedIndex, terms: Sequence[ResidualTerms], mean: float, *, by_unit: bool
    ) -> Self:
        grouped = by_unit or "sample_weight" in sample.view.log.roles
        blank = partial(cls, index, terms, mean, sample.behavior is not None, by_unit, grouped)
        return sample.reduce(blank)[0]

    @cached_property
    def _read_pairs(self) -> Callable[[Batch], Ints]:
        return self.index.reader()

    def update(self, episodes: Episodes) -> None:
        pairs, weights, first = self._read_pairs(episodes.batch), sample_weights(episodes), self.terms[0]
        logged = read_only(
            episodes.behavior_probs.probabilities() if self.has_probabilities else first.frequency[pairs]
        )
        _add_chances(self.chances, pairs, logged, episodes.offsets, weights)
        parts = [
            residuals.add(terms, episodes, pairs, logged, weights)
            for residuals, terms in zip(self.residuals, self.terms, strict=True)
        ]
        errors = np.array([*parts, weights * (episodes.episode_returns - self.mean_return) / first.episodes])
        self.covariance += np.einsum("ie,je->ij", errors, errors)
        if self.units and episodes.unit is not None:
            firsts = episodes.batch.firsts
            sizes = [weights * np.add.reduceat((t.influence / t.worth)[pairs], firsts) for t in self.terms]
            self.units.add(episodes.unit, np.array([*errors, *sizes, weights]))

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.covariance += other.covariance
        self.chances += other.chances
        if self.units and other.units:
            self.units.merge(other.units)
        for mine, theirs in zip(self.residuals, other.residuals, strict=True):
            mine.merge(theirs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("residuals", "chances", "covariance", "units")}

    @np.errstate(all="ignore")
    def spread(self, model: TabularMDP, episodes: float) -> tuple[Floats, Floats, Floats]:
        """The covariance, each policy's degrees of freedom, and each pair's share by `_availability`.

        `episodes` is their effective number.
        """
        if not self.units:
            freedom = np.full(len(self.covariance), episodes - 1)
            return self.covariance, freedom, _availability(self.chances, model, 1.0)
        errors, sizes = np.split(self.units.sums[0], 2, axis=1)
        shares = sizes / sizes.sum(axis=0)
        moves = jackknife(errors, shares)
        covariance = moves.T @ moves
        freedom = unit_freedom(episodes * shares, covariance.diagonal() / self.covariance.diagonal())
        together = episodes * shares[:, -1] @ shares[:, -1]  # the episodes in a typical episode's unit
        return covariance, freedom, _availability(self.chances, model, together)


class ModelInterval:
    """The intervals of one policy's value and tables.

    `available` is each pair's share by `_availability`, and `freedom` the degrees of freedom of the variance.
    """

    def __init__(
        self,
        policy: PolicyInModel,
        residuals: Residuals,
        markov: MarkovTest,
        available: Floats,
        freedom: float,
        log: ScoredLog,
    ) -> None:
        self.policy, self.model, self.residuals, self.markov = policy, policy.model, residuals, markov
        self.shown, self.freedom = policy.known * np.where(policy.kept, 1.0, available), freedom
        # A handful of episodes bound nothing.
        self.bounds = UNBOUNDED if 2.0 ** (1 - log.bounds.episodes) > 1 - log.level else log.bounds
        q, logged = policy.tables[1], log.moments[BEHAVIOR][0]
        self.observed = min(logged["low"], q.min()), max(logged["high"], q.max())
        self.outer = min(self.bounds.low, self.observed[0]), max(self.bounds.high, self.observed[1])
        # Where the target would be on outlasting every logged episode, if no limit is known.
        start, longest = self.model.start, log.extremes.longest
        self.beyond = np.zeros_like(start) if self.model.limit else policy.chain.after(start, longest)

    @cached_property
    def _surprises(self) -> Floats:
        """How far below and above its mean each pair's next outcome could fall."""
        q, value, bounds = self.policy.tables[1], self.policy.value, self.bounds
        extremes = np.array([-self.residuals.low, self.residuals.high])
        if bounds.given:
            extremes = np.maximum(extremes, [value - bounds.low, bounds.high - value])
        # A pair seen once shows no residual, so any other pair's value may stand in for its own.
        return np.hypot(extremes[:, None], np.array([q - q.min(), q.max() - q]) / np.sqrt(self.model.visits))

    @cached_property
    def _known(self) -> tuple[Floats, Floats]:
        """For states and for pairs, the return until the unknown is met, and the chance of meeting it."""
        model, policy = self.model, self.policy
        unknown = policy.unknown + model.by_state(policy.known - self.shown)
        if not unknown[:-1].any() and model.followed.all():
            v, q = (np.column_stack([values, np.zeros_like(values)]) for values in policy.tables)
            return v, q
        rewards = np.column_stack([model.by_state(self.shown * model.reward), unknown])
        v, later = model.chain(self.shown).values(rewards)
        return v, np.column_stack([model.backup(later[:, 0]), model.gamma * (model.moves @ later[:, 1])])

    @property
    def unknown(self) -> float:
        """The discounted probability that an episode of the target leaves what the log has shown."""
        return float(self.model.start @ self._known[0][:, 1])

    @np.errstate(invalid="ignore")
    def _around(self, value: Floats, known: Floats, margins: Floats, level: float) -> Interval:
        (earned, chance), outer = known.T, self.outer
        wide = (chance > UNSEEN_LIMIT) | self.bounds.given
        floor, ceiling = (np.where(wide, far, near) for far, near in zip(outer, self.observed, strict=True))
        # A value is a ratio with the rate of exits below it, so as in Fieller's interval it may run off.
        firmness = 1 - self.errors(level) * self.policy.duration_error
        margins = margins / firmness if firmness > 0 else np.full_like(margins, np.inf)
        low = np.minimum(value, earned + chance * floor) - margins[0]
        high = np.maximum(value, earned + chance * ceiling) + margins[1]
        return Interval(np.fmax(low, np.minimum(outer[0], value)), np.fmin(high, np.maximum(outer[1], value)))

    def errors(self, level: float) -> float:
        """The standard errors in a margin. A Markov statistic that is high, yet passes, adds its excess."""
        student = student_quantile(level, np.array(self.freedom))
        return float(student + max(0, self.markov.statistic - 2))

    def interval(self, variance: float, level: float) -> tuple[float, float]:
        """Of the value, whose `variance` over episodes is given. Each pair gets one surprise more."""
        surprises = self._surprises * self.policy.influence
        margins = self.errors(level) * np.sqrt(variance + (surprises**2).sum(axis=1)) + surprises.max(axis=1)
        value, known = np.array([self.policy.value]), self.model.start @ self._known[0]
        ends = np.concatenate(self._around(value, known[None], margins, level))
        # The earliest limit that the log allows would cut off the rest of the value, and of its error.
        with np.errstate(invalid="ignore"):
            cut = value - self.beyond @ self.policy.tables[0] + (1 - self.beyond.sum()) * (ends - value)
        cut = np.clip(cut, *self.outer)
        return float(np.fmin(ends[0], cut[0])), float(np.fmax(ends[1], cut[1]))

    def table_intervals(self, level: float) -> tuple[Interval, Interval]:
        """Of v and of q. Their variances come from solving the model with noise for rewards."""
        model, policy = self.model, self.policy
        draws = 32 if model.size <= DENSE_STATES else 8
        noise = np.random.default_rng(0).standard_normal((2, len(model.visits), draws))
        spread = np.sqrt(self.markov.squares + self._surprises.max(axis=0) ** 2) / model.visits
        own = spread[:, None] * noise[0]
        advantage = policy.kept * (policy.tables[1] - policy.tables[0][model.state]) / np.sqrt(model.visits)
        rewards = model.acting(policy.filled) @ (own + advantage[:, None] * noise[1])
        v, later = policy.chain.values(rewards, tolerance=1e-3)
        # With normal noise, Student's quantile allows exactly for the few draws.
        errors = student_quantile(level, np.array(min(draws, self.freedom)))
        states, pairs = (
            self._around(value, known, np.stack([errors * np.sqrt((shifts**2).mean(axis=1))] * 2), level)
            for value, known, shifts in zip(
                policy.tables, self._known, (v, own + model.gamma * (model.moves @ later)), strict=True
            )
        )
        return states, pairs
