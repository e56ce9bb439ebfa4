"""Logs whose exact values are known, for `intervals.py` and the tests."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

Random = np.random.Generator


class Problem(NamedTuple):
    """`play(rng, episodes)` gives a log. `target` and `behavior` are the exact values under `options`."""

    play: Callable[[Random, int], pl.DataFrame]
    target: float
    behavior: float
    options: dict[str, Any] = {}  # noqa: RUF012


class Amount(NamedTuple):
    """What a prize is worth."""

    draw: Callable[[Random, int], np.ndarray]
    mean: float


ONE = Amount(lambda rng, count: np.ones(count), 1.0)


def lognormal(sigma: float) -> Amount:
    return Amount(lambda rng, count: rng.lognormal(0, sigma, count), np.exp(sigma**2 / 2))


def pareto(alpha: float) -> Amount:
    return Amount(lambda rng, count: 1 + rng.pareto(alpha, count), alpha / (alpha - 1))


def log_of(lengths: np.ndarray, good: np.ndarray, reward: np.ndarray, b: float, pi: float) -> pl.DataFrame:
    """Of two actions. The logging policy takes the good one with probability b, and the target with π."""
    chances = {"behavior_prob": np.where(good, b, 1 - b), "target_prob": np.where(good, pi, 1 - pi)}
    return pl.DataFrame({"episode": np.repeat(np.arange(len(lengths)), lengths), "reward": reward, **chances})


def adding(steps: int, b: float, pi: float, noise: float = 0.0, gamma: float = 1.0) -> Problem:
    """+1 for each good action."""

    def play(rng: Random, episodes: int) -> pl.DataFrame:
        good = rng.random(episodes * steps) < b
        return log_of(np.full(episodes, steps), good, good + noise * rng.normal(size=len(good)), b, pi)

    horizon = (gamma ** np.arange(steps)).sum()
    return Problem(play, horizon * pi, horizon * b, {"gamma": gamma})


def surviving(b: float, pi: float, after_good: float = 0.005, after_bad: float = 0.2) -> Problem:
    """+1 a step, and a step is seldom the last after the good action."""

    def hazard(p: float) -> float:
        return p * after_good + (1 - p) * after_bad

    def play(rng: Random, episodes: int) -> pl.DataFrame:
        lengths = rng.geometric(hazard(b), episodes)
        chance = np.full(lengths.sum(), b * (1 - after_good) / (1 - hazard(b)))
        chance[lengths.cumsum() - 1] = b * after_good / hazard(b)
        return log_of(lengths, rng.random(len(chance)) < chance, np.ones(len(chance)), b, pi)

    return Problem(play, 1 / hazard(pi), 1 / hazard(b))


def prize(steps: int, b: float, pi: float, worst: float, best: float, amount: Amount = ONE) -> Problem:
    """A prize at the end, whose chance rises from `worst` to `best` with the share of good actions."""

    def play(rng: Random, episodes: int) -> pl.DataFrame:
        good, reward = rng.random((episodes, steps)) < b, np.zeros((episodes, steps))
        won = rng.random(episodes) < worst + (best - worst) * good.mean(axis=1)
        reward[won, -1] = amount.draw(rng, int(won.sum()))
        return log_of(np.full(episodes, steps), good.ravel(), reward.ravel(), b, pi)

    return Problem(play, *(amount.mean * (worst + (best - worst) * p) for p in (pi, b)))


def scored_at_the_end(steps: int, b: float, pi: float) -> Problem:
    """The number of good actions, paid on the last step."""

    def play(rng: Random, episodes: int) -> pl.DataFrame:
        good, reward = rng.random((episodes, steps)) < b, np.zeros((episodes, steps))
        reward[:, -1] = good.sum(axis=1)
        return log_of(np.full(episodes, steps), good.ravel(), reward.ravel(), b, pi)

    return Problem(play, steps * pi, steps * b)


def clicking(b: np.ndarray, pi: np.ndarray, rates: np.ndarray) -> Problem:
    """One step, with each policy's probabilities and the click rates by state and action."""

    def play(rng: Random, episodes: int) -> pl.DataFrame:
        state = rng.integers(len(b), size=episodes)
        action = (rng.random((episodes, 1)) > b.cumsum(axis=1)[state, :-1]).sum(axis=1)
        chances = {"behavior_prob": b[state, action], "target_prob": pi[state, action]}
        reward = rng.random(episodes) < rates[state, action]
        return pl.DataFrame({"state": state, "action": action, "reward": 1.0 * reward, **chances})

    return Problem(play, *((p * rates).sum(axis=1).mean() for p in (pi, b)), {"bandit": True})


def many_actions(states: int, actions: int) -> Problem:
    """A uniform logging policy, and a target that leans towards the better actions."""
    rates = np.random.default_rng(0).uniform(0.02, 0.1, (states, actions))
    leaning = np.exp(30 * rates)
    return clicking(np.full_like(rates, 1 / actions), leaning / leaning.sum(axis=1, keepdims=True), rates)


