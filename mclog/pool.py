"""Handing work to other threads, and waiting for it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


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
