"""Labels as dense integer codes, numbered in order of first appearance."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from mclog.compiled import Ints
from mclog.errors import MclogError
from mclog.io.dtypes import is_text
from mclog.io.labels import loose
from mclog.log.batch import Batch
from mclog.stats.codebook import Codebook
from mclog.stats.growth import grown
from mclog.wording import shown

MOST_PAIRS = 25_000_000

_NO_PARENTS = np.empty(0, np.int64)


def _as_integers(column: pl.Series) -> Iterator[Ints]:
    """One or two integer arrays that are equal where the labels are, within this process."""
    dtype = column.dtype
    if dtype.is_float():
        yield (column.cast(pl.Float64).to_numpy() + 0.0).view(np.int64)  # adding 0 turns −0 into 0
    elif dtype.is_nested() or dtype in (pl.Binary, pl.Decimal, pl.Int128, pl.UInt128):
        yield from (column.hash(seed).to_numpy().view(np.int64) for seed in (1, 2))
    elif column.has_nulls():
        yield column.to_physical().cast(pl.Int64, wrap_numerical=True).fill_null(-(2**63)).to_numpy()
    else:
        yield (column if dtype.is_integer() else column.to_physical()).to_numpy().astype(np.int64, copy=False)


class Codes:
    """Codes for the distinct rows of some columns, optionally within the codes of others (`parents`)."""

    def __init__(self) -> None:
        self.count = 0
        self.parents: Ints = np.empty(0, np.int64)
        self._books: list[Codebook] = []
        # Text is held as Categorical, which also keeps polars' numbering of it alive.
        self._labels: list[pl.DataFrame] = []

    def encode(self, labels: pl.DataFrame, parents: Ints = _NO_PARENTS) -> Ints:
        if pl.String in labels.dtypes:
            labels = pl.DataFrame([c.cast(pl.Categorical) if c.dtype == pl.String else c for c in labels])
        codes = parents
        for level, values in enumerate(values for column in labels for values in _as_integers(column)):
            if level == len(self._books):
                self._books.append(Codebook())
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


def plain_text(column: pl.Series) -> pl.Series:
    return column.cast(pl.String) if isinstance(column.dtype, pl.Categorical) else column


def with_plain_text(frame: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([plain_text(column) for column in frame])


class Recoding(NamedTuple):
    """The codes, in one summary, of another's states and pairs."""

    states: Ints
    pairs: Ints


class StateActionIndex:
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

    def states_of(self, batch: Batch) -> Ints:
        """The code of each row's state. New states get new codes."""
        return self.states.encode(batch.states) if batch.states.width else np.zeros(batch.steps, np.int64)

    def pairs_of(self, batch: Batch, states: Ints | None = None) -> Ints:
        """The code of each row's state and action. `states` spares coding those again."""
        states = self.states_of(batch) if states is None else states
        return self.pairs.encode(batch.columns["action"].to_frame(), states)

    def absorb(self, other: Self) -> Recoding:
        states = self.states.absorb(other.states) if other.states.count else np.zeros(1, np.int64)
        return Recoding(states, self.pairs.absorb(other.pairs, states))


def similar_labels(index: StateActionIndex) -> str | None:
    """A message about states or actions that differ only in letter case or a full stop, if there are any."""
    for column in (column for codes in (index.states, index.pairs) if codes.count for column in codes.held()):
        if is_text(column.dtype):
            labels = column.unique().cast(pl.String).drop_nulls()
            alike = pl.DataFrame({"key": loose(labels), "label": labels}).filter(
                pl.col("key").is_duplicated()
            )
            if alike.height:
                first, second = alike.sort("key", "label")["label"][:2]
                return (
                    f'{shown(column.name)} has the labels "{shown(first)}" and "{shown(second)}", which '
                    "differ only in letter case or a full stop. If they mean the same, spell them alike."
                )
    return None
