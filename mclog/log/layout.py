"""From the columns that a log has to the columns that every batch has."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from mclog.compiled import Bools, Ints
from mclog.io.selection import inert
from mclog.log.bins import Edges, binned
from mclog.log.roles import FLAGS, NAMES, Roles
from mclog.options import Reading

# Columns of a batch that no role names. ROW counts rows through all files, from 0.
ROW, STATE, EXTRA, AGREES, KEPT = "row", "state:", "extra:", "agrees:", "kept:"
# The field that --ids-per-file adds to an id.
FILE_NUMBER = "file number"
# The names that result tables and policy files use. A state column of such a name gets the prefix `state_`.
RESERVED = frozenset(
    "action value ci_low ci_high visits mean_return ordinary weighted ess greedy_action "  # noqa: SIM905
    "prob keep_behavior learned_from bins".split()
)


class Chance(NamedTuple):
    """A column that holds a policy's probability of each logged action."""

    column: str
    logarithm: bool = False


@dataclass(frozen=True)
class Needs:
    """What an analysis reads besides episodes and rewards. Other columns are neither decoded nor checked."""

    states: bool = False
    actions: bool = False
    behavior: bool = False
    targets: tuple[Chance, ...] = ()
    numbers: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    # For a copy of the log: columns that ride along unchecked, and whether probabilities do too.
    kept: tuple[str, ...] = ()
    unchecked_chances: bool = False

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(
            self.states or other.states,
            self.actions or other.actions,
            self.behavior or other.behavior,
            tuple(dict.fromkeys(self.targets + other.targets)),
            tuple(dict.fromkeys(self.numbers + other.numbers)),
            tuple(dict.fromkeys(self.labels + other.labels)),
            tuple(dict.fromkeys(self.kept + other.kept)),
            self.unchecked_chances or other.unchecked_chances,
        )


@dataclass(frozen=True)
class Layout:
    """All that a worker must know to turn rows of a log into batches."""

    roles: Roles  # only those that are read
    reading: Reading
    needs: Needs
    files: Sequence[tuple[str, int]]
    bins: Edges = field(default_factory=dict)
    first_step: float | None = None  # where episodes start, if some have lost their head

    @cached_property
    def sources(self) -> dict[str, str]:
        """For each plain column of a batch, the log's column that it comes from."""
        sources = {role: self.roles[role] for role in self.roles.columns if role not in ("episode", "state")}
        if "cost" in sources:
            sources["reward"] = sources.pop("cost")
        extras = (*(chance.column for chance in self.needs.targets), *self.needs.numbers, *self.needs.labels)
        return sources | {EXTRA + name: name for name in extras} | {KEPT + n: n for n in self.needs.kept}

    @cached_property
    def chances(self) -> dict[str, bool]:
        """The batch's columns of probabilities, and whether each is a logarithm."""
        behavior = {
            role: role.endswith("logp") for role in ("behavior_prob", "behavior_logp") if role in self.roles
        }
        return behavior | {EXTRA + chance.column: chance.logarithm for chance in self.needs.targets}

    @property
    def flags(self) -> list[str]:
        return [role for role in FLAGS if role in self.roles]

    @property
    def order(self) -> str | None:
        """The column that orders an episode's rows."""
        return next((role for role in ("step", "time") if role in self.roles), None)

    def source_of(self, column: str) -> str:
        """A batch's column, as the user knows it."""
        if column == "episode":
            return ",".join(self.roles.columns.get("episode", ["episode"]))
        return self.sources.get(column, column.removeprefix(STATE))

    def columns_used(self) -> dict[str, str]:
        """Which column took which role."""
        used = {role: ",".join(self.roles.columns[role]) for role in NAMES if role in self.roles}
        if len(self.needs.targets) == 1:
            column, logarithm = self.needs.targets[0]
            used["target_logp" if logarithm else "target_prob"] = column
        return used

    @cached_property
    def file_starts(self) -> Ints:
        return np.cumsum([0, *(rows for _, rows in self.files)])

    def file_of(self, rows: Ints) -> Ints:
        return self.file_starts.searchsorted(rows, "right") - 1

    def ends(self, raw: pl.DataFrame) -> Bools:
        """Which of the log's own rows carry an end flag."""
        return np.logical_or.reduce(
            [raw[self.roles[flag]].fill_null(False).to_numpy() for flag in self.flags]
        )

    def states(self, raw: pl.DataFrame) -> pl.DataFrame:
        states = flat_states([raw[name] for name in self.roles.columns.get("state", ())])
        if self.roles.fields and states.width:
            states = pl.DataFrame({name: states[name] for name in self._named_fields(states.columns)})
        return binned(states, self.bins) if self.bins else states

    def _named_fields(self, fields: list[str]) -> Iterator[str]:
        present = [*self.roles.present, *(name for name in fields if name not in self.roles.present)]
        return (Roles(self.roles.log, present).named(name, "--state") for name in self.roles.fields)

    def canonical(self, raw: pl.DataFrame, rows: Ints, first_episode: int) -> pl.DataFrame:
        """Rename, flatten and number rows. Nothing here depends on their order, where the log has ids."""
        columns = [pl.Series(ROW, rows), self.ids(raw, rows, first_episode)]
        plain = {name: raw[source] for name, source in self.sources.items()}
        if "step" in plain:
            plain["step"] = _as_steps(plain["step"])
        if "terminated" in plain and self.sources["terminated"] == self.sources.get("truncated"):
            plain["terminated"] = pl.repeat(False, raw.height, eager=True)
        columns += [column.alias(name) for name, column in plain.items()]
        columns += [column.alias(STATE + column.name) for column in self.states(raw)]
        columns += [
            _equal(raw[self.roles[role]], raw[twin]).alias(f"{AGREES}{role}:{twin}")
            for role, twins in self.roles.twins.items()
            for twin in twins
        ]
        return pl.DataFrame(columns)

    @property
    def id_columns(self) -> list[str]:
        """The log's columns that `ids` reads. A bandit's rows need one only to be counted."""
        flags = list(dict.fromkeys(self.roles[flag] for flag in self.flags))
        return self.roles.columns.get("episode") or flags or [self.sources["reward"]]

    def ids(self, raw: pl.DataFrame, rows: Ints, first_episode: int) -> pl.Series:
        if self.reading.get("bandit"):
            return pl.Series("episode", rows)
        if "episode" in self.roles:
            ids = [raw[name] for name in self.roles.columns["episode"]]
            ids = [part.cast(pl.String) if part.dtype in (pl.Categorical, pl.Enum) else part for part in ids]
            # polars cannot reverse an array of arrays.
            ids = [part.arr.to_list() if isinstance(part.dtype, pl.Array) else part for part in ids]
        else:
            ends = self.ends(raw)
            ids = [pl.Series("episode", first_episode + np.cumsum(ends) - ends)]
        if self.reading.get("ids_per_file") and len(self.files) > 1:
            ids.insert(0, pl.Series(FILE_NUMBER, self.file_of(rows) + 1))
        return (ids[0] if len(ids) == 1 else pl.DataFrame(ids).to_struct()).alias("episode")


