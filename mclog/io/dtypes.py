"""Stored types: their plain forms, and the one type that the same column of several files can share."""

import re
from functools import lru_cache
from typing import cast

import polars as pl
import pyarrow as pa

from mclog.errors import MclogError
from mclog.wording import shown

MAX_DEPTH = 32


def is_text(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum)


def inner_type(dtype: pl.List | pl.Array) -> pl.DataType:
    return cast(pl.DataType, dtype.inner)


def field_types(dtype: pl.Struct) -> dict[str, pl.DataType]:
    return {field.name: cast(pl.DataType, field.dtype) for field in dtype.fields}


def plain_type(dtype: pl.DataType, nested: bool = False) -> pl.DataType:
    """An extension type's storage, Float32 for Float16, and one kind of Categorical, at any depth."""
    if isinstance(dtype, pl.BaseExtension):
        return plain_type(cast(pl.DataType, dtype.ext_storage()), nested)
    if isinstance(dtype, pl.Float16):
        return pl.Float32()
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return pl.String() if nested else pl.Categorical()
    if isinstance(dtype, pl.List):
        return pl.List(plain_type(inner_type(dtype), True))
    if isinstance(dtype, pl.Array):
        return pl.Array(plain_type(inner_type(dtype), True), dtype.size)
    if isinstance(dtype, pl.Struct):
        return pl.Struct({name: plain_type(field, True) for name, field in field_types(dtype).items()})
    return dtype


def plain(cells: pl.Series) -> pl.Series:
    return conformed(cells, plain_type(cells.dtype))


def common_type(a: pl.DataType, b: pl.DataType) -> pl.DataType | None:
    """The type that holds the values of two plain types, or None if they are different kinds of thing."""
    if a == b or b == pl.Null:
        return a
    if a == pl.Null:
        return b
    if is_text(a) and is_text(b):
        return pl.String()
    if isinstance(a, pl.List | pl.Array) and isinstance(b, pl.List | pl.Array):
        inner = common_type(inner_type(a), inner_type(b))
        return None if inner is None else pl.List(inner)
    if isinstance(a, pl.Struct) and isinstance(b, pl.Struct):
        left, right = field_types(a), field_types(b)
        fields = {
            name: common_type(left.get(name, pl.Null()), right.get(name, pl.Null())) for name in left | right
        }
        known = {name: dtype for name, dtype in fields.items() if dtype is not None}
        return pl.Struct(known) if len(known) == len(fields) else None
    if isinstance(a, pl.Map) and isinstance(b, pl.Map):
        key, value = (common_type(getattr(a, side), getattr(b, side)) for side in ("key", "value"))
        return None if key is None or value is None else pl.Map(key, value)
    if isinstance(a, pl.Date | pl.Datetime) and isinstance(b, pl.Date | pl.Datetime):
        zoned = {getattr(dtype, "time_zone", None) is not None for dtype in (a, b)}
        fine = "ns" in (getattr(dtype, "time_unit", None) for dtype in (a, b))
        return None if len(zoned) > 1 else pl.Datetime("ns" if fine else "us", "UTC" if all(zoned) else None)
    if isinstance(a, pl.Duration) and isinstance(b, pl.Duration):
        return pl.Duration("ns")
    if a.is_numeric() and b.is_numeric():
        if a.is_float() or b.is_float():
            return pl.Float64()
        return pl.concat([pl.DataFrame(schema={"": t}) for t in (a, b)], how="vertical_relaxed").dtypes[0]
    return None


def conformed(cells: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cells in a type that `plain_type` or `common_type` gave for theirs."""
    if cells.dtype == dtype:
        return cells
    if isinstance(cells.dtype, pl.BaseExtension):
        return conformed(cells.ext.storage(), dtype)
    if isinstance(cells.dtype, pl.Struct) and isinstance(dtype, pl.Struct):
        # By name: files may list the fields in another order.
        stored = {field.name: field for field in cells.struct.unnest()}
        absent = pl.Series([None] * len(cells))
        fields = {name: conformed(stored.get(name, absent), t) for name, t in field_types(dtype).items()}
        rows = pl.when(cells.is_not_null()).then(pl.DataFrame(fields).to_struct())
        return pl.select(rows).to_series().alias(cells.name)
    if isinstance(cells.dtype, pl.Float32) and isinstance(dtype, pl.Float64):
        # Through its digits, so that a state 0.1 is the same in a narrow file and a wide one.
        return cells.cast(pl.String).cast(dtype)
    if isinstance(cells.dtype, pl.Array) and isinstance(dtype, pl.List):
        cells = cells.arr.to_list()
    return cells.cast(dtype)


def is_too_deep(dtype: pl.DataType, levels: int = MAX_DEPTH) -> bool:
    """Whether more lists and structs than `levels` lie inside one another."""
    inner = list(field_types(dtype).values()) if isinstance(dtype, pl.Struct) else []
    inner += [inner_type(dtype)] if isinstance(dtype, pl.List | pl.Array) else []
    return any(levels == 0 or is_too_deep(each, levels - 1) for each in inner)


def too_deep(place: str) -> MclogError:
    return MclogError(f"{place} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def arrow_types(schema: pa.Schema, name: str) -> dict[str, pl.DataType]:
    """The types that `from_arrow` gives these columns."""
    return dict(pl.Schema(_readable_schema(schema, name)))


def arrow_categories(schema: pa.Schema) -> dict[str, pl.DataType]:
    """The columns of text that are declared to be categories."""
    coded = (field for field in schema if pa.types.is_dictionary(field.type))
    return {field.name: pl.Categorical() for field in coded if "string" in str(field.type.value_type)}


def from_arrow(batch: pa.RecordBatch | pa.Table, name: str = "the table") -> pl.DataFrame:
    schema = _readable_schema(batch.schema, name)
    return pl.DataFrame(batch if schema == batch.schema else batch.cast(schema))


def series_from_arrow(cells: pa.Array | pa.ChunkedArray) -> pl.Series:
    """`pl.Series` would import pyarrow.compute for this, which takes as long as a small log does."""
    return pl.DataFrame(pa.Table.from_arrays([cells], ["cells"])).to_series()


@lru_cache(64)
def _readable_schema(schema: pa.Schema, name: str) -> pa.Schema:
    return pa.schema([_readable(field, f"{name}: column {shown(field.name)}") for field in schema])


def _readable(field: pa.Field, place: str, level: int = 0) -> pa.Field:
    """The field with the nearest type that polars has, at every depth."""
    dtype = field.type
    if level > MAX_DEPTH:
        raise too_deep(place)
    if pa.types.is_interval(dtype) or pa.types.is_union(dtype):
        raise MclogError(
            f"{place} is of type {shown(dtype)}, which mclog cannot read. Cast it, or leave it out."
        )
    inner = [_readable(dtype.field(n), place, level + 1) for n in range(dtype.num_fields)]
    values = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    if pa.types.is_decimal256(values) or (pa.types.is_decimal(values) and values.scale < 0):
        dtype = pa.string()  # BigQuery's BIGNUMERIC, for one: text loses no digit
    elif pa.types.is_timestamp(values) and re.fullmatch(r"[+-]\d\d:?(?!00)\d\d", values.tz or ""):
        dtype = pa.timestamp(values.unit, "UTC")  # polars knows only offsets of whole hours
    elif all(new.type == dtype.field(n).type for n, new in enumerate(inner)):
        return field
    elif pa.types.is_struct(dtype):
        dtype = pa.struct(inner)
    else:
        dtype = pa.map_(*inner[0].type) if pa.types.is_map(dtype) else pa.large_list(inner[0])
    return field.with_type(dtype)
