"""How often each pair led to each state: sparse counts that merge."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mclog.compiled import Floats, Ints, kernel

Narrow = NDArray[np.int32]
Table = NDArray[np.uint32]
MOST_CELLS = 1 << 23
# Repeats wait until there are this many, or twice the distinct transitions. A hash table would miss the
# cache on every row, whereas a counting sort now and then streams through memory.
FEWEST_WAITING = 4_000_000
_ONCE_EACH = np.empty(0)


class _Chunk(NamedTuple):
    pairs: Narrow
    states: Narrow
    counts: Floats  # empty if each is 1


@kernel
def _count(sizes: Ints, pairs: Narrow) -> None:
    for pair in pairs:
        sizes[pair] += 1


@kernel
def _deal(
    places: Ints, out: Narrow, out_counts: Floats, pairs: Narrow, states: Narrow, counts: Floats
) -> None:
    for i in range(len(pairs)):
        place = places[pairs[i]]
        places[pairs[i]] += 1
        out[place] = states[i]
        if len(counts):
            out_counts[place] = counts[i]


@kernel
def _add_repeats(
    ends: Ints, states: Narrow, counts: Floats, single_ends: Ints, singles: Narrow, size: int
) -> tuple[Narrow, Narrow, Floats]:
    """Add up each pair's run of counted states and its run of single ones."""
    room = min(len(states) + len(singles), len(ends) * size) + 1
    out_pairs, out, out_counts = np.empty(room, np.int32), np.empty(room, np.int32), np.empty(room)
    totals, used = np.zeros(size), 0
    for pair in range(len(ends)):
        first = used
        for i in range(ends[pair - 1] if pair else 0, ends[pair]):
            out[used] = states[i]
            used += int(totals[states[i]] == 0)
            totals[states[i]] += counts[i]
        for i in range(single_ends[pair - 1] if pair else 0, single_ends[pair]):
            out[used] = singles[i]
            used += int(totals[singles[i]] == 0)
            totals[singles[i]] += 1
        for i in range(first, used):
            out_pairs[i], out_counts[i] = pair, totals[out[i]]
            totals[out[i]] = 0
    return out_pairs[:used], out[:used], out_counts[:used]


@kernel
def _recoded(codes: Narrow, new: Ints) -> Narrow:
    out = np.empty(len(codes), np.int32)
    for i in range(len(codes)):
        out[i] = new[codes[i]]
    return out


@kernel
def _successions(pairs: Ints, states: Ints, offsets: Ints) -> tuple[Narrow, Narrow]:
    size, row = len(pairs) - len(offsets) + 1, 0
    sources, destinations = np.empty(size, np.int32), np.empty(size, np.int32)
    for episode in range(len(offsets) - 1):
        for t in range(offsets[episode], offsets[episode + 1] - 1):
            sources[row], destinations[row] = pairs[t], states[t + 1]
            row += 1
    return sources, destinations


@kernel
def _add_to_table(
    table: Table, rows: Ints, columns: Ints, pairs: Narrow, states: Narrow, counts: Floats
) -> None:
    for i in range(len(pairs)):
        table[rows[pairs[i]], columns[states[i]]] += np.uint32(counts[i] if len(counts) else 1)


@kernel
def _listed(cells: Table, width: int, size: int) -> tuple[Narrow, Narrow, Floats]:
    used = 0
    pairs, states, counts = np.empty(size, np.int32), np.empty(size, np.int32), np.empty(size)
    for pair in range(len(cells) // width):
        for state in range(width):
            count = cells[pair * width + state]
            if count:
                pairs[used], states[used], counts[used] = pair, state, count
                used += 1
    return pairs, states, counts


class Transitions:
    """Counts of (Sₜ, Aₜ) → Sₜ₊₁ within episodes, for codes below `shape`: `chunks` plus `table`."""

    def __init__(self) -> None:
        self.chunks: list[_Chunk] = []
        self.table: Table = np.zeros((0, 0), np.uint32)
        self.shape, self.total, self._distinct = (0, 0), 0, 0

    def add(self, pairs: Ints, states: Ints, offsets: Ints, shape: tuple[int, int]) -> None:
        chunk = _Chunk(*_successions(pairs, states, offsets), _ONCE_EACH)
        self._grow(shape, len(chunk.pairs))
        self._append([chunk])

    def merge(self, other: Self, pairs: Ints, states: Ints) -> None:
        """`pairs` and `states` are the codes here of the other's."""
        self._grow((int(pairs.max(initial=-1)) + 1, int(states.max(initial=-1)) + 1), other.total)
        # A table is the quicker, while it is small and not mostly empty.
        if self.shape[0] * self.shape[1] <= min(MOST_CELLS, 8 * self.total) and self.total < 1 << 32:
            if self.table.shape != self.shape:
                self.table = np.pad(
                    self.table, [(0, more) for more in np.subtract(self.shape, self.table.shape)]
                )
            self.table[np.ix_(pairs[: len(other.table)], states[: other.table.shape[1]])] += other.table
            for chunk in other.chunks:
                _add_to_table(self.table, pairs, states, *chunk)
        else:
            chunks = [*other.chunks, other._tabled()]
            self._append(
                [_Chunk(_recoded(c.pairs, pairs), _recoded(c.states, states), c.counts) for c in chunks]
            )

    def _grow(self, shape: tuple[int, int], count: int) -> None:
        self.shape, self.total = (
            (max(self.shape[0], shape[0]), max(self.shape[1], shape[1])),
            self.total + count,
        )

    def _append(self, chunks: list[_Chunk]) -> None:
        self.chunks += chunks
        if sum(len(c.pairs) for c in self.chunks) > self._distinct + max(FEWEST_WAITING, 2 * self._distinct):
            self._compact()

    def _tabled(self) -> _Chunk:
        return _Chunk(
            *_listed(self.table.ravel(), max(self.table.shape[1], 1), int(np.count_nonzero(self.table)))
        )

    def _compact(self) -> None:
        single_ends, singles, _ = self._by_pair(counted=False)
        runs = *self._by_pair(counted=True), single_ends, singles
        self.chunks = [_Chunk(*_add_repeats(*runs, self.shape[1]))]
        self._distinct = len(self.chunks[0].pairs)

    def distinct(self, pairs: Ints, states: Ints) -> _Chunk:
        """Each transition once, with its count, under these codes and in the order of those of the pairs."""
        other = type(self)()
        other.merge(self, pairs, states)
        if other.table.size:
            return other._tabled()
        other._compact()
        return other.chunks[0]

    def _by_pair(self, *, counted: bool) -> tuple[Ints, Narrow, Floats]:
        chunks = [chunk for chunk in self.chunks if bool(len(chunk.counts)) == counted]
        sizes = np.zeros(self.shape[0], np.int64)
        for chunk in chunks:
            _count(sizes, chunk.pairs)
        places = np.cumsum(sizes) - sizes
        states, counts = np.empty(sizes.sum(), np.int32), np.empty(sizes.sum() if counted else 0)
        for chunk in chunks:
            _deal(places, states, counts, *chunk)
        return places, states, counts

    def __getstate__(self) -> dict[str, Any]:
        self._compact()
        return vars(self)
