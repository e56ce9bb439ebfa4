"""Which charts a result has, and drawing them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import altair as alt
import vl_convert

from mclog.charts.episodes import lengths_chart, returns_chart, settling_chart, weight_chart
from mclog.charts.intervals import value_charts
from mclog.charts.states import state_charts
from mclog.charts.style import CONFIG, OPENING, Chart, policy_label
from mclog.errors import MclogError
from mclog.io.output import StrPath, check_output, whole_file
from mclog.options import check_choice
from mclog.results.check import Check
from mclog.results.comparison import Comparison
from mclog.results.estimate import Estimate
from mclog.results.improvement import Improvement
from mclog.results.page import Result
from mclog.results.report import Report
from mclog.results.solution import Solution

Charts = dict[str, list[Chart]]


def charts_of(result: Result) -> Charts:
    """Panels under the names that `plot` takes."""
    charts: Charts = {}
    match result:
        case Report():
            targets: Sequence[int | None] = result.detailed() or [None]
            charts = _of_estimate(result.estimate, *(target.name for target in result.check.targets[:1]))
            if result.comparison:
                charts["values"] = value_charts(result.comparison)
            states = charts.pop("states")
            charts["settling"] = [settling_chart(result, target) for target in targets]
            charts["returns"] = [returns_chart(result, target) for target in targets]
            charts |= _of_check(result.check, result.detailed()) | {"states": states}
        case Estimate():
            charts = _of_estimate(result)
        case Comparison():
            charts = {"values": value_charts(result)}
        case Check():
            charts = _of_check(result, range(len(result.targets)))
        case Improvement() if result.holdout:
            charts = _of_estimate(result.holdout, "learned policy")
        case Solution():
            whose = policy_label(result.policy_name or "the best policy")
            charts = {"states": state_charts(result.states, None, whose)}
    return {name: panels for name, panels in charts.items() if panels}


def _of_estimate(estimate: Estimate, name: str = "target policy") -> Charts:
    whose = policy_label(name) if estimate.target else "the logging policy"
    return {
        "values": value_charts(estimate, name),
        "states": state_charts(estimate.states, estimate.actions, whose),
    }


def _of_check(check: Check, places: Sequence[int]) -> Charts:
    lengths = check.lengths
    return {
        "weights": [weight_chart(check.targets[p]) for p in places if check.targets[p].concentration],
        "lengths": [lengths_chart(lengths)] if lengths else [],
    }


def figure(panels: Sequence[Chart], columns: int = 2) -> Chart:
    """One chart of several panels, each with its own scales and legend."""
    own: dict[str, Any] = dict.fromkeys(("color", "shape"), "independent")
    chart = alt.ConcatChart(concat=list(panels), columns=columns, config=CONFIG)
    return chart.resolve_scale(**own)


def _drawn(convert: Callable[..., Any], chart: Chart, **options: Any) -> Any:
    # Checking against the schema would take longer than drawing. The tests do that.
    return convert(chart.to_dict(validate=False), allowed_base_urls=[], **options)


def svg(chart: Chart) -> str:
    return _drawn(vl_convert.vegalite_to_svg, chart).replace(OPENING.replace("<", "&lt;"), "&lt;")


def save(chart: Chart, output: StrPath) -> None:
    check_output(output, [], (".png", ".svg"))
    if Path(output).suffix.lower() == ".svg":
        picture = svg(chart).encode()
    else:
        picture = _drawn(vl_convert.vegalite_to_png, chart, scale=2)
    with whole_file(output) as draft:
        draft.write_bytes(picture)


def plot(result: Result, output: StrPath | None, name: str | None) -> Chart:
    if not (charts := charts_of(result)):
        raise MclogError(f"this {type(result).__name__} has nothing to draw.")
    if name is not None:
        check_choice("chart", name, list(charts))
    # A state's two maps belong side by side, so those come on rows of their own.
    groups = (
        [charts[name]]
        if name
        else [[p for n in charts if n != "states" for p in charts[n]], charts.get("states", [])]
    )
    chart = (
        figure(groups[0])
        if len(groups) == 1
        else figure(
            [
                alt.concat(*g, columns=2).resolve_scale(color="independent", shape="independent")
                for g in groups
                if g
            ],
            1,
        )
    )
    if output is not None:
        save(chart, output)
    return chart
