"""Where the tasks of a pass run. Results come back in the tasks' order, so digits do not depend on timing."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, Protocol, Self, TypeVar

import polars as pl

from mclog.io.spill import Spill
from mclog.pool import Pool, awaited
from mclog.progress import announce

T = TypeVar("T")
R = TypeVar("R")
M = TypeVar("M", bound="Mergeable")

# An unordered log larger than this is sorted through temporary files.
SORT_IN_MEMORY = 200_000_000
# Results merge in a tree: this many neighbours into one, then as many of those, and so on.
BRANCHES = 10
Split = Callable[[T], dict[int, list[pl.DataFrame]]]

_thread = threading.local()


def stop_if_cancelled() -> None:
    """A task calls this between frames, so that an error elsewhere or Ctrl-C ends it promptly."""
    if (stop := getattr(_thread, "stop", None)) is not None and stop.is_set():
        raise CancelledError


class Mergeable(Protocol):
    def merge(self, other: Self) -> None: ...


class MergeTree(Generic[R]):
    """Takes `count` results in order. The tree depends on that count alone, and so do the digits.

    `join(total, result)` gives the two merged. A branch's first result comes with a total of None.
    """

    def __init__(self, count: int, join: Callable[[Any, R], Any]) -> None:
        self.count, self.join, self.added = count, join, 0
        self.totals: list[Any] = [None]
        while BRANCHES ** len(self.totals) < count:
            self.totals.append(None)

    def add(self, result: R) -> None:
        self.added += 1
        for level, total in enumerate(self.totals):
            self.totals[level] = result = self.join(total, result)
            is_full = self.added % BRANCHES ** (level + 1) == 0 or self.added == self.count
            if not is_full or level == len(self.totals) - 1:
                return
            self.totals[level] = None


class Workers(Protocol):
    def each(
        self, function: Callable[[T], R], tasks: Sequence[T], use: Callable[[R], None], activity: str
    ) -> None:
        """Run `function` on every task, and hand the results to `use` in order, in the caller's thread."""

    def merged(
        self, function: Callable[[T], tuple[M, Any]], tasks: Sequence[T], empty: Callable[[], M]
    ) -> tuple[M, list[Any]]:
        """Run `function` on every task. It gives a summary, and a by-product that stays where it is made.

        The summaries merge in a `MergeTree`, each branch into `empty()`. The by-products come back as tasks
        for `each` or `regroup`.
        """

    def regroup(self, split: Split[T], tasks: Sequence[T]) -> AbstractContextManager[Sequence[Any]]:
        """Send the frames that `split` makes to their buckets.

        Gives a task for each bucket, in order, which reaches a function of `each` as a list of parts.
        """


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Threads:
    """Every core of this machine."""

    def each(
        self, function: Callable[[T], R], tasks: Sequence[T], use: Callable[[R], None], activity: str
    ) -> None:
        if len(tasks) == 1:
            return use(function(tasks[0]))
        stop, count = threading.Event(), cores()
        pool = Pool(count, initializer=lambda: setattr(_thread, "stop", stop))
        # Few results wait at a time: each may be as large as the final one.
        running: deque[Future[R]] = deque()
        interrupted = False
        try:
            running.extend(pool.submit(function, task) for task in tasks[:count])
            for done in range(len(tasks)):
                announce(activity, done, len(tasks))
                use(awaited(running.popleft()))
                running.extend(pool.submit(function, task) for task in tasks[done + count :][:1])
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            stop.set()
            # Ctrl-C does not wait for a task to notice: one that is compiling takes seconds.
            pool.shutdown(wait=not interrupted, cancel_futures=True)

    def merged(
        self, function: Callable[[T], tuple[M, Any]], tasks: Sequence[T], empty: Callable[[], M]
    ) -> tuple[M, list[Any]]:
        def join(total: M | None, result: M) -> M:
            (total := total or empty()).merge(result)
            return total

        def use(result: tuple[M, Any]) -> None:
            tree.add(result[0])
            by_products.append(result[1])

        tree = MergeTree(len(tasks), join)
        by_products: list[Any] = []
        self.each(function, tasks, use, "Reading")
        return tree.totals[-1], by_products

    @contextmanager
    def regroup(self, split: Split[T], tasks: Sequence[T]) -> Iterator[Sequence[Any]]:
        buckets: dict[int, list[Any]] = {}
        with Spill(SORT_IN_MEMORY) as spill:

            def store(task: T) -> dict[int, Any]:
                return {bucket: list(map(spill.put, frames)) for bucket, frames in split(task).items()}

            def file(parts: dict[int, Any]) -> None:
                for bucket, own in parts.items():
                    buckets.setdefault(bucket, []).extend(own)

            self.each(store, tasks, file, "Ordering")
            yield [buckets[bucket] for bucket in sorted(buckets)]
