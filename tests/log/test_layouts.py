"""Every way of keeping a log gives the textbook's answer."""

import datetime as dt
from decimal import Decimal

import polars as pl
import pyarrow.parquet as pq
import pytest
from log.forms import (
    FORMS,
    LAST,
    LOG,
    POLICY,
    SHUFFLED,
    WORKED,
    assert_right,
    assert_worked,
    episode,
    saved,
    shuffled,
    step,
)

import mclog
from mclog import MclogError, UsageError
from mclog.io import lines
from mclog.io.output import write_tables
from mclog.log.layout import Needs
from mclog.log.log import open_log


@pytest.mark.parametrize("form", FORMS)
def test_a_form_in_files_that_cut_through_episodes(tmp_path, tiny_batches, form):
    log, options = (FORMS | SHUFFLED)[form]
    if form in ("file order", "interleaved"):  # nothing would show that an id goes on in the next file
        assert_right(saved(tmp_path, log), **options)
    else:
        assert_right(saved(tmp_path, log[:50], log[50:50], log[50:]), **options)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_as_text(tmp_path, form):
    log, options = FORMS[form]
    path = tmp_path / ("log.jsonl" if "element" in form or "closing" in form else "log.csv")
    write_tables({path: log})
    assert_right(path, **options)


def test_frames_of_every_library():
    assert_right(LOG.to_pandas().set_index("episode"))
    assert_right(shuffled(LOG).to_pandas().set_index(["episode", "step"]))
    assert_right(shuffled(LOG).lazy().join(LOG.lazy().select("episode").unique(), on="episode"))
    assert_right(LOG.to_arrow())
    assert_right(LOG.to_arrow().to_reader(max_chunksize=7))
    assert_worked(WORKED.to_pandas().assign(state=[(1, state, False) for state in WORKED["state"]]))


LABELS = [
    pl.Series([2**63 - 1, -(2**63), 5]),
    pl.Series([2**64 - 1, 2**63, 5], dtype=pl.UInt64),
    pl.Series([2**100, -(2**100), 1], dtype=pl.Int128),
    pl.Series([0.1, 0.2, 0.3], dtype=pl.Float32),
    pl.Series([0.5, 0.25, 1], dtype=pl.Float16),
    pl.Series([Decimal("1.10"), Decimal("2.25"), Decimal(3)]),
    pl.Series([True, False]),
    pl.Series(["007", "7", "=1+1"]),
    pl.Series(["y", "x", "z"], dtype=pl.Enum(["z", "y", "x"])),
    pl.Series([b"\xff", b"", b"a"]),
    pl.Series([dt.date(2020, 1, day) for day in (1, 2, 3)]),
    pl.Series([[1, 2], [], [3]]),
    pl.Series([[[1, 2]], [[2, 1]], [[0, 0]]], dtype=pl.Array(pl.Int32, (1, 2))),
    pl.Series([{"a": {"x": 1}, "b": {"x": [n]}} for n in (1, 2, 3)]),
]


@pytest.mark.parametrize("labels", LABELS, ids=lambda labels: str(labels.dtype))
def test_labels_of_any_type(tmp_path, labels):
    log = WORKED.with_columns(state=labels[[0, 0, 1, 0, 1, 0]], action=labels[[0, 0, 1, 1, 0, 1]])
    log = log.with_columns(episode=labels[[0, 0, 0, 1, 2, 2]]) if len(labels) > 2 else log
    policy = POLICY.with_columns(state=labels[[0, 0, 1, 1]], action=labels[[0, 1, 0, 1]])
    assert_worked(shuffled(log), target=policy)
    mclog.convert(log, tmp_path / "log.parquet")
    assert_worked(tmp_path / "log.parquet", target=policy)


