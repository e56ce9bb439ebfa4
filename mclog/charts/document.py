"""A report as one page, with no script and nothing to fetch."""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import count

from mclog.charts.plotting import charts_of, figure, svg
from mclog.charts.style import GRID, INK, MUTED, OPENING, SECOND, TARGET, VERDICTS, WIDTH, Chart
from mclog.results.comparison import LOGGING_POLICY
from mclog.results.estimate import roles_line
from mclog.results.page import Block, Grid, block_html
from mclog.results.report import Report
from mclog.wording import counted, printable

MOST_FILES, MOST_NOTES, MOST_ROWS = 10, 12, 10
# Names in a log may be of any length, and a page may not.
_MOST_CHARACTERS = 2000
_MORE_DATA = (
    "To settle the question, log more: an interval half as wide takes about four times the episodes. "
    "The closer the logging policy is to a target, the more each episode counts for it."
)
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = f"""
body {{ margin: 0 auto; max-width: {2 * WIDTH + 60}px; padding: 24px 16px 48px; color: {INK};
  background: white; font: 16px/1.5 "Liberation Sans", Arial, Helvetica, sans-serif;
  overflow-wrap: anywhere }}
header {{ border-left: 6px solid var(--verdict); padding: 2px 0 2px 18px; margin-bottom: 24px }}
h1 {{ font-size: clamp(22px, 4vw, 30px); line-height: 1.2; margin: 0 0 8px; color: var(--verdict) }}
h2 {{ font-size: 20px; margin: 36px 0 4px; padding-top: 20px; border-top: 1px solid {GRID} }}
p {{ margin: 8px 0 }}
.aside {{ color: {MUTED}; font-size: 14px }}
.cautions {{ background: #fdf6ec; border-radius: 6px; padding: 10px 16px 10px 32px; margin: 0 0 24px;
  font-size: 15px }}
.cautions ::marker {{ color: {SECOND} }}
.panels {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(min(360px, 100%), 1fr));
  gap: 20px 40px; margin: 16px 0; align-items: start }}
.panels > * {{ min-width: 0; margin: 0 }}
svg {{ display: block; max-width: 100%; height: auto }}
.table {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-size: 14px; margin: 8px 0; font-variant-numeric: tabular-nums }}
th {{ color: {MUTED}; font-weight: normal }}
th, td {{ padding: 3px 16px 3px 0; border-bottom: 1px solid {GRID}; overflow-wrap: normal }}
.figures td {{ white-space: nowrap }}
pre {{ background: #f4f6f8; border-radius: 6px; padding: 12px; white-space: pre-wrap; font-size: 13px }}
@media print {{ figure, table {{ break-inside: avoid }} h2 {{ break-after: avoid }} }}
"""


def _text(text: str) -> str:
    return html.escape(printable(_clipped(text)))


def _clipped(text: str, most: int = _MOST_CHARACTERS) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _blocks(blocks: Iterable[Block], style: str = "") -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Grid):
            grid = Grid(
                block.header, [[_clipped(cell, 200) for cell in row] for row in block.rows], block.align
            )
            parts.append(f'<div class="table {style}" tabindex="0">{grid.html()}</div>')
        else:
            parts.append(block_html(_clipped(block)))
    return "".join(parts)


def _aside(text: str) -> str:
    return f'<p class="aside">{_text(text)}</p>'


def _panels(parts: Iterable[str]) -> str:
    return f'<div class="panels">{"".join(parts)}</div>'


def _list(messages: list[str], style: str = "") -> str:
    more = [f"… and {len(messages) - MOST_NOTES:,} more."] if len(messages) > MOST_NOTES else []
    items = "".join(f"<li>{_text(message)}</li>" for message in messages[:MOST_NOTES] + more)
    return f'<ul class="{style}">{items}</ul>' if items else ""


def _inline(chart: Chart, number: int) -> str:
    # Each picture numbers its own gradients and clips, but a page has one set of ids.
    picture = re.sub(r'( id="|"url\(#)(?=gradient|clip)', rf"\1chart{number}-", svg(figure([chart])))
    about = chart.title.to_dict()
    name = ". ".join(about[key] for key in ("text", "subtitle") if key in about).replace(OPENING, "<")
    return f'<figure role="img" aria-label="{_text(name)}">{picture}</figure>'


