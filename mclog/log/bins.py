"""Continuous states cut into bins. A bin's label spells its edges: `[0.5, 1)`."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from mclog.errors import MclogError, UsageError

MOST_BINS = 100_000
# For a state column, or an element such as `obs[2]`: the edges between bins. The outer bins are open.
Edges = dict[str, list[float]]
Request = dict[str, int | list[float]]


def requested(option: Mapping[str, int | Sequence[float]] | Sequence[str] | str | None) -> Request:
    """`x=4` asks for four bins, and `x=0.5` or `x=0,1,2` for those edges."""
    if option is None or isinstance(option, Mapping):
        items: list[tuple[str, object]] = list((option or {}).items())
    else:
        texts = [option] if isinstance(option, str) else option
        items = [text.rpartition("=")[::2] for text in texts]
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


def element(vectors: pl.Series, index: int) -> pl.Series:
    lists = vectors.arr.to_list() if isinstance(vectors.dtype, pl.Array) else vectors
    return lists.list.get(index, null_on_oob=True)


def even_edges(low: float, high: float, count: int) -> list[float]:
    """Edges of `count` bins of equal width, rounded to a thousandth of it so that labels are short."""
    if not low < high:
        return []
    digits = 3 - math.floor(math.log10((high - low) / count))
    return sorted({round(float(edge), digits) + 0.0 for edge in np.linspace(low, high, count + 1)[1:-1]})


def labels_of(edges: list[float]) -> list[str]:
    spelled = ["-inf", *(repr(edge).removesuffix(".0") for edge in edges), "inf"]
    return [f"[{low}, {high})" for low, high in pairwise(spelled)]


def _cut(values: pl.Series, edges: list[float], name: str) -> pl.Series:
    labels = labels_of(edges)
    # A Float32 that reads 0.1 belongs in the bin that starts at 0.1.
    numbers = (values if values.dtype == pl.Float32 else values.cast(pl.Float64)).to_numpy()
    places = pl.Series(np.searchsorted(np.array(edges, numbers.dtype), numbers, "right"))
    return pl.Series(name, labels, pl.Enum(labels)).gather(
        places.scatter(np.flatnonzero(np.isnan(numbers)), None)
    )


def binned(states: pl.DataFrame, bins: Edges) -> pl.DataFrame:
    """The state's columns, with those in `bins` cut. A vector gives way to its elements that are cut."""
    columns = []
    for column in states:
        if column.name in bins:
            columns.append(_cut(column, bins[column.name], column.name))
            continue
        elements = [
            _cut(element(column, index), edges, name)
            for name, edges in bins.items()
            for base, index in [split_name(name)]
            if index is not None and is_vector(column.dtype) and (base == column.name or states.width == 1)
        ]
        columns += elements or [column]
    return pl.DataFrame(columns)
