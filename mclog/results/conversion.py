"""The result of `convert`."""

from dataclasses import dataclass

from mclog.results.page import Block, Result, extent, roles_line
from mclog.results.values import Note
from mclog.wording import listed


@dataclass(frozen=True, repr=False, eq=False)
class Conversion(Result):
    """What was written.

    `columns` says which column of the log took which role, and `kept` what each other one is now called.
    `unfinished` counts those of the log, written or not. `command` reads the output as the log was read.
    """

    log: str
    output: str
    episodes: int
    steps: int
    unfinished: int
    columns: dict[str, str]
    kept: dict[str, str]
    command: str
    notes: list[Note]

    def blocks(self) -> list[Block]:
        lines = [f"{roles_line(self.columns)}."]
        if self.kept:
            kept = (name if name == new else f"{name} as {new}" for name, new in self.kept.items())
            lines.append(f"Also kept: {listed(kept)}.")
        return [
            f"{self.output}: {extent(self.episodes, self.steps)}, from {self.log}",
            "\n".join(lines),
            *(note.message for note in self.notes),
            f"Next: {self.command}",
        ]
