"""The logging policy as the log shows it: how often each action was taken in each state."""

from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Floats
from mclog.errors import MclogError
from mclog.log.batch import Batch
from mclog.log.codes import CodedBatch, Codes, Recoding, StateActionIndex
from mclog.log.log import View
from mclog.log.sample import hardly_repeat
from mclog.policies.table import PolicyTable
from mclog.stats.growth import grown


class PairCounts:
    """How many decisions had each pair. A row counts as its sample weight."""

    def __init__(self) -> None:
        self.counts: Floats = np.zeros(0)

    def update(self, coded: CodedBatch) -> None:
        pairs, weights = coded.pairs, coded.batch.sample_weight
        self.counts = grown(self.counts, coded.codes.pairs.count)
        np.add.at(self.counts, pairs, 1.0 if weights is None else weights.repeat(coded.batch.lengths))

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.counts = grown(self.counts, int(recoding.pairs.max(initial=-1)) + 1)
        self.counts[recoding.pairs] += other.counts[: len(recoding.pairs)]


class _Counter:
    def __init__(self) -> None:
        self.codes, self.counts = StateActionIndex(), PairCounts()

    def add(self, batch: Batch) -> None:
        self.counts.update(CodedBatch(batch, self.codes))

    def merge(self, other: Self) -> None:
        self.counts.merge(other.counts, self.codes.absorb(other.codes))


def counted_policy(view: View) -> PolicyTable:
    """The logged frequencies."""
    name, roles = view.log.name, view.log.roles
    if "available" in roles and roles["available"] not in roles.columns.get("state", ()):
        raise MclogError(
            f"{name}: --estimate-behavior counts actions by state, but they also depend on "
            f"{roles['available']}. Add that column to --state, or use --available none."
        )
    if hardly_repeat(view) == "states":
        raise MclogError(
            f"{name}: --estimate-behavior counts actions by state, but the states hardly repeat. "
            "Group them with --bins, or name fewer columns with --state."
        )
    counter = view.reduce(_Counter).with_undecided()
    counts, states = counter.counts.counts[: counter.codes.pairs.count], counter.codes.state_of_pair
    probs = counts / np.bincount(states, counts)[states]
    frame = counter.codes.pair_labels().with_columns(prob=probs, keep_behavior=False)
    return PolicyTable("the logged frequencies", frame)


class _Actions:
    def __init__(self) -> None:
        self.codes = Codes()

    def add(self, batch: Batch) -> None:
        self.codes.encode(batch.frame["action"].to_frame())

    def merge(self, other: Self) -> None:
        self.codes.absorb(other.codes)


def logged_actions(view: View) -> pl.Series:
    return view.reduce(_Actions).with_undecided().codes.labels()["action"].sort()
