"""Tables that other libraries hand over: polars, pandas and Arrow, in memory or as a query or stream."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow.fs import FileSystem

from mclog.errors import MclogError, UsageError
from mclog.io.dtypes import arrow_categories, arrow_types, common_type, conformed, from_arrow, plain
from mclog.io.parts import PART_ROWS, FramePart, StoredPart
from mclog.io.spill import Spill
from mclog.io.tables import Kind, Table, decoding

NAME = "the frame"
_Schema = Mapping[str, pl.DataType]


class FrameTable(Table):
    name = NAME
    files: Mapping[str, FileSystem] = {}  # the paths behind it, where its library tells them


def frame_table(source: Any, spill: Spill) -> FrameTable:
    """A frame is read in place. A query or a stream is run into the spill."""
    if isinstance(source, pl.DataFrame):
        return _Columns(source.columns, source.get_columns(), _polars_categories(source.schema))
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _Columns(source.column_names, source.columns, arrow_categories(source.schema))
    if _is_a(source, "pandas", "DataFrame"):
        return _pandas_table(source)
    if isinstance(source, pl.LazyFrame):
        return _Query(source)
    if _is_a(source, "pyarrow.dataset", "Dataset"):
        return _Dataset(source)
    if _is_a(source, "pyarrow.dataset", "Scanner"):
        return _scanned(source, spill)
    if hasattr(source, "__arrow_c_stream__"):
        with decoding(NAME, "an Arrow stream"), pa.RecordBatchReader.from_stream(source) as reader:
            return _Stream(reader.schema, reader, spill)
    raise UsageError(f"expected paths or a polars, pandas or Arrow table, but got {type(source).__name__}.")


def _is_a(source: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def _polars_categories(schema: _Schema) -> _Schema:
    return {name: dtype for name, dtype in schema.items() if isinstance(dtype, pl.Enum | pl.Categorical)}


class _Query(FrameTable):
    def __init__(self, query: pl.LazyFrame) -> None:
        with _running():
            schema = query.collect_schema()
        self._query, self.columns, self.categories = query, schema.names(), _polars_categories(schema)

    def frames(self, kinds: Mapping[str, Kind]) -> Iterator[pl.DataFrame]:
        with _running():
            # By place, as polars would take a name such as ^x$ for a pattern.
            chosen = self._query.select(pl.nth(list(map(self.columns.index, kinds))))
            yield from chosen.collect_batches(chunk_size=PART_ROWS, maintain_order=True)


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, OSError) as error:
        raise MclogError(f"the lazy frame's query failed: {error}") from error


class _Dataset(FrameTable):
    def __init__(self, dataset: Any) -> None:
        self._dataset, self.columns = dataset, dataset.schema.names
        self.categories, self.files = arrow_categories(dataset.schema), _files(dataset)

    def frames(self, kinds: Mapping[str, Kind]) -> Iterator[pl.DataFrame]:
        for batch in self._dataset.to_batches(columns=list(kinds), batch_readahead=2, fragment_readahead=2):
            yield from_arrow(batch, NAME)


def _files(dataset: Any) -> dict[str, FileSystem]:
    if _is_a(dataset, "pyarrow.dataset", "UnionDataset"):
        return {path: system for child in dataset.children for path, system in _files(child).items()}
    system = getattr(dataset, "filesystem", None)
    return dict.fromkeys(dataset.files, system) if system else {}


def _scanned(scanner: Any, spill: Spill) -> FrameTable:
    """A scanner tells its files only as it reads them."""
    files = {}

    def batches() -> Iterator[pa.RecordBatch]:
        for batch, fragment in scanner.scan_batches():
            if system := getattr(fragment, "filesystem", None):
                files[fragment.path] = system
            yield batch

    with decoding(NAME, "an Arrow stream"):
        table = _Stream(scanner.projected_schema, batches(), spill)
    table.files = files
    return table


class _Stream(FrameTable):
    """It can be read only once, so all columns are kept. An unreadable one matters only if it is used."""

    def __init__(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], spill: Spill) -> None:
        self._schema, self.columns = schema, schema.names
        self.categories, readable = arrow_categories(schema), []
        for place, field in enumerate(schema):
            with suppress(MclogError):
                arrow_types(pa.schema([field]), NAME)
                readable.append(place)
        self._parts = spill.stage(from_arrow(batch.select(readable), NAME) for batch in batches)

    def parts(self, kinds: Mapping[str, Kind], spill: Spill) -> Sequence[StoredPart]:
        arrow_types(pa.schema(map(self._schema.field, kinds)), NAME)
        return self._parts


class _Columns(FrameTable):
    """polars, Arrow or pandas columns in memory. No converted copy of them is kept."""

    def __init__(self, names: list[str], columns: Sequence[Any], categories: _Schema) -> None:
        self.columns, self.categories = names, categories
        self._cells = cells = dict(zip(names, columns, strict=True))
        self._type = cache(lambda name: _column_type(cells[name], name))

    def parts(self, kinds: Mapping[str, Kind], spill: Spill) -> Sequence[StoredPart]:
        schema = {name: self._type(name) for name in kinds}
        return [
            _Slice({name: self._cells[name][start : start + PART_ROWS] for name in kinds}, schema)
            for start in range(0, len(self._cells[self.columns[0]]), PART_ROWS)
        ]


def _pandas_table(frame: Any) -> FrameTable:
    own = [(str(name), cells.array) for name, cells in frame.items()]
    levels = [(str(name), n) for n, name in enumerate(frame.index.names) if name is not None]
    index = [(name, frame.index.get_level_values(n).array) for name, n in levels if name not in dict(own)]
    categories = {
        name: pl.Enum(list(cells.categories))
        for name, cells in index + own
        if str(cells.dtype) == "category" and cells.categories.inferred_type == "string"
    }
    return _Columns([name for name, _ in index + own], [cells for _, cells in index + own], categories)


@dataclass(frozen=True)
class _Slice:
    columns: dict[str, Any]
    schema: _Schema

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())))

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        yield pl.DataFrame({name: self._series(name) for name in columns or self.columns})

    def _series(self, name: str) -> pl.Series:
        column, dtype = self.columns[name], self.schema[name]
        cells = _converted(column, name)
        return _as_text(column) if dtype == pl.String != cells.dtype else conformed(cells, dtype)

    def __reduce__(self) -> tuple[type[FramePart], tuple[pl.DataFrame]]:
        # Pickled as it is, a slice takes its parent's buffers along.
        return FramePart, (next(self.frames()),)


def _converted(column: Any, name: str) -> pl.Series:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return from_arrow(pa.table({name: column}), NAME).to_series()
    return column if isinstance(column, pl.Series) else _from_pandas(column)


def _from_pandas(column: Any) -> pl.Series:
    """NaN is pandas' missing value, so it becomes null. Objects of no common type become their text."""
    values = column.to_numpy() if type(column).__name__ == "NumpyExtensionArray" else column
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return _as_text(column)
    return plain(from_arrow(pa.table({"column": array})).to_series())


def _as_text(column: Any) -> pl.Series:
    cells = [None if missing else str(value) for value, missing in zip(column, column.isna(), strict=True)]
    return pl.Series(cells, dtype=pl.String)


def _column_type(column: Any, name: str) -> pl.DataType:
    """Only pandas' Python objects have to be looked at."""
    if str(getattr(column, "dtype", "")) != "object":
        return _converted(column[:1], name).dtype
    shared: pl.DataType | None = pl.Null()
    for start in range(0, len(column), PART_ROWS):
        if shared is not None:
            shared = common_type(shared, _from_pandas(column[start : start + PART_ROWS]).dtype)
    return pl.String() if shared is None else shared
