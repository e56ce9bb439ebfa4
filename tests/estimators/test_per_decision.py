"""Per-decision and doubly robust estimators against slow loops over exact fractions."""

from fractions import Fraction

import accuracy
import numpy as np
import polars as pl
import pytest
import textbook
from intervals import holds
from pytest import approx

import mclog

NAMES = ["per_decision", "weighted_per_decision", "doubly_robust", "weighted_doubly_robust"]
COLUMNS = {"q_column": "q", "v_column": "v"}


def total(log, gamma, normalised):
    """Σₜ γᵗ Σᵢ [wₜ (R − q) + wₜ₋₁ v], over episodes padded with steps of ratio 1 that earn nothing."""
    episodes, result = textbook.episodes_of(log), Fraction(0)
    padding = {"target_prob": 1, "behavior_prob": 1, "reward": 0, "q": 0, "v": 0}
    before = [Fraction(1)] * len(episodes)
    for t in range(max(map(len, episodes))):
        rows = [{k: Fraction((e[t] if t < len(e) else padding)[k]) for k in padding} for e in episodes]
        now = [w * row["target_prob"] / row["behavior_prob"] for w, row in zip(before, rows, strict=True)]
        for weights, terms in ((now, [r["reward"] - r["q"] for r in rows]), (before, [r["v"] for r in rows])):
            summed = sum(w * term for w, term in zip(weights, terms, strict=True))
            result += Fraction(gamma) ** t * summed / (sum(weights) if normalised else len(episodes))
        before = now
    return float(result)


def with_controls(log):
    """An arbitrary q, and its mean under the target."""
    log = log.with_columns(q=(pl.col("state") + 2 * pl.col("action")).sin())
    pairs = log.unique(["state", "action"], maintain_order=True)
    means = pairs.group_by("state").agg(v=(pl.col("target_prob") * pl.col("q")).sum())
    return log.join(means, on="state", maintain_order="left")


@pytest.mark.parametrize(("seed", "gamma"), [(0, 1.0), (1, 0.9), (2, 0.0)])
def test_each_estimator_is_its_formula(seed, gamma):
    log = with_controls(textbook.random_log(seed))
    found = mclog.estimate(log, estimator=NAMES, gamma=gamma, **COLUMNS).target.estimates
    logs = log.with_columns(q=0, v=0), log
    expected = [total(each, gamma, normalised) for each in logs for normalised in (False, True)]
    assert [found[name] for name in NAMES] == approx(expected, rel=1e-10)


def test_doubly_robust_with_no_model_is_per_decision():
    log = textbook.random_log(3).with_columns(q=0, v=0)
    found = mclog.estimate(log, estimator=NAMES, gamma=0.95, **COLUMNS).target.estimates
    assert found["doubly_robust"] == approx(found["per_decision"], rel=1e-12)
    assert found["weighted_doubly_robust"] == approx(found["weighted_per_decision"], rel=1e-12)


def test_the_logging_policy_as_target_gives_the_mean_return():
    result = mclog.estimate(
        textbook.random_log(4).with_columns(target_prob="behavior_prob"), estimator=NAMES[1]
    )
    assert result.target.value == approx(result.behavior.value)


def test_one_step_episodes_make_weighted_per_decision_the_weighted_estimate():
    found = mclog.estimate(textbook.random_log(5, longest=1), estimator=NAMES[1]).target.estimates
    assert found["weighted_per_decision"] == approx(found["weighted"])


def test_a_step_with_no_weight_gives_no_value():
    log = pl.DataFrame({"episode": [0, 0, 1, 1], "reward": [1, 2, 3, 4], "target_prob": [1, 0, 0, 1]})
    found = mclog.estimate(log.with_columns(behavior_prob=0.5), estimator=NAMES[:2]).target.estimates
    assert (found["per_decision"], found["weighted_per_decision"]) == (1, None)


