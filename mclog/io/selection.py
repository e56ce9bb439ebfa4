"""Chosen columns of several tables, as parts that all have one schema.

A column's type is decided over all of its cells, in all the files.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import polars as pl

from mclog.errors import MclogError
from mclog.io import values
from mclog.io.dtypes import common_type, conformed, is_text, is_too_deep, plain, plain_type, too_deep
from mclog.io.labels import as_labels
from mclog.io.parts import PART_ROWS, Part, StoredPart
from mclog.io.spill import Spill
from mclog.io.tables import Kind, Table, decoding
from mclog.io.values import Place
from mclog.progress import announce
from mclog.wording import listed, shown

Parser = Callable[[pl.Series, Place], pl.Series]


@dataclass(frozen=True)
class Selection:
    """`files` gives each file's name and rows. `parts` are in row order, never empty, and may span files."""

    schema: pl.Schema
    files: list[tuple[str, int]]
    parts: Sequence[Part]


def folded(name: str) -> str:
    """Column names match whatever their letter case and outer spaces."""
    return name.strip().casefold()


def inert(name: str) -> str:
    """A name that polars neither replaces nor takes for a pattern. Outer spaces never count."""
    return f"{name} " if name in ("", "*") or (name.startswith("^") and name.endswith("$")) else name


def select(name: str, tables: Sequence[Table], kinds: Mapping[str, Kind], spill: Spill) -> Selection:
    parts: list[_SelectedPart] = []
    files: list[tuple[str, int]] = []
    for done, table in enumerate(tables):
        if len(tables) > 1:
            announce("Opening files", done, len(tables))
        own = list(_parts(table, kinds, spill)) if table.columns else []
        parts += own
        files += table.joined or [(table.name, sum(part.rows for part in own))]
    if not parts:
        raise MclogError(f"{name} is empty: it has column names but no rows.")
    survey, schema, conversions = _Survey(parts, kinds), pl.Schema(), {}
    for column in kinds:
        schema[column], conversions[column] = survey.conversions(column)
    return Selection(schema, files, [part.converted(conversions) for part in parts])


def _parts(table: Table, kinds: Mapping[str, Kind], spill: Spill) -> Iterator["_SelectedPart"]:
    """A table's rows, with the columns under the names that were asked for, but still in their own types."""
    names = {name: _spelled(name, table) for name in kinds}
    path = {folded(key): value for key, value in table.partition.items()}
    absent = [name for name, own in names.items() if own is None]
    missing = [name for name in absent if folded(name) not in path and kinds[name] != "kept"]
    constants = {name: path.get(folded(name)) for name in absent}
    own_kinds = {own: kinds[name] for name, own in names.items() if own is not None}
    with decoding(table.name, table.form):
        # Even with no column of its own to give, a table must say how many rows it has.
        parts = [part for part in table.parts(own_kinds or {table.columns[0]: "raw"}, spill) if part.rows]
    if missing and parts:
        raise MclogError(
            f"{table.name} has no column {listed(missing)}. Its columns are: {listed(table.columns)}."
        )
    place = Place(table.name, 0, table.joined)
    for part in parts:
        yield _SelectedPart(part, place, table.untyped, names, constants, {})
        place = place.after(part.rows)


def _spelled(name: str, table: Table) -> str | None:
    matches = [column for column in table.columns if name in (column, inert(column))]
    matches = matches or [column for column in table.columns if folded(column) == folded(name)]
    if len(matches) > 1:
        raise MclogError(f"{table.name} has {len(matches)} columns named {shown(name)}. Rename all but one.")
    return matches[0] if matches else None


class _Form(NamedTuple):
    """How a part stores a column. An `untyped` one was parsed from text, and its type is not yet settled."""

    dtype: pl.DataType
    untyped: bool


