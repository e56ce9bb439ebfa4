"""A mergeable histogram whose bins depend on the values alone, not on the order in which they came."""

import math
from typing import NamedTuple, Self

import numpy as np

from mclog.compiled import Floats, Ints, kernel
from mclog.stats.weights import FAR, Scaled

BINS = 2048
_NO_MASS = np.empty(0)


class Bins(NamedTuple):
    """The occupied bins, in rising order: the least and greatest value, how many, and their weight."""

    low: Floats
    high: Floats
    size: Floats
    mass: Floats

    def quantile(self, share: float) -> float:
        """Exact where no bin holds two values, and else within a bin's width."""
        place = int(np.cumsum(self.size).searchsorted(share * self.size.sum()))
        return float(self.high[place])

    def ranges(self, most: int) -> tuple[Ints, Floats, Floats]:
        """Each bin's place among about `most` ranges, and their ends. A few single values stay as they are.

        Otherwise the ranges are of one width, but the outermost also take in any far outliers.
        """
        spaced = self.high[-1] - self.low[0] <= most * np.diff(self.low).min(initial=np.inf)
        if (spaced or len(self.low) <= most / 4) and (self.low == self.high).all():
            return np.arange(len(self.low)), self.low, self.high
        first, last = self.quantile(0.001), self.quantile(0.999)
        if first == last or self.high[-1] - self.low[0] < 2 * (last - first):
            first, last = self.low[0], self.high[-1]
        width = max(last / most - first / most, (self.high - self.low).max())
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
def _fill(table: Floats, values: Floats, mass: Floats, per_unit: float, origin: float) -> None:
    for i in range(len(values)):
        value = values[i]
        at = int(np.floor(value * per_unit) - origin)
        table[at, 0] = min(table[at, 0], value)
        table[at, 1] = max(table[at, 1], value)
        table[at, 2] += 1
        table[at, 3] += mass[i] if len(mass) else 0.0


def _blank() -> Floats:
    return np.tile([np.inf, -np.inf, 0.0, 0.0], (BINS, 1))


class Histogram:
    """A bin's width is a power of two, so that wider bins are unions of narrower ones.

    Masses are kept in units of 2^scale. Values that are not finite are left out.
    """

    def __init__(self) -> None:
        self.table, self.low, self.high = _blank(), math.inf, -math.inf
        self.per_unit, self.origin, self.scale = 1.0, 0.0, -(2**62)

    def add(self, values: Floats, mass: Floats = _NO_MASS, scale: int = 0) -> None:
        if not len(values):
            return
        low, high = float(values.min()), float(values.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            finite = np.isfinite(values)
            return self.add(values[finite], mass[finite] if len(mass) else mass, scale)
        self._cover(low, high)
        _fill(self.table, values, self._in_units(mass, scale), self.per_unit, self.origin)

    def merge(self, other: Self) -> None:
        if other.low <= other.high:
            self._cover(other.low, other.high)
            bins = other.bins()
            self._deal(bins._replace(mass=self._in_units(bins.mass, other.scale)))

    def bins(self) -> Bins:
        return Bins(*self.table[self.table[:, 2] > 0].T)

    def _in_units(self, mass: Floats, scale: int) -> Floats:
        if scale > self.scale and mass.any():
            self.table[:, 3] *= 2.0 ** -min(scale - self.scale, FAR)
            self.scale = scale
        return mass if scale >= self.scale else mass * 2.0 ** -min(self.scale - scale, FAR)

    def _cover(self, low: float, high: float) -> None:
        if self.low <= low and high <= self.high:
            return
        self.low, self.high = low, high = min(self.low, low), max(self.high, high)
        # No bin is narrower than the values' own precision, so that bin numbers are exact.
        width = max(high / (BINS - 2) - low / (BINS - 2), max(-low, high) * 2.0**-50, 2.0**-1000)
        self.per_unit = 2.0 ** -math.frexp(width)[1]
        self.origin = float(math.floor(low * self.per_unit))
        bins, self.table = self.bins(), _blank()
        self._deal(bins)

    def _deal(self, bins: Bins) -> None:
        places = (np.floor(bins.low * self.per_unit) - self.origin).astype(np.int64)
        for column, combine in enumerate((np.minimum, np.maximum, np.add, np.add)):
            combine.at(self.table[:, column], places, bins[column])


@np.errstate(all="ignore")
def on_one_scale(weights: Scaled) -> tuple[Floats, Floats, int]:
    """log₂ w, and w in units of 2^scale with that scale."""
    logarithms = np.log2(weights.mantissa)
    if not len(weights.scale):
        return logarithms, weights.mantissa, 0
    logarithms += weights.scale
    scale = int(logarithms.max()) if weights.mantissa.any() else 0
    return logarithms, np.exp2(logarithms - scale), scale
