"""A policy as a table: read, matched to a log's states and actions, checked, and looked up."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mclog.errors import MclogError
from mclog.io.dtypes import is_text, plain
from mclog.io.output import write_tables
from mclog.io.selection import folded
from mclog.io.source import open_source
from mclog.policies.layout import RECORDED, Entries, bare_actions, entries
from mclog.policies.matching import as_text, in_type, typed_out
from mclog.policies.probabilities import rounding_slack
from mclog.wording import counted, listed, shown

_OWN_COLUMNS = ("action", "prob", "keep_behavior")


@dataclass(frozen=True)
class PolicyTable:
    """π(a|s) in a log's terms.

    `frame` has the state's columns, `action`, `prob` (summing to 1 in each state) and `keep_behavior`.
    A null action is one that the log's type cannot hold: its probability is never-logged mass.
    """

    name: str
    frame: pl.DataFrame

    @property
    def states(self) -> list[str]:
        """The names of the state's columns."""
        return [name for name in self.frame.columns if name not in _OWN_COLUMNS]

    def lookup(self, pairs: pl.DataFrame) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """π(a|s) and keep_behavior for each pair, in order: 0 for an absent action, NaN if the state is."""
        states, key = self.states, [*self.states, "action"]
        found = pairs.select(pl.col(name).cast(self.frame.schema[name]) for name in key)
        found = found.join(self.frame.drop("keep_behavior"), on=key, how="left", maintain_order="left")
        if states:
            known = self.frame.select(*states, "keep_behavior").unique(states)
            found = found.join(known, on=states, how="left", maintain_order="left")
        else:
            found = found.with_columns(keep_behavior=self.frame["keep_behavior"][0])
        keep = found["keep_behavior"]
        prob = np.where(keep.is_null().to_numpy(), np.nan, found["prob"].fill_null(0.0).to_numpy())
        return prob, keep.fill_null(False).to_numpy(writable=True)

    def spelled_like(self, labels: pl.DataFrame) -> "PolicyTable":
        """Respell text as in the like-named columns of `labels`, where it is only typed another way.

        That is letter case, outer spaces, a full stop or Unicode's form. A value stays as it is where the log
        has several such spellings, or the change would merge two rows.
        """
        frame = self.frame
        for name in (*self.states, "action"):
            if name not in labels.columns or frame.schema[name] != pl.String:
                continue
            logged = labels[name].drop_nulls().unique().cast(pl.String)
            if name == "action":
                self._refuse_lookalikes(logged.sort())
            logged = logged.filter(_bare(logged).is_unique())
            respelled = _bare(frame[name]).replace_strict(_bare(logged), logged, default=frame[name])
            key = pl.struct(*self.states, *(["action"] if name == "action" else []))
            keys = frame.with_columns(respelled).select(key=key, was=frame[name])
            merges = keys.select(pl.col("was").n_unique().over("key") > 1).to_series()
            frame = frame.with_columns(frame[name].zip_with(merges, respelled))
        return replace(self, frame=frame)

    def _refuse_lookalikes(self, logged: pl.Series) -> None:
        """An action that the table never names has probability 0, which a slip of the pen must not earn."""
        named, bare = self.frame["action"].drop_nulls().unique(), _bare(logged)
        # As keys or moves, single letters in two cases are two actions.
        alike = bare.is_duplicated() & bare.is_in(_bare(named).implode()) & (bare.str.len_chars() > 1)
        doubtful = logged.filter((alike | (bare == "")) & ~logged.is_in(named.implode()))
        if len(doubtful):
            others = logged.filter((bare == _bare(doubtful)[0]) & (logged != doubtful[0]))
            beside = f" beside '{shown(others[0])}'" if len(others) else ""
            raise MclogError(
                f"{self.name} never names the action '{shown(doubtful[0])}', which the log has{beside}. "
                "Correct the log or, if it is an action of its own, give it a row, even with prob 0."
            )


