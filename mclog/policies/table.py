"""Policy tables as people write them: read, matched to a log's states and actions, and checked."""

import operator
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from mclog.errors import MclogError
from mclog.io.dtypes import is_text, plain
from mclog.io.labels import canonical
from mclog.io.output import write_tables
from mclog.io.selection import folded
from mclog.io.sheets import header_hint
from mclog.io.source import open_source
from mclog.io.values import (
    NOWHERE,
    as_flags,
    as_probabilities,
    as_text,
    fields,
    in_type,
    refuse_rounded,
    typed_out,
)
from mclog.log.layout import state_name
from mclog.policies.targets import TABLE_COLUMNS, PolicyTable
from mclog.wording import counted, listed, shown

_RECORDED = ("learned_from", "bins")
_STATE = ("state", "states", "obs", "observation", "observations")
_ACTION = ("action", "actions")
_PROB = (
    *("prob", "probs", "probability", "probabilities", "proba", "p", "pi", "π", "target_prob"),
    *("action_prob", "action_probability", "percent", "percentage", "pct", "%"),
)
_RESULTS = {"value", "ci_low", "ci_high", "visits", "mean_return", "ordinary", "weighted", "ess", "margin"}
_ROW_NUMBERS = r"|index|unnamed: 0|__index_level_\d+__"
_ACTION_HEADER = r"^(?:(?:p|pi|prob|probability|action)[ _:]+(.+)|(?:p|pi|prob)\((.+)\))$"
# Half-precision softmax outputs miss 1 by the least; past the most, a row is likelier lost than rounded.
_LEAST_SLACK = 0.001
_MOST_SLACK = 0.04


@dataclass(frozen=True)
class PolicyFile:
    """A policy as it was written, before any log says what its values mean."""

    name: str
    paths: list[str]
    recorded: dict[str, str]
    table: pl.DataFrame = field(repr=False)
    from_pairs: bool = False  # a flat dict: {state: action}, or {action: prob} for a log with no state

    def typed(self, states: pl.Schema, action: pl.DataType, action_name: str = "action") -> PolicyTable:
        """Match the columns and values to a log's, check the probabilities, and normalise them."""
        table = self.table
        if self.from_pairs and not states:
            table = table.rename({"state": "action", "action": "prob"})
        try:
            if clash := [name for name in states if name in TABLE_COLUMNS]:
                raise MclogError(f"a state's column cannot be called {clash[0]}. Rename it in the log.")
            written = _entries(table, list(states), action_name)
            written = _with_one_spelling(written) if "learned_from" in self.recorded else written
            return PolicyTable(self.name, _checked(written, states, action))
        except MclogError as error:
            raise MclogError(f"{self.name}: {error}") from error


def load_policy(source: object) -> PolicyFile:
    """Read a path, a frame, or a dict: `{state: action}` or `{state: {action: prob}}`."""
    if isinstance(source, Mapping):
        return _from_dict(source)
    if (pandas := sys.modules.get("pandas")) and isinstance(source, pandas.Series):
        if len(repeats := source.index[source.index.duplicated()]):
            raise MclogError(f"the policy: its index has {shown(repeats[0])} more than once. Keep one.")
        return _from_dict(source.to_dict())
    with open_source(source) as opened:
        selection = opened.select(dict.fromkeys(opened.columns, "raw"))
        frames = [frame for part in selection.parts for frame in part.frames()]
    table = pl.DataFrame([plain(column) for column in pl.concat(frames, rechunk=True)])
    table = table.cast({pl.Categorical: pl.String})
    return PolicyFile(opened.name if opened.paths else "the policy", opened.paths, _recorded(table), table)


