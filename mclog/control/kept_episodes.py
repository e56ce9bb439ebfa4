"""The test of the Markov property, on learning episodes that the first pass keeps, which spares a second."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from mclog.compiled import Floats
from mclog.diagnostics.markov import MarkovTest
from mclog.estimators.counted_model import SortedIndex, TransitionCounts
from mclog.estimators.model_based import markov_test
from mclog.log.batch import Batch
from mclog.log.codes import Recoding
from mclog.log.episodes import Blank, Episodes
from mclog.log.sample import Filter, Sample
from mclog.mdp.tabular import TabularMDP

# About so many of a log's rows are kept. They stand for a longer log if they visit a pair so often.
KEPT_ROWS, ENOUGH_VISITS = 1_000_000, 30


class KeptEpisodes:
    """Those that `keep` marks, in a log of so many rows. Of a long log, one unit or episode in `parts`."""

    def __init__(self, keep: Filter, rows: int) -> None:
        self.keep, self.parts = keep, 1 + rows // KEPT_ROWS
        self.batches: list[Batch] = []

    def update(self, episodes: Episodes) -> None:
        if (kept := self.keep(episodes.batch) & (episodes.groups(self.parts) == 0)).any():
            self.batches.append(episodes.batch.take(kept))

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.batches += other.batches

    def markov_test(
        self, sample: Sample, index: SortedIndex, model: TabularMDP
    ) -> tuple[MarkovTest, Floats | None]:
        """With the variance of each pair's outcomes, if all the episodes of `model` were tested."""
        kept = SampleInMemory(**vars(sample), batches=self.batches)
        if self.parts > 1 and sum(batch.steps for batch in self.batches) >= ENOUGH_VISITS * len(index.order):
            (counts,) = kept.reduce(TransitionCounts)
            return markov_test(kept, index, counts.mdp(index, sample.gamma, model)), None
        test = markov_test(kept if self.parts == 1 else sample, index, model)
        return test, test.squares / model.visits.clip(1e-300)


@dataclass(frozen=True)
class SampleInMemory(Sample):
    batches: Sequence[Batch] = ()

    def reduce(self, *blanks: Blank) -> list[Any]:
        sums = self._accumulators(dict(enumerate(blanks)))()
        sums.codes = self.codes
        for batch in self.batches:
            sums.add(batch)
        return [sums[place] for place in range(len(blanks))]
