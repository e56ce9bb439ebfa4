"""Whether the logged probabilities can be the ones that chose the actions, and if not, the likely cause.

The actions are tested on a sample of the rows, and each target's importance weights on all of them.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints
from mclog.diagnostics import bets
from mclog.diagnostics.propensity_sums import PropensitySums
from mclog.errors import MclogError
from mclog.log.ids import plain_integers
from mclog.log.layout import STATE
from mclog.options import option
from mclog.policies.targets import Policy
from mclog.results.check import Finding, Probabilities
from mclog.results.values import Note
from mclog.wording import counted, listed, shown

# A bet wins this much from true probabilities in at most one log in a thousand.
ENOUGH_EVIDENCE = math.log(1000)
# Once a fault is shown, less will do to name its cause.
TELLING_EVIDENCE = math.log(20)
# Rows are also grouped by so many ranges of each of the state's features.
RANGES = 8
# Weights may average this much without a fault, as when ⅓ is logged as 0.333.
ALLOWED_MEAN = 1.002
# Rounding is excused until a true probability must be so many times the logged one, or a state's on average.
COARSE, COARSE_ON_AVERAGE = 1.25, 1.05
# So many rows with one probability show that an action's is fixed in its state.
STEADY_ROWS = 30
# A logarithm may stand for a probability that no float can hold.
_LEAST = 1e-200
_CANNOT = "cannot be the probabilities that chose the actions"
_WAY_OUT = "Log each action's probability as it is drawn."
_DRAWN_ONCE = " If an action was drawn once for a whole episode, use --bandit with --unit."


@dataclass(frozen=True)
class PropensityTest:
    """`refuted` holds the numbers of the targets that may get no interval."""

    problems: list[Finding]
    notes: list[Note]
    summary: Probabilities | None  # None for densities, and for probabilities that were counted
    refuted: set[int]


def test_propensities(
    sums: PropensitySums, column: str, targets: Sequence[Policy], skip: Container[int] = ()
) -> PropensityTest:
    """The plainest fault in the logging policy's `column`, or with none, the targets that weigh too much.

    Targets whose numbers are in `skip` are not tested. Raises MclogError if the column holds P(treated).
    """
    sample = sums.sample
    test = _ColumnTest(sums, column) if sample.numbers else None
    heavy = {
        number: finding
        for number, target in enumerate(targets)
        if number not in skip and (finding := _too_heavy(sums, number, target, column, test))
    }
    fault = test.fault(weights_too_heavy=bool(heavy)) if test else None
    problems, summary = [fault] if fault else list(heavy.values()), None
    if sample.rows:
        summary = Probabilities(not problems, sample.smallest, float(sample.levels[-1] / sample.levels.sum()))
    notes = list(test.notes()) if test and not problems else []
    return PropensityTest(problems, notes, summary, set(range(len(targets)) if fault else heavy))


def _excess(sums: Floats, heaviest: float, allowed: float) -> float | None:
    """The mean of a target's ratios or weights, if it is significantly above `allowed`, or beyond doubt."""
    if not (sums := sums[:, :, sums[0, 0] > 0]).size:
        return None
    mean = sums[-1, 1].sum() / sums[-1, 0].sum()
    evidence = max(bets.mean_evidence(n, x / allowed, xx / allowed**2) for n, x, xx in sums / heaviest)
    return float(mean) if evidence - math.log(len(sums)) >= ENOUGH_EVIDENCE or mean > 1e6 else None


def _too_heavy(
    sums: PropensitySums, number: int, target: Policy, column: str, test: "_ColumnTest | None"
) -> Finding | None:
    allowed = ALLOWED_MEAN * (test.common_factor() if test else 1)
    by_step, by_episode = (_excess(of[number], sums.heaviest, allowed) for of in (sums.steps, sums.episodes))
    if not (mean := by_step or by_episode):
        return None
    average = f"{mean:.4g}" if mean < 1e80 else "over 1e+80"
    decimals = test.decimals if test and not test.drawn_once else None
    rounded = f", as when it is rounded to {decimals} decimals" if decimals else ""
    own = f", or {target.name} is not the probability of the action on its own row" * target.from_column
    message = (
        f"The weights of {target.name} average {average} {'a step' if by_step else 'an episode'}, but true "
        "probabilities give at most 1. If it was fitted on these episodes, score it on others. Otherwise "
        f"{column or 'the counted probability'} is too low{rounded}{own}."
    )
    if not by_step or (by_episode or 0) > by_step:
        message += _DRAWN_ONCE
    return Finding(
        "ratio_above_one" if by_step and target.from_column else "impossible_probabilities", message
    )


