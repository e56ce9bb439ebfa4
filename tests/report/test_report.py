"""A report's numbers, its page, and the charts of each kind of result."""

import json
import shlex
import sys
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from diagnostics import logs

import mclog
from mclog.charts.plotting import charts_of
from mclog.cli.main import main
from mclog.log.log import View

BLACKJACK, STICK = "data/blackjack.parquet", "data/stick_at_20.csv"


@pytest.fixture(scope="module")
def blackjack():
    return mclog.report(BLACKJACK, target=STICK)


def titles(result):
    return [chart.title["text"] for panels in charts_of(result).values() for chart in panels]


def test_a_report_says_what_estimate_compare_and_check_say(blackjack):
    estimate = mclog.estimate(BLACKJACK, target=STICK)
    assert blackjack.estimate.to_dict() == estimate.to_dict()
    assert blackjack.estimate.states.equals(estimate.states)
    assert blackjack.check.to_dict() == mclog.check(BLACKJACK, target=STICK).to_dict()
    targets = [STICK, "uniform"]
    compared = mclog.report(BLACKJACK, target=targets).comparison
    assert compared.ranking.equals(mclog.compare(BLACKJACK, target=targets).ranking)


def test_it_reads_the_log_once(monkeypatch):
    passes, examine = [], View.examine
    monkeypatch.setattr(View, "examine", lambda *given, **more: passes.append(1) or examine(*given, **more))
    mclog.report(BLACKJACK, target=[STICK, STICK])
    mclog.check(BLACKJACK, target=STICK)
    assert len(passes) == 2


def test_each_point_of_the_settling_is_the_estimate_from_that_much_of_the_log(blackjack):
    log, points = pl.read_parquet(BLACKJACK), blackjack.settling.filter(target=0)
    assert points["episodes"][-1] == 2000
    for point in points.reverse().gather_every(20).to_dicts():
        target = mclog.estimate(log.filter(pl.col("episode") < point["episodes"]), target=STICK).target
        assert point["weighted"] == pytest.approx(target.value)
        assert point["ordinary"] == pytest.approx(target.estimates["ordinary"])
    final = blackjack.estimate.target
    assert points["ci_low", "ci_high"].row(-1) == pytest.approx((final.ci_low, final.ci_high))


def test_the_distributions_of_returns_have_the_policies_values_as_means(blackjack):
    means = blackjack.returns.group_by("target", maintain_order=True).agg(pl.col("low").dot("share"))
    assert blackjack.returns["low"].unique().sort().to_list() == [-1, 0, 1]
    assert means["low"].to_list() == pytest.approx(
        [blackjack.estimate.behavior.value, blackjack.estimate.target.value]
    )


@pytest.mark.parametrize("count", [1, 2])
def test_wrong_probabilities_leave_no_verdict(count):
    actions = np.random.default_rng(0).integers(2, size=2000)
    log = pl.DataFrame({"action": actions, "reward": actions, "behavior_prob": 1.0, "good": actions})
    log = log.with_columns(behavior_prob=pl.Series(np.where(actions, 0.6, 0.9)), also="good")
    assert mclog.estimate(log, target="good", bandit=True).target.verdict == "inconclusive"
    result = mclog.report(log, target=["good", "also"][:count], bandit=True)
    answer = result.to_dict()
    assert result.verdict.startswith("There is no verdict") and "better" not in repr(result)
    for target in answer.get("targets") or [answer["target"]]:
        assert (target["verdict"], target["ci_low"], target["difference"]["ci_low"]) == (
            "inconclusive",
            None,
            None,
        )


def test_a_report_finds_what_check_finds_among_states_that_it_skips(monkeypatch, tiny_batches, tmp_path):
    monkeypatch.setattr("mclog.diagnostics.propensity_sums.SAMPLED_ROWS", 1000)
    log = logs.shifted(logs.continuous(np.random.default_rng(1)))
    log.write_parquet(path := tmp_path / "log.parquet", row_group_size=250)
    (problem,) = mclog.report(path).check.problems
    assert "where state[" in problem.first
    assert [problem] == mclog.check(path).problems


def test_the_logging_policys_value_stands_without_its_probabilities():
    log = pl.DataFrame({"action": [0, 1], "reward": [1.0, 3.0], "behavior_prob": 1.0})
    verdict = mclog.report(log, bandit=True).verdict
    assert (
        verdict
        == "The logging policy is worth 2.00 per episode, but its logged probabilities cannot be trusted."
    )


