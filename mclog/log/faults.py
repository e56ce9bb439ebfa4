"""The rules that a log's rows must keep, each first tried in a way that costs a sound log little."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from mclog.compiled import Bools, Ints
from mclog.log.batch import Batch
from mclog.log.layout import AGREES, EXTRA, KEPT, ROW, STATE
from mclog.log.problems import Problem
from mclog.log.roles import NAMES, matching, option
from mclog.wording import shown

# How far float32 rounding can push a probability past 1.
ROUNDING = 1e-6


class Fault(NamedTuple):
    code: str
    rule: str
    rows: Ints
    column: str | None  # whose value the message shows
    way_out: str = ""

    def problem(self, batch: Batch) -> Problem:
        numbers = batch.frame[ROW].to_numpy()[self.rows]
        row = int(self.rows[numbers.argmin()])
        first = batch.place(row)
        if self.column is not None:
            first += f", value {shown(batch.frame[self.column][row : row + 1].to_list()[0])}"
        return Problem(
            self.code, self.rule, len(self.rows), int(numbers.min()), batch.file(row), first, self.way_out
        )


def _following(batch: Batch, wrong: Bools) -> Ints:
    """The rows t + 1 for which wrong[t] holds, where both rows are of one episode."""
    wrong[batch.lasts[:-1]] = False
    return np.flatnonzero(wrong) + 1


def order_faults(batch: Batch, closing: Ints) -> Iterator[Fault]:
    """Faults in how rows follow one another. Until the rows are sorted, they may be mere disorder.

    The `closing` rows hold no decision, so they may come after an end flag.
    """
    layout, frame = batch.layout, batch.frame
    rows, repeats = frame[ROW].to_numpy(), []
    if layout.order == "step":
        name, steps = layout.roles["step"], frame["step"].to_numpy()
        with np.errstate(all="ignore"):
            wrong = _following(batch, np.diff(steps) != 1)
            gaps = np.where(steps[wrong] == steps[wrong - 1], 0, steps[wrong] - steps[wrong - 1])
        if len(wrong):
            clocks = [c for clock in NAMES["time"][1:] for c in matching(clock, layout.roles.present)]
            way_out = (
                f"If {name} is not a counter, order the rows with --time {clocks[0] if clocks else 'COL'}."
            )
            rule = f"{name} must not repeat within an episode"
            repeats.append(Fault("repeated_step", rule, wrong[gaps == 0], None, way_out))
            rule = f"{name} must rise by 1 within an episode, with no step skipped"
            yield Fault(
                "skipped_step", rule, wrong[(gaps > 0) | (gaps < 0)], None, f"Restore the rows. {way_out}"
            )
    elif layout.order == "time":
        times = frame["time"]
        wrong = _following(batch, (times[1:] <= times[:-1]).fill_null(False).to_numpy(writable=True))
        rule = f"{layout.roles['time']} must order the rows of an episode, with no tie"
        repeats.append(Fault("tied_time", rule, wrong, "time", "Name a finer --time, or a --step."))
        if times.dtype in (pl.Time, pl.Duration):
            yield _midnight_fault(batch)
    if layout.flags:
        ends = np.logical_or.reduce([frame[flag].fill_null(False).to_numpy() for flag in layout.flags])
        rule = f"no row may come after an episode's end ({', '.join(layout.roles[f] for f in layout.flags)})"
        way_out = "If ids are reused, give each episode its own."
        ends[closing - 1] = False
        repeats.append(Fault("row_after_end", rule, _following(batch, ends[:-1]), None, way_out))
    crossings = np.empty(0, np.int64)
    if len(layout.files) > 1 and layout.file_of(rows.min()) != layout.file_of(rows.max()):
        crossings = _following(batch, np.diff(layout.file_of(rows)) != 0)
    reused = crossings
    if layout.order or layout.flags:
        reused = crossings[np.isin(crossings, np.concatenate([crossings[:0], *(f.rows for f in repeats)]))]
    rule = "an episode id may appear in a second file only to continue its episode"
    way_out = "If each file numbers its own episodes, use --ids-per-file. If a file is a copy, leave it out."
    yield Fault("reused_ids", rule, reused, None, way_out)
    for fault in repeats:
        yield fault._replace(rows=np.setdiff1d(fault.rows, reused)) if len(reused) else fault


def _midnight_fault(batch: Batch) -> Fault:
    """Sorted by time of day, an episode that crosses midnight has a gap of most of a day."""
    hours = batch.frame["time"].cast(pl.Duration("ms")).to_physical().to_numpy() / 3.6e6
    # Durations that pass a day, or that start at 0, are time elapsed.
    clock = np.repeat((hours[batch.lasts] < 24) & (hours[batch.firsts] > 0), batch.lengths)
    rows = _following(batch, (np.diff(hours) > 20) & (clock[1:] | (batch.frame["time"].dtype == pl.Time)))
    rule = f"{batch.layout.roles['time']} has no date, so it must not leap by over 20 hours within an episode"
    way_out = "If episodes cross midnight, add the date. If these are times elapsed, write them as numbers."
    return Fault("ambiguous_time", rule, rows, "time", way_out)


def absent(column: pl.Series) -> Bools:
    """Null or NaN, at any depth."""
    if isinstance(column.dtype, pl.Struct):
        return np.logical_or.reduce([column.is_null().to_numpy(), *map(absent, column.struct.unnest())])
    if isinstance(column.dtype, pl.List | pl.Array):
        lists = column.arr.to_list() if isinstance(column.dtype, pl.Array) else column
        found = column.is_null().to_numpy(writable=True)
        inner = np.flatnonzero(absent(lists.explode(empty_as_null=False, keep_nulls=False)))
        if len(inner):
            found[lists.list.len().fill_null(0).cum_sum().to_numpy().searchsorted(inner, "right")] = True
        return found
    return (column.is_nan().fill_null(True) if column.dtype.is_float() else column.is_null()).to_numpy()


def value_faults(batch: Batch) -> Iterator[Fault]:
    layout = batch.layout
    numbers = {"reward", *layout.chances, *(EXTRA + name for name in layout.needs.numbers)}
    for column in batch.frame:
        name, dtype = column.name, column.dtype
        if name.startswith(KEPT) or (layout.needs.unchecked_chances and name in layout.chances):
            continue
        if name.startswith(AGREES):
            role, twin = name.removeprefix(AGREES).split(":", 1)
            rule = f"{layout.roles[role]} and {twin} could each be the {role} column, so they must agree"
            rows = np.flatnonzero(~column.to_numpy())
            yield Fault("ambiguous_role", rule, rows, None, f"Choose one with {option(role)} COL.")
        elif name in numbers:
            yield from _number_faults(batch, name)
        elif (name != "action" or layout.needs.actions) and (
            column.has_nulls() or dtype.is_float() or dtype.is_nested()
        ):
            yield missing_value(batch, name, np.flatnonzero(absent(column)))
    if {"behavior_prob", "behavior_logp"} <= layout.chances.keys() and not layout.needs.unchecked_chances:
        with np.errstate(all="ignore"):
            apart = np.abs(np.log(batch.numbers("behavior_prob")) - batch.numbers("behavior_logp")) > 1e-3
            apart &= (
                np.abs(batch.numbers("behavior_prob") - np.exp(batch.numbers("behavior_logp"))) > ROUNDING
            )
        rule = f"{layout.roles['behavior_logp']} must be the logarithm of {layout.roles['behavior_prob']}"
        way_out = "Name the right one with --behavior-prob or --behavior-logp."
        yield Fault("disagreeing_probabilities", rule, np.flatnonzero(apart), "behavior_logp", way_out)


def missing_value(batch: Batch, name: str, rows: Ints) -> Fault:
    way_out = "Fill them in, or remove those episodes whole."
    if name == "reward" and len(rows) and np.isin(rows, batch.firsts).all() and batch.steps > len(batch):
        way_out += " If a reward is written on the row after its action, use --reward-row next."
    elif name.startswith(STATE):
        way_out += " The policy's value alone needs no state: --no-tables."
    return Fault(
        "missing_value", f"{batch.layout.source_of(name)} must not be null or NaN", rows, name, way_out
    )


def _number_faults(batch: Batch, name: str) -> Iterator[Fault]:
    layout, values = batch.layout, batch.numbers(name)
    source, logged = layout.source_of(name), name.startswith("behavior")
    largest = float(np.finfo(float).max)
    low, high, allowed = -largest, largest, "finite"
    if layout.chances.get(name):
        low, allowed = (low, "finite") if logged else (-np.inf, "below infinity")
        if not layout.reading.get("density"):
            high, allowed = ROUNDING, "finite and at most 0" if logged else "at most 0"
    elif name in layout.chances:
        low, allowed = (5e-324, "finite and above 0") if logged else (0.0, "finite and at least 0")
        if not layout.reading.get("density"):
            high, allowed = 1 + ROUNDING, "in (0, 1]" if logged else "in [0, 1]"
    if low <= values.min() and values.max() <= high:
        return
    yield missing_value(batch, name, np.flatnonzero(np.isnan(values)))
    rows = np.flatnonzero((values < low) | (values > high))
    if name not in layout.chances:
        yield Fault(
            "infinite_value", f"{source} must be finite", rows, name, "Replace them with finite numbers."
        )
    elif len(rows):
        first, role = values[rows[0]], "behavior" if logged else "target"
        if first < 0 and not layout.chances[name]:
            way_out = f"If these are logarithms, use --{role}-logp {source}."
        elif first > high and not layout.reading.get("density"):
            way_out = "If these are densities of continuous actions, use --density."
        else:
            way_out = "An action that was logged had a chance of being taken: mend the logging."
        yield Fault("bad_probability", f"{source} must be {allowed}", rows, name, way_out)
