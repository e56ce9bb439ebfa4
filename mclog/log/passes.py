"""One pass over a log: in its own order while that proves to be episode order, and else sorted."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any, Generic, NamedTuple

import numpy as np
import polars as pl

from mclog.compiled import Ints
from mclog.errors import MclogError
from mclog.io.source import Part
from mclog.log.ids import SeenIds, mixed, prove_distinct, stable_keys
from mclog.log.intake import Intake, S
from mclog.log.layout import Layout
from mclog.log.ordering import dealt, grouped, sorted_slices
from mclog.log.stitching import FEWEST_ROWS, detached, small_last, whole_runs
from mclog.log.workers import Workers, stop_if_cancelled
from mclog.progress import announce
from mclog.wording import shown

# Tasks depend on the log alone, not on the number of cores, so that every machine adds in the same order.
TASK_ROWS = (500_000, 4_000_000)
BUCKET_ROWS, SAMPLES_A_BUCKET = 1_000_000, 200
BATCH_ROWS = 250_000
# An episode is held in memory whole, so this limit is enforced before any pass.
MOST_STEPS = 50_000_000
_IDS_A_TASK, _SUSPECTS_A_TASK = 4_000, 4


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
    return starmap(layout.canonical, _numbered(layout, task))


def ids_of(layout: Layout, task: Task) -> Iterator[pl.Series]:
    """The `episode` column of those frames, with no other decoded."""
    return starmap(layout.ids, _numbered(layout, task, layout.id_columns))


def _numbered(
    layout: Layout, task: Task, columns: Sequence[str] | None = None
) -> Iterator[tuple[pl.DataFrame, Ints, int]]:
    """The log's own frames, each with the numbers of its rows and of its first episode."""
    counts_episodes = "episode" not in layout.roles and bool(layout.flags)
    for part, row, episode in task:
        for raw in part.frames(columns):
            stop_if_cancelled()
            yield raw, np.arange(row, row + raw.height), episode
            row += raw.height
            episode += int(layout.ends(raw).sum()) if counts_episodes else 0


