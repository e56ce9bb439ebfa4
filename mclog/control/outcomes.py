"""Sums of what followed each pair, a reward or a return, from which its mean and its error are known."""

from typing import Self

import numpy as np

from mclog.compiled import Floats, Ints
from mclog.control.evidence import ActionValues
from mclog.estimators.counted_model import SortedIndex
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.stats.growth import grown
from mclog.stats.moments import UNWEIGHTED, add_samples, empty_cells, merged
from mclog.stats.units import GROUPS, jackknife, units_repeat
from mclog.stats.weights import scaled

# Each pair's returns are summed by so many groups of units.
PAIR_GROUPS = 32
ALL = slice(None)


def _row_weights(episodes: Episodes) -> Floats | None:
    weights = episodes.sample_weight
    return None if weights is None else np.repeat(weights, episodes.batch.lengths)


class Outcomes:
    def __init__(self) -> None:
        self.cells = empty_cells(0)

    def add(
        self, episodes: Episodes, outcomes: Floats, weights: Floats | None = None, rows: Ints | slice = ALL
    ) -> None:
        """Each row has an outcome, and may have a weight beside its sample weight. Only `rows` count."""
        if (sampled := _row_weights(episodes)) is not None:
            weights = sampled if weights is None else sampled * weights
        pairs = episodes.pairs
        self.cells = grown(self.cells, episodes.codes.pairs.count)
        add_samples(
            self.cells, pairs[rows], outcomes[rows], UNWEIGHTED if weights is None else scaled(weights[rows])
        )

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.cells = merged(self.cells, recoding.pairs, other.cells)

    def values(self, index: SortedIndex) -> ActionValues:
        return ActionValues.of(index.state, grown(self.cells, len(index.order))[index.order])


class UnitReturns:
    """Shows how far the visits of one unit repeat each other. `sums[pair, group]` is Σw and ΣwG."""

    def __init__(self) -> None:
        self.returns, self.sums, self.episodes = Outcomes(), np.zeros((0, PAIR_GROUPS, 2)), np.zeros(GROUPS)

    def update(self, episodes: Episodes) -> None:
        assert episodes.unit is not None
        self.returns.add(episodes, episodes.returns)
        self.episodes += np.bincount(episodes.unit, minlength=GROUPS)
        self.sums = grown(self.sums, episodes.codes.pairs.count)
        places = 2 * (
            episodes.pairs * PAIR_GROUPS + np.repeat(episodes.unit % PAIR_GROUPS, episodes.batch.lengths)
        )
        weights = 1.0 if (sampled := _row_weights(episodes)) is None else sampled
        np.add.at(self.sums.reshape(-1), places, weights)
        np.add.at(self.sums.reshape(-1), places + 1, weights * episodes.returns)

    def merge(self, other: Self, recoding: Recoding) -> None:
        pairs = recoding.pairs[: len(other.sums)]
        self.returns.merge(other.returns, recoding)
        self.episodes += other.episodes
        self.sums = grown(self.sums, int(pairs.max(initial=-1)) + 1)
        self.sums[pairs] += other.sums[: len(pairs)]

    @np.errstate(all="ignore")
    def design_effects(self, index: SortedIndex) -> Floats | float:
        """For each pair, how many of its visits tell as much as one independent visit would.

        That is the variance by unit of the differences between its state's actions, over that by visit. What
        a unit adds to all actions alike cancels. One state's figure is noisy, so the whole log's counts too.
        """
        if not units_repeat(self.episodes):
            return 1.0
        values, (weights, totals) = (
            self.returns.values(index),
            grown(self.sums, len(index.order))[index.order].T,
        )
        shifts = jackknife(totals - np.nan_to_num(values.q) * weights, weights)
        by_unit = values.by_state(values.visits * sum(values.centred(shift) ** 2 for shift in shifts))
        by_visit = values.by_state(
            (1 - values.shares(values.visits)) * values.squares / (values.visits - 1 + 1e-9)
        )
        effects, sizes = np.nan_to_num(by_unit / by_visit, nan=1, posinf=1), values.by_state(values.visits)
        effect = np.maximum(
            np.maximum(effects, np.average(effects, weights=sizes * (by_visit > 0) + 1e-9)), 1
        )
        # Units cannot be seen to differ in a pair that only one or two of them visited.
        groups = np.count_nonzero(weights, axis=0)
        return np.fmax(effect[index.state], np.where(groups < 3, values.visits / groups, 1))
