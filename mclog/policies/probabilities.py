"""Probabilities as people type them: rounded, as percentages, as fractions."""

import polars as pl

from mclog.errors import MclogError
from mclog.io.spelling import as_numbers
from mclog.wording import shown

# Half-precision softmax outputs miss 1 by the least; past the most, a row is likelier lost than rounded.
_LEAST_SLACK = 0.001
_MOST_SLACK = 0.04
_FRACTION = r"^\s*([0-9]+) ?/ ?([0-9]+)\s*$"


def as_probabilities(column: pl.Series) -> pl.Series:
    """One number a cell, where `1/3` is a number too."""
    if column.dtype == pl.String and column.str.contains(_FRACTION).any():
        below = as_numbers(column.str.extract(_FRACTION, 2)).fill_null(1.0)
        return as_probabilities(column.str.replace(_FRACTION, "$1")) / below
    numbers = as_numbers(column)
    if numbers.dtype != pl.Float64:
        raise MclogError(
            f"{shown(column.name)} holds lists. Give one row for each state and action, with its prob."
        )
    return numbers


def rounding_slack(prob: pl.Expr, state: str) -> pl.Expr:
    """How far a state's sum may be from 1: half a unit of its last decimal place for each entry.

    The last place is the second at the coarsest, so 0.33 three times passes and 0.5 + 0.4 does not.
    """
    unit = pl.lit(0.0)
    for places in (4, 3, 2):
        rounded = ((prob - prob.round(places)).abs() < 1e-7).all().over(state)
        unit = pl.when(rounded).then(10.0**-places).otherwise(unit)
    return (unit / 2 * (prob > 0).sum().over(state)).clip(_LEAST_SLACK, _MOST_SLACK) + 1e-6
