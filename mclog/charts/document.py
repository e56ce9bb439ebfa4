"""A report as one page, with no script and nothing to fetch. Its words are in report.html.jinja."""

import re
from dataclasses import replace
from itertools import count

import jinja2
from markupsafe import Markup

from mclog.charts import style
from mclog.charts.plotting import charts_of, svg
from mclog.charts.style import INK, OPENING, TARGET, VERDICTS, Chart
from mclog.results.estimate import LOGGING_POLICY
from mclog.results.page import Grid, roles_line
from mclog.results.report import Report
from mclog.wording import counted, printable

MOST_FILES = 10


def page(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mclog.charts", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(_clipped(str(value), 2000)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["table"] = _table
    numbers, files = count(), report.provenance.files
    rows = [[name, f"{size:,}"] for name, size in files[:MOST_FILES]]
    if rest := files[MOST_FILES:]:
        rows.append([f"and {counted(len(rest), 'more file')}", f"{sum(size for _, size in rest):,}"])
    return templates.get_template("report.html.jinja").render(
        report=report,
        style=style,
        colour=_colour(report),
        charts={name: [_drawn(c, next(numbers)) for c in some] for name, some in charts_of(report).items()},
        targets=[report.check.targets[place] for place in report.detailed()],
        inputs=Grid(["input", "rows"], rows, "<>"),
        roles=roles_line(report.evaluated.columns),
    )


def _clipped(text: str, most: int) -> str:
    """Names in a log may be of any length, and a page may not."""
    return text if len(text) <= most else text[: most - 1] + "…"


def _table(grid: Grid) -> Markup:
    return Markup(replace(grid, rows=[[_clipped(cell, 200) for cell in row] for row in grid.rows]).html())


def _drawn(chart: Chart, number: int) -> Markup:
    # Each picture numbers its own gradients and clips, but a page has one set of ids.
    picture = re.sub(r'( id="|"url\(#)(?=gradient|clip)', rf"\1chart{number}-", svg(chart))
    about = chart.title.to_dict()
    name = ". ".join(about[key] for key in ("text", "subtitle") if key in about).replace(OPENING, "<")
    return Markup('<figure role="img" aria-label="{}">{}</figure>').format(name, Markup(picture))


def _colour(report: Report) -> str:
    """INK where the question is open."""
    if not report.check.trusted or report.passed is False:
        return VERDICTS["worse"]
    if report.comparison:
        winner = report.comparison.winner
        return INK if winner is None else VERDICTS["worse" if winner == LOGGING_POLICY else "better"]
    if report.estimate.target is None:
        return TARGET
    return (VERDICTS | {"inconclusive": INK})[report.estimate.target.verdict]
