"""Sums over whole episodes, for the policies' values: overall, and within segments."""

from itertools import combinations
from typing import Self

import numpy as np

from mclog.analyses.tally import Sweep
from mclog.compiled import Ints
from mclog.log.codes import Codes, Recoding
from mclog.stats.growth import grown
from mclog.stats.moments import UNWEIGHTED, WeightedMoments, add_samples, empty_cells, merged
from mclog.stats.return_bounds import RewardExtremes
from mclog.stats.weights import Scaled, scaled, weight_gaps

# Targets are numbered from 0. This is the logging policy's number.
BEHAVIOR = -1


class Returns:
    """Cells of (ρ₀, G₀) under each policy's number, and of (w₁ − w₂, G₀) under each pair of numbers."""

    def __init__(self, targets: int, all_pairs: bool = False) -> None:
        self.targets = targets
        policies = range(BEHAVIOR, targets)
        pairs = [(a, b) for b, a in combinations(policies, 2) if all_pairs or b == BEHAVIOR]
        self.cells: dict[int | tuple[int, int], WeightedMoments] = {
            key: empty_cells(1) for key in (*policies, *pairs)
        }

    def __getitem__(self, key: int | tuple[int, int]) -> WeightedMoments:
        return self.cells[key]

    def add(self, sweep: Sweep, weights: list[Scaled], groups: Ints | None = None, count: int = 1) -> None:
        weights = [*weights, scaled(np.ones(1))]
        for key, cells in self.cells.items():
            if isinstance(key, tuple):
                weight = weight_gaps(weights[key[0]], weights[key[1]])
            else:
                weight = UNWEIGHTED if key == BEHAVIOR else weights[key]
            self.cells[key] = cells = grown(cells, count)
            add_samples(cells, groups, sweep.episode_returns, weight)

    def merge(self, other: Self, groups: Ints) -> None:
        self.cells = {key: merged(cells, groups, other[key]) for key, cells in self.cells.items()}


class Values:
    """All that values and intervals need: overall, and within each label of the batch column `by`."""

    def __init__(self, targets: int, all_pairs: bool = False, by: str | None = None) -> None:
        self.overall, self.reach = Returns(targets, all_pairs), RewardExtremes()
        self.per_decision = np.zeros(targets)
        self._column, self.by = by, by and by.partition(":")[2]
        self.segments, self.segment_codes = Returns(targets), Codes()
        self.segment_varies = False

    def add(self, sweep: Sweep) -> None:
        batch, weights = sweep.batch, []
        self.reach.add(batch.reward, batch.offsets, batch.flagged("truncated"))
        for target in range(self.overall.targets):
            swept = sweep.of(target)
            weights.append(swept.episode_weights)
            with np.errstate(all="ignore"):
                self.per_decision[target] += swept.weighed.per_decision.sum()
        self.overall.add(sweep, weights)
        if self._column is not None:
            # The first row's label: a later one may depend on the actions, and would bias the segment.
            labels = batch.frame[self._column].rename(str(self.by))
            firsts = labels.gather(batch.firsts)
            self.segment_varies |= not firsts.equals(labels.gather(batch.lasts))
            groups = self.segment_codes.encode(firsts.to_frame())
            self.segments.add(sweep, weights, groups, self.segment_codes.count)

    def merge(self, other: Self, recoding: Recoding | None = None) -> None:
        self.overall.merge(other.overall, np.zeros(1, np.int64))
        self.reach.merge(other.reach)
        with np.errstate(all="ignore"):
            self.per_decision += other.per_decision
        self.segments.merge(other.segments, self.segment_codes.absorb(other.segment_codes))
        self.segment_varies |= other.segment_varies
