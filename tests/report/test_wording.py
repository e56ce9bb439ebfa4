"""What results say in a terminal."""

from dataclasses import replace

import numpy as np
import polars as pl

import mclog
from mclog.results.page import figure, span
from mclog.results.values import Note

BLACKJACK = "data/blackjack.parquet"


def said(result):
    return " ".join(result.text(200).split())


def test_zero_has_a_sign_only_where_that_matters():
    assert figure(-1e-40, 100) == "0"
    assert figure(-0.001, 0.5, "+") == "-0.00"
    assert span(-0.001, 0.5, 0.5) == "-0.00 … 0.50"


def test_an_untested_model_is_not_said_to_have_passed():
    result = mclog.estimate(BLACKJACK, target="uniform", estimator="model")
    assert "does not contradict" in said(result)
    assert "does not contradict" not in said(replace(result, notes=[Note("model_untested", "")]))


def test_a_segment_shows_the_interval_behind_its_verdict():
    result = mclog.estimate(BLACKJACK, by="usable_ace")
    low, high, verdict = result.segments["difference_ci_low", "difference_ci_high", "verdict"].row(0)
    assert f"{low:.3f} … {high:.3f} {verdict}" in said(result)
    assert f"    {verdict}" not in result.text(100)


def test_an_unproven_policy_comes_with_a_next_step():
    result = mclog.improve(BLACKJACK)
    unproven = replace(result.holdout, target=replace(result.holdout.target, verdict="inconclusive"))
    assert "log more" not in said(result) and "log more" in said(replace(result, holdout=unproven))
    assert "log more" not in said(replace(result, holdout=unproven, kept_states=result.states))


def arms(control, treated):
    reward = np.r_[np.arange(400) < control, np.arange(400) < treated]
    return pl.DataFrame({"action": np.repeat(["old", "new"], 400), "reward": reward, "behavior_prob": 0.5})


def test_a_lift_is_given_only_over_a_positive_value():
    log, both = arms(100, 150), {"bandit": True, "target": ["always:new", "always:old"]}
    assert "a lift of 50%." in said(mclog.compare(log, **both))
    assert "lift" not in said(mclog.compare(log.with_columns(pl.col("reward").cast(int) - 1), **both))


def test_a_page_leaves_out_what_says_nothing(tmp_path):
    mclog.report(arms(100, 200), bandit=True, target="always:new", output=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "are alike" in page and "What to log next" not in page


def test_a_target_with_no_weight_has_no_curve_and_no_advice_to_log_the_same(tmp_path):
    actions = np.random.default_rng(0).integers(2, size=1000)
    episode, step = np.divmod(np.arange(1000), 25)
    log = pl.DataFrame({"episode": episode, "action": actions, "reward": actions * (step == 24)})
    mclog.report(log, behavior_prob=0.5, target="always:0", output=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "Every scored episode" in page and "no episode has weight" in page and "closer to it, or" in page
    assert ">ordinary<" not in page and "target, reweighted" not in page and "four times" not in page


def test_an_exact_solution_explains_a_missing_value():
    steps = pl.DataFrame(
        {"state": ["a", "b", "b"], "action": ["go", "go", "stay"], "next_state": [None, None, "b"]}
    )
    text = said(mclog.solve(steps.with_columns(reward=1), policy={"a": "go"}))
    assert "No value (–)" in text and "tried" not in text
