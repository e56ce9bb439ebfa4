"""Settings for a process that is mclog's alone. The library leaves those of its host as they are."""

import gc
import os
import signal


def prepare() -> None:
    """Call this before any numerical library is imported."""
    gc.set_threshold(500_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # By default polars, Arrow and numpy each hold on to a heap of freed memory.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:100,muzzy_decay_ms:0")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # As after Ctrl-C, temporary files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
