"""A policy's values match the log's by meaning, and survive every format."""

from datetime import UTC, date, datetime, time
from decimal import Decimal

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mclog
from mclog.errors import MclogError
from mclog.io.values import in_type
from mclog.policies.table import load_policy, write_policy

FORMATS = ["parquet", "csv", "tsv", "jsonl", "arrow", "xlsx"]
HOSTILE = [
    "=1+1",
    "'=1+1",
    "[red]x",
    "\x1b[31m",
    "007",
    "7",
    "7.0",
    "true",
    "TRUE",
    "a,b",
    "a;b",
    "a\nb",
    'a"b',
]
HOSTILE += ["", " xo", "xo ", "xo", "NA", "null", "-", "@x", "#x", "é", "1e3", "2024-01-02", "_x0041_"]


@pytest.mark.parametrize(
    ("given", "dtype", "expected"),
    [
        (["1", "1.0", "TRUE", " 2 ", "1e3", "−3"], pl.Int64, [1, 1, 1, 2, 1000, -3]),
        (["007", "7", "1.5", "end"], pl.Int64, [None, 7, None, None]),
        (["1", "0.0", "TRUE", "no", "2"], pl.Boolean, [True, False, True, False, None]),
        (["1", "0,5", "True", "x"], pl.Float64, [1.0, 0.5, 1.0, None]),
        (["9007199254740993", "9007199254740993.0"], pl.Int64, [2**53 + 1] * 2),
        (["18446744073709551615", "18446744073709551616", "-1"], pl.UInt64, [2**64 - 1, None, None]),
        (["1 300", "2'000"], pl.Int64, [1300, 2000]),
        (["1.000", "12.000"], pl.Int64, [1, 12]),
        ([300, 3], pl.Int8, [None, 3]),
        ([1.0, 1.5], pl.Int64, [1, None]),
        (["0.1"], pl.Float32, [0.1]),
        ([0.1], pl.Float32, [0.1]),
        (pl.Series([0.1], dtype=pl.Float32), pl.Float64, [0.1]),
        ([7.0, 7.5], pl.String, ["7", "7.5"]),
        (["1.50", "1.505"], pl.Decimal(5, 2), [Decimal("1.5"), None]),
        (
            ["[1, 2]", "(3, 4)", "[5 6]", "[]", "[1.5]", "x"],
            pl.List(pl.Int8),
            [[1, 2], [3, 4], [5, 6], [], None, None],
        ),
        (['["007", "a b"]'], pl.List(pl.String), [["007", "a b"]]),
        (["[[1], [2, 3]]"], pl.List(pl.List(pl.Int64)), [[[1], [2, 3]]]),
        ([[0.1, 2.0], [1.0]], pl.Array(pl.Float32, 2), [[0.1, 2.0], None]),
        (["2024-02-01", "other"], pl.Date, [date(2024, 2, 1), None]),
        (["13/02/2024"], pl.Date, [date(2024, 2, 13)]),
        ([datetime(2024, 2, 1), datetime(2024, 2, 1, 9)], pl.Date, [date(2024, 2, 1), None]),
        (["hit", "fold"], pl.Enum(["hit", "stick"]), ["hit", None]),
    ],
)
def test_values_in_the_type_of_the_log(given, dtype, expected):
    expected = pl.Series(expected, dtype=dtype)
    matched = in_type(pl.Series(given), expected.dtype)
    assert (matched.dtype, matched.to_list()) == (expected.dtype, expected.to_list())


@pytest.mark.parametrize("cell", ["1.300", "1.000", "1,300"])
def test_a_mark_that_may_group_thousands_is_refused(cell):
    with pytest.raises(MclogError, match=f"row 2: '{cell}' is ambiguous"):
        in_type(pl.Series(["12", cell]), pl.Int64())


def assert_reads_back(states, action, path):
    frame = states.with_columns(action=action, prob=1.0, keep_behavior=pl.int_range(pl.len()) == 1)
    recorded = {"learned_from": '{"version": 1, "holdout": 0.3}', "bins": "x=-1,0.5;y=2"}
    write_policy(frame.with_columns(**{name: pl.lit(text) for name, text in recorded.items()}), path)
    policy = load_policy(path)
    assert (policy.recorded, policy.paths) == (recorded, [str(path)])
    assert_frame_equal(policy.typed(states.schema, action.dtype).frame, frame, check_exact=True)


