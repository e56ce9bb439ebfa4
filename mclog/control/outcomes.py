"""Sums of what followed each pair, a reward or a return, from which its mean and its error are known."""

from typing import Self

from mclog.compiled import Floats
from mclog.control.evidence import ActionValues
from mclog.estimators.counted_model import SortedIndex
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.stats.growth import grown
from mclog.stats.moments import UNWEIGHTED, add_samples, empty_cells, merged
from mclog.stats.weights import scaled


class Outcomes:
    def __init__(self) -> None:
        self.cells = empty_cells(0)

    def add(self, episodes: Episodes, outcomes: Floats, weights: Floats | None = None) -> None:
        """Each row has an outcome, and may have a weight."""
        pairs = episodes.pairs
        self.cells = grown(self.cells, episodes.codes.pairs.count)
        add_samples(self.cells, pairs, outcomes, UNWEIGHTED if weights is None else scaled(weights))

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.cells = merged(self.cells, recoding.pairs, other.cells)

    def values(self, index: SortedIndex) -> ActionValues:
        return ActionValues.of(index.state, grown(self.cells, len(index.order))[index.order])
