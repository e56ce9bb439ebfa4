#!/usr/bin/env python3
"""The model and doubly robust on logs with users or sampled rows: model_production.py [RUNS [WORD]]

Each step shows one of two items, evenly at random, in one of three states, and may get a click. The target
always shows the second. The last row looks ten times at a growing log in which the target gains nothing.
"""

import sys
from typing import NamedTuple

import numpy as np
import polars as pl
from intervals import holds

import mclog

TARGET = dict.fromkeys(range(3), 1)
ESTIMATORS = ("model", "weighted_doubly_robust")


class Clicks(NamedTuple):
    episodes: int
    steps: int = 1
    users: int = 0  # who differ in how much they click
    sticky: bool = False  # a user always gets the same item
    heavy: bool = False  # a few users have many of the episodes
    kept: float = 1.0  # the share of episodes with no click that the log keeps
    rate: float = 0.2
    gain: float = 0.2

    def truth(self) -> tuple[float, float]:
        """The target's value, and its gain. The states are equally likely under any policy, at every step."""
        return self.steps * self.rate * (1 + self.gain), self.steps * self.rate * self.gain / 2

    def log(self, seed: int) -> pl.DataFrame:
        rng, shape, users = np.random.default_rng(seed), (self.episodes, self.steps), max(self.users, 1)
        shares = 1 / np.arange(1, users + 1) ** (0.8 * self.heavy)
        user = rng.choice(users, self.episodes, p=shares / shares.sum())
        keenness = rng.uniform(0.2, 1.8, users)[user, None] if self.users else 1
        action = rng.integers(2, size=(users, 1))[user] if self.sticky else rng.integers(2, size=shape)
        moves = np.roll(action, 1, axis=1) * rng.integers(2, size=shape)
        state = (rng.integers(3, size=(self.episodes, 1)) + moves.cumsum(axis=1)) % 3
        click = rng.random(shape) < self.rate * keenness * (0.5 + state / 2) * (1 + self.gain * action)
        weight = np.where(click.any(axis=1), 1, 1 / self.kept)
        by_episode = {"episode": np.arange(self.episodes), "kept": rng.random(self.episodes) < 1 / weight}
        by_episode |= {"user_id": user} if self.users else {}
        by_episode |= {"sample_weight": weight} if self.kept < 1 else {}
        columns = {name: values.repeat(self.steps) for name, values in by_episode.items()}
        columns |= {"state": state.ravel(), "action": action.ravel(), "reward": 1.0 * click.ravel()}
        return pl.DataFrame(columns).filter("kept").drop("kept").with_columns(behavior_prob=0.5)


LOGS = {
    "20 users": Clicks(4_000, users=20),
    "20 sticky users": Clicks(4_000, users=20, sticky=True),
    "300 sticky users": Clicks(9_000, users=300, sticky=True),
    "1,000 sticky users, a few heavy": Clicks(10_000, users=1_000, sticky=True, heavy=True),
    "200 users, 3 steps": Clicks(4_000, steps=3, users=200),
    "5% of non-clicks kept": Clicks(100_000, kept=0.05, rate=0.005),
    "5% of non-clicks kept, 4 steps": Clicks(40_000, steps=4, kept=0.05, rate=0.01),
    "20% kept, 300 users": Clicks(30_000, users=300, kept=0.2, rate=0.05),
}


def row(clicks: Clicks, estimator: str, runs: int) -> str:
    """The width is the difference's median, over that of a z-test that knows the estimator's true spread."""
    (value, gain), logs = clicks.truth(), map(clicks.log, range(runs))
    found = [mclog.estimate(log, target=TARGET, estimator=estimator, tables=False).target for log in logs]
    shares = np.mean(
        [(t.estimator == estimator, holds(t, value), holds(t.difference, gain)) for t in found], 0
    )
    width = np.median([target.difference.width or np.inf for target in found])
    spread = np.std([target.difference.value for target in found])
    return " | ".join([*(f"{share:.0%}" for share in shares), f"{width / (3.92 * spread):.2f}"])


def misled(estimator: str, seed: int) -> bool:
    log = Clicks(5_000, steps=2, gain=0).log(seed)
    options = {"target": TARGET, "estimator": estimator, "interval": "sequential", "tables": False}
    looks = (mclog.estimate(log.head(1_000 * look), **options) for look in range(1, 11))
    return any(look.target.verdict != "inconclusive" for look in looks)


def main(runs: str = "200", word: str = "") -> None:
    print(
        "| log | estimator | is the headline | holds | difference holds | width |\n|---|---|--:|--:|--:|--:|"
    )
    for estimator in ESTIMATORS:
        for name, clicks in LOGS.items():
            if word in name:
                print(f"| {name} | {estimator} | {row(clicks, estimator, int(runs))} |", flush=True)
        if word in "sequential":
            sound = np.mean([not misled(estimator, seed) for seed in range(int(runs) // 4)])
            print(f"| sequential | {estimator} | | | {sound:.0%} | |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
