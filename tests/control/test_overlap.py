"""No episode that taught a policy scores it, in whatever log it turns up."""

import numpy as np
import polars as pl
import pytest
import textbook

import mclog
from mclog import MclogError

EPISODE, REWARD = pl.col("episode"), pl.col("reward")
ALL = textbook.random_log(5, episodes=1200).with_columns(name=EPISODE)
OLD = ALL.filter(EPISODE < 600)
CHANGES = {
    "a day added": ALL,
    "a rolling window": ALL.filter(EPISODE.is_between(300, 900)),
    "an extract": OLD.filter(EPISODE % 4 == 0),
    "outliers removed": OLD.filter(REWARD.abs().max().over("episode") < 2.5),
    "rewards rescaled": OLD.with_columns(REWARD.clip(-1, 1) * 100),
}
DAY = pl.datetime(2026, 1, 1) + pl.duration(days=EPISODE)
IDS = {
    "floats": (EPISODE / 10).cast(pl.Float32),
    "decimals": EPISODE.cast(pl.Decimal(10, 2)),
    "dates": DAY.cast(pl.Date),
    "times": (DAY + pl.duration(seconds=EPISODE)).dt.cast_time_unit("ns"),
}


def scored(log, policy, **options):
    return set(mclog.estimate(log, target=policy, by="name", **options).segments["name"])


def clicks(seed, rows=2000, share=0.5):
    action, click = np.random.default_rng(seed).random((2, rows)) < [[share], [0.1]]
    return pl.DataFrame(
        {"action": action, "reward": click * 1.0, "propensity": np.where(action, share, 1 - share)}
    )


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_log_is_scored_on_the_same_side_of_the_split(change):
    new, policy = CHANGES[change].sample(fraction=1, shuffle=True, seed=0), mclog.improve(OLD).policy
    assert scored(new, policy) & set(OLD["name"]) == scored(OLD, policy) & set(new["name"]) != set()
    with pytest.raises(MclogError, match="--in-sample"):
        mclog.estimate(new, target=mclog.improve(OLD, holdout=0).policy)
    with pytest.raises(MclogError, match="flatter"):
        mclog.improve(new, target=policy, seed=1)


@pytest.mark.parametrize("kind", IDS)
def test_ids_keep_their_side_in_other_formats(kind, tmp_path):
    log = OLD.with_columns(episode=IDS[kind])
    policy = mclog.improve(log).policy
    (cut := log.filter(pl.col("name") > 0)).write_csv(tmp_path / "log.csv")
    assert (
        scored(tmp_path / "log.csv", policy) == scored(cut.to_pandas(), policy) == scored(log, policy) - {0}
    )


def test_files_that_number_their_own_episodes(tmp_path):
    files = [tmp_path / "new.parquet", tmp_path / "old.parquet"]
    ALL.filter(EPISODE >= 600).with_columns(EPISODE - 600).write_parquet(files[0])
    OLD.write_parquet(files[1])
    for learned_on in (files[1], files):
        policy = mclog.improve(learned_on, ids_per_file=True).policy
        held_out = scored(files[1], policy)
        assert scored(files, policy, ids_per_file=True) & set(OLD["name"]) == held_out
        assert len(held_out) < 250


def test_a_moved_window_of_a_log_with_no_ids_is_refused():
    log = clicks(0)
    result = mclog.improve(log, bandit=True)
    assert mclog.estimate(log, bandit=True, target=result.policy).episodes == result.holdout.episodes
    for moved in (log[1:], pl.concat([clicks(1), log[:1500]])):
        with pytest.raises(MclogError, match="in other places"):
            mclog.estimate(moved, bandit=True, target=result.policy)


@pytest.mark.parametrize("share", [0.5, 0.97])
@pytest.mark.parametrize("bandit", [False, True])
def test_a_fresh_log_that_reuses_ids_is_scored_whole(bandit, share):
    logs = [clicks(seed, share=share).with_row_index("episode") for seed in range(25)]
    policy = mclog.improve(logs[0], bandit=bandit).policy
    assert {mclog.estimate(log, bandit=bandit, target=policy).episodes for log in logs[1:]} == {2000}


def test_checks_see_the_episodes_that_taught_the_target():
    played = mclog.simulate("loop", episodes=700, seed=3, policy={0: "back"}, epsilon=0.5).log
    for holdout in (0, 0.3):
        checked = mclog.check(played, target=mclog.improve(played, holdout=holdout).policy)
        assert checked.trusted and checked.endings.terminated == 700
    policy = mclog.improve(played).policy
    held = scored(played.with_columns(name=EPISODE), policy)
    wrong = played.with_columns(
        behavior_prob=pl.when(EPISODE.is_in(held)).then("behavior_prob").otherwise(0.1)
    )
    assert not mclog.check(wrong, target=policy).trusted
    report = mclog.report(wrong, target=policy)
    assert not report.check.trusted and report.estimate.target.ci_low is None
