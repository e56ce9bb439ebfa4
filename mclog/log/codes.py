"""Labels as dense integer codes, numbered in order of first appearance."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mclog.compiled import Ints, kernel
from mclog.errors import MclogError
from mclog.estimators.cells import grown
from mclog.log.batch import Batch, remembered

MOST_PAIRS = 50_000_000

# `code` counts from 1 here, so that a zeroed slot is free.
_SLOT = np.dtype([("value", np.int64), ("parent", np.int32), ("code", np.int32)])
_NO_PARENTS = np.empty(0, np.int64)


@kernel
def _encode(
    slots: NDArray[np.void], count: int, parents: Ints, values: Ints, codes: Ints, firsts: Ints
) -> tuple[int, int]:
    """Look up or insert each (parent, value), until half the slots are used: (rows done, codes added)."""
    mask, shift, added = len(slots) - 1, 64 - round(np.log2(len(slots))), 0
    for row in range(len(values)):
        value, parent = values[row], parents[row] if len(parents) else np.int64(0)
        at = ((value ^ (value >> 32)) * -0x61C8864680B583EB + parent * -0x3E56E0DE5C6A4E25) >> shift
        slot = slots[at & mask]
        while slot["code"] and (slot["value"] != value or slot["parent"] != parent):
            at += 1
            slot = slots[at & mask]
        if not slot["code"]:
            if 2 * (count + added) >= len(slots):
                return row, added
            firsts[added] = row
            added += 1
            slot["value"], slot["parent"], slot["code"] = value, parent, count + added
        codes[row] = slot["code"] - 1
    return len(values), added


class _Book:
    """A hash table from (parent code, 64-bit value) to a code."""

    def __init__(self) -> None:
        self.slots, self.count = np.zeros(1 << 14, _SLOT), 0

    def encode(self, parents: Ints, values: Ints) -> tuple[Ints, Ints]:
        """The codes, and the row at which each new one first appears."""
        values = values.view()
        values.flags.writeable = False  # as Arrow's are: one compiled signature serves both
        codes, firsts = np.empty(len(values), np.int64), np.empty(len(values), np.int64)
        start = new = 0
        while True:
            rest = parents[start:], values[start:], codes[start:], firsts[new:]
            done, added = _encode(self.slots, self.count, *rest)
            firsts[new : new + added] += start
            start, new, self.count = start + done, new + added, self.count + added
            if start == len(values):
                return codes, firsts[:new]
            self._double()

    def _double(self) -> None:
        used = np.flatnonzero(self.slots["code"])
        places = np.empty(self.count, np.int64)
        places[self.slots["code"][used] - 1] = used
        parents, values = self.slots["parent"][places].astype(np.int64), self.slots["value"][places]
        self.slots, self.count = np.zeros(len(self.slots) * (4 if self.count < 1 << 18 else 2), _SLOT), 0
        self.encode(parents, values)


def _as_integers(column: pl.Series) -> Iterator[Ints]:
    """One or two integer arrays that are equal where the labels are, within this process."""
    dtype = column.dtype
    if dtype.is_float():
        yield (column.cast(pl.Float64).to_numpy() + 0.0).view(np.int64)  # adding 0 turns −0 into 0
    elif dtype.is_nested() or dtype in (pl.Binary, pl.Decimal, pl.Int128, pl.UInt128):
        yield from (column.hash(seed).to_numpy().view(np.int64) for seed in (1, 2))
    else:
        yield column.to_physical().to_numpy().astype(np.int64, copy=False)


class Codes:
    """Codes for the distinct rows of some columns, optionally within the codes of others (`parents`)."""

    def __init__(self) -> None:
        self.count = 0
        self.parents: Ints = np.empty(0, np.int64)
        self._books: list[_Book] = []
        # Text is held as Categorical, which also keeps polars' numbering of it alive.
        self._labels: list[pl.DataFrame] = []

    def encode(self, labels: pl.DataFrame, parents: Ints = _NO_PARENTS) -> Ints:
        if pl.String in labels.dtypes:
            labels = pl.DataFrame([c.cast(pl.Categorical) if c.dtype == pl.String else c for c in labels])
        codes = parents
        for level, values in enumerate(values for column in labels for values in _as_integers(column)):
            if level == len(self._books):
                self._books.append(_Book())
            codes, firsts = self._books[level].encode(codes, values)
        if len(firsts):
            self._labels.append(labels[firsts])
            if len(parents):
                self.parents = grown(self.parents, self.count + len(firsts))
                self.parents[self.count : self.count + len(firsts)] = parents[firsts]
            self.count += len(firsts)
        if self.count > MOST_PAIRS:
            raise MclogError(
                f"the log has more than {MOST_PAIRS:,} distinct states or pairs, which is the limit. "
                "Name fewer columns with --state, or group values with --bins."
            )
        return codes

    def held(self) -> pl.DataFrame:
        """Row i is the label of code i, as it is held here."""
        if len(self._labels) > 1:
            self._labels = [pl.concat(self._labels, rechunk=True)]
        return self._labels[0]

    def labels(self, codes: Ints | None = None) -> pl.DataFrame:
        """The labels of these codes, or of all in order."""
        return with_plain_text(self.held() if codes is None else self.held()[codes])

    def absorb(self, other: Self, parents: Ints | None = None) -> Ints:
        """Learn another's labels, and give their codes here. `parents` are the codes here of its parents."""
        if not other.count:
            return np.empty(0, np.int64)
        return self.encode(
            other.held(), _NO_PARENTS if parents is None else parents[other.parents[: other.count]]
        )

    def __getstate__(self) -> dict[str, Any]:
        # Another process numbers text and hashes lists in its own way, so the tables do not travel.
        return {**vars(self), "_books": []}


def with_plain_text(frame: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([c.cast(pl.String) if c.dtype == pl.Categorical else c for c in frame])


class Recoding(NamedTuple):
    """The codes, in one summary, of another's states and pairs."""

    states: Ints
    pairs: Ints


class PairCodes:
    """Codes for states, and for actions within them. A log with no state column has the one state 0."""

    def __init__(self) -> None:
        self.states, self.pairs = Codes(), Codes()

    @property
    def state_count(self) -> int:
        return max(self.states.count, 1)

    @property
    def state_of_pair(self) -> Ints:
        return self.pairs.parents[: self.pairs.count]

    def state_labels(self, codes: Ints | None = None) -> pl.DataFrame:
        return self.states.labels(codes) if self.states.count else pl.DataFrame()

    def pair_labels(self, codes: Ints | None = None) -> pl.DataFrame:
        """The state's columns and `action`."""
        states = self.state_labels(self.state_of_pair if codes is None else self.state_of_pair[codes])
        return pl.DataFrame([*states, *self.pairs.labels(codes)])

    def absorb(self, other: Self) -> Recoding:
        states = self.states.absorb(other.states) if other.states.count else np.zeros(1, np.int64)
        return Recoding(states, self.pairs.absorb(other.pairs, states))


class CodedBatch:
    """A batch whose states and pairs get their codes when first asked for."""

    def __init__(self, batch: Batch, codes: PairCodes) -> None:
        self.batch, self.codes = batch, codes

    @remembered
    def states(self) -> Ints:
        labels = self.batch.states
        return self.codes.states.encode(labels) if labels.width else np.zeros(self.batch.steps, np.int64)

    @remembered
    def pairs(self) -> Ints:
        return self.codes.pairs.encode(self.batch.frame["action"].to_frame(), self.states)
