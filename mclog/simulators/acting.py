"""From a user's policy to a probability for each of a problem's pairs."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats
from mclog.errors import MclogError
from mclog.io.selection import folded
from mclog.log.bins import Edges, binned, element, is_vector, recorded_edges, split_name
from mclog.log.layout import RESERVED, state_name
from mclog.policies.functions import Classifier, FunctionTarget
from mclog.policies.rules import RuleList
from mclog.policies.table import PolicyFile, load_policy
from mclog.policies.targets import PolicyTable
from mclog.simulators.cells import Kind, column
from mclog.simulators.problem import StateActions, flat, positions, spelled
from mclog.wording import listed

REMEMBERED_STATES = 100_000


class ActingPolicy:
    """A table, a function of states, a classifier, or `uniform`. `missing_states` is `error` or `uniform`."""

    def __init__(self, source: object, missing_states: str) -> None:
        self.uniform = source is None or (isinstance(source, str) and source.strip().casefold() == "uniform")
        self.name, self.fills = "uniform", missing_states == "uniform"
        self.function: Callable[[pl.DataFrame], Any] | None = None
        self.file: PolicyFile | None = None
        self._bins: Edges = {}
        if callable(source) or hasattr(type(source), "predict") or hasattr(type(source), "predict_proba"):
            self.function = source if callable(source) else Classifier(source)
            called = getattr(self.function, "__name__", "<lambda>")
            self.name = called.replace("<lambda>", "the policy function")
        elif not self.uniform:
            self.file = load_policy(source)
            self.name = self.file.name
            self._bins = recorded_edges(self.file.recorded.get("bins", "{}"), self.name)
        self.paths = self.file.paths if self.file else []
        # For each binned column: the elements that are cut, or None for the column itself, and their edges.
        self._cuts: dict[str, list[tuple[int | None, list[float]]]] = defaultdict(list)
        for name, edges in self._bins.items():
            self._cut(name, edges)
        self._table: PolicyTable | None = None
        self._rules: RuleList | None = None
        self._remembered: dict[Hashable, tuple[Floats, Bools]] = {}

    def keys(self, states: pl.Series) -> pl.DataFrame:
        """States as the table knows them: in the bins that it was learned on, and by the fields it names."""
        keys = flat(states)
        if self.file is None:
            return keys
        rules = self._rules or self._read_rules(self.file, keys.columns)
        if keys.columns == ["state"] and self._cuts:  # the log may have called it something else, such as obs
            keys = keys.rename({"state": next(iter(self._cuts))})
        if rules:
            return rules.keys(keys)
        if self._bins:
            keys = self._binned(keys)
        named = {folded(state_name(name.strip())) for name in self.file.table.columns}
        fields = [name for name in keys.columns if folded(name) in named]
        others = named - {*map(folded, fields), *map(state_name, RESERVED)}
        # Any other column may be a misspelled field, and then the table must not pass for a coarser one.
        return keys.select(fields) if fields and not others else keys

    def over(self, choices: StateActions) -> tuple[Floats, Bools]:
        """π(a|s), which is NaN in a state that the table lacks, and `keep_behavior`, for each pair."""
        prob, keep = choices.uniform, np.zeros(len(choices.uniform), bool)
        if self.uniform:
            return prob, keep
        keys, actions = self.keys(choices.states), choices.actions.gather(choices.pair_action)
        with _without_a_log():
            if self.function is not None:
                rows = FunctionTarget(self.name, self.function, actions.dtype).on_features(keys)
                # The last column takes the actions that the problem lacks.
                table = np.zeros((keys.height, len(choices.actions) + 1))
                cells = rows["state"].to_numpy(), positions(rows["action"], choices.actions)
                np.add.at(table, cells, rows["prob"].to_numpy())
                prob = table[choices.pair_state, choices.pair_action]
            elif self.file is not None:
                if self._table is None:
                    typed = self.file.typed(keys.schema, actions.dtype)
                    self._table = typed.spelled_like(keys).spelled_like(choices.actions.to_frame("action"))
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

    def in_state(self, state: Any, kind: Kind, actions: list[int]) -> tuple[Floats, Bools]:
        """`over` the actions of one cell, for states that are too many to list beforehand."""
        if (key := self._signature(state)) not in self._remembered:
            if len(self._remembered) == REMEMBERED_STATES:
                self._remembered.clear()
            choices = StateActions.of_all(column("state", [state], kind), pl.Series(actions))
            self._remembered[key] = self.over(choices)
        return self._remembered[key]

    def lacks(self, states: pl.Series, index: int = 0) -> MclogError:
        state = spelled((flat if self._rules else self.keys)(states.slice(int(index), 1)))
        return MclogError(
            f"{self.name} has no row for state {state}, which episodes reach. "
            "Add it, or act at random in such states with --missing-states uniform."
        )

    def _read_rules(self, file: PolicyFile, fields: list[str]) -> RuleList | None:
        """A table of rules acts on their numbers. Its thresholds cut states as the edges of bins do."""
        if rules := RuleList.of(file, fields):
            self._rules, self.file = rules, rules.numbered
            for condition in (condition for rule in rules.rules for condition in rule):
                edges = [math.nextafter(condition.value, math.inf)] if condition.test in ("<=", ">") else []
                self._cut(condition.feature, edges)
        return rules

    def _cut(self, name: str, edges: list[float]) -> None:
        base, index = split_name(name)
        self._cuts[base].append((index, edges))

    def _binned(self, states: pl.DataFrame) -> pl.DataFrame:
        for base, cuts in self._cuts.items():
            field = states.to_series() if states.width == 1 else states.get_column(base, default=None)
            if not all(_holds_numbers(field, index) for index, _ in cuts):
                raise MclogError(
                    f"{self.name} cuts {listed(self._bins)} into bins, but the states here have no such "
                    f"numbers (first: {spelled(states)}). Was it learned on another problem?"
                )
        return binned(states, self._bins).with_columns(pl.col(pl.Enum).cast(pl.String))

    def _signature(self, state: Any) -> Hashable:
        """A value that two cells share only if they are acted on alike, at a small part of `keys`' cost."""
        if self.uniform:
            return None
        if isinstance(state, dict):
            return tuple(self._places(name, value) for name, value in state.items())
        return self._places(None, state)

    def _places(self, field: str | None, value: Any) -> Hashable:
        """A field's bins. Where the state has no fields, every cut is of the state itself."""
        cuts = self._cuts.get(field) if field else [cut for cuts in self._cuts.values() for cut in cuts]
        try:
            numbers = [(value if index is None else value[index], edges) for index, edges in cuts or ()]
            return tuple(-1 if math.isnan(x) else bisect_right(edges, x) for x, edges in numbers) or repr(
                value
            )
        except (TypeError, IndexError):  # text, or else `keys` says what is wrong
            return repr(value)


def _holds_numbers(field: pl.Series | None, index: int | None) -> bool:
    if field is None or is_vector(field.dtype) != (index is not None):
        return False
    values = field if index is None else element(field, index)
    return values.dtype.is_numeric() and values.null_count() < len(values)


@contextmanager
def _without_a_log() -> Iterator[None]:
    """A policy's checks speak of a log and of its reading options, and here there is neither."""
    try:
        yield
    except MclogError as error:
        message = re.sub(r", or name the log's state with --state| Name [^.]* with --state\.", "", str(error))
        raise MclogError(re.sub(r"\bthe log(?='s| does)", "the problem", message)) from error
