"""Settings for a process that is mclog's alone. The library leaves those of its host as they are."""

import ctypes
import gc
import os
import signal
from contextlib import suppress

# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX: each batch reuses the memory of the last.
_ALLOCATOR = {-1: 256_000_000, -3: 32_000_000, -8: 1 + (os.cpu_count() or 1) // 4}


def prepare() -> None:
    """Call this before any numerical library is imported."""
    gc.set_threshold(500_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # By default polars, Arrow and numpy each hold on to a heap of freed memory.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:100,muzzy_decay_ms:0")
    with suppress(AttributeError, OSError, TypeError):  # another C library
        for setting in _ALLOCATOR.items():
            ctypes.CDLL(None).mallopt(*setting)
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # As after Ctrl-C, temporary files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
