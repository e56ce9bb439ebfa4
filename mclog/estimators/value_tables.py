"""First-visit and every-visit Monte Carlo prediction (Sutton and Barto, §5.1, §5.2): v(s) and q(s, a)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints
from mclog.log.codes import Recoding, StateActionIndex
from mclog.log.episodes import Episodes
from mclog.log.workers import Threads
from mclog.mdp.greedy import greedy_notes, greedy_pairs
from mclog.results.frames import nullable, pair_order, state_ranks
from mclog.stats.growth import grown
from mclog.stats.intervals import cell_evidence, value_interval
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
    per_episode,
)
from mclog.stats.return_bounds import ReturnBounds
from mclog.stats.weights import Scaled, scaled, times

# The formulas make dozens of temporary arrays: these many cells keep them in the cache.
_BLOCK = 32_768
_CELLS = "cells", "by_episode", "logged"
Columns = Sequence[pl.Expr | pl.Series]


class VisitMoments:
    """The moments of (weight, return) over the visits to each state, or to each pair.

    Visits within an episode are not independent, so where every one counts, `by_episode` has one sample an
    episode for the intervals. Where visits count unequally, `logged` has the moments of (count, return).
    """

    def __init__(self, every: bool) -> None:
        self.every, self.episodes = every, 0
        self.cells, self.by_episode, self.logged = empty_cells(0), empty_cells(0), empty_cells(0)

    def add(
        self, offsets: Ints, codes: Ints, count: int, returns: Floats, weights: Scaled, counts: Floats | None
    ) -> None:
        weights = times(weights, counts)
        self.cells = self._added(self.cells, offsets, codes, count, returns, weights)
        if counts is not None:
            self.logged = self._added(self.logged, offsets, codes, count, returns, scaled(counts))
        if self.every:
            self.by_episode = _with_room(self.by_episode, count)
            add_episode_totals(self.by_episode, codes, offsets, returns, *weights)
        self.episodes += len(offsets) - 1

    def _added(
        self, cells: WeightedMoments, offsets: Ints, codes: Ints, count: int, returns: Floats, weights: Scaled
    ) -> WeightedMoments:
        cells = _with_room(cells, count)
        if self.every:
            add_samples(cells, codes, returns, weights)
        else:
            add_first_visits(cells, codes, offsets, self.episodes, returns, weights)
        return cells

    def merge(self, other: Self, codes: Ints) -> None:
        for name in _CELLS:
            if len(theirs := getattr(other, name)):
                mine = _with_room(getattr(self, name), int(codes.max(initial=-1)) + 1)
                setattr(self, name, merged(mine, codes, theirs))

    def __getstate__(self) -> dict[str, Any]:
        used = len(np.trim_zeros(self.cells["visits"], "b"))
        return vars(self) | {name: getattr(self, name)[:used] for name in _CELLS}

    def rows(self, unlogged: Floats, off_policy: bool, bounds: ReturnBounds, level: float) -> pl.DataFrame:
        """The table's numbers, in the order of the codes. `unlogged` has an entry for each row."""

        def block_at(start: int) -> pl.DataFrame:
            rows = slice(start, min(start + _BLOCK, len(unlogged)))
            cells, by_episode = self.cells[rows], self.by_episode[rows] if self.every else None
            if len(self.logged):
                cells = per_episode(cells, self.logged[rows])
                by_episode = None if by_episode is None else per_episode(by_episode, self.logged[rows])
            evidence = cell_evidence(cells, off_policy=off_policy, episodes=by_episode)
            low, high = value_interval(evidence._replace(unlogged=unlogged[rows]), bounds, level)
            block = {
                "value": evidence.errors.value,
                "ci_low": low,
                "ci_high": high,
                "visits": cells["visits"],
            }
            block["mean_return"] = mean_return(cells)
            if off_policy:
                block |= {
                    "ordinary": ordinary(cells),
                    "weighted": block["value"],
                    "ess": effective_size(cells),
                }
            return pl.DataFrame([nullable(name, values) for name, values in block.items()])

        blocks: list[pl.DataFrame] = []
        Threads().each(block_at, range(0, len(unlogged), _BLOCK), blocks.append, "Tabulating")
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
        self.add(episodes, episodes.returns)

    def add(self, episodes: Episodes, returns: Floats, counts: Floats | None = None) -> None:
        """`counts` says how much each row's visit counts, beside its episode's sample weight."""
        if episodes.sample_weight is not None:
            counts = np.repeat(episodes.sample_weight, episodes.batch.lengths) * (
                1 if counts is None else counts
            )
        # A visit to a state has the weight ρₜ. One to a pair has ρₜ₊₁, since its action is given.
        own, following = episodes.weights(0).products[:2] if self.off_policy else (UNWEIGHTED, UNWEIGHTED)
        if self.states:
            self.states.add(
                episodes.offsets, episodes.states, episodes.codes.state_count, returns, own, counts
            )
        if self.pairs:
            self.pairs.add(
                episodes.offsets, episodes.pairs, episodes.codes.pairs.count, returns, following, counts
            )

    def merge(self, other: Self, recoding: Recoding) -> None:
        if self.states and other.states:
            self.states.merge(other.states, recoding.states)
        if self.pairs and other.pairs:
            self.pairs.merge(other.pairs, recoding.pairs)

    def tables(
        self, codes: StateActionIndex, bounds: ReturnBounds, level: float, here: Floats, later: float
    ) -> "ValueTables":
        """`here` and `later` are the target's chances of an unlogged action, in each state and after it."""
        assert self.states is not None
        settings = self.off_policy, bounds, level
        states = self.states.rows(np.minimum(here + later, 1), *settings)
        pairs = self.pairs.rows(np.full(codes.pairs.count, later), *settings) if self.pairs else None
        return ValueTables(codes, states, pairs)


@dataclass(frozen=True)
class ValueTables:
    """The numbers of v(s) and of q(s, a), in the order of the codes."""

    codes: StateActionIndex
    state_rows: pl.DataFrame
    pair_rows: pl.DataFrame | None
    greedy_by: str = "value"  # the column of q that picks each state's greedy action

    def parts(self) -> list[pl.DataFrame]:
        return [rows for rows in (self.state_rows, self.pair_rows) if rows is not None]

    def with_columns(self, states: Columns, pairs: Columns) -> Self:
        pair_rows = None if self.pair_rows is None else self.pair_rows.with_columns(pairs)
        return replace(
            self, state_rows=self.state_rows.with_columns(states), pair_rows=pair_rows, greedy_by="value"
        )

    def without_intervals(self) -> Self:
        unknown = [pl.lit(None, pl.Float64).alias(end) for end in ("ci_low", "ci_high")]
        return replace(self.with_columns(unknown, unknown), greedy_by=self.greedy_by)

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
        values, visits = (pair_rows[name].to_numpy() for name in (self.greedy_by, "visits"))
        best = greedy_pairs(values, visits, states, order, count)
        places = pl.Series(best)
        return [
            self.codes.pairs.labels()["action"].gather(places.set(places < 0, None)).alias("greedy_action"),
            pl.Series("greedy_note", greedy_notes(values, states, count), pl.String),
        ]
