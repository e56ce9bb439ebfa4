"""`mclog.simulate`: play episodes, log them, and perhaps learn."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Integral
from os import fspath
from pathlib import Path
from typing import Unpack

import numpy as np
import polars as pl

from mclog.api.keywords import File, Problem, SimulateKeywords
from mclog.api.public import public
from mclog.errors import MclogError, UsageError
from mclog.io.output import check_output
from mclog.io.stream import parquet_stream
from mclog.policies.table import write_policy
from mclog.pool import refuse_fork
from mclog.progress import announce
from mclog.results.simulation import Simulation
from mclog.simulators.acting import ActingPolicy
from mclog.simulators.environments import check_options, open_environment, started
from mclog.simulators.episodes import NOTHING, OFF_POLICY, ON_POLICY
from mclog.simulators.gym import BoxRun, DiscreteRun, GymEnvironment, gym_run
from mclog.simulators.problem import FiniteProblem
from mclog.simulators.runs import FiniteRun, LearningCurve, MeanReturn, RunSettings, learned_tables
from mclog.wording import shown

LEARNERS = {"exploring-starts": ON_POLICY, "epsilon-greedy": ON_POLICY, "off-policy": OFF_POLICY}
# These explore by acting at random now and then.
SOFT_LEARNERS = ("epsilon-greedy", "off-policy")
DEFAULT_EPSILON = 0.1


@public
def simulate(env: Problem, **options: Unpack[SimulateKeywords]) -> Simulation:
    """Play episodes, and log each decision with the probability that was in force.

    Returns
    -------
    Simulation
        The `mean_return` and the `log`. After learning, also `policy`, `states`, `actions` and `curve`.

    Examples
    --------
    >>> import mclog
    >>> mclog.simulate("loop", episodes=100, policy={0: "back"}, seed=1).mean_return
    1.0
    """
    refuse_fork()
    learn, epsilon, seed, gamma = options["learn"], options["epsilon"], options["seed"], options["gamma"]
    output, policy_out, missing_states = options["output"], options["policy_out"], options["missing_states"]
    episodes, max_steps, target = options["episodes"], options["max_steps"], options["target"]
    if epsilon is None:
        epsilon = DEFAULT_EPSILON if learn in SOFT_LEARNERS else 0.0
    fractions = {"--epsilon": epsilon, "--gamma": gamma}
    check_options(missing_states, fractions, {"--episodes": episodes or 0, "--max-steps": max_steps})
    if learn in SOFT_LEARNERS and epsilon == 0:
        raise UsageError(f"--learn {learn} needs an --epsilon above 0, or it would never explore.")
    if learn is None and policy_out is not None:
        raise UsageError("--policy-out writes a learned policy, so it needs --learn.")
    if seed is None:
        seed = secrets.randbelow(10**9)
    elif not (isinstance(seed, Integral) and seed >= 0):
        raise UsageError(f"--seed must be a whole number, 0 or more, not {shown(seed)}.")

    with ExitStack() as stack:
        environment, inputs = stack.enter_context(open_environment(env, max_steps and int(max_steps)))
        settings = RunSettings(
            episodes=int(episodes),
            policy=ActingPolicy(options["policy"], missing_states),
            target=None if target is None else ActingPolicy(target, missing_states),
            epsilon=epsilon,
            gamma=gamma,
            learns=LEARNERS[learn] if learn else NOTHING,
            exploring_starts=bool(options["exploring_starts"] or learn == "exploring-starts"),
        )
        _check_outputs(
            output, policy_out, inputs + settings.policy.paths + (settings.target or settings.policy).paths
        )
        run = _run(environment, settings, options["start"])
        frames: list[pl.DataFrame] = []
        write: Callable[[pl.DataFrame], None] | None = frames.append if options["keep_log"] else None
        if output is not None:
            write = stack.enter_context(parquet_stream(output, arrow_types=False))
        returns, curve, steps, truncated = MeanReturn(), LearningCurve(settings.episodes), 0, 0
        for batch in run.batches(np.random.default_rng(seed)):
            if learn:
                curve.add(batch.returns, returns.episodes)
            returns.add(batch.returns)
            steps, truncated = steps + batch.steps, truncated + batch.truncated
            if write is not None:
                write(batch.rows())
            announce("Simulating", returns.episodes, settings.episodes)
        learned = {}
        if learn and not isinstance(run, BoxRun) and run.choices:
            learned = learned_tables(run.choices, run.agent) | {"curve": curve.table()}
        if policy_out is not None:
            write_policy(learned["policy"], policy_out)

    return Simulation(
        env=environment.name,
        episodes=returns.episodes,
        steps=steps,
        truncated=truncated,
        seed=int(seed),
        gamma=float(gamma),
        epsilon=float(epsilon),
        learn=learn,
        mean_return=returns.mean,
        standard_error=returns.standard_error(),
        output=None if output is None else fspath(output),
        policy_out=None if policy_out is None else fspath(policy_out),
        log=pl.concat(frames).with_columns(pl.col(pl.Enum).cast(pl.String)) if frames else None,
        **learned,
    )


def _check_outputs(output: File | None, policy_out: File | None, inputs: list[str]) -> None:
    if output is not None:
        check_output(output, inputs, (".parquet",))
    if policy_out is not None:
        check_output(policy_out, inputs)
        if output is not None and Path(output).resolve() == Path(policy_out).resolve():
            raise UsageError("--output and --policy-out name the same file. Give each its own.")


def _run(
    environment: FiniteProblem | GymEnvironment, settings: RunSettings, start: object
) -> FiniteRun | DiscreteRun | BoxRun:
    placeable = isinstance(environment, FiniteProblem) and environment.placeable
    if not placeable and (settings.exploring_starts or start is not None):
        raise MclogError(
            f"{environment.name} cannot be placed in a chosen state, so it allows neither exploring starts "
            "nor --start. Explore with a soft policy: --epsilon, or --learn epsilon-greedy."
        )
    if isinstance(environment, GymEnvironment):
        return gym_run(environment, settings)
    return FiniteRun(started(environment, start, settings.exploring_starts), settings)
