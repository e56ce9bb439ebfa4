"""How often each pair led to each state: sparse counts that merge."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mclog.compiled import Floats, Ints, kernel

Codes = NDArray[np.int32]
Table = NDArray[Any]  # of whole numbers, which take half the memory, until a step has a weight
# Counts are kept in a full table up to this size, unless it would be mostly empty.
MOST_CELLS = 1 << 23
# Steps wait to be counted until there are this many, or twice the distinct transitions so far.
FEWEST_WAITING = 4_000_000


class TransitionList(NamedTuple):
    """Pair `pairs[i]` led to state `states[i]`, `counts[i]` times."""

    pairs: Codes
    states: Codes
    counts: Floats


@kernel
def _successions(pairs: Ints, states: Ints, offsets: Ints) -> Codes:
    """Two rows: (Sₜ, Aₜ) and Sₜ₊₁, for every step but an episode's last."""
    steps, step = np.empty((2, len(pairs) - len(offsets) + 1), np.int32), 0
    for episode in range(len(offsets) - 1):
        for t in range(offsets[episode], offsets[episode + 1] - 1):
            steps[0, step], steps[1, step] = pairs[t], states[t + 1]
            step += 1
    return steps


@kernel
def _tally(table: Table, rows: Ints, columns: Ints, pairs: Codes, states: Codes, counts: Floats) -> None:
    for i in range(len(pairs)):
        table[rows[pairs[i]], columns[states[i]]] += counts[i]


class Transitions:
    """Counts of (Sₜ, Aₜ) → Sₜ₊₁ within episodes, for codes below `shape`: `table` plus `waiting`."""

    def __init__(self) -> None:
        self.waiting: list[TransitionList] = []
        self.table: Table = np.zeros((0, 0), np.uint32)
        self.shape, self.total, self._distinct = (0, 0), 0, 0

    def add(
        self, pairs: Ints, states: Ints, offsets: Ints, shape: tuple[int, int], weights: Floats | None = None
    ) -> None:
        """`weights` has one for each episode."""
        sources, destinations = _successions(pairs, states, offsets)
        counts = np.broadcast_to(1.0, len(sources))
        if weights is not None:
            counts, self.table = (
                np.repeat(weights, np.diff(offsets) - 1),
                self.table.astype(float, copy=False),
            )
        self._grow(shape, len(sources))
        self._wait([TransitionList(sources, destinations, counts)])

    def merge(self, other: Self, pairs: Ints, states: Ints) -> None:
        """`pairs` and `states` are the codes here of the other's."""
        self._grow((int(pairs.max(initial=-1)) + 1, int(states.max(initial=-1)) + 1), other.total)
        rows, columns = self.shape
        self.table = self.table.astype(np.result_type(self.table, other.table), copy=False)
        if rows * columns <= min(MOST_CELLS, 8 * self.total) and self.total < 1 << 32:
            if self.table.shape != self.shape:
                self.table = np.pad(self.table, [(0, n) for n in np.subtract(self.shape, self.table.shape)])
            self.table[np.ix_(pairs[: len(other.table)], states[: other.table.shape[1]])] += other.table
            for each in other.waiting:
                _tally(self.table, pairs, states, *each)
        else:
            new_pairs, new_states = pairs.astype(np.int32), states.astype(np.int32)
            lists = [*other.waiting, other._tabled()]
            self._wait([TransitionList(new_pairs[p], new_states[s], counts) for p, s, counts in lists])

    def distinct(self, pairs: Ints, states: Ints) -> TransitionList:
        """Each transition once, with its count, under these codes and in the order of those of the pairs."""
        recoded = type(self)()
        recoded.merge(self, pairs, states)
        if recoded.table.size:
            return recoded._tabled()
        recoded._add_up()
        return recoded.waiting[0]

    def _grow(self, shape: tuple[int, int], steps: int) -> None:
        self.shape = max(self.shape[0], shape[0]), max(self.shape[1], shape[1])
        self.total += steps

    def _wait(self, lists: list[TransitionList]) -> None:
        self.waiting += lists
        if sum(len(w.pairs) for w in self.waiting) > self._distinct + max(FEWEST_WAITING, 2 * self._distinct):
            self._add_up()

    def _tabled(self) -> TransitionList:
        cells = np.flatnonzero(self.table > 0).astype(np.int32)
        counts = self.table.take(cells).astype(float)
        return TransitionList(*np.divmod(cells, max(self.table.shape[1], 1)), counts)

    def _add_up(self) -> None:
        from scipy import sparse

        if self.waiting:
            pairs, states, counts = map(np.concatenate, zip(*self.waiting, strict=True))
            self.waiting = []
            summed = sparse.csr_array((counts, (pairs, states)), self.shape).tocoo()
            self.waiting, self._distinct = [TransitionList(summed.row, summed.col, summed.data)], summed.nnz

    def __getstate__(self) -> dict[str, Any]:
        self._add_up()
        return vars(self)
