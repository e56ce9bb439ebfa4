"""CSV and its relatives, read as text a block at a time."""

import re
from collections.abc import Iterator, Mapping

import polars as pl
import pyarrow as pa
from pyarrow import csv

from mclog.errors import MclogError
from mclog.io import lines
from mclog.io.dialect import HEAD_BYTES, Dialect
from mclog.io.files import File
from mclog.io.formulas import unguarded
from mclog.io.header import HEAD_ROWS, column_names, commonest, header_row
from mclog.io.parts import MAX_COLUMNS, Kind, Piece, decoding, too_wide
from mclog.io.spill import Spill
from mclog.wording import counted, shown

# The comma comes last: in a file that another mark splits equally well, it is the decimal mark.
_SEPARATORS = "\t;|,"


class DelimitedTable:
    def __init__(self, file: File, spill: Spill) -> None:
        self.name, self._file, self._spill = file.name, file, spill
        block = _start(file)
        declared = re.match(rb'"?sep=([ -~\t])"?[,;\t]*[\r\n]', block, re.I)
        skipped = declared.end() if declared else 0
        block = block[skipped:]
        dialects = [Dialect(mark) for mark in (declared[1].decode() if declared else _SEPARATORS)]
        heads = [(dialect, dialect.head(block)) for dialect in dialects]
        dialect, head = max(heads, key=lambda pair: _regularity([row for _, row in pair[1]]))
        self.columns: list[str] = []
        at = header_row([row for _, row in head])
        if at is None:
            if block[head[-1][0] if head else 0 :].strip():
                raise MclogError(f"{self.name} has no column names in its first {HEAD_ROWS} lines.")
            return
        end, header = head[at]
        if len(header) > MAX_COLUMNS:
            raise too_wide(self.name)
        if any("\0" in name for name in header):
            raise MclogError(f"{self.name} is not a table in UTF-8 text. Save it as CSV (UTF-8) or Parquet.")
        self._names = column_names(header)
        self.columns = list(unguarded(pl.Series(list(self._names.values()), dtype=pl.String)))
        self._offset = skipped + end
        quotes_all = block[head[at - 1][0] if at else 0 : end].count(b'"') >= 2 * len(header)
        self._dialect = Dialect(dialect.separator, quotes_all)
        # Either the header or the rows alone may end in separators.
        first = next((row for _, row in head[at + 1 :] if any(row)), header)
        fits = len(first) > max(self._names, default=0) and not any(first[len(header) :])
        self._width = len(first) if fits else len(header)
        self._surplus = [str(position) for position in range(len(header), self._width)]

    def pieces(self, kinds: Mapping[str, Kind]) -> list[Piece]:
        positions = {str(n): name for n, name in zip(self._names, self.columns, strict=True) if name in kinds}
        return self._spill.stage(self._frames(positions), untyped=True)

    def _frames(self, positions: dict[str, str]) -> Iterator[pl.DataFrame]:
        skip, rest, done = self._offset, b"", 0
        for block in lines.read_blocks(self._file):
            block, skip = rest + block[skip:], max(skip - len(block), 0)
            end = self._dialect.whole_rows(block)
            rest = block[end:]
            if (rows := self._dialect.tidy(block[:end])).strip():
                frame = self._parse(rows, list(positions), done)
                done += frame.height
                yield pl.DataFrame({positions[c.name]: unguarded(c) if b"'" in rows else c for c in frame})
            if rest and not self._dialect.may_continue(rest):
                break
        if rest:
            line = lines.first_line(rest).decode()
            raise MclogError(
                f"{self.name}: row {done + 1:,} has a quote that does not close at the end of its cell "
                f'({shown(line)}). Close it; inside quotes, write " as "".'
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
                        quoted_strings_can_be_null=self._dialect.quotes_all,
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
                    f"(the extra one is {shown(frame[position][filled[0]])}). Name that column."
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


def _start(file: File) -> bytes:
    """Enough of a file to find its header in."""
    start = b""
    for block in lines.read_blocks(file):
        start += block
        if len(start) > HEAD_BYTES:
            break
    return start


def _regularity(rows: list[list[str]]) -> int:
    """How many rows a separator splits into the same number of cells, two or more."""
    widths = [len(row) for row in rows if len(row) > 1]
    return widths.count(commonest(widths))
