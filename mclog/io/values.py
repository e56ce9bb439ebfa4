"""How text becomes values, in logs and policies alike: numbers, flags, labels and times.

polars and Arrow parse what programs write. Only other cells have their spelling looked at.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from mclog.errors import MclogError
from mclog.io.dtypes import field_types, inner_type, is_text, plain
from mclog.io.tables import Kind
from mclog.wording import shown

_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", r"\N"]


@dataclass(frozen=True)
class Place:
    """Where a run of cells lies: its file, and the number of rows before it."""

    file: str = ""
    offset: int = 0
    joined: Sequence[tuple[str, int]] = ()  # each file's name and rows, where several are read as one table

    def after(self, rows: int) -> "Place":
        return replace(self, offset=self.offset + rows)

    def refuse(self, cells: pl.Series, bad: pl.Series, problem: str) -> None:
        """Raise for the first bad cell, if there is one."""
        if bad.any():
            row = bad.arg_true()[0]
            value = cells.slice(row, 1).to_list()[0]
            file, row = self.file, self.offset + row
            for file, rows in self.joined:  # noqa: B007
                if row < rows:
                    break
                row -= rows
            raise MclogError(
                (f"{file}: " if file else "")
                + f"column {shown(cells.name)}, row {row + 1:,}: '{shown(value)}' {problem}"
            )


NOWHERE = Place()


def plainly_typed(cells: pl.Series, kind: Kind) -> pl.Series:
    """Text as its kind's type, if no other row could change what these cells mean. Otherwise the text."""
    if cells.dtype != pl.String or kind == "raw" or not cells.count():
        return cells
    if kind == "flag":
        for true, false in (("true", "false"), ("True", "False"), ("1", "0"), ("TRUE", "FALSE")):
            if ((flags := cells == true) | (cells == false)).all():
                return flags
        return cells
    if (integers := _plain_integers(cells)) is not None:
        return integers
    if kind in ("number", "time"):
        numbers = cells.cast(pl.Float64, strict=False)
        if numbers.count() == cells.count():
            # With a fraction such as 0.5 among them, 1.250 is not over a thousand.
            fractions = cells.filter(numbers != numbers.floor())
            return numbers if not fractions.str.contains(_EITHER_MARK).all() else cells
    if kind == "time":
        for dtype in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
            with suppress(pa.ArrowInvalid):  # ISO 8601, which Arrow parses five times quicker than polars
                cells.head(10).to_arrow().cast(dtype)  # each cell that fails is slow
                return pl.Series(cells.name, cells.to_arrow().cast(dtype))
    return cells


def without_missing(text: pl.Series) -> pl.Series:
    """Stripped text, with null for the usual spellings of a missing value."""
    text = text.cast(pl.String).str.strip_chars()
    return _only(text, ~text.is_in(_MISSING))


def _only(values: pl.Series, keep: pl.Series) -> pl.Series:
    return pl.select(pl.when(keep).then(values)).to_series().alias(values.name)


# Numbers and flags

_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "wahr", "vrai"], "1")
_FLAGS |= dict.fromkeys(["false", "f", "no", "n", "falsch", "faux"], "0")
_TRUTH = {"true": "1", "false": "0"}
_LIST = r"(?s)^\s*(\[.*\]|\{.*\}|\(.*, .*\))\s*$"
_FRACTION = r"^\s*([0-9]+) ?/ ?([0-9]+)\s*$"
_EITHER_MARK = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}(e-2)?$"
_SPELLED_WITH = {
    ".": r"^[+-]?(\d*\.\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?)(e[+-]?\d+)?$",
    ",": r"^[+-]?(\d*,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d*)?)(e[+-]?\d+)?$",
}


