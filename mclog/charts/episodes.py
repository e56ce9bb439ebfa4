"""Charts over episodes: how estimates settle, learning curves, weights, returns and lengths."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from mclog.charts.style import (
    LOGGED,
    SECOND,
    TARGET,
    Chart,
    base,
    exact,
    number_axis,
    padded,
    panel,
    policy_label,
)
from mclog.results.check import EpisodeLengths, TargetCheck, percent
from mclog.results.comparison import LOGGING_POLICY
from mclog.results.report import Report

_HEIGHT = 190


def _colours(series: Mapping[str, str], symbol: str) -> alt.Color:
    scale = alt.Scale(domain=list(series), range=list(series.values()))
    legend = alt.Legend(title=None, symbolType=symbol, symbolOpacity=1) if len(series) > 1 else None
    return alt.Color("series:N", scale=scale, legend=legend)


def _of(frame: pl.DataFrame, target: int | None) -> pl.DataFrame:
    return frame.filter(pl.col("target").eq_missing(target))


def _name(report: Report, target: int | None) -> str:
    return LOGGING_POLICY if target is None else policy_label(report.check.targets[target].name)


def _powers_of_ten(low: float, high: float) -> list[float]:
    powers = [10.0**power for power in range(-12, 13) if low <= 10.0**power <= high]
    return powers if len(powers) > 1 else [low, high]


def settling_chart(report: Report, target: int | None) -> Chart:
    own, logged = _of(report.settling, target), _of(report.settling, None)
    lines = {LOGGING_POLICY: logged["weighted"]}
    colours = {LOGGING_POLICY: LOGGED}
    if target is not None:
        lines |= {"ordinary": own["ordinary"], "weighted": own["weighted"]}
        colours = {"weighted": TARGET, "ordinary": SECOND, **colours}
    # The first wild swings would flatten the rest, so the scale is set by the later part.
    ends = [own[end][-1] for end in ("ci_low", "ci_high")]
    domain = padded([*ends, *(v for line in lines.values() for v in line[len(line) // 3 :])], 0.25)
    x = _episodes_axis(own["episodes"], "episodes, in the log's order")
    y = alt.Y("y:Q", scale=exact(domain), axis=number_axis(None, domain))
    # Far beyond the plot a point only sets the slope, and a huge one would defeat the renderer.
    far = padded(domain, 100)
    band = [
        {"episodes": count, "y": _within(low, domain, domain[0]), "y2": _within(high, domain, domain[1])}
        for count, low, high in own.select("episodes", "ci_low", "ci_high").rows()
        if low is not None or high is not None
    ]
    points = [
        {"episodes": count, "y": _within(value, far, None), "series": name}
        for name, line in lines.items()
        for count, value in zip(own["episodes"], line, strict=True)
    ]
    layers = [
        base(band).mark_area(opacity=0.13, color=next(iter(colours.values()))).encode(x=x, y=y, y2="y2:Q"),
        base(points)
        .mark_line(clip=True, strokeWidth=1.8)
        .encode(x=x, y=y, color=_colours(colours, "stroke")),
    ]
    subtitle = _name(report, target) + (f", with its {report.estimate.interval_name}" if band else "")
    return panel(layers, "How the estimates settle", subtitle, _HEIGHT)


def learning_chart(curve: pl.DataFrame, method: str | None) -> Chart:
    """The mean return of each stretch of a learner's episodes, within two standard errors."""
    mean, margin = pl.col("mean_return"), 2 * pl.col("standard_error").fill_null(0)
    points = curve.select("episodes", y=mean, low=mean - margin, high=mean + margin)
    domain = padded([*points["low"], *points["high"]])
    data = base(points.to_dicts()).encode(x=_episodes_axis(points["episodes"], "episodes played"))
    low, y = (alt.Y(name, scale=exact(domain), axis=number_axis(None, domain)) for name in ("low:Q", "y:Q"))
    layers = [
        data.mark_area(opacity=0.13, color=TARGET).encode(y=low, y2="high:Q"),
        data.mark_line(strokeWidth=1.8, color=TARGET, point={"size": 15}).encode(y=y),
    ]
    who = "the soft logging policy" if method == "off-policy" else "the episodes, exploration included"
    return panel(layers, "Learning curve", f"Mean return of {who}", _HEIGHT)


def _episodes_axis(episodes: pl.Series, title: str) -> alt.X:
    extent = (episodes[0], max(episodes[-1], episodes[0] + 1))
    x = alt.X("episodes:Q").scale(type="log", domain=list(extent), nice=False)
    return x.axis(title=title, values=_powers_of_ten(*extent), format="~s")


