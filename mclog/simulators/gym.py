"""Gymnasium environments: playing them, and reading their transitions."""

import copy
import math
import warnings
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count, product
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from mclog.compiled import Floats
from mclog.errors import MclogError, import_extra
from mclog.policies.functions import Classifier
from mclog.simulators.acting import ActingPolicy
from mclog.simulators.cells import cell, column, finite, kind_of, size_of, table, wider
from mclog.simulators.episodes import ON_POLICY, choose, learn_off_policy, learn_on_policy
from mclog.simulators.problem import FiniteProblem, StateActions, from_transitions
from mclog.simulators.runs import Played, RunSettings, endless, new_agent
from mclog.wording import shown

# Up to this many pairs are listed beforehand, which learning needs.
MOST_PAIRS = 1_000_000
# Applies only where nothing limits an episode.
LONGEST_EPISODE = 1_000_000
BATCH_VALUES = 200_000
HARMLESS_WRAPPERS = ("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "TimeLimit")
# So many steps test an environment against its P. A count fails if its probability is below exp(−SURPRISE).
TESTED_STEPS, SURPRISE = 6_000, 25
_MEASURE_IT = "so it has no exact solution here. Measure a policy on it with mclog simulate."


class GymEnvironment(NamedTuple):
    name: str
    env: Any
    time_limit: int | None


def make(identifier: str) -> Any:
    gymnasium = import_extra("gymnasium", "gym")
    try:
        # What Gymnasium warns of an old version, its error says again.
        with warnings.catch_warnings(record=True):
            return gymnasium.make(identifier)
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise MclogError(f"gym:{identifier}: {error}") from error


@contextmanager
def limited(name: str, env: Any, max_steps: int | None) -> Iterator[GymEnvironment]:
    """The environment with its tightest time limit, or with `max_steps` in place of them all meanwhile."""
    wrapper = import_extra("gymnasium.wrappers", "gym").TimeLimit
    limits = [(layer, layer._max_episode_steps) for layer in _wrappers(env) if isinstance(layer, wrapper)]
    spec = getattr(getattr(env, "unwrapped", env), "spec", None)
    own = [*(steps for _, steps in limits), spec and spec.max_episode_steps]
    try:
        for layer, _ in limits if max_steps else ():
            layer._max_episode_steps = 2**62
        yield GymEnvironment(name, env, max_steps or min(filter(None, own), default=None))
    finally:
        for layer, steps in limits:
            layer._max_episode_steps = steps


def _wrappers(env: Any) -> Iterator[Any]:
    while env is not getattr(env, "unwrapped", env):
        yield env
        env = env.env


def tabulated(environment: GymEnvironment) -> FiniteProblem:
    """The problem behind an environment that lists its transitions in P, as the toy-text ones do."""
    name, env, limit = environment
    inner = getattr(env, "unwrapped", env)
    if not (hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")):
        raise MclogError(f"{name} does not list its transitions, {_MEASURE_IT}")
    if getattr(inner, "fickle_passenger", False):
        raise MclogError(f"{name}: its P leaves out the fickle passenger's change of mind, {_MEASURE_IT}")
    for layer in _wrappers(env):
        if type(layer).__name__ not in HARMLESS_WRAPPERS:
            raise MclogError(
                f"{name}: the wrapper {type(layer).__name__} may change the transitions that the environment "
                "lists. Solve it without that wrapper, or measure a policy on it with mclog simulate."
            )
    starts = inner.initial_state_distrib
    rows = [
        (int(state), int(action), float(prob), int(after), float(reward), bool(ends), float(starts[state]))
        for state, actions in inner.P.items()
        for action, outcomes in actions.items()
        for prob, after, reward, ends in outcomes
    ]
    names = ["state", "action", "prob", "next_state", "reward", "terminated", "start_prob"]
    return replace(from_transitions(name, pl.DataFrame(rows, names, orient="row")), time_limit=limit)


def hold_to_its_table(environment: GymEnvironment, choices: StateActions, policy: Floats) -> None:
    """Refuse an environment whose steps P makes impossible, or far too unlikely by Chernoff's bound."""
    from scipy.special import rel_entr

    name, inner = environment.name, getattr(environment.env, "unwrapped", environment.env)
    for pair, seen in _outcomes_seen(inner, environment.time_limit, choices, policy).items():
        listed: dict[Any, float] = defaultdict(float)
        if pair is None:
            listed.update(enumerate(inner.initial_state_distrib))
        for prob, after, reward, ends in inner.P[pair[0]][pair[1]] if pair else ():
            listed[_outcome(after, reward, ends, False)] += prob
        tries = seen.total()
        for outcome in [*seen, *listed]:
            share, prob = seen[outcome] / tries, min(listed[outcome], 1 - 1e-9)
            if tries * (rel_entr(share, prob) + rel_entr(1 - share, 1 - prob)) > SURPRISE:
                event = f"reset gave state {outcome}"
                if pair:
                    event = f"action {pair[1]} in state {pair[0]} gave {outcome}"
                raise MclogError(
                    f"{name}: {event} in {seen[outcome]:,} of {tries:,} tries, but the environment lists "
                    f"that with probability {prob:.3g}. Its steps disagree with its P, {_MEASURE_IT}"
                )


def _outcomes_seen(
    inner: Any, limit: int | None, choices: StateActions, policy: Floats
) -> dict[Any, Counter[Any]]:
    """By state and action, and under None for resets. The policy plays half of the steps, and chance half."""
    env, rng = copy.copy(inner), np.random.default_rng(0)
    env.render_mode = None
    env.reset(seed=0)
    codes, firsts = {s: code for code, s in enumerate(choices.states)}, choices.first_pair.tolist()
    actions = choices.actions.gather(choices.pair_action).to_list()
    seen: dict[Any, Counter[Any]] = defaultdict(Counter)
    for probs in (np.where(np.isnan(policy), choices.uniform, policy).tolist(), choices.uniform.tolist()):
        state, step = None, 0
        for u in rng.random(TESTED_STEPS // 2).tolist():
            if state not in codes:
                state, step = int(env.reset()[0]), 0
                seen[None][state] += 1
                continue
            action = actions[choose(probs, firsts[codes[state]], firsts[codes[state] + 1], u)]
            after, reward, terminated, truncated, _ = env.step(action)
            step += 1
            seen[state, action][_outcome(after, reward, terminated, truncated and step != limit)] += 1
            state = None if terminated or truncated or step == limit else int(after)
    return seen


def _outcome(after: Any, reward: float, terminated: bool, truncated: bool) -> str:
    sequel = "the end" if terminated else "a truncation" if truncated else f"state {after}"
    return f"reward {reward + 0.0:.6g} and {sequel}"


class GymRun(ABC):
    """Plays an environment step by step, in Python."""

    def __init__(self, environment: GymEnvironment, settings: RunSettings) -> None:
        (self.name, self.env, self.limit), self.settings = environment, settings
        self.tuples = _is(self.env.observation_space, "Tuple")
        self.kind = kind_of(cell(self.env.observation_space.sample(), "state"))

    @abstractmethod
    def _decide(self, state: Any, rng: np.random.Generator) -> tuple[Any, dict[str, Any]]:
        """An action as the environment takes it, and the columns of the log that go with it."""

    def batches(self, rng: np.random.Generator) -> Iterator[Played]:
        # The same seed for both would tie the agent's draws to the environment's.
        seed: int | None = int(rng.integers(2**31))
        rows: list[dict[str, Any]] = []
        returns: list[float] = []
        for episode in range(self.settings.episodes):
            steps = self._episode(episode, seed, rng)
            seed = None
            rows += steps
            returns.append(sum(row["reward"] * self.settings.gamma ** row["step"] for row in steps))
            if len(rows) * size_of(rows[0]) >= BATCH_VALUES or episode == self.settings.episodes - 1:
                truncated = sum(row["truncated"] for row in rows)
                yield Played(np.array(returns), len(rows), truncated, partial(self._log, rows))
                rows, returns = [], []

    def _episode(self, episode: int, seed: int | None, rng: np.random.Generator) -> list[dict[str, Any]]:
        observation, _ = self.env.reset(seed=seed)
        rows: list[dict[str, Any]] = []
        for step in count():
            state = self._checked(cell(tuple(observation) if self.tuples else observation, "state"))
            action, decision = self._decide(state, rng)
            if self.limit is None and step == LONGEST_EPISODE:
                raise endless(self.name, step, shown(state))
            row = {"episode": episode, "step": step, "state": state, "action": cell(action, "action")}
            observation, reward, terminated, truncated, _ = self.env.step(action)
            try:
                row["reward"] = finite(reward, "the reward")
            except MclogError as error:
                raise MclogError(f"{self.name}: episode {episode}, step {step}: {error}") from None
            ends = terminated or truncated or step + 1 == self.limit
            flags = {"terminated": bool(terminated), "truncated": bool(ends and not terminated)}
            rows.append(row | decision | flags)
            if ends:
                break
        return rows

    def _checked(self, state: Any) -> Any:
        """The state, as the log's column can hold it."""
        with suppress(TypeError):
            if wider(self.kind, kind_of(state)) == self.kind:
                return state
        raise self._outside(state)

    def _outside(self, state: Any) -> MclogError:
        return MclogError(f"{self.name}: the observation {shown(state)} is outside its observation_space.")

    def _column(self, state: Any) -> pl.Series:
        return column("state", [state], self.kind)

    def _log(self, rows: list[dict[str, Any]]) -> pl.DataFrame:
        return pl.DataFrame(table(rows, kind_of(rows[0]) | {"state": self.kind}))


class DiscreteRun(GymRun):
    """Few states are listed as `choices`, which learning needs. Otherwise each is looked up as it comes."""

    def __init__(self, environment: GymEnvironment, settings: RunSettings) -> None:
        super().__init__(environment, settings)
        observations, self.actions = self.env.observation_space, _values(self.env.action_space)
        self.choices: StateActions | None = None
        if _size(observations) * len(self.actions) <= MOST_PAIRS:
            self.states = [cell(value, "state") for value in _values(observations)]
            self.codes = {_key(state): code for code, state in enumerate(self.states)}
            states = column("state", self.states, self.kind)
            self.choices = StateActions.of_all(states, pl.Series(self.actions))
            self.agent = new_agent(self.choices, settings)
            self.target = settings.target.over(self.choices) if settings.target else None
        elif settings.learns:
            raise MclogError(
                f"{self.name}: --learn keeps a table of at most {MOST_PAIRS:,} pairs, so observations must "
                f"be discrete, but are {shown(observations)}."
            )

    def _checked(self, state: Any) -> Any:
        if self.choices is None:
            return super()._checked(state)
        try:
            return self.states[self.codes[_key(state)]]  # which has 1 for True
        except (KeyError, TypeError):
            raise self._outside(state) from None

    def _decide(self, state: Any, rng: np.random.Generator) -> tuple[Any, dict[str, Any]]:
        settings, width = self.settings, len(self.actions)
        if self.choices is None:
            probs, _ = settings.policy.in_state(state, self.kind, self.actions)
            probs, first = (1 - settings.epsilon) * probs + settings.epsilon / width, 0
            targets = settings.target.in_state(state, self.kind, self.actions) if settings.target else None
        else:
            first = self._first_pair(state)
            probs, targets = self.agent.policy[first : first + width], self.target
        if math.isnan(probs[0]):
            raise settings.policy.lacks(self._column(state))
        index = choose(probs.tolist(), 0, width, rng.random())
        decision = {"behavior_prob": float(probs[index])}
        if settings.target and targets:
            target, keep = targets
            if math.isnan(target[first]):
                raise settings.target.lacks(self._column(state))
            decision["target_prob"] = float(probs[index] if keep[first] else target[first + index])
        return self.actions[index], decision

    def _episode(self, episode: int, seed: int | None, rng: np.random.Generator) -> list[dict[str, Any]]:
        rows = super()._episode(episode, seed, rng)
        if self.settings.learns:
            pairs = np.array([self._first_pair(r["state"]) + r["action"] - self.actions[0] for r in rows])
            rewards, chances = (np.array([row[name] for row in rows]) for name in ("reward", "behavior_prob"))
            if self.settings.learns == ON_POLICY:
                learn_on_policy(self.agent, pairs, rewards, 0, len(rows))
            else:
                learn_off_policy(self.agent, pairs, rewards, chances, 0, len(rows))
        return rows

    def _first_pair(self, state: Any) -> int:
        return self.codes[_key(state)] * len(self.actions)


class BoxRun(GymRun):
    """Continuous actions. The policy's action moves the part ε of the way to one that is drawn uniformly.

    It is then uniform on a box whose sides are ε times the space's, which gives its density.
    """

    def __init__(self, environment: GymEnvironment, settings: RunSettings) -> None:
        super().__init__(environment, settings)
        self.space = self.env.action_space
        self.low, self.high = self.space.low.astype(float), self.space.high.astype(float)
        self.epsilon = 1.0 if settings.policy.uniform else settings.epsilon
        self.density = 1 / np.prod((self.high - self.low)[self.high > self.low])
        policies = filter(None, (settings.policy, settings.target))
        if settings.learns or any(each.file or isinstance(each.function, Classifier) for each in policies):
            raise MclogError(
                f"{self.name}: a classifier or a table, given or learned, needs discrete actions, not "
                f"{self.space}. In Python, give a function as the policy."
            )
        if self.epsilon and not self.space.is_bounded():
            raise MclogError(f"{self.name}: actions cannot be drawn uniformly from {self.space}. Bound them.")

    def _decide(self, state: Any, rng: np.random.Generator) -> tuple[Any, dict[str, Any]]:
        policy, target, decision = self.settings.policy, self.settings.target, dict[str, Any]()
        action = self.low if policy.uniform else self._chosen(policy, state)
        if self.epsilon:
            action = action + self.epsilon * (rng.uniform(self.low, self.high) - action)
            decision["behavior_prob"] = float(self.density / self.epsilon ** np.sum(self.high > self.low))
        if target and target.uniform:
            decision["target_prob"] = float(self.density)
        elif target:
            decision["target_action"] = self._chosen(target, state).ravel().tolist()
        return action.astype(self.space.dtype), decision

    def _chosen(self, policy: ActingPolicy, state: Any) -> Floats:
        function: Any = policy.function
        given = function(policy.keys(self._column(state)))
        with suppress(TypeError, ValueError):
            action = np.array(given.to_list() if isinstance(given, pl.Series) else given, float)
            if np.isfinite(action := action.reshape(self.low.shape)).all():
                return action.clip(self.low, self.high)
        raise MclogError(f"{policy.name} must give an action of {self.space}, but gave {shown(given)}.")


def gym_run(environment: GymEnvironment, settings: RunSettings) -> DiscreteRun | BoxRun:
    space: Any = getattr(environment.env, "action_space", None)
    if _is(space, "Discrete"):
        return DiscreteRun(environment, settings)
    if _is(space, "Box") and space.dtype.kind == "f":
        return BoxRun(environment, settings)
    raise MclogError(
        f"{environment.name}: actions must be Discrete or a Box of floats, but are {space}. "
        "Log your own loop with mclog.LogWriter."
    )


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
