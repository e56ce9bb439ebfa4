import gc
import os
from concurrent.futures import Future

import pytest

# Tests run on every core already, so the libraries' own threads would only wait for one another.
for _name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(_name, "1")
# A full collection goes through the objects of every library that any test has imported.
gc.set_threshold(200_000)


@pytest.fixture(autouse=True, scope="session")
def kernels_in_place():
    """On busy cores, handing each kernel to another thread takes a fifth of the time.

    That guards only against Ctrl-C. Tests that start a process of their own still go that way.
    """

    def submit(function, *args, **kwargs):
        (done := Future()).set_result(function(*args, **kwargs))
        return done

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mclog.compiled._aside.submit", submit)
        yield


@pytest.fixture
def tiny_batches(monkeypatch):
    """Send a small log the way of a large one: many batches, tasks and sort buckets."""
    monkeypatch.setattr("mclog.log.stitching.FEWEST_ROWS", 7)
    monkeypatch.setattr("mclog.log.passes.FEWEST_ROWS", 7)
    monkeypatch.setattr("mclog.log.passes.TASK_ROWS", (20, 40))
    monkeypatch.setattr("mclog.log.passes.BUCKET_ROWS", 50)
    monkeypatch.setattr("mclog.log.passes.BATCH_ROWS", 11)
    monkeypatch.setattr("mclog.log.passes.SAMPLES_A_BUCKET", 10)
    monkeypatch.setattr("mclog.log.sample.MOST_RATIOS", 16)
    monkeypatch.setattr("mclog.log.workers.SORT_IN_MEMORY", 2000)
    monkeypatch.setattr("mclog.io.parquet.FRAME_ROWS", 13)
    monkeypatch.setattr("mclog.log.workers.BRANCHES", 3)