@dataclass(frozen=True)
class Pass(Generic[S]):
    """It travels to the workers, whose tasks are its methods."""

    layout: Layout
    make: Callable[[], S]
    # One summary takes every batch, in order, in the caller's thread.
    sequential: bool

    def as_stored(self, pieces: Sequence[Piece], workers: Workers) -> Intake[S]:
        """Raises Disorder unless each episode's rows are adjacent and in order."""
        tasks, frames = tasks_of(pieces), frames_of(self.layout, pieces)
        keys: list[Any] = []
        if self.layout.rows < FEWEST_ROWS:
            total = self._take([pl.concat(frames, rechunk=True)])
        elif self.sequential or len(tasks) == 1:
            total = self._take(self._announced(whole_runs(frames)))
        else:
            total, keys = workers.merged(self._take_task, tasks, self._take)
            edges, total.edges = total.edges, []
            total.merge(self._take(whole_runs(edges)))
        _prove_distinct(total.seen, keys, workers)
        return total

    def sorted(self, pieces: Sequence[Piece], workers: Workers, schema: pl.Schema) -> Intake[S]:
        """Deal the rows into ranges of ids, and sort each range on its own. `schema` is a batch's."""
        layout = self.layout
        # Smaller buckets take less memory, but each task writes to every one.
        size = int(np.clip(layout.rows // 40, BUCKET_ROWS // 2, BUCKET_ROWS))
        tasks = tasks_of(pieces, 2 * size)
        samples: list[pl.Series] = []
        workers.each(
            partial(_sample_ids, layout, size // SAMPLES_A_BUCKET), tasks, samples.append, "Sampling"
        )
        bounds = pl.concat(samples).sort().gather_every(SAMPLES_A_BUCKET, SAMPLES_A_BUCKET).unique().sort()
        with workers.regroup(partial(_deal, layout, bounds), tasks) as buckets:
            if not self.sequential:
                return workers.merged(partial(self._take_bucket, schema), buckets, self._take)[0]
            frames = (frame for bucket in buckets for frame in self._sorted_frames(schema, bucket))
            return self._take(self._announced(frames), is_sorted=True)

    def _take(self, frames: Iterable[pl.DataFrame] = (), *, is_sorted: bool = False) -> Intake[S]:
        intake = Intake(self.layout, self.make, is_sorted)
        for frame in frames:
            intake.add(frame)
        return intake

    def _take_task(self, task: Task) -> tuple[Intake[S], Ints]:
        edges: list[pl.DataFrame] = []
        intake = self._take(small_last(whole_runs(frames_of(self.layout, task), edges)))
        intake.edges = edges
        return intake, intake.seen.take_keys()

    def _take_bucket(self, schema: pl.Schema, parts: Sequence[Part]) -> tuple[Intake[S], None]:
        return self._take(self._sorted_frames(schema, parts), is_sorted=True), None

    def _sorted_frames(self, schema: pl.Schema, parts: Sequence[Part]) -> Iterator[pl.DataFrame]:
        bucket = [frame for part in parts for frame in part.frames()]
        for frame in sorted_slices(bucket, schema, self.layout.order, BATCH_ROWS):
            stop_if_cancelled()
            yield frame

    def _announced(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        done = 0
        for frame in frames:
            announce("Reading", done, self.layout.rows)
            done += frame.height
            yield frame


def _prove_distinct(seen: SeenIds, tasks_keys: list[Any], workers: Workers) -> None:
    """Raise Disorder if two runs share an id. The workers compare the keys that tasks left."""
    spans, keys = np.array(seen.spans, np.int64).reshape(-1, 2), seen.take_keys()
    if len(keys) == seen.scattered:
        return prove_distinct(spans, keys)
    deal = partial(_deal_keys, seen.scattered // (4 * BUCKET_ROWS) + 1)
    with workers.regroup(deal, [*tasks_keys, keys]) as buckets:
        workers.each(partial(_prove_bucket, spans), buckets, lambda _: None, "Checking ids")


def _deal_keys(count: int, keys: Ints) -> dict[int, list[pl.DataFrame]]:
    frame = pl.DataFrame({"key": keys})
    buckets = grouped(frame, mixed(keys) % count, count) if len(keys) and count > 1 else [frame]
    return {bucket: [frame] for bucket, frame in enumerate(buckets) if frame.height}


def _prove_bucket(spans: Ints, parts: Sequence[Part]) -> None:
    keys = [frame["key"].to_numpy() for part in parts for frame in part.frames()]
    prove_distinct(spans, np.concatenate(keys, dtype=np.int64))


def _sample_ids(layout: Layout, stride: int, task: Task) -> pl.Series:
    samples, row = [], task[0].first_row
    for ids in ids_of(layout, task):
        samples.append(detached(ids.gather_every(stride, -row % stride).to_frame()))
        row += len(ids)
    return pl.concat(samples)["episode"]


def _deal(layout: Layout, bounds: pl.Series, task: Task) -> dict[int, list[pl.DataFrame]]:
    return dealt(frames_of(layout, task), bounds)


def refuse_long_episodes(layout: Layout, pieces: Sequence[Piece], workers: Workers) -> None:
    """A sample of each task's ids names suspects, and only those are counted: a sound log has none."""
    if layout.rows <= MOST_STEPS or layout.reading.get("bandit"):
        return
    tasks, estimates, counts = tasks_of(pieces), Counter[tuple[int, str]](), Counter[str]()
    workers.each(partial(_commonest, layout), tasks, estimates.update, "Surveying")

    def count(found: dict[str, int]) -> None:
        counts.update(found)
        name, rows = counts.most_common(1)[0]
        if rows > MOST_STEPS:
            raise MclogError(
                f"{layout.roles.log}: episode {name} has more steps than the limit of {MOST_STEPS:,}. "
                "If its rows are of several episodes, name their id with --episode COL, or use --bandit."
            )

    if suspects := [suspect for suspect, rows in estimates.items() if rows > MOST_STEPS / 2]:
        workers.each(partial(_rows_of, layout, suspects), tasks, count, "Surveying")


def _commonest(layout: Layout, task: Task) -> dict[tuple[int, str], int]:
    """The commonest ids of a task's first frame, as (key, name), with their likely rows in the whole task."""
    ids = next(ids_of(layout, task))
    ids = ids.sample(min(len(ids), _IDS_A_TASK), seed=0)
    scale = sum(piece.part.rows for piece in task) / len(ids)
    top = ids.value_counts(sort=True, name="rows").head(_SUSPECTS_A_TASK)
    found = zip(stable_keys(top["episode"]).tolist(), top["episode"].to_list(), top["rows"], strict=True)
    return {(key, shown(name)): round(rows * scale) for key, name, rows in found}


def _rows_of(layout: Layout, suspects: list[tuple[int, str]], task: Task) -> dict[str, int]:
    rows = Counter[str]()
    for keys in map(stable_keys, ids_of(layout, task)):
        rows.update({name: int((keys == key).sum()) for key, name in suspects})
    return dict(rows)
