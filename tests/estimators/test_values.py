"""Values and tables against sums worked by hand and against the textbook's loop."""

import io
import json
import math
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import textbook
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx

import mclog

WORKED = pl.read_csv(
    io.StringIO(
        "episode,step,state,action,reward,behavior_prob,target_prob\n"
        "1,0,A,go,1,0.5,0.8\n1,1,A,go,1,0.5,0.8\n1,2,B,stop,2,0.25,0.5\n"
        "2,0,A,stop,0,0.5,0.2\n3,0,B,go,-1,0.75,0.5\n3,1,A,stop,4,0.5,0.2\n"
    )
)
NUMBERS = ["visits", "mean_return", "ordinary", "weighted"]


def codes(result):
    return {note.code for note in result.notes}


def test_the_worked_example():
    result = mclog.estimate(WORKED)
    assert (result.episodes, result.steps, result.behavior.value) == (3, 6, approx(7 / 3))
    assert result.target.estimates == approx(
        {"ordinary": 7.093333, "weighted": 3.677419, "per_decision": 4.933333}
    )
    assert result.states[NUMBERS].rows() == [
        approx((3, 8 / 3, 7.36, 3.729730)),
        approx((2, 2.5, 2.4, 2.117647)),
    ]
    assert result.actions.filter(action="go")[NUMBERS].rows() == [
        approx((1, 4, 12.8, 4)),
        approx((1, 3, 1.2, 3)),
    ]
    assert result.states["greedy_action"].to_list() == ["go", "go"]
    assert codes(result) >= {"few_effective_episodes", "dominant_episode", "mean_weight_far_from_one"}
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["target"]["ci_low"] is None


def close(expected):
    if isinstance(expected, dict):
        return {name: close(value) for name, value in expected.items()}
    return None if expected is None else approx(expected, rel=1e-9, abs=1e-12)


