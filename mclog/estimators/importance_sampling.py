"""Ordinary and weighted importance sampling (Sutton and Barto, §5.5), and the default, `auto`."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Floats
from mclog.estimators.base import BEHAVIOR, Ends, Fit, ScoredLog
from mclog.estimators.value_tables import ValueTables
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.stats.bootstrap import MOST_GROUPS, resampled_mean, resampled_normalised, resamples
from mclog.stats.moments import (
    UNWEIGHTED,
    WeightedMoments,
    add_samples,
    empty_cells,
    merged,
    ordinary,
    weighted,
)
from mclog.stats.paired import Paired, PairedSums, Support, repeating_units
from mclog.stats.return_bounds import ReturnTails, RewardExtremes
from mclog.stats.weights import times


class ReturnSums:
    """What every evaluation sums. `per_decision` is Σ Σₜ γᵗ wₜ Rₜ₊₁, which the weight loop gives for free.

    `forced` is each target's mass on other actions, in the rows where the logging policy had no choice.
    """

    def __init__(self, targets: int) -> None:
        self.paired, self.extremes, self.tails = PairedSums(targets), RewardExtremes(), ReturnTails()
        self.per_decision, self.forced = np.zeros(targets), np.zeros(targets)

    @np.errstate(all="ignore")
    def update(self, episodes: Episodes) -> None:
        self.extremes.add(episodes.reward, episodes.offsets, episodes.batch.flagged("truncated"))
        self.tails.add(episodes.episode_returns)
        mass, targets = episodes.sample_weight, []
        for target in range(len(self.per_decision)):
            weights, rows = episodes.weights(target), episodes.forced_rows
            counts = 1 if mass is None else mass[episodes.batch.episode_of(rows)]
            self.forced[target] += (counts * np.maximum(1 - weights.ratios.take(rows).floats(), 0)).sum()
            targets.append(weights.whole)
        self.per_decision += [(t.estimates if mass is None else t.estimates * mass).sum() for t in targets]
        self.paired.add(episodes.logged, targets)

    @np.errstate(all="ignore")
    def merge(self, other: Self, recoding: Recoding | None = None) -> None:
        self.paired.merge(other.paired)
        self.extremes.merge(other.extremes)
        self.tails.merge(other.tails)
        self.per_decision += other.per_decision
        self.forced += other.forced

    def fit(
        self, gamma: float, return_range: tuple[float, float] | None, hazards: list[float]
    ) -> tuple[Paired, int | None]:
        """The default estimates, and about how many units there are if some have several episodes."""
        units, bounds = repeating_units(self.paired), self.extremes.bounds(gamma, return_range)
        bounds = bounds.with_tails(self.tails, self.paired.spread(), self.extremes.longest == 1)
        bounds = (
            bounds._replace(episodes=min(bounds.episodes, units or np.inf)) if not bounds.given else bounds
        )
        hazards = np.maximum(hazards, self.forced / self.paired.totals[0, 1]).tolist()
        return Paired(self.paired, bounds, hazards, by_unit=units is not None), units


class GroupedReturns:
    """Each policy's cells of (ρ₀, G₀) within random groups of units, which the bootstrap resamples."""

    def __init__(self, targets: int, groups: int) -> None:
        self.groups, self.cells = groups, {policy: empty_cells(groups) for policy in range(BEHAVIOR, targets)}

    def update(self, episodes: Episodes) -> None:
        groups = episodes.groups(self.groups)
        for policy, cells in self.cells.items():
            weights = UNWEIGHTED if policy == BEHAVIOR else episodes.weights(policy).episode
            add_samples(cells, groups, episodes.episode_returns, times(weights, episodes.sample_weight))

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.cells = {
            p: merged(cells, np.arange(self.groups), other.cells[p]) for p, cells in self.cells.items()
        }

    def __getitem__(self, policy: int) -> WeightedMoments:
        return self.cells[policy]


