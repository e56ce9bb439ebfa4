"""Mergeable sums of weighted returns: one cell for each state, pair, segment or policy.

A cell keeps its weights in units of 2^scale, so that none overflows, and its returns as distances from the
return of its heaviest sample, so that a variance survives returns near 1e9.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mclog.compiled import Bools, Floats, Ints, kernel, prefetch, record_kernel, subroutine, unsigned
from mclog.stats.growth import grown
from mclog.stats.weights import FAR, Scaled, first_rows, scaled, unscaled

# With d = G − centre: `d` is Σd, `w` is Σw, `wwd` is Σw²d, and so on. `top` is the largest |w|.
_SUMS = ("visits", "top", "centre", "low", "high", "d", "w", "ww", "wd", "wwd", "wwdd")
CELL = np.dtype([("episode", np.int64), ("scale", np.int64), *((name, np.float64) for name in _SUMS)])
WeightedMoments = NDArray[np.void]
Cell = Any
# Where cells outgrow the processor's cache, each is asked for this many rows before it is needed.
CACHED_CELLS, AHEAD = 32_768, 48


def empty_cells(count: int) -> WeightedMoments:
    return np.zeros(count, CELL)


@subroutine
def _halved(times: int) -> float:
    return np.ldexp(1.0, np.int32(-min(times, FAR)))


@subroutine
def _rescale(cell: Cell, scale: int) -> None:
    factor = _halved(scale - cell["scale"]) if cell["top"] else 0.0
    cell["scale"] = scale
    cell["top"] *= factor
    cell["w"] *= factor
    cell["wd"] *= factor
    cell["ww"] = cell["ww"] * factor * factor
    cell["wwd"] = cell["wwd"] * factor * factor
    cell["wwdd"] = cell["wwdd"] * factor * factor


@subroutine
def _recentre(cell: Cell, centre: float) -> None:
    shift = cell["centre"] - centre
    cell["centre"] = centre
    cell["d"] += shift * cell["visits"]
    cell["wd"] += shift * cell["w"]
    cell["wwdd"] += shift * (2 * cell["wwd"] + shift * cell["ww"])
    cell["wwd"] += shift * cell["ww"]


@subroutine
def _make_room(cell: Cell, w: float, scale: int, g: float) -> float:
    """Fit the cell to a sample that sets a record, and give the sample's weight in the cell's units."""
    if cell["visits"] == 0:
        cell["centre"] = cell["low"] = cell["high"] = g
    elif g < cell["low"]:
        cell["low"] = g
    elif g > cell["high"]:
        cell["high"] = g
    if scale != cell["scale"] and w != 0:
        if scale > cell["scale"] or cell["top"] == 0:
            _rescale(cell, scale)
        else:
            w *= _halved(cell["scale"] - scale)
    if abs(w) > cell["top"]:
        cell["top"] = abs(w)
        _recentre(cell, g)
    return w


@subroutine
def _add(cell: Cell, w: float, scale: int, g: float) -> None:
    is_usual = cell["low"] <= g <= cell["high"] and abs(w) <= cell["top"] and scale == cell["scale"]
    if not (is_usual and cell["visits"] > 0):
        w = _make_room(cell, w, scale, g)
    d = g - cell["centre"]
    wd = w * d
    cell["visits"] += 1
    cell["d"] += d
    cell["w"] += w
    cell["ww"] += w * w
    cell["wd"] += wd
    cell["wwd"] += w * wd
    cell["wwdd"] += wd * wd


@record_kernel
def _add_samples(cells: WeightedMoments, codes: Ints, returns: Floats, w: Floats, scale: Ints) -> None:
    for t in range(len(returns)):
        cell = cells[codes[t] if len(codes) else 0]
        _add(cell, w[t] if len(w) else 1.0, scale[t] if len(scale) else 0, returns[t])


@record_kernel
def _add_first_visits(
    cells: WeightedMoments,
    codes: Ints,
    is_first: Bools,
    episode: int,
    returns: Floats,
    w: Floats,
    scale: Ints,
) -> None:
    prefetched = len(codes) - AHEAD if len(cells) > CACHED_CELLS else 0
    for row in range(len(returns)):
        if row < prefetched:
            prefetch(cells, codes[unsigned(row + AHEAD)])
        t = unsigned(row)
        episode += is_first[t]
        cell = cells[unsigned(codes[t])]
        if cell["episode"] != episode:
            cell["episode"] = episode
            _add(cell, w[t] if len(w) else 1.0, scale[t] if len(scale) else 0, returns[t])


UNWEIGHTED = scaled(np.empty(0))


def add_samples(
    cells: WeightedMoments, codes: Ints | None, returns: Floats, weights: Scaled = UNWEIGHTED
) -> None:
    """Add each sample (w, G) to the cell that its code names, or with no codes to the first."""
    _add_samples(cells, np.empty(0, np.int64) if codes is None else codes, returns, *weights)


def add_first_visits(
    cells: WeightedMoments, codes: Ints, offsets: Ints, earlier: int, returns: Floats, weights: Scaled
) -> None:
    """Add each cell's first sample in each episode. `earlier` episodes have been added to these cells."""
    _add_first_visits(cells, codes, first_rows(offsets), earlier, returns, *weights)


