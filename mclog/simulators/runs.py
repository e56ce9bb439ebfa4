"""A run of episodes: its settings, its batches, its returns, and what was learned from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints, expect_rows
from mclog.errors import MclogError
from mclog.mdp.greedy import greedy_pairs
from mclog.simulators.acting import ActingPolicy
from mclog.simulators.episodes import OFF_POLICY, Agent, Dynamics, Lottery, StepArrays, play
from mclog.simulators.problem import FiniteProblem, StateActions, owners

# Batches start small, so that a short run needs no compiler, and grow to what a processor's cache holds.
FIRST_ROWS, BATCH_ROWS = 4_096, 65_536
# A finer guide saves mispredicted branches, for as long as it fits in the cache.
GUIDE_ENTRIES = 16_384
LONGEST_EPISODE = 10_000_000
# Uncompiled, a step costs about as much as this many rows of a plain kernel.
STEP_COST = 4


class RunSettings(NamedTuple):
    episodes: int
    policy: ActingPolicy
    target: ActingPolicy | None
    epsilon: float
    gamma: float
    learns: int
    exploring_starts: bool


class Played(NamedTuple):
    """Whole episodes. `rows` builds their log, and holds good only until the next batch is asked for."""

    returns: Floats
    steps: int
    truncated: int
    rows: Callable[[], pl.DataFrame]


@dataclass
class MeanReturn:
    """A running mean, with the sum of squared deviations from it."""

    episodes: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, returns: Floats) -> None:
        size, shift = len(returns), float(returns.mean()) - self.mean
        share = size / (self.episodes + size)
        self.squares += size * float(returns.var()) + shift * shift * self.episodes * share
        self.mean += shift * share
        self.episodes += size

    def standard_error(self) -> float | None:
        return (self.squares / self.episodes / (self.episodes - 1)) ** 0.5 if self.squares else None


class LearningCurve:
    """The mean return of ever longer stretches of a run, two for each doubling of the episodes."""

    def __init__(self, episodes: int) -> None:
        self.ends = np.unique(np.ceil(episodes / 2 ** np.arange(0, max(np.log2(episodes / 20), 0.1), 0.5)))
        self.stretches = [MeanReturn() for _ in self.ends]

    def add(self, returns: Floats, done: int) -> None:
        cuts = np.clip(self.ends[:-1] - done, 0, len(returns)).astype(int)
        for stretch, part in zip(self.stretches, np.split(returns, cuts), strict=True):
            if len(part):
                stretch.add(part)

    def table(self) -> pl.DataFrame:
        rows = [(each.mean, each.standard_error()) for each in self.stretches]
        means = pl.DataFrame(rows, {"mean_return": pl.Float64, "standard_error": pl.Float64}, orient="row")
        return means.insert_column(0, pl.Series("episodes", self.ends, pl.Int64))


def new_agent(choices: StateActions, settings: RunSettings) -> Agent:
    policy = choices.softened(settings.policy.over(choices)[0], settings.epsilon)
    return Agent(
        policy=policy,
        learns=settings.learns,
        epsilon=float(settings.epsilon),
        gamma=float(settings.gamma),
        first_pair=choices.first_pair,
        pair_state=choices.pair_state,
        q=np.full(len(policy), np.nan),
        visits=np.zeros(len(policy), np.int64),
        pending=np.full(len(policy), np.nan),
        log_c=np.full(len(policy), -np.inf),
    )


def learned_tables(choices: StateActions, agent: Agent) -> dict[str, pl.DataFrame]:
    """The learned `policy`, its values in `states`, and q in `actions`. Off policy, it is the greedy one."""
    state, pairs, tried = choices.pair_state, np.arange(len(agent.q)), agent.visits > 0
    best = greedy_pairs(agent.q, agent.visits, state, pairs, len(choices.states))
    policy = agent.policy
    if agent.learns == OFF_POLICY:
        policy = np.where(best[state] < 0, policy, pairs == best[state])
    shares = np.where(tried, policy, 0)
    v = np.bincount(state, shares * np.nan_to_num(agent.q)) / np.maximum(np.bincount(state, shares), 1e-300)
    return {
        "policy": choices.policy_table(policy),
        "states": choices.states_table(v, agent.q, best).filter(best >= 0),
        "actions": choices.pairs().with_columns(value=agent.q, visits=agent.visits).filter(tried),
    }


def endless(name: str, steps: int, state: str) -> MclogError:
    return MclogError(
        f"{name}: an episode is still going after {steps:,} steps, now in state {state}, so the policy may "
        "never end it. Cut episodes short with a --max-steps below that."
    )


class FiniteRun:
    """Plays a finite problem with the compiled loop, and labels its steps as a log."""

    def __init__(self, problem: FiniteProblem, settings: RunSettings) -> None:
        self.problem, self.settings, self.choices = problem, settings, problem.choices
        self.agent = new_agent(self.choices, settings)
        self.target = settings.target.over(self.choices) if settings.target else None
        actions = self.choices.actions
        labels = actions.cast(pl.Enum(actions)) if actions.dtype == pl.String else actions
        self.labels = pl.DataFrame(
            {
                "state": self.choices.states.gather(self.choices.pair_state),
                "action": labels.gather(self.choices.pair_action),
            }
        )

    def batches(self, rng: np.random.Generator) -> Iterator[Played]:
        problem, total = self.problem, self.settings.episodes
        world = Dynamics(
            first_pair=self.choices.first_pair,
            outcomes=_lottery(problem.prob, problem.first_outcome),
            reward=problem.reward,
            next_state=problem.next_state,
            start=_lottery(problem.start, np.array([0, len(problem.start)])),
            time_limit=min(problem.time_limit or LONGEST_EPISODE + 1, LONGEST_EPISODE + 1),
            exploring_starts=self.settings.exploring_starts,
        )
        out, head, done = _room(FIRST_ROWS), 0, 0
        expect_rows(STEP_COST * total)
        while done < total:
            expect_rows(STEP_COST * len(out.step))
            episodes, rows, lacking = play(world, self.agent, out, head, total - done, rng)
            if lacking >= 0:
                raise self.settings.policy.lacks(self.choices.states, lacking)
            if episodes:
                terminated = np.count_nonzero(out.next_state[:rows] == len(problem.start))
                log = partial(self._log, out, rows, done)
                yield Played(out.returns[:episodes], rows, episodes - int(terminated), log)
            done += episodes
            if done < total:
                out, head = self._carried(out, rows)

    def _carried(self, out: StepArrays, rows: int) -> tuple[StepArrays, int]:
        """Room for the next batch, which begins with the steps of the episode in progress."""
        size = len(out.step)
        head = size - rows
        if head == LONGEST_EPISODE:
            raise endless(self.problem.name, head, self.choices.describe(out.next_state[-1]))
        grows = size < BATCH_ROWS or 2 * head > size
        room = _room(min(2 * size, LONGEST_EPISODE)) if grows else out
        for new, old in zip(room, out, strict=True):
            new[:head] = old[rows:]
        return room, head

    def _log(self, out: StepArrays, rows: int, first_episode: int) -> pl.DataFrame:
        # Copies, because the room is used again while these rows wait to be written.
        step, pair, prob = out.step[:rows].copy(), out.pair[:rows], out.prob[:rows].copy()
        first = step == 0
        terminated = out.next_state[:rows] == len(self.problem.start)
        columns = {
            "episode": np.cumsum(first) + (first_episode - 1),
            "step": step,
            **self.labels[pl.Series(pair.astype(np.uint32))].to_dict(),
            "reward": out.reward[:rows].copy(),
            "behavior_prob": prob,
        }
        if self.settings.target and self.target:
            target, keep = self.target
            columns["target_prob"] = np.where(keep[pair], prob, target[pair])
            if len(lacking := pair[np.isnan(target[pair])]):
                raise self.settings.target.lacks(self.choices.states, self.choices.pair_state[lacking[0]])
        return pl.DataFrame(
            columns | {"terminated": terminated, "truncated": np.roll(first, -1) & ~terminated}
        )


def _room(rows: int) -> StepArrays:
    step, pair, next_state = np.empty((3, rows), np.int64)
    reward, prob, returns = np.empty((3, rows))
    return StepArrays(step, pair, next_state, reward, prob, returns)


def _lottery(prob: Floats, offsets: Ints) -> Lottery:
    running = np.cumsum(prob)
    edges = np.concatenate([[0.0], running])[offsets]
    run = owners(offsets)
    # Exactly 1 at a run's last possible item, so that no draw passes it.
    cumulative = (running - edges[run]) / np.diff(edges)[run]
    fineness = max(1, GUIDE_ENTRIES // len(prob))
    ends = np.ceil(cumulative * (np.diff(offsets) * fineness)[run]).astype(np.int64) + offsets[run] * fineness
    return Lottery(offsets, cumulative, owners(np.concatenate([[0], ends])), fineness)