def test_the_page_holds_the_command_that_makes_it_again(tmp_path):
    page = tmp_path / "my page.html"
    options = {"gamma": 0.9, "return_range": (-1, 1), "bins": {"player_sum": [15, 18]}, "tables": False}
    made = mclog.report(BLACKJACK, target="uniform", output=page, **options)
    first = page.read_text()
    again = CliRunner().invoke(main, [*shlex.split(made.provenance.command)[1:], "--json"])
    assert again.exit_code == 0, again.output
    assert json.loads(again.stdout)["target"] == made.to_dict()["target"]
    assert f"mclog {mclog.__version__}" in first and BLACKJACK in first


def test_a_refusal_leaves_an_earlier_page_as_it_was(tmp_path):
    (page := tmp_path / "page.html").write_text("earlier")
    with pytest.raises(mclog.MclogError, match="reward must not be null"):
        mclog.report(pl.DataFrame({"episode": [1, 2], "reward": [1.0, None]}), output=page)
    with pytest.raises(mclog.UsageError, match=r"\.html"):
        mclog.report(BLACKJACK, output=tmp_path / "page.pdf")
    assert page.read_text() == "earlier"


def test_a_missing_extra_is_named(monkeypatch, tmp_path, blackjack):
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    for draw in (blackjack.plot, lambda: mclog.report(BLACKJACK, output=tmp_path / "page.html")):
        with pytest.raises(mclog.MclogError, match=r"\[report\]"):
            draw()


def test_the_largest_page_is_under_3_mb(tmp_path):
    """The most maps of the most cells, long names, and many targets."""
    rng, rows = np.random.default_rng(0), 30 * 30 * 4 * 2
    grid = np.tile(np.indices((30, 30, 4)).reshape(3, -1), 2)
    log = pl.DataFrame(
        {"a": grid[0], "b": grid[1], "c": grid[2], "action": rng.integers(2, size=rows), "behavior_prob": 0.5}
    )
    targets = {f"{number}" + "<" * 2000: rng.random(rows) for number in range(13)}
    log = log.with_columns(
        episode=pl.format("{}" + "<" * 500, pl.int_range(rows)), reward=rng.normal(size=rows), **targets
    )
    result = mclog.report(log, state="a,b,c", target=list(targets), output=(page := tmp_path / "page.html"))
    assert titles(result).count("Greedy action") == 4
    assert page.stat().st_size < 2_000_000


