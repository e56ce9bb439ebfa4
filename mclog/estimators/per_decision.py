"""Per-decision importance sampling (Sutton and Barto, §5.9): a reward has the ratios up to its own step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import Self

import numpy as np

from mclog.compiled import Floats, Ints
from mclog.estimators.base import BEHAVIOR, Ends, Fit, ScoredLog
from mclog.estimators.importance_sampling import GroupedReturns, default_interval
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.stats.bootstrap import MOST_GROUPS, resampled_mean, resampled_normalised, resamples
from mclog.stats.intervals import UNSEEN_LIMIT, unseen_weight, value_interval
from mclog.stats.moments import (
    WeightedMoments,
    add_samples,
    effective_size,
    empty_cells,
    mean_return,
    mean_weight,
    merged,
)
from mclog.stats.return_bounds import UNBOUNDED
from mclog.stats.steps import StepSums, discounts, normalised_total
from mclog.stats.weights import weigh

# The bootstrap keeps sums for each step of each group, so long episodes leave room for fewer groups.
_STEP_CELLS, _FEWEST_GROUPS = 1 << 18, 32


class PerDecisionSums:
    """Sums of start + Σₜ γᵗ wₜ termₜ, within so many random `groups` of episodes.

    Here the terms are the rewards, and the start is 0. `cells` has the episodes' own estimates under a
    target's number, and their differences under a pair of numbers.
    """

    def __init__(self, targets: int, groups: int = 1) -> None:
        self.groups, self.steps = groups, [StepSums(groups) for _ in range(targets)]
        self.pairs = [(a, b) for b, a in combinations(range(BEHAVIOR, targets), 2)] if groups == 1 else []
        keys = (*range(targets), *self.pairs, *(("start", target) for target in range(targets)))
        self.cells: dict[object, WeightedMoments] = {key: empty_cells(groups) for key in keys}

    def terms(self, episodes: Episodes, target: int, groups: Ints) -> tuple[Floats, Floats]:
        """Each row's term, and each episode's start."""
        return episodes.reward, np.zeros(len(episodes))

    @np.errstate(all="ignore")
    def update(self, episodes: Episodes) -> None:
        groups, estimates = episodes.groups(self.groups), []
        for target, steps in enumerate(self.steps):
            ratios, (terms, start) = episodes.weights(target).ratios, self.terms(episodes, target, groups)
            estimates.append(start + weigh(terms, ratios, episodes.offsets, episodes.gamma).per_decision)
            steps.add(terms, ratios, episodes.offsets, groups)
            add_samples(self.cells["start", target], groups, start)
            add_samples(self.cells[target], groups, estimates[target])
        estimates.append(episodes.episode_returns)
        for first, second in self.pairs:
            add_samples(self.cells[first, second], groups, estimates[first] - estimates[second])

    def merge(self, other: Self, recoding: Recoding) -> None:
        for mine, theirs in zip(self.steps, other.steps, strict=True):
            mine.merge(theirs)
        groups = np.arange(self.groups)
        self.cells = {key: merged(cells, groups, other.cells[key]) for key, cells in self.cells.items()}


@dataclass
class PerDecisionFit(Fit):
    """With `normalised`, each step's weights are divided by their sum. `blank` makes sums of the same kind.

    Episodes' estimates are independent, so where the log has seen nearly all the weight their mean has the
    interval of any mean. Elsewhere, and where it is the narrower, the default interval stands.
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
            return float(mean_return(self.sums.cells[target])[0])
        start = float(mean_return(self.sums.cells["start", target])[0])
        return start + normalised_total(self.steps[target], self.log.sample.gamma)

    def interval(self, target: int, level: float, minus: int | None = None) -> Ends | None:
        slack = self.slack(target) + (0 if minus is None else self.slack(minus)[::-1])
        cells = self.sums.cells[target if minus is None else (target, minus)]
        (low,), (high,) = value_interval(cells, UNBOUNDED, level, off_policy=False)
        low, high = low - slack[0], high + slack[1]
        least, most = default_interval(self.log, target, level, minus)
        if not high - low < most - least:
            return None
        bounds = self.log.bounds if minus is None else UNBOUNDED
        return max(low, bounds.low), min(high, bounds.high)

    @np.errstate(all="ignore")
    def slack(self, policy: int) -> Floats:
        """How far down and up the weight that the log lacks could move the value. NaN if it lacks much."""
        if policy == BEHAVIOR:
            return np.zeros(2)
        powers = discounts(self.log.sample.gamma, len(self.steps[policy]))
        steps, bounds = self.steps[policy][: len(powers)], self.log.bounds
        # Undiscounted, any reward may come at the end, when the weights are at their worst.
        shares = np.append(-np.diff(powers), powers[-1])
        unseen, size = shares @ np.fmin(unseen_weight(steps), 1), shares @ effective_size(steps)
        if not (unseen <= UNSEEN_LIMIT and size >= 30):
            return np.full(2, np.nan)
        cell, value = self.log.moments[BEHAVIOR][0], mean_return(self.sums.cells[policy])[0]
        lacking = shares @ np.maximum(1 - mean_weight(steps), 0) + 3 * bounds.given / cell["visits"]
        low, high = (bounds.low, bounds.high) if bounds.given else (cell["low"], cell["high"])
        return lacking * np.maximum([value - low, high - value], 0)

    def resampled(self) -> dict[int, Floats]:
        log, sample = self.log, self.log.sample
        count = min(max(_STEP_CELLS // log.extremes.longest, _FEWEST_GROUPS), MOST_GROUPS)
        returns, sums = sample.reduce(
            partial(GroupedReturns, 0, count), partial(self.blank, len(log.targets), count)
        )
        draws = resamples(returns[BEHAVIOR]["visits"], sample.seed)

        def values(target: int) -> Floats:
            if not self.normalised:
                return resampled_mean(draws, sums.cells[target])
            start = resampled_mean(draws, sums.cells["start", target])
            return start + resampled_normalised(draws, sums.steps[target].cells(), sample.gamma)

        behavior = resampled_mean(draws, returns[BEHAVIOR])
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