def as_numbers(cells: pl.Series, place: Place = NOWHERE) -> pl.Series:
    """Float64, or List(Float64) for lists and for text such as `[0.4, 0.6]`."""
    cells = plain(cells)
    if is_text(cells.dtype):
        text = cells.cast(pl.String)
        if holds_lists([text]):
            return read_lists(text, place)
        return read_numbers(text, place, decimal_marks([text]))
    if isinstance(cells.dtype, pl.List | pl.Array):
        if cells.dtype.inner.is_numeric() or cells.dtype.inner in (pl.Boolean, pl.Null):
            return cells.cast(pl.List(cells.dtype.inner)).cast(pl.List(pl.Float64))
    elif cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        return cells.cast(pl.Float64)
    place.refuse(cells, cells.is_not_null(), f"is of type {cells.dtype}, not a number. Name another column.")
    return pl.Series(cells.name, [None] * len(cells), pl.Float64)


def as_probabilities(cells: pl.Series) -> pl.Series:
    """One number a cell, where `1/3` is a number too."""
    if cells.dtype == pl.String and cells.str.contains(_FRACTION).any():
        below = as_numbers(cells.str.extract(_FRACTION, 2)).fill_null(1.0)
        return as_probabilities(cells.str.replace(_FRACTION, "$1")) / below
    numbers = as_numbers(cells)
    if numbers.dtype != pl.Float64:
        raise MclogError(
            f"{shown(cells.name)} holds lists. Give one row for each state and action, with its prob."
        )
    return numbers


def first_value(column: Iterable[pl.Series]) -> str | None:
    starts = (without_missing(start).drop_nulls() for text in column for start in (text.head(100), text))
    return next((start[0] for start in starts if len(start)), None)


def holds_lists(column: Iterable[pl.Series]) -> bool:
    return re.match(_LIST, first_value(column) or "") is not None


def read_lists(cells: pl.Series, place: Place) -> pl.Series:
    text = without_missing(cells)
    items = text.str.replace_all(r"np\.\w+", "").str.extract_all(r"[^\s,;\[\](){}]+")
    lists = items.cast(pl.List(pl.Float64), strict=False)
    bad = ~text.str.contains(_LIST) | (lists.list.drop_nulls().list.len() < items.list.len())
    place.refuse(cells, bad, "is not a list of numbers. Write it like [0.4, 0.6].")
    return lists


def decimal_marks(column: Iterable[pl.Series]) -> set[str]:
    """The decimal marks that a column proves it uses. `0,5` proves a comma, and `1,234` nothing."""
    marks: set[str] = set()
    for cells in column:
        text = _bare_numbers(cells.unique())
        text = text.filter(~text.str.contains(_EITHER_MARK))
        marks |= {mark for mark, pattern in _SPELLED_WITH.items() if text.str.contains(pattern).any()}
    return marks


def read_numbers(cells: pl.Series, place: Place, marks: set[str]) -> pl.Series:
    """Text as Float64. With one decimal mark, the other groups thousands.

    With both, `1.234` and `1,234` are ambiguous; with none, only `1,234` is.
    """
    text = cells.cast(pl.String)
    if "," not in marks or not text.str.contains(".", literal=True).any():
        bare = text.str.replace(",", ".", literal=True) if marks == {","} else text
        if (numbers := bare.cast(pl.Float64, strict=False)).count() == text.count():
            return numbers
    text = _bare_numbers(text)
    either = text.str.contains(_EITHER_MARK)
    if len(marks) != 1:
        place.refuse(
            cells,
            either if marks else either & text.str.contains(",", literal=True),
            "is ambiguous: its mark may start decimals or group thousands. "
            "Write the column with decimal points and no thousands marks.",
        )
    comma = text.str.contains(_SPELLED_WITH[","]) & (~either | (marks == {","}))
    point = text.str.contains(_SPELLED_WITH["."])
    with_comma = text.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
    with_point = text.str.replace_all(",", "", literal=True).zip_with(point.fill_null(False), text)
    numbers = with_comma.zip_with(comma.fill_null(False), with_point).cast(pl.Float64, strict=False)
    place.refuse(cells, numbers.is_null() & text.is_not_null(), "is not a number. Correct that cell.")
    return numbers


