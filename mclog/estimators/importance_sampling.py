"""Ordinary and weighted importance sampling (Sutton and Barto, §5.5), and the default interval."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, Self

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints
from mclog.estimators.base import BEHAVIOR, Ends, Fit, ScoredLog
from mclog.estimators.value_tables import ValueTables
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.stats.bootstrap import MOST_GROUPS, resampled_mean, resampled_normalised, resamples
from mclog.stats.growth import grown
from mclog.stats.intervals import Interval, difference_interval, value_interval
from mclog.stats.moments import (
    UNWEIGHTED,
    WeightedMoments,
    add_samples,
    empty_cells,
    merged,
    ordinary,
    weighted,
)
from mclog.stats.return_bounds import RewardExtremes
from mclog.stats.weights import Scaled, scaled, weight_gaps


class ReturnMoments:
    """The moments of (ρ₀, G₀) under each policy's number, and of (ρ₀ − ρ₀′, G₀) under each pair of numbers.

    Each has a cell for every group of episodes.
    """

    def __init__(self, targets: int, *, paired: bool = True) -> None:
        policies = range(BEHAVIOR, targets)
        pairs = [(a, b) for b, a in combinations(policies, 2)] if paired else []
        self.cells: dict[Any, WeightedMoments] = {key: empty_cells(1) for key in (*policies, *pairs)}

    def add(self, returns: Floats, weights: list[Scaled], groups: Ints | None = None, count: int = 1) -> None:
        weights = [*weights, scaled(np.ones(1))]
        for key, cells in self.cells.items():
            if isinstance(key, tuple):
                weight = weight_gaps(weights[key[0]], weights[key[1]])
            else:
                weight = UNWEIGHTED if key == BEHAVIOR else weights[key]
            self.cells[key] = cells = grown(cells, count)
            add_samples(cells, groups, returns, weight)

    def merge(self, other: Self, groups: Ints) -> None:
        self.cells = {key: merged(cells, groups, other.cells[key]) for key, cells in self.cells.items()}


class ReturnSums:
    """What every evaluation sums. `per_decision` is Σ Σₜ γᵗ wₜ Rₜ₊₁, which the weight loop gives for free."""

    def __init__(self, targets: int) -> None:
        self.moments, self.extremes = ReturnMoments(targets), RewardExtremes()
        self.per_decision = np.zeros(targets)

    @np.errstate(all="ignore")
    def update(self, episodes: Episodes) -> None:
        self.extremes.add(episodes.reward, episodes.offsets, episodes.batch.flagged("truncated"))
        weights = []
        for target in range(len(self.per_decision)):
            weights.append(episodes.weights(target).episode)
            self.per_decision[target] += episodes.weights(target).products.per_decision.sum()
        self.moments.add(episodes.episode_returns, weights)

    @np.errstate(all="ignore")
    def merge(self, other: Self, recoding: Recoding | None = None) -> None:
        self.moments.merge(other.moments, np.zeros(1, np.int64))
        self.extremes.merge(other.extremes)
        self.per_decision += other.per_decision


class GroupedReturns:
    """The same moments within random groups of episodes, which the bootstrap resamples."""

    def __init__(self, targets: int, groups: int) -> None:
        self.targets, self.groups, self.moments = targets, groups, ReturnMoments(targets, paired=False)

    def update(self, episodes: Episodes) -> None:
        weights = [episodes.weights(target).episode for target in range(self.targets)]
        self.moments.add(episodes.episode_returns, weights, episodes.groups(self.groups), self.groups)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.moments.merge(other.moments, np.arange(self.groups))

    def __getitem__(self, policy: int) -> WeightedMoments:
        return self.moments.cells[policy][: self.groups]


def default_intervals(
    moments: Mapping[Any, WeightedMoments],
    log: ScoredLog,
    policy: int,
    level: float,
    minus: int | None = None,
) -> Interval:
    """For each cell, the interval of a policy's value, or of that less the value of `minus`."""
    if minus is None:
        low, high = value_interval(moments[policy], log.bounds, level, off_policy=policy != BEHAVIOR)
    else:
        cells = moments[policy, minus], moments[policy], moments[minus]
        low, high = difference_interval(*cells, log.bounds, level)
    unknown = np.nan if log.refuted & {policy, minus} else 0.0
    return Interval(low + unknown, high + unknown)


def default_interval(log: ScoredLog, policy: int, level: float, minus: int | None = None) -> Ends:
    """The interval that assumes nothing but true probabilities."""
    low, high = default_intervals(log.moments, log, policy, level, minus)
    return float(low[0]), float(high[0])


@dataclass
class WeightedFit(Fit):
    log: ScoredLog

    def value(self, target: int) -> float:
        return float(weighted(self.log.moments[target])[0])

    def tables(self, weighted: ValueTables) -> ValueTables:
        return weighted

    def resampled(self) -> dict[int, Floats]:
        log = self.log
        (groups,) = log.sample.reduce(partial(GroupedReturns, len(log.targets), MOST_GROUPS))
        draws = resamples(groups[BEHAVIOR]["visits"], log.sample.seed)
        values = {target: self._resampled(draws, groups[target]) for target in log.targets}
        return values | {BEHAVIOR: resampled_mean(draws, groups[BEHAVIOR])}

    def _resampled(self, draws: Floats, cells: WeightedMoments) -> Floats:
        return resampled_normalised(draws, cells[None], 1.0)


class OrdinaryFit(WeightedFit):
    def value(self, target: int) -> float:
        return float(ordinary(self.log.moments[target])[0])

    def tables(self, weighted: ValueTables) -> ValueTables:
        value = pl.col("ordinary")
        columns = [
            value.alias("value"),
            pl.when(value < pl.col("ci_low")).then(value).otherwise("ci_low").alias("ci_low"),
            pl.when(value > pl.col("ci_high")).then(value).otherwise("ci_high").alias("ci_high"),
        ]
        return weighted.with_columns(columns, columns)

    def _resampled(self, draws: Floats, cells: WeightedMoments) -> Floats:
        return resampled_mean(draws, cells)


class WeightedIS:
    """V = Σ ρ₀ G₀ / Σ ρ₀, the textbook's equation 5.6."""

    name, accumulator = "weighted", ReturnSums

    def fit(self, sums: ReturnSums, log: ScoredLog) -> Fit:
        return WeightedFit(log)


class OrdinaryIS:
    """V = Σ ρ₀ G₀ / n, the textbook's equation 5.5."""

    name, accumulator = "ordinary", ReturnSums

    def fit(self, sums: ReturnSums, log: ScoredLog) -> Fit:
        return OrdinaryFit(log)
