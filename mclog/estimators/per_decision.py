"""Per-decision importance sampling (Sutton and Barto, §5.9): a reward has the ratios up to its own step."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from mclog.compiled import Floats
from mclog.estimators.base import BEHAVIOR, BuiltIn, Ends, Fit, ScoredLog
from mclog.estimators.importance_sampling import GroupedCells, GroupedReturns
from mclog.log.codes import Recoding
from mclog.log.episodes import Accumulator, Blank, Episodes
from mclog.stats.bootstrap import MOST_GROUPS, resampled_mean, resampled_normalised, resamples
from mclog.stats.intervals import doubt
from mclog.stats.moments import WeightedMoments, weighted
from mclog.stats.paired import Paired
from mclog.stats.paired_sums import PairedSums
from mclog.stats.steps import StepSums, normalised_total
from mclog.stats.weights import weigh

# The bootstrap keeps sums for each step of each group, so long episodes leave room for fewer groups.
_STEP_CELLS, _FEWEST_GROUPS = 1 << 18, 32


class PerDecisionSums:
    """Sums of start + Σₜ γᵗ wₜ termₜ, within so many random `groups` of episodes.

    Here the terms are the rewards, and the start is 0. `estimates` has the episodes' own, and `paired` what
    their intervals need.
    """

    def __init__(self, targets: int, groups: int = 1) -> None:
        self.steps = [StepSums(groups) for _ in range(targets)]
        self.starts, self.estimates = GroupedCells(targets, groups), GroupedCells(targets, groups)
        self.paired = PairedSums(targets, baseline=False)

    def regrouped(self, groups: int) -> Blank:
        """Makes empty sums of the same terms."""
        return partial(PerDecisionSums, len(self.steps), groups)

    def terms(self, episodes: Episodes, target: int) -> tuple[Floats, Floats]:
        """Each row's term, and each episode's start."""
        return episodes.reward, np.zeros(len(episodes))

    @np.errstate(all="ignore")
    def update(self, episodes: Episodes) -> None:
        groups, targets = episodes.groups(self.starts.groups), []
        for target, steps in enumerate(self.steps):
            weights, (terms, start) = episodes.weights(target), self.terms(episodes, target)
            estimates = start + weigh(terms, weights.ratios, episodes.offsets, episodes.gamma).per_decision
            steps.add(terms, weights.ratios, episodes.offsets, groups, episodes.sample_weight)
            self.starts.add(target, episodes, start)
            self.estimates.add(target, episodes, estimates)
            targets.append(weights.whole._replace(estimates=estimates))
        self.paired.add(episodes.logged, targets)

    def merge(self, other: Self, recoding: Recoding) -> None:
        for mine, theirs in zip(self.steps, other.steps, strict=True):
            mine.merge(theirs)
        self.starts.merge(other.starts, recoding)
        self.estimates.merge(other.estimates, recoding)
        self.paired.merge(other.paired)


@dataclass
class PerDecisionIS(Fit):
    """V = Σₜ γᵗ Σ wₜ Rₜ₊₁ / n, where wₜ is the product of the ratios up to and including step t.

    If `normalised`, V = Σₜ γᵗ (Σ wₜ Rₜ₊₁ / Σ wₜ). An ended episode stays in Σ wₜ with its last weight.

    The interval is that of the mean of the episodes' own estimates. Where the weights are heavy, and where it
    is the narrower, the default interval stands.
    """

    sums: PerDecisionSums
    log: ScoredLog
    normalised: bool = False

    @cached_property
    def steps(self) -> list[WeightedMoments]:
        return [steps.cells()[:, 0] for steps in self.sums.steps]

    def value(self, target: int) -> float:
        if not self.normalised:
            return float(weighted(self.sums.estimates[target])[0])
        start = float(weighted(self.sums.starts[target])[0])
        return start + normalised_total(self.steps[target], self.log.sample.gamma)

    @cached_property
    def paired(self) -> Paired:
        return self.log.paired.like(self.sums.paired)

    def interval(self, target: int, level: float, minus: int | None = None) -> Ends | None:
        if not all(self.trusted(policy) for policy in (target, minus) if policy not in (None, BEHAVIOR)):
            return None
        (low,), (high,) = self.paired.interval(target, level, minus)
        least, most = self.log.default_interval(target, level, minus)
        return (low, high) if high - low < most - least else None

    def trusted(self, target: int) -> bool:
        """Whether the log has seen enough of the weight for the episodes' estimates to show their spread."""
        return bool(doubt(self.log.paired.evidence(target), self.log.bounds).heavy[0] < 1)

    def resampled(self) -> dict[int, Floats]:
        log, sample = self.log, self.log.sample
        count = min(max(_STEP_CELLS // log.extremes.longest, _FEWEST_GROUPS), MOST_GROUPS)
        returns, sums = sample.reduce(partial(GroupedReturns, 1, count), self.sums.regrouped(count))
        draws, sizes = resamples(returns[BEHAVIOR]["visits"], sample.seed), returns[BEHAVIOR]["w"]

        def values(target: int) -> Floats:
            if not self.normalised:
                return resampled_mean(draws, sums.estimates[target], sizes)
            start = resampled_mean(draws, sums.starts[target], sizes)
            return start + resampled_normalised(draws, sums.steps[target].cells(), sample.gamma)

        behavior = resampled_mean(draws, returns[BEHAVIOR], sizes)
        return {BEHAVIOR: behavior} | {target: values(target) for target in log.targets}


def plain_and_weighted(
    name: str, accumulator: Callable[[int], Accumulator], fit: Callable[[Any, ScoredLog], PerDecisionIS]
) -> dict[str, BuiltIn]:
    """The estimators `name` and `weighted_name`. They share one fit, since it may cost a pass."""

    def form(normalised: bool, sums: Any, log: ScoredLog) -> Fit:
        if fit not in log.shared_fits:
            log.shared_fits[fit] = fit(sums, log)
        own = copy(log.shared_fits[fit])
        own.normalised = normalised
        return own

    forms = {name: False, f"weighted_{name}": True}
    return {each: BuiltIn(each, accumulator, partial(form, normalised)) for each, normalised in forms.items()}


PER_DECISION = plain_and_weighted("per_decision", PerDecisionSums, PerDecisionIS)
