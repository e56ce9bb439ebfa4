"""Gymnasium environments with discrete actions: playing them, and reading their transitions."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, product
from typing import Any

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats
from mclog.errors import MclogError, import_extra
from mclog.simulators.acting import Plan, Policy
from mclog.simulators.cells import cell, column, kind_of, size_of, wider
from mclog.simulators.episodes import choose, learn
from mclog.simulators.problem import Choices, Problem
from mclog.simulators.runs import Batch, endless, learned_tables, new_agent
from mclog.simulators.transitions import from_transitions
from mclog.wording import shown

# Up to this many pairs are listed beforehand, which learning needs.
MOST_PAIRS = 1_000_000
# Applies only where nothing limits an episode.
LONGEST_EPISODE = 1_000_000
BATCH_VALUES = 200_000
REMEMBERED_STATES = 100_000
HARMLESS_WRAPPERS = ("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "TimeLimit")


def make(identifier: str, max_steps: int | None) -> Any:
    gymnasium = import_extra("gymnasium", "gym")
    try:
        # What Gymnasium warns of an old version, its error says again.
        with warnings.catch_warnings(record=True):
            return gymnasium.make(identifier, max_episode_steps=max_steps)
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise MclogError(f"gym:{identifier}: {error}") from error


def time_limit(env: Any, max_steps: int | None) -> int | None:
    return min(filter(None, (max_steps, env.spec and env.spec.max_episode_steps)), default=None)


def tabulated(name: str, env: Any, max_steps: int | None) -> Problem:
    """The problem behind an environment that lists its transitions, as the toy-text ones do."""
    inner = env.unwrapped
    if not (hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")):
        raise MclogError(
            f"{name} does not list its transitions, so it has no exact solution here. "
            "Measure a policy on it with mclog simulate."
        )
    layer = env
    while layer is not inner:
        if type(layer).__name__ not in HARMLESS_WRAPPERS:
            raise MclogError(
                f"{name}: the wrapper {type(layer).__name__} may change the transitions that the environment "
                "lists. Solve it without that wrapper, or measure a policy on it with mclog simulate."
            )
        layer = layer.env
    starts = inner.initial_state_distrib
    rows = [
        (int(state), int(action), float(prob), int(after), float(reward), bool(ends), float(starts[state]))
        for state, actions in inner.P.items()
        for action, outcomes in actions.items()
        for prob, after, reward, ends in outcomes
    ]
    names = ["state", "action", "prob", "next_state", "reward", "terminated", "start_prob"]
    problem = from_transitions(name, pl.DataFrame(rows, names, orient="row"))
    return replace(problem, time_limit=time_limit(env, max_steps))


class GymRun:
    def __init__(self, name: str, env: Any, plan: Plan, max_steps: int | None) -> None:
        self.name, self.env, self.plan = name, env, plan
        self.limit = time_limit(env, max_steps)
        if not _is(env.action_space, "Discrete"):
            raise MclogError(
                f"{name}: actions must be discrete, but are {env.action_space}. "
                "Log your own loop with mclog.LogWriter."
            )
        self.actions = _values(env.action_space)
        self.tuples = _is(env.observation_space, "Tuple")
        self.kind = kind_of(cell(env.observation_space.sample(), "state"))
        self.codes: dict[Any, int] = {}
        self.choices: Choices | None = None
        if _size(env.observation_space) * len(self.actions) <= MOST_PAIRS:
            states = [cell(value, "state") for value in _values(env.observation_space)]
            self.codes = {_key(state): code for code, state in enumerate(states)}
            self.choices = Choices.of_all(column("state", states, self.kind), pl.Series(self.actions))
            self.agent = new_agent(self.choices, plan)
        elif plan.learns:
            raise MclogError(
                f"{name}: --learn keeps a table of at most {MOST_PAIRS:,} pairs, so observations must be "
                f"discrete, but are {shown(env.observation_space)}."
            )
        self.behavior = self._rule(plan.policy)
        self.target = self._rule(plan.target) if plan.target else None

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        # The same seed for both would tie the agent's draws to the environment's.
        seed: int | None = int(rng.integers(2**31))
        rows: list[dict[str, Any]] = []
        returns: list[float] = []
        for episode in range(self.plan.episodes):
            steps = self._episode(episode, seed, rng)
            seed = None
            rows += steps
            returns.append(sum(row["reward"] * self.plan.gamma ** row["step"] for row in steps))
            if len(rows) * size_of(rows[0]) >= BATCH_VALUES or episode == self.plan.episodes - 1:
                truncated = sum(row["truncated"] for row in rows)
                yield Batch(np.array(returns), len(rows), truncated, partial(self._log, rows))
                rows, returns = [], []

    def learned(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        assert self.choices is not None
        return learned_tables(self.choices, self.agent)

    def _episode(self, episode: int, seed: int | None, rng: np.random.Generator) -> list[dict[str, Any]]:
        plan, width = self.plan, len(self.actions)
        observation, _ = self.env.reset(seed=seed)
        rows, pairs = [], []
        for step in count():
            state = cell(tuple(observation) if self.tuples else observation, "state")
            if self.choices is None:
                self._check_kind(state)
                probs = (1 - plan.epsilon) * self.behavior(state)[0] + plan.epsilon / width
            else:
                first = self._code(state) * width
                probs = self.agent.policy[first : first + width]
            if math.isnan(probs[0]):
                raise plan.policy.lacks(self._column(state))
            if self.limit is None and step == LONGEST_EPISODE:
                raise endless(self.name, step, shown(state))
            index = choose(probs.tolist(), 0, width, rng.random())
            observation, reward, terminated, truncated, _ = self.env.step(self.actions[index])
            if not math.isfinite(reward):
                raise MclogError(f"{self.name}: episode {episode}, step {step}: the reward is {reward}.")
            row = {"episode": episode, "step": step, "state": state, "action": self.actions[index]}
            row |= {"reward": float(reward), "behavior_prob": float(probs[index])}
            if plan.target and self.target:
                target, keep = self.target(state)
                if math.isnan(target[0]):
                    raise plan.target.lacks(self._column(state))
                row["target_prob"] = float((probs if keep[0] else target)[index])
            ends = terminated or truncated or step + 1 == self.limit
            rows.append(row | {"terminated": bool(terminated), "truncated": bool(ends and not terminated)})
            if plan.learns:
                pairs.append(first + index)
            if ends:
                break
        if plan.learns:
            learn(self.agent, np.array(pairs), np.array([row["reward"] for row in rows]), 0, len(rows))
        return rows

    def _code(self, state: Any) -> int:
        try:
            return self.codes[_key(state)]
        except (KeyError, TypeError):
            raise self._outside(state) from None

    def _check_kind(self, state: Any) -> None:
        with suppress(TypeError):
            if wider(self.kind, kind_of(state)) == self.kind:
                return
        raise self._outside(state)

    def _outside(self, state: Any) -> MclogError:
        return MclogError(f"{self.name}: the observation {shown(state)} is outside its observation_space.")

    def _rule(self, policy: Policy) -> Callable[[Any], tuple[Floats, Bools]]:
        """A policy's probabilities and `keep_behavior` flags, by state."""
        width = len(self.actions)
        if policy.file is None:
            uniform = np.full(width, 1 / width), np.zeros(width, bool)
            return lambda _: uniform
        if self.choices is not None:
            prob, keep = policy.over(self.choices)
            table = list(zip(prob.reshape(-1, width), keep.reshape(-1, width), strict=True))
            return lambda state: table[self._code(state)]
        known: dict[Hashable, tuple[Floats, Bools]] = {}

        def look_up(state: Any) -> tuple[Floats, Bools]:
            if (key := policy.signature(state)) not in known:
                if len(known) == REMEMBERED_STATES:
                    known.clear()
                known[key] = policy.over(Choices.of_all(self._column(state), pl.Series(self.actions)))
            return known[key]

        return look_up

    def _column(self, state: Any) -> pl.Series:
        return column("state", [state], self.kind)

    def _log(self, rows: list[dict[str, Any]]) -> pl.DataFrame:
        kinds = kind_of(rows[0]) | {"state": self.kind}
        return pl.DataFrame(column(name, [row[name] for row in rows], kind) for name, kind in kinds.items())


def _is(space: Any, kind: str) -> bool:
    return isinstance(space, getattr(import_extra("gymnasium.spaces", "gym"), kind))


def _size(space: Any) -> float:
    """How many values a space has; infinity unless it is built of Discrete ones."""
    if _is(space, "Tuple") or _is(space, "Dict"):
        return math.prod(map(_size, space.values() if isinstance(space, Mapping) else space))
    return float(space.n) if _is(space, "Discrete") else math.inf


def _values(space: Any) -> list[Any]:
    if isinstance(space, Mapping):
        return [dict(zip(space, values, strict=True)) for values in product(*map(_values, space.values()))]
    if _is(space, "Tuple"):
        return list(product(*map(_values, space)))
    return list(range(space.start, space.start + space.n))


def _key(state: Any) -> Any:
    return frozenset(state.items()) if isinstance(state, dict) else state
