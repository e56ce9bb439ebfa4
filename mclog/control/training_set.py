"""The episodes that a policy may learn from, and what every method knows of the log."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mclog.compiled import Bools, Floats, Ints
from mclog.log.codes import StateActionIndex
from mclog.log.sample import Sample
from mclog.mdp.greedy import greedy_pairs
from mclog.policies.holdout import Holdout
from mclog.results.frames import pair_order, state_ranks
from mclog.results.values import Note


@dataclass(frozen=True)
class ImproveOptions:
    method: str
    split: Holdout
    epsilon: float
    min_visits: int


@dataclass(frozen=True)
class LearnedPolicy:
    """Arrays over the codes of pairs. A state whose `probs` are all 0 keeps the logging policy."""

    probs: Floats
    q: Floats  # NaN with no evidence
    visits: Ints
    notes: Sequence[Note] = field(default_factory=list)
    iterations: int = 1


@dataclass(frozen=True)
class TrainingSet:
    """`sample` has the learning episodes, and `sums` is the method's accumulator of them.

    The codes, and the `counts` of each pair's rows, cover the whole log.
    """

    sample: Sample
    sums: Any
    counts: Ints
    options: ImproveOptions

    @property
    def codes(self) -> StateActionIndex:
        return self.sample.codes

    @cached_property
    def order(self) -> Ints:
        """The pairs, sorted by state and then by action."""
        return pair_order(self.codes, state_ranks(self.codes))

    @cached_property
    def frequencies(self) -> Floats:
        """For each pair, the share of its state's rows that have it."""
        return self.counts / self.of_state(self.counts)

    def of_state(self, by_pair: Floats | Ints | Bools) -> Floats:
        """For each pair, the sum over its state's pairs."""
        return np.bincount(self.codes.state_of_pair, by_pair).astype(float)[self.codes.state_of_pair]

    def greedy(self, q: Floats, visits: Ints) -> LearnedPolicy:
        """The best action of each state, among those with enough evidence."""
        values = np.where(visits >= self.options.min_visits, q, np.nan)
        best = greedy_pairs(values, visits, self.codes.state_of_pair, self.order, self.codes.state_count)
        probs = np.zeros(len(q))
        probs[best[best >= 0]] = 1.0
        return LearnedPolicy(probs, q, visits)