def _bare_numbers(cells: pl.Series) -> pl.Series:
    """Only a sign, digits, marks and an exponent remain of a number as people write it."""
    text = without_missing(cells).str.normalize("NFKC").str.to_lowercase()
    text = text.str.replace_all("[−–]", "-").str.replace(r"^([(+-]?) ?[$€£¥] ?| ?[$€£¥]$", "${1}")
    text = text.str.replace(r"^\(([\d.,' ]+)\)$|^([\d.,' ]+)-$", "-${1}${2}").str.replace(r" ?%$", "e-2")
    grouped = text.str.contains(r"^[+-]?\d{1,3}([ '’]\d{3})+([.,]\d+)?$").fill_null(False)
    return text.str.replace_all("[ '’]", "").zip_with(grouped, text).replace(_TRUTH)


def as_flags(cells: pl.Series, place: Place = NOWHERE) -> pl.Series:
    """Boolean, from 0 and 1 or from words such as true, F and yes."""
    cells = plain(cells)
    if cells.dtype in (pl.Boolean, pl.Null):
        return cells.cast(pl.Boolean)
    if cells.dtype.is_numeric():
        numbers = cells.fill_nan(None) if cells.dtype.is_float() else cells
    else:
        text = as_text(cells)
        spellings = text.unique().drop_nulls()
        words = without_missing(spellings).str.to_lowercase().replace(_FLAGS).str.replace(",", ".")
        meanings = _only(words.cast(pl.Float64, strict=False).fill_null(-1), words.is_not_null())
        numbers = text.replace_strict(spellings, meanings, default=None, return_dtype=pl.Float64)
    flags = numbers == 1
    place.refuse(
        cells, ~flags & (numbers != 0), "is neither true nor false. Write true and false, or 1 and 0."
    )
    return flags


# Labels

# Past this many distinct values a column is a measurement, whose spellings no longer tell states apart.
_MOST_SPELLINGS = 1_000_000
_WHOLE = r"^-?(0|[1-9][0-9]*)(\.0+)?$"
_REAL = r"^-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?$|^-?inf$"
_LEAST_WITH_DIGITS = np.array([0, 0, *(10**n for n in range(1, 19)), 2**63 - 1])


def label_type(
    column: Callable[[], Iterable[pl.Series]], floats: bool = True, comma: bool = False
) -> pl.DataType:
    """Int64, Boolean or Float64 if every cell is plainly one and no two labels would merge; else String.

    `1` and `1.0` are one label, but `007` and `7` are two, and so are `1.1` and `1.10`.
    """
    whole = boolean = empty = True
    seen, spellings = 0, pl.Series(dtype=pl.String)
    for cells in column():
        text = _label_text(cells.unique(), comma).drop_nulls()
        empty = empty and text.is_empty()
        boolean = boolean and text.str.contains("^(?i)(true|false)$").all()
        whole = whole and text.str.contains(_WHOLE).all() and not _integers(text).has_nulls()
        floats = floats and text.str.contains(_REAL).all() and not text.str.contains(r"^-?\d{16,}$").any()
        if floats and seen <= _MOST_SPELLINGS:
            text = text.str.replace(r"\.0*$", "").replace("-0", "0").alias("")
            seen = len(spellings := pl.concat([spellings, text]).unique())
            floats = spellings.cast(pl.Float64).n_unique() == seen
        if not (whole or boolean or floats):
            return pl.String()
    return pl.String() if empty else pl.Int64() if whole else pl.Boolean() if boolean else pl.Float64()


def read_labels(cells: pl.Series, place: Place, dtype: pl.DataType) -> pl.Series:
    """Text as the type that `label_type` chose for its column."""
    text = cells.cast(pl.String)
    if dtype == pl.String:
        return text
    if dtype != pl.Boolean and (numbers := text.cast(dtype, strict=False)).count() == text.count():
        return numbers.fill_nan(None) if dtype == pl.Float64 else numbers
    text = _label_text(text, comma=True)
    if dtype == pl.Boolean:
        return text.str.contains("^[tT]")
    return _integers(text) if dtype == pl.Int64 else text.cast(pl.Float64)


