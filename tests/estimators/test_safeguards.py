"""The ways in which a counted model goes wrong, none of which may reach the headline."""

import accuracy
import numpy as np
import polars as pl
import pytest
import textbook
from intervals import holds
from pytest import approx

import mclog
from mclog.estimators.counted_model import SortedIndex, TransitionCounts
from mclog.estimators.model_based import markov_test
from mclog.log.layout import Needs
from mclog.log.log import open_log
from mclog.policies.binding import bound, view_for

MODEL = {"estimator": "model", "tables": False}


def codes(result):
    return {note.code for note in result.notes}


def runs(problem, episodes, count):
    truth = mclog.solve(problem.env, policy=problem.target, max_steps=problem.max_steps).value
    return truth, [mclog.estimate(log, **MODEL) for log in accuracy.logs(problem, episodes, count)]


def test_unseen_pairs_widen_the_interval():
    # Exploring is rare, and what the target prefers is seldom logged.
    rows = [
        (state, action, (state + 1) % 60 if onward else None, 0.5, action * (state % 7) / 6, 1 / 60)
        for state, action, onward in np.ndindex(60, 2, 2)
    ]
    table = pl.DataFrame(rows, [*accuracy.COLUMNS, "start_prob"], orient="row")
    problem = accuracy.Problem(table, accuracy.two_actions(0.15, 60), accuracy.two_actions(0.9, 60), 4)
    truth, results = runs(problem, 200, 20)
    assert all("model_gaps" in codes(result) and result.target.width for result in results)
    assert np.mean([result.target.value for result in results]) < 0.8 * truth
    assert all(holds(result.target, truth) for result in results)


def test_a_target_whose_actions_were_never_logged_has_no_value():
    log = textbook.random_log(0, episodes=100, actions=2)
    result = mclog.estimate(log, target=dict.fromkeys(range(5), 2), **MODEL)
    assert (result.target.value, result.target.estimates["model"]) == (None, None)
    assert "no_model" in codes(result)


def test_a_state_whose_action_was_never_logged_has_no_value():
    log = textbook.random_log(0, episodes=100, actions=2, longest=1)
    result = mclog.estimate(log, target={0: 2, 1: 0, 2: 0, 3: 1, 4: 1}, estimator="model")
    assert result.target.estimator == "model"
    assert result.states["value"].is_null().to_list() == [True, False, False, False, False]


