"""What `compare` returns."""

from dataclasses import astuple, dataclass

import polars as pl

from mclog.results.estimate import LOGGING_POLICY as LOGGING_POLICY
from mclog.results.estimate import Evaluated, resolution_of, risk_grid, spelled, value_cells
from mclog.results.page import Block, Grid, figure
from mclog.results.values import PolicyValue, TargetValue, Value
from mclog.wording import counted

_DIFFERENCE = "difference", "difference_ci_low", "difference_ci_high"
_NUMBERS = dict.fromkeys(("value", "ci_low", "ci_high", *_DIFFERENCE, "ess", "mean_weight"), pl.Float64)
_RANKING = pl.Schema({"rank": pl.Int64, "name": pl.String, **_NUMBERS, "verdict": pl.String})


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
            row = vars(value) | {"rank": None if value.value is None else rank, "name": name}
            if isinstance(value, Candidate):
                row |= zip(_DIFFERENCE, astuple(value.difference), strict=True)
            rows.append([row.get(column) for column in _RANKING])
        return pl.DataFrame(rows, _RANKING, orient="row")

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

    def lead(self) -> str:
        """Of two targets, such as the arms of an A/B test, how far the best is ahead of the other."""
        first, *rest = self.targets
        if len(rest) != 1 or first.rank != 1 or not rest[0].shortfall or rest[0].shortfall.value is None:
            return ""
        gap = -rest[0].shortfall
        value, interval = value_cells(gap, resolution_of([self.behavior, gap]), "+")
        level = f"{100 * self.paired_level:g}% interval"
        base, lift = rest[0].value, ""
        # A percentage means something only of a value that is clearly above 0.
        if base and gap.value and (rest[0].ci_low or 0) > 0:
            lift = f", a lift of {figure(100 * gap.value / base, gap.width and 100 * gap.width / base)}%"
        return f" {first.name} minus {rest[0].name} is {value} ({level}: {interval}){lift}."

    def blocks(self) -> list[Block]:
        return [self.heading(), *self.answer(), *self.segment_blocks(), self.footing()]

    def answer(self) -> list[Block]:
        """The ranking, and the verdict."""
        resolution = resolution_of([self.behavior, *self.targets])
        rows = []
        for rank, (name, value) in enumerate(self.ranked(), 1):
            own = ["–" if value.value is None else str(rank), name, *value_cells(value, resolution)]
            paired = [""] * 4
            if isinstance(value, Candidate):
                gain = value_cells(value.difference, resolution, "+")
                paired = [*gain, figure(value.ess, 10), value.verdict]
            rows.append(own + paired)
        header = ["", "", "value", self.interval_name, "difference", "joint interval", "counts as", "verdict"]
        joint = (
            f"Differences are from the logging policy. Their intervals allow for "
            f"{counted(len(self.targets), 'comparison')}: all hold together at {100 * self.level:g}%. "
            '"Counts as" is how many episodes the log is worth for a target.'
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
        verdict = f"{self.conclusion()}{self.lead()}\n{joint}"
        return [Grid(header, rows, "><><><><"), verdict, *more, *risk_grid(self.ranked()), *self.decision()]
