"""A function of the states, or a fitted classifier, as a target."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints
from mclog.errors import MclogError
from mclog.io.labels import canonical, loose
from mclog.io.values import in_type
from mclog.log.batch import Batch
from mclog.log.bins import is_vector
from mclog.log.codes import plain_text
from mclog.log.episodes import ActionProbs, Episodes
from mclog.log.layout import state_name
from mclog.log.roles import matching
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
    # The state's columns that the log declares to be categories. Other text is given as plain text.
    categories: Mapping[str, pl.DataType] = field(default_factory=dict)
    # The function sees the numbers behind the bins, so a binned state does not tell what it does.
    binned: bool = False

    def distribution(self, states: pl.DataFrame) -> pl.DataFrame | None:
        return None if self.binned else self.on_features(states)

    def choices(self, batch: Batch) -> pl.DataFrame:
        return self.on_features(batch.features)

    def on_features(self, states: pl.DataFrame) -> pl.DataFrame:
        """`distribution`, for states with no bins."""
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

    def read(self, episodes: Episodes) -> ActionProbs:
        logged, found = plain_text(episodes.batch.frame["action"]), []
        for first, answer in self._answers(episodes.batch.features):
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
            part = states.slice(first, MOST_STATES).cast(pl.Schema(self.categories), strict=False)
            with _model_lock:
                given = self.function(part)
            try:
                answer = _read_answer(given, getattr(_owner(self.function), "classes_", None))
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


class Classifier:
    """A fitted model in scikit-learn's style, as a function that gives it states as it was fitted on them."""

    def __init__(self, model: Any) -> None:
        self.model, self.__name__ = model, type(model).__name__
        if (classes := getattr(model, "classes_", None)) is None:
            raise MclogError(
                f"{self.__name__} is not a fitted classifier: it has no classes_. Fit it, or give a function "
                "that turns its predictions into actions."
            )
        self.classes_ = classes

    def __call__(self, states: pl.DataFrame) -> Any:
        names = feature_names(self.model)
        inputs = self._frame(states, names) if names else self._array(states)
        return getattr(self.model, "predict_proba", self.model.predict)(inputs)

    def _frame(self, states: pl.DataFrame, names: list[str]) -> Any:
        found = {name: matching(state_name(name), states.columns) for name in names}
        if missing := [name for name, columns in found.items() if len(columns) != 1]:
            raise MclogError(
                f"{self.__name__} was fitted on {listed(missing, 8)}, which the state "
                f"({listed(states.columns, 8)}) lacks. Name all its features with --state."
            )
        frame = pl.DataFrame({name: states[column] for name, (column,) in found.items()})
        return frame.to_pandas() if "pandas" in sys.modules else frame

    def _array(self, states: pl.DataFrame) -> Any:
        parts = [np.array(c.to_list(), float) if is_vector(c.dtype) else c.to_numpy() for c in states]
        array = np.column_stack([part.reshape(states.height, -1) for part in parts])
        wanted: Any = getattr(self.model, "n_features_in_", array.shape[1])
        if wanted != array.shape[1]:
            raise MclogError(
                f"{self.__name__} was fitted on {counted(wanted, 'feature')}, but the state "
                f"({listed(states.columns, 8)}) has {array.shape[1]:,}. Name them, in order, with --state."
            )
        return array


def _owner(function: Any) -> Any:
    """The model whose method the function is, or else the function."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__self__", function)


def feature_names(model: object) -> list[str]:
    """The columns that a model was fitted on, if it knows them. One of its methods will do for it."""
    names = [str(name) for name in getattr(_owner(model), "feature_names_in_", ())]
    # LightGBM makes up such names for the columns of an array.
    return [] if names[:1] == ["Column_0"] else names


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
