"""From the columns that a log has to the columns that every batch has."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from mclog.compiled import Bools, Ints
from mclog.io.selection import inert
from mclog.io.source import Kind
from mclog.log.bins import Edges, as_lists, binned
from mclog.log.roles import EITHER_END, FINITE, FLAGS, ROLES, Allowed, Roles, matching
from mclog.options import Reading

# A batch's column is named after its role, or has one of these names and prefixes.
ROW = "row"  # counts rows through all files, from 0
RANK = "id rank"  # of text ids that were sorted, which tells episodes apart more quickly than they do
STATE = "state:"
FEATURE = "feature:"
REWARD = "reward:"  # each reward but the first
EXTRA = "extra:"  # a column that `Needs` names
KEPT = "kept:"
AGREES = "agrees:"  # whether the two candidates for a role hold the same value
UNUSED_FLAG = "flag:"
WRITTEN_ACTION = "written action"  # where `action` is spelled otherwise than in the log
# The field that --ids-per-file adds to an id.
FILE_NUMBER = "file number"
# The names that result tables and policy files use. A state column of such a name gets the prefix `state_`.
RESERVED = frozenset(
    "action value ci_low ci_high visits mean_return ordinary weighted ess greedy_action "  # noqa: SIM905
    "greedy_note prob keep_behavior learned_from bins".split()
)


class Chance(NamedTuple):
    """A column that holds a policy's probability of each logged action."""

    column: str
    logarithm: bool = False

    @property
    def role(self) -> str:
        return "target_logp" if self.logarithm else "target_prob"


@dataclass(frozen=True)
class Needs:
    """What an analysis reads besides episodes and rewards. Other columns are neither decoded nor checked."""

    states: bool = False
    actions: bool = False
    # Read the states that the log has, but refuse a missing one only if `states` asks for them too.
    unchecked_labels: bool = False
    # For a model: the state's columns as the log has them too, with no bins and no respelling.
    features: bool = False
    behavior: bool = False
    target_action: bool = False
    available: bool = False
    targets: tuple[Chance, ...] = ()
    numbers: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    # For a copy of the log: columns that ride along unchecked, and whether probabilities do too.
    kept: tuple[str, ...] = ()
    unchecked_chances: bool = False

    def __or__(self, other: "Needs") -> "Needs":
        both = {f.name: (getattr(self, f.name), getattr(other, f.name)) for f in fields(self)}
        merged: dict[str, Any] = {
            name: tuple(dict.fromkeys(a + b)) if isinstance(a, tuple) else a or b
            for name, (a, b) in both.items()
        }
        return Needs(**merged)

    def reads(self, role: str) -> bool:
        """Whether the role's own columns are read. A target's are read as `targets` names them."""
        need = ROLES[role].read_for
        if role == "state" and (self.unchecked_labels or self.features):
            return True
        return need is None or getattr(self, need) is True


