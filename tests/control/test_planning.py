"""`improve --method model` and `safe`, against exact values."""

import accuracy
import polars as pl
import pytest
from pytest import approx

import mclog

TABLE = accuracy.random_table(0.1, 0, states=6, actions=3)


def table_of(*rows):
    return pl.DataFrame(list(rows), accuracy.COLUMNS, orient="row")


def bandit(*arms):
    """Each arm is its count, its reward and its logged probability."""
    rows = [(0, action, *rest) for action, (count, *rest) in enumerate(arms) for _ in range(count)]
    return pl.DataFrame(rows, ["state", "action", "reward", "behavior_prob"], orient="row")


def learned(log, **options):
    return dict(mclog.improve(log, holdout=0, bandit=True, **options).policy["action", "prob"].rows())


@pytest.mark.parametrize("method", ["model", "safe"])
@pytest.mark.parametrize("gamma", [1.0, 0.6])
def test_a_large_log_gives_the_optimal_policy(method, gamma):
    log = mclog.simulate(TABLE, episodes=3_000, seed=0).log
    result = mclog.improve(log, method=method, gamma=gamma)
    assert mclog.solve(TABLE, policy=result.policy, gamma=gamma).value == approx(
        mclog.solve(TABLE, gamma=gamma).value, rel=0.01
    )


def test_planning_looks_past_the_logging_policy():
    # Going on is worse under random play, and better if the next choice is right.
    table = table_of((0, 0, None, 1, 1), (0, 1, 1, 1, 0), (1, 0, None, 1, -5), (1, 1, None, 1, 2))
    log = mclog.simulate(table, episodes=200, seed=0).log
    values = [
        mclog.solve(table, policy=mclog.improve(log, method=m).policy).value for m in ("greedy", "model")
    ]
    assert values == approx([1, 2])


def test_safe_keeps_the_logged_probability_of_rare_actions():
    log = bandit((60, 0.0, 0.55), (30, 1.0, 0.3), (6, 9.0, 0.1), (4, -9.0, 0.05))
    assert learned(log, method="model") == {2: 1}
    assert learned(log, method="model", min_visits=20) == {1: 1}
    assert learned(log, method="safe") == approx({1: 0.85, 2: 0.1, 3: 0.05})
    assert learned(log, method="safe", min_visits=6) == approx({2: 0.95, 3: 0.05})


def test_safe_falls_back_on_frequencies_where_the_logging_policy_changed():
    log = bandit((90, 1.0, 0.9), (10, 0.0, 0.1)).with_columns(behavior_prob=0.2 + pl.int_range(100) % 2 / 2)
    assert learned(log, method="safe") == approx({0: 0.9, 1: 0.1})


def test_safe_with_no_evidence_is_the_logging_policy():
    result = mclog.improve(mclog.simulate(TABLE, episodes=50, seed=0).log, method="safe", min_visits=1_000)
    assert result.policy["keep_behavior"].all()
    assert result.holdout.target.value == approx(result.holdout.behavior.value)


def test_held_out_episodes_do_not_shape_the_plan():
    log = mclog.simulate(TABLE, episodes=60, seed=0).log
    results = [
        mclog.improve(log.with_columns(pl.col("reward") + 99 * (pl.col("episode") == e)), method="model")
        for e in range(-1, 12)
    ]
    usual = results[0].holdout.behavior.value
    held_out = [result for result in results if result.holdout.behavior.value != usual]
    assert held_out
    assert all(result.changes.equals(results[0].changes) for result in held_out)


def test_a_plan_does_not_idle_in_a_loop_that_ties_with_the_goal():
    table = table_of((0, 0, 0, 1, 0), (0, 1, None, 1, 1))
    log = mclog.simulate(table, episodes=100, policy=accuracy.two_actions(0.2), seed=0).log
    assert mclog.improve(log, method="model", holdout=0).policy["action"].to_list() == [1]


def test_a_gainful_loop_with_no_exit_is_given_one():
    log = mclog.simulate(table_of((0, 0, None, 1, 0), (0, 1, 0, 1, 1)), episodes=50, seed=0).log
    result = mclog.improve(log, method="model", holdout=0)
    assert [note.code for note in result.notes] == ["model_endless"]
    assert result.policy["action"].to_list() == [1] and (result.changes["margin"] < log.height).all()
