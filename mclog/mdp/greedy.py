"""The best action of each state."""

import numpy as np

from mclog.compiled import Floats, Ints, kernel

# Values this close are a tie.
TIE = 1e-9


@kernel
def greedy_pairs(values: Floats, visits: Ints, states: Ints, order: Ints, count: int) -> Ints:
    """argmaxₐ q(s, a) as a pair's code, or −1 where every value is NaN.

    In a tie the pair with more visits wins, then the earlier in `order`.
    """
    highest, best = np.full(count, -np.inf), np.full(count, -1)
    for pair in order:
        if values[pair] > highest[states[pair]]:
            highest[states[pair]] = values[pair]
    for pair in order:
        state = states[pair]
        if values[pair] >= highest[state] - TIE and (best[state] < 0 or visits[pair] > visits[best[state]]):
            best[state] = pair
    return best
