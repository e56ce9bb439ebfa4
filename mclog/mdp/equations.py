"""Solving x = b + M x, where the rows of M sum to at most 1, in time about linear in M's entries."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy import sparse

from mclog.compiled import Bools, Floats

# Eliminating states goes on until so few are left, or the matrix has grown by this factor, or a round removes
# less than this share of them.
FEW_STATES, GROWTH, LEAST_PROGRESS = 300, 2, 0.05


class Equations:
    """A small system is inverted. A large one is iterated, which is quick where its states mix quickly.

    Corridors, grids and loops mix slowly, but their states have few neighbours, and can be eliminated with
    little fill-in. So whenever iteration stalls, such states go, and the smaller system is iterated
    for longer. Every step is short, which lets Ctrl-C through.
    """

    def __init__(self, matrix: sparse.csr_array | Floats, iterations: int = 50) -> None:
        self.matrix, self.iterations = matrix, iterations
        self._eliminated: list[Elimination] = []
        self._rest: Equations | None = None

    def solve(self, b: Floats, tolerance: float, *, transposed: bool = False) -> Floats:
        """x for each column of b, with Mᵀ in place of M if `transposed`."""
        if isinstance(self.matrix, np.ndarray):
            return (self._inverse.T if transposed else self._inverse) @ b
        if not np.isfinite(b).all():
            return np.full(b.shape, np.nan)
        if b.ndim == 2:
            return np.column_stack([self.solve(column, tolerance, transposed=transposed) for column in b.T])
        if self._rest is None:
            matrix = self.matrix.T if transposed else self.matrix
            if (x := _iterated(matrix, b, tolerance, self.iterations)) is not None:
                return x
            self._rest = self._reduced()
        restorers = []
        for elimination in self._eliminated:
            b, restore = elimination.fold(b, transposed)
            restorers.append(restore)
        x = self._rest.solve(b, tolerance, transposed=transposed)
        for restore in reversed(restorers):
            x = restore(x)
        return x

    @cached_property
    def _inverse(self) -> Floats:
        with suppress(np.linalg.LinAlgError):  # a chance of ending was lost in rounding
            return np.linalg.inv(np.eye(len(self.matrix)) - self.matrix)
        return np.full(self.matrix.shape, np.nan)

    def _reduced(self) -> "Equations":
        matrix: sparse.csr_array = self.matrix
        most, progress = GROWTH * matrix.nnz, 1.0
        while matrix.shape[0] > FEW_STATES and matrix.nnz <= most and progress >= LEAST_PROGRESS:
            self._eliminated.append(elimination := Elimination(matrix))
            matrix, progress = elimination.remainder(matrix), elimination.gone.mean()
        few = matrix.shape[0] <= FEW_STATES or 8 * matrix.nnz > matrix.shape[0] ** 2
        return Equations(matrix.toarray() if few else matrix, 10 * self.iterations)


class Elimination:
    """One round of Gaussian elimination: some states go, of which no two are neighbours."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self.gone = gone = _cheapest(matrix)
        self.stays = 1 / (1 - matrix.diagonal()[gone])  # the expected length of a stay
        self.into, self.out_of = matrix[~gone][:, gone], matrix[gone][:, ~gone]

    def remainder(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """The moves among the other states, direct or by way of one that went."""
        return matrix[~self.gone][:, ~self.gone] + self.into @ sparse.diags_array(self.stays) @ self.out_of

    def fold(self, b: Floats, transposed: bool) -> tuple[Floats, Callable[[Floats], Floats]]:
        """The remainder's b, and a function from its solution to the whole."""
        into, out_of = (self.out_of.T, self.into.T) if transposed else (self.into, self.out_of)

        def restore(rest: Floats) -> Floats:
            x = np.empty(len(b))
            x[~self.gone], x[self.gone] = rest, self.stays * (b[self.gone] + out_of @ rest)
            return x

        return b[~self.gone] + into @ (self.stays * b[self.gone]), restore


def _cheapest(matrix: sparse.csr_array) -> Bools:
    """The states that would add fewer entries than any of their neighbours, by Markowitz's count."""
    size, (source, destination) = matrix.shape[0], matrix.nonzero()
    source, destination = source[source != destination], destination[source != destination]
    fill = np.bincount(source, minlength=size) * np.bincount(destination, minlength=size)
    cost = (fill + 0.5) * np.random.default_rng(size).uniform(1, 2, size)  # chance breaks ties
    cheapest = np.ones(size, bool)
    cheapest[np.where(cost[source] > cost[destination], source, destination)] = False
    return cheapest


def _iterated(matrix: sparse.sparray, b: Floats, tolerance: float, iterations: int) -> Floats | None:
    """By BiCGSTAB, or None if so many iterations are too few."""
    from scipy.sparse.linalg import LinearOperator, bicgstab

    system = LinearOperator(matrix.shape, lambda x: x - matrix @ x, dtype=float)
    x, residual = np.zeros(len(b)), b
    # The method can break down, and its own account of the residual drifts, so it may need a fresh start.
    for _ in range(4):
        size = np.abs(residual).max()
        # Rounding leaves a residual in proportion to the solution, which long episodes make large.
        if size <= max(tolerance * np.abs(b).max(), 4e-15 * np.abs(x).max()):
            return x
        with np.errstate(all="ignore"):
            step, outcome = bicgstab(system, residual / size, rtol=max(tolerance, 1e-8), maxiter=iterations)
            x = x + size * step
        if outcome > 0 or not np.isfinite(x).all():
            break
        residual = b - system @ x
    return None
