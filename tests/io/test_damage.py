"""Damaged and oversized input gives the right table or an MclogError, and nothing else."""

import gzip
import io
import os
import random
import subprocess
import sys

import polars as pl
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from whole_tables import read_table

from mclog.errors import MclogError
from mclog.io.output import write_tables

KINDS = {"id": "id", "s": "label", "r": "number", "done": "flag", "at": "time", "p": "number"}
LOG = pl.DataFrame(
    {
        "id": range(12),
        "s": ["low, é", 'a "b"', "c"] * 4,
        "r": [0.5, -1.0, 1e9] * 4,
        "done": [False, True] * 6,
        "at": [f"2024-01-{day}T10:00:00Z" for day in range(10, 22)],
        "p": [[0.25, 0.75]] * 12,
    }
)
FORMS = ["parquet", "checked.parquet", "arrow", "arrows", "csv", "csv.gz", "jsonl", "xlsx"]
CHECKSUMMED = ("csv.gz", "xlsx")


def content(folder, form):
    if form == "csv.gz":
        return gzip.compress(content(folder, "csv"), mtime=0)
    if form == "arrows":
        return LOG.write_ipc_stream(None).getvalue()
    if form == "checked.parquet":
        pq.write_table(LOG.to_arrow(), written := io.BytesIO(), write_page_checksum=True, row_group_size=5)
        return written.getvalue()
    write_tables({folder / f"clean.{form}": LOG})
    return (folder / f"clean.{form}").read_bytes()


def read_or_none(path, data):
    path.write_bytes(data)
    try:
        return read_table(path, KINDS)
    except MclogError as error:
        assert path.name in str(error)
        return None


@pytest.mark.parametrize("form", FORMS)
def test_a_cut_file(tmp_path, form):
    whole, path = content(tmp_path, form), tmp_path / f"t.{form}"
    right = read_or_none(path, whole)
    assert right.drop("at").equals(LOG.drop("at"))
    for length in random.Random(0).sample(range(len(whole)), 25):
        table = read_or_none(path, whole[:length])
        # Plain text that stops at the end of a row, or just before its last cell, is a shorter table.
        if table is not None:
            assert form in ("csv", "jsonl")
            assert table.drop("p").equals(right.drop("p").head(len(table)))


@pytest.mark.parametrize("form", FORMS)
def test_changed_bytes(tmp_path, form):
    whole, path = content(tmp_path, form), tmp_path / f"t.{form}"
    right = read_or_none(path, whole)
    draw = random.Random(1)
    for _ in range(int(os.environ.get("MCLOG_DAMAGE_TRIALS", 40))):
        data = bytearray(whole)
        for _ in range(draw.choice([1, 1, 3])):
            data[draw.randrange(len(data))] = draw.choice([draw.randrange(256), *b'",\n\x00\xff'])
        table = read_or_none(path, data)
        # Without a checksum, a changed digit is just another value; but no row may be lost.
        if table is not None:
            assert table.equals(right) if form in CHECKSUMMED else len(table) == len(right)
            assert table.select(pl.col("r", "done", "p")).schema == right.select("r", "done", "p").schema


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_limits_are_refused_within_a_cap_on_memory(tmp_path):
    megabytes = gzip.compress(b"x" * 10_000_000) * 300
    (tmp_path / "line.csv.gz").write_bytes(gzip.compress(b"a,b\n") + megabytes)
    (tmp_path / "line.jsonl.gz").write_bytes(megabytes)
    rows = gzip.compress((b"x" * 999 + b"\n") * 10_000) * 300
    (tmp_path / "quote.csv.gz").write_bytes(gzip.compress(b'a\n"') + rows)
    (tmp_path / "deep.jsonl").write_text('{"a": ' + "[" * 1_000_000 + "]" * 1_000_000 + "}")
    (tmp_path / "wide.csv").write_text(("a," * 3_000_000 + "\n") * 2)
    nested = 1
    for _ in range(33):
        nested = [nested]
    pl.DataFrame({"a": [nested]}).write_parquet(tmp_path / "deep.parquet")
    with xlsxwriter.Workbook(tmp_path / "sparse.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "a")
        sheet.write(1_000_000, 16_000, 1)
    expected = {
        "line.csv.gz": "longer than the limit of 64,000,000 bytes",
        "line.jsonl.gz": "longer than the limit of 64,000,000 bytes",
        "quote.csv.gz": "row 1 has a quote that does not close",
        "deep.jsonl": "limit of 32 levels",
        "deep.parquet": "limit of 32 levels",
        "wide.csv": "more columns than the limit of 100,000",
        "sparse.xlsx": "limit for a workbook is 10,000,000",
    }
    script = """if True:
        import resource, sys
        from mclog.errors import MclogError
        from mclog.io.source import open_source
        resource.setrlimit(resource.RLIMIT_DATA, (2_000_000_000, 2_000_000_000))
        for name in sys.argv[1:]:
            try:
                with open_source(name) as source:
                    parts = source.select(dict.fromkeys(source.columns, "label")).parts
                    [list(part.frames()) for part in parts]
            except MclogError as error:
                print(error)
    """
    threads = {"POLARS_MAX_THREADS": "2", "OMP_NUM_THREADS": "2"}
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *expected], cwd=tmp_path, text=True, env=os.environ | threads
    )
    for (name, cause), message in zip(expected.items(), printed.splitlines(), strict=True):
        assert name in message
        assert cause in message
