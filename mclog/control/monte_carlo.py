"""Greedy improvement, policy iteration and off-policy control, from sampled returns."""

from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import count
from typing import Self

import numpy as np

from mclog.analyses.evaluation import Collectors
from mclog.analyses.tally import Sweep
from mclog.analyses.visits import VisitCells
from mclog.compiled import Floats, Ints
from mclog.control.lesson import Learned, Lesson
from mclog.control.policy import policy_frame
from mclog.estimators.control import Control, learn_backwards
from mclog.log.batch import Batch
from mclog.log.codes import CodedBatch, Recoding
from mclog.policies.table import PolicyTable
from mclog.policies.targets import TableTarget
from mclog.results.values import Note
from mclog.stats.growth import grown
from mclog.stats.moments import UNWEIGHTED, weighted
from mclog.stats.weights import discounted_returns

MOST_ITERATIONS = 100


class _ActionValues:
    """First-visit q(s, a), of the first target or with none of the logging policy."""

    def __init__(self) -> None:
        self.table = VisitCells(every=False)

    def add(self, sweep: Sweep) -> None:
        off_policy = bool(sweep.tally.plan.targets)
        after = sweep.of(0).weighed.following if off_policy else UNWEIGHTED
        self.table.add(sweep, sweep.pairs, sweep.codes.pairs.count, after)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.table.merge(other.table, recoding.pairs)

    def estimates(self, pairs: int) -> tuple[Floats, Ints]:
        cells = grown(self.table.cells, pairs)[:pairs]
        return weighted(cells), cells["visits"].astype(np.int64)


ACTION_VALUES: Collectors = {"q": _ActionValues}


def greedy(lesson: Lesson) -> Learned:
    return lesson.greedy(*lesson.collected["q"].estimates(len(lesson.counts)))


def iterate(lesson: Lesson) -> Learned:
    """Evaluate the policy that would be written, improve it, and repeat."""
    learned, seen = greedy(lesson), {}
    for iteration in count(1):
        seen[_digest(learned)] = iteration
        target = TableTarget("the policy", PolicyTable("the policy", policy_frame(lesson, learned)))
        better = lesson.greedy(*lesson.again(_ActionValues, target).estimates(len(lesson.counts)))
        # Where no logged episode follows the policy to its end, there is no reason to change it.
        informed = lesson.of_state(better.probs) > 0
        probs, q = np.where(informed, better.probs, learned.probs), np.where(informed, better.q, learned.q)
        learned = replace(better, probs=probs, q=q, iterations=iteration + 1)
        if (earlier := seen.get(_digest(learned))) == iteration:
            return learned
        if earlier is not None:
            message = f"Policy iteration stopped on a cycle of {iteration + 1 - earlier} policies."
            return replace(learned, notes=[Note("cycle", f"{message} This is one of them.")])
        if learned.iterations == MOST_ITERATIONS:
            break
    message = (
        f"Policy iteration was still changing after {MOST_ITERATIONS} rounds, and gives its last policy."
    )
    return replace(learned, notes=[Note("not_converged", message)])


def _digest(learned: Learned) -> bytes:
    return blake2b(learned.probs.tobytes()).digest()


class _Controller:
    """Each episode's updates depend on those before it, so one of these takes the whole log, in order."""

    def __init__(self, lesson: Lesson) -> None:
        assert lesson.evaluation.behavior is not None
        self.lesson, self.read_behavior = lesson, lesson.evaluation.behavior.reader()
        self.control = Control.blank(lesson.codes.state_count, len(lesson.counts))
        states = lesson.codes.state_of_pair[lesson.order]
        starts = np.unique(states, return_index=True)[1]
        self.spans = np.column_stack([starts, starts + np.bincount(states)])

    def add(self, batch: Batch) -> None:
        lesson = self.lesson
        kept = ~batch.unfinished | (lesson.evaluation.log.reading.get("unfinished") == "keep")
        if len(batch := batch.take(kept & lesson.split.learning(batch))):
            coded = CodedBatch(batch, lesson.codes)
            returns = discounted_returns(batch.reward, batch.offsets, lesson.evaluation.settings.gamma)
            steps = coded.states, coded.pairs, returns, np.array(self.read_behavior(coded).logarithms())
            learn_backwards(self.control, lesson.order, self.spans, *steps, batch.offsets)

    def merge(self, other: Self) -> None:
        raise TypeError("control cannot be split into parts")


def control(lesson: Lesson) -> Learned:
    state = lesson.evaluation.view.reduce(partial(_Controller, lesson), sequential=True).summary.control
    return lesson.greedy(np.where(state.updates > 0, state.q, np.nan), state.updates)
