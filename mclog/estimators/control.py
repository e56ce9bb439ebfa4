"""Off-policy Monte Carlo control with weighted importance sampling (Sutton & Barto, §5.7)."""

import math
from typing import NamedTuple

import numpy as np

from mclog.compiled import Floats, Ints, kernel, subroutine
from mclog.mdp.greedy import TIE


class Control(NamedTuple):
    """By pair: q, log C and the number of updates. By state: the greedy pair, or −1, and the highest q.

    W and C are held as logarithms, since a product of 1/b soon overflows.
    """

    q: Floats
    log_c: Floats
    updates: Ints
    best: Ints
    highest: Floats

    @classmethod
    def blank(cls, states: int, pairs: int) -> "Control":
        by_pair = np.zeros(pairs), np.full(pairs, -np.inf), np.zeros(pairs, np.int64)
        return cls(*by_pair, np.full(states, -1), np.full(states, -np.inf))


@subroutine
def _greedy(q: Floats, updates: Ints, pairs: Ints) -> tuple[int, float]:
    """The best of a state's pairs that have been updated, by the rule of `greedy_pairs`."""
    best, highest = -1, -math.inf
    for pair in pairs:
        if updates[pair]:
            highest = max(highest, q[pair])
    for pair in pairs:
        if updates[pair] > (updates[best] if best >= 0 else 0) and q[pair] >= highest - TIE:
            best = pair
    return best, highest


@kernel
def learn_backwards(
    control: Control,
    menu: Ints,
    spans: Ints,
    states: Ints,
    pairs: Ints,
    returns: Floats,
    log_b: Floats,
    offsets: Ints,
) -> None:
    """State s has the pairs menu[spans[s, 0] : spans[s, 1]], in the order of their actions."""
    q, log_c, updates, best, highest = control
    for episode in range(len(offsets) - 1):
        log_w = 0.0
        for t in range(offsets[episode + 1] - 1, offsets[episode] - 1, -1):
            state, pair = states[t], pairs[t]
            before = q[pair] if updates[pair] else -math.inf
            log_c[pair] = np.logaddexp(log_c[pair], log_w)
            q[pair] += math.exp(log_w - log_c[pair]) * (returns[t] - q[pair])
            updates[pair] += 1
            if max(before, q[pair]) >= highest[state] - TIE:
                best[state], highest[state] = _greedy(q, updates, menu[spans[state, 0] : spans[state, 1]])
            if pair != best[state]:
                break
            log_w -= log_b[t]
