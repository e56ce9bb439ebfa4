"""What a log's rewards could add up to, under any policy, and how long the tails of its returns are."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from mclog.compiled import Bools, Floats, Ints, kernel, unsigned
from mclog.stats.weights import first_rows

# So many extreme returns are kept on each side.
_TAIL = 2_048
# A tail's shape ξ is noisy, and a lognormal one passes for 0.5 or 0.6. From here on its variance is infinite.
INFINITE_TAIL = 0.7


class ReturnBounds(NamedTuple):
    """The range of returns, either end of which may be infinite, and what else is known of all of them."""

    low: float
    high: float
    given: bool = False  # the user vouches for it
    episodes: float = math.inf  # how many independent episodes it was read from
    shapes: tuple[float, float] = (0.0, 0.0)  # ξ of the lower and of the upper tail
    gaps: tuple[float, float] = (0.0, 0.0)  # how far past the extreme returns others may well lie
    spread: float = 0.0  # the standard deviation
    fade: float = 0.0  # the share of the range that one undiscounted step settles
    at_the_end: bool = False  # whether every return is settled by the last step alone

    def ends(self) -> Floats:
        return np.array([[self.low], [self.high]])

    def tail_shapes(self) -> Floats:
        return np.array(self.shapes)[:, None]

    def borrowed_tails(self) -> Floats:
        """How long a tail any part of the log may have on each side, if the whole has a heavy one there."""
        return 2 * self.spread * np.clip((self.tail_shapes() - 0.05) / 0.15, 0, 1)

    def firm(self, returns: Floats, level: float) -> Floats:
        """Where a value must lie. A handful of episodes may all fall on one side, and so bound nothing."""
        low, high = (-np.inf, np.inf) if 2.0 ** (1 - self.episodes) > 1 - level else (self.low, self.high)
        return np.array([np.minimum(returns[0], low), np.maximum(returns[1], high)])

    def with_tails(self, tails: "ReturnTails", spread: float, one_step: bool) -> Self:
        """A tail with an infinite variance has no bound, unless the user gave one."""
        if self.given:
            return self
        shapes, gaps = tails.shapes(), (0.0, 0.0) if one_step else tails.gaps()
        low = -math.inf if shapes[0] >= INFINITE_TAIL else self.low
        high = math.inf if shapes[1] >= INFINITE_TAIL else self.high
        return self._replace(low=low, high=high, shapes=shapes, gaps=gaps, spread=spread)


UNBOUNDED = ReturnBounds(-math.inf, math.inf)


@kernel
def _running_extremes(reward: Floats, is_first: Bools) -> tuple[float, float]:
    """The least and the greatest reward before an episode's last step."""
    low, high = np.inf, -np.inf
    for row in range(1, len(reward)):
        before, counts = reward[unsigned(row - 1)], not is_first[row]
        if counts & ((before < low) | (before > high)):
            low, high = min(low, before), max(high, before)
    return low, high


def _horizon(gamma: float, steps: float) -> float:
    """Σₜ γᵗ."""
    return steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma)


