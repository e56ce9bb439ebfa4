"""A mergeable, weighted histogram whose bins depend on the values alone, not on their order."""

import math
from typing import NamedTuple, Self

import numpy as np

from mclog.compiled import Floats, Ints, kernel, read_only
from mclog.stats.codebook import Codebook
from mclog.stats.weights import FAR, Scaled

_NO_MASS = np.empty(0)
_EMPTY_BIN = np.array([np.inf, -np.inf, 0, 0, 0])


class Bins(NamedTuple):
    """The occupied bins, in rising order: the least and greatest value, how many, Σ w, and Σ w · value."""

    low: Floats
    high: Floats
    size: Floats
    mass: Floats
    total: Floats

    def _reach(self, probability: float) -> tuple[int, float]:
        """The bin in which the weight reaches this probability, and how much of that bin it takes."""
        held = np.cumsum(self.mass)
        at = int(held.searchsorted(held[-1] * probability * (1 - 1e-11)))
        return at, min(1.0, 1 - (held[at] - held[-1] * probability) / self.mass[at])

    def quantile(self, probability: float) -> float:
        """The least g with F(g) = Σ w [value ≤ g] / Σ w ≥ probability. Within a bin, F rises evenly."""
        if not self.mass.any():
            return np.nan
        at, part = self._reach(probability)
        return float(self.low[at] + part * (self.high[at] - self.low[at]))

    def cvar(self, probability: float) -> float:
        """The mean of the lowest values that make up this probability."""
        if not self.mass.any():
            return np.nan
        at, _ = self._reach(probability)
        last = self.total[at] / self.mass[at]
        return float(last + (self.total - last * self.mass)[:at].sum() / self.mass.sum() / probability)

    def ranges(self, most: int) -> tuple[Ints, Floats, Floats]:
        """Each bin's place among about `most` ranges, and their ends. A few single values stay as they are.

        Otherwise the ranges are of one width, but the outermost also take in any far outliers.
        """
        spaced = self.high[-1] - self.low[0] <= most * np.diff(self.low).min(initial=np.inf)
        if (spaced or len(self.low) <= most / 4) and (self.low == self.high).all():
            return np.arange(len(self.low)), self.low, self.high
        counts = self._replace(mass=self.size)
        first, last = counts.quantile(0.001), counts.quantile(0.999)
        if first == last or self.high[-1] - self.low[0] < 2 * (last - first):
            first, last = self.low[0], self.high[-1]
        inner = (self.high >= first) & (self.low <= last)
        width = max(last / most - first / most, (self.high - self.low)[inner].max())
        width = 2.0 ** math.ceil(math.log2(width))
        if (self.low % 1 == 0).all():
            width = max(width, 1.0)
        start = np.floor(first / width)
        places = (np.floor(np.clip(self.low, first, last) / width) - start).astype(np.int64)
        low = (start + np.arange(places[-1] + 1)) * width
        high = low + width
        low[0], high[-1] = min(low[0], self.low[0]), max(high[-1], self.high[-1])
        return places, low, high


@kernel
def _fill(table: Floats, codes: Ints, values: Floats, mass: Floats, unit: float) -> None:
    for i in range(len(values)):
        at, value, w = codes[i], values[i], mass[i] * unit if len(mass) else unit
        table[at, 0] = min(table[at, 0], value)
        table[at, 1] = max(table[at, 1], value)
        table[at, 2] += 1
        table[at, 3] += w
        table[at, 4] += w * value


def _keys(values: Floats, dropped_bits: int) -> Ints:
    """Integers in the same order as the values. Without their last bits, they number intervals [a, b)."""
    return (np.abs(values).view(np.int64) * np.sign(values).astype(np.int64)) >> dropped_bits


class Histogram:
    """A bin for each distinct value. Past `most_bins`, values that differ only in their last bits share one.

    Masses are kept in units of 2^scale. Values that are not finite are left out.
    """

    def __init__(self, most_bins: int = 4096) -> None:
        self.most_bins, self.dropped_bits, self.scale = most_bins, 0, -(2**62)
        self.book, self.table = Codebook(), np.empty((0, len(_EMPTY_BIN)))

    def add(self, values: Floats, mass: Floats = _NO_MASS, scale: int = 0) -> None:
        """With no `mass`, each value weighs 1."""
        if not (finite := np.isfinite(values)).all():
            values, mass = values[finite], mass[finite] if len(mass) else mass
        unit = self._unit(scale, not len(mass) or mass.any())
        # A short first stretch mostly shows how wide the bins must be, which spares the rest much work.
        first = 0 if len(self.table) else 2 * self.most_bins
        for part in (slice(first), slice(first, None)):
            codes = self._codes(values[part])
            _fill(self.table, codes, read_only(values[part]), read_only(mass[part]), unit)
            self._widen(self.dropped_bits)

    def merge(self, other: Self) -> None:
        unit = self._unit(other.scale, other.table[:, 3].any())
        self._widen(other.dropped_bits)
        self._deal(other.table * [1, 1, 1, unit, unit])
        self._widen(self.dropped_bits)

    def bins(self) -> Bins:
        return Bins(*self.table[self.table[:, 0].argsort()].T)

    def _unit(self, scale: int, has_mass: bool | np.bool_) -> float:
        """2^scale in this histogram's units, which first grow to it if there is such mass to add."""
        if has_mass and scale > self.scale:
            self.table[:, 3:] *= 2.0 ** -min(scale - self.scale, FAR)
            self.scale = scale
        return 2.0 ** -min(abs(self.scale - scale), FAR)

    def _codes(self, values: Floats) -> Ints:
        """Each value's bin, which is made if it is new."""
        codes, new = self.book.encode(np.empty(0, np.int64), _keys(values, self.dropped_bits))
        if len(new):
            self.table = np.concatenate([self.table, np.tile(_EMPTY_BIN, (len(new), 1))])
        return codes

    def _deal(self, bins: Floats) -> None:
        codes = self._codes(bins[:, 0])
        for column, combine in enumerate((np.minimum, np.maximum, np.add, np.add, np.add)):
            combine.at(self.table[:, column], codes, bins[:, column])

    def _widen(self, bits: int) -> None:
        """Drop at least so many bits, and as many as it takes to leave `most_bins`."""
        if bits > self.dropped_bits or len(self.table) > self.most_bins:
            bits, keys = max(bits, self.dropped_bits), np.sort(_keys(self.table[:, 0], 0))
            while np.count_nonzero(np.diff(keys >> bits)) >= self.most_bins:
                bits += 1
            bins, self.table, self.book, self.dropped_bits = self.table, self.table[:0], Codebook(), bits
            self._deal(bins)


@np.errstate(all="ignore")
def on_one_scale(weights: Scaled) -> tuple[Floats, Floats, int]:
    """log₂ w, and w in units of 2^scale with that scale."""
    logarithms = np.log2(weights.mantissa)
    if not len(weights.scale):
        return logarithms, weights.mantissa, 0
    logarithms += weights.scale
    scale = int(logarithms.max()) if weights.mantissa.any() else 0
    return logarithms, np.exp2(logarithms - scale), scale
