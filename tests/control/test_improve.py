"""Learning from a log, and never being scored on what was learned from."""

import numpy as np
import polars as pl
import pytest
import textbook
from pytest import approx

import mclog
from mclog import MclogError


def choices(result):
    return dict(result.policy.filter(~pl.col("keep_behavior"))["state", "action"].rows())


@pytest.mark.parametrize("seed", range(12))
def test_control_is_the_textbook_loop(seed, tiny_batches, tmp_path):
    log, gamma = textbook.random_log(seed, episodes=60, states=8), (1.0, 0.9)[seed % 2]
    log = log.with_columns(pl.col("reward").round()) if seed % 3 == 0 else log  # ties
    stored = log.sample(fraction=1, shuffle=True, seed=0) if seed % 4 == 0 else log
    stored.write_parquet(tmp_path / "log.parquet", row_group_size=17)
    result = mclog.improve(tmp_path / "log.parquet", method="control", holdout=0, gamma=gamma)
    assert choices(result) == textbook.control(log, gamma)
    assert result.holdout is None and result.to_dict()["holdout"] is None


def test_control_survives_weights_beyond_a_float():
    steps = 3000
    log = pl.DataFrame({"episode": np.repeat([0, 1], steps), "state": np.tile(np.arange(steps), 2)})
    log = log.with_columns(action=0, reward=1.0, behavior_prob=0.5)
    assert mclog.improve(log, method="control", holdout=0).kept_states == 0


@pytest.mark.parametrize("target", [None, "target_prob"])
def test_greedy_is_the_greedy_action_of_the_tables(target):
    log = textbook.random_log(1, episodes=200, states=20)
    table = mclog.estimate(log if target else log.drop("target_prob")).states
    assert choices(mclog.improve(log, method="greedy", target=target, holdout=0)) == dict(
        table["state", "greedy_action"].rows()
    )


@pytest.fixture(scope="module")
def blackjack(tmp_path_factory):
    path = tmp_path_factory.mktemp("blackjack") / "log.parquet"
    mclog.simulate("blackjack", episodes=5_000_000, seed=1, output=path)
    return path


@pytest.mark.parametrize("method", ["iterate", "control"])
def test_blackjack_is_learned_nearly_perfectly(blackjack, method):
    result = mclog.improve(blackjack, method=method)
    exact = mclog.solve("blackjack", policy=result.policy).value
    assert exact == approx(-0.046556, abs=0.002)
    assert result.holdout.target.ci_low < exact < result.holdout.target.ci_high


def test_a_million_blackjack_episodes_show_a_gain(blackjack):
    log = pl.scan_parquet(blackjack).filter(pl.col("episode") < 1_000_000)
    assert mclog.improve(log).holdout.target.verdict == "better"


def test_noise_is_seldom_called_better():
    verdicts = []
    for seed in range(60):
        log = textbook.random_log(seed, episodes=600, states=20, longest=2)
        log = log.with_columns(reward=np.random.default_rng(seed).normal(size=log.height))
        verdicts.append(mclog.improve(log).holdout.target.verdict)
    assert verdicts.count("better") <= 3


def test_iteration_stops_on_a_cycle_or_at_a_fixed_point():
    ends = set()
    for seed in range(15):
        log = textbook.random_log(seed, episodes=150, states=4, longest=4)
        result = mclog.improve(log, method="iterate", holdout=0)
        table = mclog.estimate(log, target=result.policy, in_sample=True).states
        stable = choices(result) == dict(table["state", "greedy_action"].rows())
        assert stable == (not result.notes)
        ends.add(tuple(note.code for note in result.notes))
    assert ends == {(), ("cycle",)}


SPARSE = pl.DataFrame(
    {"state": [*"aaaabbb"], "action": [*"xxxyxyy"], "reward": [-2.0, -2, -2, -1, 5, 0, 0], "propensity": 0.5}
).vstack(pl.DataFrame({"state": ["c"], "action": ["z"], "reward": [-9.0], "propensity": [1.0]}))


def test_too_little_evidence_keeps_the_logging_policy():
    policy = mclog.improve(SPARSE, method="greedy", bandit=True, holdout=0, min_visits=3).policy.drop(
        "learned_from"
    )
    assert policy.rows() == [
        ("a", "x", 1, False),
        ("b", "x", 1 / 3, True),
        ("b", "y", 2 / 3, True),
        ("c", "z", 1, True),
    ]


