"""Playing a finite problem with the compiled loop, and labelling its steps as a log."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints, expect_rows
from mclog.simulators.acting import Plan
from mclog.simulators.episodes import Dynamics, Lottery, Steps, play
from mclog.simulators.problem import Problem, owners
from mclog.simulators.runs import Batch, endless, learned_tables, new_agent

# Batches start small, so that a short run needs no compiler, and grow to what a processor's cache holds.
FIRST_ROWS, BATCH_ROWS = 4_096, 65_536
# A finer guide saves mispredicted branches, for as long as it fits in the cache.
GUIDE_ENTRIES = 16_384
LONGEST_EPISODE = 10_000_000
# Uncompiled, a step costs about as much as this many rows of a plain kernel.
STEP_COST = 4


class FiniteRun:
    def __init__(self, problem: Problem, plan: Plan) -> None:
        self.problem, self.plan, self.choices = problem, plan, problem.choices
        self.agent = new_agent(self.choices, plan)
        self.target = plan.target.over(self.choices) if plan.target else None
        actions = self.choices.actions
        labels = actions.cast(pl.Enum(actions)) if actions.dtype == pl.String else actions
        self.labels = pl.DataFrame(
            {
                "state": self.choices.states.gather(self.choices.pair_state),
                "action": labels.gather(self.choices.pair_action),
            }
        )

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        problem, total = self.problem, self.plan.episodes
        world = Dynamics(
            first_pair=self.choices.first_pair,
            outcomes=_lottery(problem.prob, problem.first_outcome),
            reward=problem.reward,
            next_state=problem.next_state,
            start=_lottery(problem.start, np.array([0, len(problem.start)])),
            time_limit=min(problem.time_limit or LONGEST_EPISODE + 1, LONGEST_EPISODE + 1),
            exploring_starts=self.plan.exploring_starts,
        )
        out, head, done = _room(FIRST_ROWS), 0, 0
        expect_rows(STEP_COST * total)
        while done < total:
            expect_rows(STEP_COST * len(out.step))
            episodes, rows, lacking = play(world, self.agent, out, head, total - done, rng)
            if lacking >= 0:
                raise self.plan.policy.lacks(self.choices.states, lacking)
            if episodes:
                terminated = np.count_nonzero(out.next_state[:rows] == len(problem.start))
                log = partial(self._log, out, rows, done)
                yield Batch(out.returns[:episodes], rows, episodes - int(terminated), log)
            done += episodes
            if done < total:
                out, head = self._carried(out, rows)

    def learned(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        return learned_tables(self.choices, self.agent)

    def _carried(self, out: Steps, rows: int) -> tuple[Steps, int]:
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

    def _log(self, out: Steps, rows: int, first_episode: int) -> pl.DataFrame:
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
        if self.plan.target and self.target:
            target, keep = self.target
            columns["target_prob"] = np.where(keep[pair], prob, target[pair])
            if len(lacking := pair[np.isnan(target[pair])]):
                raise self.plan.target.lacks(self.choices.states, self.choices.pair_state[lacking[0]])
        return pl.DataFrame(
            columns | {"terminated": terminated, "truncated": np.roll(first, -1) & ~terminated}
        )


def _room(rows: int) -> Steps:
    step, pair, next_state = np.empty((3, rows), np.int64)
    reward, prob, returns = np.empty((3, rows))
    return Steps(step, pair, next_state, reward, prob, returns)


def _lottery(prob: Floats, offsets: Ints) -> Lottery:
    running = np.cumsum(prob)
    edges = np.concatenate([[0.0], running])[offsets]
    run = owners(offsets)
    # Exactly 1 at a run's last possible item, so that no draw passes it.
    cumulative = (running - edges[run]) / np.diff(edges)[run]
    fineness = max(1, GUIDE_ENTRIES // len(prob))
    ends = np.ceil(cumulative * (np.diff(offsets) * fineness)[run]).astype(np.int64) + offsets[run] * fineness
    return Lottery(offsets, cumulative, owners(np.concatenate([[0], ends])), fineness)
