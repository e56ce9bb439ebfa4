"""Policies that give their probability of each logged action: a column, a table, or an equal choice."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats
from mclog.errors import MclogError
from mclog.io.labels import canonical, loose
from mclog.io.values import in_type
from mclog.log.batch import Batch
from mclog.log.codes import with_plain_text
from mclog.log.episodes import ActionProbs, Episodes, Reader
from mclog.stats.growth import grown
from mclog.wording import counted, listed, shown

# Those of a `PolicyTable`, after the state's.
TABLE_COLUMNS = ("action", "prob", "keep_behavior")


@dataclass(frozen=True)
class Policy(ABC):
    """π(a|s). Every kind answers for the logged actions, and some for any state and action too."""

    name: str
    # Whether it is a column of probabilities, which may be rounded or belong to other actions.
    from_column: ClassVar[bool] = False

    @abstractmethod
    def read(self, episodes: Episodes) -> ActionProbs:
        """π(Aₜ|Sₜ), for each row."""

    def reader(self) -> Reader:
        """`read`, for the batches of one thread."""
        return self.read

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


def _numbered(states: pl.DataFrame) -> pl.DataFrame:
    """The row number of each state, as the column `state`."""
    return pl.DataFrame({"state": np.arange(states.height if states.width else 1)})


@dataclass(frozen=True)
class ColumnTarget(Policy):
    from_column: ClassVar[bool] = True
    column: str  # of a batch
    logarithm: bool

    def read(self, episodes: Episodes) -> ActionProbs:
        return ActionProbs(episodes.batch.numbers(self.column), self.logarithm)


@dataclass(frozen=True)
class ActionColumnTarget(Policy):
    """A column that holds the action that the target would take."""

    column: str  # of a batch

    def choices(self, batch: Batch) -> pl.DataFrame:
        given, logged = with_plain_text(batch.frame[self.column, "action"])
        return _numbered(given.to_frame()).with_columns(action=in_type(given, logged.dtype), prob=1.0)

    def read(self, episodes: Episodes) -> ActionProbs:
        given, logged = with_plain_text(episodes.batch.frame[self.column, "action"])
        if (chosen := in_type(given, logged.dtype)).has_nulls():
            raise MclogError(
                f"{self.name} must hold actions of the log's type, {logged.dtype}, but has "
                f"{listed(given.filter(chosen.is_null()).unique(maintain_order=True).to_list(), 5)}."
            )
        return ActionProbs((chosen == logged).cast(pl.Float64).to_numpy())


@dataclass(frozen=True)
class AvailableTarget(Policy):
    """An equal choice among the actions that each row has on offer, as a list or as their number."""

    def read(self, episodes: Episodes) -> ActionProbs:
        offer = episodes.batch.frame["available"]
        return ActionProbs(1 / (offer.list.len() if offer.dtype == pl.List else offer).to_numpy())


@dataclass(frozen=True)
class UniformTarget(Policy):
    """An equal choice among all the log's actions, or always the same one."""

    actions: pl.Series

    def read(self, episodes: Episodes) -> ActionProbs:
        if len(self.actions) > 1:
            return ActionProbs(np.full(episodes.batch.steps, 1 / len(self.actions)))
        logged = episodes.batch.frame["action"]
        return ActionProbs(logged.eq_missing(self.actions.cast(logged.dtype)).cast(pl.Float64).to_numpy())

    def distribution(self, states: pl.DataFrame) -> pl.DataFrame:
        choices = pl.DataFrame({"action": self.actions}).with_columns(prob=1 / len(self.actions))
        return _numbered(states).join(choices, how="cross", maintain_order="left_right")


