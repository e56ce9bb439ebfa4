"""What `estimate` returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from mclog.results.page import NOT_IN_JSON, Block, Grid, Result, extent, figure, footing, plain, span
from mclog.results.values import Note, Outcome, PolicyValue, RewardValues, TargetValue, Value
from mclog.wording import counted, shown

LOGGING_POLICY = "logging policy"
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
        return f"{self.log}: {extent(self.episodes, self.steps)}, γ = {self.gamma:g}"

    @property
    def interval_name(self) -> str:
        """Of the policies' values."""
        return f"{100 * self.level:g}% {'interval' if self.interval == 'default' else self.interval}"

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
            reach = "there is no such bound on it"
            if outcome.bound is not None:
                reach = f"its interval reaches {outcome.bound:.4g}"
            lines.append(
                f"Failed: the difference{whose} in {outcome.reward} must be {outcome.side} "
                f"{outcome.threshold:.4g}, but {reach}."
            )
        return lines

    def segment_blocks(self) -> list[Block]:
        """The largest segments."""
        if (segments := self.segments) is None:
            return []
        keys, cells = segments.columns[: segments.columns.index("episodes")], []
        header, align = ["value", self.table_interval_name], "><"
        # Two intervals would not fit on a line, and the verdict rests on the difference's.
        if paired := "verdict" in segments:
            header, align = [LOGGING_POLICY, "value", "difference", "joint interval", "verdict"], ">>><<"
        for row in _largest(segments, "episodes", SEGMENTS_SHOWN).to_dicts():
            resolution = resolution_of([_value(row)])
            cells.append(_row_cells(row, keys, "episodes", resolution))
            if paired:
                gain = Value(row["difference"], row["difference_ci_low"], row["difference_ci_high"])
                values = (figure(row[policy], resolution) for policy in ("behavior", "value"))
                cells[-1][-2:] = [*values, *value_cells(gain, resolution, "+"), row["verdict"]]
        more = f", the {len(cells)} largest of {segments.height:,}" if segments.height > len(cells) else ""
        grid = Grid([*keys, "episodes", *header], cells, "<" * len(keys) + ">" + align)
        return [f"By {', '.join(keys)}{more}:", grid]

    def footing(self) -> str:
        return footing(self.notes, self.columns)


def _largest(table: pl.DataFrame, count: str, most: int) -> pl.DataFrame:
    """The rows with the highest `count`, in the table's order. Of equals, the first are kept."""
    places = pl.int_range(pl.len())
    return table[table.select(places.top_k_by([pl.col(count), -places], most).sort()).to_series()]


def _value(row: Mapping[str, Any]) -> Value:
    return Value(row["value"], row["ci_low"], row["ci_high"])


def _row_cells(row: Mapping[str, Any], keys: list[str], count: str, resolution: float | None) -> list[str]:
    """How the row of a state or a segment begins."""
    return [*(shown(row[key], 40) for key in keys), f"{row[count]:,}", *value_cells(_value(row), resolution)]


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
        paired = "joint interval" if len(rows) > len(rewards) else interval
        return Grid(["reward", LOGGING_POLICY, "target", "difference", paired, ""], rows, "<>>><<")
    rows = [
        [shown(reward), *value_cells(v.behavior, resolution_of([v.behavior]))]
        for reward, v in rewards.items()
    ]
    return Grid(["reward", "value", interval], rows, "<><")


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


def verdict_sentence(target: TargetValue, subject: str = "target") -> str:
    if target.value is None:
        return f"The log cannot tell what the {subject} is worth."
    if target.verdict == "inconclusive":
        return f"The log does not show whether the {subject} is better or worse than the logging policy."
    return f"The {subject} is {target.verdict} than the logging policy."


def _qualifications(target: TargetValue, notes: Sequence[Note]) -> Iterator[str]:
    """The sentences that follow the verdict."""
    if target.value is None:
        if target.verdict != "inconclusive":
            yield f"It is {target.verdict} than the logging policy."
        return
    # Importance sampling gives the verdict where a model is untested, or fitted to features.
    unproven = any(note.code in ("model_untested", "model_fitted") for note in notes)
    if target.verdict == "inconclusive" and target.detectable and (target.ess or not unproven):
        yield f"It could have shown a difference of {figure(target.detectable, target.detectable)} or more."
    if target.episodes_needed is not None:
        yield f"To show the difference asked for takes {counted(target.episodes_needed, 'episode')}."
    if target.estimator == "model" and not unproven:
        yield "That takes the state to be Markov, which the log does not contradict."
    else:
        yield f"The log counts as {counted(round(target.ess), 'episode')} for it."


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

    def policies(self, name: str = "target policy") -> list[tuple[str, PolicyValue]]:
        """The logging policy, and the target under this name."""
        return [(LOGGING_POLICY, self.behavior), *([(name, self.target)] if self.target else [])]

    def resolution(self) -> float | None:
        return resolution_of([self.behavior, *([self.target, self.target.difference] if self.target else [])])

    def answer(self, name: str = "target policy", subject: str = "target") -> list[Block]:
        """The values, and the verdict."""
        resolution = self.resolution()
        rows = [[LOGGING_POLICY, *value_cells(self.behavior, resolution), ""]]
        verdict: list[Block] = []
        if target := self.target:
            sentences = [verdict_sentence(target, subject), *_qualifications(target, self.notes)]
            verdict.append(f"{' '.join(sentences)} Mean weight: {figure(target.mean_weight)}.")
            others = [
                [spelled(estimator), figure(value, resolution)]
                for estimator, value in target.estimates.items()
                if estimator != target.estimator
            ]
            method = spelled(target.estimator)
            if len(others) > 3:
                verdict.append(Grid(["other estimators", "value"], others, "<>"))
            else:
                method += f" ({', '.join(map(' '.join, others))})"
            rows.append([name, *value_cells(target, resolution), method])
            rows.append(["difference", *value_cells(target.difference, resolution, "+"), ""])
        values = Grid(["", "value", self.interval_name, ""], rows, "<><<")
        return [values, *verdict, *risk_grid(self.policies(name)), *self.decision()]

    def _states(self, states: pl.DataFrame) -> list[Block]:
        keys = states.columns[: states.columns.index("value")]
        rows = sorted(_largest(states, "visits", STATES_SHOWN).to_dicts(), key=lambda row: -row["visits"])
        resolution = resolution_of([_value(row) for row in rows])
        cells = [_row_cells(row, keys, "visits", resolution) for row in rows]
        header, align = [*keys, "visits", "value", self.table_interval_name], "<" * len(keys) + ">><"
        if "greedy_action" in states:
            header, align = [*header, "greedy_action"], align + "<"
            for line, row in zip(cells, rows, strict=True):
                line.append(greedy_cell(row["greedy_action"], row["greedy_note"]))
        title = f"The most visited of {counted(states.height, 'state')}, with their values under the "
        return [f"{title}{'target' if self.target else LOGGING_POLICY}:", Grid(header, cells, align)]


def greedy_cell(action: object, note: str | None) -> str:
    return "–" if action is None else shown(action, 30) + (f" ({note})" if note else "")


def spelled(estimator: str) -> str:
    return ESTIMATOR_NAMES.get(estimator, estimator.replace("_", " "))
