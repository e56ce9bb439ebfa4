#!/usr/bin/env python3
"""What limits a run on a Dask cluster: cluster.py LOG.parquet...

Starts one worker process for each core, on this machine alone. A summary is what a worker returns for a task.
"""

import os
import pickle
import sys
import time
from statistics import median

from distributed import Client, LocalCluster

import mclog
from mclog.log.intake import Intake


def measure(path: str, client: Client) -> str:
    sizes, merges, merge = [], [], Intake.merge

    def timed(total: Intake, summary: Intake) -> None:
        sizes.append(len(pickle.dumps(summary)))
        start = time.thread_time()
        merge(total, summary)
        merges.append(time.thread_time() - start)

    Intake.merge = timed
    mclog.estimate(path, gamma=0.99, scheduler=client)
    Intake.merge = merge
    start, busy = time.perf_counter(), time.process_time()
    steps = mclog.estimate(path, gamma=0.99, scheduler=client).steps
    seconds, busy = time.perf_counter() - start, time.process_time() - busy
    speed = steps / seconds / len(client.nthreads()) / 1e6
    summary = (
        f"{median(sizes) / 1e6:.1f} MB | {median(merges) * 1e3:.1f} ms | {busy / len(sizes) * 1e3:.0f} ms"
    )
    return f"| {os.path.basename(path)} | {seconds:.1f} s | {speed:.0f} million | {summary} |"


if __name__ == "__main__":
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=os.cpu_count(), threads_per_worker=1, processes=True, **local) as cluster,
        Client(cluster) as client,
    ):
        print("| log | time | rows a second, a worker | a summary | merging it | client's CPU, a task |")
        print("|---|--:|--:|--:|--:|--:|")
        for path in sys.argv[1:]:
            print(measure(os.path.abspath(path), client), flush=True)
