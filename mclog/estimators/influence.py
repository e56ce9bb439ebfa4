"""How far each episode moves a value: for `--episodes-out`, and for the report."""

from collections.abc import Callable
from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints
from mclog.estimators.base import BEHAVIOR, ScoredLog
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.results.frames import nullable
from mclog.stats.moments import WeightedMoments, weighted

MOST_LISTED = 10


@np.errstate(divide="ignore")
def _log_weights(episodes: Episodes, policy: int) -> tuple[Floats, Floats]:
    """log₂ of each episode's importance weight, and of that times its sample weight."""
    own = np.zeros(len(episodes))
    if policy != BEHAVIOR:
        mantissa, scale = episodes.weights(policy).episode
        own = np.log2(mantissa) + (scale if len(scale) else 0)
    return own, own if episodes.sample_weight is None else own + np.log2(episodes.sample_weight)


def _described(episodes: Episodes, weights: tuple[Floats, Floats], chosen: Ints | slice) -> pl.DataFrame:
    numbers = {"return": episodes.episode_returns, "own": weights[0], "whole": weights[1]}
    ids = episodes.batch.frame["episode"].gather(episodes.batch.firsts[chosen])
    return pl.DataFrame([ids, *(pl.Series(name, values[chosen]) for name, values in numbers.items())])


@np.errstate(all="ignore")
def _left_out(episodes: pl.DataFrame, moments: WeightedMoments) -> pl.DataFrame:
    """Each episode's return G and weight w, and the `change` in the weighted value V if it is left out.

    That is w (V − G) / (Σw − w), and null for an episode that holds all of the weight.
    """
    returns, own, whole = (episodes[name].to_numpy() for name in ("return", "own", "whole"))
    share = np.exp2(whole - moments["scale"] - np.log2(moments["w"]))
    change = np.where(share < 1 - 1e-9, share * (weighted(moments) - returns) / (1 - share), np.nan)
    return episodes["episode", "return"].with_columns(
        nullable("weight", np.exp2(own)), nullable("change", change)
    )


def write_episodes(log: ScoredLog, append: Callable[[pl.DataFrame], object]) -> None:
    """Of the first target, or with none of the logging policy. It takes a pass."""
    policy = 0 if log.targets else BEHAVIOR

    def write(episodes: Episodes) -> None:
        described = _described(episodes, _log_weights(episodes, policy), slice(None))
        append(_left_out(described, log.paired.sums.cells[policy]))

    log.sample.each(write)


class Influential:
    """For each target, the episodes that may prove to move its value most.

    The value is not known until the pass ends. So each batch gives those that move its own value most, up and
    down, and its heaviest.
    """

    def __init__(self, targets: int) -> None:
        self.candidates: list[list[pl.DataFrame]] = [[] for _ in range(targets)]

    @np.errstate(all="ignore")
    def update(self, episodes: Episodes) -> None:
        returns, count = episodes.episode_returns, min(MOST_LISTED, len(episodes))
        for target, candidates in enumerate(self.candidates):
            logarithms = _log_weights(episodes, target)
            weights = np.exp2(logarithms[1] - logarithms[1].max())
            pull = weights * (returns - weights @ returns / weights.sum())
            chosen = np.unique([np.argpartition(key, count - 1)[:count] for key in (pull, -pull, -weights)])
            candidates.append(_described(episodes, logarithms, chosen))

    def merge(self, other: Self, recoding: Recoding) -> None:
        for mine, theirs in zip(self.candidates, other.candidates, strict=True):
            mine += theirs

    def most(self, log: ScoredLog, target: int) -> pl.DataFrame:
        rows = _left_out(pl.concat(self.candidates[target]), log.paired.sums.cells[target])
        rows = rows.filter(pl.col("change").ne_missing(0), pl.col("weight").ne_missing(0))
        return rows.sort(pl.col("change").abs(), descending=True, maintain_order=True).head(MOST_LISTED)
