#!/usr/bin/env python3
"""How often the default interval holds the truth, and how sharp it is: intervals.py [RUNS] [TABLE ...]

Every figure comes through `mclog.estimate` or `mclog.compare`. The tests run some problems fewer times.
"""

import sys
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl
from known_values import (
    Chain,
    Problem,
    adding,
    equal_visits,
    forced,
    log_of,
    lognormal,
    many_actions,
    pareto,
    prize,
    returning,
    sampled,
    scored_at_the_end,
    surviving,
    three_heavy,
    uneven_visits,
    unlogged,
)

import mclog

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
# Logs that lack something.
LACKING = {
    "2% on an unlogged action": unlogged(0.02),
    "8% of rows forced": forced(0.08),
    "a score at the end of 20 steps": scored_at_the_end(20, 0.5, 0.7),
    "lognormal prizes, σ = 1.5": prize(1, 0.5, 0.8, 0.5, 1, lognormal(1.5)),
    "Pareto(1.5) prizes": prize(1, 0.5, 0.8, 0.5, 1, pareto(1.5)),
    "Pareto(1.16) prizes": prize(1, 0.5, 0.8, 0.5, 1, pareto(1.16)),
}
_REVENUE = prize(1, 0.5, 1, 0.005, 0.0025, lognormal(1))
# Light weights, each with its size of log.
LIGHT = {
    "A/B test, 0.5% clicks halved": (prize(1, 0.5, 1, 0.005, 0.0025), 200_000),
    "the same with revenue": (_REVENUE, 200_000),
    "the same, ten times the rows": (_REVENUE, 2_000_000),
    "revenue with σ = 1.5": (prize(1, 0.5, 1, 0.02, 0.01, lognormal(1.5)), 100_000),
    "a 10% arm, no difference": (prize(1, 0.1, 1, 0.01, 0.01), 10_000),
    "100 actions": (many_actions(1, 100), 10_000),
    "100 actions in 200 states": (many_actions(200, 100), 20_000),
    "5 steps": (Chain(5, 0.1).problem(), 2_000),
    "20 steps": (Chain(20, 0.05).problem(), 2_000),
    "100 steps": (adding(100, 0.5, 0.52, noise=1.0), 1_000),
    "100 steps, γ = 0.9": (adding(100, 0.5, 0.6, noise=1.0, gamma=0.9), 1_000),
}
_CLICKS = prize(1, 0.5, 1, 0.005, 0.0066)
# The size is the number of users, or of rows before sampling.
PRODUCTION = {
    f"{users:,} users, {name}{', sticky' * sticky}": (returning(visits, sticky=sticky), users)
    for users, name, visits in (
        (20, "30 visits each", equal_visits),
        (20, "three heavy", three_heavy),
        (2_000, "30 visits each", equal_visits),
        (2_000, "three heavy", three_heavy),
        (100_000, "uneven", uneven_visits),
    )
    for sticky in (False, True)
} | {
    "non-clicks kept at 5%": (sampled(_CLICKS, 0.05), 100_000),
    "non-buyers kept at 1%": (sampled(prize(1, 0.2, 1, 0.01, 0.01, lognormal(1)), 0.01), 100_000),
}


def holds(value: object, truth: float) -> bool:
    low, high = value.ci_low, value.ci_high
    return (low is None or low <= truth) and (high is None or truth <= high)


def z_test(log: pl.DataFrame, gamma: float) -> tuple[tuple[float, float], ...]:
    """The difference and its standard error, by two z-tests: by episode, and by decision.

    Errors are clustered by `user` and weighted by `sample_weight`. Episodes must have one length.
    """
    steps = log.height // log["episode"].n_unique() if "episode" in log else 1
    weights = (log["target_prob"] / log["behavior_prob"]).to_numpy().reshape(-1, steps).cumprod(axis=1)
    rewards = log["reward"].to_numpy().reshape(-1, steps) * gamma ** np.arange(steps)
    to_go = rewards[:, ::-1].cumsum(axis=1)[:, ::-1]
    mass = log["sample_weight"].to_numpy() if "sample_weight" in log else np.ones(len(weights))
    mass, w, g = mass / mass.sum(), weights[:, -1], to_go[:, 0]
    value = np.average(g, weights=mass * w)
    by_episode = value + w * (g - value) / (mass @ w) - g
    by_decision = (np.diff(weights, prepend=1) * (to_go - mass @ to_go)).sum(axis=1)

    def tested(terms: np.ndarray) -> tuple[float, float]:
        moves = mass * (terms - mass @ terms)
        moves = np.bincount(log["user"].to_numpy(), moves) if "user" in log else moves
        return mass @ terms, np.sqrt(moves @ moves * len(moves) / (len(moves) - 1))

    return tested(by_episode), tested(by_decision)


