"""A lower bound on the mean of a variable X ≥ 0 that holds at any sample size, however heavy its tail.

If E[X] ≤ m, then Π (1 − λ + λ X / m) has mean at most 1 for any stake λ in [0, 1], and so has a mean over
stakes. By Markov's inequality that wealth reaches 1 / α with probability at most α, which rules m out.
"""

import numpy as np

from mclog.compiled import Floats

_PER_OCTAVE = 64
GRID = np.append(0, 2.0 ** (np.arange(-30 * _PER_OCTAVE, 40 * _PER_OCTAVE + 1) / _PER_OCTAVE))
# The best stake is inversely proportional to X's coefficient of variation. These are the ones tried.
_VARIATIONS = 0.05 * 2.5 ** np.arange(8)


def histogram(samples: Floats) -> Floats:
    """Share each sample between its neighbours on GRID. As log is concave, that only lowers the wealth."""
    samples = np.clip(samples, 0, GRID[-1])
    below = np.minimum(GRID.searchsorted(samples, "right") - 1, len(GRID) - 2)
    upper = (samples - GRID[below]) / (GRID[below + 1] - GRID[below])
    return np.bincount(np.append(below, below + 1), np.append(1 - upper, upper), len(GRID)).astype(float)


def lower_bound(counts: Floats, risk: float) -> float:
    """A number that exceeds E[X] with probability at most `risk`."""
    values, counts = GRID[counts > 0], counts[counts > 0]
    stakes = np.minimum(np.sqrt(2 * np.log(1 / risk) / counts.sum()) / _VARIATIONS, 0.99)[:, None]
    low, high = 0.0, float(values @ counts / counts.sum())
    for _ in range(50 if high else 0):
        mean = (low + high) / 2
        wealth = np.logaddexp.reduce(np.log1p(stakes * (values / mean - 1)) @ counts) - np.log(len(stakes))
        low, high = (mean, high) if wealth >= np.log(1 / risk) else (low, mean)
    return low