def test_epsilon_reaches_every_logged_action_and_an_untried_one_is_never_chosen():
    policy = mclog.improve(SPARSE, method="greedy", bandit=True, holdout=0, epsilon=0.3).policy
    assert policy["action"].to_list() == [*"xyz"] * 3
    assert policy["prob"].to_list() == approx([0.1, 0.8, 0.1, 0.8, 0.1, 0.1, 0.1, 0.1, 0.8])


@pytest.mark.parametrize("name", ["policy.csv", "policy.parquet", "policy.xlsx"])
def test_the_file_is_scored_on_the_same_held_out_episodes_of_any_copy(tmp_path, name):
    log = textbook.random_log(2, episodes=400, states=500)
    result = mclog.improve(log, output=tmp_path / name, epsilon=0.2, seed=3)
    assert result.holdout.episodes + result.learning_episodes == 400 and result.kept_states
    log.sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "copy.csv")
    mclog.convert(tmp_path / "copy.csv", output=tmp_path / "copy.parquet")
    for copy in (log, tmp_path / "copy.csv", tmp_path / "copy.parquet"):
        again = mclog.estimate(copy, target=tmp_path / name)
        assert (again.episodes, again.target.value) == approx(
            (result.holdout.episodes, result.holdout.target.value)
        )
        assert mclog.improve(copy, epsilon=0.2, seed=3).policy.equals(result.policy)
    assert mclog.compare(log, target=[tmp_path / name, "uniform"]).episodes == result.holdout.episodes
    other = textbook.random_log(3, episodes=400, states=500)
    assert mclog.estimate(other, target=tmp_path / name, missing_states="behavior").episodes == 400


def test_held_out_rewards_do_not_reach_the_policy():
    log = textbook.random_log(3, episodes=300).with_columns(segment="episode")
    result = mclog.improve(log)
    held = mclog.estimate(log, target=result.policy, by="segment").segments["segment"].implode()
    changed = log.with_columns(reward=pl.when(pl.col("episode").is_in(held)).then(1e3).otherwise("reward"))
    assert choices(mclog.improve(changed)) == choices(result)


def test_a_policy_is_not_scored_on_its_own_episodes():
    log = textbook.random_log(4, episodes=200)
    policy = mclog.improve(log, holdout=0).policy
    for call in (mclog.estimate, mclog.compare):
        with pytest.raises(MclogError, match="--in-sample"):
            call(log, target=policy)
        assert call(log, target=policy, in_sample=True).episodes == 200
    with pytest.raises(MclogError, match="--holdout 0"):
        mclog.improve(log, target=policy)
    split = mclog.improve(log, seed=5).policy
    with pytest.raises(MclogError, match=r"--holdout 0\.3 --seed 5"):
        mclog.improve(log, target=split)
    with pytest.raises(MclogError, match="under other ids"):
        mclog.estimate(log.with_columns(pl.col("episode") + 1), target=split)


def test_format_1_means_the_same_split_and_fingerprint_in_every_release():
    log = pl.DataFrame({"episode": [*"abcdefgh", "12", "007"], "action": [*"xy"] * 5, "reward": range(10)})
    recorded = (
        "mclog/1 holdout=0.5 seed=7 log=f7bd8a8ad577f81f ids=6db0201e0fa4790e by_id="
        "0000000010000000020000000800000000000000000000000000000000000000"
        "0000000009000000000000000000000000000000000000000000000000000000"
    )
    policy = pl.DataFrame({"action": ["x"], "learned_from": [recorded]})
    result = mclog.estimate(log.with_columns(propensity=0.5), target=policy, by="episode")
    assert result.segments["episode"].to_list() == ["007", "c", "f", "g", "h"]
    assert mclog.improve(log.with_columns(propensity=0.5), holdout=0.5, seed=7).learned_from == recorded


def test_bins_travel_with_the_policy(tmp_path):
    rng = np.random.default_rng(0)

    def log(spread):
        x, action = rng.uniform(-spread, spread, 4000), rng.integers(2, size=4000)
        return pl.DataFrame({"state": x, "action": action, "reward": np.sign(x) * action, "propensity": 0.5})

    with pytest.raises(MclogError, match="--bins"):
        mclog.improve(log(1), bandit=True, method="greedy")
    mclog.improve(log(1), bandit=True, bins={"state": 4}, output=tmp_path / "policy.csv")
    assert mclog.estimate(log(50), bandit=True, target=tmp_path / "policy.csv").target.value == approx(
        0.5, abs=0.03
    )
