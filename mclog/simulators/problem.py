"""A finite problem, for both simulating and solving, and the table of transitions that describes one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats, Ints
from mclog.errors import MclogError
from mclog.io.labels import canonical
from mclog.io.source import Kind, open_source
from mclog.io.values import in_type
from mclog.log.layout import flat_states
from mclog.results.frames import greedy_note
from mclog.wording import counted, listed, shown

if TYPE_CHECKING:
    from mclog.mdp.tabular import TabularMDP

KINDS: dict[str, Kind] = {
    "state": "label",
    "action": "label",
    "next_state": "label",
    "reward": "number",
    "prob": "number",
    "terminated": "flag",
    "start_prob": "number",
}
REQUIRED = ("state", "action", "next_state", "reward")
# Lets 0.333 pass three times, and 0.167 six times.
ROUNDING = 0.0021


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
class StateActions:
    """States, and the actions open in each. A policy is an array with one probability for each such pair.

    Pairs are sorted by state, then by action: state s has pairs first_pair[s] … first_pair[s + 1] − 1.
    """

    states: pl.Series
    actions: pl.Series
    first_pair: Ints
    pair_action: Ints

    @classmethod
    def of_all(cls, states: pl.Series, actions: pl.Series) -> "StateActions":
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

    def states_table(self, v: Floats, q: Floats, best: Ints) -> pl.DataFrame:
        """v(s), and the action of each state's `best` pair, which is −1 where there is none."""
        return flat(self.states).with_columns(
            value=pl.Series(v, nan_to_null=True),
            greedy_action=self.actions.gather(self.pair_action).extend_constant(None, 1).gather(best),
            greedy_note=greedy_note(q, self.pair_state, len(v)),
        )

    def describe(self, state: int) -> str:
        return spelled(flat(self.states.slice(int(state), 1)))


@dataclass(frozen=True)
class FiniteProblem:
    """Pair p leads to one of the outcomes first_outcome[p] … first_outcome[p + 1] − 1.

    An outcome has a `prob` above 0, a `reward` and a `next_state`, which is the number of states where the
    episode terminates. `start` is the probability of starting in each state.
    """

    name: str
    choices: StateActions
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


def read_problem(source: object) -> tuple[FiniteProblem, list[str]]:
    """A user's table, from files or a frame, and the paths that it came from."""
    with open_source(source) as opened:
        roles = {name: role for name in opened.columns if (role := name.strip().lower()) in KINDS}
        if len(set(roles.values())) < len(roles):
            raise MclogError(f"{opened.name}: two of {listed(roles)} name the same column. Keep one.")
        if absent := [role for role in REQUIRED if role not in roles.values()]:
            raise MclogError(
                f"{opened.name}: a table of transitions needs {listed(absent)}, "
                f"but its columns are {listed(opened.columns)}."
            )
        selection = opened.select({name: KINDS[role] for name, role in roles.items()})
        frames = [frame for part in selection.parts for frame in part.frames()]
        return from_transitions(opened.name, pl.concat(frames).rename(roles)), opened.paths


def from_transitions(name: str, table: pl.DataFrame) -> FiniteProblem:
    """The problem whose outcomes are the rows of `table`. Its states and actions are sorted."""
    table = pl.DataFrame(map(canonical, table.with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String))))
    if "prob" not in table.columns:
        table = table.with_columns(prob=1.0)
    _check_cells(name, table)
    states, actions = table["state"].unique().sort(), table["action"].unique().sort()
    state = positions(table["state"], states)
    next_state = _next_states(name, table, states)

    key = state * len(actions) + positions(table["action"], actions)
    order = np.argsort(key, kind="stable")
    key = key[order]
    first_row = np.flatnonzero(np.diff(key, prepend=-1, append=-1))
    pair_state, pair_action = np.divmod(key[first_row[:-1]], len(actions))
    choices = StateActions(
        states, actions, np.searchsorted(pair_state, np.arange(len(states) + 1)), pair_action
    )

    def describe(pair: int) -> str:
        action = shown(actions[int(pair_action[pair])])
        return f"{name}: the probabilities of state {choices.describe(pair_state[pair])}, action {action}"

    prob = _normalised(table["prob"].to_numpy()[order], first_row, describe)
    possible = np.flatnonzero(prob)
    rows = order[possible]
    return FiniteProblem(
        name,
        choices,
        np.searchsorted(possible, first_row),
        prob[possible],
        table["reward"].to_numpy()[rows],
        next_state[rows],
        _start(name, table, choices, state),
    )


