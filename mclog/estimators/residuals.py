"""A second look at the log, with the model solved: what each step adds to its error, and the Markov test.

A step's residual is δ = r + γ v(s′) − q(s, a). To first order, the model's error is the sum of the residuals,
each times its pair's `weight`: the target's occupancy of the pair over the log's visits to it. If the state
is Markov, nothing that came before a step predicts its residual.
"""

from typing import NamedTuple, Self

import numpy as np

from mclog.compiled import Floats, Ints, kernel
from mclog.estimators.histories import Histories

# What may predict a residual, as a message names it.
SIGNS = (
    "the probability of the logged action",
    "the previous action",
    "the last few actions",
    "the earlier actions",
    "the step's number",
    "whether the step is the last",
    "the step before",
)
# The last has a test of its own.
_SIGNS = len(SIGNS) - 1
# In a pair with fewer visits, the residuals are mostly fitted away.
TESTED_VISITS = 5


class Terms(NamedTuple):
    """δ = r − `reward` + `onward` Σₖ share[s, k] later[s′, k] − `expected`, over an episode's stages k."""

    state: Ints
    reward: Floats
    onward: Floats
    expected: Floats
    weight: Floats
    advantage: Floats  # the error from each choice of action, where the policy is itself counted
    tested: Floats  # `weight`, or 0 for a pair that the test leaves out
    share: Floats
    later: Floats
    start: Floats  # the error from each first state
    limit: int  # 0 for none
    length: float  # of a typical episode


@kernel
def _sweep(
    sums: Floats, products: Floats, terms: Terms, pairs: Ints, reward: Floats, ratio: Floats, offsets: Ints
) -> tuple[Floats, Floats]:
    state, mean_reward, onward, expected, weight, advantage, tested, share, later, start, limit, length = (
        terms
    )
    errors, residuals = np.empty(len(offsets) - 1), np.empty(len(pairs))
    for episode in range(len(errors)):
        first, last = offsets[episode], offsets[episode + 1] - 1
        error, previous, recent, earlier = start[state[pairs[first]]], 0.0, 0.0, 1.0
        for t in range(first, last + 1):
            pair, at_limit = pairs[t], t - first + 1 == limit
            delta = reward[t] - mean_reward[pair]
            if not at_limit:
                ahead = 0.0
                for stage in range(share.shape[1] if t < last else 0):
                    ahead += share[state[pair], stage] * later[state[pairs[t + 1]], stage]
                delta += onward[pair] * ahead - expected[pair]
            error += weight[pair] * delta + advantage[pair]
            residuals[t] = delta
            # Ratios enter through bounded functions, so that no step decides the test alone.
            rho = min(ratio[t], 1e100)
            current, so_far = (rho - 1) / (rho + 1), (earlier - 1) / (earlier + 1)
            late = (t - first - length) / (t - first + length)
            signs, weighted = (current, previous, recent, so_far, late, 1.0 * at_limit), delta * tested[pair]
            sums[pair, 0] += delta * delta
            for sign in range(_SIGNS):
                product = signs[sign] * weighted
                products[0, sign] += product
                products[1, sign] += product * product
                sums[pair, 1 + sign] += signs[sign]
                sums[pair, 1 + _SIGNS + sign] += signs[sign] * signs[sign]
            previous, recent, earlier = current, 0.8 * recent + current, min(earlier * rho, 1e100)
        errors[episode] = error
    return errors, residuals


class Residuals:
    """Mergeable sums of one target's residuals."""

    def __init__(self, terms: Terms) -> None:
        # Where outcomes are certain, residuals are rounding, which may follow any pattern.
        self.rounding = 1e-9 * np.maximum(np.abs(terms.later).max(), np.abs(terms.reward).max())
        pairs = len(terms.state)
        self.histories = Histories(pairs, terms.limit, self.rounding)
        self.sums, self.products = np.zeros((pairs, 1 + 2 * _SIGNS)), np.zeros((2, _SIGNS))
        self.low = self.high = 0.0

    @property
    def squares(self) -> Floats:
        """Σδ² of each pair."""
        return self.sums[:, 0]

    def add(self, terms: Terms, pairs: Ints, reward: Floats, ratio: Floats, offsets: Ints) -> Floats:
        """Gives each episode's part of the error. The parts of the whole log sum to 0."""
        errors, residuals = _sweep(self.sums, self.products, terms, pairs, reward, ratio, offsets)
        self.histories.add(pairs, residuals, offsets)
        self.low, self.high = min(self.low, residuals.min()), max(self.high, residuals.max())
        return errors

    def merge(self, other: Self) -> None:
        self.histories.merge(other.histories)
        self.sums += other.sums
        self.products += other.products
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

    @np.errstate(all="ignore")
    def markov_statistics(self, terms: Terms, visits: Floats) -> Floats:
        """For each sign, its covariance with the weighted residuals within pairs, in standard errors."""
        totals, squares = self.sums[:, 1 : 1 + _SIGNS], self.sums[:, 1 + _SIGNS :]
        variances = terms.tested**2 * (self.squares / np.maximum(visits - 1, 1) + self.rounding**2)
        shuffled = variances @ np.maximum(squares - totals**2 / visits[:, None], 1e-9 * squares)
        # Where a few large residuals meet large signs, the sum has a Poisson tail and not a normal one.
        # Bennett's function of the excess in its squares converts the one to the other.
        excess = np.fmax(self.products[1] / (variances @ squares) - 1, 1e-4)
        shrinkage = 2 * ((1 + excess) * np.log1p(excess) - excess) / excess**2
        directed = np.abs(self.products[0]) * np.sqrt(shrinkage / shuffled)
        return np.nan_to_num(np.append(directed, self.histories.statistic(terms.tested > 0)))
