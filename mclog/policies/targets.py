"""Policies that give their probability of each logged action: a column, a table, or a function."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats
from mclog.errors import MclogError
from mclog.log.batch import Batch
from mclog.log.codes import CodedBatch, with_plain_text
from mclog.policies.matching import in_type
from mclog.policies.table import PolicyTable
from mclog.stats.growth import grown
from mclog.stats.weights import Scaled, from_logarithms, scaled
from mclog.wording import listed, shown


class ActionProbs(NamedTuple):
    """A policy's probability of each row's action. Where `keep` holds, it acts as the logging policy did."""

    values: Floats
    logarithm: bool = False
    keep: Bools | None = None

    @np.errstate(all="ignore")
    def logarithms(self) -> Floats:
        return self.values if self.logarithm else np.log(self.values)

    def probabilities(self) -> Floats:
        return np.exp(self.values) if self.logarithm else self.values


def ratios(target: ActionProbs, behavior: ActionProbs) -> Scaled:
    """π(Aₜ|Sₜ) / b(Aₜ|Sₜ)."""
    if target.logarithm or behavior.logarithm or behavior.values.min() < 1e-200:
        ratio = from_logarithms(target.logarithms() - behavior.logarithms())
    else:
        ratio = scaled(target.values / behavior.values)
    if target.keep is not None:
        ratio.mantissa[target.keep] = 1.0
        ratio.scale[target.keep[: len(ratio.scale)]] = 0
    return ratio


# A reader serves the batches of one summary, in one thread, so it may remember that summary's codes.
Reader = Callable[[CodedBatch], ActionProbs]


@dataclass(frozen=True)
class ColumnTarget:
    name: str
    column: str  # of a batch
    logarithm: bool

    def reader(self) -> Reader:
        return lambda coded: ActionProbs(coded.batch.numbers(self.column), self.logarithm)


@dataclass(frozen=True)
class TableTarget:
    """A state that the table lacks keeps the logging policy. Whether it may is decided after the pass."""

    name: str
    table: PolicyTable

    def reader(self) -> Reader:
        probabilities, keep, known = np.empty(0), np.empty(0, bool), 0

        def read(coded: CodedBatch) -> ActionProbs:
            nonlocal probabilities, keep, known
            pairs, count = coded.pairs, coded.codes.pairs.count
            if known < count:
                found, kept = self.table.lookup(coded.codes.pair_labels(np.arange(known, count)))
                probabilities, keep = grown(probabilities, count), grown(keep, count)
                probabilities[known:count], keep[known:count] = np.nan_to_num(found), kept | np.isnan(found)
                known = count
            return ActionProbs(probabilities.take(pairs), keep=keep.take(pairs) if keep.any() else None)

        return read


@dataclass(frozen=True)
class UniformTarget:
    name: str
    actions: pl.Series

    def reader(self) -> Reader:
        return lambda coded: ActionProbs(np.full(coded.batch.steps, 1 / len(self.actions)))


# A user's model need not be safe to call from two threads.
_model_lock = threading.Lock()


@dataclass(frozen=True)
class FunctionTarget:
    """From a frame of states to a probability for each action, or to one action for each state."""

    name: str
    function: Callable[[pl.DataFrame], Any]

    def reader(self) -> Reader:
        return lambda coded: ActionProbs(self._of_logged(coded.batch))

    def _of_logged(self, batch: Batch) -> Floats:
        logged = with_plain_text(batch.frame.select("action"))["action"]
        actions, table = self.distribution(with_plain_text(batch.states), logged.dtype)
        known = actions.is_not_null().arg_true()
        places = logged.replace_strict(actions.gather(known), known, default=None).cast(pl.Int64)
        found = table[np.arange(batch.steps), places.fill_null(0).to_numpy()]
        return np.where(places.is_null().to_numpy(), 0.0, found)

    def distribution(self, states: pl.DataFrame, dtype: pl.DataType) -> tuple[pl.Series, Floats]:
        """The actions, in the log's type, and their probabilities, with a row for each state."""
        with _model_lock:
            answer = self.function(states)
        try:
            names, table = _columns(answer)
        except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
            raise MclogError(
                f"{self.name} must give probabilities or actions, but gave {shown(answer)}."
            ) from error
        actions = in_type(names, dtype)
        if actions.null_count() == len(actions) or (names.dtype.is_float() and actions.has_nulls()):
            raise MclogError(
                f"{self.name} gave the actions {listed(names, 5)}, but the log's are of type {dtype}. "
                "Return a frame or a dict with a column of probabilities named after each action."
            )
        if len(table) != states.height:
            raise MclogError(
                f"{self.name} was given {states.height:,} states, but answered for {len(table):,}."
            )
        totals = table.sum(axis=1)
        if len(wrong := np.flatnonzero(~((np.abs(totals - 1) < 5e-3) & (table >= 0).all(axis=1)))):
            raise MclogError(
                f"{self.name} must give probabilities in [0, 1] that sum to 1, but gave "
                f"{listed(table[wrong[0]].tolist(), 8)} for {shown(states.row(int(wrong[0]), named=True))}."
            )
        return actions, table / totals[:, None]


def _columns(answer: Any) -> tuple[pl.Series, Floats]:
    if isinstance(answer, Mapping) or hasattr(answer, "columns"):
        names = list(answer if isinstance(answer, Mapping) else answer.columns)
        columns = np.broadcast_arrays(*(np.asarray(answer[name], float) for name in names))
        return pl.Series([str(name) for name in names]), np.column_stack(columns)
    array = np.asarray(answer)
    if array.ndim == 2:
        return pl.Series(range(array.shape[1])), array.astype(float)
    actions, chosen = np.unique(array, return_inverse=True)
    return pl.Series(actions.tolist()), (chosen.reshape(-1, 1) == np.arange(len(actions))).astype(float)


Target = ColumnTarget | TableTarget | UniformTarget | FunctionTarget
