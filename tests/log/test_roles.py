"""End flags, units, weights, several rewards and the columns of a trial reach a batch as they are meant."""

import math
import shlex

import numpy as np
import polars as pl
import pytest
from log.forms import (
    LAST,
    LOG,
    NO_IDS,
    RLDS,
    WORKED,
    assert_right,
    assert_worked,
    episode,
    saved,
    shuffled,
    step,
    with_closing_rows,
)

import mclog
from mclog import MclogError, UsageError
from mclog.log.codes import StateActionIndex, similar_labels
from mclog.log.layout import Needs
from mclog.log.log import open_log

reward, action = pl.col("reward"), pl.col("action")


class Batches(list):
    add, merge = list.append, list.extend


def batch(source, needs=None, **options):
    with open_log(source, options) as log:
        (only,) = log.view(needs or Needs()).reduce(Batches).summary
    return only


def refusal(source, needs=None, **options):
    with pytest.raises(MclogError) as raised:
        batch(source, needs, **options)
    return str(raised.value)


@pytest.mark.parametrize("name", ["time_up", "Hit Time Limit", "info/timed_out", "max_steps_reached"])
@pytest.mark.parametrize("ids", [{}, {"episode": LOG["episode"]}])
def test_a_flag_that_would_part_episodes_otherwise_is_never_passed_over(name, ids):
    log = NO_IDS.rename({"truncated": name}).with_columns(**ids)
    assert f"--truncated {shlex.quote(name)}" in refusal(log)
    assert_right(log, truncated=name)
    assert len(batch(log, terminated="terminated", truncated="none")) == 20


@pytest.mark.parametrize(
    ("name", "flag"), [("not_done", ~LAST), ("episode_starts", step == 0), ("terminal", LAST)]
)
def test_flags_that_show_reused_ids_are_refused_and_others_are_harmless(name, flag):
    log = LOG.with_columns(flag.alias(name), end=pl.lit("12:30"), timeout=step * 30, finished=episode % 2)
    assert_right(log)
    assert f"{name} seems to mark" in refusal(log.drop("step").with_columns(episode // 5))


@pytest.mark.parametrize(
    "name", ["out_of_time", "episodeComplete", "terminated_early", "real_done", "cut_off"]
)
def test_with_no_ids_any_flag_that_may_be_an_end_must_fit(name):
    assert f"--truncated {name}" in refusal(NO_IDS.rename({"truncated": name}))


@pytest.mark.parametrize(
    "flag", [pl.struct("truncated").alias("info"), pl.concat_list("truncated").alias("time_up")]
)
def test_a_flag_inside_a_column_is_not_passed_over(flag):
    assert "Make it a plain column" in refusal(NO_IDS.with_columns(flag).drop("truncated"))
    assert_right(NO_IDS.with_columns(flag))


def test_a_flag_of_first_rows_is_never_advised_as_an_end():
    log = NO_IDS.with_columns(is_first=LOG["step"] == 0).drop("truncated")
    assert "add a column of episode ids" in refusal(log)


def test_beside_ids_columns_that_merely_bear_such_names_are_harmless():
    names = ["first", "last", "finished", "timeout", "limit_hit"]
    log = LOG.with_columns(done=LAST, timeouts=step, **dict.fromkeys(names, step % 2 == 0))
    assert_right(log)
    assert (
        mclog.estimate(
            log.drop("behavior_prob", "target_prob").with_columns(target_action=pl.lit("buy"))
        ).target
        is None
    )


def test_an_end_of_either_kind_is_a_time_limit_only_where_nothing_terminated():
    read = batch(pl.DataFrame({"reward": [1, 2], "terminals": [1, 0], "episode_terminals": [1, 1]}))
    assert read.flagged("truncated").tolist() == [False, True]


def test_rewards_that_rlds_would_lose_are_refused():
    on_last_rows = RLDS.with_columns(reward=LAST.cast(pl.Float64))
    assert "--reward-row next" in refusal(on_last_rows)
    assert batch(on_last_rows, reward_row="next").reward.sum() == 30
    assert batch(on_last_rows, reward_row="same").reward.sum() == 0
    assert batch(on_last_rows, truncated="is_last").steps == RLDS.height
    assert_right(LOG.with_columns(is_last=LAST).drop("episode"))


def test_transitions_are_not_taken_for_a_bandit():
    message = refusal(WORKED.select("state", "action", "reward", next_state="state"))
    assert "transitions" in message
    assert "--bandit" not in message


def test_a_suggested_option_can_be_pasted():
    log = WORKED.with_columns(pl.lit(-0.7).alias("log p; it's"))
    advice = refusal(log, Needs(behavior=True), behavior_prob="log p; it's").split("use ")[-1]
    assert shlex.split(advice.removesuffix(".")) == ["--behavior-logp", "log p; it's"]


def test_a_unit_has_one_key_however_it_is_stored():
    users = pl.Series([7, 7, 7, -12, 7, 7])
    forms = [users, users.cast(pl.String), users.cast(pl.Float32), users.cast(pl.Decimal(9, 2))]
    for form in [*forms, users.cast(pl.Float64).cast(pl.String).cast(pl.Categorical)]:
        assert batch(shuffled(WORKED.with_columns(user_id=form))).units.tolist() == [7, -12, 7]
    named = batch(WORKED.with_columns(shop=pl.format("no. {}", users)), unit="shop").units
    assert named[0] == named[2] != named[1]


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64, pl.String])
def test_an_episode_with_no_known_unit_is_its_own(dtype):
    log = pl.DataFrame({"episode": [0, 0, 1, 2, 2, 3], "reward": 1, "user": [None, 1, None, None, None, 1]})
    units = batch(log.cast({"user": dtype})).units
    assert units[0] == units[3] == 1
    assert len(set(units)) == 3