class GroupedPairs:
    """The default's sums within the same groups."""

    def __init__(self, targets: int) -> None:
        self.sums = PairedSums(targets, unit_groups=MOST_GROUPS)

    def update(self, episodes: Episodes) -> None:
        targets = [episodes.weights(target).whole for target in range(self.sums.targets)]
        self.sums.add(episodes.logged._replace(groups=episodes.groups(MOST_GROUPS)), targets)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.sums.merge(other.sums)


def default_interval(log: ScoredLog, policy: int, level: float, minus: int | None = None) -> Ends:
    """The interval that assumes nothing but true probabilities."""
    if log.refuted & {policy, minus}:
        return np.nan, np.nan
    low, high = log.paired.interval(policy, level, minus)
    return float(low[0]), float(high[0])


@dataclass
class WeightedFit(Fit):
    log: ScoredLog

    def value(self, target: int) -> float:
        return float(weighted(self.log.moments[target])[0])

    def support(self, target: int) -> Support | None:
        return Support.of(self.log.moments[target])

    def tables(self, weighted: ValueTables) -> ValueTables:
        return weighted

    def resampled(self) -> dict[int, Floats]:
        log = self.log
        (groups,) = log.sample.reduce(partial(GroupedReturns, len(log.targets), MOST_GROUPS))
        logged = groups[BEHAVIOR]
        draws = resamples(logged["visits"], log.sample.seed)
        values = {target: self._resampled(draws, groups[target], logged) for target in log.targets}
        return values | {BEHAVIOR: resampled_mean(draws, logged, logged["w"])}

    def _resampled(self, draws: Floats, cells: WeightedMoments, logged: WeightedMoments) -> Floats:
        return resampled_normalised(draws, cells[None], 1.0)


class BaselineFit(WeightedFit):
    def value(self, target: int) -> float:
        return float(self.log.paired.value(target)[0])

    def support(self, target: int) -> None:
        return None

    def resampled(self) -> dict[int, Floats]:
        log = self.log
        (groups,) = log.sample.reduce(partial(GroupedPairs, len(log.targets)))
        paired = Paired(groups.sums, log.bounds, log.paired.hazards, by_unit=True)
        draws = resamples(groups.sums.group_sizes(), log.sample.seed)
        return {policy: paired.resampled(draws, policy) for policy in (BEHAVIOR, *log.targets)}


class OrdinaryFit(WeightedFit):
    def value(self, target: int) -> float:
        return float(ordinary(self.log.moments[target])[0])

    def tables(self, weighted: ValueTables) -> ValueTables:
        # Where episodes are cut off, `value` has been moved from `weighted` to that of the uncut task.
        value = pl.col("ordinary") + (pl.col("value") - pl.col("weighted")).fill_null(0)
        columns = [
            value.alias("value"),
            pl.when(value < pl.col("ci_low")).then(value).otherwise("ci_low").alias("ci_low"),
            pl.when(value > pl.col("ci_high")).then(value).otherwise("ci_high").alias("ci_high"),
        ]
        return weighted.with_columns(columns, columns)

    def _resampled(self, draws: Floats, cells: WeightedMoments, logged: WeightedMoments) -> Floats:
        return resampled_mean(draws, cells, logged["w"])


class PerDecisionBaseline:
    """V = Ḡ + Σ Σₜ (wₜ − wₜ₋₁)(Gₜ − cₜ) / Σ W, as `mclog.stats.paired` sets out."""

    name, accumulator = "per_decision_baseline", ReturnSums

    def fit(self, sums: ReturnSums, log: ScoredLog) -> Fit:
        return BaselineFit(log)


class Auto:
    """`per_decision_baseline`, or `weighted` where all reward comes at the end, or episodes are very few."""

    name, accumulator = "auto", ReturnSums

    def fit(self, sums: ReturnSums, log: ScoredLog) -> Fit:
        estimator = PerDecisionBaseline() if log.paired.baseline_helps()[0] else WeightedIS()
        fit = estimator.fit(sums, log)
        fit.chosen = estimator.name
        return fit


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
