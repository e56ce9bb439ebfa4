"""A pool of threads that also serves a program whose main thread has ended."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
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
