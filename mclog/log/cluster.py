"""The workers of a Dask cluster. They run the tasks that threads would, and return the same summaries."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from itertools import chain, islice
from operator import itemgetter
from typing import Any, TypeVar

import polars as pl

from mclog import __version__
from mclog.errors import MclogError, UsageError, import_extra
from mclog.io.parts import FramePart
from mclog.log.workers import M, Split, last_branch, merge_all
from mclog.progress import announce

T = TypeVar("T")
R = TypeVar("R")

CONNECT_SECONDS = 3
WORKER_SECONDS = 30
# Each message to the scheduler costs the client about as much as several tasks in it.
_SENT_TOGETHER = 10
# A bucket's number, the number of the task that dealt the rows, and the rows.
Dealt = tuple[int, int, list[pl.DataFrame]]


@contextmanager
def connect(scheduler: object) -> Iterator["Cluster"]:
    """`scheduler` is an address, or a client, which stays open."""
    distributed = import_extra("distributed", "cluster")
    with ExitStack() as stack:
        if isinstance(scheduler, distributed.Client):
            client = scheduler
        elif isinstance(scheduler, str) and scheduler.strip():
            try:
                client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError) as error:
                raise MclogError(
                    f"no Dask scheduler answers at {scheduler} ({error}). Check the address, or leave "
                    "--scheduler out to run on this machine."
                ) from error
            stack.enter_context(client)
        else:
            raise UsageError(f"--scheduler takes tcp://HOST:PORT or a Dask client, not {scheduler!r}.")
        try:
            client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except TimeoutError:
            raise MclogError(
                f"the Dask cluster has had no worker for {WORKER_SECONDS} s. Start some."
            ) from None
        try:
            _check_releases(client)
            yield Cluster(client)
        except (
            distributed.KilledWorker,
            distributed.CancelledError,
            distributed.comm.CommClosedError,
        ) as error:
            raise MclogError(f"the Dask cluster failed ({error}). See its own logs.") from error


def _check_releases(client: Any) -> None:
    """The scheduler unpickles tasks too, so it needs mclog as the workers do."""

    def release() -> str:  # local, so that its code is sent and not its name
        try:
            return f"mclog {import_module('mclog').__version__}"
        except ImportError:
            return "no mclog"

    found = {"scheduler": client.run_on_scheduler(release)}
    found |= {f"worker at {address}": own for address, own in client.run(release, on_error="ignore").items()}
    for process, own in found.items():
        if own != f"mclog {__version__}":
            raise MclogError(
                f"the Dask {process} has {own}, but this program has mclog {__version__}. "
                "Install the same release on the scheduler and on every worker."
            )


class Cluster:
    def __init__(self, client: Any) -> None:
        self.client = client

    def each(
        self, function: Callable[[T], R], tasks: Sequence[T], use: Callable[[R], None], activity: str
    ) -> None:
        for future in self._finished(function, tasks, activity):
            use(future.result())

    def merged(
        self, function: Callable[[T], tuple[M, Any]], tasks: Sequence[T], empty: Callable[[], M]
    ) -> tuple[M, list[Any]]:
        """Workers merge every branch but the last, so at most BRANCHES summaries come here."""
        shared, finished = self._shared(empty), self._finished(function, tasks, "Reading")
        by_products: list[Any] = []

        def summaries() -> Iterator[Any]:
            while results := list(islice(finished, _SENT_TOGETHER)):
                by_products.extend(self.client.map(itemgetter(1), results, pure=False))
                yield from self.client.map(itemgetter(0), results, pure=False)

        def merge(branch: Iterator[Any]) -> Any:
            return self.client.submit(merge_all, shared, list(branch), pure=False)

        last = list(last_branch(summaries(), len(tasks), merge))
        return merge_all(empty, self.client.gather(last)), by_products

    def _shared(self, function: Callable[..., object]) -> Any:
        """A function may hold a large policy, so it is sent once. As a task, it outlives any worker."""
        return self.client.submit(partial(_itself, function), pure=False)

    def _finished(self, function: Callable[[T], R], tasks: Sequence[T], activity: str) -> Iterator[Any]:
        """The tasks' futures, in order, each once it is done. Few are sent ahead, as a task may hold rows."""
        shared = self._shared(function)
        groups = (tasks[start : start + _SENT_TOGETHER] for start in range(0, len(tasks), _SENT_TOGETHER))
        submitted = chain.from_iterable(
            self.client.map(_apply, list(map(_sealed, group)), [shared] * len(group), pure=False)
            for group in groups
        )
        running = deque(islice(submitted, 3 * max(sum(self.client.nthreads().values()), 1)))
        for done in range(len(tasks)):
            announce(activity, done, len(tasks))
            if running[0].status != "finished" and (error := running[0].exception()) is not None:
                raise error
            running.extend(islice(submitted, 1))
            yield running.popleft()

    @contextmanager
    def regroup(self, split: Split[T], tasks: Sequence[T]) -> Iterator[Sequence[Any]]:
        import dask.bag
        from dask.delayed import delayed
        from distributed import futures_of

        shared = delayed(partial(_itself, split))()
        deal = delayed(_deal)
        dealt = dask.bag.from_delayed([deal(n, _sealed(task), shared) for n, task in enumerate(tasks)])
        shuffled = self.client.persist(dealt.groupby(itemgetter(0), shuffle="tasks"))
        partitions = futures_of(shuffled)
        held: list[list[int]] = []
        self.each(_buckets, partitions, held.append, "Ordering")
        homes = {
            bucket: partition
            for partition, buckets in zip(partitions, held, strict=True)
            for bucket in buckets
        }
        yield [self.client.submit(_parts, homes[bucket], bucket, pure=False) for bucket in sorted(homes)]


def _itself(value: T) -> T:
    return value


def _sealed(task: object) -> object:
    """Inside a partial, Dask does not search a task for keys of its own. A future is left for it to fill."""
    from distributed import Future

    return task if isinstance(task, Future) else partial(_itself, task)


def _apply(task: Any, function: Callable[[Any], R]) -> R:
    return function(task() if isinstance(task, partial) else task)


def _deal(number: int, task: Any, split: Split[Any]) -> list[Dealt]:
    return [(bucket, number, frames) for bucket, frames in _apply(task, split).items()]


def _buckets(groups: list[tuple[int, list[Dealt]]]) -> list[int]:
    return [bucket for bucket, _ in groups]


def _parts(groups: list[tuple[int, list[Dealt]]], bucket: int) -> list[FramePart]:
    return [
        FramePart(frame) for *_, frames in sorted(dict(groups)[bucket], key=itemgetter(1)) for frame in frames
    ]
