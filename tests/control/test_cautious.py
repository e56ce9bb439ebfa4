"""The default method, against exact values, and what every method makes of a production log."""

import accuracy
import improve as benchmark
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import mclog

METHODS = ["auto", "gradual", "greedy", "iterate", "control", "model", "safe"]


def clicks(rates, rows, seed=0, probs=None):
    """One step. `rates` has a row for each state."""
    rng, rates = np.random.default_rng(seed), np.atleast_2d(rates)
    probs = np.full(rates.shape[1], 1 / rates.shape[1]) if probs is None else np.array(probs)
    state, action = rng.integers(len(rates), size=rows), rng.choice(len(probs), rows, p=probs)
    reward = 1.0 * (rng.random(rows) < rates[state, action])
    columns = {"state": state, "action": action, "reward": reward, "behavior_prob": probs[action]}
    return pl.DataFrame(columns).with_row_index("episode")


def table(result, state=0):
    return dict(result.policy.filter(state=state)["action", "prob"].rows())


def codes(result):
    return [note.code for note in result.notes]


def changed(logs, **options):
    results = [mclog.improve(log, holdout=0, **options) for log in logs]
    return sum(result.kept_states < result.states for result in results)


def test_a_good_logger_gains_where_the_greedy_policy_loses():
    problem = benchmark.logged(accuracy.random_table(1 / 15, 3), 0.3)
    found = benchmark.trial(problem, 300, {"auto": 4, "greedy": 4})
    best = mclog.solve(problem.env).value - benchmark.Judge(problem).usual
    assert found["auto"].min() > best / 2 and found["greedy"].max() < 0


def test_noise_seldom_changes_anything():
    assert changed(clicks(np.full((20, 3), 0.05), 2_000, seed) for seed in range(30)) <= 6
    result = mclog.improve(clicks(np.full((20, 3), 0.05), 2_000))
    assert (result.method, codes(result), result.holdout.target.difference.value) == (
        "cautious",
        ["no_evidence"],
        0,
    )


def test_noise_in_later_states_is_no_evidence_for_earlier_ones():
    rows = [(0, page, page + 1, 1.0, 0.0) for page in range(3)]
    rows += [(page, 0, None, 0.5, reward) for page in (1, 2, 3) for reward in (0.0, 1.0)]
    problem = benchmark.logged(pl.DataFrame(rows, accuracy.COLUMNS, orient="row"), 1)
    assert changed(accuracy.logs(problem, 300, 15)) <= 4


def test_a_rare_action_needs_more_evidence_against_the_usual_one_than_the_reverse():
    def log(usual, rare):
        rewards = [*np.resize([usual - 1.0, usual + 1], 900), *np.resize([rare - 1.0, rare + 1], 100)]
        first = pl.DataFrame({"state": 0, "action": [0] * 900 + [1] * 100, "reward": rewards})
        # A second state shows that actions matter.
        both = pl.concat([first, first.with_columns(state=1, reward=1.0 * pl.col("action"))])
        return both.with_columns(behavior_prob=0.9 - 0.8 * pl.col("action"))

    def learned(usual, rare):
        return table(mclog.improve(log(usual, rare), bandit=True, holdout=0))

    assert learned(0.15, 0) == {0: approx(1)}
    assert learned(0, 0.15) == approx({0: 0.9, 1: 0.1})
    assert learned(0, 0.3) == {1: approx(1)}


def test_a_state_that_is_not_markov_is_not_planned_in():
    problem = benchmark.corridor()
    judge, (log,) = benchmark.Judge(problem), accuracy.logs(problem, 1_500, 1)
    result, planned = mclog.improve(log), mclog.improve(log, method="cautious")
    assert result.method == "gradual" and codes(result)[0] == codes(planned)[0] == "not_markov"
    assert judge.value(planned.policy) < judge.usual < judge.value(result.policy)
    assert_frame_equal(mclog.improve(log, method="gradual").policy, result.policy)
    assert mclog.improve(log.drop("behavior_prob"), holdout=0).kept_states == 1


@pytest.mark.parametrize("visits", [30, 1e9], ids=["a part", "another pass"])
def test_a_long_log_is_tested_too(monkeypatch, visits):
    monkeypatch.setattr("mclog.control.cautious.KEPT_ROWS", 3_000)
    monkeypatch.setattr("mclog.control.cautious.ENOUGH_VISITS", visits)
    problem = benchmark.corridor()
    logs = [next(accuracy.logs(each, 500, 1)) for each in (problem, problem._replace(seen=None))]
    assert [mclog.improve(log, holdout=0).method for log in logs] == ["gradual", "cautious"]


