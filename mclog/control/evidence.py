"""How well a log knows each q(s, a), and which changes of action that supports."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import chdtrc, ndtr

from mclog.compiled import Bools, Floats, Ints
from mclog.mdp.greedy import TIE, greedy_pairs
from mclog.stats.moments import WeightedMoments, effective_size, weighted

# Of two actions that are truly equal and equally logged, noise moves a given one to the other so often.
FALSE_MOVES = 0.3
# Where no action matters, the two tests of `actions_matter` pass so often.
FALSE_SPREAD, FALSE_TREND = 0.08, 0.02
# A state's variance counts the whole log's as so many visits.
_POOLED_VISITS = 4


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
    def of(cls, state: Ints, cells: WeightedMoments) -> Self:
        """The weighted mean of each cell's outcomes."""
        visits, mean = effective_size(cells), cells["wd"] / cells["w"]
        variance = (cells["wwdd"] - mean * (2 * cells["wwd"] - mean * cells["ww"])) / cells["ww"]
        return cls(state, weighted(cells), visits, np.fmax(variance * visits, 0), np.zeros((len(state), 0)))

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
