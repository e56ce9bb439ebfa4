"""Minari's data sets: one HDF5 file with a group for each episode, or a Parquet or Arrow file for each.

An episode of T steps has T + 1 observations, and the last has no action.
"""

import math
import posixpath
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileType

from mclog.errors import MclogError
from mclog.io.arrays import MAX_OBSERVATION_SIZE, as_series, is_column, open_hdf5, unwrapped
from mclog.io.dtypes import MAX_DEPTH, from_arrow
from mclog.io.files import File, named_format
from mclog.io.tables import Kind, Table, decoding
from mclog.wording import shown

_NAMES = {
    "observations": "state",
    "actions": "action",
    "rewards": "reward",
    "terminations": "terminated",
    "truncations": "truncated",
}
_OUTCOMES = ("rewards", "terminations", "truncations")
# Not `prob`: Gymnasium's toy environments put the transition's probability there.
_INFOS = {
    "behavior_prob": ("behavior_prob", "behaviour_prob", "action_prob", "action_probability", "propensity"),
    "behavior_logp": ("behavior_logp", "action_logp", "action_log_prob", "action_log_probs", "log_prob"),
    "target_prob": ("target_prob",),
}
_FORM = "a Minari data set"


@dataclass(frozen=True)
class _StoredEpisode:
    """`read` gives `rewards`, `infos/action_prob` and so on, or None for what is absent or an image."""

    id: int
    place: str
    steps: int
    infos: list[str]
    read: Callable[[str], pl.Series | None]


def recognises(files: list[File]) -> bool:
    """Whether these files are a data set, or any part of one."""
    first = next((file for file in files if _is_hdf5(file) or _is_arrow(file)), None)
    if first is None:
        return False
    if first.name.endswith("main_data.hdf5"):
        return True
    with decoding(first.name):
        if _is_hdf5(first):
            with open_hdf5(first) as root:
                return bool(_episode_numbers(root))
        # Minari's columns, and either its metadata beside the file or its one padded row after the end.
        if set(_read_arrow(first, lambda _: False)[0]) - {"infos"} != set(_NAMES):
            return False
        beside = first.system.get_file_info(posixpath.join(posixpath.dirname(first.path), "metadata.json"))
        if beside.type == FileType.File and _folder_number(first) >= 0:
            return True
        ends = _read_arrow(first, lambda field: field.name in _OUTCOMES[1:])[1].cast(pl.Boolean)
        return ends.max_horizontal().arg_true().to_list() == [len(ends) - 2]


def tables(files: list[File]) -> list[Table]:
    """One for each data set. Its metadata, videos and other side files say nothing about the steps."""
    sets = [(file.name, partial(_hdf5_episodes, file)) for file in files if _is_hdf5(file)]
    numbered = [(_folder_number(file), file) for file in files if _is_arrow(file)]
    if any(number < 0 for number, _ in numbered):
        sets += [(file.name, partial(_arrow_episodes, [(n, file)])) for n, (_, file) in enumerate(numbered)]
    else:
        for folder, group in groupby(
            numbered, lambda pair: posixpath.dirname(posixpath.dirname(pair[1].name))
        ):
            episodes = list(group)
            name = (folder or ".") if episodes[1:] else episodes[0][1].name
            sets.append((name, partial(_arrow_episodes, episodes)))
    tables = (file for file in files if named_format(file.name) and not (_is_arrow(file) or _is_hdf5(file)))
    stray = next((file for file in tables if not file.name.endswith(".json")), None)
    if stray or not sets:
        raise MclogError(
            f"{(stray or files[0]).name} is no part of {_FORM}. Name the data set's folder, "
            "which holds data/main_data.hdf5 or data/0/part-0.parquet."
        )
    return [_DataSet(name, episodes) for name, episodes in sets]


def _is_hdf5(file: File) -> bool:
    return named_format(file.name) == "HDF5"


def _is_arrow(file: File) -> bool:
    return named_format(file.name) in ("Parquet", "Arrow IPC")


def _folder_number(file: File) -> int:
    folder = posixpath.basename(posixpath.dirname(file.path))
    return int(folder) if re.fullmatch(r"[0-9]{1,18}", folder) else -1


class _DataSet(Table):
    form = _FORM

    def __init__(self, name: str, episodes: Callable[[], Generator[_StoredEpisode]]) -> None:
        self.name, self._episodes = name, episodes
        with decoding(name, _FORM), closing(episodes()) as stored:
            if (first := next(stored, None)) is None:
                raise MclogError(f"{name} has no groups such as episode_0, so it is not {_FORM}.")
            infos = [f"infos/{key}" for key in first.infos if first.read(f"infos/{key}") is not None]
            has_states = first.read("observations") is not None
        self._keys = {name: key for key, name in _NAMES.items() if name != "state" or has_states}
        for role, keys in _INFOS.items():
            if found := [f"infos/{key}" for key in keys if f"infos/{key}" in infos]:
                self._keys[role] = found[0]
        self._keys |= {key: key for key in infos}
        self.columns = ["episode", "step", *self._keys]

    def frames(self, kinds: Mapping[str, Kind]) -> Iterator[pl.DataFrame]:
        for episode in self._episodes():
            cells = {name: _steps(episode, self._keys[name]) for name in kinds if name in self._keys}
            cells["step"] = pl.Series(range(episode.steps), dtype=pl.Int64)
            cells["episode"] = pl.Series([episode.id], dtype=pl.Int64).new_from_index(0, episode.steps)
            yield pl.DataFrame({name: _named_fields(cells[name], name) for name in kinds})


