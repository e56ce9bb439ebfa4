"""A finite Markov decision process, known or counted from a log, and a policy's values in it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from mclog.compiled import Bools, Floats, Ints
from mclog.mdp.chains import Chain, Occupancy, steps_to
from mclog.mdp.greedy import TIE, greedy_pairs
from mclog.stats.steps import stage_of

# A probability this small is rounding.
NEGLIGIBLE = 1e-6
# Stands in for γ = 1, so that an exit too unlikely for a float leaves the system solvable.
_ALMOST_ONE = 1 - 1e-14
# Under a time limit a value depends on the step. For its error, so many stages stand for all the steps.
STAGES = 8


@dataclass(frozen=True)
class TabularMDP:
    """Arrays run over state-action pairs, sorted by state and then by action, but for `start`.

    In a known process each pair counts as visited and followed once, so that `ends` is a probability.
    A counted one has a last state with no pairs, which stands for the unknown. A step at the time limit shows
    a reward but no successor, and a pair seen only there leads to the unknown.
    """

    state: Ints
    visits: Floats  # with sample weights w, their effective number, (Σw)² / Σw²
    followed: Floats  # visits whose sequel is known: a state, or the end
    ends: Floats  # visits that ended their episode
    reward: Floats  # the expected reward
    moves: sparse.csr_array  # the probability of each next state
    start: Floats
    gamma: float
    limit: int | None
    episodes: float = 1.0  # that the counts stand for
    worth: Floats | float = 1.0  # how many rows each of a pair's `visits` stands for

    @property
    def size(self) -> int:
        return len(self.start)

    def by_state(self, terms: Floats) -> Floats:
        return np.bincount(self.state, terms, self.size).astype(float, copy=False)

    @cached_property
    def frequencies(self) -> Floats:
        """The logging policy, as counted."""
        rows = self.visits * self.worth
        return np.divide(rows, self.by_state(rows)[self.state], out=np.zeros(len(rows)), where=rows > 0)

    def acting(self, policy: Floats) -> sparse.csr_array:
        """Takes the policy's mean, in each state, of anything that runs over pairs."""
        taken = np.flatnonzero(policy > 0).astype(self.moves.indices.dtype)
        rows = self.state[taken].astype(taken.dtype)
        return sparse.csr_array((policy[taken], (rows, taken)), (self.size, len(policy)))

    def chain(self, policy: Floats) -> Chain:
        gamma = self.gamma if self.limit else min(self.gamma, _ALMOST_ONE)
        return Chain(self.acting(policy) @ self.moves, gamma, self.limit)

    def greedy(self, q: Floats, tie: float = TIE) -> Ints:
        """Each state's greedy pair, or −1 where all its q are NaN."""
        return greedy_pairs(q, self.visits.astype(np.int64), self.state, np.arange(len(q)), self.size, tie)

    def preferring(self, best: Ints, fixed: Floats) -> Floats:
        """The policy that gives each pair its `fixed` probability, and the rest to its state's `best`."""
        policy = fixed.copy()
        policy[best[best >= 0]] += np.maximum(1 - self.by_state(fixed), 0)[best >= 0]
        return policy

    def backup(self, later: Floats) -> Floats:
        """q(s, a) = r(s, a) + γ Σ p(s′|s, a) v(s′)."""
        return self.reward + self.gamma * (self.moves @ later)

    def trapped(self, policy: Floats) -> Bools:
        """States from which the policy never ends an episode, where only an end would give it a value."""
        if self.gamma < 1 or self.limit is not None:
            return np.zeros(self.size, bool)
        exits = (self.by_state(policy * self.ends) > 0) | (self.by_state(policy) == 0)
        return ~exits if exits.all() else np.isinf(steps_to(self.acting(policy) @ self.moves, exits))

    def with_exits(self) -> Self:
        """The model as if each pair had been seen once more, and had then ended its episode."""
        moves = sparse.diags_array(self.followed / (self.followed + 1)) @ self.moves
        return replace(self, moves=moves.tocsr(), ends=self.ends + 1, followed=self.followed + 1)


class TabularPolicy(NamedTuple):
    """π(a|s) of each pair, and whether the logging policy acts there instead."""

    values: Floats
    kept: Bools


