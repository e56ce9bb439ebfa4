"""Past a limit, on a full disk or at Ctrl-C, mclog stops cleanly and leaves earlier output as it was."""

import os
import subprocess
import sys

import polars as pl
import pyarrow.parquet as pq
import pytest
from log.forms import LOG, WORKED, assert_right, episode, saved, shuffled

import mclog
from mclog import MclogError

linux = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")


def capped(folder, limit, size, *arguments):
    """Run the command with a cap on one resource, and on its time."""
    script = f"""if True:
        import resource
        from mclog.cli.main import run
        resource.setrlimit(resource.RLIMIT_{limit}, ({size}, {size}))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        run()
    """
    # Each thread's stack and heap count towards the cap.
    script = "import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])\n" + script
    environment = os.environ | {"POLARS_MAX_THREADS": "2", "OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-B", "-c", script, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True, check=False)


@linux
def test_an_endless_episode_is_refused_before_it_fills_the_memory(tmp_path):
    rows = pl.select(episode=pl.repeat(7, 1_000_000, dtype=pl.Int8), reward=pl.repeat(1.0, 1_000_000))
    pq.write_table(rows.to_arrow(), tmp_path / "rows")
    (tmp_path / "log").mkdir()
    for number in range(500):
        (tmp_path / "log" / f"{number}.parquet").write_bytes((tmp_path / "rows").read_bytes())
    ran = capped(tmp_path, "DATA", 2_000_000_000, "estimate", "log")
    assert ran.returncode == 1
    assert "episode 7 has more steps than the limit of 50,000,000" in ran.stderr


@pytest.mark.parametrize("arrange", [lambda log: log, shuffled])
def test_the_limit_on_steps_is_exact(tmp_path, tiny_batches, monkeypatch, arrange):
    long = LOG.with_columns(episode=pl.lit(-1, pl.Int64), step=pl.int_range(pl.len()))
    log = pl.concat([LOG.filter(episode < 9), long, LOG.filter(episode >= 9)])
    folder = saved(tmp_path, arrange(log))
    monkeypatch.setattr("mclog.log.passes.MOST_STEPS", long.height)
    assert_right(folder, log)
    monkeypatch.setattr("mclog.log.passes.MOST_STEPS", long.height - 1)
    with pytest.raises(MclogError, match="episode -1 has more steps than the limit"):
        mclog.estimate(folder)


def test_the_limit_on_pairs(monkeypatch):
    monkeypatch.setattr("mclog.log.codes.MOST_PAIRS", 3)
    monkeypatch.setattr(
        "mclog.estimators.pass_plan._LARGE_LOG", 3
    )  # any log that can reach the limit is large
    with pytest.raises(MclogError, match=r"more than 3 distinct states or pairs.*--bins"):
        mclog.estimate(WORKED)
    assert mclog.estimate(WORKED, tables=False).episodes == 3


@linux
@pytest.mark.parametrize("command", [["convert", "-o"], ["estimate", "--actions-out"]])
def test_a_full_disk_leaves_the_earlier_output(tmp_path, command):
    LOG.write_parquet(tmp_path / "log.parquet")
    (tmp_path / "out.parquet").write_text("earlier")
    ran = capped(tmp_path, "FSIZE", 1000, *command, "out.parquet", "log.parquet")
    assert ran.returncode == 1
    assert ran.stderr.startswith("Error: cannot write out.parquet")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.parquet", "out.parquet"]
    assert (tmp_path / "out.parquet").read_text() == "earlier"


def test_ctrl_c_leaves_the_earlier_output_and_no_temporary_file(tmp_path, tiny_batches, monkeypatch):
    folder, out, spill = saved(tmp_path, shuffled(LOG)), tmp_path / "out.parquet", tmp_path / "spill"
    out.write_text("earlier")
    spill.mkdir()

    def interrupt(activity, done, total):
        if done > 50 and any(spill.iterdir()):
            raise KeyboardInterrupt

    monkeypatch.setattr("tempfile.tempdir", str(spill))
    monkeypatch.setattr("mclog.log.passes.announce", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mclog.convert(folder, out)
    assert (set(tmp_path.iterdir()), list(spill.iterdir())) == ({folder, out, spill}, [])
    assert out.read_text() == "earlier"


@linux
def test_a_forked_child_answers_or_names_spawn():
    program = """if True:
        import multiprocessing, polars as pl, mclog, mclog.pool
        mclog.estimate

        def episodes():
            try:
                return mclog.estimate(pl.DataFrame({"reward": [1.0, 2.0]}), bandit=True).episodes
            except mclog.MclogError as error:
                return "spawn" in str(error)

        def in_a_child():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                print(pool.apply_async(episodes).get(60))

        in_a_child()
        mclog.pool.FORK_SECONDS = 0.1
        pl.select(pl.lit(1) + 1)
        in_a_child()
        mclog.pool.FORK_SECONDS = 100
        episodes()
        in_a_child()
    """
    ran = subprocess.run([sys.executable, "-c", program], text=True, capture_output=True, check=True)
    assert ran.stdout.split() == ["2", "True", "True"]
