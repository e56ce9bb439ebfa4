#!/usr/bin/env python3
"""Print the table of speeds: speed.py FOLDER [WORD]...

Logs are made in FOLDER (about 10 GB) and kept for the next run. Words choose the rows whose names have them.
Each figure is the median of five whole processes, or of three that take over three seconds, with peak memory.
SCOPE_RL_PYTHON names a Python that has scope-rl and pyarrow, for the row that needs them.
"""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import mclog

HERE = Path(__file__).resolve().parent
MCLOG = str(Path(sys.executable).with_name("mclog"))
SUFFIXES = {"files": "", "csv": ".csv", "jsonl": ".jsonl"}
TABLES = ("--states-out", "states.parquet", "--actions-out", "actions.parquet")
# Times a library call alone, after a first one, and gives the memory that it takes beyond what was in use.
IN_LIBRARY = """
import re, sys, time, mclog, polars
memory = lambda key: int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
mclog.estimate(polars.read_parquet(sys.argv[1], n_rows=300_000))
log = polars.read_parquet(sys.argv[1]) if sys.argv[2] == "frame" else sys.argv[1]
open("/proc/self/clear_refs", "w").write("5")
before, start = memory("VmRSS"), time.perf_counter()
mclog.estimate(log, gamma=0.99)
print(time.perf_counter() - start, memory("VmHWM") - before)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MiB"


def once(*command: str, **environment: str) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def side_by_side(*jobs: Callable[[], Cost]) -> list[Cost]:
    """Jobs take turns, as a machine's speed drifts. A first round fills the caches of files and kernels."""
    rounds = 3 if max(job().seconds for job in jobs) > 3 else 5
    costs = zip(*([job() for job in jobs] for _ in range(rounds)), strict=True)
    return [Cost(median(c.seconds for c in each), max(c.megabytes for c in each)) for each in costs]


def log(shape: str, rows: str = "2e7", form: str = "") -> str:
    path = "-".join(filter(None, (shape, rows, form))) + SUFFIXES.get(form, ".parquet")
    if not Path(path).exists():
        script = ["reshape_log.py", form, log(shape, rows)] if form else ["make_log.py", shape, rows]
        subprocess.run([sys.executable, HERE / script[0], *script[1:], f"draft-{path}"], check=True)
        Path(f"draft-{path}").rename(path)
    return path


def run(command: str, path: str, *options: str) -> Cost:
    return once(MCLOG, command, path, "--gamma", "0.99", *options)


def estimate(path: str, *options: str) -> Cost:
    return run("estimate", path, *TABLES, *options)


def rival(name: str, path: str, python: str = sys.executable) -> Cost:
    return once(python, str(HERE / "rivals.py"), name, path)


def in_library(source: str) -> Cost:
    command = [sys.executable, "-c", IN_LIBRARY, log("mid"), source]
    return Cost(*map(float, subprocess.check_output(command).split()))


def first_run(*command: str) -> Cost:
    with tempfile.TemporaryDirectory() as empty:
        return once(*command, NUMBA_CACHE_DIR=empty)


