"""Which episodes score a learned policy, where users return, and with policy files of each version."""

import numpy as np
import polars as pl
import pytest

import mclog

ROWS = np.arange(600)
LOG = pl.DataFrame(
    {
        "episode": ROWS,
        "user": [f"user {row * 7 % 60}" for row in ROWS],
        "action": np.array(["go", "wait  here"])[ROWS**3 % 101 % 2],
        "reward": ROWS * 1.0,
        "behavior_prob": 0.5,
    }
)
# Release 0.1.0 wrote this for LOG, and scored the policy on episodes with this number and total reward.
FIRST_VERSION = (
    "mclog/1 holdout=0.3 seed=0 log=189beb1c82fb56ce ids=72341a77d7851e4b "
    "by_id=330484470012e168ce1af879030800a844448273268142b0d1bef10a2458c056"
    "4611238d5c515180324541a8056cc0962480280a402c4500308a03c88a0a9c10"
)
HELD_OUT = 190, 59_243
SECOND_VERSION = (
    "mclog/2 holdout=0.3 seed=0 log=189beb1c82fb56ce ids=b2ff2df42cacbabb "
    "by_id=330484470012e168ce1af879030800a844448273268142b0d1bef10a2458c056"
    "4611238d5c515180324541a8056cc0962480280a402c4500308a03c88a0a9c10 "
    "by_unit=88420ac02014872d4810c361a205c8c0041a07200c8c1f858b00109c8f41d410"
    "28099b100012510041098002504989113121584f55a1152202261423f0564809"
)


def scored(log, policy, **options):
    result = mclog.estimate(log, target=policy, **options)
    return result.episodes, round(result.behavior.value * result.episodes)


@pytest.mark.parametrize("unit", ["user", "none"])
def test_a_policy_file_of_the_first_version_keeps_its_held_out_episodes(unit):
    policy = pl.DataFrame({"action": ["go"], "learned_from": [FIRST_VERSION]})
    assert scored(LOG.reverse(), policy, unit=unit) == HELD_OUT


def test_the_second_version_keeps_its_text_and_its_held_out_users():
    learned = mclog.improve(LOG)
    assert learned.learned_from == SECOND_VERSION
    assert scored(LOG.reverse(), learned.policy) == (220, 65_560)


def test_with_no_units_the_first_version_is_still_written():
    assert mclog.improve(LOG, unit="none").learned_from == FIRST_VERSION


@pytest.mark.parametrize(("log", "options"), [(LOG, {}), (LOG.drop("episode"), {"bandit": True})])
def test_whole_users_are_held_out_and_found_again(log, options):
    learned = mclog.improve(log, **options)
    assert learned.learned_from.startswith("mclog/2 ")
    visits = mclog.estimate(log, target=learned.policy, by="user", **options).segments["episodes"]
    assert 8 < len(visits) < 30 and (visits == 10).all()
    assert scored(log.reverse(), learned.policy, **options) == scored(log, learned.policy, **options)
    assert scored(log[:540], learned.policy, **options)[0] == 9 * len(visits)
    for other, unit in ((log, "none"), (log.with_columns(pl.col("user").str.to_uppercase()), "user")):
        with pytest.raises(mclog.MclogError, match="whole units held out"):
            mclog.estimate(other, target=learned.policy, unit=unit, **options)


def test_a_policy_held_out_by_episode_cannot_start_one_held_out_by_user():
    with pytest.raises(mclog.MclogError, match="would now be held out"):
        mclog.improve(LOG, target=mclog.improve(LOG, unit="none").policy)