@pytest.mark.parametrize("name", ["*", "^a$", "value", "row", "a,b"])
def test_odd_names_of_columns(tmp_path, name):
    for role in WORKED.columns:
        assert_worked(WORKED.rename({role: name}), **{role: name})
    log, policy = WORKED.rename({"state": name}), POLICY.rename({"state": name})
    for suffix, write in ((".csv", log.write_csv), (".jsonl", log.write_ndjson), (".pq", log.write_parquet)):
        write(tmp_path / f"log{suffix}")
        assert_worked(tmp_path / f"log{suffix}", state=name, target=policy)
    assert_worked(WORKED.with_columns(WORKED["state"].alias(name).to_frame().to_struct("state")))
    numbers = (WORKED["state"] == "A").cast(pl.Float64).alias(name)
    assert_worked(WORKED.drop("state").with_columns(numbers), bins={name: 2})


def test_a_name_with_a_mark_at_its_end_is_another_name():
    assert_worked(WORKED.rename({"state": "obs"}).with_columns(obs_=0, state_=0))


def test_ids_per_file(tmp_path, tiny_batches):
    folder = saved(tmp_path, LOG.filter(episode < 12), LOG.filter(episode >= 12).with_columns(episode - 12))
    assert_right(folder, ids_per_file=True)


ENDED = LOG.with_columns(done=LAST)
LONG = LOG.filter(step == 3)["episode"].head(8).implode()


@pytest.mark.parametrize("lost", [LAST, step == 0], ids=["tails", "heads"])
def test_unfinished_episodes(tmp_path, tiny_batches, lost):
    log = ENDED.filter(~(lost & episode.is_in(LONG))).with_columns(pl.col("reward") + 5)
    folder = saved(tmp_path, log)
    with pytest.raises(MclogError, match=r"8 of 30 episodes are unfinished.*--unfinished drop"):
        mclog.estimate(folder)
    assert assert_right(folder, log, unfinished="keep").unfinished == 8
    assert assert_right(folder, log.filter(~episode.is_in(LONG)), unfinished="drop").unfinished == 8


def test_with_no_ids_the_rows_after_the_last_time_limit_are_unfinished():
    log = pl.DataFrame({"reward": [1.0, 2, 3, 4, 5], "truncated": [0, 1, 0, 1, 0]})
    result = mclog.estimate(log, unfinished="drop")
    assert (result.behavior.value, result.unfinished) == (5, 1)


def test_bins_have_equal_widths_and_hold_their_lower_edge():
    log = pl.DataFrame({"x": [0.0, 0.9, 1, 2.5, 3], "reward": [1.0, 2, 3, 4, 5]})
    states = mclog.estimate(log, bandit=True, bins="x=3").states
    assert states.select("x", "value").rows() == [("[-inf, 1)", 1.5), ("[1, 2)", 3), ("[2, inf)", 4.5)]
    narrow = log.select("reward", obs=pl.concat_list(pl.col("x") / 10, 7).cast(pl.List(pl.Float32)))
    states = mclog.estimate(narrow, bandit=True, bins="state=0.1,0.3").states
    assert states.columns[:2] == ["obs[0]", "obs[1]"]
    assert states["value"].to_list() == [1.5, 3.5, 5]


def test_an_element_beside_other_columns_is_cut_however_it_is_spelled():
    log = pl.DataFrame({"obs": [[7.0, 0], [8, 1], [9, 4]], "shop": "a", "reward": [1.0, 2, 3]})
    states = mclog.estimate(log, bandit=True, state="obs,shop", bins="OBS[1]=2").states
    assert states.select("obs[1]", "value").rows() == [("[-inf, 2)", 1.5), ("[2, inf)", 3)]


@pytest.mark.parametrize(
    ("bins", "error", "message"),
    [
        ("state=2", MclogError, "cuts numbers, but state is"),
        ("x=2", MclogError, "names x, but the state is state"),
        ("state=2,1", UsageError, "rising edges"),
        ("state=100001", UsageError, "from 1 to 100,000"),
        (4, UsageError, "takes COL=N"),
    ],
)
def test_bins_that_cannot_be_cut(bins, error, message):
    with pytest.raises(error, match=message):
        mclog.estimate(WORKED, bins=bins)


