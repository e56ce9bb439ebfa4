"""The greedy action, argmaxₐ q(s, a), by one rule for tables, planners and learners."""

from collections.abc import Iterable

import numpy as np

from mclog.compiled import Floats, Ints, kernel, subroutine

# Values this close are a tie.
TIE = 1e-9
# Why a greedy action may say less than it seems to.
ONLY_ACTION_TRIED, TIED = "only action tried", "tie"
GREEDY_NOTES = None, ONLY_ACTION_TRIED, TIED


@subroutine
def greedy_among(q: Floats, visits: Ints, pairs: Iterable[int], tie: float = TIE) -> tuple[int, float]:
    """The greedy one of a state's pairs, given as an array or a range, and the highest q.

    In a tie the pair with more visits wins, then the earlier. NaN marks an action that is out of the running,
    and the pair is −1 if all are.
    """
    best, highest = -1, -np.inf
    for pair in pairs:
        if q[pair] > highest:
            highest = q[pair]
    for pair in pairs:
        if q[pair] >= highest - tie and (best < 0 or visits[pair] > visits[best]):
            best = pair
    return best, highest


@kernel
def _choose(best: Ints, q: Floats, visits: Ints, states: Ints, order: Ints, tie: float) -> None:
    first = 0
    for end in range(1, len(order) + 1):
        state = states[order[first]]
        if end == len(order) or states[order[end]] != state:
            best[state], _ = greedy_among(q, visits, order[first:end], tie)
            first = end


def greedy_pairs(q: Floats, visits: Ints, states: Ints, order: Ints, count: int, tie: float = TIE) -> Ints:
    """The greedy pair of each of `count` states. `order` lists the pairs state by state, then by action."""
    _choose(best := np.full(count, -1), q, visits, states, order, tie)
    return best


def greedy_notes(q: Floats, states: Ints, count: int) -> Ints:
    """For each state, the place of its note in GREEDY_NOTES."""
    highest = np.full(count, -np.inf)
    np.fmax.at(highest, states, q)
    tried, tied = (np.bincount(states, among, count) for among in (~np.isnan(q), q >= highest[states] - TIE))
    return (tried == 1) + 2 * (tied > 1)
