"""How one separator cuts text into rows and cells."""

import re

from mclog.tables import lines
from mclog.tables.header import HEAD_ROWS
from mclog.tables.parts import MAX_COLUMNS

HEAD_BYTES = 100_000
_QUOTED = rb'"[^"]*+(?:""[^"]*+)*+"'


class Dialect:
    """What pyarrow's parser leaves to its caller: padding, empty rows and quotes that never close."""

    def __init__(self, separator: str, quotes_all: bool = False) -> None:
        """A writer that quotes every cell has no other way to spell a missing one than `""`."""
        self.separator, self.quotes_all = separator, quotes_all
        mark = re.escape(separator.encode())
        start, end = rb"(?<![^%b\n])" % mark, rb"(?=[%b\n])" % mark
        pad = rb"[ ]" if separator == "\t" else rb"[ \t]"
        quoted = rb"%b*+(%b)%b*+%b" % (pad, _QUOTED, pad, end)
        cell = rb'(?:%b|(?!%b*+")([^%b\n]*+))' % (quoted, pad, mark)
        blank = rb"(?:%b|%b%b)*+\n" % (pad, mark, rb'|""(?!")' if quotes_all else b"")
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
        while position < len(block) and len(rows) < HEAD_ROWS and (position < HEAD_BYTES or len(rows) < 20):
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
