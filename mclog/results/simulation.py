"""The result of `simulate`."""

from dataclasses import dataclass, field

import polars as pl

from mclog.results.page import NOT_IN_JSON, Block, Result, extent, figure
from mclog.wording import counted


@dataclass(frozen=True, repr=False, eq=False)
class Simulation(Result):
    """What was played. `log` is None where it went to a file.

    `truncated` counts the episodes that a time limit ended. A learner leaves its `policy`, v in `states`,
    q in `actions`, and in `curve` the mean return of each stretch of the run, up to so many `episodes`.
    """

    env: str
    episodes: int
    steps: int
    truncated: int
    seed: int
    gamma: float
    epsilon: float
    learn: str | None
    mean_return: float
    standard_error: float | None
    output: str | None
    policy_out: str | None
    log: pl.DataFrame | None = field(metadata=NOT_IN_JSON)
    policy: pl.DataFrame | None = field(default=None, metadata=NOT_IN_JSON)
    actions: pl.DataFrame | None = field(default=None, metadata=NOT_IN_JSON)
    states: pl.DataFrame | None = field(default=None, metadata=NOT_IN_JSON)
    curve: pl.DataFrame | None = field(default=None, metadata=NOT_IN_JSON)

    def blocks(self) -> list[Block]:
        heading = f"{self.env}: {extent(self.episodes, self.steps)}, γ = {self.gamma:.12g}"
        heading += f", ε = {self.epsilon:g}" if self.epsilon else ""
        error = self.standard_error
        spread = "" if error is None else f" (standard error {figure(error, error)})"
        lines = [
            f"Mean return{' while learning' if self.learn else ''}: {figure(self.mean_return, error)}{spread}"
        ]
        if self.truncated:
            lines.append(f"The time limit ended {counted(self.truncated, 'episode')}.")
        if self.output is not None:
            lines.append(f"The log is in {self.output}.")
        elif self.log is None:
            lines.append("No log was written: name a file with -o.")
        if self.policy_out is not None:
            lines.append(f"The learned policy is in {self.policy_out}.")
        return [f"{heading}, seed {self.seed}", "\n".join(lines)]
