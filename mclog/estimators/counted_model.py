"""The finite model that is counted from a log, and the targets as policies in it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from mclog.compiled import Floats, Ints, kernel
from mclog.errors import MclogError
from mclog.estimators.base import NoModel, ScoredLog, sample_weights
from mclog.log.batch import Batch
from mclog.log.codes import Recoding, StateActionIndex
from mclog.log.episodes import Episodes
from mclog.mdp.tabular import TabularMDP, TabularPolicy
from mclog.mdp.transitions import Transitions
from mclog.results.frames import pair_order, state_ranks
from mclog.stats.growth import grown
from mclog.stats.return_bounds import RewardExtremes
from mclog.wording import shown

# Episodes pile up at a time limit if so many would end together with a probability below exp(−this).
_PILE_UP = 12


@kernel
def _add_steps(sums: Floats, pairs: Ints, reward: Floats, offsets: Ints, weights: Floats) -> None:
    for episode, w in enumerate(weights):
        for t in range(offsets[episode], offsets[episode + 1]):
            sums[pairs[t], 0] += w
            sums[pairs[t], 1] += w * w
            sums[pairs[t], 2] += w * reward[t]
        sums[pairs[offsets[episode + 1] - 1], 3] += w


class TransitionCounts:
    """How often each pair was taken, what it earned, and which state followed, by sample weights w."""

    columns = ("pair",)

    def __init__(self, targets: int = 0) -> None:
        self.transitions, self.extremes = Transitions(), RewardExtremes()
        self.sums = np.zeros((0, 4))  # by pair: Σw, Σw², Σwr, and Σw of episodes' last steps
        self.starts = np.zeros(0)
        # The last pairs of the longest episodes, which may prove to have met a time limit.
        self.finals = np.zeros(0)

    def update(self, episodes: Episodes) -> None:
        batch, pairs, longest = episodes.batch, episodes.pairs, self.extremes.longest
        shape, weights = (episodes.codes.pairs.count, episodes.codes.state_count), sample_weights(episodes)
        self.extremes.add(batch.reward, batch.offsets, batch.flagged("truncated"))
        self._make_room(*shape, longest)
        self.transitions.add(pairs, episodes.states, batch.offsets, shape, episodes.sample_weight)
        _add_steps(self.sums, pairs, batch.reward, batch.offsets, weights)
        np.add.at(self.starts, episodes.states[batch.firsts], weights)
        longest_ones = batch.lengths == self.extremes.longest
        np.add.at(self.finals, pairs[batch.lasts[longest_ones]], weights[longest_ones])

    def merge(self, other: Self, recoding: Recoding) -> None:
        if not other.extremes.episodes:
            return
        (states, pairs), longest = recoding, self.extremes.longest
        self.extremes.merge(other.extremes)
        self._make_room(int(pairs.max()) + 1, int(states.max()) + 1, longest)
        self.transitions.merge(other.transitions, pairs, states)
        self.sums[pairs] += grown(other.sums, len(pairs))[: len(pairs)]
        self.starts[states] += grown(other.starts, len(states))[: len(states)]
        if other.extremes.longest == self.extremes.longest:
            self.finals[pairs] += grown(other.finals, len(pairs))[: len(pairs)]

    def _make_room(self, pairs: int, states: int, longest_before: int) -> None:
        self.sums, self.starts = grown(self.sums, pairs), grown(self.starts, states)
        self.finals = grown(self.finals if longest_before == self.extremes.longest else np.zeros(0), pairs)

    def mdp(self, index: "SortedIndex", gamma: float, whole: TabularMDP | None = None) -> TabularMDP:
        """A fold takes its time limit from the model of the `whole` log."""
        order, size = index.order, len(index.ranks) + 1
        self._make_room(len(order), size, self.extremes.longest)
        pairs, states, counts = self.transitions.distinct(index.places, index.ranks)
        (rows, squares, rewards, lasts), finals = self.sums[order].T, self.finals[order]
        divisor = np.where(rows > 0, rows, 1)
        worth = np.where(rows > 0, squares / divisor, 1)
        firsts = pairs.searchsorted(np.arange(len(order) + 1, dtype=pairs.dtype))
        moves = sparse.csr_array((counts, states, firsts.astype(pairs.dtype)), (len(order), size))
        limit = whole.limit if whole else self._time_limit(finals / worth, lasts / divisor)
        ends = lasts - finals * (limit == self.extremes.longest)
        ends[ends < 1e-9 * lasts] = 0  # weights were added up in two orders
        followed = moves @ np.ones(size) + ends
        moves.data = counts / np.repeat(followed, np.diff(firsts))
        if len(blind := np.flatnonzero((followed == 0) & (rows > 0))):
            moves += sparse.csr_array(
                (np.ones(len(blind)), (blind, np.full(len(blind), size - 1))), moves.shape
            )
        start, episodes = np.zeros(size), float(self.starts.sum())
        start[index.ranks] = self.starts[: size - 1] / (episodes or 1)
        return TabularMDP(
            state=index.state,
            # One visit counts as one, whatever its weight and the rounding.
            visits=np.round(rows / worth, 9),
            followed=np.round(followed / worth, 9),
            ends=ends / worth,
            reward=rewards / divisor,
            moves=moves,
            start=start,
            gamma=gamma,
            limit=limit,
            episodes=episodes,
            worth=worth,
        )

    def _time_limit(self, finals: Floats, ending: Floats) -> int | None:
        """The longest length, if it is the clock that ends those episodes and not their state."""
        extremes, last, count = self.extremes, finals > 0, finals.sum()
        surprise = -finals[last] @ np.log(ending[last])
        if surprise < 1e-9 and (count >= 5 or extremes.longest_truncated < extremes.longest):
            return None
        # One episode has to be the longest, so it is no surprise.
        return extremes.longest if extremes.time_limit or surprise * (1 - 1 / count) > _PILE_UP else None


@dataclass(frozen=True)
class SortedIndex:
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
            pairs = codes.pairs_of(batch)
            if codes.pairs.count > len(self.order):
                raise MclogError(f"{batch.layout.roles.log} changed while it was being read. Try again.")
            return pairs

        return read


def tabular_policies(log: ScoredLog, index: SortedIndex) -> list[TabularPolicy]:
    """Each target's probabilities of the model's pairs."""
    assert log.target_probs is not None
    codes, order, state, policies = log.sample.codes, index.order, index.state, []
    for number, target in enumerate(log.sample.targets):
        probs, varies, kept = log.target_probs.of(number, codes)
        probs, varies, kept = probs[order], varies[order], kept[order]
        if varies.any():
            pair = shown(codes.pair_labels(order[varies][:1]).row(0, named=True))
            raise NoModel(f"{target.name} depends on more than the state (first: {pair})")
        if target.from_column:
            # Where every action was logged, what a column's probabilities lack of 1 is rounding.
            actions, totals = np.bincount(state)[state], np.bincount(state, probs)[state]
            probs /= np.where((actions == max(actions.max(), 2)) & (totals > 0.995), totals, 1)
        policies.append(TabularPolicy(probs, kept))
    return policies
