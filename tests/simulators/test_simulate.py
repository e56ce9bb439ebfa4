import json
import shlex
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from polars.testing import assert_frame_equal

import mclog
from mclog import compiled
from mclog.cli.commands import simulate, solve
from mclog.simulators import episodes, runs

ROOT = Path(__file__).parents[2]
STICK = ROOT / "data/stick_at_20.csv"
CIRCLE = pl.DataFrame({"state": [0, 1], "action": "on", "next_state": [1, 0], "reward": 1.0})


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("blackjack", {"policy": STICK, "epsilon": 0.2}),
        ("blackjack", {"policy": "uniform", "start": "player_sum=13,dealer_card=2,usable_ace=true"}),
        ("loop", {"policy": {0: "back"}, "gamma": 0.9, "max_steps": 4}),
        ("sailboat", {"policy": "uniform"}),
    ],
)
def test_logged_returns_average_to_the_exact_value(env, options):
    result = mclog.simulate(env, episodes=20_000, seed=1, **options)
    discounted = pl.col("reward") * options.get("gamma", 1.0) ** pl.col("step")
    returns = result.log.group_by("episode").agg(discounted.sum())["reward"]
    assert result.mean_return == pytest.approx(returns.mean())
    assert result.standard_error == pytest.approx(returns.std() / 20_000**0.5)
    assert abs(returns.mean() - mclog.solve(env, **options).value) < 4 * result.standard_error


def test_the_file_is_the_frame_and_its_episodes_are_whole(tmp_path):
    path = tmp_path / "log.parquet"
    result = mclog.simulate("sailboat", episodes=25_000, seed=2, output=path)
    log = pl.read_parquet(path)
    assert_frame_equal(log, mclog.simulate("sailboat", episodes=25_000, seed=2).log)
    assert pq.ParquetFile(path).metadata.row_group(0).num_rows == 250_000
    assert log["episode"].unique(maintain_order=True).to_list() == list(range(25_000))
    assert log.select((pl.col("step") == pl.int_range(pl.len()).over("episode")).all()).item()
    assert ((log["terminated"] ^ log["truncated"]) == log["episode"].is_last_distinct()).all()
    assert log.filter("truncated")["step"].to_list() == [19] * result.truncated
    assert 0 < result.truncated < 25_000


def test_compiling_and_batch_sizes_change_nothing(monkeypatch):
    def log():
        return mclog.simulate("sailboat", episodes=40, seed=3, learn="epsilon-greedy").log

    monkeypatch.setattr(compiled, "INTERPRETED_ROWS", -1)
    expected = log()
    monkeypatch.setattr(episodes.play, "_compiled", None)
    monkeypatch.setattr(compiled, "INTERPRETED_ROWS", float("inf"))
    monkeypatch.setattr(runs, "FIRST_ROWS", 1)
    monkeypatch.setattr(runs, "BATCH_ROWS", 7)
    assert_frame_equal(log(), expected, check_exact=True)


def test_a_run_with_no_seed_reports_one_that_repeats_it():
    first = mclog.simulate("loop", episodes=50)
    assert_frame_equal(first.log, mclog.simulate("loop", episodes=50, seed=first.seed).log)


def test_exploring_starts_are_uniform_and_logged_as_such():
    log = mclog.simulate("blackjack", episodes=40_000, seed=4, policy=STICK, exploring_starts=True).log
    first = log.filter(step=0)
    counts = first.group_by("state", "action").len()["len"]
    assert len(counts) == 400 and counts.min() > 55 and counts.max() < 145
    assert set(first["behavior_prob"]) == {0.5}
    assert set(log.filter(pl.col("step") > 0)["behavior_prob"]) == {1.0}


@pytest.mark.parametrize(
    "start",
    [
        "usable_ace=True, dealer_card=2, player_sum=13",
        "13,2,true",
        (13, 2, True),
        {"player_sum": 13, "dealer_card": 2, "usable_ace": True},
    ],
)
def test_start(start):
    log = mclog.simulate("blackjack", episodes=5, start=start).log
    assert log.filter(step=0)["state"].struct.unnest().rows() == [(13, 2, True)] * 5