def _as_steps(steps: pl.Series) -> pl.Series:
    """Warehouses export whole numbers as decimals, which numpy cannot hold."""
    if isinstance(steps.dtype, pl.Decimal | pl.Int128 | pl.UInt128):
        return steps.cast(pl.Float64 if getattr(steps.dtype, "scale", 0) else pl.Int64, strict=False)
    return steps


def _leaves(column: pl.Series, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], pl.Series]]:
    if isinstance(column.dtype, pl.Struct):
        for inner in column.struct.unnest():
            yield from _leaves(inner, (*path, inner.name))
    else:
        yield path, column


def flat_states(columns: Sequence[pl.Series]) -> pl.DataFrame:
    """State columns with each struct replaced by its fields, under the shortest names that differ."""
    leaves: Mapping[tuple[str, ...], pl.Series] = dict(
        leaf for column in columns for leaf in _leaves(column, (column.name,))
    )
    short = [path[-1] for path in leaves]
    names = [path[-1] if short.count(path[-1]) == 1 else ".".join(path) for path in leaves]
    own = set(names)
    return pl.DataFrame(
        leaf.alias(state_name(name, own)) for name, leaf in zip(names, leaves.values(), strict=True)
    )


def state_name(name: str, others: Container[str] = ()) -> str:
    """What results call a state's column."""
    if name not in RESERVED and inert(name) == name:
        return name
    name = f"state_{name}"
    while name in others:
        name = f"state_{name}"
    return name


def _equal(first: pl.Series, second: pl.Series) -> pl.Series:
    if first.dtype.is_float() and second.dtype.is_float():
        return first.is_close(second, rel_tol=1e-6, nans_equal=True).fill_null(False) | first.eq_missing(
            second
        )
    if first.dtype == second.dtype or (first.dtype.is_numeric() and second.dtype.is_numeric()):
        return first.eq_missing(second)
    if first.dtype.is_nested() or second.dtype.is_nested():
        return pl.repeat(False, len(first), eager=True)
    return first.cast(pl.String).eq_missing(second.cast(pl.String))
