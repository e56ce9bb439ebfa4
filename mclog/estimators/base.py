"""What an estimator is: sums that ride on the first pass over the log, and a fit that is made from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from mclog.compiled import Floats, read_only
from mclog.diagnostics.overlap import TargetProbs
from mclog.estimators.value_tables import ValueTables
from mclog.log.episodes import Accumulator, Episodes
from mclog.log.sample import Sample
from mclog.policies.behavior import fitted_rows
from mclog.results.values import Note
from mclog.stats.intervals import sequential_level
from mclog.stats.moments import WeightedMoments, weighted
from mclog.stats.paired import Paired, Support
from mclog.stats.paired_sums import BEHAVIOR as BEHAVIOR
from mclog.stats.return_bounds import ReturnBounds, RewardExtremes

# The ends of an interval. An open end is infinite, and an unknown one is NaN.
Ends = tuple[float, float]


@dataclass(frozen=True)
class ScoredLog:
    """What the first pass has shown, whatever the estimator. `sample.reduce` makes another pass."""

    sample: Sample
    names: Sequence[str]  # of the targets, as messages give them
    level: float
    sequential: bool  # intervals must hold however often the log is looked at
    paired: Paired  # the default estimates and intervals
    units: int | None  # about how many there are, if some have several episodes
    extremes: RewardExtremes
    refuted: frozenset[int]  # the targets whose weights cannot come from true probabilities
    target_probs: TargetProbs | None  # None unless states and actions repeat
    held_out: bool  # only the episodes that no target was learned from are scored
    shared_fits: dict[object, Any] = field(default_factory=dict)  # each serves two estimators

    @property
    def targets(self) -> range:
        return range(len(self.names))

    @property
    def moments(self) -> Mapping[int, WeightedMoments]:
        """Of (ρ₀, G₀), by the policy's number."""
        return self.paired.cells

    @property
    def bounds(self) -> ReturnBounds:
        return self.paired.bounds

    @property
    def behavior_value(self) -> float:
        return float(weighted(self.moments[BEHAVIOR])[0])

    def default_interval(self, policy: int, level: float, minus: int | None = None) -> Ends:
        """The interval that assumes nothing but true probabilities."""
        if self.refuted & {policy, minus}:
            return np.nan, np.nan
        low, high = self.paired.interval(policy, level, minus)
        return float(low[0]), float(high[0])

    def in_doubt(self, target: int) -> bool:
        """Whether its weights alone can give no interval: they are refuted, or their b was fitted."""
        return target in self.refuted or bool(fitted_rows(self.sample))

    def single_look(self, level: float) -> float:
        """The level of one look at the log that gives this level over all of them."""
        return sequential_level(level, self.extremes.episodes) if self.sequential else level


class Fit:
    """An estimator's answers on one log. A subclass gives `value`, and may give more.

    `notes` are shown to the user. So are `objections`, which also keep this fit from being the headline.
    """

    notes: Sequence[Note] = ()
    objections: Sequence[Note] = ()
    uses_weights = True
    chosen: str | None = None  # the estimator's name, if it was chosen from several

    def value(self, target: int) -> float:
        """The value of the target with this number, or NaN if the log does not give one."""
        raise NotImplementedError

    def interval(self, target: int, level: float, minus: int | None = None) -> Ends | None:
        """Of the target's value, or of that less the value of the policy `minus`, which has a lower number.

        None stands for the default interval. Either is stretched if need be, to hold the estimate.
        """
        return None

    def support(self, target: int) -> Support | None:
        """What the value rests on, if not on the per-decision weights of the default."""
        return None

    def tables(self, weighted: ValueTables) -> ValueTables | None:
        """The first target's v and q, if this estimator has its own in place of the weighted ones."""
        return None

    def resampled(self) -> Mapping[int, Floats] | None:
        """Each policy's value in each resample of the bootstrap, if the estimator can give that."""
        return None


@runtime_checkable
class Estimator(Protocol):
    """A way to estimate a target's value. `estimator=` takes one beside the built-in names.

    Attributes
    ----------
    name : str
        What results call it.
    accumulator : callable
        Given the number of targets, makes empty sums: an object with `update(episodes)` and
        `merge(other, recoding)`. Estimators that have the same one share its sums.
    fit : callable
        Given the sums of the whole log and a `ScoredLog`, returns a `mclog.Fit`.

    Examples
    --------
    >>> class Weights:
    ...     def __init__(self, targets):
    ...         self.weight = 0.0
    ...
    ...     def update(self, episodes):
    ...         self.weight += episodes.weights(0).episode.floats().sum()
    ...
    ...     def merge(self, other, recoding):
    ...         self.weight += other.weight
    >>> class MeanWeight(mclog.Fit):
    ...     name, accumulator = "mean_weight", Weights
    ...
    ...     def fit(self, sums, log):
    ...         self.mean = sums.weight / log.extremes.episodes
    ...         return self
    ...
    ...     def value(self, target):
    ...         return self.mean
    >>> round(mclog.estimate("data/blackjack.parquet", estimator=MeanWeight()).target.value, 3)
    1.014
    """

    @property
    def name(self) -> str: ...

    @property
    def accumulator(self) -> Callable[[int], Accumulator]: ...

    def fit(self, sums: Any, log: ScoredLog) -> Fit: ...


@dataclass(frozen=True)
class BuiltIn:
    """One of mclog's own estimators."""

    name: str
    accumulator: Callable[[int], Accumulator]
    fit: Callable[[Any, ScoredLog], Fit]


def sample_weights(episodes: Episodes) -> Floats:
    """How many episodes each stands for."""
    return read_only(np.ones(len(episodes)) if episodes.sample_weight is None else episodes.sample_weight)


class NoModel(Exception):
    """Raised by `fit` where no model can be counted from the log. The argument says why."""
