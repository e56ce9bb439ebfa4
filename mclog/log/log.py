"""A log, opened: its roles are known, and any analysis of it is a reduction of its batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import polars as pl

from mclog.compiled import expect_rows
from mclog.errors import MclogError, UsageError
from mclog.io.foreign import detect_format, open_foreign, refuse_unreadable
from mclog.io.source import Kind, Source, open_source
from mclog.log.bins import Edges, requested, split_name
from mclog.log.codes import with_plain_text
from mclog.log.cutting import find_edges
from mclog.log.ids import Disorder
from mclog.log.intake import Intake, S
from mclog.log.layout import KEPT, Layout, Needs
from mclog.log.length import refuse_long_episodes
from mclog.log.passes import FirstRows, Pass, Piece, Task, frames_of, tasks_of
from mclog.log.roles import FLAGS, Roles, find_roles
from mclog.log.workers import Threads, Workers
from mclog.options import Reading, checked_reading

R = TypeVar("R")

# In this order, so that a column with two roles is read as the stricter kind.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("reward", "cost", "behavior_prob", "behavior_logp"), "number"),
    **dict.fromkeys(FLAGS, "flag"),
    **dict.fromkeys(("step", "time"), "time"),
    "episode": "id",
    **dict.fromkeys(("state", "action"), "label"),
}


class Log:
    def __init__(self, source: Source, reading: Reading, workers: Workers) -> None:
        self.source, self.reading, self.workers = source, reading, workers
        self.name, self.paths = source.name, source.paths
        self.bins = requested(reading.get("bins"))
        self.roles = roles = find_roles(source.name, source.columns, reading)
        if "reward" not in roles:
            refuse_unreadable(source.columns, source.name)
        roles.require("reward", "cost", way_out=", or name a cost with --cost COL")
        if not reading.get("bandit"):
            roles.require("episode", *FLAGS, way_out=", or use --bandit if each row is an episode")
        if "episode" not in roles and "truncated" in roles:
            # Where time limits alone part the episodes, rows after the last one are known to be unfinished.
            roles.columns.setdefault("terminated", roles.columns["truncated"])

    def use_bins(self, edges: Edges, policy: str) -> None:
        """Cut states as they were cut when a policy was learned."""
        for name, cuts in edges.items():
            if not isinstance(self.bins.get(name, 0), int) and self.bins[name] != cuts:
                raise MclogError(
                    f"{self.name}: {name} cannot be cut at two sets of edges, and {policy} brings its own. "
                    "Score such policies one at a time, or give them the same edges: learn the later one "
                    "with --target EARLIER in place of --bins."
                )
            self.bins[name] = cuts

    @property
    def has_states(self) -> bool:
        return "state" in self.roles or bool(self.bins)

    def view(self, needs: Needs) -> "View":
        """The log with these columns read and checked."""
        roles = self.roles
        if needs.actions:
            roles.require("action")
        if needs.behavior:
            way_out = (
                " or --behavior-logp COL, or count the probabilities from the log with --estimate-behavior"
            )
            roles.require("behavior_prob", "behavior_logp", way_out=way_out)
        unread = {"target_prob", "target_logp"}
        unread |= set() if needs.states else {"state"}
        unread |= set() if needs.behavior else {"behavior_prob", "behavior_logp"}
        columns = {role: names for role, names in roles.columns.items() if role not in unread}
        twins = {role: names for role, names in roles.twins.items() if role not in unread}
        if needs.states and self.bins and "state" not in roles:
            columns["state"] = list(
                dict.fromkeys(roles.named(split_name(name)[0], "--bins") for name in self.bins)
            )
        return View(self, replace(roles, columns=columns, twins=twins), needs)

    def admit(self, intake: Intake[Any]) -> None:
        """Refuse the log if a pass found faults in it."""
        if problems := intake.problems.listed():
            more = " `mclog check` lists the log's other problems." if len(problems) > 1 else ""
            raise MclogError(problems[0].message + more)


@contextmanager
def open_log(source: object, reading: Reading, scheduler: object = None) -> Iterator[Log]:
    reading = checked_reading(reading)
    format = reading.get("format") or detect_format(source)
    with open_foreign(source, format) if format else open_source(source) as table:
        if scheduler is None:
            yield Log(table, reading, Threads())
        else:
            from mclog.log.cluster import connect

            with connect(scheduler) as workers:
                yield Log(table, reading, workers)


class View:
    """Some columns of a log. It remembers what earlier passes found out about the order of the rows."""

    def __init__(self, log: Log, roles: Roles, needs: Needs) -> None:
        self.log, self.workers, self.is_ordered = log, log.workers, True
        selection = log.source.select(_kinds(roles, needs))
        self.empty = pl.DataFrame(schema=selection.schema)
        self.layout = Layout(roles, log.reading, needs, selection.files)
        starts = list(accumulate((part.rows for part in selection.parts), initial=0))
        self.pieces, self.rows = list(map(Piece, selection.parts, starts)), starts[-1]
        _check_types(self.layout, selection.schema)
        expect_rows(5 * self.rows)
        if "episode" not in roles and self.layout.flags:
            counts = self._survey(partial(_count_ends, self.layout))
            self.pieces = list(map(Piece, selection.parts, starts, accumulate(counts, initial=0)))
        refuse_long_episodes(self.layout, self.pieces, self.workers)
        if needs.states and log.bins:
            edges = find_edges(log.bins, self.layout, next(self.pieces[0].part.frames()), self._survey)
            log.bins = dict(edges)
            self.layout = replace(self.layout, bins=edges)

    @property
    def state_schema(self) -> pl.Schema:
        return with_plain_text(self.layout.states(self.empty)).schema

    @property
    def action_type(self) -> pl.DataType:
        return with_plain_text(self.empty[self.layout.roles["action"]].to_frame()).dtypes[0]

    @property
    def _batch_schema(self) -> pl.Schema:
        return self.layout.canonical(self.empty, np.arange(0), 0).schema

    def head(self, rows: int) -> "View":
        """The same view of the first rows alone. They may begin or end inside an episode."""
        head = copy(self)
        head.rows = min(rows, self.rows)
        head.pieces = [
            piece._replace(part=FirstRows(piece.part, min(piece.part.rows, rows - piece.first_row)))
            for piece in self.pieces
            if piece.first_row < rows
        ]
        return head

    def frames(self) -> Iterator[pl.DataFrame]:
        """The rows as they are stored, under the names that a batch gives them, and with no check."""
        return frames_of(self.layout, self.pieces)

    def examine(self, make: Callable[[], S], *, sequential: bool = False) -> Intake[S]:
        """Reduce the sound episodes to a summary, and list the problems of the others."""
        while True:
            run = Pass(self.layout, make, Threads() if sequential else self.workers, sequential)
            try:
                intake = (
                    run.as_stored(self.pieces)
                    if self.is_ordered
                    else run.sorted(self.pieces, self._batch_schema)
                )
            except Disorder:
                self.is_ordered = False
                continue
            if self.layout.first_step is not None or not intake.census.lost_heads:
                return intake
            self.layout = replace(self.layout, first_step=intake.census.first_step)

    def reduce(self, make: Callable[[], S], *, sequential: bool = False) -> Intake[S]:
        """Reduce the log to a summary, or refuse it. `make` may be called again, to start afresh."""
        self.log.admit(intake := self.examine(make, sequential=sequential))
        return intake

    def _survey(self, measure: Callable[[Iterator[pl.DataFrame]], R]) -> list[R]:
        """Measure each part's own rows, whatever their order."""
        results: list[R] = []
        self.workers.each(
            partial(_measure_parts, measure), tasks_of(self.pieces), results.extend, "Surveying"
        )
        return results


