"""What the reader of any format provides."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import polars as pl

from mclog.errors import MclogError
from mclog.io.parts import StoredPart
from mclog.io.spill import Spill
from mclog.wording import shown

# What a column is read as. A "label" is a state or an action, and "raw" leaves the stored type alone.
# A "kept" column is only copied: it is typed as a label is, its text is not coded, and a file may lack it.
Kind = Literal["label", "id", "number", "flag", "time", "kept", "raw"]
MAX_COLUMNS = 100_000


class Table:
    """One file or frame. A subclass gives `frames`, or `parts` if it can be read in place, in any order."""

    name: str
    columns: list[str]  # a name may be there twice, but such a column is never asked for
    form = "a table"  # the format, as messages name it
    untyped = False  # whether the format is text, in which a type is only what a parser made of some cells
    # The columns that it declares categorical, as a model that was fitted on it expects them.
    categories: Mapping[str, pl.DataType] = {}
    partition: Mapping[str, str | None] = {}  # further columns, from folders named key=value
    joined: Sequence[tuple[str, int]] = ()  # each file's name and rows, where several are read as one table
    _staged: Sequence[tuple[Mapping[str, Kind], Sequence[StoredPart]]] = ()

    def frames(self, kinds: Mapping[str, Kind]) -> Iterator[pl.DataFrame]:
        """One pass over these columns, in frames of bounded size."""
        raise NotImplementedError

    def parts(self, kinds: Mapping[str, Kind], spill: Spill) -> Sequence[StoredPart]:
        """The rows, with at least these columns. They are decoded once, into the spill."""
        for earlier, parts in self._staged:
            if kinds.items() <= earlier.items():
                return parts
        parts = spill.stage(self.frames(kinds))
        self._staged = [*self._staged, (kinds, parts)]
        return parts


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
