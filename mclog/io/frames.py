"""Tables that are in memory or arrive as a stream: polars, pandas and Arrow."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from mclog.errors import MclogError, UsageError
from mclog.io.dtypes import arrow_types, common_type, conformed, from_arrow, plain
from mclog.io.parts import PART_ROWS, FramePart, Kind, Piece, Table, decoding
from mclog.io.spill import Spill, Staged
from mclog.wording import shown

NAME = "the frame"


def frame_table(source: object, spill: Spill) -> Table:
    if isinstance(source, pl.DataFrame):
        return _PolarsTable(source)
    if isinstance(source, pl.LazyFrame):
        return Staged(_LazyTable(source, spill))
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _ArrowTable(source)
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(source, pandas.DataFrame):
        return _PandasTable(source)
    if hasattr(source, "__arrow_c_stream__"):
        return StreamTable(NAME, _stream(source), spill)
    raise UsageError(f"expected paths or a polars, pandas or Arrow table, but got {type(source).__name__}.")


def _stream(source: object) -> Iterator[pl.DataFrame]:
    with decoding(NAME, "an Arrow stream"), pa.RecordBatchReader.from_stream(source) as reader:
        yield pl.DataFrame(schema=arrow_types(reader.schema, NAME))
        yield from map(from_arrow, reader)


class StreamTable:
    """Frames that can be read only once. All their columns are kept, as any may be asked for later."""

    def __init__(self, name: str, frames: Iterable[pl.DataFrame], spill: Spill) -> None:
        self.name = name
        names: dict[str, None] = {}

        def noting_columns() -> Iterator[pl.DataFrame]:
            for frame in frames:
                names.update(dict.fromkeys(frame.columns))
                yield frame

        self._pieces = spill.stage(noting_columns())
        self.columns = list(names)

    def pieces(self, kinds: Mapping[str, Kind]) -> list[Piece]:
        row = 1
        for piece in self._pieces:
            for name in kinds:
                if name not in piece.schema:
                    raise MclogError(f"{self.name}: row {row:,} has no {shown(name)}, unlike other rows.")
            row += piece.part.rows
        return self._pieces


class _PolarsTable:
    def __init__(self, frame: pl.DataFrame) -> None:
        self.name, self.columns, self._frame = NAME, frame.columns, frame

    def pieces(self, kinds: Mapping[str, Kind]) -> list[Piece]:
        frame = pl.DataFrame({name: self._frame[name] for name in kinds})
        return [Piece(FramePart(rows), frame.schema) for rows in frame.iter_slices(PART_ROWS)]


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, OSError) as error:
        raise MclogError(f"the lazy frame's query failed: {error}") from error


class _LazyTable:
    def __init__(self, query: pl.LazyFrame, spill: Spill) -> None:
        self.name, self._query, self._spill = NAME, query, spill
        with _running():
            self.columns = query.collect_schema().names()

    def pieces(self, kinds: Mapping[str, Kind]) -> list[Piece]:
        query = self._query.select(pl.nth([self.columns.index(name) for name in kinds]))
        with _running():
            return self._spill.stage(query.collect_batches(chunk_size=PART_ROWS, maintain_order=True))


class _ArrowTable:
    def __init__(self, table: pa.Table | pa.RecordBatch) -> None:
        self.name, self.columns, self._table = NAME, table.schema.names, table

    def pieces(self, kinds: Mapping[str, Kind]) -> list[Piece]:
        table = self._table.select(list(kinds))
        with decoding(NAME):
            schema = arrow_types(table.schema, NAME)
        slices = (table.slice(start, PART_ROWS) for start in range(0, len(table), PART_ROWS))
        return [Piece(_Slice({name: rows[name] for name in kinds}, len(rows)), schema) for rows in slices]


class _PandasTable:
    def __init__(self, frame: Any) -> None:
        self.name, self._frame = NAME, frame
        own = [str(name) for name in frame.columns]
        levels = enumerate(frame.index.names)
        self._levels = {str(name): n for n, name in levels if name is not None and str(name) not in own}
        self.columns = [*self._levels, *own]

    def pieces(self, kinds: Mapping[str, Kind]) -> list[Piece]:
        columns = {name: self._column(name) for name in kinds}
        rows = len(self._frame)
        starts = range(0, rows, PART_ROWS)
        with decoding(NAME):
            schema = {name: _pandas_type(column, starts) for name, column in columns.items()}
        return [
            Piece(
                _Slice(
                    {name: column[start : start + PART_ROWS] for name, column in columns.items()},
                    min(PART_ROWS, rows - start),
                    schema,
                ),
                schema,
            )
            for start in starts
        ]

    def _column(self, name: str) -> Any:
        if name in self._levels:
            return self._frame.index.get_level_values(self._levels[name]).array
        return self._frame.iloc[:, self.columns.index(name) - len(self._levels)].array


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


def _pandas_type(column: Any, starts: range) -> pl.DataType:
    if str(column.dtype) != "object":
        return _from_pandas(column[:1]).dtype
    shared: pl.DataType | None = pl.Null()
    for start in starts:
        if shared is not None:
            shared = common_type(shared, _from_pandas(column[start : start + PART_ROWS]).dtype)
    return pl.String() if shared is None else shared


@dataclass(frozen=True)
class _Slice:
    """Rows of Arrow columns or, with a schema, of pandas columns. No converted copy of them is kept."""

    columns: dict[str, Any]
    rows: int
    schema: dict[str, pl.DataType] | None = None

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        chosen = {name: self.columns[name] for name in (self.columns if columns is None else columns)}
        if self.schema is None:
            yield from_arrow(pa.table(chosen))
            return
        series = {}
        for name, column in chosen.items():
            cells, dtype = _from_pandas(column), self.schema[name]
            series[name] = _as_text(column) if dtype == pl.String != cells.dtype else conformed(cells, dtype)
        yield pl.DataFrame(series)

    def __reduce__(self) -> tuple[type[FramePart], tuple[pl.DataFrame]]:
        # Pickled as it is, a slice takes its parent's buffers along.
        return FramePart, (next(self.frames()),)
