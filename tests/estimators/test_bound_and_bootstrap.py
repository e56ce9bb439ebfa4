"""The two other kinds of interval."""

import intervals
import numpy as np
import polars as pl
import pytest
import textbook
from intervals import holds
from pytest import approx
from scipy.stats import binom

import mclog
from mclog.stats.betting import histogram, lower_bound


def targets(problem, episodes, runs, **options):
    rng = np.random.default_rng(0)
    return [mclog.estimate(problem.play(rng, episodes), **options).target for _ in range(runs)]


@pytest.mark.parametrize(
    ("name", "high", "episodes"),
    [("adding", 20, 200), ("near: bandit", 1, 3), ("near: bandit", 1, 300), ("rare clicks", 1, 300)],
)
def test_the_bound_holds_at_any_size(name, high, episodes):
    problem = intervals.PROBLEMS[name]
    found = targets(problem, episodes, 25, interval="bound", return_range=(0, high))
    assert all(target.ci_low >= 0 and target.ci_high <= high for target in found)
    assert sum(holds(target, problem.target) for target in found) >= 24
    assert sum(holds(target.difference, problem.target - problem.behavior) for target in found) >= 24


def test_the_bound_is_not_much_wider_than_the_default_on_an_easy_log():
    problem, options = intervals.PROBLEMS["near: bandit"], {"return_range": (0, 1)}
    bound, default = (
        targets(problem, 5_000, 1, interval=kind, **options)[0] for kind in ("bound", "default")
    )
    assert default.width < bound.width < 2.2 * default.width


@pytest.mark.parametrize(("size", "chance"), [(5, 0.5), (40, 0.02), (200, 0.3)])
def test_a_bet_exceeds_the_mean_no_more_often_than_its_risk(size, chance):
    wins = np.arange(size + 1)
    bounds = np.array([lower_bound(histogram((wins[1:] <= k) / chance), 0.05) for k in wins])
    assert binom.pmf(wins, size, chance)[bounds > 1].sum() <= 0.05
    assert bounds[-1] > 0.4 / chance


@pytest.mark.parametrize("estimator", ["weighted", "ordinary", "per_decision", "weighted_per_decision"])
def test_the_bootstrap_resamples_whole_episodes_and_renormalises(estimator):
    log = textbook.random_log(0, episodes=300, longest=3)
    ratios, rewards = np.ones((300, 3)), np.zeros((300, 3))
    places = log["episode"].to_numpy(), log["step"].to_numpy()
    ratios[places], rewards[places] = log["target_prob"] / log["behavior_prob"], log["reward"]
    weights = ratios.cumprod(axis=1)
    weights = weights if "per_decision" in estimator else weights[:, -1:]
    draws = np.random.default_rng(0).multinomial(300, np.full(300, 1 / 300), 20_000)
    values = (draws @ (weights * rewards) / (draws @ weights if "weighted" in estimator else 300)).sum(axis=1)
    target = mclog.estimate(log, estimator=estimator, interval="bootstrap").target
    assert [target.ci_low, target.ci_high] == approx(
        np.quantile(values, [0.025, 0.975]), abs=0.3 * values.std()
    )


def test_doubly_robust_with_no_model_has_the_bootstrap_of_per_decision():
    log = textbook.random_log(1).with_columns(q=0, v=0)
    plain = mclog.estimate(log, estimator="per_decision", interval="bootstrap").target
    robust = mclog.estimate(log, q_column="q", v_column="v", interval="bootstrap").target
    assert (robust.ci_low, robust.ci_high) == approx((plain.ci_low, plain.ci_high))


def test_the_seed_decides_the_bootstrap():
    log = textbook.random_log(1)
    first, again, other = (mclog.estimate(log, interval="bootstrap", seed=seed).target for seed in (1, 1, 2))
    assert first == again
    assert first.value == other.value and first.ci_low != other.ci_low


def test_a_resample_that_lacks_an_enormous_weight_still_has_a_value():
    # Each episode outweighs the next by 2^1100, so a resample's value is the return of its heaviest.
    chances = np.repeat([0.5, 0.25, 0.125], 1_100)
    log = pl.DataFrame({"episode": np.arange(3_300) // 1_100, "behavior_prob": 0.5, "target_prob": chances})
    target = mclog.estimate(log.with_columns(reward="episode"), interval="bootstrap", level=0.99).target
    assert (target.value, target.ci_low, target.ci_high) == approx((0, 0, 2_200))


def test_the_bootstrap_misses_what_the_log_lacks():
    problem = intervals.PROBLEMS["adding"]
    resampled = targets(problem, 200, 10, estimator="weighted", interval="bootstrap")
    assert sum(holds(t, problem.target) for t in resampled) <= 2
    assert all(holds(t, problem.target) for t in targets(problem, 200, 10))


def test_tables_do_not_claim_the_guarantee():
    result = mclog.estimate(textbook.random_log(1), interval="bound", return_range=(-20, 20))
    assert str(result).count("95% bound") == str(result).count("95% interval") == 1
    assert "table_intervals" in [note.code for note in result.notes]
