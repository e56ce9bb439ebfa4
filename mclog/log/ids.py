"""Episode ids as integers that no library version changes, and the proof that no id comes twice."""

from collections.abc import Callable
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mclog.compiled import Bools, Ints, kernel, read_only, unsigned
from mclog.log.layout import FILE_NUMBER

_FIT_INT64 = pl.Int64, pl.Int32, pl.Int16, pl.Int8, pl.UInt32, pl.UInt16, pl.UInt8


def plain_integers(column: pl.Series) -> Ints | None:
    """Whole numbers with no null as an array, and None for anything else."""
    dtype = column.dtype
    if not isinstance(dtype, _FIT_INT64) or column.has_nulls():
        return None
    return read_only(column.to_numpy().astype(np.int64, copy=False))


def changes(ids: pl.Series) -> Bools:
    """For each row but the first, whether its id differs from the one before."""
    if (numbers := plain_integers(ids)) is not None:
        return numbers[1:] != numbers[:-1]
    return ids[1:].ne_missing(ids[:-1]).to_numpy()


@kernel
def _find_runs(keys: Ints, offsets: Ints) -> int:
    runs = 1
    for row in range(1, len(keys)):
        offsets[unsigned(runs)] = row
        runs += keys[unsigned(row)] != keys[unsigned(row - 1)]
    return runs


def run_offsets(ids: pl.Series) -> Ints:
    """Where each run of rows with one id starts, and where the last ends."""
    if (keys := plain_integers(ids)) is None:
        return np.flatnonzero(np.concatenate(([True], changes(ids), [True])))
    offsets = np.empty(len(keys) + 1, np.int64)
    runs = _find_runs(keys, offsets)
    offsets[0], offsets[runs] = 0, len(keys)
    return offsets[: runs + 1]


def mixed(keys: Ints) -> Ints:
    """The SplitMix64 finaliser: a one-to-one scramble of 64 bits."""
    bits = keys.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits.view(np.int64)


@kernel
def _fnv1a(data: NDArray[np.uint8], offsets: Ints) -> tuple[Ints, Bools]:
    """Each text's FNV-1a hash, and whether it may spell a number or begin with a date."""
    keys, numeric = np.empty(len(offsets) - 1, np.int64), np.empty(len(offsets) - 1, np.bool_)
    for i in range(len(keys)):
        start, stop = offsets[i], offsets[i + 1]
        key, letters = np.int64(-0x340D631B7BDDDCDB), False
        for at in range(start, stop):
            byte = np.int64(data[unsigned(at)])
            key = (key ^ byte) * np.int64(0x100000001B3)
            letters |= (byte > 57) & (byte | 32 != 101)  # after 9, and no e or E
        keys[i] = key
        numeric[i] = not letters or (stop - start >= 10 and data[start + 4] == data[start + 7] == 45)
    return keys, numeric


def _text_keys(text: pl.Series, of_numeric: Callable[[pl.Series, Ints], Ints]) -> Ints:
    """Hashes of the texts. `of_numeric` gets those that may be numbers or dates, and may replace theirs."""
    array = (text := text.fill_null("")).to_arrow(compat_level=pl.CompatLevel.oldest())
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    keys, numeric = _fnv1a(np.frombuffer(data or b"", np.uint8), bounds)
    if numeric.any():
        keys[numeric] = of_numeric(text.filter(pl.Series(numeric)), keys[numeric])
    return keys


def _keys_of_integers(text: pl.Series, hashes: Ints) -> Ints:
    integers = text.cast(pl.Int64, strict=False)
    whole = integers.cast(pl.String).eq_missing(text).to_numpy()
    return np.where(whole, integers.fill_null(0).to_numpy(), hashes)