def _kinds(roles: Roles, needs: Needs) -> dict[str, Kind]:
    kinds: dict[str, Kind] = dict.fromkeys(
        (*(chance.column for chance in needs.targets), *needs.numbers), "number"
    )
    for role, kind in _KINDS.items():
        for name in (*roles.columns.get(role, ()), *roles.twins.get(role, ())):
            kinds.setdefault(name, kind)
    labels: dict[str, Kind] = dict.fromkeys(needs.labels, "label")
    kept: dict[str, Kind] = dict.fromkeys(needs.kept, "kept")
    return kept | labels | kinds


def _check_types(layout: Layout, schema: pl.Schema) -> None:
    roles = layout.roles
    if "step" in roles and not schema[roles["step"]].is_numeric():
        raise MclogError(f"{roles.log}: {roles['step']} does not count steps. Order rows by it with --time.")
    if "time" in roles and schema[roles["time"]].is_nested():
        raise MclogError(f"{roles.log}: {roles['time']} is not one time a row. Name another with --time.")
    for name, source in layout.sources.items():
        if schema[source] != pl.List or name.startswith(KEPT):
            continue
        if name in layout.chances:
            roles.require("action", way_out=f": it picks the probability from the list {source}")
        elif name == "reward" or source in layout.needs.numbers:
            raise MclogError(f"{roles.log}: {source} must be one number a row, but it holds lists.")
    if layout.reading.get("bandit") and layout.reading.get("reward_row") == "next":
        raise UsageError("--bandit leaves no use for --reward-row next.")


def _measure_parts(measure: Callable[[Iterator[pl.DataFrame]], R], task: Task) -> list[R]:
    return [measure(piece.part.frames()) for piece in task]


def _count_ends(layout: Layout, frames: Iterator[pl.DataFrame]) -> int:
    return sum(int(layout.ends(raw).sum()) for raw in frames)
