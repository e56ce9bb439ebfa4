"""Returning users, sampled rows, daily looks, and the size of log that a difference needs."""

import intervals
import known_values as known
import numpy as np
import polars as pl
import pytest
import textbook
from pytest import approx

import mclog
from mclog.stats.intervals import normal_quantile, sequential_level

LOG = textbook.random_log(7, episodes=150, longest=3)
WEIGHING = ["auto", "weighted", "ordinary", "per_decision", "weighted_per_decision"]


def codes(result):
    return {note.code for note in result.notes}


@pytest.mark.parametrize("sticky", [False, True])
def test_intervals_go_by_user(sticky):
    shares = intervals.trial(known.returning(known.equal_visits, sticky=sticky), 40, runs=40, rival=True)
    assert min(shares["target"], shares["behavior"], shares["difference"]) >= 0.9
    assert shares["width"] < 1.4


@pytest.mark.parametrize(
    "options",
    [{"estimator": "per_decision"}, {"interval": "bootstrap"}, {"interval": "bootstrap", "gamma": 0.9}],
)
def test_copies_of_a_users_episode_add_no_evidence(options):
    log = known.adding(3, 0.5, 0.6, 1.0).play(np.random.default_rng(1), 200).with_columns(user="episode")
    copies = pl.concat(log.with_columns(pl.col("episode") + 200 * copy) for copy in range(9))
    once, often = (mclog.estimate(each, **options).target for each in (log, copies))
    assert (often.width, often.difference.width) == approx((once.width, once.difference.width), rel=0.15)


def test_segments_go_by_user_and_tables_claim_no_interval():
    log = known.returning(known.equal_visits, sticky=True).play(np.random.default_rng(0), 60)
    log = log.with_columns(state=pl.col("user") % 2)
    result, part = mclog.estimate(log, by="state"), mclog.estimate(log.filter(state=0))
    row = result.segments.row(0, named=True)
    assert row["ci_high"] - row["ci_low"] == approx(part.target.width, rel=0.2)
    assert result.states["ci_low"].null_count() == 2 and "unit_tables" in codes(result)


@pytest.mark.parametrize("episodes", [150, 30_000])
def test_one_episode_a_unit_changes_nothing(episodes):
    log = known.many_actions(3, 3).play(np.random.default_rng(0), episodes)
    plain, by_user = (mclog.estimate(each, bandit=True) for each in (log, log.with_row_index("user")))
    assert (by_user.target, by_user.behavior, by_user.notes) == (plain.target, plain.behavior, plain.notes)
    assert by_user.actions.equals(plain.actions)


def test_a_handful_of_units_is_noted():
    log = pl.DataFrame({"user": np.arange(90) % 3, "reward": np.arange(90) % 3 * 1.0})
    result = mclog.estimate(log, bandit=True)
    assert (result.behavior.ci_low, result.behavior.ci_high) == approx((1 - 2.484, 1 + 2.484), abs=0.01)
    assert "--unit none" in str(result) and mclog.estimate(log, bandit=True, unit="none").behavior.width < 0.4


@pytest.mark.parametrize("visit", ["first", "every"])
def test_a_weight_of_two_is_the_episode_written_twice(visit):
    weighed = LOG.with_columns(sample_weight=1 + (pl.col("episode") < 50))
    twice = pl.concat([LOG, LOG.filter(pl.col("episode") < 50).with_columns(pl.col("episode") + 150)])
    options = {
        "estimator": WEIGHING,
        "quantiles": 0.3,
        "cvar": 0.2,
        "by": "state",
        "gamma": 0.9,
        "visit": visit,
    }
    found, expected = (mclog.estimate(log, **options) for log in (weighed, twice))
    for name in ("estimates", "quantiles", "cvar", "mean_weight"):
        assert getattr(found.target, name) == approx(getattr(expected.target, name))
    assert (found.behavior.value, found.behavior.cvar) == (
        approx(expected.behavior.value),
        approx(expected.behavior.cvar),
    )
    for table, columns in (
        ("actions", ["value", "mean_return", "ordinary"]),
        ("segments", ["value", "difference"]),
    ):
        assert getattr(found, table)[columns].to_numpy() == approx(
            getattr(expected, table)[columns].to_numpy()
        )


