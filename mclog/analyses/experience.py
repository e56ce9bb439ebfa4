"""Counting a model from a log: what followed each pair, and what each target does there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import polars as pl

from mclog.analyses.tables import pair_order, state_ranks
from mclog.analyses.tally import Sweep
from mclog.compiled import Bools, Floats, Ints, kernel, read_only
from mclog.errors import MclogError
from mclog.log.batch import Batch
from mclog.log.codes import CodedBatch, Recoding, StateActionIndex
from mclog.log.ids import mixed
from mclog.mdp.transitions import Transitions
from mclog.stats.growth import grown
from mclog.stats.return_bounds import RewardExtremes

if TYPE_CHECKING:
    from mclog.mdp.tabular import TabularMDP

# Episodes pile up at a time limit if so many would end together with a probability below exp(−this).
_PILE_UP = 12


def dealt(batch: Batch, seed: int, groups: int) -> Ints:
    """A group for each episode, as its id and the seed decide, unrelated to a holdout of the same seed."""
    return (mixed(mixed(batch.keys + mixed(np.array([seed], np.int64)))) >> 1) % groups


@kernel
def _add_rewards(sums: Floats, pairs: Ints, reward: Floats) -> None:
    for t in range(len(pairs)):
        sums[pairs[t], 0] += 1
        sums[pairs[t], 1] += reward[t]


class Experience:
    """The counts of all episodes, or of one of two folds."""

    def __init__(self, fold: int | None = None, seed: int = 0) -> None:
        self.fold, self.seed = fold, seed
        self.transitions, self.reach = Transitions(), RewardExtremes()
        self.sums = np.zeros((0, 2))  # visits and rewards, by pair
        self.starts = np.zeros(0)
        # The last pairs of the longest episodes, which may prove to have met a time limit.
        self.finals = np.zeros(0)

    def add(self, sweep: Sweep) -> None:
        if self.fold is not None:
            sweep = sweep.take(dealt(sweep.batch, self.seed, 2) == self.fold)
        if not len(batch := sweep.batch):
            return
        pairs, longest = sweep.pairs, self.reach.longest
        shape = sweep.codes.pairs.count, sweep.codes.state_count
        self.reach.add(batch.reward, batch.offsets, batch.flagged("truncated"))
        self._make_room(*shape, longest)
        self.transitions.add(pairs, sweep.states, batch.offsets, shape)
        _add_rewards(self.sums, pairs, batch.reward)
        np.add.at(self.starts, sweep.states[batch.firsts], 1.0)
        np.add.at(self.finals, pairs[batch.lasts[batch.lengths == self.reach.longest]], 1.0)

    def merge(self, other: Self, recoding: Recoding) -> None:
        if not other.reach.episodes:
            return
        (states, pairs), longest = recoding, self.reach.longest
        self.reach.merge(other.reach)
        self._make_room(int(pairs.max()) + 1, int(states.max()) + 1, longest)
        self.transitions.merge(other.transitions, pairs, states)
        self.sums[pairs] += grown(other.sums, len(pairs))[: len(pairs)]
        self.starts[states] += grown(other.starts, len(states))[: len(states)]
        if other.reach.longest == self.reach.longest:
            self.finals[pairs] += grown(other.finals, len(pairs))[: len(pairs)]

    def _make_room(self, pairs: int, states: int, longest_before: int) -> None:
        self.sums, self.starts = grown(self.sums, pairs), grown(self.starts, states)
        self.finals = grown(self.finals if longest_before == self.reach.longest else np.zeros(0), pairs)

    def model(self, atlas: "Atlas", gamma: float, whole: "TabularMDP | None" = None) -> "TabularMDP":
        """A fold takes its time limit from the model of the `whole` log."""
        from scipy import sparse

        from mclog.mdp.tabular import TabularMDP

        order, size = atlas.order, len(atlas.ranks) + 1
        self._make_room(len(order), size, self.reach.longest)
        pairs, states, counts = self.transitions.distinct(atlas.places, atlas.ranks)
        (visits, rewards), finals = self.sums[order].T, self.finals[order]
        rows = pairs.searchsorted(np.arange(len(order) + 1, dtype=pairs.dtype))
        moves = sparse.csr_array((counts, states, rows.astype(pairs.dtype)), (len(order), size))
        onward = moves @ np.ones(size)
        limit = whole.limit if whole else self._time_limit(finals, 1 - onward / np.maximum(visits, 1))
        followed = visits - finals * (limit == self.reach.longest)
        moves.data = counts / np.repeat(followed, np.diff(rows))
        if len(blind := np.flatnonzero((followed == 0) & (visits > 0))):
            moves += sparse.csr_array(
                (np.ones(len(blind)), (blind, np.full(len(blind), size - 1))), moves.shape
            )
        start = np.zeros(size)
        start[atlas.ranks] = self.starts[: size - 1] / max(self.reach.episodes, 1)
        reward = rewards / np.maximum(visits, 1)
        return TabularMDP(
            atlas.state, visits.copy(), followed, followed - onward, reward, moves, start, gamma, limit
        )

    def _time_limit(self, finals: Floats, ending: Floats) -> int | None:
        """The longest length, if it is the clock that ends those episodes and not their state."""
        reach, last, count = self.reach, finals > 0, finals.sum()
        surprise = -finals[last] @ np.log(ending[last])
        if not surprise and (count >= 5 or reach.longest_truncated < reach.longest):
            return None
        # One episode has to be the longest, so it is no surprise.
        return reach.longest if reach.time_limit or surprise * (1 - 1 / count) > _PILE_UP else None


@kernel
def _extend(ranges: Floats, pairs: Ints, chances: Floats) -> None:
    for t in range(len(pairs)):
        ranges[pairs[t], 0] = max(ranges[pairs[t], 0], chances[t])
        ranges[pairs[t], 1] = max(ranges[pairs[t], 1], 1 - chances[t])


class TargetChances:
    """For each target and pair: the highest π, 1 − the lowest, and 1 if the logging policy is kept."""

    def __init__(self, targets: int) -> None:
        self.ranges = [np.zeros((0, 3)) for _ in range(targets)]

    def add(self, sweep: Sweep) -> None:
        for target, ranges in enumerate(self.ranges):
            pairs, chances = sweep.pairs, sweep.of(target).chances
            self.ranges[target] = ranges = grown(ranges, sweep.codes.pairs.count)
            _extend(ranges, pairs, read_only(chances.probabilities()))
            if chances.keep is not None:
                ranges[pairs[chances.keep], 2] = 1

    def merge(self, other: Self, recoding: Recoding) -> None:
        pairs = recoding.pairs
        for target, theirs in enumerate(other.ranges):
            self.ranges[target] = ranges = grown(self.ranges[target], int(pairs.max(initial=-1)) + 1)
            ranges[pairs] = np.maximum(ranges[pairs], theirs[: len(pairs)])

    def of(self, target: int, codes: StateActionIndex) -> tuple[Floats, Bools, Bools]:
        """For each pair: π, whether it shows π to depend on more than the state, and whether b is kept."""
        high, rest, kept = self.ranges[target][: codes.pairs.count].T
        totals = np.bincount(codes.state_of_pair, high)[codes.state_of_pair]
        return high, (kept == 0) & ((high + rest - 1 > 1e-4) | (totals > 1.02)), kept > 0


@dataclass(frozen=True)
class Atlas:
    """A model numbers its states and pairs in sorted order, so that nothing depends on the order of rows."""

    ranks: Ints  # the model's number of each state's code
    order: Ints  # the code of each of the model's pairs
    state: Ints
    states: pl.DataFrame
    actions: pl.DataFrame

    @classmethod
    def of(cls, codes: StateActionIndex) -> Self:
        ranks = state_ranks(codes)
        order = pair_order(codes, ranks)
        labels = codes.state_labels(np.argsort(ranks)), codes.pairs.labels(order)
        return cls(ranks, order, ranks[codes.state_of_pair[order]], *labels)

    @property
    def places(self) -> Ints:
        """The model's number of each pair's code."""
        return np.argsort(self.order)

    def reader(self) -> Callable[[Batch], Ints]:
        """Finds the model's number of each row's pair, in a later pass."""
        codes = StateActionIndex()
        if self.states.width:
            codes.states.encode(self.states)
        codes.pairs.encode(self.actions, self.state)

        def read(batch: Batch) -> Ints:
            pairs = CodedBatch(batch, codes).pairs
            if codes.pairs.count > len(self.order):
                raise MclogError(f"{batch.layout.roles.log} changed while it was being read. Try again.")
            return pairs

        return read
