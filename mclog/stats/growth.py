"""Arrays that outlive a batch, and grow with the states and pairs seen."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_LARGE = 1 << 20


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """A large array gets pages of its own, which cost nothing until written and leave no hole in the heap."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _LARGE:
        return np.zeros(shape, dtype)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, pages)


def grown(array: NDArray[Any], count: int) -> NDArray[Any]:
    """`array`, or a copy padded with zeros to at least `count` rows. Repeated growth takes linear time."""
    if len(array) >= count:
        return array
    larger = zeros((max(count, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    larger[: len(array)].view(np.uint8)[...] = array.view(np.uint8)
    return larger
