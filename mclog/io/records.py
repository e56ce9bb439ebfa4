"""Text files of records that each stand for one or more decisions, as RLlib and Vowpal Wabbit write."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl
import pyarrow as pa

from mclog.errors import MclogError
from mclog.io.dtypes import from_arrow, too_deep
from mclog.io.files import File, named_format
from mclog.io.lines import read_lines
from mclog.io.tables import Kind, Table
from mclog.wording import shown

Columns = dict[str, list[Any]]

HEAD_BYTES = 1 << 16
# Python's objects take about ten times the room of the text that they came from.
_FRAME_TEXT_BYTES = 4_000_000


class LineError(Exception):
    """What is wrong with a record, worded to follow its file and the number of its line."""


def has_key(file: File, key: bytes) -> bool:
    """Whether a file starts as JSON with a key of this pattern. In a string, its quotes are escaped."""
    if named_format(file.name) not in (None, "JSON Lines"):
        return False
    head = file.head(HEAD_BYTES)
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*[{[]", head) and re.search(rb"[{,]\s*(?:%s)" % key, head))


def parse_json(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        raise LineError(
            f"is not a whole JSON value ({shown(error, 100)}). If the writer was cut off, remove that line."
        ) from error


class RecordTable(Table):
    """A subclass says in `decisions` what one record means. The columns are those of the first record."""

    # Whether a column must be in every record, or is null where it is not.
    same_columns = True

    def __init__(self, file: File) -> None:
        self.name, self.file = file.name, file
        # The columns that are being read. There are none while the first record shows which exist.
        self.kinds: Mapping[str, Kind] = {}
        self.columns = next((list(rows) for _, _, rows in self._decisions()), [])

    def records(self) -> Iterator[tuple[int, bytes]]:
        """Each record's text, after the number of its first line."""
        return read_lines(self.file)

    def decisions(self, text: bytes, index: int) -> Columns:
        """The record at this index as columns of equal length, `reward` among them; or a LineError."""
        raise NotImplementedError

    def frames(self, kinds: Mapping[str, Kind]) -> Iterator[pl.DataFrame]:
        self.kinds = kinds
        held: Columns = {name: [] for name in kinds}
        first = held_bytes = number = 0
        for number, size, rows in self._decisions():
            for name, cells in held.items():
                if name not in rows and self.same_columns:
                    raise MclogError(
                        f"{self.name}: line {number:,} has no readable {shown(name)}, though earlier lines "
                        "have. Put lines that were written with different settings in different logs."
                    )
                cells += rows.get(name) or [None] * len(rows["reward"])
            first, held_bytes = first or number, held_bytes + size
            if held_bytes > _FRAME_TEXT_BYTES:
                yield _frame(held, f"{self.name}, lines {first:,} to {number:,}")
                held, first, held_bytes = {name: [] for name in kinds}, 0, 0
        if first:
            yield _frame(held, f"{self.name}, lines {first:,} to {number:,}")

    def _decisions(self) -> Iterator[tuple[int, int, Columns]]:
        """The line, the bytes and the decisions of each record that has any."""
        for index, (number, text) in enumerate(self.records()):
            try:
                rows = self.decisions(text, index)
            except LineError as error:
                raise MclogError(f"{self.name}: line {number:,} {error}") from error
            except RecursionError as error:
                raise too_deep(f"{self.name}: line {number:,}") from error
            if rows["reward"]:
                yield number, len(text), rows


def _frame(columns: Columns, place: str) -> pl.DataFrame:
    arrays = {}
    for name, cells in columns.items():
        try:
            # pyarrow looks at every item for the type; polars would take the first list's, and cut 0.5 to 0.
            arrays[name] = pa.array(cells)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise MclogError(
                f"{place}: {shown(name)} mixes kinds of value, or has a whole number of over 64 bits. "
                "Give it one type."
            ) from error
    return from_arrow(pa.table(arrays), place)
