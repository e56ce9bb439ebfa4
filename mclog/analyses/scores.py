"""From the sums over episodes to values, intervals and verdicts."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from mclog.analyses.tables import nullable
from mclog.analyses.values import BEHAVIOR, Returns, Values
from mclog.compiled import Floats
from mclog.estimators.cells import effective_size, mean_weight, ordinary, weighted
from mclog.estimators.intervals import difference_interval, too_heavy, value_interval
from mclog.estimators.reach import Limits
from mclog.results.values import TargetValue, Value, finite

Triple = tuple[Floats, Floats, Floats]


@dataclass(frozen=True)
class Scores:
    values: Values
    limits: Limits
    level: float

    def impossible(self, target: int) -> bool:
        """Whether the logged probabilities cannot be those that chose the actions."""
        overall = self.values.overall
        return target != BEHAVIOR and too_heavy(overall[target], overall[target, BEHAVIOR])

    def _value(self, returns: Returns, policy: int) -> Triple:
        cells = returns[policy]
        low, high = value_interval(cells, self.limits, self.level, off_policy=policy != BEHAVIOR)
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

    def value(self, policy: int) -> Value:
        return Value.of(*(array[0] for array in self._value(self.values.overall, policy)))

    def difference(self, first: int, second: int = BEHAVIOR, level: float | None = None) -> Value:
        return Value.of(
            *(a[0] for a in self._difference(self.values.overall, first, second, level or self.level))
        )

    def target(self, target: int, paired_level: float | None = None) -> TargetValue:
        cells, value = self.values.overall[target], self.value(target)
        difference = self.difference(target, level=paired_level)
        estimates = {
            "ordinary": finite(ordinary(cells)[0]),
            "weighted": value.value,
            "per_decision": finite(self.values.per_decision[target] / self.values.reach.episodes),
        }
        return TargetValue(
            *(value.value, value.ci_low, value.ci_high),
            estimator="weighted",
            verdict=difference.sign,
            difference=difference,
            ess=float(effective_size(cells)[0]),
            mean_weight=finite(mean_weight(cells)[0]),
            estimates=estimates,
        )

    def segments(self) -> pl.DataFrame | None:
        """For each segment, the first target's value, or with none the logging policy's."""
        if self.values.by is None:
            return None
        returns, labels = self.values.segments, self.values.segment_codes.labels()
        policy = 0 if returns.targets else BEHAVIOR
        columns = {"episodes": returns[BEHAVIOR]["visits"]}
        columns |= zip(("value", "ci_low", "ci_high"), self._value(returns, policy), strict=True)
        if returns.targets:
            paired = self._difference(returns, 0, BEHAVIOR, self.level)
            for name, triple in (("behavior", self._value(returns, BEHAVIOR)), ("difference", paired)):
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
