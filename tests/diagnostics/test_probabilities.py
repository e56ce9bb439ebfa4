"""The test of whether logged probabilities chose the actions: its false alarms, and what it catches."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from diagnostics import logs

import mclog
from mclog.diagnostics import bets


def codes(log, **options):
    return [problem.code for problem in mclog.check(log, **options).problems]


def test_at_most_one_sound_log_in_a_hundred_raises_an_alarm():
    counts = dict.fromkeys(logs.SOUND, 25) | {
        logs.tiny: 200,
        logs.sampled_by_outcome: 8,
        logs.sticky_users: 8,
    }
    alarms = {kind.__name__: logs.alarms(kind, count) for kind, count in counts.items()}
    assert sum(alarms.values()) <= sum(counts.values()) / 100
    assert max(alarms.values()) <= 2, alarms


@pytest.mark.parametrize("decimals", [2, 3, 4])
def test_rounding_is_no_fault_however_long_the_log(decimals):
    log = logs.tabular(np.random.default_rng(decimals), 300_000, 5, 8, 0.5)
    chances = pl.col("behavior_prob", "target_prob")
    log = log.with_columns(chances.round(decimals)).with_columns(
        pl.col("behavior_prob").clip(10.0**-decimals)
    )
    assert codes(log) == []


def test_no_packing_bet_has_a_mean_above_one():
    """Exactly, for every policy of three actions on a grid, as logged in full or to two decimals."""
    payoffs = np.array(list(bets.packings(np.arange(bets.LEVELS + 1))))
    for first, second in product(np.linspace(0, 1, 61), repeat=2):
        if first + second <= 1:
            policy = np.array([first, second, 1 - first - second]).clip(0)
            for logged in (policy, policy.round(2)):
                assert (payoffs[:, bets.levels(logged)] @ policy).max() <= 1 + 1e-12


@pytest.mark.parametrize("by", [1, -1])
@pytest.mark.parametrize("kind", [logs.tabular, logs.heavy_tailed, logs.drifting, logs.continuous])
def test_probabilities_shifted_by_a_row_are_caught(kind, by):
    log = kind(np.random.default_rng(1)).drop("target_prob", strict=False)
    assert codes(log) == []
    assert codes(logs.shifted(log, by)) == ["too_frequent_action"]


def test_a_learners_log_passes_until_it_is_shifted():
    log = mclog.simulate("blackjack", episodes=5000, learn="epsilon-greedy", seed=1).log
    assert codes(log) == []
    assert codes(logs.shifted(log)) == ["too_frequent_action"]


@pytest.mark.parametrize(("actions", "sharpness"), list(product([2, 3], [0.05, 0.5, 3])))
def test_a_greedy_policy_that_logs_its_softmax_is_caught_with_no_state(actions, sharpness):
    chances = logs.softmax(np.random.default_rng(0).normal(size=(3000, actions)) * sharpness)
    log = pl.DataFrame({"action": chances.argmax(axis=1), "reward": 0.0, "behavior_prob": chances.tolist()})
    assert codes(log, bandit=True) == ["too_few_unlikely_actions"]


def test_certainty_is_a_fault_only_with_two_actions_in_a_state():
    log = pl.DataFrame({"state": ["a", "b", "b"], "action": [0, 1, 1], "reward": 1.0, "behavior_prob": 1.0})
    result = mclog.check(log, bandit=True)
    assert result.trusted
    assert [note.code for note in result.notes] == ["no_exploration"]
    (problem,) = mclog.check(log.with_columns(action=pl.Series([0, 1, 2])), bandit=True).problems
    assert (problem.code, problem.count, problem.first) == ("always_certain", 1, "1, 2 where state=b")
    logarithms = log.drop("behavior_prob").with_columns(action=pl.Series([0, 1, 2]), action_logp=0.0)
    assert codes(logarithms, bandit=True) == ["always_certain"]


def test_a_fault_in_one_state_of_many_is_found_and_named():
    log = logs.tabular(np.random.default_rng(2), 40_000, 100, 2, 5.0).drop("target_prob")
    wrong = pl.when(state=37, action=1).then(0.1).otherwise("behavior_prob")
    (problem,) = mclog.check(log.with_columns(behavior_prob=wrong)).problems
    assert problem.first == "action 1 where state=37"


def test_a_target_column_that_is_not_of_the_logged_action_is_caught():
    log = logs.tabular(np.random.default_rng(3), 2000, 5, 3, 5.0).with_columns(target_prob=0.8)
    assert codes(log) == ["ratio_above_one"]


def test_fixed_probabilities_that_exceed_one_get_a_note():
    actions = np.random.default_rng(4).integers(4, size=400)
    result = mclog.check(pl.DataFrame({"action": actions, "reward": 0.0, "behavior_prob": 0.5}), bandit=True)
    assert result.trusted
    assert "add up to 2 in the log" in result.notes[0].message


@pytest.mark.parametrize("kind", [logs.drifting, logs.continuous])
def test_the_finding_does_not_depend_on_how_the_work_is_split(kind, request):
    log = logs.shifted(kind(np.random.default_rng(5))[-1000:])
    whole = mclog.check(log).problems
    request.getfixturevalue("tiny_batches")
    assert whole and mclog.check(log).problems == whole


def verdicts(log, **options):
    """The verdict and the lower ends of the intervals, from each command."""
    targets = [
        mclog.estimate(log, target="uniform", **options).target,
        mclog.estimate(log, target="uniform", tables=False, **options).target,
        *mclog.compare(log, target=["uniform", "always:0"], **options).targets,
    ]
    return {(target.verdict, target.ci_low, target.difference.ci_low) for target in targets}


NO_VERDICT = {("inconclusive", None, None)}


@pytest.mark.parametrize("kind", [logs.drifting, logs.continuous])
def test_no_command_gives_a_verdict_on_a_shifted_column(kind):
    log = logs.shifted(kind(np.random.default_rng(6)).drop("target_prob", strict=False))
    assert verdicts(log) == NO_VERDICT
    said = " ".join(note.message for note in mclog.estimate(log, target="uniform").notes)
    assert "shifted by a row: each action's probability is on the next row" in said
    if kind is logs.drifting:
        assert mclog.improve(log).holdout.target.ci_low is None
        assert mclog.report(log, target="uniform").estimate.target.ci_low is None


def test_certainty_gets_no_verdict():
    log = pl.DataFrame({"state": "s", "action": [0, 1] * 50, "reward": [1, 0] * 50, "behavior_prob": 1.0})
    assert verdicts(log, bandit=True) == NO_VERDICT


def trial(low, high, steps):
    rng = np.random.default_rng(7)
    risk = np.floor(rng.random(1500) * steps) / steps
    chance = low + (high - low) * risk
    treated = 1 * (rng.random(1500) < chance)
    return pl.DataFrame({"state": risk, "action": treated, "reward": risk, "propensity_score": chance})


@pytest.mark.parametrize(
    "log", [(0.3, 0.3, 1), (0.7, 0.7, 1), (0.44, 0.68, 2), (0.1, 0.9, 1e9), (0.6, 0.9, 1e9)]
)
def test_the_probability_of_treatment_is_refused_until_it_is_named_so(log):
    log, options = trial(*log), {"bandit": True, "target": "always:0"}
    with pytest.raises(mclog.MclogError, match=r"of action 1, whichever.*--treatment-prob propensity_score"):
        mclog.estimate(log, **options)
    assert codes(log, **options) == ["refused"]
    assert codes(log, treatment_prob="propensity_score", **options) == []
    own = log.with_columns(propensity_score=(1 - pl.col("action") - pl.col("propensity_score")).abs())
    assert codes(own, **options) == []
    with pytest.raises(mclog.MclogError, match="Use --behavior-prob propensity_score"):
        mclog.estimate(own, treatment_prob="propensity_score", **options)


@pytest.mark.parametrize("target", [0.15, 1.0])
def test_rounding_that_biases_the_value_is_named(target):
    log = logs.epsilon_greedy(np.random.default_rng(8), 20_000, 0.1, target)
    assert codes(log) == []
    log = log.with_columns(pl.col("behavior_prob").round(2))
    (problem,) = mclog.check(log).problems
    assert (problem.code, "Rounding to 2 decimals" in problem.message) == ("rounded_probabilities", True)
    assert mclog.estimate(log).target.ci_low is None


@pytest.mark.parametrize("actions", [3, 7])
def test_a_rounded_equal_choice_is_harmless(actions):
    log = logs.epsilon_greedy(np.random.default_rng(9), 20_000, 1, 1, actions)
    assert codes(log.with_columns(pl.col("behavior_prob").round(2))) == []


def test_a_target_fitted_on_the_scored_rows_gets_no_verdict_and_spoils_no_other():
    log = logs.continuous(np.random.default_rng(10)).with_columns(episode=pl.int_range(2000))
    memorised = log.with_columns(fitted=0.95 * pl.col("behavior_prob") + 0.05 * (pl.col("reward") > -1.5))
    table = pl.DataFrame({"state": range(2000), "action": log["action"]})
    by_name = {t.name: t for t in mclog.compare(memorised, target=["fitted", "uniform"]).targets}
    assert 1 < by_name["fitted"].mean_weight < 1.1
    assert (by_name["fitted"].ci_low, by_name["uniform"].ci_low is None) == (None, False)
    (problem,) = mclog.check(log.with_columns(state="episode"), target=table).problems
    assert (problem.code, "fitted on these episodes" in problem.message) == ("impossible_probabilities", True)


def test_an_excess_that_only_whole_episodes_show_is_caught():
    """The target's probability depends on what the episode does next, and is ½ on average at every step."""
    pairs = np.random.default_rng(11).integers(2, size=(1000, 2))
    agree = (pairs[:, 0] == pairs[:, 1]).repeat(2)
    log = pl.DataFrame({"episode": np.arange(1000).repeat(2), "action": pairs.ravel(), "reward": 1.0})
    assert codes(log.with_columns(behavior_prob=0.5, target_prob=0.1 + 0.8 * agree)) == [
        "impossible_probabilities"
    ]


