"""Parquet files, decoded a few row groups at a time and only when their rows are asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import TypeVar, cast

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from mclog.io.dtypes import arrow_categories, arrow_types, from_arrow, series_from_arrow
from mclog.io.files import File
from mclog.io.parts import FRAME_ROWS, StoredPart
from mclog.io.spill import Spill
from mclog.io.tables import Kind, Table, decoding

T = TypeVar("T")


@dataclass(frozen=True)
class _RowGroups:
    """Consecutive row groups of one file."""

    file: File
    numbers: list[int]
    rows: int
    footer: pq.FileMetaData | None

    def batches(self, columns: list[str], texts: Mapping[str, pl.DataType]) -> Iterator[pa.RecordBatch]:
        """Those of `texts` that repeat their values come as dictionaries."""
        rows = 0
        with decoding(self.file.name, "Parquet"), self.file.open() as handle:
            footer = self.footer or (pq.read_metadata(handle) if texts else None)
            reader = pq.ParquetFile(
                handle,
                metadata=footer,
                read_dictionary=[n for n in texts if self._has_dictionary(footer, n, texts[n] == pl.String)],
                pre_buffer=False,
                # Unbuffered, a row group's column is read whole, however large it is.
                buffer_size=1 << 20 if self.rows > 4 * FRAME_ROWS else 0,
                page_checksum_verification=True,
            )
            for batch in reader.iter_batches(FRAME_ROWS, self.numbers, columns, use_threads=False):
                # polars trusts Arrow's text to be UTF-8, and nothing has checked that yet.
                batch.validate(full=True)
                rows += batch.num_rows
                yield batch
            if rows != self.rows:
                raise ValueError(f"row groups of {self.rows:,} rows hold {rows:,}")

    def _has_dictionary(self, footer: pq.FileMetaData, name: str, are_ids: bool) -> bool:
        """pyarrow reads none from a DELTA encoding. Ids that take many bytes a row hardly repeat."""
        places = [place for place, leaf in enumerate(footer.schema.names) if leaf == name]
        chunks = [footer.row_group(number).column(place) for number in self.numbers for place in places]
        if are_ids and sum(chunk.total_uncompressed_size for chunk in chunks) > 16 * self.rows:
            return False
        return not any(encoding.startswith("DELTA") for chunk in chunks for encoding in chunk.encodings)

    def __getstate__(self) -> dict[str, object]:
        # The footer describes the whole file, and a worker can read it there.
        return vars(replace(self, footer=None))


class ParquetTable(Table):
    form = "Parquet"

    def __init__(self, file: File) -> None:
        with file.open() as handle:
            reader = pq.ParquetFile(handle, pre_buffer=False)
            schema, footer = reader.schema_arrow.remove_metadata(), reader.metadata
            sizes = [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]
            if sum(sizes) != footer.num_rows:
                raise ValueError("its row groups do not add up to its rows")
            self.columns, self.schema, self.categories = _shared(schema.serialize().to_pybytes())
        self.name, self.rows = file.name, sum(sizes)
        runs = list(_runs(enumerate(sizes)))
        # The footers of thousands of small files are cheaper to read again than to hold.
        self.runs = [[_RowGroups(file, *run, footer if runs[1:] else None)] for run in runs]

    def parts(self, kinds: Mapping[str, Kind], spill: Spill) -> Sequence[StoredPart]:
        schema = arrow_types(pa.schema(map(self.schema.field, kinds)), self.name)
        texts = [name for name in kinds if kinds[name] in ("label", "id") and schema[name] == pl.String]
        schema |= {name: pl.Categorical() for name in texts if kinds[name] == "label"}
        return [_ParquetPart(groups, schema, texts) for groups in self.runs]


@lru_cache(64)
def _shared(serialized: bytes) -> tuple[list[str], pa.Schema, dict[str, pl.DataType]]:
    """One copy of a schema, its names and its categories for all the files that have it."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    return schema.names, schema, arrow_categories(schema)


def joined(tables: Iterable[Table], is_asked: Callable[[str], bool]) -> Iterator[Table]:
    """The tables, with small Parquet files joined where no column that is asked for tells them apart.

    A part costs a fixed time besides its rows.
    """

    def likeness(table: Table) -> object:
        partition = {key: value for key, value in table.partition.items() if is_asked(key)}
        return (table.schema, partition) if isinstance(table, ParquetTable) else None

    for like, alike in groupby(tables, likeness):
        if like is None:
            yield from alike
            continue
        for run, _ in _runs((table, table.rows) for table in cast(Iterator[ParquetTable], alike)):
            whole = copy(run[0])
            if run[1:]:
                whole.joined = [(table.name, table.rows) for table in run]
                whole.runs = [[groups for table in run for part in table.runs for groups in part]]
            yield whole


def _runs(sized: Iterable[tuple[T, int]]) -> Iterator[tuple[list[T], int]]:
    """Consecutive items that together fill about one frame, each run with its rows."""
    run: list[T] = []
    total = 0
    for item, rows in sized:
        if run and total + rows > FRAME_ROWS:
            yield run, total
            run, total = [], 0
        run.append(item)
        total += rows
    if run:
        yield run, total


@dataclass(frozen=True)
class _ParquetPart:
    groups: list[_RowGroups]
    schema: dict[str, pl.DataType]
    texts: list[str]  # the columns of labels and ids that are text

    @property
    def rows(self) -> int:
        return sum(groups.rows for groups in self.groups)

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        names = list(self.schema if columns is None else columns)
        texts = {name: self.schema[name] for name in self.texts if name in names}
        # The dictionaries of small files are not worth merging.
        batches: Iterable[pa.RecordBatch | pa.Table]
        batches = (
            b for groups in self.groups for b in groups.batches(names, {} if self.groups[1:] else texts)
        )
        if self.rows <= FRAME_ROWS and len(batches := list(batches)) > 1:
            batches = [pa.Table.from_batches(batches).combine_chunks()]
        for batch in batches:
            frame = from_arrow(batch.select([name for name in names if name not in texts]))
            if texts:
                frame = pl.DataFrame(
                    [_text(batch[n], texts[n]).alias(n) if n in texts else frame[n] for n in names]
                )
            yield frame


def _text(cells: pa.Array | pa.ChunkedArray, dtype: pl.DataType) -> pl.Series:
    """With Parquet's dictionary, each distinct text is copied, checked and hashed only once."""
    cells = cells.chunk(0) if isinstance(cells, pa.ChunkedArray) and cells.num_chunks == 1 else cells
    if isinstance(cells, pa.DictionaryArray):
        return series_from_arrow(cells.dictionary).cast(dtype).gather(series_from_arrow(cells.indices))
    return series_from_arrow(cells).cast(dtype)
