"""`--interval bound`: an interval that holds at any sample size, given the range of returns."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mclog.analyses.scores import Ends
from mclog.analyses.tally import Sweep
from mclog.log.codes import Recoding
from mclog.stats.betting import GRID, histogram, lower_bound


class Stakes:
    """Histograms of w (G − LOW) and w (HIGH − G), as shares of the range. The logging policy's come last."""

    def __init__(self, targets: int, low: float, high: float) -> None:
        self.low, self.high, self.counts = low, high, np.zeros((targets + 1, 2, len(GRID)))

    def add(self, sweep: Sweep) -> None:
        share = np.clip((sweep.episode_returns - self.low) / (self.high - self.low), 0, 1)
        for policy, counts in enumerate(self.counts):
            weights = sweep.of(policy).episode_weights.floats() if policy < len(self.counts) - 1 else 1.0
            weights = np.minimum(weights, 1e300)
            counts += histogram(weights * share), histogram(weights * (1 - share))

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.counts += other.counts


@dataclass(frozen=True)
class Guarantee:
    stakes: Stakes

    def ends(self, policy: int, level: float) -> Ends:
        low, high = self.stakes.low, self.stakes.high
        above, below = (min(lower_bound(counts, (1 - level) / 2), 1) for counts in self.stakes.counts[policy])
        first, second = low + above * (high - low), high - below * (high - low)
        # They cross only where one of them has failed.
        return min(first, second), max(first, second)

    def paired_ends(self, first: int, second: int, level: float) -> Ends:
        (low, high), (least, most) = (self.ends(policy, (1 + level) / 2) for policy in (first, second))
        return low - most, high - least