class PolicyInModel:
    """A policy's values in a counted model, which may lack some of what the policy does.

    `known` is π on the pairs that the model has, and `unknown` is the rest of each state's probability: that
    of actions never logged there, or all of it in a loop with no exit. For the value, `filled` spreads that
    over the policy's other actions, or failing those, over the logging policy's.
    """

    def __init__(self, model: TabularMDP, policy: TabularPolicy) -> None:
        self.model, self.kept = model, policy.kept
        known = np.where(policy.kept, model.frequencies, policy.values * (model.visits > 0))
        total = model.by_state(known)
        filled = np.divide(
            known, total[model.state], out=model.frequencies.copy(), where=total[model.state] > 0
        )
        self.given = np.where((total > 1 - NEGLIGIBLE)[model.state], filled, known)
        self.trapped = model.trapped(filled)
        self.known = np.where(self.trapped[model.state], 0.0, self.given)
        self.unknown = np.where(self.trapped, 1.0, np.where(total > 1 - NEGLIGIBLE, 0.0, 1 - total))
        # Every logged episode ended, so the logged frequencies lead out of any loop.
        self.filled = np.where(self.trapped[model.state], model.frequencies, filled)
        self.chain, self.reward = model.chain(self.filled), model.by_state(self.filled * model.reward)

    @cached_property
    def tables(self) -> tuple[Floats, Floats]:
        """v and q, with all of a time limit ahead."""
        v, later = self.chain.values(self.reward)
        return v, self.model.backup(later)

    @property
    def value(self) -> float:
        return float(self.model.start @ self.tables[0])

    @property
    def baseless(self) -> bool:
        """Whether the log lacks every action that the policy could start with."""
        return not self.model.start @ self.model.by_state(self.given)

    @cached_property
    def caught(self) -> float:
        """The probability that an episode enters a loop with no exit."""
        if not self.trapped.any():
            return 0.0
        until_caught = self.model.chain(self.filled * ~self.trapped[self.model.state])
        return float(self.model.start @ until_caught.values(self.trapped.astype(float), [0])[0])

    @cached_property
    def occupancy(self) -> Occupancy:
        stages = max(1, min(STAGES, (self.model.limit or 1) - 1))
        return self.chain.occupancy(self.model.start, stages)

    @cached_property
    def influence(self) -> Floats:
        """How far the value moves with the reward of one logged visit to each pair."""
        return self.occupancy.total[self.model.state] * self.filled / np.maximum(self.model.visits, 1)

    @cached_property
    def duration_error(self) -> float:
        """The relative standard error of an episode's discounted length, with one more exit in each pair."""
        model = self.model
        if model.limit is not None:
            return 0.0
        steps = self.chain.values(np.ones(model.size), [0], 1e-6)[0]
        mean, square = model.moves @ steps, model.moves @ steps**2
        variances = model.visits * np.maximum(square - mean**2, 0) + mean**2
        return model.gamma * float(np.sqrt(self.influence**2 @ variances) / self.occupancy.total.sum())

    def endless(self, longest: int) -> bool:
        """Whether a plan may gain from a loop whose exits are unknown. `longest` is of logged episodes."""
        outlasts = self.occupancy.total.sum() > longest
        return bool(self.caught > 0.1 or (outlasts and not self.duration_error < 1))

    def controls(self, stages: int) -> tuple[Floats, Floats]:
        """q and v for doubly robust, a row a stage. v is exactly π's mean of q, whatever the model lacks."""
        model, steps = self.model, np.arange(self.model.limit or 1)
        stage = stage_of(steps, model.limit, stages)
        middles = np.bincount(stage, steps) // np.bincount(stage)
        qs, vs = [], []
        for later in self.chain.values(self.reward, [int(step) + 1 for step in middles]):
            q = model.backup(later)
            v = model.by_state(self.filled * q)
            v[model.by_state(model.visits) == 0] = np.average(q, weights=model.visits)
            # Where the logging policy is kept, its probabilities of the other actions are not known.
            q = np.where((model.visits == 0) | self.kept, v[model.state], q)
            qs.append(q)
            vs.append(v + model.by_state(self.given * (q - v[model.state])))
        return np.array(qs), np.array(vs)
