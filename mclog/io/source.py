"""Opens whatever the user calls a table: files, folders, globs, URLs, frames and other tools' logs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Self

from mclog.errors import MclogError, UsageError
from mclog.io import minari, rllib, vw
from mclog.io.arrays import FlatArrays
from mclog.io.delimited import DelimitedTable
from mclog.io.files import FORMATS, File, find_files, for_each_file, named_format, path_names, without_query
from mclog.io.frames import frame_table
from mclog.io.ipc import IpcTable
from mclog.io.jsonl import JsonLinesTable
from mclog.io.lakes import refuse_dead_rows
from mclog.io.parquet import ParquetTable, joined
from mclog.io.parts import Part
from mclog.io.selection import Selection, folded, inert, select
from mclog.io.spill import Spill
from mclog.io.tables import Kind, Table, decoding
from mclog.io.workbook import WorkbookTable
from mclog.wording import counted, listed, shown

__all__ = ["Kind", "Part", "Source", "open_source"]

# Each module says whether it `recognises` some files, and makes `tables` that have one row a decision.
TOOLS = {"rllib": rllib, "minari": minari, "vw": vw}
_READERS: dict[str, Callable[[File], Table]] = {
    "Parquet": ParquetTable,
    "CSV": DelimitedTable,
    "JSON Lines": JsonLinesTable,
    "Arrow IPC": IpcTable,
    "an Excel workbook": WorkbookTable,
    "HDF5": partial(FlatArrays, form="HDF5"),
    "npz": partial(FlatArrays, form="npz"),
}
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

    def __init__(self, name: str, paths: Sequence[str], tables: Sequence[Table], spill: Spill) -> None:
        if not any(table.columns for table in tables):
            raise MclogError(f"{name} is empty.")
        self.name, self.paths, self._tables, self._spill = name, list(paths), tables, spill
        self.categories = tables[0].categories
        # A column that only later files have is listed too: choosing it is an error, not a silent loss.
        self.columns: list[str] = []
        for names in dict.fromkeys((*table.columns, *table.partition) for table in tables):
            known = set(map(folded, self.columns))
            self.columns += [inert(column) for column in dict.fromkeys(names) if folded(column) not in known]

    def select(self, kinds: Mapping[str, Kind]) -> Selection:
        """These columns, each read as its kind. A part may span files. A source with no rows is an error."""
        asked = set(map(folded, kinds))
        tables = list(joined(self._tables, lambda column: folded(column) in asked))
        return select(self.name, tables, kinds, self._spill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spill.close()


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
            refuse_dead_rows([(path, system, path) for path, system in table.files.items()])
            opened = Source(table.name, list(table.files), [table], spill)
        else:
            opened = _open_files(names, format, spill)
        on_error.pop_all()
    return opened


def _open_files(names: list[str], format: str | None, spill: Spill) -> Source:
    files = find_files(names)
    if tool := format or detect_tool(files):
        tables = TOOLS[tool].tables(files)
    else:
        forms = dict(zip((file.path for file in files), for_each_file(_format, files), strict=True))
        _refuse_mixture(names, files, forms)
        tables = for_each_file(lambda file: _table(file, forms[file.path] or "CSV"), files)
    if len(tables) == 1:
        name = tables[0].name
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


def _table(file: File, form: str) -> Table:
    if file.size == 0 and form not in ("CSV", "JSON Lines"):
        raise MclogError(f"{file.name} is empty (0 bytes). Write or copy it again, or remove it.")
    with decoding(file.name, form):
        table = _READERS[form](file)
    table.partition = file.partition
    return table
