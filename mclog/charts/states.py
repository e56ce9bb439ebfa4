"""v(s) and the greedy policy: heat maps where the state is a small grid, and else ranked bars."""

import math
from collections.abc import Sequence
from typing import Any

import altair as alt
import polars as pl

from mclog.charts.ranking import ranked_bars
from mclog.charts.style import INK, Chart, base, label, named_axis, padded, panel
from mclog.log.bins import element, is_vector
from mclog.results.page import figure

# Each cell adds to the size of a page.
MOST_SIDE, MOST_MAPS, MOST_CELLS = 30, 6, 3600
_CELL_ROOM = 340
_ACTION_COLOURS = ["#9dc3ec", "#f4c590", "#a8d8b9", "#e3aeb4", "#c9b8e4", "#e8e09a", "#9fdbdb", "#d2b9a2"]
_OTHER, _OTHER_COLOUR = "another action", "#d7dbe1"


def state_charts(states: pl.DataFrame | None, actions: pl.DataFrame | None, whose: str) -> list[Chart]:
    """`whose` values they are, as a subtitle can say it."""
    table = states if states is not None else actions
    if table is None or table["value"].null_count() == table.height:
        return []
    keys = table[:, : table.columns.index("value")]
    if states is None:
        return ranked_bars(keys, table, "action", "Value of each action")
    if grid := _grid(keys):
        return _maps(grid, states, whose)
    return ranked_bars(keys, states, "state", f"v(s) under {whose}")


def _grid(keys: pl.DataFrame) -> list[pl.Series]:
    """The dimensions as y, x, and those that choose the map. None of them, if the states make no grid."""
    if keys.height > MOST_CELLS:
        return []
    columns = []
    for column in keys:
        if is_vector(column.dtype):
            size = len(column[0])
            if size > 4 or any(len(vector) != size for vector in column):
                return []
            columns += [element(column, index).alias(f"{column.name}[{index}]") for index in range(size)]
        else:
            columns.append(column)
    if len(columns) < 2 or any(column.dtype.is_nested() for column in columns):
        return []
    widest = sorted(sorted(range(len(columns)), key=lambda place: -columns[place].n_unique())[:2])
    y, x = (columns[place] for place in widest)
    rest = [column for place, column in enumerate(columns) if place not in widest]
    sides, maps = (y.n_unique(), x.n_unique()), math.prod(column.n_unique() for column in rest)
    if max(sides) > MOST_SIDE or maps > MOST_MAPS or 10 * keys.height < maps * math.prod(sides):
        return []
    return [x, y, *rest] if (y.name.lower(), x.name.lower()) == ("x", "y") else [y, x, *rest]


def _action_colours(actions: pl.Series) -> dict[Any, tuple[str, str]]:
    """A name and a colour for each of the commonest actions, under its spelling."""
    common = (
        actions.drop_nulls().alias("action").value_counts().sort("count", "action", descending=[True, False])
    )
    chosen = common.head(len(_ACTION_COLOURS))["action"].sort().to_list()
    return {repr(a): (label(a, 16), colour) for a, colour in zip(chosen, _ACTION_COLOURS, strict=False)}


def _side(column: pl.Series, channel: Any, field: str, **scale: Any) -> Any:
    """An axis over the ranks of a column's values, which shows the values."""
    names = [label(value, 14) for value in column.unique().sort().to_list()]
    slanted = field == "x" and len(names) * max(map(len, names)) > 45 and max(map(len, names)) > 2
    axis = named_axis(label(column.name), names, labelAngle=-45 if slanted else 0, labelOverlap=True)
    return channel(f"{field}:O", axis=axis, scale=alt.Scale(domain=list(range(len(names))), **scale))


def _maps(grid: Sequence[pl.Series], states: pl.DataFrame, whose: str) -> list[Chart]:
    y, x, *rest = grid
    place = {"x": _side(x, alt.X, "x"), "y": _side(y, alt.Y, "y", reverse=True)}
    cell = _CELL_ROOM / x.n_unique()
    height = y.n_unique() * max(min(cell, 25), 11)
    low, high = padded(states["value"], 0)
    size = max(-low, high)
    if low < 0 < high:
        scale = alt.Scale(domain=[-size, 0, size], range=["#e0776a", "#f7f7f5", "#5b9bdc"], interpolate="lab")
    else:
        scale = alt.Scale(domain=[low, high], range=["#f3f7fb", "#5b9bdc"], interpolate="lab")
    actions = states.get_column("greedy_action", default=pl.repeat(None, states.height, eager=True))
    colours = _action_colours(actions) if actions.null_count() < len(actions) else {}
    maps: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    ranks = (column.rank("dense").to_list() for column in (x, y))
    for at_x, at_y, value, action, *others in zip(
        *ranks, states["value"], actions.to_list(), *(column.to_list() for column in rest), strict=True
    ):
        name = None if action is None else colours.get(repr(action), (_OTHER,))[0]
        maps.setdefault(tuple(others), []).append(
            {"x": at_x - 1, "y": at_y - 1, "value": value, "figure": figure(value, size / 5), "action": name}
        )
    charts = []
    for key, cells in sorted(maps.items(), key=lambda item: item[0]):
        where = label(dict(zip((column.name for column in rest), key, strict=True)), 60)
        valued = [c for c in cells if c["value"] is not None]
        shade = alt.Color(
            "value:Q",
            scale=scale,
            legend=alt.Legend(title=None, gradientLength=160, gradientThickness=10, tickCount=4),
        )
        layers = _cells(valued, place, shade, "figure", cell)
        charts.append(panel(layers, f"v(s) under {whose}", where, height))
        if colours:
            layers = _cells(
                [c for c in cells if c["action"]], place, _by_action(colours, cells), "action", cell
            )
            charts.append(panel(layers, "Greedy action", where, height))
    return charts


def _by_action(colours: dict[Any, tuple[str, str]], rows: Sequence[dict[str, Any]]) -> alt.Color:
    named = dict(colours.values())
    if any(row["action"] == _OTHER for row in rows):
        named[_OTHER] = _OTHER_COLOUR
    legend = alt.Legend(title=None, symbolType="square", columns=5 if max(map(len, named)) < 8 else 3)
    return alt.Color(
        "action:N", scale=alt.Scale(domain=list(named), range=list(named.values())), legend=legend
    )


def _cells(
    cells: list[dict[str, Any]], place: dict[str, Any], colour: alt.Color, text: str, width: float
) -> list[Chart]:
    data = base(cells).encode(**place)
    layers = [data.mark_rect(stroke="white", strokeWidth=1).encode(color=colour)]
    if cells and 6 * max(len(cell[text]) for cell in cells) <= width:
        layers.append(data.mark_text(fontSize=10.5, color=INK).encode(text=f"{text}:N"))
    return layers
