#!/usr/bin/env python3
"""What each method of `improve` truly gains, and how often it loses, against exact values.

improve.py [--runs N] [--problems NAME ...] [--methods NAME ...]
improve.py --rounds [--runs N]

Needs the bench extra. A logger's ε is how often it acts at random in place of its usual action, which is the
optimal one unless the problem says otherwise. γ is 1.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl
from accuracy import (
    COLUMNS,
    Problem,
    aliased,
    hidden_first_action,
    logs,
    random_table,
    sepsis,
    toy_text,
    two_actions,
)
from intervals import holds

import mclog

METHODS = ("auto", "greedy", "iterate", "control", "model", "safe")
# So small a loss is rounding.
ROUNDING = 1e-9


def logged(env: object, epsilon: float, max_steps: int | None = None, usual: object = None) -> Problem:
    usual = mclog.solve(env, max_steps=max_steps).policy if usual is None else usual
    behavior = mclog.solve(env, policy=usual, epsilon=epsilon, max_steps=max_steps).policy
    return Problem(env, behavior, None, max_steps)


def gym(name: str, epsilon: float) -> Problem:
    problem = toy_text(name)
    return logged(problem.env, epsilon, problem.max_steps)


def clicks(states: int, actions: int, rate: float, spread: float, seed: int) -> pl.DataFrame:
    """One step. The click rates are log-normal around `rate`."""
    rates = rate * np.exp(spread * np.random.default_rng(seed).normal(size=(states, actions)))
    rows = [
        (state, action, None, prob, reward)
        for (state, action), p in np.ndenumerate(rates)
        for prob, reward in ((p, 1.0), (1 - p, 0.0))
    ]
    return pl.DataFrame(rows, COLUMNS, orient="row").with_columns(start_prob=1 / states)


def revenue() -> Problem:
    """One visit in ten buys, and one purchase in ten is twenty times the rest."""
    table = clicks(8, 3, 0.1, 0.4, seed=11)
    bought = table.filter(pl.col("reward") > 0)
    large = bought.with_columns(pl.col("prob") * 0.1, reward=20.0)
    small = bought.with_columns(pl.col("prob") * 0.9)
    return logged(pl.concat([table.filter(pl.col("reward") == 0), small, large]), 1)


def funnel() -> Problem:
    """The first action surely picks the next page, where a purchase is rare whatever is done."""
    rates = 0.05 + 0.005 * np.arange(4)
    rows = [(0, page, page + 1, 1.0, 0.0) for page in range(4)]
    rows += [(page + 1, 0, None, *end) for page, p in enumerate(rates) for end in ((p, 1.0), (1 - p, 0.0))]
    return logged(pl.DataFrame(rows, COLUMNS, orient="row"), 1)


def corridor() -> Problem:
    """Sutton and Barto's example 13.1. Its states look alike, and either constant action never ends."""
    moves = [(0, 0, 0), (0, 1, 1), (1, 0, 2), (1, 1, 0), (2, 0, 1), (2, 1, None)]
    table = pl.DataFrame([(*move, 1.0, -1.0) for move in moves], COLUMNS, orient="row")
    return Problem(table, two_actions(0.25, 3), None, 1000, pl.col("state") * 0)


def informed() -> Problem:
    """One step. The logger sees which of two customers has come, and the log does not."""
    rates = {(0, 0): 0.3, (0, 1): 0.1, (1, 0): 0.4, (1, 1): 0.5}
    rows = [(*pair, None, *end) for pair, p in rates.items() for end in ((p, 1.0), (1 - p, 0.0))]
    table = pl.DataFrame(rows, COLUMNS, orient="row").with_columns(start_prob=0.5)
    return Problem(table, {0: {0: 0.9, 1: 0.1}, 1: {0: 0.1, 1: 0.9}}, None, seen=pl.col("state") * 0)


def arbitrary(env: pl.DataFrame, epsilon: float) -> Problem:
    """The logger's usual action is drawn at random."""
    actions = np.random.default_rng(0).integers(env["action"].n_unique(), size=env["state"].n_unique())
    return logged(env, epsilon, usual=dict(enumerate(actions.tolist())))


# Each has the number of episodes in a log.
PROBLEMS: dict[str, tuple[Callable[[], Problem], int]] = {
    "random, 15 steps (0.3)": (lambda: logged(random_table(1 / 15, 15), 0.3), 1_000),
    "random, 15 steps (0.3), small": (lambda: logged(random_table(1 / 15, 15), 0.3), 100),
    "random, 5 steps (1)": (lambda: logged(random_table(1 / 5, 5), 1), 500),
    "random, time limit (0.2, arbitrary)": (
        lambda: arbitrary(random_table(0.02, 7), 0.2)._replace(max_steps=15),
        300,
    ),
    "clicks in 50 states (0.5)": (lambda: logged(clicks(50, 4, 0.03, 0.5, seed=3), 0.5), 5_000),
    "clicks in 50 states (1)": (lambda: logged(clicks(50, 4, 0.03, 0.5, seed=3), 1), 100_000),
    "clicks in one state (1)": (lambda: logged(clicks(1, 5, 0.02, 0.3, seed=4), 1), 2_000),
    "revenue (1)": (revenue, 50_000),
    "funnel (1)": (funnel, 2_000),
    "FrozenLake (0.25)": (partial(gym, "FrozenLake-v1", 0.25), 1_000),
    "FrozenLake (1)": (partial(gym, "FrozenLake-v1", 1), 2_000),
    "blackjack (0.2)": (partial(logged, "blackjack", 0.2), 5_000),
    "blackjack (1)": (partial(logged, "blackjack", 1), 20_000),
    "Taxi (1)": (partial(gym, "Taxi-v4", 1), 2_000),
    "ICU-Sepsis (clinicians)": (sepsis, 10_000),
    "aliased states (1)": (aliased, 5_000),
    "hidden first action": (hidden_first_action, 500),
    "aliased corridor": (corridor, 500),
    "informed logger": (informed, 5_000),
}


