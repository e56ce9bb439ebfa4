"""Per-decision estimators, and doubly robust ones: the same sums, over corrections in place of rewards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import numpy as np

from mclog.analyses.experience import Atlas, dealt
from mclog.analyses.scores import Ends, Scores
from mclog.analyses.tally import Sweep
from mclog.analyses.values import BEHAVIOR
from mclog.compiled import Floats
from mclog.log.batch import Batch
from mclog.log.codes import Recoding
from mclog.log.layout import EXTRA
from mclog.stats.intervals import UNSEEN_LIMIT, unseen_weight, value_interval
from mclog.stats.moments import (
    WeightedMoments,
    add_samples,
    effective_size,
    empty_cells,
    mean_return,
    mean_weight,
    merged,
)
from mclog.stats.return_bounds import ReturnBounds
from mclog.stats.steps import StepSums, corrections, discounts, normalised_total, stage_of, step_numbers
from mclog.stats.weights import weigh

# For each target in turn, q(Sₜ, Aₜ) and v(Sₜ) of every row.
ControlReader = Callable[[Batch], Iterator[tuple[Floats, Floats]]]
_OPEN = ReturnBounds(-np.inf, np.inf)


@dataclass(frozen=True)
class ColumnControls:
    columns: Sequence[tuple[str, str]]

    def reader(self) -> ControlReader:
        return lambda batch: ((batch.numbers(EXTRA + q), batch.numbers(EXTRA + v)) for q, v in self.columns)


@dataclass(frozen=True)
class FittedControls:
    """`q` and `v` run over targets, folds, stages, and the model's pairs or states."""

    atlas: Atlas
    seed: int
    limit: int | None
    q: Floats
    v: Floats

    def reader(self) -> ControlReader:
        read_pairs = self.atlas.reader()

        def read(batch: Batch) -> Iterator[tuple[Floats, Floats]]:
            pairs, folds = read_pairs(batch), np.repeat(dealt(batch, self.seed, 2), batch.lengths)
            stages = stage_of(step_numbers(batch.offsets), self.limit, self.q.shape[2])
            for q, v in zip(self.q, self.v, strict=True):
                yield q[folds, stages, pairs], v[folds, stages, self.atlas.state[pairs]]

        return read


Controls = ColumnControls | FittedControls


