"""The distribution of the return under several policies, in bounded memory."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from mclog.compiled import Floats, Ints
from mclog.stats.moments import WeightedMoments, add_samples, empty_cells, merged, weighted
from mclog.stats.weights import Scaled, unscaled

MOST_BINS = 1 << 16


class Distributions:
    """A bin for each distinct return. Past MOST_BINS, returns that differ only in their last bits share one.

    How many bits are dropped depends on the set of returns alone, not on their order.
    """

    def __init__(self, policies: int) -> None:
        self.keys: Ints = np.empty(0, np.int64)
        self.dropped, self.cells = 0, [empty_cells(0) for _ in range(policies)]

    def add(self, returns: Floats, weights: Sequence[Scaled]) -> None:
        bits = (returns + 0.0).view(np.int64)  # adding 0 turns −0 into 0
        bins = self._admit(np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits), 0)
        for cells, weight in zip(self.cells, weights, strict=True):
            add_samples(cells, bins, returns, weight)

    def merge(self, other: Self) -> None:
        bins = self._admit(other.keys, other.dropped)
        self.cells = [
            merged(mine, bins, theirs) for mine, theirs in zip(self.cells, other.cells, strict=True)
        ]

    def _admit(self, keys: Ints, dropped: int) -> Ints:
        """Make bins for keys that lack so many bits already, and give each one's bin."""
        bits = max(self.dropped, dropped)
        union = np.sort(np.append(self.keys >> (bits - self.dropped), keys >> (bits - dropped)))
        while len(union := union[np.append(True, union[1:] != union[:-1])[: len(union)]]) > MOST_BINS:
            union, bits = union >> 1, bits + 1
        if bits != self.dropped or len(union) != len(self.keys):
            moved = union.searchsorted(self.keys >> (bits - self.dropped))
            self.cells = [merged(empty_cells(len(union)), moved, cells) for cells in self.cells]
            self.keys, self.dropped = union, bits
        return union.searchsorted(keys >> (bits - dropped))


class Distribution:
    """F(g) = Σ w [G ≤ g] / Σ w, from bins in rising order. Within a shared bin it rises evenly."""

    def __init__(self, bins: WeightedMoments) -> None:
        self.bins = bins = bins[bins["w"] > 0]
        weights = unscaled(bins["w"], bins["scale"] - (bins["scale"].max() if len(bins) else 0))
        self.shares = weights / weights.sum()
        self.cumulative = np.cumsum(self.shares)

    def _find(self, probability: float) -> tuple[int, float]:
        """The bin at which F reaches the probability, and how much of that bin it takes."""
        at = min(int(self.cumulative.searchsorted(probability * (1 - 1e-11))), len(self.bins) - 1)
        before = self.cumulative[at - 1] if at else 0.0
        return at, min(1.0, (probability - before) / self.shares[at])

    def quantile(self, probability: float) -> float:
        """The least g with F(g) ≥ probability."""
        if not len(self.bins):
            return np.nan
        at, part = self._find(probability)
        return float(self.bins["low"][at] + part * (self.bins["high"][at] - self.bins["low"][at]))

    def cvar(self, probability: float) -> float:
        """The mean of the lowest returns that make up this probability."""
        if not len(self.bins):
            return np.nan
        at, _ = self._find(probability)
        means = weighted(self.bins[: at + 1])
        return float(means[at] + self.shares[:at] @ (means[:at] - means[at]) / probability)