def test_learning_logs_the_probability_then_in_force():
    result = mclog.simulate("loop", episodes=60, seed=5, learn="epsilon-greedy", epsilon=0.4, gamma=0.9)
    policy, returns = {"back": 0.5, "end": 0.5}, {}
    for (_,), episode in result.log.group_by("episode", maintain_order=True):
        actions, rewards = episode["action"].to_list(), episode["reward"].to_numpy()
        assert episode["behavior_prob"].to_list() == pytest.approx([policy[action] for action in actions])
        for action in set(actions):
            later = rewards[actions.index(action) :]
            returns.setdefault(action, []).append(later @ 0.9 ** np.arange(len(later)))
        best = max(sorted(returns), key=lambda action: (np.mean(returns[action]), len(returns[action])))
        policy = {action: 0.8 if action == best else 0.2 for action in policy}
    assert dict(result.policy.select("action", "prob").rows()) == pytest.approx(policy)


@pytest.mark.parametrize(
    ("env", "learn"), [("blackjack", "exploring-starts"), ("sailboat", "epsilon-greedy")]
)
@pytest.mark.parametrize("gamma", [1, 0.95])
def test_estimate_gives_back_the_learners_q_and_policy(env, learn, gamma, tmp_path):
    path = tmp_path / "log.parquet"
    result = mclog.simulate(env, episodes=40_000, seed=6, learn=learn, gamma=gamma, output=path)
    estimate = mclog.estimate(path, gamma=gamma)
    table = estimate.actions.with_columns(value="mean_return").select(result.actions.columns)
    assert_frame_equal(table, result.actions, check_dtypes=False, rel_tol=1e-9, abs_tol=1e-9)
    state = result.policy.columns[:-2]
    preferred = estimate.states.join(result.policy.filter(pl.col("prob") > 0.5), on=state)
    assert preferred.height == estimate.states.height
    assert (preferred["action"] == preferred["greedy_action"]).all()


def test_a_target_that_keeps_the_behaviour_has_ratio_one():
    keeps = pl.DataFrame({"state": 0, "action": ["back", "end"], "prob": [0.75, 0.25], "keep_behavior": True})
    assert set(mclog.simulate("loop", episodes=50, seed=1, target=keeps).log["target_prob"]) == {0.5}
    assert set(mclog.simulate("loop", episodes=50, seed=1, policy=keeps).log["behavior_prob"]) == {0.75, 0.25}


def test_a_policy_that_never_ends(monkeypatch, tmp_path):
    monkeypatch.setattr(runs, "LONGEST_EPISODE", 10_000)
    with pytest.raises(mclog.MclogError, match=r"after 10,000 steps.*--max-steps"):
        mclog.simulate(CIRCLE, episodes=2, output=tmp_path / "log.parquet")
    assert list(tmp_path.iterdir()) == []
    result = mclog.simulate(CIRCLE, episodes=2, max_steps=10_000)
    assert (result.steps, result.truncated, result.mean_return) == (20_000, 2, 10_000)