def _bare(text: pl.Series) -> pl.Series:
    return text.str.normalize("NFKC").str.strip_chars().str.to_lowercase().str.replace(r"(\w)\.$", "${1}")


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
            if clash := [name for name in states if name in _OWN_COLUMNS]:
                raise MclogError(f"a state's column cannot be called {clash[0]}. Rename it in the log.")
            written = entries(table, list(states), action_name)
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
    notes = {folded(c.name): as_text(c.drop_nulls().unique()) for c in table if folded(c.name) in RECORDED}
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


def _checked(written: Entries, states: pl.Schema, action: pl.DataType) -> pl.DataFrame:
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
    spelled = bare_actions(written.action) if written.if_unsound and action.is_numeric() else written.action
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
    return cells.select(*([pl.col("state").struct.unnest()] if keys else []), *_OWN_COLUMNS)


def _matched(column: pl.Series, dtype: pl.DataType, hint: str) -> pl.Series:
    values = in_type(column, dtype)
    if values.null_count() == len(values):
        raise MclogError(
            f"no value of {shown(column.name)} ({listed(as_text(column).unique(maintain_order=True), 5)}) "
            f"can match the log's, which are of type {dtype}. Write them as the log does.{hint}"
        )
    return values


def _place(cell: dict[str, Any]) -> str:
    state = cell["state"]
    return f"{shown(state)}, row {cell['row']:,}" if isinstance(state, dict) else f"row {cell['row']:,}"


def _refuse_repeats(cells: pl.DataFrame, written: Entries) -> None:
    # Without probabilities a state has one row, whatever its action.
    unmatched = pl.when(pl.col("action").is_null()).then("spelled")
    key = pl.struct("state") if written.certain else pl.struct("state", "action", unmatched)
    repeats = cells.filter(~key.is_first_distinct())
    if repeats.height:
        first = repeats.row(0, named=True)
        raise MclogError(
            f"each {'state' if written.certain else 'pair of state and action'} must come once, but there "
            f"{'is' if repeats.height == 1 else 'are'} {counted(repeats.height, 'repeat')} (first: "
            f"{_place(first)}, action {shown(first['spelled'])}).{written.if_repeated}"
        )
    mixed = cells.filter(pl.col("keep_behavior") != pl.col("keep_behavior").first().over("state"))
    if mixed.height:
        raise MclogError(
            "keep_behavior must be the same on all the rows of a state, but is not "
            f"(first: {_place(mixed.row(0, named=True))})."
        )


def _normalised(cells: pl.DataFrame, written: Entries) -> pl.DataFrame:
    prob = pl.col("prob")
    cells = cells.with_columns(group=pl.col("row").first().over("state"))
    # A running sum adds in row order, so the digits are the same on every run.
    cells = cells.with_columns(total=prob.cum_sum().last().over("group"))
    whole = 100 if cells.select(pl.col("total").is_between(90, 110).mean() >= 0.5).item() else 1
    outside = cells.filter(~prob.is_between(0, whole * (1 + 1e-6)))
    if outside.height:
        first = outside.row(0, named=True)
        raise MclogError(
            f"a probability must be in [0, {whole}], but is not in {counted(outside.height, 'cell')} (first: "
            f"{_place(first)}, action {shown(first['spelled'])}, value {shown(first['prob'])})."
            f"{written.if_unsound}"
        )
    unsound = cells.filter((pl.col("total") / whole - 1).abs() > rounding_slack(prob / whole, "group"))
    if unsound.height:
        first = unsound.row(0, named=True)
        raise MclogError(
            f"the probabilities of a state must sum to {whole}, but do not in "
            f"{counted(unsound['group'].n_unique(), 'state')} (first: {_place(first)}, sum "
            f"{shown(first['total'])}). Add any missing action, or give more digits.{written.if_unsound}"
        )
    return cells.with_columns(prob / pl.col("total"))
