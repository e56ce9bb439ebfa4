"""From the sums over episodes to values, intervals and verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import polars as pl

from mclog.analyses.tables import nullable
from mclog.analyses.values import BEHAVIOR, Returns, Values
from mclog.compiled import Floats
from mclog.results.values import PolicyValue, Risk, TargetValue, Value, finite
from mclog.stats.intervals import difference_interval, too_heavy, value_interval
from mclog.stats.moments import effective_size, mean_weight, ordinary, weighted
from mclog.stats.return_bounds import ReturnBounds

Triple = tuple[Floats, Floats, Floats]
# An open end is infinite, and an unknown one is NaN.
Ends = tuple[float, float]


class Judge(Protocol):
    """A kind of interval."""

    def ends(self, policy: int, level: float) -> Ends: ...

    def paired_ends(self, first: int, second: int, level: float) -> Ends:
        """Of the first policy's value minus that of the second, which has the lower number."""


@dataclass(frozen=True)
class Scores:
    """By weighted importance sampling, with the default interval."""

    values: Values
    limits: ReturnBounds
    level: float
    estimator: str = "weighted"
    risks: Mapping[int, Risk] = field(default_factory=dict)

    def impossible(self, target: int) -> bool:
        """Whether the logged probabilities cannot be those that chose the actions."""
        overall = self.values.overall
        return target != BEHAVIOR and too_heavy(overall[target], overall[target, BEHAVIOR])

    def _value(self, returns: Returns, policy: int, level: float) -> Triple:
        cells = returns[policy]
        low, high = value_interval(cells, self.limits, level, off_policy=policy != BEHAVIOR)
        unknown = np.nan if self.impossible(policy) else 0.0
        return weighted(cells), low + unknown, high + unknown

    def _difference(self, returns: Returns, first: int, second: int, level: float) -> Triple:
        if first < second:
            value, low, high = self._difference(returns, second, first, level)
            return -value, -high, -low
        cells = returns[first], returns[second]
        low, high = difference_interval(returns[first, second], *cells, self.limits, level)
        unknown = np.nan if self.impossible(first) or self.impossible(second) else 0.0
        return weighted(cells[0]) - weighted(cells[1]), low + unknown, high + unknown

    def point(self, policy: int) -> float:
        return float(weighted(self.values.overall[policy])[0])

    def ends(self, policy: int, level: float) -> Ends:
        _, low, high = self._value(self.values.overall, policy, level)
        return float(low[0]), float(high[0])

    def paired_ends(self, first: int, second: int, level: float) -> Ends:
        _, low, high = self._difference(self.values.overall, first, second, level)
        return float(low[0]), float(high[0])

    def estimates(self, target: int) -> dict[str, float]:
        cells, episodes = self.values.overall[target], self.values.reach.episodes
        per_decision = self.values.per_decision[target] / episodes
        return {"ordinary": ordinary(cells)[0], "weighted": weighted(cells)[0], "per_decision": per_decision}

    def value(self, policy: int) -> PolicyValue:
        numbers = self.point(policy), *self.ends(policy, self.level)
        return PolicyValue(*map(finite, numbers), **vars(self.risks.get(policy, Risk())))

    def difference(self, first: int, second: int = BEHAVIOR, level: float | None = None) -> Value:
        gap = self.point(first) - self.point(second)
        return Value.of(gap, *self.paired_ends(first, second, level or self.level))

    def target(self, target: int, paired_level: float | None = None) -> TargetValue:
        cells, difference = self.values.overall[target], self.difference(target, level=paired_level)
        return TargetValue(
            **vars(self.value(target)),
            estimator=self.estimator,
            verdict=difference.sign,
            difference=difference,
            ess=float(effective_size(cells)[0]),
            mean_weight=finite(mean_weight(cells)[0]),
            estimates={name: finite(value) for name, value in self.estimates(target).items()},
        )

    def segments(self) -> pl.DataFrame | None:
        """For each segment, the first target's value, or with none the logging policy's."""
        if self.values.by is None:
            return None
        returns, labels = self.values.segments, self.values.segment_codes.labels()
        policy = 0 if returns.targets else BEHAVIOR
        columns = {"episodes": returns[BEHAVIOR]["visits"]}
        columns |= zip(("value", "ci_low", "ci_high"), self._value(returns, policy, self.level), strict=True)
        if returns.targets:
            paired = self._difference(returns, 0, BEHAVIOR, self.level)
            for name, triple in (
                ("behavior", self._value(returns, BEHAVIOR, self.level)),
                ("difference", paired),
            ):
                columns |= zip((name, f"{name}_ci_low", f"{name}_ci_high"), triple, strict=True)
            columns |= {"ess": effective_size(returns[0]), "mean_weight": mean_weight(returns[0])}
        table = pl.DataFrame(nullable(name, array[: labels.height]) for name, array in columns.items())
        if returns.targets:
            signs = [
                Value(None, *ends).sign for ends in table["difference_ci_low", "difference_ci_high"].rows()
            ]
            table = table.with_columns(verdict=pl.Series(signs))
        key = labels.to_series()
        key = key.alias(f"by_{key.name}") if key.name in table else key
        return table.cast({"episodes": pl.Int64}).insert_column(0, key).sort(key.name)


@dataclass(frozen=True, kw_only=True)
class ChosenScores(Scores):
    """By any estimator, with the intervals of a judge, stretched if need be to hold the estimates."""

    judge: Judge
    points: Sequence[dict[str, float]]

    def estimates(self, target: int) -> dict[str, float]:
        return self.points[target]

    def point(self, policy: int) -> float:
        return super().point(policy) if policy == BEHAVIOR else float(self.points[policy][self.estimator])

    def ends(self, policy: int, level: float) -> Ends:
        return self._holding(self.point(policy), self.judge.ends(policy, level), policy)

    def paired_ends(self, first: int, second: int, level: float) -> Ends:
        if first < second:
            low, high = self.paired_ends(second, first, level)
            return -high, -low
        gap = self.point(first) - self.point(second)
        return self._holding(gap, self.judge.paired_ends(first, second, level), first, second)

    def _holding(self, point: float, ends: Ends, *policies: int) -> Ends:
        if any(map(self.impossible, policies)):
            return np.nan, np.nan
        return ends if np.isnan(point) else (np.minimum(ends[0], point), np.maximum(ends[1], point))
