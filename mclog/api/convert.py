"""`mclog.convert`."""

import os
import shlex
from collections.abc import Iterator
from typing import Unpack

from mclog.io.output import StrPath, check_output
from mclog.log.conversion import Copy
from mclog.log.intake import Census
from mclog.log.log import open_log
from mclog.options import Reading, checked_reading
from mclog.results.conversion import Conversion
from mclog.results.values import Note
from mclog.wording import counted, shown


def convert(log: object, output: StrPath, **reading: Unpack[Reading]) -> Conversion:
    """Write any log as Parquet: one row a decision, in episode order, under the default column names.

    Episodes keep their ids, and columns that play no role are copied. Unfinished episodes are written unless
    `unfinished="drop"`. Raises MclogError, and leaves `output` as it was, if the log is faulty.
    """
    choice = checked_reading(reading).get("unfinished")
    check_output(output, [], [".parquet"])
    with open_log(log, {**reading, "unfinished": choice or "keep"}) as opened:
        check_output(output, opened.paths, [".parquet"])
        copy = Copy(opened)
        census, episodes, steps = copy.write(output)
    # These say how to treat rows, and not where they are, so a file cannot carry them.
    again = [f"--{name.replace('_', '-')}" for name in ("density", "estimate_behavior") if reading.get(name)]
    again += ["--unfinished", "keep"] if choice == "keep" and census.unfinished else []
    return Conversion(
        log=opened.name,
        output=os.fspath(output),
        episodes=episodes,
        steps=steps,
        unfinished=census.unfinished,
        columns=copy.view.layout.columns_used(),
        kept=dict(copy.kept),
        command=shlex.join(["mclog", "estimate", os.fspath(output), *again]),
        notes=list(_notes(copy, census, reading)),
    )


def _notes(copy: Copy, census: Census, reading: Reading) -> Iterator[Note]:
    if census.unfinished:
        fate = "left out" if reading.get("unfinished") == "drop" else "written as they stand"
        share = f"{census.unfinished:,} of {census.episodes:,}"
        yield Note("unfinished_episodes", f"Unfinished episodes are {fate}: {share}.")
    if census.closing_rows:
        rows = counted(census.closing_rows, "row")
        yield Note("closing_rows", f"A last row that holds no decision is not written: {rows}.")
    if reading.get("estimate_behavior"):
        yield Note(
            "estimated_behavior",
            "Counted probabilities are not written, as they would pass for logged ones. "
            "Give --estimate-behavior to the command that reads the file.",
        )
    for name, cause in copy.left_out.items():
        yield Note("column_left_out", f"The column {shown(name)} is left out. {cause}")