def test_the_scale_of_sample_weights_does_not_matter():
    plain, weighed = (mclog.estimate(log) for log in (LOG, LOG.with_columns(sample_weight=20)))
    assert vars(weighed.target.difference) == approx(vars(plain.target.difference))
    assert weighed.actions.to_numpy() == approx(plain.actions.to_numpy(), nan_ok=True)


@pytest.mark.parametrize("name", ["non-clicks kept at 5%", "non-buyers kept at 1%"])
def test_sampled_rows_lose_little_sharpness(name):
    shares = intervals.trial(*intervals.PRODUCTION[name], runs=5, rival=True)
    assert 0.9 < shares["width"] < 1.4 and shares["target"] >= 0.8


@pytest.mark.parametrize("estimator", WEIGHING)
def test_the_bootstrap_uses_sample_weights(estimator):
    log = known.sampled(known.prize(1, 0.5, 0.8, 0.05, 0.05), 0.1).play(np.random.default_rng(0), 3_000)
    result = mclog.estimate(log, estimator=estimator, interval="bootstrap")
    assert 0.03 < result.target.ci_low < result.target.ci_high < 0.08 > result.behavior.ci_high


@pytest.mark.parametrize("column", ["user", "sample_weight"])
def test_the_bound_refuses_what_it_cannot_guarantee(column):
    log = LOG.with_columns((1 + pl.col("episode") % 9).alias(column))
    with pytest.raises(mclog.MclogError, match=column):
        mclog.estimate(log, interval="bound", return_range=(-20, 20))


def test_the_sequential_boundary_holds_at_every_look():
    sizes = np.unique(np.geomspace(10, 1e7, 300).astype(int))
    steps = np.random.default_rng(0).normal(size=(2_000, len(sizes))) * np.sqrt(np.diff(sizes, prepend=0))
    boundary = np.array([normal_quantile(sequential_level(0.95, size)) for size in sizes])
    assert 0.01 < (np.abs(steps.cumsum(axis=1)) > boundary * np.sqrt(sizes)).any(axis=1).mean() <= 0.05
    assert boundary[sizes >= 100].max() < 1.9 * 1.96


def test_sequential_intervals_are_less_than_twice_as_wide():
    log = known.many_actions(2, 3).play(np.random.default_rng(1), 20_000)
    once, daily = (mclog.estimate(log, bandit=True, interval=kind) for kind in ("default", "sequential"))
    for ratio in (
        daily.target.difference.width / once.target.difference.width,
        daily.behavior.width / once.behavior.width,
        (daily.states["ci_high"] - daily.states["ci_low"])[0]
        / (once.states["ci_high"] - once.states["ci_low"])[0],
    ):
        assert 1.6 < ratio < 2


def test_episodes_needed_is_the_textbook_sample_size():
    log = known.prize(1, 0.5, 1, 0.1, 0.1).play(np.random.default_rng(0), 20_000)
    result = mclog.estimate(log, detect=0.002)
    needed = 2.8016**2 * 0.1 * 0.9 / 0.002**2  # the difference from the logging policy is half the arms'
    assert result.target.episodes_needed == approx(needed, rel=0.06)
    assert result.target.detectable == approx(0.002 * (needed / 20_000) ** 0.5, rel=0.05)
    assert "could have shown a difference of 0.006" in " ".join(str(result).split())
    assert mclog.estimate(log, detect="2%").target.episodes_needed == approx(needed, rel=0.1)
    assert mclog.estimate(log, detect=0.002, interval="sequential").target.episodes_needed > 2 * needed


def test_no_size_of_log_shows_what_unlogged_actions_hide():
    log = known.unlogged(0.1).play(np.random.default_rng(0), 2_000)
    assert mclog.estimate(log, bandit=True, detect=0.01).target.episodes_needed is None


def test_a_heavy_user_cannot_hide_its_own_error():
    log = pl.DataFrame({"user": np.maximum(np.arange(400) - 199, 0), "reward": 1.0 * (np.arange(400) < 200)})
    # Without that user the value is 0, whereas its residual alone would give an error of a quarter.
    half_width = 0.5 - mclog.estimate(log, bandit=True, level=0.5).behavior.ci_low
    assert half_width > 0.45
