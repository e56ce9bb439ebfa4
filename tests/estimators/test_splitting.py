"""Neither the order of rows nor the cuts between batches change an answer."""

import pickle
from collections import Counter

import accuracy
import numpy as np
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import mclog
from mclog.mdp.transitions import Transitions

TABLE = accuracy.random_table(0.25, 0, states=6, actions=2)


def played(max_steps):
    target = accuracy.two_actions(0.7, 6)
    return mclog.simulate(TABLE, episodes=70, target=target, max_steps=max_steps, seed=0).log


def flat(answer, path=()):
    if not isinstance(answer, dict):
        return {path: answer}
    return {k: v for key, value in answer.items() for k, v in flat(value, (*path, key)).items()}


@pytest.mark.parametrize(
    ("max_steps", "options"),
    [
        (None, {"estimator": ["model", "all"], "quantiles": [0.1, 0.5], "cvar": 0.2}),
        (4, {"estimator": ["model", "all"], "gamma": 0.9}),
        (None, {"estimator": "weighted_doubly_robust"}),
        (4, {"estimator": "weighted_per_decision", "interval": "bootstrap", "seed": 3}),
        (None, {"interval": "bound", "return_range": (-30, 30)}),
    ],
)
def test_estimates(max_steps, options, request):
    log = played(max_steps)
    whole = mclog.estimate(log, **options)
    request.getfixturevalue("tiny_batches")
    for rows in (log, log.sample(fraction=1, shuffle=True, seed=0)):
        split = mclog.estimate(rows, **options)
        assert flat(split.to_dict()["target"]) == approx(flat(whole.to_dict()["target"]))
        assert split.notes == whole.notes
        assert_frame_equal(split.actions, whole.actions, rel_tol=1e-8)


@pytest.mark.parametrize("method", ["model", "safe"])
def test_plans(method, request):
    log = played(6)
    whole = mclog.improve(log, method=method, min_visits=12)
    request.getfixturevalue("tiny_batches")
    split = mclog.improve(log.sample(fraction=1, shuffle=True, seed=0), method=method, min_visits=12)
    assert_frame_equal(split.policy, whole.policy)


@pytest.mark.parametrize("most_cells", [0, 40, 1 << 23], ids=["sparse", "outgrows its table", "table"])
@pytest.mark.parametrize("waiting", [10, 1_000_000])
def test_merged_transitions_are_a_plain_count(monkeypatch, most_cells, waiting):
    monkeypatch.setattr("mclog.mdp.transitions.MOST_CELLS", most_cells)
    monkeypatch.setattr("mclog.mdp.transitions.FEWEST_WAITING", waiting)
    rng, whole, expected = np.random.default_rng(0), Transitions(), Counter()
    for size in (1, 2, 4, 3, 9):
        part, group, shape = Transitions(), Transitions(), (2 * size, size)
        pairs, states = (rng.integers(count, size=60) for count in shape)
        part.add(pairs, states, np.array([0, 1, 25, 60]), shape)
        # Codes change on the way, as they do between a task, a worker and the whole.
        inner, outer = ([rng.permutation(count) for count in shape] for _ in range(2))
        group.merge(part, *inner)
        whole.merge(pickle.loads(pickle.dumps(group)), *outer)
        pairs, states = outer[0][inner[0][pairs]], outer[1][inner[1][states]]
        expected.update((17 - pairs[t], states[t + 1]) for t in range(60) if t + 1 not in (1, 25, 60))
    pairs, states, counts = whole.distinct(17 - np.arange(18), np.arange(9))
    assert sorted(zip(zip(pairs, states, strict=True), counts, strict=True)) == sorted(expected.items())
    assert (np.diff(pairs) >= 0).all()
