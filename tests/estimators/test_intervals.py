"""The default interval keeps its promise, and is no wider than it must be."""

import intervals as problems
import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy import stats

import mclog
from mclog.stats.intervals import student_quantile


def bandit(rewards, **options):
    return mclog.estimate(pl.DataFrame({"reward": rewards}), bandit=True, **options)


@pytest.mark.parametrize("name", problems.PROBLEMS)
def test_the_interval_holds_the_truth(name):
    shares = problems.trial(problems.PROBLEMS[name], episodes=1000, runs=200)
    assert min(shares["target"], shares["difference"]) >= 0.93
    assert shares["false verdict"] <= 0.05
    assert shares["closed"] == 1 or name.startswith(("surviving", "rare clicks"))


@pytest.mark.parametrize("name", problems.NEAR)
def test_it_is_about_as_narrow_as_cressie_read(name):
    assert problems.relative_width(problems.NEAR[name], episodes=500, runs=61) <= 1.15


def test_rare_clicks_are_covered_exactly():
    clicks = np.arange(1, 15)
    held = [problems.holds(bandit(np.arange(1000) < count).behavior, 0.003) for count in clicks]
    assert stats.binom.pmf(clicks, 1000, 0.003) @ held / stats.binom.sf(0, 1000, 0.003) >= 0.95


def test_with_no_weights_it_approaches_the_usual_interval():
    rewards = np.random.default_rng(0).normal(size=10_000)
    value = bandit(rewards, level=0.9).behavior
    assert (value.ci_low, value.ci_high) == approx(
        stats.ttest_1samp(rewards, 0).confidence_interval(0.9), abs=2e-4
    )


@pytest.mark.parametrize("rewards", [[1.0], [1.0] * 50])
def test_what_cannot_be_known_is_null_unless_a_range_is_given(rewards):
    assert bandit(rewards).behavior.width is None
    bounded = bandit(rewards, return_range=(0, 1)).behavior
    assert (bounded.ci_low, bounded.ci_high) == approx((0.025 ** (1 / len(rewards)), 1), abs=0.03)


def test_an_unbounded_sum_leaves_that_end_open():
    log = problems.surviving(0.5, 0.8).play(np.random.default_rng(0), 1000)
    result = mclog.estimate(log)
    assert result.target.ci_low is not None and result.target.ci_high is None
    assert any("--return-range LOW HIGH" in note.message for note in result.notes)
    assert mclog.estimate(log, gamma=0.99).target.ci_high <= 100


@pytest.mark.parametrize("visit", ["first", "every"])
def test_a_state_s_interval_counts_episodes_and_not_visits(visit):
    rng, held = np.random.default_rng(0), []
    for _ in range(200):
        reward = np.zeros((60, 10))
        reward[:, -1] = rng.normal(size=60)
        log = pl.DataFrame({"episode": np.repeat(np.arange(60), 10), "state": 0, "reward": reward.ravel()})
        row = mclog.estimate(log, visit=visit).states.row(0, named=True)
        held.append(row["ci_low"] <= 0 <= row["ci_high"])
    assert 0.92 <= np.mean(held) <= 0.99


@pytest.mark.parametrize("level", [0.5, 0.95, 0.999])
def test_student_quantiles(level):
    freedom = np.array([1, 1.5, 2, 5, 11, 33, 1000, 1e9])
    assert student_quantile(level, freedom) == approx(stats.t.ppf((1 + level) / 2, freedom), rel=1e-9)
