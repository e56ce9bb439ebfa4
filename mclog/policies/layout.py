"""Which column of a policy table holds what: one row a pair (long), or one column an action (wide)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from mclog.errors import MclogError
from mclog.io.selection import folded
from mclog.io.spelling import as_flags
from mclog.log.layout import state_name
from mclog.policies.matching import fields
from mclog.policies.probabilities import as_probabilities
from mclog.wording import listed, shown

RECORDED = ("learned_from", "bins")
_STATE = ("state", "states", "obs", "observation", "observations")
_ACTION = ("action", "actions")
_PROB = (
    *("prob", "probs", "probability", "probabilities", "proba", "p", "pi", "π", "target_prob"),
    *("action_prob", "action_probability", "percent", "percentage", "pct", "%"),
)
_RESULTS = {"value", "ci_low", "ci_high", "visits", "mean_return", "ordinary", "weighted", "ess", "margin"}
_ROW_NUMBERS = r"|index|unnamed: 0|__index_level_\d+__"
_ACTION_HEADER = r"^(?:(?:p|pi|prob|probability|action)[ _:]+(.+)|(?:p|pi|prob)\((.+)\))$"


@dataclass(frozen=True)
class Entries:
    """A policy's cells in the long form, with states and actions still as they were written."""

    states: list[pl.Series]
    action: pl.Series
    prob: pl.Series
    keep_behavior: pl.Series
    row: pl.Series  # of the table, from 1
    if_repeated: str = ""  # what else in the table may explain a pair that comes twice
    if_unsound: str = ""  # how the table was read, for when that reading fails
    certain: bool = False  # there were no probabilities: one action a state


class _Columns:
    """The columns of a table that have no role yet."""

    def __init__(self, table: pl.DataFrame) -> None:
        self.free = {column.name: column for column in table}
        self.present = f"The policy's columns are: {listed(table.columns)}."

    def take(self, names: Sequence[str]) -> pl.Series | None:
        """The column with the first of the names; failing that, the only one with any of the others."""
        if names[0] in self.free:
            return self.free.pop(names[0])
        for wanted in (names[:1], names[1:]):
            keys = {_key(name) for name in wanted}
            found = [name for name in self.free if _key(name) in keys]
            if len(found) > 1:
                raise MclogError(f"the columns {listed(found)} could each be {shown(names[0])}. Keep one.")
            if found:
                return self.free.pop(found[0])
        return None

    def unnest(self) -> None:
        """Let the fields of each struct stand as columns too, plainly named and as `struct.field`."""
        pending = [column for column in self.free.values() if isinstance(column.dtype, pl.Struct)]
        while pending:
            parent = pending.pop()
            for field in parent.struct.unnest():
                path = f"{parent.name}.{field.name}"
                # The log puts state_ before a field whose own name a result table needs.
                for name in (field.name, path, f"state_{field.name}"):
                    self.free.setdefault(name, field)
                if isinstance(field.dtype, pl.Struct):
                    pending.append(field.alias(path))


def _key(name: str) -> str:
    """`Probability (%)` is `probability`, and `Keep behavior` is `keep_behavior`."""
    return re.sub(r"(?<=\w)[ _]*(%|\(%\)|\[%\])$", "", folded(name)).replace(" ", "_")


def entries(table: pl.DataFrame, states: list[str], action_name: str) -> Entries:
    """Find the roles in `table`, for a log with those state columns and that name for the action."""
    columns = _Columns(pl.DataFrame([_named_as_in_log(column, states, table.columns) for column in table]))
    keys = _state_columns(columns, states)
    keep = columns.take(("keep_behavior", "keep_behaviour"))
    keep = pl.repeat(False, table.height, eager=True) if keep is None else as_flags(keep).fill_null(False)
    for name in RECORDED:
        if (note := columns.take((name,))) is not None and note.drop_nulls().n_unique() > 1:
            raise MclogError(f"{name} must be the same on every row. Do not join two learned policies.")
    action = columns.take((_ACTION[0], action_name, *_ACTION[1:]))
    prob = columns.take(_PROB)
    row = pl.int_range(1, table.height + 1, eager=True)
    others = [c for n, c in columns.free.items() if not re.fullmatch(_ROW_NUMBERS, folded(n))]
    others = [column for column in others if not column.dtype.is_nested()]
    if prob is None:
        _refuse_estimates(others, keys, action)
    if action is None:
        missing = f"there is no column {' or '.join(dict.fromkeys(['action', shown(action_name)]))}"
        others = [column for column in others if _has_numbers(column)]
        if prob is not None and _key(prob.name) not in ("p", "pi"):
            raise MclogError(f"{missing}. {columns.present}")
        others += [] if prob is None else [prob]
        if len(others) < 2:
            raise MclogError(f"{missing}, nor a column of probabilities for each action. {columns.present}")
        reading = f" As {missing}, each of these was read as an action: {listed(c.name for c in others)}."
        return _from_wide(Entries(keys, row, row, keep, row, reading, reading), others)
    unused = listed(column.name for column in others)
    hint = f" These columns are no part of the log's state, and were not used: {unused}." if others else ""
    if prob is not None:
        return Entries(keys, action, as_probabilities(prob), keep, row, hint)
    _refuse_misnamed(others)
    hint = f" To give a state several actions, add a column named prob.{hint}"
    return Entries(keys, action, pl.ones(table.height, eager=True), keep, row, hint, certain=True)