def _keys_of_numbers_and_dates(text: pl.Series, _: Ints) -> Ints:
    if (dated := text.str.contains(r"^\d{4}-\d\d-\d\d([T ]\d\d:|$)")).any():
        text = text.str.replace_all(r"\D", "").str.strip_chars_end("0").zip_with(dated, text)
    numbers = text.cast(pl.Float64, strict=False)
    fractional = (numbers.is_not_null() & text.str.contains("[.eE]")).to_numpy()
    return np.where(fractional, stable_keys(numbers.fill_null(0)), stable_keys(text))


def stable_keys(labels: pl.Series) -> Ints:
    """A key for each label. A whole number is its own key, whether stored as an integer, a float or text."""
    dtype = labels.dtype
    if isinstance(dtype, pl.Struct):
        keys = np.zeros(len(labels), np.int64)
        for column in labels.struct.unnest():
            keys = mixed(keys) + stable_keys(column)
        return keys
    if dtype.is_float():
        numbers = labels.cast(pl.Float64).to_numpy()
        whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**63)
        return np.where(whole, np.where(whole, numbers, 0).astype(np.int64), numbers.view(np.int64))
    if (
        (dtype.is_integer() and dtype not in (pl.Int128, pl.UInt64))
        or dtype.is_temporal()
        or dtype == pl.Boolean
    ):
        return labels.to_physical().cast(pl.Int64).fill_null(0).to_numpy()
    if dtype.is_nested():
        labels = labels.to_frame("label").to_struct().struct.json_encode()
    text = labels.bin.encode("hex") if dtype == pl.Binary else labels.cast(pl.String)
    return _text_keys(text, _keys_of_integers)


def portable_keys(ids: pl.Series) -> Ints:
    """Keys that ids keep in any format and among any other files. Policy files rest on them."""
    if isinstance(ids.dtype, pl.Struct):
        parts = [portable_keys(field) for field in ids.struct.unnest() if field.name != FILE_NUMBER]
        return stable_keys(pl.DataFrame(parts).to_struct()) if len(parts) > 1 else parts[0]
    if ids.dtype.is_signed_integer() or ids.dtype.is_nested() or ids.dtype in (pl.Binary, pl.Duration):
        return stable_keys(ids)
    if (numbers := plain_integers(ids)) is not None:
        return numbers
    return _text_keys(ids.cast(pl.String), _keys_of_numbers_and_dates)


class Disorder(Exception):
    """The rows are not in episode order, or may not be."""


class SeenIds:
    """The keys of runs of rows. If none repeats, every run is a whole episode.

    Consecutive keys take no memory, and others eight bytes each. Two ids with one key only cost a sort.
    """

    def __init__(self) -> None:
        self.spans: list[tuple[int, int]] = []
        self.scattered = 0
        self._keys: list[Ints] = []

    def add(self, keys: Ints) -> None:
        if not (keys[1:] > keys[:-1]).all():
            keys = np.sort(keys)
            _refuse_repeats(keys, keys)
        if int(keys[-1]) - int(keys[0]) + 1 == len(keys):
            self.spans.append((int(keys[0]), int(keys[-1])))
        else:
            self.scattered += len(keys)
            self._keys.append(keys)

    def take_keys(self) -> Ints:
        """Hand over the scattered keys, which are too many to travel with a summary."""
        keys, self._keys = self._keys, []
        return np.concatenate([np.empty(0, np.int64), *keys])

    def merge(self, other: Self) -> None:
        self.spans += other.spans
        self.scattered += other.scattered
        self._keys += other._keys


def prove_distinct(spans: Ints, keys: Ints) -> None:
    """Raise Disorder if a key comes twice. `spans` has a row for the ends of each range of further keys."""
    firsts, lasts = spans[spans[:, 0].argsort()].T
    _refuse_repeats(firsts, lasts)
    _refuse_repeats(keys := np.sort(keys), keys)
    if (keys.searchsorted(firsts) != keys.searchsorted(lasts, "right")).any():
        raise Disorder


def _refuse_repeats(firsts: Ints, lasts: Ints) -> None:
    if (firsts[1:] <= lasts[:-1]).any():
        raise Disorder