def refuse_rounded(cells: pl.Series, place: Place, is_id: bool) -> None:
    """A spreadsheet saves a number of 12 digits or more as it shows it, which merges ids and item numbers."""
    # An id is no measurement, so it is rounded too if a program has put it through a float.
    pattern = (
        r"^\d([.,]\d+)?(E\+1[1-4]|[eE]\+(1[5-9]|[2-9]\d))$" if is_id else r"^\d[.,]\d{5}E\+(1[1-9]|2\d)$"
    )
    place.refuse(
        cells,
        cells.str.contains(pattern),
        "has been rounded, as a spreadsheet does to long numbers, so different values may have become one. "
        "Export the table again from its source, with this column as text.",
    )


def _plain_integers(cells: pl.Series) -> pl.Series | None:
    """Int64 if each cell is an integer in its shortest spelling, so that `007` and `+7` stay text."""
    integers = cells.cast(pl.Int64, strict=False)
    if integers.count() < cells.count():
        return None
    values, lengths = integers.drop_nulls().to_numpy(), cells.str.len_bytes().drop_nulls().to_numpy()
    least = _LEAST_WITH_DIGITS.take(lengths - (values < 0), mode="clip")
    return integers if (np.abs(values) >= least).all() else None


def _label_text(cells: pl.Series, comma: bool) -> pl.Series:
    text = _only(cells, ~cells.is_in([*_MISSING, "NaN", "nan"])).str.replace("^−", "-")
    return text.str.replace(",", ".", literal=True) if comma else text


def _integers(text: pl.Series) -> pl.Series:
    return text.str.replace(r"\.0+$", "").cast(pl.Int64, strict=False)


# Times