def test_rows_sampled_by_outcome_pass_only_with_their_weights():
    log = logs.sampled_by_outcome(np.random.default_rng(12))
    assert codes(log) == []
    assert codes(log, sample_weight="none") != []
    assert codes(logs.shifted(log)) == ["too_frequent_action"]
    assert codes(log.with_columns(target_prob=0.9)) == ["ratio_above_one"]


def test_users_who_keep_one_arm_are_one_draw_each_and_others_are_not():
    sticky = [logs.sticky_users(np.random.default_rng(seed)) for seed in (6, 11, 65)]
    assert not any(codes(log) for log in sticky)
    assert all(codes(log, unit="none") for log in sticky)
    log = logs.drifting(np.random.default_rng(13)).with_columns(user=pl.col("episode") % 10)
    assert codes(logs.shifted(log)) == ["too_frequent_action"]
    assert codes(log.with_columns(target_prob=1.2 * pl.col("behavior_prob").clip(0, 0.8))) == [
        "ratio_above_one"
    ]


@pytest.mark.parametrize("order", ["action", "reward"])
def test_a_long_log_is_sampled_all_over_however_it_is_sorted(order, monkeypatch):
    monkeypatch.setattr("mclog.diagnostics.propensity_sums.SAMPLED_ROWS", 2000)
    log = logs.tabular(np.random.default_rng(14), 20_000, 5, 3).drop("episode", "target_prob")
    log = log.with_columns(reward=pl.col("reward") + pl.col("action"))
    assert codes(log.sort(order), bandit=True) == []
    assert codes(pl.concat([log[:12_000], logs.shifted(log[12_000:])]), bandit=True) == [
        "too_frequent_action"
    ]


