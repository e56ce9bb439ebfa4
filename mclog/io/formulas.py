"""Keeps text in a CSV file from running as a formula in a spreadsheet, in a way that can be undone."""

import polars as pl

# Apostrophes before the sign count too, or text that really starts with one could not be told apart.
_FORMULA = r"'*[=+\-@\t\r]"
_NUMBER = r"^[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def guarded(text: pl.Series) -> pl.Series:
    """`=1+1` becomes `'=1+1`; `-3` stays as it is."""
    risky = text.str.contains("^" + _FORMULA) & ~text.str.contains(_NUMBER)
    return ("'" + text).zip_with(risky.fill_null(False), text).alias(text.name)


def unguarded(text: pl.Series) -> pl.Series:
    """The inverse of `guarded`."""
    return text.str.replace(f"^'({_FORMULA})", "${1}")
