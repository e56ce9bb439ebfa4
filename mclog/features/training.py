"""The episodes that models are fitted on: a seeded draw of bounded size."""

from functools import partial
from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Ints
from mclog.errors import MclogError
from mclog.features.encoding import scalars
from mclog.log.batch import Batch, batch_of
from mclog.log.codes import Recoding, StateActionIndex, with_plain_text
from mclog.log.episodes import Episodes
from mclog.log.ids import mixed
from mclog.log.layout import FEATURE
from mclog.log.sample import Sample

# A draw ends with the episode that reaches this many rows, or this many values of features.
MOST_ROWS, MOST_VALUES = 200_000, 10_000_000


class _Draw:
    """The episodes with the lowest tickets. A ticket is a hash of the seed and the episode's id."""

    def __init__(self, seed: int, rows: int) -> None:
        self.salt, self.rows = mixed(np.array([~seed], np.int64)), rows
        self.batches: list[Batch] = []

    def update(self, episodes: Episodes) -> None:
        self._admit([episodes.batch])

    def merge(self, other: Self, recoding: Recoding) -> None:
        self._admit(other.batches)

    def tickets(self, batch: Batch) -> Ints:
        return mixed(batch.keys + self.salt)

    def _admit(self, batches: list[Batch]) -> None:
        if not (batches := self.batches + batches):
            return
        tickets = [self.tickets(batch) for batch in batches]
        order = np.argsort(every := np.concatenate(tickets))
        totals = np.cumsum(np.concatenate([batch.lengths for batch in batches])[order])
        last = every[order[min(int(totals.searchsorted(self.rows)), len(order) - 1)]]
        kept = (batch.take(own <= last) for batch, own in zip(batches, tickets, strict=True))
        self.batches = [batch for batch in kept if len(batch)]


def training_episodes(sample: Sample, rows: int | None = None) -> Episodes:
    """Whole episodes of the sample in a random order, the same however the log is ordered or split.

    This takes one pass. The view must have `Needs(features=True)`.
    """
    view = sample.view
    if rows is None:
        first = next(view.frames()).head(1).select(pl.selectors.starts_with(FEATURE))
        rows = min(MOST_ROWS, MOST_VALUES // max(len(list(scalars(first))), 1))
    (draw,) = sample.reduce(partial(_Draw, sample.seed, rows))
    if not draw.batches:
        raise MclogError(f"{view.log.name}: no finished episode is left to fit a model on.")
    frame = pl.concat((with_plain_text(batch.frame) for batch in draw.batches), how="diagonal_relaxed")
    tickets = np.concatenate([draw.tickets(batch).repeat(batch.lengths) for batch in draw.batches])
    batch = batch_of(frame[np.argsort(tickets, kind="stable")], view.layout)
    targets = [target.reader() for target in sample.targets]
    behavior = sample.behavior.reader() if sample.behavior else None
    return Episodes(batch, StateActionIndex(), sample.gamma, sample.seed, targets, behavior)
