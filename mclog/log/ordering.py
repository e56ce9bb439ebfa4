"""Rows put in episode order by counting sorts: first into ranges of ids, and then within each range."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mclog.compiled import Ints, kernel, unsigned
from mclog.log.ids import plain_integers
from mclog.log.layout import RANK

# As polars numbers rows.
Rows = NDArray[np.uint32]


@kernel
def _counting_sort(keys: Ints, count: int, rows: Rows) -> tuple[Rows, Ints]:
    """`rows` by their keys, which are below `count`, with ties in the order given; and each key's end."""
    places = np.zeros(count + 1, np.int64)
    for key in keys:
        places[unsigned(key + 1)] += 1
    for key in range(count):  # with np.cumsum, numba would import scipy.linalg to load this
        places[key + 1] += places[key]
    ordered = np.empty(len(rows), np.uint32)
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


def _joined(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Frames whose columns were narrowed each in its own way."""
    is_alike = all(frame.dtypes == frames[0].dtypes for frame in frames)
    return pl.concat(frames, how="vertical" if is_alike else "vertical_relaxed", rechunk=True)


def _coded(column: pl.Series) -> tuple[pl.Series, Ints]:
    """The distinct values, and each row's place among them."""
    coded = column.to_arrow(compat_level=pl.CompatLevel.newest()).dictionary_encode()
    distinct = pl.Series(column.name, coded.dictionary)
    codes = pl.Series(coded.indices).fill_null(len(distinct)).to_numpy().astype(np.int64)
    return distinct.extend_constant(None, int(column.has_nulls())), codes


def _buckets(ids: pl.Series, bounds: pl.Series) -> Ints:
    if (integers := _integers(bounds)) is None or (values := _integers(ids)) is None:
        return bounds.search_sorted(ids, "right").to_numpy().astype(np.int64)
    return _bounds_reached(integers, values)


def grouped(frame: pl.DataFrame, buckets: Ints, count: int) -> list[pl.DataFrame]:
    """For each bucket its rows, in their order."""
    rows, ends = _counting_sort(buckets, count, np.arange(frame.height, dtype=np.uint32))
    ordered = _narrowed(frame)[pl.Series(rows)]
    return [ordered[start:end] for start, end in pairwise([0, *ends.tolist()])]


def dealt(frames: Iterable[pl.DataFrame], bounds: pl.Series) -> dict[int, list[pl.DataFrame]]:
    """The rows in their order, under the number of `bounds` that their id has reached.

    A bucket gets a frame of rows. If ids are text, which is dear to move and compare, it gets a frame of ids
    too, and a row holds only its id's place there.
    """
    count = len(bounds) + 1
    rows: list[list[pl.DataFrame]] = []
    texts: list[list[pl.DataFrame]] = []
    filled = np.zeros(count, np.int64)
    for frame in frames:
        if bounds.dtype != pl.String:
            rows.append(grouped(frame, _buckets(frame["episode"], bounds), count))
            continue
        ids, codes = _coded(frame["episode"])
        buckets = _buckets(ids, bounds)
        texts.append(grouped(ids.to_frame(), buckets, count))
        places = pl.Series("episode", _next_places(buckets, filled).take(codes))
        rows.append(grouped(frame.with_columns(places), buckets.take(codes), count))
    return {
        bucket: [_joined([slices[bucket] for slices in kind]) for kind in (rows, texts) if kind]
        for bucket in range(count)
        if any(slices[bucket].height for slices in rows)
    }


@kernel
def _next_places(buckets: Ints, filled: Ints) -> Ints:
    """The place of each item in its bucket, after the `filled` places, which grow."""
    places = np.empty(len(buckets), np.int64)
    for item, bucket in enumerate(buckets):
        places[item] = filled[bucket]
        filled[bucket] += 1
    return places


def _places(column: pl.Series) -> Ints:
    """Integers from 0 to a few times the rows, in the order of the values, with nulls last."""
    values = _integers(column)
    if values is not None and int(values.max()) - int(values.min()) < 4 * len(values):
        return values - values.min()
    if values is None and column.dtype != pl.String:
        return _ranks(column)
    distinct, codes = _coded(column.to_physical())
    return _ranks(distinct).take(codes)


def _ranks(column: pl.Series) -> Ints:
    rows = column.arg_sort(nulls_last=True)
    ranks = np.empty(len(column), np.int64)
    ranks[rows.to_numpy()] = column.gather(rows).rle_id().to_numpy()
    return ranks


def sorted_slices(
    bucket: Sequence[pl.DataFrame], schema: pl.Schema, order: str | None, size: int
) -> Iterator[pl.DataFrame]:
    """The frames that were `dealt` to a bucket, by id and then by `order`, with ties in their present order.

    They come as whole episodes, about `size` rows at a time, in the types of `schema`.
    """
    is_text = schema["episode"] == pl.String
    frame = _joined(bucket[::2] if is_text else bucket)
    if is_text:
        ids = pl.concat(bucket[1::2], rechunk=True)["episode"]
        starts = np.cumsum([0, *(texts.height for texts in bucket[1:-1:2])])
        codes = frame["episode"].to_numpy() + np.repeat(starts, [rows.height for rows in bucket[::2]])
        frame, keys = frame.with_columns(pl.Series("episode", codes)), [_places(ids).take(codes)]
    else:
        keys = [_places(frame["episode"])]
    # Most unordered logs are written in the order of time.
    if order and not (frame[order].dtype.is_temporal() and frame[order].is_sorted(nulls_last=True)):
        keys.insert(0, _places(frame[order]))
    rows = np.arange(frame.height, dtype=np.uint32)
    for places in keys:
        rows, ends = _counting_sort(places, int(places.max()) + 1, rows)
    cuts = np.unique([0, *ends[ends.searchsorted(np.arange(size, frame.height, size))], frame.height])
    for start, stop in pairwise(cuts):
        part = frame[pl.Series(rows[start:stop])]
        if is_text:
            part = part.with_columns(
                ids.gather(part["episode"]), pl.Series(RANK, keys[-1].take(rows[start:stop]))
            )
        yield part.cast(schema)
