"""Arrays that outlive a batch, and grow with the states and pairs seen."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray


def grown(array: NDArray[Any], count: int) -> NDArray[Any]:
    """`array`, or a copy padded with zeros to at least `count` rows. Repeated growth takes linear time."""
    if len(array) >= count:
        return array
    larger = np.zeros((max(count, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    # As bytes, since numpy copies records one field at a time.
    larger[: len(array)].view(np.uint8)[...] = array.view(np.uint8)
    return larger


def roomy(array: NDArray[Any], count: int) -> NDArray[Any]:
    """As `grown`, for a large table. Spare room costs no memory until it is written, but a copy does."""
    if len(array) >= count:
        return array
    size = count * array.itemsize * prod(array.shape[1:])
    return grown(array, count if size < 4e6 else int(count * min(5, 1 + 1e9 / size)))
