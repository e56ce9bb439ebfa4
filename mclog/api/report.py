"""`mclog.report`."""

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal, Unpack

from mclog.analyses.evaluation import Settings
from mclog.analyses.reporting import reporting
from mclog.io.files import without_query
from mclog.io.output import StrPath, check_output, whole_file
from mclog.log.log import open_log
from mclog.options import Reading
from mclog.policies.choice import choose_targets, named_columns
from mclog.results.page import charts_module
from mclog.results.report import Report

# A shell's pattern may stand for thousands of files.
_MOST_LOGS = 20


def report(
    log: object,
    *,
    target: object = None,
    output: StrPath | None = None,
    gamma: float = 1.0,
    level: float = 0.95,
    return_range: tuple[float, float] | None = None,
    missing_states: Literal["error", "behavior"] = "error",
    in_sample: bool = False,
    tables: bool | None = None,
    scheduler: object = None,
    **reading: Unpack[Reading],
) -> Report:
    """Estimate, compare and check in one pass, and write it all to `output` as one self-contained page.

    `target` is one policy or a list. Without `output` nothing is written, and `.plot()` draws the charts.
    """
    settings = Settings(gamma, level, return_range, missing_states, in_sample)
    document = None if output is None else charts_module("document")
    scoring = ("gamma", "level", "return_range", "missing_states", "in_sample")
    changed = {
        name: value for name in scoring if (value := getattr(settings, name)) != getattr(Settings, name)
    }
    command = _command(log, {"target": target, **changed, **reading, "output": output}, tables)
    columns = named_columns(reading)
    with open_log(log, reading, scheduler) as opened:
        choices = choose_targets(opened, target, columns)
        if output is not None:
            inputs = [*opened.paths, *(path for choice in choices for path in choice.paths)]
            check_output(output, inputs, (".html", ".htm"))
        result = reporting(opened, choices, settings, tables, command)
    if document is not None and output is not None:
        result = replace(result, output=os.fspath(output))
        page = document.page(result)
        with whole_file(output) as draft:
            draft.write_text(page, "utf-8", "backslashreplace")
    return result


def _command(log: object, options: Mapping[str, object], tables: bool | None) -> str:
    """The command that makes the same page. What no command line can give is named by its type."""
    logs = list(log) if isinstance(log, list | tuple) else [log]
    words = ["mclog report", *map(_word, logs[:_MOST_LOGS]), *(["…"] if len(logs) > _MOST_LOGS else [])]
    for name, value in options.items():
        words += _option(name, value)
    return " ".join(words + ([] if tables is None else ["--tables" if tables else "--no-tables"]))


def _option(name: str, value: object) -> Iterator[str]:
    flag = f"--{name.replace('_', '-')}"
    if name == "bins" and isinstance(value, Mapping):
        value = [f"{column}={_joined(cuts)}" for column, cuts in value.items()]
    elif name in ("state", "episode") and value is not None:
        value = _joined(value)
    if value is True:
        yield flag
    elif name == "return_range" and isinstance(value, tuple):
        yield f"{flag} {value[0]} {value[1]}"
    elif value is not None and value is not False:
        yield from (f"{flag} {_word(v)}" for v in (value if isinstance(value, list | tuple) else [value]))


def _joined(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _word(value: object) -> str:
    if isinstance(value, str | os.PathLike | int | float):
        return shlex.quote(without_query(os.fspath(value) if isinstance(value, os.PathLike) else str(value)))
    return f"<{type(value).__name__}>"
