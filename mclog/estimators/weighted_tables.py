"""The tables of a scored log. Where a discounted task was cut off, they are as if it had gone on."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from mclog.estimators.base import ScoredLog
from mclog.estimators.value_tables import ValueTables, Visits
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.results.frames import nullable
from mclog.stats.steps import step_numbers

_COLUMNS = "value", "ci_low", "ci_high"


class EarlyVisits:
    """The visits that come well before a time limit, and the share γᵏ of each that was cut off k steps later.

    A visit counts for less once the limit leaves more than `tolerance` of its return uncounted. That depends
    on its step alone, and not on how its episode ended, which would bias the values.
    """

    def __init__(self, blank: Callable[[], Visits], limit: int, tolerance: float) -> None:
        self.returns, self.cuts, self.limit, self.tolerance = blank(), blank(), limit, tolerance

    def update(self, episodes: Episodes) -> None:
        batch, steps, gamma = episodes.batch, step_numbers(episodes.offsets), episodes.gamma
        counts = 1 / (1 + (gamma ** np.maximum(self.limit - steps, 0) / self.tolerance) ** 2)
        cut = np.repeat(batch.flagged("truncated") & ~batch.flagged("terminated"), batch.lengths)
        left = np.repeat(batch.lengths, batch.lengths) - steps
        self.returns.add(episodes, episodes.returns, counts)
        self.cuts.add(episodes, np.where(cut, gamma**left, 0), counts)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.returns.merge(other.returns, recoding)
        self.cuts.merge(other.cuts, recoding)


def weighted_tables(visits: Visits, log: ScoredLog) -> ValueTables:
    is_cut = log.extremes.truncated and log.extremes.longest > 1 and 0 < log.sample.gamma < 1
    return _uncut_tables(visits, log) if is_cut else _tables(visits, log)


def _tables(visits: Visits, log: ScoredLog) -> ValueTables:
    codes = log.sample.codes
    here, later = np.zeros(codes.state_count), 0.0
    if visits.off_policy and log.target_probs:
        here = log.target_probs.unsupported(0, codes)
        later = float(log.paired.unlogged(0)[0]) * (log.extremes.longest > 1)
    return visits.tables(codes, log.bounds, log.single_look(log.level), here, later)


def _uncut_tables(visits: Visits, log: ScoredLog) -> ValueTables:
    """A return that is cut short lacks a share of some state's value, which lies among those of the rows.

    It takes a pass. The other columns, and the greedy actions, stay the textbook's.
    """
    assert visits.states is not None
    tables = _tables(visits, log)
    blank = partial(Visits, visits.off_policy, visits.states.every, pairs=visits.pairs is not None)
    tolerance = 0.5 / np.sqrt(tables.state_rows["visits"].to_numpy().mean())
    (early,) = log.sample.reduce(partial(EarlyVisits, blank, log.extremes.longest_truncated, tolerance))
    parts = [
        (rows[_COLUMNS].to_numpy().T, cuts["value"].to_numpy())
        for rows, cuts in zip(
            _tables(early.returns, log).parts(), _tables(early.cuts, log).parts(), strict=True
        )
    ]
    seen, kept = np.concatenate([(rows[0], 1 - cuts) for rows, cuts in parts], axis=1)
    if not (known := kept > 0).any():
        return tables
    values = seen[known] / kept[known]
    beyond = np.array([[np.average(values, weights=kept[known])], [values.min()], [values.max()]])
    columns = [list(map(nullable, _COLUMNS, rows + cuts * beyond)) for rows, cuts in parts]
    greedy_by = "weighted" if visits.off_policy else "mean_return"
    return replace(tables.with_columns(columns[0], columns[-1]), greedy_by=greedy_by)
