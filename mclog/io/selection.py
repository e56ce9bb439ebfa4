"""Chosen columns of several tables, as parts that all have one schema.

A column's type is decided over all of its cells, in all the files.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import polars as pl

from mclog.errors import MclogError
from mclog.io import values
from mclog.io.dtypes import MAX_DEPTH, common_type, conformed, depth, is_text, plain, plain_type, too_deep
from mclog.io.parts import PART_ROWS, Kind, Part, StoredPiece, Table, decoding
from mclog.io.values import Place
from mclog.progress import announce
from mclog.wording import listed, shown

Partition = Mapping[str, str | None]
Parser = Callable[[pl.Series, Place], pl.Series]
Placed = tuple[StoredPiece, Place]


@dataclass(frozen=True)
class Selection:
    """`files` gives each file's name and rows. `parts` are in row order, never empty, and may span files."""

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
            placed.append((piece, Place(table.name, rows, getattr(table, "files", ()))))
            rows += piece.part.rows
        files.append((table.name, rows))
    if not placed:
        raise MclogError(f"{name} is empty: it has column names but no rows.")
    survey = _Survey(placed, kinds)
    columns = {column: survey.conversions(column) for column in kinds}
    parts: list[Part] = []
    for n, (piece, place) in enumerate(placed):
        conversions = {column: own for column, (_, each) in columns.items() if (own := each[n])}
        parts.append(_ConvertedPart(piece.part, place, list(kinds), conversions))
    return Selection(pl.Schema({column: dtype for column, (dtype, _) in columns.items()}), files, parts)


