"""Labels that a reader cannot tell apart are one label, in logs and policies alike."""

import operator
from collections.abc import Iterator

import numpy as np
import polars as pl

from mclog.errors import MclogError
from mclog.io.dtypes import conformed, is_text
from mclog.io.values import Place
from mclog.wording import shown

_IRREGULAR = r"[^ -~]|  |^ | $"
# Zero-width spaces, soft hyphens and marks of writing direction. Joiners shape emoji and some scripts, so
# they go only where they have nothing to join.
_INVISIBLE = r"[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
_IDLE_JOINER = r"(^|[ -~])[\u200c\u200d]+|[\u200c\u200d]+$"
_VARIATION = r"[\ufe00-\ufe0f]"  # asks for a sign to be drawn as text or as an emoji
# In a board drawn as text, such as `XO  X   O`, each space is a square.
_DRAWING = r"(?i)\S\s*\n\s*\S|   |^[xo\W_]*$"
# The first and last days of Python's calendar, counted from 1970.
_CALENDAR_DAYS = (-719_162, 2_932_896)
_TICKS_A_DAY = {"day": 1, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


def canonical(labels: pl.Series) -> pl.Series:
    """Text in Unicode's composed form, with nothing invisible, and plain single spaces between its words.

    That holds in structs and lists of text too. The type stays. If no label changes, this is `labels` itself.
    """
    if isinstance(labels.dtype, pl.Struct):
        given = labels.struct.unnest().get_columns()
        fields = list(map(canonical, given))
        if all(map(operator.is_, fields, given)):
            return labels
        return pl.DataFrame(fields).to_struct(labels.name).zip_with(labels.is_not_null(), labels)
    if isinstance(labels.dtype, pl.List) and labels.dtype.inner == pl.String:
        items = labels.explode(empty_as_null=False).drop_nulls().unique()
        seen = canonical(items)
        return labels if seen is items else labels.list.eval(pl.element().replace(items, seen))
    if not is_text(labels.dtype):
        return labels
    distinct = labels if labels.dtype == pl.String else _categories(labels).cast(pl.String)
    written = distinct.filter(distinct.str.contains(_IRREGULAR)).unique()
    if written.is_empty():
        return labels
    seen = written.str.replace_all(_INVISIBLE, "").str.replace_all(_IDLE_JOINER, "${1}")
    seen = seen.str.normalize("NFC").str.replace_all(r"\p{Zs}", " ")
    seen = seen.zip_with(seen.str.contains(_DRAWING), seen.str.replace_all(r"\s+", " ").str.strip_chars())
    if (seen == written).all():
        return labels
    text = labels.cast(pl.String).replace(written, seen)
    return text if labels.dtype == pl.String else text.cast(pl.Categorical)


def loose(labels: pl.Series) -> pl.Series:
    """What remains of text without letter case, ligatures, spacing or a last full stop.

    Labels that agree here may be a slip of the pen, but a reader can tell them apart.
    """
    text = canonical(labels.cast(pl.String)).str.replace_all(_VARIATION, "")
    text = text.str.normalize("NFKC").str.strip_chars().str.to_lowercase()
    return text.str.replace_all(r"\s+", " ").str.replace(r"(\w)\.$", "${1}")


def _categories(labels: pl.Series) -> pl.Series:
    """The categories in use. While their codes are small, to count them is quicker than to hash them."""
    codes = labels.to_physical().drop_nulls()
    if codes.is_empty() or (numbers := codes.to_numpy()).max() > len(labels):
        return labels.unique()
    return pl.Series(np.flatnonzero(np.bincount(numbers)), dtype=codes.dtype).cat.to(labels.dtype)


def as_labels(cells: pl.Series, place: Place, dtype: pl.DataType) -> pl.Series:
    """Times and nested values fit to compare and show: maps in the order of their keys, and real dates."""
    cells = conformed(cells, dtype)
    for leaf in _leaves(cells):
        if isinstance(leaf.dtype, pl.Date | pl.Datetime):
            days = leaf.to_physical() // _TICKS_A_DAY[getattr(leaf.dtype, "time_unit", "day")]
            if not days.is_between(*_CALENDAR_DAYS).all():
                raise MclogError(
                    f"{place.file}: column {shown(cells.name)} has a date outside the years 1 to 9999, such "
                    "as DuckDB's infinity. Cast the column to text, or put a real date in its place."
                )
    return cells.map.entries().list.sort().cast(dtype) if dtype == pl.Map else cells


def _leaves(cells: pl.Series) -> Iterator[pl.Series]:
    """The flat columns inside a column of any depth."""
    if isinstance(cells.dtype, pl.Struct):
        for field in cells.struct.unnest():
            yield from _leaves(field)
    elif cells.dtype.is_nested():
        yield from _leaves(
            cells.map.entries() if cells.dtype == pl.Map else cells.explode(empty_as_null=False)
        )
    else:
        yield cells
