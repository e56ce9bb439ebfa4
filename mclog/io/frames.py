"""Tables that other libraries hand over: polars, pandas and Arrow, in memory or as a query or stream."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa

from mclog.errors import MclogError, UsageError
from mclog.io.dtypes import arrow_categories, arrow_types, common_type, conformed, from_arrow, plain
from mclog.io.parts import PART_ROWS, FramePart, Kind, StoredPiece, decoding
from mclog.io.spill import Spill, Staged

NAME = "the frame"
_Schema = Mapping[str, pl.DataType]


def _table(
    columns: list[str], categories: _Schema, choose: Callable[[list[str]], list[StoredPiece]]
) -> Staged:
    def decode(kinds: Mapping[str, Kind]) -> list[StoredPiece]:
        with decoding(NAME):
            return choose(list(kinds))

    return Staged(NAME, columns, decode, categories)


def frame_table(source: Any, spill: Spill) -> Staged:
    """A frame is read in place. A query or a stream is run into the spill."""
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        with _running():
            schema = source.collect_schema()
        categories = {name: t for name, t in schema.items() if isinstance(t, pl.Enum | pl.Categorical)}
        return _table(schema.names(), categories, partial(_polars_pieces, source, spill))
    if _is_a(source, "pandas", "DataFrame"):
        return _pandas_table(source)
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _arrow_table(source.schema, partial(_arrow_pieces, source))
    if _is_a(source, "pyarrow.dataset", "Dataset"):
        scan = partial(source.to_batches, batch_readahead=2, fragment_readahead=2)
        return _arrow_table(source.schema, lambda names: spill.stage(map(_frame, scan(columns=names))))
    if _is_a(source, "pyarrow.dataset", "Scanner"):
        source = source.to_reader()
    if hasattr(source, "__arrow_c_stream__"):
        with decoding(NAME, "an Arrow stream"), pa.RecordBatchReader.from_stream(source) as reader:
            return _stream_table(reader, spill)
    raise UsageError(f"expected paths or a polars, pandas or Arrow table, but got {type(source).__name__}.")


def dataset_paths(source: Any) -> list[str]:
    """The files behind a `pyarrow.dataset`, which no output may replace."""
    return source.files if _is_a(source, "pyarrow.dataset", "FileSystemDataset") else []


def _is_a(source: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def _frame(batch: pa.RecordBatch) -> pl.DataFrame:
    return from_arrow(batch, NAME)


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, OSError) as error:
        raise MclogError(f"the lazy frame's query failed: {error}") from error


def _polars_pieces(frame: pl.DataFrame | pl.LazyFrame, spill: Spill, names: list[str]) -> list[StoredPiece]:
    with _running():
        # By place, as polars would take a name such as ^x$ for a pattern.
        chosen = frame.select(pl.nth(list(map(frame.collect_schema().names().index, names))))
        if isinstance(chosen, pl.LazyFrame):
            return spill.stage(chosen.collect_batches(chunk_size=PART_ROWS, maintain_order=True))
    return [StoredPiece(FramePart(rows), chosen.schema) for rows in chosen.iter_slices(PART_ROWS)]


def _arrow_table(schema: pa.Schema, choose: Callable[[list[str]], list[StoredPiece]]) -> Staged:
    return _table(schema.names, arrow_categories(schema), choose)


def _arrow_pieces(table: pa.Table | pa.RecordBatch, names: list[str]) -> list[StoredPiece]:
    schema = arrow_types(table.select(names).schema, NAME)
    return _sliced({name: table[name] for name in names}, len(table), schema)


def _stream_table(reader: pa.RecordBatchReader, spill: Spill) -> Staged:
    """A stream can be read only once, so all columns are kept. An unreadable one matters only if used."""
    schema, readable = reader.schema, []
    for place, field in enumerate(schema):
        with suppress(MclogError):
            arrow_types(pa.schema([field]), NAME)
            readable.append(place)
    pieces = spill.stage(_frame(batch.select(readable)) for batch in reader)

    def choose(names: list[str]) -> list[StoredPiece]:
        arrow_types(pa.schema(map(schema.field, names)), NAME)
        return pieces

    return _arrow_table(schema, choose)


def _pandas_table(frame: Any) -> Staged:
    own = [(str(name), cells.array) for name, cells in frame.items()]
    levels = [(str(name), n) for n, name in enumerate(frame.index.names) if name is not None]
    index = [(name, frame.index.get_level_values(n).array) for name, n in levels if name not in dict(own)]
    arrays = dict(index + own)
    categories = {
        name: pl.Enum(list(cells.categories))
        for name, cells in arrays.items()
        if str(cells.dtype) == "category" and cells.categories.inferred_type == "string"
    }

    def choose(names: list[str]) -> list[StoredPiece]:
        schema = {name: _pandas_type(arrays[name]) for name in names}
        return _sliced({name: arrays[name] for name in names}, len(frame), schema)

    return _table([name for name, _ in index + own], categories, choose)


def _sliced(columns: dict[str, Any], rows: int, schema: _Schema) -> list[StoredPiece]:
    return [
        StoredPiece(
            _Slice({name: cells[start : start + PART_ROWS] for name, cells in columns.items()}, schema),
            schema,
        )
        for start in range(0, rows, PART_ROWS)
    ]


@dataclass(frozen=True)
class _Slice:
    """Rows of Arrow or pandas columns. No converted copy of them is kept."""

    columns: dict[str, Any]
    schema: _Schema

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())))

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        yield pl.DataFrame({name: self._series(name) for name in columns or self.columns})

    def _series(self, name: str) -> pl.Series:
        column, dtype = self.columns[name], self.schema[name]
        if isinstance(column, pa.Array | pa.ChunkedArray):
            return from_arrow(pa.table({name: column})).to_series()
        cells = _from_pandas(column)
        return _as_text(column) if dtype == pl.String != cells.dtype else conformed(cells, dtype)

    def __reduce__(self) -> tuple[type[FramePart], tuple[pl.DataFrame]]:
        # Pickled as it is, a slice takes its parent's buffers along.
        return FramePart, (next(self.frames()),)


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


def _pandas_type(column: Any) -> pl.DataType:
    if str(column.dtype) != "object":
        return _from_pandas(column[:1]).dtype
    shared: pl.DataType | None = pl.Null()
    for start in range(0, len(column), PART_ROWS):
        if shared is not None:
            shared = common_type(shared, _from_pandas(column[start : start + PART_ROWS]).dtype)
    return pl.String() if shared is None else shared
