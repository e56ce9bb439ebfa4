#!/usr/bin/env python3
"""How often the default interval holds the truth, and how wide it is: intervals.py [RUNS]

Every problem has two actions and an exact value. Each cell is the worst over the sizes of log.
The tests run the same problems fewer times.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

import mclog


class Problem(NamedTuple):
    """`play(rng, episodes)` gives a log. `target` and `behavior` are the exact values."""

    play: Callable[[np.random.Generator, int], pl.DataFrame]
    target: float
    behavior: float


def log_of(lengths: np.ndarray, good: np.ndarray, reward: np.ndarray, b: float, pi: float) -> pl.DataFrame:
    chances = {"behavior_prob": np.where(good, b, 1 - b), "target_prob": np.where(good, pi, 1 - pi)}
    return pl.DataFrame({"episode": np.repeat(np.arange(len(lengths)), lengths), "reward": reward, **chances})


def adding(steps: int, b: float, pi: float, noise: float = 0.0) -> Problem:
    """+1 for each good action."""

    def play(rng: np.random.Generator, episodes: int) -> pl.DataFrame:
        good = rng.random(episodes * steps) < b
        return log_of(np.full(episodes, steps), good, good + noise * rng.normal(size=len(good)), b, pi)

    return Problem(play, steps * pi, steps * b)


def surviving(b: float, pi: float, after_good: float = 0.005, after_bad: float = 0.2) -> Problem:
    """+1 a step, and a step is seldom the last after the good action."""

    def hazard(p: float) -> float:
        return p * after_good + (1 - p) * after_bad

    def play(rng: np.random.Generator, episodes: int) -> pl.DataFrame:
        lengths = rng.geometric(hazard(b), episodes)
        chance = np.full(lengths.sum(), b * (1 - after_good) / (1 - hazard(b)))
        chance[lengths.cumsum() - 1] = b * after_good / hazard(b)
        return log_of(lengths, rng.random(len(chance)) < chance, np.ones(len(chance)), b, pi)

    return Problem(play, 1 / hazard(pi), 1 / hazard(b))


def prize(steps: int, b: float, pi: float, worst: float, best: float) -> Problem:
    """A reward of 0 or 1 at the end, whose chance rises with the share of good actions."""

    def play(rng: np.random.Generator, episodes: int) -> pl.DataFrame:
        good, reward = rng.random((episodes, steps)) < b, np.zeros((episodes, steps))
        reward[:, -1] = rng.random(episodes) < worst + (best - worst) * good.mean(axis=1)
        return log_of(np.full(episodes, steps), good.ravel(), reward.ravel(), b, pi)

    return Problem(play, worst + (best - worst) * pi, worst + (best - worst) * b)


SIZES = (200, 1000, 10_000)
# Targets near the logging policy, with rewards that are not rare.
NEAR = {
    "near: noisy sums": adding(5, 0.5, 0.55, noise=1.0),
    "near: exact sums": adding(3, 0.5, 0.6),
    "near: final prize": prize(10, 0.5, 0.55, 0.2, 0.8),
    "near: bandit": prize(1, 0.5, 0.7, 0.3, 0.6),
    "near: no difference": prize(5, 0.5, 0.6, 0.5, 0.5),
}
PROBLEMS = NEAR | {
    "adding": adding(20, 0.5, 0.9),
    "adding, mildly": adding(10, 0.5, 0.7),
    "surviving": surviving(0.5, 1.0),
    "surviving, mildly": surviving(0.5, 0.6),
    "heavy tail: final prize": prize(15, 0.5, 0.85, 0.1, 0.9),
    "heavy tail: no difference": prize(12, 0.5, 0.85, 0.5, 0.5),
    "heavy tail: rare action": prize(1, 0.005, 0.5, 0.2, 0.7),
    "rare clicks": prize(1, 0.5, 0.8, 0.002, 0.004),
    "rare clicks, no difference": prize(1, 0.2, 0.9, 0.003, 0.003),
}


def holds(value: object, truth: float) -> bool:
    low, high = value.ci_low, value.ci_high
    return (low is None or low <= truth) and (high is None or truth <= high)


def rival_width(log: pl.DataFrame) -> float:
    """Of vw-estimators' Cressie–Read interval on the observed range of returns."""
    from estimators.bandits.cressieread import Interval

    weight = (pl.col("target_prob") / pl.col("behavior_prob")).product()
    sums = log.group_by("episode", maintain_order=True).agg(weight, pl.col("reward").sum())
    interval = Interval(rmin=sums["reward"].min(), rmax=sums["reward"].max())
    for _, w, g in sums.rows():
        interval.add_example(1.0, g, w)
    low, high = interval.get(0.05)
    return high - low


def trial(problem: Problem, episodes: int, runs: int) -> dict[str, float]:
    """The share of runs in which each interval held the truth, was closed, and gave a false verdict."""
    rng, gain, rows = np.random.default_rng(episodes), problem.target - problem.behavior, []
    false = {"better": gain <= 0, "worse": gain >= 0, "inconclusive": False}
    for _ in range(runs):
        result = mclog.estimate(problem.play(rng, episodes))
        target = result.target
        rows.append(
            {
                "target": holds(target, problem.target),
                "behavior": holds(result.behavior, problem.behavior),
                "difference": holds(target.difference, gain),
                "closed": target.width is not None,
                "false verdict": false[target.verdict],
            }
        )
    return pl.DataFrame(rows).mean().row(0, named=True)


def relative_width(problem: Problem, episodes: int, runs: int) -> float:
    rng = np.random.default_rng(episodes)
    logs = [problem.play(rng, episodes) for _ in range(runs)]
    ours = [mclog.estimate(log).target.width or np.inf for log in logs]
    return float(np.median(ours) / np.median([rival_width(log) for log in logs]))


if __name__ == "__main__":
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print("| problem | target | logging policy | difference | closed | false verdict | width |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, problem in PROBLEMS.items():
        trials = pl.DataFrame([trial(problem, episodes, runs) for episodes in SIZES])
        worst = trials.select(pl.exclude("false verdict").min(), pl.col("false verdict").max()).row(0)
        width = f"{max(relative_width(problem, n, 101) for n in SIZES):.2f}" if name in NEAR else ""
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in worst)} | {width} |", flush=True)
