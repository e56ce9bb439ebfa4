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
from mclog.mdp.greedy import greedy_pairs
from mclog.results.frames import greedy_note, nullable, pair_order, state_ranks
from mclog.stats.growth import roomy
from mclog.stats.intervals import cell_evidence, value_interval
from mclog.stats.moments import (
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
            self.by_episode = roomy(self.by_episode, count)
            add_episode_totals(self.by_episode, codes, offsets, returns, *weights)
        self.episodes += len(offsets) - 1

    def _added(
        self, cells: WeightedMoments, offsets: Ints, codes: Ints, count: int, returns: Floats, weights: Scaled
    ) -> WeightedMoments:
        cells = roomy(cells, count)
        if self.every:
            add_samples(cells, codes, returns, weights)
        else:
            add_first_visits(cells, codes, offsets, self.episodes, returns, weights)
        return cells

    def merge(self, other: Self, codes: Ints) -> None:
        for name in _CELLS:
            if len(theirs := getattr(other, name)):
                mine = roomy(getattr(self, name), int(codes.max(initial=-1)) + 1)
                setattr(self, name, merged(mine, codes, theirs))

    def __getstate__(self) -> dict[str, Any]:
        used = len(np.trim_zeros(self.cells["visits"], "b"))
        return vars(self) | {name: getattr(self, name)[:used] for name in _CELLS}

    def rows(
        self, codes: Ints, unlogged: Floats, off_policy: bool, bounds: ReturnBounds, level: float
    ) -> pl.DataFrame:
        """The table's numbers for these codes. `unlogged` has an entry for each code."""
        names = "value", "ci_low", "ci_high", "mean_return", *(("ordinary", "ess") if off_policy else ())
        numbers, visits = np.empty((len(names), len(codes))), np.empty(len(codes), np.int64)

        def fill(start: int) -> None:
            own = codes[rows := slice(start, start + _BLOCK)]
            cells, by_episode = self.cells.take(own), self.by_episode.take(own) if self.every else None
            if len(self.logged):
                cells = per_episode(cells, logged := self.logged.take(own))
                by_episode = None if by_episode is None else per_episode(by_episode, logged)
            evidence = cell_evidence(cells, off_policy=off_policy, episodes=by_episode)
            ends = value_interval(evidence._replace(unlogged=unlogged[own]), bounds, level)
            weighed = (ordinary(cells), effective_size(cells)) if off_policy else ()
            numbers[:, rows] = evidence.errors.value, *ends, mean_return(cells), *weighed
            visits[rows] = cells["visits"]

        Threads().each(fill, range(0, len(codes), _BLOCK), lambda _: None, "Tabulating")
        columns = list(map(nullable, names, numbers))
        columns.insert(3, pl.Series("visits", visits))
        if off_policy:
            columns.insert(-1, columns[0].alias("weighted"))
        return pl.DataFrame(columns)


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
        ranks, settings = state_ranks(codes), (self.off_policy, bounds, level)
        state_codes, pair_codes, pairs = np.argsort(ranks), np.empty(0, np.int64), None
        states = self.states.rows(state_codes, np.minimum(here + later, 1), *settings)
        if self.pairs:
            pair_codes = pair_order(codes, ranks)
            pairs = self.pairs.rows(pair_codes, np.broadcast_to(later, codes.pairs.count), *settings)
        return ValueTables(codes, state_codes, pair_codes, states, pairs)


@dataclass(frozen=True)
class ValueTables:
    """The numbers of v(s) and of q(s, a), sorted by their labels, and the code of each row."""

    codes: StateActionIndex
    state_codes: Ints
    pair_codes: Ints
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
        """The tables of states and of actions."""
        codes, actions = self.codes, None
        columns = [*codes.state_labels(self.state_codes), *self.state_rows]
        if self.pair_rows is not None:
            actions = pl.DataFrame([*codes.pair_labels(self.pair_codes), *self.pair_rows])
            columns += self._greedy(actions)
        return pl.DataFrame(columns) if codes.states.count else None, actions

    def _greedy(self, actions: pl.DataFrame) -> list[pl.Series]:
        """Each state's best action, and a note where that was no choice."""
        count = len(self.state_codes)
        states = np.arange(count).repeat(np.bincount(self.codes.state_of_pair, None, count)[self.state_codes])
        values, visits = (actions[name].to_numpy() for name in (self.greedy_by, "visits"))
        best = pl.Series(greedy_pairs(values, visits, states, np.arange(len(states)), count))
        chosen = actions["action"].gather(best.set(best < 0, None))
        return [chosen.alias("greedy_action"), greedy_note(values, states, count)]
