"""How one separator cuts text into rows and cells."""

import re

from mclog.io import lines
from mclog.io.header import HEAD_ROWS
from mclog.io.parts import MAX_COLUMNS

HEAD_BYTES = 100_000
# Names in capitals stand for patterns that come later. None of them backtracks.
_GRAMMAR = {
    "CELL": '(?:PAD*+QUOTEDPAD*+|(?!PAD*+")[^STOP]*+)',
    "QUOTED": '"[^"]*+(?:""[^"]*+)*+"',
    "BLANK": r"(?:PAD|MARK|NOTHING)++[\r\n]",
    "STOP": r"MARK\r\n",
}
_LINE = re.compile(rb"[^\r\n]*[\r\n]")


class Dialect:
    """What pyarrow's parser leaves to its caller: padding, empty rows and quotes that never close."""

    def __init__(self, separator: str, quotes_all: bool = False) -> None:
        """A writer that quotes every cell has no other way to spell a missing one than `""`."""
        self.separator, self.quotes_all = separator, quotes_all
        terms = {
            "MARK": re.escape(separator),
            "PAD": "[ ]" if separator == "\t" else r"[ \t]",
            "NOTHING": '""(?!")' if quotes_all else "(?!)",
        }

        def compiled(pattern: str) -> re.Pattern[bytes]:
            for name, meaning in (_GRAMMAR | terms).items():
                pattern = pattern.replace(name, meaning)
            return re.compile(pattern.encode())

        self._cell = compiled(r'(?:PAD*+(QUOTED)PAD*+|(?!PAD*+")([^STOP]*+))(?:(MARK)|\r\n?|\n)')
        self._rows = compiled(r"(?:(?:CELLMARK)*+CELL[\r\n])*+")
        self._open_row = compiled(r'(?:CELLMARK)*+PAD*+"(?:[^"]++|"")*+')
        # A search for a pattern that starts with one fixed byte is many times quicker.
        self._blanks = [compiled(r"\nBLANK"), compiled(r"\rBLANK")]
        self._padded = compiled("PAD(?:(?<![^STOP]PAD)|(?=[STOP]))")
        self._slack = compiled(
            r"(?<![^\r\n])BLANK|(?<![^STOP])(?:PAD*+(QUOTED)PAD*+|PAD++)|(?<!PAD)PAD++(?=[STOP])"
        )

    def head(self, block: bytes) -> list[tuple[int, list[str]]]:
        """The first rows, each with the offset of its end. A line with a stray quote is one cell."""
        rows: list[tuple[int, list[str]]] = []
        cells: list[str] = []
        start = position = 0
        while position < len(block) and len(rows) < HEAD_ROWS and (position < HEAD_BYTES or len(rows) < 20):
            match = self._cell.match(block, position)
            if match is None or len(cells) > MAX_COLUMNS:
                line = _LINE.match(block, position)
                position = line.end() if line else len(block)
                cells = cells or [block[start:position].decode().strip()]
            else:
                position = match.end()
                cells.append((match[1][1:-1].replace(b'""', b'"') if match[1] else match[2]).decode().strip())
                if match[3]:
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
        after_line_end = b"\n" + rows
        untidy = padded or any(blank.search(after_line_end) for blank in self._blanks)
        return self._slack.sub(rb"\1", rows) if untidy else rows
