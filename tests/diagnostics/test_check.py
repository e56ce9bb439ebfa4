"""What `check` lists and measures, against logs small enough to work by hand."""

import json
import pickle
from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from diagnostics import logs

import mclog
from mclog.cli.main import main
from mclog.log.workers import Threads
from mclog.stats.histogram import Histogram

SOUND = """episode,step,state,action,reward,behavior_prob,target_prob,terminated,truncated
1,0,A,go,1,0.5,0.8,0,0
1,1,A,go,1,0.5,0.8,0,0
1,2,B,stop,2,0.25,0.5,1,0
2,0,A,stop,0,0.5,0.2,1,0
3,0,B,go,-1,0.75,0.5,0,0
3,1,A,stop,4,0.5,0.2,0,1
"""
FAULTY = "4,0,A,go,,0.5,0.8,0,0\n4,2,A,go,,0.5,0.8,1,0\n5,0,A,go,1,-0.69,0.8,1,0\n"


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "log.csv").write_text(text)
        return str(path)

    return save


def test_lengths_endings_and_weights_of_the_worked_example(saved):
    result = mclog.check(saved(SOUND))
    answer = result.to_dict()
    assert (result.trusted, result.episodes, result.steps, result.problems) == (True, 3, 6, [])
    assert answer["lengths"] == {"shortest": 1, "median": 2, "mean": 2.0, "p99": 3, "longest": 3}
    assert answer["endings"] == {"terminated": 2, "truncated": 1, "unfinished": 0}
    assert answer["probabilities"] == {"plausible": True, "smallest": 0.25, "certain": 0.0}
    weights, (target,) = np.array([5.12, 0.4, 4 / 15]), result.targets
    assert [(e.episode, e.episode_return, e.steps) for e in target.heaviest] == [
        (1, 4, 3),
        (2, 0, 1),
        (3, 3, 2),
    ]
    assert [e.weight for e in target.heaviest] == pytest.approx(weights)
    assert [e.share for e in target.heaviest] == pytest.approx(weights / weights.sum())
    assert target.top_percent_share == pytest.approx(weights[0] / weights.sum())


@pytest.mark.parametrize("target", [None, "uniform"])
def test_every_problem_is_listed_with_its_count_and_first_place(saved, target):
    result = mclog.check(saved(SOUND + FAULTY), target=target)
    assert not result.trusted
    assert (result.episodes, result.steps) == (5, 9)
    assert {problem.code: (problem.count, problem.first) for problem in result.problems} == {
        "missing_value": (2, "episode 4, step 0, value null"),
        "skipped_step": (1, "episode 4, step 2"),
        "bad_probability": (1, "episode 5, step 0, value -0.69"),
    }


def test_sound_episodes_are_still_measured_and_a_policys_gaps_still_found(saved):
    result = mclog.check(saved(SOUND + FAULTY), target={"A": "go"})
    assert result.lengths.longest == 3
    assert "lacks 1 state" in result.problems[-1].message
    assert mclog.check(saved(SOUND), target={"A": "go"}, missing_states="behavior").trusted


@pytest.mark.parametrize(
    "rows", [FAULTY, "1,0,A,go,oops,0.5,0.8,1,0\n", "1,0,A,go,1,0.5,0.8,0,0\n", "1,0,A,go,1,0.5,0.8,1,0,7\n"]
)
def test_a_log_with_no_usable_episode_gives_a_result(saved, rows):
    result = mclog.check(saved(SOUND.splitlines(keepends=True)[0] + rows))
    assert not result.trusted
    assert "cannot be trusted" in repr(result)


@pytest.mark.parametrize(("text", "status"), [(SOUND, 0), (SOUND + FAULTY, 1)])
def test_the_command_exits_1_if_the_log_cannot_be_trusted(saved, text, status):
    plain, strict = (CliRunner().invoke(main, ["check", saved(text), *more]) for more in ([], ["--json"]))
    assert plain.exit_code == strict.exit_code == status
    assert ("cannot be trusted" in plain.stdout) == bool(status)
    assert json.loads(strict.stdout)["trusted"] == (not status)


def test_unfinished_episodes_are_counted_and_are_a_problem_if_they_move_the_value(saved):
    path = saved(SOUND + "4,0,A,go,100,0.5,0.8,0,0\n")
    result = mclog.check(path)
    assert (result.trusted, result.endings.unfinished, result.lengths.mean) == (False, 1, 1.75)
    assert mclog.check(path, unfinished="drop").trusted


def test_a_log_with_no_probabilities_is_sound_but_says_what_it_cannot_do():
    result = mclog.check(pl.DataFrame({"episode": [1, 1, 2], "reward": [0, 1, 2]}))
    assert (result.trusted, result.probabilities) == (True, None)
    assert [note.code for note in result.notes] == ["no_probabilities"]


GAPPY = pl.DataFrame({"state": list("AAABC"), "action": list("xxxyz"), "reward": 1.0, "behavior_prob": 0.5})
WANTS = {"A": {"x": 0.25, "y": 0.75}, "B": {"y": 1}, "C": {"x": 0.5, "z": 0.5}}


def wants(states):
    return {action: [WANTS[state].get(action, 0) for state in states["state"]] for action in "xyz"}


@pytest.mark.parametrize("target", [WANTS, wants])
def test_coverage_names_the_actions_that_were_never_logged(target):
    coverage = mclog.check(GAPPY, target=target, bandit=True).targets[0].coverage
    assert (coverage.states, coverage.lacking_states) == (3, 2)
    assert coverage.unlogged_share == pytest.approx((3 * 0.75 + 0.5) / 5)
    assert [(gap.state, gap.actions, gap.episodes, gap.prob) for gap in coverage.gaps] == [
        ({"state": "A"}, ["y"], 3, 0.75),
        ({"state": "C"}, ["x"], 1, 0.5),
    ]


