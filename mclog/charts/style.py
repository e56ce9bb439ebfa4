"""The look that all charts share."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import altair as alt

from mclog.wording import printable, shown

Chart = Any

# Of a panel with its axes: two fit side by side on a page, and one stays legible on a phone.
WIDTH = 420
INK, MUTED, GRID = "#1c2430", "#5d6878", "#e6e9ee"
LOGGED, TARGET, SECOND = "#8a94a3", "#1f62b5", "#d9822b"
VERDICTS = {"better": "#1b7f4d", "worse": "#b8392f", "inconclusive": MUTED}
_FONT = "Liberation Sans, Arial, Helvetica, sans-serif"
_TEXT = {"labelFontSize": 12, "titleFontSize": 12, "labelColor": MUTED, "titleColor": MUTED}
CONFIG = {
    "font": _FONT,
    "aria": False,
    "padding": 6,
    "view": {"stroke": None},
    "axis": {
        **_TEXT,
        **{"titleFontWeight": "normal", "gridColor": GRID, "domainColor": GRID, "tickColor": GRID},
        "labelSeparation": 6,
    },
    "legend": {
        **_TEXT,
        **{"orient": "bottom", "titleFontWeight": "normal", "offset": 10, "labelLimit": 180},
        "columnPadding": 20,  # a browser that lacks the fonts above draws wider text
    },
    "title": {
        **{"anchor": "start", "fontSize": 14, "color": INK, "offset": 10, "limit": WIDTH - 12},
        **{"subtitleFontSize": 12, "subtitleColor": MUTED},
    },
    "text": {"fontSize": 12, "color": INK},
    "concat": {"spacing": 36},
}
# Altair writes a chart into a <script> unescaped. With this unseen space, no label can close that.
OPENING = "<\u200b"


def label(value: object, width: int = 48) -> str:
    return shown(value, width).replace("<", OPENING)


def policy_label(name: str, width: int = 40) -> str:
    """A long path keeps its end, which is what tells policies apart."""
    name = printable(name)
    return label(name if len(name) <= width else "…" + name[1 - width :], width)


def base(rows: Iterable[Mapping[str, Any]]) -> Chart:
    return alt.Chart({"values": [dict(row) for row in rows]})


def panel(layers: Iterable[Chart], title: str, subtitle: str, height: float = 190) -> Chart:
    """`height` is that of the plot alone."""
    heading = alt.Title(title, subtitle=subtitle or alt.Undefined)
    return alt.layer(*layers).properties(title=heading, width=WIDTH - 60, height=height)


def padded(values: Iterable[float | None], share: float = 0.08) -> tuple[float, float]:
    """A range around these numbers that is never empty."""
    known = [number for number in values if number is not None and math.isfinite(number)] or [0.0]
    low, high = min(known), max(known)
    margin = share * high - share * low if low < high else abs(low) / 10 or 1.0
    return low - margin, high + margin


def numbers(channel: Any, domain: tuple[float, float], title: str | None = None, **axis: Any) -> Any:
    """`alt.X` or `alt.Y` over exactly this domain. It reads the field `x` or `y`."""
    size = max(map(abs, domain))
    digits = 3 + min(12, int(math.log10(size / (domain[1] - domain[0] or size or 1) + 1)))
    usual: dict[str, Any] = {"tickCount": 5} | ({} if 1e-4 < size < 1e7 else {"format": f".{digits}~g"})
    scale = alt.Scale(domain=list(domain), nice=False, zero=False)
    return channel("x:Q" if channel is alt.X else "y:Q", scale=scale).axis(title=title, **usual | axis)


def colours(series: Mapping[str, str], symbol: str, field: str = "series", **legend: Any) -> alt.Color:
    """The colour of each name that the field takes, with a legend."""
    colour = alt.Color(f"{field}:N").scale(domain=list(series), range=list(series.values()))
    if len(series) == 1 and not legend:  # the title names it
        return colour.legend(None)
    return colour.legend(title=None, symbolType=symbol, symbolOpacity=1, **legend)


def named_axis(title: str, names: Sequence[str], **more: Any) -> alt.Axis:
    """An axis over 0, 1, … that shows these names, which need not differ."""
    lookup = f"{json.dumps(list(names), ensure_ascii=False)}[datum.value]"
    return alt.Axis(title=title, labelExpr=lookup, ticks=False, domain=False, labelPadding=5, **more)
