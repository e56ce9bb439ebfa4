"""Estimates on logs whose states never repeat, against true values."""

import sys

import numpy as np
import polars as pl
import pytest
from pytest import approx
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline

import mclog

LINEAR = {"regressor": LinearRegression(), "classifier": LogisticRegression()}


def shop(rows=2000, lean=0.0):
    """Action b earns 1 more than a. With a `lean`, the logger gives it to those who spend more anyway."""
    rng = np.random.default_rng(0)
    x, city = rng.normal(size=rows), rng.choice(["Oslo", "Lima", None], rows)
    chance = 1 / (1 + np.exp(-lean * x))
    b = rng.random(rows) < chance
    columns = {
        "x": x,
        "city": city.tolist(),
        "age": np.where(rng.random(rows) < 0.2, np.nan, rng.random(rows)),
        "action": np.where(b, "b", "a"),
        "reward": 2 * x + 3 * (city == "Oslo") + b + rng.normal(0, 0.3, rows),
        "behavior_prob": np.where(b, chance, 1 - chance),
        "always_b": 1.0 * b,
    }
    return pl.DataFrame(columns).with_columns(wanted=pl.lit("b"))


def scored(log, **options):
    return mclog.estimate(log, **{"bandit": True, "state": "x,city,age", "level": 0.999, **options})


def holds(estimate, truth):
    return estimate.ci_low < truth < estimate.ci_high


def said(result, code):
    return next(note.message for note in result.notes if note.code == code)


@pytest.mark.parametrize(
    "options",
    [
        {"target": "always:b"},
        {"target": "always_b"},
        {"target_action": "wanted", **LINEAR},
        {"target": lambda states: ["b"] * len(states), "regressor": make_pipeline(LinearRegression())},
    ],
)
def test_a_fitted_reward_narrows_the_interval_for_every_kind_of_target(options):
    plain = scored(shop(), **options).target
    robust = scored(shop(), estimator="doubly_robust", **options).target
    assert robust.estimator == "doubly_robust"
    assert holds(robust, 2) and holds(robust.difference, 0.5)
    assert robust.difference.width < 0.35 * plain.difference.width