@dataclass(frozen=True)
class PolicyTable(Policy):
    """A table in a log's terms. A state that it lacks keeps the logging policy.

    `frame` has the state's columns, `action`, `prob` (summing to 1 in each state) and `keep_behavior`.
    A null action is one that the log's type cannot hold: its probability is never-logged mass.
    """

    frame: pl.DataFrame

    @property
    def states(self) -> list[str]:
        """The names of the state's columns."""
        return [name for name in self.frame.columns if name not in TABLE_COLUMNS]

    def lookup(self, pairs: pl.DataFrame) -> tuple[Floats, Bools]:
        """π(a|s) and keep_behavior for each pair, in order: 0 for an absent action, NaN if the state is."""
        states, key = self.states, [*self.states, "action"]
        found = pl.DataFrame([canonical(pairs[name]).cast(self.frame.schema[name]) for name in key])
        found = found.join(self.frame.drop("keep_behavior"), on=key, how="left", maintain_order="left")
        if states:
            known = self.frame.select(*states, "keep_behavior").unique(states)
            found = found.join(known, on=states, how="left", maintain_order="left")
        else:
            found = found.with_columns(keep_behavior=self.frame["keep_behavior"][0])
        keep = found["keep_behavior"]
        prob = np.where(keep.is_null().to_numpy(), np.nan, found["prob"].fill_null(0.0).to_numpy())
        return prob, keep.fill_null(False).to_numpy(writable=True)

    def read(self, episodes: Episodes) -> ActionProbs:
        return self.reader()(episodes)

    def of_pairs(self, pairs: pl.DataFrame) -> ActionProbs:
        found, kept = self.lookup(pairs)
        return ActionProbs(np.nan_to_num(found), keep=kept | np.isnan(found))

    def reader(self) -> Reader:
        """It looks each pair up only once."""
        probs, keep, known = np.empty(0), np.empty(0, bool), 0

        def read(episodes: Episodes) -> ActionProbs:
            nonlocal probs, keep, known
            pairs, count = episodes.pairs, episodes.codes.pairs.count
            if known < count:
                new = self.of_pairs(episodes.codes.pair_labels(np.arange(known, count)))
                probs, keep = grown(probs, count), grown(keep, count)
                probs[known:count], keep[known:count], known = new.values, new.keep, count
            return ActionProbs(probs.take(pairs), keep=keep.take(pairs) if keep.any() else None)

        return read

    def distribution(self, states: pl.DataFrame) -> pl.DataFrame:
        key, rows = self.states, self.frame.filter(~pl.col("keep_behavior"), pl.col("prob") > 0)
        if not key:
            return _numbered(states).join(rows.select("action", "prob"), how="cross", maintain_order="left")
        # No column of a state is called keep_behavior.
        given = states.select(key).cast(rows[:0, key].schema).with_row_index("keep_behavior")
        found = given.join(rows.drop("keep_behavior"), key, maintain_order="left_right")
        return found.select(pl.col("keep_behavior").cast(pl.Int64).alias("state"), "action", "prob")

    def settled(self, pairs: pl.DataFrame, log: str, missing_states: str) -> Self:
        """Given all the log's pairs: itself if it covers them, or a respelling that needs another pass."""
        respelled = self.spelled_like(pairs) if pl.String in pairs.dtypes else self
        if not respelled.frame.equals(self.frame):
            return respelled
        if missing_states == "error" and (missing := np.isnan(self.lookup(pairs)[0])).any():
            states = pairs.drop("action").filter(pl.Series(missing)).unique(maintain_order=True)
            raise MclogError(
                f"{self.name} lacks {counted(states.height, 'state')} that {log} visits (first: "
                f"{shown(states.row(0, named=True))}). Add them, or keep the logging policy there with "
                "--missing-states behavior."
            )
        return self

    def spelled_like(self, labels: pl.DataFrame) -> Self:
        """Respell text as in the like-named columns of `labels`, where it is only typed another way.

        That is letter case, a full stop or a ligature. A value stays as it is where the log has several
        such spellings, or the change would merge two rows.
        """
        frame = self.frame
        for name in (*self.states, "action"):
            if name not in labels.columns or frame.schema[name] != pl.String:
                continue
            logged = canonical(labels[name].drop_nulls().unique().cast(pl.String)).unique()
            if name == "action":
                self._refuse_lookalikes(logged.sort())
            logged = logged.filter(loose(logged).is_unique())
            respelled = loose(frame[name]).replace_strict(loose(logged), logged, default=frame[name])
            key = pl.struct(*self.states, *(["action"] if name == "action" else []))
            keys = frame.with_columns(respelled).select(key=key, was=frame[name])
            merges = keys.select(pl.col("was").n_unique().over("key") > 1).to_series()
            frame = frame.with_columns(frame[name].zip_with(merges, respelled))
        return replace(self, frame=frame)

    def _refuse_lookalikes(self, logged: pl.Series) -> None:
        """An action that the table never names has probability 0, which a slip of the pen must not earn."""
        named, bare = self.frame["action"].drop_nulls().unique(), loose(logged)
        # As keys or moves, single letters in two cases are two actions.
        alike = bare.is_duplicated() & bare.is_in(loose(named).implode()) & (bare.str.len_chars() > 1)
        doubtful = logged.filter((alike | (bare == "")) & ~logged.is_in(named.implode()))
        if len(doubtful):
            others = logged.filter((bare == loose(doubtful)[0]) & (logged != doubtful[0]))
            beside = f" beside '{shown(others[0])}'" if len(others) else ""
            raise MclogError(
                f"{self.name} never names the action '{shown(doubtful[0])}', which the log has{beside}. "
                "Correct the log or, if it is an action of its own, give it a row, even with prob 0."
            )