_CLOCK = r"((?:^|[\sT,])\d{1,4}):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?"
# dateutil would misread or refuse a compact clock, a web server's, P.M., CJK dates and a zone said twice.
_RESPELLINGS = {
    r"^(\d{8})[T_ -](\d\d)(\d\d)(\d\d)": "$1 $2:$3:$4",
    r"(\d{4}):(\d\d:\d\d:)|(\d)_(\d)": "$1$3 $2$4",
    r"\b([AP])\.M\.": "${1}M",
    r"(\d+)年\s*(\d+)月\s*(\d+)日": "$1-$2-$3 ",
    r"(?:GMT|UTC)?([+-][\d:]+)\s*(?:\(.*\)|\[.*\]|[A-Z]{3,4})?$": "$1",
}
_ZONES = {"WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10}
_ZONES |= {"AEDT": 11, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ORDERS = ("dmy", "mdy", "ymd")
_TIME_ADVICE = "Write times like 2024-01-31 14:05:00."


def time_spelling(column: Iterable[tuple[pl.Series, Place]]) -> tuple[pl.DataType, str]:
    """The type of a column of dates and times, and the order of day, month and year that fits all of it."""
    firsts: dict[str, tuple[pl.Series, Place]] = {}
    for cells, place in column:
        hours = _hours(cells)[0]
        for row in hours.arg_unique().sort():
            if hours[row] is not None and hours[row] not in firsts:
                firsts[hours[row]] = pl.Series(cells.name, [cells[row]]), place.after(row)

    def refuse(hour: str, problem: str) -> None:
        cell, place = firsts[hour]
        place.refuse(cell, cell.is_not_null(), f"{problem}. {_TIME_ADVICE}")

    orders, usual = list(_ORDERS), None
    for hour in firsts:
        read = {order: moment for order in _ORDERS if (moment := _moment(hour, order)) is not None}
        if not read:
            refuse(hour, "is not a time that mclog can read, or has an unknown zone")
        if not (orders := [order for order in orders if order in read]):
            refuse(hour, "has its day and month in another order than earlier rows")
        dtype = read[orders[0]][0]
        if dtype != (usual := usual or dtype):
            what = "a date" if pl.Duration in (dtype, usual) else "a time zone"
            lacks = dtype == (pl.Duration if what == "a date" else pl.Datetime("ns"))
            refuse(hour, f"{'lacks' if lacks else 'has'} {what}, unlike the rows before it")
    for hour in firsts:
        if len({_moment(hour, order) for order in orders}) > 1:
            refuse(hour, "is ambiguous: no date in the column shows which number is the day")
    return usual or pl.Duration("ns"), orders[0]


def read_times(cells: pl.Series, place: Place, dtype: pl.DataType, order: str) -> pl.Series:
    """Text in the spelling that `time_spelling` found. Times of day become durations since midnight."""
    hours, minutes, seconds, nanoseconds = _hours(cells)
    place.refuse(cells, (minutes > 59) | (seconds > 60), f"has an impossible time of day. {_TIME_ADVICE}")
    starts = {hour: moment[1] for hour in hours.drop_nulls().unique() if (moment := _moment(hour, order))}
    start = hours.replace_strict(starts, default=None, return_dtype=pl.Int64)
    return (start + (minutes * 60 + seconds) * 10**9 + nanoseconds).cast(dtype).alias(cells.name)


def _hours(cells: pl.Series) -> list[pl.Series]:
    """Each time's text with its clock set back to the hour, and the minutes, seconds and nanoseconds since.

    dateutil is slow, and a long log has few distinct hours.
    """
    text = without_missing(cells).str.to_uppercase().replace("NAT", None)
    for pattern, spelling in _RESPELLINGS.items():
        text = text.str.replace(pattern, spelling)
    _, minutes, seconds, fraction = text.str.extract_groups(_CLOCK).struct.unnest()
    rest = (minutes, seconds, fraction.str.slice(0, 9).str.pad_end(9, "0"))
    return [text.str.replace(_CLOCK, "$1:00"), *(n.cast(pl.Int64, strict=False).fill_null(0) for n in rest)]


@lru_cache(1 << 17)
def _moment(text: str, order: str) -> tuple[pl.DataType, int] | None:
    """A time's type and its nanoseconds since 1970 or midnight, if its date can be read in this order."""
    from dateutil.parser import parse

    if elapsed := re.fullmatch(r"(?:(\d{1,5}) DAYS?,? ?)?(?:(\d+):00)?", text):
        return pl.Duration("ns"), (int(elapsed[1] or 0) * 24 + int(elapsed[2] or 0)) * 3600 * 10**9
    # dateutil would try another order by itself, so it is given the date with its year first.
    if numeric := re.search(r"(?<![\d:./-])(\d\d?)([-/. ])\s?(\d\d?)\2\s?(\d{4}|\d\d)(?![\d:])", text):
        first, mark, second, last = numeric.groups()
        if order == "ymd" and (mark != "-" or len(last) == 4) and mark != ".":
            return None
        parts = dict(zip("dmy" if mark == "." else order, (first, second, last), strict=True))
        year = int(parts["y"])
        year += 0 if year > 99 else 1900 if year >= 69 else 2000
        text = text.replace(numeric[0], f"{year}-{parts['m']:0>2}-{parts['d']:0>2}")
    try:
        # What the text leaves out comes from the default, and so differs between the two.
        defaults = (datetime(2000, 1, 1), datetime(2004, 3, 3))
        moment, other = (parse(text, default=default, tzinfos=_zone) for default in defaults)
        since = moment - datetime(1970, 1, 1, tzinfo=UTC if moment.tzinfo else None)
    except (ValueError, OverflowError, KeyError):
        return None
    dtype: pl.DataType = pl.Datetime("ns", "UTC" if moment.tzinfo else None)
    if ":" in text and (moment.date(), other.date()) == tuple(default.date() for default in defaults):
        dtype, since = pl.Duration("ns"), since - (defaults[0] - datetime(1970, 1, 1))
    elif moment != other or abs(since.days) > 106_000:  # as far as nanoseconds reach in 64 bits
        return None
    return dtype, since // timedelta(microseconds=1) * 1000


def _zone(name: str | None, offset: int | None) -> int | None:
    return _ZONES[name] * 3600 if name and offset is None else offset


# A policy's values, in the types of the log that they must match

_NUMBER = r"^[+\-−]?(((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|[1-9]\d{0,2}([\s'’.,]\d{3})+|inf)$"
_ISO_DURATION = r"^(-?)P(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?$"


def in_type(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """The values as `dtype`, exactly. Null where no value of that type is the one given."""
    if values.dtype == dtype:
        return values
    if isinstance(dtype, pl.Struct):
        given = fields(values, list(schema := field_types(dtype)))
        parts = pl.DataFrame([in_type(given[name], inner) for name, inner in schema.items()])
        complete = parts.select(pl.all_horizontal(pl.all().is_not_null())).to_series()
        return _only(parts.to_struct(values.name), complete)
    if isinstance(dtype, pl.Map):
        return _in_lists(values, pl.List(pl.Struct({"key": dtype.key, "value": dtype.value}))).cast(dtype)
    if isinstance(dtype, pl.List | pl.Array):
        return _in_lists(values, dtype)
    if values.dtype.is_temporal() and values.dtype.base_type() == dtype.base_type():
        return _same_moments(values, dtype)
    text = as_text(values)
    if dtype == pl.Binary:  # text formats hold bytes in hexadecimal
        return text.str.decode("hex", strict=False)
    if dtype.is_numeric() or dtype == pl.Boolean:
        return _in_numbers(text.str.strip_chars().str.to_lowercase(), dtype)
    if dtype.is_temporal():
        return _in_times(text.str.strip_chars(), dtype)
    return text.cast(dtype, strict=False)


def as_text(values: pl.Series) -> pl.Series:
    """Each value as it would be typed: 7 for 7.0, 0.1 for a Float32's nearest to it, JSON for a list."""
    if values.dtype.is_nested() or values.dtype in (pl.Object, pl.Duration, pl.Binary):
        return pl.Series(values.name, [typed_out(value) for value in values.to_list()], pl.String)
    text = values.cast(pl.String)
    return text.str.strip_suffix(".0") if values.dtype.is_float() else text


def typed_out(value: object) -> str | None:
    """One Python value as the text of a cell."""
    value = _for_json(value)
    return value if value is None or isinstance(value, str) else json.dumps(value, default=_for_json)


def _for_json(value: Any) -> Any:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.hex()
    if hasattr(value, "tolist"):  # numpy
        return value.tolist()
    return value if isinstance(value, int | float | list | tuple | dict | None) else str(value)


def fields(values: pl.Series, names: list[str]) -> pl.DataFrame:
    """Split structs, or cells such as `(13, 2, False)` and `{"x": 1, "y": 2}`, into columns or into nulls."""
    if isinstance(values.dtype, pl.Struct) and set(values.struct.fields) == set(names):
        return values.struct.unnest()[names]

    def split(cell: object) -> list[str | None]:
        if isinstance(cell, dict) and set(cell) == set(names):
            cell = [cell[name] for name in names]
        if isinstance(cell, list) and len(cell) == len(names):
            return [typed_out(item) for item in cell]
        return [None] * len(names)

    rows = [split(_parsed(cell)) for cell in as_text(values)]
    return pl.DataFrame(rows, schema=dict.fromkeys(names, pl.String), orient="row")


def _parsed(cell: str | None) -> object:
    """JSON, or a flat sequence as Python and numpy print it."""
    text = (cell or "").strip()
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text[:1] + text[-1:] not in ("[]", "()"):
        return None
    return ["".join(groups) for groups in re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""", text[1:-1])]


def _in_lists(values: pl.Series, dtype: pl.List | pl.Array) -> pl.Series:
    """A map is a list of its keys and values."""
    if isinstance(values.dtype, pl.List | pl.Array):
        lists = values.cast(pl.List(values.dtype.inner))
    else:
        cells = (_parsed(cell) for cell in as_text(values))
        cells = (list(cell.items()) if isinstance(cell, dict) else cell for cell in cells)
        items = [[typed_out(item) for item in cell] if isinstance(cell, list) else None for cell in cells]
        lists = pl.Series(items, dtype=pl.List(pl.String))
    lengths = lists.list.len().fill_null(0)
    read = in_type(lists.filter(lengths > 0).explode(empty_as_null=False), inner_type(dtype))
    offsets = np.cumsum([0, *lengths])
    rows = pl.Series(pa.LargeListArray.from_arrays(offsets, read.rechunk().to_arrow()))
    whole = rows.list.drop_nulls().list.len() == lists.list.drop_nulls().list.len()
    if isinstance(dtype, pl.Array):
        whole &= lengths == dtype.size
    return _only(rows, whole).cast(dtype).alias(values.name)


def _in_numbers(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    text = text.replace(_FLAGS if dtype == pl.Boolean else _TRUTH)
    # Words and ids such as 007 are no numbers, and must not make the whole column unreadable.
    text = _only(text, text.str.contains(_NUMBER))
    if dtype.is_float():
        return as_numbers(text).cast(dtype)
    if dtype.is_decimal():
        exact = text.cast(dtype, strict=False)
        return _only(exact, exact.cast(pl.String).cast(pl.Float64) == as_numbers(text))
    # Whole numbers printed with three decimals all end in .000; any other such point may group thousands.
    if not text.drop_nulls().str.ends_with(".000").all():
        NOWHERE.refuse(
            text,
            text.str.contains(r"^-?[1-9]\d{0,2}\.\d{3}$"),
            "is ambiguous, as the log has whole numbers there. Write it with no decimals or thousands marks.",
        )
    whole = text.str.replace(r"\.0*$", "").cast(pl.Int128, strict=False)
    rest = as_numbers(_only(text, whole.is_null()))
    rest = _only(rest, (rest == rest.floor()) & (rest.abs() <= 2**53)).cast(pl.Int128)
    return _lossless(whole.fill_null(rest), dtype)


def _in_times(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype == pl.Duration and text.str.contains(_ISO_DURATION).all():
        sign, *parts = text.str.extract_groups(_ISO_DURATION).struct.unnest()
        days, hours, minutes, seconds = (part.cast(pl.Float64, strict=False).fill_null(0) for part in parts)
        total = (((days * 24 + hours) * 60 + minutes) * 60).cast(pl.Int64) * 10**9
        total += (seconds * 1e9).round().cast(pl.Int64)
        return (-total).zip_with(sign == "-", total).cast(pl.Duration("ns")).cast(dtype).alias(text.name)
    text = _only(text, text.str.contains(r"\d[-/.: ]|\d{8}"))
    moments = read_times(text, NOWHERE, *time_spelling([(text, NOWHERE)]))
    if (moments.dtype == pl.Duration) != (dtype in (pl.Duration, pl.Time)):
        return pl.Series(text.name, [None] * len(text), dtype)
    if dtype == pl.Time:
        return moments.dt.total_nanoseconds().cast(dtype, strict=False)
    return _same_moments(moments, dtype)


def _same_moments(moments: pl.Series, dtype: pl.DataType) -> pl.Series:
    """A time with no zone is taken to be in the log's."""
    zone = getattr(dtype, "time_zone", None)
    if zone and getattr(moments.dtype, "time_zone", None) is None:
        moments = moments.cast(pl.Datetime) if moments.dtype == pl.Date else moments
        moments = moments.dt.replace_time_zone(zone, ambiguous="null", non_existent="null")
    return _lossless(moments, dtype)


def _lossless(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    cast = values.cast(dtype, strict=False)
    return _only(cast, cast.cast(values.dtype, strict=False) == values)
