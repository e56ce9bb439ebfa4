"""Other layouts, brought to one row for each decision, with one plain value in each role."""

from collections.abc import Callable

import numpy as np
import polars as pl
import pyarrow as pa

from mclog.compiled import Bools, Floats, Ints
from mclog.io.dtypes import is_text
from mclog.io.labels import canonical
from mclog.log.batch import Batch
from mclog.log.bins import as_lists, is_vector
from mclog.log.faults import Fault, absent, absent_actions, missing_value
from mclog.log.layout import EXTRA, STATE, UNUSED_FLAG, WRITTEN_ACTION
from mclog.options import option

# Takes note of a fault in the rows of a batch.
Record = Callable[[Batch, Fault], None]

_TREATED = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "treat", "treated", "treatment"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "control", "untreated", "placebo"), False),
}
# An item of a list in text, such as ["a", "b"] or a|b.
_ITEM = r""""[^"]*"|'[^']*'|[^,;|\[\](){}\s][^,;|\[\](){}]*"""


def reshaped(batch: Batch, closing: Ints, record: Record) -> Batch:
    """The batch without its `closing` rows, and with each role's column as formulas expect it."""
    layout = batch.layout
    reward_row = layout.reading.get("reward_row")
    place_rewards = {"next": _from_next_row, "last": _from_last_row}.get(reward_row or "", _from_own_row)
    rewards = (place_rewards(batch, name, closing, record) for name in layout.rewards.values())
    batch = batch.with_columns(column for column in rewards if column is not None)
    if len(closing):
        batch = _without_closing_rows(batch, closing)
    batch = batch.with_columns(_respelled_labels(batch))
    plain = [
        _of_logged_action(batch, name, record)
        for name in layout.chances
        if isinstance(batch.columns[name].dtype, pl.List)
    ]
    if layout.roles.given_as.get("reward") == "cost":
        plain.append(pl.Series("reward", 0.0 - batch.reward))
    if "behavior_prob" in layout.chances and "behavior_prob" in layout.roles.given_as:
        plain.append(_from_treatment_prob(batch, record))
    if "unit" in layout.roles and (batch.frame["unit"].has_nulls() or batch.frame["unit"].dtype.is_float()):
        plain.append(_known_units(batch))
    if "target_action" in layout.roles:
        plain.append(_target_actions(batch, record))
    if "available" in layout.roles:
        plain.append(_available_actions(batch, record))
    return batch.with_columns(plain)


def closing_rows(batch: Batch) -> Ints:
    """Last rows that only show the state in which an episode ended."""
    frame, layout = batch.columns, batch.layout
    if layout.reading.get("reward_row") == "next":
        closes = np.ones(len(batch), bool)
    elif layout.roles.closing_flag:
        closes = batch.flagged("terminated") | batch.flagged("truncated")
    elif "action" in frame and (frame["action"].has_nulls() or frame["action"].dtype.is_float()):
        closes = absent_actions(frame["action"].gather(batch.lasts))
    else:
        return np.empty(0, np.int64)
    return batch.lasts[closes & (batch.lengths > 1)]


def doubtful_rows(batch: Batch, closing: Ints) -> Fault:
    """The closing rows that look like decisions. They are a fault unless the rest of the log clears them."""
    layout, reward = batch.layout, batch.reward[closing]
    reward_row = layout.reading.get("reward_row")
    if flag := layout.roles.closing_flag:
        # RLDS says to ignore their reward. But some logs with its names write rewards on the next row, and
        # some a success on the last. Both have no reward on any first row.
        name = layout.roles[flag]
        rule = f"a row with {name} holds no decision in RLDS, so its reward would be lost"
        way_out = (
            "If rewards are written on the row after their action, use --reward-row next. If the row is a "
            f"decision, use {option(flag, name)}. If its reward means nothing, use --reward-row same."
        )
        rewarded = (np.nan_to_num(reward) != 0) & (reward_row is None)
        return Fault("stray_reward", rule, closing[rewarded], "reward", way_out)
    # With a reward and a chance of having been chosen, the action may just be missing. If every episode
    # ends in such a row, it is a layout.
    chosen = np.zeros(len(closing), bool)
    for role, ends in (("behavior_prob", (0, 1)), ("behavior_logp", (-np.inf, 0))):
        if role in batch.frame and batch.frame[role].dtype != pl.List and not layout.roles.constants:
            chances = batch.numbers(role)[closing]
            chosen |= (ends[0] < chances) & (chances < ends[1])
    return missing_value(batch, "action", closing[chosen & (reward == 0) & (reward_row != "next")])


