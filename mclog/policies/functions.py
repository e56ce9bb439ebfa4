"""A function of the states, or a fitted classifier, as a target."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints
from mclog.errors import MclogError
from mclog.io.labels import canonical, loose
from mclog.io.values import in_type
from mclog.log.codes import with_plain_text
from mclog.log.episodes import ActionProbs, Reader
from mclog.policies.targets import Policy
from mclog.wording import counted, listed, shown

# A function is given no more states than this at once.
MOST_STATES = 10_000
# A user's model need not be safe to call from two threads.
_model_lock = threading.Lock()


class _Answer(NamedTuple):
    """In state i, action `actions[places[i, j]]` has the probability `probs[i, j]`."""

    actions: pl.Series
    places: Ints
    probs: Floats
    positional: bool = False  # the actions are only the numbers of an array's columns


@dataclass(frozen=True)
class FunctionTarget(Policy):
    """From a frame of states to a probability for each action, or to one action for each state."""

    function: Callable[[pl.DataFrame], Any]
    action_type: pl.DataType

    def reader(self) -> Reader:
        return lambda coded: self._of_logged(with_plain_text(coded.batch.states), coded.batch.frame["action"])

    def lookup(self, pairs: pl.DataFrame) -> ActionProbs | None:
        return self._of_logged(pairs.drop("action"), pairs["action"])

    def distribution(self, states: pl.DataFrame) -> pl.DataFrame:
        parts = [
            pl.DataFrame(
                {
                    "state": first + np.arange(len(probs)).repeat(probs.shape[1]),
                    "action": actions.gather(places.ravel()),
                    "prob": probs.ravel(),
                }
            ).filter(pl.col("prob") > 0)
            for first, (actions, places, probs, _) in self._answers(states)
        ]
        return pl.concat(parts)

    def _of_logged(self, states: pl.DataFrame, logged: pl.Series) -> ActionProbs:
        logged, found = with_plain_text(logged.to_frame()).to_series(), []
        for first, answer in self._answers(states):
            taken, named = logged.slice(first, len(answer.probs)), answer.actions.drop_nulls().unique()
            numbers = pl.int_range(len(named), eager=True)
            own, given = (a.replace_strict(named, numbers, default=None) for a in (taken, answer.actions))
            if own.has_nulls():
                self._refuse_unnamed(taken.filter(own.is_null()).unique().sort(), answer)
            same = given.fill_null(-1).to_numpy()[answer.places] == own.fill_null(-2).to_numpy()[:, None]
            found.append((answer.probs * same).sum(axis=1))
        return ActionProbs(np.concatenate(found))

    def _refuse_unnamed(self, logged: pl.Series, answer: _Answer) -> None:
        """A logged action that an answer never names has probability 0, which a slip must not earn."""
        way_out = "Return a frame or a dict with a column of probabilities named after each action."
        if answer.positional:
            raise MclogError(
                f"{self.name} gave {counted(len(answer.actions), 'column')} with no names, which stand for "
                f"the actions 0 to {len(answer.actions) - 1}, but the log has {listed(logged.to_list(), 5)}. "
                f"{way_out} For a fitted classifier, give the model itself as the target."
            )
        if logged.dtype == pl.String:
            # As keys or moves, single letters in two cases are two actions.
            named = answer.actions.drop_nulls()
            alike = loose(logged).is_in(loose(named).implode()) & (loose(logged).str.len_chars() > 1)
            if alike.any():
                action = logged.filter(alike)
                given = named.filter(loose(named) == loose(action)[0])
                raise MclogError(
                    f"{self.name} gave the action '{shown(given[0])}', "
                    f"but the log has '{shown(action[0])}'. Spell them alike or, if they are two actions, "
                    "give a probability for each."
                )

    def _answers(self, states: pl.DataFrame) -> Iterator[tuple[int, _Answer]]:
        """Checked answers in the log's type, each with the number of its first state."""
        for first in range(0, states.height, MOST_STATES):
            part = states.slice(first, MOST_STATES)
            with _model_lock:
                given = self.function(part)
            try:
                answer = _read_answer(given, _classes(self.function))
            except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
                raise MclogError(
                    f"{self.name} must give probabilities or actions, but gave {shown(given)}."
                ) from error
            yield first, self._checked(answer, part)

    def _checked(self, answer: _Answer, states: pl.DataFrame) -> _Answer:
        names, probs = answer.actions, answer.probs
        actions = canonical(in_type(names, self.action_type))
        if actions.null_count() == len(actions) or (names.dtype.is_float() and actions.has_nulls()):
            raise MclogError(
                f"{self.name} gave the actions {listed(names, 5)}, but the log's are of type "
                f"{self.action_type}. Return a frame or a dict with a column of probabilities named after "
                "each action."
            )
        if len(probs) != states.height:
            raise MclogError(
                f"{self.name} was given {states.height:,} states, but answered for {len(probs):,}."
            )
        totals = probs.sum(axis=1)
        if len(wrong := np.flatnonzero(~((np.abs(totals - 1) < 5e-3) & (probs >= 0).all(axis=1)))):
            raise MclogError(
                f"{self.name} must give probabilities in [0, 1] that sum to 1, but gave "
                f"{listed(probs[wrong[0]].tolist(), 8)} for {shown(states.row(int(wrong[0]), named=True))}."
            )
        return answer._replace(actions=actions, probs=probs / totals[:, None])


def _classes(function: Any) -> Any:
    """The actions of a classifier's columns, if the function is that classifier or one of its methods."""
    while isinstance(function, partial):
        function = function.func
    return getattr(getattr(function, "__self__", function), "classes_", None)


def _read_answer(given: Any, classes: Any) -> _Answer:
    # pandas numbers the columns of a bare array with a RangeIndex.
    if isinstance(given, Mapping) or (hasattr(given, "columns") and not hasattr(given.columns, "step")):
        names = list(given if isinstance(given, Mapping) else given.columns)
        probs = np.column_stack(np.broadcast_arrays(*(np.asarray(given[name], float) for name in names)))
        actions, positional = pl.Series([str(name) for name in names]), False
    elif (array := np.asarray(given)).ndim == 2:
        probs, positional = array.astype(float), classes is None
        actions = pl.Series(range(probs.shape[1]) if positional else np.asarray(classes).tolist())
    else:
        chosen, places = np.unique(array, return_inverse=True)
        return _Answer(pl.Series(chosen.tolist()), places.reshape(-1, 1), np.ones((places.size, 1)))
    return _Answer(actions, np.broadcast_to(np.arange(len(actions)), probs.shape), probs, positional)
