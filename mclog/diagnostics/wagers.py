"""Bets against the claim that logged probabilities are those that chose the actions.

Each bet is on a quantity X ≥ 0 whose mean is at most 1 at every decision, whatever the logging policy knew
and however it changed. A stake λ multiplies the bettor's wealth by 1 − λ + λX, so with true probabilities
the wealth reaches c with probability at most 1 / c. Functions here give its logarithm, the evidence.
"""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from mclog.compiled import Bools, Floats, Ints, kernel

# Probabilities are read to this many levels.
LEVELS = 10_000
# Half precision, and probabilities found by sampling, are off by about this share.
TOLERANCE = 0.01
STAKES = np.array([0.004, 0.02, 0.1, 0.3, 0.7])
# A pair's row: its highest level, LEVELS minus its lowest, its rows, Σ 1/p, and Σ log(1 − λ + λ/p) by stake.
HIGHEST, DEPTH, ROWS, INVERSE, GAINS = range(5)
WIDTH = GAINS + len(STAKES)
# One lucky draw of a rare action would pay for a bet that nobody could have placed beforehand.
FEWEST_DRAWS = 10
# Ratios count up to this, since a few huge ones would hide a steady excess behind their variance.
RATIO_CAP = 20.0


@cache
def bounds() -> tuple[Floats, Floats]:
    """What each level's true probability may be. One with two decimals may have been rounded to two."""
    levels = np.arange(LEVELS + 1)
    slack = np.where(levels % 100 == 0, 50, np.where(levels % 10 == 0, 5, 0.5))
    slack[0] = 0.5
    low, high = (levels * (1 - TOLERANCE) - slack) / LEVELS, (levels * (1 + TOLERANCE) + slack) / LEVELS
    return np.maximum(low, 0), np.minimum(high, 1)


@cache
def _payoffs() -> Floats:
    inverse = 1 / np.maximum(np.arange(LEVELS + 1), 0.5) * LEVELS
    gains = np.log1p(STAKES * (1 / bounds()[1][:, None] - 1))
    return np.column_stack([np.ones(LEVELS + 1), inverse, gains])


@kernel
def count_levels(counts: Ints, probabilities: Floats) -> Ints:
    """Each row's level, which is also counted."""
    levels = np.empty(len(probabilities), np.int64)
    for t in range(len(levels)):
        levels[t] = level = int(min(probabilities[t], 1.0) * LEVELS + 0.5)
        counts[level] += 1
    return levels


@kernel
def _add_rows(table: Floats, pairs: Ints, levels: Ints, payoffs: Floats) -> None:
    for t in range(len(pairs)):
        pair, level = pairs[t], levels[t]
        table[pair, HIGHEST] = max(table[pair, HIGHEST], level)
        table[pair, DEPTH] = max(table[pair, DEPTH], LEVELS - level)
        for column in range(ROWS, WIDTH):
            table[pair, column] += payoffs[level, column - ROWS]


def add_rows(table: Floats, pairs: Ints, levels: Ints) -> None:
    _add_rows(table, pairs, levels, _payoffs())


@kernel
def merge_rows(table: Floats, pairs: Ints, others: Floats) -> None:
    """Add others[i] to table[pairs[i]]."""
    for i in range(min(len(pairs), len(others))):
        for column in range(ROWS):
            table[pairs[i], column] = max(table[pairs[i], column], others[i, column])
        for column in range(ROWS, WIDTH):
            table[pairs[i], column] += others[i, column]


def excess_evidence(table: Floats, groups: Ints, actions: Ints) -> tuple[float, int]:
    """That some action is taken more often than its probabilities allow, and the pair that shows it best.

    X = 1{A = a} / p on the rows of a group. A group spreads its wealth over the actions, and as no row is in
    two groups, their wealths multiply. Betting only a share of each favours a fault in a few groups.
    """
    rows, count = table[:, ROWS], int(actions.max()) + 1
    common: Bools = np.bincount(actions, rows)[actions] >= FEWEST_DRAWS
    if not common.any():
        return 0.0, 0
    group_rows, common_actions = np.bincount(groups, rows), len(np.unique(actions[common]))
    unlogged = common_actions - np.bincount(groups, common)
    shares = 8.0 ** -np.arange(math.ceil(math.log(len(group_rows), 8)) + 1)
    best, evidence = np.full(len(rows), -np.inf), []
    for column, loss in enumerate(np.log1p(-STAKES), GAINS):
        gains = np.where(common, table[:, column] + (group_rows[groups] - rows) * loss, -np.inf)
        best = np.maximum(best, gains)
        wealth = np.bincount(groups, np.exp(np.minimum(gains, 500))) + unlogged * np.exp(group_rows * loss)
        wealth = (wealth + count - common_actions) / count
        with np.errstate(divide="ignore"):
            evidence += [np.log1p(share * (wealth - 1)).sum() for share in shares]
    return float(max(evidence)) - math.log(len(evidence)), int(best.argmax())


def _packings() -> Iterator[Floats]:
    """u(p) / p by level, for functions u with Σₐ u(bₐ) ≤ 1 whenever Σₐ bₐ ≤ 1."""
    low, high = bounds()
    # Beside an action of 1 − c or more, every other has at most c.
    for c in (0.01, 0.02, 0.03, 0.07, 0.12, 0.17, 0.22, 0.27, 0.32, 0.37, 0.42, 0.47):
        yield np.where(low >= 1 - c, 1 / high, low > c)
    # At most k actions have more than 1 / (k + 1), and a larger one takes the room of several.
    for k in range(1, 13):
        yield np.maximum(np.ceil((k + 1) * low) - 1, 0) / k / high


def packing_evidence(counts: Ints) -> float:
    """That the less likely actions are taken too seldom. It needs neither states nor actions."""
    used, stakes = counts > 0, np.array([0.03, 0.1, 0.3, 0.6, 0.95])
    evidence = np.array([counts[used] @ np.log1p(stakes * (x[used, None] - 1)) for x in _packings()])
    return float(evidence.max()) - math.log(evidence.size)


@kernel
def _ratio_sums(target: Floats, levels: Ints, highest: Floats) -> Floats:
    ratios = total = squares = 0.0
    for t in range(len(target)):
        ratio = target[t] / highest[levels[t]]
        excess = min(max(ratio * (1 - TOLERANCE) - 0.005 / highest[levels[t]], 0.0), RATIO_CAP) - 1
        ratios, total, squares = ratios + ratio, total + excess, squares + excess * excess
    return np.array([ratios, total, squares])


def ratio_sums(target: Floats, levels: Ints) -> Floats:
    """Σ π/p, and with X the least that π/p may be before rounding, Σ (X − 1) and Σ (X − 1)²."""
    return _ratio_sums(target, levels, bounds()[1])


def ratio_evidence(sums: Floats) -> float:
    """That π/p averages more than 1, from log(1 + λy) ≥ λy + (λ + log(1 − λ)) y² for y ≥ −1."""
    stakes = 0.8 / 2.0 ** np.arange(12)
    evidence = stakes * sums[1] + (stakes + np.log1p(-stakes)) * sums[2]
    return float(evidence.max()) - math.log(len(stakes))
