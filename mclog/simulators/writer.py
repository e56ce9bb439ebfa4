"""`LogWriter`: a valid log from anyone's own loop."""

import math
from contextlib import ExitStack
from os import PathLike
from types import TracebackType
from typing import Any, Self

import polars as pl

from mclog.errors import MclogError, UsageError
from mclog.io.output import check_output
from mclog.io.parts import Part
from mclog.io.spill import Spill
from mclog.io.stream import parquet_stream
from mclog.pool import Pool
from mclog.simulators.cells import Kind, cell, column, dtype_of, kind_of, size_of, wider
from mclog.wording import shown

# How many values wait as Python objects, and how many bytes of rows wait in memory before they go to disk.
WAITING_VALUES = 500_000
WAITING_BYTES = 32_000_000
# A probability that was a float32 may pass 1 by this much.
ROUNDING = 1e-6


class LogWriter:
    """Writes one row for each call of `add`, in bounded memory, and numbers the episodes and steps.

    >>> with LogWriter("log.parquet") as log:
    ...     log.add(state="A", action="go", reward=1.0, behavior_prob=0.5, terminated=True)

    The file appears when the block ends. If an exception or Ctrl-C ends it, the file holds every finished
    episode. Otherwise an episode still open is written too, with no end flag. `density` allows a
    `behavior_prob` above 1, for continuous actions.
    """

    def __init__(self, path: str | PathLike[str], *, density: bool = False) -> None:
        check_output(path, [], (".parquet",))
        self.path = path
        self.episodes = 0
        self._step = 0
        self._highest = math.inf if density else 1 + ROUNDING
        self._closed = False
        self._rows: list[dict[str, Any]] = []
        self._values = 0
        self._kinds: dict[str, Kind] = {"episode": int, "step": int, "state": None, "action": None}
        self._kinds |= {"reward": float, "behavior_prob": None, "terminated": bool, "truncated": bool}
        # Rows are set aside, not written, as a column's type is known only at the end: 0, then 0.5.
        self._stack = ExitStack()
        self._spill = self._stack.enter_context(Spill(WAITING_BYTES))
        self._parts: list[Part] = []

    def add(
        self,
        state: object,
        action: object,
        reward: float,
        behavior_prob: float | None = None,
        *,
        terminated: bool = False,
        truncated: bool = False,
        **columns: object,
    ) -> None:
        """One decision: the state, the action, the reward that followed it, and b(action | state).

        `terminated` or `truncated` ends the episode. Further keywords, such as `target_prob`, become columns.
        A step that is refused leaves the log as it was.
        """
        if self._closed:
            raise UsageError(f"{self.path}: the log is closed. Add steps inside the with block.")
        try:
            if "episode" in columns or "step" in columns:
                raise MclogError("episode and step are counted for you. Give your own under other names.")
            if state is None or action is None:
                raise MclogError("state and action must not be None.")
            row = {
                "episode": self.episodes,
                "step": self._step,
                "state": cell(state, "state"),
                "action": cell(action, "action"),
                "reward": _number(reward, "reward"),
                "behavior_prob": self._probability(behavior_prob),
                "terminated": bool(terminated),
                "truncated": bool(truncated and not terminated),
            } | {name: cell(value, name) for name, value in columns.items()}
            own = ("state", "action", "behavior_prob", *columns)
            self._kinds.update([(name, self._widened(name, row[name])) for name in own])
        except MclogError as error:
            raise MclogError(f"{self.path}: episode {self.episodes}, step {self._step}: {error}") from None
        if self._values > WAITING_VALUES:
            self._set_aside()
        self._values += size_of(row)
        self._rows.append(row)
        self._step += 1
        if terminated or truncated:
            self.episodes, self._step = self.episodes + 1, 0

    def end_episode(self, *, truncated: bool = False) -> None:
        """Make the step last added the end of its episode, unless it already is."""
        if self._step and not self._closed:
            self._rows[-1]["truncated" if truncated else "terminated"] = True
            self.episodes, self._step = self.episodes + 1, 0

    def close(self) -> None:
        """Write the file, for use without a `with` block."""
        self._write(self.episodes + 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.close()
        elif self.episodes:
            self._write(self.episodes)
        else:  # with nothing to keep, an earlier log of that name is worth more
            self._closed = True
            self._stack.close()

    def _probability(self, value: float | None) -> float | None:
        begun = self.episodes or self._step
        if begun and (value is None) != (self._kinds["behavior_prob"] is None):
            raise MclogError("behavior_prob must be given on every step, or on none.")
        if value is None:
            return None
        prob = _number(value, "behavior_prob")
        if not 0 < prob <= self._highest:
            raise MclogError(
                f"behavior_prob must be in (0, 1], but is {shown(prob)}. "
                "Pass exp() of a logarithm, and density=True to LogWriter for a density."
            )
        return prob

    def _widened(self, name: str, value: Any) -> Kind:
        try:
            return wider(self._kinds.get(name), kind_of(value))
        except TypeError as error:
            raise MclogError(f"{name} {shown(value)} is {error}. Keep to one type.") from None

    def _frame(self) -> pl.DataFrame:
        return pl.DataFrame(
            column(name, [row.get(name) for row in self._rows], kind) for name, kind in self._kinds.items()
        )

    def _set_aside(self) -> None:
        part = self._spill.put(self._frame())
        # With no call between them, Ctrl-C cannot fall between these assignments and double the rows.
        self._parts, self._rows, self._values = [*self._parts, part], [], 0

    def _write(self, episodes: int) -> None:
        # In a thread, which the pool waits for: a Ctrl-C that comes now is raised once the file is whole.
        if not self._closed:
            with Pool(1) as pool:
                pool.submit(self._write_file, episodes).result()

    def _write_file(self, episodes: int) -> None:
        schema = {name: dtype_of(kind) for name, kind in self._kinds.items()}
        if self._kinds["behavior_prob"] is None:
            del schema["behavior_prob"]

        def widened(frame: pl.DataFrame) -> pl.DataFrame:
            absent = (pl.lit(None).alias(name) for name in schema if name not in frame.columns)
            frame = frame.filter(pl.col("episode") < episodes).with_columns(absent)
            return frame.select(pl.col(name).cast(dtype) for name, dtype in schema.items())

        with parquet_stream(self.path) as write:
            for part in self._parts:
                for frame in part.frames():
                    write(widened(frame))
            write(widened(self._frame()))
        self._closed, self._parts, self._rows = True, [], []
        self._stack.close()


def _number(value: Any, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise MclogError(f"{name} must be a finite number, but is {shown(value)}.")
    return number
