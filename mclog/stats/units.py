"""Errors by unit, for logs in which one user, or other unit, has many episodes.

Units are dealt into a fixed number of groups. Groups of independent units are independent too, so sums by
group give honest errors in flat memory.
"""

from typing import Self

import numpy as np

from mclog.compiled import Floats, Ints, kernel
from mclog.stats.growth import grown

GROUPS = 8_192


@kernel
def _add(sums: Floats, segments: Ints, groups: Ints, columns: Floats) -> None:
    for episode in range(len(groups)):
        segment = segments[episode] if len(segments) else 0
        for column in range(len(columns)):
            sums[segment, groups[episode], column] += columns[column, episode]


class UnitSums:
    """`sums[segment, group]` has the total of each of `width` numbers over that group's episodes."""

    def __init__(self, width: int, groups: int = GROUPS) -> None:
        self.groups, self.sums = groups, np.zeros((1, groups, width))

    def add(self, groups: Ints, columns: Floats, segments: Ints | None = None) -> None:
        """`columns` has a row for each number, and a column for each episode."""
        segments = np.empty(0, np.int64) if segments is None else segments
        self.sums = grown(self.sums, int(segments.max(initial=0)) + 1)
        _add(self.sums, segments, groups, columns)

    def merge(self, other: Self, segments: Ints | None = None) -> None:
        segments = np.zeros(1, np.int64) if segments is None else segments
        self.sums = grown(self.sums, int(segments.max(initial=0)) + 1)
        self.sums[segments] += other.sums[: len(segments)]


def units_repeat(counts: Floats) -> bool:
    """Whether more episodes share a group than chance explains, were each its own unit."""
    episodes = counts.sum()
    pairs, chance = counts @ (counts - 1) / 2, episodes * (episodes - 1) / 2 / len(counts)
    return bool(pairs > chance + 4 * np.sqrt(chance) + min(episodes / 20, 2))


@np.errstate(all="ignore")
def jackknife(residuals: Floats, weights: Floats) -> Floats:
    """How far each group moves a ratio Σ x / Σ w, given its Σ (x − ratio · w) and its Σ w on the first axis.

    The sum of the squares is the ratio's variance. Unlike the usual clustered variance, it allows for a heavy
    group's having pulled the ratio towards itself.
    """
    total, count = weights.sum(axis=0), np.count_nonzero(weights, axis=0)
    rest = np.where(count > 1, total - weights, total)
    return np.nan_to_num(residuals / rest) * np.sqrt(1 - 1 / np.maximum(count, 2))


@np.errstate(all="ignore")
def unit_freedom(sizes: Floats, design_effect: Floats | float = np.inf) -> Floats:
    """Satterthwaite's degrees of freedom, for groups of these sizes, in episodes, on the first axis.

    `design_effect` is the variance by unit over that by episode. The larger it is, the more the variance
    rests on the few largest units (Imbens and Kolesár, 2016).
    """
    mates = (sizes * sizes).sum(axis=0) / sizes.sum(axis=0) - 1
    correlation = np.fmin(np.fmax((design_effect - 1) / mates, 0), 1)
    variances = sizes * (1 + correlation * np.maximum(sizes - 1, 0))
    return variances.sum(axis=0) ** 2 / (variances * variances).sum(axis=0) - 1
