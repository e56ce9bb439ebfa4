"""Files with one JSON object on each line, each of which stands for one or more decisions."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from mclog.errors import MclogError
from mclog.io.dtypes import MAX_DEPTH, from_arrow, too_deep
from mclog.io.files import File
from mclog.io.lines import read_lines
from mclog.wording import shown

Columns = dict[str, list[Any]]

# Python's objects take about ten times the room of the text that they came from.
_FRAME_TEXT_BYTES = 4_000_000
_FLAT: list[tuple[set[type], type[pl.DataType]]] = [
    ({bool}, pl.Boolean),
    ({int}, pl.Int64),
    ({int, float}, pl.Float64),
    ({str}, pl.String),
]


class LineError(Exception):
    """What is wrong with a line, worded to follow its file and number."""


class RecordReader:
    """A subclass says in `decisions` what one line's object means."""

    form = "JSON"
    # Whether a column of the first line must be on every line, or is null where it is not.
    same_columns = True

    def __init__(self, file: File) -> None:
        self.name, self._file = file.name, file
        self.columns = next((list(rows) for _, _, rows in self._lines()), [])

    def decisions(self, record: Any) -> Columns:
        """Columns of equal length, `reward` among them. Raises LineError for a line that cannot be read."""
        raise NotImplementedError

    def frames(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        held: Columns = {name: [] for name in columns}
        first = held_bytes = number = 0
        for number, size, rows in self._lines():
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
                held, first, held_bytes = {name: [] for name in columns}, 0, 0
        if first:
            yield _frame(held, f"{self.name}, lines {first:,} to {number:,}")

    def _lines(self) -> Iterator[tuple[int, int, Columns]]:
        """The number, the bytes and the decisions of each line that has any."""
        for number, line in read_lines(self._file):
            place = f"{self.name}: line {number:,}"
            try:
                rows = self.decisions(_parsed(line))
            except LineError as error:
                raise MclogError(f"{place} {error}") from error
            except RecursionError as error:
                raise too_deep(place) from error
            if rows["reward"]:
                yield number, len(line), rows


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        raise LineError(
            f"is not a whole JSON value ({shown(error, 100)}). If the writer was cut off, remove that line."
        ) from error


def _frame(columns: Columns, place: str) -> pl.DataFrame:
    return pl.DataFrame({name: _series(cells, f"{place}: {shown(name)}") for name, cells in columns.items()})


def _series(cells: list[Any], place: str) -> pl.Series:
    types = set(map(type, cells)) - {type(None)}
    try:
        if not types:
            return pl.Series(cells, dtype=pl.Null)
        for allowed, dtype in _FLAT:
            if types <= allowed:
                return pl.Series(cells, dtype=dtype)
        _limit_depth(cells, place)
        # pyarrow looks at every item for the type; polars would take the first list's, and cut 0.5 to 0.
        return from_arrow(pa.table({"cells": pa.array(cells)})).to_series()
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise MclogError(
            f"{place} mixes kinds of value, or has a whole number of over 64 bits. Give it one type."
        ) from error


def _limit_depth(level: list[Any], place: str) -> None:
    for _ in range(MAX_DEPTH + 1):
        nested = (
            item.values() if type(item) is dict else item for item in level if type(item) in (list, dict)
        )
        if not (level := [inner for items in nested for inner in items]):
            return
    raise too_deep(place)
