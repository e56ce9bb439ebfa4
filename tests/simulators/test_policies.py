"""Policies as `mclog improve` writes them: with bins, kept behaviour, provenance, and states left out."""

import json

import gymnasium
import polars as pl
import pytest

import mclog

SIDES = ["[-inf, 0)", "[0, inf)"]
SUMS = ["[-inf, 20)", "[20, inf)"]
LEARNED_FROM = f"mclog/1 holdout=0.3 seed=0 log={0:016x} ids={0:016x} by_id={0:0128x}"


def learned(columns, bins):
    return pl.DataFrame(columns).with_columns(
        learned_from=pl.lit(LEARNED_FROM), bins=pl.lit(json.dumps(bins))
    )


@pytest.mark.parametrize("name", ["state", "obs"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_binned_policy_balances_the_pole(name, suffix, tmp_path):
    rows = [
        (SIDES[0], SIDES[0], 0, 1.0, False),
        (SIDES[1], SIDES[0], 0, 1.0, False),
        (SIDES[1], SIDES[1], 1, 1.0, False),
        (SIDES[0], SIDES[1], 0, 0.25, True),
        (SIDES[0], SIDES[1], 1, 0.75, True),
    ]
    angle, spin = f"{name}[2]", f"{name}[3]"
    table = pl.DataFrame(rows, [angle, spin, "action", "prob", "keep_behavior"], orient="row")
    path = tmp_path / f"policy.{suffix}"
    getattr(learned(table, {angle: [0], spin: [0]}), f"write_{suffix}")(path)
    log = mclog.simulate("gym:CartPole-v1", episodes=5, seed=1, policy=path).log
    sides = [pl.Series(SIDES).gather((log["state"].list.get(at) >= 0).cast(int)) for at in (2, 3)]
    expected = {row[:3]: row[3] for row in rows}
    assert log["behavior_prob"].to_list() == [
        expected[key] for key in zip(*sides, log["action"], strict=True)
    ]
    assert set(log["behavior_prob"]) == {0.25, 0.75, 1.0}
    assert mclog.estimate(log, target=path).target.mean_weight == pytest.approx(1)


def test_a_bin_that_the_policy_lacks():
    policy = learned({"state[3]": SIDES[:1], "action": 0}, {"state[3]": [0]})
    options = {"episodes": 3, "seed": 1, "policy": policy}
    with pytest.raises(mclog.MclogError, match=r"state\[3\]=\[0, inf\).*--missing-states uniform"):
        mclog.simulate("gym:CartPole-v1", **options)
    log = mclog.simulate("gym:CartPole-v1", missing_states="uniform", **options).log
    assert (log["behavior_prob"] == 1 - 0.5 * (log["state"].list.get(3) >= 0).cast(float)).all()


@pytest.mark.parametrize("env", ["gym:MountainCar-v0", "blackjack", "loop"])
def test_bins_of_another_problem_are_not_missing_states(env):
    policy = learned({"state[3]": SIDES, "action": [0, 1]}, {"state[3]": [0]})
    with pytest.raises(mclog.MclogError, match="learned on another problem"):
        mclog.simulate(env, policy=policy, missing_states="uniform")


@pytest.mark.parametrize("all_fields", [False, True])
def test_a_binned_field_is_solved_and_played(all_fields):
    policy = learned({"player_sum": SUMS, "action": ["hit", "stick"]}, {"player_sum": [20]})
    if all_fields:
        others = mclog.solve("blackjack").states.select("dealer_card", "usable_ace").unique()
        policy = policy.join(others, how="cross")
    assert mclog.solve("blackjack", policy=policy).value == pytest.approx(-0.353554, abs=5e-7)
    log = mclog.simulate("blackjack", episodes=200, seed=1, policy=policy).log
    assert ((log["state"].struct["player_sum"] >= 20) == (log["action"] == "stick")).all()


def test_a_binned_number_may_have_had_another_name():
    policy = learned({"obs": ["[-inf, 8)", "[8, inf)"], "action": [1, 2]}, {"obs": [8]})
    plain = {state: 1 + (state >= 8) for state in range(16)}
    assert (
        mclog.solve("gym:FrozenLake-v1", policy=policy).value
        == mclog.solve("gym:FrozenLake-v1", policy=plain).value
    )


def test_a_misspelled_field_does_not_make_a_coarser_policy():
    policy = pl.DataFrame({"player_sum": range(12, 22), "dealer": 2, "usable_ace": True, "action": "hit"})
    with pytest.raises(
        mclog.MclogError, match=r"the problem's state needs a column for dealer_card"
    ) as error:
        mclog.solve("blackjack", policy=policy)
    assert "--state" not in str(error.value)


class Clashing(gymnasium.Env):
    """Its fields have the names of a result's columns."""

    observation_space = gymnasium.spaces.Dict(
        value=gymnasium.spaces.Discrete(2), action=gymnasium.spaces.Discrete(2)
    )
    action_space = gymnasium.spaces.Discrete(2, start=5)

    def reset(self, seed=None, options=None):
        return {"value": 0, "action": 1}, {}

    def step(self, action):
        return {"value": 1, "action": 1}, action, True, False, {}


def test_fields_are_named_as_a_log_names_them():
    result = mclog.simulate(Clashing(), episodes=100, seed=1, learn="epsilon-greedy")
    table = mclog.estimate(result.log).actions.select(result.actions.columns)
    assert table.columns[:2] == ["state_value", "state_action"]
    assert table.rows() == result.actions.rows()
    again = mclog.simulate(Clashing(), episodes=100, seed=1, policy=result.policy).log
    assert set(again.filter(action=6)["behavior_prob"].round(9)) == {0.95}


def test_what_improve_writes_beats_random_play(tmp_path):
    path = tmp_path / "policy.csv"
    random = mclog.simulate("gym:CartPole-v1", episodes=500, seed=1)
    mclog.improve(random.log, bins={"state[2]": [0], "state[3]": [-0.5, 0, 0.5]}, output=path)
    played = mclog.simulate("gym:CartPole-v1", episodes=5, seed=2, policy=path)
    assert played.mean_return > 3 * random.mean_return
    mclog.improve(mclog.simulate("blackjack", episodes=2000, seed=1).log, output=path)
    exact = mclog.solve("blackjack", policy=path, missing_states="uniform").value
    assert exact > mclog.solve("blackjack", policy="uniform").value + 0.2


def test_a_function_is_played_and_solved_like_its_table():
    def stick_at_20(states):
        stick = (states["player_sum"] >= 20).cast(float)
        return {"stick": stick, "hit": 1 - stick}

    assert mclog.solve("blackjack", policy=stick_at_20).value == pytest.approx(-0.353554, abs=5e-7)
    by_function, by_table = (
        mclog.simulate("blackjack", episodes=50, seed=1, policy=policy, target=policy, epsilon=0.2).log
        for policy in (stick_at_20, "data/stick_at_20.csv")
    )
    assert by_function.equals(by_table)
    with pytest.raises(mclog.MclogError, match=r"fold|do not exist there"):
        mclog.solve("blackjack", policy=lambda states: ["hit", "fold"] * 100)


def test_a_classifier_is_given_states_as_it_was_fitted_on_them():
    from sklearn.tree import DecisionTreeClassifier

    sums = pl.DataFrame({"player_sum": [19, 20]})
    sticks = DecisionTreeClassifier().fit(sums.to_pandas(), ["hit", "stick"])
    assert mclog.solve("blackjack", policy=sticks).value == pytest.approx(-0.353554, abs=5e-7)
    with pytest.raises(mclog.MclogError, match=r"fitted on player_sum, which the state \(state\) lacks\.$"):
        mclog.solve("loop", policy=sticks)

    leans = DecisionTreeClassifier().fit([[0, 0, -1, 0], [0, 0, 1, 0]], [0, 1])
    log = mclog.simulate("gym:CartPole-v1", episodes=1, seed=1, policy=leans, max_steps=20).log
    assert log["action"].to_list() == (log["state"].list.get(2) > 0).to_list()
    with pytest.raises(mclog.MclogError, match="needs discrete actions"):
        mclog.simulate("gym:Pendulum-v1", episodes=1, policy=leans)
