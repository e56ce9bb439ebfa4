"""Rows put in episode order by counting sorts: first into ranges of ids, and then within each range."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mclog.compiled import Ints, kernel, unsigned
from mclog.log.ids import plain_integers

# As polars numbers rows.
Rows = NDArray[np.uint32]


@kernel
def _counting_sort(keys: Ints, count: int, rows: Rows) -> tuple[Rows, Ints]:
    """`rows` by their keys, which are below `count`, with ties in the order given; and each key's end."""
    places = np.zeros(count + 1, np.int64)
    for key in keys:
        places[unsigned(key + 1)] += 1
    places, ordered = np.cumsum(places), np.empty(len(rows), np.uint32)
    for row in rows:
        key = unsigned(keys[row])
        ordered[unsigned(places[key])] = row
        places[key] += 1
    return ordered, places[:count]


@kernel
def _bounds_reached(bounds: Ints, values: Ints) -> Ints:
    """`searchsorted` without its branches, which shuffled values defeat."""
    found, size = np.zeros(len(values), np.int64), len(bounds) + 1
    while size > 1:
        half = size >> 1
        for row in range(len(values)):
            found[row] += half & -np.int64(bounds[unsigned(found[row] + half - 1)] <= values[row])
        size -= half
    return found


def _integers(column: pl.Series) -> Ints | None:
    """Whole numbers and times as integers in the same order, and None for anything else."""
    return plain_integers(column.to_physical() if column.dtype.is_temporal() else column)


def _narrowed(frame: pl.DataFrame) -> pl.DataFrame:
    """Int64 columns in as few bytes as their values need, which halves a typical log."""

    def narrow(column: pl.Series) -> pl.Series:
        if column.dtype != pl.Int64 or (values := plain_integers(column)) is None:
            return column
        largest = max(int(values.max()), -1 - int(values.min()))
        return pl.Series(column.name, values.astype(np.min_scalar_type(-1 - largest)))

    return pl.DataFrame(map(narrow, frame))


def joined(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Frames whose columns were narrowed each in its own way."""
    schemas = [frame.dtypes for frame in frames]
    return pl.concat(
        frames, how="vertical" if schemas.count(schemas[0]) == len(frames) else "vertical_relaxed"
    )


def dealt(frames: Iterable[pl.DataFrame], bounds: pl.Series) -> dict[int, pl.DataFrame]:
    """The rows, in their order and `_narrowed`, under the number of `bounds` that their id has reached."""
    slices: dict[int, list[pl.DataFrame]] = {}
    integers = _integers(bounds)
    for frame in frames:
        if integers is None or (ids := _integers(frame["episode"])) is None:
            buckets = bounds.search_sorted(frame["episode"], "right").to_numpy().astype(np.int64)
        else:
            buckets = _bounds_reached(integers, ids)
        rows, ends = _counting_sort(buckets, len(bounds) + 1, np.arange(frame.height, dtype=np.uint32))
        grouped, sizes = _gathered(_narrowed(frame), rows), np.diff(ends, prepend=0)
        for bucket in np.flatnonzero(sizes).tolist():
            slices.setdefault(bucket, []).append(grouped.slice(ends[bucket] - sizes[bucket], sizes[bucket]))
    return {bucket: joined(parts) for bucket, parts in slices.items()}


def _places(column: pl.Series) -> Ints:
    """Integers from 0 to a few times the rows, in the order of the values, with nulls last."""
    values = _integers(column)
    if values is not None and int(values.max()) - int(values.min()) < 4 * len(values):
        return values - values.min()
    if column.has_nulls() or not (values is not None or column.dtype == pl.String):
        return _ranks(column)
    # Only the distinct values are compared.
    coded = column.to_physical().to_arrow(compat_level=pl.CompatLevel.newest()).dictionary_encode()
    return _ranks(pl.Series(coded.dictionary)).take(pl.Series(coded.indices).to_numpy())


def _ranks(column: pl.Series) -> Ints:
    rows = column.arg_sort(nulls_last=True)
    ranks = np.empty(len(column), np.int64)
    ranks[rows.to_numpy()] = column.gather(rows).rle_id().to_numpy()
    return ranks


def sorted_slices(frame: pl.DataFrame, keys: Sequence[str], size: int) -> Iterator[pl.DataFrame]:
    """The rows by these columns, with ties in their present order, `size` at a time."""
    rows = np.arange(frame.height, dtype=np.uint32)
    columns = (frame[name] for name in reversed(keys))
    # Most unordered logs are written in the order of time.
    for column in dropwhile(
        lambda column: column.dtype.is_temporal() and column.is_sorted(nulls_last=True), columns
    ):
        places = _places(column)
        rows, _ = _counting_sort(places, int(places.max()) + 1, rows)
    for start in range(0, frame.height, size):
        yield _gathered(frame, rows[start : start + size])


def _gathered(frame: pl.DataFrame, rows: Rows) -> pl.DataFrame:
    return frame[pl.Series(rows)]
