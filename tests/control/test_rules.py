"""Rules on features: how they are read, and what is learned where states never repeat."""

import accuracy
import improve as benchmark
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx

import mclog
from mclog import MclogError

STATES = pl.DataFrame(
    {
        "x": [1.0, 2.0, 2.5, None, float("nan")],
        "the land": ["a", 'b, and "c"', None, "a", "z"],
        "v": [[0, 1], [0, 2], [0, 3], [0], [0, 5]],
    }
)
# Each row's reward is its own power of 2.
LOG = pl.DataFrame({"state": STATES.to_struct(), "reward": [1, 2, 4, 8, 16]}).with_columns(
    action=pl.lit("go"), propensity=0.5
)


def rows_that_meet(rule):
    policy = pl.DataFrame({"rule": [rule, "always"], "action": ["go", "stay"]})
    total = round(
        mclog.estimate(LOG, bandit=True, tables=False, target=policy).target.estimates["ordinary"] * 2.5
    )
    return [row for row in range(5) if total >> row & 1]


@pytest.mark.parametrize(
    ("rule", "rows"),
    [
        ("x <= 2", [0, 1]),
        ("x>2e0", [2]),
        ("(x <= 1 or missing)", [0, 3, 4]),
        ("x is present and v[1] > 1", [1, 2]),
        ("v[1] is missing", [3]),
        ("v[7] > 0", []),
        ('"the land" in ["a", "b, and \\"c\\""] and x > -1', [0, 1]),
        ('"the land" not in ["a"]', [1, 2, 4]),
    ],
)
def test_a_rule_means_what_it_says(rule, rows):
    assert rows_that_meet(rule) == rows


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("x < 2", "cannot be read"),
        ("x <= 2 and", "cannot be read"),
        ("x <= 2 or x > 3", "cannot be read"),
        ("x <= 1.2.3", "cannot be read"),
        ("y <= 2", "has a rule on y"),
        ('"the land" > 2', "holds text"),
        ('x in ["1"]', "holds numbers"),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(rule, message):
    with pytest.raises(MclogError, match=message):
        rows_that_meet(rule)


def test_a_state_may_be_called_rule():
    log = pl.DataFrame({"rule": ["a", "b"], "action": [0, 1], "reward": [1, 3], "propensity": 0.5})
    assert mclog.estimate(log, bandit=True, state="rule", target=log["rule", "action"]).target.value == 2


def test_learned_rules_keep_the_gain_and_travel_in_their_file(tmp_path):
    bandit = benchmark.BANDITS["countries and gaps"]
    result = mclog.improve(log := bandit.log(0), output=tmp_path / "rules.csv")
    gain, most = bandit.gains(result.policy)
    assert result.method == "rules" and gain > 0.9 * most and result.states <= 4
    assert result.changes["margin"].is_between(0, 0.25).all()
    assert result.holdout.target.difference.ci_low < gain < result.holdout.target.difference.ci_high
    again = mclog.estimate(log, target=tmp_path / "rules.csv")
    assert (again.episodes, again.target.value) == approx(
        (result.holdout.episodes, result.holdout.target.value)
    )
    assert_frame_equal(mclog.improve(log.reverse()).policy, result.policy)


def test_a_logger_that_no_tree_can_match_is_kept():
    result = mclog.improve(benchmark.BANDITS["a logger that no tree can match (0.2)"].log(0))
    assert result.kept_states == result.states and result.notes[0].code == "no_evidence"


def test_rules_keep_to_the_actions_on_offer():
    log = benchmark.BANDITS["three rules"]._replace(rows=6_000).log(0)
    # The first action is withdrawn from some rows that did not take it.
    withdrawn = (pl.col("action") > 0) & (pl.col("episode") % 3 == 0)
    result = mclog.improve(
        log.with_columns(available=pl.int_ranges(withdrawn.cast(int), 3)), epsilon=0.1, holdout=0
    )
    assert result.kept_states < result.states and set(result.policy["action"]) == {1, 2}
    assert result.policy.group_by("rule").agg(pl.sum("prob"))["prob"].to_list() == approx([1] * result.states)


def test_a_simulator_acts_by_rules():
    env = pl.DataFrame(
        [(s, a, None, 1, s * a) for s in (1, 2, 3) for a in (0, 1)], accuracy.COLUMNS, orient="row"
    )
    env, policy = (
        env.with_columns(start_prob=1 / 3),
        pl.DataFrame({"rule": ["obs <= 2", "always"], "action": [1, 0]}),
    )
    assert mclog.solve(env, policy=policy).value == approx(1)


def test_rules_learned_from_random_play_balance_a_pole(monkeypatch):
    monkeypatch.delattr("mclog.estimators.fitted_model.Simulator")  # which only --estimator model may use
    random = mclog.simulate("gym:CartPole-v1", episodes=300, seed=1)
    policy = mclog.improve(random.log).policy
    played = mclog.simulate("gym:CartPole-v1", policy=policy, episodes=5, seed=2)
    assert played.mean_return > 3 * random.mean_return
    # The simulator remembers each region's action, which must be the one that the log's reader finds.
    target = mclog.estimate(played.log, target=policy).target
    assert target.estimates["ordinary"] == approx(played.mean_return)
