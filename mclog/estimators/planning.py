"""The best policy of a counted model, among those that leave some probabilities as they are."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mclog.compiled import Bools, Floats
from mclog.estimators.doubt import Sensitivity
from mclog.mdp.greedy import TIE, greedy_pairs
from mclog.mdp.tabular import Solved, TabularMDP, TabularPolicy

# Stands in for γ = 1, so that policies that never end have a value, and lose a tie to those that do.
_ALMOST_ONE = 1 - 1e-7
MOST_ITERATIONS = 200


class Plan(NamedTuple):
    q: Floats
    iterations: int
    value: float
    endless: bool  # it gains from a loop whose exits the log has not shown


def _iterate(model: TabularMDP, baseline: Floats, free: Bools, movable: Floats) -> tuple[Floats, Floats, int]:
    """Policy iteration, which reaches value iteration's fixed point in few steps however near γ is to 1."""
    pairs, visits = np.arange(len(free)), model.visits.astype(np.int64)
    policy, before = baseline, np.full(model.size, -np.inf)
    for iteration in range(1, MOST_ITERATIONS + 1):  # noqa: B007
        v = model.chain(policy).values(model.by_state(policy * model.reward), [0])[0]
        q = model.backup(v)
        best = greedy_pairs(np.where(free, q, np.nan), visits, model.state, pairs, model.size)
        policy = np.where(free, 0.0, baseline)
        policy[best[best >= 0]] = movable[best >= 0]
        if (v <= before + TIE * np.maximum(np.abs(v), 1)).all():
            break
        before = v
    return policy, q, iteration


def best_plan(model: TabularMDP, baseline: Floats, free: Bools, episodes: int, longest: int) -> Plan:
    """In each state, the baseline's probability of the `free` pairs all goes to the best of them.

    A table cannot watch the clock. Under a time limit it is the better of those for no limit and for a random
    limit of that mean.
    """
    gamma, plans = min(model.gamma, _ALMOST_ONE), []
    movable = np.maximum(1 - model.by_state(baseline * ~free), 0)
    for discount in (gamma, *([gamma * (1 - 1 / model.limit)] if model.limit else [])):
        policy, q, iterations = _iterate(replace(model, gamma=discount, limit=None), baseline, free, movable)
        solved = Solved(model, TabularPolicy(policy, np.zeros(len(policy), bool)))
        plans.append(Plan(q, iterations, solved.value, Sensitivity(solved, episodes).endless(longest)))
    return max(plans, key=lambda plan: plan.value)


def with_exits(model: TabularMDP) -> TabularMDP:
    """The model as if each pair had been seen once more, and had then ended its episode."""
    moves = sparse.diags_array(model.followed / (model.followed + 1)) @ model.moves
    return replace(model, moves=moves.tocsr(), ends=model.ends + 1, followed=model.followed + 1)