def test_where_a_unit_is_recognised():
    log = WORKED.with_columns(user=episode // 2)
    assert batch(log, episode="user,episode").units.tolist() == [0, 1, 1]
    assert batch(log, bandit=True).units.tolist() == log["user"].to_list()
    assert batch(log, unit="none").units is batch(WORKED).units is None


def test_a_sample_weight_is_one_number_an_episode():
    log = WORKED.with_columns(sampling_weight=episode / 2)
    assert batch(shuffled(log)).sample_weight.tolist() == [0.5, 1, 1.5]
    assert batch(log, sample_weight="none").sample_weight is None


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"user": step}, "must not change within an episode.*--unit none"),
        ({"user": 1, "account_id": 2}, "Choose one with --unit"),
        ({"sample_weight": step + 1}, "must not change within an episode.*--sample-weight none"),
        ({"sample_weight": episode - 1}, "must be finite and above 0.*--sample-weight none"),
        ({"sample_weight": math.inf}, "must be finite and above 0"),
        ({"available": 50}, "only 2 actions.*--available available.*--available none"),
        ({"available": 0}, "or count them"),
        ({"available": True}, "--available none"),
        ({"available": ["go"]}, "must be among those in available"),
        ({"available": ["go", "stop", "go"]}, "each action once"),
        ({"available": pl.when(step > 0).then(2)}, "available must not be null"),
        ({"available": pl.when(step > 0).then(pl.lit("go|stop"))}, "available must not be null"),
    ],
)
def test_values_that_a_role_cannot_take(columns, words):
    with pytest.raises(MclogError, match=words):
        batch(WORKED.with_columns(**columns), Needs(available=True))


def test_every_reward_is_read_and_checked_alike():
    log = WORKED.with_columns(revenue=reward * 10)
    late = with_closing_rows(log).with_columns(pl.col("reward", "revenue").shift().over("episode"))
    for read in (
        batch(log, reward=["revenue", "reward"]),
        batch(late, reward="revenue,reward", reward_row="next"),
    ):
        for name in ("revenue", "reward"):
            assert np.array_equal(read.with_reward(name).reward, log[name])
        assert np.array_equal(read.reward, log["revenue"])
    assert "revenue must be finite" in refusal(
        log.with_columns(revenue=math.inf), reward=["reward", "revenue"]
    )


@pytest.mark.parametrize(
    "log",
    [
        WORKED.with_columns(reward=episode),
        WORKED.with_columns(reward=pl.when(LAST).then(episode)),
        with_closing_rows(WORKED.with_columns(reward=None), reward=episode),
        with_closing_rows(WORKED.with_columns(reward=episode), reward=0),
    ],
)
def test_one_outcome_an_episode(log):
    assert batch(shuffled(log), reward_row="last").reward.tolist() == [0, 0, 1, 2, 0, 3]


def test_rewards_of_their_own_are_not_taken_for_one_outcome():
    assert "drop the option" in refusal(WORKED, reward_row="last")
    assert "--reward-row last" in refusal(WORKED.with_columns(reward=pl.when(LAST).then(1)))


@pytest.mark.parametrize("actions", [[1, 0], [True, False], [1.0, 0.0], ["Treatment", "control"]])
def test_the_probability_of_treatment(actions):
    log = pl.DataFrame({"action": actions, "reward": 1, "propensity": 0.25})
    for given in ("propensity", 0.25, "1/4"):
        read = batch(log, Needs(behavior=True), bandit=True, treatment_prob=given)
        assert read.numbers("behavior_prob").tolist() == [0.25, 0.75]


def test_a_probability_of_treatment_needs_two_actions_that_had_a_chance():
    log, options = (
        pl.DataFrame({"action": [1, 2], "reward": 1, "p": 1}),
        {"bandit": True, "treatment_prob": "p"},
    )
    assert "must be 0 or 1" in refusal(log, Needs(behavior=True), **options)
    assert "a chance" in refusal(log.with_columns(action - 1), Needs(behavior=True), **options)


