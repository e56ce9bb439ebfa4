"""The counting sorts give the order that polars' own sort does."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from mclog.log.ordering import dealt, sorted_slices

N = pl.col("n")
KEYS = {
    "close": N - 7,
    "far apart": (N - 10) * 2**59,
    "unsigned": N.cast(pl.UInt64) * pl.lit(2**59, pl.UInt64),
    "with nulls": pl.when(N != 3).then(N),
    "floats": N / 3 - 2,
    "text": pl.format("é{}", N),
    "times": (N * 10**15).cast(pl.Datetime("ns", "UTC")),
    "struct": pl.struct(a=N % 3, b=N // 3),
}


def random_rows(episode, step):
    rng = np.random.default_rng(0)
    draws = (pl.DataFrame({"n": rng.integers(20, size=300)}) for _ in range(2))
    columns = [draw.select(key).to_series() for draw, key in zip(draws, (episode, step), strict=True)]
    return pl.DataFrame(dict(zip(("episode", "step"), columns, strict=True))).with_row_index()


@pytest.mark.parametrize("step", KEYS)
@pytest.mark.parametrize("episode", KEYS)
def test_rows_sort_by_two_keys_with_ties_in_place(episode, step):
    rows = random_rows(KEYS[episode], KEYS[step])
    found = pl.concat(sorted_slices(rows, ["episode", "step"], 70))
    assert_frame_equal(found, rows.sort("episode", "step", "index", nulls_last=True))


@pytest.mark.parametrize("bounds", [0, 1, 2, 5])
@pytest.mark.parametrize("episode", KEYS)
def test_dealing_keeps_episodes_whole_and_rows_in_order(episode, bounds):
    rows = random_rows(KEYS[episode], N)
    cuts = rows["episode"].drop_nulls().unique().sort()[2::3][:bounds]
    buckets = dealt(rows.iter_slices(9), cuts)
    assert sorted(buckets) == list(range(bounds + 1))
    assert all(bucket["index"].is_sorted() for bucket in buckets.values())
    in_turn = pl.concat(buckets[n].cast(rows.schema).sort("episode", "index") for n in sorted(buckets))
    assert_frame_equal(in_turn, rows.sort("episode", "index"))
