"""The test of whether logged probabilities chose the actions: its false alarms, and what it catches."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from diagnostics import logs

import mclog
from mclog.diagnostics import bets


def codes(log, **options):
    return [problem.code for problem in mclog.check(log, **options).problems]


def test_at_most_one_sound_log_in_a_hundred_raises_an_alarm():
    counts = {kind: 200 if kind is logs.tiny else 25 for kind in logs.SOUND}
    alarms = {kind.__name__: logs.alarms(kind, count) for kind, count in counts.items()}
    assert sum(alarms.values()) <= sum(counts.values()) / 100
    assert max(alarms.values()) <= 2, alarms


@pytest.mark.parametrize("decimals", [2, 3, 4])
def test_rounding_is_no_fault_however_long_the_log(decimals):
    log = logs.tabular(np.random.default_rng(decimals), 300_000, 5, 8, 0.5)
    chances = pl.col("behavior_prob", "target_prob")
    log = log.with_columns(chances.round(decimals)).with_columns(
        pl.col("behavior_prob").clip(10.0**-decimals)
    )
    assert codes(log) == []


def test_no_packing_bet_has_a_mean_above_one():
    """Exactly, for every policy of three actions on a grid, as logged in full or to two decimals."""
    payoffs = np.array(list(bets.packings(np.arange(bets.LEVELS + 1))))
    for first, second in product(np.linspace(0, 1, 61), repeat=2):
        if first + second <= 1:
            policy = np.array([first, second, 1 - first - second]).clip(0)
            for logged in (policy, policy.round(2)):
                assert (payoffs[:, bets.levels(logged)] @ policy).max() <= 1 + 1e-12


@pytest.mark.parametrize("by", [1, -1])
@pytest.mark.parametrize("kind", [logs.tabular, logs.heavy_tailed, logs.drifting, logs.continuous])
def test_probabilities_shifted_by_a_row_are_caught(kind, by):
    log = kind(np.random.default_rng(1)).drop("target_prob", strict=False)
    assert codes(log) == []
    assert codes(logs.shifted(log, by)) == ["too_frequent_action"]


def test_a_learners_log_passes_until_it_is_shifted():
    log = mclog.simulate("blackjack", episodes=5000, learn="epsilon-greedy", seed=1).log
    assert codes(log) == []
    assert codes(logs.shifted(log)) == ["too_frequent_action"]


@pytest.mark.parametrize(("actions", "sharpness"), list(product([2, 3], [0.05, 0.5, 3])))
def test_a_greedy_policy_that_logs_its_softmax_is_caught_with_no_state(actions, sharpness):
    chances = logs.softmax(np.random.default_rng(0).normal(size=(3000, actions)) * sharpness)
    log = pl.DataFrame({"action": chances.argmax(axis=1), "reward": 0.0, "behavior_prob": chances.tolist()})
    assert codes(log, bandit=True) == ["too_few_unlikely_actions"]


def test_certainty_is_a_fault_only_with_two_actions_in_a_state():
    log = pl.DataFrame({"state": ["a", "b", "b"], "action": [0, 1, 1], "reward": 1.0, "behavior_prob": 1.0})
    result = mclog.check(log, bandit=True)
    assert result.trusted
    assert [note.code for note in result.notes] == ["no_exploration"]
    (problem,) = mclog.check(log.with_columns(action=pl.Series([0, 1, 2])), bandit=True).problems
    assert (problem.code, problem.count, problem.first) == ("always_certain", 1, "1, 2 where state=b")
    logarithms = log.drop("behavior_prob").with_columns(action=pl.Series([0, 1, 2]), action_logp=0.0)
    assert codes(logarithms, bandit=True) == ["always_certain"]


def test_a_fault_in_one_state_of_many_is_found_and_named():
    log = logs.tabular(np.random.default_rng(2), 40_000, 100, 2, 5.0).drop("target_prob")
    wrong = pl.when(state=37, action=1).then(0.1).otherwise("behavior_prob")
    (problem,) = mclog.check(log.with_columns(behavior_prob=wrong)).problems
    assert problem.first == "action 1 where state=37"


def test_a_target_column_that_is_not_of_the_logged_action_is_caught():
    log = logs.tabular(np.random.default_rng(3), 2000, 5, 3, 5.0).with_columns(target_prob=0.8)
    assert codes(log) == ["ratio_above_one"]


def test_fixed_probabilities_that_exceed_one_get_a_note():
    actions = np.random.default_rng(4).integers(4, size=400)
    result = mclog.check(pl.DataFrame({"action": actions, "reward": 0.0, "behavior_prob": 0.5}), bandit=True)
    assert result.trusted
    assert "add up to 2 in the log" in result.notes[0].message


@pytest.mark.parametrize("kind", [logs.drifting, logs.continuous])
def test_the_finding_does_not_depend_on_how_the_work_is_split(kind, request):
    log = logs.shifted(kind(np.random.default_rng(5))[-1000:])
    whole = mclog.check(log).problems
    request.getfixturevalue("tiny_batches")
    assert whole and mclog.check(log).problems == whole
