"""What `report` returns."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from mclog.results.check import Check
from mclog.results.comparison import Comparison
from mclog.results.estimate import Estimate, resolution_of, verdict_sentence
from mclog.results.page import Block, Grid, Result, figure, span
from mclog.results.plain import NOT_IN_JSON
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
    settling: pl.DataFrame = field(metadata=NOT_IN_JSON)
    returns: pl.DataFrame = field(metadata=NOT_IN_JSON)
    # For each of `check.targets`, the episodes whose absence would change its value most.
    influential: list[pl.DataFrame] = field(metadata=NOT_IN_JSON)

    @property
    def passed(self) -> bool | None:
        return self.evaluated.passed

    def influence_blocks(self, place: int) -> list[Block]:
        rows = [
            [shown(episode, 40), figure(total), figure(weight), figure(change, sign="+")]
            for episode, total, weight, change in self.influential[place].rows()
        ]
        grid = Grid(["episode", "return", "weight", "change without it"], rows, "<>>>")
        return ["The episodes that move the value most:", grid] if rows else []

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
            value = self.estimate.behavior
            doubt = "" if self.check.trusted else ", but its logged probabilities cannot be trusted"
            worth = figure(value.value, resolution_of([value]))
            return f"The logging policy is worth {worth} an episode{doubt}."
        return verdict_sentence(self.estimate.target).split(". ")[0].removesuffix(".") + "."

    def grounds(self) -> str:
        """The figures behind the verdict."""
        estimate, target = self.estimate, self.estimate.target
        if not self.check.trusted:
            return " ".join(problem.message for problem in self.check.problems[:1])
        if self.comparison:
            name, best = self.comparison.ranked()[0]
            resolution = resolution_of([best, estimate.behavior])
            against = (
                ""
                if best is self.comparison.behavior
                else f", against {figure(estimate.behavior.value, resolution)} for the logging policy"
            )
            return f"The highest estimate is {figure(best.value, resolution)} an episode ({name}){against}."
        if target is None:
            value = estimate.behavior
            interval = span(value.ci_low, value.ci_high, resolution_of([value]))
            return f"Its {estimate.interval_name} is {interval}. To weigh another policy, use --target."
        name, gain = self.check.targets[0].name, target.difference
        if target.value is None:
            return f"The log holds {'too little' if target.ess else 'nothing'} of what {name} would do."
        resolution = resolution_of([estimate.behavior, target, gain])
        return (
            f"{name} earns about {figure(target.value, resolution)} an episode, against "
            f"{figure(estimate.behavior.value, resolution)} for the logging policy. The difference is "
            f"{figure(gain.value, resolution, '+')} ({estimate.interval_name}: "
            f"{span(gain.ci_low, gain.ci_high, resolution)})."
        )

    def cautions(self) -> list[Note]:
        """The notes that bear on the verdict, and have no section of their own."""
        elsewhere = ("unlogged_actions", "tables_skipped", "impossible_probabilities")
        notes = dict.fromkeys([*self.evaluated.notes, *self.check.notes])
        if not self.check.trusted:  # advice on weights and intervals would mislead
            return [note for note in notes if note.code in ("held_out", "in_sample", "unfinished_episodes")]
        return [note for note in notes if note.code not in elsewhere]

    def detailed(self) -> list[int]:
        """The places in `check.targets` of those that get charts of their own: the best few."""
        names = [target.name for target in self.check.targets]
        ranked = [target.name for target in self.comparison.targets] if self.comparison else names
        return [names.index(name) for name in ranked[:4]]

    def to_dict(self) -> dict[str, Any]:
        own = {
            key: value for key, value in super().to_dict().items() if key not in ("estimate", "comparison")
        }
        return self.evaluated.to_dict() | {"verdict": self.verdict} | own

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [self.estimate.heading(), *self.evaluated.answer()]
        if not self.check.trusted:
            blocks[2:] = [self.verdict, *(problem.message for problem in self.check.problems)]
        written = [f"The report is in {self.output}."] if self.output else []
        return [*blocks, *self.evaluated.segment_blocks(), self.evaluated.footing(), *written]
