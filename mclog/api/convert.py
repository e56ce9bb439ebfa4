"""`mclog.convert`: a log written again, one row a decision, in episode order, under the default names."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Self, Unpack

import numpy as np
import polars as pl

from mclog.api.keywords import ConvertedLog, Logs
from mclog.api.public import public
from mclog.errors import MclogError
from mclog.io.output import StrPath, check_output
from mclog.io.selection import folded
from mclog.io.stream import parquet_stream, storable
from mclog.log.batch import Batch
from mclog.log.intake import Census
from mclog.log.layout import EXTRA, KEPT, REWARD, Chance, Needs
from mclog.log.log import Log, View, open_log
from mclog.log.roles import NAMES, ROLES, find_roles, speaks_of_ends
from mclog.options import Reading, option
from mclog.results.conversion import Conversion
from mclog.results.values import Note
from mclog.wording import counted, shown

_TARGETS = ("target_prob", "target_logp")
# These are copied as they stand, and checked by the command that uses them.
_COPIED = ("target_action", "available")


@public
def convert(log: Logs, output: ConvertedLog, **reading: Unpack[Reading]) -> Conversion:
    """Write any log as Parquet: one row a decision, in episode order, under the default column names.

    Episodes keep their ids, and columns that play no role are copied. Unfinished episodes are written unless
    `unfinished="drop"`. If the log is faulty, an earlier file of the output's name stays as it was.

    Returns
    -------
    Conversion
        The counts of what was written, which column took which role, and the command that reads the output.

    Raises
    ------
    MclogError
        If the log is faulty, or the output cannot be written.

    Examples
    --------
    >>> import mclog, polars as pl
    >>> clicks = pl.DataFrame({"item": ["a", "b", "a"], "click": [0, 1, 1]})
    >>> mclog.convert(clicks, "clicks.parquet", bandit=True, action="item", reward="click").episodes
    3
    """
    choice = reading.get("unfinished")
    check_output(output, [], [".parquet"])
    with open_log(log, {**reading, "unfinished": choice or "keep"}) as opened:
        check_output(output, opened.paths, [".parquet"])
        view, left_out = _whole_view(opened)
        columns, kept = _columns(view)
        with ExitStack() as stream:
            intake = view.reduce(lambda: _Writer(columns, output, stream), sequential=True)
            writer = intake.with_undecided()
    # These say how to treat rows, and not where they are, so a file cannot carry them.
    again = [option(name) for name in ("density", "estimate_behavior") if reading.get(name)]
    again += ["--unfinished", "keep"] if choice == "keep" and intake.census.unfinished else []
    if others := [name for name, source in columns.items() if source.startswith(REWARD)]:
        again += [word for name in ("reward", *others) for word in ("--reward", name)]
    return Conversion(
        log=opened.name,
        output=os.fspath(output),
        episodes=writer.episodes,
        steps=writer.steps,
        unfinished=intake.census.unfinished,
        columns=view.layout.columns_used() | {r: opened.roles[r] for r in _COPIED if r in opened.roles},
        kept=kept,
        command=shlex.join(["mclog", "estimate", os.fspath(output), *again]),
        notes=list(_notes(left_out, intake.census, reading)),
    )


def _whole_view(log: Log) -> tuple[View, dict[str, str]]:
    """A view of all the columns that can be read, and for each of the others, why it cannot."""
    spare = _spare_columns(log)
    try:
        return _view(log, spare), {}
    except MclogError:
        _view(log, [])
    left_out = {}
    for name in spare:
        try:
            log.source.select({name: "kept"})
        except MclogError as error:
            left_out[name] = str(error)
    return _view(log, [name for name in spare if name not in left_out]), left_out


def _spare_columns(log: Log) -> list[str]:
    """The columns whose values no role takes over as they are."""
    roles = log.roles
    lossy = {"time", *roles.given_as.keys() - {"reward"}, *(["state"] if log.bins else [])}
    taken = {name for role, names in roles.columns.items() if role not in lossy for name in names}
    # Columns that go into a struct or become the unit also stay at hand under their own names, as for --by.
    ids, states = (roles.columns.get(role, []) for role in ("episode", "state"))
    taken -= set(ids if len(ids) > 1 else ())
    taken -= {name for name in states if len(states) > 1 or folded(name) not in NAMES["state"]}
    taken -= {name for name in roles.columns.get("unit", ()) if folded(name) != "unit"}
    return [name for name in log.source.columns if name not in taken]


def _view(log: Log, kept: Sequence[str]) -> View:
    """As `estimate` does, this checks probabilities only where there is a target."""
    roles = log.roles
    targets = tuple(Chance(roles[role], role == "target_logp") for role in _TARGETS if role in roles)
    needs = Needs(
        states=log.has_states,
        actions="action" in roles,
        behavior="behavior_prob" in roles or "behavior_logp" in roles,
        targets=targets,
        kept=(*kept, *(roles[role] for role in _COPIED if role in roles)),
        unchecked_chances=not targets,
    )
    view = log.view(needs)
    # Only the entry of the action that was taken goes into the role.
    chances = [view.layout.sources[name] for name in view.layout.chances]
    lists = [name for name in chances if view.empty.schema.get(name) == pl.List and name not in kept]
    return _view(log, [*kept, *lists]) if lists else view


def _columns(view: View) -> tuple[dict[str, str], dict[str, str]]:
    """The batch's column behind each of the output's, and the new name of each column that has no role."""
    roles, layout = view.log.roles, view.layout
    sources = {role: role for role in ("episode", "step", *layout.roles.columns) if role != "time"}
    sources |= {role: EXTRA + roles[role] for role in _TARGETS if role in roles}
    sources |= {role: KEPT + roles[role] for role in _COPIED if role in roles}
    columns = {role: sources[role] for role in Reading.__annotations__ if role in ROLES and role in sources}
    others = {name: REWARD + name for name in view.log.reward_names[1:]}
    others |= {name: KEPT + name for name in layout.needs.kept if KEPT + name not in columns.values()}
    names = _harmless_names(view.log, list(others), list(columns))
    return columns | {names[name]: source for name, source in others.items()}, names


def _harmless_names(log: Log, kept: Sequence[str], written: list[str]) -> dict[str, str]:
    """A column that a reader of the copy would give a meaning gets `source_` before its name."""
    names, used, own = {}, set(written), set(map(folded, kept))
    roles = find_roles("", written, {}).columns
    for name in kept:
        new = name
        takes_role = folded(name) in written or find_roles("", [*written, name], {}).columns != roles
        if takes_role or (
            speaks_of_ends(name, has_ids=True)
            and name not in log.roles.unused_flags
            and log.holds_flags(name)
        ):
            while new == name or folded(new) in own or new in used:
                new = f"source_{new}"
        used.add(new)
        names[name] = new
    return names


class _Abandoned(Exception):
    """The pass starts again."""


class _Writer:
    """The summary of a pass that appends each batch to a file."""

    def __init__(self, columns: dict[str, str], path: StrPath, stream: ExitStack) -> None:
        # Leaving the stream as an error would discards the draft of an earlier attempt.
        stream.__exit__(_Abandoned, _Abandoned(), None)
        self.columns, self.append = columns, stream.enter_context(parquet_stream(path))
        self.episodes = self.steps = 0

    def add(self, batch: Batch) -> None:
        self.append(pl.DataFrame(storable(_column(batch, c)).alias(name) for name, c in self.columns.items()))
        self.episodes += len(batch)
        self.steps += batch.steps

    def merge(self, other: Self) -> None:
        raise TypeError("a file is written by one sequential pass")


def _column(batch: Batch, name: str) -> pl.Series:
    if name == "step" and name not in batch.frame:
        return pl.Series(np.arange(batch.steps) - np.repeat(batch.firsts, batch.lengths))
    if name == "state":
        states = [storable(column) for column in batch.states]
        # In a struct, a state's columns keep the names that policy files and result tables know.
        is_plain = len(states) == 1 and folded(states[0].name) in NAMES["state"]
        return states[0] if is_plain else pl.DataFrame(states).to_struct()
    # Policy files recognise a log by its actions as they are written.
    return batch.written_actions if name == "action" else batch.frame[name]


def _notes(left_out: dict[str, str], census: Census, reading: Reading) -> Iterator[Note]:
    if census.unfinished:
        fate = "left out" if reading.get("unfinished") == "drop" else "written as they stand"
        share = f"{census.unfinished:,} of {census.episodes:,}"
        yield Note("unfinished_episodes", f"Unfinished episodes are {fate}: {share}.")
    if census.closing_rows:
        rows = counted(census.closing_rows, "row")
        yield Note("closing_rows", f"A last row that holds no decision is not written: {rows}.")
    if reading.get("estimate_behavior"):
        yield Note(
            "estimated_behavior",
            "Counted probabilities are not written, as they would pass for logged ones. "
            "Give --estimate-behavior to the command that reads the file.",
        )
    for name, cause in left_out.items():
        yield Note("column_left_out", f"The column {shown(name)} is left out. {cause}")
