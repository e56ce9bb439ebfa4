"""The default is sharp where it may be, and each of its safeguards is needed."""

import intervals
import known_values as known
import numpy as np
import polars as pl
import pytest
import textbook
from intervals import holds
from pytest import approx

import mclog


def drawn(problem, episodes, seed=0):
    return problem.play(np.random.default_rng(seed), episodes)


def scored(problem, episodes, seed=0, **options):
    return mclog.estimate(drawn(problem, episodes, seed), **problem.options, **options)


def codes(result):
    return [note.code for note in result.notes]


def numbers(result):
    values = result.behavior, result.target, result.target.difference
    return [number for value in values for number in (value.value, value.ci_low, value.ci_high)]


@pytest.mark.parametrize("name", [name for name, (_, size) in intervals.LIGHT.items() if size < 1e6])
def test_with_light_weights_it_is_about_as_sharp_as_a_z_test(name):
    shares = intervals.trial(*intervals.LIGHT[name], runs=3, rival=True)
    assert 0.9 < shares["width"] < 1.4


def test_it_reads_an_a_b_test_as_the_difference_of_its_arms():
    log = drawn(intervals.LIGHT["the same with revenue"][0], 200_000)
    target = mclog.estimate(log).target
    assert (target.estimator, target.verdict) == ("weighted", "worse")
    assert target.value == approx(log.filter(target_prob=1)["reward"].mean())


@pytest.mark.parametrize("estimator", ["weighted", "ordinary", "per_decision", "weighted_per_decision"])
def test_every_estimator_has_the_sharp_interval(estimator):
    problem = known.prize(1, 0.5, 1, 0.02, 0.01)
    assert scored(problem, 30_000, estimator=estimator).target.difference.width < 0.0035


def test_the_width_grows_smoothly_away_from_the_logging_policy():
    chances = np.linspace(0.55, 0.8, 26)
    widths = np.array([scored(known.adding(20, 0.5, pi, 1.0), 500).target.difference.width for pi in chances])
    assert widths[-1] > 10 * widths[0]
    assert (widths[1:] / widths[:-1]).min() > 0.95 and (widths[1:] / widths[:-1]).max() < 1.6


def test_rewards_near_a_billion_move_the_values_and_not_the_widths():
    log = drawn(known.adding(5, 0.5, 0.6, 1.0), 500)
    near, far = (mclog.estimate(log.with_columns(pl.col("reward") + lift)) for lift in (0, 1e9))
    assert np.array(numbers(far)) - np.repeat([5e9, 5e9, 0], 3) == approx(numbers(near), abs=1e-4)


def test_order_and_split_change_nothing(tmp_path, request):
    log = textbook.random_log(3, episodes=200, longest=4)
    log = log.with_columns(user=pl.col("episode") % 37, sample_weight=1 + pl.col("episode") % 3)
    whole = mclog.estimate(log, gamma=0.9, by="state")
    request.getfixturevalue("tiny_batches")
    log.sample(fraction=1, shuffle=True, seed=0).write_parquet(tmp_path / "log.parquet", row_group_size=40)
    parts = mclog.estimate(tmp_path / "log.parquet", gamma=0.9, by="state")
    assert numbers(parts) == approx(numbers(whole), rel=1e-9)
    assert parts.segments.drop("verdict").to_numpy() == approx(whole.segments.drop("verdict").to_numpy())


def test_a_rare_arm_with_no_click_yet_is_not_called_worse():
    arm = np.arange(2_000) < 100
    log = known.log_of(np.ones(2_000, int), arm, 1.0 * (np.arange(2_000) >= 1_985), 0.05, 1)
    assert mclog.estimate(log).target.verdict == "inconclusive"


def test_a_target_is_not_called_better_because_the_arm_that_it_drops_has_no_click_yet():
    log = known.log_of(np.ones(1_000, int), np.arange(1_000) < 900, 1.0 * (np.arange(1_000) < 12), 0.9, 1)
    assert mclog.estimate(log).target.verdict == "inconclusive"


@pytest.mark.parametrize("given", ["column", "table", "function"])
def test_mass_on_an_unlogged_action_is_allowed_for_though_no_deficit_shows(given):
    problem, chances = known.unlogged(0.04), {0: 0.76, 1: 0.2, 2: 0.04}
    function = lambda states: {action: np.full(len(states), p) for action, p in chances.items()}  # noqa: E731
    target = {"column": None, "table": {0: chances}, "function": function}[given]
    result = scored(problem, 1_000, seed=1, target=target, tables=given == "column")
    assert result.target.mean_weight > 0.96 and "unlogged_actions" in codes(result)
    assert holds(result.target.difference, problem.target - problem.behavior)
    assert result.target.difference.ci_low > -0.03
    assert result.states is None or result.states["ci_high"][0] > result.target.value + 0.05


def test_actions_that_small_states_lack_by_chance_cost_nothing():
    log = drawn(known.many_actions(300, 20), 3_000)
    by_state, pooled = (mclog.estimate(each, bandit=True) for each in (log, log.drop("state", "action")))
    assert "unlogged_actions" in codes(by_state)
    assert by_state.target.difference.width == approx(pooled.target.difference.width, rel=0.1)


def test_a_significant_deficit_of_weight_is_allowed_for_and_noted():
    problem = known.unlogged(0.08)
    log = drawn(problem, 10_000).drop("state", "action")
    result = mclog.estimate(log, bandit=True)
    assert holds(result.target, problem.target) and "missing_weight" in codes(result)
    assert "missing_weight" in codes(mclog.check(drawn(known.forced(0.08), 10_000)))


def test_rows_with_a_forced_action_say_nothing_of_the_others():
    assert intervals.trial(known.forced(0.08), 200, runs=10)["difference"] >= 0.9


