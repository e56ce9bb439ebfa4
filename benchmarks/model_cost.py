#!/usr/bin/env python3
"""What ten times the states or the steps costs the counted model, in CPU seconds: model_cost.py

The last column is the longest that the larger run kept a signal, such as Ctrl-C, waiting.
"""

import signal
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

import mclog

# Episodes, steps in each, and states.
SIZES = {
    "20,000 states, against 2,000": [(1_000, 10, 2_000), (10_000, 10, 20_000)],
    "200,000 states, against 20,000": [(10_000, 10, 20_000), (100_000, 10, 200_000)],
    "20 episodes of 150,000 steps, against 15,000": [(20, 15_000, 100), (20, 150_000, 100)],
}


def walk(episodes: int, steps: int, states: int, *, grid: bool) -> pl.DataFrame:
    """Each state is drawn afresh, or on a `grid` is next to the one before, which mixes slowly."""
    rng, side = np.random.default_rng(0), round(states**0.5)
    moves = (
        rng.integers(-1, 2, (2, episodes, steps)) if grid else rng.integers(side, size=(2, episodes, steps))
    )
    x, y = (rng.integers(side, size=(2, episodes, 1)) + moves.cumsum(axis=2)).reshape(2, -1) % side
    action = rng.integers(4, size=len(x))
    columns = {"episode": np.arange(len(x)) // steps, "state": x * side + y, "action": action}
    chances = {"behavior_prob": 0.25, "target_prob": np.where(action, 0.2, 0.4)}
    return pl.DataFrame(columns | chances | {"reward": rng.normal(size=len(x))})


def cost(work: Callable[[], object]) -> tuple[float, float]:
    """CPU seconds in all, and the most between two turns of a signal handler that is always due."""
    moments = [time.process_time()]
    signal.signal(signal.SIGALRM, lambda *_: moments.append(time.process_time()))
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    work()
    signal.setitimer(signal.ITIMER_REAL, 0)
    moments.append(time.process_time())
    return moments[-1] - moments[0], np.diff(moments).max()


def main() -> None:
    commands = {
        "estimate": partial(mclog.estimate, estimator="model"),
        "improve": partial(mclog.improve, method="model"),
    }
    print(
        "| command | states | log | larger | smaller | ratio | longest wait |\n|---|---|---|--:|--:|--:|--:|"
    )
    for command, run in commands.items():
        run(walk(1_000, 10, 2_000, grid=True))  # loads the kernels
        for grid in (False, True):
            for name, sizes in SIZES.items():
                (small, _), (large, wait) = (cost(partial(run, walk(*size, grid=grid))) for size in sizes)
                figures = f"{large:.2f} | {small:.2f} | {large / small:.1f} | {wait:.2f}"
                print(f"| {command} | {'grid' if grid else 'random'} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
