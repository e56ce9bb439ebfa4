"""`--estimator model` where states hardly repeat."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

import mclog
from mclog.estimators import fitted_model
from mclog.estimators.fitted_dynamics import ridge


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(fitted_model, "STEPS", 4000)


def walk(episodes=150, steps=12, right=0.5, decay=0.8):
    """x′ = decay · x ± 0.5 + noise, from about 0. Each step pays x."""
    random, parts = np.random.default_rng(0), []
    x = random.normal(0, 0.1, episodes)
    for step in range(steps):
        went = random.random(episodes) < right
        columns = {"episode": np.arange(episodes), "step": step, "x": x, "reward": x}
        acts = {"action": np.where(went, "right", "left"), "behavior_prob": np.where(went, right, 1 - right)}
        parts.append(pl.DataFrame(columns | acts))
        x = decay * x + went - 0.5 + random.normal(0, 0.1, episodes)
    return pl.concat(parts).sort("episode", "step")


def worth(right, gamma=1.0, steps=12):
    t = np.arange(steps)
    return gamma**t @ (5 * (right - 0.5) * (1 - 0.8**t))


def going(right):
    return lambda states: {"right": np.full(len(states), right), "left": 1 - right}


def estimate(log, state="x", **options):
    return mclog.estimate(log, state=state, estimator="model", **options)


def notes(result):
    return {note.code: note.message for note in result.notes}


def test_targets_far_from_the_log_are_valued_and_ranked_beside_the_default_intervals():
    log, shares = walk(), {"a": 0.9, "b": 0.7, "c": 0.1}
    given = {"target": {name: going(share) for name, share in shares.items()}, "state": "x", "gamma": 0.95}
    result, default = mclog.compare(log, estimator="model", **given), mclog.compare(log, **given)
    assert [(each.name, each.estimator) for each in result.targets] == [(name, "model") for name in shares]
    assert "model_fitted" in notes(result)
    for target in result.targets:
        assert target.value == pytest.approx(worth(shares[target.name], 0.95), abs=1)
        (other,) = (each for each in default.targets if each.name == target.name)
        assert (target.ci_low, target.ci_high) == pytest.approx((other.ci_low, other.ci_high))


def test_neither_the_order_of_rows_nor_other_targets_change_a_value(request):
    log = walk(40, 4)
    alone = estimate(log, target=going(0.9)).target.estimates["model"]
    targets = {"other": "always:left", "same": going(0.9)}
    request.getfixturevalue("tiny_batches")
    shuffled = log.sample(fraction=1, shuffle=True, seed=1)
    best = mclog.compare(shuffled, state="x", target=targets, estimator="model").targets[0]
    assert (best.estimator, best.value) == ("model", pytest.approx(alone))


def test_a_column_is_imitated_unless_the_state_does_not_tell_what_it_does():
    log = walk()
    plain = log.with_columns(target_prob=pl.when(action="right").then(0.9).otherwise(0.1))
    assert estimate(plain).target.value == pytest.approx(worth(0.9), abs=1.5)
    whims = np.random.default_rng(1).choice(["left", "right"], log.height)
    result = estimate(log.with_columns(whim=whims), target_action="whim")
    assert result.target.estimator != "model"
    assert "cannot be asked" in notes(result)["no_model"]


def test_a_state_that_hides_what_matters_fails_the_test_on_a_mixture():
    """The first action is paid for two steps later, and the state is noise."""
    log = walk(1500, 3).with_columns(
        x=np.random.default_rng(1).normal(size=4500),
        reward=(pl.col("action").shift(2).over("episode") == "right").fill_null(False).cast(float),
    )
    result = estimate(log, target="always:right")
    assert "mixed with 48%" in notes(result)["model_failed"]
    assert result.target.estimator != "model"
    assert result.target.value == pytest.approx(1, abs=0.1)
    assert result.target.estimates["model"] == pytest.approx(0.5, abs=0.15)


def test_an_action_that_was_never_logged_has_no_value():
    result = estimate(walk(40, 4), target=lambda states: {"right": np.full(len(states), 0.6), "up": 0.4})
    assert result.target.estimates["model"] is None
    assert "no action that was ever logged" in notes(result)["no_model"]


def test_ends_follow_the_state():
    """An episode ends once x passes 0.6, and pays 1 a step."""
    log = walk(300, 60, right=0.7).with_columns(reward=1.0, terminated=pl.col("x") > 0.6)
    log = log.filter(pl.col("terminated").cum_sum().shift(1, fill_value=0).over("episode") == 0)
    result = mclog.compare(log, state="x", target=["always:right", going(0.35)], estimator="model")
    slow = walk(2000, 300, right=0.35).group_by("episode").agg((pl.col("x") > 0.6).arg_max() + 1)["x"].mean()
    assert [each.value for each in result.targets] == pytest.approx([slow, 3.1], rel=0.25)


def test_an_endless_target_is_cut_off_with_a_note(monkeypatch):
    monkeypatch.setattr(fitted_model, "OUTLAST", 2)
    log = walk(300, 60, right=0.7).with_columns(reward=1.0, terminated=pl.col("x") > 0.6)
    log = log.filter(pl.col("terminated").cum_sum().shift(1, fill_value=0).over("episode") == 0)
    result = estimate(log, target=lambda states: np.where(states["x"] < -0.4, "right", "left"))
    assert result.target.value == pytest.approx(2 * (log["step"].max() + 1), rel=0.1)
    assert "model_outlasts" in notes(result)


def test_a_target_that_leaves_the_logged_states_has_no_value_and_the_others_keep_theirs():
    log = walk(60, 20, right=0.65, decay=1)
    result = mclog.compare(log, state="x", target=[going(0.7), "always:left"], estimator="model")
    assert [(each.estimator, each.value is None) for each in result.targets] == [
        ("model", False),
        ("model", True),
    ]
    assert "always:left" in notes(result)["no_model"]


def test_episodes_that_pile_up_show_a_time_limit():
    log = walk(60, 8).with_columns(reward=1.0, over=pl.col("x") > 0.6)
    log = log.filter(pl.col("over").cum_sum().shift(1, fill_value=0).over("episode") == 0)
    result = estimate(log, target="always:left")
    assert result.target.value == pytest.approx(8, abs=0.3)
    assert "time_limit" in notes(result)


def test_sample_weights_undo_a_sampling_by_outcome():
    log = walk(1500, 4).with_columns(good=pl.col("reward").sum().over("episode") > 0)
    kept = log.filter(pl.col("good") | (pl.col("episode") % 4 == 0)).with_columns(
        sample_weight=pl.when("good").then(1.0).otherwise(4.0), unit=pl.col("episode") // 3
    )
    target = estimate(kept, target=going(0.2)).target
    assert (target.estimator, target.value) == ("model", pytest.approx(worth(0.2, steps=4), abs=0.2))


def test_a_target_sees_simulated_states_in_the_logs_own_types():
    log = walk(60, 4).with_columns(
        plan=pl.when(pl.col("episode") % 3 > 0).then(pl.format("p{}", pl.col("episode") % 3)),
        count=pl.col("step").cast(pl.Int16),
        price=0.1 * (pl.col("episode") % 7),
        high=pl.col("x") > 0,
        day=pl.lit(date(2024, 1, 1)) + pl.duration(days="step"),
        gappy=pl.when(pl.col("episode") % 2 == 0).then("x"),
        vector=pl.concat_arr("x", -pl.col("x")).cast(pl.Array(pl.Float32, 2)),
    )
    seen = []

    def target(states):
        seen.append(states)
        return going(0.8)(states)

    result = estimate(log, ["x", "plan", "count", "price", "high", "day", "gappy", "vector"], target=target)
    assert result.target.value == pytest.approx(worth(0.8, steps=4), abs=0.4)
    last = seen[-1]
    assert last.schema == seen[0].schema
    assert not last["x"].is_in(log["x"].implode()).all()
    assert set(last["price"]) == set(log["price"])
    assert set(last["plan"]) == {"p1", "p2", None}
    assert (set(last["count"]), set(last["day"])) == ({3}, {date(2024, 1, 4)})
    assert 0.2 < last["gappy"].is_null().mean() < 0.8


def test_one_step_takes_the_mean_of_the_regressor():
    log = walk(400, 1).with_columns(reward=pl.col("x") + (pl.col("action") == "right"))
    exact = estimate(log, target=going(0.9), regressor=LinearRegression()).target
    assert (exact.estimator, exact.value) == ("model", pytest.approx(0.9 + log["x"].mean()))
    assert "model_failed" in notes(estimate(log, target=going(0.9), regressor=DummyRegressor()))
    assert "cannot be asked" in notes(estimate(log.with_columns(target_prob=0.5)))["no_model"]


def test_too_many_actions_are_refused():
    log = walk(60, 2).with_columns(action=pl.int_range(120), behavior_prob=1 / 120)
    assert "at most 100 actions" in notes(estimate(log, target="uniform"))["no_model"]


def test_ridge_fits_a_signal_and_ignores_noise():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(600, 20))
    signal, noise = ridge(inputs, np.column_stack([inputs[:, 0], random.normal(size=600)]), np.ones(600)).T
    assert signal == pytest.approx(np.eye(20)[0], abs=0.03)
    assert abs(noise).max() < 0.03
