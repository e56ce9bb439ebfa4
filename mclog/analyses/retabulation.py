"""The tables under a headline other than weighted importance sampling."""

from collections.abc import Sequence

import polars as pl

from mclog.analyses.tables import Tables, nullable
from mclog.compiled import Floats
from mclog.stats.intervals import Interval


class HeadlineTables(Tables):
    """`value`, its interval and `greedy_action` may be replaced. The other columns stay as they are."""

    def use_model(self, tables: Sequence[tuple[Floats, Interval]]) -> None:
        states, pairs = (map(nullable, ("value", "ci_low", "ci_high"), (v, *ends)) for v, ends in tables)
        self._replace(list(states), list(pairs))

    def use_ordinary(self) -> None:
        value = pl.col("ordinary")
        columns = [
            value.alias("value"),
            pl.when(value < pl.col("ci_low")).then(value).otherwise("ci_low").alias("ci_low"),
            pl.when(value > pl.col("ci_high")).then(value).otherwise("ci_high").alias("ci_high"),
        ]
        self._replace(columns, columns)

    def _replace(self, states: Sequence[pl.Expr | pl.Series], pairs: Sequence[pl.Expr | pl.Series]) -> None:
        self.state_rows = self.state_rows.with_columns(states)
        self.pair_rows = None if self.pair_rows is None else self.pair_rows.with_columns(pairs)
