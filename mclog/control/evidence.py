"""How well a log knows each q(s, a), and which changes of action that supports."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import chdtrc, ndtr

from mclog.compiled import Bools, Floats, Ints
from mclog.estimators.counted_model import SortedIndex
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.mdp.greedy import TIE, greedy_pairs
from mclog.stats import moments
from mclog.stats.growth import grown
from mclog.stats.units import GROUPS, jackknife, units_repeat
from mclog.stats.weights import scaled

# Of two actions that are truly equal and equally logged, noise moves a given one to the other so often.
FALSE_MOVES = 0.3
# Where no action matters, the two tests of `actions_matter` pass so often.
FALSE_SPREAD, FALSE_TREND = 0.08, 0.02
# A state's variance counts the whole log's as so many visits.
_POOLED_VISITS = 4
# Each pair's returns are summed by so many groups of units.
PAIR_GROUPS = 32
ALL = slice(None)


@dataclass(frozen=True)
class ActionValues:
    """Estimates of q. Arrays run over the pairs, sorted by state and then by action."""

    state: Ints
    q: Floats  # NaN with no evidence
    visits: Floats  # as many independent and equally weighted visits as would tell as much
    squares: Floats  # Σ (outcome − q)² over those visits
    # Each column is one draw of the error that q inherits from the values of later states. There may be none.
    inherited: Floats
    # By state, how much those errors vary from visit to visit. `squares` has that part of them already.
    inherited_spread: Floats | float = 0.0

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, index: SortedIndex, cells: moments.WeightedMoments) -> Self:
        """The weighted mean of the outcomes in each pair's cell."""
        cells = grown(cells, len(index.order))[index.order]
        visits, mean = moments.effective_size(cells), cells["wd"] / cells["w"]
        variance = (cells["wwdd"] - mean * (2 * cells["wwd"] - mean * cells["ww"])) / cells["ww"]
        squares = np.fmax(variance * visits, 0)
        return cls(index.state, moments.weighted(cells), visits, squares, np.zeros((len(cells), 0)))

    def thinned(self, design_effects: Floats | float) -> Self:
        """The evidence, where so many visits count as one."""
        return replace(self, visits=self.visits / design_effects, squares=self.squares / design_effects)

    @property
    def known(self) -> Bools:
        return self.visits > 0

    def by_state(self, terms: Floats | Bools) -> Floats:
        """The sum over each state's pairs that have evidence."""
        return np.bincount(self.state, np.where(self.known, terms, 0)).astype(float, copy=False)

    @np.errstate(all="ignore")
    def shares(self, weights: Floats) -> Floats:
        """Scaled to sum to 1 over each state's pairs that have evidence."""
        return np.nan_to_num(weights * self.known / self.by_state(weights)[self.state])

    def centred(self, terms: Floats) -> Floats:
        """Less their mean over the state's visits."""
        return np.where(self.known, terms - self.by_state(self.shares(self.visits) * terms)[self.state], 0)

    @cached_property
    def rounding(self) -> Floats:
        return TIE + 1e-11 * np.abs(np.nan_to_num(self.q))

    @cached_property
    @np.errstate(all="ignore")
    def variance(self) -> Floats:
        """Of each q, from its own visits.

        A few visits may agree by chance. So each pair gets one more that showed its state's mean, and is
        taken to vary at least as much as the state's pairs do on average.
        """
        freedom = np.maximum(self.visits - 1, 0)
        overall = self.squares.sum() / max(freedom.sum(), 1)
        usual = (self.by_state(self.squares) + _POOLED_VISITS * overall) / (
            self.by_state(freedom) + _POOLED_VISITS
        )
        own = self.squares + self.centred(self.q) ** 2 + usual[self.state]
        return np.maximum(own, self.visits * usual[self.state]) / self.visits**2 + self.rounding**2

    @cached_property
    def _shifts(self) -> Floats:
        """The inherited errors, less what a state's actions share. A row's squares sum to a variance."""
        draws = [self.centred(draw) for draw in self.inherited.T]
        return np.reshape(draws, (len(draws), len(self.q))).T / np.sqrt(max(len(draws), 1))

    def margins(self, new: Floats, old: Floats) -> tuple[Floats, Floats]:
        """For each state, one policy's mean of q less another's, and the standard error of that."""
        change = self.shares(new) - self.shares(old)
        variance = self.by_state(change**2 * np.where(self.known, self.variance, 0))
        variance += sum(self.by_state(change * shift) ** 2 for shift in self._shifts.T)
        return self.by_state(change * self.centred(self.q)), np.sqrt(variance)

    @np.errstate(all="ignore")
    def supported(self, logged: Floats, free: Bools) -> Floats:
        """The logging policy, after each action that is shown worse has given its probability to the best.

        The best is the `free` action whose q is highest, less one standard error. Against an action that the
        logging policy takes k times as often, it needs a p-value k times as small. So what noise alone moves
        each way cancels out.
        """
        floor = np.where(
            free & self.known, self.q - np.sqrt(self.variance + (self._shifts**2).sum(1)), np.nan
        )
        order, states = np.arange(len(floor)), int(self.state[-1]) + 1
        best = greedy_pairs(floor, self.visits.astype(np.int64), self.state, order, states)[self.state]
        variance = self.variance + self.variance[best] + ((self._shifts - self._shifts[best]) ** 2).sum(1)
        p_values = ndtr((self.q - self.q[best]) / np.sqrt(variance))
        worse = (best >= 0) & (p_values < FALSE_MOVES * np.minimum(logged[best] / logged, 1))
        return logged * ~worse + np.bincount(best[worse], logged[worse], len(logged))

    @np.errstate(all="ignore")
    def actions_matter(self, logged: Floats) -> bool:
        """Whether the log as a whole shows that the choice of action makes any difference.

        One test is an analysis of variance within each state, summed by the states' visits. It is weak where
        the best actions are also the most logged, so the other asks whether q rises with `logged`.
        """
        advantage, visits = self.centred(self.q), self.by_state(self.visits)
        rivals = np.maximum(self.by_state(self.known) - 1, 0)
        between = self.by_state(self.visits * advantage**2)
        spread = (between + self.by_state(self.squares + self.rounding**2)) / np.maximum(visits - 1, 1)
        inherited = self.by_state(self.visits * (self._shifts**2).sum(1)) / rivals
        noise = spread + np.maximum(inherited - self.inherited_spread, 0)
        weights = np.where((rivals > 0) & (between + self.by_state(self.squares) > TIE**2), visits, 0)
        # Satterthwaite's χ² has the mean and the variance of the weighted sum.
        mean, total = weights @ rivals, weights @ np.nan_to_num(between / noise, posinf=0)
        scale = (weights**2 * rivals) @ (np.maximum(visits - rivals - 1, 0) / (visits + 1)) / mean
        favour = self.centred(logged)
        contrast = self.visits * np.where(np.abs(favour) > TIE, favour, 0)
        variance = (contrast * favour) @ spread[self.state] + ((contrast @ self._shifts) ** 2).sum()
        trend = contrast @ advantage / np.sqrt(variance)
        return bool(
            (scale > 0 and chdtrc(mean / scale, total / scale) < FALSE_SPREAD) or ndtr(-trend) < FALSE_TREND
        )


