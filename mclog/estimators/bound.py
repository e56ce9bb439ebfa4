"""`--interval bound`, which stands in for an estimator's own intervals."""

from typing import Self

import numpy as np

from mclog.estimators.base import Ends
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.stats.betting import GRID, histogram, lower_bound


class BettingBound:
    """An interval that holds at any sample size, if every return lies from `low` to `high`.

    It sums histograms of w (G − low) and w (high − G), as shares of the range: each target's, and then the
    logging policy's.
    """

    def __init__(self, targets: int, low: float, high: float) -> None:
        self.low, self.high, self.counts = low, high, np.zeros((targets + 1, 2, len(GRID)))

    def update(self, episodes: Episodes) -> None:
        share = np.clip((episodes.episode_returns - self.low) / (self.high - self.low), 0, 1)
        for policy, counts in enumerate(self.counts):
            weights = episodes.weights(policy).episode.floats() if policy < len(self.counts) - 1 else 1.0
            weights = np.minimum(weights, 1e300)
            counts += histogram(weights * share), histogram(weights * (1 - share))

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.counts += other.counts

    def interval(self, policy: int, level: float, minus: int | None = None) -> Ends:
        if minus is not None:
            (low, high), (least, most) = (self.interval(p, (1 + level) / 2) for p in (policy, minus))
            return low - most, high - least
        above, below = (min(lower_bound(counts, (1 - level) / 2), 1) for counts in self.counts[policy])
        first, second = self.low + above * (self.high - self.low), self.high - below * (self.high - self.low)
        # They cross only where one of them has failed.
        return min(first, second), max(first, second)