def test_coverage_is_the_same_for_a_target_in_any_place_of_a_report():
    for target in (WANTS, wants, "uniform"):
        second = mclog.report(GAPPY, target=[{"A": "x", "B": "y", "C": "z"}, target], bandit=True).check
        assert (
            second.targets[1].coverage == mclog.check(GAPPY, target=target, bandit=True).targets[0].coverage
        )


def test_thinly_logged_actions_are_named():
    log = pl.DataFrame({"action": [0] * 19 + [1], "reward": 1.0, "behavior_prob": [0.95] * 19 + [0.05]})
    (thin,) = mclog.check(log, target="uniform", bandit=True).targets[0].coverage.thin
    assert (thin.state, thin.action, thin.prob, thin.logged) == ({}, 1, 0.5, 0.05)


def test_weights_beyond_the_range_of_a_float_keep_their_shares():
    log = pl.DataFrame({"episode": np.repeat([1, 2], [1100, 1101]), "reward": 1.0})
    heaviest = mclog.check(log.with_columns(behavior_prob=0.5, target_prob=0.25)).targets[0].heaviest
    assert [(e.episode, e.weight) for e in heaviest] == [(1, None), (2, None)]
    assert [e.share for e in heaviest] == pytest.approx([2 / 3, 1 / 3])


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.9g}"))


@pytest.mark.parametrize("kind", [logs.drifting, logs.continuous])
def test_summaries_that_travel_and_merge_give_the_result_of_the_whole(kind, request, monkeypatch, tmp_path):
    log = kind(np.random.default_rng(0))[:400].with_columns(target_prob=0.2)
    log.write_parquet(path := tmp_path / "log.parquet", row_group_size=50)
    whole = mclog.report(path)
    trips = []

    class Remote(Threads):
        def _running(self, function, tasks, activity):
            trips.extend([activity] * len(tasks))
            sent = pickle.dumps(function)
            return nullcontext(pickle.loads(pickle.dumps(pickle.loads(sent)(task))) for task in tasks)

    request.getfixturevalue("tiny_batches")
    monkeypatch.setattr("mclog.log.log.Threads", Remote)
    parts = mclog.report(path)
    assert trips.count("Reading") > 4
    assert rounded(parts.to_dict()) == rounded(whole.to_dict())
    for name in ("settling", "returns"):
        assert rounded(getattr(parts, name).rows()) == rounded(getattr(whole, name).rows())


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (1e9, 1e-3), (0, 1e300), (5, 0), (0, 1e-310)])
def test_merged_histograms_equal_the_whole(centre, spread):
    values = centre + spread * np.random.default_rng(0).standard_t(3, 3000)
    whole, merged = Histogram(2048), Histogram(2048)
    whole.add(values)
    for part in np.array_split(values[np.argsort(np.abs(values - centre))], 7):
        other = Histogram(2048)
        other.add(part)
        merged.merge(other)
    assert np.array_equal(whole.bins()[:4], merged.bins()[:4])
    assert whole.bins().total == pytest.approx(merged.bins().total)
    assert abs(whole.bins().quantile(0.5) - np.median(values)) <= np.ptp(values / 500) + 1e-300
    places, low, high = whole.bins().ranges(40)
    assert len(low) <= 42
    assert (low[places] <= whole.bins().low).all() and (whole.bins().high <= high[places]).all()


@pytest.mark.parametrize("seed", range(2))
def test_damaged_rows_give_a_result_and_never_an_error(seed, tmp_path):
    rng, junk = np.random.default_rng(seed), ["", "nan", "inf", "-1", "0", "1", "1e308", "1e-320", "x", "7"]
    for _ in range(25):
        header, *rows = [line.split(",") for line in SOUND.splitlines()]
        for _ in range(rng.integers(1, 4)):
            rows[rng.integers(len(rows))][rng.integers(len(header))] = rng.choice(junk)
        (path := tmp_path / "log.csv").write_text("\n".join(map(",".join, [header, *rows])))
        target = [None, "uniform", {"A": "go", "B": "stop"}][rng.integers(3)]
        result = mclog.check(path, target=target)
        json.dumps(result.to_dict(), allow_nan=False)
        try:
            mclog.estimate(path, target=target)
        except mclog.MclogError:
            assert not result.trusted
        assert result.conclusion() in repr(result)


@pytest.mark.parametrize("forced", [0.0, 0.08])
def test_it_says_that_every_action_was_logged_only_if_no_weight_is_missing(forced):
    random = np.random.default_rng(0)
    free, action = random.random(20_000) >= forced, random.integers(2, size=20_000)
    columns = {
        "action": action * free,
        "behavior_prob": np.where(free, 0.5, 1.0),
        "reward": random.random(20_000),
    }
    said = repr(mclog.check(pl.DataFrame(columns), bandit=True, target="always:1"))
    assert ("Every action" in said) == (not forced) and ("is missing" in said) == bool(forced)


def test_a_missing_feature_is_a_problem_only_where_states_are_tabled():
    for states, trusted in ((np.arange(200.0), True), (np.arange(200.0) % 2, False)):
        states[7] = np.nan
        log = pl.DataFrame({"state": states, "action": 0, "reward": np.arange(200.0)})
        assert mclog.check(log, bandit=True).trusted is trusted
