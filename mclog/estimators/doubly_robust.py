"""Doubly robust estimators (Jiang and Li, 2016; Thomas and Brunskill, 2016).

They are per-decision importance sampling of δₜ = Rₜ₊₁ + γ v(Sₜ₊₁) − q(Sₜ, Aₜ) in place of the rewards, plus
v(S₀). Any q leaves them unbiased, provided that v is the target's mean of it.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from mclog.compiled import Floats, Ints
from mclog.estimators.base import BuiltIn, ScoredLog, sample_weights
from mclog.estimators.counted_model import SortedIndex, TransitionCounts, tabular_policies
from mclog.estimators.importance_sampling import GroupedCells
from mclog.estimators.per_decision import PerDecisionIS, PerDecisionSums, plain_and_weighted
from mclog.log.batch import Batch
from mclog.log.codes import Recoding
from mclog.log.episodes import Blank, Episodes
from mclog.mdp.tabular import PolicyInModel
from mclog.results.values import Note
from mclog.stats.intervals import cell_interval, student_quantile
from mclog.stats.moments import weighted
from mclog.stats.return_bounds import UNBOUNDED
from mclog.stats.steps import corrections, stage_of, step_numbers
from mclog.stats.units import UnitSums, jackknife, unit_freedom

# The most numbers in a table of q by step.
_MOST_CELLS = 2_000_000
# The level at which the log must show that v is not the mean of q.
MISMATCH_LEVEL = 0.9999
# Gives q(Sₜ, Aₜ) and v(Sₜ) of every row, for the target with this number.
QFunction = Callable[[Episodes, int], tuple[Floats, Floats]]


class CorrectionSums(PerDecisionSums):
    """The terms are δₜ, and the start is v(S₀). `gaps` sums π/b · q − v, whose mean should be 0."""

    def __init__(self, q_function: QFunction, targets: int, groups: int = 1) -> None:
        super().__init__(targets, groups)
        # A copy may remember what it looks up, as it serves one thread.
        self.q_function, self.columns = copy(q_function), getattr(q_function, "columns", ())
        self.gaps = GroupedCells(targets, groups)
        self.gaps_by_unit: dict[int, UnitSums] = {}

    def regrouped(self, groups: int) -> Blank:
        return partial(CorrectionSums, self.q_function, len(self.steps), groups)

    def terms(self, episodes: Episodes, target: int) -> tuple[Floats, Floats]:
        (q, v), firsts = self.q_function(episodes, target), episodes.offsets[:-1]
        gaps = np.add.reduceat(episodes.weights(target).ratios.floats() * q - v, firsts)
        self.gaps.add(target, episodes, gaps)
        if episodes.unit is not None:
            weights = sample_weights(episodes)
            by_unit = self.gaps_by_unit.setdefault(target, UnitSums(2))
            by_unit.add(episodes.unit, np.array([weights * gaps, weights]))
        return corrections(episodes.reward, q, v, episodes.offsets, episodes.gamma), v[firsts]

    def merge(self, other: Self, recoding: Recoding) -> None:
        super().merge(other, recoding)
        self.gaps.merge(other.gaps, recoding)
        for target, theirs in other.gaps_by_unit.items():
            self.gaps_by_unit.setdefault(target, UnitSums(2)).merge(theirs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"q_function": None}


class DoublyRobust(PerDecisionIS):
    """V = Σ v(S₀) / n + Σₜ γᵗ Σ wₜ δₜ / n, or if `normalised`, Σ v(S₀) / n + Σₜ γᵗ (Σ wₜ δₜ / Σ wₜ)."""

    sums: CorrectionSums

    def mismatched(self, target: int) -> bool:
        """Whether v is plainly not the target's mean of q, which biases the estimate."""
        gaps, starts = self.sums.gaps[target], self.sums.starts[target]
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
class ColumnQ:
    """The user's own: a column of q and one of v, for each target."""

    names: Sequence[tuple[str, str]]

    @property
    def columns(self) -> list[str]:
        return [name for pair in self.names for name in pair]

    def __call__(self, episodes: Episodes, target: int) -> tuple[Floats, Floats]:
        q, v = self.names[target]
        return episodes.column(q), episodes.column(v)

    def estimators(self) -> dict[str, BuiltIn]:
        return plain_and_weighted("doubly_robust", partial(CorrectionSums, self), self._fit)

    def _fit(self, sums: CorrectionSums, log: ScoredLog) -> DoublyRobust:
        fit = DoublyRobust(sums, log)
        fit.objections = [
            Note(
                "inconsistent_model",
                f"{v} is not the mean of {q} over the actions of {log.names[target]}, as far as the log "
                "shows them, so the doubly robust values may be biased.",
            )
            for target, (q, v) in enumerate(self.names)
            if fit.mismatched(target)
        ]
        return fit


@dataclass(frozen=True)
class CountedQ:
    """`q` and `v` run over targets, folds, stages of a time limit, and the model's pairs or states."""

    index: SortedIndex
    limit: int | None
    q: Floats
    v: Floats

    @cached_property
    def _read_pairs(self) -> Callable[[Batch], Ints]:
        return self.index.reader()

    def __call__(self, episodes: Episodes, target: int) -> tuple[Floats, Floats]:
        pairs, folds = self._read_pairs(episodes.batch), episodes.groups(2).repeat(episodes.batch.lengths)
        stages = stage_of(step_numbers(episodes.offsets), self.limit, self.q.shape[2])
        return self.q[target, folds, stages, pairs], self.v[target, folds, stages, self.index.state[pairs]]


class FoldCounts:
    """The transitions of each of two folds of episodes."""

    columns = TransitionCounts.columns

    def __init__(self, targets: int) -> None:
        self.folds = TransitionCounts(), TransitionCounts()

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
    codes, counts = log.sample.codes, TransitionCounts()
    for each in folds:
        counts.merge(each, Recoding(np.arange(codes.state_count), np.arange(codes.pairs.count)))
    index = SortedIndex.of(codes)
    policies, whole = tabular_policies(log, index), counts.mdp(index, log.sample.gamma)
    stages = min(whole.limit or 1, max(8, _MOST_CELLS // len(whole.state)))
    q, v = (np.zeros((len(policies), 2, stages, size)) for size in (len(whole.state), whole.size))
    for fold, other in enumerate(reversed(folds)):
        mdp = other.mdp(index, log.sample.gamma, whole)
        for target, policy in enumerate(policies if other.extremes.episodes else ()):
            q[target, fold], v[target, fold] = PolicyInModel(mdp, policy).controls(stages)
    return CountedQ(index, whole.limit, q, v)


def _fit(sums: FoldCounts, log: ScoredLog) -> DoublyRobust:
    (later,) = log.sample.reduce(partial(CorrectionSums, cross_fitted_q(sums.folds, log), len(log.targets)))
    return DoublyRobust(later, log)


DOUBLY_ROBUST = plain_and_weighted("doubly_robust", FoldCounts, _fit)
