"""CSV and its relatives, read as text a block at a time."""

import io
import re
from collections.abc import Iterator, Mapping
from itertools import islice

import polars as pl
import pyarrow as pa
from pyarrow import csv

from mclog.errors import MclogError
from mclog.tables import lines
from mclog.tables.files import File
from mclog.tables.formulas import unguarded
from mclog.tables.header import HEAD_ROWS, column_names, commonest, header_row
from mclog.tables.parts import Kind, Piece, decoding
from mclog.tables.spill import Spill
from mclog.wording import counted, shown

MAX_COLUMNS = 100_000
# The comma comes last: in a file that another mark splits equally well, it is the decimal mark.
_SEPARATORS = "\t;|,"
_QUOTED = rb'"[^"]*+(?:""[^"]*+)*+"'


class _Dialect:
    """What pyarrow's parser leaves to its caller: padding, empty rows and quotes that never close."""

    def __init__(self, separator: str) -> None:
        self.separator = separator
        mark = re.escape(separator.encode())
        start, end = rb"(?<![^%b\n])" % mark, rb"(?=[%b\n])" % mark
        pad = rb"[ ]" if separator == "\t" else rb"[ \t]"
        quoted = rb"%b*+(%b)%b*+%b" % (pad, _QUOTED, pad, end)
        cell = rb'(?:%b|(?!%b*+")([^%b\n]*+))' % (quoted, pad, mark)
        blank = rb'(?:%b|%b|""(?!"))*+\n' % (pad, mark)
        self._cell = re.compile(rb"%b([%b\n])" % (cell, mark))
        plain = cell.replace(b"(" + _QUOTED, b"(?:" + _QUOTED).replace(b"([^", b"(?:[^")
        self._rows = re.compile(rb"(?:(?:%b%b)*+%b\n)*+" % (plain, mark, plain))
        self._open_row = re.compile(rb'(?:%b%b)*+%b*+"(?:[^"]++|"")*+' % (plain, mark, pad))
        self._blank = re.compile(rb"\n" + blank)
        self._padded = re.compile(rb"%b(?:(?<![^%b\n]%b)|%b)" % (pad, mark, pad, end))
        self._slack = re.compile(
            rb"(?<![^\n])%b|%b%b|%b%b++|(?<!%b)%b++%b" % (blank, start, quoted, start, pad, pad, pad, end)
        )

    def head(self, block: bytes) -> list[tuple[int, list[str]]]:
        """The first rows, each with the offset of its end. A line with a stray quote is one cell."""
        rows: list[tuple[int, list[str]]] = []
        cells: list[str] = []
        start = position = 0
        while position < len(block) and len(rows) < HEAD_ROWS and (position < 1e5 or len(rows) < 20):
            match = self._cell.match(block, position)
            if match is None or len(cells) > MAX_COLUMNS:
                position = block.index(b"\n", position) + 1
                cells = cells or [block[start:position].decode().strip()]
            else:
                position = match.end()
                cells.append((match[1][1:-1].replace(b'""', b'"') if match[1] else match[2]).decode().strip())
                if match[3] != b"\n":
                    continue
            rows.append((position, cells))
            start, cells = position, []
        return rows

    def whole_rows(self, block: bytes) -> int:
        """How many bytes at the start of a block are complete rows."""
        match = self._rows.match(block) if b'"' in block else None
        return match.end() if match else len(block)

    def may_continue(self, rest: bytes) -> bool:
        return len(rest) <= lines.MAX_LINE_BYTES and self._open_row.fullmatch(rest) is not None

    def tidy(self, rows: bytes) -> bytes:
        """Without empty rows, and without the spaces around cells. Quotes protect what is inside them."""
        padded = (b" " in rows or b"\t" in rows) and self._padded.search(rows)
        return self._slack.sub(rb"\1", rows) if padded or self._blank.search(b"\n" + rows) else rows