def write_policy(frame: pl.DataFrame, path: str | PathLike[str]) -> None:
    """Write a policy in the format that the path's extension names. `load_policy` reads it back the same."""
    if Path(path).suffix.lower() == ".xlsx":
        for column in (column.cast(pl.String) for column in frame if is_text(column.dtype)):
            if len(lost := column.filter(column.str.contains(r"^$|^\s|\s$"))):
                raise MclogError(
                    f"{path}: the {shown(column.name)} '{shown(lost[0])}' is empty or has outer spaces, and "
                    "would not read back the same from a workbook. Write Parquet or CSV."
                )
        # A sheet keeps 16 digits of a number, and a state may need 17.
        frame = frame.with_columns(pl.col(pl.Float64).exclude("prob").cast(pl.String))
    write_tables({path: frame})


def _recorded(table: pl.DataFrame) -> dict[str, str]:
    notes = {folded(c.name): as_text(c.drop_nulls().unique()) for c in table if folded(c.name) in _RECORDED}
    return {name: values[0] for name, values in notes.items() if len(values) == 1}


def _from_dict(policy: Mapping[Any, Any]) -> PolicyFile:
    """Every value goes through its text, so that one dict may mix types as a typed file does."""
    if not policy:
        raise MclogError("the policy: the dict is empty.")
    if "action" in policy and all(isinstance(column, list) for column in policy.values()):
        if len({len(column) for column in policy.values()}) > 1:
            raise MclogError("the policy: the dict's columns differ in length.")
        cells = {str(name): [typed_out(cell) for cell in column] for name, column in policy.items()}
        return load_policy(pl.DataFrame(cells, schema=dict.fromkeys(cells, pl.String)))
    rows = [
        (typed_out(state), typed_out(action), typed_out(prob))
        for state, choice in policy.items()
        for action, prob in (
            (choice or {None: None}).items() if isinstance(choice, Mapping) else [(choice, 1)]
        )
    ]
    table = pl.DataFrame(rows, schema=dict.fromkeys(("state", "action", "prob"), pl.String), orient="row")
    flat = not any(isinstance(choice, Mapping) for choice in policy.values())
    return PolicyFile("the policy", [], {}, table.drop("prob") if flat else table, flat)


# Which column holds what: one row a pair (the long form), or one column an action (the wide form)


@dataclass(frozen=True)
class _Entries:
    """A policy's cells in the long form, with states and actions still as they were written."""

    states: list[pl.Series]
    action: pl.Series
    prob: pl.Series
    keep_behavior: pl.Series
    row: pl.Series  # of the table, from 1
    if_repeated: str = ""  # what else in the table may explain a pair that comes twice
    if_unsound: str = ""  # how the table was read, for when that reading fails
    certain: bool = False  # there were no probabilities: one action a state

    def gathered(self, rows: pl.Series, action: pl.Series, prob: pl.Series) -> "_Entries":
        """The states of these rows, with other actions and probabilities."""
        states = [column.gather(rows) for column in self.states]
        keep, row = self.keep_behavior.gather(rows), self.row.gather(rows)
        return replace(self, states=states, action=action, prob=prob, keep_behavior=keep, row=row)


class _Columns:
    """The columns of a table that have no role yet."""

    def __init__(self, table: pl.DataFrame) -> None:
        self.free = {column.name: column for column in table}
        self.present = f"The policy's columns are: {listed(table.columns)}.{header_hint(table.columns)}"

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
            for inner in parent.struct.unnest():
                path = f"{parent.name}.{inner.name}"
                # The log puts state_ before a field whose own name a result table needs.
                for name in (inner.name, path, f"state_{inner.name}"):
                    self.free.setdefault(name, inner)
                if isinstance(inner.dtype, pl.Struct):
                    pending.append(inner.alias(path))


def _key(name: str) -> str:
    """`Probability (%)` is `probability`, and `Keep behavior` is `keep_behavior`."""
    return re.sub(r"(?<=\w)[ _]*(%|\(%\)|\[%\])$", "", folded(name)).replace(" ", "_")


