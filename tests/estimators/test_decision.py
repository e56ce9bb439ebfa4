"""Several rewards, the gate, segments, and each episode's influence."""

import json

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import mclog
from mclog.cli.main import main

REWARDS = ["clicks", "revenue", "complaints"]


def production_log(episodes=6000, steps=1):
    """The action `new` adds 0.2 clicks and 0.1 complaints a step, and leaves revenue as it is."""
    random, rows = np.random.default_rng(0), episodes * steps
    new = random.random(rows) < 0.5
    return pl.DataFrame(
        {
            "episode": np.arange(rows) // steps,
            "step": np.arange(rows) % steps,
            "state": random.integers(3, size=rows),
            "action": np.where(new, "new", "old"),
            "clicks": 1.0 * (random.random(rows) < 0.3 + 0.2 * new),
            "revenue": random.normal(-10, 1, rows),
            "complaints": 1.0 * (random.random(rows) < 0.1 + 0.1 * new),
            "country": np.repeat(random.choice(["fr", "de"], episodes), steps),
            "device": np.repeat(random.choice(["phone", "desk"], episodes), steps),
            "behavior_prob": 0.5,
            "target_prob": np.where(new, 0.9, 0.1),
            "stay": np.where(new, 0.4, 0.6),
        }
    )


def numbers(value):
    return value.value, value.ci_low, value.ci_high


@pytest.mark.parametrize("estimator", [None, "weighted_per_decision", "model", "doubly_robust"])
def test_each_of_several_rewards_gets_what_it_would_alone(estimator, tiny_batches):
    log = production_log(60, 2).sample(fraction=1, shuffle=True, seed=0)
    together = mclog.estimate(log, reward=REWARDS, estimator=estimator, gamma=0.9)
    assert list(together.rewards) == REWARDS and together.target == together.rewards["clicks"].target
    for name, values in together.rewards.items():
        alone = mclog.estimate(log, reward=name, estimator=estimator, gamma=0.9)
        assert alone.rewards is None and name in repr(together)
        assert numbers(values.behavior) == pytest.approx(numbers(alone.behavior))
        assert numbers(values.target.difference) == pytest.approx(numbers(alone.target.difference))


@pytest.mark.parametrize(
    ("above", "below", "passed"),
    [
        (0, None, True),
        ("10%", None, True),
        ("30%", None, False),
        (["0", "Revenue=-1%"], None, True),  # 1% of a negative value is still a positive size
        ({"clicks": 0, "revenue": 0}, None, False),
        (0, "complaints=0.06", True),
        (0, "complaints=10%", False),
    ],
)
def test_the_gate_passes_only_what_the_intervals_show(above, below, passed):
    result = mclog.estimate(production_log(), reward=REWARDS, require_above=above, require_below=below)
    assert result.passed is passed and result.to_dict()["passed"] is passed
    assert ("Failed: " in repr(result)) != passed


def test_a_requirement_is_held_against_the_right_end():
    log = production_log()
    difference = mclog.estimate(log, reward="clicks").target.difference
    for side, end, inwards in (("above", difference.ci_low, 1e-6), ("below", difference.ci_high, -1e-6)):
        for shift, passed in ((-inwards, True), (inwards, False)):
            assert mclog.estimate(log, reward="clicks", **{f"require_{side}": end + shift}).passed is passed


def test_an_unknown_interval_meets_no_requirement():
    log = production_log().with_columns(behavior_prob=0.25)
    assert mclog.estimate(log, reward="clicks", require_above=-1e9).passed is False


def test_a_comparison_passes_if_one_target_meets_every_requirement():
    keywords = {"target": ["stay", "target_prob"], "reward": REWARDS, "require_above": 0}
    result = mclog.compare(production_log(), **keywords)
    assert result.passed and [(o.target, o.passed) for o in result.requirements] == [
        ("stay", False),
        ("target_prob", True),
    ]
    assert result.rewards["complaints"].targets["stay"].verdict == "worse"
    # Each requirement is met by one of them, but neither meets both.
    assert mclog.compare(production_log(), **keywords, require_below="complaints=0").passed is False


