"""Where a log's states are cut: from what `--bins` asks for to edges, with a survey of the log if need be."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import polars as pl

from mclog.errors import MclogError
from mclog.io.dtypes import is_text
from mclog.io.selection import folded
from mclog.log.bins import Edges, Request, element, even_edges, is_vector, labels_of, split_name
from mclog.log.layout import Layout, state_name
from mclog.log.roles import NAMES, matching
from mclog.wording import listed

Frames = Iterator[pl.DataFrame]
# Applies a measure to the rows of each part of the log.
Survey = Callable[[Callable[[Frames], pl.DataFrame]], list[pl.DataFrame]]


class _Cut(NamedTuple):
    column: str
    place: int | None  # in a vector
    wanted: int | list[float]


def find_edges(request: Request, layout: Layout, first_rows: pl.DataFrame, survey: Survey) -> Edges:
    log, states = layout.roles.log, layout.states(first_rows)
    cuts = dict(cut for given, wanted in request.items() for cut in _cuts(log, states, given, wanted))
    counted = {name: cut for name, cut in cuts.items() if isinstance(cut.wanted, int)}
    ranges = pl.concat(survey(partial(_ranges, layout, counted))) if counted else pl.DataFrame()
    edges: Edges = {}
    for name, (_, _, wanted) in cuts.items():
        if not isinstance(wanted, int):
            edges[name] = wanted
        elif len(ends := ranges[name].drop_nulls().sort()):
            edges[name] = even_edges(ends[0], ends[-1], wanted)
        else:
            raise MclogError(f"{log}: --bins names {name}, which holds no finite number.")
    return edges


def _cuts(log: str, states: pl.DataFrame, given: str, wanted: int | list[float]) -> list[tuple[str, _Cut]]:
    """A vector that is named whole has each of its elements cut."""
    base, place = (given, None) if matching(given, states.columns) else split_name(given)
    found = matching(base, states.columns) or matching(state_name(base), states.columns)
    # A lone state answers to any of the usual names, as formats and `convert` rename it.
    if not found and (place is not None or folded(base) in NAMES["state"]):
        found = states.columns
    if len(found) != 1:
        raise MclogError(f"{log}: --bins names {given}, but the state is {listed(states.columns)}.")
    column, dtype = found[0], states[found[0]].dtype
    if is_text(dtype) and not isinstance(wanted, int) and set(states[column]) <= set(labels_of(wanted)):
        return []  # `convert` has cut it at these edges already
    inner = dtype.inner if isinstance(dtype, pl.List | pl.Array) else dtype
    if not inner.is_numeric() or (place is not None and not is_vector(dtype)):
        raise MclogError(f"{log}: --bins cuts numbers, but {column} is {dtype}.")
    if place is not None or not is_vector(dtype):
        return [(column if place is None else given, _Cut(column, place, wanted))]
    first = states[column].drop_nulls().head(1).to_list()
    return [(f"{column}[{at}]", _Cut(column, at, wanted)) for at in range(len(first[0]) if first else 1)]


def _ranges(layout: Layout, cuts: dict[str, _Cut], frames: Frames) -> pl.DataFrame:
    """Two rows for each frame: the least and the greatest finite value of each column."""
    ranges = []
    for states in map(layout.states, frames):
        extremes = {}
        for name, (column, place, _) in cuts.items():
            values = (states[column] if place is None else element(states[column], place)).cast(pl.Float64)
            values = values.filter(values.is_finite())
            extremes[name] = pl.Series([values.min(), values.max()], dtype=pl.Float64)
        ranges.append(pl.DataFrame(extremes))
    return pl.concat(ranges)