def trial(problem: Problem, episodes: int, runs: int, *, rival: bool = False) -> dict[str, float]:
    """The share of runs in which each interval held the truth, and so on. `width` is over the z-test's."""
    rng, gain, rows, rivals = np.random.default_rng(episodes), problem.target - problem.behavior, [], []
    true = "inconclusive" if abs(gain) < 1e-12 else "better" if gain > 0 else "worse"
    for _ in range(runs):
        log = problem.play(rng, episodes)
        result = mclog.estimate(log, **problem.options)
        target = result.target
        rows.append(
            {
                "target": holds(target, problem.target),
                "behavior": holds(result.behavior, problem.behavior),
                "difference": holds(target.difference, gain),
                "false verdict": target.verdict not in (true, "inconclusive"),
                "closed": target.width is not None,
                "power": target.verdict == true != "inconclusive",
                "width": target.difference.width or np.inf,
            }
        )
        rivals += [z_test(log, problem.options.get("gamma", 1.0))] if rival else []
    frame = pl.DataFrame(rows)
    shares = frame.mean().row(0, named=True) | {"width": frame["width"].median()}
    if rival:
        gains, errors = min(np.transpose(rivals, (1, 2, 0)), key=lambda test: np.median(test[1]))
        shares["width"] /= 2 * 1.96 * np.median(errors)
        shares["z power"] = np.mean(gains * np.sign(gain) > 1.96 * errors)
    return shares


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


def relative_width(problem: Problem, episodes: int, runs: int) -> float:
    """The median width of the target's interval, over that rival's."""
    rng = np.random.default_rng(episodes)
    logs = [problem.play(rng, episodes) for _ in range(runs)]
    ours = [mclog.estimate(log).target.width or np.inf for log in logs]
    return float(np.median(ours) / np.median([rival_width(log) for log in logs]))


def rows_held(states: pl.DataFrame, truth: np.ndarray) -> tuple[float, float]:
    """The share of a table's rows that hold their exact value, and the rows' median width."""
    low, high = states["ci_low"].fill_null(-np.inf).to_numpy(), states["ci_high"].fill_null(np.inf).to_numpy()
    exact = truth[states["state"].to_numpy()]
    return np.mean((low <= exact) & (exact <= high)), np.median(high - low)


def truncated_rows(greed: float, episodes: int, runs: int) -> np.ndarray:
    """Of v(s) at γ = 0.9, in episodes that are cut off at 50 steps. With no `greed` there is no target."""
    chain, rng = Chain(50, greed, 0.9), np.random.default_rng(episodes)
    logs = (chain.play(rng, episodes).drop(["target_prob"] * (not greed)) for _ in range(runs))
    truth = chain.values(chain.pi, 400)
    return np.mean([rows_held(mclog.estimate(log, gamma=0.9).states, truth) for log in logs], axis=0)


def skewed_rows(problem: Problem, visits: int, runs: int, *, target: bool) -> np.ndarray:
    """Of 100 states that have the same prizes, and about so many visits each."""
    rng, held = np.random.default_rng(visits), []
    for _ in range(runs):
        log = problem.play(rng, 100 * visits).with_columns(state=rng.integers(100, size=100 * visits))
        states = mclog.estimate(log if target else log.drop("target_prob")).states
        held.append(rows_held(states, np.full(100, problem.target if target else problem.behavior)))
    return np.array([np.mean(held, axis=0)[0], np.median(held, axis=0)[1]])


def false_segments(segments: int, runs: int) -> float:
    """The share of logs with no true difference in which any segment has a verdict."""
    rng, problem = np.random.default_rng(segments), prize(1, 0.5, 1, 0.3, 0.3)
    logs = (
        problem.play(rng, 500 * segments).with_columns(part=pl.col("episode") % segments) for _ in range(runs)
    )
    return np.mean(
        [(mclog.estimate(log, by="part").segments["verdict"] != "inconclusive").any() for log in logs]
    )


def false_winners(episodes: int, runs: int) -> float:
    """Two targets put 5% on different unlogged actions. The one that is better on the rest is truly worse."""
    rng = np.random.default_rng(episodes)
    targets = [{0: 0.3, 1: 0.65, 2: 0.05}, {0: 0.45, 1: 0.5, 3: 0.05}]  # action 2 never pays, and 3 always
    tables = [pl.DataFrame({"action": list(target), "prob": list(target.values())}) for target in targets]
    wrong = 0
    for _ in range(runs):
        good = rng.random(episodes) < 0.5
        log = log_of(np.ones(episodes, int), good, 1.0 * (rng.random(episodes) < 0.3 + 0.2 * good), 0.5, 0.5)
        result = mclog.compare(log.drop("target_prob").with_columns(action=1 * good), target=tables)
        wrong += result.winner == result.targets[0].name
    return wrong / runs