def test_a_logger_that_saw_more_than_the_state_is_kept():
    (log,) = accuracy.logs(benchmark.informed(), 1_000, 1)  # too few for the Markov test to notice
    assert mclog.improve(log).kept_states == 1 and not mclog.improve(log, method="model").kept_states


def test_epsilon_does_not_pile_up_from_round_to_round():
    result = mclog.improve(clicks([0.1, 0.1], 200, probs=[0.95, 0.05]), epsilon=0.1)
    assert table(result) == approx({0: 0.95, 1: 0.05})


@pytest.mark.parametrize("method", ["auto", "model", "safe"])
def test_the_plan_allows_for_its_own_epsilon(method):
    # The short way passes a cliff, which a policy that explores falls off.
    rows = [(0, 0, 1, 1, 0), (0, 1, None, 1, -2), (1, 0, None, 1, 0), (1, 1, None, 1, -100)]
    env = pl.DataFrame(rows, accuracy.COLUMNS, orient="row")
    log = mclog.simulate(env, episodes=300, seed=0).log
    for epsilon in (0, 0.2):
        policy = mclog.improve(log, method=method, epsilon=epsilon).policy
        assert mclog.solve(env, policy=policy).value == approx(mclog.solve(env, epsilon=epsilon).value)


@pytest.mark.parametrize("method", ["auto", "safe"])
def test_an_action_never_logged_in_a_state_keeps_its_probability(method):
    log = clicks([[0.1, 0.9, 0.5, 0.5]] * 2, 1_000, probs=[0.5, 0.4, 0.05, 0.05])
    log = log.filter((pl.col("state") == 1) | (pl.col("action") < 2))
    assert table(mclog.improve(log, method=method)) == approx({1: 0.9, 2: 0.05, 3: 0.05})
    # Once the logger is seen to rule actions out, the two cannot be named.
    ruled_out = log[:1].with_columns(episode=9_999, state=2, behavior_prob=1.0).cast(log.schema)
    assert table(mclog.improve(log.vstack(ruled_out), method=method)) == approx({0: 0.5 / 9, 1: 1 - 0.5 / 9})


@pytest.mark.parametrize("method", METHODS)
def test_margins_are_no_more_than_the_truth(method):
    rates = np.tile([0.02, 0.02, 0.02, 0.02], (40, 1))
    rates[0, 1] = 0.9
    changes = mclog.improve(
        clicks(rates, 2_000, probs=[0.7, 0.2, 0.05, 0.05]), method=method, min_visits=1
    ).changes
    assert changes.filter(pl.col("state") > 0)["margin"].sum() < 0.05
    assert (changes["margin"] < 0.9).all() and (method == "gradual" or changes["state"][0] == 0)


def test_the_model_scores_where_weights_say_nothing():
    env = accuracy.random_table(1 / 60, 1, states=5, actions=3)
    log = mclog.simulate(env, episodes=400, seed=0).log
    result = mclog.improve(log)
    target, truth = result.holdout.target, mclog.solve(env, policy=result.policy).value
    assert (target.estimator, target.verdict) == (
        "model",
        "better",
    ) and target.ci_low < truth < target.ci_high
    assert "scored_by_model" in codes(result.holdout) and "scores it" in str(result)
    assert mclog.improve(log, estimator="weighted").holdout.target.estimator == "weighted"


@pytest.mark.parametrize("method", METHODS)
def test_sample_weights_undo_the_sampling(method):
    # Only the first action's non-clicks are thinned, which makes it look the better.
    log = clicks([0.1, 0.2], 6_000)
    thinned = (pl.col("action") == 0) & (pl.col("reward") == 0)
    log = log.filter(~thinned | (pl.col("episode") % 10 == 0)).with_columns(sample_weight=1.0 + 9 * thinned)
    assert table(mclog.improve(log, method=method)) == {1: approx(1)}


def sticky_users(seed, gain=0.0):
    rng, user = np.random.default_rng(seed), np.arange(3_000) // 30
    action = rng.integers(2, size=100)[user]
    reward = rng.normal(size=100)[user] + rng.normal(size=3_000) + gain * action
    return pl.DataFrame({"user": user, "state": 0, "action": action, "reward": reward}).with_row_index(
        "episode"
    )


