"""Per-decision importance sampling with a baseline, paired by episode with the logging policy.

With wₜ the product of the ratios up to step t, w₋₁ = 1, and Gₜ discounted from the start, an episode gives

    X = Σₜ (wₜ − wₜ₋₁)(Gₜ − cₜ),

whose mean is the target's value less the logging policy's, whatever the baseline cₜ. The baseline is the line
cₜ = a − b hₜ, where hₜ = Σₖ γᵏ over k < t, through the mean Gₜ of the first steps and that of all steps. So X
is linear in a and b, and sums taken under one line can be moved to another: the line need not be known
beforehand.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from mclog.compiled import Bools, Floats, Ints, kernel
from mclog.stats.growth import grown
from mclog.stats.intervals import Errors, Evidence, Interval, difference_interval, value_interval
from mclog.stats.moments import (
    UNWEIGHTED,
    WeightedMoments,
    add_samples,
    effective_size,
    empty_cells,
    mean_weight,
    merged,
    per_episode,
    weighted,
)
from mclog.stats.return_bounds import ReturnBounds
from mclog.stats.units import GROUPS, UnitSums, jackknife, unit_freedom, units_repeat
from mclog.stats.weights import Scaled, scaled, times

# Targets are numbered from 0. This is the logging policy's number.
BEHAVIOR = -1
# Each episode has a column of numbers. All but the first are multiplied by its sample weight: 1, 1, G₀ − a,
# and then three blocks with a row for each target: X, Σₜ (wₜ − wₜ₋₁), and Σₜ (wₜ − wₜ₋₁) hₜ.
_COUNT, _MASS, _RETURN, _SHARED = range(4)
# With many targets, the columns are made for part of a batch at a time.
_MOST_NUMBERS = 8_000_000
_ONE_SEGMENT, _FIRST = np.empty(0, np.int64), np.zeros(1, np.int64)
# Weights beyond this are refuted, and only need to stay finite.
_HUGE = 1e100
# Fewer episodes are too few to fit a baseline, or for one of them to be called an outlier.
MANY = 10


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
        self.width = _SHARED + 3 * targets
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
            self._move(columns, -line[:, 0 if segments is None else segments])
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
        columns = np.empty((_SHARED + (3 if totals[1].max() > 1 else 2) * self.targets, len(mass)))
        columns[_COUNT], columns[_MASS] = 1.0, mass
        columns[_RETURN] = mass * (returns - line[0, 0 if segments is None else segments])
        add_samples(self.cells[BEHAVIOR], segments, returns, times(UNWEIGHTED, given))
        if given is not None:
            add_samples(self.spreads, segments, returns, scaled(np.sqrt(given)))
        for target, (weights, estimates, per_step) in enumerate(targets):
            add_samples(self.cells[target], segments, returns, times(weights, given))
            _fill(
                columns[_SHARED + target :: self.targets],
                self.peaks[:, target],
                _ONE_SEGMENT if segments is None else segments,
                line * self.baseline,
                totals,
                columns[_MASS],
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
        return float(np.sqrt(self.products[0, _RETURN, _RETURN] / self.products[0, _MASS, _MASS]))

    def group_sizes(self) -> Floats:
        """The first segment's episodes in each group of units."""
        return np.zeros(0) if self.units is None else self.units.sums[0, :, _COUNT]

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

    def _move(self, numbers: Floats, change: Floats) -> None:
        """Add `change` to a and b. The episodes' numbers run along the first axis."""
        numbers[_RETURN] -= change[0] * numbers[_MASS]
        if self.baseline and self.targets:
            x, gaps, timed = (numbers[_SHARED + n * self.targets :][: self.targets] for n in range(3))
            x += (change[1] * timed if len(timed) else 0) - change[0] * gaps

    def _moved(self, products: Floats, change: Floats) -> Floats:
        for axes in ((1, 2, 0), (2, 1, 0)):
            self._move(products.transpose(axes), change)
        return products


