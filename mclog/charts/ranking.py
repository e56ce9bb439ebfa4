"""States or actions as bars, ranked by value."""

from collections.abc import Sequence

import altair as alt
import polars as pl

from mclog.charts.intervals import interval_marks
from mclog.charts.style import (
    INK,
    MUTED,
    WIDTH,
    Chart,
    base,
    exact,
    label,
    named_axis,
    number_axis,
    padded,
    panel,
)
from mclog.results.values import Value

MOST_BARS, BARS_A_PANEL = 40, 20


def ranked_bars(keys: pl.DataFrame, table: pl.DataFrame, noun: str, title: str) -> list[Chart]:
    """One panel, or two on the same scale."""
    chosen, which = _chosen(table, noun)
    values = [Value(*row) for row in chosen.select("value", "ci_low", "ci_high").rows()]
    # One wide interval must not shrink every bar.
    bars = padded([0, *(value.value for value in values)], 0)
    low, high = padded(bars, 0.5)
    ends = (min(max(end, low), high) for v in values for end in (v.ci_low, v.ci_high) if end is not None)
    domain = padded([*bars, *ends], 0.02)
    names = [label(", ".join(map(_short, row)), 24) for row in keys[chosen["index"]].rows()]
    actions = ["" if action is None else label(action, 12) for action in chosen["greedy_action"].to_list()]
    room = 6.5 * (max(map(len, names)) + max(map(len, actions)))
    size = len(values) if len(values) <= BARS_A_PANEL else (len(values) + 1) // 2
    subtitles = (which + (". At right, the greedy action" if any(actions) else ""), "Continued")
    charts = []
    for start, subtitle in zip(range(0, len(values), size), subtitles, strict=False):
        rows = slice(start, start + size)
        axis = named_axis(label(", ".join(keys.columns)), names[rows])
        chart = panel(
            _bars(values[rows], actions[rows], domain, axis), title, subtitle, 19 * len(names[rows])
        )
        charts.append(chart.properties(width=max(WIDTH - 60 - room, 180)))
    return charts


def _short(value: object) -> str:
    return label(value, 24)


def _chosen(table: pl.DataFrame, noun: str) -> tuple[pl.DataFrame, str]:
    """The most visited, or with no visits to go by, the best and the worst. Best first."""
    known = table.select(
        (pl.col(name) if name in table else pl.lit(None, pl.Float64)).alias(name)
        for name in ("value", "ci_low", "ci_high", "visits", "greedy_action")
    )
    known = known.with_row_index().drop_nulls("value")
    if known.height <= MOST_BARS:
        chosen, which = known, f"Each {noun}, best first"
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
    y, x_axis = alt.Y("row:O", axis=axis), number_axis(None, domain)
    x = alt.X("x:Q", scale=exact(domain), axis=x_axis)
    data = base(
        {"row": row, "x": value.value, "action": action}
        for row, (value, action) in enumerate(zip(values, actions, strict=True))
    )
    # With neither a bar nor a line, a row would look like one with no evidence.
    zeros = ({"row": row, "x": 0} for row, value in enumerate(values) if value == Value(0, None, None))
    spans, arrows = interval_marks(values, domain, x_axis)
    return [
        data.mark_bar(color="#9dc3ec", size=13).encode(x=x, y=y),
        base(zeros).mark_text(align="left", dx=4, color=MUTED).encode(x=x, y=y, text=alt.value("0")),
        spans.encode(y=y, color=alt.value(INK)),
        arrows.encode(y=y, color=alt.value(INK), size=alt.value(30)),
        data.mark_text(align="left", dx=8).encode(x=alt.value("width"), y=y, text="action:N"),
    ]
