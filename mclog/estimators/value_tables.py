"""First-visit and every-visit Monte Carlo prediction (Sutton and Barto, §5.1, §5.2): v(s) and q(s, a)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from mclog.compiled import Ints
from mclog.log.codes import Recoding, StateActionIndex
from mclog.log.episodes import Episodes
from mclog.log.workers import Threads
from mclog.mdp.greedy import greedy_notes, greedy_pairs
from mclog.results.frames import nullable, pair_order, state_ranks
from mclog.stats.growth import grown
from mclog.stats.intervals import value_interval
from mclog.stats.moments import (
    CACHED_CELLS,
    UNWEIGHTED,
    WeightedMoments,
    add_episode_totals,
    add_first_visits,
    add_samples,
    effective_size,
    empty_cells,
    mean_return,
    merged,
    ordinary,
    weighted,
)
from mclog.stats.return_bounds import ReturnBounds
from mclog.stats.weights import Scaled

# The formulas make dozens of temporary arrays: these many cells keep them in the cache.
_BLOCK = 32_768
Columns = Sequence[pl.Expr | pl.Series]


class VisitMoments:
    """The moments of (weight, return) over the visits to each state, or to each pair.

    Visits within an episode are not independent, so where every one counts, `units` has one sample an episode
    for the intervals.
    """

    def __init__(self, every: bool) -> None:
        self.cells, self.units = empty_cells(0), empty_cells(0) if every else None
        self.episodes = 0

    def add(self, episodes: Episodes, codes: Ints, count: int, weights: Scaled) -> None:
        self.cells, offsets = _with_room(self.cells, count), episodes.offsets
        if self.units is None:
            add_first_visits(self.cells, codes, offsets, self.episodes, episodes.returns, weights)
            self.episodes += len(episodes)
        else:
            self.units = _with_room(self.units, count)
            add_samples(self.cells, codes, episodes.returns, weights)
            add_episode_totals(self.units, codes, offsets, episodes.returns, *weights)

    def merge(self, other: Self, codes: Ints) -> None:
        self.cells = merged(_with_room(self.cells, int(codes.max(initial=-1)) + 1), codes, other.cells)
        if self.units is not None and other.units is not None:
            self.units = merged(self.units, codes, other.units)

    def __getstate__(self) -> dict[str, Any]:
        used = len(np.trim_zeros(self.cells["visits"], "b"))
        units = None if self.units is None else self.units[:used]
        return vars(self) | {"cells": self.cells[:used], "units": units}

    def rows(self, count: int, off_policy: bool, bounds: ReturnBounds, level: float) -> pl.DataFrame:
        """The table's numbers, in the order of the codes."""

        def block_at(start: int) -> pl.DataFrame:
            rows = slice(start, min(start + _BLOCK, count))
            cells, units = self.cells[rows], None if self.units is None else self.units[rows]
            low, high = value_interval(cells, bounds, level, off_policy=off_policy, units=units)
            block = {"value": weighted(cells), "ci_low": low, "ci_high": high, "visits": cells["visits"]}
            block["mean_return"] = mean_return(cells)
            if off_policy:
                block |= {
                    "ordinary": ordinary(cells),
                    "weighted": block["value"],
                    "ess": effective_size(cells),
                }
            return pl.DataFrame([nullable(name, values) for name, values in block.items()])

        blocks: list[pl.DataFrame] = []
        Threads().each(block_at, range(0, count, _BLOCK), blocks.append, "Tabulating")
        return pl.concat(blocks, rechunk=True).cast({"visits": pl.Int64})


def _with_room(cells: WeightedMoments, count: int) -> WeightedMoments:
    """Room to spare costs no memory until it is written, whereas a copy does."""
    return cells if len(cells) >= count else grown(cells, count if count < CACHED_CELLS else 3 * count)


class Visits:
    """The sums for v(s), for q(s, a), or for both. `off_policy` weighs them for the first target."""

    def __init__(
        self, off_policy: bool, every: bool = False, states: bool = True, pairs: bool = True
    ) -> None:
        self.off_policy = off_policy
        self.states = VisitMoments(every) if states else None
        self.pairs = VisitMoments(every) if pairs else None

    def update(self, episodes: Episodes) -> None:
        # A visit to a state has the weight ρₜ. One to a pair has ρₜ₊₁, since its action is given.
        own, following = episodes.weights(0).products[:2] if self.off_policy else (UNWEIGHTED, UNWEIGHTED)
        if self.states:
            self.states.add(episodes, episodes.states, episodes.codes.state_count, own)
        if self.pairs:
            self.pairs.add(episodes, episodes.pairs, episodes.codes.pairs.count, following)

    def merge(self, other: Self, recoding: Recoding) -> None:
        if self.states and other.states:
            self.states.merge(other.states, recoding.states)
        if self.pairs and other.pairs:
            self.pairs.merge(other.pairs, recoding.pairs)

    def tables(self, codes: StateActionIndex, bounds: ReturnBounds, level: float) -> "ValueTables":
        assert self.states is not None
        states = self.states.rows(codes.state_count, self.off_policy, bounds, level)
        pairs = self.pairs.rows(codes.pairs.count, self.off_policy, bounds, level) if self.pairs else None
        return ValueTables(codes, states, pairs)


@dataclass(frozen=True)
class ValueTables:
    """The numbers of v(s) and of q(s, a), in the order of the codes."""

    codes: StateActionIndex
    state_rows: pl.DataFrame
    pair_rows: pl.DataFrame | None

    def with_columns(self, states: Columns, pairs: Columns) -> Self:
        pair_rows = None if self.pair_rows is None else self.pair_rows.with_columns(pairs)
        return replace(self, state_rows=self.state_rows.with_columns(states), pair_rows=pair_rows)

    def without_intervals(self) -> Self:
        unknown = [pl.lit(None, pl.Float64).alias(end) for end in ("ci_low", "ci_high")]
        return self.with_columns(unknown, unknown)

    def labelled(self) -> tuple[pl.DataFrame | None, pl.DataFrame | None]:
        """The tables of states and of actions, sorted by their labels."""
        codes, ranks, actions = self.codes, state_ranks(self.codes), None
        columns = [*codes.state_labels(), *self.state_rows]
        if self.pair_rows is not None:
            order = pair_order(codes, ranks)
            actions = pl.DataFrame([*codes.pair_labels(order), *self.pair_rows[order]])
            columns += self._greedy(self.pair_rows, order)
        return pl.DataFrame(columns)[np.argsort(ranks)] if codes.states.count else None, actions

    def _greedy(self, pair_rows: pl.DataFrame, order: Ints) -> list[pl.Series]:
        """Each state's best action, and a note where that was no choice."""
        states, count = self.codes.state_of_pair, self.codes.state_count
        values, visits = (pair_rows[name].to_numpy() for name in ("value", "visits"))
        best = greedy_pairs(values, visits, states, order, count)
        places = pl.Series(best)
        return [
            self.codes.pairs.labels()["action"].gather(places.set(places < 0, None)).alias("greedy_action"),
            pl.Series("greedy_note", greedy_notes(values, states, count), pl.String),
        ]
