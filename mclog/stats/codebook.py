"""Dense codes for (parent code, 64-bit value), numbered in order of first appearance."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mclog.compiled import Ints, kernel, read_only, subroutine, unsigned
from mclog.stats.growth import grown

# `code` counts from 1 here, so that a zeroed place is free.
_SLOT = np.dtype([("value", np.int64), ("parent", np.int32), ("code", np.int32)])
_Slots = NDArray[np.void]
_Grid = NDArray[np.int32]
# Uncompiled, only numpy's integers wrap around as compiled ones do.
_Word = np.int64 | Any
# A grid starts with at most so many places. One that is narrow has room for any parent, as it grows.
_MOST_PLACES, _NARROW = 1 << 23, 16


@subroutine
def _find(slots: _Slots, parent: _Word, value: _Word) -> Any:
    """The slot that holds the key, or else the free one where it belongs."""
    mixed = (value ^ (value >> 32)) * np.int64(-0x61C8864680B583EB) + parent * np.int64(-0x3E56E0DE5C6A4E25)
    at: Any = (mixed >> 32) & (len(slots) - 1)
    while slots[at]["code"] and (slots[at]["value"] != value or slots[at]["parent"] != parent):
        at = (at + 1) & (len(slots) - 1)
    return at


@kernel
def _encode(
    grid: _Grid, slots: _Slots, room: int, count: int, parents: Ints, values: Ints, codes: Ints, firsts: Ints
) -> tuple[int, int, int]:
    """Look up or insert keys until `room` slots are used: (rows done, codes added, room left)."""
    added, height, width = 0, unsigned(grid.shape[0]), unsigned(grid.shape[1])
    for row in range(len(values)):
        value, parent = values[row], parents[row] if len(parents) else np.int64(0)
        if unsigned(value) < width and unsigned(parent) < height:
            code = grid[unsigned(parent), unsigned(value)]
            if not code:
                firsts[added] = row
                added += 1
                code = grid[unsigned(parent), unsigned(value)] = count + added
        else:
            slot = slots[_find(slots, parent, value)]
            if not slot["code"]:
                if not room:
                    return row, added, room
                firsts[added] = row
                added, room = added + 1, room - 1
                slot["value"], slot["parent"], slot["code"] = value, parent, count + added
            code = slot["code"]
        codes[row] = code - 1
    return len(values), added, room


@kernel
def _move(slots: _Slots, larger: _Slots) -> None:
    for old in range(len(slots)):
        if slots[old]["code"]:
            larger[_find(larger, np.int64(slots[old]["parent"]), slots[old]["value"])] = slots[old]


def _grid_for(parents: Ints, values: Ints) -> _Grid:
    """Room for keys a few times larger than these, if they are small."""
    height, width = int(parents.max(initial=0)) + 1, 2 * max(int(values.max()), 0) + 2
    height *= 4 if len(parents) and width > _NARROW else 1
    fits = width <= _NARROW or height * width <= min(_MOST_PLACES, 256 * len(values))
    return np.zeros((height, width) if fits else (0, 0), np.int32)


class Codebook:
    """Small keys, as most are, index a grid, which the first ones size. The others go to a hash table."""

    def __init__(self) -> None:
        self.grid: _Grid = np.zeros((0, 0), np.int32)
        self.slots, self.room, self.count = np.zeros(64, _SLOT), 32, 0

    def encode(self, parents: Ints, values: Ints) -> tuple[Ints, Ints]:
        """The codes, and the row at which each new one first appears. `parents` may be empty."""
        if len(values) and not self.count:
            self.grid = _grid_for(parents, values)
        if 0 < self.grid.shape[1] <= _NARROW:
            self.grid = grown(self.grid, int(parents.max(initial=0)) + 1)
        values = read_only(values)
        codes, firsts = np.empty(len(values), np.int64), np.empty(len(values), np.int64)
        start = new = 0
        while True:
            rest = parents[start:], values[start:], codes[start:], firsts[new:]
            done, added, self.room = _encode(self.grid, self.slots, self.room, self.count, *rest)
            firsts[new : new + added] += start
            start, new, self.count = start + done, new + added, self.count + added
            if start == len(values):
                return codes, firsts[:new]
            larger = np.zeros(len(self.slots) * (8 if len(self.slots) < 1 << 18 else 2), _SLOT)
            _move(self.slots, larger)
            self.slots, self.room = larger, (len(larger) - len(self.slots)) // 2