ONE = {"episode": [1], "state": [0], "action": [0], "reward": [1.0], "behavior_prob": [0.5]}
AWKWARD = {
    "one row": (ONE, {"target": "uniform"}),
    "rewards alone": ({"episode": [1, 2], "reward": [0.5, 1e12]}, {}),
    "no matching episode": (ONE | {"target_prob": [0.0]}, {}),
    "weights beyond a float": (
        {"episode": np.repeat([1, 2], 1100), "reward": 1.0, "behavior_prob": 0.5, "target_prob": 1.0},
        {},
    ),
    "continuous states": (logs.continuous(np.random.default_rng(0)), {"target": "uniform"}),
    "binned states": (logs.continuous(np.random.default_rng(0)), {"bins": {"state[0]": 4, "state[1]": 5}}),
    "vectors": ({"state": [[0, 1], [1, 1]], "action": [[0], [1]], "reward": [1, 2]}, {"bandit": True}),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_an_awkward_log_gives_a_clean_page(case, tmp_path, capfd):
    columns, options = AWKWARD[case]
    result = mclog.report(pl.DataFrame(columns), output=(page := tmp_path / "page.html"), **options)
    text = page.read_text()
    assert f"<h1>{result.verdict}</h1>" in text
    assert not [word for word in ("NaN", "undefined", "Infinity", "None", ">nan") if word in text]
    assert capfd.readouterr().err == ""
    json.dumps(result.to_dict(), allow_nan=False)


def test_blackjack_is_laid_out_as_in_the_textbook(blackjack):
    maps = charts_of(blackjack)["states"]
    assert [chart.title["subtitle"] for chart in maps] == ["usable_ace=false"] * 2 + ["usable_ace=true"] * 2
    layer = maps[0].to_dict()["layer"][0]["encoding"]
    assert (layer["x"]["axis"]["title"], layer["y"]["axis"]["title"]) == ("dealer_card", "player_sum")
    cells = {(cell["y"] + 12, cell["x"] + 1): cell["value"] for cell in maps[0].data["values"]}
    states = blackjack.estimate.states.filter(~pl.col("usable_ace")).drop_nulls("value")
    assert cells == {(y, x): value for y, x, value in states["player_sum", "dealer_card", "value"].rows()}


def test_each_kind_of_result_has_its_charts(blackjack):
    values = ["Value of each policy", "Difference from the logging policy"]
    assert titles(mclog.compare(BLACKJACK, target=[STICK, "uniform"])) == values
    assert titles(mclog.improve(BLACKJACK))[:2] == values
    assert (
        titles(mclog.solve("blackjack")) == ["v(s) under the best policy", "Actions of the best policy"] * 2
    )
    assert titles(mclog.solve("loop")) == ["v(s) under the best policy"]
    assert titles(blackjack.check) == ["Weight that the heaviest episodes hold", "Length of episodes"]
    assert list(charts_of(blackjack)) == ["values", "settling", "returns", "weights", "lengths", "states"]
    with pytest.raises(mclog.MclogError, match="nothing to draw"):
        mclog.simulate("loop", episodes=2).plot()


def test_plot_gives_a_valid_chart_and_writes_pictures(blackjack, tmp_path):
    assert blackjack.plot(tmp_path / "all.svg").to_dict(validate=True)["concat"]
    assert mclog.solve("loop").plot().to_dict(validate=True)["concat"]
    assert "How the estimates settle" in ElementTree.parse(tmp_path / "all.svg").getroot().itertext()
    blackjack.estimate.plot(tmp_path / "values.png", chart="values")
    assert (tmp_path / "values.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(mclog.UsageError, match="values, states"):
        blackjack.estimate.plot(chart="settling")


def cells_of(chart, field):
    return {(cell["y"] + 12, cell["x"] + 1): cell.get(field) for cell in chart.data["values"]}


def test_a_policy_is_drawn_as_it_is_beside_its_improvement():
    _, own, greedy, *_ = charts_of(mclog.solve("blackjack", policy=STICK))["states"]
    assert {total for (total, _), action in cells_of(own, "action").items() if action == "stick"} == {20, 21}
    assert cells_of(greedy, "action")[19, 5] == "stick" and "improvement" in greedy.title["text"]
    _, random, *_ = charts_of(mclog.solve("blackjack", policy="uniform"))["states"]
    assert set(cells_of(random, "action").values()) == {"mixed"}
    (bars,) = charts_of(mclog.solve("loop", policy={0: "end"}, gamma=0.9, epsilon=0.2))["states"]
    assert "end 90% → back" in json.dumps(bars.to_dict(), ensure_ascii=False)


def test_a_learner_is_drawn_with_its_doubtful_states_marked():
    learned = mclog.simulate("blackjack", episodes=1500, seed=1, learn="exploring-starts")
    assert titles(learned)[:3] == [
        "Learning curve",
        "v(s) under the learned policy",
        "Actions of the learned policy",
    ]
    notes = learned.states.filter(~pl.col("usable_ace"))["player_sum", "dealer_card", "greedy_note"]
    assert cells_of(charts_of(learned)["states"][1], "note") == {(y, x): note for y, x, note in notes.rows()}
    assert set(notes["greedy_note"]) == {None, "tie", "only action tried"}
    assert learned.plot().to_dict(validate=True)["concat"]


def test_a_policy_learned_on_bins_is_drawn():
    improved = mclog.improve(BLACKJACK, bins={"player_sum": [15, 18]})
    assert "Actions of the learned policy" in titles(improved)


def test_the_curves_say_when_the_headline_is_another_estimator(blackjack, tmp_path):
    page, targets = tmp_path / "page.html", ["uniform", STICK]
    result = mclog.report(BLACKJACK, target=targets, estimator="model", tables=False, output=page)
    assert "The headline estimator is model." in page.read_text()
    for chart, target in zip(charts_of(result)["settling"], result.comparison.targets, strict=True):
        assert chart.title["subtitle"] == f"{target.name}, with weighted IS's 95% interval"
        assert chart.layer[-1].data["values"] == [{"y": target.value, "series": "headline"}]
    assert "headline" not in charts_of(blackjack)["settling"][0].to_json(validate=False)


def test_the_band_is_not_called_a_bound():
    result = mclog.report(BLACKJACK, target=STICK, interval="bound", return_range=(-1, 1), tables=False)
    assert charts_of(result)["settling"][0].title["subtitle"].endswith("with its 95% interval")


def test_the_page_of_an_ab_test_with_returning_users(tmp_path):
    rng = np.random.default_rng(0)
    user = rng.integers(2000, size=5000)
    revenue = (rng.random(5000) < 0.05 + 0.05 * (user % 2)) * rng.lognormal(size=5000)
    log = pl.DataFrame({"user_id": user, "action": user % 2, "reward": revenue, "behavior_prob": 0.5})
    page, arms = tmp_path / "page.html", ["always:0", "always:1"]
    result = mclog.report(log, bandit=True, target=arms, output=page)
    text, lift = page.read_text(), revenue[user % 2 == 1].mean() - revenue[user % 2 == 0].mean()
    for place in (text, repr(result)):
        assert f"always:1 minus always:0 is {lift:+.3f} (97.5% interval: " in " ".join(place.split())
    assert "log scale" in text  # or the purchases would be too low to see
    assert 'class="cautions"' not in text and "Each line is" not in text