def rows() -> Iterator[tuple]:
    """The work, how to time it, what it is held against, and how to time that."""
    for shape in ("short", "mid", "long"):
        for name in ("duckdb", "numpy", "decode"):
            yield (
                f"20M rows, `{shape}`",
                lambda s=shape: estimate(log(s)),
                name,
                lambda n=name, s=shape: rival(n, log(s)),
            )
    yield (
        "20M rows, `mid`, first run",
        lambda: first_run(MCLOG, "estimate", log("mid")),
        "later runs",
        lambda: once(MCLOG, "estimate", log("mid")),
    )
    if python := os.environ.get("SCOPE_RL_PYTHON"):
        alone = lambda: run("estimate", log("fixed"), "--no-tables")
        yield (
            "20M rows, `fixed`, value alone",
            alone,
            "SCOPE-RL",
            lambda: rival("scope_rl", log("fixed"), python),
        )
    yield (
        "200M rows, `mid`",
        lambda: estimate(log("mid", "2e8")),
        "decode",
        lambda: rival("decode", log("mid", "2e8")),
    )
    for form in ("shuffled", "interleaved"):
        path = lambda form=form: log("mid", form=form)
        yield f"20M rows, {form}", lambda p=path: estimate(p()), "duckdb", lambda p=path: rival("duckdb", p())
    shuffled = lambda rows: estimate(log("mid", rows, "shuffled"))
    yield "200M rows, shuffled", lambda: shuffled("2e8"), "20M rows", lambda: shuffled("2e7")
    for work, form, against, name in (
        ("as CSV", "csv", "polars reading it", "read_text"),
        ("as JSON Lines", "jsonl", "polars reading it", "read_text"),
        ("10,000 files", "files", "pyarrow reading them", "read_files"),
    ):
        path = lambda form=form: log("mid", form=form)
        yield work, lambda p=path: estimate(p()), against, lambda p=path, name=name: rival(name, p())
    targets = lambda count: [word for n in range(count) for word in ("--target", f"p{n}")]
    many = lambda count: run("compare", log("short", "1e6", "many"), *targets(count))
    yield "`compare`, 200 columns, 1M rows of `short`", lambda: many(200), "20 columns", lambda: many(20)
    rewards = [word for name in ("reward", "clicks", "revenue") for word in ("--reward", name)]
    for work, timed in {
        "text states, UUID episodes": lambda: estimate(log("mid", form="text")),
        "three state columns": lambda: estimate(log("mid", form="columns"), "--state", "a,b,c"),
        "target as a table": lambda: estimate(log("mid"), "--target", log("mid", form="policy")),
        "UUID episodes, interleaved by time": lambda: estimate(log("mid", form="events")),
        "`--unit`, a million users": lambda: estimate(log("mid", form="production"), "--unit", "person"),
        "three rewards": lambda: estimate(log("mid", form="production"), *rewards),
        "`--estimator doubly_robust`": lambda: estimate(log("mid"), "--estimator", "doubly_robust"),
        "`--estimator model`": lambda: estimate(log("mid"), "--estimator", "model"),
        "`improve`, with its score": lambda: run("improve", log("mid"), "-o", "policy.parquet"),
        "`compare`, 10 columns": lambda: run("compare", log("mid", form="targets"), *targets(10)),
        "`check`": lambda: once(MCLOG, "check", log("mid")),
        "`report`": lambda: run("report", log("mid"), "-o", "report.html"),
        "`report` of 100,000 rows, mostly drawing": lambda: run(
            "report", log("mid", "1e5"), "-o", "report.html"
        ),
        "`convert`": lambda: once(MCLOG, "convert", log("mid"), "-o", "converted.parquet"),
    }.items():
        yield work, timed, "`mid`", lambda: estimate(log("mid"))
    yield "a frame, library call alone", lambda: in_library("frame"), "its file", lambda: in_library("file")
    for work, form, sizes in (
        ("10M distinct pairs", "pairs", ("2e7", "2e6")),
        ("one episode of 10M steps", "episode", ("1e7", "1e6")),
    ):
        whole, tenth = (lambda size=size, form=form: estimate(log("mid", size, form)) for size in sizes)
        yield work, whole, "a tenth of it", tenth
    imports = lambda: once(sys.executable, "-c", "import polars, numpy")
    sample = lambda: first_run(MCLOG, "estimate", str(HERE.parent / "data" / "blackjack.parquet"))
    yield "the sample log, first run", sample, "importing polars and numpy", imports
    yield "100 rows", lambda: estimate(log("mid", "100")), "importing polars and numpy", imports


if __name__ == "__main__":
    folder, *words = sys.argv[1:]
    compileall.compile_dir(Path(mclog.__file__).parent, quiet=1)
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)
    print("| work | mclog | against | which takes | mclog's time |\n|---|--:|---|--:|--:|")
    for work, ours, against, theirs in rows():
        if not words or any(word in work for word in words):
            mine, other = side_by_side(ours, theirs)
            ratio = mine.seconds / other.seconds
            relation = f"{ratio:.2f}×" if ratio > 0.7 else f"{1 / ratio:.1f}× faster"
            print(f"| {work} | {mine} | {against} | {other} | {relation} |", flush=True)
