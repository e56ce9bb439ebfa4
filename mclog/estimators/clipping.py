"""The weight that --clip takes off the ratios. Like any weight that a log lacks, it may earn any return."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from mclog.compiled import Floats
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.results.values import Note


class ClippedWeight:
    """For each target, Σ max(π/b − cap, 0) over the rows."""

    def __init__(self, targets: int, cap: float) -> None:
        self.cap, self.removed, self.rows = cap, np.zeros(targets), 0.0

    def update(self, episodes: Episodes) -> None:
        given = episodes.sample_weight
        mass = (np.ones(len(episodes)) if given is None else given).repeat(episodes.batch.lengths)
        self.rows += mass.sum()
        for target in range(len(self.removed)):
            self.removed[target] += mass @ (episodes.weights(target).uncapped.floats() - self.cap).clip(
                0, 1e100
            )

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.removed, self.rows = self.removed + other.removed, self.rows + other.rows

    def shares(self) -> Floats:
        """Of each target's weight, at one step."""
        return np.minimum(self.removed / self.rows, 1)

    def notes(self, names: Sequence[str]) -> Iterator[Note]:
        for name, share in zip(names, self.shares(), strict=True):
            if share:
                removed = f"--clip {self.cap:g} removes {share:.1%} of the weight of {name} at a step"
                yield Note("clipped", f"{removed}. The interval counts it as unseen.")
