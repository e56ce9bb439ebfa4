"""The episodes that a policy may learn from, and what every method knows of the log.

Arrays run over the log's pairs, sorted by state and then by action.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats, Ints
from mclog.control.evidence import ActionValues
from mclog.control.kept_episodes import KeptEpisodes
from mclog.diagnostics.overlap import TargetProbs
from mclog.estimators.counted_model import SortedIndex
from mclog.log.sample import Sample
from mclog.mdp.greedy import greedy_pairs
from mclog.policies.holdout import Holdout
from mclog.results.values import Note


@dataclass(frozen=True)
class ImproveOptions:
    method: str
    split: Holdout
    epsilon: float
    min_visits: int


@dataclass(frozen=True)
class LearnedPolicy:
    """π(a|s) before ε is added. A state whose `probs` are all 0 keeps the logging policy.

    What a state's `probs` lack of 1 is the `baseline`'s probability of actions that it never logged there.
    """

    probs: Floats
    values: ActionValues
    baseline: Floats | None = None  # the logging policy, if not the logged frequencies
    notes: Sequence[Note] = ()
    iterations: int = 1
    method: str | None = None  # the one that `auto` chose


@dataclass(frozen=True)
class TrainingSet:
    """`sample` has the learning episodes, and `sums` is the method's accumulator of them.

    The `index`, the `counts` of each pair's rows and the logged probabilities cover the whole log.
    """

    sample: Sample
    sums: Any
    index: SortedIndex
    counts: Floats
    behavior_probs: TargetProbs | None
    offers: pl.DataFrame | None  # each `state` and `action` that is always available, if the log says
    design_effects: Floats | float  # so many of a pair's visits count as one, since units repeat
    kept: KeptEpisodes | None  # for a method that tests the state
    options: ImproveOptions

    def of_state(self, by_pair: Floats | Ints | Bools) -> Floats:
        """For each pair, the sum over its state's pairs."""
        return np.bincount(self.index.state, by_pair).astype(float)[self.index.state]

    @cached_property
    def frequencies(self) -> Floats:
        """For each pair, the share of its state's rows that have it."""
        return self.counts / self.of_state(self.counts)

    @cached_property
    def logged_varies(self) -> Bools:
        """Whether the logged probabilities in the pair's state are not those of one policy of the state."""
        if self.behavior_probs is None:
            return np.zeros(len(self.counts), bool)
        return self.of_state(self.behavior_probs.of(0, self.sample.codes)[1][self.index.order]) > 0

    @cached_property
    def logged(self) -> Floats:
        """b(a|s): as logged, or failing that, as counted."""
        if self.behavior_probs is None:
            return self.frequencies
        probs = self.behavior_probs.of(0, self.sample.codes)[0][self.index.order]
        totals = self.of_state(probs)
        # So little off 1 is rounding.
        return np.where(self.logged_varies, self.frequencies, probs / np.where(totals > 0.995, totals, 1))

    @cached_property
    def available(self) -> Bools:
        """Whether the pair's action is on offer in every row of its state."""
        if self.offers is None:
            return np.ones(len(self.counts), bool)
        pairs, offers = (
            self.index.actions.with_columns(state=self.index.state),
            self.offers.with_columns(sure=True),
        )
        return (
            pairs.join(offers, ["state", "action"], "left", maintain_order="left")["sure"]
            .is_not_null()
            .to_numpy()
        )

    @cached_property
    def choices(self) -> Ints:
        """|A(s)|, for each pair: the actions that are always on offer in its state, or else all the log's."""
        if self.offers is None:
            return np.full(len(self.counts), self.index.actions.n_unique())
        return np.bincount(self.offers["state"].to_numpy(), minlength=len(self.index.ranks))[self.index.state]

    @cached_property
    def exploring(self) -> Floats:
        """ε / |A(s)|, each action's share of ε."""
        return self.options.epsilon * self.available / np.maximum(self.choices, 1)

    def softened(self, probs: Floats) -> Floats:
        return (1 - self.options.epsilon * (self.choices > 0)) * probs + self.exploring

    def playable(self, probs: Floats) -> Floats:
        """A state keeps the logging policy if `probs` would take an action that is not always on offer."""
        return probs * (self.of_state(probs * ~self.available) == 0)

    def unsoftened(self, probs: Floats) -> Floats:
        """The policy whose ε-soft form is `probs`, or is nearest if those explore less than ε."""
        above = np.maximum(probs - self.exploring, 0)
        return above / np.maximum(self.of_state(above), max(1 - self.options.epsilon, 1e-300))

    def choosable(self, values: ActionValues) -> Bools:
        """Pairs that are available and have enough visits. Any visit at all counts as one."""
        return self.available & values.known & (np.maximum(values.visits, 1) >= self.options.min_visits)

    def greedy(self, q: Floats, visits: Floats | Ints) -> Floats:
        """Probability 1 on each state's best available action. NaN marks one that is out of the running."""
        state, probs = self.index.state, np.zeros(len(q))
        q = np.where(self.available, q, np.nan)
        best = greedy_pairs(q, visits.astype(np.int64), state, np.arange(len(q)), len(self.index.ranks))
        probs[best[best >= 0]] = 1.0
        return probs