def test_a_constant_probability(tmp_path, tiny_batches):
    assert_right(saved(tmp_path, shuffled(LOG)), LOG.with_columns(behavior_prob=0.25), behavior_prob=0.25)
    assert_worked(WORKED.rename({"behavior_prob": "0.1"}), behavior_prob="0.1")
    for number in (0, "1.5", math.nan):
        with pytest.raises(UsageError, match="--behavior-prob must be in"):
            batch(WORKED, behavior_prob=number)


@pytest.mark.parametrize(
    ("actions", "available", "expected"),
    [
        ([2, 0], [3.0, 2.0], [3, 2]),
        ([2, 0], [[2.0, 5.0], [0.0]], [[2, 5], [0]]),
        ([2, 0], ["[2 5]", "0"], [[2, 5], [0]]),
        ([2, 0], [[False, True, True], [True]], [[1, 2], [0]]),
        (["a b", "c"], ['["a b", "x,y"]', "c | a  b"], [["a b", "x,y"], ["c", "a b"]]),
        (["a", "1"], [["a"], ["1", "b"]], [["a"], ["1", "b"]]),
    ],
)
def test_available_actions_take_the_type_of_the_actions(actions, available, expected):
    log = pl.DataFrame({"action": actions, "reward": 1, "offer": available})
    assert (
        batch(log, Needs(available=True), bandit=True, available="offer").frame["available"].to_list()
        == expected
    )
    assert (
        batch(log[1:], Needs(available=True), bandit=True, available="offer").frame["available"].to_list()
        == expected[1:]
    )


@pytest.mark.parametrize(
    ("actions", "own"),
    [([1, 0], [1.0, 1.0]), ([True, False], [1, 1]), (["1", "a"], [1, 1]), (["a b", "c"], ["a\xa0b"] * 2)],
)
def test_a_target_s_action_can_be_compared_with_the_logged_one(actions, own):
    log = pl.DataFrame({"action": actions, "reward": 1, "new": own})
    frame = batch(log, Needs(target_action=True), bandit=True, target_action="new").frame
    assert (frame["action"] == frame["target_action"]).to_list() == [True, False]


def test_available_actions_of_another_kind_are_refused():
    log = LOG.with_columns(available=pl.lit("yes"))
    assert "must list actions of the log's type" in refusal(log, Needs(available=True))


@pytest.mark.parametrize("own", [0.5, "left"])
def test_a_target_s_action_of_another_kind_is_refused(own):
    log = pl.DataFrame({"action": [0, 1], "reward": 1, "pscore": 0.5, "target_action": own})
    assert "actions of the log's type" in refusal(log, Needs(target_action=True), bandit=True)


def test_convert_carries_every_role(tmp_path):
    log = LOG.with_columns(
        action % 2, user_id=episode // 3, w=episode + 1, n=2, new=1, p=0.25, gain=episode, loss=-episode
    )
    options = {"sample_weight": "w", "available": "n", "target_action": "new", "treatment_prob": "p"}
    options |= {"reward": ["gain", "loss"], "reward_row": "last"}
    result = mclog.convert(shuffled(log), out := tmp_path / "log.parquet", **options)
    assert result.command.endswith("--reward reward --reward loss")
    needs = Needs(behavior=True, available=True, target_action=True)
    copy, original = batch(out, needs, reward=["reward", "loss"]), batch(log, needs, **options)
    assert copy.frame.equals(original.frame.select(copy.frame.columns))
    assert sorted(copy.frame.columns) == sorted(original.frame.columns)


def test_labels_that_look_alike_are_one():
    log = WORKED.with_columns(
        state=pl.Series(["é", "e\u0301", "a b", "é\u200b", "a\xa0b", "é "]),
        action=action + pl.when(episode == 1).then(pl.lit("\u200b")).otherwise(pl.lit("")),
    )
    assert assert_worked(log).actions.height == 4
    read = batch(log, Needs(features=True, labels=("state",)))
    assert read.frame["extra:state"].n_unique() == 2
    assert read.written_actions.to_list() == log["action"].to_list()
    assert read.features.equals(log.select("state"))


@pytest.mark.parametrize(
    ("states", "alike"), [(["Left", "left"], True), (["no.", "no"], True), (["a", "b"], False)]
)
def test_labels_that_differ_in_case_are_pointed_out(states, alike):
    index, log = StateActionIndex(), pl.DataFrame({"state": states, "action": 0, "reward": 1})
    assert index.pairs_of(batch(log, Needs(states=True), bandit=True)).tolist() == [0, 1]
    assert (f'"{states[1]}"' in (similar_labels(index) or "")) == alike


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [[2**62, 2**62 + 1], [True, False], ["a", "b"], [0.5, 0.0], [[1], [2]]])
def test_a_missing_label_may_be_a_label_of_its_own(labels):
    column = pl.Series([*labels, None, None])
    log, needs = pl.DataFrame({"state": column, "action": column, "reward": 1}), Needs(unchecked_labels=True)
    assert StateActionIndex().pairs_of(batch(log, needs, bandit=True)).tolist() == [0, 1, 2, 2]
    assert "state must not be null" in refusal(log, needs | Needs(states=True), bandit=True)
