"""Other layouts, brought to one row for each decision with the reward that followed it."""

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats, Ints
from mclog.io.dtypes import is_text
from mclog.log.batch import Batch
from mclog.log.faults import Fault, absent, missing_value


def _has_gaps(column: pl.Series) -> bool:
    return column.has_nulls() or column.dtype.is_float()


def closing_rows(batch: Batch) -> Ints:
    """Last rows that only show the state in which an episode ended."""
    frame, reward_is_next = batch.frame, batch.layout.reading.get("reward_row") == "next"
    if not reward_is_next and ("action" not in frame or not _has_gaps(frame["action"])):
        return np.empty(0, np.int64)
    lasts = batch.lasts[batch.lengths > 1]
    if reward_is_next:
        return lasts
    return lasts[absent(frame["action"].gather(lasts))]


def closing_faults(batch: Batch, closing: Ints) -> list[Fault]:
    """Dropping those rows must lose no reward."""
    if batch.layout.reading.get("reward_row") == "next":
        name = batch.layout.source_of("reward")
        stray = batch.firsts[np.nan_to_num(batch.reward[batch.firsts]) != 0]
        rule = f"with --reward-row next, {name} must be null or 0 on an episode's first row"
        alone = batch.firsts[batch.lengths == 1]
        return [
            Fault(
                "stray_reward",
                rule,
                stray,
                "reward",
                "If rewards are on their action's row, drop the option.",
            ),
            Fault(
                "no_next_row",
                "with --reward-row next, an episode needs two rows",
                alone,
                None,
                "Remove them.",
            ),
        ]
    if not len(closing):
        return []
    way_out = "Fill them in or, if each reward is written on the row after its action, use --reward-row next."
    rewarded = closing[np.nan_to_num(batch.reward[closing]) != 0]
    return [missing_value(batch, "action", rewarded)._replace(way_out=way_out)]


def without_closing_rows(batch: Batch, closing: Ints) -> Batch:
    """Drop them. The decision before each takes over its end flags."""
    frame, layout = batch.frame, batch.layout
    kept: Bools = np.ones(batch.steps, bool)
    kept[closing] = False
    moved = []
    for flag in layout.flags:
        raised = closing[frame[flag].gather(closing).fill_null(False).to_numpy()]
        moved.append(frame[flag].clone().scatter(raised - 1, True))
    if layout.reading.get("reward_row") == "next":
        # An episode of one row is a fault already: its own cell only keeps it from being reported twice.
        moved.append(frame["reward"].shift(-1).scatter(batch.lasts, 0.0))
    frame = frame.with_columns(moved).filter(pl.Series(kept))
    return Batch(frame, batch.offsets - closing.searchsorted(batch.offsets), layout)


def _positions(actions: pl.Series) -> Floats:
    """NaN for an action that is no number."""
    if is_text(actions.dtype):
        actions = actions.cast(pl.String)
    elif not (actions.dtype.is_numeric() or actions.dtype == pl.Boolean):
        return np.full(len(actions), np.nan)
    return actions.cast(pl.Float64, strict=False).to_numpy()


def with_plain_numbers(batch: Batch) -> tuple[Batch, list[Fault]]:
    """Negate a cost, and from the probabilities of all actions pick that of the one taken."""
    frame, changed, faults = batch.frame, [], []
    for name in batch.layout.chances:
        if frame[name].dtype == pl.List:
            actions = _positions(frame["action"])
            fits = (
                (actions >= 0) & (actions < frame[name].list.len().to_numpy()) & (actions == actions.round())
            )
            rule = f"the action must be a position, from 0, in the list {batch.layout.source_of(name)}"
            rows = np.flatnonzero(~fits & ~absent(frame["action"]) & frame[name].is_not_null().to_numpy())
            faults.append(
                Fault("action_not_listed", rule, rows, "action", "Log the taken action's probability.")
            )
            places = pl.Series(np.where(fits, actions, 0).astype(np.int64))
            changed.append(frame[name].list.get(places, null_on_oob=True))
    if "cost" in batch.layout.roles:
        changed.append(pl.Series("reward", 0.0 - batch.reward))
    return Batch(frame.with_columns(changed), batch.offsets, batch.layout) if changed else batch, faults
