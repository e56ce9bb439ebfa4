"""What playing any environment yields: batches of whole episodes, and what was learned from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from mclog.compiled import Floats
from mclog.errors import MclogError
from mclog.simulators.acting import Plan
from mclog.simulators.episodes import Agent
from mclog.simulators.problem import Choices


@dataclass(frozen=True)
class Batch:
    """Whole episodes. `rows` builds their log, and holds good only until the next batch is asked for."""

    returns: Floats
    steps: int
    truncated: int
    rows: Callable[[], pl.DataFrame]


@dataclass
class Tally:
    """Counts, and the returns' mean and sum of squared deviations from it."""

    episodes: int = 0
    steps: int = 0
    truncated: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, batch: Batch) -> None:
        size, shift = len(batch.returns), float(batch.returns.mean()) - self.mean
        share = size / (self.episodes + size)
        self.squares += size * float(batch.returns.var()) + shift * shift * self.episodes * share
        self.mean += shift * share
        self.episodes += size
        self.steps += batch.steps
        self.truncated += batch.truncated

    def standard_error(self) -> float | None:
        return (self.squares / self.episodes / (self.episodes - 1)) ** 0.5 if self.squares else None


class Run(Protocol):
    def batches(self, rng: np.random.Generator) -> Iterator[Batch]: ...

    def learned(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The policy now in force, and the learner's q."""


def new_agent(choices: Choices, plan: Plan) -> Agent:
    policy = choices.softened(plan.policy.over(choices)[0], plan.epsilon)
    pairs = len(policy)
    return Agent(
        policy=policy,
        learns=plan.learns,
        epsilon=float(plan.epsilon),
        gamma=float(plan.gamma),
        first_pair=choices.first_pair,
        pair_state=choices.pair_state,
        q=np.full(pairs, np.nan),
        visits=np.zeros(pairs, np.int64),
        pending=np.full(pairs, np.nan),
    )


def learned_tables(choices: Choices, agent: Agent) -> tuple[pl.DataFrame, pl.DataFrame]:
    q = choices.pairs().with_columns(value=agent.q, visits=agent.visits).filter(pl.col("visits") > 0)
    return choices.policy_table(agent.policy), q


def endless(name: str, steps: int, state: str) -> MclogError:
    return MclogError(
        f"{name}: an episode is still going after {steps:,} steps, now in state {state}, so the policy may "
        "never end it. Cut episodes short with a --max-steps below that."
    )
