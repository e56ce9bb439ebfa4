"""The rules that a log's rows must keep, each first tried in a way that costs a sound log little."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats, Ints, kernel
from mclog.log.batch import Batch
from mclog.log.bins import as_lists, is_vector
from mclog.log.ids import changes
from mclog.log.layout import AGREES, FEATURE, KEPT, ROW, STATE, UNUSED_FLAG, WRITTEN_ACTION
from mclog.log.roles import NAMES, ROLES, ROUNDING, matching, true_at_ends
from mclog.options import option
from mclog.wording import counted, shown


@dataclass(frozen=True)
class Problem:
    """A rule that the log breaks. `estimate` stops at the first, and `check` lists them all."""

    code: str
    rule: str  # what should hold: "reward must be finite"
    count: int  # of rows that break it
    row: int  # the first of them, counted through the whole log
    file: str
    first: str  # that row's place and value
    way_out: str = ""

    @property
    def message(self) -> str:
        breaks = "breaks" if self.count == 1 else "break"
        text = f"{self.rule}, but {counted(self.count, 'row')} {breaks} that (first: {self.first})."
        return f"{self.file}: {text} {self.way_out}".rstrip()


class Problems:
    """One problem for each rule, counted over all batches."""

    def __init__(self) -> None:
        self.found: dict[tuple[str, str], Problem] = {}

    def add(self, problem: Problem) -> None:
        key = problem.code, problem.rule
        if earlier := self.found.get(key):
            problem = replace(min(earlier, problem, key=lambda p: p.row), count=earlier.count + problem.count)
        self.found[key] = problem

    def merge(self, other: Self) -> None:
        for problem in other.found.values():
            self.add(problem)

    def listed(self) -> list[Problem]:
        """In the log's order, but first the faults that others follow from."""
        causes = ("ambiguous_role", "missing_value", "repeated_step", "reused_ids")
        rank = {code: place for place, code in enumerate(causes)}
        return sorted(self.found.values(), key=lambda p: (rank.get(p.code, len(rank)), p.row))


class Fault(NamedTuple):
    """The rows of one batch that break a rule. There may be none."""

    code: str
    rule: str
    rows: Ints
    column: str | None  # whose value the message shows
    way_out: str = ""

    def problem(self, batch: Batch) -> Problem:
        numbers = batch.numbers(ROW)[self.rows]
        row = int(self.rows[numbers.argmin()])
        first = batch.place(row)
        if self.column is not None:
            first += f", value {shown(batch.frame[self.column][row : row + 1].to_list()[0])}"
        way_out, roles = self.way_out, batch.layout.roles
        if (role := self.column) in ROLES and ROLES[role].optional:
            way_out += f" If {roles[role]} is about something else, use {option(role, 'none')}."
        count, number = len(self.rows), int(numbers.min())
        return Problem(self.code, self.rule, count, number, batch.file(row), first, way_out.strip())


def _following(batch: Batch, wrong: Bools) -> Ints:
    """The rows t + 1 for which wrong[t] holds, where both rows are of one episode."""
    wrong[batch.lasts[:-1]] = False
    return np.flatnonzero(wrong) + 1


def order_faults(batch: Batch, closing: Ints) -> Iterator[Fault]:
    """Faults in how rows follow one another. Until the rows are sorted, they may be mere disorder.

    The `closing` rows hold no decision, so they may come after an end flag.
    """
    layout, frame = batch.layout, batch.frame
    rows, repeats = batch.numbers(ROW), []
    if layout.order == "step":
        name, steps = layout.roles["step"], batch.numbers("step")
        with np.errstate(all="ignore"):
            wrong = _following(batch, steps[1:] - steps[:-1] != 1)
            gaps = np.where(steps[wrong] == steps[wrong - 1], 0, steps[wrong] - steps[wrong - 1])
        if len(wrong):
            clocks = [c for clock in NAMES["time"] for c in matching(clock, layout.roles.present)]
            by_time = option("time", clocks[0] if clocks else "COL")
            way_out = f"If {name} is not a counter, order the rows with {by_time}."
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
        way_out = (
            "If ids are reused, give each episode its own. If a flag is about something else, leave its role "
            f"empty, as in {option(layout.flags[-1], 'none')}."
        )
        ends[closing - 1] = False
        repeats.append(Fault("row_after_end", rule, _following(batch, ends[:-1]), None, way_out))
    reused = np.empty(0, np.int64)
    if len(layout.files) > 1 and layout.file_of(rows.min()) != layout.file_of(rows.max()):
        reused = _following(batch, np.diff(layout.file_of(rows)) != 0)
    if len(reused) and (layout.order or layout.flags):
        reused = reused[np.isin(reused, np.concatenate([reused[:0], *(fault.rows for fault in repeats)]))]
    if len(reused):
        rule = "an episode id may appear in a second file only to continue its episode"
        yield Fault("reused_ids", rule, reused, None, _advice_on_reused_ids(batch))
    for fault in repeats:
        yield fault._replace(rows=np.setdiff1d(fault.rows, reused)) if len(reused) else fault


