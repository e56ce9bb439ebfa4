"""Named arrays with one entry a step, in HDF5 or numpy's .npz, as D4RL keeps them."""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from statistics import mode
from typing import Any

import numpy as np
import polars as pl
from numpy.lib import format as npy

from mclog.errors import MclogError, import_extra
from mclog.io.files import File
from mclog.io.parts import PART_ROWS, Kind, decoding
from mclog.wording import shown

# An observation of more numbers than this is an image, which no table of states could use.
MAX_OBSERVATION_SIZE = 1024
_FRAME_CELLS = 16 * PART_ROWS


@contextmanager
def open_hdf5(file: File) -> Iterator[Any]:
    h5py = import_extra("h5py", "hdf5")
    with file.open() as handle, h5py.File(file.path if file.is_local else handle, "r") as root:
        yield root


def is_column(shape: tuple[int, ...] | None) -> bool:
    """Whether an array has rows, and each of them is something smaller than an image."""
    return bool(shape and 0 < prod(shape[1:]) <= MAX_OBSERVATION_SIZE)


def as_series(values: Any) -> pl.Series:
    """An array's rows as cells: numbers, text, or flat lists of them."""
    if values.dtype.kind in "SO":  # HDF5's text
        values = np.char.decode(values.astype("S"), "utf-8")
    cells = pl.Series(values.astype(values.dtype.newbyteorder("="), copy=False).ravel())
    return cells if values.ndim == 1 else cells.reshape((len(values), prod(values.shape[1:])))


def unwrapped(cells: pl.Series) -> pl.Series:
    """Numbers saved as a matrix of one column are still one number a step."""
    return cells.arr.first() if isinstance(cells.dtype, pl.Array) and cells.dtype.shape == (1,) else cells


@dataclass(frozen=True)
class _StoredArray:
    """`runs(rows)` goes through the array, so many rows at a time."""

    shape: tuple[int, ...]
    runs: Callable[[int], Iterator[Any]]


class FlatArrays:
    """Each array is a column under its own name, such as `rewards` or `infos/action_log_probs`."""

    def __init__(self, file: File, form: str) -> None:
        self.name, self.form, self._file = file.name, form, file
        self._open = _hdf5_arrays if form == "HDF5" else _npz_arrays
        with decoding(self.name, form), self._open(file) as arrays:
            self._shapes = {
                name: array.shape
                for name, array in arrays.items()
                if is_column(array.shape) and not name.startswith("metadata/")
            }
        self.columns = list(self._shapes)

    def frames(self, kinds: Mapping[str, Kind]) -> Iterator[pl.DataFrame]:
        steps = mode(shape[0] for shape in self._shapes.values())
        for name in kinds:
            if self._shapes[name][0] != steps:
                raise MclogError(
                    f"{self.name}: {shown(name)} has {self._shapes[name][0]:,} entries, but other arrays "
                    f"have {steps:,}. Save one entry for each step."
                )
        rows = min(PART_ROWS, _FRAME_CELLS // sum(prod(self._shapes[name][1:]) for name in kinds) + 1)
        with self._open(self._file) as arrays:
            for runs in zip(*(arrays[name].runs(rows) for name in kinds), strict=True):
                yield pl.DataFrame(
                    {name: unwrapped(as_series(run)) for name, run in zip(kinds, runs, strict=True)}
                )


def _slices(array: Any, rows: int) -> Iterator[Any]:
    return (array[start : start + rows] for start in range(0, len(array), rows))


@contextmanager
def _hdf5_arrays(file: File) -> Iterator[dict[str, _StoredArray]]:
    arrays = {}

    def note(name: str, node: Any) -> None:
        if hasattr(node, "shape"):
            arrays[name] = _StoredArray(node.shape, lambda rows: _slices(node, rows))

    with open_hdf5(file) as root:
        root.visititems(note)
        yield arrays


@contextmanager
def _npz_arrays(file: File) -> Iterator[dict[str, _StoredArray]]:
    with file.open() as handle, zipfile.ZipFile(handle) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        yield {
            name[:-4]: _npy_array(archive.open(name), f"{file.name}: {shown(name[:-4])}") for name in names
        }


def _npy_array(stream: Any, place: str) -> _StoredArray:
    """`numpy.load` would read the array whole."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(stream)

    def runs(rows: int) -> Iterator[Any]:
        if dtype.hasobject:
            raise MclogError(
                f"{place} holds Python objects, saved as a pickle, which could run code. "
                "Save it as an array of numbers or text."
            )
        if by_column:
            yield from _slices(np.frombuffer(stream.read(), dtype).reshape(shape, order="F"), rows)
            return
        for start in range(0, shape[0], rows):
            run = (min(rows, shape[0] - start), *shape[1:])
            yield np.frombuffer(stream.read(prod(run) * dtype.itemsize), dtype).reshape(run)

    return _StoredArray(shape, runs)
