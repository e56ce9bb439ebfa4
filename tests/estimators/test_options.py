"""The options that choose estimators, intervals and risk, in the library and on the command line."""

import json
import subprocess
import sys

import polars as pl
import pytest
import textbook
from pytest import approx

import mclog
from mclog.errors import UsageError
from mclog.estimators import ESTIMATORS

LOG = textbook.random_log(0, episodes=100, longest=2).with_columns(q=0.0, v=0.0)


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "mclog", *map(str, arguments)], capture_output=True, text=True
    )


@pytest.mark.parametrize("name", list(ESTIMATORS)[1:])
def test_the_first_estimator_is_the_headline_and_all_lists_every_one(name):
    target = mclog.estimate(LOG, estimator=[name, "all"], return_range=(-9, 9)).target
    assert (target.estimator, target.value) == (name, target.estimates[name])
    assert target.ci_low <= target.value <= target.ci_high
    assert target.estimates == approx(mclog.estimate(LOG, estimator="all").target.estimates)
    assert set(target.estimates) == set(ESTIMATORS) - {"auto"}


def test_ordinary_has_tables_of_its_own_and_the_others_say_that_they_lack_them():
    states = mclog.estimate(LOG, estimator="ordinary").states
    assert states["value"].equals(states["ordinary"])
    result = mclog.estimate(LOG, estimator="doubly_robust")
    assert result.states["value"].equals(result.states["weighted"])
    assert "weighted_tables" in [note.code for note in result.notes]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"estimator": "magic"}, "weighted_doubly_robust"),
        ({"interval": "normal"}, "bootstrap"),
        ({"interval": "bound"}, "--return-range"),
        ({"interval": "bound", "return_range": (0, float("inf"))}, "finite"),
        ({"interval": "bootstrap", "estimator": "model"}, "does not refit"),
        ({"q_column": "q"}, "go together"),
        ({"q_column": "q", "v_column": "v", "estimator": "model"}, "doubly robust"),
        ({"q_column": ["q", "q"], "v_column": ["v", "v"]}, "once for each target"),
        ({"quantiles": "0.5,half"}, "'half'"),
        ({"quantiles": 1}, "--quantiles"),
        ({"cvar": float("nan")}, "--cvar"),
        ({"seed": -1}, "--seed"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(UsageError, match=words):
        mclog.estimate(LOG, **options)


@pytest.mark.parametrize(
    ("log", "options", "words"),
    [
        (LOG.drop("action"), {"estimator": "model"}, "no action column"),
        (LOG.drop("q"), {"q_column": "q", "v_column": "v"}, "no column is named q"),
        (LOG.with_columns(v=None), {"q_column": "q", "v_column": "v"}, "v must not be null"),
        (LOG, {"interval": "bound", "return_range": (0, 1)}, "beyond --return-range"),
    ],
)
def test_logs_that_cannot_serve(log, options, words):
    with pytest.raises(mclog.MclogError, match=words):
        mclog.estimate(log, **options)


def test_an_estimator_with_no_target_is_noted():
    result = mclog.estimate(LOG.drop("target_prob"), estimator="model")
    assert result.target is None
    assert "no_target" in [note.code for note in result.notes]


def test_the_command_mirrors_the_library(tmp_path):
    LOG.write_parquet(path := tmp_path / "log.parquet")
    options = "--estimator model --estimator all --q-column q --v-column v --quantiles 0.05,0.5 --cvar 0.05"
    done = run("estimate", path, *options.split(), "--actions-out", tmp_path / "q.parquet", "--json")
    keywords = {"q_column": "q", "v_column": "v", "quantiles": [0.05, 0.5], "cvar": 0.05}
    result = mclog.estimate(path, estimator=["model", "all"], **keywords)
    assert json.loads(done.stdout) == json.loads(json.dumps(result.to_dict()))
    assert pl.read_parquet(tmp_path / "q.parquet").equals(result.actions)
    refused = run("compare", path, "--target", "uniform", "--interval", "bound")
    assert refused.returncode == 2 and "--return-range" in refused.stderr
