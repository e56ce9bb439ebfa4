"""What results say in a terminal."""

from dataclasses import replace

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


def test_an_unproven_policy_comes_with_a_next_step():
    result = mclog.improve(BLACKJACK)
    unproven = replace(result.holdout, target=replace(result.holdout.target, verdict="inconclusive"))
    assert "log more" not in said(result) and "log more" in said(replace(result, holdout=unproven))
    assert "log more" not in said(replace(result, holdout=unproven, kept_states=result.states))
