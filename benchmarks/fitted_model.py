#!/usr/bin/env python3
"""The error of `--estimator model` where states never repeat, against values simulated in the true problem.

fitted_model.py [--runs N] [--problems NAME ...] [--columns]

Needs the bench and learn extras. Each run logs the problem anew and compares five targets, given as functions
or as columns of probabilities. γ is 1. The last two problems are built to break the model.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.random import Generator
from scipy.stats import spearmanr

import mclog
from mclog.compiled import Bools, Floats, Ints
from mclog.results.comparison import Candidate

SAMPLING = ("weighted", "ordinary", "per_decision", "weighted_per_decision")
# From observations, a probability for each action.
Policy = Callable[[Floats], Floats]


class Problem(NamedTuple):
    """Many episodes are stepped at once. `step` gives the next states, the rewards and which have ended."""

    start: Callable[[int, Generator], Floats]
    step: Callable[[Floats, Ints, Generator], tuple[Floats, Floats, Bools]]
    limit: int
    episodes: int
    behavior: Policy
    targets: Sequence[Policy]
    observe: Callable[[Floats, Generator], Floats] = lambda state, _: state


def greedy(choose: Callable[[Floats], Ints], actions: int, epsilon: float = 0.0) -> Policy:
    return lambda seen: (1 - epsilon) * np.eye(actions)[choose(seen).astype(int)] + epsilon / actions


def draw(probs: Floats, random: Generator) -> Ints:
    totals = probs.cumsum(axis=1)
    return (totals < random.random((len(probs), 1)) * totals[:, -1:]).sum(axis=1)


def cartpole() -> Problem:
    """Gymnasium's CartPole-v1. The targets are linear controllers, and the logger is a noisy one."""

    def step(state: Floats, action: Ints, _: Generator) -> tuple[Floats, Floats, Bools]:
        _x, speed, angle, spin = state.T
        push = (20 * action - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
        turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * np.cos(angle) ** 2 / 1.1))
        after = state + 0.02 * np.column_stack([speed, push - 0.05 * turn * np.cos(angle) / 1.1, spin, turn])
        return after, np.ones(len(state)), (abs(after[:, 0]) > 2.4) | (abs(after[:, 2]) > np.radians(12))

    def controller(*gains: float, epsilon: float = 0.0) -> Policy:
        return greedy(lambda seen: seen[:, :4] @ gains > 0, 2, epsilon)

    gains = (0.1, 0.3, 3, 1), (0, -0.3, 3, 1), (0, 0, 0, 1), (-0.5, 0, 3, 0.3), (0, 0, 1, 0)
    return Problem(
        lambda count, random: random.uniform(-0.05, 0.05, (count, 4)),
        step,
        500,
        300,
        controller(0, 0, 3, 1, epsilon=0.45),
        [controller(*each) for each in gains],
    )


def mountain_car() -> Problem:
    """Gymnasium's MountainCar-v0. Each policy pushes the way that the car moves, more or less."""

    def step(state: Floats, action: Ints, _: Generator) -> tuple[Floats, Floats, Bools]:
        speed = np.clip(state[:, 1] + 0.001 * (action - 1) - 0.0025 * np.cos(3 * state[:, 0]), -0.07, 0.07)
        place = np.clip(state[:, 0] + speed, -1.2, 0.6)
        speed[(place == -1.2) & (speed < 0)] = 0
        return np.column_stack([place, speed]), -np.ones(len(state)), (place >= 0.5) & (speed >= 0)

    def pumping(lead: float, epsilon: float) -> Policy:
        return greedy(lambda seen: 2 * (seen[:, 1] > lead * (seen[:, 0] + 0.52)), 3, epsilon)

    return Problem(
        lambda count, random: np.column_stack([random.uniform(-0.6, -0.4, count), np.zeros(count)]),
        step,
        200,
        300,
        pumping(0, 0.3),
        [pumping(0, 0), pumping(0, 0.15), pumping(0.03, 0.1), pumping(-0.02, 0.1), pumping(0, 0.5)],
    )


