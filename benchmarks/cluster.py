#!/usr/bin/env python3
"""What limits a run on a Dask cluster: cluster.py LOG.parquet..., of 32 million rows or more

Starts one worker process for each core, on this machine alone, and measures the CPU time that a task costs a
worker, the scheduler and the client. The last two never see its rows, so theirs is taken over many small
tasks. The last column is arithmetic: the share of the time for which 100 workers would be busy on 100 billion
such rows, if the scheduler and the client had a core each and the network kept up.
"""

import os
import sys
import time
from functools import partial

import numpy as np
from distributed import Client, LocalCluster

import mclog
from mclog.log import passes
from mclog.log.passes import tasks_of
from mclog.progress import listener

WORKERS, ROWS = 100, 1e11
USUAL_ROWS, SMALL_ROWS = passes.TASK_ROWS[1], 250_000


def cpu_seconds(client: Client) -> np.ndarray:
    """Of all workers, of the scheduler's thread in this process, and of the rest of this process."""
    scheduler = client.run_on_scheduler(lambda: time.thread_time())
    return np.array([sum(client.run(time.process_time).values()), scheduler, time.process_time() - scheduler])


def measure(path: str, client: Client) -> str:
    estimate = partial(mclog.estimate, path, gamma=0.99, scheduler=client)
    passes.tasks_of = tasks_of
    estimate()  # loads the kernels
    before, rows = cpu_seconds(client), estimate().steps
    usual = cpu_seconds(client) - before
    worker, marks = usual[0] / rows * USUAL_ROWS, {}

    def mark(activity: str, done: int, total: int) -> None:
        if activity == "Reading" and done in (0, total - 1):
            marks[done] = cpu_seconds(client)

    passes.tasks_of, listening = partial(tasks_of, most=SMALL_ROWS), listener.set(mark)
    estimate()
    listener.reset(listening)
    _, scheduler, own = (marks[max(marks)] - marks[0]) / max(marks)
    # All their time in the usual run stands for the start and the last merges.
    seconds = ROWS / USUAL_ROWS * max(worker / WORKERS, scheduler, own) + usual[1:].sum()
    busy = ROWS / USUAL_ROWS * worker / WORKERS / seconds
    costs = " | ".join(f"{cost * 1e3:,.1f} ms" for cost in (worker, scheduler, own))
    return f"| {os.path.basename(path)} | {costs} | {busy:.0%} |"


if __name__ == "__main__":
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=os.cpu_count(), threads_per_worker=1, processes=True, **local) as cluster,
        Client(cluster.scheduler_address) as client,
    ):
        print("| log | a task, on a worker | on the scheduler | on the client | 100 workers busy |")
        print("|---|--:|--:|--:|--:|")
        for path in sys.argv[1:]:
            print(measure(os.path.abspath(path), client), flush=True)
