"""Handing work to other threads, and waiting for it."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import ParamSpec, TypeVar

from mclog.errors import MclogError

P = ParamSpec("P")
R = TypeVar("R")

# How long a child process waits for polars to answer a tiny query.
FORK_SECONDS = 5.0
# The process in which polars' threads are known to run.
_working_in: int | None = None


class Pool(ThreadPoolExecutor):
    """In an `atexit` handler, or a thread that outlives the main one, Python's pools refuse all work.

    The caller then does it, so that a log closed there is not lost.
    """

    def submit(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError as refusal:
            if "interpreter shutdown" not in str(refusal):
                raise
        done: Future[R] = Future()
        done.set_result(function(*args, **kwargs))
        return done


def awaited(future: Future[R]) -> R:
    """Its result. Once polars is imported, Ctrl-C ends only a wait that has a time limit."""
    while not future.done():
        wait([future], timeout=0.1)
    return future.result()


def refuse_fork() -> None:
    """Raise in a process that was forked after polars had started its threads, where it would wait for ever.

    Every public call begins with this.
    """
    global _working_in
    if _working_in == os.getpid():
        return
    is_forked = multiprocessing.parent_process() and multiprocessing.get_start_method() == "fork"
    if _working_in is not None or (is_forked and not _polars_answers()):
        raise MclogError(
            "this process was forked from one that had used mclog or polars, whose threads do not survive a "
            'fork. Start processes by spawn, as in multiprocessing.get_context("spawn").Pool().'
        )
    _working_in = os.getpid()


def _polars_answers() -> bool:
    import polars as pl

    query = threading.Thread(target=pl.LazyFrame({"n": [1]}).select(pl.col("n") + 1).collect, daemon=True)
    query.start()
    query.join(FORK_SECONDS)
    return not query.is_alive()
