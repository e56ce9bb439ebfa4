"""The actions that a learned policy may take in a state: those on offer in every one of its rows."""

from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Floats
from mclog.estimators.counted_model import SortedIndex
from mclog.log.codes import Recoding, with_plain_text
from mclog.log.episodes import Episodes
from mclog.stats.growth import grown


class ListedOffers:
    """From lists of actions. `always` has the state's code, the action, and the rows that offered it."""

    def __init__(self) -> None:
        self.rows: Floats = np.zeros(0)
        self.always: pl.DataFrame | None = None

    def update(self, episodes: Episodes) -> None:
        lists = pl.DataFrame({"state": episodes.states, "action": episodes.batch.frame["available"]})
        offered = with_plain_text(lists.explode("action", empty_as_null=False).with_columns(rows=1.0))
        self._add(np.bincount(episodes.states).astype(float), offered)

    def merge(self, other: Self, recoding: Recoding) -> None:
        if other.always is not None:
            states, theirs = recoding.states, other.always["state"].to_numpy()
            rows = np.bincount(states, grown(other.rows, len(states))[: len(states)]).astype(float)
            self._add(rows, other.always.with_columns(state=states[theirs]))

    def _add(self, rows: Floats, offered: pl.DataFrame) -> None:
        self.rows = grown(self.rows, len(rows))
        self.rows[: len(rows)] += rows
        both = pl.concat([offered] if self.always is None else [offered, self.always], how="vertical_relaxed")
        summed = both.group_by("state", "action").sum()
        self.always = summed.filter(summed["rows"] == self.rows[summed["state"].to_numpy()])

    def sure(self, index: SortedIndex) -> pl.DataFrame:
        """`state`, by its place in sorted order, and `action`."""
        assert self.always is not None
        return self.always.select(state=index.ranks[self.always["state"].to_numpy()], action="action")


class CountedOffers:
    """From numbers of actions, which name none. `extremes` has each pair's highest number, and 1 / lowest."""

    def __init__(self) -> None:
        self.extremes = np.zeros((0, 2))

    def update(self, episodes: Episodes) -> None:
        pairs, counts = episodes.pairs, episodes.batch.frame["available"].to_numpy()
        self.extremes = grown(self.extremes, episodes.codes.pairs.count)
        np.maximum.at(self.extremes[:, 0], pairs, 1.0 * counts)
        np.maximum.at(self.extremes[:, 1], pairs, 1 / counts)

    def merge(self, other: Self, recoding: Recoding) -> None:
        pairs = recoding.pairs[: len(other.extremes)]
        self.extremes = grown(self.extremes, int(pairs.max(initial=-1)) + 1)
        self.extremes[pairs] = np.maximum(self.extremes[pairs], other.extremes[: len(pairs)])

    def sure(self, index: SortedIndex) -> pl.DataFrame:
        """Those logged in a state's smallest offers, unless the numbers show that offers swap actions."""
        highest, inverse = self.extremes[index.order].T
        smallest = pl.col("inverse") == pl.col("inverse").max()
        nested = (pl.len() <= pl.col("highest").max()) & (
            smallest.sum() <= (1 / pl.col("inverse").max()).round()
        )
        pairs = index.actions.with_columns(state=index.state, highest=highest, inverse=inverse)
        return pairs.filter((smallest & nested).over("state")).select("state", "action")


class Offers:
    """Whichever of the two the log has."""

    def __init__(self) -> None:
        self.listed, self.counted = ListedOffers(), CountedOffers()

    def update(self, episodes: Episodes) -> None:
        (self.listed if episodes.batch.frame["available"].dtype == pl.List else self.counted).update(episodes)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.listed.merge(other.listed, recoding)
        self.counted.merge(other.counted, recoding)

    def sure(self, index: SortedIndex) -> pl.DataFrame:
        return (self.counted if self.listed.always is None else self.listed).sure(index)
