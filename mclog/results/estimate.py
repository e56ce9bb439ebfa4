"""What `estimate` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from mclog.results.page import Block, Grid, Result, figure, span
from mclog.results.plain import NOT_IN_JSON, plain
from mclog.results.values import Note, Outcome, PolicyValue, RewardValues, TargetValue, Value
from mclog.wording import counted, shown

STATES_SHOWN, SEGMENTS_SHOWN = 6, 20
ESTIMATOR_NAMES = {
    "weighted": "weighted IS",
    "per_decision": "per-decision",
    "weighted_per_decision": "weighted per-decision",
    "per_decision_baseline": "per-decision with a baseline",
}


@dataclass(frozen=True, repr=False, eq=False)
class Evaluated(Result):
    """What every evaluation reports. `episodes` and `steps` count what was scored."""

    episodes: int
    steps: int
    gamma: float
    level: float
    interval: str  # default, sequential, bound or bootstrap
    behavior: PolicyValue
    notes: list[Note]
    unfinished: int  # episodes of the log that lack their start or their end
    columns: dict[str, str]  # which column took which role
    rewards: dict[str, RewardValues] | None  # if there are several
    requirements: list[Outcome]
    passed: bool | None  # whether some target meets all of those, if there are any
    log: str = field(metadata=NOT_IN_JSON)
    segments: pl.DataFrame | None = field(metadata=NOT_IN_JSON)

    def heading(self) -> str:
        size = f"{counted(self.episodes, 'episode')}, {counted(self.steps, 'step')}"
        return f"{self.log}: {size}, γ = {self.gamma:g}"

    @property
    def interval_name(self) -> str:
        """Of the policies' values."""
        return (
            self.table_interval_name
            if self.interval == "default"
            else f"{100 * self.level:g}% {self.interval}"
        )

    @property
    def table_interval_name(self) -> str:
        """States and segments have no bound and no bootstrap."""
        return f"{100 * self.level:g}% {'sequential' if self.interval == 'sequential' else 'interval'}"

    def to_dict(self) -> dict[str, Any]:
        answer = super().to_dict()
        for policy in filter(None, (answer["behavior"], answer.get("target"), *answer.get("targets", ()))):
            for measure in ("quantiles", "cvar"):
                if policy[measure] is None:
                    del policy[measure]
        return answer if self.segments is None else answer | {"segments": plain(self.segments.to_dicts())}

    def decision(self) -> list[Block]:
        """The table of several rewards, and what came of the requirements."""
        blocks: list[Block] = [_reward_grid(self.rewards, self.interval_name)] if self.rewards else []
        return [*blocks, "\n".join(self.gate())] if self.requirements else blocks

    def gate(self) -> list[str]:
        """Who passed, and a line for each requirement that failed."""
        names = list(dict.fromkeys(outcome.target for outcome in self.requirements))
        failed = [outcome for outcome in self.requirements if not outcome.passed]
        passing = [name for name in names if all(outcome.target != name for outcome in failed)]
        lines = [f"Passed: every requirement is met by {', '.join(passing)}."] if passing else []
        for outcome in failed:
            whose = f" of {outcome.target}" if len(names) > 1 else ""
            reach = (
                "there is no such bound on it"
                if outcome.bound is None
                else f"its interval reaches {outcome.bound:.4g}"
            )
            lines.append(
                f"Failed: the difference{whose} in {outcome.reward} must be {outcome.side} "
                f"{outcome.threshold:.4g}, but {reach}."
            )
        return lines

    def segment_blocks(self) -> list[Block]:
        """The largest segments."""
        if (segments := self.segments) is None:
            return []
        keys, paired = segments.columns[: segments.columns.index("episodes")], "verdict" in segments
        rows = (
            segments["episodes"]
            .to_frame()
            .with_row_index()
            .sort("episodes", descending=True, maintain_order=True)
        )
        largest, cells = segments[rows["index"].head(SEGMENTS_SHOWN).sort()], []
        for row in largest.to_dicts():
            value = Value(row["value"], row["ci_low"], row["ci_high"])
            resolution = resolution_of([value])
            cells.append(
                [
                    *(shown(row[key], 40) for key in keys),
                    f"{row['episodes']:,}",
                    *value_cells(value, resolution),
                ]
            )
            if paired:
                cells[-1] += [
                    figure(row["behavior"], resolution),
                    figure(row["difference"], resolution, "+"),
                    row["verdict"],
                ]
        header = [*keys, "episodes", "value", self.table_interval_name]
        header += ["logging policy", "difference", "verdict"] if paired else []
        more = (
            f", the {largest.height} largest of {segments.height:,}"
            if segments.height > largest.height
            else ""
        )
        return [
            f"By {', '.join(keys)}{more}:",
            Grid(header, cells, ("<" * len(keys) + ">><>><")[: len(header)]),
        ]

    def footing(self) -> str:
        return "\n".join([*(f"Note: {note.message}" for note in self.notes), roles_line(self.columns)])


