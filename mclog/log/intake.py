"""The one door through which rows reach an analysis: reshaped, checked, and counted."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
import polars as pl

from mclog.compiled import Bools
from mclog.errors import MclogError
from mclog.log.batch import Batch, batch_of
from mclog.log.faults import Fault, Problems, order_faults, value_faults
from mclog.log.ids import Disorder, SeenIds
from mclog.log.layout import Layout
from mclog.log.reshaping import closing_rows, doubtful_rows, reshaped


class Summary(Protocol):
    """What batches reduce to. Merging the summaries of two parts gives the summary of the whole."""

    def add(self, batch: Batch) -> None: ...

    def merge(self, other: Self) -> None: ...


S = TypeVar("S", bound=Summary)


@dataclass
class Census:
    """Counts of every episode in the log, sound or not."""

    episodes: int = 0
    steps: int = 0
    unfinished: int = 0
    endless: int = 0  # those with no end flag, in a log that has them
    closing_rows: int = 0
    rewarded_starts: int = 0  # episodes with a reward on their first row, where closing rows are flagged
    first_step: float = math.inf
    starting_first: int = 0  # episodes that start at `first_step`

    def add(self, batch: Batch) -> None:
        counts = (int(np.count_nonzero(marks)) for marks in (batch.unfinished, batch.endless))
        census = type(self)(len(batch), batch.steps, *counts)
        if batch.layout.roles.closing_flag:
            census.rewarded_starts = int(np.count_nonzero(batch.reward[batch.firsts]))
        if "step" in batch.layout.roles and not np.isnan(first := np.fmin.reduce(batch.first_steps)):
            census.first_step, census.starting_first = first.item(), int((batch.first_steps == first).sum())
        self.merge(census)

    def merge(self, other: Self) -> None:
        for name in ("episodes", "steps", "unfinished", "endless", "closing_rows", "rewarded_starts"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        first = min(self.first_step, other.first_step)
        self.starting_first = sum(part.starting_first for part in (self, other) if part.first_step == first)
        self.first_step = first

    @property
    def lost_heads(self) -> bool:
        """Whether episodes start at a common number, as with no running counter, and some start later."""
        count, usual = self.starting_first, self.first_step in (0, 1)
        common = (count > 1 or self.episodes == 2) if usual else 2 * count > self.episodes
        return common and count < self.episodes


@dataclass
class Intake(Generic[S]):
    """Part of a pass over a log. Episodes with a fault are listed in `problems`, and not in `summary`."""

    layout: Layout
    make: Callable[[], S]
    is_sorted: bool
    summary: S = field(init=False)
    # Of the unfinished episodes, where the user has not said what to do with them.
    undecided: S | None = None
    census: Census = field(default_factory=Census)
    problems: Problems = field(default_factory=Problems)
    # Closing rows that may be decisions. Only the whole log can tell.
    doubts: Problems = field(default_factory=Problems)
    seen: SeenIds = field(default_factory=SeenIds)
    # Runs of rows that may continue in a neighbouring part.
    edges: list[pl.DataFrame] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.summary = self.make()

    def add(self, frame: pl.DataFrame) -> None:
        """Take in whole episodes, or raise Disorder if they may not be."""
        batch, sound = self._checked(batch_of(frame, self.layout))
        self.census.add(batch)
        unfinished, choice = batch.unfinished, self.layout.reading.get("unfinished")
        if choice is None and (sound & unfinished).any():
            self.undecided = self.make() if self.undecided is None else self.undecided
            self.undecided.add(batch.take(sound & unfinished))
        if (wanted := sound if choice == "keep" else sound & ~unfinished).any():
            self.summary.add(batch.take(wanted))

    def _checked(self, batch: Batch) -> tuple[Batch, Bools]:
        """The batch with one row for each decision, and which of its episodes have no fault."""
        sound, closing = np.ones(len(batch), bool), closing_rows(batch)

        def record(batch: Batch, fault: Fault) -> None:
            if len(fault.rows):
                self.problems.add(fault.problem(batch))
                sound[batch.episode_of(fault.rows)] = False

        if not self.is_sorted:
            self.seen.add(batch.keys)
        for fault in order_faults(batch, closing):
            if len(fault.rows) and not self.is_sorted:
                raise Disorder
            record(batch, fault)
        self.census.closing_rows += len(closing)
        if len(closing) and len((doubt := doubtful_rows(batch, closing)).rows):
            self.doubts.add(doubt.problem(batch))
        batch = reshaped(batch, closing, record)
        for fault in value_faults(batch):
            record(batch, fault)
        return batch, sound

    def merge(self, other: Self) -> None:
        self.summary.merge(other.summary)
        if self.undecided is None:
            self.undecided = other.undecided
        elif other.undecided is not None:
            self.undecided.merge(other.undecided)
        self.census.merge(other.census)
        self.problems.merge(other.problems)
        self.doubts.merge(other.doubts)
        self.seen.merge(other.seen)
        self.edges += other.edges

    def __getstate__(self) -> dict[str, Any]:
        # What comes back from a worker is only merged, and `make` may hold a large policy.
        return {name: value for name, value in vars(self).items() if name not in ("layout", "make")}

    def settle(self) -> None:
        """Count the doubtful closing rows as faults, unless the whole log clears them."""
        census = self.census
        if self.layout.roles.closing_flag:
            cleared = census.rewarded_starts > 0
        else:
            cleared = census.closing_rows >= census.episodes - census.endless
        if not cleared:
            self.problems.merge(self.doubts)

    def with_undecided(self) -> S:
        """Merge the unfinished episodes that were held apart into the summary, and give it."""
        if self.undecided is not None:
            self.summary.merge(self.undecided)
            self.undecided = None
        elif (
            self.layout.reading.get("unfinished") == "drop" and self.census.unfinished == self.census.episodes
        ):
            raise MclogError(
                f"{self.layout.roles.log}: no episode is finished. To count them, use --unfinished keep."
            )
        return self.summary
