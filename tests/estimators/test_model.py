"""The counted model against a slow loop, and against exact values."""

from collections import defaultdict

import accuracy
import numpy as np
import polars as pl
import pytest
import textbook
from intervals import holds
from pytest import approx

import mclog

TABLE = accuracy.random_table(0.25, 0, states=6, actions=2)
TARGET = accuracy.two_actions(0.85, 6)


def played(episodes, max_steps=None, table=TABLE, seed=0):
    return mclog.simulate(table, episodes=episodes, target=TARGET, max_steps=max_steps, seed=seed).log


def counted(log, gamma, limit):
    """The value, v and q, by sweeps over the logged outcomes of each pair."""
    rewards, sequels, chances = defaultdict(list), defaultdict(list), {}
    episodes = textbook.episodes_of(log)
    for rows in episodes:
        for row, after in zip(rows, [*rows[1:], {"state": None}], strict=True):
            pair = row["state"], row["action"]
            rewards[pair].append(row["reward"])
            chances[pair] = row["target_prob"]
            if row["step"] + 1 != limit:
                sequels[pair].append(after["state"])
    v = defaultdict(float)
    for _ in range(limit or 200):
        q = {p: np.mean(rewards[p]) + gamma * np.mean([v[s] for s in sequels[p]]) for p in sorted(rewards)}
        v = defaultdict(float)
        for pair, value in q.items():
            v[pair[0]] += chances[pair] * value
    return np.mean([v[rows[0]["state"]] for rows in episodes]), list(v.values()), list(q.values())


@pytest.mark.parametrize(("gamma", "limit"), [(1.0, None), (0.8, None), (0.0, None), (1.0, 4), (0.8, 4)])
def test_the_value_and_tables_are_those_of_the_counts(gamma, limit):
    log = played(150, limit)
    result, (value, v, q) = mclog.estimate(log, estimator="model", gamma=gamma), counted(log, gamma, limit)
    assert (result.target.estimator, result.target.value) == ("model", approx(value))
    assert result.states["value"].to_list() == approx(v)
    assert result.actions["value"].to_list() == approx(q)
    assert result.states["greedy_action"].to_list() == np.reshape(q, (6, 2)).argmax(axis=1).tolist()
    assert result.states["weighted"].equals(mclog.estimate(log, gamma=gamma).states["weighted"])


@pytest.mark.parametrize("limit", [None, 4])
def test_sparse_solves_agree_with_dense_ones(monkeypatch, limit):
    log = played(300, limit)
    dense = mclog.estimate(log, estimator="model").target
    monkeypatch.setattr("mclog.mdp.chains.DENSE_STATES", 0)
    found = mclog.estimate(log, estimator="model").target
    assert (found.value, found.ci_low, found.ci_high) == approx((dense.value, dense.ci_low, dense.ci_high))


def test_a_corridor_too_long_to_iterate_is_factorised():
    steps = np.tile(np.arange(2_000), 6)
    log = pl.DataFrame({"episode": np.arange(len(steps)) // 2_000, "state": steps, "action": 0})
    log = log.with_columns(reward=1.0 + pl.col("episode") % 2, behavior_prob=1.0, target_prob=1.0)
    assert mclog.estimate(log, estimator="model", tables=False).target.estimates["model"] == approx(3_000)


def test_keeping_the_logging_policy_gives_the_mean_return():
    log = played(200).with_columns(state=pl.col("state") + 1)
    kept = pl.DataFrame({"state": range(1, 7), "action": 0, "prob": 1.0, "keep_behavior": True})
    result = mclog.estimate(log, target=kept, estimator="model")
    assert (result.target.estimator, result.target.value) == ("model", approx(result.behavior.value))
    assert result.target.verdict == "inconclusive"


@pytest.mark.parametrize(("gamma", "limit"), [(1.0, None), (0.9, 5)])
def test_it_is_far_more_accurate_than_weights_and_its_intervals_hold(gamma, limit):
    table = accuracy.random_table(0.1, 0, states=6, actions=2)
    truth, usual = (mclog.solve(table, policy=p, gamma=gamma, max_steps=limit) for p in (TARGET, "uniform"))
    logs = accuracy.logs(accuracy.Problem(table, "uniform", TARGET, limit), 500, 40)
    results = [mclog.estimate(log, estimator="model", gamma=gamma) for log in logs]
    targets = [result.target for result in results]
    model, weighted = (
        np.sqrt(np.mean([(target.estimates[name] - truth.value) ** 2 for target in targets]))
        for name in ("model", "weighted")
    )
    assert model < weighted / 2
    assert {target.estimator for target in targets} == {"model"}
    assert np.median([target.width for target in targets]) < 7 * model
    assert sum(holds(target, truth.value) for target in targets) >= 36
    assert sum(holds(target.difference, truth.value - usual.value) for target in targets) >= 36
    for name in ("states", "actions"):
        exact = getattr(truth, name)["value"]
        tables = [getattr(result, name) for result in results]
        assert np.mean([((t["ci_low"] <= exact) & (exact <= t["ci_high"])).mean() for t in tables]) >= 0.9


def test_rewards_near_a_billion_shift_the_value_and_leave_the_interval():
    log = played(500, 5, accuracy.random_table(1e-12, 0, states=6, actions=2))
    names = ["model", "weighted_per_decision", "weighted_doubly_robust"]
    plain, shifted = (
        mclog.estimate(log.with_columns(pl.col("reward") + shift), estimator=names).target
        for shift in (0, 1e9)
    )
    assert shifted.estimator == "model"
    assert [shifted.estimates[name] - 5e9 for name in names] == approx(
        [plain.estimates[n] for n in names], abs=1e-3
    )
    assert shifted.width == approx(plain.width, rel=0.2)


def test_compare_gives_each_target_its_own_estimate_and_finds_the_winner():
    log, other = played(3_000).drop("target_prob"), accuracy.two_actions(0.1, 6)
    policies = sorted([TARGET, other], key=lambda policy: -mclog.solve(TABLE, policy=policy).value)
    names = ["model", "all"]
    result = mclog.compare(log, target=policies, estimator=names, cvar=0.1)
    for found, policy in zip(result.targets, policies, strict=True):
        alone = mclog.estimate(log, target=policy, estimator=names, cvar=0.1).target
        assert found.estimates == approx(alone.estimates)
        assert (found.ci_low, found.ci_high, found.cvar[0.1]) == approx(
            (alone.ci_low, alone.ci_high, alone.cvar[0.1])
        )
    assert result.winner == result.targets[0].name


def test_unfinished_episodes_that_are_left_out_reach_neither_pass():
    log = played(1_000)
    stray = log.head(1).with_columns(pl.col("episode") + 1_000, pl.col("state") + 99, terminated=False)
    whole, found = (
        mclog.estimate(each, estimator=["model", "all"]) for each in (log, pl.concat([log, stray]))
    )
    assert found.unfinished == 1
    assert found.target.estimates == approx(whole.target.estimates)
    assert found.target.width == approx(whole.target.width)


def test_a_counted_value_above_every_return_is_no_fault():
    """Action 1 earns 1, and no logged episode takes it at all of its 20 steps."""
    episode, step = np.divmod(np.arange(4000), 20)
    action = np.random.default_rng(0).integers(2, size=4000)
    columns = {"episode": episode, "step": step, "state": step, "action": action, "reward": action}
    log = pl.DataFrame(columns).with_columns(behavior_prob=0.5)
    result = mclog.estimate(log, target="always:1", estimator="model")
    assert (result.target.estimator, result.target.value) == ("model", approx(20))
    assert "outside_range" not in [note.code for note in result.notes]