def _reward_grid(rewards: Mapping[str, RewardValues], interval: str) -> Grid:
    """More of a guardrail such as complaints is not better, so the last column says only which way."""
    rows, ways = [], {"better": "higher", "worse": "lower", "inconclusive": "unclear"}
    for reward, values in rewards.items():
        for name, target in values.named(""):
            resolution = resolution_of([values.behavior, target, target.difference])
            own = figure(values.behavior.value, resolution), figure(target.value, resolution)
            difference = value_cells(target.difference, resolution, "+")
            rows.append([shown(reward) + (name and f", {name}"), *own, *difference, ways[target.verdict]])
    if rows:
        return Grid(["reward", "logging policy", "target", "difference", interval, ""], rows, "<>>><<")
    rows = [
        [shown(reward), *value_cells(v.behavior, resolution_of([v.behavior]))]
        for reward, v in rewards.items()
    ]
    return Grid(["reward", "value", interval], rows, "<><")


def roles_line(columns: Mapping[str, str]) -> str:
    return "Columns: " + ", ".join(
        name if name == role else f"{role} = {name}" for role, name in columns.items()
    )


def resolution_of(values: Sequence[Value]) -> float | None:
    """How finely to print some values: by their narrowest interval, and at least to three digits."""
    sizes = [value.width for value in values] + [abs(value.value or 0) / 10 for value in values[:1]]
    return min(filter(None, sizes), default=None)


def value_cells(value: Value, resolution: float | None, sign: str = "") -> list[str]:
    return [figure(value.value, resolution, sign), span(value.ci_low, value.ci_high, resolution)]


def risk_grid(policies: Sequence[tuple[str, PolicyValue]]) -> list[Block]:
    """Each policy's quantiles and CVaR, if any were asked for."""
    rows = [
        {
            f"{100 * probability:g}% {measure}": figure(value)
            for measure, values in (("quantile", policy.quantiles), ("CVaR", policy.cvar))
            for probability, value in (values or {}).items()
        }
        for _, policy in policies
    ]
    cells = [[name, *row.values()] for (name, _), row in zip(policies, rows, strict=True)]
    return [Grid(["return", *rows[0]], cells, "<" + ">" * len(rows[0]))] if rows[0] else []


def verdict_sentence(target: TargetValue, subject: str = "target", notes: Sequence[Note] = ()) -> str:
    if target.value is None:
        known = f" It is {target.verdict} than the logging policy." * (target.verdict != "inconclusive")
        return f"The log cannot tell what the {subject} is worth.{known}"
    worth = f"The log counts as {counted(round(target.ess), 'episode')} for it."
    # A model fitted to features gives only the value, and not the verdict.
    if target.estimator == "model" and all(note.code != "model_fitted" for note in notes):
        worth = "That takes the state to be Markov, which the log does not contradict."
    if target.episodes_needed is not None:
        worth = (
            f"To show the difference asked for takes {counted(target.episodes_needed, 'episode')}. {worth}"
        )
    if target.verdict == "inconclusive":
        if target.detectable:
            worth = (
                f"It could have shown a difference of {figure(target.detectable, target.detectable)}. {worth}"
            )
        return (
            f"The log does not show whether the {subject} is better or worse than the logging policy. {worth}"
        )
    return f"The {subject} is {target.verdict} than the logging policy. {worth}"


