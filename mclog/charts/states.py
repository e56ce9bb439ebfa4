"""v(s), the policy and the greedy action: heat maps where the state is a small grid, and else ranked bars."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import altair as alt
import polars as pl

from mclog.charts import style
from mclog.charts.intervals import interval_marks
from mclog.charts.style import INK, Chart, base, colours, label, named_axis, numbers, padded, panel
from mclog.log.bins import element, is_vector
from mclog.mdp.greedy import ONLY_ACTION_TRIED, TIE, TIED
from mclog.results.page import figure
from mclog.results.values import Value

# Each cell adds to the size of a page.
MOST_SIDE, MOST_MAPS, MOST_CELLS = 30, 6, 3600
_CELL_ROOM = 340
_ACTION_COLOURS = ["#9dc3ec", "#f4c590", "#a8d8b9", "#e3aeb4", "#c9b8e4", "#e8e09a", "#9fdbdb", "#d2b9a2"]
_OTHER, _OTHER_COLOUR = "another action", "#d7dbe1"
MOST_BARS, BARS_A_PANEL = 40, 20
_MIXED = "mixed"
_NOTE_SHAPES = {ONLY_ACTION_TRIED: "circle", TIED: "diamond"}


def state_charts(
    states: pl.DataFrame | None,
    actions: pl.DataFrame | None,
    whose: str,
    policy: pl.DataFrame | None = None,
    *,
    is_greedy: bool = False,
) -> list[Chart]:
    """`whose` values they are, as a title can say it. `is_greedy`: the `policy` is greedy in them."""
    table = states if states is not None else actions
    if table is None or table["value"].null_count() == table.height:
        return []
    keys = table[:, : table.columns.index("value")]
    if states is None:
        return _ranked_bars(keys, table, "action", "Value of each action")
    nothing = pl.repeat(None, states.height, eager=True)
    greedy = pl.DataFrame({n: states.get_column(f"greedy_{n}", default=nothing) for n in ("action", "note")})
    if policy is None:
        choices, right = {"Greedy action": greedy.with_columns(prob=1.0)}, "the greedy action"
    else:
        own = _likeliest(keys, policy).with_columns(note=greedy["note"] if is_greedy else nothing)
        choices, right = {f"Actions of {whose}": own}, "its action"
        if not is_greedy:
            choices["Greedy action: one step of improvement"] = greedy.with_columns(prob=1.0)
            right += " → the greedy"
    if grid := _grid(keys):
        return _maps(grid, states["value"], f"v(s) under {whose}", choices)
    texts = zip(*([_caption(**row) for row in each.to_dicts()] for each in choices.values()), strict=True)
    captions = pl.Series([" → ".join(filter(None, dict.fromkeys(parts))) for parts in texts])
    return _ranked_bars(keys, states.with_columns(_caption=captions), "state", f"v(s) under {whose}", right)


def _likeliest(keys: pl.DataFrame, policy: pl.DataFrame) -> pl.DataFrame:
    """For each state the policy's likeliest `action`, which is null where several are, and its `prob`."""
    prob = pl.col("prob")
    top = policy.filter(prob >= prob.max().over(keys.columns) - TIE).group_by(keys.columns)
    top_actions = top.agg(prob.max(), action=pl.when(pl.len() == 1).then(pl.col("action").first()))
    return keys.join(top_actions, on=keys.columns, how="left", maintain_order="left").select("action", "prob")


def _caption(action: Any, prob: float | None, note: str | None) -> str:
    if action is None:
        return _MIXED if prob and prob < 1 else ""
    return (
        label(action, 12) + (f" {prob:.0%}" if prob and prob < 0.995 else "") + (f" ({note})" if note else "")
    )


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


def _side(column: pl.Series, channel: Any, field: str, **scale: Any) -> Any:
    """An axis over the ranks of a column's values, which shows the values."""
    names = [label(value, 14) for value in column.unique().sort().to_list()]
    slanted = field == "x" and len(names) * max(map(len, names)) > 45 and max(map(len, names)) > 2
    axis = named_axis(label(column.name), names, labelAngle=-45 if slanted else 0, labelOverlap=True)
    return channel(f"{field}:O", axis=axis, scale=alt.Scale(domain=list(range(len(names))), **scale))


