"""Codes number keys in order of first appearance, whether a grid or the hash table holds them."""

import numpy as np
import pytest

from mclog.stats.codebook import Codebook


@pytest.mark.parametrize("first_values", [2, 40, 2**40])
def test_codes_are_those_of_a_dict_as_keys_outgrow_the_first_ones(first_values):
    rng, book, known = np.random.default_rng(0), Codebook(), {}
    for parents, low, high in ((3, 0, first_values), (200, 0, 3), (900, -3, 100), (900, 0, 3)):
        keys = rng.integers(parents, size=400), rng.integers(low, high, size=400)
        before = len(known)
        expected = [known.setdefault(key, len(known)) for key in zip(*keys, strict=True)]
        codes, firsts = book.encode(*keys)
        assert codes.tolist() == expected
        assert firsts.tolist() == [expected.index(code) for code in range(before, len(known))]
