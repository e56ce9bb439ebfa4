"""Excel workbooks, for policies and small logs. The one sheet that holds a table is read whole."""

import io
import re
import zipfile
from collections.abc import Iterator, Mapping

import polars as pl

from mclog.errors import MclogError, import_extra
from mclog.io.files import File
from mclog.io.sheets import HEAD_ROWS, column_names, header_row, refuse_summary
from mclog.io.tables import Kind, Table
from mclog.wording import listed

MAX_UNZIPPED_BYTES = 200_000_000
MAX_CELLS = 10_000_000


class WorkbookTable(Table):
    form = "an Excel workbook"
    untyped = True

    def __init__(self, file: File) -> None:
        self.name = file.name
        fastexcel = import_extra("fastexcel", "excel")
        with file.open() as handle:
            self._limit(file.size, MAX_UNZIPPED_BYTES, "bytes")
            content = handle.read()
        self._check_size(content)
        book = fastexcel.read_excel(content)
        sheets = {}
        for name in book.sheet_names:
            text = book.load_sheet(name, header_row=None, dtypes="string")
            if text.visible == "visible" and text.height and text.width:
                others = (book.load_sheet(name, header_row=None, dtypes=t) for t in ("float", "boolean"))
                columns = zip(*map(pl.DataFrame, (text, *others)), strict=True)
                sheets[name] = _table(pl.DataFrame([_exact(*column) for column in columns]))
        # Notes beside the data are one column wide, or have nothing below their first row.
        tables = {
            name: (names, rows) for name, (names, rows) in sheets.items() if len(names) > 1 and len(rows)
        }
        if len(tables) > 1:
            raise MclogError(
                f"{self.name} has tables on several sheets ({listed(tables)}). "
                "Hide the others, or save the one to read as a file of its own."
            )
        self.columns, self._rows = next(iter((tables or sheets).values()), ([], pl.DataFrame()))

    def frames(self, kinds: Mapping[str, Kind]) -> Iterator[pl.DataFrame]:
        refuse_summary(self._rows, self.name)
        yield pl.DataFrame({name: self._rows.to_series(self.columns.index(name)) for name in kinds})

    def _check_size(self, content: bytes) -> None:
        """The reader allocates the whole rectangle around a sheet's cells, however few they are."""
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            self._limit(sum(entry.file_size for entry in archive.infolist()), MAX_UNZIPPED_BYTES, "bytes")
            cells = 0
            for entry in archive.infolist():
                # Reading every entry also checks it against its checksum.
                xml = archive.read(entry)
                rows = columns = 0
                for cell in re.finditer(rb'<(?:\w+:)?c\s[^<>]*?\br=["\']([A-Z]+)(\d+)[^<>]*+(?<!/)>', xml):
                    column = sum((letter - 64) * 26**n for n, letter in enumerate(cell[1][::-1][:8]))
                    rows, columns = max(rows, int(cell[2])), max(columns, column)
                cells += rows * columns
            self._limit(cells, MAX_CELLS, "cells (counting the empty ones before the last)")

    def _limit(self, size: int, most: int, unit: str) -> None:
        if size > most:
            raise MclogError(
                f"{self.name} holds {size:,} {unit}, and the limit for a workbook is {most:,}. "
                "Save it as CSV or Parquet."
            )


def _table(cells: pl.DataFrame) -> tuple[list[str], pl.DataFrame]:
    """The names and the rows of a sheet."""
    cells = cells.filter(pl.any_horizontal(pl.all() != ""))
    head = [[cell or "" for cell in row] for row in cells.head(HEAD_ROWS).rows()]
    at = header_row(head)
    if at is None:
        return [], pl.DataFrame()
    names = column_names(head[at])
    return list(names.values()), cells[at + 1 :, list(names)]


def _exact(text: pl.Series, numbers: pl.Series, truths: pl.Series) -> pl.Series:
    """fastexcel spells a number with only nine decimals, and a time of day with a date.

    It also spells out digits past the 15 that a sheet keeps, which would hide that an id was rounded. Only a
    cell that holds a number, and not digits as text, has a truth value.
    """
    long = truths.is_not_null() & (numbers.abs() >= 1e15)
    text = text.scatter(
        long.arg_true(), pl.Series([f"{n:.16e}" for n in numbers.filter(long)], dtype=pl.String)
    )
    rounded = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    text = numbers.cast(pl.String).zip_with(rounded, text).alias(text.name)
    return text.str.strip_chars().str.strip_prefix("1899-12-31 ")
