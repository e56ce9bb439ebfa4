"""Parquet files, decoded a few row groups at a time and only when their rows are asked for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from mclog.io.dtypes import arrow_types, from_arrow
from mclog.io.files import File
from mclog.io.parts import FRAME_ROWS, Kind, Piece, decoding, regrouped


class ParquetTable:
    def __init__(self, file: File) -> None:
        self.name, self._file = file.name, file
        with decoding(self.name, "Parquet"), file.open() as handle:
            reader = pq.ParquetFile(handle, pre_buffer=False)
            self._schema, metadata = reader.schema_arrow.remove_metadata(), reader.metadata
            self.columns: list[str] = self._schema.names
            self._runs = _runs([metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)])
            if sum(rows for _, rows in self._runs) != metadata.num_rows:
                raise ValueError("its row groups do not add up to its rows")
        # Thousands of small files are cheaper to look up again than to hold.
        self._metadata = metadata if len(self._runs) > 1 else None

    def pieces(self, kinds: Mapping[str, Kind]) -> list[Piece]:
        with decoding(self.name, "Parquet"):
            fields = [self._schema.field(name) for name in kinds]
            # Parquet's dictionary serves as ready-made codes, which saves hashing each row's text.
            coded = [f.name for f in fields if kinds[f.name] == "label" and _is_text(f.type)]
            schema = arrow_types(pa.schema(fields), self.name) | dict.fromkeys(coded, pl.Categorical())
        return [
            Piece(_RowGroups(self._file, groups, rows, list(kinds), coded, self._metadata), schema)
            for groups, rows in self._runs
        ]


def _is_text(dtype: pa.DataType) -> bool:
    return pa.types.is_string(dtype) or pa.types.is_large_string(dtype) or pa.types.is_string_view(dtype)


def _runs(sizes: list[int]) -> list[tuple[list[int], int]]:
    """Consecutive row groups that together fill about one frame, each run with its rows."""
    runs: list[tuple[list[int], int]] = []
    for group, rows in enumerate(sizes):
        if runs and runs[-1][1] + rows <= FRAME_ROWS:
            runs[-1][0].append(group)
            runs[-1] = (runs[-1][0], runs[-1][1] + rows)
        else:
            runs.append(([group], rows))
    return runs


@dataclass(frozen=True)
class _RowGroups:
    file: File
    groups: list[int]
    rows: int
    columns: list[str]
    coded: list[str]
    metadata: pq.FileMetaData | None = field(repr=False)

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        frames = self._decode(list(self.columns if columns is None else columns))
        if self.rows <= FRAME_ROWS:  # the reader's buffers are freed before the rows are used
            frames = iter(list(frames))
        # With dictionaries, pyarrow ends a batch at each row group, however small.
        return regrouped(frames) if self.coded and len(self.groups) > 1 else frames

    def _decode(self, names: list[str]) -> Iterator[pl.DataFrame]:
        rows = 0
        with decoding(self.file.name, "Parquet"), self.file.open() as handle:
            reader = pq.ParquetFile(
                handle,
                metadata=self.metadata,
                read_dictionary=self.coded,
                pre_buffer=False,
                # Unbuffered, a row group's column is read whole, however large it is.
                buffer_size=1 << 20 if self.rows > 4 * FRAME_ROWS else 0,
                page_checksum_verification=True,
            )
            for batch in reader.iter_batches(FRAME_ROWS, self.groups, columns=names, use_threads=False):
                if batch.schema.names != names:
                    batch = batch.select(names)
                # polars trusts Arrow's text to be UTF-8, and nothing has checked that yet.
                batch.validate(full=True)
                rows += batch.num_rows
                yield from_arrow(batch)
            if rows != self.rows:
                raise ValueError(f"row groups of {self.rows:,} rows hold {rows:,}")

    def __getstate__(self) -> dict[str, object]:
        # The footer describes the whole file, and a worker can read it there.
        return vars(replace(self, metadata=None))
