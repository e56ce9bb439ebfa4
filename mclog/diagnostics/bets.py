"""Bets against the claim that logged probabilities are those that chose the actions.

Each bet is on a quantity X ≥ 0 whose mean is at most 1 at every decision, whatever the logging policy knew
and however it changed. A stake λ multiplies the bettor's wealth by 1 − λ + λX, so with true probabilities
the wealth reaches c with probability at most 1 / c. The functions here give its logarithm, the evidence.

A row may count for less than one, by its `share`. That is the mean evidence, had the row been kept with that
probability.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mclog.compiled import Floats, Ints

# Half precision, and probabilities found by sampling, are off by about this share.
TOLERANCE = 0.01
# Bets that need no action read probabilities to four decimals.
LEVELS = 10_000
STAKES = np.array([0.004, 0.02, 0.1, 0.3, 0.7])
# One lucky draw of a rare action would pay for a bet that nobody could have placed beforehand.
FEWEST_DRAWS = 10


def levels(probs: Floats) -> Ints:
    return np.rint(np.minimum(probs, 1) * LEVELS).astype(np.int64)


def _bounds() -> tuple[Floats, Floats]:
    level = np.arange(LEVELS + 1)
    rounding = np.where(level % 100 == 0, 50, np.where(level % 10 == 0, 5, 0.5))
    rounding[0] = 0.5
    low, high = level * (1 - TOLERANCE) - rounding, level * (1 + TOLERANCE) + rounding
    return np.maximum(low / LEVELS, 0), np.minimum(high / LEVELS, 1)


# What each level's true probability may be. One with two decimals may have been rounded to two.
LOWEST, HIGHEST = _bounds()


def numbered(values: Ints) -> Ints:
    """0 for the least value, 1 for the next, and so on."""
    if values.min() >= 0 and values.max() < 4 * len(values):
        return (np.cumsum(np.bincount(values) > 0) - 1)[values]
    return np.unique(values, return_inverse=True)[1]


class Grouping(NamedTuple):
    """Rows in groups that were settled before the action was drawn, such as states."""

    pair_of_row: Ints
    group_of_pair: Ints
    action_of_pair: Ints

    @classmethod
    def of(cls, groups: Ints, actions: Ints) -> "Grouping":
        """Both are numbered from 0, for each row."""
        pairs = numbered(groups * (actions.max() + 1) + actions)
        row_of_pair = np.empty(pairs.max() + 1, np.int64)
        row_of_pair[pairs] = np.arange(len(pairs))
        return cls(pairs, groups[row_of_pair], actions[row_of_pair])


def frequency_evidence(groupings: list[Grouping], probs: Floats, share: Floats) -> tuple[float, int, int]:
    """That an action is taken too often for its probabilities; and the grouping and pair that show it best.

    X = 1{A = a} / p on the rows of a group. A group spreads its wealth over the actions, and as no row is in
    two groups, their wealths multiply. Betting only a part of each favours a fault in a few groups.
    """
    gains = [share * np.log1p(stake / (1 - stake) / probs) for stake in STAKES]
    bets = [_frequency_bet(grouping, gains, share) for grouping in groupings]
    best = int(np.argmax([evidence for evidence, _ in bets]))
    return bets[best][0] - math.log(len(bets)), best, bets[best][1]


@np.errstate(divide="ignore")
def _frequency_bet(grouping: Grouping, gains: list[Floats], share: Floats) -> tuple[float, int]:
    pairs, groups, actions = grouping
    rows = np.bincount(pairs, share)
    backed = np.bincount(actions, rows) >= FEWEST_DRAWS
    group_rows, is_backed = np.bincount(groups, rows), backed[actions]
    never_taken = backed.sum() - np.bincount(groups, is_backed)
    parts = 8.0 ** -np.arange(math.ceil(math.log(len(group_rows), 8)) + 1)
    best, evidence = np.full(len(rows), -np.inf), []
    for stake, gain in zip(STAKES, gains, strict=True):
        lost = group_rows * math.log(1 - stake)
        won = np.where(is_backed, np.bincount(pairs, gain) + lost[groups], -np.inf)
        best = np.maximum(best, won)
        wealth = np.bincount(groups, np.exp(np.minimum(won, 500))) + never_taken * np.exp(lost)
        wealth = (wealth + np.count_nonzero(~backed)) / len(backed)
        evidence += [np.log1p(part * (wealth - 1)).sum() for part in parts]
    return float(max(evidence)) - math.log(len(evidence)), int(best.argmax())


def packings(level: Ints) -> Iterator[Floats]:
    """u(p) / p, for functions u with Σₐ u(bₐ) ≤ 1 whenever Σₐ bₐ ≤ 1."""
    low, high = LOWEST[level], HIGHEST[level]
    # Beside an action of 1 − c or more, every other has at most c.
    for c in (0.01, 0.02, 0.03, 0.07, 0.12, 0.17, 0.22, 0.27, 0.32, 0.37, 0.42, 0.47):
        yield np.where(low >= 1 - c, 1 / high, low > c)
    # At most k actions have more than 1 / (k + 1), and a larger one takes the room of several.
    for k in range(1, 13):
        yield np.maximum(np.ceil((k + 1) * low) - 1, 0) / k / high


def packing_evidence(rows: Floats) -> float:
    """That the less likely actions are taken too seldom, from the number of rows at each level."""
    used, stakes = np.flatnonzero(rows), np.array([[0.03], [0.1], [0.3], [0.6], [0.95]])
    evidence = np.array([np.log(1 + stakes * (x - 1)) @ rows[used] for x in packings(used)])
    return float(evidence.max()) - math.log(evidence.size)


def mean_evidence(rows: Floats, total: Floats, squares: Floats) -> float:
    """That X averages more than 1, from Σ 1, Σ X and Σ X² in each unit, or in one entry if there are none.

    It rests on log(1 + λy) ≥ λy + (λ + log(1 − λ)) y² for y = X − 1 ≥ −1.
    """
    n, effect = rows.sum(), 1.0
    if len(rows) > 1:
        within = np.maximum(squares - total**2 / rows, 0).sum() / max(n - np.minimum(rows, 1).sum(), 1e-9)
        overall = squares.sum() / n - (total.sum() / n) ** 2
        effect = design_effects(rows, 1 - within / overall if overall > 1e-9 else 1).max()
    stakes = 0.8 / 2.0 ** np.arange(24)
    evidence = stakes * (total.sum() - n) + (stakes + np.log1p(-stakes)) * (squares - 2 * total + rows).sum()
    return float(evidence.max() / effect) - math.log(len(stakes))


def stickiness(units: Ints, grouping: Grouping) -> float:
    """1 if a unit's rows in a group all have one action, and 0 if they differ as often as any two there."""

    def disagreement(groups: Ints, pairs: Ints) -> float:
        both, same = (np.bincount(codes) @ (np.bincount(codes) - 1.0) for codes in (groups, pairs))
        return float(1 - same / both) if both else math.nan

    pairs, groups = grouping.pair_of_row, grouping.group_of_pair[grouping.pair_of_row]
    own = disagreement(*(numbered(units * (codes.max() + 1) + codes) for codes in (groups, pairs)))
    return 0.0 if math.isnan(own) else 1 - own / disagreement(groups, pairs) if own else 1.0


def design_effects(sizes: Floats | Ints, correlation: float) -> Floats:
    """How many of a unit's rows count as one draw, by Kish's 1 + ρ (m − 1). No unit counts as over three."""
    usual = sizes @ sizes / sizes.sum()
    return 1 + max(correlation, 0) * np.maximum(np.maximum(usual, sizes / 3) - 1, 0)
