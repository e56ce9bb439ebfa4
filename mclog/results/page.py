"""What a result says, apart from where it is shown: a terminal, a notebook or JSON."""

import html
import math
import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from importlib import import_module
from typing import Any

from mclog.errors import import_extra
from mclog.results.values import Note
from mclog.wording import counted, printable

# Field metadata for what `to_dict` leaves out: tables, and what serves only the display.
NOT_IN_JSON = {"json": False}


@dataclass(frozen=True)
class Grid:
    """A small table of text. `align` has one `<` or `>` for each column."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str

    def lines(self, width: int) -> list[str]:
        """Aligned lines. A table wider than `width` folds its last columns, and never cuts a cell short."""
        from rich.cells import cell_len

        cells = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        lines = []
        for row in cells:
            line = ""
            for cell, size, side in zip(row, widths, self.align, strict=True):
                padding = " " * (size - cell_len(cell))
                if line and cell_len(line) + size > width:
                    lines.append(line)
                    line = "    "
                line += (cell + padding if side == "<" else padding + cell) + "  "
            lines.append(line)
        return [line.rstrip() for line in lines if line.strip()]

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            sides = ("left" if side == "<" else "right" for side in self.align)
            return "".join(
                f'<{tag} style="text-align:{side}">{html.escape(printable(cell))}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )

        body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in self.rows)
        return f"<table><thead><tr>{row('th', self.header)}</tr></thead><tbody>{body}</tbody></table>"


Block = str | Grid


class Result:
    """A result says what it has to say once, in `blocks`; every display is drawn from that."""

    def blocks(self) -> list[Block]:
        """Paragraphs and tables, the answer first."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return plain(self)

    def plot(self, output: str | os.PathLike[str] | None = None, *, chart: str | None = None) -> Any:
        """The result's charts, or the one named, as an Altair chart. `output` is a .png or .svg to write."""
        return charts_module("plotting").plot(self, output, chart)

    def text(self, width: int = 100) -> str:
        return "\n\n".join("\n".join(_lines(block, width)) for block in self.blocks())

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return "".join(map(_html, self.blocks()))


def charts_module(name: str) -> Any:
    """A module of the charts layer, which lies above this one and needs an extra."""
    for package in ("altair", "vl_convert"):
        import_extra(package, "report")
    return import_module(f"mclog.charts.{name}")


def plain(value: Any) -> Any:
    """Nested dicts, lists and scalars. A number beyond the range of a float is None."""
    if is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in fields(value) if f.metadata.get("json", True)}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, int | str) else str(value)


def _lines(block: Block, width: int) -> list[str]:
    if isinstance(block, Grid):
        return block.lines(width)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return [line for paragraph in block.split("\n") for line in wrapper.wrap(printable(paragraph))]


def _html(block: Block) -> str:
    if isinstance(block, Grid):
        return block.html()
    return "".join(f"<p>{html.escape(printable(paragraph))}</p>" for paragraph in block.split("\n"))


def figure(value: float | None, resolution: float | None = None, sign: str = "") -> str:
    """A number with the digits that tell apart values `resolution` apart: by default, four significant."""
    if value is None or not math.isfinite(value):
        return "–"
    step = resolution / 10 if resolution and math.isfinite(resolution) else abs(value) / 1000 or 1.0
    decimals = max(0, -math.floor(math.log10(step)))
    if decimals > 10 or abs(value) >= 1e15:
        return f"{value:{sign}.4g}"
    return f"{value:{sign or 'z'},.{decimals}f}"  # z: no -0


def span(low: float | None, high: float | None, resolution: float | None = None) -> str:
    """An interval, either end of which may be open. An end keeps its sign, on which a verdict may turn."""
    if low is None and high is None:
        return "unknown"
    return " … ".join("open" if end is None else figure(end, resolution, "-") for end in (low, high))


def extent(episodes: int, steps: int) -> str:
    return f"{counted(episodes, 'episode')}, {counted(steps, 'step')}"


def roles_line(columns: Mapping[str, str]) -> str:
    roles = (name if name == role else f"{role} = {name}" for role, name in columns.items())
    return f"Columns: {', '.join(roles)}"


def footing(notes: Sequence[Note], columns: Mapping[str, str]) -> str:
    """The last paragraph of a result."""
    lines = [f"Note: {note.message}" for note in notes]
    return "\n".join([*lines, roles_line(columns)] if columns else lines)