class Outcomes:
    """Sums of what followed each pair. A subclass's `update` says what that is: a reward or a return."""

    def __init__(self) -> None:
        self.cells = moments.empty_cells(0)

    def add(
        self, episodes: Episodes, outcomes: Floats, weights: Floats | None = None, rows: Ints | slice = ALL
    ) -> None:
        """Each row has an outcome, and may have a weight beside its sample weight. Only `rows` count."""
        if (sampled := _row_weights(episodes)) is not None:
            weights = sampled if weights is None else sampled * weights
        pairs = episodes.pairs[rows]
        self.cells = grown(self.cells, episodes.codes.pairs.count)
        scales = moments.UNWEIGHTED if weights is None else scaled(weights[rows])
        moments.add_samples(self.cells, pairs, outcomes[rows], scales)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.cells = moments.merged(self.cells, recoding.pairs, other.cells)


def _row_weights(episodes: Episodes) -> Floats | None:
    weights = episodes.sample_weight
    return None if weights is None else np.repeat(weights, episodes.batch.lengths)


class UnitReturns(Outcomes):
    """Shows how far the visits of one unit repeat each other. `sums[pair, group]` is Σw and ΣwG."""

    def __init__(self) -> None:
        super().__init__()
        self.sums, self.episodes = np.zeros((0, PAIR_GROUPS, 2)), np.zeros(GROUPS)

    def update(self, episodes: Episodes) -> None:
        assert episodes.unit is not None
        self.add(episodes, episodes.returns)
        self.episodes += np.bincount(episodes.unit, minlength=GROUPS)
        self.sums = grown(self.sums, episodes.codes.pairs.count)
        groups = np.repeat(episodes.unit % PAIR_GROUPS, episodes.batch.lengths)
        places = 2 * (episodes.pairs * PAIR_GROUPS + groups)
        weights = 1.0 if (sampled := _row_weights(episodes)) is None else sampled
        np.add.at(self.sums.reshape(-1), places, weights)
        np.add.at(self.sums.reshape(-1), places + 1, weights * episodes.returns)

    def merge(self, other: Self, recoding: Recoding) -> None:
        super().merge(other, recoding)
        pairs = recoding.pairs[: len(other.sums)]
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
        values = ActionValues.of(index, self.cells)
        weights, totals = grown(self.sums, len(index.order))[index.order].T
        shifts = jackknife(totals - np.nan_to_num(values.q) * weights, weights)
        by_unit = values.by_state(values.visits * sum(values.centred(shift) ** 2 for shift in shifts))
        by_visit = values.by_state(
            (1 - values.shares(values.visits)) * values.squares / (values.visits - 1 + 1e-9)
        )
        effects, sizes = np.nan_to_num(by_unit / by_visit, nan=1, posinf=1), values.by_state(values.visits)
        overall = np.average(effects, weights=sizes * (by_visit > 0) + 1e-9)
        effect = np.maximum(effects, np.maximum(overall, 1))
        # Units cannot be seen to differ in a pair that only one or two of them visited.
        groups = np.count_nonzero(weights, axis=0)
        return np.fmax(effect[index.state], np.where(groups < 3, values.visits / groups, 1))
