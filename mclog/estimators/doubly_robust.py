"""Doubly robust estimators (Jiang and Li, 2016; Thomas and Brunskill, 2016).

They are per-decision importance sampling of δₜ = Rₜ₊₁ + γ v(Sₜ₊₁) − q(Sₜ, Aₜ) in place of the rewards, plus
v(S₀). Any q leaves them unbiased, provided that v is the target's mean of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol, Self

import numpy as np

from mclog.compiled import Floats, Ints
from mclog.estimators.base import Fit, ScoredLog
from mclog.estimators.counted_model import CountedModel, SortedIndex, TransitionCounts, sample_weights
from mclog.estimators.per_decision import PerDecisionFit, PerDecisionSums
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.mdp.tabular import PolicyInModel
from mclog.results.values import Note
from mclog.stats.intervals import cell_interval, student_quantile
from mclog.stats.moments import UNWEIGHTED, add_samples, empty_cells, weighted
from mclog.stats.return_bounds import UNBOUNDED
from mclog.stats.steps import corrections, stage_of, step_numbers
from mclog.stats.units import UnitSums, jackknife, unit_freedom
from mclog.stats.weights import times

# The most numbers in a table of q by step.
_MOST_CELLS = 2_000_000
# The level at which the log must show that v is not the mean of q.
MISMATCH_LEVEL = 0.9999
# Gives q(Sₜ, Aₜ) and v(Sₜ) of every row, for the target with this number.
QReader = Callable[[Episodes, int], tuple[Floats, Floats]]


class QFunction(Protocol):
    """Each target's q and v. `columns` are those of the log that it reads."""

    @property
    def columns(self) -> Sequence[str]: ...

    def reader(self) -> QReader: ...


@dataclass(frozen=True)
class ColumnQ:
    """The user's own: a column of q and one of v, for each target."""

    names: Sequence[tuple[str, str]]

    @property
    def columns(self) -> list[str]:
        return [name for pair in self.names for name in pair]

    def reader(self) -> QReader:
        return lambda episodes, i: (episodes.column(self.names[i][0]), episodes.column(self.names[i][1]))

    def accumulator(self, targets: int) -> "CorrectionSums":
        return CorrectionSums(self, targets)


@dataclass(frozen=True)
class CountedQ:
    """`q` and `v` run over targets, folds, stages of a time limit, and the model's pairs or states."""

    index: SortedIndex
    limit: int | None
    q: Floats
    v: Floats
    columns = ()

    def reader(self) -> QReader:
        read_pairs = self.index.reader()

        def read(episodes: Episodes, target: int) -> tuple[Floats, Floats]:
            pairs, folds = read_pairs(episodes.batch), np.repeat(episodes.groups(2), episodes.batch.lengths)
            stages = stage_of(step_numbers(episodes.offsets), self.limit, self.q.shape[2])
            return self.q[target, folds, stages, pairs], self.v[
                target, folds, stages, self.index.state[pairs]
            ]

        return read


class FoldCounts:
    """The transitions of each of two folds of episodes."""

    columns = TransitionCounts.columns

    def __init__(self, targets: int) -> None:
        self.folds = TransitionCounts(), TransitionCounts()
        # Of the second pass, which serves both estimators.
        self.corrections: CorrectionSums | None = None

    def update(self, episodes: Episodes) -> None:
        folds = episodes.groups(2)
        for fold, counts in enumerate(self.folds):
            if len(part := episodes.where(folds == fold)):
                counts.update(part)

    def merge(self, other: Self, recoding: Recoding) -> None:
        for mine, theirs in zip(self.folds, other.folds, strict=True):
            mine.merge(theirs, recoding)


