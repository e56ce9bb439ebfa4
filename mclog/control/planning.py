"""Policies planned in the model counted from the learning episodes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from mclog.compiled import Bools, Floats
from mclog.control.evidence import ActionValues, Outcomes
from mclog.control.policy import LearnedPolicy
from mclog.control.training_set import TrainingSet
from mclog.estimators.counted_model import TransitionCounts
from mclog.log.episodes import Blank, Episodes
from mclog.log.sample import Sample
from mclog.mdp.chains import DENSE_STATES
from mclog.mdp.planning import discounted_models, policy_iteration
from mclog.mdp.tabular import PolicyInModel, TabularMDP, TabularPolicy
from mclog.results.values import Note

# Stands in for γ = 1, so that policies that never end have a value, and lose a tie to those that do.
ALMOST_ONE = 1 - 1e-7
MODEL_ENDLESS = Note(
    "model_endless",
    "The counted model has a loop whose exits the log has not shown, so each pair was given one. "
    "Log more, raise --min-visits, or discount with --gamma.",
)
# What a method learned, and how that acts in the model: with ε, on the pairs that the model has.
Plan = tuple[LearnedPolicy, Floats]


class Rewards(Outcomes):
    def update(self, episodes: Episodes) -> None:
        self.add(episodes, episodes.reward)


class LastRewards(Outcomes):
    def update(self, episodes: Episodes) -> None:
        self.add(episodes, episodes.reward, rows=episodes.batch.lasts)


def model_sums(sample: Sample) -> dict[str, Blank]:
    """The counts that make the model, and how each pair's reward varies."""
    return {"counts": TransitionCounts, "rewards": Rewards, "last_rewards": LastRewards}


@dataclass(frozen=True)
class TrainingModel:
    """The model, with the evidence on each pair's reward, and the pairs that are `free` to be chosen."""

    training: TrainingSet
    mdp: TabularMDP
    rewards: ActionValues
    free: Bools

    @classmethod
    def of(cls, training: TrainingSet) -> Self:
        mdp = training.sums["counts"].mdp(training.index, training.sample.gamma)
        rewards = training.evidence(training.sums["rewards"].cells)
        # In a model, a pair's sequel must be known too.
        return cls(training, mdp, rewards, training.choosable(rewards) & (mdp.followed > 0))

    def following(self, policy: Floats) -> PolicyInModel:
        return PolicyInModel(self.mdp, TabularPolicy(policy, np.zeros(len(policy), bool)))

    def planned(self, planner: Callable[[Self], Plan]) -> LearnedPolicy:
        """The planner's policy, unless it gains from a loop whose exits the log has not shown."""
        learned, acting = planner(self)
        if not self.following(acting).endless(self.training.sums["counts"].extremes.longest):
            return learned
        return replace(planner(replace(self, mdp=self.mdp.with_exits()))[0], notes=[MODEL_ENDLESS])

    def values(self, mdp: TabularMDP, policy: Floats) -> ActionValues:
        """A policy's q in `mdp`, which is one of this model's `discounted_models`."""
        rewards, chain = self.rewards, mdp.chain(policy)
        v = np.nan_to_num(chain.values(mdp.by_state(policy * mdp.reward), [0], 1e-14)[0])
        squares = rewards.visits * self._outcome_variance(mdp.gamma * v)
        values = replace(rewards, q=np.where(rewards.known, mdp.backup(v), np.nan), squares=squares)
        if not mdp.moves.nnz:
            return values
        # The errors of later values come from solving the model with noise for rewards.
        shape = mdp.size, 32 if mdp.size <= DENSE_STATES else 4
        errors = np.sqrt(mdp.by_state(policy**2 * np.where(rewards.known, values.variance, 0)))
        noise = errors[:, None] * np.random.default_rng(0).standard_normal(shape)
        later = mdp.gamma * np.nan_to_num(chain.values(noise, [0], 1e-4)[0])
        inherited, by_visits = mdp.moves @ later, mdp.acting(rewards.shares(rewards.visits))
        spread = by_visits @ (mdp.moves @ (later**2).mean(1)) - ((by_visits @ inherited) ** 2).mean(1)
        return replace(values, inherited=inherited, inherited_spread=np.maximum(spread[:-1], 0))

    @np.errstate(all="ignore")
    def _outcome_variance(self, v: Floats) -> Floats:
        """A bound on the variance of r + v(s′), which is exact where only an episode's last step is rewarded.

        How both terms move with the episode's ending is known. The rest of their spreads add in full.
        """
        training, mdp, rewards = self.training, self.mdp, self.rewards
        # An end is worth 0. Distances from a typical value keep their digits where all values are large.
        centre, ending = np.median(v[:-1]), mdp.ends / np.maximum(mdp.followed, 1e-300)
        mean = mdp.moves @ (v - centre) - ending * centre
        of_v = np.maximum(mdp.moves @ (v - centre) ** 2 + ending * centre**2 - mean**2, 0)
        variances = np.nan_to_num([rewards.squares / rewards.visits, of_v])
        last_reward = ActionValues.of(training.index, training.sums["last_rewards"].cells).q
        with_ending = np.array([last_reward - rewards.q, -(mean + centre)]) * np.sqrt(ending / (1 - ending))
        spreads = np.sqrt(variances)
        with_ending = np.nan_to_num(with_ending, posinf=0, neginf=0).clip(-spreads, spreads)
        rest = np.sqrt(np.maximum(variances - with_ending**2, 0))
        return with_ending.sum(axis=0) ** 2 + rest.sum(axis=0) ** 2


def model(training: TrainingSet) -> LearnedPolicy:
    """The best action of each state, among those with enough visits."""
    return TrainingModel.of(training).planned(partial(_best_plan, keeps=False))


def safe(training: TrainingSet) -> LearnedPolicy:
    """SPIBB: a pair with too few visits, or none, keeps the logging policy's probability."""
    return TrainingModel.of(training).planned(partial(_best_plan, keeps=True))


def _best_plan(counted: TrainingModel, *, keeps: bool) -> Plan:
    """In each state, the probability that the logging policy does not keep all goes to the best free pair."""
    training, mdp, rewards, free = counted.training, counted.mdp, counted.rewards, counted.free
    changed = training.of_state(free) > 0
    kept = training.logged * (keeps & ~free)
    share = training.of_state(training.logged * free) if keeps else 1.0
    # Planning starts from the logged frequencies. What the model has not seen, it cannot take.
    start = np.where(changed, kept + share * rewards.shares(mdp.visits * free), mdp.frequencies)
    start = rewards.shares(training.softened(start))
    fixed = np.where(changed, training.softened(kept) * rewards.known, start)
    models = discounted_models(mdp, ALMOST_ONE)
    found = [(each, policy_iteration(each, start, fixed, free)) for each in models]
    discounted, best = max(found, key=lambda each: counted.following(each[1].policy).value)
    chosen = training.greedy(np.where(free, best.q, np.nan), mdp.visits)
    probs = training.playable((kept + share * chosen) * changed)
    values = counted.values(discounted, best.policy)
    return LearnedPolicy(probs, values, training.logged, iterations=best.iterations), best.policy
