"""Values and occupancies of a Markov chain, for ever or up to a time limit."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from mclog.compiled import Bools, Floats
from mclog.stats.steps import stage_of

# Up to here an inverse is the quickest.
DENSE_STATES = 1_500
# Stands in for γ = 1, so that an exit too unlikely for a float leaves the system solvable.
_ALMOST_ONE = 1 - 1e-14


class Chain:
    """`moves[s, s′]` is the probability of a step. What a row lacks of 1 is that of ending."""

    def __init__(self, moves: sparse.csr_array, gamma: float, limit: int | None) -> None:
        self.size, self.limit = moves.shape[0], limit
        self.discounted = moves * (min(gamma, _ALMOST_ONE) if limit is None else gamma)
        self._factors: Any = None
        if self.size <= DENSE_STATES and (limit is None or 8 * moves.nnz > self.size**2):
            self.discounted = self.discounted.toarray()

    def values(self, rewards: Floats, taken: Sequence[int] = (0, 1), tolerance: float = 1e-12) -> Floats:
        """v = r + γ P v for each column of rewards, after each number of steps `taken` of the limit."""
        if self.limit is None:
            return np.stack([self._solved(rewards, tolerance, transposed=False)] * len(taken))
        found, v, left, settled = np.zeros((len(taken), *rewards.shape)), np.zeros_like(rewards), 0, False
        for place in np.argsort(taken)[::-1]:
            while left < self.limit - taken[place] and not settled:
                v, later, left = rewards + self.discounted @ v, v, left + 1
                settled = left % 16 == 0 and bool((np.abs(v - later) <= 1e-16 * np.abs(v).max(axis=0)).all())
            found[place] = v
        return found

    def occupancy(self, start: Floats, stages: int) -> tuple[Floats, Floats, list[int]]:
        """Σ γᵗ Pr(Sₜ = s): in all, and by stage for steps with a successor; and each stage's mean step."""
        if self.limit is None:
            total = np.maximum(self._solved(start, 1e-12, transposed=True), 0)
            return total, total[None], [0]
        by_stage, steps = np.zeros((stages, self.size)), np.zeros(stages)
        now, backwards = start, self.discounted.T
        for step, stage in enumerate(stage_of(np.arange(self.limit - 1), self.limit - 1, stages)):
            by_stage[stage] += now
            steps[stage] += step * now.sum()
            if (now := backwards @ now).sum() < 1e-18:
                break
        means = steps / np.maximum(by_stage.sum(axis=1), 1e-300)
        return by_stage.sum(axis=0) + now, by_stage, [round(mean) for mean in means]

    def after(self, start: Floats, steps: int) -> Floats:
        """γᵗ Pr(Sₜ = s) at t = `steps`."""
        now, backwards = start, self.discounted.T
        for left in reversed(range(steps)):
            before, now = now, backwards @ now
            decay = now.sum() / before.sum()
            # Once its shape has settled it only shrinks, which spares long episodes most of their steps.
            if now.sum() < 1e-12 or np.abs(now - decay * before).sum() < 1e-6 * now.sum():
                return now * decay**left
        return now

    @cached_property
    def _inverse(self) -> Floats:
        return np.linalg.inv(np.eye(self.size) - self.discounted)

    def _solved(self, constants: Floats, tolerance: float, *, transposed: bool) -> Floats:
        if self.size <= DENSE_STATES:
            return (self._inverse.T if transposed else self._inverse) @ constants
        if constants.ndim == 2:
            return np.column_stack([self._solved(c, tolerance, transposed=transposed) for c in constants.T])
        from scipy.sparse.linalg import LinearOperator, gmres, splu

        if self._factors is None:
            # Iteration is quick where states mix quickly, which is just where factors fill in.
            moves = self.discounted.T if transposed else self.discounted
            system = LinearOperator(moves.shape, lambda x: x - moves @ x, dtype=float)
            x = np.zeros(self.size)
            for _ in range(12):
                # Rounding leaves a residual in proportion to the solution, which long episodes make large.
                floor = 1e-14 * np.linalg.norm(x)
                x, failed = gmres(system, constants, x, rtol=tolerance, atol=floor, restart=30, maxiter=1)
                if not failed:
                    return x
            self._factors = splu((sparse.eye_array(self.size) - self.discounted).tocsc())
        return self._factors.solve(constants, "T" if transposed else "N")


def leading_to(moves: sparse.csr_array, goals: Bools) -> Bools:
    """The states from which some path leads to a goal."""
    if goals.all() or not goals.any():
        return goals
    from scipy.sparse.csgraph import dijkstra

    return np.isfinite(dijkstra(moves.T, indices=np.flatnonzero(goals), unweighted=True, min_only=True))
