"""Output tables in each format. A file appears whole or not at all, and never replaces an input."""

import io
import json
import math
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import polars as pl

from mclog.errors import MclogError, UsageError, import_extra
from mclog.io.dtypes import is_text, plain
from mclog.io.parts import PART_ROWS
from mclog.io.sheets import guarded

StrPath = str | os.PathLike[str]
_Key = TypeVar("_Key", bound=StrPath)
TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".arrow", ".xlsx")
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1_048_575, 16_384, 32_767


def check_output(path: StrPath, inputs: Iterable[str], suffixes: Collection[str] = TABLE_SUFFIXES) -> None:
    """Refuse, before any work, a path that cannot or must not be written."""
    name, target = os.fspath(path), _target(path)
    if "://" in name:
        raise UsageError("an output must be a local file, not a URL.")
    suffix = Path(name).suffix.lower()
    if suffix not in suffixes:
        raise UsageError(f"{name}: the name of this output must end in one of {', '.join(suffixes)}.")
    if not target.parent.is_dir():
        raise MclogError(f"cannot write {name}: its folder does not exist. Create it first.")
    if target.exists():
        if not target.is_file():
            raise MclogError(f"cannot write {name}: it is a folder or a device. Name a file.")
        for source in map(_target, inputs):
            if source.exists() and target.samefile(source):
                raise MclogError(f"{name} is an input, which mclog never replaces. Choose another name.")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise MclogError(f"cannot write {name}: permission is denied. Choose another place.")
    if suffix == ".xlsx":
        import_extra("xlsxwriter", "excel")


@contextmanager
def whole_file(path: StrPath) -> Iterator[Path]:
    """A temporary sibling to write to, which takes the place of `path` if the block succeeds."""
    target = _target(path)
    draft = target.with_name(f".mclog-{os.urandom(6).hex()}{Path(path).suffix}")
    try:
        draft.touch(exist_ok=False)
        if target.is_file():
            shutil.copymode(target, draft)
        yield draft
        _flush(draft)
        os.replace(draft, target)
    except OSError as error:
        raise MclogError(
            f"cannot write {os.fspath(path)}: {error.strerror or error}. Any earlier file there is unchanged."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_tables(tables: Mapping[_Key, pl.DataFrame]) -> None:
    """Write each frame in the format of its path's extension. Either all the files appear, or none."""
    for path in tables:
        check_output(path, [])
    if len({_target(path) for path in tables}) < len(tables):
        raise UsageError("two outputs name the same file. Give each its own.")
    with ExitStack() as drafts:
        for path, frame in tables.items():
            draft = drafts.enter_context(whole_file(path))
            try:
                with draft.open("wb") as file:
                    WRITERS[Path(path).suffix.lower()](frame, file)
            except (MclogError, pl.exceptions.PolarsError) as error:
                raise MclogError(f"cannot write {path}: {error}") from error
            # A full disk may show only now, and must show before any of the files takes its place.
            _flush(draft)


def _target(path: StrPath) -> Path:
    """Through links, so that writing to one changes the file it points to."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _json(value: object) -> str:
    return json.dumps(_jsonable(value), ensure_ascii=False)


def _jsonable(value: object) -> object:
    """JSON has no infinity, bytes or dates, so they become text at any depth."""
    if isinstance(value, dict):
        return {_jsonable(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_jsonable, value))
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return value.hex() if isinstance(value, bytes) else str(value)


def _flat(column: pl.Series) -> pl.Series:
    """A column as text formats can hold it: nested values as JSON, bytes in hexadecimal."""
    column = plain(column)
    if column.dtype.is_nested():
        cells = [None if value is None else _json(value) for value in column.to_list()]
        return pl.Series(column.name, cells, pl.String)
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype == pl.Duration:
        return column.dt.to_string("iso")
    return column.cast(pl.String) if is_text(column.dtype) else column


def _write_delimited(frame: pl.DataFrame, file: BinaryIO, separator: str) -> None:
    """Cells are quoted here, because polars would leave the spaces around a label unprotected."""
    if not file.tell():
        file.write((separator.join(_quoted(pl.Series(frame.columns, dtype=pl.String))) + "\n").encode())
    for rows in frame.iter_slices(PART_ROWS):
        columns = [_quoted(column) if column.dtype == pl.String else column for column in map(_flat, rows)]
        text = pl.DataFrame(columns).write_csv(include_header=False, separator=separator, quote_style="never")
        file.write(text.encode())


def _quoted(text: pl.Series) -> pl.Series:
    text = guarded(text)
    needed = text.str.contains(r'^$|^\s|\s$|[",;|\t\r\n]').fill_null(False)
    return ('"' + text.str.replace_all('"', '""', literal=True) + '"').zip_with(needed, text).alias(text.name)


def _write_json_lines(frame: pl.DataFrame, file: BinaryIO) -> None:
    for rows in frame.iter_slices(PART_ROWS):
        columns = [column if column.dtype.is_nested() else _flat(column) for column in map(plain, rows)]
        # polars would write null for an infinity, and cannot write every nested type.
        if any(c.dtype.is_nested() or (c.dtype.is_float() and not c.is_finite().all()) for c in columns):
            file.writelines(
                (_json(row) + "\n").encode() for row in pl.DataFrame(columns).iter_rows(named=True)
            )
        else:
            file.write(pl.DataFrame(columns).write_ndjson().encode())


def _write_workbook(frame: pl.DataFrame, file: BinaryIO) -> None:
    if frame.height > _SHEET_ROWS or frame.width > _SHEET_COLUMNS:
        raise MclogError(
            f"a sheet holds {_SHEET_ROWS:,} rows and {_SHEET_COLUMNS:,} columns, and this table has "
            f"{frame.height:,} and {frame.width:,}. Write Parquet or CSV."
        )
    content = io.BytesIO()
    with import_extra("xlsxwriter", "excel").Workbook(content, {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        for position, column in enumerate(map(_flat, frame)):
            for row, value in enumerate([column.name, *column.to_list()]):
                _write_cell(sheet, row, position, value)
    file.write(content.getvalue())


def _write_cell(sheet: Any, row: int, column: int, value: object) -> None:
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    # A sheet's numbers are finite and have 15 digits; any other keeps its value as text.
    elif isinstance(value, int | float) and abs(value) < (1e15 if isinstance(value, int) else 1e308):
        sheet.write_number(row, column, _AllDigits(value))
    elif value is not None:
        if len(str(value)) > _CELL_CHARACTERS:
            raise MclogError(f"a cell holds at most {_CELL_CHARACTERS:,} characters. Write Parquet or CSV.")
        sheet.write_string(row, column, str(value))


class _AllDigits(float):
    """xlsxwriter formats a number to 16 digits, one short of what a float needs to read back the same."""

    def __format__(self, _: str) -> str:
        return repr(float(self)).removesuffix(".0")


WRITERS: dict[str, Callable[[pl.DataFrame, BinaryIO], object]] = {
    ".parquet": lambda frame, file: frame.write_parquet(file, row_group_size=PART_ROWS),
    ".csv": partial(_write_delimited, separator=","),
    ".tsv": partial(_write_delimited, separator="\t"),
    ".jsonl": _write_json_lines,
    ".arrow": lambda frame, file: frame.write_ipc(file),
    ".xlsx": _write_workbook,
}
