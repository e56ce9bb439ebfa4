"""Chapter 5 of Sutton and Barto, at small sizes. benchmarks/textbook.py runs the full ones."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import mclog
from mclog.simulators.examples import blackjack
from mclog.simulators.problem import owners

STICK = Path(__file__).parents[2] / "data/stick_at_20.csv"
STATE = ["player_sum", "dealer_card", "usable_ace"]
START = {"player_sum": 13, "dealer_card": 2, "usable_ace": True}
TRUTH = -0.2772042


def test_exact_blackjack():
    sticking = mclog.solve("blackjack", policy=STICK)
    assert sticking.states.height == 200
    assert sticking.states.filter(**START)["value"].item() == pytest.approx(TRUTH, abs=5e-8)
    assert sticking.value == pytest.approx(-0.353554, abs=5e-7)
    best = mclog.solve("blackjack")
    assert best.value == pytest.approx(-0.046556, abs=5e-7)
    sticks = best.states.filter(greedy_action="stick").group_by("usable_ace", "dealer_card")
    assert sticks.min().sort("usable_ace", "dealer_card")["player_sum"].to_list() == [
        *(17, 13, 13, 12, 12, 12, 17, 17, 17, 17),
        *(19, 18, 18, 18, 18, 18, 18, 18, 19, 19),
    ]


def test_first_visit_values_approach_the_exact_ones():
    log = mclog.simulate("blackjack", episodes=100_000, policy=STICK, seed=1).log
    both = mclog.estimate(log).states.join(mclog.solve("blackjack", policy=STICK).states, on=STATE)
    assert both.height == 200
    assert ((both["value"] - both["value_right"]).abs() * both["visits"].sqrt()).max() < 4


def test_exploring_starts_reach_the_optimal_policy():
    learned = mclog.simulate(
        "blackjack", episodes=10_000_000, learn="exploring-starts", seed=1, keep_log=False
    )
    q = mclog.solve("blackjack").actions.with_columns(loss=pl.max("value").over(STATE) - pl.col("value"))
    chosen = learned.policy.join(q, on=[*STATE, "action"])
    assert chosen.height == 200 and chosen["loss"].max() < 0.02


def test_the_exact_variance_of_ordinary_sampling():
    """E[(ρG)²] under random play is E[2ᵀ G²] under the target, which obeys m = 2 (r² + P m)."""
    game = blackjack()
    pairs = game.choices.pairs()
    taken = ((pairs["player_sum"] >= 20) == (pairs["action"] == "stick")).to_numpy()
    pair = owners(game.first_outcome)
    m = np.zeros(201)
    for _ in range(30):
        terms = 2 * taken[pair] * game.prob * (game.reward**2 + m[game.next_state])
        m = np.bincount(game.choices.pair_state[pair], terms, 201)
    assert m[game.choices.states.to_list().index(START)] - TRUTH**2 == pytest.approx(10.156, abs=5e-4)


def test_weighted_sampling_has_less_error_early_on():
    log = mclog.simulate("blackjack", episodes=200_000, start=START, target=STICK, seed=1).log
    ratio = pl.col("target_prob") / pl.col("behavior_prob")
    products = log.group_by("episode").agg(ratio.product() * pl.sum("reward"))["target_prob"]
    assert products.var() == pytest.approx(10.156, rel=0.1)
    # Each run of ten episodes gets a state of its own, so that one call estimates them all.
    runs = log.filter(pl.col("episode") < 10_000).with_columns(state=pl.col("episode") // 10)
    table = mclog.estimate(runs).states
    ordinary, weighted = (
        ((table[name].fill_null(0) - TRUTH) ** 2).mean() for name in ("ordinary", "weighted")
    )
    assert ordinary == pytest.approx(10.156 / 10, rel=0.3)
    assert weighted < 0.8 * ordinary


def test_ordinary_sampling_strays_on_the_loop():
    logs = [mclog.simulate("loop", episodes=20_000, seed=seed).log for seed in range(5)]
    estimates = [mclog.estimate(log, target={0: "back"}).to_dict()["target"]["estimates"] for log in logs]
    assert [each["weighted"] for each in estimates] == pytest.approx([1] * 5, abs=1e-12)
    assert np.ptp([each["ordinary"] for each in estimates]) > 0.1


def test_epsilon_greedy_control_learns_to_sail():
    learned = mclog.simulate("sailboat", episodes=500_000, learn="epsilon-greedy", seed=1, keep_log=False)
    best = mclog.solve("sailboat", epsilon=0.1)
    assert best.value == pytest.approx(best.upper_bound, abs=1e-8)
    assert mclog.solve("sailboat", policy=learned.policy).value == pytest.approx(best.value, rel=0.05)
