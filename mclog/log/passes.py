"""One pass over a log: in its own order while that proves to be episode order, and else sorted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple

import polars as pl

from mclog.log.intake import Intake, S
from mclog.log.layout import ROW, Layout
from mclog.log.stitching import FEWEST_ROWS, detached, whole_runs
from mclog.log.workers import Workers, stop_if_cancelled
from mclog.progress import announce
from mclog.tables.source import Part

# Tasks depend on the log alone, not on the number of cores, so that every machine adds in the same order.
TASK_ROWS = (500_000, 4_000_000)
BUCKET_ROWS = 1_000_000
BATCH_ROWS = 250_000


class Piece(NamedTuple):
    """A part, and where it lies in the log. Only a log with no ids counts episodes."""

    part: Part
    first_row: int
    first_episode: int = 0


Task = Sequence[Piece]


def tasks_of(pieces: Sequence[Piece], most: int = TASK_ROWS[1]) -> list[Task]:
    size = min(max(sum(piece.part.rows for piece in pieces) // 8, TASK_ROWS[0]), most)
    tasks: list[list[Piece]] = []
    for piece in pieces:
        if not tasks or piece.first_row - tasks[-1][0].first_row >= size:
            tasks.append([])
        tasks[-1].append(piece)
    return list(tasks)


def frames_of(layout: Layout, task: Task) -> Iterator[pl.DataFrame]:
    counts_episodes = "episode" not in layout.roles and bool(layout.flags)
    for part, row, episode in task:
        for raw in part.frames():
            stop_if_cancelled()
            yield layout.canonical(raw, row, episode)
            row += raw.height
            episode += int(layout.ends(raw).sum()) if counts_episodes else 0


@dataclass(frozen=True)
class Pass(Generic[S]):
    layout: Layout
    make: Callable[[], S]
    workers: Workers
    # One summary takes every batch, in order, in the caller's thread.
    sequential: bool = False

    def as_stored(self, pieces: Sequence[Piece]) -> Intake[S]:
        """Raises Disorder unless each episode's rows are adjacent and in order."""
        layout, tasks = self.layout, tasks_of(pieces)
        if layout.file_starts[-1] < FEWEST_ROWS:
            total = _take(layout, self.make, False, [pl.concat(frames_of(layout, pieces), rechunk=True)])
        elif self.sequential or len(tasks) == 1:
            total = _take(layout, self.make, False, self._announced(whole_runs(frames_of(layout, pieces))))
        else:
            total = self._merged(partial(_take_task, layout, self.make), tasks)
            edges, total.edges = total.edges, []
            total.merge(_take(layout, self.make, False, whole_runs(edges)))
        total.settle()
        return total

    def sorted(self, pieces: Sequence[Piece]) -> Intake[S]:
        """Deal the rows into ranges of ids, and sort each range on its own."""
        layout, tasks = self.layout, tasks_of(pieces, BUCKET_ROWS * 2)
        samples: list[pl.Series] = []
        self.workers.each(partial(_sample_ids, layout), tasks, samples.append, "Sampling")
        bounds = pl.concat(samples).sort().gather_every(_SAMPLES_A_BUCKET, _SAMPLES_A_BUCKET).unique().sort()
        with self.workers.regroup(partial(_deal, layout, bounds), tasks) as buckets:
            if self.sequential:
                frames = (frame for bucket in buckets for frame in _sorted_frames(layout, bucket))
                total = _take(layout, self.make, True, self._announced(frames))
            else:
                total = self._merged(partial(_take_bucket, layout, self.make), buckets)
        total.settle()
        return total

    def _merged(self, function: Callable[..., Intake[S]], tasks: Sequence[object]) -> Intake[S]:
        total = Intake(self.layout, self.make, False)
        self.workers.each(function, tasks, total.merge, "Reading")
        return total

    def _announced(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        done = 0
        for frame in frames:
            announce("Reading", done, int(self.layout.file_starts[-1]))
            done += frame.height
            yield frame


def _take(
    layout: Layout, make: Callable[[], S], is_sorted: bool, frames: Iterable[pl.DataFrame]
) -> Intake[S]:
    intake = Intake(layout, make, is_sorted)
    for frame in frames:
        intake.add(frame)
    return intake


def _take_task(layout: Layout, make: Callable[[], S], task: Task) -> Intake[S]:
    edges: list[pl.DataFrame] = []
    intake = _take(layout, make, False, whole_runs(frames_of(layout, task), edges))
    intake.edges = edges
    return intake


def _take_bucket(layout: Layout, make: Callable[[], S], parts: Sequence[Part]) -> Intake[S]:
    return _take(layout, make, True, _sorted_frames(layout, parts))


_SAMPLES_A_BUCKET = 200


def _sample_ids(layout: Layout, task: Task) -> pl.Series:
    stride = max(BUCKET_ROWS // _SAMPLES_A_BUCKET, 1)
    frames = (f.select("episode").gather_every(stride, -f[ROW][0] % stride) for f in frames_of(layout, task))
    return pl.concat(map(detached, frames))["episode"]


def _deal(layout: Layout, bounds: pl.Series, task: Task) -> dict[int, pl.DataFrame]:
    pieces: dict[int, list[pl.DataFrame]] = {}
    for frame in frames_of(layout, task):
        if not len(bounds):
            pieces.setdefault(0, []).append(frame)
            continue
        buckets = bounds.search_sorted(frame["episode"], "right").alias("bucket")
        for (bucket,), rows in (
            frame.with_columns(buckets).partition_by("bucket", as_dict=True, include_key=False).items()
        ):
            pieces.setdefault(bucket, []).append(rows)
    return {bucket: pl.concat(pieces.pop(bucket), rechunk=True) for bucket in list(pieces)}


def _sorted_frames(layout: Layout, parts: Sequence[Part]) -> Iterator[pl.DataFrame]:
    rows = pl.concat([frame for part in parts for frame in part.frames()], rechunk=True)
    rows = rows.sort([name for name in ("episode", layout.order, ROW) if name], nulls_last=True)
    for frame in whole_runs(rows.iter_slices(BATCH_ROWS)):
        stop_if_cancelled()
        yield frame
