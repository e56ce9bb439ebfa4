"""Values with their intervals, a row for each."""

from collections.abc import Sequence

import altair as alt

from mclog.charts import style
from mclog.charts.style import Chart, base, numbers, padded, panel, policy_label
from mclog.results.comparison import Comparison
from mclog.results.estimate import Estimate, resolution_of, value_cells
from mclog.results.values import TargetValue, Value

MOST_POLICIES = 12
_ROW_HEIGHT = 46

Row = tuple[str, Value, str]  # a name, a value and a colour


def value_charts(result: Estimate | Comparison, name: str = "target policy") -> list[Chart]:
    """Each policy's value, and each target's difference from the logging policy's."""
    if isinstance(result, Comparison):
        policies, interval = result.ranked(), f"Joint {result.interval_name}s"
    else:
        policies, interval = result.policies(name), f"Paired {result.interval_name}"
    rows: list[Row] = []
    gains: list[Row] = []
    for rank, (policy, value) in enumerate(policies):
        if not isinstance(value, TargetValue):
            rows.append((policy, value, style.LOGGED))
        elif rank < MOST_POLICIES:
            rows.append((policy, value, style.TARGET))
            gains.append((policy, value.difference, style.VERDICTS[value.verdict]))
    resolution = resolution_of([result.behavior, *(value for _, value, _ in rows + gains)])
    height, subtitle = _ROW_HEIGHT * len(rows), f"Mean return per episode, with its {result.interval_name}"
    values = panel(_rows(rows, result.behavior.value, resolution), "Value of each policy", subtitle, height)
    if not gains:
        return [values]
    title, subtitle = "Difference from the logging policy", f"Better if right of the mark at 0. {interval}"
    return [values, panel(_rows(gains, 0.0, resolution, "+"), title, subtitle, height)]


def interval_marks(values: Sequence[Value], domain: tuple[float, float]) -> tuple[Chart, Chart]:
    """Lines and arrows, whose `y` is the place of the value. An open end runs to the edge, in an arrow."""
    spans, arrows = [], []
    for row, value in enumerate(values):
        if value.ci_low is None and value.ci_high is None:
            continue
        low = domain[0] if value.ci_low is None else max(value.ci_low, domain[0])
        high = domain[1] if value.ci_high is None else min(value.ci_high, domain[1])
        spans.append({"y": row, "x": low, "x2": high})
        ends = ((low, value.ci_low, "triangle-left"), (high, value.ci_high, "triangle-right"))
        arrows += [{"y": row, "x": at, "shape": shape} for at, end, shape in ends if at != end]
    heads = base(arrows).mark_point(filled=True, opacity=1, size=60)
    return base(spans).mark_rule().encode(x2="x2:Q"), heads.encode(alt.Shape("shape:N", scale=None))


def _rows(rows: list[Row], reference: float | None, resolution: float | None, sign: str = "") -> list[Chart]:
    names, values, colours = zip(*rows, strict=True)
    domain = padded([reference, *(end for v in values for end in (v.value, v.ci_low, v.ci_high))])
    x = numbers(alt.X, domain, grid=False, tickColor=style.LOGGED)
    y = numbers(alt.Y, (len(rows) - 0.65, -0.65)).axis(None)
    colour = alt.Color("y:O", legend=None).scale(domain=list(range(len(rows))), range=list(colours))
    cells = (value_cells(value, resolution, sign) for value in values)
    figures = [f"{'no value' if point == '–' else point} ({interval})" for point, interval in cells]
    data = base(
        {"y": place, "x": values[place].value, "name": policy_label(name, 28), "figures": figures[place]}
        for place, name in enumerate(names)
    )
    spans, arrows = interval_marks(values, domain)
    # The reference is drawn only beside the intervals, so that it crosses no text.
    marks = base({"x": reference, "y": place} for place in range(len(rows)))
    left, right = alt.value(0), alt.value(style.WIDTH - 60)
    return [
        marks.mark_tick(orient="vertical", size=18, thickness=1.5, color=style.INK).encode(x, y),
        spans.mark_rule(strokeWidth=3).encode(x, y, colour),
        arrows.encode(x, y, colour),
        data.mark_circle(size=110, opacity=1, stroke="white").encode(x, y, colour),
        data.mark_text(align="left", dy=-18, fontWeight="bold").encode(x=left, y=y, text="name:N"),
        data.mark_text(align="right", dy=-18, color=style.MUTED).encode(x=right, y=y, text="figures:N"),
    ]
