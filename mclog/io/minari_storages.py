"""Minari's storages behind one interface: an HDF5 file, or a Parquet or Arrow file for each episode."""

import posixpath
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Protocol

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileType, LocalFileSystem

from mclog.errors import MclogError, import_extra
from mclog.io.dtypes import MAX_DEPTH, from_arrow, too_deep
from mclog.io.files import File, named_format
from mclog.io.parts import decoding

# An observation of more numbers than this is an image, which no table of states could use.
MAX_OBSERVATION_SIZE = 1024
_SCALARS = ("rewards", "terminations", "truncations")
_COLUMNS = {"observations", "actions", *_SCALARS}
_FORM = "a Minari episode"


@dataclass(frozen=True)
class Leaf:
    """One of an episode's arrays. `read(start, rows)` gives a run of it."""

    rows: int
    read: Callable[[int, int], pl.Series]


class Episode(Protocol):
    id: int
    steps: int
    place: str
    padded: bool  # whether every array is filled up to the length of the observations

    def infos(self) -> list[str]: ...

    def leaf(self, key: str) -> Leaf | None:
        """`rewards`, `infos/action_prob` and so on. None for what is absent, or an image."""


class Hdf5Episodes:
    def __init__(self, file: File) -> None:
        self.name, self._file = file.name, file

    def episodes(self) -> Generator[Episode]:
        h5py = import_extra("h5py", "hdf5")
        local = isinstance(self._file.system, LocalFileSystem)
        with self._file.open() as handle, h5py.File(self._file.path if local else handle, "r") as groups:
            numbers = [int(key[8:]) for key in groups if re.fullmatch(r"episode_[0-9]{1,18}", key)]
            for number in sorted(numbers):
                yield _Group(groups[f"episode_{number}"], number, f"{self.name}: episode {number}")


class _Group:
    padded = False

    def __init__(self, group: Any, number: int, place: str) -> None:
        self._group, self.id, self.place = group, number, place
        self.steps = len(group["rewards"])

    def infos(self) -> list[str]:
        infos = self._group.get("infos")
        return list(infos) if hasattr(infos, "keys") else []

    def leaf(self, key: str) -> Leaf | None:
        return self._leaf(self._group.get(key), 0)

    def _leaf(self, node: Any, depth: int) -> Leaf | None:
        if depth > MAX_DEPTH:
            raise too_deep(self.place)
        if hasattr(node, "keys"):
            fields = {key: leaf for key in node if (leaf := self._leaf(node[key], depth + 1))}
            lengths = {leaf.rows for leaf in fields.values()}
            whole = len(fields) == len(node) and len(lengths) == 1
            return Leaf(lengths.pop(), partial(_read_fields, fields)) if whole else None
        if node is None or not (shape := node.shape) or not 0 < prod(shape[1:]) <= MAX_OBSERVATION_SIZE:
            return None
        if node.dtype.kind in "biuf":
            return Leaf(shape[0], partial(_read_numbers, node))
        if len(shape) == 1 and import_extra("h5py", "hdf5").check_string_dtype(node.dtype):
            return Leaf(
                shape[0], lambda start, rows: pl.Series(list(node.asstr("utf-8")[start : start + rows]))
            )
        return None


def _read_fields(fields: dict[str, Leaf], start: int, rows: int) -> pl.Series:
    return pl.DataFrame({key: leaf.read(start, rows) for key, leaf in fields.items()}).to_struct()


def _read_numbers(dataset: Any, start: int, rows: int) -> pl.Series:
    values = dataset[start : start + rows]
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    # Rewards and flags saved as a column of a matrix are still one number a step.
    single = values.ndim == 1 or posixpath.basename(dataset.name) in _SCALARS
    return pl.Series(values.reshape(rows) if single else values.reshape(rows, -1))


class ArrowEpisodes:
    def __init__(self, name: str, files: Sequence[tuple[int, File]]) -> None:
        self.name, self._files = name, files

    def episodes(self) -> Generator[Episode]:
        for number, file in self._files:
            yield _PaddedFile(file, number)


class _PaddedFile:
    padded = True

    def __init__(self, file: File, number: int) -> None:
        self.id, self.place = number, file.name
        self._columns = _read_episode(file)
        if missing := _COLUMNS - {"observations", *self._columns.columns}:
            raise MclogError(f"{file.name} has no column {min(missing)}, so it is not {_FORM}.")
        self.steps = self._columns.height - 1
        if self.steps < 0 or any(self._columns[key][-1] for key in _SCALARS):
            raise MclogError(
                f"{file.name} does not end with Minari's row for the last observation, which has no reward "
                "and no end flag. Its rows are cut off or out of order: write the data set again."
            )

    def infos(self) -> list[str]:
        dtype = self._columns.schema.get("infos")
        return [field.name for field in dtype.fields] if isinstance(dtype, pl.Struct) else []

    def leaf(self, key: str) -> Leaf | None:
        column, _, field = key.partition("/")
        if column not in self._columns.columns or (field and field not in self.infos()):
            return None
        cells = self._columns[column].struct.field(field) if field else self._columns[column]
        return Leaf(len(cells), cells.slice)


def _read_episode(file: File, names: Sequence[str] | None = None) -> pl.DataFrame:
    with decoding(file.name, _FORM), file.open() as handle:
        schema, read = _opened(file, handle)
        table = read(names or [f.name for f in schema if f.name == "infos" or not _is_image(f.type)])
        table.validate(full=True)
        return from_arrow(table)


def _opened(file: File, handle: pa.NativeFile) -> tuple[pa.Schema, Callable[[Sequence[str]], pa.Table]]:
    """A file's schema, and a function that reads some of its columns."""
    if named_format(file.name) == "Parquet":
        reader = pq.ParquetFile(handle, pre_buffer=False)
        return reader.schema_arrow, lambda names: reader.read(names, use_threads=False)
    schema = pa.ipc.open_file(handle).schema

    def read(names: Sequence[str]) -> pa.Table:
        options = pa.ipc.IpcReadOptions(included_fields=[schema.names.index(name) for name in names])
        return pa.ipc.open_file(handle, options=options).read_all()

    return schema, read


def _is_image(dtype: pa.DataType) -> bool:
    if pa.types.is_struct(dtype):
        return any(_is_image(field.type) for field in dtype)
    large = pa.types.is_fixed_size_list(dtype) and dtype.list_size > MAX_OBSERVATION_SIZE
    return large or pa.types.is_binary(dtype)


def is_episode_file(file: File) -> bool:
    """Minari's columns, and either its metadata beside the file or its one padded row after the end."""
    with decoding(file.name), file.open() as handle:
        if set(_opened(file, handle)[0].names) - {"infos"} != _COLUMNS:
            return False
        beside = file.system.get_file_info(posixpath.join(posixpath.dirname(file.path), "metadata.json"))
        if beside.type == FileType.File and posixpath.basename(posixpath.dirname(file.path)).isdigit():
            return True
        ends = _read_episode(file, ["terminations", "truncations"]).cast(pl.Boolean).max_horizontal()
        return ends.arg_true().to_list() == [len(ends) - 2]