def test_returning_users_are_no_more_evidence_than_they_are():
    logs = [sticky_users(seed) for seed in range(15)]
    assert changed(logs) <= 3 < 6 < changed(logs, unit="none")
    assert table(mclog.improve(sticky_users(0, gain=1), holdout=0)) == {1: approx(1)}
    assert sum(mclog.improve(log, method="greedy", holdout=0).changes.height for log in logs) <= 2


def test_one_episode_a_unit_changes_nothing():
    log = clicks([[0.1, 0.3], [0.3, 0.2]], 1_000)
    results = [mclog.improve(each, holdout=0) for each in (log, log.with_columns(user="episode"))]
    assert results[0].changes.height and results[0].changes.equals(results[1].changes)


def offered(listed):
    """In state 0 the best action, 2, is on offer only now and then. In state 1, action 3 is never taken."""
    rng = np.random.default_rng(0)
    state, short = np.arange(1_200) % 2, rng.random(1_200) < 0.5
    count = np.where(state, 4, 3 - short)
    action = rng.integers(np.minimum(count, 3))
    reward = np.array([[0, 1, 1.2], [1, 0, 0]])[state, action] + rng.normal(0, 0.1, 1_200)
    log = pl.DataFrame({"state": state, "action": action, "reward": reward, "available": count})
    log = log.with_columns(behavior_prob=1 / np.minimum(count, 3)).with_row_index("episode")
    return log.with_columns(available=pl.int_ranges("available")) if listed else log


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("listed", [True, False])
def test_a_policy_keeps_to_the_available_actions(method, listed):
    result = mclog.improve(offered(listed), available="available", method=method, epsilon=0.12)
    assert "offers_vary" in codes(result) and set(table(result, 0)) == {0, 1}
    kept = result.policy["keep_behavior"][0]
    assert kept == (method in ("auto", "gradual", "safe")) and (
        kept or table(result, 0) == approx({0: 0.06, 1: 0.94})
    )
    assert table(result, 1) == approx(
        {0: 0.91, 1: 0.03, 2: 0.03, 3: 0.03} if listed else {0: 0.92, 1: 0.04, 2: 0.04}
    )


def test_order_and_batches_change_nothing(request):
    log = offered(True).with_columns(
        pl.col("available").cast(pl.List(pl.String)), pl.col("action").cast(pl.String)
    )
    log = log.with_columns(user=pl.col("episode") // 6, sample_weight=1 + pl.col("episode") % 3)[:300]
    whole = mclog.improve(log, epsilon=0.1)
    request.getfixturevalue("tiny_batches")
    split = mclog.improve(log.sample(fraction=1, shuffle=True, seed=0), epsilon=0.1)
    assert whole.changes.height
    assert_frame_equal(split.policy, whole.policy)
    assert_frame_equal(split.changes, whole.changes)


def test_it_learns_on_the_first_reward_and_gates_on_all():
    log = clicks([0.1, 0.5], 2_000).with_columns(cost=1.0 * pl.col("action") + pl.col("episode") % 2)
    options = {"reward": ["reward", "cost"], "require_above": 0}
    result = mclog.improve(log, **options)
    assert (
        table(result) == {1: approx(1)}
        and list(result.holdout.rewards) == ["reward", "cost"]
        and result.passed
    )
    failed = mclog.improve(log, require_below="cost=0.1", **options)
    assert failed.passed is failed.to_dict()["passed"] is False
    with pytest.raises(mclog.UsageError, match="--holdout 0"):
        mclog.improve(log, holdout=0, **options)


def test_a_long_markov_log_passes_the_test_on_a_part_of_its_episodes(monkeypatch):
    log = mclog.simulate("blackjack", episodes=60_000, seed=1, policy="uniform").log
    skewed = mclog.improve(log, epsilon=0.5, holdout=0).policy
    log = mclog.simulate("blackjack", episodes=60_000, seed=2, policy=skewed, missing_states="uniform").log
    monkeypatch.setattr("mclog.control.cautious.KEPT_ROWS", log.height * 2 // 3)
    monkeypatch.setattr("mclog.control.cautious.ENOUGH_VISITS", 5)
    result = mclog.improve(log, holdout=0)
    assert (result.method, "not_markov" in codes(result)) == ("cautious", False)
