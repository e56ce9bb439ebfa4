"""Numbers, flags and labels, from the types that files store and the ways that people spell them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import polars as pl

from mclog.errors import MclogError
from mclog.io.dtypes import is_text, plain
from mclog.wording import shown

# Each call starts another pass over a whole column of text.
WeightedMoments = Callable[[], Iterable[pl.Series]]

# Past this many distinct values a column is a measurement, whose spellings no longer tell states apart.
_MOST_SPELLINGS = 1_000_000
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", r"\N"]
_NAN = ["NaN", "nan"]
_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "1", "wahr", "vrai"], True) | dict.fromkeys(
    ["false", "f", "no", "n", "0", "falsch", "faux"], False
)
_WHOLE = r"^-?(0|[1-9][0-9]*)(\.0+)?$"
_REAL = r"^-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?$|^-?inf$"
_LIST = r"^\s*(\[.*\]|\{.*\}|\(.*, .*\))\s*$"
_EITHER_MARK = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}(e-2)?$"
_SPELLED_WITH = {
    ".": r"^[+-]?(\d*\.\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?)(e[+-]?\d+)?$",
    ",": r"^[+-]?(\d*,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d*)?)(e[+-]?\d+)?$",
}


@dataclass(frozen=True)
class Place:
    """Where a run of cells lies: its file, and the number of rows before it."""

    file: str = ""
    offset: int = 0

    def refuse(self, cells: pl.Series, bad: pl.Series, problem: str) -> None:
        """Raise for the first bad cell, if there is one."""
        if bad.any():
            row = bad.arg_true()[0]
            value = cells.slice(row, 1).to_list()[0]
            raise MclogError(
                (f"{self.file}: " if self.file else "")
                + f"column {shown(cells.name)}, row {self.offset + row + 1:,}: '{shown(value)}' {problem}"
            )


NOWHERE = Place()


def without_missing(text: pl.Series) -> pl.Series:
    """Stripped text, with null for the usual spellings of a missing value."""
    text = text.cast(pl.String).str.strip_chars()
    return text.set(text.is_in(_MISSING).fill_null(False), None)


def as_numbers(cells: pl.Series, place: Place = NOWHERE) -> pl.Series:
    """Float64, or List(Float64) for lists and for text such as `[0.4, 0.6]`."""
    cells = plain(cells)
    if is_text(cells.dtype):
        text = cells.cast(pl.String)
        if holds_lists([text]):
            return read_lists(text, place)
        return read_numbers(text, place, decimal_mark(decimal_marks([text]), set()))
    if isinstance(cells.dtype, pl.List | pl.Array):
        if cells.dtype.inner.is_numeric() or cells.dtype.inner in (pl.Boolean, pl.Null):
            return cells.cast(pl.List(cells.dtype.inner)).cast(pl.List(pl.Float64))
    elif cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        return cells.cast(pl.Float64)
    place.refuse(cells, cells.is_not_null(), f"is of type {cells.dtype}, not a number. Name another column.")
    return pl.Series(cells.name, [None] * len(cells), pl.Float64)


def holds_lists(column: Iterable[pl.Series]) -> bool:
    """Whether a column's first value is written as a list."""
    for text in column:
        for start in (text.head(100), text):
            if len(present := without_missing(start).drop_nulls()):
                return bool(present.head(1).str.contains("(?s)" + _LIST)[0])
    return False


def read_lists(cells: pl.Series, place: Place) -> pl.Series:
    text = without_missing(cells)
    items = text.str.replace_all(r"np\.\w+", "").str.extract_all(r"[^\s,;\[\](){}]+")
    lists = items.cast(pl.List(pl.Float64), strict=False)
    bad = ~text.str.contains("(?s)" + _LIST) | (lists.list.drop_nulls().list.len() < items.list.len())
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


def decimal_mark(own: set[str], others: set[str]) -> str:
    """The marks that may be decimal in a column, given what it and the columns beside it prove.

    With one mark, the other groups thousands. With both, `1.234` and `1,234` are ambiguous; with none,
    only `1,234` is.
    """
    if own:
        return "".join(sorted(own))
    return "".join(others) if len(others) == 1 else ""


def read_numbers(cells: pl.Series, place: Place, mark: str) -> pl.Series:
    """Text as Float64, where `mark` comes from `decimal_mark`."""
    cells = cells.cast(pl.String)
    if "," not in mark:
        numbers = cells.cast(pl.Float64, strict=False)
        if numbers.null_count() == cells.null_count():
            return numbers
    text = _bare_numbers(cells)
    either = text.str.contains(_EITHER_MARK)
    if len(mark) != 1:
        place.refuse(
            cells,
            either if mark else either & text.str.contains(",", literal=True),
            "is ambiguous: its mark may start decimals or group thousands. "
            "Write the column with decimal points and no thousands marks.",
        )
    comma = text.str.contains(_SPELLED_WITH[","]) & (~either | (mark == ","))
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
    return text.str.replace_all("[ '’]", "").zip_with(grouped, text).replace({"true": "1", "false": "0"})


