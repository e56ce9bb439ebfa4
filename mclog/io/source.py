"""Opens whatever the user calls a table: files, folders, globs, URLs and frames."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import repeat
from typing import Self

import polars as pl

from mclog.errors import MclogError
from mclog.io.files import FORMATS, File, find_files, named_format, path_names, without_query
from mclog.io.frames import StreamTable, frame_table
from mclog.io.parquet import ParquetTable
from mclog.io.parts import PART_ROWS, Kind, Part, Table, decoding
from mclog.io.selection import Partition, Selection, folded, inert, select
from mclog.io.spill import Spill, Staged
from mclog.pool import Pool
from mclog.wording import counted, listed

__all__ = ["PART_ROWS", "Kind", "Part", "Selection", "Source", "frames_source", "open_source", "read_table"]

_MAGIC = {
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow IPC",
    b"\xff\xff\xff\xff": "Arrow IPC",
    b"PK\x03\x04": "an Excel workbook",
    b"{": "JSON Lines",
}
_UNREAD = {
    b"ORC": "an ORC file",
    b"Obj\x01": "an Avro file",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a numpy array",
    b"SQLite format": "a database",
    b"\xfd7zXZ": "compressed with xz",
    b"\x80\x04": "a pickle, which could run code",
    b"\x80\x05": "a pickle, which could run code",
    b"version https://git-lfs": "a Git LFS pointer to a file that was not fetched",
}


class Source:
    """Tables that are read as one. Leaving its `with` block removes any temporary files."""

    def __init__(
        self, name: str, paths: Sequence[str], tables: Sequence[tuple[Table, Partition]], spill: Spill
    ) -> None:
        self.name, self.paths, self._tables, self._spill = name, list(paths), tables, spill
        # A column that only later files have is listed too: choosing it is an error, not a silent loss.
        spellings: dict[str, list[str]] = {}
        for names in dict.fromkeys((*table.columns, *partition) for table, partition in tables):
            known = set(spellings)
            for column in dict.fromkeys(names):
                if folded(column) not in known:
                    spellings.setdefault(folded(column), []).append(column)
        self.columns = [inert(column) for columns in spellings.values() for column in columns]
        if not any(table.columns for table, _ in tables):
            raise MclogError(f"{name} is empty.")

    def select(self, kinds: Mapping[str, Kind]) -> Selection:
        """These columns, each read as its kind. A source with no rows is an error."""
        return select(self.name, self._tables, kinds)

    def close(self) -> None:
        self._spill.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_source(source: object) -> Source:
    """A path or a list of them (files, folders, globs, s3:// URLs), or a polars, pandas or Arrow table."""
    with ExitStack() as on_error:
        spill = on_error.enter_context(Spill())
        names = path_names(source)
        if names is None:
            table = frame_table(source, spill)
            opened = Source(table.name, [], [(table, {})], spill)
        else:
            files = find_files(names)
            forms = [_format(file) for file in files]
            _refuse_mixture(names, files, forms)
            tables = list(zip(_tables(files, forms, spill), (f.partition for f in files), strict=True))
            opened = Source(source_name(names, files), [file.name for file in files], tables, spill)
        on_error.pop_all()
    return opened


def frames_source(name: str, paths: Sequence[str], frames: Iterable[pl.DataFrame]) -> Source:
    """A source made of frames, which are read through at once. Their types may differ as files' may."""
    with ExitStack() as on_error:
        spill = on_error.enter_context(Spill())
        opened = Source(name, paths, [(StreamTable(name, frames, spill), {})], spill)
        on_error.pop_all()
    return opened


def read_table(source: object, kinds: Mapping[str, Kind] | None = None) -> pl.DataFrame:
    """All of a small table. Columns that `kinds` does not name are labels, and text is String."""
    with open_source(source) as opened:
        labels: dict[str, Kind] = dict.fromkeys(opened.columns, "label")
        selection = opened.select(labels | dict(kinds or {}))
        frame = pl.concat(frame for part in selection.parts for frame in part.frames())
    return frame.cast({pl.Categorical: pl.String}).rechunk()


def source_name(names: Sequence[str], files: Sequence[File]) -> str:
    """What messages call the files that were found under these names."""
    if len(files) == 1:
        return files[0].name
    if len(names) == 1:
        return f"{without_query(names[0])} ({counted(len(files), 'file')})"
    return f"{files[0].name} and {counted(len(files) - 1, 'other file')}"


def _format(file: File) -> str | None:
    """By its first bytes, or else its extension. None for other text, which may yet be CSV."""
    named = named_format(file.name)
    if named == "Parquet":
        return named
    with decoding(file.name), file.stream() as stream:
        start = stream.read(32)
    for magic, what in _UNREAD.items():
        if start.startswith(magic) and not (named == "CSV" and magic == b"ORC"):
            raise MclogError(f"{file.name} is {what}. mclog reads {listed(FORMATS)}.")
    found = next((form for magic, form in _MAGIC.items() if start.startswith(magic)), named)
    return named if named == "CSV" and start.startswith((b"{", b"PAR1,")) else found


def _refuse_mixture(names: Sequence[str], files: Sequence[File], forms: Sequence[str | None]) -> None:
    """Among files that the user did not name one by one, another format is a copy, a result or a stray."""
    given = set(map(without_query, names))
    found = {form: f for f, form in zip(files, forms, strict=True) if f.size and f.name not in given}
    if len(found) > 1:
        kinds = " and ".join(f"{file.name} ({form or 'no known format'})" for form, file in found.items())
        raise MclogError(
            f"the files are of several formats: {kinds}. Name the ones to read, "
            "one by one or with a glob such as 'folder/*.parquet'."
        )


def _tables(files: Sequence[File], forms: Sequence[str | None], spill: Spill) -> list[Table]:
    """Remote files are opened many at a time, as that is mostly waiting."""
    if not files[0].name.startswith("s3://"):
        return list(map(_table, files, forms, repeat(spill)))
    with Pool(32) as pool:
        return list(pool.map(_table, files, forms, repeat(spill)))


def _table(file: File, form: str | None, spill: Spill) -> Table:
    if file.size == 0 and form not in (None, "CSV", "JSON Lines"):
        raise MclogError(f"{file.name} is empty (0 bytes). Write or copy it again, or remove it.")
    if form == "Parquet":
        return ParquetTable(file)
    # The other readers are imported when needed, to keep the usual start short.
    if form == "Arrow IPC":
        from mclog.io.ipc import IpcTable

        return Staged(IpcTable(file, spill))
    if form == "JSON Lines":
        from mclog.io.jsonl import JsonLinesTable

        return Staged(JsonLinesTable(file, spill))
    if form == "an Excel workbook":
        from mclog.io.workbook import WorkbookTable

        return WorkbookTable(file)
    from mclog.io.delimited import DelimitedTable

    return Staged(DelimitedTable(file, spill))
