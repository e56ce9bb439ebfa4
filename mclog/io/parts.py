"""Runs of rows that can be decoded on their own, which every kind of table hands over."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import polars as pl

PART_ROWS = 250_000
# Row groups of 2¹⁸ rows are common, and cutting one at PART_ROWS would leave a sliver.
FRAME_ROWS = 262_144


class Part(Protocol):
    """Consecutive rows. A part is picklable, cheap to hold and safe to read from any thread."""

    @property
    def rows(self) -> int: ...

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """The rows in order, at most FRAME_ROWS at a time, with these columns or else all."""


class StoredPart(Part, Protocol):
    """A part of one table, with that table's own names and types."""

    @property
    def schema(self) -> Mapping[str, pl.DataType]: ...


@dataclass(frozen=True)
class FramePart:
    frame: pl.DataFrame

    @property
    def rows(self) -> int:
        return self.frame.height

    @cached_property
    def schema(self) -> pl.Schema:
        return self.frame.schema

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        yield self.frame if columns is None else pl.DataFrame({name: self.frame[name] for name in columns})
