"""Ranking several policies."""

import numpy as np
import polars as pl
import pytest
import textbook
from pytest import approx

import mclog


def bandit_log(rng, rows, means):
    action = rng.integers(len(means), size=rows)
    reward = np.asarray(means)[action] + rng.normal(size=rows)
    return pl.DataFrame({"action": action, "reward": reward, "behavior_prob": 1 / len(means)})


def test_each_policy_gets_its_own_estimate_with_a_wider_difference():
    log = textbook.random_log(0, episodes=20_000, longest=1)
    targets = ["target_prob", "uniform", dict.fromkeys(range(5), 2)]
    result = mclog.compare(log, target=targets)
    assert result.ranking["name"].to_list()[0] == result.winner == "the policy"
    assert result.ranking["value"].is_sorted(descending=True)
    for name, target in zip(["target_prob", "uniform", "the policy"], targets, strict=True):
        (ranked,) = [candidate for candidate in result.targets if candidate.name == name]
        alone = mclog.estimate(log, target=target).target
        assert (ranked.value, ranked.ci_low, ranked.ess) == approx((alone.value, alone.ci_low, alone.ess))
        joint = mclog.estimate(log, target=target, level=1 - 0.05 / 3).target.difference
        assert vars(ranked.difference) == approx(vars(joint))


def test_equals_make_no_winner_though_both_beat_the_logging_policy():
    log = bandit_log(np.random.default_rng(0), 20_000, [0, 1, 1])
    result = mclog.compare(log, bandit=True, target=[{1: 1.0}, {2: 1.0}])
    assert [target.verdict for target in result.targets] == ["better", "better"]
    assert result.winner is None
    assert {target.name for target in result.targets} == {"target 1", "target 2"}


def test_the_logging_policy_can_win():
    log = bandit_log(np.random.default_rng(0), 20_000, [0, 1, 1])
    assert mclog.compare(log, bandit=True, target=[{0: 1.0}]).winner == "logging policy"


def test_noise_seldom_gives_a_winner_or_a_verdict_among_twenty():
    rng, winners, verdicts = np.random.default_rng(1), [], []
    columns = {f"p{n}": (pl.col("action") == n).cast(float) for n in range(20)}
    for _ in range(40):
        log = bandit_log(rng, 2000, np.zeros(20)).with_columns(**columns)
        result = mclog.compare(log, bandit=True, target_prob=list(columns))
        winners.append(result.winner is not None)
        verdicts.append(any(target.verdict != "inconclusive" for target in result.targets))
    assert np.mean(winners) <= 0.05
    assert np.mean(verdicts) <= 0.05


def test_there_must_be_something_to_compare():
    with pytest.raises(mclog.UsageError, match="--target"):
        mclog.compare(textbook.random_log(0).drop("target_prob"))
