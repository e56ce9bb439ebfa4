"""The frames of a result: sorted by their labels, with null for a number that rests on nothing."""

import numpy as np
import polars as pl
import pyarrow as pa

from mclog.compiled import Floats, Ints
from mclog.io.dtypes import series_from_arrow
from mclog.log.codes import Codes, StateActionIndex
from mclog.mdp.greedy import GREEDY_NOTES, greedy_notes


def nullable(name: str, values: Floats) -> pl.Series:
    """No evidence, an open end and a number beyond the range of a float are all null."""
    values = np.ascontiguousarray(values, float)
    buffers = np.packbits(np.isfinite(values), bitorder="little"), values  # which are not copied
    cells = pa.Array.from_buffers(pa.float64(), len(values), list(map(pa.py_buffer, buffers)))
    return series_from_arrow(cells).alias(name)


def greedy_note(q: Floats, states: Ints, count: int) -> pl.Series:
    return pl.Series("greedy_note", GREEDY_NOTES).gather(greedy_notes(q, states, count))


def ranks(labels: pl.DataFrame) -> Ints:
    """Each row's place in sorted order."""
    places = np.empty(labels.height, np.int64)
    # polars would read a name such as `*` or `^a$` as a pattern.
    keys = pl.DataFrame({str(n): column for n, column in enumerate(labels)})
    order = keys.select(pl.arg_sort_by(keys.columns)).to_series().to_numpy()
    places[order] = np.arange(labels.height)
    return places


def state_ranks(codes: StateActionIndex) -> Ints:
    return ranks(codes.state_labels()) if codes.states.count else np.zeros(1, np.int64)


def pair_order(codes: StateActionIndex, state_ranks: Ints) -> Ints:
    """The pairs' codes, sorted by state and then by action."""
    actions = Codes()
    action_codes = actions.encode(codes.pairs.held())
    action_ranks = ranks(actions.labels())[action_codes]
    return np.argsort(state_ranks[codes.state_of_pair] * actions.count + action_ranks)
