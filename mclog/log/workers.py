"""Where the tasks of a pass run. Results come back in the tasks' order, so digits do not depend on timing."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import Any, Protocol, Self, TypeVar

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


def merge_all(empty: Callable[[], M], summaries: Iterable[M]) -> M:
    total = empty()
    for summary in summaries:
        total.merge(summary)
        del summary  # it may be large, and the next may take a while
    return total


def last_branch(results: Iterator[R], count: int, merge: Callable[[Iterator[R]], R]) -> Iterator[R]:
    """Merge neighbours among `count` results, and then neighbours among those, until one branch is left.

    The tree depends on that count alone, and so do the digits. Each result is drawn only as it is merged.
    """
    if count <= BRANCHES:
        return results
    branches = math.ceil(count / BRANCHES)
    return last_branch((merge(islice(results, BRANCHES)) for _ in range(branches)), branches, merge)


class Workers(Protocol):
    def each(
        self, function: Callable[[T], R], tasks: Sequence[T], use: Callable[[R], None], activity: str
    ) -> None:
        """Run `function` on every task, and hand the results to `use` in order, in the caller's thread."""

    def merged(
        self, function: Callable[[T], tuple[M, Any]], tasks: Sequence[T], empty: Callable[[], M]
    ) -> tuple[M, list[Any]]:
        """Run `function` on every task. It gives a summary, and a by-product that stays where it is made.

        The summaries merge as `last_branch` says, each branch into `empty()`. The by-products come back as
        tasks for `each` or `regroup`.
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
        with self._running(function, tasks, activity) as results:
            for result in results:
                use(result)

    def merged(
        self, function: Callable[[T], tuple[M, Any]], tasks: Sequence[T], empty: Callable[[], M]
    ) -> tuple[M, list[Any]]:
        def summary(result: tuple[M, Any]) -> M:
            by_products.append(result[1])
            return result[0]

        by_products: list[Any] = []
        merge = partial(merge_all, empty)
        with self._running(function, tasks, "Reading") as results:
            return merge(last_branch(map(summary, results), len(tasks), merge)), by_products

    @contextmanager
    def _running(
        self, function: Callable[[T], R], tasks: Sequence[T], activity: str
    ) -> Iterator[Iterator[R]]:
        """The tasks' results, in order. Tasks that are still running at the end are stopped."""
        if len(tasks) == 1:
            yield map(function, tasks)
            return
        stop, count, interrupted = threading.Event(), cores(), False
        pool = Pool(count, initializer=lambda: setattr(_thread, "stop", stop))

        def results() -> Iterator[R]:
            # Few results wait at a time: each may be as large as the final one.
            submitted = (pool.submit(function, task) for task in tasks)
            running = deque(islice(submitted, count))
            for done in range(len(tasks)):
                announce(activity, done, len(tasks))
                yield awaited(running.popleft())
                running.extend(islice(submitted, 1))

        try:
            yield results()
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            stop.set()
            # Ctrl-C does not wait for a task to notice: one that is compiling takes seconds.
            pool.shutdown(wait=not interrupted, cancel_futures=True)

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