def test_episodes_with_units_and_sample_weights_in_any_order_and_on_a_cluster():
    from distributed import Client

    log = shop().with_columns(episode=pl.row_index() // 2, step=pl.row_index() % 2)
    log = log.with_columns(user=pl.col("episode") // 4, sample_weight=1 + pl.col("episode") % 3)
    options = {"bandit": False, "target": "always:b", "estimate_behavior": True, **LINEAR}
    whole = scored(log, **options).target
    assert holds(whole, 4) and holds(whole.difference, 1)
    local = {"processes": True, "host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=1, threads_per_worker=1, **local) as client:
        other = scored(log.sample(fraction=1, shuffle=True, seed=1), scheduler=client, **options).target
    assert (other.value, other.ci_low) == approx((whole.value, whole.ci_low))


@pytest.mark.parametrize("options", [{}, {"state": "x", "bins": "x=3", **LINEAR}])
def test_fitted_probabilities_undo_a_logger_that_reads_the_numbers(options):
    log = shop(lean=1.0).drop("behavior_prob")
    result = scored(log, target="always:b", estimate_behavior=True, by="wanted", level=0.95, **options)
    assert result.segments["difference_ci_low"].to_list() == [None]
    assert result.target.estimator == "doubly_robust"
    assert holds(result.target.difference, 0.5) and result.target.verdict == "better"
    assert "Calibration" in said(result, "estimated_behavior")


@pytest.mark.parametrize("estimator", ["doubly_robust,auto", "auto,doubly_robust"])
def test_the_default_for_fitted_probabilities_does_not_displace_ones_own_q(estimator):
    log = shop(500, lean=1.0).drop("behavior_prob").with_columns(q=0.0, v=0.0)
    options = {"target": "always:b", "estimate_behavior": True, "q_column": "q", "v_column": "v", **LINEAR}
    estimates = scored(log, estimator=estimator, **options).target.estimates
    assert estimates["doubly_robust"] == approx(estimates["ordinary"])


def test_a_logger_that_never_explores_gives_no_verdict():
    log = shop(lean=100.0).drop("behavior_prob").with_columns(reward=pl.col("x") ** 2)
    result = scored(log, target="always:b", estimate_behavior=True)
    assert result.target.verdict not in ("better", "worse")
    assert float(said(result, "estimated_behavior").split("Overlap: in ")[1].split("%")[0]) > 90


def test_fitted_probabilities_know_no_more_than_their_draw(monkeypatch):
    options = {"target": "always:b", "estimate_behavior": True, **LINEAR}
    monkeypatch.setattr("mclog.features.training.MOST_ROWS", 1000)
    small, large = (scored(shop(rows, lean=0.5), **options).target.difference for rows in (1000, 9000))
    assert large.width == approx(small.width, rel=0.25)


def test_clipped_weight_counts_as_unseen():
    """A tenth of the rows hold all the reward, and their ratios of 10 are cut to 5."""
    rows = np.arange(20_000)
    rich, taken = rows % 10 == 0, rows // 10 % 10 == 0
    chances = {
        "behavior_prob": np.where(rich, np.where(taken, 0.1, 0.9), 1),
        "target_prob": 1.0 * (~rich | taken),
    }
    log = pl.DataFrame({"reward": 1.0 * (rich & taken), **chances})
    result = mclog.estimate(log, bandit=True, clip=5)
    assert result.target.estimates["ordinary"] == approx(0.05)
    assert holds(result.target, 0.1) and "5.0%" in said(result, "clipped")
    assert mclog.estimate(log, bandit=True, clip=11).target == mclog.estimate(log, bandit=True).target


@pytest.mark.parametrize("dimensions", [1, 2])
def test_a_continuous_target_has_the_value_of_its_smoothed_policy(dimensions):
    rng = np.random.default_rng(0)
    actions, wanted = rng.uniform(0, 4, (20_000, dimensions)), rng.uniform(1, 3, (20_000, dimensions))
    columns = {
        "action": actions.squeeze(),
        "price": wanted.squeeze(),
        "reward": ((actions - wanted) ** 2).sum(1),
    }
    log = pl.DataFrame(columns).with_columns(behavior_prob=0.25**dimensions)
    options = {"bandit": True, "density": True, "target_action": "price"}
    target = mclog.estimate(log, bandwidth=1, **options).target
    # The kernel's variance is h² / 5.
    assert holds(target, dimensions / 5) and target.mean_weight == approx(1, abs=0.05)
    assert f"±{[0.31, 0.43][dimensions - 1]} " in said(mclog.estimate(log, **options), "smoothed_target")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip": 0.5}, "--clip must be in"),
        ({"density": True, "target": "always_b", "estimate_behavior": True}, "needs discrete actions"),
        ({"bandwidth": 1}, "needs --density"),
        ({"density": True, "target_action": "wanted"}, "action must hold numbers"),
        (
            {"target": "always:b", "estimator": "doubly_robust", "regressor": LinearRegression},
            "regressor= takes",
        ),
        ({"target": "always_b", "action": "x", "estimate_behavior": True}, "at most 200 actions"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(mclog.MclogError, match=message):
        scored(shop(300), **options)


def test_without_the_extra(monkeypatch):
    for module in ("lightgbm", "sklearn"):
        monkeypatch.setitem(sys.modules, module, None)
    result = scored(shop(300), target="always:b", estimator="doubly_robust")
    assert result.target.estimator == "weighted" and ".[learn]" in said(result, "no_model")
    with pytest.raises(mclog.MclogError, match=r"\.\[learn\]"):
        scored(shop(300), target="always:b", estimate_behavior=True)
    repeating = shop(300).drop_nulls()
    result = scored(repeating, state="city", target="always:b", estimate_behavior=True, estimator="all")
    assert result.target.estimates["doubly_robust"] is not None


def test_a_function_takes_missing_values_in_states_that_repeat():
    result = scored(shop(300), state="city", target=lambda states: ["b"] * len(states))
    assert holds(result.target.difference, 0.5)


def test_later_passes_reuse_fitted_probabilities_up_to_a_limit(monkeypatch, tiny_batches):
    predicted = []

    class Counting(LogisticRegression):
        def predict_proba(self, inputs):
            predicted.append(len(inputs))
            return super().predict_proba(inputs)

    options = {"target": "always:b", "estimate_behavior": True, **LINEAR, "classifier": Counting()}
    remembered = scored(shop(120, lean=0.5), **options).target
    assert sum(predicted) == 2 * 120  # for the calibration, and in the first pass
    predicted.clear()
    monkeypatch.setattr("mclog.policies.behavior.REMEMBERED_ROWS", 0)
    assert scored(shop(120, lean=0.5), **options).target == remembered
    assert sum(predicted) == 3 * 120
