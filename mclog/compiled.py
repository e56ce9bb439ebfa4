"""The numba plumbing: a kernel runs as plain Python until there is enough work to pay for loading numba."""

import threading
from collections.abc import Callable
from functools import cache, update_wrapper
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from mclog.pool import Pool, awaited

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# An index of this type is not checked for counting from the end, which shortens a hot loop.
unsigned = np.uint64

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

# Array rows that all kernels together get through uncompiled in about the time that numba takes to load.
INTERPRETED_ROWS = 200_000

_lock, _aside = threading.Lock(), Pool(1)
_unregistered: list[Callable[..., Any]] = []
_rows_seen = 0


def subroutine(function: F) -> F:
    """Mark a function that kernels call."""
    vars(function)["is_subroutine"] = True
    _unregistered.append(function)
    return function


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """As Arrow's arrays are: numba compiles a kernel again for one that can be written."""
    view = array.view()
    view.flags.writeable = False
    return view


def prefetch(array: NDArray[Any], index: int) -> None:
    """Start to bring array[index], of up to 128 bytes, into the cache. Uncompiled, this does nothing."""


def expect_rows(rows: int) -> None:
    """Announce work to come, so that its first kernels are not run uncompiled in vain."""
    global _rows_seen
    _rows_seen += rows


class kernel(Generic[P, R]):
    """A loop over arrays that gives the same digits compiled or not, and releases the GIL when compiled."""

    def __init__(self, function: Callable[P, R]) -> None:
        self.function = function
        self._compiled: Callable[P, R] | None = None
        update_wrapper(self, function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._compiled is None:
            expect_rows(max((len(arg) for arg in args if isinstance(arg, np.ndarray)), default=0))
            if _rows_seen <= INTERPRETED_ROWS:
                with np.errstate(all="ignore"):
                    return self.interpreted(*args, **kwargs)
        if threading.current_thread() is not threading.main_thread():
            return self.compiled(*args, **kwargs)
        # Only the main thread raises Ctrl-C. numba calls Python as it compiles and as it converts arguments
        # and results, and an exception there is lost, or crashes the process.
        return awaited(_aside.submit(self.compiled, *args, **kwargs))

    def interpreted(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def compiled(self, *args: P.args, **kwargs: P.kwargs) -> R:
        with _lock:
            if self._compiled is None:
                self._compiled = _compile(self.function)
        return self._compiled(*args, **kwargs)


class record_kernel(kernel[P, None]):
    """A kernel that only updates fields of the records in its first argument. Python is quicker on dicts."""

    def interpreted(self, *args: Any, **kwargs: Any) -> None:
        records, *others = args
        dicts = [dict(zip(records.dtype.names, row, strict=True)) for row in records.tolist()]
        function: Callable[..., None] = self.function
        function(dicts, *others, **kwargs)
        records[:] = [tuple(fields.values()) for fields in dicts]


@cache
def _jit() -> ModuleType:
    from mclog import jit

    jit.implement_prefetch(prefetch)
    return jit


def _compile(function: Callable[P, R]) -> Callable[P, R]:
    while _unregistered:
        _jit().inline(_unregistered.pop())
    return _jit().compile_kernel(function)
