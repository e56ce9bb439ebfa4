"""What `report` returns."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from mclog.results.check import Check
from mclog.results.comparison import Comparison
from mclog.results.estimate import Estimate, resolution_of, spelled, value_cells, verdict_sentence
from mclog.results.page import Block, Grid, Result, figure, plain
from mclog.results.values import Note
from mclog.wording import shown


@dataclass(frozen=True)
class Provenance:
    """What made a page. `files` are the log's, with the rows of each."""

    command: str
    version: str
    files: list[tuple[str, int]]


@dataclass(frozen=True, repr=False, eq=False)
class Report(Result):
    """`estimate` is of the first target, and `comparison` is there when there are several.

    `settling` has each policy's estimates from ever more of the log, and `returns` its share of each range
    of returns. In both, `target` is a place in `check.targets`, or null for the logging policy.
    """

    estimate: Estimate
    comparison: Comparison | None
    check: Check
    provenance: Provenance
    output: str | None
    settling: pl.DataFrame
    returns: pl.DataFrame
    # For each of `check.targets`, the episodes whose absence would change its value most.
    influential: list[pl.DataFrame]

    @property
    def passed(self) -> bool | None:
        return self.evaluated.passed

    def influence_blocks(self, place: int) -> list[Block]:
        rows = [
            [shown(episode, 40), figure(total), figure(weight), figure(change, sign="+")]
            for episode, total, weight, change in self.influential[place].rows()
        ]
        if len(rows) > 1 and len({tuple(row[1:]) for row in rows}) == 1:
            _, total, weight, change = rows[0]
            return [
                f"The {len(rows)} episodes that move the weighted estimate most are alike. Each has return "
                f"{total} and weight {weight}, and the change without it is {change}."
            ]
        grid = Grid(["episode", "return", "weight", "change without it"], rows, "<>>>")
        return ["The episodes that move the weighted estimate most:", grid] if rows else []

    @property
    def evaluated(self) -> Estimate | Comparison:
        return self.comparison or self.estimate

    @property
    def verdict(self) -> str:
        """The answer, in a sentence."""
        if not self.check.trusted and self.estimate.target:
            return "There is no verdict: the logged probabilities cannot be trusted."
        if self.passed is False:
            return "No target meets the requirements." if self.comparison else "The requirements are not met."
        if self.comparison:
            return self.comparison.conclusion()
        if self.estimate.target is None:
            doubt = "" if self.check.trusted else ", but its logged probabilities cannot be trusted"
            worth = figure(self.estimate.behavior.value, self.estimate.resolution())
            return f"The logging policy is worth {worth} per episode{doubt}."
        return verdict_sentence(self.estimate.target)

    def grounds(self) -> str:
        """The figures behind the verdict."""
        estimate, target = self.estimate, self.estimate.target
        if not self.check.trusted:
            return " ".join(problem.message for problem in self.check.problems[:1])
        if self.comparison:
            name, best = self.comparison.ranked()[0]
            resolution = resolution_of([best, estimate.behavior])
            highest = f"The highest estimate is {figure(best.value, resolution)} per episode ({name})"
            if best is not self.comparison.behavior:
                highest += f", against {figure(estimate.behavior.value, resolution)} for the logging policy"
            return f"{highest}.{self.comparison.lead()}"
        resolution = estimate.resolution()
        logged, interval = value_cells(estimate.behavior, resolution)
        if target is None:
            return f"Its {estimate.interval_name} is {interval}. To weigh another policy, use --target."
        name = self.check.targets[0].name
        if target.value is None:
            if not target.ess:
                return f"Every scored episode has an action that {name} would not take."
            return f"The log holds too little of what {name} would do."
        gain, interval = value_cells(target.difference, resolution, "+")
        return (
            f"{name} earns about {figure(target.value, resolution)} per episode, against {logged} for the "
            f"logging policy. The difference is {gain} ({estimate.interval_name}: {interval})."
        )

    def other_estimator(self) -> str | None:
        """The headline estimator, unless it is weighted IS, on which the charts of episodes rest."""
        target = self.estimate.target
        return spelled(target.estimator) if target and target.estimator != "weighted" else None

    def headline(self, place: int) -> float | None:
        """The value of one of `check.targets`."""
        name = self.check.targets[place].name
        return dict(self.comparison.ranked() if self.comparison else self.estimate.policies(name))[name].value

    def cautions(self) -> list[Note]:
        """The notes that bear on the verdict, and have no section of their own."""
        elsewhere = ("unlogged_actions", "tables_skipped", "unit_tables", "impossible_probabilities")
        notes = dict.fromkeys([*self.evaluated.notes, *self.check.notes])
        if not self.check.trusted:  # advice on weights and intervals would mislead
            return [note for note in notes if note.code in ("held_out", "in_sample", "unfinished_episodes")]
        return [note for note in notes if note.code not in elsewhere]

    def unanswered(self) -> bool:
        """Whether the log lacks a target's weight so badly that more of the same would not help."""
        values = self.comparison.targets if self.comparison else filter(None, [self.estimate.target])
        return any(target.value is None for target in values)

    def detailed(self) -> list[int]:
        """The places in `check.targets` of those that get charts of their own: the best few."""
        names = [target.name for target in self.check.targets]
        ranked = [target.name for target in self.comparison.targets] if self.comparison else names
        return [names.index(name) for name in ranked[:4]]

    def to_dict(self) -> dict[str, Any]:
        own = {"check": self.check, "provenance": self.provenance, "output": self.output}
        return self.evaluated.to_dict() | {"verdict": self.verdict} | plain(own)

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [self.estimate.heading(), *self.evaluated.answer()]
        if not self.check.trusted:
            blocks[2:] = [self.verdict, *(problem.message for problem in self.check.problems)]
        written = [f"The report is in {self.output}."] if self.output else []
        return [*blocks, *self.evaluated.segment_blocks(), self.evaluated.footing(), *written]
