"""Which charts a result has, and drawing them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import altair as alt
import vl_convert

from mclog.charts.episodes import learning_chart, lengths_chart, returns_chart, settling_chart, weight_chart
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
from mclog.results.simulation import Simulation
from mclog.results.solution import Solution

Charts = dict[str, list[Chart]]


def charts_of(result: Result) -> Charts:
    """Panels under the names that `plot` takes."""
    charts: Charts = {}
    match result:
        case Report():
            estimate, places = result.estimate, result.detailed()
            name = result.check.targets[0].name if places else "the logging policy"
            targets: Sequence[int | None] = places or [None]
            charts = {
                "values": value_charts(result.evaluated, name),
                "settling": [settling_chart(result, target) for target in targets],
                "returns": [returns_chart(result, target) for target in targets],
                **_of_check(result.check, places),
                "states": state_charts(estimate.states, estimate.actions, policy_label(name)),
            }
        case Estimate():
            whose = "target policy" if result.target else "the logging policy"
            states = state_charts(result.states, result.actions, whose)
            charts = {"values": value_charts(result), "states": states}
        case Comparison():
            charts = {"values": value_charts(result)}
        case Check():
            charts = _of_check(result, range(len(result.targets)))
        case Improvement(holdout=Estimate() as held):
            states = state_charts(held.states, held.actions, "the learned policy", result.policy)
            charts = {"values": value_charts(held, "learned policy"), "states": states}
        case Solution():
            whose = policy_label(result.policy_name or "the best policy")
            best = result.policy_name is None
            charts = {"states": state_charts(result.states, None, whose, result.policy, is_greedy=best)}
        case Simulation() if result.curve is not None:
            states = state_charts(result.states, None, "the learned policy", result.policy, is_greedy=True)
            charts = {"learning": [learning_chart(result.curve, result.learn)], "states": states}
    return {name: panels for name, panels in charts.items() if panels}


def _of_check(check: Check, places: Sequence[int]) -> Charts:
    lengths = check.lengths
    return {
        "weights": [weight_chart(check.targets[p]) for p in places if check.targets[p].concentration],
        "lengths": [lengths_chart(lengths)] if lengths else [],
    }


def _side_by_side(panels: Sequence[Chart], columns: int) -> Chart:
    """One chart of several panels, each with its own scales and legend."""
    chart = alt.ConcatChart(concat=list(panels), columns=columns)
    return chart.resolve_scale(color="independent", shape="independent")


def _drawn(convert: Callable[..., Any], chart: Chart, **options: Any) -> Any:
    # Checking against the schema would take longer than drawing. The tests do that.
    return convert(chart.to_dict(validate=False) | {"config": CONFIG}, allowed_base_urls=[], **options)


def svg(chart: Chart) -> str:
    return _drawn(vl_convert.vegalite_to_svg, chart).replace(OPENING.replace("<", "&lt;"), "&lt;")


def plot(result: Result, output: StrPath | None, name: str | None) -> Chart:
    if not (charts := charts_of(result)):
        raise MclogError(f"this {type(result).__name__} has nothing to draw.")
    if name is not None:
        check_choice("chart", name, list(charts))
        charts = {name: charts[name]}
    # The maps of the same states, which share a subtitle, belong on one row.
    states, rest = charts.pop("states", []), [panel for panels in charts.values() for panel in panels]
    across = max(2, sum(panel.title["subtitle"] == states[0].title["subtitle"] for panel in states))
    rows = [_side_by_side(row, columns) for row, columns in ((rest, 2), (states, across)) if row]
    chart = _side_by_side(rows, 1).properties(config=CONFIG)
    if output is not None:
        check_output(output, [], (".png", ".svg"))
        is_svg = Path(output).suffix.lower() == ".svg"
        picture = svg(chart).encode() if is_svg else _drawn(vl_convert.vegalite_to_png, chart, scale=2)
        with whole_file(output) as draft:
            draft.write_bytes(picture)
    return chart