def _entries(table: pl.DataFrame, states: list[str], action_name: str) -> _Entries:
    """Find the roles in `table`, for a log with those state columns and that name for the action."""
    columns = _Columns(pl.DataFrame([_named_as_in_log(column, states, table.columns) for column in table]))
    keys = _state_columns(columns, states)
    keep = columns.take(("keep_behavior", "keep_behaviour"))
    keep = pl.repeat(False, table.height, eager=True) if keep is None else as_flags(keep).fill_null(False)
    for name in _RECORDED:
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
        return _from_wide(_Entries(keys, row, row, keep, row, reading, reading), others)
    unused = listed(column.name for column in others)
    hint = f" These columns are no part of the log's state, and were not used: {unused}." if others else ""
    if prob is not None:
        return _Entries(keys, action, as_probabilities(prob), keep, row, hint)
    _refuse_misnamed(others)
    hint = f" To give a state several actions, add a column named prob.{hint}"
    return _Entries(keys, action, pl.ones(table.height, eager=True), keep, row, hint, certain=True)


def _named_as_in_log(column: pl.Series, states: list[str], present: list[str]) -> pl.Series:
    """A log's state column `value` is `state_value` in its results, and a policy may use either name."""
    name = state_name(column.name.strip())
    is_own = column.name in (*TABLE_COLUMNS, *_RECORDED)
    return column.alias(name) if name in states and name not in present and not is_own else column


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


def _from_wide(rows: _Entries, actions: list[pl.Series]) -> _Entries:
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
    names = pl.Series("action", [prob.name.strip() for prob in probs])
    stacked = pl.concat([prob.alias("prob") for prob in probs])
    return rows.gathered(row, names.gather(column), stacked.gather(column * len(rows.row) + row))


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


# Matching the cells to the log's types, and checking them


def _checked(written: _Entries, states: pl.Schema, action: pl.DataType) -> pl.DataFrame:
    for column in (*written.states, written.action, written.prob):
        if column.has_nulls():
            rows = written.row.filter(column.is_null()).unique().sort()
            raise MclogError(
                f"{shown(column.name)} is empty in {counted(len(rows), 'row')} (first: row {rows[0]:,}). "
                "Fill it in, or remove the row."
            )
    keys = [
        _matched(column, dtype, "").alias(name)
        for column, (name, dtype) in zip(written.states, states.items(), strict=True)
    ]
    # Headers such as p_0 can only be decoration when the log's actions are numbers.
    spelled = written.action
    if written.if_unsound and action.is_numeric():
        spelled = spelled.str.replace(f"(?i){_ACTION_HEADER}", "$1$2")
    cells = pl.DataFrame(
        {
            "state": pl.DataFrame(keys).to_struct() if keys else pl.zeros(len(spelled), eager=True),
            "action": _matched(spelled, action, written.if_unsound),
            "spelled": spelled,
            "prob": written.prob,
            "keep_behavior": written.keep_behavior,
            "row": written.row,
        }
    )
    if keys:
        cells = cells.filter(pl.all_horizontal(key.is_not_null() for key in keys))
    if cells.is_empty():
        raise MclogError(f"no row is a state that the log's columns {listed(states)} could hold.")
    _refuse_repeats(cells, written)
    cells = _normalised(cells, written)
    return cells.select(*([pl.col("state").struct.unnest()] if keys else []), *TABLE_COLUMNS)


def _with_one_spelling(written: _Entries) -> _Entries:
    """Release 0.1.0 learned a row for each spelling of a label, where they are one label here.

    Such actions add up. Such a state acts as its plain spelling does, or else as its first.
    """
    labels = [*written.states, written.action]
    seen = [canonical(column) for column in labels]
    if all(map(operator.is_, seen, labels)):
        return written
    spelled, state = (pl.DataFrame([written.row * 0, *some[:-1]]).hash_rows() for some in (labels, seen))
    cells = pl.DataFrame({"spelled": spelled, "state": state, "action": seen[-1], "prob": written.prob})
    chosen = pl.col("spelled").sort_by(pl.col("spelled") != pl.col("state"), maintain_order=True).first()
    cells = cells.with_row_index().filter(pl.col("spelled") == chosen.over("state"))
    cells = cells.group_by("state", "action", maintain_order=True).agg(pl.first("index"), pl.sum("prob"))
    return written.gathered(cells["index"], cells["action"], cells["prob"])


