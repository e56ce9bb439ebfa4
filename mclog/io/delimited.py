"""CSV and its relatives, read a block at a time."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from itertools import accumulate, takewhile
from operator import and_

import numpy as np
import polars as pl
import pyarrow as pa

from mclog.errors import MclogError
from mclog.io import lines
from mclog.io.files import File
from mclog.io.sheets import (
    END_ROWS,
    HEAD_ROWS,
    column_names,
    commonest,
    header_row,
    may_be_summary,
    refuse_summary,
    unguarded,
)
from mclog.io.tables import MAX_COLUMNS, Kind, Table, too_wide
from mclog.wording import counted, shown

# The comma comes last: in a file that another mark splits equally well, it is the decimal mark.
_SEPARATORS = "\t;|,"
_CELL_ENDS = _SEPARATORS + "\r\n"
_HEAD_BYTES = 100_000
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
# A cell's first quote, whatever the separator. The group matches if neither the cell nor the line closes it.
_STRAY_QUOTE = re.compile(
    rf'"(?<![^{_CELL_ENDS} ]")(?:{_QUOTED[1:]} *+(?=[{_CELL_ENDS}])|()(?=[^"\r\n]*+[\r\n]))'.encode()
)


class DelimitedTable(Table):
    form = "CSV"
    untyped = True

    def __init__(self, file: File) -> None:
        self.name, self._file = file.name, file
        start = b""
        for block in lines.read_blocks(file):
            if len(start := start + block) > _HEAD_BYTES:
                break
        declared = re.match(rb'"?sep=([ -~\t])"?[,;\t]*[\r\n]', start, re.I)
        skipped = declared.end() if declared else 0
        sample = _without_stray_quotes(start[skipped:])
        heads = {mark: _head(sample, mark) for mark in (declared[1].decode() if declared else _SEPARATORS)}
        self._separator = max(heads, key=lambda mark: _regularity(heads[mark][0]))
        head, ends = heads[self._separator]
        self.columns: list[str] = []
        if (at := header_row(head)) is None:
            if start[skipped + ends[-1] :].strip():
                raise MclogError(f"{self.name} has no column names in its first {HEAD_ROWS} lines.")
            return
        header = head[at]
        if len(header) > MAX_COLUMNS:
            raise too_wide(self.name)
        if any("\0" in name for name in header):
            raise MclogError(f"{self.name} is not a table in UTF-8 text. Save it as CSV (UTF-8) or Parquet.")
        self._offset = skipped + ends[at + 1]
        written = start[skipped + ends[at] : self._offset]
        if written.count(b'"') % 2 and self._open_quote(written) is not None:
            raise self._unclosed("the header", written)
        self._names = column_names(header)
        self.columns = list(unguarded(pl.Series(list(self._names.values()), dtype=pl.String)))
        # A writer that quotes every cell has no other way to spell a missing one than "".
        self._quotes_all = written.count(b'"') >= 2 * len(header)
        # Either the header or the rows alone may end in separators.
        first = next((row for row in head[at + 1 :] if any(row)), header)
        fits = len(first) > max(self._names, default=0) and not any(first[len(header) :])
        self._positions = [str(position) for position in range(len(first if fits else header))]
        self._surplus = self._positions[len(header) :]

    def frames(self, kinds: Mapping[str, Kind]) -> Iterator[pl.DataFrame]:
        names = {str(n): name for n, name in zip(self._names, self.columns, strict=True) if name in kinds}
        chosen = {position: kinds[name] for position, name in names.items()}
        self._rows_read, self._last_blocks = 0, deque[bytes](maxlen=2)
        parsers = partial(self._parse, chosen), partial(self._parse_irregular, list(chosen))
        for frame in lines.typed_frames(self._blocks(), chosen, *parsers):
            self._rows_read += frame.height
            yield pl.DataFrame({names[column.name]: column for column in frame})
        end = b"".join(self._last_blocks)
        self._last_blocks.clear()
        last_lines = self._tidy(end[-_HEAD_BYTES // 20 :]).splitlines()[-END_ROWS:]
        tail = (
            row for line in (lines.first_line(end), *last_lines) for row in _head(line, self._separator)[0]
        )
        if any(may_be_summary([row[n] for n in self._names if n < len(row)]) for row in tail):
            rows = self._parse_irregular(list(map(str, self._names)), end)
            refuse_summary(rows, self.name, self._rows_read - rows.height)

    def _blocks(self) -> Iterator[bytes]:
        """Runs of whole rows below the header. A line that ends inside quotes waits for the next block."""
        skip, rows = self._offset, b""
        for block in lines.read_blocks(self._file):
            rows, skip = rows + block[skip:], max(skip - len(block), 0)
            if len(rows) <= lines.MAX_LINE_BYTES and self._ends_in_quotes(rows):
                continue
            if rows and not rows.isspace():
                self._last_blocks.append(rows)
                yield rows
            rows = b""
        if rows:
            yield rows

    def _ends_in_quotes(self, rows: bytes) -> bool:
        if (last := rows.rfind(b'"')) < 0:
            return False
        paired = np.count_nonzero(np.frombuffer(rows, np.uint8) == ord('"')) % 2 == 0
        plainly_closed = paired and chr(rows[last + 1]) in self._separator + "\r\n"
        return not plainly_closed and self._open_quote(rows) is not None

    def _parse(
        self, kinds: Mapping[str, Kind], rows: bytes, expected: Mapping[str, pl.DataType]
    ) -> pl.DataFrame | None:
        """polars refuses a long row, but fills a short one and keeps padding, so those are looked for."""
        if len(self._positions) == 1 or len(rows) > lines.MAX_LINE_BYTES:
            return None
        numbers = {n: t for n, t in expected.items() if t.is_numeric() and kinds[n] in ("number", "time")}
        schema = dict.fromkeys(self._positions, pl.String()) | numbers
        frame = pl.read_csv(rows, has_header=False, separator=self._separator, schema=schema)
        if frame[:, -1].has_nulls() or b'"' in rows:
            codes = np.frombuffer(rows, np.uint8)
            outside = ~np.logical_xor.accumulate(codes == ord('"')) if b'"' in rows else True
            separators = np.count_nonzero((codes == ord(self._separator)) & outside)
            if separators != frame.height * (frame.width - 1):
                return None
        cells = self._cells(frame[list(kinds)], rows)
        text, pads = [c for c in cells if c.dtype == pl.String], [p for p in " \t" if p.encode() in rows]
        irregular = (
            any(frame[position].count() for position in self._surplus)
            or reduce(and_, (column.is_null() for column in cells)).any()
            or any((c.str.starts_with(pad) | c.str.ends_with(pad)).any() for c in text for pad in pads)
        )
        return None if irregular else cells

    def _parse_irregular(self, positions: list[str], rows: bytes) -> pl.DataFrame:
        """Arrow's parser takes stray quotes and any line end, and names a ragged row."""
        from pyarrow import csv as arrow

        if (quote := self._open_quote(rows)) is not None:
            line = max(rows.rfind(b"\n", 0, quote), rows.rfind(b"\r", 0, quote)) + 1
            row = self._rows_read + self._parse_irregular(positions, rows[:line]).height + 1
            raise self._unclosed(f"row {row:,}", rows[line:])
        rows, wanted = self._tidy(rows) + b"\n", positions + self._surplus
        try:
            table = arrow.read_csv(
                pa.BufferReader(rows),
                arrow.ReadOptions(column_names=self._positions, block_size=len(rows), use_threads=False),
                arrow.ParseOptions(delimiter=self._separator, newlines_in_values=True),
                arrow.ConvertOptions(
                    include_columns=wanted,
                    column_types=dict.fromkeys(wanted, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
        except pa.ArrowInvalid as error:
            ragged = re.search(r"Row #(\d+): Expected \d+ columns, got (\d+): (.*)", str(error))
            if ragged is None:
                raise
            raise self._ragged(int(ragged[1]), int(ragged[2]), ragged[3]) from error
        frame = self._cells(pl.DataFrame(table), rows)
        for position in self._surplus:
            if len(filled := frame[position].is_not_null().arg_true()):
                raise MclogError(
                    f"{self.name}: row {self._rows_read + filled[0] + 1:,} has more cells than the header "
                    f"has names (the extra one is {shown(frame[position][filled[0]])}). Name that column."
                )
        return frame[positions]

    def _cells(self, frame: pl.DataFrame, rows: bytes) -> pl.DataFrame:
        if self._quotes_all:
            frame = frame.with_columns(pl.col(pl.String).replace("", None))
        return (
            frame.with_columns(unguarded(c) for c in frame if c.dtype == pl.String) if b"'" in rows else frame
        )

    def _tidy(self, rows: bytes) -> bytes:
        """Without empty rows, and without the spaces around cells. Quotes protect what is inside them."""
        nothing = '|""(?!")' if self._quotes_all else ""
        blank = rf"(?<![^\r\n])(?:PAD|MARK{nothing})*+[\r\n]"
        padding = rf"(?<![^MARK\r\n])(?:PAD*+({_QUOTED})PAD*+|PAD++)|(?<!PAD)PAD++(?=[MARK\r\n])"
        return self._pattern(f"{blank}|{padding}").sub(rb"\1", rows)

    def _open_quote(self, rows: bytes) -> int | None:
        """Where a cell opens a quote that does not close at its end. Arrow would swallow the next rows."""
        pattern = self._pattern(rf'(?<![^MARK\r\n])PAD*+(?:{_QUOTED}PAD*+(?=[MARK\r\n])|("))')
        return (
            next((cell.start() for cell in pattern.finditer(rows) if cell[1]), None) if b'"' in rows else None
        )

    def _pattern(self, pattern: str) -> re.Pattern[bytes]:
        padding = "[ ]" if self._separator == "\t" else r"[ \t]"
        return re.compile(
            pattern.replace("PAD", padding).replace("MARK", re.escape(self._separator)).encode()
        )

    def _unclosed(self, row: str, text: bytes) -> MclogError:
        return MclogError(
            f"{self.name}: {row} has a quote that does not close at the end of its cell "
            f'({shown(lines.first_line(text).decode())}). Close it; inside quotes, write " as "".'
        )

    def _ragged(self, row: int, cells: int, text: str) -> MclogError:
        advice = (
            f"Put quotes around a cell that holds {self._separator!r}."
            if cells > len(self._positions)
            else "If the file is cut off, write or copy it again; otherwise mend that row."
        )
        return MclogError(
            f"{self.name}: row {self._rows_read + row:,} has {counted(cells, 'cell')} where the table has "
            f"{counted(len(self._positions), 'column')} ({shown(text)}). {advice}"
        )


def _head(text: bytes, separator: str) -> tuple[list[list[str]], list[int]]:
    """The first rows of stripped cells, and the offsets at which they start and the last one ends."""
    first = text[: _HEAD_BYTES + 20 * len(lines.first_line(text))].splitlines(keepends=True)[: 2 * HEAD_ROWS]
    offsets = list(accumulate(map(len, first), initial=0))
    reader = csv.reader(
        (line.decode(errors="ignore") for line in first), delimiter=separator, skipinitialspace=True
    )
    rows, ends = [], [0]
    with suppress(csv.Error):  # a cell too long for it ends the sample
        for row in reader:
            rows.append([cell.strip() for cell in row[: MAX_COLUMNS + 1]] or [""])
            ends.append(offsets[reader.line_num])
    return rows[:HEAD_ROWS], ends[: HEAD_ROWS + 1]


def _without_stray_quotes(text: bytes) -> bytes:
    """With a space for each early quote that never closes, which would swallow the table's first rows."""
    mended = bytearray(text)
    for quote in takewhile(lambda quote: quote.start() < _HEAD_BYTES, _STRAY_QUOTE.finditer(text)):
        if quote[1] is not None:
            mended[quote.start()] = ord(" ")
    return bytes(mended)


def _regularity(rows: list[list[str]]) -> int:
    """How many rows a separator splits into the same number of cells, two or more."""
    widths = [len(row) for row in rows if len(row) > 1]
    return widths.count(commonest(widths))
