"""Policies that give their probability of each logged action: a column, a table, or an equal choice."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import polars as pl

from mclog.errors import MclogError
from mclog.io.values import in_type
from mclog.log.batch import Batch
from mclog.log.codes import CodedBatch, with_plain_text
from mclog.log.episodes import ActionProbs, Reader
from mclog.policies.table import PolicyTable
from mclog.stats.growth import grown
from mclog.wording import counted, listed, shown


@dataclass(frozen=True)
class Policy(ABC):
    """π(a|s). Every kind answers for the logged actions, and some for any state and action too."""

    name: str
    # Whether it is a column of probabilities, which may be rounded or belong to other actions.
    from_column: ClassVar[bool] = False
    # Whether `settled` has anything to do.
    needs_settling: ClassVar[bool] = False

    @abstractmethod
    def reader(self) -> Reader:
        """A function from a batch to π(Aₜ|Sₜ)."""

    def lookup(self, pairs: pl.DataFrame) -> ActionProbs | None:
        """π(a|s) for each row of the state's columns and `action`, or None if the state does not tell."""
        return None

    def distribution(self, states: pl.DataFrame) -> pl.DataFrame | None:
        """All that it may do in these states, or None if the state does not tell.

        The columns are `state` (a row number in `states`), `action` and `prob`. An action is null if the
        log's type cannot hold it. A state has no rows if the logging policy is kept there. A frame with no
        columns is the one state 0.
        """
        return None

    def choices(self, batch: Batch) -> pl.DataFrame | None:
        """`distribution` for a batch's rows, or None if only the logged action's probability is known."""
        return self.distribution(with_plain_text(batch.states))

    def note(self) -> tuple[str, str] | None:
        """The code and the text of what a user must be told of it."""
        return None

    def settled(self, pairs: pl.DataFrame, log: str, missing_states: str) -> "Policy":
        """Itself, or a correction that needs another pass, now that all the log's pairs are known."""
        return self


def _numbered(states: pl.DataFrame) -> pl.DataFrame:
    """The row number of each state, as the column `state`."""
    return pl.DataFrame({"state": np.arange(states.height if states.width else 1)})


@dataclass(frozen=True)
class ColumnTarget(Policy):
    from_column: ClassVar[bool] = True
    column: str  # of a batch
    logarithm: bool

    def reader(self) -> Reader:
        return lambda coded: ActionProbs(coded.batch.numbers(self.column), self.logarithm)


@dataclass(frozen=True)
class ActionColumnTarget(Policy):
    """A column that holds the action that the target would take."""

    column: str  # of a batch

    def reader(self) -> Reader:
        return lambda coded: self._agrees(*with_plain_text(coded.batch.frame[self.column, "action"]))

    def choices(self, batch: Batch) -> pl.DataFrame:
        given, logged = with_plain_text(batch.frame[self.column, "action"])
        return _numbered(given.to_frame()).with_columns(action=in_type(given, logged.dtype), prob=1.0)

    def _agrees(self, given: pl.Series, logged: pl.Series) -> ActionProbs:
        if (chosen := in_type(given, logged.dtype)).has_nulls():
            raise MclogError(
                f"{self.name} must hold actions of the log's type, {logged.dtype}, but has "
                f"{listed(given.filter(chosen.is_null()).unique(maintain_order=True).to_list(), 5)}."
            )
        return ActionProbs((chosen == logged).cast(pl.Float64).to_numpy())


@dataclass(frozen=True)
class AvailableTarget(Policy):
    """An equal choice among the actions that each row has on offer, as a list or as their number."""

    def reader(self) -> Reader:
        def read(coded: CodedBatch) -> ActionProbs:
            offer = coded.batch.frame["available"]
            return ActionProbs(1 / (offer.list.len() if offer.dtype == pl.List else offer).to_numpy())

        return read


@dataclass(frozen=True)
class TableTarget(Policy):
    """A state that the table lacks keeps the logging policy. Whether it may is settled after the pass."""

    needs_settling: ClassVar[bool] = True
    table: PolicyTable

    def reader(self) -> Reader:
        probs, keep, known = np.empty(0), np.empty(0, bool), 0

        def read(coded: CodedBatch) -> ActionProbs:
            nonlocal probs, keep, known
            pairs, count = coded.pairs, coded.codes.pairs.count
            if known < count:
                new = self.lookup(coded.codes.pair_labels(np.arange(known, count)))
                probs, keep = grown(probs, count), grown(keep, count)
                probs[known:count], keep[known:count], known = new.values, new.keep, count
            return ActionProbs(probs.take(pairs), keep=keep.take(pairs) if keep.any() else None)

        return read

    def lookup(self, pairs: pl.DataFrame) -> ActionProbs:
        found, kept = self.table.lookup(pairs)
        return ActionProbs(np.nan_to_num(found), keep=kept | np.isnan(found))

    def distribution(self, states: pl.DataFrame) -> pl.DataFrame:
        key, rows = self.table.states, self.table.frame.filter(~pl.col("keep_behavior"), pl.col("prob") > 0)
        if not key:
            return _numbered(states).join(rows.select("action", "prob"), how="cross", maintain_order="left")
        # No column of a state is called keep_behavior.
        given = states.select(key).cast(rows[:0, key].schema).with_row_index("keep_behavior")
        found = given.join(rows.drop("keep_behavior"), key, maintain_order="left_right")
        return found.select(pl.col("keep_behavior").cast(pl.Int64).alias("state"), "action", "prob")

    def settled(self, pairs: pl.DataFrame, log: str, missing_states: str) -> Policy:
        """A table's `Hit` means the log's `hit`, where only the whole log can show that to be unambiguous."""
        table = self.table.spelled_like(pairs) if pl.String in pairs.dtypes else self.table
        if not table.frame.equals(self.table.frame):
            return replace(self, table=table)
        if missing_states == "error" and (missing := np.isnan(table.lookup(pairs)[0])).any():
            states = pairs.drop("action").filter(pl.Series(missing)).unique(maintain_order=True)
            raise MclogError(
                f"{self.name} lacks {counted(states.height, 'state')} that {log} visits (first: "
                f"{shown(states.row(0, named=True))}). Add them, or keep the logging policy there with "
                "--missing-states behavior."
            )
        return self


@dataclass(frozen=True)
class UniformTarget(Policy):
    """An equal choice among all the log's actions, or always the same one."""

    actions: pl.Series

    def reader(self) -> Reader:
        return lambda coded: self.lookup(coded.batch.frame)

    def lookup(self, pairs: pl.DataFrame) -> ActionProbs:
        if len(self.actions) > 1:
            return ActionProbs(np.full(pairs.height, 1 / len(self.actions)))
        logged = pairs["action"]
        return ActionProbs(logged.eq_missing(self.actions.cast(logged.dtype)).cast(pl.Float64).to_numpy())

    def distribution(self, states: pl.DataFrame) -> pl.DataFrame:
        choices = pl.DataFrame({"action": self.actions}).with_columns(prob=1 / len(self.actions))
        return _numbered(states).join(choices, how="cross", maintain_order="left_right")
