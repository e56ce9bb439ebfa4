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
from mclog.io.dtypes import MAX_DEPTH, common_type, field_types, inner_type, too_deep
from mclog.io.files import File
from mclog.io.tables import MAX_COLUMNS, Kind, Table, decoding, too_wide
from mclog.wording import shown

_STRING = re.compile(rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?')
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{}\n"))


def _check_depth(text: bytes, name: str) -> None:
    """Refuse JSON that nests past the limit, before a parser recurses into it."""
    if re.search(rb"[^\n]{%d}" % MAX_DEPTH, text.translate(None, _NOT_STRUCTURE)) is None:
        return
    for line in _STRING.sub(b"", text).translate(None, _NOT_STRUCTURE).split(b"\n"):
        if len(line) > MAX_DEPTH:
            opens = np.frombuffer(line.translate(bytes.maketrans(b"[{]}", b"\1\1\xff\xff")), np.int8)
            if opens.cumsum(dtype=np.int32).max() > MAX_DEPTH + 1:
                raise too_deep(f"{name}: a value")


class JsonLinesTable(Table):
    form = "JSON Lines"
    untyped = True

    def __init__(self, file: File) -> None:
        self.name, self._file = file.name, file
        # A key such as `truncated` may first appear on any line, so all of them are looked at.
        self._types: dict[str, pl.DataType] = {}
        blocks = self._blocks()
        first = [(block, False) for block in islice(blocks, 1)]
        for block, fits in chain(first, lines.in_parallel(self._fits_types, blocks)):
            if not fits:
                _check_depth(block, self.name)
                found = self._inferred_types(block).items()
                known = self._types
                self._types = known | {
                    key: common_type(known.get(key, t), t) or pl.String() for key, t in found
                }
            if len(self._types) > MAX_COLUMNS:
                raise too_wide(self.name)
        self.columns = list(self._types)

    def frames(self, kinds: Mapping[str, Kind]) -> Iterator[pl.DataFrame]:
        parsers = partial(self._parse, kinds), partial(self._parse_irregular, kinds)
        return lines.typed_frames(self._blocks(), kinds, *parsers)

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
        _check_depth(text.replace(b"\n", b""), self.name)
        with decoding(self.name, "one JSON array of objects"):
            return "\n".join(map(json.dumps, json.loads(text))).encode()

    def _fits_types(self, block: bytes) -> bool:
        """Whether no line has a new key or field. To match them is four times quicker than to infer them."""
        pattern = rf"\A(?:\s*{_pattern(pl.Struct(self._types))})*\s*\z"
        return bool(pl.Series([block]).cast(pl.String).str.contains(pattern, strict=False)[0])

    def _inferred_types(self, block: bytes) -> Mapping[str, pl.DataType]:
        with suppress(pl.exceptions.PolarsError):
            return pl.scan_ndjson(block, infer_schema_length=None).collect_schema()
        return dict.fromkeys((key for record in self._records(block) for key in record), pl.String())

    def _parse(
        self, kinds: Mapping[str, Kind], block: bytes, expected: Mapping[str, pl.DataType]
    ) -> pl.DataFrame | None:
        schema = {name: t for name in kinds if (t := self._types[name]).is_nested() and kinds[name] != "raw"}
        schema |= {name: t for name, t in expected.items() if t.is_numeric() or t == pl.Boolean}
        frame = pl.read_ndjson(block, schema=dict.fromkeys(kinds, pl.String()) | schema)
        # polars garbles a nested value that it reads as text.
        text = [column.alias("cell") for column in frame if column.dtype == pl.String]
        return None if any((c.str.starts_with("[") | c.str.starts_with("{")).any() for c in text) else frame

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


def _pattern(dtype: pl.DataType) -> str:
    """A regular expression for JSON values with no key or nesting that this type lacks."""
    if isinstance(dtype, pl.Struct):
        members = "|".join(
            rf"{pl.escape_regex(spelling)}\s*:\s*{_pattern(inner)}"
            for key, inner in field_types(dtype).items()
            for spelling in {json.dumps(key), json.dumps(key, ensure_ascii=False)}
        )
        return rf"(?:null|\{{\s*(?:(?:{members})\s*,?\s*)*\}})"
    if isinstance(dtype, pl.List):
        return rf"(?:null|\[\s*(?:{_pattern(inner_type(dtype))}\s*,?\s*)*\])"
    if dtype == pl.Null or dtype.is_integer():
        return "null" if dtype == pl.Null else "(?:null|-?[0-9]+)"
    return r'(?:"(?:[^"\\]|\\.)*"|[-+.0-9A-Za-z]+)'


def _text(value: object) -> str | None:
    """As polars spells it: a string bare, and a whole number without a point."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, ensure_ascii=False)