def looked_at_daily(problem: Problem, episodes: int, runs: int, looks: int = 50) -> dict[str, float]:
    """Of logs with no true difference: how many ever get a verdict, and the last width over the default's."""
    rng, rows = np.random.default_rng(episodes), []
    for _ in range(runs):
        log = problem.play(rng, episodes)
        seen = [log.head(log.height * look // looks) for look in range(1, looks + 1)]
        results = [mclog.estimate(part, interval="sequential").target for part in seen]
        width = results[-1].difference.width / mclog.estimate(log).target.difference.width
        rows.append((any(result.verdict != "inconclusive" for result in results), width))
    return {"false verdict": np.mean(rows, axis=0)[0], "width": np.median(rows, axis=0)[1]}


def power_as_planned(problem: Problem, pilot: int, runs: int) -> tuple[float, float]:
    """The median `episodes_needed` for the true difference, and how often a log of that size shows it."""
    rng, gain, rows = np.random.default_rng(pilot), problem.target - problem.behavior, []
    for _ in range(runs):
        needed = mclog.estimate(
            problem.play(rng, pilot), detect=gain, **problem.options
        ).target.episodes_needed
        verdict = mclog.estimate(problem.play(rng, needed), **problem.options).target.verdict
        rows.append((needed, verdict == ("better" if gain > 0 else "worse")))
    return np.median(rows, axis=0)[0], np.mean(rows, axis=0)[1]


def percents(shares: Iterable[float]) -> list[str]:
    return [f"{100 * share:.1f}" for share in shares]


_HELD = "target", "behavior", "difference", "false verdict"
Rows = Iterator[list[str]]


def coverage(runs: int) -> Rows:
    yield ["problem", "target", "logging policy", "difference", "false verdict", "closed", "power"]
    for name, problem in (PROBLEMS | LACKING).items():
        trials = pl.DataFrame([trial(problem, episodes, runs) for episodes in SIZES])
        worst = trials.select(pl.min(*_HELD[:3]), pl.max(_HELD[3]), pl.min("closed"), pl.last("power"))
        yield [name, *percents(worst.row(0))]


def _against_z(problems: dict[str, tuple[Problem, int]], runs: int) -> Rows:
    yield [
        "log",
        "size",
        "target",
        "logging policy",
        "difference",
        "false verdict",
        "width",
        "power",
        "z-test's",
    ]
    for name, (problem, size) in problems.items():
        shares = trial(problem, size, runs // 10 if size > 1e6 else runs, rival=True)
        powers = (
            percents([shares["power"], shares["z power"]]) if problem.target != problem.behavior else ["", ""]
        )
        yield [name, f"{size:,}", *percents(shares[key] for key in _HELD), f"{shares['width']:.2f}", *powers]


def light(runs: int) -> Rows:
    return _against_z(LIGHT, runs)


def production(runs: int) -> Rows:
    return _against_z(PRODUCTION, runs)


def away(runs: int) -> Rows:
    chances = 0.52, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9
    trials = [trial(adding(20, 0.5, pi, noise=1.0), 1000, runs) for pi in chances]
    yield ["the target's chance of the good action", *map(str, chances)]
    yield ["the difference's width", *(f"{shares['width']:.2f}" for shares in trials)]
    yield ["it holds", *percents(shares["difference"] for shares in trials)]


def tables(runs: int) -> Rows:
    yield ["table", "rows that hold", "width"]
    cases = {
        f"cut off, {name}, {episodes:,} episodes": truncated_rows(greed, episodes, runs // 4)
        for name, greed in (("the logging policy", 0), ("a near target", 0.05))
        for episodes in (200, 5_000)
    } | {
        f"lognormal, {name}, {visits} visits": skewed_rows(problem, visits, runs // 10, target=target)
        for problem in [prize(1, 0.5, 0.8, 1, 1, lognormal(1.5))]
        for name, target in (("the logging policy", False), ("a target", True))
        for visits in (5, 30, 300)
    }
    for name, (held, width) in cases.items():
        yield [name, *percents([held]), f"{width:.2f}"]


def decisions(runs: int) -> Rows:
    yield ["question", "answer"]
    yield ["logs with a false verdict in any of 20 segments", *percents([false_segments(20, runs)])]
    yield ["false winners among targets with unlogged actions", *percents([false_winners(20_000, runs)])]
    for name, problem, episodes in (
        ("clicks", prize(1, 0.5, 1, 0.02, 0.02), 50_000),
        ("5 steps", NEAR["near: no difference"], 5_000),
    ):
        found = looked_at_daily(problem, episodes, runs // 4)
        yield [f"sequential, {name}: a false verdict in 50 looks", *percents([found["false verdict"]])]
        yield [f"sequential, {name}: width at the last", f"{found['width']:.2f}"]
    for name, problem, pilot in (
        ("clicks", prize(1, 0.5, 1, 0.02, 0.024), 5_000),
        ("revenue", prize(1, 0.5, 1, 0.05, 0.06, lognormal(1)), 10_000),
        ("20 steps", adding(20, 0.5, 0.55, noise=4.0), 300),
    ):
        needed, power = power_as_planned(problem, pilot, runs)
        yield [f"power at `episodes_needed`, {name} (about {needed:,.0f})", *percents([power])]


if __name__ == "__main__":
    for table in sys.argv[2:] or ("light", "coverage", "away", "tables", "production", "decisions"):
        for number, row in enumerate(globals()[table](int(sys.argv[1]) if len(sys.argv) > 1 else 1000)):
            print(f"| {' | '.join(row)} |" + f"\n|---|{'--:|' * (len(row) - 1)}" * (not number), flush=True)
        print()
