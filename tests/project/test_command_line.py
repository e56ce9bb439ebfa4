"""The `mclog` process, as shells and terminals meet it."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner

import mclog
from mclog.cli.main import main

SAMPLE = str(Path(__file__).parents[2] / "data" / "blackjack.parquet")
MCLOG = [sys.executable, "-m", "mclog"]


def run(*arguments, python=(), **environment):
    command = [sys.executable, *python, "-m", "mclog", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, encoding="utf-8")


def modules(*arguments):
    lines = run(*arguments, python=["-X", "importtime"]).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_and_small_logs_import_only_what_they_need():
    for_help, for_sample = modules("--help"), modules("estimate", SAMPLE)
    assert "click" in for_help and not for_help & {"polars", "pyarrow", "numpy", "numba"}
    assert "polars" in for_sample and not for_sample & {"numba", "scipy", "pandas", "altair"}


def test_version():
    assert run("--version").stdout == f"mclog, version {mclog.__version__}\n"


@pytest.mark.parametrize("name", main.commands)
def test_each_command_s_help_has_an_example(name):
    assert f"  mclog {name} " in CliRunner().invoke(main, [name, "-h"]).stdout.partition("Example:")[2]


@pytest.mark.parametrize(
    ("typed", "offered"), [("mclog est", "estimate"), ("mclog check --bandi", "--bandit")]
)
def test_completion(typed, offered):
    place = str(len(typed.split()) - 1)
    assert (
        run(_MCLOG_COMPLETE="bash_complete", COMP_WORDS=typed, COMP_CWORD=place).stdout
        == f"plain,{offered}\n"
    )


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([SAMPLE, "--target", "uniform", "--target", "target_prob"], 2),
        ([SAMPLE, "--gamma", "2"], 2),
        ([SAMPLE, "--nope"], 2),
        (["absent.csv"], 1),
    ],
)
def test_errors_go_to_stderr_with_their_status(arguments, status):
    done = run("estimate", *arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert "Error: " in done.stderr and "Traceback" not in done.stderr


def test_json_is_the_result():
    assert json.loads(run("estimate", SAMPLE, "--json").stdout) == mclog.estimate(SAMPLE).to_dict()


@pytest.mark.parametrize("command", ["estimate", "compare", "improve", "check"])
def test_a_narrow_terminal_loses_nothing(command, monkeypatch):
    monkeypatch.chdir(Path(SAMPLE).parent)
    narrow, wide = (
        CliRunner().invoke(main, [command, "blackjack.parquet"], env={"COLUMNS": columns}).stdout
        for columns in ("60", "120")
    )
    assert max(map(len, narrow.splitlines())) <= 60
    assert narrow.split() == wide.split()


def test_a_terminal_that_knows_only_ascii(tmp_path):
    log = tmp_path / "log.csv"
    pl.DataFrame({"state": ["東京", "Zürich"], "reward": [1, 2]}).write_csv(log)
    done = run("estimate", str(log), "--bandit", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.stdout.isascii() and "gamma = 1" in done.stdout and r"Z\xfcrich" in done.stdout
    assert run("estimate", "-h", PYTHONIOENCODING="ascii").returncode == 0


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*MCLOG, "estimate", SAMPLE], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


@pytest.mark.skipif(sys.platform != "linux", reason="the device and the cap are Linux's")
@pytest.mark.parametrize(
    ("shell", "message"),
    [
        ('"$@" > /dev/full', "Error: cannot write the output: No space left"),
        ('ulimit -v 100000; "$@"', "Error: memory probably ran out within the limit of 102 MB"),
    ],
)
def test_a_machine_that_runs_short(shell, message):
    done = subprocess.run(["sh", "-c", shell, "sh", *MCLOG, "check", SAMPLE], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and done.stderr.startswith(message)


def test_a_terminal_shows_progress_without_colour_if_asked(tmp_path):
    screen, terminal = pty.openpty()
    command = [*MCLOG, "simulate", "loop", "-n", "100000000000", "-o", tmp_path / "log.parquet"]
    environment = os.environ | {"NO_COLOR": "1", "TERM": "xterm-256color"}
    with subprocess.Popen(command, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        while b"%" not in shown:
            shown += os.read(screen, 4096)
        process.terminate()
    os.close(screen)
    assert b"\x1b[3" not in shown
    assert list(tmp_path.iterdir()) == []


def test_a_missing_extra_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "altair", None)
    done = CliRunner().invoke(main, ["report", SAMPLE, "-o", str(tmp_path / "report.html")])
    assert done.exit_code == 1 and 'pip install ".[report]"' in done.stderr