def _advice_on_reused_ids(batch: Batch) -> str:
    """Numbering episodes by file is right only if the files hold different ones, each of them whole."""
    layout, frame = batch.layout, batch.frame
    cells = pl.DataFrame(column for column in frame if column.name != ROW).hash_rows()
    rows = pl.DataFrame({"file": layout.file_of(batch.numbers(ROW)), "cells": cells}).with_columns(
        episode=batch.episode_of(np.arange(batch.steps))
    )
    place = frame[layout.order] if layout.order else pl.int_range(pl.len()).over("episode", "file")
    # Each row is set against the one at the same place of its episode in an earlier file.
    repeated = pl.col("cells") == pl.col("cells").shift().over("episode", "place")
    files = rows.with_columns(place=place).with_columns(repeated=repeated).drop_nulls("repeated")
    if files.group_by("file").agg(pl.col("repeated").all())["repeated"].any():
        return (
            "The files repeat one another's rows: leave out the copies. If RLlib wrote them, keep each "
            "worker's last file, or record again with output_max_rows_per_file."
        )
    ways_out = ["If each file numbers its own episodes, use --ids-per-file."]
    if frame["episode"].dtype == pl.String and (frame["episode"].str.len_bytes() >= 16).all():
        ways_out = ["Ids this long do not meet by chance, so remove the rows that were written twice."]
    if not layout.order and not layout.flags:
        ways_out.insert(0, "If episodes go on from file to file, name their order with --step or --time.")
    return " ".join(ways_out)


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
    if is_vector(column.dtype):
        lists = as_lists(column)
        found = column.is_null().to_numpy(writable=True)
        inner = np.flatnonzero(absent(lists.explode(empty_as_null=False, keep_nulls=False)))
        if len(inner):
            found[lists.list.len().fill_null(0).cum_sum().to_numpy().searchsorted(inner, "right")] = True
        return found
    return (column.is_nan().fill_null(True) if column.dtype.is_float() else column.is_null()).to_numpy()


def absent_actions(actions: pl.Series) -> Bools:
    """A map such as {"7": 1.0} lacks the keys of other rows, so a struct is absent only if all fields are."""
    if isinstance(actions.dtype, pl.Struct):
        return np.logical_and.reduce([absent(field) for field in actions.struct.unnest()], initial=True)
    return absent(actions)


def value_faults(batch: Batch) -> Iterator[Fault]:
    """Faults in the cells of a batch that has one row for each decision."""
    layout, needs = batch.layout, batch.layout.needs
    unchecked: tuple[str, ...] = (KEPT, FEATURE, WRITTEN_ACTION)
    unchecked += (() if needs.states else (STATE,)) + (() if needs.actions else ("action",))
    for name, column in batch.columns.items():
        if name.startswith(unchecked) or (needs.unchecked_chances and name in layout.chances):
            continue
        if name.startswith(AGREES):
            role, twin = name.removeprefix(AGREES).split(":", 1)
            rule = f"{layout.roles[role]} and {twin} could each be the {role} column, so they must agree"
            rows = np.flatnonzero(~column.to_numpy())
            yield Fault("ambiguous_role", rule, rows, None, f"Choose one with {option(role)} COL.")
        elif name.startswith(UNUSED_FLAG):
            yield _unused_flag_fault(batch, name)
        elif name in layout.numbers:
            yield from _number_faults(batch, name)
        elif name != "unit" and (column.has_nulls() or column.dtype.is_float() or column.dtype.is_nested()):
            missing = absent_actions(column) if name in ("action", "target_action") else absent(column)
            yield missing_value(batch, name, np.flatnonzero(missing))
        if name in ROLES and ROLES[name].per_episode and len(batch) < batch.steps:
            rule = f"{layout.roles[name]} is the {name} column, so it must not change within an episode"
            way_out = f"Name another with {option(name)} COL."
            yield Fault(
                "varies_within_episode", rule, _following(batch, changes(column).copy()), name, way_out
            )
    if {"behavior_prob", "behavior_logp"} <= layout.chances.keys() and not needs.unchecked_chances:
        yield _logarithm_fault(batch)