def _maps(
    grid: Sequence[pl.Series], values: pl.Series, title: str, choices: dict[str, pl.DataFrame]
) -> list[Chart]:
    """For each value of the further dimensions, a map of v, and one of each of the titled `choices`."""
    y, x, *rest = grid
    place = {"x": _side(x, alt.X, "x"), "y": _side(y, alt.Y, "y", reverse=True)}
    width = _CELL_ROOM / x.n_unique()
    height = y.n_unique() * max(min(int(width), 25), 11)  # whole pixels take fewer digits in a page
    low, high = padded(values, 0)
    size = max(-low, high)
    if low < 0 < high:
        scale = alt.Scale(domain=[-size, 0, size], range=["#e0776a", "#f7f7f5", "#5b9bdc"], interpolate="lab")
    else:
        scale = alt.Scale(domain=[low, high], range=["#f3f7fb", "#5b9bdc"], interpolate="lab")
    legend = alt.Legend(title=None, gradientLength=160, gradientThickness=10, tickCount=4)
    shades = [{} if v is None else {"value": v, "text": figure(v, size / 5)} for v in values]
    maps = [(title, shades, alt.Color("value:Q", scale=scale, legend=legend))]
    palette = _palette([action for each in choices.values() for action in each["action"].to_list()])
    for name, table in choices.items():
        if any(found := [_choice_cell(palette, **row) for row in table.to_dicts()]):
            maps.append((name, found, _by_action(palette, found)))
    spots = [{"x": i - 1, "y": j - 1} for i, j in zip(x.rank("dense"), y.rank("dense"), strict=True)]
    others = pl.DataFrame(rest).rows() or [()] * len(values)
    charts = []
    for key in sorted(set(others)):
        where = label(dict(zip((column.name for column in rest), key, strict=True)), 60)
        for name, cells, colour in maps:
            here = [spots[n] | cell for n, cell in enumerate(cells) if cell and others[n] == key]
            charts.append(panel(_cells(here, place, colour, width), name, where, height))
    return charts


def _palette(actions: Sequence[Any]) -> dict[str, str]:
    """A colour for each of the commonest actions, by its label."""
    common = Counter(label(action, 16) for action in actions if action is not None)
    chosen = sorted(name for name, _ in common.most_common(len(_ACTION_COLOURS)))
    return dict(zip(chosen, _ACTION_COLOURS, strict=False))


def _choice_cell(
    palette: dict[str, str], action: Any, prob: float | None, note: str | None
) -> dict[str, Any]:
    """The action's name gives way to a mark if it has a note, or to its probability if that is below 1."""
    if action is None:
        return {"action": _MIXED, "text": ""} if prob and prob < 1 else {}
    name = label(action, 16) if label(action, 16) in palette else _OTHER
    text = f"{prob:.0%}" if prob and prob < 0.995 else name
    return {"action": name, "text": "" if note else text, "note": note}


def _by_action(palette: dict[str, str], cells: Sequence[dict[str, Any]]) -> alt.Color:
    used = {cell.get("action") for cell in cells}
    named = {n: c for n, c in ({_OTHER: _OTHER_COLOUR, _MIXED: "#eceef1"} | palette).items() if n in used}
    return colours(named, "square", "action", columns=5 if max(map(len, named)) < 8 else 3)


def _cells(
    cells: list[dict[str, Any]], place: dict[str, Any], colour: alt.Color, width: float
) -> list[Chart]:
    data = base(cells).encode(**place)
    layers = [data.mark_rect(stroke="white", strokeWidth=1).encode(color=colour)]
    if cells and 6 * max(len(cell["text"]) for cell in cells) <= width:
        layers.append(data.mark_text(fontSize=10.5, color=INK).encode(text="text:N"))
    if notes := sorted({cell["note"] for cell in cells if cell.get("note")}):
        shape = alt.Shape("note:N", title=None).scale(domain=notes, range=[_NOTE_SHAPES[n] for n in notes])
        marks = data.transform_filter("datum.note").mark_point(color=INK, strokeWidth=1, size=45, opacity=1)
        layers.append(marks.encode(shape=shape))
    return layers