class DelimitedTable:
    def __init__(self, file: File, spill: Spill) -> None:
        self.name, self._file, self._spill = file.name, file, spill
        block = b"".join(islice(lines.read_blocks(file), 1))
        declared = re.match(rb'"?sep=([ -~\t])"?[,;\t]*\n', block, re.I)
        skipped = declared.end() if declared else 0
        block = block[skipped:]
        dialects = [_Dialect(mark) for mark in (declared[1].decode() if declared else _SEPARATORS)]
        heads = [(dialect, dialect.head(block)) for dialect in dialects]
        self._dialect, head = max(heads, key=lambda pair: _regularity([row for _, row in pair[1]]))
        self.columns: list[str] = []
        at = header_row([row for _, row in head])
        if at is None:
            if block[head[-1][0] if head else 0 :].strip():
                raise MclogError(f"{self.name} has no column names in its first {HEAD_ROWS} lines.")
            return
        end, header = head[at]
        if len(header) > MAX_COLUMNS:
            raise MclogError(f"{self.name} has more columns than the limit of {MAX_COLUMNS:,}.")
        if any("\0" in name for name in header):
            raise MclogError(f"{self.name} is not a table in UTF-8 text. Save it as CSV (UTF-8) or Parquet.")
        self._names = column_names(header)
        self.columns = list(unguarded(pl.Series(list(self._names.values()), dtype=pl.String)))
        self._start = skipped + end
        # A writer that quotes every cell has no other way to spell a missing one than "".
        self._quotes_all = block[head[at - 1][0] if at else 0 : end].count(b'"') >= 2 * len(header)
        # Either the header or the rows alone may end in separators.
        first = next((row for _, row in head[at + 1 :] if any(row)), header)
        fits = len(first) > max(self._names, default=0) and not any(first[len(header) :])
        self._width = len(first) if fits else len(header)
        self._surplus = [str(position) for position in range(len(header), self._width)]

    def pieces(self, kinds: Mapping[str, Kind]) -> list[Piece]:
        positions = {str(n): name for n, name in zip(self._names, self.columns, strict=True) if name in kinds}
        return self._spill.stage(self._frames(positions), untyped=True)

    def _frames(self, positions: dict[str, str]) -> Iterator[pl.DataFrame]:
        skip, rest, done = self._start, b"", 0
        for block in lines.read_blocks(self._file):
            block, skip = rest + block[skip:], 0
            end = self._dialect.whole_rows(block)
            rest = block[end:]
            if rows := self._dialect.tidy(block[:end]):
                frame = self._parse(rows, list(positions), done).rename(positions)
                done += frame.height
                yield pl.DataFrame([unguarded(column) for column in frame]) if b"'" in rows else frame
            if rest and not self._dialect.may_continue(rest):
                break
        if rest:
            raise MclogError(
                f"{self.name}: row {done + 1:,} has a quote that does not close at the end of its cell "
                f'({shown(io.BytesIO(rest).readline().decode().strip())}). Close it; inside quotes, write " as "".'
            )

    def _parse(self, rows: bytes, positions: list[str], done: int) -> pl.DataFrame:
        wanted = positions + self._surplus
        with decoding(self.name, "CSV"):
            try:
                table = csv.read_csv(
                    pa.BufferReader(rows),
                    csv.ReadOptions(
                        column_names=[str(position) for position in range(self._width)],
                        block_size=len(rows) + 1,
                        use_threads=False,
                    ),
                    csv.ParseOptions(delimiter=self._dialect.separator, newlines_in_values=True),
                    csv.ConvertOptions(
                        include_columns=wanted,
                        column_types=dict.fromkeys(wanted, pa.string()),
                        null_values=[""],
                        strings_can_be_null=True,
                        quoted_strings_can_be_null=self._quotes_all,
                    ),
                )
            except pa.ArrowInvalid as error:
                ragged = re.search(r"Row #(\d+): Expected \d+ columns, got (\d+): (.*)", str(error))
                if ragged is None:
                    raise
                raise self._ragged(done + int(ragged[1]), int(ragged[2]), ragged[3]) from error
        frame = pl.DataFrame(table)
        for position in self._surplus:
            if len(filled := frame[position].is_not_null().arg_true()):
                raise MclogError(
                    f"{self.name}: row {done + filled[0] + 1:,} has more cells than the header has names "
                    f"(the extra one is {shown(frame[position][filled[0]])}). Name that column or mend the row."
                )
        return frame[positions]

    def _ragged(self, row: int, cells: int, text: str) -> MclogError:
        advice = (
            f"Put quotes around a cell that holds {self._dialect.separator!r}."
            if cells > self._width
            else "If the file is cut off, write or copy it again; otherwise mend that row."
        )
        return MclogError(
            f"{self.name}: row {row:,} has {counted(cells, 'cell')} where the table has "
            f"{counted(self._width, 'column')} ({shown(text)}). {advice}"
        )


def _regularity(rows: list[list[str]]) -> int:
    """How many rows a separator splits into the same number of cells, two or more."""
    widths = [len(row) for row in rows if len(row) > 1]
    return widths.count(commonest(widths))
