"""Whole episodes, as flat columns plus offsets."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mclog.compiled import Bools, Floats, Ints, read_only
from mclog.log.ids import mixed, plain_integers, portable_keys, run_offsets, stable_keys
from mclog.log.layout import FEATURE, RANK, ROW, STATE, WRITTEN_ACTION, Layout
from mclog.wording import shown

T = TypeVar("T")


class remembered(Generic[T]):
    """`functools.cached_property` without the lock through which Python 3.11 makes all threads take turns."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        value = vars(instance)[self.compute.__name__] = self.compute(instance)
        return value


@dataclass(frozen=True)
class Batch:
    """Episode e is rows offsets[e] … offsets[e + 1] − 1 of `frame`, as `Layout.canonical` makes it."""

    frame: pl.DataFrame
    offsets: Ints
    layout: Layout

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @remembered
    def steps(self) -> int:
        return self.frame.height

    @property
    def firsts(self) -> Ints:
        return self.offsets[:-1]

    @remembered
    def lasts(self) -> Ints:
        return self.offsets[1:] - 1

    @remembered
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @remembered
    def columns(self) -> dict[str, pl.Series]:
        return {column.name: column for column in self.frame}

    @remembered
    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {}

    def numbers(self, column: str) -> NDArray[Any]:
        if column not in self._arrays:
            self._arrays[column] = read_only(self.columns[column].to_numpy())
        return self._arrays[column]

    @remembered
    def reward(self) -> Floats:
        return self.numbers("reward")

    def with_reward(self, name: str) -> "Batch":
        """The same episodes, with the reward that the log calls `name` in place of the first."""
        return self.with_columns([self.columns[self.layout.rewards[name]].alias("reward")])

    @remembered
    def sample_weight(self) -> Floats | None:
        """For each episode, how many episodes it stands for."""
        return self._per_episode("sample_weight").to_numpy() if "sample_weight" in self.columns else None

    @remembered
    def units(self) -> Ints | None:
        """For each episode, a key of its user or other independent unit, the same in every format.

        An episode whose unit is unknown is a unit of its own.
        """
        if "unit" not in self.columns:
            return None
        keys = portable_keys(units := self._per_episode("unit"))
        return np.where(units.is_null().to_numpy(), mixed(self.keys), keys) if units.has_nulls() else keys

    def _per_episode(self, column: str) -> pl.Series:
        return self.columns[column] if len(self) == self.steps else self.columns[column].gather(self.firsts)

    @property
    def written_actions(self) -> pl.Series:
        """The actions as the log spells them, before labels that look alike became one."""
        return self.frame[WRITTEN_ACTION if WRITTEN_ACTION in self.frame else "action"].alias("action")

    @remembered
    def states(self) -> pl.DataFrame:
        """The state's columns, under the names that results give them."""
        return self._prefixed(STATE)

    @remembered
    def features(self) -> pl.DataFrame:
        """The same columns as a model was fitted on them: with no bins, and with text as it is written."""
        return self._prefixed(FEATURE).cast({pl.Categorical: pl.String})

    def _prefixed(self, prefix: str) -> pl.DataFrame:
        chosen = [name for name in self.columns if name.startswith(prefix)]
        return pl.DataFrame([self.columns[name].alias(name.removeprefix(prefix)) for name in chosen])

    @remembered
    def ids(self) -> pl.Series:
        return self._per_episode("episode")

    @remembered
    def keys(self) -> Ints:
        """For each episode, an integer that depends on its id alone."""
        if (numbers := plain_integers(self.columns["episode"])) is not None:
            return numbers.take(self.firsts)
        return stable_keys(self.ids)

    @remembered
    def identities(self) -> Ints:
        """The episodes' `portable_keys`, which for integers are their `keys`."""
        return self.keys if self.frame["episode"].dtype.is_signed_integer() else portable_keys(self.ids)

    def flagged(self, flag: str) -> Bools:
        """For each episode, whether its last row is `terminated`, or `truncated`."""
        return self._last_flags[flag] if flag in self.layout.roles else np.zeros(len(self), bool)

    @remembered
    def _last_flags(self) -> dict[str, Bools]:
        return {f: self.columns[f].gather(self.lasts).fill_null(False).to_numpy() for f in self.layout.flags}

    @remembered
    def endless(self) -> Bools:
        """Episodes with no end flag. With `truncated` alone, a log cannot mark a natural end."""
        if "terminated" not in self.layout.roles:
            return np.zeros(len(self), bool)
        return ~(self.flagged("terminated") | self.flagged("truncated"))

    @remembered
    def first_steps(self) -> Floats | Ints:
        return self.numbers("step").take(self.firsts)

    @remembered
    def unfinished(self) -> Bools:
        """Episodes that lack their end or their start."""
        start = self.layout.first_step
        return self.endless if start is None else self.endless | (self.first_steps > start)

    def take(self, episodes: Bools) -> "Batch":
        if episodes.all():
            return self
        frame = self.frame.filter(pl.Series(np.repeat(episodes, self.lengths)))
        return Batch(frame, np.append(0, np.cumsum(self.lengths[episodes])), self.layout)

    def with_columns(self, columns: Iterable[pl.Series]) -> "Batch":
        """The same episodes, with these columns added or replaced."""
        changed = list(columns)
        return Batch(self.frame.with_columns(changed), self.offsets, self.layout) if changed else self

    def episode_of(self, rows: Ints) -> Ints:
        return self.offsets.searchsorted(rows, "right") - 1

    def file(self, row: int) -> str:
        return self.layout.files[int(self.layout.file_of(self.frame[ROW][int(row)]))][0]

    def place(self, row: int) -> str:
        """`episode 812, step 4`, or where those do not pin the row down, its number in its file."""
        cells = {
            role: self.frame[role][int(row)] for role in ("episode", "step") if role in self.layout.roles
        }
        parts = [f"{role} {shown(cell)}" for role, cell in cells.items() if cell is not None]
        if len(parts) < 2:
            number = self.frame[ROW][int(row)]
            parts.append(f"row {number - self.layout.file_starts[self.layout.file_of(number)] + 1:,}")
        return ", ".join(parts)


def batch_of(frame: pl.DataFrame, layout: Layout) -> Batch:
    """Take each run of rows with one id as an episode."""
    ids = frame.drop_in_place(RANK) if RANK in frame else frame.get_column("episode")
    return Batch(frame, run_offsets(ids), layout)
