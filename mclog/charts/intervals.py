"""Values with their intervals, a row for each."""

from collections.abc import Sequence
from typing import NamedTuple

import altair as alt

from mclog.charts.style import (
    INK,
    LOGGED,
    MUTED,
    TARGET,
    VERDICTS,
    WIDTH,
    Chart,
    base,
    exact,
    number_axis,
    padded,
    panel,
    policy_label,
)
from mclog.results.comparison import LOGGING_POLICY, Comparison
from mclog.results.estimate import Estimate, resolution_of, value_cells
from mclog.results.values import TargetValue, Value

MOST_POLICIES = 12
_ROW_HEIGHT = 46


class IntervalRow(NamedTuple):
    name: str
    value: Value
    colour: str


def value_charts(result: Estimate | Comparison, name: str = "target policy") -> list[Chart]:
    """Each policy's value, and each target's difference from the logging policy's."""
    if isinstance(result, Comparison):
        policies = [
            (n, v)
            for rank, (n, v) in enumerate(result.ranked())
            if rank < MOST_POLICIES or v is result.behavior
        ]
        interval = f"Joint {result.interval_name}s"
    else:
        policies = [(LOGGING_POLICY, result.behavior), *([(name, result.target)] if result.target else [])]
        interval = f"Paired {result.interval_name}"
    rows = [IntervalRow(n, value, LOGGED if value is result.behavior else TARGET) for n, value in policies]
    gains = [
        IntervalRow(n, v.difference, VERDICTS[v.verdict]) for n, v in policies if isinstance(v, TargetValue)
    ]
    resolution = resolution_of([result.behavior, *(row.value for row in rows + gains)])
    height = _ROW_HEIGHT * len(rows)
    subtitle = f"Mean return an episode, with its {result.interval_name}"
    charts = [
        panel(_rows(rows, result.behavior.value, resolution, ""), "Value of each policy", subtitle, height)
    ]
    if gains:
        title, subtitle = (
            "Difference from the logging policy",
            f"Better if right of the mark at 0. {interval}",
        )
        charts.append(panel(_rows(gains, 0.0, resolution, "+"), title, subtitle, height))
    return charts


def interval_marks(values: Sequence[Value], domain: tuple[float, float], axis: alt.Axis) -> list[Chart]:
    """Layers with no `y`, whose data number the `row`. An open end runs to the edge and ends in an arrow."""
    spans, arrows = [], []
    for row, value in enumerate(values):
        if value.ci_low is None and value.ci_high is None:
            continue
        low = domain[0] if value.ci_low is None else max(value.ci_low, domain[0])
        high = domain[1] if value.ci_high is None else min(value.ci_high, domain[1])
        spans.append({"row": row, "x": low, "x2": high})
        ends = ((low, value.ci_low, "triangle-left"), (high, value.ci_high, "triangle-right"))
        arrows += [{"row": row, "x": at, "shape": shape} for at, end, shape in ends if at != end]
    x = alt.X("x:Q", scale=exact(domain), axis=axis)
    return [
        base(spans).mark_rule().encode(x=x, x2="x2:Q"),
        base(arrows)
        .mark_point(filled=True, opacity=1, size=60)
        .encode(x=x, shape=alt.Shape("shape:N", scale=None)),
    ]


def _rows(
    rows: Sequence[IntervalRow], reference: float | None, resolution: float | None, sign: str
) -> list[Chart]:
    values = [row.value for row in rows]
    domain = padded([reference, *(end for v in values for end in (v.value, v.ci_low, v.ci_high))])
    axis = number_axis(None, domain, grid=False, tickColor=LOGGED)
    colour = alt.Color("row:O", legend=None).scale(
        domain=list(range(len(rows))), range=[r.colour for r in rows]
    )
    y = alt.Y("row:Q", axis=None, scale=exact((len(rows) - 0.65, -0.65)))
    x = alt.X("x:Q", scale=exact(domain), axis=axis)
    data = base(
        {
            "row": place,
            "x": value.value,
            "name": policy_label(name, 28),
            "figures": "{} ({})".format(*value_cells(value, resolution, sign)),
        }
        for place, (name, value, _) in enumerate(rows)
    )
    spans, arrows = interval_marks(values, domain, axis)
    # The reference is drawn only beside the intervals, so that it crosses no text.
    marks = base({"x": reference, "row": place} for place in range(len(rows)))
    return [
        marks.mark_tick(orient="vertical", size=18, thickness=1.5, color=INK).encode(x=x, y=y),
        spans.mark_rule(strokeWidth=3).encode(y=y, color=colour),
        arrows.encode(y=y, color=colour),
        data.mark_circle(size=110, opacity=1, stroke="white").encode(x=x, y=y, color=colour),
        data.mark_text(align="left", dy=-18, fontWeight="bold").encode(x=alt.value(0), y=y, text="name:N"),
        data.mark_text(align="right", dy=-18, color=MUTED).encode(
            x=alt.value(WIDTH - 60), y=y, text="figures:N"
        ),
    ]
