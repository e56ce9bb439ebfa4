"""Frames put aside for later: in memory while they are few, then on disk."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import polars as pl

from mclog.errors import MclogError
from mclog.io.dtypes import conformed
from mclog.io.parts import FRAME_ROWS, PART_ROWS, FramePart, StoredPart

# The first finalizer fixes when all run at exit. Made now, it keeps temporary folders until the program's own
# `atexit` handlers, which may close a log, are done.
weakref.finalize(tempfile, lambda: None)


class Spill:
    """Holds frames in memory up to `budget` bytes, and the rest in a temporary folder until it is closed."""

    def __init__(self, budget: int = 200_000_000) -> None:
        self._room = budget
        self._lock = threading.Lock()
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._closed = False

    def put(self, frame: pl.DataFrame) -> StoredPart:
        """Keep a frame. Any thread may call this."""
        # polars leaves the 16 bytes that point to each text out of its estimate.
        size = int(frame.estimated_size()) + 16 * frame.height * frame.dtypes.count(pl.String())
        with self._lock:
            if size <= self._room:
                self._room -= size
                return FramePart(frame)
        # Narrow integers save about as much room as compression would, in a tenth of the time.
        narrow = [c.shrink_dtype() if isinstance(c.dtype, pl.Int64) else c for c in frame]
        with _temporary_space(), self._own_file() as file:
            start = file.tell()
            pl.DataFrame(narrow).write_ipc_stream(file)
            size = file.seek(0, os.SEEK_END) - start
        return _SpilledPart(Path(file.name), start, size, frame.height, frame.schema)

    def _own_file(self) -> BinaryIO:
        """Each thread appends to a file of its own."""
        with self._lock:
            if self._closed:  # a task may outlive Ctrl-C, and nobody would remove its folder
                raise ValueError("the spill is closed")
            self._folder = self._folder or tempfile.TemporaryDirectory(
                prefix="mclog-", ignore_cleanup_errors=True
            )
            return Path(self._folder.name, f"frames-{threading.get_ident()}").open("ab")

    def stage(self, frames: Iterable[pl.DataFrame]) -> list[StoredPart]:
        """Keep all of a stream of frames."""
        return list(map(self.put, _regrouped(frames)))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._folder is not None:
                self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _regrouped(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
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


@dataclass(frozen=True)
class _SpilledPart:
    path: Path
    start: int
    size: int
    rows: int
    schema: pl.Schema

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        with _temporary_space(), self.path.open("rb") as file:
            file.seek(self.start)
            packed = file.read(self.size)
        places = sorted(map(list(self.schema).index, columns)) if columns else None
        stored = pl.read_ipc_stream(packed, columns=places)
        yield pl.DataFrame([conformed(stored.get_column(n), self.schema[n]) for n in columns or self.schema])

    def __reduce__(self) -> tuple[type[FramePart], tuple[pl.DataFrame]]:
        # Another machine cannot see this one's temporary folder.
        return FramePart, (next(self.frames()),)


@contextmanager
def _temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MclogError(
            f"cannot keep temporary files in {tempfile.gettempdir()} ({error}). "
            "Free some space there, or set TMPDIR to a folder with more."
        ) from error