def as_flags(cells: pl.Series, place: Place = NOWHERE) -> pl.Series:
    """Boolean, from 0 and 1 or from words such as true, F and yes."""
    cells = plain(cells)
    problem = "is neither true nor false. Write true and false, or 1 and 0."
    if cells.dtype in (pl.Boolean, pl.Null):
        return cells.cast(pl.Boolean)
    if cells.dtype.is_numeric():
        cells = cells.fill_nan(None) if cells.dtype.is_float() else cells
        flags = cells == 1
        place.refuse(cells, ~flags & (cells != 0), problem)
        return flags
    if not is_text(cells.dtype):
        place.refuse(cells, cells.is_not_null(), problem)
        return pl.Series(cells.name, [None] * len(cells), pl.Boolean)
    spellings = cells.cast(pl.String).unique().drop_nulls()
    words = without_missing(spellings).str.to_lowercase()
    meanings = words.replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)
    numbers = words.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    meanings = meanings.fill_null(numbers.replace_strict({0.0: False, 1.0: True}, default=None))
    text = cells.cast(pl.String)
    if len(unknown := spellings.filter(meanings.is_null() & words.is_not_null())):
        place.refuse(cells, text.is_in(unknown.implode()), problem)
    return text.replace_strict(spellings, meanings, default=None, return_dtype=pl.Boolean)


def label_type(column: WeightedMoments, floats: bool = True, comma: bool = False) -> pl.DataType:
    """Int64, Boolean or Float64 if every cell is plainly one and no two labels would merge; else String.

    `1` and `1.0` are one label, but `007` and `7` are two, and so are `1.1` and `1.10`.
    """
    whole = boolean = True
    empty = True
    for cells in column():
        if _plain_integers(cells) is not None:
            boolean = boolean and cells.null_count() == len(cells)
            empty = empty and boolean
            continue
        text = _label_text(cells.unique(), comma).drop_nulls()
        empty = empty and text.is_empty()
        boolean = boolean and text.str.contains("^(?i)(true|false)$").all()
        whole = whole and text.str.contains(_WHOLE).all() and not _integers(text).has_nulls()
        floats = floats and text.str.contains(_REAL).all() and not text.str.contains(r"^-?\d{16,}$").any()
        if not (whole or boolean or floats):
            return pl.String()
    if empty:
        return pl.String()
    if whole or boolean:
        return pl.Int64() if whole else pl.Boolean()
    return pl.Float64() if floats and _one_spelling_each(column, comma) else pl.String()


def read_labels(cells: pl.Series, place: Place, dtype: pl.DataType) -> pl.Series:
    """Text as the type that `label_type` chose for its column."""
    if dtype == pl.String:
        return cells
    if dtype == pl.Int64 and (integers := _plain_integers(cells)) is not None:
        return integers
    text = _label_text(cells, comma=True)
    if dtype == pl.Boolean:
        return text.str.to_lowercase() == "true"
    return _integers(text) if dtype == pl.Int64 else text.cast(pl.Float64)


def _plain_integers(cells: pl.Series) -> pl.Series | None:
    """The quick way for the usual column, in which each cell is an integer as a program prints it."""
    integers = cells.cast(pl.Int64, strict=False)
    if integers.null_count() > cells.null_count() or cells.str.contains(r"^(\+|-?0.)").any():
        return None
    return integers


def _label_text(cells: pl.Series, comma: bool) -> pl.Series:
    text = cells.set(cells.is_in(_MISSING + _NAN).fill_null(False), None).str.replace("^−", "-")
    return text.str.replace(",", ".", literal=True) if comma else text


def _integers(text: pl.Series) -> pl.Series:
    return text.str.replace(r"\.0+$", "").cast(pl.Int64, strict=False)


def _one_spelling_each(column: WeightedMoments, comma: bool) -> bool:
    seen = pl.Series(dtype=pl.String)
    for cells in column():
        text = _label_text(cells.unique(), comma).drop_nulls().str.replace(r"\.0*$", "").replace("-0", "0")
        seen = pl.concat([seen, text.alias("")]).unique()
        if seen.cast(pl.Float64).n_unique() < len(seen):
            return False
        if len(seen) > _MOST_SPELLINGS:
            break
    return True