def _ranked_bars(
    keys: pl.DataFrame, table: pl.DataFrame, noun: str, title: str, right: str = ""
) -> list[Chart]:
    """One panel, or two on the same scale. `right` says what the column `_caption` holds."""
    chosen, which = _chosen(table, noun)
    values = [Value(*row) for row in chosen.select("value", "ci_low", "ci_high").rows()]
    # One wide interval must not shrink every bar.
    bars = padded([0, *(value.value for value in values)], 0)
    low, high = padded(bars, 0.5)
    ends = (min(max(end, low), high) for v in values for end in (v.ci_low, v.ci_high) if end is not None)
    domain = padded([*bars, *ends], 0.02)
    names = [label(", ".join(label(part, 24) for part in row), 24) for row in keys[chosen["index"]].rows()]
    actions = [text or "" for text in chosen["_caption"]]
    room = 6.5 * (max(map(len, names)) + max(map(len, actions)))
    size = len(values) if len(values) <= BARS_A_PANEL else (len(values) + 1) // 2
    subtitles = (which + (f". At right, {right}" if any(actions) else ""), "Continued")
    charts = []
    for start, subtitle in zip(range(0, len(values), size), subtitles, strict=False):
        rows = slice(start, start + size)
        # A browser's font may be wider than the one that the names were measured in.
        axis = named_axis(label(", ".join(keys.columns)), names[rows], titlePadding=4 + max(map(len, names)))
        layers = _bars(values[rows], actions[rows], domain, axis)
        chart = panel(layers, title, subtitle, 19 * len(names[rows]))
        charts.append(chart.properties(width=max(style.WIDTH - 60 - room, 180)))
    return charts


def _chosen(table: pl.DataFrame, noun: str) -> tuple[pl.DataFrame, str]:
    """The most visited, or with no visits to go by, the best and the worst. Best first."""
    known = table.select(
        (pl.col(name) if name in table else pl.lit(None, pl.Float64)).alias(name)
        for name in ("value", "ci_low", "ci_high", "visits", "_caption")
    )
    known = known.with_row_index().drop_nulls("value")
    if known.height <= MOST_BARS:
        some = f"Only {known.height} of {table.height:,} have a value"
        chosen, which = known, f"Each {noun}, best first" if known.height == table.height else some
    elif "visits" in table:
        chosen = known.top_k(MOST_BARS, by=[pl.col("visits"), -pl.col("index").cast(pl.Int64)])
        which = f"The {MOST_BARS} commonest of {table.height:,} {noun}s"
    else:
        ranked = known.sort("value", "index")
        chosen = pl.concat([ranked.head(MOST_BARS // 2), ranked.tail(MOST_BARS // 2)])
        which = f"The best and worst of {table.height:,} {noun}s"
    return chosen.sort("value", "index", descending=[True, False]), which


def _bars(
    values: Sequence[Value], actions: Sequence[str], domain: tuple[float, float], axis: alt.Axis
) -> list[Chart]:
    x, y = numbers(alt.X, domain), alt.Y("y:O", axis=axis)
    data = base({"y": row, "x": value.value, "action": actions[row]} for row, value in enumerate(values))
    # With neither a bar nor a line, a row would look like one with no evidence.
    zeros = base({"y": row, "x": 0} for row, value in enumerate(values) if value == Value(0, None, None))
    spans, arrows = interval_marks(values, domain)
    return [
        data.mark_bar(color="#9dc3ec", size=13).encode(x, y),
        zeros.mark_text(align="left", dx=4, color=style.MUTED).encode(x, y, text=alt.value("0")),
        spans.encode(x, y, color=alt.value(INK)),
        arrows.encode(x, y, color=alt.value(INK), size=alt.value(30)),
        data.mark_text(align="left", dx=8).encode(x=alt.value("width"), y=y, text="action:N"),
    ]
