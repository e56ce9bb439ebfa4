"""The counting sorts give the order that polars' own sort does."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from mclog.log.layout import RANK
from mclog.log.ordering import dealt, sorted_slices
from mclog.log.workers import last_branch

N = pl.col("n")
KEYS = {
    "close": N - 7,
    "far apart": (N - 10) * 2**59,
    "unsigned": N.cast(pl.UInt64) * pl.lit(2**59, pl.UInt64),
    "with nulls": pl.when(N != 3).then(N),
    "floats": N / 3 - 2,
    "text": pl.format("é{}", N),
    "text with nulls": pl.when(N != 3).then(pl.format("a rather long id, {}", N)),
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
    no_bounds = rows["episode"].clear()
    bucket = [frame for task in rows.iter_slices(110) for frame in dealt(task.iter_slices(60), no_bounds)[0]]
    found = pl.concat(sorted_slices(bucket, rows.schema, "step", 70)).drop(RANK, strict=False)
    assert_frame_equal(found, rows.sort("episode", "step", "index", nulls_last=True))


@pytest.mark.parametrize("bounds", [0, 1, 2, 5])
@pytest.mark.parametrize("episode", KEYS)
def test_dealing_keeps_episodes_whole_and_rows_in_order(episode, bounds):
    rows = random_rows(KEYS[episode], N)
    cuts = rows["episode"].drop_nulls().unique().sort()[2::3][:bounds]
    buckets = dealt(rows.iter_slices(9), cuts)
    assert sorted(buckets) == list(range(bounds + 1))
    assert all(bucket[0]["index"].is_sorted() for bucket in buckets.values())
    in_turn = pl.concat(
        part for n in sorted(buckets) for part in sorted_slices(buckets[n], rows.schema, None, 70)
    ).drop(RANK, strict=False)
    assert_frame_equal(in_turn.drop_nulls("episode"), rows.sort("episode", "index").drop_nulls("episode"))
    assert in_turn.height == rows.height


@pytest.mark.parametrize("count", [1, 10, 11, 100, 101, 234])
def test_results_merge_in_order_and_at_most_ten_at_a_time(count):
    def leaves(branch):
        assert len(branch) <= 10
        return [leaf for item in branch for leaf in (leaves(item) if isinstance(item, list) else [item])]

    assert leaves(list(last_branch(iter(range(count)), count, list))) == list(range(count))
