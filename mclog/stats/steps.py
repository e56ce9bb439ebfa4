"""Per-decision sums: each step's term under the weight of the actions up to it."""

from typing import Self

import numpy as np

from mclog.compiled import Floats, Ints
from mclog.stats.growth import grown
from mclog.stats.moments import WeightedMoments, add_samples, empty_cells, merge_cells, merged, weighted
from mclog.stats.weights import Scaled, times, weigh


def step_numbers(offsets: Ints) -> Ints:
    """t, for each row."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


def stage_of(steps: Ints, limit: int | None, stages: int) -> Ints:
    """The steps up to a time limit fall into stages of equal length. With no limit there is one stage."""
    return np.zeros_like(steps) if limit is None else steps * stages // limit


def weights_so_far(ratios: Scaled, offsets: Ints) -> Scaled:
    """ρ₀:ₜ = Π π(Aₖ|Sₖ) / b(Aₖ|Sₖ) over k = 0 … t, which is ρₜ of the episode read backwards."""

    def backwards(numbers: Scaled) -> Scaled:
        return Scaled(numbers.mantissa[::-1].copy(), numbers.scale[::-1].copy())

    return backwards(
        weigh(np.zeros(offsets[-1]), backwards(ratios), offsets[-1] - offsets[::-1], 0.0).weights
    )


def corrections(reward: Floats, q: Floats, v: Floats, offsets: Ints, gamma: float) -> Floats:
    """δₜ = Rₜ₊₁ + γ v(Sₜ₊₁) − q(Sₜ, Aₜ), where v is 0 after the last step."""
    following = np.roll(v, -1)
    following[offsets[1:] - 1] = 0
    return reward + gamma * following - q


class StepSums:
    """Cells of (ρ₀:ₜ, term) for each step, within each of some groups of episodes."""

    def __init__(self, groups: int = 1) -> None:
        self.groups, self.longest = groups, 0
        # An episode enters `ended` once, at the step after its last.
        self.running, self.ended = empty_cells(0), empty_cells(0)

    def add(
        self, terms: Floats, ratios: Scaled, offsets: Ints, groups: Ints, mass: Floats | None = None
    ) -> None:
        """`mass` has each episode's sample weight."""
        lengths = np.diff(offsets)
        weights = times(weights_so_far(ratios, offsets), None if mass is None else np.repeat(mass, lengths))
        self.longest = max(self.longest, int(lengths.max()))
        size = (self.longest + 1) * self.groups
        self.running, self.ended = grown(self.running, size), grown(self.ended, size)
        add_samples(
            self.running, step_numbers(offsets) * self.groups + np.repeat(groups, lengths), terms, weights
        )
        add_samples(
            self.ended, lengths * self.groups + groups, np.zeros(len(lengths)), weights.take(offsets[1:] - 1)
        )

    def merge(self, other: Self) -> None:
        self.longest, codes = max(self.longest, other.longest), np.arange(len(other.running))
        self.running = merged(self.running, codes, other.running)
        self.ended = merged(self.ended, codes, other.ended)

    def cells(self) -> WeightedMoments:
        """A row a step, and a column a group. An ended episode stays, with its last weight and no term."""
        size, shift = self.longest * self.groups, self.groups
        cells = self.ended[:size].copy()
        while shift < size:  # running totals, by doubling
            merge_cells(cells, np.arange(shift, size), cells[:-shift].copy())
            shift *= 2
        merge_cells(cells, np.arange(size), self.running)
        return cells.reshape(self.longest, self.groups)


def discounts(gamma: float, steps: int) -> Floats:
    """γᵗ, for as long as it is above 0."""
    powers = gamma ** np.arange(steps, dtype=float)
    return powers[powers > 0]


def normalised_total(steps: WeightedMoments, gamma: float) -> float:
    """Σₜ γᵗ (Σ ρ₀:ₜ term / Σ ρ₀:ₜ), and NaN if some step has no weight."""
    powers = discounts(gamma, len(steps))
    return float(powers @ weighted(steps[: len(powers)]))
