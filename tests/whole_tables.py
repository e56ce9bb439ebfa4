"""Reading a small table whole, to look at what the readers made of it."""

import polars as pl

from mclog.io.source import open_source


def read_table(source, kinds=None):
    """Columns that `kinds` does not name are labels, and text is String."""
    with open_source(source) as opened:
        selection = opened.select(dict.fromkeys(opened.columns, "label") | dict(kinds or {}))
        frame = pl.concat(frame for part in selection.parts for frame in part.frames())
    return frame.cast({pl.Categorical: pl.String}).rechunk()
