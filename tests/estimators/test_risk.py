"""Quantiles and CVaR against a sorted list."""

from fractions import Fraction

import numpy as np
import polars as pl
import pytest
import textbook
from pytest import approx

import mclog

LEVELS = [0.05, 0.5, 0.9]


def quantile_and_cvar(samples, level):
    mass = left = Fraction(str(level)) * sum(w for w, _ in samples)
    total = 0
    for w, g in sorted(samples, key=lambda sample: sample[1]):
        total += min(w, left) * g
        if (left := left - w) <= 0:
            return float(g), float(total / mass)


def assert_risk(policy, samples, tolerance):
    for level in LEVELS:
        assert (policy.quantiles[level], policy.cvar[level]) == approx(
            quantile_and_cvar(samples, level), abs=tolerance
        )


@pytest.mark.parametrize(
    ("reward", "tolerance"),
    [(pl.col("reward"), 1e-9), (pl.col("reward").round(), 1e-9), (pl.col("reward") + 1e9, 1e-4)],
    ids=["distinct", "tied", "near 1e9"],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_risk_is_that_of_the_weighted_returns(reward, tolerance, deterministic):
    log = textbook.random_log(0, episodes=80, longest=3, deterministic=deterministic).with_columns(reward)
    result, samples = (
        mclog.estimate(log, quantiles=LEVELS, cvar=LEVELS, gamma=0.5),
        textbook.samples(log, 0.5)[0],
    )
    assert_risk(result.target, samples, tolerance)
    assert_risk(result.behavior, [(1, g) for _, g in samples], tolerance)


def test_shared_bins_stay_close_and_ignore_the_order(monkeypatch, tiny_batches):
    monkeypatch.setattr("mclog.estimators.risk.MOST_BINS", 128)
    log = textbook.random_log(1, episodes=300, longest=1).with_columns(pl.col("reward") + 10)
    first, second = (
        mclog.estimate(each, quantiles=LEVELS, cvar=LEVELS).target for each in (log, log.reverse())
    )
    assert_risk(first, textbook.samples(log)[0], 0.07)
    assert (first.quantiles, first.cvar) == (approx(second.quantiles), approx(second.cvar))


def test_weights_beyond_a_float():
    chances = np.full((2, 1_100), 1.0)
    chances[0, 0] = 1 / 3
    log = pl.DataFrame(
        {"episode": np.repeat([0, 1], 1_100), "behavior_prob": 0.5, "target_prob": chances.ravel()}
    )
    target = mclog.estimate(log.with_columns(reward="episode"), quantiles=[0.2, 0.3], cvar=0.5).target
    assert (target.quantiles, target.cvar) == ({0.2: 0, 0.3: 1_100}, {0.5: approx(550)})


def test_no_weight_gives_no_risk_and_no_request_no_keys():
    log = textbook.random_log(2).with_columns(target_prob=0.0)
    assert mclog.estimate(log, quantiles=0.5).target.quantiles == {0.5: None}
    assert not {"quantiles", "cvar"} & set(mclog.estimate(log).to_dict()["behavior"])


def test_a_thin_tail_is_noted():
    log = textbook.random_log(3, episodes=100).drop("target_prob")
    for level, thin in ((0.05, True), (0.5, False)):
        assert ("thin_tail" in [note.code for note in mclog.estimate(log, cvar=level).notes]) == thin
