"""Values and occupancies of a Markov chain, for ever or up to a time limit."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mclog.compiled import Bools, Floats
from mclog.mdp.equations import Equations
from mclog.stats.steps import stage_of

# Up to here an inverse is the quickest.
DENSE_STATES = 1_500
# The most multiplications in squaring a sparse matrix, which bounds its memory and its time.
_MOST_PRODUCTS = 30_000_000


class Series(NamedTuple):
    """Σ Mᵗ x and Σ t Mᵗ x over t = 0 … n − 1, and Mⁿ x."""

    total: Floats
    moment: Floats
    last: Floats


class Occupancy(NamedTuple):
    """Σ γᵗ Pr(Sₜ = s): in all, and within each stage of a time limit, over steps with a successor."""

    total: Floats
    by_stage: Floats
    mean_steps: list[int]  # of each stage


class Chain:
    """`moves[s, s′]` is the probability of a step. What a row lacks of 1 is that of ending."""

    def __init__(self, moves: sparse.csr_array, gamma: float, limit: int | None) -> None:
        self.size, self.limit = moves.shape[0], limit
        self.discounted = _dense_if_quicker(moves * gamma)
        small = limit is None and self.size <= DENSE_STATES
        self._equations = Equations((moves * gamma).toarray() if small else self.discounted)
        self._powers: list[Any] = []

    def values(self, rewards: Floats, taken: Sequence[int] = (0, 1), tolerance: float = 1e-12) -> Floats:
        """v = r + γ P v for each column of rewards, after each number of steps `taken` of the limit."""
        if self.limit is None:
            return np.stack([self._equations.solve(rewards, tolerance)] * len(taken))
        found, v, ahead = np.zeros((len(taken), *rewards.shape)), np.zeros_like(rewards), 0
        for place in np.argsort(taken)[::-1]:
            steps = max(self.limit - taken[place] - ahead, 0)
            earned, _, rewards = self._series(rewards, steps, transposed=False)
            found[place] = v = v + earned
            ahead += steps
        return found

    def occupancy(self, start: Floats, stages: int) -> Occupancy:
        if self.limit is None:
            total = np.maximum(self._equations.solve(start, 1e-12, transposed=True), 0)
            return Occupancy(total, total[None], [0])
        lengths = np.bincount(stage_of(np.arange(self.limit - 1), self.limit - 1, stages), minlength=stages)
        by_stage, means, now = np.zeros((stages, self.size)), [], start
        for stage, length in enumerate(lengths.tolist()):
            by_stage[stage], moment, now = self._series(now, length, transposed=True)
            mass = by_stage[stage].sum()
            means.append(round(lengths[:stage].sum() + moment.sum() / mass) if mass > 1e-18 else 0)
        return Occupancy(by_stage.sum(axis=0) + now, by_stage, means)

    def after(self, start: Floats, steps: int) -> Floats:
        """γᵗ Pr(Sₜ = s) at t = `steps`."""
        return self._series(start, steps, transposed=True, tolerance=1e-9).last

    def _series(self, x: Floats, steps: int, *, transposed: bool, tolerance: float = 1e-14) -> Series:
        """With M = γP, or its transpose. A long series is not summed step by step.

        Where states mix quickly, Mᵗ x soon keeps its shape and only shrinks, and the rest is a geometric
        series. Where they do not, M², M⁴, … are often no fuller than M.
        """
        total, moment, done = np.zeros_like(x), np.zeros_like(x), 0
        powers, rate = [self.discounted], None
        while left := int(steps - done):
            if done == 128:
                powers = self._powers = self._powers or _squares(self.discounted, self.limit or steps)
            strides = [(power.T if transposed else power).__matmul__ for power in powers]
            if done and left > 8:
                if (np.abs(x).max(axis=0) * left <= 1e-17 * np.abs(total).max(axis=0)).all():
                    return Series(total, moment, np.zeros_like(x))
                rate = _shrinkage(x, strides[0](x), tolerance)
            if rate is not None:
                strides = [partial(np.multiply, rate ** (2.0**k)) for k in range(left.bit_length())]
            count = left if len(strides) > 1 else min(left, 16 if done < 128 else 64)
            part = _summed(strides, x, count)
            total, moment, x = total + part.total, moment + part.moment + done * part.total, part.last
            done += count
        return Series(total, moment, x)


def _summed(strides: Sequence[Callable[[Floats], Floats]], x: Floats, steps: int) -> Series:
    """`strides[k]` applies M to the power 2ᵏ."""
    step, total, moment = strides[0], np.zeros_like(x), np.zeros_like(x)
    singles = steps % 2 if len(strides) > 1 else steps
    for t in range(singles):
        total += x
        moment += t * x
        x = step(x)
    if singles == steps:
        return Series(total, moment, x)
    even = _summed(strides[1:], x, steps // 2)
    odd = step(even.total)
    moment += 2 * (even.moment + step(even.moment)) + odd + singles * (even.total + odd)
    return Series(total + even.total + odd, moment, even.last)


def _shrinkage(x: Floats, following: Floats, tolerance: float) -> Floats | None:
    """The λ of each column, if `following` is λx."""
    size = np.abs(x).max(axis=0)
    rate = np.minimum(np.abs(following).sum(axis=0) / np.maximum(np.abs(x).sum(axis=0), 1e-300), 1)
    return None if (np.abs(following - rate * x) > tolerance * size).any() else rate


def _squares(matrix: Any, steps: int) -> list[Any]:
    """M, M², M⁴, …, up to the one that takes so many steps at the least cost."""

    def cost(power: Any) -> float:
        """Of one step, in sparse multiplications."""
        return 10_000 + float(power.nnz if sparse.issparse(power) else power.size / 4)

    powers, costs = [matrix], [steps * cost(matrix)]
    while steps := steps // 2:
        if sparse.issparse(matrix):
            work = np.diff(matrix.indptr)[matrix.indices].sum()
            if work > min(_MOST_PRODUCTS, costs[0] / 16):
                break
        elif len(matrix) ** 3 / 30 > min(costs):
            break
        powers.append(matrix := _dense_if_quicker(matrix @ matrix))
        costs.append(steps * cost(matrix))
    return powers[: np.argmin(costs) + 1]


def _dense_if_quicker(matrix: Any) -> Any:
    size = matrix.shape[0]
    quicker = sparse.issparse(matrix) and size <= DENSE_STATES and 8 * matrix.nnz > size**2
    return matrix.toarray() if quicker else matrix


def steps_to(moves: sparse.sparray, goals: Bools) -> Floats:
    """The fewest steps from each state to a goal: infinity where no path leads to one."""
    if goals.all() or not goals.any():
        return np.where(goals, 0.0, np.inf)
    from scipy.sparse.csgraph import dijkstra

    return np.asarray(dijkstra(moves.T, indices=np.flatnonzero(goals), unweighted=True, min_only=True))
