"""`mclog.simulate`: play episodes, log them, and perhaps learn."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Integral
from os import PathLike, fspath
from pathlib import Path

import numpy as np
import polars as pl

from mclog.errors import MclogError, UsageError
from mclog.io.output import check_output
from mclog.io.stream import parquet_stream
from mclog.policies.table import write_policy
from mclog.progress import announce
from mclog.results.simulation import Simulation
from mclog.simulators.acting import Plan, Policy
from mclog.simulators.catalogue import Gym, check_options, open_environment, started
from mclog.simulators.finite import FiniteRun
from mclog.simulators.gym import GymRun
from mclog.simulators.problem import Problem
from mclog.simulators.runs import Run, Tally
from mclog.wording import shown

LEARNERS = ("exploring-starts", "epsilon-greedy")
DEFAULT_EPSILON = 0.1


def simulate(
    env: object,
    *,
    episodes: int = 1000,
    output: str | PathLike[str] | None = None,
    policy: object = "uniform",
    target: object = None,
    epsilon: float | None = None,
    seed: int | None = None,
    start: object = None,
    exploring_starts: bool = False,
    max_steps: int | None = None,
    missing_states: str = "error",
    learn: str | None = None,
    policy_out: str | PathLike[str] | None = None,
    gamma: float = 1.0,
    keep_log: bool = True,
) -> Simulation:
    """Play episodes, and log each decision with the probability that was in force.

    `env` is `blackjack`, `loop`, `sailboat`, `gym:ID`, a Gymnasium environment, or a table of transitions as
    a path or a frame. The log streams to `output`; without one it is the result's `log`, unless `keep_log` is
    false. `policy` acts, at random with probability `epsilon`, and `target` fills a `target_prob` column.
    `learn` is `exploring-starts` or `epsilon-greedy`: Monte Carlo control that begins with `policy`.
    """
    learn = learn.replace("_", "-") if isinstance(learn, str) else learn
    if epsilon is None:
        epsilon = DEFAULT_EPSILON if learn == "epsilon-greedy" else 0.0
    fractions = {"--epsilon": epsilon, "--gamma": gamma}
    check_options(missing_states, fractions, {"--episodes": episodes or 0, "--max-steps": max_steps})
    _check_learning(learn, epsilon, policy_out)
    if seed is None:
        seed = secrets.randbelow(10**9)
    elif not (isinstance(seed, Integral) and seed >= 0):
        raise UsageError(f"--seed must be a whole number, 0 or more, not {shown(seed)}.")
    max_steps = max_steps and int(max_steps)

    with ExitStack() as stack:
        environment, inputs = stack.enter_context(open_environment(env, max_steps))
        plan = Plan(
            episodes=int(episodes),
            policy=Policy(policy, missing_states),
            target=None if target is None else Policy(target, missing_states),
            epsilon=epsilon,
            gamma=gamma,
            learns=learn is not None,
            exploring_starts=bool(exploring_starts or learn == "exploring-starts"),
        )
        _check_outputs(output, policy_out, inputs + plan.policy.paths + (plan.target or plan.policy).paths)
        run = _run(environment, plan, start, max_steps)
        frames: list[pl.DataFrame] = []
        write: Callable[[pl.DataFrame], None] | None = frames.append if keep_log else None
        if output is not None:
            write = stack.enter_context(parquet_stream(output, arrow_types=False))
        tally = Tally()
        for batch in run.batches(np.random.default_rng(seed)):
            tally.add(batch)
            if write is not None:
                write(batch.rows())
            announce("Simulating", tally.episodes, plan.episodes)
        learned, q = run.learned() if learn else (None, None)
        if policy_out is not None and learned is not None:
            write_policy(learned, policy_out)

    return Simulation(
        env=environment.name,
        episodes=tally.episodes,
        steps=tally.steps,
        truncated=tally.truncated,
        seed=int(seed),
        gamma=float(gamma),
        epsilon=float(epsilon),
        learn=learn,
        mean_return=tally.mean,
        standard_error=tally.standard_error(),
        output=None if output is None else fspath(output),
        policy_out=None if policy_out is None else fspath(policy_out),
        log=pl.concat(frames).with_columns(pl.col(pl.Enum).cast(pl.String)) if frames else None,
        policy=learned,
        actions=q,
    )


def _check_learning(learn: str | None, epsilon: float, policy_out: object) -> None:
    if learn is not None and learn not in LEARNERS:
        raise UsageError(f"--learn must be {' or '.join(LEARNERS)}, not {shown(learn)}.")
    if learn == "epsilon-greedy" and epsilon == 0:
        raise UsageError("--learn epsilon-greedy needs an --epsilon above 0, or it would never explore.")
    if learn is None and policy_out is not None:
        raise UsageError("--policy-out writes a learned policy, so it needs --learn.")


def _check_outputs(
    output: str | PathLike[str] | None, policy_out: str | PathLike[str] | None, inputs: list[str]
) -> None:
    if output is not None:
        check_output(output, inputs, (".parquet",))
    if policy_out is not None:
        check_output(policy_out, inputs)
        if output is not None and Path(output).resolve() == Path(policy_out).resolve():
            raise UsageError("--output and --policy-out name the same file. Give each its own.")


def _run(environment: Problem | Gym, plan: Plan, start: object, max_steps: int | None) -> Run:
    placeable = isinstance(environment, Problem) and environment.placeable
    if not placeable and (plan.exploring_starts or start is not None):
        raise MclogError(
            f"{environment.name} cannot be placed in a chosen state, so it allows neither exploring starts "
            "nor --start. Explore with a soft policy: --epsilon, or --learn epsilon-greedy."
        )
    if isinstance(environment, Gym):
        return GymRun(environment.name, environment.env, plan, max_steps)
    return FiniteRun(started(environment, start, plan.exploring_starts), plan)