def _from_own_row(batch: Batch, name: str, closing: Ints, record: Record) -> None:
    """Rewards stay where they are, so dropping the closing rows must lose none."""
    if flag := batch.layout.roles.closing_flag:
        alone = batch.firsts[(batch.lengths == 1) & ~batch.endless]
        rule = f"a row with {batch.layout.roles[flag]} holds no decision, so an episode needs one before it"
        record(
            batch, Fault("no_next_row", rule, alone if name == "reward" else alone[:0], None, "Remove them.")
        )
    elif len(closing):
        rewarded = closing[np.nan_to_num(batch.numbers(name)[closing]) != 0]
        way_out = (
            "Fill them in or, if each reward is written on the row after its action, use --reward-row next."
        )
        record(batch, missing_value(batch, "action", rewarded)._replace(way_out=way_out))


def _from_next_row(batch: Batch, name: str, closing: Ints, record: Record) -> pl.Series:
    stray = batch.firsts[np.nan_to_num(batch.numbers(name)[batch.firsts]) != 0]
    rule = (
        f"with --reward-row next, {batch.layout.source_of(name)} must be null or 0 on an episode's first row"
    )
    way_out = "If rewards are on their action's row, drop the option."
    record(batch, Fault("stray_reward", rule, stray, name, way_out))
    if name == "reward":
        rule = "with --reward-row next, an episode needs two rows"
        record(batch, Fault("no_next_row", rule, batch.firsts[batch.lengths == 1], None, "Remove them."))
    return batch.frame[name].shift(-1).scatter(batch.lasts, 0.0)


def _from_last_row(batch: Batch, name: str, closing: Ints, record: Record) -> pl.Series:
    """An episode's one outcome, as the reward of its last decision. Every earlier reward is 0."""
    written, closed = batch.numbers(name), batch.episode_of(closing)
    outcomes, decisions = written[batch.lasts], batch.lasts.copy()
    decisions[closed] -= 1
    # A closing row may hold the outcome, or may come after it.
    after = closed[(np.nan_to_num(outcomes[closed]) == 0) & ~np.isnan(written[closing - 1])]
    outcomes[after] = written[decisions[after]]
    differs = (np.nan_to_num(written) != 0) & (written != np.repeat(outcomes, batch.lengths))
    rule = (
        f"with --reward-row last, {batch.layout.source_of(name)} must be null, 0 or the last row's value on "
        "an episode's other rows"
    )
    way_out = "If each step has a reward of its own, drop the option."
    record(batch, Fault("stray_reward", rule, np.flatnonzero(differs), name, way_out))
    rewards = np.zeros(batch.steps)
    rewards[decisions] = outcomes
    return pl.Series(name, rewards)


def _without_closing_rows(batch: Batch, closing: Ints) -> Batch:
    """The decision before each takes over its flags."""
    frame, layout = batch.frame, batch.layout
    kept: Bools = np.ones(batch.steps, bool)
    kept[closing] = False
    moved = []
    for flag in (*layout.flags, *(UNUSED_FLAG + name for name in layout.roles.unused_flags)):
        raised = closing[frame[flag].gather(closing).fill_null(False).to_numpy()]
        moved.append(frame[flag].clone().scatter(raised - 1, True))
    frame = frame.with_columns(moved).filter(pl.Series(kept))
    return Batch(frame, batch.offsets - closing.searchsorted(batch.offsets), layout)


