"""From a user's policy to a probability for each of a problem's pairs."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats
from mclog.errors import MclogError
from mclog.log.bins import binned, recorded_edges
from mclog.policies.table import PolicyFile, PolicyTable, load_policy
from mclog.simulators.problem import Choices, flat
from mclog.wording import listed


class Policy:
    """A policy table, or the word `uniform`. `missing_states` is `error` or `uniform`."""

    def __init__(self, source: object, missing_states: str) -> None:
        uniform = source is None or (isinstance(source, str) and source == "uniform")
        self.file: PolicyFile | None = None if uniform else load_policy(source)
        self.name = self.file.name if self.file else "uniform"
        self.paths = self.file.paths if self.file else []
        self.fills = missing_states == "uniform"
        recorded = self.file.recorded if self.file else {}
        self._bins = recorded_edges(recorded["bins"], self.name) if "bins" in recorded else {}
        self._table: PolicyTable | None = None

    def keys(self, states: pl.Series) -> pl.DataFrame:
        """States as the table knows them: in the bins that it was learned on, if any."""
        if not self._bins:
            return flat(states)
        return binned(flat(states), self._bins).with_columns(pl.col(pl.Enum).cast(pl.String))

    def over(self, choices: Choices) -> tuple[Floats, Bools]:
        """π(a|s), which is NaN in a state that the table lacks, and `keep_behavior`, for each pair."""
        if self.file is None:
            return choices.uniform, np.zeros(len(choices.uniform), bool)
        keys = self.keys(choices.states)
        if self._table is None:
            table = self.file.typed(keys.schema, choices.actions.dtype)
            self._table = table.spelled_like(keys).spelled_like(choices.actions.to_frame("action"))
        actions = choices.actions.gather(choices.pair_action)
        prob, keep = self._table.lookup(keys[choices.pair_state].with_columns(action=actions))
        totals = np.add.reduceat(prob, choices.first_pair[:-1])
        if len(short := np.flatnonzero(totals < 1 - 1e-9)):
            state = short[0]
            raise MclogError(
                f"{self.name}: in state {choices.describe(state)} the policy gives probability "
                f"{1 - totals[state]:.6g} to actions that do not exist there. "
                f"The actions are: {listed(actions.filter(choices.pair_state == state))}."
            )
        return (np.where(np.isnan(prob), choices.uniform, prob) if self.fills else prob), keep

    def lacks(self, state: str) -> MclogError:
        return MclogError(
            f"{self.name}: the policy has no row for state {state}, which episodes reach. "
            "Add it, or act at random in such states with --missing-states uniform."
        )


@dataclass(frozen=True)
class Plan:
    """How episodes are to be played."""

    episodes: int
    policy: Policy
    target: Policy | None
    epsilon: float
    gamma: float
    learns: bool
    exploring_starts: bool
