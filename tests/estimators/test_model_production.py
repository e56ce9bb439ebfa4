"""The counted model and the doubly robust estimators, with sample weights and with units."""

import accuracy
import numpy as np
import polars as pl
import pytest
from intervals import holds
from model_production import TARGET, Clicks
from pytest import approx

import mclog

NAMES = ["model", "doubly_robust", "weighted_doubly_robust"]


def played(max_steps=None):
    table, target = accuracy.random_table(0.25, 0, states=6, actions=2), accuracy.two_actions(0.7, 6)
    return mclog.simulate(table, episodes=200, target=target, max_steps=max_steps, seed=0).log


def figures(target):
    return [target.ci_low, target.ci_high, target.difference.width, *map(target.estimates.get, NAMES)]


@pytest.mark.parametrize("max_steps", [None, 4])
def test_a_weight_of_two_is_the_episode_written_twice(max_steps):
    # As one unit, the two copies fall in one fold.
    log, doubled = played(max_steps).with_columns(unit="episode"), pl.col("reward").sum().over("episode") > 0
    twice = pl.concat([log, log.filter(doubled).with_columns(pl.col("episode") + 200)])
    weighed, written = (
        mclog.estimate(each, estimator=NAMES) for each in (log.with_columns(sample_weight=1 + doubled), twice)
    )
    assert weighed.target.estimator == "model"
    assert weighed.target.estimates == approx(written.target.estimates)
    assert weighed.actions["value"].to_list() == approx(written.actions["value"].to_list())


@pytest.mark.parametrize("max_steps", [None, 4])
@pytest.mark.parametrize("weight", [0.1, 30.0])
def test_equal_weights_add_no_evidence(weight, max_steps):
    log = played(max_steps)
    plain, found = (
        mclog.estimate(each, estimator=NAMES) for each in (log, log.with_columns(sample_weight=weight))
    )
    assert figures(found.target) == approx(figures(plain.target))
    assert found.states["ci_low"].to_list() == approx(plain.states["ci_low"].to_list())


def test_one_episode_a_unit_changes_nothing():
    log = played()
    plain, found = (
        mclog.estimate(each, estimator="model") for each in (log, log.with_columns(unit="episode"))
    )
    assert (found.target, found.states.rows()) == (plain.target, plain.states.rows())


def test_tables_by_unit_have_no_interval():
    result = mclog.estimate(played().with_columns(unit=pl.col("episode") // 4), estimator="model")
    assert result.target.estimator == "model"
    assert result.states["ci_low"].is_null().all()


@pytest.mark.parametrize("estimator", ["model", "weighted_doubly_robust"])
@pytest.mark.parametrize(
    "clicks",
    [Clicks(4_000, users=30, sticky=True), Clicks(10_000, steps=3, kept=0.05, rate=0.01)],
    ids=["users", "sampled"],
)
def test_intervals_hold_and_are_no_wider_than_need_be(clicks, estimator):
    value, gain = clicks.truth()
    found = [
        mclog.estimate(clicks.log(s), target=TARGET, estimator=estimator, tables=False).target
        for s in range(15)
    ]
    assert {target.estimator for target in found} == {estimator}
    assert sum(holds(target, value) + holds(target.difference, gain) for target in found) >= 26
    assert np.median([target.width for target in found]) < 7 * np.std([target.value for target in found])


def test_users_who_keep_one_action_do_not_refute_a_true_v():
    log = Clicks(4_000, users=25, sticky=True).log(0).with_columns(q=1.0, v=1.0)
    options = {"target": TARGET, "q_column": "q", "v_column": "v", "tables": False}
    assert mclog.estimate(log, **options).target.estimator == "doubly_robust"
    assert "inconsistent_model" in [note.code for note in mclog.estimate(log, unit="none", **options).notes]


def test_users_who_stay_with_one_logger_do_not_fail_the_markov_test():
    # The first half of the users are logged by one policy and click more. That is chance, among six users.
    rng, user = np.random.default_rng(0), np.arange(6_000) % 6
    chance = np.where(user < 3, 0.7, 0.3)
    action = rng.random(len(user)) < chance
    columns = {"user_id": user, "state": 0, "action": 1 * action, "reward": rng.normal(user < 3)}
    log = pl.DataFrame(columns | {"behavior_prob": np.where(action, chance, 1 - chance)})
    by_unit, by_episode = (
        {
            note.code
            for note in mclog.estimate(log, bandit=True, target={0: 1}, estimator="model", unit=unit).notes
        }
        for unit in ("user_id", "none")
    )
    assert ("model_untested" in by_unit, "not_markov" in by_unit, "not_markov" in by_episode) == (
        True,
        False,
        True,
    )