def test_probabilities_are_counted_only_when_asked(tmp_path, tiny_batches):
    folder = saved(tmp_path, LOG.drop("behavior_prob"))
    with pytest.raises(MclogError, match="--estimate-behavior"):
        mclog.estimate(folder)
    counted = LOG.with_columns(behavior_prob=pl.len().over("state", "action") / pl.len().over("state"))
    result = assert_right(folder, counted, estimate_behavior=True)
    assert "estimated_behavior" in [note.code for note in result.notes]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_more_passes_do_not_parse_a_text_file_again(tmp_path, monkeypatch, suffix):
    read_blocks, reads = lines.read_blocks, []
    monkeypatch.setattr(lines, "read_blocks", lambda file: reads.append(file) or read_blocks(file))
    # Shuffled, with states that never repeat: the log is sorted, and then read without them.
    log = shuffled(pl.concat(LOG.with_columns(episode + 30 * n) for n in range(20)))
    write_tables({(path := tmp_path / f"log{suffix}"): log.with_columns(state=pl.int_range(pl.len()))})
    assert mclog.estimate(path, target="uniform").states is None
    assert len(reads) == 2  # once for the names of its columns


def test_files_count_in_the_order_given_save_for_their_numbers(tmp_path):
    rows = {"jan": [(1, 0), (1, 1), (10, 0)], "feb-2": [(10, 1), (1, 0)], "feb-10": [(1, 1)]}
    for name, part in rows.items():
        pl.DataFrame(part, ["reward", "done"], orient="row").write_csv(tmp_path / f"{name}.csv")
    result = mclog.estimate([tmp_path / f"{name}.csv" for name in ("jan", "feb-10", "feb-2")])
    assert (result.behavior.value, result.unfinished) == (8, 0)


@pytest.mark.parametrize("dtype", [pl.String, pl.Time])
def test_times_of_day_that_may_cross_midnight_are_refused(dtype):
    def value(*times):
        clock = pl.Series(times) if dtype == pl.String else pl.Series(times).str.to_time()
        return mclog.estimate(pl.DataFrame({"episode": 0, "timestamp": clock, "reward": [1, 2]}), gamma=0)

    assert value("23:59:59", "08:00:00").behavior.value == 2
    with pytest.raises(mclog.MclogError, match="cross midnight"):
        value("23:59:59", "00:00:02")


def test_some_fields_of_a_struct_may_be_the_state():
    log = mclog.simulate("blackjack", episodes=200, seed=0).log
    of_fields, of_columns = (
        mclog.estimate(form, state="Player Sum,usable_ace").states for form in (log, log.unnest("state"))
    )
    assert of_fields.equals(of_columns) and "dealer_card" not in of_fields
    with pytest.raises(mclog.MclogError, match=r"no column is named total \(--state\).*dealer_card"):
        mclog.estimate(log, state="total")


def test_the_first_rows_can_be_seen_without_a_pass(tmp_path, tiny_batches):
    with open_log(saved(tmp_path, shuffled(LOG)), {}) as log:
        head = log.view(Needs(states=True)).head(20)
        assert head["state:state"].to_list() == shuffled(LOG)["state"][:20].to_list()


@pytest.mark.parametrize(
    "writing",
    [
        {},
        {"use_dictionary": False},
        {"use_dictionary": False, "column_encoding": {"episode": "DELTA_BYTE_ARRAY"}},
    ],
)
@pytest.mark.parametrize("prefix", ["", "an id that takes more room than a view of it "])
def test_interleaved_text_ids_in_any_encoding(prefix, writing, tmp_path, tiny_batches):
    log = LOG.sort("step", "episode").with_columns(episode=pl.format(prefix + "e{}", "episode"))
    pq.write_table(log.to_arrow(), tmp_path / "log.parquet", row_group_size=50, **writing)
    assert_right(tmp_path / "log.parquet")