def _unused_flag_fault(batch: Batch, name: str) -> Fault:
    """A flag that marks starts or ends, by true or by false, changes at most once within a whole episode.

    Nor may it rise at the end of an episode that would otherwise count as unfinished.
    """
    roles, source, flag = batch.layout.roles, batch.layout.source_of(name), batch.frame[name].to_numpy()
    changed = _following(batch, flag[1:] != flag[:-1])
    # Ids with steps that rise by 1 prove that each episode is one.
    proven = "episode" in roles and "step" in roles
    again = changed[:0] if proven else changed[:-1][np.diff(batch.episode_of(changed)) == 0]
    lasts = batch.lasts[batch.endless & true_at_ends(source)]
    rows = np.union1d(again, np.intersect1d(changed, lasts[flag[lasts]]))
    rule = f"{source} seems to mark where episodes start or end, so it must fit the episodes as they are cut"
    if "episode" in roles and len(again):
        way_out = "If it does, give each episode an id of its own."
    elif true_at_ends(source):
        has_own = "terminated" in roles and roles["terminated"] not in roles.columns.get("truncated", ())
        way_out = (
            f"If it is true on last rows, use {option('truncated' if has_own else 'terminated', source)}."
        )
    else:
        way_out = "If it does, add a column of episode ids, or a flag that is true on last rows."
    return Fault("unused_flag", rule, rows, name, f"{way_out} {roles.how_to_ignore_flags()}")


@np.errstate(all="ignore")
def _logarithm_fault(batch: Batch) -> Fault:
    roles, prob, logp = batch.layout.roles, batch.numbers("behavior_prob"), batch.numbers("behavior_logp")
    apart = (np.abs(np.log(prob) - logp) > 1e-3) & (np.abs(prob - np.exp(logp)) > ROUNDING)
    rule = f"{roles['behavior_logp']} must be the logarithm of {roles['behavior_prob']}"
    way_out = "Name the right one with --behavior-prob or --behavior-logp."
    return Fault("disagreeing_probabilities", rule, np.flatnonzero(apart), "behavior_logp", way_out)


def missing_value(batch: Batch, name: str, rows: Ints) -> Fault:
    way_out = "Fill them in, or remove those episodes whole."
    if name in batch.layout.rewards.values():
        way_out = "If that means no reward, fill in 0. To remove those episodes would bias the values."
    if name == "reward" and len(rows) and batch.steps > len(batch):
        if len(rows) == batch.steps - len(batch) and not np.isin(rows, batch.lasts).any():
            way_out += " If each episode has one outcome, on its last row, use --reward-row last."
        elif np.isin(rows, batch.firsts).all():
            way_out += " If a reward is written on the row after its action, use --reward-row next."
    elif name.startswith(STATE):
        way_out += " Unless the target is a table, its value alone needs no whole state: --no-tables."
    rule = f"{batch.layout.source_of(name)} must not be null or NaN"
    return Fault("missing_value", rule, rows, name, way_out)


@kernel
def _count_within(values: Floats, low: float, high: float) -> int:
    count = 0
    for row in range(len(values)):
        count += (low <= values[row]) & (values[row] <= high)
    return count


def _number_faults(batch: Batch, name: str) -> Iterator[Fault]:
    layout, values = batch.layout, batch.numbers(name)
    source, (low, high, allowed) = layout.source_of(name), layout.numbers[name]
    if _count_within(values, float(low), float(high)) == len(values):
        return
    yield missing_value(batch, name, np.flatnonzero(np.isnan(values)))
    if not len(rows := np.flatnonzero((values < low) | (values > high))):
        return
    code, role, first = "bad_probability", layout.chances.get(name), values[rows[0]]
    if name == "sample_weight":
        code, way_out = "bad_sample_weight", "Remove the episodes that stand for none."
    elif role is None:
        code, way_out = "infinite_value", "Replace them with finite numbers."
    elif first < 0 and role.endswith("prob"):
        way_out = f"If these are logarithms, use {option(role.replace('prob', 'logp'), source)}."
    elif first > high and not layout.reading.get("density"):
        way_out = "If these are densities of continuous actions, use --density."
    else:
        way_out = "An action that was logged had a chance of being taken: mend the logging."
    yield Fault(code, f"{source} must be {allowed}", rows, name, way_out)