@dataclass(frozen=True)
class Layout:
    """All that a worker must know to turn rows of a log into batches."""

    roles: Roles  # only those that are read
    reading: Reading
    needs: Needs
    files: Sequence[tuple[str, int]] = ()  # each one's name and rows
    bins: Edges = field(default_factory=dict)
    first_step: float | None = None  # where episodes start, if some have lost their head

    @cached_property
    def sources(self) -> dict[str, str]:
        """For each plain column of a batch, the log's column that it comes from."""
        roles, needs = self.roles, self.needs
        extras = (*(chance.column for chance in needs.targets), *needs.numbers, *needs.labels)
        return (
            {role: roles[role] for role in roles.columns if role not in ("episode", "state")}
            | {REWARD + name: name for name in roles.columns["reward"][1:]}
            | {EXTRA + name: name for name in extras}
            | {UNUSED_FLAG + name: name for name in roles.unused_flags}
            | {KEPT + name: name for name in needs.kept}
        )

    @property
    def kinds(self) -> dict[str, Kind]:
        """The log's columns that are read, and as what. One with two uses is read as the stricter kind."""
        roles, needs = self.roles, self.needs
        uses: list[tuple[Sequence[str], Kind]] = [
            ([*(chance.column for chance in needs.targets), *needs.numbers], "number"),
            *((roles.columns.get(n, []) + roles.twins.get(n, []), role.kind) for n, role in ROLES.items()),
            (needs.labels, "label"),
            (roles.unused_flags, "flag"),
            (needs.kept, "kept"),
        ]
        return {name: kind for names, kind in reversed(uses) for name in names if name not in roles.constants}

    @cached_property
    def chances(self) -> dict[str, str]:
        """The batch's columns of probabilities, and the role of each."""
        behavior = {role: role for role in ("behavior_prob", "behavior_logp") if role in self.roles}
        return behavior | {EXTRA + chance.column: chance.role for chance in self.needs.targets}

    @cached_property
    def rewards(self) -> dict[str, str]:
        """For each reward's name in the log, its column in a batch."""
        first, *others = self.roles.columns["reward"]
        return {first: "reward"} | {name: REWARD + name for name in others}

    @cached_property
    def numbers(self) -> dict[str, Allowed]:
        """The batch's columns of numbers, and the values that each may hold."""
        plain = [*self.rewards.values(), *(EXTRA + name for name in self.needs.numbers)]
        allowed = dict.fromkeys(plain, FINITE)
        for column, name in ({role: role for role in self.roles.columns} | self.chances).items():
            role = ROLES[name]
            if values := (self.reading.get("density") and role.allowed_as_density) or role.allowed:
                allowed[column] = values
        return allowed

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
        used = {role: ",".join(columns) for role, columns in self.roles.columns.items()}
        if len(self.needs.targets) == 1:
            used[self.needs.targets[0].role] = self.needs.targets[0].column
        # In the order in which a command's help lists them.
        return {self.roles.given_as.get(r, r): used[r] for r in Reading.__annotations__ if r in used}

    @cached_property
    def file_starts(self) -> Ints:
        return np.cumsum([0, *(rows for _, rows in self.files)])

    @property
    def rows(self) -> int:
        return int(self.file_starts[-1])

    def file_of(self, rows: Ints) -> Ints:
        return self.file_starts.searchsorted(rows, "right") - 1

    def ends(self, raw: pl.DataFrame) -> Bools:
        """Which of the log's own rows carry an end flag."""
        return np.logical_or.reduce(
            [raw[self.roles[flag]].fill_null(False).to_numpy() for flag in self.flags]
        )

    def features(self, raw: pl.DataFrame) -> pl.DataFrame:
        """The state's columns, before any bins."""
        states = flat_states([raw.get_column(name) for name in self.roles.columns.get("state", ())])
        if self.roles.fields and states.width:
            states = pl.DataFrame({name: states[name] for name in self._named_fields(states.columns)})
        return states

    def states(self, raw: pl.DataFrame) -> pl.DataFrame:
        return binned(self.features(raw), self.bins) if self.bins else self.features(raw)

    def _named_fields(self, fields: list[str]) -> Iterator[str]:
        present = [*self.roles.present, *(name for name in fields if name not in self.roles.present)]
        return (Roles(self.roles.log, present).named(name, "--state") for name in self.roles.fields)

    def canonical(self, raw: pl.DataFrame, rows: Ints, first_episode: int) -> pl.DataFrame:
        """Rename, flatten and number rows. Nothing here depends on their order, where the log has ids."""
        columns = [pl.Series(ROW, rows), self.ids(raw, rows, first_episode)]
        for name, number in self.roles.constants.items():
            raw = raw.hstack([pl.Series(name, np.full(raw.height, number))])
        plain = {name: raw.get_column(source) for name, source in self.sources.items()}
        if "step" in plain:
            plain["step"] = _as_steps(plain["step"])
        plain |= self._flags(plain)
        columns += [column if column.name == name else column.alias(name) for name, column in plain.items()]
        columns += [column.alias(STATE + column.name) for column in self.states(raw)]
        if self.needs.features:
            columns += [column.alias(FEATURE + column.name) for column in self.features(raw)]
        columns += [
            _equal(raw[self.roles[role]], raw[twin]).alias(f"{AGREES}{role}:{twin}")
            for role, twins in self.roles.twins.items()
            for twin in twins
        ]
        return pl.DataFrame(columns)

    def _flags(self, plain: dict[str, pl.Series]) -> dict[str, pl.Series]:
        """The flags that do not mean just what their role does."""
        flags = {name: plain[name].fill_null(False) for name in plain if name.startswith(UNUSED_FLAG)}
        source = [self.sources.get("truncated", "")]
        if matching("TimeLimit.truncated", source):  # Gym writes it only at a time limit
            flags["truncated"] = plain["truncated"].fill_null(False)
        elif source == [self.sources.get("terminated")]:
            flags["terminated"] = plain["terminated"] & False
        elif "terminated" in plain and any(matching(name, source) for name in EITHER_END):
            flags["truncated"] = plain["truncated"] & ~plain["terminated"].fill_null(False)
        return flags

    @property
    def id_columns(self) -> list[str]:
        """The log's columns that `ids` reads. A bandit's rows need one only to be counted."""
        flags = list(dict.fromkeys(self.roles[flag] for flag in self.flags))
        return self.roles.columns.get("episode") or flags or [self.sources["reward"]]

    def ids(self, raw: pl.DataFrame, rows: Ints, first_episode: int) -> pl.Series:
        if self.reading.get("bandit"):
            return pl.Series("episode", rows)
        if "episode" in self.roles:
            # polars cannot reverse an array of arrays.
            ids = [as_lists(raw[name]) for name in self.roles.columns["episode"]]
            ids = [part.cast(pl.String) if part.dtype in (pl.Categorical, pl.Enum) else part for part in ids]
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
        [leaf.alias(state_name(name, own)) for name, leaf in zip(names, leaves.values(), strict=True)]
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
        close = first.is_close(second, rel_tol=1e-6, nans_equal=True)
        return close.fill_null(False) | first.eq_missing(second)
    if first.dtype == second.dtype or (first.dtype.is_numeric() and second.dtype.is_numeric()):
        return first.eq_missing(second)
    if first.dtype.is_nested() or second.dtype.is_nested():
        return pl.repeat(False, len(first), eager=True)
    return first.cast(pl.String).eq_missing(second.cast(pl.String))
