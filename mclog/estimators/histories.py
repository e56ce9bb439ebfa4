"""A test of the Markov property that needs no target: does the previous step predict a step's residual?

It is an analysis of variance within each pair, over groups of previous steps: the previous pair, and whether
its own residual was positive. Those share a fixed number of cells, which costs power but no validity.
"""

from typing import Self

import numpy as np

from mclog.compiled import Bools, Floats, Ints, kernel

_CELLS = 1 << 16


@kernel
def _add(
    cells: Floats, powers: Floats, pairs: Ints, residuals: Floats, offsets: Ints, limit: int, rounding: float
) -> None:
    mask = cells.shape[1] - 1
    for episode in range(len(offsets) - 1):
        history = np.int64(0)
        for t in range(offsets[episode], offsets[episode + 1]):
            # A step at the time limit has no successor, so its residual is of another kind.
            row = pairs[t] + (len(cells) // 2 if t - offsets[episode] + 1 == limit else 0)
            cell, square = history & mask, residuals[t] * residuals[t]
            cells[row, cell, 0] += 1
            cells[row, cell, 1] += residuals[t]
            powers[row, 0] += square
            powers[row, 1] += square * square
            history = 2 * pairs[t] + 1 + (residuals[t] > rounding)
            if history > mask:
                history = (history * np.int64(-0x61C8864680B583EB)) >> 40


class Histories:
    def __init__(self, pairs: int, limit: int, rounding: float) -> None:
        rows, self.limit, self.rounding = pairs * (2 if limit else 1), limit, rounding
        width = 1 << max(min(2 * pairs, _CELLS // pairs // 2).bit_length(), 2)
        self.cells, self.powers = np.zeros((rows, width, 2)), np.zeros((rows, 2))

    def add(self, pairs: Ints, residuals: Floats, offsets: Ints) -> None:
        _add(self.cells, self.powers, pairs, residuals, offsets, self.limit, self.rounding)

    def merge(self, other: Self) -> None:
        self.cells += other.cells
        self.powers += other.powers

    @np.errstate(all="ignore")
    def statistic(self, tested: Bools) -> float:
        """The χ² of the cells' means, as a normal deviate by Wilson and Hilferty's cube root."""
        counts, sums = np.moveaxis(self.cells, 2, 0)
        squares, fourths = self.powers.T[:, :, None]
        visits = counts.sum(axis=1, keepdims=True)
        mean = sums.sum(axis=1, keepdims=True) / visits
        variance = (squares - visits * mean**2) / (visits - 1)
        # A cell's mean is near normal only if it is large beside the kurtosis: it expects even rare outcomes.
        used = (counts >= 3 * np.fmax(fourths / visits / variance**2, 1)) & (variance > self.rounding**2)
        used &= np.resize(tested, len(used))[:, None]
        if (freedom := (1 - counts / visits)[used].sum()) < 0.5:
            return 0.0
        # Visits within an episode are not quite exchangeable, which many cells would show: 2% is allowed.
        ratio = ((sums - counts * mean) ** 2 / (counts * variance))[used].sum() / (1.02 * freedom)
        # A χ² has a variance of 2 a degree of freedom. The rest is for the kurtosis.
        spread = 2.6 / (9 * freedom)
        return float((np.cbrt(ratio) - 1 + spread) / np.sqrt(spread))
