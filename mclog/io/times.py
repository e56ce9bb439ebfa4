"""Times written as text. The spelling is decided over the whole column, and never guessed."""

import re
from collections.abc import Iterable
from datetime import date

import polars as pl

from mclog.io.spelling import Place, without_missing

_CLOCK = (
    r"(?:^|(?:\sat)?[t\s_,:]+)(?P<hour>\d{1,4}):(?P<minute>\d\d)(?::(?P<second>\d\d))?(?:[.,](?P<fraction>\d+))?"
    r"\s*(?:(?P<half>[ap])\.?m\b\.?)?\s*(?P<zone>z\b|[a-z]{3,4}\b)?\s*"
    r"(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?\b)?(?:\s*(?:\(.*\)|\[.*\]|utc)$)?"
)
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "eet": 2}
_ZONES |= {"eest": 3, "jst": 9, "est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6}
_ZONES |= {"pst": -8, "pdt": -7, "aest": 10, "aedt": 11}
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAY = r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b"
_ORDERS = ("dmy", "mdy", "ymd")
_ADVICE = "Write times like 2024-01-31 14:05:00."
# Nanoseconds in 64 bits reach this many days either side of 1970.
_MOST_DAYS = 106_000


def time_spelling(column: Iterable[tuple[pl.Series, Place]]) -> tuple[pl.DataType, str]:
    """The type of a column of dates and times, and the order of day, month and year that fits all of it."""
    orders = list(_ORDERS)
    kinds: dict[str, bool] = {}
    firsts: dict[str, tuple[pl.Series, Place]] = {}
    for cells, place in column:
        fields = _fields(cells)
        present = fields["date"].is_not_null()
        marks = {
            "a date": ~fields["date"].str.contains(r"^(\d+ days?)?$"),
            "a time zone": fields["zone"].is_not_null() | fields["sign"].is_not_null(),
        }
        days = fields["date"].drop_nulls()
        rows = present.arg_true()
        for row in days.arg_unique().sort():
            text, at = days[row], rows[row]
            here = (pl.Series(cells.name, [cells[at]]), Place(place.file, place.offset + at))
            fitting = [order for order in orders if _day(text, order) is not None]
            if not fitting:
                readable = any(_day(text, order) is not None for order in _ORDERS)
                clash = "has its day and month in another order than earlier rows"
                _refuse(*here, clash if readable else "is not a time that mclog can read")
            orders = fitting
            firsts.setdefault(text, here)
        for what, has in marks.items():
            if len(rows):
                usual = kinds.setdefault(what, has[rows[0]])
                problem = f"{'lacks' if usual else 'has'} {what}, unlike the rows before it. {_ADVICE}"
                place.refuse(cells, present & (has != usual), problem)
    for text, here in firsts.items():
        if len({_day(text, order) for order in orders}) > 1:
            _refuse(*here, "is ambiguous: no date in the column shows which number is the day")
    if not kinds.get("a date"):
        return pl.Duration("ns"), orders[0]
    return pl.Datetime("ns", "UTC" if kinds["a time zone"] else None), orders[0]


def read_times(cells: pl.Series, place: Place, dtype: pl.DataType, order: str) -> pl.Series:
    """Text in the spelling that `time_spelling` found. Times of day become durations since midnight."""
    fields = _fields(cells)
    days = {text: _day(text, order) for text in fields["date"].drop_nulls().unique()}
    hour, minute, second, hours, minutes = (
        pl.col(name).cast(pl.Int64, strict=False).fill_null(0)
        for name in ("hour", "minute", "second", "hours", "minutes")
    )
    half, sign, zone, fraction = pl.col("half"), pl.col("sign"), pl.col("zone"), pl.col("fraction")
    named = zone.replace_strict(_ZONES, default=None, return_dtype=pl.Int64)
    offset = (
        pl.when(sign.is_null())
        .then(named.fill_null(0) * 60)
        .otherwise((hours * 60 + minutes) * pl.when(sign == "-").then(-1).otherwise(1))
    )
    hour24 = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + (half == "p").cast(pl.Int64) * 12)
    day = pl.col("date").replace_strict(days, default=None, return_dtype=pl.Int64)
    seconds = ((day * 24 + hour24) * 60 + minute - offset) * 60 + second
    nanoseconds = fraction.str.slice(0, 9).str.pad_end(9, "0").cast(pl.Int64, strict=False).fill_null(0)
    read = fields.select(
        time=seconds * 1_000_000_000 + nanoseconds,
        bad=(minute > 59)
        | (second > 60)
        | ((hour > 24) & isinstance(dtype, pl.Datetime))
        | (half.is_not_null() & (hour > 12))
        | (zone.is_not_null() & named.is_null() & sign.is_null()),
    )
    place.refuse(cells, read["bad"], f"has an impossible time of day or an unknown zone. {_ADVICE}")
    return read["time"].cast(dtype).alias(cells.name)


def _refuse(cell: pl.Series, place: Place, problem: str) -> None:
    place.refuse(cell, cell.is_not_null(), f"{problem}. {_ADVICE}")


def _fields(cells: pl.Series) -> pl.DataFrame:
    """The parts of each cell's time of day, and in `date` what is left of it, which seldom varies."""
    text = without_missing(cells).str.to_lowercase().replace("nat", None)
    text = text.str.replace(r"^(\d{8})[t_ -](\d\d)(\d\d)(\d\d)", "${1} ${2}:${3}:${4}")
    rest = text.str.replace(_CLOCK, " ").str.strip_chars()
    return text.str.extract_groups(_CLOCK).struct.unnest().with_columns(date=rest)


def _day(text: str, order: str) -> int | None:
    """Days since 1970 (or the days of a duration), if the text is a date that can be read in this order."""
    if elapsed := re.fullmatch(r"(?:(\d{1,5}) days?)?", text):
        return int(elapsed[1] or 0)
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
    bare = re.sub(rf"{_WEEKDAY}|(?<=\d)(st|nd|rd|th)\b|\b(of|at)\b", "", text)
    tokens = re.findall(r"[0-9]+|[a-z]+|[^-\s/.,年月日]", bare)
    if len(tokens) != 3:
        return None
    words = [token for token in tokens if not (token.isascii() and token.isdigit())]
    if words:
        months = [n for n, name in enumerate(_MONTHS.split(), 1) if name.startswith(words[0])]
        if len(words) > 1 or len(words[0]) < 3 or not months:
            return None
        order = "mdy" if tokens[0] == words[0] else "dmy"
        tokens[tokens.index(words[0])] = str(months[0])
    elif "." in text:
        order = "dmy"
    # With a two-digit year, only dashes leave open whether it comes first.
    elif order == "ymd" and len(tokens[0]) != 4 and (len(tokens[2]) == 4 or "-" not in text):
        return None
    parts = dict(zip("ymd" if len(tokens[0]) == 4 else order, tokens, strict=True))
    if len(parts["y"]) not in (2, 4) or len(parts["m"]) > 2 or len(parts["d"]) > 2:
        return None
    year = int(parts["y"])
    if len(parts["y"]) == 2:
        year += 1900 if year >= 69 else 2000
    try:
        days = (date(year, int(parts["m"]), int(parts["d"])) - date(1970, 1, 1)).days
    except ValueError:
        return None
    return days if abs(days) < _MOST_DAYS else None
