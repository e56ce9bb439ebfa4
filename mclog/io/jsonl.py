"""JSON Lines, one object a row. No id passes through a float."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, islice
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
        self.columns: list[str] = []
        blocks = self._blocks()
        first = [(block, False) for block in islice(blocks, 1)]
        for block, is_known in chain(first, lines.in_parallel(self._has_known_keys, blocks)):
            if not is_known:
                check_depth(block, self.name)
                self.columns = list(dict.fromkeys(self.columns + self._keys(block)))
            if len(self.columns) > MAX_COLUMNS:
                raise too_wide(self.name)

    def pieces(self, kinds: Mapping[str, Kind]) -> list[Piece]:
        parsers = partial(_parse, list(kinds)), partial(self._parse_irregular, kinds)
        return self._spill.stage(lines.typed_frames(self._blocks(), kinds, *parsers), untyped=True)

    def _blocks(self) -> Iterator[bytes]:
        blocks = (block for block in lines.read_blocks(self._file) if not block.isspace())
        for first in blocks:
            yield self._array_as_lines(first, blocks) if first.lstrip().startswith(b"[") else first
            yield from blocks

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

    def _has_known_keys(self, block: bytes) -> bool:
        """Whether each line is a shallow object with no new key: four times quicker than to parse it."""
        spellings = (
            json.dumps(key, ensure_ascii=escaped) for key in self.columns for escaped in (True, False)
        )
        known = "|".join(map(pl.escape_regex, dict.fromkeys(spellings)))
        text, other = r'"(?:[^"\\\n]|\\.)*"', r'[^"\[\]{}\n]'
        nested = text
        for _ in range(4):
            nested = rf"(?:{text}|[\[{{](?:{other}|{nested})*[\]}}])"
        pattern = rf"\A(?:\s*\{{(?:\s*(?:{known})\s*:\s*(?:{nested}|[-+.0-9A-Za-z]+)\s*,?)*\}})*\s*\z"
        return bool(pl.Series([block]).cast(pl.String).str.contains(pattern, strict=False)[0])

    def _keys(self, block: bytes) -> list[str]:
        with suppress(pl.exceptions.PolarsError):
            return pl.scan_ndjson(block, infer_schema_length=None).collect_schema().names()
        return list(dict.fromkeys(key for record in self._records(block) for key in record))

    def _parse_irregular(self, kinds: Mapping[str, Kind], block: bytes) -> pl.DataFrame:
        """Python's parser takes NaN, and tells a nested value from text that looks like one."""
        rows = [[record.get(name) for name in kinds] for record in self._records(block)]
        columns = {}
        for n, (name, kind) in enumerate(kinds.items()):
            values = [row[n] for row in rows]
            with decoding(f"{self.name}: column {shown(name)}", "values of one type"):
                column = pl.Series([_text(value) for value in values], dtype=pl.String)
                if kind != "raw" and {type(value) for value in values} - {type(None)} in ({list}, {dict}):
                    column = column.str.json_decode(infer_schema_length=None)
            columns[name] = column
        return pl.DataFrame(columns)

    def _records(self, block: bytes) -> Iterator[dict[str, Any]]:
        for line in filter(bytes.strip, block.splitlines()):
            try:
                record = json.loads(line.decode())
            except ValueError:
                record = None
            if not isinstance(record, dict):
                number = next((n for n, other in lines.read_lines(self._file) if other == line), 1)
                raise MclogError(
                    f"{self.name}: line {number:,} is not one whole JSON object ({shown(line.decode())}). "
                    "Write one object on each line; if the file is cut off, write or copy it again."
                )
            yield record


def _parse(names: list[str], block: bytes, expected: Mapping[str, pl.DataType]) -> pl.DataFrame | None:
    """Nested values are read as text and then decoded, since a given type would drop any new field."""
    scalars = {name: dtype for name, dtype in expected.items() if dtype.is_numeric() or dtype == pl.Boolean}
    frame = pl.read_ndjson(block, schema=dict.fromkeys(names, pl.String()) | scalars)
    columns = {}
    for column in frame:
        if column.dtype == pl.String and column.alias("cell").str.contains(r"^[\[{]").any():
            # polars spells a nested value without the escapes of its text.
            if not expected.get(column.name, pl.String()).is_nested() or b"\\" in block:
                return None
            column = column.str.json_decode(infer_schema_length=None)
        columns[column.name] = column
    return pl.DataFrame(columns)


def _text(value: object) -> str | None:
    """As polars spells it: a string bare, and a whole number without a point."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, ensure_ascii=False)
