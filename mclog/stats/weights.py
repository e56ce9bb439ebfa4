"""Returns and importance weights along episodes.

Row t holds Sₜ, Aₜ and the reward Rₜ₊₁ that followed. Episode e is rows offsets[e] … offsets[e + 1] − 1.
"""

import math
from typing import NamedTuple

import numpy as np

from mclog.compiled import Bools, Floats, Ints, kernel, subroutine, unsigned

# A mantissa stays within these, so that its square times a squared return is still a float.
SMALLEST, LARGEST = 2.0**-300, 2.0**300
# Shifting any float by this many bits gives 0 or infinity.
FAR = 2200


class Scaled(NamedTuple):
    """Numbers mantissa · 2^scale, which neither overflow nor underflow. An empty `scale` is all zeros."""

    mantissa: Floats
    scale: Ints

    def take(self, rows: Ints) -> "Scaled":
        return Scaled(self.mantissa.take(rows), self.scale.take(rows) if len(self.scale) else self.scale)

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
    if (abs(product) <= LARGEST) & ((abs(product) >= SMALLEST) | (mantissa == 0) | (factor == 0)):
        return product, scale
    left, left_scale = math.frexp(mantissa)
    right, right_scale = math.frexp(factor)
    return left * right, scale + left_scale + right_scale


@subroutine
def _plus(mantissa: float, scale: int, term: float) -> tuple[float, int]:
    if scale == 0 or term == 0:
        return mantissa + term, scale
    if scale > 0 and mantissa != 0:
        return mantissa + np.ldexp(term, np.int32(-min(scale, FAR))), scale
    return np.ldexp(mantissa, np.int32(min(max(scale, -FAR), 0))) + term, 0


def first_rows(offsets: Ints) -> Bools:
    """True on each episode's first row.

    With it, a loop over rows needs none over episodes inside, whose end would be mispredicted each time.
    """
    is_first = np.zeros(offsets[-1], bool)
    is_first[offsets[:-1]] = True
    return is_first


@kernel
def _sum_returns(reward: Floats, is_first: Bools, gamma: float, returns: Floats, totals: Floats) -> None:
    episode = totals.shape[1] - 1
    g = steps = horizon = to_go = elapsed = 0.0
    for row in range(len(reward) - 1, -1, -1):
        t, e = unsigned(row), unsigned(episode)
        returns[t] = totals[0, e] = g = reward[t] + g
        totals[4, e] = elapsed = steps + elapsed
        totals[1, e] = steps = steps + 1
        totals[2, e] = horizon = 1 + horizon
        totals[3, e] = to_go = g + to_go
        more = not is_first[t]
        carried, episode = gamma * more, episode - (not more)
        g, horizon, to_go, elapsed = carried * g, carried * horizon, carried * to_go, carried * elapsed
        steps *= more


def returns_and_totals(reward: Floats, offsets: Ints, gamma: float) -> tuple[Floats, Floats]:
    """Gₜ = Rₜ₊₁ + γ Gₜ₊₁ for each row, and five rows of totals by episode.

    Those are G₀, its length, Σₜ γᵗ, Σₜ γᵗ Gₜ, and Σₜ hₜ, where hₜ = Σₖ γᵏ over k < t.
    """
    returns, totals = np.empty(len(reward)), np.empty((5, len(offsets) - 1))
    _sum_returns(reward, first_rows(offsets), gamma, returns, totals)
    return returns, totals


class Weighed(NamedTuple):
    """ρₜ = Π π(Aₖ|Sₖ) / b(Aₖ|Sₖ) over k = t … T − 1, and ρₜ₊₁, which leaves out the step's own ratio.

    `per_decision` is each episode's H₀, where Hₜ = π/b (Rₜ₊₁ + γ Hₜ₊₁), so that a reward
    has the ratios up to its own step. `per_step` is the same for a reward of 1 at every step.
    """

    weights: Scaled
    following: Scaled
    per_decision: Floats
    per_step: Floats


@kernel
def _weigh_plainly(
    reward: Floats, ratios: Floats, is_first: Bools, gamma: float, own: Floats, after: Floats, sums: Floats
) -> bool:
    """Fill the last three, in plain floats. Gives up if a weight needs a scale."""
    episode, more, w, h, d = sums.shape[1] - 1, 0.0, 1.0, 0.0, 0.0
    for row in range(len(reward) - 1, -1, -1):
        t, e = unsigned(row), unsigned(episode)
        ratio = ratios[t]
        carried = ratio * gamma * more
        after[t] = later = w * more + (1 - more)
        own[t] = w = w * (ratio * more) + ratio * (1 - more)
        sums[0, e] = h = ratio * reward[t] + carried * h
        sums[1, e] = d = ratio + carried * d
        if (w > LARGEST) | (d > LARGEST) | ((w < SMALLEST) & (later != 0) & (ratio != 0)):
            return False
        more, episode = 1.0 - is_first[t], episode - is_first[t]
    return True


@kernel
def _weigh(
    reward: Floats, ratios: Scaled, offsets: Ints, gamma: float, own: Scaled, after: Scaled, sums: Scaled
) -> None:
    """The same with a scale for every number, which takes twice as long."""
    episode, w, w_scale, h, h_scale, d, d_scale = len(offsets) - 2, 1.0, 0, 0.0, 0, 0.0, 0
    for row in range(len(reward) - 1, -1, -1):
        t, e = unsigned(row), unsigned(episode)
        ratio, shift = ratios.mantissa[t], ratios.scale[t] if len(ratios.scale) else 0
        after.mantissa[t], after.scale[t] = w, w_scale
        own.mantissa[t], own.scale[t] = w, w_scale = _times(w, w_scale + shift, ratio)
        h, h_scale = _plus(gamma * h, h_scale, reward[t])
        h, h_scale = _times(h, h_scale + shift, ratio)
        d, d_scale = _plus(gamma * d, d_scale, 1.0)
        d, d_scale = _times(d, d_scale + shift, ratio)
        sums.mantissa[0, e], sums.scale[0, e], sums.mantissa[1, e], sums.scale[1, e] = h, h_scale, d, d_scale
        if row == offsets[e]:
            episode, w, w_scale, h, h_scale, d, d_scale = episode - 1, 1.0, 0, 0.0, 0, 0.0, 0


def weigh(reward: Floats, ratios: Scaled, offsets: Ints, gamma: float) -> Weighed:
    plain = np.empty(len(reward)), np.empty(len(reward)), np.empty((2, len(offsets) - 1))
    if not len(ratios.scale) and _weigh_plainly(reward, ratios.mantissa, first_rows(offsets), gamma, *plain):
        return Weighed(scaled(plain[0]), scaled(plain[1]), *plain[2])
    own, after, sums = (Scaled(mantissa, np.empty(mantissa.shape, np.int64)) for mantissa in plain)
    _weigh(reward, ratios, offsets, gamma, own, after, sums)
    return Weighed(own, after, *sums.floats())


def times(weights: Scaled, factors: Floats | None) -> Scaled:
    """The weights times some modest factors, if there are any. Empty weights are all 1."""
    if factors is None:
        return weights
    return Scaled(weights.mantissa * factors, weights.scale) if len(weights.mantissa) else scaled(factors)
