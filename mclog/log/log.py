"""A log, opened: its roles are known, and any analysis of it is a reduction of its batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, TypeVar

import numpy as np
import polars as pl

from mclog.compiled import expect_rows
from mclog.errors import MclogError, UsageError
from mclog.io.rllib import refuse_unreadable
from mclog.io.source import Kind, Source, open_source
from mclog.log.bins import Edges, element, extremes, find_edges, is_vector, requested, resolved, split_name
from mclog.log.codes import with_plain_text
from mclog.log.ids import Disorder
from mclog.log.intake import Intake, S
from mclog.log.layout import Layout, Needs, flat_states
from mclog.log.passes import Pass, Piece, Task, frames_of, refuse_long_episodes, tasks_of
from mclog.log.roles import FLAGS, Roles, find_roles, matching, speaks_of_ends, true_at_ends
from mclog.log.workers import Threads, Workers
from mclog.options import Reading, checked_reading, option
from mclog.pool import refuse_fork
from mclog.wording import counted, shown

R = TypeVar("R")


class Log:
    """A table whose columns have their roles. `view` chooses the ones that an analysis reads."""

    def __init__(self, source: Source, reading: Reading, workers: Workers) -> None:
        self.source, self.reading, self.workers = source, reading, workers
        self.name, self.paths = source.name, source.paths
        self.bins = requested(reading.get("bins"))
        self.roles = roles = find_roles(source.name, source.columns, reading)
        if "reward" not in roles:
            refuse_unreadable(source.columns, source.name)
        way_out = ", or name a cost with --cost COL"
        if not reading.get("bandit") and not any(role in roles for role in ("episode", *FLAGS)):
            way_out += ". Say too what an episode is: --episode COL, or --bandit if each row is one"
        roles.require("reward", way_out=way_out)
        if not reading.get("bandit"):
            roles.require_episodes()
        elif reading.get("reward_row") == "next":
            raise UsageError("--bandit leaves no use for --reward-row next.")
        if "episode" not in roles and "truncated" in roles:
            # Where time limits alone part the episodes, rows after the last one are known to be unfinished.
            roles.columns.setdefault("terminated", roles.columns["truncated"])
        self._verify_flags()

    @property
    def reward_names(self) -> list[str]:
        return self.roles.columns["reward"]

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

    def first_rows(self, kinds: Mapping[str, Kind]) -> pl.DataFrame:
        return next(self.source.select(kinds).parts[0].frames())

    def holds_flags(self, column: str) -> bool:
        """Whether a column starts with nothing but true and false, however they are spelled."""
        try:
            self.first_rows({column: "flag"})
        except MclogError:
            return False
        return True

    def _verify_flags(self) -> None:
        """Look at the first rows of the columns that only their names make end flags."""
        roles = self.roles
        doubtful = [name for name in roles.unused_flags if not self.holds_flags(name)]
        roles.unused_flags = [name for name in roles.unused_flags if name not in doubtful]
        if "episode" in roles:
            # Beside ids, `timeouts` may as well count failed requests.
            if roles.columns.get("truncated") == matching("timeouts", roles.present) and not (
                self.reading.get("truncated") or self.holds_flags(roles["truncated"])
            ):
                del roles.columns["truncated"], roles.twins["truncated"]
        elif not self.reading.get("bandit") and not all(map(self.reading.get, FLAGS)):
            for name in (*doubtful, *matching("info", roles.present), *matching("infos", roles.present)):
                self._refuse_flags_inside(name)

    def _refuse_flags_inside(self, column: str) -> None:
        """A struct or a list cannot take a role, but a flag in one may show ends that no other flag does."""
        flags: dict[str, Kind] = {self.roles[role]: "flag" for role in FLAGS if role in self.roles}
        try:
            rows = self.first_rows({column: "kept", **flags})
        except MclogError:
            return
        ends = Layout(self.roles, self.reading, Needs()).ends(rows)
        for leaf in flat_states([rows[column]]):
            flag = element(leaf, 0) if is_vector(leaf.dtype) else leaf
            is_end = flag.dtype == pl.Boolean and speaks_of_ends(leaf.name, False) and true_at_ends(leaf.name)
            if is_end and (flag.fill_null(False).to_numpy() & ~ends).any():
                raise MclogError(
                    f"{self.name}: {shown(leaf.name)}, inside the column {shown(column)}, seems to mark ends "
                    "of episodes that no other flag does. Make it a plain column, and name that with "
                    f"--truncated or --terminated. {self.roles.how_to_ignore_flags()}"
                )

    def view(self, needs: Needs) -> "View":
        """The log with these columns read and checked. It is surveyed here for what a pass must know."""
        layout = Layout(self._roles_for(needs), self.reading, needs)
        selection = self.source.select(layout.kinds)
        _check_types(layout, selection.schema)
        starts = list(accumulate((part.rows for part in selection.parts), initial=0))
        pieces, empty = list(map(Piece, selection.parts, starts)), pl.DataFrame(schema=selection.schema)
        layout = replace(layout, files=selection.files)
        expect_rows(5 * starts[-1])
        if "episode" not in layout.roles and layout.flags:
            counts = map(sum, self._survey(pieces, partial(_count_ends, layout)))
            pieces = list(map(Piece, selection.parts, starts, accumulate(counts, initial=0)))
        refuse_long_episodes(layout, pieces, self.workers)
        if needs.reads("state") and self.bins:
            bins = resolved(self.name, self.bins, layout.states(next(pieces[0].part.frames())))
            even = [name for name, cuts in bins.items() if isinstance(cuts, int)]
            ranges = self._survey(pieces, partial(_state_extremes, layout, even)) if even else []
            layout = replace(layout, bins=find_edges(self.name, bins, list(chain(*ranges))))
            self.bins = dict(layout.bins)
        if "available" in layout.roles and "action" in layout.roles and not self.reading.get("available"):
            _refuse_doubtful_counts(layout.roles, next(pieces[0].part.frames()))
        return View(self, layout, pieces, empty)

    def _roles_for(self, needs: Needs) -> Roles:
        roles = self.roles
        if (
            needs.actions
            or needs.target_action
            or (needs.behavior and "treatment_prob" in roles.given_as.values())
        ):
            roles.require("action")
        if needs.target_action:
            roles.require("target_action")
        if needs.behavior:
            way_out = (
                " or --behavior-logp COL. If every action had one chance, as in an even A/B test, give that: "
                "--behavior-prob 0.5. Or count the probabilities from the log with --estimate-behavior"
            )
            roles.require("behavior_prob", "behavior_logp", way_out=way_out)
        columns = {role: names for role, names in roles.columns.items() if needs.reads(role)}
        twins = {role: names for role, names in roles.twins.items() if needs.reads(role)}
        if needs.reads("state") and self.bins and "state" not in roles:
            columns["state"] = list(dict.fromkeys(roles.named(split_name(n)[0], "--bins") for n in self.bins))
        unused = [name for name in roles.unused_flags if name not in needs.numbers + needs.labels]
        return replace(roles, columns=columns, twins=twins, unused_flags=unused)

    def _survey(self, pieces: Sequence[Piece], measure: Callable[[pl.DataFrame], R]) -> list[list[R]]:
        """For each part, a measure of each of its frames, whatever the order of their rows."""
        results: list[list[R]] = []
        self.workers.each(partial(_measure_parts, measure), tasks_of(pieces), results.extend, "Surveying")
        return results

    def admit(self, intake: Intake[Any]) -> None:
        """Refuse the log if a pass found faults in it."""
        if problems := intake.problems.listed():
            more = " `mclog check` lists the log's other problems." if len(problems) > 1 else ""
            raise MclogError(problems[0].message + more)


@contextmanager
def open_log(source: object, reading: Reading, scheduler: object = None) -> Iterator[Log]:
    """Open files or a frame as a log, whose passes run on this machine or on a Dask `scheduler`."""
    refuse_fork()
    reading = checked_reading(reading)
    with open_source(source, reading.get("format")) as table, ExitStack() as stack:
        workers: Workers = Threads()
        if scheduler is not None:
            from mclog.log.cluster import connect

            workers = stack.enter_context(connect(scheduler))
        yield Log(table, reading, workers)


@dataclass
class View:
    """Some columns of a log. It remembers what earlier passes found out about the order of the rows."""

    log: Log
    layout: Layout
    pieces: Sequence[Piece]
    empty: pl.DataFrame  # the columns that are read, with no rows
    is_ordered: bool = True

    @property
    def rows(self) -> int:
        return self.layout.rows

    @property
    def state_schema(self) -> pl.Schema:
        return with_plain_text(self.layout.states(self.empty)).schema

    @property
    def feature_schema(self) -> pl.Schema:
        return with_plain_text(self.layout.features(self.empty)).schema

    @property
    def action_type(self) -> pl.DataType:
        return with_plain_text(self.empty[self.layout.roles["action"]].to_frame()).dtypes[0]

    def head(self, rows: int) -> pl.DataFrame:
        """So many of the first rows of `frames`."""
        frames = []
        for frame in self.frames():
            frames.append(frame.head(rows))
            if (rows := rows - frame.height) <= 0:
                break
        return pl.concat(frames)

    def frames(self) -> Iterator[pl.DataFrame]:
        """The rows as they are stored, under the names that a batch gives them, and with no check."""
        return frames_of(self.layout, self.pieces)

    def examine(self, make: Callable[[], S], *, sequential: bool = False) -> Intake[S]:
        """Reduce the sound episodes to a summary, and list the problems of the others.

        Every pass starts here. It starts again if the rows prove to be out of order, or if some episodes
        prove to have lost their first steps.
        """
        workers = Threads() if sequential else self.log.workers
        while True:
            run = Pass(self.layout, make, sequential)
            try:
                if self.is_ordered:
                    intake = run.as_stored(self.pieces, workers)
                else:
                    schema = self.layout.canonical(self.empty, np.arange(0), 0).schema
                    intake = run.sorted(self.pieces, workers, schema)
            except Disorder:
                self.is_ordered = False
                continue
            if self.layout.first_step is not None or not intake.census.lost_heads:
                intake.settle()
                return intake
            self.layout = replace(self.layout, first_step=intake.census.first_step)

    def reduce(self, make: Callable[[], S], *, sequential: bool = False) -> Intake[S]:
        """Reduce the log to a summary, or refuse it. `make` may be called again, to start afresh."""
        self.log.admit(intake := self.examine(make, sequential=sequential))
        return intake


def _check_types(layout: Layout, schema: pl.Schema) -> None:
    roles = layout.roles
    if "step" in roles and not schema[roles["step"]].is_numeric():
        raise MclogError(f"{roles.log}: {roles['step']} does not count steps. Order rows by it with --time.")
    if "time" in roles and schema[roles["time"]].is_nested():
        raise MclogError(f"{roles.log}: {roles['time']} is not one time a row. Name another with --time.")
    for name in layout.numbers:
        source = layout.sources[name]
        if schema.get(source) != pl.List:
            continue
        if name not in layout.chances or name in roles.given_as:
            raise MclogError(f"{roles.log}: {source} must be one number a row, but it holds lists.")
        roles.require("action", way_out=f": it picks the probability from the list {source}")


def _refuse_doubtful_counts(roles: Roles, first_rows: pl.DataFrame) -> None:
    """A column that is merely called `available` may count stock or seats, and not actions."""
    counts, actions = first_rows[roles["available"]], first_rows[roles["action"]].n_unique()
    if counts.dtype.is_numeric() and (counts > actions).any():
        raise MclogError(
            f"{roles.log}: {counts.name} reaches {shown(counts.max())}, but the first rows show only "
            f"{counted(actions, 'action')}. If it counts each row's possible actions, say so with "
            f"{option('available', counts.name)}. If not, use --available none."
        )


def _measure_parts(measure: Callable[[pl.DataFrame], R], task: Task) -> list[list[R]]:
    return [list(map(measure, piece.part.frames())) for piece in task]


def _state_extremes(layout: Layout, names: list[str], raw: pl.DataFrame) -> pl.DataFrame:
    return extremes(layout.states(raw), names)


def _count_ends(layout: Layout, raw: pl.DataFrame) -> int:
    return int(layout.ends(raw).sum())
