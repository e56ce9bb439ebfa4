"""Continuous states cut into bins. A bin's label spells its edges: `[0.5, 1)`."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from mclog.errors import MclogError, UsageError
from mclog.io.dtypes import is_text
from mclog.io.selection import folded
from mclog.log.roles import NAMES, matching
from mclog.wording import listed

MOST_BINS = 100_000
# For a state column, or an element such as `obs[2]`: the edges between bins. The outer bins are open.
Edges = dict[str, list[float]]
Request = dict[str, int | list[float]]


def requested(option: Mapping[str, int | Sequence[float]] | Sequence[str] | str | None) -> Request:
    """`x=4` asks for four bins, and `x=0.5` or `x=0,1,2` for those edges."""
    if option is None or isinstance(option, Mapping):
        items: list[tuple[str, object]] = list((option or {}).items())
    else:
        texts = option if isinstance(option, list | tuple) else [option]
        items = [str(text).rpartition("=")[::2] for text in texts]
    return {name.strip(): _checked(name, cuts) for name, cuts in items}


def _checked(name: str, cuts: object) -> int | list[float]:
    try:
        if isinstance(cuts, int | np.integer) or (isinstance(cuts, str) and cuts.strip().isdigit()):
            if name and 1 <= int(cuts) <= MOST_BINS:
                return int(cuts)
        else:
            edges = np.array(cuts.strip("[], ").split(",") if isinstance(cuts, str) else cuts, float).ravel()
            if name and len(edges) < MOST_BINS and (np.diff(edges) > 0).all() and not np.isnan(edges).any():
                return [float(edge) for edge in edges if math.isfinite(edge)]
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"--bins takes COL=N, with N from 1 to {MOST_BINS:,}, or rising edges such as COL=-0.5,0,0.5, "
        f"not {name}={cuts}."
    )


def recorded_edges(text: str, policy: str) -> Edges:
    """The edges in a policy file's `bins` column."""
    try:
        return {name: [float(edge) for edge in edges] for name, edges in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise MclogError(f"{policy}: the bins column is damaged. Learn the policy again.") from None


def split_name(name: str) -> tuple[str, int | None]:
    """`obs[2]` is element 2 of `obs`."""
    match = re.fullmatch(r"(.+)\[(\d{1,9})\]", name)
    return (match[1], int(match[2])) if match else (name, None)


def is_vector(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.List | pl.Array)


def as_lists(column: pl.Series) -> pl.Series:
    """Vectors of a fixed width as lists, and any other column as it is."""
    return column.arr.to_list() if isinstance(column.dtype, pl.Array) else column


def element(vectors: pl.Series, index: int) -> pl.Series:
    return as_lists(vectors).list.get(index, null_on_oob=True)


def even_edges(low: float, high: float, count: int) -> list[float]:
    """Edges of `count` bins of equal width, rounded to a thousandth of it so that labels are short."""
    if not low < high:
        return []
    digits = 3 - math.floor(math.log10((high - low) / count))
    return sorted({round(float(edge), digits) + 0.0 for edge in np.linspace(low, high, count + 1)[1:-1]})


def labels_of(edges: list[float]) -> list[str]:
    spelled = ["-inf", *(repr(edge).removesuffix(".0") for edge in edges), "inf"]
    return [f"[{low}, {high})" for low, high in pairwise(spelled)]


def _cut(values: pl.Series, edges: list[float]) -> pl.Series:
    labels = labels_of(edges)
    # A Float32 that reads 0.1 belongs in the bin that starts at 0.1.
    numbers = (values if values.dtype == pl.Float32 else values.cast(pl.Float64)).to_numpy()
    places = pl.Series(np.searchsorted(np.array(edges, numbers.dtype), numbers, "right"))
    return pl.Series(values.name, labels, pl.Enum(labels)).gather(
        places.scatter(np.flatnonzero(np.isnan(numbers)), None)
    )


def _with_elements(states: pl.DataFrame, names: Collection[str]) -> Iterator[pl.Series]:
    """The state's columns. A vector gives way to its elements that are among these names."""
    for column in states:
        elements = [
            element(column, index).alias(name)
            for name in names
            for base, index in [split_name(name)]
            if index is not None and is_vector(column.dtype) and (base == column.name or states.width == 1)
        ]
        yield from elements or [column]


def binned(states: pl.DataFrame, bins: Edges) -> pl.DataFrame:
    """The state's columns, with those in `bins` cut."""
    return pl.DataFrame(
        [_cut(c, bins[c.name]) if c.name in bins else c for c in _with_elements(states, bins)]
    )


def resolved(log: str, request: Request, states: pl.DataFrame) -> Request:
    """The request under the names of the columns and elements to cut. `states` are the log's first ones."""
    return {name: cuts for given, cuts in request.items() for name in _names(log, states, given, cuts)}


def _names(log: str, states: pl.DataFrame, given: str, wanted: int | list[float]) -> list[str]:
    """A vector that is named whole has each of its elements cut."""
    base, place = (given, None) if matching(given, states.columns) else split_name(given)
    found = matching(base, states.columns) or matching(f"state_{base}", states.columns)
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
    if place is not None:
        return [given if states.width == 1 else f"{column}[{place}]"]
    if not is_vector(dtype):
        return [column]
    first = states[column].drop_nulls().head(1).to_list()
    return [f"{column}[{at}]" for at in range(len(first[0]) if first else 1)]


def extremes(states: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    """Two rows: the least and the greatest finite value of each of these columns and elements."""
    columns = (column.cast(pl.Float64) for column in _with_elements(states, names) if column.name in names)
    finite = (column.filter(column.is_finite()) for column in columns)
    return pl.DataFrame([pl.Series(c.name, [c.min(), c.max()], pl.Float64) for c in finite])


def find_edges(log: str, request: Request, ranges: list[pl.DataFrame]) -> Edges:
    """Edges for a `resolved` request. `ranges` are the `extremes` of what it cuts into a number of bins."""
    edges: Edges = {}
    for name, wanted in request.items():
        if not isinstance(wanted, int):
            edges[name] = wanted
        elif len(ends := pl.concat(frame[name] for frame in ranges).drop_nulls().sort()):
            edges[name] = even_edges(ends[0], ends[-1], wanted)
        else:
            raise MclogError(f"{log}: --bins names {name}, which holds no finite number.")
    return edges
