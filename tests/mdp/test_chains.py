"""The solver's shortcuts, against plain loops and a dense solve."""

import numpy as np
import pytest
from pytest import approx
from scipy import sparse

from mclog.mdp import chains, equations
from mclog.mdp.chains import Chain
from mclog.mdp.greedy import GREEDY_NOTES, greedy_notes, greedy_pairs

SIZE = 144
HERE, RNG = np.arange(SIZE), np.random.default_rng(0)
# Each state moves to one of its entries in these arrays, evenly. A move off either end is an exit.
SHAPES = {
    "corridor": [HERE + 1],
    "ring": [(HERE + 1) % SIZE],
    "walk": [HERE + 1, HERE - 1],
    "grid": [HERE + 1, HERE - 1, HERE + 12, HERE - 12],
    "random": list(RNG.integers(SIZE, size=(5, SIZE))),
    "bipartite": list(2 * RNG.integers(SIZE // 2, size=(4, SIZE)) + (HERE + 1) % 2),
}
REWARDS = RNG.normal(size=(SIZE, 2)) + np.array([1, 0])
START = (HERE == 3) * 1.0


@pytest.fixture(params=SHAPES)
def moves(request, monkeypatch):
    monkeypatch.setattr(chains, "DENSE_STATES", 0)
    monkeypatch.setattr(equations, "FEW_STATES", 5)
    successors = SHAPES[request.param]
    return sum(after[:, None] == HERE for after in successors) / len(successors)


@pytest.mark.parametrize("iterations", [1, 50])
def test_values_and_occupancy_for_ever(moves, iterations):
    chain, system = Chain(sparse.csr_array(moves), 0.9999, None), np.eye(SIZE) - 0.9999 * moves
    chain._equations.iterations = iterations
    assert chain.values(REWARDS)[0] == approx(np.linalg.solve(system, REWARDS), rel=1e-8, abs=1e-8)
    assert chain.occupancy(START, 1)[0] == approx(np.linalg.solve(system.T, START), rel=1e-8, abs=1e-8)


@pytest.mark.parametrize(("gamma", "limit"), [(1, 3), (1, 1202), (0.997, 777)])
def test_values_and_occupancy_under_a_time_limit(moves, gamma, limit):
    values, visits = [np.zeros_like(REWARDS)], [START]
    for _ in range(limit):
        values.append(REWARDS + gamma * moves @ values[-1])
        visits.append(gamma * visits[-1] @ moves)
    chain, taken = Chain(sparse.csr_array(moves), gamma, limit), [1, limit // 2, 0, limit]
    assert np.allclose(chain.values(REWARDS, taken), [values[limit - t] for t in taken], 1e-10, 1e-10)
    assert chain.after(START, limit) == approx(visits[-1], abs=1e-6)
    total, by_stage, steps = chain.occupancy(START, 2)
    assert total == approx(sum(visits[:-1]), abs=1e-10)
    for stage, times in enumerate(np.array_split(np.arange(limit - 1), 2)):
        mass = np.array(visits)[times]
        assert by_stage[stage] == approx(mass.sum(0), abs=1e-10)
        if mass.sum() > 1e-9:
            assert steps[stage] == approx(np.average(times, weights=mass.sum(1)), abs=0.501)


def test_a_tie_goes_to_more_visits_and_then_to_the_first_action():
    q = np.array([1, 1 + 1e-12, 2, 2, np.nan, -5, np.nan, 0, 3])
    states, visits = np.array([0, 0, 1, 1, 2, 2, 3, 4, 4]), np.array([1, 1, 1, 2, 9, 1, 9, 9, 1])
    assert greedy_pairs(q, visits, states, np.arange(9), 5).tolist() == [0, 3, 5, -1, 8]
    assert [GREEDY_NOTES[n] for n in greedy_notes(q, states, 5)] == [
        "tie",
        "tie",
        "only action tried",
        None,
        None,
    ]
