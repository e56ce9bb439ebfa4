"""Sums over the logged probabilities, for the test of whether they chose the actions."""

from collections.abc import Iterator
from itertools import islice
from typing import Self

import numpy as np
import polars as pl

from mclog.analyses.tally import Sweep
from mclog.compiled import Floats, Ints
from mclog.diagnostics.wagers import LEVELS, WIDTH, add_rows, count_levels, merge_rows, ratio_sums
from mclog.log.batch import Batch
from mclog.log.bins import element, is_vector
from mclog.log.codes import Recoding, StateActionIndex
from mclog.log.layout import ROW
from mclog.policies.targets import ColumnTarget
from mclog.stats.growth import grown

# Where states hardly repeat, the first so many rows are grouped by the size of each of so many coordinates.
# As many rows, evenly spaced, stand for the whole log.
SAMPLED_ROWS, MOST_COORDINATES = 200_000, 8
WHOLE_LOG = ""
# Sizes beyond 2^±12 share a group.
_HALF_OCTAVES = 24


class PairSums:
    """A row of `wagers` sums for each pair."""

    def __init__(self) -> None:
        self.table: Floats = np.zeros((0, WIDTH))

    def add(self, pairs: Ints, count: int, levels: Ints) -> None:
        self.table = grown(self.table, count)
        add_rows(self.table, pairs, levels)

    def merge(self, other: Self, pairs: Ints) -> None:
        if len(other.table):
            self.table = grown(self.table, int(pairs.max()) + 1)
            merge_rows(self.table, pairs, other.table)


class Draws:
    """`by_state` serves where the pass makes tables. Otherwise `by_range` has a grouping a coordinate."""

    def __init__(self, targets: int) -> None:
        self.levels = np.zeros(LEVELS + 1, np.int64)
        self.smallest = 1.0
        self.ratios = np.zeros((targets, 3))
        self.by_state = PairSums()
        self.by_range: dict[str, tuple[StateActionIndex, PairSums]] = {}

    def add(self, sweep: Sweep) -> None:
        probabilities = sweep.behavior.probabilities()
        levels = count_levels(self.levels, probabilities)
        self.smallest = min(self.smallest, float(probabilities.min()))
        for number, target in enumerate(sweep.tally.plan.targets):
            # Other targets are known to be distributions.
            if isinstance(target, ColumnTarget):
                chances = sweep.tally.readers[number](sweep).probabilities()
                self.ratios[number] += ratio_sums(chances, levels)
        visits = sweep.tally.collectors.get("visits")
        if visits and visits.spec.actions:
            self.by_state.add(sweep.pairs, sweep.codes.pairs.count, levels)
        elif sweep.batch.layout.needs.actions:
            self._add_by_range(sweep.batch, levels)

    def _add_by_range(self, batch: Batch, levels: Ints) -> None:
        actions, numbers = batch.frame["action"], batch.frame[ROW].to_numpy()
        if actions.dtype.is_nested() or _has_fractions(actions):
            return
        spread = np.flatnonzero(numbers % (int(batch.layout.file_starts[-1]) // SAMPLED_ROWS + 1) == 0)
        groupings = [(WHOLE_LOG, np.zeros(len(spread)), spread)] if len(spread) else []
        if len(head := np.flatnonzero(numbers < SAMPLED_ROWS)):
            coordinates = islice(_coordinates(batch.states, head), MOST_COORDINATES)
            groupings += [(name, values, head) for name, values in coordinates]
        for name, values, rows in groupings:
            codes, sums = self.by_range.setdefault(name, (StateActionIndex(), PairSums()))
            groups = codes.states.encode(pl.DataFrame({"near": _rounded(values)}))
            sums.add(
                codes.pairs.encode(actions.gather(rows).to_frame(), groups), codes.pairs.count, levels[rows]
            )

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.levels += other.levels
        self.smallest = min(self.smallest, other.smallest)
        self.ratios += other.ratios
        self.by_state.merge(other.by_state, recoding.pairs)
        for name, (their_codes, theirs) in other.by_range.items():
            codes, sums = self.by_range.setdefault(name, (StateActionIndex(), PairSums()))
            sums.merge(theirs, codes.absorb(their_codes).pairs)


def _coordinates(states: pl.DataFrame, rows: Ints) -> Iterator[tuple[str, Floats]]:
    for column in (column.gather(rows) for column in states):
        parts = {column.name: column}
        if is_vector(column.dtype):
            parts = {f"{column.name}[{i}]": element(column, i) for i in range(MOST_COORDINATES)}
        for name, part in parts.items():
            if (part.dtype.is_numeric() or part.dtype == pl.Boolean) and part.null_count() < len(part):
                yield name, part.cast(pl.Float64).fill_null(0).to_numpy()


@np.errstate(all="ignore")
def _rounded(values: Floats) -> Floats:
    """Towards 0, to a power of √2: ranges that every worker agrees on without having seen the data."""
    steps = np.clip(np.floor(2 * np.log2(np.abs(values))), -_HALF_OCTAVES, _HALF_OCTAVES)
    return np.sign(values) * 2.0 ** (steps / 2)


def _has_fractions(actions: pl.Series) -> bool:
    return actions.dtype.is_float() and (actions != actions.floor()).any()