def _pieces(table: Table, partition: Partition, kinds: Mapping[str, Kind]) -> list[StoredPiece]:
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
        StoredPiece(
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
class _Conversion:
    """How a stored column becomes `dtype`: through `parse`, if there is one, and then a lossless cast."""

    dtype: pl.DataType
    parse: Parser | None = None

    def __call__(self, cells: pl.Series, place: Place) -> pl.Series:
        if cells.null_count() == len(cells):
            return pl.Series(cells.name, dtype=self.dtype).extend_constant(None, len(cells))
        cells = plain(cells) if self.parse is None else self.parse(plain(cells), place)
        read = conformed(cells, self.dtype)
        if cells.dtype.is_numeric() and cells.dtype.is_float() != self.dtype.is_float():
            place.refuse(
                cells,
                read.cast(cells.dtype, strict=False).ne_missing(cells),
                f"would change as {self.dtype}, which other rows need. Give the column one type everywhere.",
            )
        return read


class _Survey:
    """The selected columns of all pieces."""

    def __init__(self, pieces: Sequence[Placed], kinds: Mapping[str, Kind]) -> None:
        self._pieces, self._kinds = pieces, kinds

    def conversions(self, name: str) -> tuple[pl.DataType, list[_Conversion | None]]:
        """A column's type, and its conversion in each piece: None where it is stored as that type."""
        kind = self._kinds[name]
        forms = [(piece.schema[name], name in piece.untyped) for piece, _ in self._pieces]
        files: dict[tuple[pl.DataType, bool], str] = {}
        for form, (_, place) in zip(forms, self._pieces, strict=True):
            files.setdefault(form, place.file)
        for (stored, _), file in files.items():
            if depth(stored) > MAX_DEPTH:
                raise too_deep(f"{file}: column {shown(name)}")
            if stored == pl.Object:
                raise MclogError(f"{file}: column {shown(name)} holds Python objects. Cast it to text.")
        own = {form: self._conversion(name, plain_type(form[0]), form[1]) for form in files}
        if kind == "raw" and len({stored for stored, _ in files}) == 1:
            return forms[0][0], [None] * len(forms)
        # Text with no value in it says nothing of the type, and must not clash with the other files'.
        if len(own) > 1 and not any(text.count() for text in self._text(name)):
            own |= {form: _Conversion(pl.Null()) for form in own if form[1]}
        if any(is_text(conversion.dtype) for conversion in own.values()):
            own |= {form: _Conversion(pl.String()) for form in own if form[1]}
        dtype = _shared_type(name, kind, [(own[form].dtype, file) for form, file in files.items()])
        final = {
            form: None if form[0] == dtype else _Conversion(dtype, conversion.parse)
            for form, conversion in own.items()
        }
        return dtype, [final[form] for form in forms]

    def _conversion(self, name: str, stored: pl.DataType, untyped: bool) -> _Conversion:
        kind = self._kinds[name]
        if kind == "flag":
            return _Conversion(pl.Boolean(), values.as_flags)
        if kind == "number" and stored != pl.Null:
            if is_text(stored):
                return self._numbers(name)
            nested = isinstance(stored, pl.List | pl.Array)
            return _Conversion(pl.List(pl.Float64) if nested else pl.Float64(), values.as_numbers)
        # Where every block was plainly written, and in the same way, the parser's type stands.
        if (
            untyped
            and not is_text(stored)
            and len(self._parsed_types(name)) == 1
            and not self._is_written(name)
        ):
            return _Conversion(stored)
        if kind == "time" and (untyped or is_text(stored)):
            return self._times(name)
        if kind in ("label", "id", "kept") and untyped:
            return self._labels(name)
        return _Conversion(pl.String() if kind in ("id", "kept") and is_text(stored) else stored)

    def _labels(self, name: str) -> _Conversion:
        kind, column = self._kinds[name], partial(self._text, name, untyped=True)
        dtype = values.label_type(column, floats=kind != "id", comma=self._marks_beside == {","})
        if kind != "kept" and dtype in (pl.String, pl.Float64):
            for text, place in self._placed_text(name, untyped=True):
                values.refuse_rounded(text, place, is_id=kind == "id")
        return _Conversion(dtype, partial(values.read_labels, dtype=dtype))

    def _numbers(self, name: str) -> _Conversion:
        if values.holds_lists(self._text(name)):
            return _Conversion(pl.List(pl.Float64), values.read_lists)
        beside = self._marks_beside if len(self._marks_beside) == 1 else set()
        return _Conversion(pl.Float64(), partial(values.read_numbers, marks=self._marks.get(name) or beside))

    def _times(self, name: str) -> _Conversion:
        # The first value says whether these are numbers, so that a stray cell is blamed and not the rest.
        first = values.first_value(self._text(name)) or ""
        if not re.fullmatch(r"[-+−]?(\d*[.,]?\d*|[\d,]+\.\d+)([eE][+-]?\d+)?", first):
            dtype, order = values.time_spelling(self._placed_text(name))
            return _Conversion(dtype, partial(values.read_times, dtype=dtype, order=order))
        if values.label_type(lambda: map(_unpadded, self._text(name)), floats=False) == pl.Int64:
            return _Conversion(pl.Int64(), _read_counts)
        return self._numbers(name)

    @cached_property
    def _marks(self) -> dict[str, set[str]]:
        """The decimal marks that each column of numbers proves. With no comma, none is in doubt."""
        names = [name for name, kind in self._kinds.items() if kind in ("number", "time")]
        written = {name: partial(self._text, name) for name in names if self._is_written(name)}
        written = {name: column for name, column in written.items() if not values.holds_lists(column())}
        if not any(
            text.str.contains(r",|\.\d{3}\.").any() for column in written.values() for text in column()
        ):
            return {}
        points = {name: {"."} for name in names if pl.Float64() in self._parsed_types(name)}
        return points | {name: values.decimal_marks(column()) for name, column in written.items()}

    @property
    def _marks_beside(self) -> set[str]:
        return set().union(*self._marks.values())

    def _parsed_types(self, name: str) -> set[pl.DataType]:
        return {piece.schema[name] for piece, _ in self._pieces if name in piece.untyped}

    def _is_written(self, name: str) -> bool:
        """Whether some of a column is still text."""
        return any(is_text(plain_type(piece.schema[name])) for piece, _ in self._pieces)

    def _placed_text(self, name: str, untyped: bool = False) -> Iterator[tuple[pl.Series, Place]]:
        """A pass over the pieces in which a column is or was text."""
        for piece, place in self._pieces:
            if name in piece.untyped or (not untyped and is_text(plain_type(piece.schema[name]))):
                with decoding(place.file):
                    for frame in piece.part.frames([name]):
                        yield plain(frame[name]).cast(pl.String), place
                        place = place.after(frame.height)

    def _text(self, name: str, untyped: bool = False) -> Iterator[pl.Series]:
        return (text for text, _ in self._placed_text(name, untyped))


def _unpadded(cells: pl.Series) -> pl.Series:
    """In a counter, unlike a label, 007 is 7."""
    return values.without_missing(cells).str.replace(r"^\+?0*(\d+(\.0+)?)$", "${1}")


def _read_counts(cells: pl.Series, place: Place) -> pl.Series:
    return values.read_labels(_unpadded(cells), place, pl.Int64())


def _shared_type(name: str, kind: Kind, types: list[tuple[pl.DataType, str]]) -> pl.DataType:
    shared: pl.DataType = pl.Null()
    source = ""
    for dtype, file in types:
        wider = common_type(shared, dtype)
        if wider is None:
            where = "earlier rows" if source == file else source
            raise MclogError(
                f"{file}: column {shown(name)} is of type {dtype}, but of type {shared} in {where}. "
                "Give it one type everywhere."
            )
        shared, source = wider, file if shared == pl.Null else source
    if kind == "id" and shared.is_float() and any(dtype.is_integer() for dtype, _ in types):
        return pl.Int64()
    return pl.Float64() if kind == "number" and shared == pl.Null else shared


@dataclass(frozen=True)
class _ConvertedPart:
    part: Part
    place: Place
    columns: list[str]
    conversions: dict[str, _Conversion]

    @property
    def rows(self) -> int:
        return self.part.rows

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        place, own = self.place, self.conversions
        with decoding(self.place.file):
            for frame in self.part.frames(self.columns if columns is None else columns):
                if own:
                    frame = pl.DataFrame([own[c.name](c, place) if c.name in own else c for c in frame])
                place = place.after(frame.height)
                yield frame