def test_targets_on_different_unlogged_actions_make_no_false_winner():
    assert intervals.false_winners(20_000, runs=2) == 0


def test_weight_that_two_targets_both_lack_may_earn_opposite_returns():
    log = drawn(known.prize(1, 0.5, 0.5, 0.3, 0.5), 20_000)
    better = np.random.default_rng(0).random(20_000) < 0.5  # the draw of the actions
    log = log.with_columns(one=np.where(better, 0.65, 0.3), other=np.where(better, 0.55, 0.4))
    second = mclog.compare(log, target=["one", "other"]).targets[1]
    assert second.shortfall.value < -0.01 and second.shortfall.ci_high > 0.02


def test_close_targets_are_told_apart_by_their_own_difference():
    log = drawn(known.prize(1, 0.5, 0.9, 0.3, 0.6), 5_000)
    log = log.with_columns(bolder=0.5 + 1.01 * (pl.col("target_prob") - 0.5))
    assert mclog.compare(log, target=["target_prob", "bolder"]).winner == "bolder"


def test_segments_hold_together():
    log = drawn(known.prize(1, 0.5, 1, 0.3, 0.3), 20_000).with_columns(part=pl.col("episode") % 100)
    assert set(mclog.estimate(log, by="part").segments["verdict"]) == {"inconclusive"}


@pytest.mark.parametrize("greed", [0, 0.05])
def test_tables_of_truncated_episodes_are_of_the_uncut_task(greed):
    held, width = intervals.truncated_rows(greed, 500, runs=4)
    assert held >= 0.9 and width < 1.5


def test_the_other_columns_of_truncated_tables_keep_their_definitions():
    log = known.Chain(20, 0.05).play(np.random.default_rng(0), 50)
    cut, ended = (mclog.estimate(each, gamma=0.9) for each in (log, log.drop("truncated")))
    kept = ["visits", "mean_return", "ordinary", "weighted"]
    assert cut.actions[kept].equals(ended.actions[kept])
    assert {"truncated_tables", "all_truncated"} <= set(codes(cut))
    assert any("until the cut" in note.message for note in mclog.estimate(log).notes)


def test_a_row_borrows_the_tail_of_the_whole_log():
    held, width = intervals.skewed_rows(
        known.prize(1, 0.5, 0.5, 1, 1, known.lognormal(1.3)), 20, 3, target=False
    )
    assert held >= 0.96 and width < 6


def test_an_infinite_variance_opens_that_end_unless_a_range_is_given():
    problem = intervals.LACKING["Pareto(1.16) prizes"]
    result = scored(problem, 5_000)
    assert result.behavior.ci_low > 0 and result.behavior.ci_high is None and "heavy_tail" in codes(result)
    assert result.target.difference.ci_high is None
    assert scored(problem, 5_000, return_range=(0, 1e6)).behavior.ci_high < 1e4


def test_a_cluster_of_jackpots_is_no_infinite_variance():
    rng = np.random.default_rng(0)
    reward = rng.normal(size=2_000) + 1_000 * (rng.random(2_000) < 0.08)
    assert mclog.estimate(pl.DataFrame({"reward": reward}), bandit=True).behavior.width < 30


def test_values_that_rest_on_nothing_are_null_and_unranked_with_one_note():
    log = drawn(known.surviving(0.5, 0.5, 0.001, 0.03), 200).with_row_index()
    good = pl.Series(np.random.default_rng(0).random(log.height) < 0.5)
    targets = {name: pl.when(good).then(p).otherwise(1 - p) for name, p in {"a": 0.99, "b": 0.98}.items()}
    log = log.with_columns(**targets).filter(pl.len().over("episode") > 30).drop("index")
    result = mclog.compare(log, target=["a", "b", "behavior_prob"])
    assert result.ranking["rank"].to_list() == [1, 2, None, None]
    last = result.targets[-1]
    assert (last.rank, last.value, last.difference.value) == (None, None, None)
    assert last.estimates["weighted"] > 30 and codes(result) == ["no_value"]


def test_one_episode_of_many_cannot_be_the_value():
    log = pl.DataFrame(
        {"reward": np.arange(50.0), "behavior_prob": 0.02, "target_prob": [0.9] + [0.001] * 49}
    )
    result = mclog.estimate(log, bandit=True)
    assert result.target.value is None and "one episode holds 95%" in str(result)


def test_a_value_outside_every_return_is_noted():
    log = pl.DataFrame({"reward": [9.0, 10, 10], "behavior_prob": [0.5, 0.5, 0.2], "target_prob": 0.8})
    assert "outside_range" in codes(mclog.estimate(log, bandit=True, estimator="ordinary"))
    assert "outside_range" not in codes(mclog.estimate(log, bandit=True))


def test_a_tie_is_shown():
    log = pl.DataFrame({"state": "A", "action": ["x", "y"], "reward": 1.0})
    assert "x (tie)" in str(mclog.estimate(log, bandit=True))


def test_a_score_at_the_end_may_pass_every_logged_return():
    assert intervals.trial(known.scored_at_the_end(20, 0.5, 0.75), 60, runs=10)["target"] >= 0.9


def test_an_arm_whose_few_returns_are_alike_borrows_the_spread_of_the_log():
    reward = np.append(np.zeros(100), np.tile([-1.0, 1.0], 950))
    assert mclog.estimate(known.log_of(np.ones(2_000, int), reward == 0, reward, 0.05, 1)).target.width > 0.03


def test_a_value_beyond_every_logged_return_still_has_room_above_it():
    log = drawn(known.adding(20, 0.5, 0.9), 10_000).filter(pl.col("reward").sum().over("episode") < 18)
    target = mclog.estimate(log).target
    assert target.value > 17 and target.ci_high > 18
