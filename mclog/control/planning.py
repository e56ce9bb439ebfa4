"""Policies planned in the model counted from the learning episodes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from mclog.compiled import Bools, Floats
from mclog.control.evidence import ActionValues
from mclog.control.outcomes import Outcomes
from mclog.control.training_set import LearnedPolicy, TrainingSet
from mclog.estimators.counted_model import TransitionCounts
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.mdp.chains import DENSE_STATES
from mclog.mdp.planning import discounts_to_plan_with, policy_iteration
from mclog.mdp.tabular import PolicyInModel, TabularMDP, TabularPolicy
from mclog.results.values import Note

# Stands in for γ = 1, so that policies that never end have a value, and lose a tie to those that do.
ALMOST_ONE = 1 - 1e-7


class TrainingCounts:
    """The counts that make the model, and how each pair's reward varies."""

    def __init__(self, targets: int = 0) -> None:
        self.counts, self.rewards, self.last_rewards = TransitionCounts(), Outcomes(), Outcomes()

    def update(self, episodes: Episodes) -> None:
        self.counts.update(episodes)
        self.rewards.add(episodes, episodes.reward)
        self.last_rewards.add(episodes, episodes.reward, rows=episodes.batch.lasts)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.counts.merge(other.counts, recoding)
        self.rewards.merge(other.rewards, recoding)
        self.last_rewards.merge(other.last_rewards, recoding)


class Plan(NamedTuple):
    """`probs` is what the method chose. `acting` is that with ε, on the pairs that the model has."""

    probs: Floats
    acting: Floats
    values: ActionValues
    iterations: int


def model(training: TrainingSet) -> LearnedPolicy:
    """The best action of each state, among those with enough visits."""
    return _best(training, None)


def safe(training: TrainingSet) -> LearnedPolicy:
    """SPIBB: a pair with too few visits, or none, keeps the logging policy's probability."""
    return _best(training, training.logged)


def _best(training: TrainingSet, baseline: Floats | None) -> LearnedPolicy:
    counted, rewards = counted_model(training)
    free = choosable(training, counted, rewards)
    plan, notes = planned(training, counted, partial(_best_plan, training, rewards, baseline, free))
    return LearnedPolicy(training.playable(plan.probs), plan.values, baseline, notes, plan.iterations)


def _best_plan(
    training: TrainingSet, rewards: ActionValues, baseline: Floats | None, free: Bools, counted: TabularMDP
) -> Plan:
    """In each state, the probability that the baseline does not keep all goes to the best `free` pair."""
    changed = training.of_state(free) > 0
    kept = np.zeros(len(free)) if baseline is None else baseline * ~free
    share = np.ones(len(free)) if baseline is None else training.of_state(baseline * free)
    # Planning starts from the logged frequencies. What the model has not seen, it cannot take.
    start = np.where(changed, kept + share * rewards.shares(counted.visits * free), counted.frequencies)
    start = rewards.shares(training.softened(start))
    fixed = np.where(changed, training.softened(kept) * rewards.known, start)
    found = []
    for gamma in discounts_to_plan_with(counted, ALMOST_ONE):
        discounted = replace(counted, gamma=gamma, limit=None)
        found.append((discounted, policy_iteration(discounted, start, fixed, free)))
    discounted, best = max(found, key=lambda each: in_model(counted, each[1].policy).value)
    chosen = training.greedy(np.where(free, best.q, np.nan), counted.visits)
    values = model_values(training, discounted, best.policy, rewards)
    return Plan((kept + share * chosen) * changed, best.policy, values, best.iterations)


def counted_model(training: TrainingSet) -> tuple[TabularMDP, ActionValues]:
    """The model, and the evidence on each pair's reward."""
    sums, index = training.sums, training.index
    rewards = sums.rewards.values(index).thinned(training.design_effects)
    return sums.counts.mdp(index, training.sample.gamma), rewards


def choosable(training: TrainingSet, counted: TabularMDP, rewards: ActionValues) -> Bools:
    """In a model, a pair's sequel must be known too."""
    return training.choosable(rewards) & (counted.followed > 0)


def in_model(counted: TabularMDP, policy: Floats) -> PolicyInModel:
    return PolicyInModel(counted, TabularPolicy(policy, np.zeros(len(policy), bool)))


def planned(
    training: TrainingSet, counted: TabularMDP, planner: Callable[[TabularMDP], Plan]
) -> tuple[Plan, list[Note]]:
    """The planner's plan, unless it gains from a loop whose exits the log has not shown."""
    plan = planner(counted)
    if not in_model(counted, plan.acting).endless(training.sums.counts.extremes.longest):
        return plan, []
    message = (
        "The counted model has a loop whose exits the log has not shown, so each pair was given one. "
        "Log more, raise --min-visits, or discount with --gamma."
    )
    return planner(counted.with_exits()), [Note("model_endless", message)]


def model_values(
    training: TrainingSet, counted: TabularMDP, policy: Floats, rewards: ActionValues
) -> ActionValues:
    """A policy's q in a model with no time limit."""
    chain = counted.chain(policy)
    v = np.nan_to_num(chain.values(counted.by_state(policy * counted.reward), [0], 1e-14)[0])
    squares = rewards.visits * _outcome_variance(training, counted, counted.gamma * v, rewards)
    values = replace(rewards, q=np.where(rewards.known, counted.backup(v), np.nan), squares=squares)
    if not counted.moves.nnz:
        return values
    # The errors of later values come from solving the model with noise for rewards.
    shape = counted.size, 32 if counted.size <= DENSE_STATES else 4
    errors = np.sqrt(counted.by_state(policy**2 * np.where(rewards.known, values.variance, 0)))
    noise = errors[:, None] * np.random.default_rng(0).standard_normal(shape)
    later = counted.gamma * np.nan_to_num(chain.values(noise, [0], 1e-4)[0])
    inherited, by_visits = counted.moves @ later, counted.acting(rewards.shares(rewards.visits))
    spread = by_visits @ (counted.moves @ (later**2).mean(1)) - ((by_visits @ inherited) ** 2).mean(1)
    return replace(values, inherited=inherited, inherited_spread=np.maximum(spread[:-1], 0))


@np.errstate(all="ignore")
def _outcome_variance(training: TrainingSet, counted: TabularMDP, v: Floats, rewards: ActionValues) -> Floats:
    """A bound on the variance of r + v(s′), which is exact where only an episode's last step is rewarded.

    How both terms move with the episode's ending is known. The rest of their spreads add in full.
    """
    # An end is worth 0. Distances from a typical value keep their digits where all values are large.
    centre, ending = np.median(v[:-1]), counted.ends / np.maximum(counted.followed, 1e-300)
    mean = counted.moves @ (v - centre) - ending * centre
    of_v = np.maximum(counted.moves @ (v - centre) ** 2 + ending * centre**2 - mean**2, 0)
    variances = np.nan_to_num([rewards.squares / rewards.visits, of_v])
    odds = np.sqrt(ending / (1 - ending))
    last_reward = training.sums.last_rewards.values(training.index).q
    with_ending = np.nan_to_num(
        [(last_reward - rewards.q) * odds, -(mean + centre) * odds], posinf=0, neginf=0
    )
    with_ending = with_ending.clip(-np.sqrt(variances), np.sqrt(variances))
    return with_ending.sum(axis=0) ** 2 + np.sqrt(np.maximum(variances - with_ending**2, 0)).sum(axis=0) ** 2
