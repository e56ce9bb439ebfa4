"""The default interval, from the sums in cells. An open end is infinite, and an unknown one is NaN.

It is the hull of two intervals. One is a score interval for the weighted mean, which leans towards the
long tail of the returns. The other uses E[w] = 1: weight that the sample has not seen may carry the lowest
or the highest return (the Cressie–Read bound of Karampatziakis, Langford and Mineiro, 2020).
"""

from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from mclog.compiled import Floats
from mclog.stats.moments import WeightedMoments, effective_size, mean_weight, weighted
from mclog.stats.return_bounds import ReturnBounds
from mclog.stats.weights import unscaled

# With more of the weight unseen than this, the target may earn what no logged episode did.
UNSEEN_LIMIT = 0.1


class Interval(NamedTuple):
    low: Floats
    high: Floats


def normal_quantile(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


@cache
def _student_table(level: float) -> tuple[list[float], list[float]]:
    # The angle atan(t / √ν) has a density proportional to cos^(ν − 1). scipy would take longer to import
    # than a small log takes to estimate.
    freedoms = [400, 120, 60, 40, 30, 24, 20, 17, 14, 12, *range(10, 0, -1)]
    angles = np.linspace(0, np.pi / 2, 2049)
    cosines = np.cos((angles[1:] + angles[:-1]) / 2)
    quantiles = [normal_quantile(level)]
    for freedom in freedoms:
        mass = np.append(0, np.cumsum(cosines ** (freedom - 1)))
        quantiles.append(np.sqrt(freedom) * np.tan(np.interp(level * mass[-1], mass, angles)))
    return [0, *(1 / freedom for freedom in freedoms)], quantiles


def student_quantile(level: float, freedom: Floats) -> Floats:
    """The two-sided quantile of Student's t, which is close to linear in 1 / ν."""
    return np.interp(1 / np.maximum(freedom, 1), *_student_table(level))


def _sum_about(cells: WeightedMoments, origin: Floats) -> tuple[Floats, Floats]:
    """Σ w(G − origin) and its standard error, in the cells' own scale."""
    n, shift = cells["visits"], cells["centre"] - origin
    total = cells["wd"] + shift * cells["w"]
    squares = cells["wwdd"] + shift * (2 * cells["wwd"] + shift * cells["ww"])
    return total, np.sqrt(np.maximum(squares - total * total / n, 0) * n / (n - 1))


def _bound(cells: WeightedMoments, origin: Floats, errors: Floats, count: Floats) -> Floats:
    """Σ w(G − origin) / count, moved by so many standard errors. An infinite origin gives itself."""
    total, error = _sum_about(cells, origin)
    return np.where(np.isfinite(origin), unscaled((total + errors * error) / count, cells["scale"]), origin)


def _leaning(margin: Floats, tail: Floats, size: Floats, level: float) -> Floats:
    """Widen a margin as Wilson's interval does, where moving the mean by δ adds δ · tail to the variance."""
    z2 = normal_quantile(level) ** 2
    lean = z2 * np.maximum(tail, 0) / (2 * (size + z2))
    return lean + np.hypot(lean, margin)


@np.errstate(all="ignore")
def unseen_weight(cells: WeightedMoments, count: Floats | None = None) -> Floats:
    """max(0, 1 − mean w) + 1.96 se(w)."""
    n = cells["visits"]
    count = n if count is None else count
    error = np.sqrt(np.maximum(cells["ww"] - cells["w"] ** 2 / n, 0) * n / np.maximum(n - 1, 1))
    mean, error = (unscaled(total / count, cells["scale"]) for total in (cells["w"], error))
    return np.maximum(1 - mean, 0) + 1.96 * error


def _controlled(cells: WeightedMoments, value: Floats, error: Floats) -> tuple[Floats, Floats, Floats]:
    """The weighted mean and its standard error, less the part that follows from the mean weight's own error.

    This is the regression of w(G − value) on w, read at E[w] = 1, and used only where weights are tame.
    The third array is the likelihood that an unseen weight costs, in squared standard errors, if mean w > 1.
    """
    n, excess = cells["visits"], mean_weight(cells) - 1
    spread = n / effective_size(cells) - 1  # the variance of w / mean w
    slope = (cells["wwd"] + (cells["centre"] - value) * cells["ww"]) * n / (cells["w"] ** 2 * spread)
    surprise = n * excess * excess / spread
    tame = (n >= 30) & (spread > 1e-6) & (surprise <= 16) & (unseen_weight(cells) <= UNSEEN_LIMIT)
    residual = np.sqrt(np.maximum(error * error - slope * slope * spread / n, 0) * (n - 1) / (n - 2))
    cost = np.where(tame & (excess > 0), np.maximum(1 - surprise, 0), 0)
    return np.where(tame, value - slope * excess, value), np.where(tame, residual, error), cost


def return_range(cells: WeightedMoments, unseen: Floats, limits: ReturnBounds) -> Interval:
    """The returns that unseen weight may carry: those observed while there is little of it."""
    observed = (unseen <= UNSEEN_LIMIT) & (not limits.given)
    low, high = _outer(cells, limits)
    return Interval(np.where(observed, cells["low"], low), np.where(observed, cells["high"], high))


def _outer(cells: WeightedMoments, limits: ReturnBounds) -> Interval:
    return Interval(np.minimum(cells["low"], limits.low), np.maximum(cells["high"], limits.high))


def _firm(cells: WeightedMoments, limits: ReturnBounds, level: float) -> Interval:
    """Where a value must lie. A handful of episodes may all fall on one side of it, and so bound nothing."""
    handful = 2.0 ** (1 - limits.episodes) > 1 - level
    return _outer(cells, ReturnBounds(-np.inf, np.inf) if handful else limits)


@np.errstate(all="ignore")
def value_interval(
    cells: WeightedMoments,
    limits: ReturnBounds,
    level: float,
    *,
    off_policy: bool,
    units: WeightedMoments | None = None,
) -> Interval:
    """The interval of each cell's weighted mean. `units` has one sample an episode, if `cells` has more."""
    units = cells if units is None else units
    value, size = weighted(cells), effective_size(units)
    error = _sum_about(units, value)[1] / units["w"]
    above, below = cells["high"] - value, value - cells["low"]
    # μ₃ / σ²: exact for returns of two values, such as clicks, and near 0 for symmetric ones.
    tail = (above - below) * np.sqrt(np.fmin(1, error * error * size / (above * below)))
    centre, cost = value, np.zeros(1)
    if off_policy and units is cells:
        centre, error, cost = _controlled(cells, value, error)
    margin = student_quantile(level, size - 1) * np.nan_to_num(error, posinf=np.inf)
    low = np.minimum(centre - _leaning(margin, -tail, size, level), value)
    high = np.maximum(centre + _leaning(margin, tail, size, level), value)
    if off_policy:
        floor, ceiling = return_range(cells, unseen_weight(units, cells["visits"]), limits)
        errors = np.sqrt(np.maximum(student_quantile(level, units["visits"] - 1) ** 2 - cost, 0))
        # An unseen episode is worth at least the floor, so a bound beyond it says nothing more.
        low = np.minimum(low, floor + np.fmax(_bound(units, floor, -errors, cells["visits"]), 0))
        high = np.maximum(high, ceiling + np.fmin(_bound(units, ceiling, errors, cells["visits"]), 0))
    floor, ceiling = _firm(cells, limits, level)
    if limits.given:
        # Returns this rare can be missing from a sample of this size altogether.
        rare = 1 - ((1 - level) / 2) ** (1 / size)
        low = np.fmax(np.minimum(low, value - rare * (value - floor)), floor)
        high = np.fmin(np.maximum(high, value + rare * (ceiling - value)), ceiling)
        return Interval(low, high)
    known = (units["visits"] > 1) & (cells["low"] < cells["high"]) & (size > 0)
    return Interval(
        np.where(known, np.maximum(low, floor), np.nan), np.where(known, np.minimum(high, ceiling), np.nan)
    )


@np.errstate(all="ignore")
def difference_interval(
    gaps: WeightedMoments, first: WeightedMoments, second: WeightedMoments, limits: ReturnBounds, level: float
) -> Interval:
    """The interval of one weighted mean minus another, paired on (w₁ − w₂) G, which `gaps` sums."""
    n, base = gaps["visits"], weighted(second)
    value = weighted(first) - base
    errors = student_quantile(level, n - 1)
    unseen = unseen_weight(first), unseen_weight(second)
    floor, ceiling = return_range(first, unseen[0], limits)
    # The log may lack the few episodes that one policy avoids and the other does not.
    margin = errors * unscaled(np.nan_to_num(_sum_about(gaps, base)[1]) / n, gaps["scale"])
    low = value - _leaning(margin, gaps["high"] - base, n, level)
    high = value + _leaning(margin, base - gaps["low"], n, level)
    low = np.minimum(low, _bound(gaps, floor, -errors, n))
    high = np.maximum(high, _bound(gaps, ceiling, errors, n))
    if unseen[1].any():  # the second policy is not the logging one, so it too has unseen weight
        least, most = return_range(second, unseen[1], limits)
        low = np.minimum(low, np.where(np.isfinite(most), _bound(gaps, most, -errors, n), -np.inf))
        high = np.maximum(high, np.where(np.isfinite(least), _bound(gaps, least, errors, n), np.inf))
        # Weight that both lack cancels in w₁ − w₂, yet may carry opposite returns.
        shared = 1 - np.maximum(mean_weight(first), mean_weight(second))
        doubt = np.where((np.minimum(*unseen) > UNSEEN_LIMIT) & (shared > 0), shared * (ceiling - floor), 0)
        low, high = low - doubt, high + doubt
    floor, ceiling = _firm(first, limits, level)
    other = value_interval(second, limits, level, off_policy=bool(unseen[1].any()))
    known = ~np.isnan(value) & ~np.isnan(other.low)
    low, high = np.fmax(low, floor - other.high), np.fmin(high, ceiling - other.low)
    return Interval(np.where(known, low, np.nan), np.where(known, high, np.nan))


@np.errstate(all="ignore")
def too_heavy(weights: WeightedMoments, gaps: WeightedMoments) -> bool:
    """Whether the weights of one policy contradict E[w] ≤ 1 by more than rounded probabilities would.

    With S = Σ(w − 1) and V = Σ(w − 1)², the best bet against E[w] ≤ 1 wins at least S − V log(1 + S / V).
    """
    mean = mean_weight(weights)[0]
    total, squares = unscaled(gaps["w"], gaps["scale"])[0], unscaled(gaps["ww"], 2 * gaps["scale"])[0]
    return bool(mean > 1e6 or (mean > 1.1 and total - squares * np.log1p(total / squares) > 12))
