"""What each kind of column makes of its cells."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest
from whole_tables import read_table

from mclog.errors import MclogError
from mclog.io.values import NOWHERE, as_flags, as_numbers, label_type, read_labels


def cells(*values):
    return pl.Series("x", values)


def times(*values):
    return read_table(cells(*values).to_frame(), {"x": "time"})["x"].to_list()


@pytest.mark.parametrize(
    ("given", "numbers"),
    [
        (["1e-3", " 2 ", "−1", "inf", "", "NA", None], [0.001, 2, -1, float("inf"), None, None, None]),
        (["0,5", "1.234,5", "1.234", "1,234", "1\u00a0234,5"], [0.5, 1234.5, 1234, 1.234, 1234.5]),
        (["1,234.5", "1,234", "1.234", "1'000"], [1234.5, 1234, 1.234, 1000]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["0,5", "0.5"], [0.5, 0.5]),
        (["7%", "12,5 %"], [0.07, 0.125]),
        (["(2.5)", "3-", "$4", "-€5", "TRUE"], [-2.5, -3, 4, -5, 1]),
        (["[0.4,0.6]", "[0.4 0.6 ]", "(1, 2)", None, "[]"], [[0.4, 0.6], [0.4, 0.6], [1, 2], None, []]),
        ([Decimal("0.1")], [0.1]),
        ([True, None], [1, None]),
        ([[1, 2]], [[1, 2]]),
    ],
)
def test_numbers(given, numbers):
    read = as_numbers(cells(*given))
    assert read.dtype in (pl.Float64, pl.List(pl.Float64))
    assert (read.name, read.to_list()) == ("x", numbers)


@pytest.mark.parametrize(
    ("read", "given", "message"),
    [
        (as_numbers, ["1", "about 2"], "column x, row 2: 'about 2' is not a number"),
        (as_numbers, ["1,2,3"], "not a number"),
        (as_numbers, ["1 2"], "not a number"),
        (as_numbers, ["1", "1,234"], "row 2: '1,234' is ambiguous"),
        (as_numbers, ["0,5", "0.5", "1.234"], "row 3: '1.234' is ambiguous"),
        (as_numbers, ["[1, 2]", "[1 ... 2]"], "row 2: .* is not a list"),
        (as_numbers, ["[1, 2]", "3"], "row 2: .* is not a list"),
        (as_numbers, [datetime(2024, 1, 1)], "not a number"),
        (as_flags, ["yes", "maybe"], "row 2: 'maybe' is neither"),
        (as_flags, [0, 2], "row 2: '2' is neither"),
    ],
)
def test_a_bad_cell_is_named(read, given, message):
    with pytest.raises(MclogError, match=message):
        read(cells(*given))


def test_flags():
    words = cells("TRUE", "f", " Yes", "no", "1.0", "0", "", None)
    assert as_flags(words).to_list() == [True, False, True, False, True, False, None, None]
    assert as_flags(cells(1.0, 0.0, None)).to_list() == [True, False, None]


@pytest.mark.parametrize(
    ("given", "dtype", "labels"),
    [
        (["1", "1.0", "-3", "NA", None], pl.Int64, [1, 1, -3, None, None]),
        (["9007199254740993.0"], pl.Int64, [9007199254740993]),
        (["TRUE", "false"], pl.Boolean, [True, False]),
        (["1", "1.0", "0.50", "1e-3"], pl.Float64, [1, 1, 0.5, 0.001]),
        (["007", "7"], pl.String, None),
        (["+7", "7"], pl.String, None),
        (["1.1", "1.10"], pl.String, None),
        (["1e3", "1000"], pl.String, None),
        (["18446744073709551616", "1"], pl.String, None),
        (["EU", "NA"], pl.String, None),
        (["NA"], pl.String, None),
        (["1", "true"], pl.String, None),
    ],
)
def test_labels(given, dtype, labels):
    text = cells(*given)
    read = read_labels(text, NOWHERE, label_type(lambda: [text]))
    assert (read.dtype, read.to_list()) == (dtype, labels or given)


@pytest.mark.parametrize(
    "text",
    [
        "2024-01-31T14:05:00",
        "2024-01-31 14:05",
        "2024/1/31 2:05 PM",
        "20240131T140500",
        "31/01/2024 14:05:00,000",
        "1/31/24 2:05:00 p.m.",
        "31.01.2024, 14:05",
        "31-Jan-24 14:05",
        "January 31st, 2024 at 2:05pm",
        "Wed Jan 31 14:05:00 2024",
    ],
)
def test_spellings_of_one_time(text):
    assert times(text, None) == [datetime(2024, 1, 31, 14, 5), None]


def test_zones_may_differ_from_row_to_row():
    spellings = [
        "2024-01-31T14:05:00Z",
        "2024-01-31 19:35:00+05:30",
        "2024-01-31 09:05:00 -0500",
        "2024-01-31 15:05:00+01",
        "Wed, 31 Jan 2024 14:05:00 GMT",
        "Wed Jan 31 06:05:00 PST 2024",
        "31/Jan/2024:14:05:00 +0000",
    ]
    assert set(times(*spellings)) == {datetime(2024, 1, 31, 14, 5, tzinfo=UTC)}


def test_one_row_settles_the_order_of_day_and_month():
    assert times("01/02/2024", "13/02/2024")[0] == datetime(2024, 2, 1)
    assert times("01/02/2024", "02/13/2024")[0] == datetime(2024, 1, 2)


def test_times_of_day_and_counters():
    assert times("12:30 AM", "9:00:01.5", "12:30 pm") == [
        timedelta(seconds=s) for s in (1800, 32401.5, 45000)
    ]
    assert times("1700000000000000001", "002", "3.0") == [1700000000000000001, 2, 3]
    assert times("1", "0,5") == [1.0, 0.5]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["01/01/2024", "01/02/2024"], "row 2: '01/02/2024' is ambiguous"),
        (["24-01-31"], "ambiguous"),
        (["13/01/2024", "01/13/2024"], "row 2: .* another order"),
        (["2024-01-31 10:00", "2024-01-31 10:00Z"], "row 2: .* has a time zone"),
        (["2024-01-31 10:00", "10:01"], "row 2: .* lacks a date"),
        (["2024-02-30"], "not a time"),
        (["2024-01-31", "soon"], "row 2: 'soon' is not a time"),
        (["2024-01-31 10:61"], "impossible"),
        (["2024-01-31 10:00 XYZ"], "unknown zone"),
        (["1", "x"], "row 2: 'x' is not a number"),
    ],
)
def test_doubtful_times_are_refused(given, message):
    with pytest.raises(MclogError, match=message):
        times(*given)


@pytest.mark.parametrize(
    "text",
    [
        "2024-01-31T19:35:00+05:30",
        "2024-01-31 19:35+0530",
        "31/01/2024 7:35 PM +05:30",
        "20240131T193500+05:30",
        "2024-01-31 19:35:00 +0530 IST",
        "2024-01-31T19:35:00+05:30[Asia/Kolkata]",
        "Wed Jan 31 2024 19:35:00 GMT+0530 (India Standard Time)",
        "2024年1月31日 19:35 UTC+05:30",
    ],
)
def test_a_zone_with_minutes(tmp_path, text):
    cells(text).to_frame().with_columns(y=1).write_csv(tmp_path / "t.csv")
    read = read_table(tmp_path / "t.csv", {"x": "time"})["x"].to_list()
    assert read == times(text) == [datetime(2024, 1, 31, 14, 5, tzinfo=UTC)]


@pytest.mark.parametrize("text", ["9999-01-31 10:00:00", "Jan 2024", "Monday"])
def test_a_time_that_is_partial_or_out_of_reach_is_refused(tmp_path, text):
    cells(text).to_frame().with_columns(y=1).write_csv(tmp_path / "t.csv")
    with pytest.raises(MclogError, match="not a time"):
        read_table(tmp_path / "t.csv", {"x": "time"})
