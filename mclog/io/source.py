"""Opens whatever the user calls a table: files, folders, globs, URLs, frames and other tools' logs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self, cast

import polars as pl

from mclog.errors import MclogError, UsageError
from mclog.io import minari, rllib, vw
from mclog.io.arrays import FlatArrays
from mclog.io.dtypes import as_labels
from mclog.io.files import FORMATS, File, find_files, for_each_file, named_format, path_names, without_query
from mclog.io.frames import dataset_paths, frame_table
from mclog.io.ipc import IpcReader
from mclog.io.parquet import ParquetTable, joined, open_parquet
from mclog.io.parts import Kind, Part, Reader, StoredPiece, Table, decoding
from mclog.io.selection import Partition, Selection, folded, inert, select
from mclog.io.spill import Spill, Staged
from mclog.wording import counted, listed, shown

__all__ = ["Kind", "Part", "Source", "open_source"]

# Each module says whether it `recognises` some files, and makes `readers` that give one row a decision.
TOOLS = {"rllib": rllib, "minari": minari, "vw": vw}
_MAGIC = {
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow IPC",
    b"\xff\xff\xff\xff": "Arrow IPC",
    b"PK\x03\x04": "an Excel workbook",
    b"\x89HDF": "HDF5",
    b"{": "JSON Lines",
}
_UNREAD = {
    b"ORC": "an ORC file",
    b"Obj\x01": "an Avro file",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook",
    b"\x93NUMPY": "one numpy array, with no name",
    b"SQLite format": "a database",
    b"\xfd7zXZ": "compressed with xz",
    b"\x80\x04": "a pickle, which could run code",
    b"\x80\x05": "a pickle, which could run code",
    b"version https://git-lfs": "a Git LFS pointer to a file that was not fetched",
}


class Source:
    """Tables that are read as one. Leaving its `with` block removes any temporary files."""

    def __init__(
        self,
        name: str,
        paths: Sequence[str],
        tables: Sequence[tuple[Table, Partition]],
        spill: Spill,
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
        # The columns that the source declares categorical, as a model that was fitted on it expects them.
        self.categories: dict[str, pl.DataType] = dict(getattr(tables[0][0], "categories", {}))
        if not any(table.columns for table, _ in tables):
            raise MclogError(f"{name} is empty.")

    def select(self, kinds: Mapping[str, Kind]) -> Selection:
        """These columns, each read as its kind. A part may span files. A source with no rows is an error."""
        tables = list(self._joined(set(map(folded, kinds))))
        selection = select(self.name, tables, kinds)
        sizes = zip(tables, selection.files, strict=True)
        files = [file for (table, _), own in sizes for file in getattr(table, "files", [own])]
        labels = [
            name
            for name, dtype in selection.schema.items()
            if kinds[name] in ("label", "id") and (dtype.is_nested() or dtype.is_temporal())
        ]
        parts = [_LabelledPart(part, labels, self.name) if labels else part for part in selection.parts]
        return replace(selection, files=files, parts=parts)

    def _joined(self, asked: set[str]) -> Iterator[tuple[Table, Partition]]:
        """The tables, with small Parquet files joined where nothing that is asked for tells them apart."""

        def likeness(entry: tuple[Table, Partition]) -> tuple[object, Partition]:
            table, partition = entry
            schema = table.schema if isinstance(table, ParquetTable) else None
            return schema, {key: value for key, value in partition.items() if folded(key) in asked}

        for (schema, partition), alike in groupby(self._tables, likeness):
            tables = [table for table, _ in alike]
            for table in tables if schema is None else joined(cast(list[ParquetTable], tables)):
                yield table, partition

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spill.close()


@dataclass(frozen=True)
class _LabelledPart:
    part: Part
    labels: list[str]
    source: str

    @property
    def rows(self) -> int:
        return self.part.rows

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        for frame in self.part.frames(columns):
            yield pl.DataFrame([as_labels(c, self.source) if c.name in self.labels else c for c in frame])


def open_source(source: object, format: str | None = None) -> Source:
    """A path or a list of them (files, folders, globs, s3:// URLs), or a polars, pandas or Arrow table.

    `format` names the tool in TOOLS that wrote the files, where their content does not show it.
    """
    if format is not None and format not in TOOLS:
        raise UsageError(f"--format must be one of {listed(TOOLS)}, not {shown(format)}.")
    names = path_names(source)
    if format and names is None:
        raise UsageError("--format is for files and folders. A frame is read as the table that it is.")
    with ExitStack() as on_error:
        spill = on_error.enter_context(Spill())
        if names is None:
            table = frame_table(source, spill)
            opened = Source(table.name, dataset_paths(source), [(table, {})], spill)
        else:
            opened = _open_files(names, format, spill)
        on_error.pop_all()
    return opened


def _open_files(names: list[str], format: str | None, spill: Spill) -> Source:
    files = find_files(names)
    tables: list[tuple[Table, Partition]]
    if tool := format or detect_tool(files):
        tables = [(_staged(reader, spill), {}) for reader in TOOLS[tool].readers(files)]
    else:
        forms = dict(zip((file.path for file in files), for_each_file(_format, files), strict=True))
        _refuse_mixture(names, files, forms)
        tables = for_each_file(lambda file: (_table(file, forms[file.path], spill), file.partition), files)
    if len(tables) == 1:
        name = tables[0][0].name
    elif len(names) == 1:
        name = f"{without_query(names[0])} ({counted(len(files), 'file')})"
    else:
        name = f"{files[0].name} and {counted(len(files) - 1, 'other file')}"
    return Source(name, [file.name for file in files], tables, spill)


def detect_tool(files: list[File]) -> str | None:
    """The tool that wrote these files, by the start of the first. None for plain tables."""
    filled = [file for file in files if file.size]
    with suppress(MclogError):  # the table's reader meets the same trouble, and reports it
        return next((name for name, tool in TOOLS.items() if filled and tool.recognises(filled)), None)
    return None


def _format(file: File) -> str | None:
    """By its first bytes, or else its extension. None for other text, which may yet be CSV."""
    named = named_format(file.name)
    if named in ("Parquet", "npz"):
        return named
    start = file.head(32)
    if start[8:12] == b"DUCK" and b"\0" in start:
        raise MclogError(
            f"{file.name} is a DuckDB database, which may hold many tables. In Python, pass a query: "
            f"""mclog.estimate(duckdb.connect({file.name!r}).sql("FROM my_log")). """
            "Or export one in DuckDB: COPY my_log TO 'log.parquet'."
        )
    for magic, what in _UNREAD.items():
        if start.startswith(magic) and not (named == "CSV" and magic == b"ORC"):
            raise MclogError(f"{file.name} is {what}. mclog reads {listed(FORMATS)}.")
    found = next((form for magic, form in _MAGIC.items() if start.startswith(magic)), named)
    return named if named == "CSV" and start.startswith((b"{", b"PAR1,")) else found


def _refuse_mixture(names: Sequence[str], files: Sequence[File], forms: Mapping[str, str | None]) -> None:
    """Among files that the user did not name one by one, another format is a copy, a result or a stray."""
    given = set(map(without_query, names))
    found = {forms[file.path]: file for file in files if file.size and file.name not in given}
    if len(found) > 1:
        kinds = " and ".join(f"{file.name} ({form or 'no known format'})" for form, file in found.items())
        raise MclogError(
            f"the files are of several formats: {kinds}. Name the ones to read, "
            "one by one or with a glob such as 'folder/*.parquet'."
        )


def _table(file: File, form: str | None, spill: Spill) -> Table:
    if file.size == 0 and form not in (None, "CSV", "JSON Lines"):
        raise MclogError(f"{file.name} is empty (0 bytes). Write or copy it again, or remove it.")
    if form == "Parquet":
        return open_parquet(file)
    if form in ("Arrow IPC", "HDF5", "npz"):
        return _staged(IpcReader(file) if form == "Arrow IPC" else FlatArrays(file, form), spill)
    # The readers of text are imported when needed, to keep the usual start short.
    if form == "JSON Lines":
        from mclog.io.jsonl import JsonLinesReader

        return _staged(JsonLinesReader(file), spill, untyped=True)
    if form == "an Excel workbook":
        from mclog.io.workbook import WorkbookTable

        return WorkbookTable(file)
    from mclog.io.delimited import DelimitedReader

    return _staged(DelimitedReader(file), spill, untyped=True)


def _staged(reader: Reader, spill: Spill, untyped: bool = False) -> Staged:
    """Decodes the columns that are asked for into the spill, from where they can be read in any order."""

    def decode(kinds: Mapping[str, Kind]) -> list[StoredPiece]:
        with decoding(reader.name, reader.form):
            return spill.stage(reader.frames(kinds), untyped)

    return Staged(reader.name, reader.columns, decode)
