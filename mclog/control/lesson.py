"""The episodes that a policy may learn from, and what every method knows of the log."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from mclog.analyses.evaluation import Collectors, Evaluation
from mclog.analyses.tables import pair_order, state_ranks
from mclog.analyses.tally import Collector, Sweep, Tally
from mclog.analyses.visits import DISTINCT_SHARE, ENOUGH_ROWS
from mclog.compiled import Bools, Floats, Ints
from mclog.errors import MclogError
from mclog.log.codes import Recoding
from mclog.mdp.greedy import greedy_pairs
from mclog.policies.counted import PairCounts
from mclog.policies.fingerprint import Fingerprint
from mclog.policies.provenance import Split
from mclog.policies.targets import Target
from mclog.results.values import Note
from mclog.wording import counted


@dataclass(frozen=True)
class Learned:
    """What was learned, by the lesson's codes. A state whose `probs` are all 0 keeps the logging policy."""

    probs: Floats
    q: Floats  # NaN with no evidence
    visits: Ints
    notes: Sequence[Note] = field(default_factory=list)
    iterations: int = 1


class _Learning:
    """Collectors that see only the episodes that are not held out."""

    def __init__(self, split: Split, collectors: Collectors) -> None:
        self.split, self.episodes = split, 0
        self.collectors: dict[str, Any] = {name: make() for name, make in collectors.items()}

    def add(self, sweep: Sweep) -> None:
        part = sweep.take(self.split.learning(sweep.batch))
        self.episodes += len(part.batch)
        for collector in self.collectors.values() if len(part.batch) else ():
            collector.add(part)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.episodes += other.episodes
        for name, collector in self.collectors.items():
            collector.merge(other.collectors[name], recoding)


class _Identity:
    def __init__(self, keyed_by: frozenset[str]) -> None:
        self.fingerprint = Fingerprint(keyed_by)

    def add(self, sweep: Sweep) -> None:
        self.fingerprint.add(sweep.batch)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.fingerprint.merge(other.fingerprint)


class Lesson:
    """The first pass. `codes` and `counts` cover the whole log, and `collected` the learning episodes."""

    def __init__(
        self, evaluation: Evaluation, split: Split, collectors: Collectors, min_visits: int, epsilon: float
    ) -> None:
        self.evaluation, self.split, self.min_visits, self.epsilon = evaluation, split, min_visits, epsilon
        learning = partial(_Learning, split, collectors)
        self.keyed_by = "id" if "episode" in evaluation.log.roles else "order"
        keys = frozenset(
            [self.keyed_by, *(c.provenance.keyed_by for c in evaluation.choices if c.provenance)]
        )
        whole: dict[str, Callable[[], Collector]] = {
            "counts": PairCounts,
            "identity": partial(_Identity, keys),
        }
        intake = evaluation.tally(lambda: evaluation.plan({**whole, "learning": learning}))
        tally, self.census = intake.summary, intake.census
        if intake.undecided is not None or not tally.codes.pairs.count:
            evaluation.run({})  # refuses to leave out unfinished episodes that matter
        self.codes, self.episodes = tally.codes, int(tally["learning"].episodes)
        self.counts: Ints = tally["counts"].counts[: self.codes.pairs.count]
        self.fingerprint: Fingerprint = tally["identity"].fingerprint
        self.collected: Mapping[str, Any] = tally["learning"].collectors
        self._refuse_nothing_to_learn()

    def _refuse_nothing_to_learn(self) -> None:
        name, steps, states = self.evaluation.log.name, int(self.counts.sum()), self.codes.state_count
        if steps >= ENOUGH_ROWS and states >= DISTINCT_SHARE * steps:
            raise MclogError(
                f"{name}: the states hardly repeat ({states:,} in {steps:,} rows), so no table can be "
                "learned. Group them with --bins, or name fewer columns with --state."
            )
        if not self.episodes:
            raise MclogError(
                f"{name}: of its {counted(self.census.episodes, 'episode')}, none is left to learn from. "
                "Hold out fewer with --holdout."
            )

    def again(self, make: Callable[[], Collector], target: Target) -> Any:
        """What a collector makes of the learning episodes under another target, in the lesson's codes."""
        plan = replace(self.evaluation.plan({"it": make}), targets=[target], filters=[self.split.learning])
        tally, collector = self.evaluation.view.reduce(partial(Tally, plan)).summary, make()
        collector.merge(tally["it"], self.codes.absorb(tally.codes))
        return collector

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

    def greedy(self, q: Floats, visits: Ints) -> Learned:
        """The best action of each state, among those with enough evidence."""
        values = np.where(visits >= self.min_visits, q, np.nan)
        best = greedy_pairs(values, visits, self.codes.state_of_pair, self.order, self.codes.state_count)
        probs = np.zeros(len(q))
        probs[best[best >= 0]] = 1.0
        return Learned(probs, q, visits)
