"""Minari's data sets. An episode of T steps has T + 1 observations, and the last has no action."""

import math
import posixpath
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from typing import Protocol

import polars as pl

from mclog.errors import MclogError
from mclog.io.files import File, named_format
from mclog.io.minari_storages import ArrowEpisodes, Episode, Hdf5Episodes, Leaf, is_episode_file
from mclog.io.parts import decoding
from mclog.io.staging import Reader
from mclog.wording import shown

_NAMES = {
    "observations": "state",
    "actions": "action",
    "rewards": "reward",
    "terminations": "terminated",
    "truncations": "truncated",
}
# Not `prob`: Gymnasium's toy environments put the transition's probability there.
_INFOS = {
    "behavior_prob": ("behavior_prob", "behaviour_prob", "action_prob", "action_probability", "propensity"),
    "behavior_logp": ("behavior_logp", "action_logp", "action_log_prob", "action_log_probs", "log_prob"),
    "target_prob": ("target_prob",),
}
_FRAME_ROWS = 8192


class _Storage(Protocol):
    name: str

    def episodes(self) -> Generator[Episode]: ...


def holds_episodes(files: list[File]) -> bool:
    """Whether these files are a data set, or any part of one."""
    if any(_is_hdf5(file) for file in files):
        return True
    first = next((file for file in files if _is_arrow(file)), None)
    return first is not None and is_episode_file(first)


def readers(files: list[File]) -> list[Reader]:
    """One for each data set. Its metadata, videos and other side files say nothing about the steps."""
    storages: list[_Storage] = [Hdf5Episodes(file) for file in files if _is_hdf5(file)]
    numbered = [(_folder_number(file), file) for file in files if _is_arrow(file)]
    if any(number < 0 for number, _ in numbered):
        storages += [ArrowEpisodes(file.name, [(n, file)]) for n, (_, file) in enumerate(numbered)]
    else:
        for _, group in groupby(numbered, lambda pair: posixpath.dirname(posixpath.dirname(pair[1].path))):
            episodes = list(group)
            first = episodes[0][1].name
            folder = posixpath.dirname(posixpath.dirname(first)) or "."
            storages.append(ArrowEpisodes(folder if episodes[1:] else first, episodes))
    tables = (file for file in files if named_format(file.name) and not _is_arrow(file))
    stray = next((file for file in tables if not file.name.endswith(".json")), None)
    if stray or not storages:
        raise MclogError(
            f"{(stray or files[0]).name} is no part of a Minari data set. Name the data set's folder, "
            "which holds data/main_data.hdf5 or data/0/part-0.parquet."
        )
    return [_Steps(storage) for storage in storages]


def _is_hdf5(file: File) -> bool:
    return file.name.lower().endswith((".hdf5", ".h5"))


def _is_arrow(file: File) -> bool:
    return named_format(file.name) in ("Parquet", "Arrow IPC")


def _folder_number(file: File) -> int:
    folder = posixpath.basename(posixpath.dirname(file.path))
    return int(folder) if re.fullmatch(r"[0-9]{1,18}", folder) else -1


class _Steps:
    form = "a Minari data set"

    def __init__(self, storage: _Storage) -> None:
        self.name, self._storage = storage.name, storage
        with decoding(self.name, self.form), closing(storage.episodes()) as episodes:
            first = next(episodes, None)
            if first is None:
                raise MclogError(
                    f"{self.name} has no groups such as episode_0, so it is not a Minari data set. "
                    "Write its steps as a Parquet table."
                )
            self._stored = _stored_names(first)
        self.columns = ["episode", "step", *self._stored]

    def frames(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        for episode in self._storage.episodes():
            leaves = {name: _leaf(episode, self._stored[name]) for name in columns if name in self._stored}
            offsets = {name: _offset(episode, self._stored[name], leaf) for name, leaf in leaves.items()}
            for start in range(0, episode.steps, _FRAME_ROWS):
                rows = min(_FRAME_ROWS, episode.steps - start)
                cells = {name: leaf.read(start + offsets[name], rows) for name, leaf in leaves.items()}
                cells["step"] = pl.Series(range(start, start + rows), dtype=pl.Int64)
                cells["episode"] = pl.Series([episode.id], dtype=pl.Int64).new_from_index(0, rows)
                yield pl.DataFrame({name: _named_fields(cells[name], name) for name in columns})


def _stored_names(episode: Episode) -> dict[str, str]:
    """mclog's name for each column, and Minari's. Observations that are images are left out."""
    usable = [key for key in _NAMES if key != "observations" or episode.leaf(key) is not None]
    stored = {_NAMES[key]: key for key in usable}
    infos = [key for key in episode.infos() if episode.leaf(f"infos/{key}") is not None]
    for name, keys in _INFOS.items():
        if found := [key for key in keys if key in infos]:
            stored[name] = f"infos/{found[0]}"
    return stored | {f"infos/{key}": f"infos/{key}" for key in infos}


def _leaf(episode: Episode, key: str) -> Leaf:
    if (leaf := episode.leaf(key)) is None:
        raise MclogError(f"{episode.place} has no {shown(key)} that can be read. Write the data set again.")
    return leaf


def _offset(episode: Episode, key: str, leaf: Leaf) -> int:
    """The row that belongs to step 0. Of T + 1 infos, the first is that of `reset`, before any action."""
    longer = key == "observations" or key.startswith("infos/") or episode.padded
    if leaf.rows != episode.steps and not (longer and leaf.rows == episode.steps + 1):
        raise MclogError(
            f"{episode.place} has {episode.steps:,} rewards but {leaf.rows:,} of {shown(key)}. "
            "Write the data set again."
        )
    if not key.startswith("infos/") or leaf.rows == episode.steps:
        return 0
    # Whoever builds episodes by hand may put the filler at the end.
    return 0 if _is_blank(leaf, episode.steps) and not _is_blank(leaf, 0) else 1


def _is_blank(leaf: Leaf, row: int) -> bool:
    value = leaf.read(row, 1)[0]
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
