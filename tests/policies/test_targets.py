"""Every way of giving a target, against the value worked out from the rows."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import mclog
from mclog.policies.specs import TargetSpec, with_short_names


def bandit(actions, rows=600):
    """A uniform choice among three actions. The first is right where x < 0, and the last elsewhere."""
    rng = np.random.default_rng(0)
    x, taken = rng.normal(size=rows), np.array(actions)[rng.integers(3, size=rows)]
    best = np.where(x < 0, actions[0], actions[2])
    log = pl.DataFrame({"x": x, "action": taken, "best": best, "reward": 1.0 * (taken == best)})
    return log.with_columns(behavior_prob=1 / 3)


def value(log, **options):
    return mclog.estimate(log, bandit=True, **options).target.value


@pytest.mark.parametrize("actions", [[0, 1, 2], [1, 2, 3], [2, 0, 1], ["up", "stay", "down"]])
def test_a_classifiers_columns_are_its_classes(actions):
    log = bandit(actions)
    tree = DecisionTreeClassifier().fit(log.select("x"), log["best"])
    pipeline = make_pipeline(DecisionTreeClassifier()).fit(log.select("x"), log["best"])
    for target in (
        tree,
        tree.predict_proba,
        tree.predict,
        pipeline.predict_proba,
        partial(tree.predict_proba),
    ):
        assert value(log, state="x", target=target) == 1


@pytest.mark.parametrize("frame", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize("actions", [[0, 1, 2], [1, 2, 3]])
def test_columns_with_no_names_must_cover_the_logs_actions(actions, frame):
    log = bandit(actions)
    tree = DecisionTreeClassifier().fit(log.select("x"), log["best"])
    with pytest.raises(mclog.MclogError, match=r"2 columns with no names.* 0 to 1, but the log has 2"):
        value(log, state="x", target=lambda states: frame(tree.predict_proba(states)))


def test_a_functions_labels_follow_the_rule_for_logs():
    log = bandit(["go left", "stay", "café"])
    answers = {True: "go\u00a0 left", False: "cafe\u0301\u200b"}
    assert value(log, state="x", target=lambda states: [answers[x < 0] for x in states["x"]]) == 1
    with pytest.raises(mclog.MclogError, match=r"gave the action 'Stay\.', but the log has 'stay'"):
        value(log, state="x", target=lambda states: {"Stay.": np.full(len(states), 0.5), "café": 0.5})


def test_a_model_gets_its_features_as_it_was_fitted_on_them():
    log = bandit([0, 1, 2]).with_columns(side=pl.when(pl.col("x") < 0).then(pl.lit("l")), noise=1.0)
    encoded = make_column_transformer((OneHotEncoder(), ["side"]), remainder="passthrough")
    named = make_pipeline(encoded, DecisionTreeClassifier())
    named.fit(log.select("noise", "side").to_pandas(), log["best"])
    assert value(log, state=["side", "x", "noise"], target=named) == 1
    assert value(log, state=["side", "noise"], target=named, tables=False) == 1
    with pytest.raises(mclog.MclogError, match=r"fitted on noise, which the state \(side\) lacks"):
        value(log, state="side", target=named, tables=False)
    unnamed = DecisionTreeClassifier().fit(log.select("noise", "x").to_numpy(), log["best"])
    assert value(log.with_columns(state=pl.concat_list("noise", "x")), target=unnamed) == 1
    with pytest.raises(mclog.MclogError, match="fitted on 2 features"):
        value(log, state="x", target=unnamed)
    for unfit in (DecisionTreeClassifier(), DecisionTreeRegressor().fit([[0]], [0])):
        with pytest.raises(mclog.MclogError, match="not a fitted classifier"):
            value(log, state="x", target=unfit)


def test_a_function_gets_few_states_at_once_as_the_log_has_them(monkeypatch):
    monkeypatch.setattr("mclog.policies.functions.MOST_STATES", 250)
    log, given = bandit([0, 1, 2]).to_pandas(), []
    log["size"] = pd.Categorical(["small", "large", None] * 200, ["small", "medium", "large"])
    log["word"], log["gappy"] = "a", [1.0, np.nan] * 300

    def policy(states):
        given.append(states)
        return np.where(states["x"] < 0, 0, 2)

    state = ["x", "size", "word", "gappy"]
    assert value(log, state=state, bins={"x": [1.0]}, target=policy, tables=False) == 1
    assert [len(states) for states in given] == [250, 250, 100]
    assert (
        pl.concat(given).to_pandas().equals(log[state].astype({"size": given[0]["size"].to_pandas().dtype}))
    )
    assert given[0]["size"].dtype == pl.Enum(["small", "medium", "large"])


@pytest.mark.parametrize("actions", [[0, 1, 2], ["up", "stay put", "down"], [0.5, 1.0, 1.5]])
def test_one_action_everywhere_and_a_column_of_actions(actions):
    log = bandit(actions).with_columns(first=pl.lit(actions[0]).cast(pl.String))
    mean = log.filter(action=actions[0])["reward"].mean()
    assert value(log, target=f"always:{actions[0]}") == approx(mean)
    assert value(log, target=f"Always: {actions[1]}", state="x") == 0
    assert value(log, target_action="best") == value(log.rename({"best": "target_action"})) == 1
    ranking = mclog.compare(log, target_action=["first", "best"], bandit=True).ranking
    assert dict(ranking["name", "value"].rows()) == approx(
        {"best": 1, "first": mean, "logging policy": log["reward"].mean()}
    )
    with pytest.raises(mclog.MclogError, match="never has the action 'sideways'"):
        value(log, target="always:sideways")


@pytest.mark.parametrize("offers", [[2, 2, 4, 4, 4, 4], [["a", "b"]] * 2 + [["a", "c", "d", "e"]] * 4])
def test_uniform_keeps_to_the_actions_on_offer(offers):
    log = pl.DataFrame({"action": list("abacde"), "reward": [1, 2, 3, 4, 5, 9], "available": offers})
    result = mclog.estimate(
        log.with_columns(behavior_prob=pl.Series([0.5] * 2 + [0.25] * 4)), bandit=True, target="uniform"
    )
    assert (result.target.estimates["ordinary"], result.target.ess) == approx((4, 6))
    with pytest.raises(mclog.MclogError, match="also depend on available"):
        value(log, target="uniform", estimate_behavior=True)


def test_counted_probabilities_use_the_sample_weights():
    log = (
        bandit([0, 1, 2]).drop("behavior_prob").with_columns(state=pl.col("x") > 0.5, n=1 + pl.col("action"))
    )
    log = log.with_columns(n=pl.when("state").then("n").otherwise(1))
    repeated = log.select(pl.all().gather(np.arange(len(log)).repeat(log["n"])))
    options = {"target": "always:2", "estimate_behavior": True}
    weighted = mclog.check(log, bandit=True, sample_weight="n", **options).targets[0].heaviest[0].weight
    assert weighted == approx(mclog.check(repeated, bandit=True, **options).targets[0].heaviest[0].weight)


SIDES = bandit([0, 1, 2]).with_columns(
    state=pl.when(pl.col("x") < 0).then(pl.lit("l")).otherwise(pl.lit("r"))
)


@pytest.mark.parametrize(
    "right",
    [
        {"l": 0, "r": 2},
        {"l": {0: 1}, "r": {2: 1}},
        pl.DataFrame({"state": ["l", "r"], "action": [0, 2]}),
        "own",
    ],
)
def test_a_dict_may_name_the_targets(right):
    log = SIDES.with_columns(own="reward")
    result = mclog.compare(log, target={"right": right, "wrong": "always:1"}, bandit=True)
    assert [(target.name, target.value) for target in result.targets] == [("right", 1), ("wrong", 0)]


@pytest.mark.parametrize("policy", [{"l": 0, "r": 2}, {"l": "0", "r": "2"}, {"l": {0: 1}, "r": {2: 1, 1: 0}}])
def test_a_dict_that_is_a_policy_is_still_one_target(policy):
    (target,) = mclog.compare(SIDES, target=policy, bandit=True).targets
    assert (target.name, target.value) == ("the policy", 1)


def test_long_paths_are_cut_to_what_tells_them_apart():
    def shortened(*names):
        specs = [TargetSpec(name, None, None, [name] * name.endswith(".csv")) for name in names]
        return [spec.name for spec in with_short_names(specs)]

    folder = "/srv/experiments/autumn/policies"
    names = f"{folder}/a/p.csv", f"{folder}/b/p.csv", f"{folder}/q.csv", "A/B test"
    assert shortened(*names) == ["a/p.csv", "b/p.csv", "q.csv", "A/B test"]
    assert shortened("data/p.csv") == ["data/p.csv"]


def test_a_model_names_the_state_of_a_log_that_has_none():
    log = bandit([0, 1, 2]).with_columns(noise=1.0)
    tree = DecisionTreeClassifier().fit(log.select("noise", "x"), log["best"])
    assert value(log, target=tree) == value(log, target=tree.predict) == 1
    narrow = DecisionTreeClassifier().fit(log.select("x"), log["best"])
    ranked = mclog.compare(log, target={"narrow": narrow, "wide": tree}, bandit=True)
    assert [target.value for target in ranked.targets] == [1, 1]
    peeking = DecisionTreeClassifier().fit(log.select("x", "action"), log["best"])
    with pytest.raises(mclog.MclogError, match="no state column"):
        value(log, target=peeking)


def test_a_method_is_named_with_its_model():
    log = bandit([0, 1, 2])
    models = DecisionTreeClassifier(), make_pipeline(DecisionTreeClassifier())
    targets = [model.fit(log.select("x"), log["best"]).predict for model in models]
    names = {target.name for target in mclog.compare(log, bandit=True, target=targets).targets}
    assert names == {"DecisionTreeClassifier.predict", "Pipeline.predict"}
