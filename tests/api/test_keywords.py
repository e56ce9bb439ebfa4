"""One declaration of an option serves the function, its help and the command."""

import inspect
import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import mclog
from mclog.api.keywords import EstimateKeywords, ImproveKeywords, SimulateKeywords
from mclog.api.simulate import LEARNERS
from mclog.cli.main import main
from mclog.control.improvement import METHODS
from mclog.estimators import INTERVALS
from mclog.log.log import View
from mclog.options import Reading, declared

SAMPLE = str(Path(__file__).parents[2] / "data" / "blackjack.parquet")


@pytest.mark.parametrize(
    ("group", "name", "known"),
    [
        (EstimateKeywords, "interval", INTERVALS),
        (ImproveKeywords, "method", METHODS),
        (SimulateKeywords, "learn", LEARNERS),
    ],
)
def test_the_choices_are_all_that_exist(group, name, known):
    assert set(declared(group)[name].choices) == set(known)


def test_help_has_types_defaults_and_every_reading_option():
    gamma = inspect.signature(mclog.estimate).parameters["gamma"]
    assert (gamma.annotation, gamma.default, gamma.kind) == (float, 1, gamma.KEYWORD_ONLY)
    assert "gamma : float, default 1.0\n    The discount.\n" in mclog.estimate.__doc__
    assert all(f"\n{name} : " in mclog.estimate.__doc__ for name in Reading.__annotations__)


def test_a_wrong_keyword_or_choice_is_refused_before_any_work():
    with pytest.raises(TypeError, match=r"check\(\) got an unexpected keyword argument 'gamma'"):
        mclog.check("absent.csv", gamma=0.9)
    for wrong in ({"visit": None}, {"visit": "first_only"}, {"unfinished": "skip"}):
        with pytest.raises(mclog.UsageError, match=f"takes .*, not {next(iter(wrong.values()))!r}"):
            mclog.estimate("absent.csv", **wrong)
    assert mclog.simulate(env="loop", episodes=5, learn="epsilon_greedy").learn == "epsilon-greedy"


def test_a_repeated_state_names_several_columns():
    def printed(*options):
        return CliRunner().invoke(main, ["estimate", SAMPLE, *options]).stdout

    both = printed("--state", "player_sum,usable_ace")
    assert (
        printed("--state", "player_sum", "--state", "usable_ace") == both != printed("--state", "usable_ace")
    )


def test_two_outputs_are_not_one_file_through_a_link(tmp_path):
    (tmp_path / "link.csv").symlink_to(tmp_path / "states.csv")
    with pytest.raises(mclog.UsageError, match="same file"):
        mclog.estimate(SAMPLE, states_out=tmp_path / "states.csv", episodes_out=tmp_path / "link.csv")


def test_a_report_s_command_holds_just_what_was_asked(tmp_path):
    options = {"state": ["player_sum", "usable_ace"], "require_above": {"reward": -1}, "seed": 0}
    made = mclog.report(SAMPLE, target="uniform", in_sample=True, **options)
    words = shlex.split(made.provenance.command)
    asked = "--target uniform --require-above reward=-1 --in-sample --state player_sum --state usable_ace"
    assert words[3:] == asked.split()
    again = CliRunner().invoke(main, [*words[1:], "-o", str(tmp_path / "page.html"), "--json"])
    assert json.loads(again.stdout)["target"] == made.to_dict()["target"]


def test_a_report_looks_for_the_held_out_episodes_once(monkeypatch):
    policy, passes, examine = mclog.improve(SAMPLE, method="greedy").policy, [], View.examine
    whole = mclog.check(SAMPLE, target=policy)
    monkeypatch.setattr(View, "examine", lambda *a, **k: passes.append(1) or examine(*a, **k))
    check = mclog.report(SAMPLE, target=policy).check
    assert len(passes) == 3
    assert (check.targets[0].coverage, check.endings) == (whole.targets[0].coverage, whole.endings)