def assert_textbook(result, log, gamma=1.0, every=False):
    policy, by_state, by_pair, per_decision = textbook.samples(log, gamma, every)
    expected = textbook.estimates(policy)
    assert result.behavior.value == close(expected["mean_return"])
    assert result.target.ess == close(expected["ess"])
    values = {name: expected[name] for name in ("ordinary", "weighted")}
    values["per_decision"] = float(sum(per_decision) / len(per_decision))
    assert {name: result.target.estimates[name] for name in values} == close(values)
    if result.target.estimator != "weighted" and result.target.value is not None:
        assert result.target.value == close(textbook.with_baseline(log, gamma))
    for table, truth, keys in (
        (result.states, by_state, ["state"]),
        (result.actions, by_pair, ["state", "action"]),
    ):
        assert table[keys].rows() == sorted(truth)
        for row, key in zip(table.to_dicts(), sorted(truth), strict=True):
            wanted = textbook.estimates(truth[key])
            assert {name: row[name] for name in wanted} == close(wanted)
    for state, action in result.states["state", "greedy_action"].rows():
        rows = result.actions.filter(state=state).drop_nulls("weighted")
        assert action == textbook.best_action(
            *(dict(rows["action", c].rows()) for c in ("weighted", "visits"))
        )


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    seed=st.integers(0, 10_000),
    gamma=st.sampled_from([0.0, 0.9, 1.0]),
    every=st.booleans(),
    deterministic=st.booleans(),
    order=st.sampled_from(["stored", "shuffled", "interleaved", "reversed"]),
    files=st.integers(1, 4),
    group=st.integers(1, 60),
)
def test_any_order_and_split_gives_the_textbook_result(
    tiny_batches, tmp_path_factory, seed, gamma, every, deterministic, order, files, group
):
    log, folder = textbook.random_log(seed, deterministic=deterministic), tmp_path_factory.mktemp("log")
    orders = {"shuffled": log.sample(fraction=1, shuffle=True, seed=seed), "reversed": log.reverse()}
    stored = (orders | {"stored": log, "interleaved": log.sort("step", "episode")})[order]
    for n, part in enumerate(stored.iter_slices(-(-log.height // files))):
        part.write_parquet(folder / f"part-{n}.parquet", row_group_size=group)
    result = mclog.estimate(folder, gamma=gamma, visit="every" if every else "first")
    assert_textbook(result, log, gamma, every)


@pytest.mark.parametrize("visit", ["first", "every"])
def test_parts_merge_to_the_intervals_of_the_whole(tmp_path, request, visit):
    log = textbook.random_log(1, episodes=300)
    whole = mclog.estimate(log, visit=visit, return_range=(-30, 30))
    request.getfixturevalue("tiny_batches")
    log.write_parquet(tmp_path / "log.parquet", row_group_size=9)
    parts = mclog.estimate(tmp_path / "log.parquet", visit=visit, return_range=(-30, 30))
    assert parts.actions.to_numpy() == approx(whole.actions.to_numpy(), rel=1e-9)
    assert vars(parts.target.difference) == approx(vars(whole.target.difference), rel=1e-9)


@pytest.mark.parametrize("compiled", [False, True])
def test_kernels_give_the_textbook_result_compiled_or_not(tmp_path, compiled):
    log = textbook.random_log(5)
    log.write_parquet(tmp_path / "log.parquet")
    program = (
        f"import sys, mclog, mclog.compiled as c; c.INTERPRETED_ROWS *= {int(not compiled)}\n"
        "print(mclog.estimate('log.parquet', actions_out='q.parquet').target.value, 'numba' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split()
    here = mclog.estimate(log)
    assert printed == [repr(here.target.value), str(compiled)]
    assert pl.read_parquet(tmp_path / "q.parquet").equals(here.actions)
    assert_textbook(here, log)


def test_every_run_gives_the_same_digits_on_any_number_of_cores(tmp_path, tiny_batches, monkeypatch):
    textbook.random_log(2, episodes=200).write_parquet(tmp_path / "log.parquet", row_group_size=10)
    results = []
    for cores in (1, 2, 7):
        monkeypatch.setattr("mclog.log.workers.cores", lambda cores=cores: cores)
        results.append(mclog.estimate(tmp_path / "log.parquet"))
    assert all(r.to_dict() == results[0].to_dict() and r.actions.equals(results[0].actions) for r in results)


def long_episodes(ratios, steps=20_000):
    """Episode e returns e + 1. Its first ratio is e + 1 times the others, so that is its relative weight."""
    episode, step = np.repeat(np.arange(3), steps), np.tile(np.arange(steps), 3)
    behavior, target = ratios
    return pl.DataFrame(
        {
            "episode": episode,
            "state": np.minimum(step, 1),
            "action": 0,
            "reward": (step == steps - 1) * (episode + 1.0),
            "behavior_prob": behavior / np.where(step == 0, episode + 1, 1),
            "target_prob": target,
        }
    )


@pytest.mark.parametrize(("ratios", "ordinary"), [((0.5, 1.0), None), ((1.0, 0.5), 0.0)])
def test_weights_beyond_the_range_of_a_float(ratios, ordinary):
    result = mclog.estimate(long_episodes(ratios))
    assert (result.target.value, result.target.ess) == approx((14 / 6, 36 / 14), rel=1e-12)
    assert result.target.estimates["ordinary"] == ordinary
    assert result.states["weighted"].to_list() == approx([14 / 6, 2], rel=1e-12)
    assert result.target.verdict == "inconclusive"


def test_a_weight_that_overflows_and_comes_back():
    log = long_episodes((0.5, 1.0), 4000).filter(episode=0)
    log = log.with_columns(target_prob=np.repeat([1.0, 0.25], 2000))
    assert mclog.estimate(log).target.estimates == approx({"ordinary": 1, "weighted": 1, "per_decision": 1})


def test_rewards_near_a_billion_shift_the_interval_and_nothing_else():
    log = textbook.random_log(3, episodes=2000, longest=1)
    plain, shifted = mclog.estimate(log), mclog.estimate(log.with_columns(pl.col("reward") + 1e9))
    for name in ("value", "ci_low", "ci_high"):
        assert getattr(shifted.target, name) - 1e9 == approx(getattr(plain.target, name), abs=1e-5)
        assert getattr(shifted.target.difference, name) == approx(
            getattr(plain.target.difference, name), abs=1e-5
        )
        assert (shifted.actions[name] - 1e9).to_list() == approx(plain.actions[name].to_list(), abs=1e-5)


def test_the_logging_policy_as_target_gives_the_plain_mean():
    log = textbook.random_log(4, episodes=500)
    result, alone = mclog.estimate(log, target="behavior_prob"), mclog.estimate(log.drop("target_prob"))
    assert alone.target is None
    assert list(result.target.estimates.values()) == approx([alone.behavior.value] * 4)
    assert (result.target.ess, result.target.verdict) == (approx(500), "inconclusive")
    assert result.actions["value"].to_list() == approx(alone.actions["value"].to_list())


def test_no_matching_episode_is_no_evidence():
    result = mclog.estimate(WORKED, target={"A": "stop", "B": "stop"}, gamma=1)
    assert result.target.value == 0
    result = mclog.estimate(WORKED, target={"A": "wait", "B": "wait"})
    assert (result.target.value, result.target.ci_low, result.target.verdict) == (None, None, "inconclusive")
    assert codes(result) >= {"no_matching_episodes", "unlogged_actions"}
    assert result.states["value"].to_list() == [None, None]


def test_a_column_a_table_a_dict_and_a_function_are_one_target():
    table = pl.DataFrame({"state": [*"AABB"], "action": ["go", "stop"] * 2, "prob": [0.8, 0.2, 0.5, 0.5]})

    def model(states):
        go = np.where(states["state"] == "A", 0.8, 0.5)
        return {"go": go, "stop": 1 - go}

    for target in (table, {"A": {"go": 0.8, "stop": 0.2}, "B": {"go": 0.5, "stop": 0.5}}, model):
        assert mclog.estimate(WORKED, target=target).target.value == approx(3.677419)


def test_a_function_of_continuous_states():
    rng = np.random.default_rng(0)
    x, action = rng.normal(size=20_000), rng.integers(2, size=20_000)
    log = pl.DataFrame({"x": x, "action": action, "reward": x * action, "propensity": 0.5})
    result = mclog.estimate(log, bandit=True, state="x", target=lambda states: (states["x"] > 0).cast(int))
    assert result.target.ci_low < 1 / math.sqrt(2 * math.pi) < result.target.ci_high < 0.45
    assert result.states is None
    assert "tables_skipped" in codes(result)


def test_each_segment_is_the_estimate_of_its_own_episodes():
    log = textbook.random_log(6, episodes=600).with_columns(week=pl.col("episode") % 3)
    segments = mclog.estimate(log, by="week", return_range=(-30, 30)).segments
    assert segments["week"].to_list() == [0, 1, 2]
    for row in segments.to_dicts():
        alone = mclog.estimate(log.filter(week=row["week"]), return_range=(-30, 30))
        assert (row["episodes"], row["behavior"]) == approx((alone.episodes, alone.behavior.value))
        assert (row["value"], row["ci_low"]) == approx((alone.target.value, alone.target.ci_low))


def test_impossible_probabilities_get_no_verdict():
    log = textbook.random_log(7, episodes=2000, longest=1).with_columns(pl.col("behavior_prob") / 3)
    result = mclog.estimate(log)
    assert (result.target.verdict, result.target.difference.ci_low) == ("inconclusive", None)
    assert "impossible_probabilities" in codes(result)


def test_segments_may_be_a_field_or_the_bins_of_the_state():
    log = mclog.simulate("blackjack", episodes=300, seed=0).log
    flat = log.unnest("state")
    assert mclog.estimate(log, by="usable_ace").segments.equals(
        mclog.estimate(flat, by="usable_ace").segments
    )
    binned = mclog.estimate(flat, state="player_sum", bins={"player_sum": [17]}, by="player_sum").segments
    low = flat.filter(step=0)["player_sum"].lt(17).sum()
    assert binned["player_sum", "episodes"].rows() == [("[-inf, 17)", low), ("[17, inf)", 300 - low)]


def test_impossible_probabilities_leave_no_interval_in_the_tables():
    result = mclog.estimate(
        textbook.random_log(0, episodes=300).with_columns(behavior_prob=0.5, target_prob=0.6)
    )
    assert "impossible_probabilities" in [note.code for note in result.notes]
    assert result.states["ci_low"].is_null().all() and result.actions["ci_high"].is_null().all()
