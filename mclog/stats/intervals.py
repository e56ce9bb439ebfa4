"""The default interval. An open end is infinite, and an unknown one is NaN.

Weights average 1, so a baseline c + mean w (G − c) estimates the same value whatever c is. The best c gives
the usual normal interval. With c at the highest return, any weight that the log lacks is taken to earn that
return, which is the Cressie–Read bound (Karampatziakis, Langford and Mineiro, 2020). Each end moves c from
the first towards the second, as far as the weights give cause to think that some are missing.
"""

from functools import cache
from math import lgamma
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev
from numpy.polynomial.legendre import leggauss

from mclog.compiled import Bools, Floats
from mclog.stats.moments import WeightedMoments, effective_size, weighted
from mclog.stats.return_bounds import INFINITE_TAIL, ReturnBounds
from mclog.stats.weights import unscaled

# With more of the weight unseen than this, the target may earn what no logged episode did.
UNSEEN_LIMIT = 0.1
# The first axis of a `Sides` array is the lower side and then the upper. Distances are positive on both.
Sides = Floats
_POWER = NormalDist().inv_cdf(0.8)
_OUTWARDS = np.array([[-1.0], [1.0]])


class Interval(NamedTuple):
    low: Floats
    high: Floats


def normal_quantile(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


@cache
def _student_curve(level: float) -> Chebyshev:
    """log t as a function of 1 / ν. scipy would take longer to import than a small log takes to estimate."""
    nodes, weights = leggauss(64)

    def exact(inverses: Floats) -> Floats:
        # With t = √ν sinh u, the density of u is proportional to cosh(u)^−ν. Newton's method inverts it.
        freedom, u = 1 / inverses, np.zeros(len(inverses))
        whole = np.sqrt(np.pi) / 2 * np.exp([lgamma(nu / 2) - lgamma((nu + 1) / 2) for nu in freedom])
        for _ in range(30):
            mass = weights @ np.cosh(np.outer(nodes + 1, u / 2)) ** -freedom * u / 2
            u += (level * whole - mass) * np.cosh(u) ** freedom
        return np.log(np.sqrt(freedom) * np.sinh(u))

    return Chebyshev.interpolate(exact, 20, domain=(0, 1))


def student_quantile(level: float, freedom: Floats) -> Floats:
    """The two-sided quantile of Student's t, for at least one degree of freedom."""
    return np.exp(_student_curve(level)(1 / np.maximum(freedom, 1)))


class Errors(NamedTuple):
    """The sampling error of some estimates. `error` is the standard error, with `freedom` degrees of freedom.

    With the baseline raised by s, an estimate becomes value + s · deficit, where deficit = 1 − mean w. Its
    variance is then variance − 2 s · covariance + s² · weight_variance, from so many `samples`.
    """

    value: Floats
    error: Floats
    freedom: Floats
    deficit: Floats
    variance: Floats
    covariance: Floats
    weight_variance: Floats
    samples: Floats

    def margin(self, level: float) -> Floats:
        return student_quantile(level, self.freedom) * np.nan_to_num(self.error, posinf=np.inf)

    def shifted_margin(self, shift: Sides, level: float) -> Sides:
        """How far each end lies from the value, with the baseline moved so far towards that end."""
        variance = self.variance - shift * (2 * _OUTWARDS * self.covariance - shift * self.weight_variance)
        margin = shift * self.deficit + student_quantile(level, self.samples - 1) * np.sqrt(
            np.fmax(variance, 0)
        )
        return np.where(np.isinf(shift), np.inf, margin)


class Evidence(NamedTuple):
    """What a log shows of one policy's values, in each of some cells.

    `size` is the effective number of samples, and `spread` the standard deviation of one. `returns` has the
    lowest and the highest return. `peaks` has the most that one sample takes from the mean weight, and the
    most that one adds. `unlogged` is the policy's chance of taking an action that was never logged.
    """

    errors: Errors
    size: Floats
    spread: Floats
    returns: Sides
    peaks: Sides
    unlogged: Floats | float = 0.0
    thinning: Floats | float = 1.0  # how much less than the others a rare return counts for

    def shares(self) -> Sides:
        """Of the mean weight's error, in each peak: 1 / √n in an A/B test, and near 1 in a long tail."""
        return np.minimum(np.nan_to_num(self.peaks / np.sqrt(self.errors.weight_variance), posinf=0), 1)

    def typical(self) -> Sides:
        """The distances to the two returns of a two-valued law with this mean, variance and lopsidedness.

        For clicks they are the distances to 0 and 1, and for symmetric returns a standard deviation.
        """
        extreme = np.fmax(_OUTWARDS * (self.returns - self.errors.value), 0)
        share = np.fmin(1, self.spread**2 / np.abs(extreme.prod(axis=0)))
        return extreme * np.sqrt(share) * self.thinning


class Doubt(NamedTuple):
    """What the weight that a log lacks could do to a value.

    The baseline moves by `shift`. The weight `lacking` is surely missing, and may earn a return as far from
    the value as `reach`. `heavy` runs from 0, for weights that have all shown themselves, to 1.
    """

    shift: Sides
    reach: Sides
    lacking: Floats
    heavy: Floats


def _stretch(x: Floats, start: float, end: float) -> Floats:
    """1 up to `start`, and then rising smoothly to infinity at `end`."""
    return (end - start) / np.maximum(end - np.maximum(x, start), 0)


@np.errstate(all="ignore")
def doubt(evidence: Evidence, bounds: ReturnBounds) -> Doubt:
    errors, weight_error = evidence.errors, np.sqrt(evidence.errors.weight_variance)
    share = evidence.shares()[1]
    shortfall = np.fmax(errors.deficit / weight_error, 0)  # in standard errors
    # A log that has missed the largest weights looks lighter than it is, and falls short too.
    skewed = np.minimum(share * evidence.thinning * (2.5 + shortfall.clip(max=3)), 1) ** 4
    heavy = np.maximum(skewed, np.clip(shortfall - 2.5, 0, 1))
    lacking = np.maximum(heavy * np.maximum(errors.deficit, 0), evidence.unlogged)
    # The more weight is unseen, the less the returns observed say about it.
    stretch = np.inf if bounds.given else _stretch(lacking + heavy * 1.96 * weight_error, UNSEEN_LIMIT, 0.3)
    observed = np.fmax(_OUTWARDS * (evidence.returns - errors.value), 0)
    possible = np.fmax(_OUTWARDS * (bounds.ends() - errors.value), observed)
    reach = np.fmin(np.fmax(observed, evidence.spread) * stretch, possible)
    return Doubt(np.fmax(heavy * reach, _rare_shift(share, evidence, bounds)), reach, lacking, heavy)


def _rare_shift(share: Floats, evidence: Evidence, bounds: ReturnBounds) -> Sides:
    """Even light weights may lack an episode or two with this share of their noise, and a rare return."""
    rare = evidence.typical()
    if bounds.given:
        rare = _OUTWARDS * (bounds.ends() - evidence.errors.value)
    return np.fmax(np.minimum(1.5 * share, 1) * rare, 0)


def _limited(value: Floats, margins: Sides, limits: Sides, known: Bools | bool) -> Interval:
    low, high = np.where(known, np.clip(value + _OUTWARDS * margins, *limits), np.nan)
    return Interval(low, high)


@np.errstate(all="ignore")
def value_interval(evidence: Evidence, bounds: ReturnBounds, level: float) -> Interval:
    errors, size, returns = evidence.errors, evidence.size, evidence.returns
    # As in Wilson's interval, moving the mean by δ towards a long tail adds δ · tail to the variance. A small
    # sample seldom shows such a tail, so it borrows that of the whole log.
    typical, shapes = evidence.typical(), bounds.tail_shapes()
    tail = np.fmax(typical * _stretch(shapes, 0.3, INFINITE_TAIL) - typical[::-1], bounds.borrowed_tails())
    z2 = normal_quantile(level) ** 2
    lean = z2 * tail / (2 * (size + z2))
    margins = lean + np.hypot(lean, errors.margin(level))
    if errors.weight_variance.any() or errors.deficit.any() or np.any(evidence.unlogged):
        unseen = doubt(evidence, bounds)
        margins += np.fmax(evidence.unlogged * unseen.reach, 0)
        margins = np.fmax(margins, errors.shifted_margin(unseen.shift, level))
    limits = bounds.firm(returns, level)
    if bounds.given:
        # Returns this rare can be missing from a sample of this size altogether.
        rare = 1 - ((1 - level) / 2) ** (1 / size)
        margins = np.fmax(margins, rare * _OUTWARDS * (limits - errors.value))
        low, high = np.where(size > 0, _limited(errors.value, margins, limits, True), limits)
        return Interval(low, high)
    return _limited(
        errors.value, margins, limits, (errors.samples > 1) & (returns[0] < returns[1]) & (size > 0)
    )


@np.errstate(all="ignore")
def difference_interval(
    paired: Errors, first: Evidence, second: Evidence, bounds: ReturnBounds, level: float
) -> Interval:
    """Of the first policy's value less the second's. `paired` is of that, with the weights w₁ − w₂."""
    mine, theirs = doubt(first, bounds), doubt(second, bounds)
    unlogged = np.fmax(first.unlogged * mine.reach, 0) + np.fmax(second.unlogged * theirs.reach[::-1], 0)
    # The episodes that the first policy avoids count for the second. A long tail has unseen returns beyond
    # those seen, but they mostly enlarge a difference, and seldom reverse it.
    shapes, eased = bounds.tail_shapes(), 0.15 * (_OUTWARDS * paired.value < 0)
    rare = _rare_shift(first.shares()[1], first, bounds) * _stretch(shapes - eased, 0.55, 0.8)
    avoided = _rare_shift(np.maximum(first.shares()[0], second.shares()[1]), second, bounds)[::-1]
    against = np.fmax(theirs.shift[::-1], avoided * _stretch(shapes[::-1] - eased, 0.55, 0.8))
    shifted = np.fmax(
        paired.shifted_margin(np.fmax(mine.shift, rare), level), paired.shifted_margin(-against, level)
    )
    # Weight that both lack cancels in w₁ − w₂, yet may earn opposite returns.
    shared = np.fmax(np.minimum(mine.lacking, theirs.lacking) * (mine.reach + theirs.reach[::-1]), 0)
    margins = np.fmax(paired.margin(level) + unlogged, shifted + shared)
    other = np.array(value_interval(second, bounds, level))
    limits = bounds.firm(first.returns, level) - other[::-1]
    return _limited(paired.value, margins, limits, (first.size > 0) & (paired.samples > 1))


@np.errstate(all="ignore")
def cell_evidence(
    cells: WeightedMoments, *, off_policy: bool, episodes: WeightedMoments | None = None
) -> Evidence:
    """Of each cell's weighted mean. `episodes` has one sample an episode, if `cells` has more."""
    sums = cells if episodes is None else episodes
    value, size, n = weighted(cells), effective_size(sums), sums["visits"]
    offset, bessel = sums["centre"] - value, n / np.maximum(n - 1, 1)
    squares = np.maximum(sums["wwdd"] + offset * (2 * sums["wwd"] + offset * sums["ww"]), 0) * bessel
    products = (sums["wwd"] + offset * sums["ww"]) * bessel
    spread = np.maximum(sums["ww"] - sums["w"] ** 2 / n, 0) * bessel
    unit = unscaled(1 / cells["visits"], sums["scale"]) * off_policy
    deficit = off_policy - sums["w"] * unit
    variance, covariance, spread = (total * unit * unit for total in (squares, products, spread))
    errors = Errors(value, np.sqrt(squares) / sums["w"], size - 1, deficit, variance, covariance, spread, n)
    peaks = np.array([sums["w"] / n, sums["top"] - sums["w"] / n]) * unit
    return Evidence(
        errors, size, errors.error * np.sqrt(size), np.array([cells["low"], cells["high"]]), peaks
    )


def cell_interval(
    cells: WeightedMoments, bounds: ReturnBounds, level: float, *, off_policy: bool
) -> Interval:
    return value_interval(cell_evidence(cells, off_policy=off_policy), bounds, level)


def sequential_level(level: float, episodes: int) -> float:
    """The level at which an interval of this many episodes holds at every size that the log grows through.

    This is Robbins's normal mixture, averaged over eight scales so that it suits a log of any size.
    """
    z, scales = np.linspace(0, 8, 801)[:, None], 10.0 ** np.arange(1, 9)
    share = episodes / (episodes + scales)
    martingale = (np.sqrt(1 - share) * np.exp(z * z * share / 2)).mean(axis=1)
    return 2 * NormalDist().cdf(float(np.interp(1 / (1 - level), martingale, z[:, 0]))) - 1


def detectable(margin: float, error: float, level: float) -> float:
    """The true difference that an interval with this margin and standard error shows four times in five."""
    return margin + _POWER * min(error, margin / normal_quantile(level))


def growth_needed(difference: float, margin: float, error: float, level: float, later_level: float) -> float:
    """How many times as large a log must be to show a true difference four times in five, at `later_level`.

    The normal part of the margin shrinks as 1 / √n, and the allowance for what the log lacks as 1 / n.
    """
    z = normal_quantile(level)
    error = min(error, margin / z)
    normal, allowance = (normal_quantile(later_level) + _POWER) * error, max(margin - z * error, 0)
    return ((normal + (normal**2 + 4 * allowance * difference) ** 0.5) / (2 * difference)) ** 2