@dataclass(frozen=True)
class _SelectedPart:
    """A stored part, under the names and in the types that were asked for."""

    stored: StoredPart
    place: Place
    untyped: bool
    names: Mapping[str, str | None]  # each column's stored name, or None for one of the constants
    constants: Mapping[str, str | None]
    conversions: Mapping[str, "_Conversion"]

    @property
    def rows(self) -> int:
        return self.stored.rows

    def form(self, name: str) -> _Form:
        if (own := self.names[name]) is None:
            return _Form(pl.String(), True)
        dtype = self.stored.schema[own]
        return _Form(dtype, self.untyped and not dtype.is_nested())

    def converted(self, conversions: Mapping[str, Mapping[_Form, "_Conversion"]]) -> Part:
        """With those of each column's conversions that its form in this part needs."""
        own = {name: each[form] for name, each in conversions.items() if (form := self.form(name)) in each}
        return replace(self, conversions=own)

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        names, place = list(self.names if columns is None else columns), self.place
        own = [own for own in dict.fromkeys(self.names[name] for name in names) if own is not None]
        frames = self.stored.frames(own) if own else pl.DataFrame(height=self.rows).iter_slices(PART_ROWS)
        with decoding(place.file):
            for frame in frames:
                if self.conversions or own != names:
                    frame = pl.DataFrame([self._cells(frame, name, place) for name in names])
                yield frame
                place = place.after(frame.height)

    def _cells(self, frame: pl.DataFrame, name: str, place: Place) -> pl.Series:
        if (own := self.names[name]) is None:
            cells = pl.Series(name, [self.constants[name]], pl.String).new_from_index(0, frame.height)
        else:
            cells = frame[own] if own == name else frame[own].alias(name)
        return self.conversions[name](cells, place) if name in self.conversions else cells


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
    """Decides the types of the selected columns, from all the parts."""

    def __init__(self, parts: Sequence[_SelectedPart], kinds: Mapping[str, Kind]) -> None:
        self._parts, self._kinds = parts, kinds
        # The forms in which each column is stored, each with the first file that has it.
        self._forms: dict[str, dict[_Form, str]] = {name: {} for name in kinds}
        for part, name in product(parts, kinds):
            self._forms[name].setdefault(part.form(name), part.place.file)

    def conversions(self, name: str) -> tuple[pl.DataType, dict[_Form, _Conversion]]:
        """A column's type, and the conversion for each of its forms that needs one."""
        kind, forms = self._kinds[name], self._forms[name]
        for form, file in forms.items():
            if is_too_deep(form.dtype):
                raise too_deep(f"{file}: column {shown(name)}")
            if form.dtype == pl.Object:
                raise MclogError(f"{file}: column {shown(name)} holds Python objects. Cast it to text.")
        if kind == "raw" and len(stored := {form.dtype for form in forms}) == 1:
            return stored.pop(), {}
        own = {form: self._conversion(name, plain_type(form.dtype), form.untyped) for form in forms}
        # Text with no value in it says nothing of the type, and must not clash with the other files'.
        if len(own) > 1 and not any(text.count() for text in self._text(name)):
            own |= {form: _Conversion(pl.Null()) for form in own if form.untyped}
        if any(is_text(conversion.dtype) for conversion in own.values()):
            own |= {form: _Conversion(pl.String()) for form in own if form.untyped}
        dtype = _shared_type(name, kind, [(own[form].dtype, file) for form, file in forms.items()])
        if kind in ("label", "id") and (dtype.is_nested() or dtype.is_temporal()):
            return dtype, dict.fromkeys(forms, _Conversion(dtype, partial(as_labels, dtype=dtype)))
        return dtype, {form: _Conversion(dtype, own[form].parse) for form in forms if form.dtype != dtype}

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
        if untyped and len(self._parsed_types(name)) == 1 and not self._is_written(name):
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
        return {form.dtype for form in self._forms[name] if form.untyped}

    def _is_written(self, name: str) -> bool:
        """Whether some of a column is still text."""
        return any(is_text(plain_type(form.dtype)) for form in self._forms[name])

    def _placed_text(self, name: str, untyped: bool = False) -> Iterator[tuple[pl.Series, Place]]:
        """A pass over the parts in which a column is or was text."""
        for part in self._parts:
            form, place = part.form(name), part.place
            if form.untyped or (not untyped and is_text(plain_type(form.dtype))):
                for frame in part.frames([name]):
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
