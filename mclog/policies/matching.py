"""A policy's states and actions, restated in the types of the log that they must match."""

import json
import re
from datetime import date, time
from typing import Any

import polars as pl

from mclog.io.dtypes import field_types, inner_type
from mclog.io.spelling import NOWHERE, as_numbers
from mclog.io.times import read_times, time_spelling

_NUMBER = r"^[+\-−]?((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?$"
_GROUPED = r"^[+\-−]?[1-9]\d{0,2}([\s'’.,]\d{3})+$"
_ISO_DURATION = r"^(-?)P(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?$"
_FLAGS = {"true": "1", "false": "0"}
_LOOSE_FLAGS = {**_FLAGS, "yes": "1", "no": "0", "t": "1", "f": "0"}


def in_type(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """The values as `dtype`, exactly. Null where no value of that type is the one given."""
    if values.dtype == dtype:
        return values
    if isinstance(dtype, pl.Struct):
        return _structs(values, dtype)
    if isinstance(dtype, pl.List | pl.Array):
        return _lists(values, dtype)
    if values.dtype.is_temporal() and values.dtype.base_type() == dtype.base_type():
        return _same_moments(values, dtype)
    if dtype == pl.Duration and values.dtype == pl.String and values.str.contains(_ISO_DURATION).all():
        return _iso_durations(values).cast(dtype)
    if dtype == pl.Binary:  # text formats hold bytes in hexadecimal
        return as_text(values).str.decode("hex", strict=False)
    text = as_text(values)
    if dtype.is_numeric() or dtype == pl.Boolean:
        return _numbers(text.str.strip_chars().str.to_lowercase(), dtype)
    if dtype.is_temporal():
        return _moments(text.str.strip_chars(), dtype)
    return text.cast(dtype, strict=False)


def as_text(values: pl.Series) -> pl.Series:
    """Each value as it would be typed: 7 for 7.0, 0.1 for a Float32's nearest to it, JSON for a list."""
    if values.dtype.is_nested() or values.dtype in (pl.Object, pl.Duration, pl.Binary):
        return pl.Series(values.name, [typed_out(value) for value in values.to_list()], pl.String)
    text = values.cast(pl.String)
    return text.str.strip_suffix(".0") if values.dtype.is_float() else text


def typed_out(value: object) -> str | None:
    """One Python value as the text of a cell."""
    value = _plain(value)
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.hex()
    if hasattr(value, "tolist"):  # numpy
        return value.tolist()
    return value if isinstance(value, int | float | list | tuple | dict | None) else str(value)


def fields(values: pl.Series, names: list[str]) -> pl.DataFrame:
    """Split cells such as `(13, 2, False)` or `{"x": 1, "y": 2}` into text columns, or into nulls."""

    def split(cell: str | None) -> list[str | None]:
        parsed = _parsed(cell)
        if isinstance(parsed, dict) and set(parsed) == set(names):
            parsed = [parsed[name] for name in names]
        if isinstance(parsed, list) and len(parsed) == len(names):
            return [typed_out(item) for item in parsed]
        return [None] * len(names)

    rows = [split(cell) for cell in as_text(values)]
    return pl.DataFrame(rows, schema=dict.fromkeys(names, pl.String), orient="row")


def _parsed(cell: str | None) -> object:
    """JSON, or a flat sequence as Python and numpy print it."""
    text = (cell or "").strip()
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        if text[:1] + text[-1:] not in ("[]", "()"):
            return None
    items = re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""", text[1:-1])
    return ["".join(groups) for groups in items]


def _numbers(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    text = text.replace(_LOOSE_FLAGS if dtype == pl.Boolean else _FLAGS)
    # Words and ids such as 007 are no numbers, and must not make the whole column unreadable.
    text = _only(text, text.str.contains(f"{_NUMBER}|{_GROUPED}|^-?inf$"))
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


def _moments(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    text = _only(text, text.str.contains(r"\d[-/.: ]|\d{8}"))
    if text.null_count() == len(text):
        return text.cast(pl.Int64).cast(dtype)
    moments = read_times(text, NOWHERE, *time_spelling([(text, NOWHERE)]))
    if (moments.dtype == pl.Duration) != (dtype in (pl.Duration, pl.Time)):
        return moments.clear(len(moments)).cast(pl.Int64).cast(dtype)
    if dtype == pl.Time:
        return moments.dt.total_nanoseconds().cast(dtype, strict=False)
    return _same_moments(moments, dtype)


def _iso_durations(text: pl.Series) -> pl.Series:
    """`P1DT2H`, as text formats hold a duration."""
    sign, *parts = text.str.extract_groups(_ISO_DURATION).struct.unnest()
    days, hours, minutes, seconds = (part.cast(pl.Float64, strict=False).fill_null(0) for part in parts)
    total = (((days * 24 + hours) * 60 + minutes) * 60).cast(pl.Int64) * 10**9
    total += (seconds * 1e9).round().cast(pl.Int64)
    return (-total).zip_with(sign == "-", total).cast(pl.Duration("ns")).alias(text.name)


def _same_moments(moments: pl.Series, dtype: pl.DataType) -> pl.Series:
    """A time with no zone is taken to be in the log's."""
    zone = getattr(dtype, "time_zone", None)
    if zone and getattr(moments.dtype, "time_zone", None) is None:
        moments = moments.cast(pl.Datetime) if moments.dtype == pl.Date else moments
        moments = moments.dt.replace_time_zone(zone, ambiguous="null", non_existent="null")
    return _lossless(moments, dtype)


def _lists(values: pl.Series, dtype: pl.List | pl.Array) -> pl.Series:
    if isinstance(values.dtype, pl.List | pl.Array):
        lists = values.arr.to_list() if isinstance(values.dtype, pl.Array) else values
    else:
        cells = (_parsed(cell) for cell in as_text(values))
        items = [[typed_out(item) for item in cell] if isinstance(cell, list) else None for cell in cells]
        lists = pl.Series(values.name, items, pl.List(pl.String))
    inner = inner_type(dtype)
    rows = pl.DataFrame({"item": lists}).with_row_index("row")
    filled = rows.filter(pl.col("item").list.len() > 0).explode("item")
    filled = filled.with_columns(item=in_type(filled["item"], inner), given=pl.col("item").is_not_null())
    regrouped = filled.group_by("row", maintain_order=True).agg(
        "item", lost=(pl.col("item").is_null() & pl.col("given")).any()
    )
    empty = rows.filter(pl.col("item").list.len() == 0).select("row", item=pl.lit([], pl.List(inner)))
    kept = pl.concat([regrouped.filter(~pl.col("lost")).drop("lost"), empty])
    if isinstance(dtype, pl.Array):
        kept = kept.filter(pl.col("item").list.len() == dtype.size)
    matched = rows.select("row").join(kept, on="row", how="left", maintain_order="left")
    return matched["item"].cast(dtype).alias(values.name)


def _structs(values: pl.Series, dtype: pl.Struct) -> pl.Series:
    schema = field_types(dtype)
    if isinstance(values.dtype, pl.Struct) and set(values.struct.fields) == set(schema):
        given = values.struct.unnest()
    else:
        given = fields(values, list(schema))
    parts = pl.DataFrame([in_type(given[name], kind) for name, kind in schema.items()])
    complete = parts.select(pl.all_horizontal(pl.all().is_not_null())).to_series()
    return _only(parts.to_struct(values.name), complete)


def _lossless(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    cast = values.cast(dtype, strict=False)
    return _only(cast, cast.cast(values.dtype, strict=False) == values)


def _only(values: pl.Series, keep: pl.Series) -> pl.Series:
    return pl.select(pl.when(keep).then(values)).to_series().alias(values.name)
