"""One frame as the bytes of each output format."""

import io
import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import polars as pl

from mclog.errors import MclogError, import_extra
from mclog.io.dtypes import is_text, plain
from mclog.io.formulas import guarded
from mclog.io.parts import PART_ROWS

_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1_048_575, 16_384, 32_767


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=_as_text)


def _as_text(value: object) -> str:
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
    header = _quoted(pl.Series(frame.columns, dtype=pl.String))
    file.write((separator.join(header) + "\n").encode())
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
        # JSON has no infinity, and polars would write null for it.
        if any(column.dtype.is_float() and not column.is_finite().all() for column in columns):
            for row in pl.DataFrame(columns).iter_rows(named=True):
                record = {name: _finite_or_text(value) for name, value in row.items()}
                file.write((_json(record) + "\n").encode())
        else:
            file.write(pl.DataFrame(columns).write_ndjson().encode())


def _finite_or_text(value: object) -> object:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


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
