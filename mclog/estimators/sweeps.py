"""Returns and importance weights along episodes.

Row t holds Sₜ, Aₜ and the reward Rₜ₊₁ that followed. Episode e is rows offsets[e] … offsets[e + 1] − 1.
"""

import math
from typing import NamedTuple

import numpy as np

from mclog.compiled import Floats, Ints, kernel, subroutine

# A mantissa stays within these, so that its square times a squared return is still a float.
SMALLEST, LARGEST = 2.0**-300, 2.0**300
# Shifting any float by this many bits gives 0 or infinity.
FAR = 2200


class Scaled(NamedTuple):
    """Numbers mantissa · 2^scale, which neither overflow nor underflow. An empty `scale` is all zeros."""

    mantissa: Floats
    scale: Ints

    def take(self, rows: Ints) -> "Scaled":
        return Scaled(self.mantissa[rows], self.scale[rows] if len(self.scale) else self.scale)

    def floats(self) -> Floats:
        """As plain floats: infinite or 0 beyond their range."""
        return unscaled(self.mantissa, self.scale) if len(self.scale) else self.mantissa


def scaled(values: Floats) -> Scaled:
    return Scaled(values, np.empty(0, np.int64))


def unscaled(mantissa: Floats, scale: Ints) -> Floats:
    with np.errstate(all="ignore"):
        return np.ldexp(mantissa, np.clip(scale, -FAR, FAR).astype(np.int32))


def from_logarithms(logarithms: Floats) -> Scaled:
    """exp(logarithms), however large or small."""
    extreme = np.isfinite(logarithms) & (np.abs(logarithms) > 700)
    if not extreme.any():
        return scaled(np.exp(logarithms))
    # Stand-ins for log 0, such as −1e30, must not overflow the sum of an episode's scales.
    scale = np.where(extreme, np.clip(np.floor(logarithms / math.log(2)), -1e10, 1e10), 0)
    return Scaled(np.exp(np.minimum(logarithms - scale * math.log(2), 700)), scale.astype(np.int64))


@subroutine
def _times(mantissa: float, scale: int, factor: float) -> tuple[float, int]:
    product = mantissa * factor
    if SMALLEST <= product <= LARGEST or mantissa == 0 or factor == 0:
        return product, scale
    left, left_scale = math.frexp(mantissa)
    right, right_scale = math.frexp(factor)
    return left * right, scale + left_scale + right_scale


@kernel
def discounted_returns(reward: Floats, offsets: Ints, gamma: float) -> Floats:
    """Gₜ = Rₜ₊₁ + γ Gₜ₊₁."""
    returns = np.empty(len(reward))
    for episode in range(len(offsets) - 1):
        g = 0.0
        for t in range(offsets[episode + 1] - 1, offsets[episode] - 1, -1):
            g = reward[t] + gamma * g
            returns[t] = g
    return returns


@kernel
def _remaining_products(
    ratio: Floats, ratio_scale: Ints, offsets: Ints, mantissas: Floats, scales: Ints
) -> bool:
    """Row 0 of the outputs is ρₜ, and row 1 is ρₜ₊₁. Gives up if a scale is needed and `scales` is empty."""
    for episode in range(len(offsets) - 1):
        mantissa, scale = 1.0, 0
        for t in range(offsets[episode + 1] - 1, offsets[episode] - 1, -1):
            mantissas[1, t], following_scale = mantissa, scale
            mantissa, scale = _times(mantissa, scale + (ratio_scale[t] if len(ratio_scale) else 0), ratio[t])
            mantissas[0, t] = mantissa
            if scales.size:
                scales[0, t], scales[1, t] = scale, following_scale
            elif scale:
                return False
    return True


def step_weights(ratios: Scaled, offsets: Ints) -> tuple[Scaled, Scaled]:
    """ρₜ = Π π(Aₖ|Sₖ) / b(Aₖ|Sₖ) over k = t … T − 1, and ρₜ₊₁, which leaves out the step's own ratio."""
    mantissas, scales = np.empty((2, len(ratios.mantissa))), np.empty((2, 0), np.int64)
    while not _remaining_products(*ratios, offsets, mantissas, scales):
        scales = np.empty(mantissas.shape, np.int64)
    return Scaled(mantissas[0], scales[0]), Scaled(mantissas[1], scales[1])


@kernel
def _forward_products(
    reward: Floats, ratio: Floats, ratio_scale: Ints, offsets: Ints, gamma: float
) -> tuple[Floats, Ints, Floats]:
    count = len(offsets) - 1
    mantissas, scales, totals = np.empty(count), np.empty(count, np.int64), np.empty(count)
    for episode in range(count):
        # γᵗ has a scale of its own: it could underflow while the product is still large.
        total, mantissa, scale, discount, discount_scale = 0.0, 1.0, 0, 1.0, 0
        for t in range(offsets[episode], offsets[episode + 1]):
            mantissa, scale = _times(mantissa, scale + (ratio_scale[t] if len(ratio_scale) else 0), ratio[t])
            term, shift = mantissa * discount * reward[t], scale + discount_scale
            if shift == 0:
                total += term
            elif shift > -FAR:
                total += np.ldexp(term, np.int32(min(shift, FAR)))
            discount, discount_scale = _times(discount, discount_scale, gamma)
        mantissas[episode], scales[episode], totals[episode] = mantissa, scale, total
    return mantissas, scales, totals


def episode_sums(reward: Floats, ratios: Scaled, offsets: Ints, gamma: float) -> tuple[Scaled, Floats]:
    """For each episode: ρ₀, and Σₜ γᵗ ρ₀:ₜ Rₜ₊₁, in which a reward has the ratios up to its own step."""
    mantissa, scale, totals = _forward_products(reward, *ratios, offsets, gamma)
    return Scaled(mantissa, scale) if scale.any() else scaled(mantissa), totals


def weight_gaps(first: Scaled, second: Scaled) -> Scaled:
    """first − second."""
    if not len(first.scale) and not len(second.scale):
        return scaled(first.mantissa - second.mantissa)
    scales = [np.where(w.mantissa == 0, 0, w.scale if len(w.scale) else 0) for w in (first, second)]
    top = np.maximum(np.maximum(*scales), 0)
    return Scaled(unscaled(first.mantissa, scales[0] - top) - unscaled(second.mantissa, scales[1] - top), top)
