"""The result of `solve`."""

from dataclasses import dataclass, field

import polars as pl

from mclog.mdp.greedy import ONLY_ACTION_TRIED
from mclog.results.estimate import greedy_cell
from mclog.results.page import NOT_IN_JSON, Block, Grid, Result, figure
from mclog.wording import counted, shown

SHOWN_STATES = 10
# An exact solution tries nothing.
_NOTES = {ONLY_ACTION_TRIED: "only action with a value"}


@dataclass(frozen=True, repr=False, eq=False)
class Solution(Result):
    """A policy's exact `value` from the start, with v in `states`, q in `actions`, and the `policy` itself.

    `policy_name` is None where the best policy was sought. `upper_bound` is then the most that any policy
    can earn, which exceeds `value` only where it pays to watch a time limit. `start` is set where there is
    just one first state.
    """

    env: str
    value: float
    gamma: float
    epsilon: float
    max_steps: int | None
    policy_name: str | None
    upper_bound: float | None
    start: str | None
    states: pl.DataFrame = field(metadata=NOT_IN_JSON)
    actions: pl.DataFrame = field(metadata=NOT_IN_JSON)
    policy: pl.DataFrame = field(metadata=NOT_IN_JSON)

    def blocks(self) -> list[Block]:
        heading = f"{self.env}: {counted(self.states.height, 'state')}, γ = {self.gamma:.12g}"
        heading += f", ε = {self.epsilon:g}" if self.epsilon else ""
        heading += f", at most {counted(self.max_steps, 'step')}" if self.max_steps else ""
        gap = self.upper_bound is not None and _exact(self.upper_bound) != _exact(self.value)
        best = "the best ε-soft policy" if self.epsilon else "the optimal policy"
        subject = self.policy_name or ("the best table found" if gap else best)
        subject = "the uniform policy" if subject == "uniform" else subject
        answer = f"Exact value of {subject}{f', from state {self.start}' if self.start else ''}: "
        answer += _exact(self.value)
        if gap:
            answer += f"\nA policy that also watches the clock could earn {_exact(self.upper_bound)}."
        rows = [
            [*map(shown, state), _exact(value), greedy_cell(action, _NOTES.get(note, note))]
            for *state, value, action, note in self.states.head(SHOWN_STATES).rows()
        ]
        table = Grid(self.states.columns[:-1], rows, "<" * (self.states.width - 3) + "><")
        blocks: list[Block] = [heading, answer, table]
        if self.states["value"].head(SHOWN_STATES).has_nulls():
            blocks.append(
                "No value (–): play from there can reach a state that the policy lacks, or not end."
            )
        if (more := self.states.height - len(rows)) > 0:
            blocks.append(f"… and {counted(more, 'more state')}: --states-out FILE writes them all.")
        return blocks


def _exact(value: float | None) -> str:
    return figure(value, 1e-5 if value and abs(value) >= 1e-3 else None)
