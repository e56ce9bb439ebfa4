"""The episodes that a policy may learn from, and what every method knows of the log.

Arrays run over the log's pairs, sorted by state and then by action.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats, Ints
from mclog.control.evidence import ActionValues, UnitReturns
from mclog.control.offers import Offers
from mclog.diagnostics.overlap import TargetProbs
from mclog.estimators.counted_model import SortedIndex
from mclog.log.codes import Recoding
from mclog.log.episodes import Blank, Episodes
from mclog.log.sample import Accumulators, Sample
from mclog.mdp.greedy import greedy_pairs
from mclog.policies.behavior import PairCounts
from mclog.policies.holdout import Holdout
from mclog.stats.moments import WeightedMoments


@dataclass(frozen=True)
class ImproveOptions:
    method: str
    split: Holdout
    epsilon: float
    min_visits: int


class LearningSums:
    """Accumulators, by name, that see only the episodes that are not held out."""

    def __init__(self, split: Holdout, blanks: Mapping[str, Blank]) -> None:
        self.split, self.episodes = split, 0
        self.sums = {name: blank() for name, blank in blanks.items()}

    def update(self, episodes: Episodes) -> None:
        if len(learning := episodes.where(self.split.learning(episodes.batch))):
            self.episodes += len(learning)
            for accumulator in self.sums.values():
                accumulator.update(learning)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.episodes += other.episodes
        for name, accumulator in self.sums.items():
            accumulator.merge(other.sums[name], recoding)


@dataclass(frozen=True)
class TrainingSet:
    """`sample` has the learning episodes, and `sums` are the method's accumulators of them.

    The `index`, the probabilities and the offers cover the whole log.
    """

    sample: Sample
    options: ImproveOptions
    sums: Mapping[str, Any]
    index: SortedIndex
    frequencies: Floats  # the share of its state's rows that have the pair
    logged: Floats  # b(a|s): as logged, or failing that, as counted
    logged_varies: Bools  # the logged probabilities in the pair's state are not those of one policy
    offers: pl.DataFrame | None  # each `state` and `action` that is always available, if the log says
    design_effects: Floats | float  # so many of a pair's visits count as one, since units repeat

    @staticmethod
    def blanks(sample: Sample, split: Holdout, own: Mapping[str, Blank]) -> dict[str, Blank]:
        """What the first pass must sum, for a method that has its `own` accumulators."""
        # These come first, so that the learning episodes find their pairs already coded.
        blanks: dict[str, Blank] = {"counts": PairCounts}
        if "available" in sample.view.log.roles:
            blanks["offers"] = Offers
        if any(target is sample.behavior for target in sample.targets):
            blanks["behavior"] = partial(TargetProbs, 1)
        learning = {**own, "units": UnitReturns} if split.by_unit else own
        return blanks | {"learning": partial(LearningSums, split, learning)}

    @classmethod
    def of(cls, sample: Sample, whole: Accumulators, options: ImproveOptions) -> Self:
        """From the filled `blanks`."""
        index, sums = SortedIndex.of(sample.codes), whole["learning"].sums
        state, counts = index.state, whole["counts"].counts[index.order]
        logged = frequencies = counts / np.bincount(state, counts)[state]
        varies = np.zeros(len(counts), bool)
        if "behavior" in whole:
            probs, differ, _ = (each[index.order] for each in whole["behavior"].of(0, sample.codes))
            totals, varies = np.bincount(state, probs)[state], np.bincount(state, differ)[state] > 0
            # So little off 1 is rounding.
            logged = np.where(varies, frequencies, probs / np.where(totals > 0.995, totals, 1))
        offers = whole["offers"].sure(index) if "offers" in whole else None
        effects = sums["units"].design_effects(index) if "units" in sums else 1.0
        return cls(sample, options, sums, index, frequencies, logged, varies, offers, effects)

    def evidence(self, cells: WeightedMoments) -> ActionValues:
        """From the sums of each pair's outcomes."""
        return ActionValues.of(self.index, cells).thinned(self.design_effects)

    def of_state(self, by_pair: Floats | Ints | Bools) -> Floats:
        """For each pair, the sum over its state's pairs."""
        return np.bincount(self.index.state, by_pair).astype(float)[self.index.state]

    @cached_property
    def available(self) -> Bools:
        """Whether the pair's action is on offer in every row of its state."""
        if self.offers is None:
            return np.ones(len(self.logged), bool)
        pairs, offers = self.index.actions.with_columns(state=self.index.state), self.offers.with_row_index()
        found = pairs.join(offers, ["state", "action"], "left", maintain_order="left")
        return found["index"].is_not_null().to_numpy()

    @cached_property
    def choices(self) -> Ints:
        """|A(s)|, for each pair: the actions that are always on offer in its state, or else all the log's."""
        if self.offers is None:
            return np.full(len(self.logged), self.index.actions.n_unique())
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
