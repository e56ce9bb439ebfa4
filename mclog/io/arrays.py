"""Named arrays with one entry a step, in HDF5 or numpy's .npz, as D4RL keeps them."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from math import prod
from statistics import mode
from typing import Any

import numpy as np
import polars as pl
from numpy.lib import format as npy

from mclog.errors import MclogError, import_extra
from mclog.io.files import File
from mclog.io.parts import PART_ROWS
from mclog.io.tables import Kind, Table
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


class FlatArrays(Table):
    """Each array is a column under its own name, such as `rewards` or `infos/action_log_probs`."""

    def __init__(self, file: File, form: str) -> None:
        self.name, self.form, self._file = file.name, form, file
        self._open = _hdf5_arrays if form == "HDF5" else _npz_arrays
        with self._open(file) as arrays:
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
            for start in range(0, steps, rows):
                yield pl.DataFrame({n: unwrapped(as_series(arrays[n][start : start + rows])) for n in kinds})


@contextmanager
def _hdf5_arrays(file: File) -> Iterator[dict[str, Any]]:
    nodes: dict[str, Any] = {}
    with open_hdf5(file) as root:
        root.visititems(nodes.__setitem__)
        yield {name: node for name, node in nodes.items() if hasattr(node, "shape")}


@contextmanager
def _npz_arrays(file: File) -> Iterator[dict[str, Any]]:
    with file.open() as handle, zipfile.ZipFile(handle) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        yield {name: _NpyArray(archive.open(f"{name}.npy"), f"{file.name}: {shown(name)}") for name in names}


class _NpyArray:
    """An array whose rows are sliced in order, from the first. `numpy.load` would read it whole."""

    def __init__(self, stream: Any, place: str) -> None:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._by_column, self._dtype = read_header(stream)
        self._stream, self._place = stream, place

    def __getitem__(self, rows: slice) -> Any:
        if self._dtype.hasobject:
            raise MclogError(
                f"{self._place} holds Python objects, saved as a pickle, which could run code. "
                "Save it as an array of numbers or text."
            )
        if self._by_column:
            return self._whole[rows]
        run = (len(range(self.shape[0])[rows]), *self.shape[1:])
        return np.frombuffer(self._stream.read(prod(run) * self._dtype.itemsize), self._dtype).reshape(run)

    @cached_property
    def _whole(self) -> Any:
        return np.frombuffer(self._stream.read(), self._dtype).reshape(self.shape, order="F")
