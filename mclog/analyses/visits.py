"""Sums over visits, for the tables of v(s) and q(s, a)."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mclog.analyses.tally import Sweep
from mclog.compiled import Floats, Ints, kernel
from mclog.log.codes import Codes, Recoding, StateActionIndex
from mclog.stats.growth import grown
from mclog.stats.moments import (
    CACHED_CELLS,
    UNWEIGHTED,
    WeightedMoments,
    add_episode_totals,
    add_first_visits,
    add_samples,
    empty_cells,
    merged,
)
from mclog.stats.weights import Scaled

# Labels hardly repeat when the log has this share of distinct ones, in at least so many rows.
DISTINCT_SHARE, ENOUGH_ROWS = 0.9, 100


class HardlyRepeats(Exception):
    """A table would have a row for nearly every step. The argument is `states` or `actions`."""


@dataclass(frozen=True)
class TableSpec:
    every: bool = False
    off_policy: bool = False  # weighted for the first target
    actions: bool = True
    insist: bool = False  # keep tables however seldom their labels repeat


class VisitCells:
    """One table's cells. With every visit counted, `units` has one sample an episode, for the intervals."""

    def __init__(self, every: bool) -> None:
        self.cells, self.units = empty_cells(0), empty_cells(0) if every else None
        self.episodes = 0

    def add(self, sweep: Sweep, codes: Ints, count: int, weights: Scaled) -> None:
        self.cells, offsets = _with_room(self.cells, count), sweep.batch.offsets
        if self.units is None:
            add_first_visits(self.cells, codes, offsets, self.episodes, sweep.returns, weights)
            self.episodes += len(sweep.batch)
        else:
            self.units = _with_room(self.units, count)
            add_samples(self.cells, codes, sweep.returns, weights)
            add_episode_totals(self.units, codes, offsets, sweep.returns, *weights)

    def merge(self, other: Self, codes: Ints) -> None:
        self.cells = merged(_with_room(self.cells, int(codes.max(initial=-1)) + 1), codes, other.cells)
        if self.units is not None and other.units is not None:
            self.units = merged(self.units, codes, other.units)

    def __getstate__(self) -> dict[str, Any]:
        used = len(np.trim_zeros(self.cells["visits"], "b"))
        return vars(self) | {
            "cells": self.cells[:used],
            "units": None if self.units is None else self.units[:used],
        }


def _with_room(cells: WeightedMoments, count: int) -> WeightedMoments:
    """Room to spare costs no memory until it is written, whereas a copy does."""
    return cells if len(cells) >= count else grown(cells, count if count < CACHED_CELLS else 3 * count)


@kernel
def _first_rows(codes: Ints, known: int, count: int) -> Ints:
    """The row at which each code from `known` on first appears, as codes are numbered in that order."""
    rows, found = np.empty(count - known, np.int64), 0
    for row in range(len(codes) if count > known else 0):
        if codes[row] == known + found:
            rows[found] = row
            found += 1
    return rows[:found]


class Visits:
    def __init__(self, spec: TableSpec) -> None:
        self.spec, self.steps = spec, 0
        self.states, self.pairs = VisitCells(spec.every), VisitCells(spec.every)
        # π(a|s) of each pair, or None once it has proved to depend on more than the state.
        self.chances: Floats | None = np.zeros(0) if spec.off_policy and spec.actions else None
        self._known = 0

    def add(self, sweep: Sweep) -> None:
        codes, spec = sweep.codes, self.spec
        weights = sweep.of(0).weighed.weights if spec.off_policy else UNWEIGHTED
        self.states.add(sweep, sweep.states, codes.state_count, weights)
        if spec.actions:
            after = sweep.of(0).weighed.following if spec.off_policy else UNWEIGHTED
            self.pairs.add(sweep, sweep.pairs, codes.pairs.count, after)
            self._note_chances(sweep)
        self.steps += sweep.batch.steps
        self.refuse_rare_labels(codes, int(sweep.batch.layout.file_starts[-1]))

    def _note_chances(self, sweep: Sweep) -> None:
        if self.chances is None:
            return
        chances, pairs = sweep.of(0).chances, sweep.pairs
        new = _first_rows(pairs, self._known, sweep.codes.pairs.count)
        rows = np.append(new, np.arange(0, len(pairs), len(pairs) // 256 + 1))
        values = np.exp(chances.values[rows]) if chances.logarithm else chances.values[rows]
        if chances.keep is not None:
            values[chances.keep[rows]] = 1.0  # the logging policy takes no action that it never took
        self._learn(pairs[rows], values)

    def _learn(self, pairs: Ints, values: Floats) -> None:
        if self.chances is not None and len(pairs):
            new, count = pairs >= self._known, max(self._known, int(pairs.max()) + 1)
            self.chances, self._known = grown(self.chances, count), count
            self.chances[pairs[new]] = values[new]
            if np.abs(self.chances[pairs] - values).max() > 1e-6:
                self.chances = None

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.steps += other.steps
        self.states.merge(other.states, recoding.states)
        self.pairs.merge(other.pairs, recoding.pairs)
        if other.chances is None:
            self.chances = None
        else:
            self._learn(recoding.pairs, other.chances[: len(recoding.pairs)])

    def refuse_rare_labels(self, codes: StateActionIndex, log_rows: int) -> None:
        """Raise HardlyRepeats as soon as that is plain, before the tables have taken much memory."""
        if self.spec.insist:
            return
        if self._rare(codes.states, log_rows):
            raise HardlyRepeats("states")
        if self.spec.actions and _continuous(codes.pairs) and self._rare(codes.pairs, log_rows):
            raise HardlyRepeats("actions")

    def _rare(self, labels: Codes, log_rows: int) -> bool:
        repeats = self.steps - labels.count
        # Repeats grow as the square of the rows read, while there are few.
        if self.steps < ENOUGH_ROWS or repeats * log_rows >= (1 - DISTINCT_SHARE) * self.steps**2:
            return False
        return self.steps >= min(log_rows, 50_000 if _continuous(labels) else 1_000_000)

    def unlogged_mass(self, codes: StateActionIndex) -> Floats | None:
        """For each state, the target's probability of actions that were never logged there."""
        return None if self.chances is None else unlogged_mass(self.chances, codes)


def unlogged_mass(chances: Floats, codes: StateActionIndex) -> Floats:
    """For each state, the probability that the chances of its logged pairs leave over."""
    mass = 1 - np.bincount(codes.state_of_pair, chances[: codes.pairs.count], codes.state_count)
    return np.where(mass > 0.005, mass, 0.0)  # less may be rounding


def _continuous(labels: Codes) -> bool:
    return bool(labels.count) and any(t.is_float() or t.is_nested() for t in labels.held().dtypes)
