"""Values and intervals from `paired_sums`, whose notation this follows."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from mclog.compiled import Bools, Floats
from mclog.stats.intervals import Errors, Evidence, Interval, difference_interval, value_interval
from mclog.stats.moments import (
    WeightedMoments,
    effective_size,
    mean_weight,
    per_episode,
    weighted,
)
from mclog.stats.paired_sums import BEHAVIOR, COUNT, MASS, RETURN, SHARED, PairedSums
from mclog.stats.return_bounds import ReturnBounds
from mclog.stats.units import jackknife, unit_freedom, units_repeat

# Fewer episodes are too few to fit a baseline, or for one of them to be called an outlier.
MANY = 10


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
        self.mass, self.episodes = self.products[:, COUNT, MASS], logged["visits"]
        self.means = self.products[:, COUNT].T / self.mass
        self.groups: Floats | None = None
        if by_unit and sums.units is not None:
            self.groups = sums.units.sums[:count].T.copy()
            sums.move(self.groups, self.line)
        self.known: dict[object, Any] = {}

    def like(self, sums: PairedSums, count: int = 1, first_target: int = 0) -> "Paired":
        """From other sums of the same log, whose targets start at this one."""
        return Paired(sums, self.bounds, self.hazards[first_target:], self.groups is not None, count)

    def _rows(self, target: int) -> list[int]:
        return list(range(SHARED + target, self.sums.width, self.sums.targets))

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
        return self._number([RETURN], 1) + self._x(policy) - gain * self._gap(policy)

    def _centred(self, number: Floats) -> Floats:
        return number - self._number([MASS], self._mean(number))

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
        weight = self._number([MASS], 1) + self._gap(policy) * self.sums.baseline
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
            samples = np.count_nonzero(self.groups[MASS], axis=0)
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
        return np.sqrt(np.fmin(squares[RETURN] / squares[MASS] / variance, 1))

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
        sums = self._by_group(self._number([RETURN], 1)), self._by_group(self._x(policy))
        groups = *sums, self._weights(BEHAVIOR), self._weights(policy)
        returns, gain, mass, weight = (draws @ totals[:, 0] for totals in groups)
        return self.line[0] + returns / mass + gain / weight


def repeating_units(sums: PairedSums) -> int | None:
    """How many groups hold a unit, if some units have several episodes."""
    if sums.units is None or not units_repeat(counts := sums.group_sizes()):
        return None
    return int(np.count_nonzero(counts))