def acrobot() -> Problem:
    """Gymnasium's Acrobot-v1. Each policy swings with one joint's speed, or against the other's."""

    def slope(state: Floats, torque: Ints) -> Floats:
        first, second, spin1, spin2 = state.T
        d1, d2 = 3.5 + np.cos(second), 1.25 + 0.5 * np.cos(second)
        phi2 = 4.9 * np.sin(first + second)
        phi1 = -np.sin(second) * (0.5 * spin2**2 + spin1 * spin2) + 14.7 * np.sin(first) + phi2
        turn2 = (torque + d2 / d1 * phi1 - 0.5 * spin1**2 * np.sin(second) - phi2) / (1.25 - d2**2 / d1)
        return np.column_stack([spin1, spin2, -(d2 * turn2 + phi1) / d1, turn2])

    def step(state: Floats, action: Ints, _: Generator) -> tuple[Floats, Floats, Bools]:
        slopes = [slope(state, action - 1)]
        for time in (0.1, 0.1, 0.2):
            slopes.append(slope(state + time * slopes[-1], action - 1))
        most = np.pi * np.array([np.inf, np.inf, 4, 9])
        after = np.clip(state + 0.2 / 6 * np.tensordot([1, 2, 2, 1], slopes, 1), -most, most)
        ended = -np.cos(after[:, 0]) - np.cos(after[:, 0] + after[:, 1]) > 1
        return after, ended - 1.0, ended

    def observe(state: Floats, _: Generator) -> Floats:
        return np.column_stack([f(state[:, i]) for i in (0, 1) for f in (np.cos, np.sin)] + [state[:, 2:]])

    def swinging(first: float, second: float, epsilon: float) -> Policy:
        return greedy(lambda seen: 2 * (first * seen[:, 4] + second * seen[:, 5] > 0), 3, epsilon)

    settings = (-1, 0, 0), (0, 1, 0.2), (-1, 0, 0.35), (0, 1, 0.6), (-1, 0, 0.7)
    return Problem(
        lambda count, random: random.uniform(-0.1, 0.1, (count, 4)),
        step,
        500,
        300,
        swinging(0, 1, 0.5),
        [swinging(*each) for each in settings],
        observe,
    )


def pendulum() -> Problem:
    """Gymnasium's Pendulum-v1, with a torque of −2, 0 or 2. Each policy swings up, and then balances."""

    def step(state: Floats, action: Ints, _: Generator) -> tuple[Floats, Floats, Bools]:
        (angle, spin), torque = state.T, 2 * (action - 1)
        cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = np.clip(spin + 0.05 * (15 * np.sin(angle) + 3 * torque), -8, 8)
        return np.column_stack([angle + 0.05 * spin, spin]), -cost, np.zeros(len(state), bool)

    def choose(seen: Floats) -> Ints:
        cos, sin, spin = seen.T
        return 2 * (np.where(cos > 0.9, -5 * sin - spin, spin * (15 - 15 * cos - spin**2 / 2)) > 0)

    return Problem(
        lambda count, random: random.uniform(-1, 1, (count, 2)) * [np.pi, 1],
        step,
        200,
        200,
        greedy(choose, 3, 0.5),
        [greedy(choose, 3, epsilon) for epsilon in (0, 0.3, 0.55, 0.7, 1)],
        lambda state, _: np.column_stack([np.cos(state[:, 0]), np.sin(state[:, 0]), state[:, 1]]),
    )


def process() -> Problem:
    """Ten coupled numbers, three actions that shift them, noise in every move and reward, and 50 steps."""
    fixed = np.random.default_rng(0)
    coupling, shifts = fixed.normal(0, 0.4, (10, 10)), fixed.normal(0, 0.25, (3, 10))

    def step(state: Floats, action: Ints, random: Generator) -> tuple[Floats, Floats, Bools]:
        after = 0.7 * state + 0.3 * np.tanh(state @ coupling) + shifts[action]
        reward = state[:, 0] - 0.3 * state[:, 1] ** 2 + np.sin(state[:, 2]) + random.normal(size=len(state))
        return after + random.normal(0, 0.4, state.shape), reward, np.zeros(len(state), bool)

    def softmax(sharpness: float) -> Policy:
        gains = sharpness * fixed.normal(0, 0.3, (10, 3))
        return lambda seen: (odds := np.exp(seen @ gains)) / odds.sum(axis=1, keepdims=True)

    def start(count: int, random: Generator) -> Floats:
        return random.normal(size=(count, 10))

    return Problem(start, step, 50, 1000, softmax(0.5), [softmax(3) for _ in range(5)])


