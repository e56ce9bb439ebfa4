#!/usr/bin/env python3
"""What each method of `improve` truly gains, and how often it loses, against exact values.

improve.py [--runs N] [--rival-runs N] [--problems NAME ...]
improve.py --rounds [--runs N]
improve.py --rules [--runs N]

Needs the bench extra. A logger's ε is how often it acts at random in place of its usual action, which is the
optimal one unless the problem says otherwise. γ is 1.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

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
from mclog.policies.rules import RuleList
from mclog.policies.table import load_policy

RIVALS = ("greedy", "iterate", "control", "model", "safe")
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


def trial(problem: Problem, episodes: int, runs: dict[str, int]) -> dict[str, np.ndarray]:
    """Each method's true gain in each of its runs, and whether the default's intervals held the truth."""
    judge, found = Judge(problem._replace(target=None)), defaultdict(list)
    for run, log in enumerate(logs(judge.problem, episodes, max(runs.values()))):
        learning = log.filter(pl.col("episode") % 10 < 7)
        for method in (method for method in runs if run < runs[method]):
            # A rival needs no score, so it is given just as many episodes to learn from.
            result = (
                mclog.improve(log) if method == "auto" else mclog.improve(learning, method=method, holdout=0)
            )
            found[method].append(gain := judge.value(result.policy) - judge.usual)
            if method == "auto":
                found["holds"].append(holds(result.holdout.target, judge.usual + gain))
                found["difference holds"].append(holds(result.holdout.target.difference, gain))
    return {key: np.array(values) for key, values in found.items()}


def compare_methods(names: list[str], runs: dict[str, int]) -> None:
    print(
        f"Each method's mean gain, and the share of runs in which it is worse than the logger. Runs: {runs}\n"
    )
    header = ["problem (ε)", "episodes", *runs, "share of the best gain", "holds", "difference holds"]
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    shares = []
    for name in names:
        make, episodes = PROBLEMS[name]
        found = trial(make(), episodes, runs)
        cells = [f"{found[m].mean():+.3g} ({(found[m] < -ROUNDING).mean():.0%})" for m in runs]
        # Where no method gains, keeping the logger is the best that can be done.
        gain, best = found["auto"].mean(), max(found[method].mean() for method in runs)
        shares.append(gain / best if best > ROUNDING else float(gain > -ROUNDING))
        cells += [f"{s:.0%}" for s in (shares[-1], found["holds"].mean(), found["difference holds"].mean())]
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


def visitors(rng: np.random.Generator, count: int) -> pl.DataFrame:
    """Ten numbers, of which one is often missing, and a country."""
    frame = pl.DataFrame(rng.normal(size=(count, 10)), [f"x{i}" for i in range(10)])
    country = pl.Series(list("abcdefghijkl")).gather(rng.integers(12, size=count))
    return frame.with_columns(x9=pl.when(pl.Series(rng.random(count) > 0.3)).then("x9"), country=country)


def where(*cases: pl.Expr) -> list[pl.Expr]:
    """For each action, 1 where it is the best: in its own case, or for one more action, in none."""
    flags = [case.fill_null(False) for case in cases]
    return [flag.cast(float) for flag in (*flags, ~pl.any_horizontal(flags))]


X0, X1, X2 = pl.col("x0"), pl.col("x1"), pl.col("x2")
THREE_RULES = where(X0 > 0.5, (X0 <= 0.5) & (X1 > -0.3))


class Bandit(NamedTuple):
    """`means` has each action's mean reward. The logger's `usual` action is by default the best."""

    means: list[pl.Expr]
    rows: int
    clicks: bool = False
    epsilon: float = 1.0
    usual: pl.Expr | None = None

    def drawn(self, rng: np.random.Generator, count: int) -> tuple[pl.DataFrame, np.ndarray, np.ndarray]:
        """States, and in each the actions' mean rewards and the logger's probabilities."""
        states = visitors(rng, count)
        means = np.column_stack([states.with_columns(mean=mean)["mean"] for mean in self.means])
        usual = (
            means.argmax(axis=1) if self.usual is None else states.select(self.usual).to_series().to_numpy()
        )
        return (
            states,
            means,
            (1 - self.epsilon) * np.eye(len(self.means))[usual] + self.epsilon / len(self.means),
        )

    def log(self, seed: int) -> pl.DataFrame:
        states, means, probs = self.drawn(rng := np.random.default_rng(seed), self.rows)
        taken = np.arange(self.rows), (rng.random((self.rows, 1)) > probs.cumsum(axis=1)[:, :-1]).sum(axis=1)
        noise = rng.random(self.rows) if self.clicks else rng.normal(size=self.rows)
        reward = 1.0 * (noise < means[taken]) if self.clicks else means[taken] + noise
        columns = {"action": taken[1], "reward": reward, "behavior_prob": probs[taken]}
        return pl.DataFrame({"state": states.to_struct(), **columns}).with_row_index("episode")

    def gains(self, policy: pl.DataFrame) -> tuple[float, float]:
        """Of the policy and of the best one, over 200,000 fresh states whose mean rewards are known."""
        states, means, probs = self.drawn(np.random.default_rng(10**6), 200_000)
        advantages = means - (means * probs).sum(axis=1, keepdims=True)
        rules = RuleList.of(load_policy(policy), ())
        met, gain = rules.keys(states)["rule"].to_numpy(), 0.0
        for rule, action, prob in rules.numbered.table.filter(~pl.col("keep_behavior"))[:, :3].rows():
            gain += prob * advantages[met == rule, action].sum() / len(met)
        return gain, advantages.max(axis=1).mean()


# The last three leave little to find, and much to lose.
BANDITS = {
    "three rules": Bandit([X2 + 0.5 * best for best in THREE_RULES], 10_000),
    "a smooth crossing": Bandit([X2.sin() + 0.4 * (X0 - 0.5), X2.sin()], 10_000),
    "countries and gaps": Bandit(
        [
            X2 + 0.5 * best
            for best in where(pl.col("country").is_in(list("adfk")) & pl.col("x9").is_not_null())
        ],
        10_000,
    ),
    "exclusive or": Bandit([X2 + 0.5 * best for best in where((X0 > 0) ^ (X1 > 0))], 10_000),
    "exclusive or, more rows": Bandit([X2 + 0.5 * best for best in where((X0 > 0) ^ (X1 > 0))], 50_000),
    "clicks, 2% and 4%": Bandit([0.02 + 0.02 * best for best in THREE_RULES], 200_000, clicks=True),
    "six actions": Bandit([X2 - 0.3 * (X0 - place) ** 2 for place in np.linspace(-1.5, 1.5, 6)], 20_000),
    "a logger that is partly right (0.3)": Bandit(
        [X2 + 0.5 * best for best in THREE_RULES], 20_000, epsilon=0.3, usual=2 * (X0 <= 0.5)
    ),
    "a logger that no tree can match (0.2)": Bandit(
        [0.2 * pl.sum_horizontal("^x[0-7]$"), 0 * X0], 10_000, epsilon=0.2
    ),
    "a faint effect": Bandit([X2 + 0.02 * X0, X2], 5_000),
    "a faint effect, and a good logger (0.2)": Bandit([X2 + 0.05 * X0, X2], 5_000, epsilon=0.2),
}


def learn_rules(runs: int) -> None:
    print(
        f"{runs} runs.\n\n| problem (ε) | rows | rules | share of the best gain | worse | difference holds |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, bandit in BANDITS.items():
        rows = []
        for run in range(runs):
            result = mclog.improve(bandit.log(run))
            gain, most = bandit.gains(result.policy)
            held = holds(result.holdout.target.difference, gain)
            rows.append((result.states, gain / most, gain < -ROUNDING, held))
        rules, *shares = np.mean(rows, axis=0)
        print(
            f"| {name} | {bandit.rows:,} | {rules:.1f} | {' | '.join(f'{s:.0%}' for s in shares)} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--problems", nargs="+", default=list(PROBLEMS), choices=PROBLEMS)
    parser.add_argument("--rival-runs", type=int, default=20, help="Of the methods other than auto.")
    parser.add_argument("--rounds", action="store_true")
    parser.add_argument("--rules", action="store_true")
    given = parser.parse_args()
    if given.rounds:
        rounds(given.runs)
    elif given.rules:
        learn_rules(given.runs)
    else:
        runs = {"auto": given.runs} | dict.fromkeys(RIVALS, given.rival_runs)
        # It often takes its full hundred passes.
        compare_methods(given.problems, runs | {"iterate": 1 + given.rival_runs // 5})


if __name__ == "__main__":
    main()
