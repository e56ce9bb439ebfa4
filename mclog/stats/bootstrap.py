"""Estimates on resamples of a log whose episodes have been dealt at random into groups."""

import numpy as np

from mclog.compiled import Floats
from mclog.stats.moments import WeightedMoments, ordinary, weighted
from mclog.stats.steps import discounts
from mclog.stats.weights import unscaled

RESAMPLES = 1_000
# Groups of independent episodes are independent too, so resampling them keeps memory flat and loses little.
MOST_GROUPS = 8_192


def resamples(episodes: Floats, seed: int) -> Floats:
    """How often each resample draws each group, given the groups' sizes. Empty groups are never drawn."""
    filled = np.flatnonzero(episodes)
    draws, random = np.zeros((RESAMPLES, len(episodes))), np.random.default_rng(seed)
    for row in draws:
        row[filled] = np.bincount(random.integers(len(filled), size=len(filled)), minlength=len(filled))
    return draws


@np.errstate(all="ignore")
def resampled_mean(draws: Floats, cells: WeightedMoments, sizes: Floats) -> Floats:
    """Σwx / n in each resample, from a cell for each group, which stands for `sizes` episodes."""
    totals = np.where(cells["visits"] > 0, ordinary(cells) * cells["visits"], 0)
    sound = np.isfinite(totals)
    means = draws @ np.where(sound, totals, 0) / (draws @ sizes)
    return np.where(draws[:, ~sound].any(axis=1), totals[~sound].sum(), means)


@np.errstate(all="ignore")
def resampled_normalised(draws: Floats, cells: WeightedMoments, gamma: float) -> Floats:
    """Σₜ γᵗ (Σwx / Σw) in each resample, from cells with a row a step and a column a group."""
    powers, drawn = discounts(gamma, len(cells)), draws.any(axis=0)
    some, counts = cells[: len(powers), drawn], draws[:, drawn]
    scale = np.where(some["w"] > 0, some["scale"] + np.frexp(some["w"])[1], np.iinfo(np.int64).min // 2)
    weights = unscaled(some["w"], some["scale"] - scale.max(axis=1, keepdims=True))
    totals = counts @ weights.T
    values = (counts @ (weights * np.nan_to_num(weighted(some))).T / totals) @ powers
    # Without the heaviest groups, a resample needs a scale of its own.
    for row in np.flatnonzero(totals.min(axis=1) < 1e-200) if len(draws) > 1 else ():
        values[row] = resampled_normalised(draws[row : row + 1], cells, gamma)[0]
    return values


def percentiles(estimates: Floats, level: float) -> tuple[float, float]:
    """Of the resamples that have an estimate."""
    estimates = estimates[~np.isnan(estimates)]
    if not len(estimates):
        return np.nan, np.nan
    low, high = np.quantile(estimates, [(1 - level) / 2, (1 + level) / 2], method="inverted_cdf")
    return (float(low), float(high)) if low < high else (np.nan, np.nan)
