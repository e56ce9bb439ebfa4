"""Per-decision importance sampling (Sutton and Barto, §5.9): a reward has the ratios up to its own step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from mclog.compiled import Floats, Ints
from mclog.estimators.base import BEHAVIOR, Ends, Fit, ScoredLog
from mclog.estimators.importance_sampling import GroupedReturns, default_interval
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.stats.bootstrap import MOST_GROUPS, resampled_mean, resampled_normalised, resamples
from mclog.stats.intervals import doubt
from mclog.stats.moments import UNWEIGHTED, WeightedMoments, add_samples, empty_cells, merged, weighted
from mclog.stats.paired import Paired, PairedSums
from mclog.stats.steps import StepSums, normalised_total
from mclog.stats.weights import times, weigh

# The bootstrap keeps sums for each step of each group, so long episodes leave room for fewer groups.
_STEP_CELLS, _FEWEST_GROUPS = 1 << 18, 32


class PerDecisionSums:
    """Sums of start + Σₜ γᵗ wₜ termₜ, within so many random `groups` of episodes.

    Here the terms are the rewards, and the start is 0. `cells` has the episodes' own estimates under a
    target's number. `paired` has what their intervals need.
    """

    def __init__(self, targets: int, groups: int = 1) -> None:
        self.groups, self.steps = groups, [StepSums(groups) for _ in range(targets)]
        keys = (*range(targets), *(("start", target) for target in range(targets)))
        self.cells: dict[object, WeightedMoments] = {key: empty_cells(groups) for key in keys}
        self.paired = PairedSums(targets, baseline=False)

    def terms(self, episodes: Episodes, target: int, groups: Ints) -> tuple[Floats, Floats]:
        """Each row's term, and each episode's start."""
        return episodes.reward, np.zeros(len(episodes))

    @np.errstate(all="ignore")
    def update(self, episodes: Episodes) -> None:
        groups, mass, targets = episodes.groups(self.groups), episodes.sample_weight, []
        for target, steps in enumerate(self.steps):
            weights, (terms, start) = episodes.weights(target), self.terms(episodes, target, groups)
            estimates = start + weigh(terms, weights.ratios, episodes.offsets, episodes.gamma).per_decision
            steps.add(terms, weights.ratios, episodes.offsets, groups, mass)
            add_samples(self.cells["start", target], groups, start, times(UNWEIGHTED, mass))
            add_samples(self.cells[target], groups, estimates, times(UNWEIGHTED, mass))
            targets.append(weights.whole._replace(estimates=estimates))
        self.paired.add(episodes.logged, targets)

    def merge(self, other: Self, recoding: Recoding) -> None:
        for mine, theirs in zip(self.steps, other.steps, strict=True):
            mine.merge(theirs)
        groups = np.arange(self.groups)
        self.paired.merge(other.paired)
        self.cells = {key: merged(cells, groups, other.cells[key]) for key, cells in self.cells.items()}


@dataclass
class PerDecisionFit(Fit):
    """With `normalised`, each step's weights are divided by their sum. `blank` makes sums of the same kind.

    The interval is that of the mean of the episodes' own estimates. Where the weights are heavy, and where it
    is the narrower, the default interval stands.
    """

    sums: PerDecisionSums
    log: ScoredLog
    normalised: bool
    blank: Callable[[int, int], PerDecisionSums] = PerDecisionSums

    @cached_property
    def steps(self) -> list[WeightedMoments]:
        return [steps.cells()[:, 0] for steps in self.sums.steps]

    def value(self, target: int) -> float:
        if not self.normalised:
            return float(weighted(self.sums.cells[target])[0])
        start = float(weighted(self.sums.cells["start", target])[0])
        return start + normalised_total(self.steps[target], self.log.sample.gamma)

    @cached_property
    def paired(self) -> Paired:
        return self.log.paired.like(self.sums.paired)

    def interval(self, target: int, level: float, minus: int | None = None) -> Ends | None:
        if not all(self.trusted(policy) for policy in (target, minus) if policy not in (None, BEHAVIOR)):
            return None
        (low,), (high,) = self.paired.interval(target, level, minus)
        least, most = default_interval(self.log, target, level, minus)
        return (low, high) if high - low < most - least else None

    def trusted(self, target: int) -> bool:
        """Whether the log has seen enough of the weight for the episodes' estimates to show their spread."""
        return bool(doubt(self.log.paired.evidence(target), self.log.bounds).heavy[0] < 1)

    def resampled(self) -> dict[int, Floats]:
        log, sample = self.log, self.log.sample
        count = min(max(_STEP_CELLS // log.extremes.longest, _FEWEST_GROUPS), MOST_GROUPS)
        returns, sums = sample.reduce(
            partial(GroupedReturns, 0, count), partial(self.blank, len(log.targets), count)
        )
        draws, sizes = resamples(returns[BEHAVIOR]["visits"], sample.seed), returns[BEHAVIOR]["w"]

        def values(target: int) -> Floats:
            if not self.normalised:
                return resampled_mean(draws, sums.cells[target], sizes)
            start = resampled_mean(draws, sums.cells["start", target], sizes)
            return start + resampled_normalised(draws, sums.steps[target].cells(), sample.gamma)

        behavior = resampled_mean(draws, returns[BEHAVIOR], sizes)
        return {BEHAVIOR: behavior} | {target: values(target) for target in log.targets}


class PerDecisionIS:
    """V = Σₜ γᵗ Σ wₜ Rₜ₊₁ / n, where wₜ is the product of the ratios up to and including step t."""

    name, accumulator = "per_decision", PerDecisionSums

    def fit(self, sums: PerDecisionSums, log: ScoredLog) -> Fit:
        return PerDecisionFit(sums, log, normalised=False)


class WeightedPerDecisionIS:
    """V = Σₜ γᵗ (Σ wₜ Rₜ₊₁ / Σ wₜ). An episode that has ended stays in Σ wₜ with its last weight."""

    name, accumulator = "weighted_per_decision", PerDecisionSums

    def fit(self, sums: PerDecisionSums, log: ScoredLog) -> Fit:
        return PerDecisionFit(sums, log, normalised=True)
