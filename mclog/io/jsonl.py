"""JSON Lines, one object a row. Scalars are staged as text, so that no id passes through a float."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from mclog.errors import MclogError
from mclog.io import lines
from mclog.io.dtypes import MAX_DEPTH, too_deep
from mclog.io.files import File
from mclog.io.parts import MAX_COLUMNS, Kind, Piece, decoding, too_wide
from mclog.io.spill import Spill
from mclog.wording import shown

_STRING = re.compile(rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?')
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{}\n"))


def check_depth(text: bytes, name: str) -> None:
    """Refuse JSON that nests past the limit, before a parser recurses into it."""
    if re.search(rb"[^\n]{%d}" % MAX_DEPTH, text.translate(None, _NOT_STRUCTURE)) is None:
        return
    for line in _STRING.sub(b"", text).translate(None, _NOT_STRUCTURE).split(b"\n"):
        if len(line) > MAX_DEPTH:
            opens = np.frombuffer(line.translate(bytes.maketrans(b"[{]}", b"\1\1\xff\xff")), np.int8)
            if opens.cumsum(dtype=np.int32).max() > MAX_DEPTH + 1:
                raise too_deep(f"{name}: a value")


class JsonLinesTable:
    def __init__(self, file: File, spill: Spill) -> None:
        self.name, self._file, self._spill = file.name, file, spill
        # A key such as `truncated` may first appear on any line, so all of them are looked at.
        keys: dict[str, None] = {}
        for line, block in self._blocks():
            check_depth(block, self.name)
            keys.update(dict.fromkeys(self._keys(block, line)))
            if len(keys) > MAX_COLUMNS:
                raise too_wide(self.name)
        self.columns = list(keys)

    def pieces(self, kinds: Mapping[str, Kind]) -> list[Piece]:
        frames = (self._frame(block, line, kinds) for line, block in self._blocks())
        return self._spill.stage(frames, untyped=True)

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        """Runs of lines, each with the number of its first."""
        blocks = lines.read_blocks(self._file)
        line = 1
        for block in blocks:
            if line == 1 and block.lstrip().startswith(b"["):
                yield line, self._array_as_lines(block, blocks)
            elif block.strip():
                yield line, block
            line += block.count(b"\n")

    def _array_as_lines(self, text: bytes, rest: Iterator[bytes]) -> bytes:
        for block in rest:
            text += block
            if len(text) > lines.MAX_LINE_BYTES:
                raise MclogError(
                    f"{self.name} is one JSON array, longer than the limit of {lines.MAX_LINE_BYTES:,} "
                    "bytes. Write one object on each line, or use Parquet."
                )
        check_depth(text.replace(b"\n", b""), self.name)
        with decoding(self.name, "one JSON array of objects"):
            return "\n".join(map(json.dumps, json.loads(text))).encode()

    def _keys(self, block: bytes, line: int) -> list[str]:
        with suppress(pl.exceptions.PolarsError):
            return pl.scan_ndjson(block, infer_schema_length=None).collect_schema().names()
        return list(dict.fromkeys(key for record in self._records(block, line) for key in record))

    def _frame(self, block: bytes, line: int, kinds: Mapping[str, Kind]) -> pl.DataFrame:
        # polars is much the faster, but it rejects Python's NaN and garbles nested values read as text.
        with suppress(pl.exceptions.PolarsError):
            frame = pl.read_ndjson(block, schema=dict.fromkeys(kinds, pl.String))
            if not any(column.alias("cell").str.contains(r"^[\[{]").any() for column in frame):
                return frame
        rows = [[record.get(name) for name in kinds] for record in self._records(block, line)]
        columns = {}
        for n, (name, kind) in enumerate(kinds.items()):
            values = [row[n] for row in rows]
            with decoding(f"{self.name}: column {shown(name)}", "values of one type"):
                column = pl.Series([_text(value) for value in values], dtype=pl.String)
                if kind != "raw" and {type(value) for value in values} - {type(None)} in ({list}, {dict}):
                    column = column.str.json_decode(infer_schema_length=None)
            columns[name] = column
        return pl.DataFrame(columns)

    def _records(self, block: bytes, first: int) -> Iterator[dict[str, Any]]:
        for number, line in enumerate(block.splitlines(), first):
            if not line.strip():
                continue
            try:
                record = json.loads(line.decode())
            except ValueError:
                record = None
            if not isinstance(record, dict):
                raise MclogError(
                    f"{self.name}: line {number:,} is not one whole JSON object ({shown(line.decode())}). "
                    "Write one object on each line; if the file is cut off, write or copy it again."
                )
            yield record


def _text(value: object) -> str | None:
    """As polars spells it: a string bare, and a whole number without a point."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, ensure_ascii=False)