@pytest.mark.parametrize("suffix", FORMATS)
def test_hostile_labels_read_back(tmp_path, suffix):
    labels = [label for label in HOSTILE if suffix != "xlsx" or (label and label == label.strip())]
    assert_reads_back(pl.DataFrame({"state": labels}), pl.Series(labels[::-1]), tmp_path / f"policy.{suffix}")


@pytest.mark.parametrize("label", ["a ", ""])
def test_a_label_that_a_workbook_would_change_is_refused(tmp_path, label):
    with pytest.raises(MclogError, match="Write Parquet"):
        write_policy(pl.DataFrame({"state": [label], "action": [1]}), tmp_path / "policy.xlsx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_type_reads_back(tmp_path, suffix):
    states = pl.DataFrame(
        [
            pl.Series("huge", [2**64 - 1, 2**53 + 1], pl.UInt64),
            pl.Series("negative", [-(2**63), -1]),
            pl.Series("narrow", [0.1, 1e-20], pl.Float32),
            pl.Series("wide", [0.1 + 0.2, float("-inf")]),
            pl.Series("flag", [True, False]),
            pl.Series("day", [date(2024, 1, 2), date(1999, 12, 31)]),
            pl.Series("moment", [datetime(2024, 1, 2, 3, 4, 5, 6), datetime(2024, 1, 2)]),
            pl.Series("zoned", [datetime(2024, 1, 2, 3, tzinfo=UTC)] * 2).dt.convert_time_zone("Asia/Tokyo"),
            pl.Series("clock", [time(9, 30), time(0, 0, 1)]),
            pl.Series("price", [Decimal("1.10"), Decimal("-2")], pl.Decimal(5, 2)),
            pl.Series("kind", ["b", "a"], pl.Enum(["a", "b"])),
            pl.Series("bytes", [b"\x00a", b"\xff"]),
            pl.Series("vector", [[0.1, 2], [3, 4]], pl.Array(pl.Float32, 2)),
            pl.Series("words", [["=a", "b,c"], []]),
        ]
    )
    assert_reads_back(
        states, pl.Series([{"x": 1, "y": "a"}, {"x": 2, "y": "007"}]), tmp_path / f"policy.{suffix}"
    )


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx"])
def test_durations_read_back(suffix, tmp_path):
    waits = pl.Series([0, -1_500, 60_000, 90_061_001, 86_400_000 * 400]).cast(pl.Duration("ms"))
    log = pl.DataFrame({"state": waits, "action": waits.reverse(), "reward": range(5), "propensity": 1.0})
    mclog.improve(log, bandit=True, holdout=0, output=(path := tmp_path / f"policy.{suffix}"))
    assert mclog.estimate(log, bandit=True, target=path, in_sample=True).target.ess == 5


@pytest.mark.parametrize("suffix", FORMATS)
def test_maps_read_back(tmp_path, suffix):
    stock = pl.Series("stock", [{"a": 1, "b": 2}, {}], pl.Map(pl.String, pl.Int64))
    order = pl.Series([{"7": 0.5}, {"8": 1.0, "9": 2.0}], dtype=pl.Map(pl.String, pl.Float64))
    assert_reads_back(stock.to_frame(), order, tmp_path / f"policy.{suffix}")


def test_a_first_release_policy_with_several_spellings_of_a_label_opens():
    origin = f"mclog/1 holdout=0.0 seed=0 log=6e259ce0b293f9b3 ids=9ae844c7af60f01a by_order={'0' * 128}"
    written = {"New\xa0York": [0.1, 0.1, 0.8], "New York": [0.1, 0.8, 0.1], "Rome": [0.8, 0.1, 0.1]}
    rows = [
        (state, action, prob, False, origin)
        for state, probs in written.items()
        for action, prob in zip(["go  on", "go on", "stay"], probs, strict=True)
    ]
    policy = pl.DataFrame(rows, ["state", "action", "prob", "keep_behavior", "learned_from"], orient="row")
    table = load_policy(policy).typed(pl.Schema({"state": pl.String}), pl.String()).frame
    assert table["state", "action"].rows() == [
        (s, a) for s in ("New York", "Rome") for a in ("go on", "stay")
    ]
    assert table["prob"].to_list() == pytest.approx([0.9, 0.1, 0.9, 0.1])
    with pytest.raises(MclogError, match="must come once"):
        load_policy(policy.drop("learned_from")).typed(pl.Schema({"state": pl.String}), pl.String())