@pytest.mark.parametrize(
    "state",
    [
        [None, 1.5],
        [float("nan"), 1.0],
        [b"a", b"b"],
        ["x" * 500, None],
        [[[1]], [[2, 3]]],
        [[], [1.0]],
        [True, None],
    ],
)
def test_any_state_can_be_tested_without_the_tables(state):
    log = logs.tabular(np.random.default_rng(1), 2000, 2, 3)
    log = log.with_columns(state=pl.Series(state).gather(log["state"]))
    for each, refuted in ((log, False), (logs.shifted(log), True)):
        notes = mclog.estimate(each, tables=False).notes
        assert any("is shifted" in note.message for note in notes) == refuted


def test_a_single_row_has_its_summary():
    log = pl.DataFrame({"action": [0], "reward": [1], "behavior_prob": [0.5]})
    assert mclog.check(log, bandit=True).probabilities.smallest == 0.5


def test_rounding_down_in_one_state_and_up_in_another_is_caught():
    rng = np.random.default_rng(15)
    states = 1 * (rng.random(30_000) < 2 / 3)
    epsilon = np.array([[0.1], [0.11]])[states]
    log = logs.drawn(rng, states, epsilon / 7 + (1 - epsilon) * (np.arange(7) == 0)).drop("episode")
    result = mclog.check(log.with_columns(pl.col("behavior_prob").round(2)), target="uniform", bandit=True)
    assert result.targets[0].mean_weight == pytest.approx(1, abs=0.04)
    assert [problem.code for problem in result.problems] == ["rounded_probabilities"]


def ab_test(users, visits):
    rng = np.random.default_rng(1)
    user = np.repeat(np.arange(users), rng.geometric(1 / visits, users))
    arms = rng.choice(["A", "B"], users)
    return pl.DataFrame({"user": user, "action": arms[user], "reward": rng.random(len(user))})


@pytest.mark.parametrize(("users", "visits"), [(400, 2), (100, 40)])
def test_an_action_that_was_drawn_once_for_an_episode_is_named_as_a_cause(users, visits):
    log, options = ab_test(users, visits), {"behavior_prob": 0.5, "target": "always:B"}
    (problem,) = mclog.check(log, episode="user", **options).problems
    assert "drawn once for a whole episode, use --bandit with --unit" in problem.message
    assert "rounded" not in problem.message
    assert mclog.check(log, bandit=True, unit="user", **options).trusted


def test_actions_that_vary_within_episodes_are_not_said_to_be_drawn_once():
    log = ab_test(100, 10).with_columns(action=pl.int_range(pl.len()) % 4 > 0)
    (problem,) = mclog.check(log, episode="user", behavior_prob=0.5).problems
    assert "drawn once" not in problem.message


def test_only_a_log_with_states_is_told_that_its_tables_have_no_intervals():
    for states in ({}, {"state": pl.col("user") % 2}):
        notes = mclog.estimate(ab_test(50, 3).with_columns(**states), bandit=True).notes
        assert ("unit_tables" in [note.code for note in notes]) == bool(states)
