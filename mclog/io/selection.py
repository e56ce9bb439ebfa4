"""Chosen columns of several tables, as parts that all have one schema."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from mclog.errors import MclogError
from mclog.io.parts import PART_ROWS, Kind, Part, Piece, Table, decoding
from mclog.io.readings import Placed, Reading, Survey
from mclog.io.spelling import Place
from mclog.progress import announce
from mclog.wording import listed, shown

Partition = Mapping[str, str | None]


@dataclass(frozen=True)
class Selection:
    """`files` gives each file's name and rows. `parts` are in row order; none is empty or spans two files."""

    schema: pl.Schema
    files: list[tuple[str, int]]
    parts: list[Part]


def folded(name: str) -> str:
    """Column names match whatever their letter case and outer spaces."""
    return name.strip().casefold()


def inert(name: str) -> str:
    """A name that polars neither replaces nor takes for a pattern. Outer spaces never count."""
    return f"{name} " if name in ("", "*") or (name.startswith("^") and name.endswith("$")) else name


def select(name: str, tables: Sequence[tuple[Table, Partition]], kinds: Mapping[str, Kind]) -> Selection:
    placed: list[Placed] = []
    files = []
    for done, (table, partition) in enumerate(tables):
        if len(tables) > 1:
            announce("Opening files", done, len(tables))
        rows = 0
        for piece in _pieces(table, partition, kinds):
            placed.append((piece, Place(table.name, rows)))
            rows += piece.part.rows
        files.append((table.name, rows))
    if not placed:
        raise MclogError(f"{name} is empty: it has column names but no rows.")
    survey = Survey(placed, kinds)
    columns = {column: survey.readings(column) for column in kinds}
    parts: list[Part] = []
    for n, (piece, place) in enumerate(placed):
        readings = {column: reading for column, (_, each) in columns.items() if (reading := each[n])}
        parts.append(_ReadPart(piece.part, place, list(kinds), readings))
    return Selection(pl.Schema({column: dtype for column, (dtype, _) in columns.items()}), files, parts)


def _pieces(table: Table, partition: Partition, kinds: Mapping[str, Kind]) -> list[Piece]:
    """A table's pieces, with the columns under the names that were asked for."""
    if not table.columns:
        return []
    stored = {name: own for name in kinds if (own := _spelled(name, table)) is not None}
    path = {folded(key): value for key, value in partition.items()}
    constants = {name: path[folded(name)] for name in kinds if name not in stored and folded(name) in path}
    constants |= {n: None for n in kinds if kinds[n] == "kept" and n not in stored and n not in constants}
    # Even with no column of its own to give, a table must say how many rows it has.
    own_kinds = {own: kinds[name] for name, own in stored.items()}
    pieces = [piece for piece in table.pieces(own_kinds or {table.columns[0]: "raw"}) if piece.part.rows]
    missing = [name for name in kinds if name not in stored and name not in constants]
    if missing and pieces:
        raise MclogError(
            f"{table.name} has no column {listed(missing)}. Its columns are: {listed(table.columns)}."
        )
    if stored and not constants and all(name == own for name, own in stored.items()):
        return pieces
    return [
        Piece(
            _RenamedPart(piece.part, stored, constants),
            {name: piece.schema[own] for name, own in stored.items()} | dict.fromkeys(constants, pl.String()),
            frozenset(name for name, own in stored.items() if own in piece.untyped).union(constants),
        )
        for piece in pieces
    ]


def _spelled(name: str, table: Table) -> str | None:
    matches = [column for column in table.columns if name in (column, inert(column))]
    matches = matches or [column for column in table.columns if folded(column) == folded(name)]
    if len(matches) > 1:
        raise MclogError(f"{table.name} has {len(matches)} columns named {shown(name)}. Rename all but one.")
    return matches[0] if matches else None


@dataclass(frozen=True)
class _RenamedPart:
    part: Part
    stored: dict[str, str]
    constants: dict[str, str | None]

    @property
    def rows(self) -> int:
        return self.part.rows

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        names = [*self.stored, *self.constants] if columns is None else columns
        own = list(dict.fromkeys(self.stored[name] for name in names if name in self.stored))
        if not own:
            for start in range(0, self.rows, PART_ROWS):
                rows = min(PART_ROWS, self.rows - start)
                yield pl.DataFrame([self._constant(name, rows) for name in names])
            return
        for frame in self.part.frames(own):
            yield pl.DataFrame(
                {
                    n: frame[self.stored[n]] if n in self.stored else self._constant(n, len(frame))
                    for n in names
                }
            )

    def _constant(self, name: str, rows: int) -> pl.Series:
        return pl.Series(name, [self.constants[name]], pl.String).new_from_index(0, rows)


@dataclass(frozen=True)
class _ReadPart:
    part: Part
    place: Place
    columns: list[str]
    readings: dict[str, Reading]

    @property
    def rows(self) -> int:
        return self.part.rows

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        names = self.columns if columns is None else columns
        readings = {name: self.readings[name] for name in names if name in self.readings}
        offset = self.place.offset
        with decoding(self.place.file):
            for frame in self.part.frames(names):
                if readings:
                    place = Place(self.place.file, offset)
                    read = [readings[c.name](c, place) if c.name in readings else c for c in frame]
                    frame = pl.DataFrame(read)
                offset += frame.height
                yield frame