@pytest.mark.parametrize(("margin", "status"), [("0", 0), ("0.5", 3)])
def test_a_failed_requirement_exits_with_3_and_is_named(margin, status, tmp_path):
    production_log().write_parquet(path := tmp_path / "log.parquet")
    command = [
        "estimate",
        str(path),
        "--reward",
        "revenue",
        "--reward",
        "clicks",
        "--require-above",
        f"clicks={margin}",
    ]
    done, as_json = (CliRunner().invoke(main, [*command, *more]) for more in ([], ["--json"]))
    assert done.exit_code == as_json.exit_code == status
    assert ("Failed: the difference in clicks must be above 0.5" in done.stdout) == bool(status)
    assert json.loads(as_json.stdout)["rewards"]["clicks"]["target"]["verdict"] == "better"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"require_above": "views=0"}, "the rewards are: clicks, revenue, complaints"),
        ({"require_above": "much"}, "a number or a percentage"),
        ({"require_below": "nan"}, "a number or a percentage"),
        ({"interval": "bound", "return_range": (0, 1)}, "belongs to one reward"),
    ],
)
def test_what_cannot_be_meant_is_refused(keywords, message):
    with pytest.raises(mclog.UsageError, match=message):
        mclog.estimate(production_log(50), reward=REWARDS, **keywords)


def test_a_requirement_needs_a_target():
    with pytest.raises(mclog.UsageError, match="Give --target"):
        mclog.estimate(production_log(50).drop("target_prob"), reward="clicks", require_above=0)


@pytest.mark.parametrize("by", ["country,device", ["country", "device"]])
def test_segments_of_several_columns_and_targets_are_those_of_the_parts(by):
    log = production_log(800)
    result = mclog.compare(log, target=["stay", "target_prob"], reward="clicks", by=by, estimator="weighted")
    assert result.segments.columns[:3] == ["country", "device", "target"] and result.segments.height == 8
    assert "By country, device, target:" in repr(result)
    for row in result.segments.to_dicts():
        part = log.filter(country=row["country"], device=row["device"])
        alone = mclog.estimate(part, target=row["target"], reward="clicks", estimator="weighted")
        assert (row["episodes"], row["value"]) == (part.height, pytest.approx(alone.target.value))


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_each_episodes_change_is_that_of_leaving_it_out(suffix, tiny_batches, tmp_path):
    log, path = production_log(25, 2).sample(fraction=1, shuffle=True, seed=0), tmp_path / f"out.{suffix}"
    mclog.estimate(log, reward="revenue", episodes_out=path)
    rows = getattr(pl, f"read_{suffix}")(path).sort("episode")
    truth = (
        log.group_by("episode")
        .agg(pl.sum("revenue"), w=(pl.col("target_prob") / 0.5).product())
        .sort("episode")
    )
    returns, weights = truth["revenue"].to_numpy(), truth["w"].to_numpy()
    without = [np.average(np.delete(returns, i), weights=np.delete(weights, i)) for i in range(25)]
    assert rows["return"].to_numpy() == pytest.approx(returns) and rows["weight"].to_numpy() == pytest.approx(
        weights
    )
    assert rows["change"].to_numpy() == pytest.approx(without - np.average(returns, weights=weights))


def test_the_report_lists_the_episode_that_moves_the_answer_though_it_is_light():
    log = production_log(500).with_columns(pl.col("revenue").clip(-11, -9))
    light = log.filter(action="old")["episode"][7]
    log = log.with_columns(revenue=pl.when(episode=light).then(5000).otherwise("revenue"))
    report = mclog.report(log, reward="revenue")
    assert report.influential[0]["episode"][0] == light
    assert light not in [heavy.episode for heavy in report.check.targets[0].heaviest]


def test_the_reports_curves_and_histograms_count_sample_weights():
    log = production_log(300).with_columns(sample_weight=1 + 2 * (pl.col("clicks") == 0))
    report = mclog.report(log, reward="clicks")
    for target, value in ((None, report.estimate.behavior), (0, report.estimate.target)):
        own = pl.col("target").eq_missing(target)
        assert report.settling.filter(own)["weighted"][-1] == pytest.approx(value.value)
        assert report.returns.filter(own)["share"][-1] == pytest.approx(value.value)
