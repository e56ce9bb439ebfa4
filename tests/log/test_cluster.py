"""Worker processes on 127.0.0.1 give what one process gives."""

import json
import os
import socket
import sys

import polars as pl
import pytest
import textbook
from click.testing import CliRunner
from distributed import Client, LocalCluster
from polars.testing import assert_frame_equal
from pytest import approx

import mclog
from mclog.cli.main import main
from mclog.log import cluster


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **local) as local_cluster,
        Client(local_cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["ordered", "shuffled"])
def folder(request, tmp_path, tiny_batches):
    """Text states and ids, in files that cut through episodes, one of which is unfinished."""
    log = textbook.random_log(0, episodes=75).with_columns(
        state=pl.format("s{}", "state"),
        episode=pl.format("e{}", "episode"),
        terminated=(pl.col("step") == pl.col("step").max().over("episode")) & (pl.col("episode") != 50),
    )
    if request.param == "shuffled":
        log = log.sample(fraction=1, shuffle=True, seed=0)
    for n, part in enumerate(log.iter_slices(67)):
        part.write_parquet(tmp_path / f"part-{n}.parquet", row_group_size=15)
    return tmp_path


def assert_same(first, second):
    if isinstance(first, dict | list):
        assert len(first) == len(second)
        for key in first if isinstance(first, dict) else range(len(first)):
            assert_same(first[key], second[key])
    else:
        assert first == (approx(second, rel=1e-12, abs=1e-12) if isinstance(second, float) else second)


@pytest.mark.parametrize(
    ("folder", "command", "options"),
    [
        ("ordered", "estimate", {"visit": "every"}),
        ("ordered", "estimate", {"estimator": "all", "quantiles": [0.5]}),
        ("ordered", "compare", {"target": ["target_prob", "uniform"]}),
        ("ordered", "check", {}),
        ("ordered", "improve", {"epsilon": 0.5}),
        # Every command sorts in one way, and each pass through Dask's shuffle takes a second.
        ("shuffled", "estimate", {"estimator": "all", "visit": "every"}),
        ("shuffled", "check", {}),
    ],
    indirect=["folder"],
)
def test_a_cluster_agrees_with_one_process(client, folder, command, options):
    call = getattr(mclog, command)
    here, there = (call(folder, scheduler=where, unfinished="drop", **options) for where in (None, client))
    assert_same(there.to_dict(), here.to_dict())
    for name, table in vars(here).items():
        if isinstance(table, pl.DataFrame):
            assert_frame_equal(getattr(there, name), table, rel_tol=1e-12, abs_tol=1e-12)


def test_the_command_takes_an_address(client, folder):
    run = CliRunner().invoke(
        main, ["estimate", str(folder), "--json", "--scheduler", client.scheduler.address]
    )
    assert_same(json.loads(run.stdout), mclog.estimate(folder).to_dict())


def test_a_worker_may_die_half_way(client, folder, tmp_path_factory):
    marks, parent = tmp_path_factory.mktemp("marks"), os.getpid()

    def target(states):
        if os.getpid() != parent:
            (marks / os.urandom(8).hex()).touch()
            if len(os.listdir(marks)) > 4 and not (marks / "died").exists():
                (marks / "died").touch()
                os._exit(1)
        return [[0.2, 0.3, 0.5]] * len(states)

    there = mclog.estimate(folder, target=target, scheduler=client)
    assert (marks / "died").exists()
    assert_same(there.to_dict(), mclog.estimate(folder, target=target).to_dict())


def test_a_worker_s_finding_is_the_same_error(client, folder):
    part = pl.read_parquet(folder / "part-3.parquet")
    part.with_columns(behavior_prob=-1.0).write_parquet(folder / "part-3.parquet")
    with pytest.raises(
        mclog.MclogError, match=r"part-3.parquet: behavior_prob must be in \(0, 1\], but 67 rows"
    ):
        mclog.estimate(folder, scheduler=client)


def test_an_unreachable_scheduler_is_refused(monkeypatch):
    monkeypatch.setattr("mclog.log.cluster.CONNECT_SECONDS", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(mclog.MclogError, match="no Dask scheduler answers"):
            mclog.estimate(textbook.random_log(0), scheduler=f"tcp://127.0.0.1:{unused.getsockname()[1]}")


def test_a_cluster_on_another_release_is_refused(client, monkeypatch):
    log, worker = textbook.random_log(0), next(iter(client.nthreads()))
    client.run(lambda: setattr(mclog, "__version__", "0.0.1"), workers=[worker])
    with pytest.raises(mclog.MclogError, match=f"worker at {worker} has mclog 0.0.1"):
        mclog.estimate(log, scheduler=client)
    client.run(setattr, mclog, "__version__", mclog.__version__)
    monkeypatch.setitem(sys.modules, "mclog", None)  # the scheduler lives in this process
    with pytest.raises(mclog.MclogError, match="scheduler has no mclog"):
        cluster.connect(client).__enter__()


def test_an_id_that_returns_in_a_far_file_is_found_on_the_workers(client, tmp_path, tiny_batches):
    ids = [f"e{n}" for n in range(300)]
    ids[270] = ids[30]
    pl.DataFrame({"episode": ids, "reward": 1.0}).write_parquet(tmp_path / "log.parquet", row_group_size=10)
    here, there = (mclog.estimate(tmp_path, scheduler=where) for where in (None, client))
    assert (there.episodes, there.to_dict()) == (299, here.to_dict())
