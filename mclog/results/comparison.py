"""What `compare` returns."""

from dataclasses import dataclass

import polars as pl

from mclog.results.estimate import Evaluated, resolution_of, risk_grid, spelled, value_cells
from mclog.results.page import Block, Grid, figure
from mclog.results.values import PolicyValue, TargetValue, Value
from mclog.wording import counted

LOGGING_POLICY = "logging policy"


@dataclass(frozen=True)
class Candidate(TargetValue):
    """`shortfall` is its value minus the leader's, and None for the leader itself. `rank` counts from 1.

    A target with no value has no rank.
    """

    name: str
    rank: int | None
    shortfall: Value | None


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Evaluated):
    """`targets` are ranked, best first. Paired intervals have `paired_level`, so that all hold at `level`."""

    targets: list[Candidate]
    behavior_rank: int
    paired_level: float
    winner: str | None  # a target's name, or "logging policy"

    def ranked(self) -> list[tuple[str, PolicyValue]]:
        """Every policy's name and value, the logging policy's among them."""
        policies: list[tuple[str, PolicyValue]] = [(target.name, target) for target in self.targets]
        policies.insert(self.behavior_rank - 1, (LOGGING_POLICY, self.behavior))
        return policies

    @property
    def ranking(self) -> pl.DataFrame:
        """A row for each policy, best first."""
        rows = []
        for rank, (name, value) in enumerate(self.ranked(), 1):
            row = [None if value.value is None else rank, name, value.value, value.ci_low, value.ci_high]
            if isinstance(value, Candidate):
                paired = value.difference
                row += [
                    paired.value,
                    paired.ci_low,
                    paired.ci_high,
                    value.ess,
                    value.mean_weight,
                    value.verdict,
                ]
            rows.append(row + [None] * (11 - len(row)))
        numbers = "value ci_low ci_high difference difference_ci_low difference_ci_high ess mean_weight"
        schema = {"rank": pl.Int64, "name": pl.String, **dict.fromkeys(numbers.split(), pl.Float64)}
        return pl.DataFrame(rows, pl.Schema({**schema, "verdict": pl.String}), orient="row")

    def conclusion(self) -> str:
        if self.winner == LOGGING_POLICY:
            return "The logging policy wins: every target is worse."
        if self.winner is not None:
            others = " and than every other target" if len(self.targets) > 1 else ""
            return f"{self.winner} wins: it is better than the logging policy{others}."
        better = [target.name for target in self.targets if target.verdict == "better"]
        if not better:
            return "The log supports no winner: no target is shown to be better than the logging policy."
        return f"The log supports no single winner. Better than the logging policy: {', '.join(better)}."

    def blocks(self) -> list[Block]:
        return [self.heading(), *self.answer(), *self.segment_blocks(), self.footing()]

    def answer(self) -> list[Block]:
        """The ranking, and the verdict."""
        resolution = resolution_of([self.behavior, *self.targets])
        rows = []
        for rank, (name, value) in enumerate(self.ranked(), 1):
            rows.append(["–" if value.value is None else str(rank), name, *value_cells(value, resolution)])
            if isinstance(value, Candidate):
                rows[-1] += [
                    *value_cells(value.difference, resolution, "+"),
                    figure(value.ess, 10),
                    value.verdict,
                ]
            else:
                rows[-1] += [""] * 4
        header = ["", "", "value", self.interval_name, "difference", "joint interval", "ess", "verdict"]
        joint = (
            f"Differences are from the logging policy. Their intervals allow for "
            f"{counted(len(self.targets), 'comparison')}: all hold together at {100 * self.level:g}%."
        )
        first, more = self.targets[0], []
        if first.estimator != "weighted":
            joint += f" The estimator is {spelled(first.estimator)}."
        if needed := [f"{t.episodes_needed:,} for {t.name}" for t in self.targets if t.episodes_needed]:
            joint += f"\nEpisodes needed to show the difference asked for: {', '.join(needed)}."
        if first.estimates.keys() - {"ordinary", "weighted", "per_decision", "per_decision_baseline"}:
            cells = [
                [spelled(name), *(figure(target.estimates[name], resolution) for target in self.targets)]
                for name in first.estimates
            ]
            names = [target.name for target in self.targets]
            more = [Grid(["estimator", *names], cells, "<" + ">" * len(names))]
        verdict = f"{self.conclusion()}\n{joint}"
        return [Grid(header, rows, "><><><><"), verdict, *more, *risk_grid(self.ranked()), *self.decision()]