def sepsis() -> Problem:
    """ICU-Sepsis. The log has the state's 47 features, plus noise. A policy acts on the nearest state."""
    arrays = np.load(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz"))
    patients, survived = 713, 714  # the other states are ends
    moves, first = arrays["tx_mat"][:patients], arrays["d_0"]
    centres, clinicians = arrays["state_cluster_centers"][:patients], arrays["expert_policy"][:patients]
    # Each pair's cumulative probabilities, on top of the pair's number.
    ladder = (moves.cumsum(axis=2).clip(max=1) + np.arange(patients * 25).reshape(-1, 25, 1)).ravel()

    def step(state: Floats, action: Ints, random: Generator) -> tuple[Floats, Floats, Bools]:
        after = ladder.searchsorted(25 * state + action + random.random(len(state))) % len(first)
        return after, 1.0 * (after == survived), after >= patients

    def mixed(sign: int, share: float) -> Policy:
        """That share of the time, the action of the clinicians' that is best, or worst, for one step."""
        chain = np.einsum("sa,san->sn", clinicians, moves)
        v = np.linalg.solve(np.eye(patients) - chain[:, :patients], chain[:, survived])
        q = moves[:, :, :patients] @ v + moves[:, :, survived]
        chosen = np.eye(25)[np.where(clinicians > 0, sign * q, -np.inf).argmax(axis=1)]
        table = (1 - share) * clinicians + share * chosen
        return lambda seen: table[(seen @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)]

    return Problem(
        lambda count, random: random.choice(len(first), count, p=first),
        step,
        500,
        5000,
        mixed(1, 0),
        [mixed(1, 1), mixed(1, 0.5), mixed(1, 0.1), mixed(-1, 0.4), mixed(-1, 1)],
        lambda state, random: centres[state] + random.normal(0, 0.3, (len(state), 47)),
    )


def cluttered() -> Problem:
    """CartPole, with twenty more columns of pure noise."""
    return cartpole()._replace(
        observe=lambda state, random: np.hstack([state, random.normal(size=(len(state), 20))])
    )


def hidden() -> Problem:
    """CartPole without the cart's place and speed, so that the state is not Markov."""
    return cartpole()._replace(observe=lambda state, _: state * [0, 0, 1, 1])


PROBLEMS = {
    each.__name__: each
    for each in (cartpole, mountain_car, acrobot, process, sepsis, pendulum, cluttered, hidden)
}


def steps(problem: Problem, policy: Policy, count: int, seed: int) -> Iterator[dict[str, np.ndarray]]:
    random = np.random.default_rng(seed)
    episode, state = np.arange(count), problem.start(count, random)
    for step in range(problem.limit):
        probs = policy(seen := problem.observe(state, random))
        action = draw(probs, random)
        state, reward, ended = problem.step(state, action, random)
        yield {
            "episode": episode,
            "step": np.full(len(episode), step),
            "state": seen,
            "action": action,
            "reward": reward,
            "behavior_prob": probs[np.arange(len(probs)), action],
            "terminated": ended,
            "truncated": ~ended & (step == problem.limit - 1),
        }
        episode, state = episode[~ended], state[~ended]
        if not len(episode):
            return


def logged(problem: Problem, seed: int) -> pl.DataFrame:
    parts = list(steps(problem, problem.behavior, problem.episodes, seed))
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return pl.DataFrame(columns).sort("episode", "step")


def true_value(problem: Problem, policy: Policy) -> float:
    count = 10 * problem.episodes
    return sum(part["reward"].sum() for part in steps(problem, policy, count, 10**6)) / count


def ask(policy: Policy, states: pl.DataFrame) -> Floats:
    return policy(states["state"].explode(empty_as_null=False).to_numpy().reshape(states.height, -1))


def compared(problem: Problem, seed: int, columns: bool) -> list[Candidate]:
    log = logged(problem, seed)
    targets = {f"target{number}": partial(ask, each) for number, each in enumerate(problem.targets)}
    given = {"target_prob": list(targets)} if columns else {"target": targets}
    if columns:
        taken = np.arange(log.height), log["action"].to_numpy()
        log = log.with_columns(**{name: target(log)[taken] for name, target in targets.items()})
    result = mclog.compare(log, estimator=["model", *SAMPLING], seed=seed, **given)
    return sorted(result.targets, key=lambda target: target.name)


def row(name: str, runs: int, columns: bool) -> float:
    """Print a problem's figures. Where an estimator has no value, the logging policy's stands in."""
    problem = PROBLEMS[name]()
    truth = np.array([true_value(problem, target) for target in problem.targets])
    results = [compared(problem, seed, columns) for seed in range(1, runs + 1)]

    def table(read: Callable[[Candidate], float | None], missing: float) -> Floats:
        cells = np.array([[read(target) for target in targets] for targets in results], float)
        return np.where(np.isnan(cells), missing, cells)

    def error(values: Floats) -> float:
        return np.sqrt(np.mean((values - truth) ** 2))

    logging = true_value(problem, problem.behavior)
    values = table(lambda target: target.value, logging)
    best = min(error(table(lambda target, name=name: target.estimates[name], logging)) for name in SAMPLING)
    low, high = table(lambda target: target.ci_low, -np.inf), table(lambda target: target.ci_high, np.inf)
    cells = (
        name,
        " / ".join(f"{value:.3g}" if abs(value) < 1000 else f"{value:,.0f}" for value in truth),
        f"{best:.3g}",
        f"{error(values):.3g}",
        f"{error(values) / best:.2f}",
        f"{np.mean([np.nan_to_num(spearmanr(each, truth).statistic) for each in values]):.2f}",
        f"{100 * np.mean((low <= truth) & (truth <= high)):.0f}",
        f"{sum(targets[0].estimator != 'model' for targets in results)} of {runs}",
    )
    print("|", " | ".join(cells), "|", flush=True)
    return error(values) / best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=6)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--columns", action="store_true")
    options = parser.parse_args()
    print(
        "| problem | true values | RMSE: best IS | model | ratio | rank correlation | holds, % | set aside |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    ratios = {name: row(name, options.runs, options.columns) for name in options.problems}
    if sound := [ratio for name, ratio in ratios.items() if name not in ("cluttered", "hidden")]:
        print(f"Geometric mean, without cluttered and hidden: {np.exp(np.log(sound).mean()):.2f}")
