"""Python and numpy values as the cells of a log, and the column type that holds them all."""

import math
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from enum import Enum
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from mclog.errors import MclogError
from mclog.wording import shown

# A scalar's Python type, `[kind]` for a list, or `{name: kind}` for a struct; None while only None was seen.
Kind = Any


class _LongInt:
    """The kind of a whole number that a float would round."""


SCALARS: dict[Kind, pa.DataType] = {
    bool: pa.bool_(),
    int: pa.int64(),
    _LongInt: pa.int64(),
    float: pa.float64(),
    str: pa.large_string(),
    bytes: pa.large_binary(),
    date: pa.date32(),
    datetime: pa.timestamp("us"),
}


def cell(value: Any, name: str) -> Any:
    """A plain copy. An array is a flat list; a dict or tuple is a flat dict, with fields like `state_0`."""
    if (kind := type(value)) in SCALARS or value is None:
        if kind is int and not -(2**63) <= value < 2**63:
            raise MclogError(f"{name} {value} does not fit in 64 bits. Pass it as text.")
        if kind is str and not value.isascii() and value != value.encode(errors="replace").decode():
            raise MclogError(f"{name} {value!a} is not valid Unicode. Pass it as bytes.")
        if kind is datetime and (offset := value.utcoffset()) is not None:
            return value.replace(tzinfo=None) - offset
        return value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, tuple):
        keys = getattr(value, "_fields", None) or [f"{name}_{index}" for index in range(len(value))]
        value = dict(zip(keys, value, strict=True))
    if isinstance(value, Mapping):
        fields: dict[str, Any] = {}
        for key, item in value.items():
            inner = cell(item, cell(str(key), "the key"))
            if not isinstance(inner, dict):
                inner = {str(key): inner}
            elif isinstance(item, Mapping) or hasattr(item, "_fields"):
                inner = {f"{key}_{field}": each for field, each in inner.items()}
            if not fields.keys().isdisjoint(inner):
                twice = min(fields.keys() & inner.keys())
                raise MclogError(f"{name} has two fields that are both logged as {twice}. Rename one.")
            fields.update(inner)
        return fields or None
    if isinstance(value, list):
        return [cell(item, name) for item in value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.type is np.longdouble:  # which Python has no type for
            array = array.astype(float)
        if array.dtype.kind in "bif":
            return array.ravel().tolist() if array.ndim else array.item()
        if array.dtype.kind in "uUS":
            return cell(array.ravel().tolist() if array.ndim else array.item(), name)
    raise MclogError(f"{name} is a {type(value).__name__}. Pass a number, text, array, tuple or dict.")


def finite(value: Any, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise MclogError(f"{name} must be a finite number, but is {shown(value)}.")
    return number


def kind_of(value: Any) -> Kind:
    """The kind of a cell. Raises TypeError where a list mixes kinds."""
    if (own := type(value)) in SCALARS:
        return _LongInt if own is int and abs(value) > 2**53 else own
    if own is dict:
        return {name: kind_of(field) for name, field in value.items()}
    if own is list:
        types, inner = set(map(type, value)), None
        for kind in types if types <= SCALARS.keys() - {int} else map(kind_of, value):
            inner = wider(inner, kind)
        return [inner]
    return None


def wider(a: Kind, b: Kind) -> Kind:
    """The kind that holds cells of both. Raises TypeError where there is none."""
    if a == b or b is None:
        return a
    if a is None:
        return b
    if a in (int, float) and b in (int, float):
        return float
    if a in (int, _LongInt) and b in (int, _LongInt):
        return _LongInt
    if isinstance(a, list) and isinstance(b, list):
        return [wider(a[0], b[0])]
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return {name: wider(a[name], b[name]) for name in a}
    raise TypeError(f"{column('', [], b).dtype}, but earlier values are {column('', [], a).dtype}")


def arrow_type(kind: Kind) -> pa.DataType:
    if isinstance(kind, dict):
        return pa.struct({name: arrow_type(field) for name, field in kind.items()})
    if isinstance(kind, list):
        return pa.large_list(arrow_type(kind[0]))
    return pa.null() if kind is None else SCALARS[kind]


def size_of(value: Any) -> int:
    """About how many numbers' worth of memory a cell takes."""
    if (kind := type(value)) is dict:
        return 4 + sum(map(size_of, value.values()))
    if kind is list:
        return 2 + (len(value) * size_of(value[0]) if value else 0)
    return 1 + len(value) // 32 if kind is str or kind is bytes else 1


def table(rows: list[dict[str, Any]], kinds: dict[str, Kind]) -> pa.Table:
    return pa.Table.from_pylist(rows, pa.schema(arrow_type(kinds)))


def column(name: str, cells: Sequence[Any], kind: Kind) -> pl.Series:
    return pl.Series(name, pa.array(cells, arrow_type(kind)))