def unlogged(share: float) -> Problem:
    """The target puts this share on an action that is never logged, and always clicked."""
    b, pi, rates = [0.5, 0.5, 0], [0.8 - share, 0.2, share], [0.1, 0.1, 1]
    return clicking(*np.array([[b], [pi], [rates]]))


def forced(share: float) -> Problem:
    """A rule that no column shows forces a poor action on this share of rows, where the target earns 0.9."""

    def play(rng: Random, episodes: int) -> pl.DataFrame:
        ruled, good = rng.random(episodes) < share, rng.random(episodes) < 0.5
        log = log_of(np.ones(episodes, int), good, 1.0 * (rng.random(episodes) < 0.1) * ~ruled, 0.5, 0.8)
        chances = pl.Series("behavior_prob", np.where(ruled, 1, 0.5)), log["target_prob"] * pl.Series(~ruled)
        return log.with_columns(*chances, action=np.where(ruled, 2, good))

    return Problem(play, 0.1 * (1 - share) + 0.9 * share, 0.1 * (1 - share))


class Chain:
    """A random problem of 8 states and 3 actions, cut off after so many steps.

    The target follows the logging policy, but for a share `greed` of the best-paid action.
    """

    def __init__(self, steps: int, greed: float, gamma: float = 1.0) -> None:
        rng, self.steps, self.gamma = np.random.default_rng(steps), steps, gamma
        self.moves, self.pay = rng.dirichlet(np.full(8, 0.3), (8, 3)), 1 + rng.normal(size=(8, 3))
        self.b = rng.dirichlet(np.full(3, 5.0), 8)
        self.pi = (1 - greed) * self.b + greed * np.eye(3)[self.pay.argmax(axis=1)]

    def values(self, policy: np.ndarray, steps: int) -> np.ndarray:
        v = np.zeros(8)
        for _ in range(steps):
            v = (policy * (self.pay + self.gamma * self.moves @ v)).sum(axis=1)
        return v

    def play(self, rng: Random, episodes: int) -> pl.DataFrame:
        states, actions = np.zeros((2, self.steps + 1, episodes), int)
        for t, (first, second) in enumerate(rng.random((self.steps, 2, episodes, 1))):
            actions[t] = (first > self.b.cumsum(axis=1)[states[t], :-1]).sum(axis=1)
            states[t + 1] = (second > self.moves.cumsum(axis=2)[states[t], actions[t], :-1]).sum(axis=1)
        pair = states[:-1].T.ravel(), actions[:-1].T.ravel()
        episode, step = np.divmod(np.arange(episodes * self.steps), self.steps)
        columns = {
            "episode": episode,
            "state": pair[0],
            "action": pair[1],
            "truncated": step == self.steps - 1,
        }
        columns["reward"] = self.pay[pair] + rng.normal(size=len(step))
        return pl.DataFrame(columns | {"behavior_prob": self.b[pair], "target_prob": self.pi[pair]})

    def problem(self) -> Problem:
        values = (self.values(policy, self.steps)[0] for policy in (self.pi, self.b))
        return Problem(self.play, *values, {"gamma": self.gamma, "tables": False})


def returning(visits: Callable[[Random, int], np.ndarray], *, sticky: bool, gain: float = 0.0) -> Problem:
    """A 50/50 test on users who differ. `play` takes the number of users, and a sticky one keeps one arm."""

    def play(rng: Random, users: int) -> pl.DataFrame:
        user = np.repeat(np.arange(users), visits(rng, users))
        good = (rng.random(users) < 0.5)[user] if sticky else rng.random(len(user)) < 0.5
        reward = 0.5 * rng.normal(size=users)[user] + rng.normal(size=len(user)) + gain * good
        return log_of(np.ones(len(user), int), good, reward, 0.5, 1.0).with_columns(user=user)

    return Problem(play, gain, gain / 2)


def equal_visits(rng: Random, users: int) -> np.ndarray:
    return np.full(users, 30)


def uneven_visits(rng: Random, users: int) -> np.ndarray:
    return np.ceil(rng.lognormal(0, 1, users)).astype(int)


def three_heavy(rng: Random, users: int) -> np.ndarray:
    """Three users make about a quarter of all visits."""
    return np.append(np.full(3, 2 + users // 4), np.full(users - 3, 2))


def sampled(problem: Problem, rate: float) -> Problem:
    """Rows that earn nothing are kept at this rate, with a weight that says so. For logs of one step."""

    def play(rng: Random, episodes: int) -> pl.DataFrame:
        log = problem.play(rng, episodes)
        weight = np.where(log["reward"].to_numpy() == 0, 1 / rate, 1)
        return log.with_columns(sample_weight=weight).filter(rng.random(log.height) * weight < 1)

    return problem._replace(play=play)
