"""What a log's rewards could add up to, under any policy."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from mclog.compiled import Bools, Floats, Ints


class ReturnBounds(NamedTuple):
    """The range of returns, either end of which may be infinite."""

    low: float
    high: float
    given: bool = False  # the user vouches for it
    episodes: float = math.inf  # how many episodes it was read from


UNBOUNDED = ReturnBounds(-math.inf, math.inf)


def _extremes(reward: Floats, lasts: Ints) -> tuple[float, float, float, float]:
    """The least and the greatest reward before an episode's last step, and on it."""
    finals, others = reward.take(lasts), reward.copy()
    others[lasts] = np.nan
    return (
        np.fmin.reduce(others, initial=np.inf),
        np.fmax.reduce(others, initial=-np.inf),
        finals.min(),
        finals.max(),
    )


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

    def add(self, reward: Floats, offsets: Ints, truncated: Bools) -> None:
        lengths = offsets[1:] - offsets[:-1]
        low, high, final_low, final_high = map(float, _extremes(reward, offsets[1:] - 1))
        sizes = int(lengths.min()), int(lengths.max()), int(lengths[truncated].max(initial=0))
        self.merge(type(self)(len(lengths), len(reward), low, high, final_low, final_high, *sizes))

    def merge(self, other: Self) -> None:
        self.episodes += other.episodes
        self.steps += other.steps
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
        if given is not None:
            return ReturnBounds(*given, given=True)
        low, high = (
            -self._most(-self.low, -self.final_low, gamma),
            self._most(self.high, self.final_high, gamma),
        )
        return ReturnBounds(low, high, episodes=self.episodes)

    def _most(self, reward: float, final: float, gamma: float) -> float:
        """The return is monotone in the episode's length, so the shortest or the longest earns most."""
        if self.longest <= 1:
            return final
        steps = math.inf if self.time_limit is None else self.time_limit - 1
        discounted_steps = steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma)
        return max(final, (reward * discounted_steps if reward else 0.0) + gamma**steps * final)