def _within(value: float | None, domain: tuple[float, float], default: float | None) -> float | None:
    return default if value is None else min(max(value, domain[0]), domain[1])


def weight_chart(target: TargetCheck) -> Chart:
    """The share of the weight that the heaviest episodes hold."""
    least = min(target.concentration[0][0], 0.5)
    x = alt.X("episodes:Q").scale(type="log", domain=[least, 1], nice=False)
    ticks = _powers_of_ten(least, 1)[::-1]
    x = x.axis(title="share of episodes, heaviest first", values=ticks[:: 1 + len(ticks) // 7], format=".2~p")
    y = alt.Y("weight:Q", scale=exact((0, 1)), axis=alt.Axis(title=None, format="%", tickCount=5))
    points = [{"episodes": e, "weight": w, "series": "its weights"} for e, w in target.concentration]
    points += [{"episodes": e, "weight": e, "series": "equal weights"} for e, _ in target.concentration]
    colours = _colours({"its weights": TARGET, "equal weights": LOGGED}, "stroke")
    line = base(points).mark_line(strokeWidth=1.8).encode(x=x, y=y, color=colours)
    return panel([line], "Weight that the heaviest episodes hold", policy_label(target.name), _HEIGHT)


def returns_chart(report: Report, target: int | None) -> Chart:
    logged = _of(report.returns, None)
    series = {LOGGING_POLICY: (LOGGED, logged["share"].to_list())}
    if target is not None:
        series["target, reweighted"] = TARGET, _of(report.returns, target)["share"].to_list()
    bars = _bars(logged["low"].to_list(), logged["high"].to_list(), series, "return")
    subtitle = "Share of episodes" + ("" if target is None else f", for {_name(report, target)}")
    return panel(bars, "Distribution of returns", subtitle, _HEIGHT)


def lengths_chart(lengths: EpisodeLengths) -> Chart:
    places, low, high = lengths.bins.ranges(40)
    shares = np.bincount(places, lengths.bins.size) / lengths.bins.size.sum()
    bars = _bars(low.tolist(), high.tolist(), {"episodes": (LOGGED, shares.tolist())}, "steps")
    return panel(bars, "Length of episodes", "Share of episodes", _HEIGHT)


def _bars(
    low: Sequence[float], high: Sequence[float], series: Mapping[str, tuple[str, list[Any]]], title: str
) -> list[Chart]:
    """Bars side by side, on single values or over ranges."""
    if single := list(low) == list(high):
        extent = padded(low, 0.01)
        width = max(min(np.diff(low), default=1.0), (extent[1] - extent[0]) / 80)
        starts = [value - width / 2 for value in low]
    else:
        # An outer range that takes in outliers is drawn as wide as the others.
        width = min(b - a for a, b in zip(low, high, strict=True))
        starts = [high[0] + (place - 1) * width for place in range(len(low))]
        if high[0] - low[0] > width * 1.001 or high[-1] - low[-1] > width * 1.001:
            title += f" (the outer bars reach {low[0]:.4g} and {high[-1]:.4g})"
    gap = 0.15 if single else 0.05
    step = width * (1 - 2 * gap) / len(series)
    rows = [
        {"x": (x := start + width * gap + place * step), "x2": x + step, "share": share, "series": name}
        for place, (name, (_, shares)) in enumerate(series.items())
        for start, share in zip(starts, shares, strict=True)
        if share
    ]
    domain = padded([*starts, *(start + width for start in starts)], 0.01)
    ticks = {"values": list(low), "format": ".6~g"} if single and len(low) <= 8 else {"tickCount": 7}
    x_axis = number_axis(title, domain, grid=False, **ticks)
    top = 1.1 * max((row["share"] for row in rows), default=1)
    y = alt.Y("share:Q", scale=exact((0, top)), axis=alt.Axis(title=None, format=".2~p", tickCount=5))
    colour = _colours({name: colour for name, (colour, _) in series.items()}, "square")
    at = alt.X("x:Q", scale=exact(domain), axis=x_axis)
    layers = [base(rows).mark_rect().encode(x=at, x2="x2:Q", y=y, y2=alt.datum(0), color=colour)]
    if step > (domain[1] - domain[0]) / 10:
        # A rare return, such as a click, has a bar too low to read.
        shares = base(row | {"x": row["x"] + step / 2, "text": percent(row["share"])} for row in rows)
        layers.append(shares.mark_text(dy=-7, fontSize=11).encode(x=at, y=y, text="text:N"))
    return layers