class Support(NamedTuple):
    """What an estimate rests on: the mean weight, the effective episodes, and the heaviest one's share."""

    mean: Floats
    size: Floats
    share: Floats
    episodes: Floats

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, cells: WeightedMoments) -> "Support":
        return cls(mean_weight(cells), effective_size(cells), cells["top"] / cells["w"], cells["visits"])

    def groundless(self) -> Bools:
        """Whether nearly all the weight is unseen, or one episode of many holds it."""
        return (self.episodes >= MANY) & ((self.mean < 0.1) | (self.share > 0.9))


F = TypeVar("F", bound=Callable[..., Any])


def _once(method: F) -> F:
    """Remember a method's answers. Where a segment lacks evidence they are NaN, with no warning."""

    @wraps(method)
    def remembering(self: "Paired", *arguments: object) -> object:
        if (key := (method.__name__, *arguments)) not in self.known:
            with np.errstate(all="ignore"):
                self.known[key] = method(self, *arguments)
        return self.known[key]

    return cast(F, remembering)


class Paired:
    """Values and intervals from `PairedSums`, for each of `count` segments.

    A target's value is Ḡ + ΣX / ΣW, where W = 1 + Σₜ (wₜ − wₜ₋₁)(1 − fade · hₜ) weighs each step by how much
    of the return is still open there. If all of it comes at the end, this is weighted importance sampling.
    `hazards` has each target's chance, at a step, of an action that was never logged.
    """

    def __init__(
        self, sums: PairedSums, bounds: ReturnBounds, hazards: Sequence[float], by_unit: bool, count: int = 1
    ) -> None:
        self.sums, self.bounds, self.hazards, self.count = sums, bounds, hazards, count
        logged = sums.cells[BEHAVIOR][:count]
        self.cells = {policy: per_episode(cells[:count], logged) for policy, cells in sums.cells.items()}
        self.products, self.line = sums.products[:count], sums.line(slice(count))
        self.mass, self.episodes = self.products[:, _COUNT, _MASS], logged["visits"]
        self.means = self.products[:, _COUNT].T / self.mass
        self.groups: Floats | None = None
        if by_unit and sums.units is not None:
            self.groups = sums.units.sums[:count].T.copy()
            sums._move(self.groups, self.line)
        self.known: dict[object, Any] = {}

    def like(self, sums: PairedSums, count: int = 1, first_target: int = 0) -> "Paired":
        """From other sums of the same log, whose targets start at this one."""
        return Paired(sums, self.bounds, self.hazards[first_target:], self.groups is not None, count)

    def _rows(self, target: int) -> list[int]:
        return list(range(_SHARED + target, self.sums.width, self.sums.targets))

    def _number(self, rows: Sequence[int], *factors: Floats | float) -> Floats:
        """A sum of the episodes' numbers, as its factors."""
        number = np.zeros((self.sums.width, self.count))
        for row, factor in zip(rows, factors, strict=True):
            number[row] = factor
        return number

    def _gap(self, policy: int) -> Floats:
        """W − 1."""
        if policy == BEHAVIOR:
            return self._number([])
        return self._number(self._rows(policy), 0, 1, -self.bounds.fade)

    def _x(self, policy: int) -> Floats:
        if policy == BEHAVIOR:
            return self._number([])
        # Where nothing fades, a slope would only part the value from weighted importance sampling.
        level = self.bounds.at_the_end and self.sums.baseline
        return self._number(self._rows(policy), 1, 0, -self.line[1] * level)

    def _mean(self, number: Floats) -> Floats:
        return np.where(number != 0, number * self.means, 0).sum(axis=0)

    @_once
    def _mean_weight(self, policy: int) -> Floats:
        if policy == BEHAVIOR or not self.bounds.fade:
            return mean_weight(self.cells[policy])
        return 1 + self._mean(self._gap(policy))

    @_once
    def value(self, policy: int) -> Floats:
        if policy == BEHAVIOR or (self.bounds.at_the_end and self.sums.baseline):
            return weighted(self.cells[policy])
        gain = self._mean(self._x(policy))
        if not self.sums.baseline:
            return self.value(BEHAVIOR) + gain
        weight, logged = self._mean_weight(policy), self.cells[BEHAVIOR]
        value = np.where(weight > 1e-9, self.value(BEHAVIOR) + gain / weight, weighted(self.cells[policy]))
        # Where returns have no bound, those observed keep a few wild weights from throwing the value far off.
        low, high = (end if np.isfinite(end) else np.nan for end in (self.bounds.low, self.bounds.high))
        return np.clip(value, np.fmin(low, logged["low"]), np.fmax(high, logged["high"]))

    def baseline_helps(self) -> Bools:
        return (self.episodes >= MANY) & (not self.bounds.at_the_end)

    def _residual(self, policy: int) -> Floats:
        """An episode's estimate of the value, under the baseline that starts at that value."""
        gain = np.nan_to_num(self.value(policy) - self.line[0]) * self.sums.baseline
        return self._number([_RETURN], 1) + self._x(policy) - gain * self._gap(policy)

    def _centred(self, number: Floats) -> Floats:
        return number - self._number([_MASS], self._mean(number))

    def _covariance(self, first: Floats, second: Floats) -> Floats:
        """Of the means of two numbers, over independent episodes."""
        first, second = self._centred(first), self._centred(second)
        rows = np.flatnonzero(first.any(axis=1) | second.any(axis=1))
        total = np.einsum("is,sij,js->s", first[rows], self.products[:, rows[:, None], rows], second[rows])
        return total / self.mass**2 * self.episodes / np.maximum(self.episodes - 1, 1)

    def _by_group(self, number: Floats) -> Floats:
        """Its sum in each group of units, and each segment."""
        assert self.groups is not None
        rows = np.flatnonzero(number.any(axis=1))
        return np.einsum("is,igs->gs", number[rows], self.groups[rows])

    def _covariance_by_unit(self, first: Floats, second: Floats) -> Floats:
        mass = self._weights(BEHAVIOR)
        one, other = (jackknife(self._by_group(self._centred(number)), mass) for number in (first, second))
        return (one * other).sum(axis=0)

    def _weights(self, policy: int) -> Floats:
        """What the policy's estimate is divided by, in each group."""
        weight = self._number([_MASS], 1) + self._gap(policy) * self.sums.baseline
        return np.maximum(self._by_group(weight), 0)

    @_once
    def _errors(self, first: int, second: int | None = None) -> tuple[Errors, Floats]:
        """Of one policy's value, or of a difference, with the variance by unit over that by episode."""
        signs = {first: 1} if second is None else {first: 1, second: -1}

        def total(of: Callable[[int], Floats]) -> Floats:
            return np.sum([sign * of(policy) for policy, sign in signs.items()], axis=0)

        influence = total(lambda p: self._residual(p) / (self._mean_weight(p) if self.sums.baseline else 1))
        variance = plain = np.fmax(self._covariance(influence, influence), 0)
        freedom = np.min([self._size(policy) for policy in signs], axis=0) - 1
        samples, covariance = self.episodes, self._covariance
        if self.groups is not None:
            moves = total(
                lambda p: jackknife(self._by_group(self._centred(self._residual(p))), self._weights(p))
            )
            variance, covariance = (moves * moves).sum(axis=0), self._covariance_by_unit
            samples = np.count_nonzero(self.groups[_MASS], axis=0)
            sizes = [self._weights(policy) * self.episodes / self.mass for policy in signs]
            if second is None:
                freedom = np.fmin(freedom, unit_freedom(sizes[0], variance / plain))
            else:  # a heavy unit moves both sides of a difference, and so matters less to it
                fewest = np.min([unit_freedom(size, 1) for size in sizes], axis=0)
                freedom = np.fmin(freedom, np.sqrt(np.maximum(fewest, 1) * (samples - 1)))
        residual, gap = total(self._residual), total(self._gap)
        shifting = covariance(residual, residual), covariance(residual, gap), np.fmax(covariance(gap, gap), 0)
        errors = Errors(total(self.value), np.sqrt(variance), freedom, -self._mean(gap), *shifting, samples)
        return errors, np.fmax(np.nan_to_num(variance / plain, posinf=1), 1)

    @_once
    def _size(self, policy: int) -> Floats:
        if policy == BEHAVIOR or not self.bounds.fade:
            return effective_size(self.cells[policy])
        gap, weight = self._gap(policy), self._mean_weight(policy)
        spread = np.fmax(self._covariance(gap, gap), 0) * (1 - 1 / self.episodes) / weight**2
        return np.where(
            weight > 1e-9, 1 / (1 / self._size(BEHAVIOR) + spread), effective_size(self.cells[policy])
        )

    def _peaks(self, target: int) -> Floats:
        """The most that one episode takes from the mean of W, and the most that one adds to it."""
        _, _, horizon, _, _, mass = self.sums.totals[: self.count].T
        at_end = np.clip(1 - self.bounds.fade * horizon / mass, 0, 1)
        peaks = self.sums.peaks[: self.count, target].T / self.mass
        least, most = at_end * peaks[::2] + (1 - at_end) * peaks[1::2]
        return np.array([least, most - self._mean(self._gap(target)) / self.episodes])

    def _thinning(self) -> Floats:
        """Below 1 where the extreme returns have the lighter sample weights, as when all clicks are kept."""
        spreads, squares = self.sums.spreads[: self.count], self.products.diagonal(axis1=1, axis2=2).T
        offset = spreads["centre"] - self.line[0]
        variance = (spreads["wwdd"] + offset * (2 * spreads["wwd"] + offset * spreads["ww"])) / spreads["ww"]
        return np.sqrt(np.fmin(squares[_RETURN] / squares[_MASS] / variance, 1))

    def unlogged(self, target: int) -> Floats:
        """The target's chance of an action that was never logged, over the steps that matter."""
        _, steps, _, _, elapsed, mass = self.sums.totals[: self.count].T
        return np.minimum(self.hazards[target] * (steps - self.bounds.fade * elapsed) / mass, 1)

    @_once
    def evidence(self, policy: int) -> Evidence:
        (errors, design_effect), logged = self._errors(policy), self.cells[BEHAVIOR]
        size = self._size(policy)
        size, returns = np.maximum(size / design_effect, size > 0), np.array([logged["low"], logged["high"]])
        spread, thinning = errors.error * np.sqrt(size), self._thinning()
        if policy == BEHAVIOR:
            return Evidence(errors, size, spread, returns, np.zeros((2, 1)), 0.0, thinning)
        # A target that shifts a sum of many steps shifts its extremes too.
        gain = np.nan_to_num(errors.value - self.value(BEHAVIOR))
        returns += [np.clip(gain, -self.bounds.gaps[0], 0), np.clip(gain, 0, self.bounds.gaps[1])]
        # The few episodes that count for a target may all happen to be alike.
        spread = np.fmax(spread, self.evidence(BEHAVIOR).spread)
        return Evidence(errors, size, spread, returns, self._peaks(policy), self.unlogged(policy), thinning)

    @_once
    def support(self, target: int) -> Support:
        if not self.bounds.fade:
            return Support.of(self.cells[target])
        weight = self._mean_weight(target)
        return Support(
            weight, self._size(target), self._peaks(target)[1] / weight + 1 / self.episodes, self.episodes
        )

    @_once
    def interval(self, policy: int, level: float, minus: int | None = None) -> Interval:
        if minus is None:
            return value_interval(self.evidence(policy), self.bounds, level)
        both = self.evidence(policy), self.evidence(minus)
        return difference_interval(self.errors(policy, minus), *both, self.bounds, level)

    def errors(self, policy: int, minus: int) -> Errors:
        return self._errors(policy, minus)[0]

    @np.errstate(all="ignore")
    def resampled(self, draws: Floats, policy: int) -> Floats:
        """The value in each resample of the groups. `draws` says how often each resample has each group."""
        sums = self._by_group(self._number([_RETURN], 1)), self._by_group(self._x(policy))
        groups = *sums, self._weights(BEHAVIOR), self._weights(policy)
        returns, gain, mass, weight = (draws @ totals[:, 0] for totals in groups)
        return self.line[0] + returns / mass + gain / weight


def repeating_units(sums: PairedSums) -> int | None:
    """How many groups hold a unit, if some units have several episodes."""
    if sums.units is None or not units_repeat(counts := sums.group_sizes()):
        return None
    return int(np.count_nonzero(counts))