def test_a_loop_with_no_exit_gives_no_value():
    rows = {"episode": np.arange(60) // 3, "state": 0, "action": np.tile([1, 1, 0], 20), "reward": 1.0}
    log = pl.DataFrame(rows).filter(pl.int_range(60) % 6 != 0).with_columns(behavior_prob=0.5)
    result = mclog.estimate(log, target={0: 1}, **MODEL)
    assert (result.target.estimator, result.target.estimates["model"]) == ("per_decision_baseline", None)
    assert "model_endless" in codes(result)
    assert mclog.estimate(log, target={0: 1}, gamma=0.5, **MODEL).target.estimates["model"] == approx(2)


def test_a_loop_that_is_seldom_reached_widens_the_interval_and_leaves_the_values():
    # One episode in five reaches state 1, where action 1 ends it so rarely that the log never shows it.
    rows = [(0, 1, None, 0.8, 1), (0, 1, 1, 0.2, 0), (0, 0, None, 0.8, 0), (0, 0, 1, 0.2, 0)]
    rows += [(1, 1, 1, 1 - 1e-6, 0), (1, 1, None, 1e-6, 1), (1, 0, None, 0.5, 1), (1, 0, None, 0.5, 0)]
    log = mclog.simulate(pl.DataFrame(rows, accuracy.COLUMNS, orient="row"), episodes=2_000, seed=0).log
    result = mclog.estimate(log, target={0: 1, 1: 1}, estimator=["model", "all"], tables=False)
    assert (result.target.estimator, "model_gaps" in codes(result)) == ("model", True)
    assert (result.target.ci_low, result.target.ci_high) == approx((0.8, 1), abs=0.05)
    # In the loop the logging policy stands in, for the folds of doubly robust too.
    for name in ("model", "doubly_robust"):
        assert result.target.estimates[name] == approx(0.9, abs=0.03)


@pytest.mark.parametrize("episodes", [200, 3_000])
def test_a_loop_with_few_exits_keeps_the_truth_in_the_interval(episodes):
    truth, results = runs(accuracy.surviving(), episodes, 15)
    assert sum(holds(result.target, truth) for result in results) >= 14
    assert max(result.target.value or 0 for result in results) < 10 * truth


@pytest.mark.parametrize("flags", [True, False])
def test_a_time_limit_is_not_the_end_of_the_process(flags):
    # The logging policy seldom lasts 10 steps and the target always does, for a return of exactly 10.
    rows = [(0, 1, 0, 1.0, 1), (0, 0, 0, 0.6, 1), (0, 0, None, 0.4, 1)]
    log = mclog.simulate(
        pl.DataFrame(rows, accuracy.COLUMNS, orient="row"), episodes=500, max_steps=10, seed=0
    ).log
    result = mclog.estimate(log if flags else log.drop("terminated", "truncated"), target={0: 1}, **MODEL)
    assert (result.target.estimator, result.target.value) == ("model", approx(10))
    assert ("time_limit" in codes(result)) != flags


def test_a_time_limit_that_no_episode_reached_stays_in_the_interval():
    rows = [(0, 1, 0, 0.98, 1), (0, 1, None, 0.02, 1), (0, 0, 0, 0.2, 1), (0, 0, None, 0.8, 1)]
    table = pl.DataFrame(rows, accuracy.COLUMNS, orient="row")
    log = mclog.simulate(table, episodes=5_000, max_steps=30, seed=0).log
    assert not log["truncated"].any()
    result = mclog.estimate(log, target={0: 1}, **MODEL)
    assert "model_outlasts" in codes(result)
    assert (result.target.value, result.target.verdict) == (approx(50, rel=0.2), "better")
    for limit in (30, None):
        assert holds(result.target, mclog.solve(table, policy={0: 1}, max_steps=limit).value)


@pytest.mark.parametrize("episodes", [100, 2_000])
def test_a_hidden_first_action_gives_the_headline_to_weighted(episodes):
    truth, results = runs(accuracy.hidden_first_action(), episodes, 15)
    assert truth == approx(-0.7616)
    assert np.mean([result.target.estimates["model"] for result in results]) == approx(0.76, abs=0.08)
    for result in results:
        assert (result.target.estimator, result.target.value) == (
            "weighted",
            result.target.estimates["weighted"],
        )
        assert "not_markov" in codes(result)
    assert sum(holds(result.target, truth) for result in results) >= 14


def test_a_model_that_the_log_is_too_small_to_test_gives_no_verdict():
    problem = accuracy.hidden_first_action()
    truth, results = runs(problem, 10, 20)
    gap = truth - mclog.solve(problem.env, policy=problem.behavior).value
    untested = [result.target for result in results if "model_untested" in codes(result)]
    assert len(untested) >= 8
    assert {(target.estimator, target.verdict) for target in untested} == {("model", "inconclusive")}
    assert all(holds(target, truth) and holds(target.difference, gap) for target in untested)


def two_steps(after_0, after_1):
    """200 episodes for each first action. The second state hides it, and so many of each then earn 1."""
    first, won = np.repeat([0, 1], 200), np.tile(np.arange(200), 2) < np.repeat([after_0, after_1], 200)
    steps = [
        {"state": 0, "action": first, "reward": 0.0, "behavior_prob": 0.5, "target_prob": 1.0 * first},
        {"state": 1, "action": 0 * first, "reward": 1.0 * won, "behavior_prob": 1.0, "target_prob": 1.0},
    ]
    return pl.concat(pl.DataFrame({"episode": np.arange(400), "step": t} | s) for t, s in enumerate(steps))


def test_a_markov_test_that_barely_passes_widens_the_interval():
    # The counts are the same. In the second log the first action matters, by three standard errors.
    clean, suspect = (mclog.estimate(two_steps(*wins), **MODEL).target for wins in ((100, 100), (85, 115)))
    assert (suspect.estimator, suspect.value) == ("model", approx(clean.value))
    assert clean.ci_high < 115 / 200 < suspect.ci_high


def test_a_model_that_importance_sampling_contradicts_is_set_aside(monkeypatch):
    monkeypatch.setattr("mclog.diagnostics.markov.MARKOV_LIMIT", np.inf)
    result = mclog.estimate(two_steps(40, 160), **MODEL)
    assert (result.target.estimator, result.target.value) == ("weighted", approx(0.8))
    assert "not_markov" in codes(result)


@pytest.mark.parametrize("probabilities", [True, False])
@pytest.mark.parametrize(
    ("wins", "episodes", "expected"),
    [((100, 100), 400, (False, True)), ((60, 140), 400, (True, True)), ((100, 100), 10, (False, False))],
)
def test_the_state_can_be_tested_with_no_target(wins, episodes, expected, probabilities):
    frame = two_steps(*wins).filter(pl.col("episode") < episodes).drop("target_prob")
    frame = pl.concat([frame, frame.head(1).with_columns(pl.col("episode", "state") + 999)])
    with open_log(frame if probabilities else frame.drop("behavior_prob"), {}) as log:
        view = view_for(log, [], Needs(states=True, actions=True, behavior=probabilities))
        sample = bound(view, [], 1.0, 0, weighed=probabilities)
        sample.reduce(TransitionCounts)  # the codes get a pair that the tested episodes lack
        sample = sample.where(lambda batch: batch.lengths == 2)
        (counts,) = sample.reduce(TransitionCounts)
        index = SortedIndex.of(sample.codes)
        test = markov_test(sample, index, counts.mdp(index, 1.0))
    assert (test.failed, test.testable) == expected


def restricted(rows, actions, offered, loss=0.0):
    """In 8% of rows, which the state does not show, only the first actions are offered and earn `loss` less.

    The last action gains 0.02 where it is offered, and so could lose overall.
    """
    rng = np.random.default_rng(0)
    hidden = rng.random(rows) < 0.08
    choices = np.where(hidden, offered, actions)
    action = rng.integers(choices)
    reward = 1.0 * (rng.random(rows) < 0.8 + 0.02 * (action == actions - 1) - loss * hidden)
    log = pl.DataFrame({"state": 0, "action": action, "reward": reward, "behavior_prob": 1 / choices})
    return mclog.estimate(log, bandit=True, target={0: actions - 1}, **MODEL)


@pytest.mark.parametrize(("rows", "actions", "offered"), [(1_000, 2, 1), (50_000, 2, 1), (100_000, 3, 2)])
def test_rows_where_the_action_was_not_on_offer_count_as_unknown(rows, actions, offered):
    result = restricted(rows, actions, offered)
    assert (result.target.estimator, result.target.verdict) == ("model", "inconclusive")
    assert "model_gaps" in codes(result)
    assert result.target.ci_low < 0.78


def test_rows_with_no_choice_that_earn_less_show_that_the_state_is_not_markov():
    result = restricted(2_000, 2, 1, loss=0.6)
    assert (result.target.estimator, result.target.verdict) == ("weighted", "inconclusive")
    assert "not_markov" in codes(result)


def test_aliased_states_are_found_out():
    _, results = runs(accuracy.aliased(), 3_000, 3)
    assert all("not_markov" in codes(result) for result in results)


def test_a_failed_model_leaves_the_default_answer_and_tables():
    log = next(accuracy.logs(accuracy.hidden_first_action(), 500, 1))
    found, default = mclog.estimate(log, estimator="model"), mclog.estimate(log)
    assert (found.target.ci_low, found.target.difference) == (
        default.target.ci_low,
        default.target.difference,
    )
    assert found.actions.equals(default.actions)
    assert "The headline is weighted instead" in " ".join(str(found).split())


def test_probabilities_that_cannot_be_true_cost_the_model_the_headline():
    log = textbook.random_log(0, episodes=500, longest=1).with_columns(pl.col("behavior_prob") / 3)
    result = mclog.estimate(log, **MODEL)
    assert (result.target.estimator, result.target.width) == ("weighted", None)
    assert {"model_untrusted", "impossible_probabilities"} <= codes(result)


LOG = textbook.random_log(0, episodes=300, longest=30)
CONTINUOUS = LOG.with_columns(state=pl.int_range(pl.len()) / 7)


def test_no_model_is_counted_without_a_state_that_serves():
    result = mclog.estimate(LOG.drop("state"), estimator=["model", "doubly_robust"])
    assert (result.target.estimator, result.target.estimates["doubly_robust"]) == (
        "per_decision_baseline",
        None,
    )
    assert "no_model" in codes(result)


def test_the_model_is_suggested_only_where_it_could_help():
    assert mclog.estimate(LOG).target.estimator == "per_decision_baseline"
    assert "try_model" in codes(mclog.estimate(LOG))
    assert "try_model" in codes(mclog.estimate(LOG, return_range=(-100, 100)))
    assert "try_model" not in codes(mclog.estimate(LOG, estimator="model"))
    narrow = LOG.with_columns(target_prob="behavior_prob")
    for log in (narrow, CONTINUOUS, LOG.drop("state"), LOG.drop("action"), LOG.drop("target_prob")):
        assert "try_model" not in codes(mclog.estimate(log))


def test_doubly_robust_gives_up_its_own_interval_where_v_is_not_the_mean_of_q():
    # One row in a hundred is rich, but half of those had no choice, and would have earned nothing. So v
    # promises twice what the weighted q delivers, while the mean weight is within chance of 1.
    row = np.arange(20_000)
    rich, forced = row < 200, row < 100
    action = row % 2 * ~forced
    columns = {"state": 1 * rich, "action": action, "reward": 100.0 * rich * action}
    log = pl.DataFrame(columns | {"behavior_prob": np.where(forced, 1, 0.5)})
    target = mclog.estimate(log, bandit=True, target={0: 1, 1: 1}, estimator="doubly_robust").target
    assert (target.estimator, target.value) == ("doubly_robust", approx(1))
    assert holds(target, 0.5)
