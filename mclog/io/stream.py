"""Writing a table piece by piece, in bounded memory."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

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

Append = Callable[[pl.DataFrame | pa.Table], None]


@contextmanager
def table_stream(path: StrPath) -> Iterator[Callable[[pl.DataFrame], object]]:
    """As `parquet_stream`, in the format of any table's extension. Only a workbook is gathered in memory."""
    suffix = Path(path).suffix.lower()
    if suffix in (".parquet", ".arrow"):
        with _in_groups(path, _parquet_writer if suffix == ".parquet" else pa.ipc.new_file) as append:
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


def parquet_stream(path: StrPath, *, arrow_types: bool = True) -> AbstractContextManager[Append]:
    """Yield a function that appends rows to `path`, which appears whole when the block ends, or not at all.

    Every piece has the same schema, and there is at least one, which may be empty. Without `arrow_types` the
    file keeps only Parquet's own types, so that a dictionary column, which is quick to write, reads back as
    text.
    """
    return _in_groups(path, partial(_parquet_writer, arrow_types=arrow_types))


@contextmanager
def _in_groups(path: StrPath, open_writer: Callable[[pa.OSFile, pa.Schema], Any]) -> Iterator[Append]:
    """Pieces are gathered into row groups, which another thread encodes while the caller makes the next."""
    writer: Any = None
    encoding: Future[None] | None = None
    waiting: list[pa.Table] = []
    rows = size = 0

    def append(piece: pl.DataFrame | pa.Table) -> None:
        nonlocal writer, encoding, waiting, rows, size
        table = piece.to_arrow() if isinstance(piece, pl.DataFrame) else piece
        writer = writer or stack.enter_context(open_writer(file, table.schema))
        while table.num_rows:
            head = table.slice(0, GROUP_ROWS - rows)
            table = table.slice(head.num_rows)
            waiting.append(head)
            rows, size = rows + head.num_rows, size + head.nbytes
            if rows == GROUP_ROWS or size >= GROUP_BYTES:
                if encoding:
                    encoding.result()
                encoding = encoder.submit(writer.write_table, pa.concat_tables(waiting))
                waiting, rows, size = [], 0, 0

    # In this order, so that the thread has stopped before the file is closed.
    with (
        whole_file(path) as draft,
        pa.OSFile(str(draft), "wb") as file,
        ExitStack() as stack,
        Pool(1) as encoder,
    ):
        yield append
        if encoding:
            encoding.result()
        if waiting:
            writer.write_table(pa.concat_tables(waiting))


def _parquet_writer(file: pa.OSFile, schema: pa.Schema, arrow_types: bool = True) -> pq.ParquetWriter:
    # Counters are far cheaper as differences than through a dictionary's hash table.
    counters = [f.name for f in schema if f.name in ("episode", "step") and pa.types.is_integer(f.type)]
    return pq.ParquetWriter(
        file,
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
