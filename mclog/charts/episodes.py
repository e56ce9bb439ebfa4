"""Charts over episodes: how estimates settle, learning curves, weights, returns and lengths."""

from collections.abc import Mapping
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from mclog.charts.style import (
    INK,
    LOGGED,
    SECOND,
    TARGET,
    Chart,
    base,
    colours,
    numbers,
    padded,
    panel,
    policy_label,
)
from mclog.results.check import EpisodeLengths, TargetCheck, percent
from mclog.results.estimate import LOGGING_POLICY
from mclog.results.report import Report


def _of(frame: pl.DataFrame, target: int | None) -> pl.DataFrame:
    return frame.filter(pl.col("target").eq_missing(target))


def _name(report: Report, target: int | None) -> str:
    return LOGGING_POLICY if target is None else policy_label(report.check.targets[target].name)


def _log_axis(low: float, high: float, title: str, spelling: str = "~s") -> alt.X:
    powers = [10.0**power for power in range(12, -13, -1) if low <= 10.0**power <= high]
    ticks = powers[:: 1 + len(powers) // 7] if len(powers) > 1 else [low, high]
    x = alt.X("x:Q").scale(type="log", domain=[low, high], nice=False)
    return x.axis(title=title, values=ticks, format=spelling)


def _over_episodes(band: pl.DataFrame, title: str, y: alt.Y, colour: str) -> tuple[Chart, alt.X]:
    """A band from `y` to `y2` over the counts of episodes in `x`, and that axis."""
    x = _log_axis(band["x"][0], max(band["x"][-1], band["x"][0] + 1), title)
    area = base(band.drop_nulls().to_dicts()).mark_area(opacity=0.13, color=colour)
    return area.encode(x=x, y=y, y2="y2:Q"), x


def settling_chart(report: Report, target: int | None) -> Chart:
    own, logged = _of(report.settling, target), _of(report.settling, None)
    lines, series = {LOGGING_POLICY: logged["weighted"]}, {LOGGING_POLICY: LOGGED}
    headline, whose = None, "its"
    # With no weight, the ordinary estimate is a level 0 that would look settled.
    if target is not None and own["weighted"].count():
        lines |= {"ordinary": own["ordinary"], "weighted": own["weighted"]}
        series = {"weighted": TARGET, "ordinary": SECOND, **series}
        if report.other_estimator():
            headline, whose = report.headline(target), "weighted IS's"
    # The first wild swings would flatten the rest, so the scale is set by the later part.
    later = [value for line in lines.values() for value in line[len(line) // 3 :]]
    domain = padded([own["ci_low"][-1], own["ci_high"][-1], headline, *later], 0.25)
    low, high = pl.col("ci_low"), pl.col("ci_high")
    band = own.select(
        x="episodes",
        y=pl.when(low.is_not_null() | high.is_not_null()).then(low.fill_null(domain[0]).clip(*domain)),
        y2=high.fill_null(domain[1]).clip(*domain),
    )
    y = numbers(alt.Y, domain)
    area, x = _over_episodes(band, "episodes, in the log's order", y, LOGGED if target is None else TARGET)
    points = base(
        {"x": count, "y": value, "series": name}
        for name, line in lines.items()
        # Far beyond the plot a point only sets the slope, and a huge one would defeat the renderer.
        for count, value in zip(own["episodes"], line.clip(*padded(domain, 100)), strict=True)
    )
    series |= {} if headline is None else {"headline": INK}
    colour = colours(series, "stroke")
    layers = [area, points.mark_line(clip=True, strokeWidth=1.8).encode(x=x, y=y, color=colour)]
    if headline is not None:
        level = base([{"y": headline, "series": "headline"}]).mark_rule(strokeDash=[5, 4], strokeWidth=1.5)
        layers.append(level.encode(y=y, color=colour))
    interval = f", with {whose} {100 * report.estimate.level:g}% interval" if band["y"].count() else ""
    shown = _name(report, target) + interval
    if target is not None and "weighted" not in lines:
        shown = f"The {LOGGING_POLICY} only: no episode has weight for the target"
    return panel(layers, "How the estimates settle", shown)


def learning_chart(curve: pl.DataFrame, method: str | None) -> Chart:
    """The mean return of each stretch of a learner's episodes, within two standard errors."""
    mean, margin = pl.col("mean_return"), 2 * pl.col("standard_error").fill_null(0)
    band = curve.select(x="episodes", y=mean - margin, y2=mean + margin)
    y = numbers(alt.Y, padded([*band["y"], *band["y2"]]))
    area, x = _over_episodes(band, "episodes played", y, TARGET)
    points = base(curve.select(x="episodes", y=mean).to_dicts())
    line = points.mark_line(strokeWidth=1.8, color=TARGET, point={"size": 15}).encode(x=x, y=y)
    who = "the soft logging policy" if method == "off-policy" else "the episodes, exploration included"
    return panel([area, line], "Learning curve", f"Mean return of {who}")


def weight_chart(target: TargetCheck) -> Chart:
    """The share of the weight that the heaviest episodes hold."""
    x = _log_axis(min(target.concentration[0][0], 0.5), 1, "share of episodes, heaviest first", ".2~p")
    points = [{"x": e, "y": w, "series": "its weights"} for e, w in target.concentration]
    points += [{"x": e, "y": e, "series": "equal weights"} for e, _ in target.concentration]
    colour = colours({"its weights": TARGET, "equal weights": LOGGED}, "stroke")
    line = base(points).mark_line(strokeWidth=1.8).encode(x, numbers(alt.Y, (0, 1), format="%"), colour)
    return panel([line], "Weight that the heaviest episodes hold", policy_label(target.name))


def returns_chart(report: Report, target: int | None) -> Chart:
    logged = _of(report.returns, None)
    series, subtitle = {LOGGING_POLICY: logged["share"].to_list()}, "Share of episodes"
    if target is not None and _of(report.returns, target)["share"].count():
        series["target, reweighted"] = _of(report.returns, target)["share"].to_list()
        subtitle += f", for {_name(report, target)}"
    bars = _bars(logged["low"].to_list(), logged["high"].to_list(), series, "return")
    return panel(bars, "Distribution of returns", subtitle)


def lengths_chart(lengths: EpisodeLengths) -> Chart:
    places, low, high = lengths.bins.ranges(40)
    shares = np.bincount(places, lengths.bins.size) / lengths.bins.size.sum()
    bars = _bars(low.tolist(), high.tolist(), {LOGGING_POLICY: shares.tolist()}, "steps")
    return panel(bars, "Length of episodes", "Share of episodes")


def _bars(low: list[float], high: list[float], series: Mapping[str, list[Any]], title: str) -> list[Chart]:
    """The logging policy's shares, and any target's beside them, on single values or over ranges."""
    if single := low == high:
        extent = padded(low, 0.01)
        width = max(min(np.diff(low), default=1.0), (extent[1] - extent[0]) / 80)
        starts = [value - width / 2 for value in low]
    else:
        # An outer range that takes in outliers is drawn as wide as the others.
        width = min(b - a for a, b in zip(low, high, strict=True))
        starts = [high[0] + (place - 1) * width for place in range(len(low))]
        first, last = (high[end] - low[end] > width * 1.001 for end in (0, -1))
        if first and last:
            title += f" (the outer bars reach {low[0]:.4g} and {high[-1]:.4g})"
        elif first or last:
            title += f" (the {'first' if first else 'last'} bar reaches {low[0] if first else high[-1]:.4g})"
    gap = 0.15 if single else 0.05
    step = width * (1 - 2 * gap) / len(series)
    rows = [
        {"x": (x := start + width * gap + place * step), "x2": x + step, "y": share, "series": name}
        for place, (name, shares) in enumerate(series.items())
        for start, share in zip(starts, shares, strict=True)
        if share
    ]
    domain = padded([*starts, *(start + width for start in starts)], 0.01)
    ticks: dict[str, Any] = {"values": low, "format": ".6~g"} if single and len(low) <= 8 else {}
    at = numbers(alt.X, domain, title, grid=False, tickCount=7, **ticks)
    y = numbers(alt.Y, (0, 1.1 * max((row["y"] for row in rows), default=1)), format=".2~p")
    labels = []
    # A rare return, such as a click or a purchase, has a bar too low to read.
    if step > (domain[1] - domain[0]) / 10:
        texts = base(row | {"x": row["x"] + step / 2, "text": percent(row["y"])} for row in rows)
        labels.append(texts.mark_text(dy=-7, fontSize=11).encode(x=at, y=y, text="text:N"))
    elif max(series[LOGGING_POLICY]) > 0.8:
        y = numbers(alt.Y, (0, 1), "log scale", format=".2~p", values=[0, 0.001, 0.01, 0.1, 1])
        y = y.scale(type="symlog", constant=2e-4, domain=[0, 1])
    colour = colours(dict(zip(series, (LOGGED, TARGET), strict=False)), "square")
    return [base(rows).mark_rect().encode(x=at, x2="x2:Q", y=y, y2=alt.datum(0), color=colour), *labels]
