"""Faults in a log's rows, as data: `estimate` stops at the first, and `check` lists them all."""

from dataclasses import dataclass, replace
from typing import Self

from mclog.wording import counted


@dataclass(frozen=True)
class Problem:
    code: str
    rule: str  # what should hold: "reward must be finite"
    count: int  # of rows that break it
    row: int  # the first of them, counted through the whole log
    file: str
    first: str  # that row's place and value
    way_out: str = ""

    @property
    def message(self) -> str:
        breaks = "breaks" if self.count == 1 else "break"
        text = f"{self.rule}, but {counted(self.count, 'row')} {breaks} that (first: {self.first})."
        return f"{self.file}: {text} {self.way_out}".rstrip()


class Problems:
    def __init__(self) -> None:
        self.found: dict[tuple[str, str], Problem] = {}

    def add(self, problem: Problem) -> None:
        key = problem.code, problem.rule
        if earlier := self.found.get(key):
            problem = replace(min(earlier, problem, key=lambda p: p.row), count=earlier.count + problem.count)
        self.found[key] = problem

    def merge(self, other: Self) -> None:
        for problem in other.found.values():
            self.add(problem)

    def listed(self) -> list[Problem]:
        """In the log's order, but first the faults that others follow from."""
        causes = ("ambiguous_role", "missing_value", "repeated_step", "reused_ids")
        rank = {code: place for place, code in enumerate(causes)}
        return sorted(self.found.values(), key=lambda p: (rank.get(p.code, len(rank)), p.row))
