"""The logging policy as the log shows it: how often each action was taken in each state."""

from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Ints
from mclog.log.batch import Batch
from mclog.log.codes import CodedBatch, Codes, Recoding, StateActionIndex
from mclog.log.log import View
from mclog.policies.table import PolicyTable
from mclog.stats.growth import grown


class PairCounts:
    """How many rows have each pair."""

    def __init__(self) -> None:
        self.counts: Ints = np.zeros(0, np.int64)

    def update(self, coded: CodedBatch) -> None:
        pairs = coded.pairs
        self.counts = grown(self.counts, coded.codes.pairs.count)
        np.add.at(self.counts, pairs, 1)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.counts = grown(self.counts, int(recoding.pairs.max(initial=-1)) + 1)
        self.counts[recoding.pairs] += other.counts[: len(recoding.pairs)]

    def frequencies(self, codes: StateActionIndex) -> pl.DataFrame:
        """The state's columns, `action` and `prob`, in the order of the pairs' codes."""
        counts, states = self.counts[: codes.pairs.count], codes.state_of_pair
        return codes.pair_labels().with_columns(prob=counts / np.bincount(states, counts)[states])


class _Counter:
    def __init__(self) -> None:
        self.codes, self.counts = StateActionIndex(), PairCounts()

    def add(self, batch: Batch) -> None:
        self.counts.update(CodedBatch(batch, self.codes))

    def merge(self, other: Self) -> None:
        self.counts.merge(other.counts, self.codes.absorb(other.codes))


def counted_policy(view: View) -> tuple[PolicyTable, int]:
    """The logged frequencies, and the number of states."""
    counter = view.reduce(_Counter).with_undecided()
    frame = counter.counts.frequencies(counter.codes).with_columns(keep_behavior=False)
    return PolicyTable("the logged frequencies", frame), counter.codes.state_count


class _Actions:
    def __init__(self) -> None:
        self.codes = Codes()

    def add(self, batch: Batch) -> None:
        self.codes.encode(batch.frame["action"].to_frame())

    def merge(self, other: Self) -> None:
        self.codes.absorb(other.codes)


def logged_actions(view: View) -> pl.Series:
    return view.reduce(_Actions).with_undecided().codes.labels()["action"].sort()
