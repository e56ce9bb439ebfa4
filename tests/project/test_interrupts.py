"""Ctrl-C, SIGTERM and SIGHUP end the work promptly, wherever they land, and leave nothing behind."""

import os
import signal
import subprocess
import sys
import time

import polars as pl
import pytest
import textbook

from mclog.io.spill import Spill

# Sends SIGTERM as soon as any thread calls one of the Python functions that numba calls from C.
AMBUSH = """if True:
    import os, signal, sys, threading, mclog.cli.main, mclog.compiled
    name = sys.argv.pop(1)

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name == name and not sent:
            if name != "cast" or frame.f_back.f_code.co_filename == mclog.compiled.__file__:
                sent.append(True)
                os.kill(os.getpid(), signal.SIGTERM)

    sent = []
    threading.setprofile(watch)
    sys.setprofile(watch)
    mclog.cli.main.run()
"""


@pytest.mark.parametrize("inside", ["cast", "_raw_object_cache_getbuffer"], ids=["arguments", "loading"])
def test_an_interrupt_inside_numba(inside, tmp_path):
    arguments = ["simulate", "loop", "-n", "100000000", "-o", tmp_path / "log.parquet"]
    done = subprocess.run([sys.executable, "-c", AMBUSH, inside, *arguments], capture_output=True)
    assert (done.returncode, done.stderr.strip()) == (1, b"Aborted!")
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_does_not_wait_for_a_busy_task():
    program = """if True:
        import os, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        from mclog.log.workers import Threads

        def work(first):
            time.sleep(0.2)
            if first:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(20)
            os._exit(1)

        try:
            Threads().each(work, [True, False], print, "Working")
        except KeyboardInterrupt:
            os._exit(130)
    """
    assert subprocess.run([sys.executable, "-c", program]).returncode == 130


def test_a_task_that_outlives_its_spill_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    spill = Spill(0)
    spill.close()
    with pytest.raises(ValueError, match="closed"):
        spill.put(pl.DataFrame({"reward": [1.0]}))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_sort_leaves_no_spill(stop, tmp_path):
    log, spill = tmp_path / "log.parquet", tmp_path / "spill"
    textbook.random_log(0).reverse().write_parquet(log)
    spill.mkdir()
    program = """if True:
        import signal, time, mclog.cli.main, mclog.log.passes, mclog.log.workers
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        mclog.log.workers.SORT_IN_MEMORY = 0
        mclog.log.passes.sorted_slices = lambda *_: time.sleep(60)
        mclog.cli.main.run()
    """
    command = [sys.executable, "-c", program, "estimate", log]
    with subprocess.Popen(
        command, env=os.environ | {"TMPDIR": str(spill)}, stderr=subprocess.PIPE
    ) as process:
        while process.poll() is None and not list(spill.rglob("frames-*")):
            time.sleep(0.02)
        process.send_signal(stop)
        assert process.stderr.read().strip() == b"Aborted!"
    assert list(spill.iterdir()) == []
