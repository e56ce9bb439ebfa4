"""The sums of per-decision importance sampling with a baseline, paired by episode with the logging policy.

With wₜ the product of the ratios up to step t, w₋₁ = 1, and Gₜ discounted from the start, an episode gives

    X = Σₜ (wₜ − wₜ₋₁)(Gₜ − cₜ),

whose mean is the target's value less the logging policy's, whatever the baseline cₜ. The baseline is the line
cₜ = a − b hₜ, where hₜ = Σₖ γᵏ over k < t, through the mean Gₜ of the first steps and that of all steps. So X
is linear in a and b, and sums taken under one line can be moved to another: the line need not be known
beforehand.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from mclog.compiled import Floats, Ints, kernel
from mclog.stats.growth import grown
from mclog.stats.moments import (
    UNWEIGHTED,
    add_samples,
    empty_cells,
    merged,
)
from mclog.stats.units import GROUPS, UnitSums
from mclog.stats.weights import Scaled, scaled, times

# Targets are numbered from 0. This is the logging policy's number.
BEHAVIOR = -1
# Each episode has a column of numbers. All but the first are multiplied by its sample weight: 1, 1, G₀ − a,
# and then three blocks with a row for each target: X, Σₜ (wₜ − wₜ₋₁), and Σₜ (wₜ − wₜ₋₁) hₜ.
COUNT, MASS, RETURN, SHARED = range(4)
# With many targets, the columns are made for part of a batch at a time.
_MOST_NUMBERS = 8_000_000
_ONE_SEGMENT, _FIRST = np.empty(0, np.int64), np.zeros(1, np.int64)
# Weights beyond this are refuted, and only need to stay finite.
_HUGE = 1e100


class LoggedEpisodes(NamedTuple):
    """Each episode's `totals`, as `returns_and_totals` gives them, its sample weight and its unit."""

    totals: Floats
    sample_weight: Floats | None
    groups: Ints | None


class WeighedEpisodes(NamedTuple):
    """Under one target: each episode's ρ₀, its own estimate of the value, and Σₜ γᵗ wₜ."""

    weights: Scaled
    estimates: Floats
    per_step: Floats


@kernel
def _fill(
    rows: Floats,
    peaks: Floats,
    segments: Ints,
    line: Floats,
    totals: Floats,
    mass: Floats,
    weighed: tuple[Floats, ...],
) -> None:
    """One target's three rows. `peaks` has the extremes of w − 1, at an episode's end and over its steps."""
    for e in range(len(mass)):
        segment, s, horizon = segments[e] if len(segments) else 0, mass[e], totals[2, e]
        w, per_step = min(weighed[0][e], _HUGE), min(weighed[2][e], _HUGE)
        gap, timed_gap, mean_gap = w - 1, w * horizon - per_step, per_step / horizon - 1
        x = weighed[1][e] - totals[0, e] - line[0, segment] * gap + line[1, segment] * timed_gap
        rows[0, e], rows[1, e] = s * x, s * gap
        if len(rows) > 2:
            rows[2, e] = s * timed_gap
        peaks[segment, 0] = max(peaks[segment, 0], -s * gap)
        peaks[segment, 1] = max(peaks[segment, 1], -s * mean_gap)
        peaks[segment, 2] = max(peaks[segment, 2], s * gap)
        peaks[segment, 3] = max(peaks[segment, 3], s * mean_gap)


@kernel
def _add_products(products: Floats, segments: Ints, columns: Floats) -> None:
    for e in range(len(segments)):
        for i in range(len(columns)):
            for j in range(len(columns)):
                products[segments[e], i, j] += columns[i, e] * columns[j, e]


def _part(episodes: slice, numbers: Any) -> Any:
    return None if numbers is None else np.ascontiguousarray(numbers[..., episodes])


