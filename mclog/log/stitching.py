"""Frames that cut through episodes, recut so that they do not."""

import io
from collections.abc import Iterable, Iterator

import polars as pl

from mclog.log.ids import changes

# Smaller frames are joined: each batch costs a fixed time besides its rows.
FEWEST_ROWS = 60_000


def _joined(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return frames[0] if len(frames) == 1 else pl.concat(frames, rechunk=True)


def coalesced(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    waiting: list[pl.DataFrame] = []
    rows = 0
    for frame in frames:
        if rows and frame.height >= 2 * FEWEST_ROWS:  # not worth copying
            yield _joined(waiting)
            waiting, rows = [], 0
        waiting.append(frame)
        rows += frame.height
        if rows >= FEWEST_ROWS:
            yield _joined(waiting)
            waiting, rows = [], 0
    if rows:
        yield _joined(waiting)


def small_last(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Frames of whole runs, with the small ones held back to be joined: one batch costs less than many."""
    small = []
    for frame in frames:
        if frame.height < FEWEST_ROWS // 4:
            small.append(detached(frame))
        else:
            yield frame
    yield from coalesced(small)


def _run(ids: pl.Series, *, leading: bool) -> int:
    """The number of rows at one end that share an id. It looks at few rows more than that."""
    window = 256
    while True:
        cuts = changes(ids[:window]) if leading else changes(ids[-window:])[::-1]
        if cuts.any() or window >= len(ids):
            return int(cuts.argmax()) + 1 if cuts.any() else len(ids)
        window *= 16


def detached(frame: pl.DataFrame) -> pl.DataFrame:
    """A copy of a slice, which does not keep the buffers of the whole alive."""
    return pl.DataFrame.deserialize(io.BytesIO(frame.serialize()))


def whole_runs(
    frames: Iterable[pl.DataFrame], edges: list[pl.DataFrame] | None = None
) -> Iterator[pl.DataFrame]:
    """The same rows in the same order, cut only where the id changes. Only runs that span frames are copied.

    With `edges`, the first and the last run go there instead, as they may continue before or after `frames`.
    """
    open_run: list[pl.DataFrame] = []
    at_start = edges is not None

    def close() -> Iterator[pl.DataFrame]:
        nonlocal at_start
        run = _joined(open_run)
        open_run.clear()
        if edges is not None and at_start:
            at_start = False
            edges.append(detached(run))
        else:
            yield run

    for frame in coalesced(frames):
        ids = frame["episode"]
        if open_run and not open_run[-1]["episode"][-1:].equals(ids[:1]):
            yield from close()
        start = _run(ids, leading=True) if open_run or at_start else 0
        if start:
            open_run.append(frame[:start])
        if start < frame.height:
            if open_run:
                yield from close()
            stop = frame.height - _run(ids, leading=False)
            if start < stop:
                yield frame[start:stop]
            open_run.append(frame[stop:])
    if open_run:
        at_start = True
        yield from close()