def _respelled_labels(batch: Batch) -> list[pl.Series]:
    """The columns of labels that change when labels that look alike become one."""
    segments = [EXTRA + name for name in batch.layout.needs.labels]
    changed = []
    for name, column in batch.columns.items():
        is_label = name.startswith(STATE) or name in ("action", *segments)
        if is_label and (labels := canonical(column)) is not column:
            changed += [labels, column.alias(WRITTEN_ACTION)] if name == "action" else [labels]
    return changed


def _known_units(batch: Batch) -> pl.Series:
    """A row with no unit, as before a visitor signs in, takes one from its episode's other rows, if any."""
    units = batch.frame["unit"]
    units = units.fill_nan(None) if units.dtype.is_float() else units
    known, sources = np.flatnonzero(units.is_not_null().to_numpy()), batch.firsts.copy()
    sources[batch.episode_of(known)] = known
    return units.zip_with(units.is_not_null(), units.gather(np.repeat(sources, batch.lengths)))


def _positions(actions: pl.Series) -> Floats:
    """NaN for an action that is no number."""
    if is_text(actions.dtype):
        actions = actions.cast(pl.String)
    elif not (actions.dtype.is_numeric() or actions.dtype == pl.Boolean):
        return np.full(len(actions), np.nan)
    return actions.cast(pl.Float64, strict=False).to_numpy()


def _of_logged_action(batch: Batch, name: str, record: Record) -> pl.Series:
    """From the probabilities of all actions, that of the one taken."""
    lists, places = batch.frame[name], _positions(batch.frame["action"])
    fits = (places >= 0) & (places < lists.list.len().to_numpy()) & (places == places.round())
    rule = f"the action must be a position, from 0, in the list {batch.layout.source_of(name)}"
    rows = np.flatnonzero(~fits & ~absent(batch.frame["action"]) & lists.is_not_null().to_numpy())
    record(batch, Fault("action_not_listed", rule, rows, "action", "Log the taken action's probability."))
    return lists.list.get(pl.Series(np.where(fits, places, 0).astype(np.int64)), null_on_oob=True)


def _from_treatment_prob(batch: Batch, record: Record) -> pl.Series:
    """b(Aₜ|Sₜ) is p where the action is the treatment, and 1 − p where it is not."""
    actions, given = batch.frame["action"], batch.numbers("behavior_prob")
    taken = _positions(actions)
    if is_text(actions.dtype):
        words = actions.cast(pl.String).str.to_lowercase()
        taken = _positions(words.replace_strict(_TREATED, default=None, return_dtype=pl.Boolean))
    unknown = (taken != 0) & (taken != 1)
    rule = "with --treatment-prob, the action must be 0 or 1, false or true, or control or treatment"
    way_out = "Write it so, or name each row's probability of its own action with --behavior-prob."
    record(batch, Fault("not_two_actions", rule, np.flatnonzero(unknown), "action", way_out))
    chances = np.where(taken == 1, given, 1 - given)
    impossible = ((chances <= 0) | (chances > 1)) & ~unknown
    rule = f"{batch.layout.roles['behavior_prob']} must be in [0, 1], and leave the logged action a chance"
    record(
        batch,
        Fault("bad_probability", rule, np.flatnonzero(impossible), "behavior_prob", "Mend the logging."),
    )
    return pl.Series("behavior_prob", np.where(impossible | unknown, 1.0, chances))