def _steps(episode: _StoredEpisode, key: str) -> pl.Series:
    """One value for each step. Of T + 1 infos, the first is that of `reset`, before any action."""
    if (cells := episode.read(key)) is None:
        raise MclogError(f"{episode.place} has no {shown(key)} that can be read. Write the data set again.")
    is_info, extra = key.startswith("infos/"), len(cells) - episode.steps
    if extra and not (extra == 1 and (is_info or key == "observations")):
        raise MclogError(
            f"{episode.place} has {episode.steps:,} rewards but {len(cells):,} of {shown(key)}. "
            "Write the data set again."
        )
    if is_info or key in _OUTCOMES:
        cells = unwrapped(cells)
    # Whoever builds episodes by hand may put the filler at the end.
    from_reset = is_info and extra and (_is_blank(cells[0]) or not _is_blank(cells[-1]))
    return cells.slice(1 if from_reset else 0, episode.steps)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _named_fields(cells: pl.Series, name: str) -> pl.Series:
    """A tuple's items, `_index_0` in one storage and `0` in the other, become `state_0` in both."""
    if not isinstance(cells.dtype, pl.Struct):
        return cells
    fields = cells.struct.unnest().get_columns()
    places = [field.name.removeprefix("_index_") for field in fields]
    if set(places) == set(map(str, range(len(fields)))):
        fields = [fields[places.index(str(n))].alias(f"{name}_{n}") for n in range(len(fields))]
    return pl.DataFrame([_named_fields(field, field.name) for field in fields]).to_struct(cells.name)


def _episode_numbers(root: Any) -> list[int]:
    return sorted(int(key[8:]) for key in root if re.fullmatch(r"episode_[0-9]{1,18}", key))


def _hdf5_episodes(file: File) -> Generator[_StoredEpisode]:
    with open_hdf5(file) as root:
        for number in _episode_numbers(root):
            group = root[f"episode_{number}"]
            infos = list(group["infos"]) if hasattr(group.get("infos"), "keys") else []
            place = f"{file.name}: episode {number}"
            yield _StoredEpisode(number, place, len(group["rewards"]), infos, partial(_read_hdf5, group))


def _read_hdf5(group: Any, key: str, depth: int = 0) -> pl.Series | None:
    node = group.get(key)
    if node is None or depth > MAX_DEPTH:
        return None
    if hasattr(node, "keys"):
        fields = {name: cells for name in node if (cells := _read_hdf5(node, name, depth + 1)) is not None}
        whole = len(fields) == len(node) and len(set(map(len, fields.values()))) == 1
        return pl.DataFrame(fields).to_struct() if whole else None
    is_text = node.dtype.kind == "S" or (node.dtype.metadata or {}).get("vlen") in (str, bytes)
    return as_series(node[:]) if is_column(node.shape) and (is_text or node.dtype.kind in "biuf") else None


def _arrow_episodes(files: Sequence[tuple[int, File]]) -> Generator[_StoredEpisode]:
    for number, file in files:
        _, rows = _read_arrow(file, lambda field: field.name == "infos" or not _is_image(field.type))
        if missing := {"actions", *_OUTCOMES} - set(rows.columns):
            raise MclogError(f"{file.name} has no column {min(missing)}, so it is not a Minari episode.")
        if rows.is_empty() or any(rows[key][-1] for key in _OUTCOMES):
            raise MclogError(
                f"{file.name} does not end with Minari's row for the last observation, which has no reward "
                "and no end flag. Its rows are cut off or out of order: write the data set again."
            )
        infos = rows["infos"].struct.unnest() if rows.schema.get("infos") == pl.Struct else pl.DataFrame()
        arrays = {cells.name: cells if cells.name == "observations" else cells[:-1] for cells in rows}
        arrays |= {f"infos/{cells.name}": cells for cells in infos}
        yield _StoredEpisode(number, file.name, len(rows) - 1, infos.columns, arrays.get)


def _read_arrow(file: File, wanted: Callable[[pa.Field], bool]) -> tuple[list[str], pl.DataFrame]:
    """The names of all of an episode's columns, and the wanted ones."""
    with decoding(file.name, "a Minari episode"), file.open() as handle:
        parquet = named_format(file.name) == "Parquet" and pq.ParquetFile(handle, pre_buffer=False)
        schema = parquet.schema_arrow if parquet else pa.ipc.open_file(handle).schema
        places = [place for place, field in enumerate(schema) if wanted(field)]
        if not places:
            return schema.names, pl.DataFrame()
        if parquet:
            table = parquet.read([schema.names[place] for place in places], use_threads=False)
        else:
            table = pa.ipc.open_file(handle, options=pa.ipc.IpcReadOptions(included_fields=places)).read_all()
        table.validate(full=True)
        return schema.names, from_arrow(table, file.name)


def _is_image(dtype: pa.DataType) -> bool:
    if pa.types.is_struct(dtype):
        return any(_is_image(field.type) for field in dtype)
    large = pa.types.is_fixed_size_list(dtype) and dtype.list_size > MAX_OBSERVATION_SIZE
    return large or pa.types.is_binary(dtype)
