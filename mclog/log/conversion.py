"""A log written again: one row a decision, in episode order, under the default names."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Self

import numpy as np
import polars as pl

from mclog.errors import MclogError
from mclog.io.dtypes import field_types, inner_type
from mclog.io.output import StrPath
from mclog.io.selection import folded
from mclog.io.stream import parquet_stream
from mclog.log.batch import Batch
from mclog.log.intake import Census
from mclog.log.layout import EXTRA, KEPT, Chance, Needs
from mclog.log.log import Log, View
from mclog.log.roles import FLAGS, NAMES, find_roles
from mclog.policies.matching import as_text

_TARGETS = ("target_prob", "target_logp")
_CHANCES = ("behavior_prob", "behavior_logp", *_TARGETS)


class Copy:
    """Which column of the log goes where. `left_out` gives the cause for each that cannot be kept."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.left_out: dict[str, str] = {}
        spare = _spare_columns(log)
        try:
            self.view = self._view(spare)
        except MclogError:
            self._view([])
            self.left_out = {name: cause for name in spare if (cause := _unreadable(log, name))}
            self.view = self._view([name for name in spare if name not in self.left_out])
        layout = self.view.layout
        self.roles = {
            role: role for role in ("action", "reward", *_CHANCES, *FLAGS) if role in layout.sources
        }
        self.roles |= {role: EXTRA + log.roles[role] for role in _TARGETS if role in log.roles}
        written = ["episode", "step", *(["state"] if log.has_states else [])]
        written += [role for role in NAMES if role in self.roles]
        self.kept = _harmless_names(layout.needs.kept, written)
        self.columns = [*written, *self.kept.values()]

    def _view(self, kept: Sequence[str]) -> View:
        """As `estimate` does, this checks probabilities only where there is a target."""
        roles = self.log.roles
        targets = tuple(Chance(roles[role], role == "target_logp") for role in _TARGETS if role in roles)
        needs = Needs(
            states=self.log.has_states,
            actions="action" in roles,
            behavior="behavior_prob" in roles or "behavior_logp" in roles,
            targets=targets,
            kept=tuple(kept),
            unchecked_chances=not targets,
        )
        view = self.log.view(needs)
        # Only the entry of the action that was taken goes into the role.
        lists = [c for name, c in view.layout.sources.items() if name in view.layout.chances]
        lists = [name for name in lists if view.empty.schema[name] == pl.List and name not in kept]
        return self._view([*kept, *lists]) if lists else view

    def frame(self, batch: Batch) -> pl.DataFrame:
        rows = batch.frame
        if "step" in rows:
            steps = rows["step"]
        else:
            steps = pl.Series(np.arange(batch.steps) - np.repeat(batch.firsts, batch.lengths))
        columns = {"episode": rows["episode"], "step": steps}
        columns |= {role: rows[name] for role, name in self.roles.items()}
        columns |= {written: rows[KEPT + name] for name, written in self.kept.items()}
        if states := [_storable(column) for column in batch.states]:
            # In a struct, a state's columns keep the names that policy files and result tables know.
            is_plain = len(states) == 1 and folded(states[0].name) in NAMES["state"]
            columns["state"] = states[0] if is_plain else pl.DataFrame(states).to_struct()
        return pl.DataFrame([_storable(columns[name]).alias(name) for name in self.columns])

    def write(self, path: StrPath) -> tuple[Census, int, int]:
        """The census of the log, and the episodes and the steps that were written."""
        with ExitStack() as stream:

            def afresh() -> _Writer:
                # Leaving the stream as an error would discards the draft of an earlier attempt.
                stream.__exit__(_Abandoned, _Abandoned(), None)
                return _Writer(self, path, stream)

            writer = (intake := self.view.reduce(afresh, sequential=True)).with_undecided()
        return intake.census, writer.episodes, writer.steps


class _Abandoned(Exception):
    """The pass starts again."""


class _Writer:
    def __init__(self, copy: Copy, path: StrPath, stream: ExitStack) -> None:
        self.copy, self.append = copy, stream.enter_context(parquet_stream(path))
        self.episodes = self.steps = 0

    def add(self, batch: Batch) -> None:
        self.append(self.copy.frame(batch))
        self.episodes += len(batch)
        self.steps += batch.steps

    def merge(self, other: Self) -> None:
        raise TypeError("a file is written by one sequential pass")


def _spare_columns(log: Log) -> list[str]:
    """The columns whose values no role takes over as they are."""
    lossy = {"time", *(["state"] if log.bins else [])}
    taken = {name for role, names in log.roles.columns.items() if role not in lossy for name in names}
    # Columns that go into a struct also stay at hand under their own names, as for --by.
    ids, states = (log.roles.columns.get(role, []) for role in ("episode", "state"))
    taken -= set(ids if len(ids) > 1 else ())
    taken -= {name for name in states if len(states) > 1 or folded(name) not in NAMES["state"]}
    return [name for name in log.source.columns if name not in taken]


def _unreadable(log: Log, name: str) -> str | None:
    try:
        log.source.select({name: "kept"})
    except MclogError as error:
        return str(error)
    return None


def _harmless_names(kept: Sequence[str], written: list[str]) -> Mapping[str, str]:
    """A column that a reader of the copy would give a role gets `source_` before its name."""
    names, used, own = {}, set(written), set(map(folded, kept))
    roles = find_roles("", written, {}).columns
    for name in kept:
        new = name
        if folded(name) in written or find_roles("", [*written, name], {}).columns != roles:
            while new == name or folded(new) in own or new in used:
                new = f"source_{new}"
        used.add(new)
        names[name] = new
    return names


def _storable(column: pl.Series) -> pl.Series:
    """As text where Parquet has no such type. Text needs no dictionary, as Parquet makes its own."""
    if _fits_parquet(column.dtype):
        return column
    if column.dtype.is_nested():
        return as_text(column)
    return column.cast(pl.String)


def _fits_parquet(dtype: pl.DataType) -> bool:
    if isinstance(dtype, pl.Struct):
        return bool(dtype.fields) and all(map(_fits_parquet, field_types(dtype).values()))
    if isinstance(dtype, pl.List | pl.Array):
        return _fits_parquet(inner_type(dtype))
    return not isinstance(dtype, pl.Categorical | pl.Enum | pl.Int128 | pl.UInt128)