def _refuse(name: str, column: pl.Series, bad: pl.Series | Bools, rule: str, way_out: str = "") -> None:
    if bad.any():
        rows = pl.Series(bad).arg_true()
        raise MclogError(
            f"{name}: {column.name} must be {rule}, but is not in {counted(len(rows), 'row')} "
            f"(first: row {rows[0] + 1}, value {shown(column[rows[0]])}).{way_out}"
        )


def _check_cells(name: str, table: pl.DataFrame) -> None:
    for column in table:
        if KINDS[column.name] == "number" and not column.dtype.is_numeric():
            raise MclogError(f"{name}: {column.name} must hold one number a row. Give each outcome a row.")
        if column.name in ("state", "action", "reward", "prob"):
            _refuse(name, column, column.is_null(), "filled in")
        if column.name in ("prob", "start_prob"):
            _refuse(name, column, ~column.is_between(0, 1 + ROUNDING), "in [0, 1]")
    _refuse(name, table["reward"], ~table["reward"].is_finite(), "finite")


def positions(values: pl.Series, labels: pl.Series) -> Ints:
    """Where each value stands among the sorted labels; −1 where it is not one of them."""
    if values.dtype != labels.dtype:
        # Text formats type each column alone: one `end` among next states makes them all text.
        distinct = values.drop_nulls().unique().sort()
        if distinct.is_empty():
            return np.full(len(values), -1)
        return np.append(positions(in_type(distinct, labels.dtype), labels), -1)[positions(values, distinct)]
    if labels.dtype == pl.Int64 and labels[0] == 0 and labels[-1] == len(labels) - 1:
        numbers = values.fill_null(-1).to_numpy()  # labels 0 … n − 1 are their own positions
        return np.where((numbers >= 0) & (numbers < len(labels)), numbers, -1)
    known = labels.to_frame("label").with_row_index()
    found = values.to_frame("label").join(known, on="label", how="left", maintain_order="left")
    return found["index"].cast(pl.Int64).fill_null(-1).to_numpy()


def _next_states(name: str, table: pl.DataFrame, states: pl.Series) -> Ints:
    column = table["next_state"]
    ends = table.get_column("terminated", default=column.is_null()).fill_null(column.is_null()).to_numpy()
    next_state = np.where(ends, len(states), positions(column, states))
    _refuse(
        name,
        column,
        (next_state < 0) & (table["prob"] > 0).to_numpy(),
        "a state that has rows of its own",
        " If the episode ends there, set terminated to true.",
    )
    return next_state


def _normalised(prob: Floats, offsets: Ints, describe: Callable[[int], str]) -> Floats:
    totals = np.add.reduceat(prob, offsets[:-1])
    if len(bad := np.flatnonzero(np.abs(totals - 1) > ROUNDING)):
        raise MclogError(f"{describe(bad[0])} sum to {totals[bad[0]]:.6g}, and must sum to 1.")
    return prob / totals[owners(offsets)]


def _start(name: str, table: pl.DataFrame, choices: StateActions, state: Ints) -> Floats:
    """`start_prob` stands on any rows of a state. Without it, episodes start in the first row's state."""
    start = np.zeros(len(choices.states))
    if "start_prob" not in table.columns:
        start[state[0]] = 1.0
        return start
    given = table["start_prob"].fill_null(0).to_numpy()
    np.maximum.at(start, state, given)
    differs = (given > 0) & (given != start[state])
    _refuse(name, table["start_prob"], differs, "the same on all rows of a state that give it")
    return _normalised(start, np.array([0, len(start)]), lambda _: f"{name}: the states' start_prob values")