@pytest.mark.parametrize("role", ["policy", "target"])
def test_a_missing_state_matters_only_where_it_is_reached(role):
    options = {"episodes": 3, role: {0: "on"}}
    assert mclog.simulate(CIRCLE, max_steps=1, **options).steps == 3
    with pytest.raises(mclog.MclogError, match="no row for state 1"):
        mclog.simulate(CIRCLE, max_steps=2, **options)
    assert mclog.simulate(CIRCLE, max_steps=2, missing_states="uniform", **options).steps == 6


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("poker", 2, "blackjack, loop, sailboat"),
        ("loop --episodes 0", 2, "--episodes must be"),
        ("loop --epsilon nan", 2, "--epsilon must be"),
        ("loop --seed -1", 2, "--seed must be"),
        ("loop --policy-out p.csv", 2, "needs --learn"),
        ("loop --learn epsilon-greedy -o p.parquet --policy-out ./p.parquet", 2, "same file"),
        ("sailboat --exploring-starts -o p.parquet", 1, "cannot be placed"),
        ("sailboat --learn exploring-starts", 1, "cannot be placed"),
        ("blackjack --start player_sum=13", 1, "like player_sum=12,dealer_card=1,usable_ace=false"),
    ],
)
def test_refusals(line, code, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(simulate, line)
    assert result.exit_code == code and message in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_learned_policy_file_can_be_solved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CliRunner().invoke(simulate, "loop -n 300 --seed 1 --learn exploring-starts --policy-out p.csv")
    solved = CliRunner().invoke(solve, "loop --policy p.csv --states-out v.csv --json")
    assert json.loads(solved.stdout)["value"] == pytest.approx(1)
    assert pl.read_csv("v.csv").rows() == [(0, pytest.approx(1), "back", None)]


def test_the_sample_log_needs_no_compiler():
    code = (
        "import mclog, sys; mclog.estimate('data/blackjack.parquet', target='data/stick_at_20.csv'); "
        "print('numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "False"


def test_the_documented_command_makes_the_sample_log(tmp_path, monkeypatch):
    page = (ROOT / "docs/simulators.md").read_text().splitlines()
    (line,) = [line for line in page if line.endswith("-o data/blackjack.parquet")]
    monkeypatch.chdir(ROOT)
    assert (
        CliRunner().invoke(simulate, [*shlex.split(line)[2:-1], str(tmp_path / "log.parquet")]).exit_code == 0
    )
    log = pl.read_parquet("data/blackjack.parquet")
    assert_frame_equal(pl.read_parquet(tmp_path / "log.parquet"), log, check_exact=True)
    sticks = log["state"].struct["player_sum"] >= 20
    assert (log["target_prob"] == (sticks == (log["action"] == "stick")).cast(pl.Float64)).all()


@pytest.mark.parametrize("env", ["blackjack", "gym:Blackjack-v1"])
def test_off_policy_control_is_the_textbooks_loop(env):
    result = mclog.simulate(env, episodes=400, seed=7, learn="off-policy", epsilon=0.5, gamma=0.9)
    q, c, updates = (defaultdict(Counter) for _ in range(3))

    def greedy(state):
        return max(sorted(q[state]), key=lambda action: (round(q[state][action], 9), updates[state][action]))

    for _, episode in result.log.group_by("episode", maintain_order=True):
        steps = [(tuple(s.values()), *rest) for s, *rest in episode[:, 2:6].rows()]
        for state, action, _, prob in steps:
            assert prob == ((0.75 if action == greedy(state) else 0.25) if state in q else 0.5)
        g, w = 0, 1
        for state, action, reward, prob in reversed(steps):
            g = reward + 0.9 * g
            c[state][action] += w
            updates[state][action] += 1
            q[state][action] += w / c[state][action] * (g - q[state][action])
            if action != greedy(state):
                break
            w /= prob
    learned = {tuple(state): (value, action) for *state, value, action, _ in result.states.rows()}
    assert learned == {state: (pytest.approx(q[state][greedy(state)]), greedy(state)) for state in q}
    acts = result.policy.join(result.states, on=result.states.columns[:3])
    assert set(acts["prob"]) == {1} and (acts["action"] == acts["greedy_action"]).all()


def test_the_learning_curve_is_the_mean_return_of_each_stretch(monkeypatch):
    monkeypatch.setattr(runs, "FIRST_ROWS", 16)
    result = mclog.simulate("blackjack", episodes=500, seed=8, learn="exploring-starts")
    returns = result.log.group_by("episode", maintain_order=True).agg(pl.sum("reward"))["reward"].to_numpy()
    *stretches, rest = np.split(returns, result.curve["episodes"])
    assert len(stretches) == 10 and not len(rest)
    assert result.curve["mean_return"].to_list() == pytest.approx([each.mean() for each in stretches])
    tried = result.actions.group_by(result.states.columns[:3]).len()
    assert result.states.filter(greedy_note="only action tried").height == tried.filter(len=1).height > 0