def _matched(column: pl.Series, dtype: pl.DataType, hint: str) -> pl.Series:
    if column.dtype == pl.String and not dtype.is_float():
        refuse_rounded(column, NOWHERE, is_id=False)
    values = canonical(in_type(canonical(column), dtype))
    if values.null_count() == len(values):
        raise MclogError(
            f"no value of {shown(column.name)} ({listed(as_text(column).unique(maintain_order=True), 5)}) "
            f"can match the log's, which are of type {dtype}. Write them as the log does.{hint}"
        )
    return values


def _first(cells: pl.DataFrame, **details: str) -> str:
    """Where the first of some faulty cells is. `details` has a word for each further column to show."""
    cell = cells.row(0, named=True)
    state = [shown(cell["state"])] if isinstance(cell["state"], dict) else []
    more = [f"{word} {shown(cell[column])}" for word, column in details.items()]
    return "first: " + ", ".join([*state, f"row {cell['row']:,}", *more])


def _refuse_repeats(cells: pl.DataFrame, written: _Entries) -> None:
    # Without probabilities a state has one row, whatever its action.
    unmatched = pl.when(pl.col("action").is_null()).then("spelled")
    key = pl.struct("state") if written.certain else pl.struct("state", "action", unmatched)
    if count := len(repeats := cells.filter(~key.is_first_distinct())):
        raise MclogError(
            f"each {'state' if written.certain else 'pair of state and action'} must come once, but there "
            f"{'is' if count == 1 else 'are'} {counted(count, 'repeat')} "
            f"({_first(repeats, action='spelled')}).{written.if_repeated}"
        )
    keep = pl.col("keep_behavior")
    if len(mixed := cells.filter(keep != keep.first().over("state"))):
        raise MclogError(
            f"keep_behavior must be the same on all the rows of a state, but is not ({_first(mixed)})."
        )


def _normalised(cells: pl.DataFrame, written: _Entries) -> pl.DataFrame:
    prob = pl.col("prob")
    cells = cells.with_columns(group=pl.col("row").first().over("state"))
    # A running sum adds in row order, so the digits are the same on every run.
    cells = cells.with_columns(total=prob.cum_sum().last().over("group"))
    whole = 100 if cells.select(pl.col("total").is_between(90, 110).mean() >= 0.5).item() else 1
    if len(outside := cells.filter(~prob.is_between(0, whole * (1 + 1e-6)))):
        raise MclogError(
            f"a probability must be in [0, {whole}], but is not in {counted(outside.height, 'cell')} "
            f"({_first(outside, action='spelled', value='prob')}).{written.if_unsound}"
        )
    slack = _rounding_slack(prob / whole, "group")
    if len(unsound := cells.filter((pl.col("total") / whole - 1).abs() > slack)):
        raise MclogError(
            f"the probabilities of a state must sum to {whole}, but do not in "
            f"{counted(unsound['group'].n_unique(), 'state')} ({_first(unsound, sum='total')}). "
            f"Add any missing action, or give more digits.{written.if_unsound}"
        )
    return cells.with_columns(prob / pl.col("total"))


def _rounding_slack(prob: pl.Expr, state: str) -> pl.Expr:
    """How far a state's sum may be from 1: half a unit of its last decimal place for each entry.

    The last place is the second at the coarsest, so 0.33 three times passes and 0.5 + 0.4 does not.
    """
    unit = pl.lit(0.0)
    for places in (4, 3, 2):
        rounded = ((prob - prob.round(places)).abs() < 1e-7).all().over(state)
        unit = pl.when(rounded).then(10.0**-places).otherwise(unit)
    return (unit / 2 * (prob > 0).sum().over(state)).clip(_LEAST_SLACK, _MOST_SLACK) + 1e-6
