"""Output files: exact, harmless to open, and whole or absent."""

import json
import os
import subprocess
import sys
import zipfile

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from whole_tables import read_table

from mclog.errors import MclogError, UsageError
from mclog.io.output import TABLE_SUFFIXES, check_output, whole_file, write_tables
from mclog.io.stream import table_stream

FRAME = pl.DataFrame({"a": [1], "b": [2]})


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_a_table_reads_back_the_same(tmp_path, suffix):
    frame = pl.DataFrame(
        {
            "=state": ["=1+1", "'=1+1", "'quoted'", "-3", "\x1b[31m[red]é", None],
            "id": [2**63 - 1, -1, 0, 10**15, 5, 6],
            "value": [0.1 + 0.2, 5e-324, -1.7976931348623157e308, float("inf"), 1 / 3, None],
            "flag": [True, False, None, True, True, True],
            "probs": [[0.1 + 0.2, 0.7], [], None, [1.0], [1.0], [1.0]],
        }
    )
    write_tables({tmp_path / f"t{suffix}": frame})
    assert read_table(tmp_path / f"t{suffix}", {"value": "number", "probs": "number"}).equals(frame)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.text("'\"=-+@ ,;|\t\r\n#1a[é", max_size=5)] * 2), min_size=1, max_size=5))
def test_any_text_reads_back_the_same(tmp_path_factory, suffix, rows):
    path = tmp_path_factory.getbasetemp() / f"text{suffix}"
    write_tables({path: pl.DataFrame(rows, ["a", "b"], orient="row")})
    assert read_table(path, {"a": "raw", "b": "raw"}).rows() == rows


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_a_table_written_in_pieces_is_whole_or_absent(tmp_path, suffix):
    frame = pl.DataFrame({"n": [1, 2, 3], "s": pl.Series(["a", "=b", "c"], dtype=pl.Categorical)})
    with table_stream(path := tmp_path / f"t{suffix}") as append:
        for piece in (frame[:0], frame[:2], frame[2:]):
            append(piece)
    with pytest.raises(KeyboardInterrupt), table_stream(path) as append:
        append(frame[:1])
        raise KeyboardInterrupt
    assert (read_table(path).rows(), list(tmp_path.iterdir())) == (frame.rows(), [path])


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_ids_of_over_64_bits_are_written_in_pieces(tmp_path, suffix):
    with table_stream(path := tmp_path / f"t{suffix}") as append:
        append(pl.DataFrame({"id": pl.Series([2**64 - 1, -2], dtype=pl.Int128), "n": 1}))
    assert read_table(path, {"id": "id"})["id"].to_list() == ["18446744073709551615", "-2"]


def test_formulas_stay_text_and_nested_values_are_json(tmp_path):
    frame = pl.DataFrame({"s": ["=1+1", "-3"], "n": [-3, 1], "v": [{"x": [1]}, None]})
    write_tables({tmp_path / "t.csv": frame, tmp_path / "t.xlsx": frame})
    assert (tmp_path / "t.csv").read_text() == 's,n,v\n\'=1+1,-3,"{""x"": [1]}"\n-3,1,\n'
    with zipfile.ZipFile(tmp_path / "t.xlsx") as book:
        assert b"<f>" not in book.read("xl/worksheets/sheet1.xml")
        assert b"<t>=1+1</t>" in book.read("xl/sharedStrings.xml")


def test_nested_values_that_json_lacks_become_text(tmp_path):
    maps = pl.Series([{7: b"\1"}], dtype=pl.Map(pl.Int64, pl.Binary))
    write_tables({tmp_path / "t.jsonl": pl.DataFrame({"b": [[b"\xff"]], "m": maps, "f": [{"x": -1e999}]})})
    assert json.loads((tmp_path / "t.jsonl").read_text()) == {
        "b": ["ff"],
        "m": {"7": "01"},
        "f": {"x": "-inf"},
    }


def test_paths_that_are_refused(tmp_path):
    log = tmp_path / "log.csv"
    log.touch()
    os.link(log, tmp_path / "hard.csv")
    os.symlink(log, tmp_path / "soft.csv")
    for name in ("log.csv", "hard.csv", "soft.csv"):
        with pytest.raises(MclogError, match="is an input"):
            check_output(tmp_path / name, [str(log)])
    with pytest.raises(MclogError, match="folder does not exist"):
        check_output(tmp_path / "no" / "t.csv", [])
    with pytest.raises(UsageError, match=r"\.parquet"):
        check_output(tmp_path / "t.doc", [])
    with pytest.raises(UsageError, match="same file"):
        write_tables({log: FRAME, tmp_path / "soft.csv": FRAME})


def test_permissions_are_normal_or_kept(tmp_path):
    normal, private, new = (tmp_path / name for name in ("normal.csv", "private.csv", "new.csv"))
    normal.touch()
    private.touch(0o600)
    write_tables({new: FRAME, private: FRAME})
    assert new.stat().st_mode == normal.stat().st_mode
    assert private.stat().st_mode & 0o777 == 0o600


def test_an_interrupt_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt), whole_file(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_full_disk_leaves_all_earlier_files(tmp_path):
    script = """if True:
        import resource, polars as pl
        from mclog.errors import MclogError
        from mclog.io.output import TABLE_SUFFIXES, write_tables
        rows = pl.select(x=pl.int_range(2000).sqrt())
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for suffix in TABLE_SUFFIXES:
            try:
                write_tables({"small.csv": rows.head(1), "large" + suffix: rows})
            except MclogError as error:
                print(str(error).split(":")[0])
    """
    (tmp_path / "small.csv").write_text("earlier")
    printed = subprocess.check_output([sys.executable, "-Bc", script], cwd=tmp_path, text=True)
    assert printed.splitlines() == [f"cannot write large{suffix}" for suffix in TABLE_SUFFIXES]
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
