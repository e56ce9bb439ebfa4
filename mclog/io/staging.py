"""Puts a reader, which can only go through its files from the start, behind the interface of a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import polars as pl

from mclog.io.parts import Kind, Piece, decoding
from mclog.io.spill import Spill


class Reader(Protocol):
    """One file or data set. `form` names its format in messages, and `columns` are those of its start."""

    name: str
    form: str
    columns: list[str]

    def frames(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """One pass over all the rows, in frames of bounded size."""


class ReaderTable:
    """Decodes only the columns that are asked for, into the spill."""

    def __init__(self, reader: Reader, spill: Spill) -> None:
        self.name, self.columns = reader.name, reader.columns
        self._reader, self._spill = reader, spill

    def pieces(self, kinds: Mapping[str, Kind]) -> list[Piece]:
        with decoding(self.name, self._reader.form):
            return self._spill.stage(self._reader.frames(list(kinds)))
