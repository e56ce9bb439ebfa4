"""The sweep of weights against exact fractions, where floats alone would overflow and underflow."""

from fractions import Fraction

import numpy as np
import pytest

from mclog.stats.weights import scaled, weigh


def exact(numbers):
    scales = numbers.scale.tolist() or [0] * len(numbers.mantissa)
    return [Fraction(m) * Fraction(2) ** s for m, s in zip(numbers.mantissa.tolist(), scales, strict=True)]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("gamma", [0.0, 1e-40, 0.9, 1.0])
def test_weights_and_per_decision_sums_are_exact(gamma, compiled, monkeypatch):
    monkeypatch.setattr("mclog.compiled.INTERPRETED_ROWS", -1 if compiled else 10**18)
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(1, 14, 150).cumsum())
    ratio = rng.choice([0, 1e-150, 1e-150, 0.3, 1, 7, 1e150, 1e150], offsets[-1])
    reward = rng.choice([0, 0, 0, 2.5, 1e9], offsets[-1]) * np.repeat(
        rng.choice([-1, 1], 150), np.diff(offsets)
    )
    found = weigh(reward, scaled(ratio), offsets, gamma)
    own, following = exact(found.weights), exact(found.following)
    for episode, total in enumerate(found.per_decision):
        w, h = Fraction(1), Fraction(0)
        for t in reversed(range(*offsets[episode : episode + 2])):
            assert abs(following[t] - w) * 10**12 <= w
            w, h = w * Fraction(ratio[t]), Fraction(ratio[t]) * (Fraction(reward[t]) + Fraction(gamma) * h)
            assert abs(own[t] - w) * 10**12 <= w
        if abs(h) < np.finfo(float).max:
            assert total == pytest.approx(float(h), rel=1e-12, abs=1e-320)
        else:
            assert np.isinf(total)