def _named_as_in_log(column: pl.Series, states: list[str], present: list[str]) -> pl.Series:
    """A log's state column `value` is `state_value` in its results, and a policy may use either name."""
    name = state_name(column.name.strip())
    is_own = column.name in ("action", "prob", "keep_behavior", *RECORDED)
    return column.alias(name) if name in states and name not in present and not is_own else column


def bare_actions(action: pl.Series) -> pl.Series:
    """The headers `p_0`, `P(1)` and `action 2` of a wide table, as the numbers they stand for."""
    return action.str.replace(f"(?i){_ACTION_HEADER}", "$1$2")


def _state_columns(columns: _Columns, states: list[str]) -> list[pl.Series]:
    own = set(columns.free)
    columns.unnest()
    found = [columns.take((name,)) for name in states]
    columns.free = {name: column for name, column in columns.free.items() if name in own}
    if states and all(column is None for column in found) and (whole := columns.take(_STATE)) is not None:
        if len(states) == 1:
            return [whole]
        parts = fields(whole, states)
        if parts[states[0]].is_not_null().any():
            return parts.get_columns()
    if missing := [name for name, column in zip(states, found, strict=True) if column is None]:
        raise MclogError(
            f"the log's state needs a column for {listed(missing)}. {columns.present} "
            "Rename one, or name the log's state with --state."
        )
    return [column for column in found if column is not None]


def _has_numbers(column: pl.Series) -> bool:
    if column.dtype != pl.String:
        return column.dtype.is_numeric() or column.dtype == pl.Boolean
    return bool(column.str.contains(r"^\P{L}*\d([eE][+-]?\d+)?\P{L}*$").any())


def _from_wide(rows: Entries, actions: list[pl.Series]) -> Entries:
    try:
        # An empty cell is an action that the state lacks; the sum shows whether one was forgotten.
        probs = [as_probabilities(column).fill_null(0.0) for column in actions]
    except MclogError as error:
        raise MclogError(f"{error}{rows.if_unsound}") from error
    last, sums = probs[-1], pl.DataFrame(probs[:-1]).sum_horizontal()
    if folded(last.name) in ("total", "sum") and ((last - sums).abs() <= 0.05 * sums).all():
        probs.pop()
    cells = pl.int_range(len(rows.row) * len(probs), eager=True)
    row, column = cells // len(probs), cells % len(probs)
    return Entries(
        states=[state.gather(row) for state in rows.states],
        action=pl.Series("action", [prob.name.strip() for prob in probs]).gather(column),
        prob=pl.concat([prob.alias("prob") for prob in probs]).gather(column * len(rows.row) + row),
        keep_behavior=rows.keep_behavior.gather(row),
        row=rows.row.gather(row),
        if_repeated=rows.if_repeated,
        if_unsound=rows.if_unsound,
    )


def _refuse_estimates(others: list[pl.Series], states: list[pl.Series], action: pl.Series | None) -> None:
    """Scoring a table's greedy actions on the log that gave the table would flatter them."""
    if not {"visits", "mean_return"} <= {folded(column.name) for column in others}:
        return
    if action is None or not states or pl.DataFrame(states).is_duplicated().any():
        raise MclogError(
            "this is a table of estimates, as --states-out and --actions-out write, not a policy. To act on "
            "its best actions, use mclog improve, which writes a policy and scores it on held-out episodes."
        )


def _refuse_misnamed(others: list[pl.Series]) -> None:
    """With no `prob`, each listed action is certain: that must not hide probabilities under another name."""
    for column in others:
        name = folded(column.name)
        if name in _RESULTS | {"q", "q_value", "v"} or not _has_numbers(column) or column.dtype == pl.Boolean:
            continue
        if column.dtype == pl.String:
            column = column.filter(~column.str.contains(r"\p{L}{2}"))
        try:
            numbers = as_probabilities(column).drop_nulls()
        except MclogError:
            continue
        if numbers.is_between(0, 100).all() and not (numbers == 1).all():
            raise MclogError(
                f"there is no column prob, but {shown(column.name)} could hold probabilities. "
                "Name it prob if it does, and remove it if it does not."
            )
