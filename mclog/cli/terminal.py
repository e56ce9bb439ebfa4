"""Printing results and progress."""

import json
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import click

from mclog import progress
from mclog.results.page import Result

if TYPE_CHECKING:
    from rich.progress import Progress

# Work that ends sooner than this shows no bar.
PATIENCE_SECONDS = 1.0
# For a terminal whose encoding lacks the signs that results use.
ASCII = str.maketrans({"γ": "gamma", "ε": "epsilon", "…": "..", "–": "-", "−": "-", "×": "x", "→": "->"})


def say(text: str, *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(ASCII)
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), err=error)


def show(result: Result, as_json: bool) -> None:
    if as_json:
        say(json.dumps(result.to_dict(), allow_nan=False, indent=2))
    else:
        say(result.text(min(120, shutil.get_terminal_size((110, 24)).columns)))


@contextmanager
def progress_bar() -> Iterator[None]:
    """Draw the library's progress on stderr, if that is a terminal, until the block ends."""
    started = time.monotonic()
    bar: Progress | None = None

    def listen(activity: str, done: int, total: int | None) -> None:
        nonlocal bar
        if time.monotonic() - started < PATIENCE_SECONDS:
            return
        if bar is None:
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            bar.add_task(activity)
        bar.update(bar.task_ids[0], description=activity, completed=done, total=total)

    with ExitStack() as stack:
        stack.callback(
            progress.listener.reset, progress.listener.set(listen if sys.stderr.isatty() else None)
        )
        yield
