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
from mclog.pool import refuse_fork
from mclog.progress import announce
from mclog.results.simulation import Simulation
from mclog.simulators.acting import ActingPolicy
from mclog.simulators.environments import check_options, open_environment, started
from mclog.simulators.episodes import NOTHING, OFF_POLICY, ON_POLICY
from mclog.simulators.gym import BoxRun, DiscreteRun, GymEnvironment, gym_run
from mclog.simulators.problem import FiniteProblem
from mclog.simulators.runs import FiniteRun, LearningCurve, MeanReturn, RunSettings, learned_tables
from mclog.wording import listed, shown

LEARNERS = {"exploring-starts": ON_POLICY, "epsilon-greedy": ON_POLICY, "off-policy": OFF_POLICY}
# These explore by acting at random now and then.
SOFT_LEARNERS = ("epsilon-greedy", "off-policy")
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

    Parameters
    ----------
    env : str, path, frame or Gymnasium environment
        `blackjack`, `loop`, `sailboat`, a table of transitions, or an environment, as an object or `gym:ID`.
    episodes : int
        How many to play.
    output : path, optional
        A .parquet file that the log streams to. Without one, the log is the result's `log`.
    policy, target : path, frame, dict, function or "uniform"
        The policy that acts, and one whose probabilities fill a `target_prob` column.
    epsilon : float, optional
        The probability of acting at random instead: 0, or 0.1 for a learner that explores that way.
    seed : int, optional
        The same seed gives the same log. Without one, a new seed is drawn.
    start : optional
        The first state: a value, or a dict or tuple of its fields.
    exploring_starts : bool
        Draw the first action uniformly, and the first state too unless `start` fixes it.
    max_steps : int, optional
        The time limit, in place of the problem's own.
    missing_states : {"error", "uniform"}
        What to do on reaching a state that a policy table lacks.
    learn : {"exploring-starts", "epsilon-greedy", "off-policy"}, optional
        Improve the policy after each episode by this kind of Monte Carlo control, beginning with `policy`.
    policy_out : path, optional
        A file for the learned policy.
    gamma : float
        The discount, for learning and for the mean return.
    keep_log : bool
        False drops the rows that have no `output`, so that a long run takes no memory.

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
    learn = learn.replace("_", "-") if isinstance(learn, str) else learn
    if epsilon is None:
        epsilon = DEFAULT_EPSILON if learn in SOFT_LEARNERS else 0.0
    fractions = {"--epsilon": epsilon, "--gamma": gamma}
    check_options(missing_states, fractions, {"--episodes": episodes or 0, "--max-steps": max_steps})
    _check_learning(learn, epsilon, policy_out)
    if seed is None:
        seed = secrets.randbelow(10**9)
    elif not (isinstance(seed, Integral) and seed >= 0):
        raise UsageError(f"--seed must be a whole number, 0 or more, not {shown(seed)}.")

    with ExitStack() as stack:
        environment, inputs = stack.enter_context(open_environment(env, max_steps and int(max_steps)))
        settings = RunSettings(
            episodes=int(episodes),
            policy=ActingPolicy(policy, missing_states),
            target=None if target is None else ActingPolicy(target, missing_states),
            epsilon=epsilon,
            gamma=gamma,
            learns=LEARNERS[learn] if learn else NOTHING,
            exploring_starts=bool(exploring_starts or learn == "exploring-starts"),
        )
        _check_outputs(
            output, policy_out, inputs + settings.policy.paths + (settings.target or settings.policy).paths
        )
        run = _run(environment, settings, start)
        frames: list[pl.DataFrame] = []
        write: Callable[[pl.DataFrame], None] | None = frames.append if keep_log else None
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


def _check_learning(learn: str | None, epsilon: float, policy_out: object) -> None:
    if learn is not None and learn not in LEARNERS:
        raise UsageError(f"--learn must be one of {listed(LEARNERS)}, not {shown(learn)}.")
    if learn in SOFT_LEARNERS and epsilon == 0:
        raise UsageError(f"--learn {learn} needs an --epsilon above 0, or it would never explore.")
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
