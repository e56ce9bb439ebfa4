"""Sums over episodes that describe a log: lengths, endings, returns, and each target's weights."""

from typing import NamedTuple, Self

import numpy as np

from mclog.compiled import Floats, Ints
from mclog.log.batch import Batch
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.log.layout import ROW
from mclog.stats.histogram import Histogram, on_one_scale
from mclog.stats.moments import UNWEIGHTED, add_samples, empty_cells, merge_cells
from mclog.stats.weights import times

HEAVIEST = 10
# A log is cut into stretches by row number, so many to each doubling.
_STRETCHES_A_DOUBLING = 8
_STRETCHES = 48 * _STRETCHES_A_DOUBLING
# Below this log₂ w, a weight comes from a stand-in for log 0.
_AS_GOOD_AS_ZERO = -1e9


class Lengths:
    """How long episodes are, and how they end."""

    def __init__(self) -> None:
        self.histogram = Histogram()
        self.episodes = self.steps = self.terminated = self.truncated = 0

    def update(self, episodes: Episodes) -> None:
        batch = episodes.batch
        self.histogram.add(batch.lengths.astype(float))
        terminated = batch.flagged("terminated")
        self.episodes += len(batch)
        self.steps += batch.steps
        self.terminated += int(np.count_nonzero(terminated))
        self.truncated += int(np.count_nonzero(batch.flagged("truncated") & ~terminated))

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.histogram.merge(other.histogram)
        for name in ("episodes", "steps", "terminated", "truncated"):
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Heavy(NamedTuple):
    logarithm: float  # log₂ w
    row: int
    episode: object
    total: float
    steps: int


class WeightProfile:
    """One target's weights by their logarithm, its heaviest episodes, and its weight on each return."""

    def __init__(self) -> None:
        self.histogram, self.returns = Histogram(), Histogram()
        self.heaviest: list[Heavy] = []

    def add(self, episodes: Episodes, target: int, with_returns: bool) -> None:
        logarithms, mass, scale = on_one_scale(episodes.weights(target).episode)
        if with_returns:
            weights = mass if episodes.sample_weight is None else mass * episodes.sample_weight
            self.returns.add(episodes.episode_returns, weights, scale)
        kept = logarithms >= _AS_GOOD_AS_ZERO if logarithms.min() < _AS_GOOD_AS_ZERO else slice(None)
        self.histogram.add(logarithms[kept], mass[kept], scale)
        self._note_heaviest(episodes, logarithms)

    def _note_heaviest(self, episodes: Episodes, logarithms: Floats) -> None:
        batch, full = episodes.batch, len(self.heaviest) == HEAVIEST
        chosen = np.flatnonzero(logarithms >= (self.heaviest[-1].logarithm if full else _AS_GOOD_AS_ZERO))
        if len(chosen) > HEAVIEST:
            chosen = chosen[logarithms[chosen] >= np.partition(logarithms[chosen], -HEAVIEST)[-HEAVIEST]]
        rows = batch.numbers(ROW)[batch.firsts[chosen]]
        order = np.lexsort((rows, -logarithms[chosen]))[:HEAVIEST]
        chosen = chosen[order]
        numbers = (logarithms[chosen], rows[order], episodes.episode_returns[chosen], batch.lengths[chosen])
        weights, first_rows, returns, lengths = (array.tolist() for array in numbers)
        ids = batch.frame["episode"].gather(batch.firsts[chosen]).to_list()
        self._keep(list(map(Heavy, weights, first_rows, ids, returns, lengths)))

    def _keep(self, more: list[Heavy]) -> None:
        self.heaviest = sorted(self.heaviest + more, key=lambda e: (-e.logarithm, e.row))[:HEAVIEST]

    def merge(self, other: Self) -> None:
        self.histogram.merge(other.histogram)
        self.returns.merge(other.returns)
        self._keep(other.heaviest)


class Profile:
    """With `curves`, also returns, and cells by stretch: each target's, then the logging policy's."""

    def __init__(self, targets: int, curves: bool) -> None:
        self.weights, self.returns = [WeightProfile() for _ in range(targets)], Histogram()
        self.stretches = [empty_cells(_STRETCHES) for _ in range(targets + 1 if curves else 0)]

    def update(self, episodes: Episodes) -> None:
        if self.stretches:
            codes = _stretches(episodes.batch)
            logged = times(UNWEIGHTED, episodes.sample_weight)
            add_samples(self.stretches[-1], codes, episodes.episode_returns, logged)
            self.returns.add(episodes.episode_returns, logged.mantissa)
        for target, weights in enumerate(self.weights):
            weights.add(episodes, target, bool(self.stretches))
            if self.stretches:
                swept = times(episodes.weights(target).episode, episodes.sample_weight)
                add_samples(self.stretches[target], codes, episodes.episode_returns, swept)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.returns.merge(other.returns)
        for weights, theirs in zip(self.weights, other.weights, strict=True):
            weights.merge(theirs)
        for cells, others in zip(self.stretches, other.stretches, strict=True):
            merge_cells(cells, np.arange(_STRETCHES), others)


def _stretches(batch: Batch) -> Ints:
    """By the row of each episode's start, so that any split of the work gives the same stretches."""
    rows = batch.numbers(ROW)
    low, high = _stretch_of(np.array([rows.min(), rows.max()]))
    return np.full(len(batch), low) if low == high else _stretch_of(rows[batch.firsts])


def _stretch_of(rows: Ints) -> Ints:
    return (_STRETCHES_A_DOUBLING * np.log2(rows + 1.0)).astype(np.int64)
