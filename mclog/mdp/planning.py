"""Dynamic programming: a policy's exact values, and the best policy (Sutton & Barto, ch. 4)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mclog.compiled import Bools, Floats, Ints
from mclog.errors import MclogError
from mclog.mdp.chains import Chain, steps_to
from mclog.mdp.tabular import TabularMDP

# A relative gain smaller than this is rounding.
NOISE = 1e-12
# The most backups spent on finding the best use of a time limit.
LONGEST_HORIZON = 100_000


class ExactValues(NamedTuple):
    """A policy with its v and q, all of a time limit ahead, and the value of an episode.

    They are NaN wherever an `obstacle` can be reached: a state that the policy lacks, or one that is
    revisited for ever, undiscounted, while rewards go on.
    """

    policy: Floats
    v: Floats
    q: Floats
    value: float
    obstacle: int | None  # the nearest to the start


class Iterated(NamedTuple):
    """What policy iteration ends with. `best` is each state's preferred pair, or −1."""

    policy: Floats
    best: Ints
    q: Floats
    iterations: int


def exact_values(model: TabularMDP, policy: Floats) -> ExactValues:
    """v = r + γ P v, for a policy that is NaN in the states that it lacks."""
    moves, reward = model.acting(policy) @ model.moves, model.by_state(policy * model.reward)
    endless = np.zeros(model.size, bool)
    if model.gamma == 1 and model.limit is None:
        endless = _recurrent(moves, model.by_state(policy * model.ends) > 0)
    obstacles = np.isnan(reward) | (endless & (reward != 0))
    horizon = 1 if model.gamma == 0 else model.limit or np.inf
    chain = Chain(sparse.diags_array(1.0 * ~endless) @ moves, model.gamma, model.limit)
    v, later = chain.values(np.where(obstacles, 0.0, reward), tolerance=1e-14)
    distance = steps_to(moves, obstacles)
    v[distance < horizon], later[distance < horizon - 1] = np.nan, np.nan
    value, obstacle = _at_start(model, v), None
    if np.isnan(value):
        from_start = np.where(obstacles, steps_to(moves.T, model.start > 0), np.inf)
        obstacle = int(from_start.argmin()) if from_start.min() < horizon else None
    return ExactValues(policy, v, model.backup(later if model.gamma else np.zeros_like(v)), value, obstacle)


def policy_iteration(model: TabularMDP, policy: Floats, fixed: Floats, free: Bools | bool = True) -> Iterated:
    """From `policy` to the best that gives each pair its `fixed` probability, and the rest to a `free` one.

    For ε-soft policies `fixed` is ε / |A(s)|. The model is one of `discounted_models`.
    """
    seen, best = set[int](), None
    before, unit = np.full(model.size, -np.inf), np.abs(model.reward).max(initial=1e-300)
    while True:
        v = np.nan_to_num(model.chain(policy).values(model.by_state(policy * model.reward), [0], 1e-14)[0])
        q = model.backup(v)
        rivals = model.greedy(np.where(free, q, np.nan), tie=0.0)
        if best is None:
            best = rivals
        best = np.where(q[rivals] > q[best] + NOISE * np.abs(q[best]), rivals, best)
        policy = model.preferring(best, fixed)
        # Rounding grows with the steps that a value sums. It can lead in a circle, or on and on for no gain.
        rounding = NOISE * unit + np.abs(v) * (NOISE + 1e-15 * np.abs(v) / unit)
        if (key := hash(best.tobytes())) in seen or (v <= before + rounding).all():
            return Iterated(policy, best, q, len(seen) + 1)
        seen.add(key)
        before = v if seen != {key} else before


def discounted_models(model: TabularMDP, almost_one: float) -> list[TabularMDP]:
    """A table cannot watch the clock: it is planned for no limit, and for a random limit of the same mean.

    `almost_one` stands in for γ = 1, so that policies that never end have a value, and lose a tie.
    """
    gamma = min(model.gamma, almost_one)
    gammas = [gamma] if model.limit is None else [gamma, gamma * (1 - 1 / model.limit)]
    return [replace(model, gamma=each, limit=None) for each in gammas]


def best_soft_policy(model: TabularMDP, epsilon: float) -> tuple[ExactValues, Ints, float]:
    """The best ε-soft table found, its preferred pair in each state, and the most that any policy earns.

    The last exceeds the table's value only where it pays to watch a time limit.
    """
    uniform = 1 / np.bincount(model.state)[model.state]
    fixed, bound = epsilon * uniform, -np.inf
    candidates = [policy_iteration(each, uniform, fixed).best for each in discounted_models(model, 1 - 1e-9)]
    if model.limit is not None:
        first_step, bound = _backward_induction(model, fixed, model.limit)
        candidates.append(first_step)
    values = [exact_values(model, model.preferring(best, fixed)) for best in candidates]
    chosen = int(np.argmax([each.value for each in values]))
    return values[chosen], candidates[chosen], max(bound, values[chosen].value)


def _backward_induction(model: TabularMDP, fixed: Floats, limit: int) -> tuple[Ints, float]:
    """The first step's choices, and the value, of the best policy that knows the time left."""
    firsts, rest = np.searchsorted(model.state, np.arange(model.size)), 1 - model.by_state(fixed)
    v = np.zeros(model.size)
    for step in range(limit):
        if step == LONGEST_HORIZON:
            raise MclogError(
                f"the best values are still changing after {LONGEST_HORIZON:,} steps. "
                "Give a smaller --max-steps, or none and a --gamma below 1."
            )
        q = model.backup(v)
        v, before = rest * np.maximum.reduceat(q, firsts) + model.by_state(fixed * q), v
        if np.array_equal(v, before, equal_nan=True):
            break
    return model.greedy(q, tie=0.0), _at_start(model, v)


def _at_start(model: TabularMDP, v: Floats) -> float:
    return float(model.start[model.start > 0] @ v[model.start > 0])


def _recurrent(moves: sparse.csr_array, exits: Bools) -> Bools:
    """States that, once reached, are revisited for ever: those of a class that no move or exit leaves."""
    from scipy.sparse.csgraph import connected_components

    _, classes = connected_components(moves, connection="strong")
    source, destination = moves.nonzero()
    leaving = source[classes[source] != classes[destination]]
    return ~np.isin(classes, np.append(classes[leaving], classes[exits]))