def test_an_exact_q_leaves_no_error_although_states_never_repeat():
    rng = np.random.default_rng(0)
    state, action, left = rng.random(3000), rng.integers(2, size=3000), np.tile([2, 1, 0], 1000)
    log = pl.DataFrame(
        {
            "episode": np.arange(3000) // 3,
            "state": state,
            "action": action,
            "reward": action,
            "behavior_prob": 0.5,
            "target_prob": np.where(action, 0.7, 0.3),
            "q": action + 0.7 * left,
            "v": 0.7 * (left + 1),
        }
    )
    target = mclog.estimate(log, **COLUMNS).target
    assert (target.estimator, target.value) == ("doubly_robust", approx(2.1, abs=1e-12))
    assert target.estimates["per_decision"] != approx(2.1, abs=1e-3)


def test_a_v_that_is_not_the_mean_of_q_loses_the_headline():
    log = with_controls(textbook.random_log(6, episodes=400)).with_columns(pl.col("v") + 1)
    result = mclog.estimate(log, **COLUMNS)
    assert result.target.estimator == "per_decision_baseline"
    assert "inconsistent_model" in [note.code for note in result.notes]


@pytest.mark.parametrize("ratios", [(2.0, 1.999), (0.5, 0.4999)])
def test_weights_beyond_a_float_leave_the_normalised_estimates_exact(ratios):
    steps, rng = 1_100, np.random.default_rng(0)
    reward, q, v = rng.random((3, 2, steps))
    columns = {"reward": reward.ravel(), "q": q.ravel(), "v": v.ravel(), "behavior_prob": 0.5}
    log = pl.DataFrame(
        {"episode": np.repeat([0, 1], steps), "target_prob": np.repeat(ratios, steps) / 2} | columns
    )
    found = mclog.estimate(log, estimator=NAMES, **COLUMNS).target.estimates
    odds = (ratios[1] / ratios[0]) ** np.arange(steps + 1)
    shares = np.array([1 / (1 + odds), odds / (1 + odds)])
    now, before = shares[:, 1:], shares[:, :-1]
    assert found["weighted_per_decision"] == approx((now * reward).sum(), rel=1e-10)
    assert found["weighted_doubly_robust"] == approx((now * (reward - q) + before * v).sum(), rel=1e-10)
    assert (found["per_decision"] is None) == (ratios[0] > 1)


def test_cross_fitting_keeps_doubly_robust_unbiased_where_the_model_is_wrong():
    logs = accuracy.logs(accuracy.hidden_first_action(), 500, 40)
    targets = [mclog.estimate(log, estimator=["doubly_robust", "model"], tables=False).target for log in logs]
    values = np.array([target.value for target in targets])
    assert values.mean() == approx(-0.7616, abs=3 * values.std() / np.sqrt(len(values)))
    assert min(target.estimates["model"] for target in targets) > 0.5


def test_a_q_fitted_to_noise_does_not_see_its_own_episode():
    # Most pairs occur once. Fitted to its own episode, q would be the reward, and give the mean reward.
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=600)
    log = pl.DataFrame(
        {"state": np.arange(600) // 2, "action": action, "reward": action, "behavior_prob": 0.5}
    )
    target = {state: {0: 0.1, 1: 0.9} for state in range(300)}
    found = mclog.estimate(log, target=target, bandit=True, estimator=["doubly_robust", "model"]).target
    assert found.value == approx(0.9, abs=0.06)
    assert found.estimates["model"] < 0.75


@pytest.mark.parametrize("estimator", NAMES)
def test_intervals_hold_the_truth(estimator):
    table = accuracy.random_table(0.4, 0, states=5, actions=2)
    problem = accuracy.Problem(table, "uniform", accuracy.two_actions(0.6, 5))
    truth, usual = (mclog.solve(table, policy=policy).value for policy in (problem.target, "uniform"))
    logs = accuracy.logs(problem, 600, 30)
    targets = [mclog.estimate(log, estimator=estimator, tables=False).target for log in logs]
    assert all(target.width and target.estimator == estimator for target in targets)
    assert sum(holds(target, truth) for target in targets) >= 27
    assert sum(holds(target.difference, truth - usual) for target in targets) >= 27
