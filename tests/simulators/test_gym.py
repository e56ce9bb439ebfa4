import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv, TaxiEnv
from gymnasium.wrappers import TimeLimit
from polars.testing import assert_frame_equal

import mclog


def test_frozen_lake_agrees_with_its_exact_solution():
    best = mclog.solve("gym:FrozenLake-v1")
    assert best.max_steps == 100 and best.upper_bound == pytest.approx(0.7442, abs=1e-4)
    played = mclog.simulate("gym:FrozenLake-v1", episodes=400, policy=best.policy, seed=1)
    assert abs(played.mean_return - best.value) < 4 * played.standard_error
    assert played.log.filter("truncated")["step"].to_list() == [99] * played.truncated


def test_tuples_go_through_estimate_and_a_policy_file_and_back(tmp_path):
    mclog.simulate("gym:Blackjack-v1", episodes=300, seed=1, output=tmp_path / "log.parquet")
    names = ["state_0", "state_1", "state_2"]
    policy = mclog.estimate(tmp_path / "log.parquet").states.select(*names, action="greedy_action")
    policy.write_csv(tmp_path / "policy.csv")
    options = {"episodes": 300, "seed": 2, "policy": tmp_path / "policy.csv"}
    with pytest.raises(mclog.MclogError, match="no row for state state_0="):
        mclog.simulate("gym:Blackjack-v1", **options)
    log = mclog.simulate("gym:Blackjack-v1", missing_states="uniform", **options).log.unnest("state")
    known = log.join(policy, on=names)
    assert known.height > 100 and (known["action"] == known["action_right"]).all()
    assert set(log.join(policy, on=names, how="anti")["behavior_prob"]) == {0.5}


def test_vectors_are_lists_and_a_seed_repeats():
    log = mclog.simulate("gym:CartPole-v1", episodes=3, seed=1, max_steps=5, target="uniform").log
    assert log["state"].list.len().to_list() == [4] * 15
    assert log["truncated"].to_list() == ([False] * 4 + [True]) * 3
    env = gymnasium.make("CartPole-v1")
    assert_frame_equal(log, mclog.simulate(env, episodes=3, seed=1, max_steps=5, target="uniform").log)


def test_a_wrapper_that_changes_the_problem_is_not_solved_past():
    env = gymnasium.make("CliffWalking-v1")
    assert mclog.solve(env).value == pytest.approx(-13)
    with pytest.raises(mclog.MclogError, match="wrapper TransformReward"):
        mclog.solve(gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward))


def test_learning_keeps_the_logs_first_visit_means():
    result = mclog.simulate("gym:Blackjack-v1", episodes=300, seed=1, learn="epsilon-greedy")
    table = mclog.estimate(result.log).actions.select(result.actions.columns)
    assert_frame_equal(table, result.actions, check_dtypes=False)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gym:Nothing-v0", {}, "gym:Nothing-v0"),
        ("gym:Pendulum-v1", {"learn": "epsilon-greedy"}, "needs discrete actions"),
        ("gym:Pendulum-v1", {"policy": lambda states: [1, 2]}, "must give an action of Box"),
        ("gym:CartPole-v1", {"learn": "epsilon-greedy"}, "observations must be discrete"),
        ("gym:FrozenLake-v1", {"start": 3}, "cannot be placed"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(mclog.MclogError, match=message):
        mclog.simulate(name, **options)


@pytest.mark.parametrize("limits", [[20], [20, 50], [50, 20]])
def test_the_tightest_of_any_time_limits_is_solved(limits):
    env = FrozenLakeEnv()
    for limit in limits:
        env = TimeLimit(env, limit)
    best = mclog.solve(env)
    assert best.max_steps == 20
    assert best.value == mclog.solve("gym:FrozenLake-v1", max_steps=20).value < 0.2


def test_max_steps_replaces_the_limits_of_an_object_and_leaves_them_as_they_were():
    env, up = (
        TimeLimit(gymnasium.make("CliffWalking-v1", max_episode_steps=3), 4),
        dict.fromkeys(range(48), 0),
    )
    for max_steps, steps in ((7, 7), (2, 2), (None, 3)):
        assert mclog.simulate(env, episodes=1, policy=up, max_steps=max_steps).steps == steps
    assert mclog.solve(env, policy=up, max_steps=7).value == -7


class Taxed(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward / 2, *rest


class Impatient(FrozenLakeEnv):
    def reset(self, **options):
        self.clock = 0
        return super().reset(**options)

    def step(self, action):
        self.clock += 1
        return *super().step(action)[:3], self.clock == 30, {}


class Unsteady(FrozenLakeEnv):
    """Every outcome that it gives is listed, but not with its true probability."""

    def step(self, action):
        _, self.s, reward, terminated = self.P[self.s][action][self.np_random.choice([0, 0, 0, 1, 2])]
        return self.s, reward, terminated, False, {}


class Misplaced(FrozenLakeEnv):
    def reset(self, **options):
        super().reset(**options)
        self.s = 1
        return self.s, {}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TaxiEnv(fickle_passenger=True), "fickle passenger"),
        (Taxed, "reward 0.5 and the end"),
        (Impatient, "a truncation"),
        (Unsteady, "with probability 0.[36]"),
        (Misplaced, "reset gave state 1"),
    ],
)
def test_an_environment_that_disagrees_with_its_table_is_refused(make, message):
    with pytest.raises(mclog.MclogError, match=f"{message}.*no exact solution"):
        mclog.solve(make())


def test_a_function_acts_on_continuous_states():
    def lean(states):
        return (states["state"].list.get(2) + states["state"].list.get(3) > 0).cast(int)

    log = mclog.simulate("gym:CartPole-v1", episodes=1, seed=1, policy=lean, target=lean, max_steps=60).log
    assert log.height == 60 and (log["action"] == lean(log)).all() and set(log["target_prob"]) == {1}


def test_box_actions_are_logged_with_their_densities():
    options = {"episodes": 200, "max_steps": 2, "seed": 1}
    log = mclog.simulate("gym:Pendulum-v1", target=lambda states: [5.0], **options).log
    assert log["behavior_prob"].unique().to_list() == [0.25]
    assert log["target_action"].unique().to_list() == [[2.0]]

    log = mclog.simulate("gym:Pendulum-v1", policy=lambda states: [1.0], epsilon=0.5, **options).log
    torques = np.ravel(log["action"].to_list())
    assert (torques.min(), torques.max()) == pytest.approx((-0.5, 1.5), abs=0.05)
    assert log["behavior_prob"].unique().to_list() == [0.5]
    assert (
        "behavior_prob" not in mclog.simulate("gym:Pendulum-v1", policy=lambda states: [1.0], **options).log
    )


class OneStep(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, reward):
        self.reward = reward

    def reset(self, seed=None, options=None):
        return np.True_, {}

    def step(self, action):
        return 0, self.reward, True, False, {}


def test_a_truth_value_is_logged_as_the_discrete_state_that_it_equals():
    assert mclog.simulate(OneStep(1), episodes=2).log["state"].to_list() == [1, 1]


@pytest.mark.parametrize("reward", [None, np.ones(2), np.inf])
def test_a_reward_is_one_finite_number(reward):
    with pytest.raises(mclog.MclogError, match="episode 0, step 0: the reward must be a finite number"):
        mclog.simulate(OneStep(reward), episodes=1)