class Judge:
    """Exact values of what is learned from a problem's logs."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        logger = mclog.solve(problem.env, policy=problem.behavior, max_steps=problem.max_steps)
        self.usual, self.keys = logger.value, logger.policy.columns[:-2]
        self.behavior, self.pairs = logger.policy, logger.actions.drop("value")

    def value(self, policy: pl.DataFrame) -> float:
        """The true logging policy acts wherever the table keeps it, or lacks the state."""
        changed = policy.filter(~pl.col("keep_behavior")).select(*self.keys, "action", "prob")
        if changed.is_empty():
            return self.usual
        if self.problem.seen is not None:
            seen = self.pairs.select("state", seen=self.problem.seen).unique()
            changed = seen.join(changed.rename({"state": "seen"}), on="seen").drop("seen")
        whole = pl.concat([changed, self.behavior.join(changed, on=self.keys, how="anti")])
        return mclog.solve(self.problem.env, policy=whole, max_steps=self.problem.max_steps).value


def trial(problem: Problem, episodes: int, runs: int, methods: list[str]) -> dict[str, np.ndarray]:
    """Each method's true gain in each run, and whether the default's held-out intervals held the truth."""
    judge, rows = Judge(problem._replace(target=None)), []
    for log in logs(judge.problem, episodes, runs):
        row = {}
        for method in methods:
            result = mclog.improve(log, method=method)
            row[method] = (value := judge.value(result.policy)) - judge.usual
            if method == "auto":
                target = result.holdout.target
                row |= {
                    "holds": holds(target, value),
                    "difference holds": holds(target.difference, row[method]),
                }
        rows.append(row)
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def compare_methods(names: list[str], runs: int, methods: list[str]) -> None:
    print(
        f"{runs} runs. Each method's mean gain, and the share of runs in which it is worse than the logger.\n"
    )
    header = ["problem (ε)", "episodes", *methods, "share of the best gain", "holds", "difference holds"]
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    shares = []
    for name in names:
        make, episodes = PROBLEMS[name]
        found = trial(make(), episodes, runs, methods)
        cells = [f"{found[m].mean():+.3g} ({(found[m] < -ROUNDING).mean():.0%})" for m in methods]
        # Where no method gains, keeping the logger is the best that can be done.
        best = max(found[method].mean() for method in methods)
        shares.append(
            found["auto"].mean() / best if best > ROUNDING else float(found["auto"].mean() > -ROUNDING)
        )
        cells += [
            f"{share:.0%}" for share in (shares[-1], found["holds"].mean(), found["difference holds"].mean())
        ]
        print(f"| {name} | {episodes:,} | {' | '.join(cells)} |", flush=True)
    print(f"\nOn average, auto keeps {np.mean(shares):.0%} of the best gain.")


def rounds(runs: int, count: int = 5, episodes: int = 2_000, epsilon: float = 0.1) -> None:
    """Log, improve, and log again with the result, starting from random play."""
    print(f"{runs} runs. The mean value after each round, and the share of the gap closed after the last.\n")
    header = ["problem", "random", *map(str, range(1, count + 1)), "best ε-soft", "mean", "least"]
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for name in ("FrozenLake-v1", "Taxi-v4", "CliffWalking-v1"):
        problem = toy_text(name)
        options = {"max_steps": problem.max_steps, "missing_states": "uniform"}
        solve, values = partial(mclog.solve, problem.env, **options), np.zeros((runs, count))
        for run in range(runs):
            policy = "uniform"
            for turn in range(count):
                played = mclog.simulate(
                    problem.env, episodes=episodes, policy=policy, seed=count * run + turn, **options
                )
                policy = mclog.improve(played.log, epsilon=epsilon).policy
                values[run, turn] = solve(policy=policy).value
        start, best = solve(policy="uniform").value, solve(epsilon=epsilon).value
        closed = (values[:, -1] - start) / (best - start)
        cells = [f"{value:.4g}" for value in (start, *values.mean(axis=0), best)]
        print(f"| {name} | {' | '.join(cells)} | {closed.mean():.1%} | {closed.min():.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--problems", nargs="+", default=list(PROBLEMS), choices=PROBLEMS)
    parser.add_argument("--methods", nargs="+", default=METHODS[1:], help="The rivals of auto.")
    parser.add_argument("--rounds", action="store_true")
    given = parser.parse_args()
    if given.rounds:
        rounds(given.runs)
    else:
        compare_methods(given.problems, given.runs, list(dict.fromkeys(["auto", *given.methods])))


if __name__ == "__main__":
    main()
