"""Ordinary and weighted importance sampling (Sutton and Barto, §5.5), and the default, `auto`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Floats
from mclog.estimators.base import BEHAVIOR, BuiltIn, Fit, ScoredLog, sample_weights
from mclog.estimators.value_tables import ValueTables
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.results.values import Note
from mclog.stats.bootstrap import MOST_GROUPS, resampled_mean, resampled_normalised, resamples
from mclog.stats.moments import (
    UNWEIGHTED,
    WeightedMoments,
    add_samples,
    empty_cells,
    merge_cells,
    ordinary,
    weighted,
)
from mclog.stats.paired import Paired, Support, repeating_units
from mclog.stats.paired_sums import PairedSums
from mclog.stats.return_bounds import ReturnTails, RewardExtremes
from mclog.stats.weights import Scaled, times


class ReturnSums:
    """What every evaluation sums. `per_decision` is Σ Σₜ γᵗ wₜ Rₜ₊₁, which the weight loop gives for free.

    Two sums are of weight that no row carries, which may earn any return. `forced` is each target's mass on
    other actions where the logging policy had no choice, and `clipped` is what --clip takes off its ratios.
    """

    def __init__(self, targets: int) -> None:
        self.paired, self.extremes, self.tails = PairedSums(targets), RewardExtremes(), ReturnTails()
        self.per_decision, self.forced, self.clipped = np.zeros((3, targets))

    @np.errstate(all="ignore")
    def update(self, episodes: Episodes) -> None:
        self.extremes.add(episodes.reward, episodes.offsets, episodes.batch.flagged("truncated"))
        self.tails.add(episodes.episode_returns)
        mass, targets = episodes.sample_weight, []
        for target in range(len(self.per_decision)):
            weights, rows = episodes.weights(target), episodes.forced_rows
            counts = 1 if mass is None else mass[episodes.batch.episode_of(rows)]
            self.forced[target] += (counts * np.maximum(1 - weights.ratios.take(rows).floats(), 0)).sum()
            if cap := episodes.batch.layout.reading.get("clip"):
                excess = (weights.uncapped.floats() - cap).clip(0, 1e100)
                self.clipped[target] += sample_weights(episodes).repeat(episodes.batch.lengths) @ excess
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
        self.clipped += other.clipped

    def per_step(self, weight: Floats) -> Floats:
        """`forced` or `clipped`, as a share of each target's weight at one step."""
        return np.minimum(weight / self.paired.totals[0, 1], 1)

    def fit(
        self, gamma: float, return_range: tuple[float, float] | None, unlogged: list[float]
    ) -> tuple[Paired, int | None]:
        """The default estimates, and about how many units there are if some have several episodes.

        `unlogged` has each target's chance, at a step, of an action that was never logged in its state.
        """
        units, bounds = repeating_units(self.paired), self.extremes.bounds(gamma, return_range)
        bounds = bounds.with_tails(self.tails, self.paired.spread(), self.extremes.longest == 1)
        if units and not bounds.given:
            bounds = bounds._replace(episodes=min(bounds.episodes, units))
        hazards = np.maximum(unlogged + self.per_step(self.clipped), self.per_step(self.forced))
        return Paired(self.paired, bounds, hazards.tolist(), by_unit=units is not None), units

    def notes(self, log: ScoredLog) -> Iterator[Note]:
        cap = log.sample.view.log.reading.get("clip")
        for name, share in zip(log.names, self.per_step(self.clipped), strict=True):
            if share:
                removed = f"--clip {cap:g} removes {share:.1%} of the weight of {name} at a step"
                yield Note("clipped", f"{removed}. The interval counts it as unseen.")


class GroupedCells:
    """Rows of cells, each with a cell for every random group of units. The bootstrap resamples the groups."""

    def __init__(self, rows: int, groups: int) -> None:
        self.groups, self.cells = groups, empty_cells(rows * groups).reshape(rows, groups)

    def add(self, row: int, episodes: Episodes, values: Floats, weights: Scaled = UNWEIGHTED) -> None:
        groups = episodes.groups(self.groups) if self.groups > 1 else None
        add_samples(self.cells[row], groups, values, times(weights, episodes.sample_weight))

    def merge(self, other: Self, recoding: Recoding) -> None:
        merge_cells(self.cells.ravel(), np.arange(self.cells.size), other.cells.ravel())

    def __getitem__(self, row: int) -> WeightedMoments:
        return self.cells[row]


class GroupedReturns(GroupedCells):
    """Of (ρ₀, G₀), with a row for each target and the last for the logging policy."""

    def update(self, episodes: Episodes) -> None:
        self.add(BEHAVIOR, episodes, episodes.episode_returns)
        for target in range(len(self.cells) - 1):
            self.add(target, episodes, episodes.episode_returns, episodes.weights(target).episode)


class GroupedPairs:
    """The default's sums within the same groups."""

    def __init__(self, targets: int) -> None:
        self.sums = PairedSums(targets, unit_groups=MOST_GROUPS)

    def update(self, episodes: Episodes) -> None:
        targets = [episodes.weights(target).whole for target in range(self.sums.targets)]
        self.sums.add(episodes.logged._replace(groups=episodes.groups(MOST_GROUPS)), targets)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.sums.merge(other.sums)


@dataclass
class WeightedIS(Fit):
    """V = Σ ρ₀ G₀ / Σ ρ₀, the textbook's equation 5.6."""

    sums: ReturnSums
    log: ScoredLog

    def value(self, target: int) -> float:
        return float(weighted(self.log.moments[target])[0])

    def support(self, target: int) -> Support | None:
        return Support.of(self.log.moments[target])

    def tables(self, weighted: ValueTables) -> ValueTables:
        return weighted

    def resampled(self) -> dict[int, Floats]:
        log = self.log
        (groups,) = log.sample.reduce(partial(GroupedReturns, len(log.targets) + 1, MOST_GROUPS))
        logged = groups[BEHAVIOR]
        draws = resamples(logged["visits"], log.sample.seed)
        values = {target: self._resampled(draws, groups[target], logged) for target in log.targets}
        return values | {BEHAVIOR: resampled_mean(draws, logged, logged["w"])}

    def _resampled(self, draws: Floats, cells: WeightedMoments, logged: WeightedMoments) -> Floats:
        return resampled_normalised(draws, cells[None], 1.0)


class OrdinaryIS(WeightedIS):
    """V = Σ ρ₀ G₀ / n, the textbook's equation 5.5."""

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


class PerDecisionBaseline(WeightedIS):
    """V = Ḡ + Σ Σₜ (wₜ − wₜ₋₁)(Gₜ − cₜ) / Σ W, as `mclog.stats.paired_sums` sets out."""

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


def default_fit(sums: ReturnSums, log: ScoredLog) -> Fit:
    """`per_decision_baseline`, or `weighted` where all reward comes at the end, or episodes are very few."""
    name = "per_decision_baseline" if log.paired.baseline_helps()[0] else "weighted"
    fit = IMPORTANCE_SAMPLING[name].fit(sums, log)
    fit.chosen = name
    return fit


IMPORTANCE_SAMPLING = {
    "auto": BuiltIn("auto", ReturnSums, default_fit),
    "weighted": BuiltIn("weighted", ReturnSums, WeightedIS),
    "ordinary": BuiltIn("ordinary", ReturnSums, OrdinaryIS),
    "per_decision_baseline": BuiltIn("per_decision_baseline", ReturnSums, PerDecisionBaseline),
}
