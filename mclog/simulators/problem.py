"""The one description of a finite problem, which serves both simulating and solving."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints
from mclog.log.layout import flat_states
from mclog.wording import shown

if TYPE_CHECKING:
    from mclog.mdp.tabular import TabularMDP


def flat(states: pl.Series) -> pl.DataFrame:
    """States as policy files and result tables hold them: a struct's fields are plain columns."""
    return flat_states([states.alias("state")])


def spelled(states: pl.DataFrame) -> str:
    """The first of some flat states, as a message names it."""
    state = states.row(0, named=True)
    return shown(state["state"] if states.columns == ["state"] else state, 200)


def owners(offsets: Ints) -> Ints:
    """For each item, the run that it lies in, where run i is offsets[i] … offsets[i + 1] − 1."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


@dataclass(frozen=True)
class Choices:
    """States, and the actions open in each. A policy is an array with one probability for each such pair.

    Pairs are sorted by state, then by action: state s has pairs first_pair[s] … first_pair[s + 1] − 1.
    """

    states: pl.Series
    actions: pl.Series
    first_pair: Ints
    pair_action: Ints

    @classmethod
    def of_all(cls, states: pl.Series, actions: pl.Series) -> "Choices":
        """Every action in every state."""
        first_pair = np.arange(len(states) + 1) * len(actions)
        return cls(states, actions, first_pair, np.tile(np.arange(len(actions)), len(states)))

    @cached_property
    def pair_state(self) -> Ints:
        return owners(self.first_pair)

    @cached_property
    def uniform(self) -> Floats:
        return 1.0 / np.diff(self.first_pair)[self.pair_state]

    def softened(self, policy: Floats, epsilon: float) -> Floats:
        """Follow `policy`, but with probability ε draw the action uniformly."""
        return (1 - epsilon) * policy + epsilon * self.uniform

    def pairs(self) -> pl.DataFrame:
        """The state's columns and `action`, one row for each pair."""
        return flat(self.states)[self.pair_state].with_columns(action=self.actions.gather(self.pair_action))

    def policy_table(self, policy: Floats) -> pl.DataFrame:
        """A policy as its file holds it. States where it is NaN are left out."""
        return self.pairs().with_columns(prob=policy).filter(policy > 0)

    def describe(self, state: int) -> str:
        return spelled(flat(self.states.slice(int(state), 1)))


@dataclass(frozen=True)
class Problem:
    """Pair p leads to one of the outcomes first_outcome[p] … first_outcome[p + 1] − 1.

    An outcome has a `prob` above 0, a `reward` and a `next_state`, which is the number of states where the
    episode terminates. `start` is the probability of starting in each state.
    """

    name: str
    choices: Choices
    first_outcome: Ints
    prob: Floats
    reward: Floats
    next_state: Ints
    start: Floats
    time_limit: int | None = None
    # Whether an episode can be made to start in a chosen state.
    placeable: bool = True

    def mdp(self, gamma: float) -> "TabularMDP":
        # Only solving needs scipy, which is slow to load.
        from scipy import sparse

        from mclog.mdp.tabular import TabularMDP

        size, once = len(self.start), np.ones(len(self.choices.pair_action))
        moves = sparse.csr_array((self.prob, self.next_state, self.first_outcome), (len(once), size + 1))
        return TabularMDP(
            state=self.choices.pair_state,
            visits=once,
            followed=once,
            ends=moves[:, size:].sum(axis=1),
            reward=np.add.reduceat(self.prob * self.reward, self.first_outcome[:-1]),
            moves=moves[:, :size],
            start=self.start,
            gamma=gamma,
            limit=self.time_limit,
        )