class _Groups(NamedTuple):
    """Sampled rows, grouped by the values of some columns or by ranges of one."""

    grouping: bets.Grouping
    columns: list[str]
    ranges: bool = False


class _ColumnTest:
    """The tests of the logging policy's column against the sampled actions."""

    def __init__(self, sums: PropensitySums, column: str) -> None:
        self.sample, self.column = sums.sample, column
        self.rows = rows = self.sample.frame()
        self.probs = np.maximum(rows["prob"].to_numpy(), _LEAST)
        self.features = [c.name for c in rows if c.name.startswith(STATE) and c.null_count() < len(c)]
        self.actions = _numbered(rows["action"]) if "action" in rows else None
        self.states = _numbered(rows["state"]) if "state" in rows else np.zeros(rows.height, np.int64)
        self.all_certain = self.sample.smallest > 1 - 1e-6
        # How much each sampled row counts, and each row of the whole log.
        weights = rows["weight"].to_numpy() if "weight" in rows else np.ones(rows.height)
        self.share, self.level_share = weights / sums.heaviest, 1 / sums.heaviest
        if "unit" in rows:
            self._allow_for_units(_numbered(rows["unit"]))

    def _allow_for_units(self, units: Ints) -> None:
        """A user who keeps one arm of a test has had one draw, however many rows show it."""
        sizes, levels = np.bincount(units), bets.numbered(bets.levels(self.probs))
        by_action = max((bets.stickiness(units, groups.grouping) for groups in self.groups), default=0.0)
        by_level = bets.stickiness(units, bets.Grouping.of(np.zeros_like(units), levels))
        self.share = self.share / bets.design_effects(sizes, by_action)[units]
        effect = bets.design_effects(sizes, max(by_action, by_level)).max()
        self.level_share /= 1 + (effect - 1) * self.sample.rows / len(units)

    @cached_property
    def decimals(self) -> int | None:
        """How many decimals the column has, if they are few enough to matter. Two stand for fewer."""
        on_grid = (n for n in (2, 3, 4) if np.allclose(self.probs, self.probs.round(n), 1e-6, 0))
        return next(on_grid, None)

    @cached_property
    def drawn_once(self) -> bool:
        """Whether episodes keep to one action, as the users of an A/B test do, and no unit allows for it."""
        if "episode" not in self.rows or self.actions is None or not self.actions.any():
            return False
        whole_log = bets.Grouping.of(np.zeros_like(self.actions), self.actions)
        return bets.stickiness(_numbered(self.rows["episode"]), whole_log) > 0.99

    def common_factor(self) -> float:
        """The true probability over the logged one, where each of k actions is logged as about 1 / k."""
        if self.actions is None or np.ptp(self.probs):
            return 1.0
        true, logged = 1 / (self.actions.max() + 1), self.probs[0]
        return float(true / logged) if logged < true < min(logged + 0.005, 1.05 * logged) else 1.0

    @cached_property
    def groups(self) -> list[_Groups]:
        """By state; the whole log; and where each state has few rows, by each of its features."""
        if (actions := self.actions) is None:
            return []
        groups = [_Groups(bets.Grouping.of(self.states, actions), self.features)]
        if states := self.states.max():
            groups.append(_Groups(bets.Grouping.of(np.zeros_like(actions), actions), []))
        for feature in (self.rows[name] for name in self.features if states > len(actions) / 10):
            ranges = feature.dtype.is_numeric() and feature.n_unique() > RANGES
            if ranges or len(self.features) > 1:
                codes = _ranges(feature.cast(pl.Float64).to_numpy()) if ranges else _numbered(feature)
                groups.append(_Groups(bets.Grouping.of(codes, actions), [feature.name], ranges))
        return groups

    def _frequency(self, highest: Floats, *more: bets.Grouping) -> tuple[float, int, int]:
        """The bet that actions are too frequent. A row whose probability is NaN does not count."""
        if not self.groups:
            return 0.0, 0, 0
        known, groupings = ~np.isnan(highest), [*(groups.grouping for groups in self.groups), *more]
        return bets.frequency_evidence(groupings, np.where(known, highest, 1), self.share * known)

    def _mean_above_one(self, inverse: Floats) -> float:
        """The bet that X, given as 1 / X for each row, averages more than 1 in some groups."""
        groups = [each.group_of_pair[each.pair_of_row] for each, *_ in self.groups]
        groupings = [bets.Grouping.of(each, np.zeros_like(each)) for each in groups]
        return bets.frequency_evidence(groupings, inverse, self.share)[0]

    def fault(self, *, weights_too_heavy: bool) -> Finding | None:
        if self.all_certain:
            return self._always_certain()
        too_few = bets.packing_evidence(self.sample.levels * self.level_share)
        too_frequent, *plainest = self._frequency(_highest(self.probs))
        self._refuse_treatment_prob(max(too_few, too_frequent), weights_too_heavy)
        if too_few >= ENOUGH_EVIDENCE:
            message = (
                f"{self.column} {_CANNOT}: they leave room for less likely actions, and those are taken far "
                f"too seldom (the least probability in {counted(self.sample.rows, 'row')} is "
                f"{self.sample.smallest:.3g}). The policy may have acted greedily, or these may be a model's "
                f"scores. {_WAY_OUT}"
            )
            return Finding("too_few_unlikely_actions", message + _DRAWN_ONCE * self.drawn_once)
        if too_frequent >= ENOUGH_EVIDENCE:
            return self._too_frequent(too_frequent, *plainest)
        return self._rounded(weights_too_heavy)

    def _rounded(self, weights_too_heavy: bool) -> Finding | None:
        """Rounding down in some states and up in others biases a value, and leaves the mean weight at 1."""
        if not self.decimals or self.actions is None:
            return None
        common, uneven = np.bincount(self.actions) >= bets.FEWEST_DRAWS, 0.0
        if common.any() and 0.5 / 10**self.decimals > (COARSE_ON_AVERAGE - 1) * self.sample.smallest:
            # X is the ratio of a target that chooses evenly among the common actions.
            inverse = COARSE_ON_AVERAGE * common.sum() * self.probs
            uneven = self._mean_above_one(np.where(common[self.actions], inverse, np.inf))
        if uneven < ENOUGH_EVIDENCE and not weights_too_heavy:
            return None
        evidence, *plainest = self._frequency(self.probs * ALLOWED_MEAN)
        evidence = max(evidence, uneven)
        return self._too_frequent(evidence, *plainest) if evidence >= TELLING_EVIDENCE else None

    def _always_certain(self) -> Finding | None:
        if self.actions is None:
            return None
        states = np.flatnonzero(np.bincount(self.groups[0].grouping.group_of_pair) > 1)
        if not len(states):
            return None
        row = int(np.isin(self.states, states).argmax())
        actions = self.rows["action"].filter(self.states == self.states[row]).unique(maintain_order=True)
        first = f"{listed(actions.to_list(), 4)} {self._where(self.groups[0], row)}"
        message = (
            f"{self.column} is 1 on every row, yet {counted(len(states), 'state')} "
            f"{'has' if len(states) == 1 else 'have'} more than one action (first: {first}). {_WAY_OUT} "
            "If the policy acted on the state alone, --estimate-behavior counts them."
        )
        return Finding("always_certain", message, len(states), first=first)

    def _too_frequent(self, evidence: float, place: int, pair: int) -> Finding:
        groups = self.groups[place]
        pairs, group_of_pair, _ = groups.grouping
        taken = np.flatnonzero(pairs == pair)
        size = self.share[group_of_pair[pairs] == group_of_pair[pair]].sum()
        action = self.rows["action"][taken[:1]].to_list()[0]
        first = f"action {shown(action)} {self._where(groups, int(taken[len(taken) // 2]))}"
        code, cause = self._cause(evidence)
        message = (
            f"{self.column} {_CANNOT}: actions are taken more often than they allow. Plainest is {first}, "
            f"taken {(self.share / self.probs)[taken].sum() / size:.3g} times as often. {cause}"
        )
        return Finding(code, message + _DRAWN_ONCE * self.drawn_once, first=first)

    def _cause(self, evidence: float) -> tuple[str, str]:
        """The reading of the column under which that evidence vanishes."""
        for row in ("next", "previous"):
            if self._frequency(_highest(self.rows[row].to_numpy()))[0] < evidence / 10 - 1:
                cause = f"The column is shifted by a row: each action's probability is on the {row} row."
                return "too_frequent_action", f"{cause} {_WAY_OUT}"
        if self.decimals and self._frequency(bets.HIGHEST[bets.levels(self.probs)])[0] < evidence / 10:
            return "rounded_probabilities", (
                f"Rounding to {counted(self.decimals, 'decimal')} would do that, and it biases the values. "
                "Log the probabilities in full, or work them out again from the policy."
            )
        return "too_frequent_action", (
            "The column may be shifted by a row or belong to another policy, the state may hold something "
            "that followed the action, or the log may be sampled by outcome (name the weights with "
            f"--sample-weight). {_WAY_OUT}"
        )

    def _refuse_treatment_prob(self, evidence: float, weights_too_heavy: bool) -> None:
        """Trials log the probability of one of two actions, whichever was taken."""
        actions, probs = self.actions, self.probs
        if actions is None or actions.max() != 1 or np.bincount(actions).min() < bets.FEWEST_DRAWS:
            return
        # Of two actions, the probabilities average ½, and at most one is above it.
        highest, likelier = _highest(probs), bets.LOWEST[bets.levels(probs)] > 0.5
        for inverse in (2 * highest, np.where(likelier, highest, np.inf)):
            evidence = max(evidence, self._mean_above_one(inverse))
        if evidence < (TELLING_EVIDENCE if weights_too_heavy else ENOUGH_EVIDENCE):
            return
        # If the column is settled before the draw, each of its ranges is a group like any other.
        by_column = bets.Grouping.of(_ranges(probs.round(6)), actions)
        for treated in (1, 0):
            own = np.where(actions == treated, probs, 1 - probs)
            # The scores of a greedy policy are above ½ too, but do not say which action it takes.
            if own.min() <= 0 or (probs.min() >= 0.5 and self.share @ np.log(2 * own) < ENOUGH_EVIDENCE):
                continue
            if self._frequency(_highest(own), by_column)[0] < max(evidence / 20, TELLING_EVIDENCE):
                action = shown(self.rows["action"].filter(actions == treated).to_list()[0])
                if self.sample.from_treatment_prob:
                    raise MclogError(
                        f"{self.column} fits the log as the probability of the action on its row, and not as "
                        f"that of the treatment. Use {option('behavior_prob', self.column)}."
                    )
                raise MclogError(
                    f"{self.column} fits the log as the probability of action {action}, whichever action was "
                    "taken, and not as that of the action on its row. If that action is the treatment (1 or "
                    f"true), use {option('treatment_prob', self.column)}. If not, give 1 − it there."
                )

    def _where(self, groups: _Groups, row: int) -> str:
        state = {name.removeprefix(STATE): self.rows[name][row] for name in groups.columns}
        if groups.ranges and None not in state.values():
            return "where {} is near {:.2g}".format(*state.popitem())
        if state:
            return f"where {shown(state, 100)}"
        return "in one of the states" if groups.grouping.group_of_pair.any() else "in the log"

    def notes(self) -> Iterator[Note]:
        if self.all_certain:
            yield Note(
                "no_exploration",
                f"{self.column} is 1 on every row: the log says nothing of a policy that acts otherwise.",
            )
        elif self.groups:
            (pairs, states, _), levels = self.groups[0].grouping, bets.levels(self.probs)
            level = np.empty(len(states), np.int64)
            level[pairs] = levels
            steady = (np.bincount(pairs) >= STEADY_ROWS) & (np.bincount(pairs, levels != level[pairs]) == 0)
            totals = np.bincount(states, bets.LOWEST[level] * steady)
            if totals[state := totals.argmax()] > 1:
                where = self._where(self.groups[0], int((self.states == state).argmax()))
                total = level @ (steady & (states == state)) / bets.LEVELS
                yield Note(
                    "probabilities_exceed_one",
                    f"The actions' probabilities add up to {total:.3g} {where}. Either {self.column} is too "
                    "high, or some actions were not on offer at every decision.",
                )


def _highest(probs: Floats) -> Floats:
    """The most that each true probability may be, after harmless rounding."""
    return np.minimum(bets.HIGHEST[bets.levels(np.nan_to_num(probs))], COARSE * np.maximum(probs, _LEAST))


def _numbered(labels: pl.Series) -> Ints:
    if (numbers := plain_integers(labels)) is not None:
        return bets.numbered(numbers)
    return (labels.rank("dense").fill_null(0) - (not labels.has_nulls())).cast(pl.Int64).to_numpy()


def _ranges(values: Floats) -> Ints:
    """Numbers for ranges with about as many values each."""
    edges = np.sort(values)[np.arange(1, RANGES) * len(values) // RANGES]
    return bets.numbered(edges.searchsorted(values, "right"))
