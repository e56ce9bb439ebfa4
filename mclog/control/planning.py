"""Policies planned in the model counted from the learning episodes."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mclog.compiled import Bools, Floats
from mclog.control.training_set import LearnedPolicy, TrainingSet
from mclog.diagnostics.overlap import TargetProbs
from mclog.estimators.counted_model import SortedIndex
from mclog.estimators.model_interval import Sensitivity
from mclog.mdp.planning import discounts_to_plan_with, policy_iteration
from mclog.mdp.tabular import Solved, TabularMDP, TabularPolicy
from mclog.results.values import Note

# Stands in for γ = 1, so that policies that never end have a value, and lose a tie to those that do.
_ALMOST_ONE = 1 - 1e-7


def model(training: TrainingSet) -> LearnedPolicy:
    """The best action of each state, among those with enough visits."""
    return _planned(training, None)


def safe(training: TrainingSet) -> LearnedPolicy:
    """SPIBB: a pair with too few visits keeps the logging policy's probability."""
    return _planned(training, _logged_probabilities(training))


def _logged_probabilities(training: TrainingSet) -> Floats:
    """b(a|s) of each pair, and NaN throughout a state where it is not one policy's."""
    (logged,) = replace(training.sample, targets=[training.sample.behavior], filters=()).reduce(
        partial(TargetProbs, 1)
    )
    probabilities, varies, _ = logged.of(0, training.codes)
    return np.where(training.of_state(varies) > 0, np.nan, probabilities)


def _planned(training: TrainingSet, logged: Floats | None) -> LearnedPolicy:
    index, transitions = SortedIndex.of(training.codes), training.sums
    counted, places = transitions.mdp(index, training.sample.gamma), index.places
    free = (counted.visits >= training.options.min_visits) & (counted.followed > 0)
    changed = (counted.by_state(free) > 0)[counted.state]
    kept = np.zeros(len(free))
    if logged is not None:
        kept = np.where(np.isnan(logged[index.order]), counted.frequencies, logged[index.order]) * ~free
    # Planning starts from the logged frequencies. What the model has not seen, it cannot take.
    trusted = (
        np.where(free, counted.visits, 0)
        / np.maximum(counted.by_state(counted.visits * free), 1)[counted.state]
    )
    seen = kept * (counted.visits > 0)
    baseline = np.where(
        changed, seen + trusted * (1 - counted.by_state(seen))[counted.state], counted.frequencies
    )
    sizes, notes = (transitions.extremes.episodes, transitions.extremes.longest), []
    if (plan := best_plan(counted, baseline, free, *sizes)).endless:
        plan = best_plan(with_exits(counted), baseline, free, *sizes)
        message = (
            "The counted model has a loop whose exits the log has not shown, so each pair was given one. "
            "Log more, raise --min-visits, or discount with --gamma."
        )
        notes = [Note("model_endless", message)]
    visits = counted.visits.astype(np.int64)[places]
    best = training.greedy(np.where(free, plan.q, np.nan)[places], visits).probs
    kept = (kept * changed)[places]
    probs = kept + best * np.maximum(1 - training.of_state(kept), 0)
    return LearnedPolicy(probs, np.where(visits > 0, plan.q[places], np.nan), visits, notes, plan.iterations)


class Plan(NamedTuple):
    q: Floats
    iterations: int
    value: float
    endless: bool  # it gains from a loop whose exits the log has not shown


def best_plan(model: TabularMDP, baseline: Floats, free: Bools, episodes: int, longest: int) -> Plan:
    """In each state, the baseline's probability of the `free` pairs all goes to the best of them."""
    plans = []
    for gamma in discounts_to_plan_with(model, _ALMOST_ONE):
        policy, _, q, iterations = policy_iteration(
            replace(model, gamma=gamma), baseline, baseline * ~free, free
        )
        solved = Solved(model, TabularPolicy(policy, np.zeros(len(policy), bool)))
        plans.append(Plan(q, iterations, solved.value, Sensitivity(solved, episodes).endless(longest)))
    return max(plans, key=lambda plan: plan.value)


def with_exits(model: TabularMDP) -> TabularMDP:
    """The model as if each pair had been seen once more, and had then ended its episode."""
    moves = sparse.diags_array(model.followed / (model.followed + 1)) @ model.moves
    return replace(model, moves=moves.tocsr(), ends=model.ends + 1, followed=model.followed + 1)
