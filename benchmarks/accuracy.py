#!/usr/bin/env python3
"""Each estimator's error and each interval's coverage, against exact values.

accuracy.py [--episodes N ...] [--runs N] [--problems NAME ...]

Needs the bench extra. The logging policy is the optimal one with ε = 0.5 and the target the same with
ε = 0.1, unless a problem says otherwise. γ is 1.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import distribution
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import polars as pl
from intervals import holds, rival_width

import mclog

RUNS = {200: 100, 5_000: 30}
SAMPLING = ("weighted", "ordinary", "per_decision", "weighted_per_decision", "per_decision_baseline")
COLUMNS = ["state", "action", "next_state", "prob", "reward"]


class Problem(NamedTuple):
    env: Any
    behavior: Any
    target: Any
    max_steps: int | None = None
    seen: pl.Expr | None = None  # what the log shows of the state, if not all


def softened(env: Any, max_steps: int | None = None, seen: pl.Expr | None = None) -> Problem:
    best = mclog.solve(env, max_steps=max_steps).policy
    policies = (mclog.solve(env, policy=best, epsilon=e, max_steps=max_steps).policy for e in (0.5, 0.1))
    return Problem(env, *policies, max_steps, seen)


def random_table(ending: float, seed: int, states: int = 20, actions: int = 4) -> pl.DataFrame:
    """Each pair has five successors, and each outcome a normal reward."""
    rng, rows = np.random.default_rng(seed), []
    for state, action in np.ndindex(states, actions):
        probs = [*(1 - ending) * rng.dirichlet(np.ones(5)), ending]
        nexts = [*rng.choice(states, 5, replace=False).tolist(), None]
        rows += [(state, action, *outcome, rng.normal()) for outcome in zip(nexts, probs, strict=True)]
    return pl.DataFrame(rows, COLUMNS, orient="row").with_columns(start_prob=1 / states)


def random_problem(horizon: int) -> Problem:
    return softened(random_table(1 / horizon, horizon))


def toy_text(name: str) -> Problem:
    """As a table, which simulates far faster than the environment."""
    env = gymnasium.make(name)
    inner = env.unwrapped
    rows = [
        (state, action, None if done else int(after), prob, reward, inner.initial_state_distrib[state])
        for state, actions in inner.P.items()
        for action, outcomes in actions.items()
        for prob, after, reward, done in outcomes
    ]
    table = pl.DataFrame(rows, [*COLUMNS, "start_prob"], orient="row", infer_schema_length=None)
    return softened(table, env.spec.max_episode_steps)


def sepsis() -> Problem:
    """The clinicians log. Half the time, the target takes the best of the actions that they use."""
    arrays = np.load(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz"))
    patients, clinicians = 713, arrays["expert_policy"][:713]  # the other states are ends
    moves = arrays["tx_mat"][:patients] * (clinicians > 0)[:, :, None]
    state, action, after = outcomes = np.nonzero(moves)
    columns = state, action, after, moves[outcomes], arrays["r_mat"][outcomes]
    table = pl.DataFrame(dict(zip(COLUMNS, columns, strict=True)))
    table = table.with_columns(terminated=after >= patients, start_prob=arrays["d_0"][state])
    state, action = np.nonzero(clinicians)
    behavior = pl.DataFrame({"state": state, "action": action, "prob": clinicians[state, action]})
    best = mclog.solve(table).policy["action"].to_numpy()
    target = behavior.with_columns(prob=(clinicians[state, action] + (best[state] == action)) / 2)
    return Problem(table, behavior, target, 500)


def two_actions(good: float, states: int = 1) -> dict[int, dict[int, float]]:
    return {state: {1: good, 0: 1 - good} for state in range(states)}


def surviving() -> Problem:
    """+1 a step. The target always takes the action that ends an episode once in 2,000 steps."""
    rows = [(0, 1, 0, 0.9995, 1), (0, 1, None, 0.0005, 1), (0, 0, 0, 0.8, 1), (0, 0, None, 0.2, 1)]
    return Problem(pl.DataFrame(rows, COLUMNS, orient="row"), two_actions(0.5), {0: 1})


def hidden_first_action() -> Problem:
    """One visible state and two steps. The first action alone decides the final reward."""
    rows = [(0, 1, 1, 1, 0), (0, 0, 2, 1, 0), *((s, a, None, 1, 3 - 2 * s) for s in (1, 2) for a in (0, 1))]
    table = pl.DataFrame(rows, COLUMNS, orient="row")
    return Problem(table, two_actions(0.8808, 3), two_actions(0.1192, 3), seen=pl.col("state") * 0)


def aliased() -> Problem:
    """A random problem whose log shows only half of what tells its states apart."""
    table, rng = random_table(0.2, 1), np.random.default_rng(1)
    favourite = rng.integers(4, size=10)
    target = {s: {a: 0.1 + 0.6 * (a == favourite[s // 2]) for a in range(4)} for s in range(20)}
    return Problem(table, "uniform", target, seen=pl.col("state") // 2)


MARKOV: dict[str, Callable[[], Problem]] = {
    "blackjack": partial(softened, "blackjack"),
    "loop": lambda: Problem("loop", "uniform", {0: {"back": 0.9, "end": 0.1}}),
    "sailboat": partial(softened, "sailboat"),
    **{f"random {horizon}": partial(random_problem, horizon) for horizon in (2, 5, 20, 100)},
    "FrozenLake": partial(toy_text, "FrozenLake-v1"),
    "ICU-Sepsis": sepsis,
}
FAILURES: dict[str, Callable[[], Problem]] = {
    "unseen pairs (Taxi)": partial(toy_text, "Taxi-v4"),
    "loop with no exit": surviving,
    "time limit": lambda: softened(random_table(0.02, 2), 15),
    "hidden first action": hidden_first_action,
    "aliased states": aliased,
}


def logs(problem: Problem, episodes: int, runs: int) -> Iterator[pl.DataFrame]:
    together = max(1, 20_000 // episodes)
    for first in range(0, runs, together):
        options = {"policy": problem.behavior, "target": problem.target, "max_steps": problem.max_steps}
        size = episodes * min(together, runs - first)
        log = mclog.simulate(problem.env, episodes=size, seed=episodes + first, **options).log
        log = log.with_columns(
            *[problem.seen] * (problem.seen is not None), run=pl.col("episode") // episodes
        )
        yield from log.partition_by("run")


def trial(problem: Problem, episodes: int, runs: int) -> dict[str, float]:
    truth, usual = (
        mclog.solve(problem.env, policy=policy, max_steps=problem.max_steps).value
        for policy in (problem.target, problem.behavior)
    )
    rows = []
    for log in logs(problem, episodes, runs):
        estimate = partial(mclog.estimate, log, tables=False)
        target = estimate(estimator=["model", "all"]).target
        # A user who asks for the model gets its headline, which may be the default's.
        values = target.estimates | {"model": target.value}
        row = {name: None if value is None else (value - truth) ** 2 for name, value in values.items()}
        row |= {"steps": log.height / episodes, "used": target.estimator == "model"}
        row |= {"holds": holds(target, truth), "difference holds": holds(target.difference, truth - usual)}
        row |= {"closed": target.width is not None, "width": target.width or np.inf}
        if episodes <= 5_000:
            row["rival width"] = rival_width(log)
            row["doubly_robust holds"] = holds(estimate(estimator="doubly_robust").target, truth)
            row["bootstrap holds"] = holds(estimate(estimator="weighted", interval="bootstrap").target, truth)
        rows.append(row)
    frame = pl.DataFrame(rows, infer_schema_length=None).cast(pl.Float64)
    means = frame.select(pl.exclude("^.*width$").mean(), pl.col("^.*width$").median()).fill_null(np.nan)
    return {k: np.sqrt(mean) if k in values else mean for k, mean in means.row(0, named=True).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, nargs="+", default=list(RUNS))
    parser.add_argument("--runs", type=int)
    parser.add_argument("--problems", nargs="+", default=[*MARKOV, *FAILURES], choices=[*MARKOV, *FAILURES])
    given = parser.parse_args()
    problems = {name: (MARKOV | FAILURES)[name]() for name in given.problems}
    errors = ["weighted", "best IS", "doubly_robust", "weighted_doubly_robust", "model"]
    shares = ["used", "closed", "holds", "difference holds"]
    others = [f"{name} holds" for name in ("doubly_robust", "bootstrap")]
    for episodes in given.episodes:
        runs, ratios = given.runs or RUNS.get(episodes, 100), []
        header = ["problem", "steps", *errors, *shares, "width / Cressie–Read", *others]
        print(f"\n{episodes:,} episodes, {runs} runs. RMSE, then shares of runs; unnamed ones are model's.\n")
        print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
        for name, problem in problems.items():
            found = trial(problem, episodes, runs)
            found["best IS"] = np.nanmin([found[estimator] for estimator in SAMPLING])
            narrowing = found["width"] / found.get("rival width", np.nan)
            cells = [name, f"{found['steps']:.1f}", *(f"{found[key]:.3g}" for key in errors)]
            cells += [*(f"{found[key]:.0%}" for key in shares), f"{narrowing:.3f}".replace("nan", "")]
            cells += [f"{found[key]:.0%}" if key in found else "" for key in others]
            print(f"| {' | '.join(cells)} |", flush=True)
            # The margin admits a horizon of 5 whose sample falls short of it.
            if name in MARKOV and found["steps"] >= 4.9:
                ratios.append((found["model"] / found["best IS"], narrowing))
        if ratios:
            error, width = np.exp(np.log(ratios).mean(axis=0))
            widths = "" if np.isnan(width) else f", width ratio {width:.3f}"
            print(f"\nGeometric means at horizons of 5 or more: RMSE ratio {error:.3f}{widths}")


if __name__ == "__main__":
    main()
