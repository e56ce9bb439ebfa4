"""How often each pair led to each state: sparse counts that merge."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mclog.compiled import Floats, Ints, kernel

Narrow = NDArray[np.int32]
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


class Transitions:
    """Counts of (Sₜ, Aₜ) → Sₜ₊₁ within episodes, for codes below `shape`."""

    def __init__(self) -> None:
        self.chunks: list[_Chunk] = []
        self.shape, self._distinct = (0, 0), 0

    def add(self, pairs: Ints, states: Ints, offsets: Ints, shape: tuple[int, int]) -> None:
        self._append([_Chunk(*_successions(pairs, states, offsets), _ONCE_EACH)], shape)

    def merge(self, other: Self, pairs: Ints, states: Ints) -> None:
        """`pairs` and `states` are the codes here of the other's."""
        shape = int(pairs.max(initial=-1)) + 1, int(states.max(initial=-1)) + 1
        chunks = [
            _Chunk(_recoded(c.pairs, pairs), _recoded(c.states, states), c.counts) for c in other.chunks
        ]
        self._append(chunks, shape)

    def _append(self, chunks: list[_Chunk], shape: tuple[int, int]) -> None:
        self.chunks += chunks
        self.shape = max(self.shape[0], shape[0]), max(self.shape[1], shape[1])
        if sum(len(c.pairs) for c in self.chunks) > self._distinct + max(FEWEST_WAITING, 2 * self._distinct):
            self.distinct()

    def distinct(self) -> _Chunk:
        """Each transition once, with its count, in the order of the pairs."""
        single_ends, singles, _ = self._by_pair(counted=False)
        runs = *self._by_pair(counted=True), single_ends, singles
        self.chunks = [_Chunk(*_add_repeats(*runs, self.shape[1]))]
        self._distinct = len(self.chunks[0].pairs)
        return self.chunks[0]

    def renumbered(self, pairs: Ints, states: Ints) -> _Chunk:
        """The distinct transitions under other codes, in the order of those of the pairs."""
        other = type(self)()
        other.merge(self, pairs, states)
        return other.distinct()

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
        self.distinct()
        return vars(self)
