"""`LogWriter`: a valid log from anyone's own loop.

It uses Arrow alone, as polars blocks for ever in a child that was forked after its first use.
"""

import math
import os
import signal
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.util import Finalize
from pathlib import Path
from typing import IO, Any, NoReturn, Self

import pyarrow as pa
import pyarrow.compute as pc

from mclog.errors import MclogError, UsageError
from mclog.io.output import check_output
from mclog.io.stream import parquet_stream
from mclog.pool import Pool
from mclog.simulators.cells import Kind, cell, finite, kind_of, size_of, table, wider
from mclog.wording import shown

# How many values wait as Python objects before they go to a temporary file.
WAITING_VALUES = 500_000
# A row counts as so many, beside its state, action and further columns.
ROW_VALUES = 9
# A probability that was a float32 may pass 1 by this much.
ROUNDING = 1e-6
# By default these end a process at once, with no chance to write.
_FATAL_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

Row = dict[str, Any]


class LogWriter:
    """Writes one row for each call of `add`, in bounded memory, and numbers the episodes and steps.

    The file appears when the `with` block ends, or at `close`. An episode still open is then written too,
    with no end flag. After an exception, Ctrl-C or SIGTERM, or if the writer is never closed, the file holds
    every finished episode. Threads may share a writer, each adding its own episodes. Processes may not.

    Parameters
    ----------
    path : path
        The .parquet file to write.
    density : bool
        Allow a `behavior_prob` above 1, for continuous actions.

    Returns
    -------
    LogWriter
        Its `episodes` counts those that are finished.

    Examples
    --------
    >>> import mclog
    >>> with mclog.LogWriter("log.parquet") as log:
    ...     log.add(state="A", action="go", reward=1.0, behavior_prob=0.5, terminated=True)
    """

    def __init__(self, path: str | os.PathLike[str], *, density: bool = False) -> None:
        check_output(path, [], (".parquet",))
        self.path, self._highest = path, math.inf if density else 1 + ROUNDING
        self._log = _UnwrittenLog(Path(path).expanduser().absolute())
        # Unlike weakref's, this also runs as a worker process exits, and never in a fork of its own process.
        Finalize(self, self._log.write, exitpriority=0)

    @property
    def episodes(self) -> int:
        return self._log.begun - len(self._log.unfinished)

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
        """Log one decision. A step that is refused leaves the log as it was.

        Parameters
        ----------
        state, action : number, text, list, array, tuple or dict
            Where the agent was, and what it did.
        reward : float
            The reward that followed.
        behavior_prob : float, optional
            b(action | state). Give it on every step, or on none.
        terminated, truncated : bool
            Whether the episode ended here, of itself or by a time limit.
        **columns
            Further columns, such as `target_prob`.
        """
        with self._lock():
            log = self._log
            if log.closed:
                raise UsageError(f"{self.path}: the log is closed. Add steps inside the with block.")
            last = log.unfinished.get(thread := threading.current_thread())
            episode, step = (last["episode"], last["step"] + 1) if last else (log.begun, 0)
            try:
                if "episode" in columns or "step" in columns:
                    raise MclogError("episode and step are counted for you. Give your own under other names.")
                row = {
                    "episode": episode,
                    "step": step,
                    "state": cell(state, "state"),
                    "action": cell(action, "action"),
                    "reward": finite(reward, "reward"),
                    "behavior_prob": self._probability(behavior_prob),
                    "terminated": bool(terminated),
                    "truncated": bool(truncated and not terminated),
                }
                for name, value in columns.items():
                    row[name] = cell(value, name)
                if row["state"] is None or row["action"] is None:
                    raise MclogError("state and action must not be None, or an empty tuple or dict.")
                log.append(thread, row, ("state", "action", "behavior_prob", *columns))
            except MclogError as error:
                raise MclogError(f"{self.path}: episode {episode}, step {step}: {error}") from None

    def end_episode(self, *, truncated: bool = False) -> None:
        """Make the step that this thread added last the end of its episode, unless it already is."""
        with self._lock():
            if last := self._log.unfinished.get(thread := threading.current_thread()):
                if self._log.closed:
                    raise UsageError(f"{self.path}: the log is closed. End episodes inside the with block.")
                last["truncated" if truncated else "terminated"] = True
                self._log.finish(thread)

    def close(self) -> None:
        """Write the file, for use without a `with` block."""
        with self._lock():
            self._log.write(unfinished=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self._log.process == os.getpid():
            self._log.write(unfinished=kind is None)

    def __reduce__(self) -> NoReturn:
        raise self._one_process()

    def _lock(self) -> "threading.RLock":
        if self._log.process != os.getpid():
            raise self._one_process()
        return self._log.lock

    def _one_process(self) -> UsageError:
        return UsageError(
            f"{self.path}: a LogWriter serves only the process that opened it. Open one in each process, "
            "on a file of its own, and read them together with --ids-per-file."
        )

    def _probability(self, value: float | None) -> float | None:
        if self._log.begun and (value is None) != (self._log.kinds["behavior_prob"] is None):
            raise MclogError("behavior_prob must be given on every step, or on none.")
        if value is None:
            return None
        prob = finite(value, "behavior_prob")
        if not 0 < prob <= self._highest:
            raise MclogError(
                f"behavior_prob must be in (0, 1], but is {shown(prob)}. "
                "Pass exp() of a logarithm, and density=True to LogWriter for a density."
            )
        return prob


class _UnwrittenLog:
    """A log's rows until its file is written. They wait, as a column's type may yet widen: 0, then 0.5."""

    def __init__(self, path: Path) -> None:
        self.path, self.process, self.lock = path, os.getpid(), threading.RLock()
        self.begun, self.closed = 0, False
        # The latest step of each thread's open episode. It is held back, as it may yet be flagged.
        self.unfinished: dict[threading.Thread, Row] = {}
        self.kinds: dict[str, Kind] = {"episode": int, "step": int, "state": None, "action": None}
        self.kinds |= {"reward": float, "behavior_prob": None, "terminated": bool, "truncated": bool}
        self._rows: list[Row] = []
        self._values = 0
        self._file: IO[bytes] | None = None
        self._places: list[int] = []  # of the tables in that file
        # Left to the program's end, an abandoned writer would replace its successor's file.
        if earlier := _open_logs.get(path):
            earlier.write()
        _open_logs[path] = self
        if threading.current_thread() is threading.main_thread():
            _replace_handlers(signal.SIG_DFL, _write_all_and_die)

    def append(self, thread: threading.Thread, row: Row, varying: Sequence[str]) -> None:
        """Only the `varying` columns can change their type, or take much memory."""
        kinds, size = {}, ROW_VALUES
        for name in varying:
            try:
                if (kind := kind_of(row[name])) != self.kinds.get(name) or name not in self.kinds:
                    kinds[name] = wider(self.kinds.get(name), kind)
            except TypeError as error:
                raise MclogError(f"{name} {shown(row[name])} is {error}. Keep to one type.") from None
            size += size_of(row[name])
        if self._values > WAITING_VALUES:
            self._set_aside()
        # With no call among these lines, Ctrl-C cannot fall between them.
        self.kinds |= kinds
        self._values += size
        self._rows += [self.unfinished[thread]] if row["step"] else []
        self.begun += row["step"] == 0
        self.unfinished[thread] = row
        if row["terminated"] or row["truncated"]:
            self.finish(thread)

    def finish(self, thread: threading.Thread) -> None:
        self._rows += [self.unfinished[thread]]
        del self.unfinished[thread]

    def write(self, *, unfinished: bool = False) -> None:
        # In a thread, which the pool waits for: a Ctrl-C that comes now is raised once the file is whole.
        with self.lock, Pool(1) as pool:
            if not self.closed:
                pool.submit(self._write, unfinished).result()
        if not _open_logs and threading.current_thread() is threading.main_thread():
            _replace_handlers(_write_all_and_die, signal.SIG_DFL)

    def _table(self, rows: list[Row]) -> pa.Table:
        kinds = {name: kind for name, kind in self.kinds.items() if kind or name != "behavior_prob"}
        return table(rows, kinds)

    def _set_aside(self) -> None:
        packed, rows = pa.BufferOutputStream(), self._table(self._rows)
        with pa.ipc.new_stream(packed, rows.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as out:
            out.write_table(rows)
        try:
            # A file with no name is gone when this process is, and no other process can remove it.
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            place = self._file.seek(0, os.SEEK_END)
            self._file.write(packed.getvalue())
            self._file.flush()
        except OSError as error:
            raise MclogError(f"cannot set rows aside ({error}). Free some space, or set TMPDIR.") from error
        self._places, self._rows, self._values = [*self._places, place], [], 0

    def _write(self, unfinished: bool) -> None:
        latest = list(self.unfinished.values())
        dropped = pa.array([] if unfinished else [row["episode"] for row in latest], pa.int64())
        last = self._table(self._rows + latest)
        # With nothing to keep, an earlier log of that name is worth more.
        if unfinished or self.begun > len(latest):
            with parquet_stream(self.path) as write:
                for place in [*self._places, None]:
                    rows = last if place is None else self._read(place, last.schema)
                    write(rows.filter(pc.invert(pc.is_in(rows["episode"], dropped))))
        self.closed, self._rows = True, []
        _open_logs.pop(self.path, None)
        if self._file:
            self._file.close()

    def _read(self, place: int, schema: pa.Schema) -> pa.Table:
        assert self._file is not None
        self._file.seek(place)
        rows = pa.ipc.open_stream(self._file).read_all()
        return pa.concat_tables([schema.empty_table(), rows], promote_options="permissive")


_open_logs: dict[Path, _UnwrittenLog] = {}


def _write_all_and_die(number: int, _: object) -> None:
    """A thread does the work, since the signal may have come in the middle of a step."""

    def work() -> None:
        with ExitStack() as locks:
            logs = [log for log in list(_open_logs.values()) if locks.enter_context(log.lock)]
            with ExitStack() as calls:  # in reverse order, and whatever one of them raises
                calls.callback(os.kill, os.getpid(), number)
                for log in logs:
                    calls.callback(log.write)

    signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=work, daemon=False).start()


def _replace_handlers(old: Any, new: Any) -> None:
    for number in _FATAL_SIGNALS:
        if signal.getsignal(number) == old:
            signal.signal(number, new)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_logs.clear)
    os.register_at_fork(after_in_child=lambda: _replace_handlers(_write_all_and_die, signal.SIG_DFL))