class PairedSums:
    """For each segment: the sums of products of its episodes' numbers, and each policy's cells of (ρ₀, G₀).

    Without a `baseline`, X is an episode's own estimate less its return, as for a doubly robust estimator.
    """

    def __init__(self, targets: int, *, baseline: bool = True, unit_groups: int = GROUPS) -> None:
        self.targets, self.baseline, self.unit_groups = targets, baseline, unit_groups
        self.width = SHARED + 3 * targets
        self.cells = {policy: empty_cells(1) for policy in range(BEHAVIOR, targets)}
        self.totals, self.peaks = np.zeros((1, 6)), np.zeros((1, targets, 4))
        self.products = np.zeros((1, self.width, self.width))
        self.units: UnitSums | None = None
        # Cells of (√s, G₀) for sample weights s, whose Σw²d² gives the variance of the returns.
        self.spreads = empty_cells(1)

    def add(
        self, logged: LoggedEpisodes, targets: Sequence[WeighedEpisodes], segments: Ints | None = None
    ) -> None:
        step = _MOST_NUMBERS // self.width
        for start in range(0, logged.totals.shape[1], step):
            part = partial(_part, slice(start, start + step))
            weighed = [WeighedEpisodes(Scaled(*map(part, t.weights)), *map(part, t[1:])) for t in targets]
            self._add(LoggedEpisodes(*map(part, logged)), weighed, part(segments))

    @np.errstate(all="ignore")
    def _add(self, logged: LoggedEpisodes, targets: Sequence[WeighedEpisodes], segments: Ints | None) -> None:
        mass = np.ones(logged.totals.shape[1]) if logged.sample_weight is None else logged.sample_weight
        if segments is None:
            self._add_totals(_FIRST, np.append(logged.totals @ mass, mass.sum()))
        else:
            totals = np.array([np.bincount(segments, row * mass) for row in (*logged.totals, 1)], float).T
            self._make_room(len(totals))
            present = np.flatnonzero(totals[:, -1])
            self._add_totals(present, totals[present])
        line = self.line()
        columns = self._columns(logged, mass, targets, segments, line)
        if segments is None:
            self.products[0, : len(columns), : len(columns)] += columns @ columns.T
        else:
            _add_products(self.products, segments, columns)
        if logged.groups is not None:
            self.units = self.units or UnitSums(self.width, self.unit_groups)
            self.move(columns, -line[:, 0 if segments is None else segments])
            self.units.add(logged.groups % self.unit_groups, columns, segments)

    def _add_totals(self, segments: Ints, totals: Floats) -> None:
        """They change the line, so the products move with it."""
        before = self.line(segments)
        self.totals[segments] += totals
        self.products[segments] = self._moved(self.products[segments], self.line(segments) - before)

    def _columns(
        self,
        logged: LoggedEpisodes,
        mass: Floats,
        targets: Sequence[WeighedEpisodes],
        segments: Ints | None,
        line: Floats,
    ) -> Floats:
        """The episodes' numbers, as the cells and the peaks are filled. One step needs no third block."""
        totals, given, returns = logged.totals, logged.sample_weight, logged.totals[0]
        columns = np.empty((SHARED + (3 if totals[1].max() > 1 else 2) * self.targets, len(mass)))
        columns[COUNT], columns[MASS] = 1.0, mass
        columns[RETURN] = mass * (returns - line[0, 0 if segments is None else segments])
        add_samples(self.cells[BEHAVIOR], segments, returns, times(UNWEIGHTED, given))
        if given is not None:
            add_samples(self.spreads, segments, returns, scaled(np.sqrt(given)))
        for target, (weights, estimates, per_step) in enumerate(targets):
            add_samples(self.cells[target], segments, returns, times(weights, given))
            _fill(
                columns[SHARED + target :: self.targets],
                self.peaks[:, target],
                _ONE_SEGMENT if segments is None else segments,
                line * self.baseline,
                totals,
                columns[MASS],
                (weights.floats(), estimates, per_step),
            )
        return columns

    @np.errstate(all="ignore")
    def merge(self, other: Self, segments: Ints | None = None) -> None:
        """Add the other's segment i to `segments[i]`, and move both to the line of the two together."""
        segments = _FIRST if segments is None else segments
        self._make_room(int(segments.max(initial=0)) + 1)
        theirs = slice(len(segments))
        self._add_totals(segments, other.totals[theirs])
        change = self.line(segments) - other.line(theirs)
        self.products[segments] += self._moved(other.products[theirs].copy(), change)
        self.peaks[segments] = np.maximum(self.peaks[segments], other.peaks[theirs])
        self.cells = {
            policy: merged(cells, segments, other.cells[policy]) for policy, cells in self.cells.items()
        }
        self.spreads = merged(self.spreads, segments, other.spreads)
        if other.units is not None:
            self.units = self.units or UnitSums(self.width, self.unit_groups)
            self.units.merge(other.units, segments)

    def spread(self) -> float:
        """The standard deviation of the first segment's returns."""
        return float(np.sqrt(self.products[0, RETURN, RETURN] / self.products[0, MASS, MASS]))

    def group_sizes(self) -> Floats:
        """The first segment's episodes in each group of units."""
        return np.zeros(0) if self.units is None else self.units.sums[0, :, COUNT]

    def _make_room(self, count: int) -> None:
        self.totals, self.peaks, self.products = (
            grown(a, count) for a in (self.totals, self.peaks, self.products)
        )
        self.spreads = grown(self.spreads, count)
        self.cells = {policy: grown(cells, count) for policy, cells in self.cells.items()}

    @np.errstate(all="ignore")
    def line(self, segments: Ints | slice = slice(None)) -> Floats:
        """a and b, for each segment."""
        returns, steps, _, to_go, elapsed, mass = self.totals[segments].T
        start = np.where(mass > 0, returns / mass, 0)
        return np.array([start, np.where(elapsed > 0, (start * steps - to_go) / elapsed, 0)])

    def move(self, numbers: Floats, change: Floats) -> None:
        """Add `change` to a and b. The episodes' numbers run along the first axis."""
        numbers[RETURN] -= change[0] * numbers[MASS]
        if self.baseline and self.targets:
            x, gaps, timed = (numbers[SHARED + n * self.targets :][: self.targets] for n in range(3))
            x += (change[1] * timed if len(timed) else 0) - change[0] * gaps

    def _moved(self, products: Floats, change: Floats) -> Floats:
        for axes in ((1, 2, 0), (2, 1, 0)):
            self.move(products.transpose(axes), change)
        return products