def _colour(report: Report) -> str:
    """INK where the question is open."""
    if not report.check.trusted:
        return VERDICTS["worse"]
    if report.comparison:
        winner = report.comparison.winner
        return INK if winner is None else VERDICTS["worse" if winner == LOGGING_POLICY else "better"]
    if report.estimate.target is None:
        return TARGET
    return (VERDICTS | {"inconclusive": INK})[report.estimate.target.verdict]


def _sections(report: Report) -> Iterator[str]:
    numbers, check, evaluated = count(), report.check, report.evaluated
    charts = {
        name: [_inline(chart, next(numbers)) for chart in panels]
        for name, panels in charts_of(report).items()
    }
    targets = [check.targets[place] for place in report.detailed()]

    yield f"<header><h1>{_text(report.verdict)}</h1><p>{_text(report.grounds())}</p>"
    yield f"{_aside(evaluated.heading())}</header>"
    yield _list([note.message for note in report.cautions()], "cautions")
    yield _panels(charts["values"])
    yield _blocks((block for block in evaluated.answer() if isinstance(block, Grid)), "figures")

    yield "<h2>What the estimates rest on</h2>"
    yield _aside(
        "Curves that have levelled off and agree are a good sign. A late jump is one heavy episode, and a "
        "lasting gap between ordinary and weighted is weight that the log has not seen."
        if targets
        else "A curve that leaves its earlier intervals suggests that something changed during the log."
    )
    if len(targets) < len(check.targets):
        yield _aside(f"Shown for the {len(targets)} highest of {counted(len(check.targets), 'target')}.")
    pairs = zip(charts["settling"], charts["returns"], strict=True)
    yield _panels(chart for pair in pairs for chart in pair)

    if targets:
        yield "<h2>Which episodes carry the answer?</h2>"
        curves = iter(charts.get("weights", []))
        for target in targets:
            sentence, *table = target.weight_blocks(MOST_ROWS)
            yield _blocks([sentence]) + (_panels([next(curves), _blocks(table)]) if table else "")

    if "states" in charts:
        yield f"<h2>Value by {'action' if report.estimate.states is None else 'state'}</h2>"
        yield _aside(
            "The greedy action has the highest estimate in its state. Where visits are few, it is largely "
            "chance. A blank has no evidence."
            if report.estimate.states is not None
            else f"The lines are {evaluated.interval_name}s. An arrow marks one that runs further."
        )
        yield _panels(charts["states"])

    if targets:
        yield "<h2>What to log next</h2>"
        yield "".join(_blocks(target.coverage_blocks(MOST_ROWS)) for target in targets)
        if not check.trusted:
            yield _blocks(["Before all else, log the probability with which each action is drawn."])
        elif _colour(report) == INK:
            yield _blocks([_MORE_DATA])

    yield "<h2>Checks of the log</h2>"
    skipped = [note.message for note in report.estimate.notes if note.code == "tables_skipped"]
    findings = _blocks([check.conclusion()]) + _list(
        [p.message for p in check.problems] + check.facts() + skipped
    )
    varied = check.lengths is not None and check.lengths.shortest < check.lengths.longest
    yield _panels([f"<div>{findings}</div>", *charts["lengths"]]) if varied else findings

    made, files = report.provenance, report.provenance.files
    yield f"<h2>How this page was made</h2><pre>{_text(made.command)}</pre>"
    rows = [[name, f"{size:,}"] for name, size in files[:MOST_FILES]]
    if rest := files[MOST_FILES:]:
        rows.append([f"and {counted(len(rest), 'more file')}", f"{sum(size for _, size in rest):,}"])
    yield _blocks([Grid(["input", "rows"], rows, "<>")])
    yield _aside(f"mclog {made.version}. {roles_line(evaluated.columns)}.")


def page(report: Report) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">'
        f"<title>mclog report: {_text(report.estimate.log)}</title><style>{_STYLE}</style></head>\n"
        f'<body style="--verdict: {_colour(report)}">\n' + "\n".join(_sections(report)) + "\n</body></html>\n"
    )