def _as_actions(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Values in the type of the log's actions, and null where it cannot hold them."""
    if is_text(dtype) and not values.dtype.is_nested():
        return canonical(values if values.dtype == dtype else values.cast(pl.String)).cast(
            dtype, strict=False
        )
    if is_text(values.dtype) and dtype.is_numeric():
        values = values.cast(pl.String).cast(dtype, strict=False)
    elif is_text(values.dtype) and dtype == pl.Boolean:
        values = values.cast(pl.String).str.to_lowercase().replace_strict(_TREATED, default=None)
    try:
        actions = values.cast(dtype, strict=False)
        if values.dtype == dtype or dtype.is_float() or dtype.is_nested():
            return actions
        return actions.scatter((actions.cast(values.dtype, strict=False) != values).arg_true(), None)
    except pl.exceptions.PolarsError:
        return pl.Series(values.name, dtype=dtype).extend_constant(None, len(values))


def _target_actions(batch: Batch, record: Record) -> pl.Series:
    given, logged = batch.frame["target_action"], batch.frame["action"]
    actions = _as_actions(given, logged.dtype)
    foreign = actions.is_null() & given.is_not_null()
    rule = f"{batch.layout.roles['target_action']} must hold actions of the log's type, {logged.dtype}"
    way_out = "Write them as the log writes its own."
    record(batch, Fault("foreign_action", rule, np.flatnonzero(foreign.to_numpy()), "target_action", way_out))
    return logged.zip_with(foreign, actions).alias("target_action") if foreign.any() else actions


def _available_actions(batch: Batch, record: Record) -> pl.Series:
    """Each row's number of actions, or a list of them in the type of the log's actions."""
    given, source = as_lists(batch.frame["available"]), batch.layout.roles["available"]
    if "action" not in batch.frame or not (is_text(given.dtype) or is_vector(given.dtype)):
        counts = _positions(given) if given.dtype.is_numeric() else np.zeros(batch.steps)
        fits = (counts >= 1) & (counts < 2**62) & (counts == counts.round())
        rule = f"{source} must list each row's possible actions, or count them"
        record(batch, Fault("bad_available", rule, np.flatnonzero(~fits & ~absent(given)), "available"))
        return pl.Series("available", np.where(fits, counts, 1).astype(np.int64)).scatter(
            np.flatnonzero(absent(given)), None
        )
    logged = batch.frame["action"]
    lists = _lists_of_actions(given, logged.dtype)
    sizes = lists.list.len().fill_null(0).to_numpy()
    items, rows = (
        lists.explode(empty_as_null=False, keep_nulls=False),
        np.repeat(np.arange(batch.steps), sizes),
    )
    listed = np.bincount(rows[items.eq_missing(logged.gather(rows)).to_numpy()], minlength=batch.steps)
    known = ~absent(lists) & ~absent_actions(logged)
    rule = f"{source} must list actions of the log's type, {logged.dtype}"
    record(batch, Fault("bad_available", rule, np.flatnonzero(absent(lists) & ~absent(given)), "available"))
    rule = f"the action must be among those in {source}"
    record(
        batch,
        Fault("action_not_available", rule, np.flatnonzero(known & (listed == 0)), "available"),
    )
    rule = f"{source} must list each action once"
    twice = np.flatnonzero(known & (lists.list.n_unique().fill_null(0).to_numpy() < sizes))
    record(batch, Fault("bad_available", rule, twice, "available", "Write a mask as true and false."))
    return lists.list.drop_nulls() if items.has_nulls() and not absent(given).any() else lists


def _lists_of_actions(given: pl.Series, dtype: pl.DataType) -> pl.Series:
    """From lists of actions, from text that spells such lists, or from masks of true and false."""
    if is_text(given.dtype):
        texts = given.cast(pl.String)
        distinct = texts.unique().drop_nulls()
        items = distinct.str.extract_all(r"[^,;|\[\](){}\s]+" if dtype.is_numeric() else _ITEM)
        items = items.list.eval(pl.element().str.strip_chars().str.strip_chars("\"'"))
        places = texts.replace_strict(distinct, pl.int_range(len(distinct), eager=True), default=None)
        return _lists_of_actions(items, dtype).gather(places.cast(pl.UInt32)).alias("available")
    if given.dtype == pl.List(pl.Boolean) and dtype != pl.Boolean:
        given = given.list.eval(pl.element().arg_true())
    # Arrow keeps the items of all lists in one array, which is converted whole.
    lists = given.rechunk().to_arrow()
    items = _as_actions(pl.Series(lists.values), dtype).to_arrow()
    converted = pa.LargeListArray.from_arrays(lists.offsets.to_numpy(), items, mask=lists.is_null())
    return pl.Series("available", converted).cast(pl.List(dtype))
