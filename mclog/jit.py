"""All use of numba. `compiled` imports this once there is enough work to pay for it."""

# mypy: disable-error-code="no-untyped-call"

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime.nrt import rtsys
from numba.extending import intrinsic, overload, register_jitable


class _LabelledFiles(IndexDataCacheFile):
    """Code is saved with what it was compiled from.

    numba writes its index first and reuses file names. After a process stops between the two, or fills the
    disk, the index names the code of an earlier release or of other types.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, ((self._source_stamp, key), data))

    def load(self, key: Any) -> Any:
        saved = super().load(key)
        return saved[1] if saved and saved[0] == (self._source_stamp, key) else None


class _QuickCache(FunctionCache):
    """numba's own cache first imports all that compiling could need, scipy too. Loading needs none of it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file.__class__ = _LabelledFiles
        # numba looks only at the kernel's own file, but the subroutines that it imports are compiled into it.
        called = [
            each for each in function.__globals__.values() if getattr(each, "is_subroutine", False) is True
        ]
        files = sorted({inspect.getfile(each) for each in called})
        digests = [hashlib.sha256(Path(file).read_bytes()).digest() for file in files]
        self._cache_file._source_stamp = self._cache_file._source_stamp, digests

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with suppress(OSError):
            return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk only costs the next run its compile time
            super().save_overload(sig, data)


def compile_kernel(function: Callable[..., Any]) -> Any:
    dispatcher: Any = njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # numba found no writable folder
        dispatcher._cache = _QuickCache(function)
    return dispatcher


def inline(function: Callable[..., Any]) -> None:
    register_jitable(error_model="numpy", forceinline=True)(function)


def _hint(context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, word = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer()), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        # For a write, to every level of the cache, of data.
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch.p0", (), kind), [pointer, *map(word, (1, 3, 1))]
        )

    return types.void(types.intp), emit


def implement_prefetch(prefetch: Callable[..., None]) -> None:
    hint: Any = intrinsic(_hint)

    def compiled(array, index):  # type: ignore[no-untyped-def]
        start = np.intp(array.ctypes.data) + index * array.itemsize
        hint(start)
        hint(start + array.itemsize // 2)
        hint(start + array.itemsize - 1)

    overload(prefetch, jit_options={"forceinline": True})(lambda array, index: compiled)
