"""Writing a table piece by piece, in bounded memory."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from mclog.io.dtypes import field_types, inner_type
from mclog.io.output import WRITERS, StrPath, whole_file, write_tables
from mclog.io.values import as_text
from mclog.pool import Pool

# A row group is closed at whichever it reaches first.
GROUP_ROWS = 250_000
GROUP_BYTES = 64_000_000


@contextmanager
def table_stream(path: StrPath) -> Iterator[Callable[[pl.DataFrame], object]]:
    """As `parquet_stream`, in the format of any table's extension. Only a workbook is gathered in memory."""
    suffix = Path(path).suffix.lower()
    if suffix in (".parquet", ".arrow"):
        with (parquet_stream if suffix == ".parquet" else _ipc_stream)(path) as append:
            yield lambda frame: append(pl.DataFrame(list(map(storable, frame))).to_arrow())
    elif suffix == ".xlsx":
        frames: list[pl.DataFrame] = []
        yield frames.append
        write_tables({path: pl.concat(frames)})
    else:
        with whole_file(path) as draft, draft.open("wb") as file:
            yield lambda frame: WRITERS[suffix](frame, file)


def storable(column: pl.Series) -> pl.Series:
    """As text where Parquet and Arrow have no such type, or need a dictionary that all pieces share."""
    return column if _is_storable(column.dtype) else as_text(column)


def _is_storable(dtype: pl.DataType) -> bool:
    if isinstance(dtype, pl.Struct):
        return bool(dtype.fields) and all(map(_is_storable, field_types(dtype).values()))
    if isinstance(dtype, pl.List | pl.Array):
        return _is_storable(inner_type(dtype))
    return not isinstance(dtype, pl.Categorical | pl.Enum | pl.Int128 | pl.UInt128)


@contextmanager
def _ipc_stream(path: StrPath) -> Iterator[Callable[[pa.Table], None]]:
    with whole_file(path) as draft, draft.open("wb") as file, ExitStack() as stack:
        writer = cache(lambda schema: stack.enter_context(pa.ipc.new_file(file, schema)))
        yield lambda table: writer(table.schema).write_table(table)


@contextmanager
def parquet_stream(
    path: StrPath, *, arrow_types: bool = True
) -> Iterator[Callable[[pl.DataFrame | pa.Table], None]]:
    """Yield a function that appends rows to `path`, which appears whole when the block ends, or not at all.

    Every piece has the same schema, and there is at least one, which may be empty. Pieces are gathered into
    row groups, which another thread encodes while the caller makes the next. Without `arrow_types` the file
    keeps only Parquet's own types, so that a dictionary column, which is quick to write, reads back as text.
    """
    with whole_file(path) as temporary, ExitStack() as stack:
        groups = _GroupWriter(temporary, arrow_types, stack)
        yield groups.append
        groups.finish()


class _GroupWriter:
    def __init__(self, path: Path, arrow_types: bool, stack: ExitStack) -> None:
        self.path, self.arrow_types, self.stack = path, arrow_types, stack
        self.writer: pq.ParquetWriter = None
        self.encoder = Pool(1)
        self.encoding: Future[None] | None = None
        self.waiting: list[pa.Table] = []
        self.rows = self.bytes = 0

    def append(self, piece: pl.DataFrame | pa.Table) -> None:
        table = piece.to_arrow() if isinstance(piece, pl.DataFrame) else piece
        if self.writer is None:
            self.writer = self.stack.enter_context(_open(self.path, table.schema, self.arrow_types))
            # Entered last, so that the thread has stopped before the file is closed.
            self.stack.enter_context(self.encoder)
        while table.num_rows:
            head = table.slice(0, GROUP_ROWS - self.rows)
            table = table.slice(head.num_rows)
            self.waiting.append(head)
            self.rows += head.num_rows
            self.bytes += head.nbytes
            if self.rows == GROUP_ROWS or self.bytes >= GROUP_BYTES:
                self._close_group()

    def finish(self) -> None:
        if self.waiting:
            self._close_group()
        self._wait()

    def _close_group(self) -> None:
        self._wait()
        self.encoding = self.encoder.submit(self.writer.write_table, pa.concat_tables(self.waiting))
        self.waiting, self.rows, self.bytes = [], 0, 0

    def _wait(self) -> None:
        if self.encoding is not None:
            self.encoding.result()


def _open(path: Path, schema: pa.Schema, arrow_types: bool) -> pq.ParquetWriter:
    # Counters are far cheaper as differences than through a dictionary's hash table.
    counters = [f.name for f in schema if f.name in ("episode", "step") and pa.types.is_integer(f.type)]
    return pq.ParquetWriter(
        path,
        schema,
        compression="zstd",
        use_dictionary=[leaf for f in schema if f.name not in counters for leaf in _leaves(f.name, f.type)],
        column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
        write_statistics=counters,
        store_schema=arrow_types,
    )


def _leaves(name: str, kind: pa.DataType) -> list[str]:
    """Parquet's names for the columns inside a struct."""
    if pa.types.is_struct(kind):
        return [leaf for field in kind for leaf in _leaves(f"{name}.{field.name}", field.type)]
    return [name]