@dataclass(frozen=True, repr=False, eq=False)
class Estimate(Evaluated):
    """`target` is None when there is none. A table is None when the log lacks its columns, or if skipped."""

    target: TargetValue | None
    states: pl.DataFrame | None = field(default=None, metadata=NOT_IN_JSON)
    actions: pl.DataFrame | None = field(default=None, metadata=NOT_IN_JSON)

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [self.heading(), *self.answer()]
        if self.segments is not None:
            blocks += self.segment_blocks()
        elif self.states is not None:
            blocks += self._states(self.states)
        return [*blocks, self.footing()]

    def answer(self, name: str = "target policy", subject: str = "target") -> list[Block]:
        """The values, and the verdict."""
        target = self.target
        resolution = resolution_of([self.behavior, *([target, target.difference] if target else [])])
        header, rows = (
            ["", "value", self.interval_name, ""],
            [["logging policy", *value_cells(self.behavior, resolution), ""]],
        )
        if target is None:
            return [
                Grid(header, rows, "<><<"),
                *risk_grid([("logging policy", self.behavior)]),
                *self.decision(),
            ]
        others = [
            [spelled(estimator), figure(value, resolution)]
            for estimator, value in target.estimates.items()
            if estimator != target.estimator
        ]
        listed = len(others) > 3
        aside = "" if listed else f" ({', '.join(map(' '.join, others))})"
        rows.append([name, *value_cells(target, resolution), spelled(target.estimator) + aside])
        rows.append(["difference", *value_cells(target.difference, resolution, "+"), ""])
        sentence = (
            f"{verdict_sentence(target, subject, self.notes)} Mean weight: {figure(target.mean_weight)}."
        )
        more = [Grid(["other estimators", "value"], others, "<>")] if listed else []
        risks = risk_grid([("logging policy", self.behavior), (name, target)])
        return [Grid(header, rows, "<><<"), sentence, *more, *risks, *self.decision()]

    def _states(self, states: pl.DataFrame) -> list[Block]:
        keys = states.columns[: states.columns.index("value")]
        extra = ["greedy_action"] if "greedy_action" in states else []
        most = states.top_k(STATES_SHOWN, by=[pl.col("visits"), -pl.int_range(pl.len())])
        rows = most.sort(["visits", *keys], descending=[True, *[False] * len(keys)]).to_dicts()
        values = [Value(row["value"], row["ci_low"], row["ci_high"]) for row in rows]
        resolution = resolution_of(values)
        cells = [
            [
                *(shown(row[key], 40) for key in keys),
                f"{row['visits']:,}",
                *value_cells(value, resolution),
                *(_greedy_cell(row) for _ in extra),
            ]
            for row, value in zip(rows, values, strict=True)
        ]
        policy = "target" if self.target else "logging policy"
        title = (
            f"The most visited of {counted(states.height, 'state')}, with their values under the {policy}:"
        )
        header = [*keys, "visits", "value", self.table_interval_name, *extra]
        return [title, Grid(header, cells, "<" * len(keys) + ">><" + "<" * len(extra))]


def _greedy_cell(row: Mapping[str, Any]) -> str:
    if row["greedy_action"] is None:
        return "–"
    return shown(row["greedy_action"], 30) + (f" ({row['greedy_note']})" if row["greedy_note"] else "")


def spelled(estimator: str) -> str:
    return ESTIMATOR_NAMES.get(estimator, estimator.replace("_", " "))