@kernel
def add_episode_totals(
    cells: WeightedMoments, codes: Ints, offsets: Ints, returns: Floats, w: Floats, scale: Ints
) -> None:
    """Add all of an episode's visits to a cell as one sample, (Σw, ΣwG / Σw): they are not independent."""
    blank = np.zeros(1, cells.dtype)
    totals = np.zeros(min(len(cells), np.diff(offsets).max()), cells.dtype)
    visited = np.empty(len(totals), np.int64)
    for episode in range(len(offsets) - 1):
        count = 0
        for t in range(offsets[episode], offsets[episode + 1]):
            cell = cells[codes[t]]
            if cell["episode"] == 0:  # here, the place of the cell's total, counted from 1
                visited[count] = codes[t]
                count += 1
                cell["episode"] = count
            _add(
                totals[cell["episode"] - 1],
                w[t] if len(w) else 1.0,
                scale[t] if len(scale) else 0,
                returns[t],
            )
        for place in range(count):
            total, cell = totals[place], cells[visited[place]]
            cell["episode"] = 0
            g = total["centre"] + (total["wd"] / total["w"] if total["w"] else 0.0)
            _add(cell, total["w"], total["scale"], g)
            totals[place] = blank[0]


@kernel
def _merge_cells(
    cells: WeightedMoments, codes: Ints, others: WeightedMoments, spare: WeightedMoments
) -> None:
    for i in range(len(codes)):
        if i + AHEAD < len(codes):
            prefetch(cells, codes[i + AHEAD])
        if others[i]["visits"] == 0:
            continue
        spare[0] = others[i]
        cell, other = cells[codes[i]], spare[0]
        if cell["visits"] == 0:
            cell["centre"], cell["low"], cell["high"] = other["centre"], other["low"], other["high"]
        if other["scale"] != cell["scale"]:
            if cell["top"] == 0 or (other["top"] != 0 and other["scale"] > cell["scale"]):
                _rescale(cell, other["scale"])
            else:
                _rescale(other, cell["scale"])
        if other["top"] > cell["top"]:
            cell["top"] = other["top"]
            _recentre(cell, other["centre"])
        else:
            _recentre(other, cell["centre"])
        cell["low"] = min(cell["low"], other["low"])
        cell["high"] = max(cell["high"], other["high"])
        cell["visits"] += other["visits"]
        cell["d"] += other["d"]
        cell["w"] += other["w"]
        cell["ww"] += other["ww"]
        cell["wd"] += other["wd"]
        cell["wwd"] += other["wwd"]
        cell["wwdd"] += other["wwdd"]


def merge_cells(cells: WeightedMoments, codes: Ints, others: WeightedMoments) -> None:
    """Add others[i] to cells[codes[i]], as if its samples had been added there."""
    _merge_cells(cells, codes[: len(others)], others, empty_cells(1))


def merged(cells: WeightedMoments, codes: Ints, others: WeightedMoments) -> WeightedMoments:
    """`merge_cells`, after making room for new codes."""
    cells = grown(cells, int(codes.max(initial=-1)) + 1)
    merge_cells(cells, codes, others)
    return cells


@np.errstate(all="ignore")
def per_episode(cells: WeightedMoments, logged: WeightedMoments) -> WeightedMoments:
    """Cells of (s w, G) with sample weights s, as if those averaged 1. `logged` has the cells of (s, G)."""
    factor = np.where(logged["w"] > 0, logged["visits"] / logged["w"], 1)
    if (factor == 1).all() and (logged["ww"] == logged["w"]).all():
        return cells
    cells = cells.copy()
    for name in ("top", "w", "wd", "ww", "wwd", "wwdd"):
        cells[name] *= factor ** max(name.count("w"), 1)
    cells["d"] = (weighted(logged) - cells["centre"]) * cells["visits"]
    return cells


@np.errstate(all="ignore")
def mean_return(cells: WeightedMoments) -> Floats:
    """ΣG / n."""
    mean = (cells["centre"] * cells["visits"] + cells["d"]) / cells["visits"]
    return np.clip(mean, cells["low"], cells["high"])


@np.errstate(all="ignore")
def ordinary(cells: WeightedMoments) -> Floats:
    """ΣwG / n."""
    return unscaled((cells["centre"] * cells["w"] + cells["wd"]) / cells["visits"], cells["scale"])


@np.errstate(all="ignore")
def weighted(cells: WeightedMoments) -> Floats:
    """ΣwG / Σw, and NaN where Σw = 0."""
    return np.clip((cells["centre"] * cells["w"] + cells["wd"]) / cells["w"], cells["low"], cells["high"])


@np.errstate(all="ignore")
def effective_size(cells: WeightedMoments) -> Floats:
    """(Σw)² / Σw², and 0 where Σw = 0."""
    return np.where(cells["ww"] > 0, cells["w"] ** 2 / cells["ww"], 0.0)


@np.errstate(all="ignore")
def mean_weight(cells: WeightedMoments) -> Floats:
    """Σw / n."""
    return unscaled(cells["w"] / cells["visits"], cells["scale"])