@dataclass
class RewardExtremes:
    """The extreme rewards and episode lengths of a log. `low` and `high` are of steps before the last."""

    episodes: int = 0
    steps: int = 0
    low: float = math.inf
    high: float = -math.inf
    final_low: float = math.inf
    final_high: float = -math.inf
    shortest: float = math.inf
    longest: int = 0
    longest_truncated: int = 0
    truncated: int = 0

    def add(self, reward: Floats, offsets: Ints, truncated: Bools) -> None:
        lengths = offsets[1:] - offsets[:-1]
        finals = reward.take(offsets[1:] - 1)
        low, high = _running_extremes(reward, first_rows(offsets))
        ends = float(low), float(high), float(finals.min()), float(finals.max())
        cut = int(np.count_nonzero(truncated))
        sizes = int(lengths.min()), int(lengths.max()), int(lengths[truncated].max(initial=0))
        self.merge(type(self)(len(lengths), len(reward), *ends, *sizes, cut))

    def merge(self, other: Self) -> None:
        self.episodes += other.episodes
        self.steps += other.steps
        self.truncated += other.truncated
        for name in ("low", "final_low", "shortest"):
            setattr(self, name, min(getattr(self, name), getattr(other, name)))
        for name in ("high", "final_high", "longest", "longest_truncated"):
            setattr(self, name, max(getattr(self, name), getattr(other, name)))

    @property
    def time_limit(self) -> int | None:
        """The length at which episodes are cut off, or that all of them share."""
        return self.longest if self.longest in (self.shortest, self.longest_truncated) else None

    def bounds(self, gamma: float, given: tuple[float, float] | None = None) -> ReturnBounds:
        """The extreme reward at every step up to the time limit, or for ever, then the extreme final one."""
        fade = self._fade(gamma)
        at_the_end = self.longest <= 1 or (self.low == self.high == 0 and not fade)
        if given is not None:
            return ReturnBounds(*given, given=True, fade=fade, at_the_end=at_the_end)
        low, high = (
            -self._most(-self.low, -self.final_low, gamma),
            self._most(self.high, self.final_high, gamma),
        )
        return ReturnBounds(low, high, episodes=self.episodes, fade=fade, at_the_end=at_the_end)

    def _fade(self, gamma: float) -> float:
        """A step settles its own reward, and where episodes vary in length, discounts all that may follow."""
        if self.longest <= 1:
            return 0.0
        discounting = (1 - gamma) * (self.shortest < self.longest)
        if self.time_limit is None or self.low == self.high:
            return discounting
        steps, running = self.time_limit - 1, self.high - self.low
        whole = running * _horizon(gamma, steps) + gamma**steps * (self.final_high - self.final_low)
        return max(running / whole, discounting)

    def _most(self, reward: float, final: float, gamma: float) -> float:
        """The return is monotone in the episode's length, so the shortest or the longest earns most."""
        if self.longest <= 1:
            return final
        steps = math.inf if self.time_limit is None else self.time_limit - 1
        return max(final, (reward * _horizon(gamma, steps) if reward else 0.0) + gamma**steps * final)


class ReturnTails:
    """The most extreme returns of a log on each side, with those of the lower side negated."""

    def __init__(self) -> None:
        self.sides = [np.empty(0), np.empty(0)]

    def add(self, returns: Floats) -> None:
        lowest, highest = (kept[0] if len(kept) == _TAIL else -np.inf for kept in self.sides)
        self._keep([-returns[returns < -lowest], returns[returns > highest]])

    def merge(self, other: Self) -> None:
        self._keep(other.sides)

    def _keep(self, sides: list[Floats]) -> None:
        for side, more in enumerate(sides):
            if len(more):
                self.sides[side] = np.sort(np.append(self.sides[side], more))[-_TAIL:].copy()

    def shapes(self) -> tuple[float, float]:
        return _tail_shape(self.sides[0]), _tail_shape(self.sides[1])

    def gaps(self) -> tuple[float, float]:
        """The span of the fifty most extreme, unless they pile up at a limit, as clicks do."""
        lower, upper = (np.ptp(side[-50:]) * (len(np.unique(side[-50:])) > 2) for side in self.sides)
        return lower, upper


def _tail_shape(ascending: Floats) -> float:
    """ξ of a generalised Pareto law, fitted to the upper half of the values that exceed the least.

    It is 0 for a tail no heavier than an exponential one. The variance is infinite from ½, and the mean from
    1.
    """
    half = np.count_nonzero(ascending > ascending[0]) // 2
    excess = ascending[len(ascending) - half :] - ascending[-half - 1]
    if len(excess := excess[excess > 0]) < 12:
        return 0.0
    with np.errstate(all="ignore"):  # returns may span the whole range of a float
        excess = np.clip(np.nan_to_num(excess / np.median(excess)), 1e-100, 1e100)
    rates = np.geomspace(1e-2, 1e3, 100)
    shapes = np.log1p(rates[:, None] * excess).mean(axis=1)
    fitted = shapes[np.argmax(np.log(rates / shapes) - shapes)]  # the profile likelihood
    # A cluster of jackpots is no long tail, as Hill's estimate from the very largest shows.
    hill = np.log(excess[-20:] / excess[-20:][0]).mean()
    # A sample that lacks the largest returns understates ξ. A very small one says little either way.
    count = len(excess)
    return float(min(fitted * (count + 1.5 * count**0.5) / (count + 10), 2 * hill))
