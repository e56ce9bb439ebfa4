"""Finding files, and reading several files or a frame as one table."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem
from whole_tables import read_table

import mclog
from mclog.errors import MclogError, UsageError
from mclog.io import frames
from mclog.io.files import without_query
from mclog.io.output import write_tables
from mclog.io.parts import FRAME_ROWS
from mclog.io.source import open_source
from mclog.io.spill import Spill


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(path, **columns):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    if columns:
        write_tables({path: pl.DataFrame(columns)})
    else:
        open(path, "w").close()


def gathered(selection):
    read = [frame for part in selection.parts for frame in part.frames()]
    assert all(frame.schema == selection.schema for frame in read)
    return pl.concat(read)


def test_a_spark_folder():
    put("logs/day=10/part-0.parquet", a=pl.Series([3], dtype=pl.Int8), s=["z"])
    put("logs/day=2/part-10.parquet", S=pl.Series(["y"], dtype=pl.Categorical), a=[2**40])
    put("logs/day=2/part-2.parquet", a=[1], s=["x"])
    put("logs/day=2/part-3.parquet", other=[])
    put("logs/day=__HIVE_DEFAULT_PARTITION__/part-0.parquet", a=[4], s=[None])
    for side in ("_SUCCESS", "_metadata", "day=2/.part-2.parquet.crc", "_temporary/0/p.parquet", "README.md"):
        put(f"logs/{side}")
    with open_source("logs/") as source:
        selection = source.select({"a": "id", "s": "label", "day": "label"})
        assert source.name == "logs/ (5 files)"
        assert selection.files[:2] == [("logs/day=2/part-2.parquet", 1), ("logs/day=2/part-3.parquet", 0)]
        assert gathered(selection).rows() == [(1, "x", 2), (2**40, "y", 2), (3, "z", 10), (4, None, None)]
        assert gathered(source.select({"day": "number"}))["day"].to_list() == [2, 2, 10, None]


def test_globs_urls_and_names_that_look_like_globs(tmp_path):
    for n, path in enumerate(["a[1].csv", "a1.csv", "d/k=x%20y/b.csv", "d/k=z/deep/c.csv"]):
        put(path, n=[n])
    assert read_table("a[1].csv").rows() == [(0,)]
    assert read_table("a?.csv").rows() == [(1,)]
    assert read_table("d/*/*.csv").rows() == [(2, "x y")]
    assert (
        read_table("d/**/*.csv").rows() == read_table(["d/k=x%20y", "d/k=z"]).rows() == [(2, "x y"), (3, "z")]
    )
    assert read_table(f"file://{tmp_path}/d/*/*.csv").rows() == [(2, "x y")]
    assert read_table("d/k=x%20y/b.csv").columns == ["n"]


def test_messages_leave_out_the_keys_in_a_url():
    assert without_query("s3://id:key@bucket/a?.csv?region=x") == "s3://bucket/a?.csv"


@pytest.mark.parametrize(
    ("extra", "source", "message"),
    [
        (None, "nothing.csv", "no such file"),
        (None, "logs/*.csv", "no file matches"),
        (None, ["logs", "logs/a.parquet"], "given twice"),
        (None, "https://example.invalid/a.csv", "only s3://"),
        ("logs/b.parquet", "logs", r"b\.parquet is empty"),
        ("other/_SUCCESS", "other", "no data files"),
        ("logs/_delta_log/0.json", "logs", "Delta"),
        ("logs/_delta_log/0.json", "logs/*.parquet", "Delta"),
        ("logs/_delta_log/0.json", "logs/data/k=1", "Delta"),
        ("logs/metadata/v1.metadata.json", "logs", "Iceberg"),
        ("logs/metadata/v1.metadata.json", "logs/data", "Iceberg"),
        ("logs/_delta_log/0.json", ["logs/a.parquet", "logs/data/k=1/a.parquet"], "Delta"),
        ("logs/metadata/00001-ab.metadata.json", ["logs/data/k=1/a.parquet"], "Iceberg"),
        ("logs/.hoodie/hoodie.properties", ["logs/data/k=1/a.parquet"], "Hudi"),
        ("logs/_tmp.0/b.parquet", ["logs/a.parquet", "logs/_tmp.0/b.parquet"], "unfinished files"),
        ("_tmp_b.parquet", ["logs/a.parquet", "_tmp_b.parquet"], "unfinished files"),
        ("logs/_committed_1", "logs", "not among the files that Spark has committed"),
    ],
)
def test_what_cannot_be_read_whole_is_refused(extra, source, message):
    put("logs/a.parquet", n=[1])
    put("logs/data/k=1/a.parquet", n=[2])
    if extra:
        put(extra)
    with pytest.raises(MclogError, match=message):
        read_table(source)


@pytest.mark.parametrize("scratch", ["_tmp", "_tmp_9f", "_tmp.-ext-10000", "_temp", "_impala_insert_staging"])
def test_a_job_s_unfinished_files_are_left_out(scratch):
    put("logs/_temperature/a.parquet", n=[1])
    put(f"logs/{scratch}/a.parquet", n=[2])
    for source in ("logs", "logs/*/*.parquet", list(Path("logs").iterdir())):
        assert read_table(source).rows() == [(1,)]
    assert read_table(f"logs/{scratch}").rows() == [(2,)]


LIVE, DEAD = "part-0-tid-2-a.parquet", "part-0-tid-1-b.parquet"


@pytest.mark.parametrize(
    "records",
    [
        {"_spark_metadata/0": "v1\n" + json.dumps({"path": f"s3a://elsewhere/k=1/{LIVE}", "action": "add"})},
        {"k=1/_committed_2": json.dumps({"added": [LIVE], "removed": [DEAD]})},
        {"k=1/_started_1": ""},
    ],
)
def test_spark_s_files_are_read_only_if_all_are_committed(records):
    put(f"logs/k=1/{LIVE}", n=[1])
    for name, text in records.items():
        put(f"logs/{name}")
        Path("logs", name).write_text(text)
    assert read_table("logs")["n"].to_list() == [1]
    put(f"logs/k=1/{DEAD}", n=[2])
    for source in ("logs", list(Path("logs").rglob("*.parquet"))):
        with pytest.raises(MclogError, match=f"{DEAD} is not among the files that Spark has committed"):
            read_table(source)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl", "arrow"])
@pytest.mark.parametrize("change", ["rewritten", "removed", "cut"])
def test_a_file_that_changes_during_the_run(suffix, change):
    put(f"a.{suffix}", n=[1])
    put(path := f"b.{suffix}", n=[2])
    os.utime(path, (0, 0))
    with (
        open_source(".") as source,
        pytest.raises(MclogError, match=f"{path} was changed, replaced or removed"),
    ):
        {"rewritten": lambda: put(path, n=[3]), "removed": Path(path).unlink, "cut": lambda: put(path)}[
            change
        ]()
        gathered(source.select({"n": "number"}))


def test_a_part_notices_a_change_between_passes_and_on_a_worker():
    put("a.parquet", n=[1])
    os.utime("a.parquet", (0, 0))
    (part,) = open_source("a.parquet").select({"n": "number"}).parts
    assert next(part.frames()).rows() == [(1,)]
    put("a.parquet", n=[2])
    for copy in (part, pickle.loads(pickle.dumps(part))):
        with pytest.raises(MclogError, match="was changed"):
            next(copy.frames())


def test_small_files_are_read_together_and_blamed_apart():
    for n in range(6):
        put(
            f"logs/day={n // 3}/{n}.parquet",
            s=[f"s{n}"] * n,
            r=["1"] * (n - 1) + ["x" if n == 4 else "1"][:n],
        )
    with open_source("logs") as source:
        selection = source.select({"s": "label"})
        assert [part.rows for part in selection.parts] == [15]
        assert [rows for _, rows in selection.files] == list(range(6))
        assert gathered(selection)["s"].to_list() == [f"s{n}" for n in range(6) for _ in range(n)]
        assert gathered(source.select({"day": "label"}))["day"].to_list() == [0] * 3 + [1] * 12
        with pytest.raises(MclogError, match=r"4\.parquet: column r, row 4: 'x'"):
            gathered(source.select({"r": "number"}))


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_text_in_delta_encodings(encoding):
    table = pa.table({"v": [{"s": 1}] * 3, "s": ["a", "b", "a"], "t": ["c", None, "d"]})
    pq.write_table(table, "t.parquet", 2, use_dictionary=["t"], column_encoding={"s": encoding})
    assert read_table("t.parquet")["s", "t"].rows() == [("a", "c"), ("b", None), ("a", "d")]


@pytest.mark.parametrize("form", ["parquet", "arrow", "table", "pandas", "stream"])
def test_types_that_polars_lacks_at_any_depth(form):
    times = pa.array([0], pa.timestamp("us", "+05:30"))
    wide = pa.array([Decimal("1.5")], pa.decimal256(50, 1))
    nested = {"s": pa.StructArray.from_arrays([wide], ["d"]), "l": pa.ListArray.from_arrays([0, 1], times)}
    table = pa.table({"t": times, **nested, "m": pa.MapArray.from_arrays([0, 1], ["k"], wide)})
    pq.write_table(table, "t.parquet")
    with pa.ipc.new_file("t.arrow", table.schema) as file:
        file.write(table)
    frames = {
        "table": table,
        "pandas": table.to_pandas(types_mapper=pd.ArrowDtype),
        "stream": table.to_reader(),
    }
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    assert read_table(frames.get(form, f"t.{form}")).row(0) == (epoch, {"d": "1.5"}, [epoch], {"k": "1.5"})


def test_a_stream_s_unreadable_column_matters_only_if_it_is_used():
    table = pa.table({"reward": [2], "wait": pa.array([(0, 1, 0)], pa.month_day_nano_interval())})
    assert mclog.estimate(table.to_reader(), bandit=True).behavior.value == 2
    with pytest.raises(MclogError, match="column wait is of type month_day_nano_interval"):
        mclog.estimate(table.to_reader(), bandit=True, state="wait")


def test_convert_keeps_unused_columns_of_unusual_types():
    wide = pa.StructArray.from_arrays([pa.array([Decimal("1.5")], pa.decimal256(50, 1))], ["d"])
    forever = pa.array([2**31 - 1], pa.date32())
    mclog.convert(pa.table({"reward": [1], "wide": wide, "until": forever}), "out.parquet", bandit=True)
    written = pq.read_table("out.parquet")
    assert (written["wide"].to_pylist(), written["until"].chunk(0)) == ([{"d": "1.5"}], forever)


@pytest.mark.parametrize(
    "states",
    [
        pa.array([0, 2**31 - 1], pa.date32()),
        pa.array([0, 1 - 2**63], pa.timestamp("us")),
        pa.array([[{"day": 0}], [{"day": 2**31 - 1}]], pa.list_(pa.struct({"day": pa.date32()}))),
    ],
)
def test_an_infinite_date_is_no_state(states):
    log = pa.table({"state": states, "reward": [1, 2]})
    with pytest.raises(MclogError, match="column state has a date outside the years 1 to 9999"):
        mclog.estimate(log, bandit=True)
    assert len(mclog.estimate(log[:1], bandit=True).states) == 1


def test_maps_are_actions_whatever_the_order_of_their_keys():
    actions = [{"a": 1}, {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    Path("log.jsonl").write_text("\n".join(json.dumps({"action": a, "reward": 1}) for a in actions))
    typed = pl.DataFrame({"action": pl.Series(actions, dtype=pl.Map(pl.String, pl.Int64)), "reward": 1})
    for log in ("log.jsonl", typed):
        result = mclog.estimate(log, bandit=True, state="reward")
        assert (result.episodes, len(result.actions)) == (3, 2)


def test_a_pyarrow_dataset_keeps_its_filter_and_its_files():
    put("logs/day=1/a.parquet", reward=[1, 2])
    put("logs/day=2/a.parquet", reward=[6])
    dataset = ds.dataset("logs", partitioning="hive")
    assert read_table(dataset).rows() == [(1, 1), (2, 1), (6, 2)]
    for second in (dataset.filter(ds.field("day") == 2), dataset.scanner(filter=ds.field("day") == 2)):
        assert read_table(second).rows() == [(6, 2)]
    for source in (dataset, dataset.scanner()):
        with pytest.raises(MclogError, match="is an input"):
            mclog.convert(source, "logs/day=1/a.parquet", bandit=True)


def test_a_pyarrow_dataset_over_a_lake_is_refused_as_its_folder_is():
    put("lake/a.parquet", reward=[1])
    put("lake/deleted.parquet", reward=[2])
    put("lake/_delta_log/0.json")
    dataset = ds.dataset("lake")
    for source in (dataset, dataset.filter(ds.field("reward") > 0), ds.dataset([dataset]), dataset.scanner()):
        with pytest.raises(MclogError, match=r"lake/\w+\.parquet belongs to a table in Delta format"):
            read_table(source)
    # As Delta's own reader makes it.
    inside = SubTreeFileSystem(os.path.abspath("lake"), LocalFileSystem())
    assert read_table(ds.dataset(["a.parquet"], filesystem=inside)).rows() == [(1,)]


def test_a_duckdb_file_is_told_how_to_pass_a_query():
    Path("shop.duckdb").write_bytes(b"checksumDUCK" + bytes(100))
    with pytest.raises(MclogError, match=r"duckdb\.connect\('shop\.duckdb'\)\.sql"):
        read_table("shop.duckdb")


def test_declared_categories():
    frame = pl.DataFrame({"s": pl.Series(["a"], dtype=pl.Enum(["b", "a"])), "t": ["x"]})
    frame.write_parquet("t.parquet")
    assert open_source(frame).categories == {"s": pl.Enum(["b", "a"])}
    assert open_source(pd.DataFrame({"s": pd.Categorical(["a"], ["b", "a"])})).categories == {
        "s": frame["s"].dtype
    }
    assert open_source("t.parquet").categories == {"s": pl.Categorical()}


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_link_is_the_same_file(link):
    put("a.csv", n=[1])
    link("a.csv", "b.csv")
    with pytest.raises(MclogError, match=r"b\.csv: the same file is given twice \(also as a\.csv\)"):
        read_table("*.csv")


def test_formats_mix_only_when_named():
    put("logs/a.parquet", n=[1], s=["007"])
    put("logs/b.csv", n=[2.5], s=[7])
    put("logs/c.arrow", n=[3], s=["x"])
    with pytest.raises(MclogError, match="several formats"):
        read_table("logs")
    named = ["logs/a.parquet", "logs/b.csv", "logs/c.arrow"]
    assert read_table(named).rows() == [(1, "007"), (2.5, "7"), (3, "x")]


@pytest.mark.parametrize(
    ("kind", "first", "second", "expected"),
    [
        ("label", pl.Series([0.1], dtype=pl.Float32), [0.1], [0.1, 0.1]),
        ("label", [{"x": 1, "y": "a"}, None], [{"y": "b", "x": 2.5}], None),
        ("label", pl.Series([[1]], dtype=pl.Array(pl.Int8, 1)), [[300]], [[1], [300]]),
        ("id", [2**53 + 1], [2.0], [2**53 + 1, 2]),
        ("id", pl.Series([2**64 - 1], dtype=pl.UInt64), [-1], [2**64 - 1, -1]),
        ("number", ["0,5"], [True], [0.5, 1]),
        ("flag", ["no"], [1], [False, True]),
        ("label", [1], ["1"], "b.parquet: column x is of type .*, but of type Int64 in a.parquet"),
        ("label", [2**53 + 1], [0.5], "a.parquet: column x, row 1: '9007199254740993' would change"),
        ("id", [1], [1.5], "would change"),
    ],
)
def test_one_type_over_files(kind, first, second, expected):
    put("a.parquet", x=first)
    put("b.parquet", x=second)
    if isinstance(expected, str):
        with pytest.raises(MclogError, match=expected):
            read_table("*.parquet", {"x": kind})
    else:
        assert read_table("*.parquet", {"x": kind})["x"].to_list() == (expected or first + second)


def test_a_column_that_one_file_lacks():
    put("a.parquet", x=[1])
    put("b.parquet", x=[1], done=[True])
    with pytest.raises(MclogError, match=r"a\.parquet has no column done\. Its columns are: x"):
        read_table("*.parquet")


def test_unusual_stored_types():
    columns = {
        "half": pa.array(np.array([0.5], np.float16)),
        "wide": pa.array([Decimal("0.1")], pa.decimal256(50, 2)),
        "coded": pa.array([7]).dictionary_encode(),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2))),
        "a.b": pa.array([1], pa.bool8()),
        "a": pa.array([{"b": 5}]),
        "^x$": pa.array(["t"]),
    }
    pq.write_table(pa.table(columns), "t.parquet")
    table = read_table("t.parquet", {"wide": "number", "tensor": "number", "a.b": "flag"})
    assert table.row(0) == (0.5, 0.1, 7, [1, 1], True, {"b": 5}, "t")
    assert table.schema["half"] == pl.Float32


@pytest.mark.parametrize("group", [1_000, 600_000])
def test_row_groups_of_any_size_give_bounded_frames_and_small_pickles(group):
    rows = pl.select(n=pl.int_range(600_000)).with_columns(s=(pl.col("n") % 3).cast(pl.String))
    pq.write_table(rows.to_arrow(), "t.parquet", row_group_size=group)
    with open_source("t.parquet") as source:
        parts = source.select({"n": "id", "s": "label"}).parts
    assert len(pickle.dumps(parts[0])) < 3_000
    read = [frame for part in parts for frame in pickle.loads(pickle.dumps(part)).frames()]
    assert len(read) == 3
    assert max(map(len, read)) <= FRAME_ROWS
    assert pl.concat(read).cast({"s": pl.String}).equals(rows)


def test_parquet_needs_no_further_library_and_holds_no_file_open():
    for n in range(60):
        pl.DataFrame({"a": [n], "s": ["x"], "r": [1]}).write_parquet(f"{n}.parquet")
    script = """if True:
        import resource, sys
        from mclog.io.source import open_source
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        parts = open_source(".").select({"a": "id", "s": "label", "r": "number"}).parts
        print(sum(frame["a"].sum() for part in parts for frame in part.frames()))
        print({"pandas", "pyarrow.dataset", "pyarrow.compute", "charset_normalizer"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1770", "set()"]


@pytest.mark.parametrize(
    "form",
    [
        lambda frame: frame,
        lambda frame: frame.lazy(),
        lambda frame: frame.to_pandas(),
        lambda frame: frame.to_pandas().set_index(["id", "s"]),
        lambda frame: frame.to_arrow(),
        lambda frame: frame.to_arrow().to_reader(2),
    ],
)
def test_frames_of_every_library(form, monkeypatch):
    monkeypatch.setattr(frames, "PART_ROWS", 2)
    states = pl.Series(["b", None, "a"], dtype=pl.Enum(["b", "a"]))
    frame = pl.DataFrame({"id": [3, 1, 2], "s": states, "r": [1, 0, 2]})
    with open_source(form(frame)) as source:
        assert (source.name, source.paths, source.columns) == ("the frame", [], ["id", "s", "r"])
        assert gathered(source.select({"r": "number", "s": "label"})).rows() == [
            (1, "b"),
            (0, None),
            (2, "a"),
        ]
        parts = pickle.loads(pickle.dumps(source.select({"id": "id"}).parts))
    assert [n for part in parts for rows in part.frames() for n in rows["id"]] == [3, 1, 2]


def test_pandas_objects_are_typed_over_all_slices(monkeypatch):
    monkeypatch.setattr(frames, "PART_ROWS", 2)
    columns = {"s": [np.nan, None, "a"], "mixed": [1, 2, "x"], "v": [(1, 2), None, (3, 4.5)], 0: [1, None, 2]}
    table = read_table(pd.DataFrame(columns, dtype=object))
    assert table.rows() == [(None, "1", [1, 2], 1), (None, "2", None, None), ("a", "x", [3, 4.5], 2)]


def test_a_frame_is_not_copied():
    rewards = np.arange(600_000.0)
    for frame in (pl.DataFrame({"r": rewards}), pd.DataFrame({"r": rewards}, copy=False)):
        last = open_source(frame).select({"r": "number"}).parts[-1]
        assert np.shares_memory(next(last.frames())["r"].to_numpy(), rewards)
        assert len(pickle.dumps(last)) < rewards.nbytes / 4


def test_what_is_no_table_is_a_usage_error():
    with pytest.raises(UsageError, match="got int"):
        open_source(3)


def test_spill_files_go_even_after_an_interrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    frame = pl.DataFrame({"a": [1, 2], "*": pl.Series(["x", "y"], dtype=pl.Categorical)})
    with pytest.raises(KeyboardInterrupt), Spill(budget=0) as spill:
        part = spill.put(frame)
        assert len(list(tmp_path.rglob("frames-*"))) == 1
        assert next(part.frames(["*"])).rows() == [("x",), ("y",)]
        shipped = pickle.dumps(part)
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []
    assert next(pickle.loads(shipped).frames()).equals(frame)


@pytest.mark.parametrize("columns", [None, ["^a.*$"], ["nothing", "*"]])
def test_spilled_text_comes_back_as_it_was(columns):
    cells = {"*": ["007", "", None], "^a.*$": [" é\n", "\0", "x" * 100_000], "nothing": [None] * 3}
    with Spill(budget=0) as spill:
        part = spill.put(pl.DataFrame(cells, schema=dict.fromkeys(cells, pl.String)))
        (frame,) = part.frames(columns)
    assert [(column.name, column.dtype, column.to_list()) for column in frame] == [
        (name, pl.String, cells[name]) for name in columns or cells
    ]