class Decisions:
    """With no controls, q = v = 0. Each sum is kept within so many `groups` of episodes.

    `cells` has each episode's estimate under a target's number, and differences under a pair of numbers.
    """

    def __init__(self, targets: int, controls: Controls | None, groups: int = 1, seed: int = 0) -> None:
        self.controls, self.groups, self.seed = controls, groups, seed
        self.steps = [StepSums(groups) for _ in range(targets)]
        self.pairs = [(a, b) for b, a in combinations(range(BEHAVIOR, targets), 2)] if groups == 1 else []
        named = [(name, target) for name in ("start", "gap") for target in range(targets)]
        self.cells: dict[object, WeightedMoments] = {
            k: empty_cells(groups) for k in (*range(targets), *self.pairs, *named)
        }

    @cached_property
    def _read_controls(self) -> ControlReader | None:
        return self.controls.reader() if self.controls else None

    def add(self, sweep: Sweep) -> None:
        batch, totals = sweep.batch, []
        groups = dealt(batch, self.seed, self.groups)
        controls = self._read_controls(batch) if self._read_controls else None
        for target, steps in enumerate(self.steps):
            ratios, terms, start = sweep.of(target).ratios, batch.reward, np.zeros(len(batch))
            with np.errstate(all="ignore"):
                if controls:
                    q, v = next(controls)
                    terms, start = (
                        corrections(batch.reward, q, v, batch.offsets, sweep.gamma),
                        v[batch.firsts],
                    )
                    gaps = np.add.reduceat(ratios.floats() * q - v, batch.firsts)
                    add_samples(self.cells["gap", target], groups, gaps)
                totals.append(start + weigh(terms, ratios, batch.offsets, sweep.gamma).per_decision)
            steps.add(terms, ratios, batch.offsets, groups)
            add_samples(self.cells["start", target], groups, start)
            add_samples(self.cells[target], groups, totals[target])
        totals.append(sweep.episode_returns)
        for first, second in self.pairs:
            with np.errstate(all="ignore"):
                add_samples(self.cells[first, second], groups, totals[first] - totals[second])

    def merge(self, other: Self, recoding: Recoding) -> None:
        for mine, theirs in zip(self.steps, other.steps, strict=True):
            mine.merge(theirs)
        self.cells = {
            k: merged(cells, np.arange(self.groups), other.cells[k]) for k, cells in self.cells.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return {"steps": self.steps, "cells": self.cells}


class Decided:
    """The estimates from one group of `Decisions`, and intervals that serve both.

    Episodes' estimates are independent, so where the log has seen nearly all the weight their mean has the
    interval of any mean. Elsewhere, and where it is the narrower, the default interval stands.
    """

    def __init__(self, decisions: Decisions, scores: Scores, gamma: float) -> None:
        self.cells, self.scores, self.gamma = decisions.cells, scores, gamma
        self.steps = [steps.cells()[:, 0] for steps in decisions.steps]

    def plain(self, target: int) -> float:
        return float(mean_return(self.cells[target])[0])

    def normalised(self, target: int) -> float:
        return float(mean_return(self.cells["start", target])[0]) + normalised_total(
            self.steps[target], self.gamma
        )

    def mismatched(self, target: int) -> bool:
        """Whether v is plainly not the target's mean of q, which biases the estimate: E[ρ q − v] ≠ 0."""
        gaps, starts = self.cells["gap", target], self.cells["start", target]
        if not gaps["visits"][0]:
            return False
        low, high = value_interval(gaps, _OPEN, 0.9999, off_policy=False)
        if gaps["low"][0] == gaps["high"][0]:
            low = high = gaps["low"]
        rounding = 1e-5 * max(abs(starts["low"][0]), abs(starts["high"][0])) * len(self.steps[target])
        return bool(low[0] > rounding or high[0] < -rounding)

    @np.errstate(all="ignore")
    def _slack(self, policy: int) -> Floats:
        """How far down and up the weight that the log lacks could move the value. NaN if it lacks much."""
        if policy == BEHAVIOR:
            return np.zeros(2)
        powers = discounts(self.gamma, len(self.steps[policy]))
        steps, limits = self.steps[policy][: len(powers)], self.scores.limits
        # Undiscounted, any reward may come at the end, when the weights are at their worst.
        shares = np.append(-np.diff(powers), powers[-1])
        tame = (
            shares @ np.fmin(unseen_weight(steps), 1) <= UNSEEN_LIMIT and shares @ effective_size(steps) >= 30
        )
        if not tame or self.scores.impossible(policy) or self.mismatched(policy):
            return np.full(2, np.nan)
        cell, value = self.scores.values.overall[BEHAVIOR][0], self.plain(policy)
        lacking = shares @ np.maximum(1 - mean_weight(steps), 0) + 3 * limits.given / cell["visits"]
        low, high = (limits.low, limits.high) if limits.given else (cell["low"], cell["high"])
        return lacking * np.maximum([value - low, high - value], 0)

    def _own(self, key: object, slack: Floats, level: float, default: Ends) -> Ends:
        low, high = value_interval(self.cells[key], _OPEN, level, off_policy=False)
        own = float(low[0] - slack[0]), float(high[0] + slack[1])
        return own if own[1] - own[0] < default[1] - default[0] else default

    def ends(self, policy: int, level: float) -> Ends:
        default = self.scores.ends(policy, level)
        if policy == BEHAVIOR or (own := self._own(policy, self._slack(policy), level, default)) is default:
            return default
        return max(own[0], self.scores.limits.low), min(own[1], self.scores.limits.high)

    def paired_ends(self, first: int, second: int, level: float) -> Ends:
        slack = self._slack(first) + self._slack(second)[::-1]
        return self._own((first, second), slack, level, self.scores.paired_ends(first, second, level))
