"""Quantiles and CVaR of the return, under each target and the logging policy."""

from collections.abc import Iterator, Sequence
from typing import Self

from mclog.estimators.base import BEHAVIOR, ScoredLog
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.results.values import Note, Risk, finite
from mclog.stats.histogram import Histogram, on_one_scale
from mclog.stats.moments import UNWEIGHTED, effective_size
from mclog.stats.weights import times

# A tail with fewer effective episodes than this is mostly chance.
FEW_IN_TAIL = 10
MOST_BINS = 1 << 16


class ReturnDistributions:
    """F(g) = Σ ρ₀ [G₀ ≤ g] / Σ ρ₀ for each policy, and what is asked of it."""

    def __init__(self, targets: int, quantiles: Sequence[float], cvar: Sequence[float]) -> None:
        self.targets, self.quantiles, self.cvar = targets, quantiles, cvar
        self.histograms = [Histogram(MOST_BINS) for _ in range(targets + 1)]

    def update(self, episodes: Episodes) -> None:
        for target in range(self.targets):
            _, weights, scale = on_one_scale(times(episodes.weights(target).episode, episodes.sample_weight))
            self.histograms[target].add(episodes.episode_returns, weights, scale)
        self.histograms[BEHAVIOR].add(
            episodes.episode_returns, times(UNWEIGHTED, episodes.sample_weight).mantissa
        )

    def merge(self, other: Self, recoding: Recoding) -> None:
        for mine, theirs in zip(self.histograms, other.histograms, strict=True):
            mine.merge(theirs)

    def risk(self, policy: int) -> Risk:
        distribution = self.histograms[policy].bins()
        return Risk(
            quantiles={p: finite(distribution.quantile(p)) for p in self.quantiles} or None,
            cvar={p: finite(distribution.cvar(p)) for p in self.cvar} or None,
        )

    def notes(self, log: ScoredLog) -> Iterator[Note]:
        tail = min([*self.cvar, *self.quantiles, *(1 - p for p in self.quantiles)])
        for policy, name in [(BEHAVIOR, "the logging policy"), *enumerate(log.names)]:
            if 0 < (size := tail * effective_size(log.moments[policy])[0]) < FEW_IN_TAIL:
                yield Note(
                    "thin_tail",
                    f"For {name}, a tail of {100 * tail:.3g}% rests on only {size:.2g} effective episodes.",
                )