def cross_fitted_q(folds: Sequence[TransitionCounts], log: ScoredLog) -> CountedQ:
    """Each fold takes q and v from the model counted on the other."""
    codes, whole = log.sample.codes, TransitionCounts()
    for counts in folds:
        whole.merge(counts, Recoding(np.arange(codes.state_count), np.arange(codes.pairs.count)))
    counted = CountedModel.of(whole, log)
    limit, pairs = counted.mdp.limit, len(counted.mdp.state)
    stages = min(limit or 1, max(8, _MOST_CELLS // pairs))
    q, v = (np.zeros((len(log.targets), 2, stages, size)) for size in (pairs, counted.mdp.size))
    for fold, other in enumerate(reversed(folds)):
        mdp = other.mdp(counted.index, log.sample.gamma, counted.mdp)
        for target, policy in enumerate(counted.policies if other.extremes.episodes else ()):
            q[target, fold], v[target, fold] = PolicyInModel(mdp, policy).controls(stages)
    return CountedQ(counted.index, limit, q, v)


class CorrectionSums(PerDecisionSums):
    """The terms are δₜ, and the start is v(S₀). The cell `gap` sums π/b · q − v, whose mean should be 0."""

    def __init__(self, q_function: QFunction, targets: int, groups: int = 1) -> None:
        super().__init__(targets, groups)
        self.q_function, self.columns = q_function, q_function.columns
        self.cells |= {("gap", target): empty_cells(groups) for target in range(targets)}
        self.gaps_by_unit: dict[int, UnitSums] = {}

    @cached_property
    def _read(self) -> QReader:
        return self.q_function.reader()

    def terms(self, episodes: Episodes, target: int, groups: Ints) -> tuple[Floats, Floats]:
        (q, v), firsts = self._read(episodes, target), episodes.offsets[:-1]
        gaps = np.add.reduceat(episodes.weights(target).ratios.floats() * q - v, firsts)
        add_samples(self.cells["gap", target], groups, gaps, times(UNWEIGHTED, episodes.sample_weight))
        if episodes.unit is not None:
            weights = sample_weights(episodes)
            by_unit = self.gaps_by_unit.setdefault(target, UnitSums(2))
            by_unit.add(episodes.unit, np.array([weights * gaps, weights]))
        return corrections(episodes.reward, q, v, episodes.offsets, episodes.gamma), v[firsts]

    def merge(self, other: Self, recoding: Recoding) -> None:
        super().merge(other, recoding)
        for target, theirs in other.gaps_by_unit.items():
            self.gaps_by_unit.setdefault(target, UnitSums(2)).merge(theirs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("steps", "cells", "paired", "gaps_by_unit")}


class DoublyRobustFit(PerDecisionFit):
    sums: CorrectionSums

    def mismatched(self, target: int) -> bool:
        """Whether v is plainly not the target's mean of q, which biases the estimate."""
        gaps, starts = self.sums.cells["gap", target], self.sums.cells["start", target]
        low, high = cell_interval(gaps, UNBOUNDED, MISMATCH_LEVEL, off_policy=False)
        if gaps["low"][0] == gaps["high"][0]:
            low = high = gaps["low"]
        if self.log.units:
            (totals, sizes), mean = self.sums.gaps_by_unit[target].sums[0].T, weighted(gaps)
            error = np.linalg.norm(jackknife(totals - mean * sizes, sizes))
            margin = error * student_quantile(MISMATCH_LEVEL, unit_freedom(sizes))
            low, high = np.minimum(low, mean - margin), np.maximum(high, mean + margin)
        rounding = 1e-5 * max(abs(starts["low"][0]), abs(starts["high"][0])) * len(self.steps[target])
        return bool(low[0] > rounding or high[0] < -rounding)

    def trusted(self, target: int) -> bool:
        return not self.mismatched(target) and super().trusted(target)


@dataclass(frozen=True)
class DoublyRobust:
    """V = Σ v(S₀) / n + Σₜ γᵗ Σ wₜ δₜ / n. With no `column_q`, q is counted from the log and cross-fitted."""

    column_q: ColumnQ | None = None
    name = "doubly_robust"
    normalised = False

    @property
    def accumulator(self) -> Callable[[int], Any]:
        return self.column_q.accumulator if self.column_q else FoldCounts

    def fit(self, sums: Any, log: ScoredLog) -> Fit:
        if not self.column_q:
            if sums.corrections is None:
                q_function = cross_fitted_q(sums.folds, log)
                (sums.corrections,) = log.sample.reduce(partial(CorrectionSums, q_function, len(log.targets)))
            sums = sums.corrections
        blank = partial(CorrectionSums, self.column_q or sums.q_function)
        fit = DoublyRobustFit(sums, log, self.normalised, blank)
        fit.objections = [
            Note(
                "inconsistent_model",
                f"{v} is not the mean of {q} over the actions of {log.names[target]}, as far as the log "
                "shows them, so the doubly robust values may be biased.",
            )
            for target, (q, v) in enumerate(self.column_q.names if self.column_q else ())
            if fit.mismatched(target)
        ]
        return fit


class WeightedDoublyRobust(DoublyRobust):
    """V = Σ v(S₀) / n + Σₜ γᵗ (Σ wₜ δₜ / Σ wₜ)."""

    name = "weighted_doubly_robust"
    normalised = True
