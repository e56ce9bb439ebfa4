import signal
import subprocess
import sys
import threading

import numpy as np
import polars as pl
import pytest

import mclog
from mclog.io.stream import parquet_stream
from mclog.simulators import writer


@pytest.fixture(params=["in memory", "set aside"])
def path(request, tmp_path, monkeypatch):
    if request.param == "set aside":
        monkeypatch.setattr(writer, "WAITING_VALUES", 0)
    return tmp_path / "log.parquet"


def test_steps_become_a_log(path):
    with mclog.LogWriter(path) as log:
        log.add("A", "go", 1, 0.5)
        log.add("B", "stop", np.float32(2), 0.25, terminated=np.True_, truncated=True)
        log.add("A", "stop", 0, 0.5, target_prob=0.2)
        log.end_episode(truncated=True)
        log.end_episode()
        log.add("B", "go", -1, 0.75)
    assert pl.read_parquet(path).rows() == [
        (0, 0, "A", "go", 1.0, 0.5, False, False, None),
        (0, 1, "B", "stop", 2.0, 0.25, True, False, None),
        (1, 0, "A", "stop", 0.0, 0.5, False, True, 0.2),
        (2, 0, "B", "go", -1.0, 0.75, False, False, None),
    ]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_a_failure_keeps_every_finished_episode(path, failure):
    with pytest.raises(failure), mclog.LogWriter(path) as log:
        for step in range(8):
            log.add(step, 0, 1.0, terminated=step % 3 == 2)
        raise failure
    assert pl.read_parquet(path)["state"].to_list() == list(range(6))
    assert mclog.estimate(path).behavior.value == 3
    with pytest.raises(failure), mclog.LogWriter(path):
        raise failure
    assert pl.read_parquet(path).height == 6
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "later",
    [
        "atexit.register(finish)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), finish())).start()",
    ],
)
def test_a_log_closed_after_the_main_thread_ends_is_whole(later, tmp_path):
    program = f"""if True:
        import atexit, threading, mclog, mclog.simulators.writer as writer
        writer.WAITING_VALUES = 0
        log = mclog.LogWriter("log.parquet")

        def finish():
            log.close()
            print(mclog.estimate("log.parquet").behavior.value)

        {later}
        for reward in (1, 2, 6):
            log.add("A", "go", reward, terminated=True)
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("3.0\n", "")


def test_ctrl_c_while_the_file_is_written_loses_nothing(path, monkeypatch):
    heard = threading.Event()

    def interrupt(*_):
        heard.set()
        raise KeyboardInterrupt

    def interrupted_stream(path):
        # Again and again, as a signal that comes just before a thread blocks does not wake it.
        while not heard.wait(0.05):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return parquet_stream(path)

    monkeypatch.setattr(writer, "parquet_stream", interrupted_stream)
    before = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), mclog.LogWriter(path) as log:
            log.add("A", "go", 1, terminated=True)
    finally:
        signal.signal(signal.SIGINT, before)
    assert pl.read_parquet(path).height == 1


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([0, 0.5, np.int8(2), np.longdouble(3)], [0.0, 0.5, 2.0, 3.0]),
        ([[], [0, 0], [1, 0.5], np.ones((2, 1))], [[], [0, 0], [1, 0.5], [1, 1]]),
        (
            [(1, True), (1.5, np.False_)],
            [{"state_0": 1, "state_1": True}, {"state_0": 1.5, "state_1": False}],
        ),
        (
            [{"a": None, "b": {"c": 1}}, {"b": {"c": 0.5}, "a": "x"}],
            [{"a": None, "b_c": 1}, {"a": "x", "b_c": 0.5}],
        ),
    ],
)
def test_a_column_widens_to_hold_later_values(path, states, expected):
    with mclog.LogWriter(path) as log:
        for state in states:
            log.add(state, 0, 0)
    assert pl.read_parquet(path)["state"].to_list() == expected


def test_a_state_changed_in_place_is_logged_as_it_was(path):
    state = np.zeros(1)
    with mclog.LogWriter(path) as log:
        for _ in range(3):
            log.add(state, 0, 0)
            state += 1
    assert pl.read_parquet(path)["state"].to_list() == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (("A", 0, 0, 0.5), "state A is String, but earlier values are Int64"),
        ((object(), 0, 0, 0.5), "state is a object"),
        (("\ud800", 0, 0, 0.5), "not valid Unicode"),
        (((), 0, 0, 0.5), "empty tuple"),
        ((2**64, 0, 0, 0.5), "does not fit"),
        (({"a": {"b": 1}, "a_b": 2}, 0, 0, 0.5), "two fields that are both logged as a_b"),
        ((0.5, 0, float("nan"), 0.5), "reward must be a finite number"),
        ((1, 0, 0, -0.69), r"must be in \(0, 1\]"),
        ((1, 0, 0), "on every step"),
    ],
)
def test_a_bad_step_is_refused_at_once(path, step, message):
    with mclog.LogWriter(path) as log:
        log.add(1, 0, 0, 0.5, terminated=True)
        with pytest.raises(mclog.MclogError, match=f"episode 1, step 0: .*{message}"):
            log.add(*step)
    assert pl.read_parquet(path)["state"].to_list() == [1]


def test_a_stream_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), parquet_stream(tmp_path / "log.parquet") as write:
        write(pl.DataFrame({"step": np.arange(300_000)}).to_arrow())
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


def test_the_file_goes_where_it_was_named(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with mclog.LogWriter(path.name) as log:
        log.add(1, 0, 0, terminated=True)
        (path.parent / "elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
    assert pl.read_parquet(path).height == 1


def test_each_thread_adds_its_own_episodes(path):
    turn = threading.Barrier(3)

    def play(player):
        for _ in range(4):
            for _ in range(3):
                turn.wait()
                log.add(player, 0, player)
            log.end_episode()

    with mclog.LogWriter(path) as log:
        threads = [threading.Thread(target=play, args=[player]) for player in range(3)]
        for each in (threading.Thread.start, threading.Thread.join):
            list(map(each, threads))
    episodes = pl.read_parquet(path).group_by("episode").agg("state", "step", "terminated").drop("episode")
    assert sorted(episodes.rows()) == [([p // 4] * 3, [0, 1, 2], [False, False, True]) for p in range(12)]
    assert (log.episodes, mclog.estimate(path).behavior.value) == (12, 3)


def test_an_abandoned_writer_is_written_but_never_over_its_successor(path):
    log = mclog.LogWriter(path)
    log.add("first", 0, 0, terminated=True)
    log.add("unfinished", 0, 0)
    del log
    assert pl.read_parquet(path)["state"].to_list() == ["first"]
    log = mclog.LogWriter(path)
    log.add("second", 0, 0, terminated=True)
    with mclog.LogWriter(path) as successor:
        successor.add("third", 0, 0, terminated=True)
    with pytest.raises(mclog.UsageError, match="closed"):
        log.add("lost", 0, 0)
    del log
    assert pl.read_parquet(path)["state"].to_list() == ["third"]


def test_forks_exits_and_sigterm_lose_no_finished_episode(tmp_path):
    program = """if True:
        import multiprocessing, os, signal, sys, time, mclog, mclog.simulators.writer as writer
        writer.WAITING_VALUES = 0

        def fill(log):
            for step in range(5):
                log.add(step, 0, 1.0, terminated=step % 2)
            return log

        def worker():
            global kept
            kept = fill(mclog.LogWriter("worker.parquet"))

        with mclog.LogWriter("parent.parquet") as log:
            fill(log)
            if not os.fork():
                try:
                    log.add(0, 0, 0)
                except mclog.UsageError:
                    print("refused")
                never_closed = fill(mclog.LogWriter("child.parquet"))
                sys.exit()
            os.wait()
            (process := multiprocessing.get_context("fork").Process(target=worker)).start()
            process.join()
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
    """
    run = [sys.executable, "-W", "ignore", "-c", program]
    done = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True, timeout=50)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGTERM, "refused\n", "")
    kept = {file.stem: pl.read_parquet(file)["state"].to_list() for file in tmp_path.iterdir()}
    assert kept == {name: [0, 1, 2, 3] for name in ("parent", "child", "worker")}
