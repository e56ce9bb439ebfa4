"""Decides, over all of a column in all files, which type it gets and how each stored piece becomes that."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import polars as pl

from mclog.errors import MclogError
from mclog.io import spelling
from mclog.io.dtypes import MAX_DEPTH, common_type, conformed, depth, is_text, plain, plain_type, too_deep
from mclog.io.parts import Kind, Piece, decoding
from mclog.io.spelling import Place
from mclog.io.times import read_times, time_spelling
from mclog.wording import shown

Parser = Callable[[pl.Series, Place], pl.Series]
Placed = tuple[Piece, Place]


@dataclass(frozen=True)
class Reading:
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


class Survey:
    """The selected columns of all pieces."""

    def __init__(self, pieces: Sequence[Placed], kinds: Mapping[str, Kind]) -> None:
        self._pieces, self._kinds = pieces, kinds

    def readings(self, name: str) -> tuple[pl.DataType, list[Reading | None]]:
        """A column's type, and its reading in each piece: None where it is stored as that type."""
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
        own = {form: self._reading(name, plain_type(form[0]), form[1]) for form in files}
        if kind == "raw" and len({stored for stored, _ in files}) == 1:
            return forms[0][0], [None] * len(forms)
        # Text with no value in it says nothing of the type, and must not clash with the other files'.
        if len(own) > 1 and not any(text.count() for text in self._text(name)):
            own |= {form: Reading(pl.Null()) for form in own if form[1]}
        if any(is_text(reading.dtype) for reading in own.values()):
            own |= {form: Reading(pl.String()) for form in own if form[1]}
        dtype = _shared_type(name, kind, [(own[form].dtype, file) for form, file in files.items()])
        final = {
            form: None if form[0] == dtype else Reading(dtype, reading.parse) for form, reading in own.items()
        }
        return dtype, [final[form] for form in forms]

    def _reading(self, name: str, stored: pl.DataType, untyped: bool) -> Reading:
        kind = self._kinds[name]
        if kind == "flag":
            return Reading(pl.Boolean(), spelling.as_flags)
        if kind == "number" and stored != pl.Null:
            if is_text(stored):
                return self._numbers(name)
            nested = isinstance(stored, pl.List | pl.Array)
            return Reading(pl.List(pl.Float64) if nested else pl.Float64(), spelling.as_numbers)
        if kind == "time" and is_text(stored):
            return self._times(name)
        if kind in ("label", "id", "kept") and untyped:
            column = partial(self._text, name, untyped=True)
            dtype = spelling.label_type(column, floats=kind != "id", comma=self._marks_beside == {","})
            return Reading(dtype, partial(spelling.read_labels, dtype=dtype))
        return Reading(pl.String() if kind in ("id", "kept") and is_text(stored) else stored)

    def _numbers(self, name: str) -> Reading:
        if spelling.holds_lists(self._text(name)):
            return Reading(pl.List(pl.Float64), spelling.read_lists)
        mark = spelling.decimal_mark(self._marks.get(name, set()), self._marks_beside)
        return Reading(pl.Float64(), partial(spelling.read_numbers, mark=mark))

    def _times(self, name: str) -> Reading:
        dtype = spelling.label_type(partial(self._counts, name), floats=False)
        if dtype == pl.Int64:
            return Reading(dtype, _read_counts)
        # The first value says whether these are numbers, so that a stray cell is blamed and not the rest.
        first = next((text.drop_nulls().head(1) for text in self._counts(name) if text.count()), None)
        if first is None or first.str.contains(r"^[-+−]?(\d*[.,]?\d*|[\d,]+\.\d+)([eE][+-]?\d+)?$")[0]:
            return self._numbers(name)
        dtype, order = time_spelling(self._placed_text(name))
        return Reading(dtype, partial(read_times, dtype=dtype, order=order))

    @cached_property
    def _marks(self) -> dict[str, set[str]]:
        """The decimal marks that each column of numbers proves. With no comma, none is in doubt."""
        names = [
            name
            for name, kind in self._kinds.items()
            if kind in ("number", "time") and not spelling.holds_lists(self._text(name))
        ]
        if not any(text.str.contains(r",|\.\d{3}\.").any() for name in names for text in self._text(name)):
            return {}
        return {name: spelling.decimal_marks(self._text(name)) for name in names}

    @property
    def _marks_beside(self) -> set[str]:
        return set().union(*self._marks.values())

    def _placed_text(self, name: str, untyped: bool = False) -> Iterator[tuple[pl.Series, Place]]:
        """A pass over the pieces in which a column is text."""
        for piece, place in self._pieces:
            if name in piece.untyped or (not untyped and is_text(plain_type(piece.schema[name]))):
                offset = place.offset
                with decoding(place.file):
                    for frame in piece.part.frames([name]):
                        yield plain(frame[name]).cast(pl.String), Place(place.file, offset)
                        offset += frame.height

    def _text(self, name: str, untyped: bool = False) -> Iterator[pl.Series]:
        return (text for text, _ in self._placed_text(name, untyped))

    def _counts(self, name: str) -> Iterator[pl.Series]:
        return map(_unpadded, self._text(name))


def _unpadded(cells: pl.Series) -> pl.Series:
    """In a counter, unlike a label, 007 is 7."""
    integers = cells.cast(pl.Int64, strict=False)
    if integers.null_count() == cells.null_count():
        return integers.cast(pl.String)
    return spelling.without_missing(cells).str.replace(r"^\+?0*(\d+(\.0+)?)$", "${1}")


def _read_counts(cells: pl.Series, place: Place) -> pl.Series:
    return spelling.read_labels(_unpadded(cells.cast(pl.String)), place, pl.Int64())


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
