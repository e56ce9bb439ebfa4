"""What every kind of table hands over: runs of rows that can be decoded on their own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

import polars as pl

from mclog.errors import MclogError
from mclog.wording import shown

# What a column is read as. A "label" is a state or an action, and "raw" leaves the stored type alone.
# A "kept" column is only copied: it is typed as a label is, its text is not coded, and a file may lack it.
Kind = Literal["label", "id", "number", "flag", "time", "kept", "raw"]
PART_ROWS = 250_000
# Row groups of 2¹⁸ rows are common, and cutting one at PART_ROWS would leave a sliver.
FRAME_ROWS = 262_144
MAX_COLUMNS = 100_000


class Part(Protocol):
    """Consecutive rows. A part is picklable, cheap to hold and safe to read from any thread."""

    @property
    def rows(self) -> int: ...

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """The rows in order, at most FRAME_ROWS at a time, with these columns or else all."""


@dataclass(frozen=True)
class FramePart:
    frame: pl.DataFrame

    @property
    def rows(self) -> int:
        return self.frame.height

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        yield self.frame if columns is None else pl.DataFrame({name: self.frame[name] for name in columns})


@dataclass(frozen=True)
class StoredPiece:
    """A part as it is stored. `untyped` names its columns that were parsed from a text format."""

    part: Part
    schema: Mapping[str, pl.DataType]
    untyped: frozenset[str] = frozenset()


class Reader(Protocol):
    """A file or query that can only be gone through from its start. `form` names its format in messages."""

    name: str
    form: str
    columns: list[str]

    def frames(self, kinds: Mapping[str, Kind]) -> Iterator[pl.DataFrame]:
        """One pass over these columns, in frames of bounded size."""


class Table(Protocol):
    """One file or frame. `columns` may repeat a name, but `pieces` is never asked for such a column."""

    name: str
    columns: list[str]

    def pieces(self, kinds: Mapping[str, Kind]) -> list[StoredPiece]: ...


@contextmanager
def decoding(name: str, form: str = "a table") -> Iterator[None]:
    """Turn whatever a decoder makes of damaged bytes into an error that names the file."""
    try:
        yield
    except MclogError:
        raise
    except PermissionError as error:
        raise MclogError(f"{name}: permission to read it is denied.") from error
    except MemoryError as error:
        raise MclogError(f"{name}: memory ran out while reading it. Allow mclog more.") from error
    except (Exception, pl.exceptions.PanicException) as error:
        cause = shown((str(error).strip() or type(error).__name__).splitlines()[0].rstrip("."), 200)
        raise MclogError(
            f"{name} cannot be read as {form} ({cause}). If it is damaged or cut off, write or copy it again."
        ) from error


def too_wide(name: str) -> MclogError:
    return MclogError(
        f"{name} has more columns than the limit of {MAX_COLUMNS:,}. Keep those that are needed."
    )


def regrouped(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """The same rows in frames of up to FRAME_ROWS: long ones are sliced, short ones of one schema joined."""
    held: list[pl.DataFrame] = []
    rows = size = 0
    for frame in frames:
        for piece in frame.iter_slices(PART_ROWS) if frame.height > FRAME_ROWS else [frame]:
            if piece.is_empty():
                continue
            if held and (rows + piece.height > FRAME_ROWS or size > 32e6 or piece.schema != held[0].schema):
                yield pl.concat(held, rechunk=len(held) > 1)
                held, rows, size = [], 0, 0
            held.append(piece)
            rows += piece.height
            size += int(piece.estimated_size())
    if held:
        yield pl.concat(held, rechunk=len(held) > 1)
